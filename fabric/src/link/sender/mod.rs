//! The sending half of an epoch: credits, the window, and which frame goes on which cable.

mod recovery;

use std::collections::VecDeque;
use std::time::Duration;

use dxpu_tlp::memory::{Region, Span};
use dxpu_tlp::{Class, Outgoing, Time};

pub(super) use self::recovery::{POLL_INTERVALS, POLLS_A_DOUBLING};
use super::arrivals::Arrival;
use super::cable::Cable;
use super::framer::Framer;
use super::wire::{GROUP, Wire};
use crate::frame::{self, CREDIT_BYTES, Header, Kind, MIN_FRAME, Record, Terms, flag, record};

/// The longest that an acknowledgement waits for a frame to ride on.
const ACK_DELAY: Duration = Duration::from_micros(200);
/// What the largest burst costs: 4 KiB in 33 TLPs, each with prefixes and an ECRC.
const BURST_CREDITS: u32 = 400;
/// Cables whose loads differ by less than this count as equal, so that light traffic keeps to one.
const LOAD_STEP: usize = 8 << 10;

/// A path with a batch up to this has asked for short delays, not for few frames.
const EAGER_BATCH: u16 = 64;
/// No more than the answer to a read of 128 bytes.
const SMALL_RECORD: usize = 160;

/// What the receiving half wants the peer to know. Every frame carries it.
pub(super) struct Feedback {
    pub(super) ack: u32,
    pub(super) credits: [u32; 3],
    /// When the peer must be told, and how much has arrived or been freed since it last was.
    due: Time,
    unreported_bytes: usize,
    unreported_frames: u16,
}

/// A frame that has to be sent again.
struct Lost {
    sequence: u32,
    /// It was padded to a size that was not known to pass.
    was_probe: bool,
}

pub(super) struct Sender {
    framer: Framer,
    pub(super) feedback: Feedback,
    /// A frame up to this size is sent, and answered, by itself. Small reads that once travel
    /// together would otherwise stay so, and the two ends would take turns instead of both working.
    pub(super) eager_frame: usize,
    /// What all headers of this epoch share.
    template: Header,
    terms: Terms,
    cables: Box<[Cable]>,
    /// The cable on which the peer was last heard.
    home: usize,
    /// The number of the oldest frame, and how many from it on have been transmitted.
    base: u32,
    transmitted: usize,
    /// Oldest first, which is the order that a go-back-N peer needs.
    lost: VecDeque<Lost>,
    credits_used: [u32; 3],
    credit_limit: [u32; 3],
    /// The classes that wait for credit, and whether any waits for the window.
    starved: [bool; 3],
    window_full: bool,
    poll_at: Time,
    unanswered_polls: u32,
    /// Whether the last transmission asked for an answer at once.
    polled: bool,
    /// When the cables that are down are next tried.
    retry_at: Time,
    /// Since when, and how often, the oldest frame has been reported lost.
    stuck: (Time, u32),
}

impl Sender {
    /// `peer` is the `Hello` or `Welcome` that began the epoch.
    pub(super) fn new(
        ring: Region,
        template: Header,
        terms: Terms,
        peer: &Header,
        wire: &mut Wire,
    ) -> Self {
        let (home, exact) = (peer.link.min(terms.links - 1), wire.transport.limits().exact_mtu);
        // Only lane 0 has had a handshake, which shows one cable to work.
        let works = |link| link == home && template.lane == 0;
        let is_shared = wire.transport.limits().is_shared_memory;
        let is_eager = is_shared && terms.batch <= EAGER_BATCH;
        let mut sender = Self {
            framer: Framer::new(ring, terms, is_shared),
            feedback: Feedback {
                ack: 0,
                credits: template.credits,
                due: Time::NEVER,
                unreported_bytes: 0,
                unreported_frames: 0,
            },
            eager_frame: if is_eager {
                frame::HEADER + SMALL_RECORD * usize::from(terms.batch)
            } else {
                0
            },
            template,
            terms,
            cables: (0..terms.links)
                .map(|link| Cable::new(&terms, link, works(link), exact))
                .collect(),
            home: home.into(),
            base: 0,
            transmitted: 0,
            lost: VecDeque::new(),
            credits_used: [0; 3],
            credit_limit: peer.credits,
            starved: [false; 3],
            window_full: false,
            poll_at: Time::NEVER,
            unanswered_polls: 0,
            polled: false,
            retry_at: Time(0),
            stuck: (Time::NEVER, 0),
        };
        sender.fit_frames(wire);
        sender
    }

