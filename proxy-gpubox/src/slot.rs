//! One slot of a box: a link, and the function that its TLPs are replayed against.

use dxpu_fabric::{Down, Event, Link, Offer};
use dxpu_tlp::{Delivery, Function, Kind, Time};

use crate::ahead::ReadAhead;
use crate::peers::{Meeting, Peers};

/// A function at the box's end of a path. It is handed the time, so it runs on either clock.
pub struct Slot {
    /// The host's, and then one to each peer in this box.
    links: Vec<Link>,
    peers: Peers,
    function: ReadAhead,
    /// Whether the function has seen a TLP since its last reset.
    used: bool,
}

impl Slot {
    /// `function` must be fresh from a reset.
    pub fn new(link: Link, function: Box<dyn Function>) -> Self {
        let function = ReadAhead::new(function);
        Self { links: vec![link], peers: Peers::default(), function, used: false }
    }

    /// Lets its host join it to other slots that have the same meeting place.
    pub(crate) fn meet_at(&mut self, meeting: Meeting) {
        self.peers.meeting = Some(meeting);
    }

    /// Does what there is to do. Returns whether there was anything, and when to poll again even
    /// if no frame arrives.
    pub fn poll(&mut self, now: Time) -> (bool, Time) {
        let Self { links, peers, function, used } = self;
        let alone = peers.is_idle();
        let arrived = links[0].receive_runs(now, |offer| {
            *used = true;
            match offer {
                Offer::One(tlp, out) => peers.heed(tlp).unwrap_or_else(|| match alone {
                    true => function.receive(now, tlp, out),
                    false => peers.deliver(now, 0, tlp, function, out),
                }),
                Offer::Run(run, _)
                    if run.first().kind() != Kind::MRd && function.receive_run(now, run) =>
                {
                    Delivery::Taken
                }
                Offer::Run(..) => Delivery::Later,
            }
        });
        if let Some(event) = links[0].take_event() {
            peers.reset(links);
            match event {
                Event::Down(why @ Down::TooLarge(_)) => tracing::warn!("a path is down: {why}"),
                Event::Down(why) => tracing::debug!("the epoch is over: {why}"),
                Event::Up => {}
            }
            if std::mem::take(used) {
                function.reset();
            }
            links[0].start_lanes(|own, lanes| {
                *used = true;
                function.lanes(own, lanes)
            });
        }
        let sent = links[0].counters().tlps_sent;
        let (passed, next) = match peers.is_idle() {
            true => (false, function.poll(now, &mut links[0])),
            false => peers.poll(now, links, function),
        };
        let busy = arrived || passed || next <= now || links[0].counters().tlps_sent != sent;
        (busy, next.min(links[0].flush(now)))
    }

    /// The link, and the function's wakers: what to sleep on.
    pub fn parts(&mut self) -> (&mut Link, &dyn Function) {
        (&mut self.links[0], &self.function)
    }

    /// The same with its peers' links too, after the host's.
    pub(crate) fn all_parts(&mut self) -> (&mut [Link], &dyn Function) {
        (&mut self.links, &self.function)
    }

    /// Reports the counters of link and function.
    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.links[0].counters().report(report);
        report("peer_tlps_sent", self.peers.tlps_sent);
        self.function.counters(report);
    }
}
