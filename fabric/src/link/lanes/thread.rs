//! A lane's thread.

use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Duration;
use std::{mem, slice};

use dxpu_tlp::{Delivery, Lane, Time};

use super::Shared;
use crate::link::handshake::Role;
use crate::link::{Down, Event, Link, Offer};
use crate::{Clock, Counters, WallClock};

/// How stale the owner's counters may be while a lane is busy.
const REPORT_EVERY: Duration = Duration::from_millis(1);

/// Returns when the owner says so, or the lane is down.
pub(super) fn run(mut link: Link, mut end: Box<dyn Lane>, shared: &Shared, owner: &Waker) {
    let (mut clock, offset) = (WallClock::default(), link.wire.now - Time(0));
    let (mut works, mut report_at) = (false, Time(0));
    link.take_event();
    // The box learns from the host's first frame where a lane leads.
    if let Role::Host = link.role {
        link.watch.start(link.wire.now);
    }
    while !shared.stop.load(Ordering::Relaxed) {
        let (now, sent) = (clock.now() + offset, link.counters().tlps_sent);
        let arrived = link.receive_runs(now, |offer| {
            let taken = match offer {
                Offer::One(tlp, out) => {
                    end.receive(tlp, out);
                    true
                }
                Offer::Run(run, out) => end.receive_run(run, out),
            };
            if taken { Delivery::Taken } else { Delivery::Later }
        });
        if !works && link.counters().path_cables > 0 {
            works = true;
            report(&mut link, shared, 1, None);
        }
        let next = if works { end.poll(now, &mut link) } else { Time::NEVER };
        let busy = arrived || next <= now || link.counters().tlps_sent != sent;
        let next = next.min(link.flush(now));
        if let Some(Event::Down(why)) = link.take_event() {
            // One that never worked has carried nothing.
            report(&mut link, shared, 0, works.then_some(why));
            return owner.wake_by_ref();
        }
        let (until, links) = (Time(0) + (next - (Time(0) + offset)), slice::from_mut(&mut link));
        let polls = clock.polls(busy, until, links);
        if !polls || now >= report_at {
            report(&mut links[0], shared, 0, None);
            report_at = now + REPORT_EVERY;
        }
        if !polls {
            clock.sleep(until, links, &[]);
        }
    }
}

/// Hands its counters over. The gauges are lane 0's, but for the count of lanes.
fn report(link: &mut Link, shared: &Shared, path_lanes: u64, failure: Option<Down>) {
    let counted = mem::take(&mut link.wire.counters);
    let mut news = shared.news();
    news.counters.add(&Counters { rtt_ns: 0, path_mtu: 0, path_cables: 0, path_lanes, ..counted });
    news.failure = news.failure.take().or(failure);
    shared.has_news.store(true, Ordering::Release);
}