    /// The largest frame that passes, once a cable is known to carry less than was agreed.
    pub(super) fn narrowest(&self) -> Option<usize> {
        let narrow = self.cables.iter().filter(|cable| cable.mtu.is_narrow());
        narrow.map(|cable| cable.mtu.proven).min()
    }

    pub(super) fn seeks_mtu(&self) -> bool {
        self.cables.iter().any(|cable| cable.up && !cable.mtu.is_over())
    }

    /// Has new frames built to a size that every working cable carries.
    fn fit_frames(&mut self, wire: &mut Wire) {
        let up = || self.cables.iter().filter(|cable| cable.up);
        let size = up().map(|cable| cable.mtu.proven).min().unwrap_or(MIN_FRAME);
        wire.counters.path_cables = up().count() as u64;
        wire.counters.path_mtu = (size + wire.transport.limits().overhead) as u64;
        self.framer.limit(size - wire.overhead());
    }

    #[inline]
    fn has_credit(&self, class: usize) -> bool {
        self.credit_limit[class].wrapping_sub(self.credits_used[class]) as i32
            >= BURST_CREDITS as i32
    }

    #[inline]
    pub(super) fn ready(&mut self, class: Class, wire: &mut Wire) -> bool {
        let (credit, room) = (self.has_credit(class as usize), self.framer.has_room());
        if !credit {
            let was = std::mem::replace(&mut self.starved[class as usize], true);
            wire.counters.credit_stalls += u64::from(!was);
        } else if !room {
            wire.counters.window_stalls +=
                u64::from(!std::mem::replace(&mut self.window_full, true));
        }
        credit && room
    }

    #[inline]
    pub(super) fn send(&mut self, tlp: &Outgoing<'_>, wire: &mut Wire) {
        self.framer.push(tlp);
        self.pushed(tlp.header.class(), tlp.size(), 1, wire);
    }

    pub(super) fn send_run(
        &mut self,
        first: dxpu_tlp::Header,
        payloads: Span<'_>,
        count: usize,
        wire: &mut Wire,
    ) {
        self.framer.push_run(first, payloads, count);
        self.pushed(first.class(), first.tlp_size(), count, wire);
    }

    /// Follows the framing of `count` TLPs of `size` bytes.
    #[inline]
    fn pushed(&mut self, class: Class, size: usize, count: usize, wire: &mut Wire) {
        let used = &mut self.credits_used[class as usize];
        *used = used.wrapping_add((count * size.div_ceil(CREDIT_BYTES)) as u32);
        wire.counters.tlps_sent += count as u64;
        let fresh = self.framer.fresh_bytes;
        if fresh + usize::from(self.terms.max_frame) > wire.burst
            || size <= SMALL_RECORD && self.eager_frame > 0 && fresh > 0
        {
            self.transmit(wire);
        }
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        self.framer.fresh_bytes > 0 || self.framer.is_filling()
    }

    /// Whether the peer has acknowledged everything.
    pub(super) fn is_drained(&self) -> bool {
        self.framer.frames.is_empty() && !self.framer.is_filling()
    }

    /// The next header on cable `link`, which echoes this stamp and its time of arrival.
    #[inline]
    fn header(&mut self, link: usize, (echo, echo_at): (u64, Time), now: Time) -> Header {
        let (feedback, cable) = (&mut self.feedback, &mut self.cables[link]);
        (feedback.unreported_bytes, feedback.unreported_frames) = (0, 0);
        feedback.due = Time::NEVER;
        cable.stamp += 1;
        Header {
            link: cable.link,
            ack: feedback.ack,
            stamp: cable.stamp,
            echo: echo as u32,
            held: u32::try_from(now.0.saturating_sub(echo_at.0)).unwrap_or(u32::MAX),
            credits: feedback.credits,
            ..self.template
        }
    }

    /// The index of the frame that goes next.
    #[inline]
    fn next_frame(&self) -> Option<usize> {
        let end = self.framer.frames.len().min(self.terms.window_frames.into());
        let again = self.lost.front().map(|lost| lost.sequence.wrapping_sub(self.base) as usize);
        again.or((self.transmitted < end).then_some(self.transmitted))
    }

    /// The cable for a frame of this size, unless those that could take it are congested.
    #[inline]
    fn choose(&mut self, bytes: usize) -> Option<usize> {
        let chosen = if let [only] = &*self.cables {
            only.has_room().then_some(0)
        } else {
            let up = || self.cables.iter().enumerate().filter(|(_, cable)| cable.up);
            let widest = up().map(|(_, cable)| cable.mtu.proven).max().unwrap_or(0);
            let fit = up().filter(|(_, it)| it.has_room() && it.mtu.proven >= bytes.min(widest));
            let rank = |(link, cable): &(usize, &Cable)| {
                let load = cable.in_flight / LOAD_STEP;
                (!cable.mtu.wants_probe(), load, *link != self.home)
            };
            fit.min_by_key(rank).map(|(link, _)| link)
        };
        if chosen.is_none() {
            self.cables.iter_mut().for_each(|cable| cable.congestion.held_back());
        }
        chosen
    }

    /// Gives the next frame a new header for cable `link`. Returns its place in the ring.
    #[inline]
    fn launch(
        &mut self,
        index: usize,
        link: usize,
        probe: bool,
        wire: &mut Wire,
    ) -> (usize, usize) {
        let mut header = self.header(link, self.cables[link].arrivals.newest(), wire.now);
        let frame = &self.framer.frames[index];
        header.length = frame.length as u16;
        header.sequence = self.base.wrapping_add(index as u32);
        self.polled = self.cables[link].launch(header.sequence, header.length, probe, wire.now);
        match self.lost.pop_front() {
            None => self.transmitted += 1,
            Some(Lost { was_probe: true, .. }) => {}
            Some(_) => {
                (header.flags, self.polled) = (flag::RESENT, true);
                wire.counters.retransmits += 1;
            }
        }
        header.flags |= if self.polled { flag::POLL } else { 0 };
        self.framer.ring.write(frame.offset, &header.to_bytes());
        (frame.offset, frame.length)
    }

    /// Sends the lost frames and then the new ones, as far as the windows allow.
    fn transmit(&mut self, wire: &mut Wire) {
        self.framer.fresh_bytes = 0;
        while let Some(index) = self.next_frame() {
            let bytes = self.framer.frames[index].length + wire.overhead();
            let Some(link) = self.choose(bytes) else { return };
            let probe = self.cables[link].mtu.wants_probe() && self.lost.is_empty();
            let first = self.launch(index, link, probe, wire);
            if probe {
                let size = self.cables[link].mtu.probe();
                wire.send(&[self.framer.ring.span(first.0, first.1)], size);
                self.cables[link].ask();
            } else if self.next_frame().is_none() {
                wire.send(&[self.framer.ring.span(first.0, first.1)], 0);
            } else {
                self.transmit_group(first, link, wire);
            }
        }
    }

    /// Sends a frame that has been launched, with as many more as make a burst on its cable.
    fn transmit_group(&mut self, first: (usize, usize), link: usize, wire: &mut Wire) {
        let (mut places, mut count, mut bytes) = ([first; GROUP], 1, first.1);
        // A burst that is most of what is in flight would leave the other cables idle.
        let others = self.cables.iter().filter(|it| it.up && it.link != self.cables[link].link);
        let share = others.map(|it| 2 * it.in_flight + LOAD_STEP).min().unwrap_or(usize::MAX);
        while let Some(index) = self.next_frame().filter(|_| count < GROUP) {
            let (length, cable) = (self.framer.frames[index].length, &self.cables[link]);
            bytes += length;
            let fits = length + wire.overhead() <= cable.mtu.proven;
            if bytes > wire.burst || !cable.has_room() || !fits || cable.in_flight >= share {
                break;
            }
            places[count] = self.launch(index, link, false, wire);
            count += 1;
        }
        let mut spans = [Span::EMPTY; GROUP];
        for (span, &(offset, length)) in spans.iter_mut().zip(&places[..count]) {
            *span = self.framer.ring.span(offset, length);
        }
        wire.send(&spans[..count], 0);
    }

    /// Sends an `Ack` frame. `held` has a bit for each frame that waits behind a gap.
    fn report(&mut self, link: usize, held: &[u8], wire: &mut Wire) {
        let cable = &mut self.cables[link];
        let flags = if std::mem::take(&mut cable.poll) { flag::POLL } else { 0 };
        let echo;
        (echo, cable.report_at) = cable.arrivals.settled(wire.now);
        let sequence = self.base.wrapping_add(self.transmitted as u32);
        let header =
            Header { kind: Kind::Ack, flags, sequence, ..self.header(link, echo, wire.now) };
        let records = [Record { kind: record::SACK, aux: 0, content: held }];
        wire.send_control(header, &records[..usize::from(!held.is_empty())]);
    }

    /// Sends what is waiting, and the reports that are due. `ask` polls the peer in any case.
    #[inline]
    pub(super) fn flush(&mut self, ask: bool, held: impl Fn() -> Vec<u8>, wire: &mut Wire) {
        if self.next_frame().is_some() {
            self.transmit(wire);
        }
        // While frames wait for the network, small TLPs may as well share the next.
        if self.framer.is_filling() && self.next_frame().is_none() {
            self.framer.finish();
            self.transmit(wire);
        }
        self.mind_timers(ask, wire);
        if wire.now >= self.feedback.due {
            self.want_report();
        }
        for link in 0..self.cables.len() {
            if wire.now >= self.cables[link].report_at {
                self.report(link, &held(), wire);
            }
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        let soonest = self.poll_at.min(self.feedback.due);
        self.cables.iter().fold(soonest, |soonest, cable| soonest.min(cable.report_at))
    }

    /// The peer needs an `Ack` frame: a `Data` frame's header would not do.
    #[inline]
    pub(super) fn want_report(&mut self) {
        self.cables[self.home].report_at = Time(0);
    }

    /// Notes that a frame of this epoch has arrived. Returns `false` for a replay.
    #[inline]
    pub(super) fn note_arrival(&mut self, header: &Header, wire: &mut Wire) -> bool {
        let cable = &mut self.cables[usize::from(header.link)];
        if cable.arrivals.is_empty() {
            wire.transport.adopt_sender();
            if !cable.up {
                cable.ask();
            }
        }
        match cable.arrivals.note(header.stamp, wire.now) {
            Arrival::InOrder => {}
            Arrival::Early => {
                cable.report_at = cable.report_at.min(wire.now + cable.arrivals.tolerance());
            }
            Arrival::Late => wire.counters.reordered += 1,
            Arrival::Repeated if wire.seal.is_some() => return false,
            Arrival::Repeated => {}
        }
        self.home = header.link.into();
        if header.flags & flag::POLL != 0 {
            cable.report_at = Time(0);
        }
        true
    }

    /// Notes news for the peer, which it hears at once if its window or credit may be running low.
    #[inline]
    pub(super) fn note_news(&mut self, frames: u16, bytes: usize, now: Time) {
        let feedback = &mut self.feedback;
        feedback.unreported_frames = feedback.unreported_frames.saturating_add(frames);
        feedback.unreported_bytes += bytes;
        let urgent = feedback.unreported_frames >= self.terms.window_frames / 4
            || feedback.unreported_bytes >= self.terms.window_bytes as usize / 4;
        feedback.due = feedback.due.min(if urgent { now } else { now + ACK_DELAY });
    }
}

const _: () = assert!(BURST_CREDITS <= frame::MIN_CREDITS);
