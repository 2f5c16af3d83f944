//! What a sender learns from its peer: which frames are lost, and which cables are.
//!
//! Every transmission has its own stamp, and the peer echoes the highest that it has seen. A frame
//! that is missing from a report with a later echo is lost. So a timeout only asks for a report,
//! and a peer that was merely slow never causes a retransmission. Likewise a cable counts as cut
//! only if it stays silent while another one answers.

use std::time::Duration;

use dxpu_tlp::Time;

use super::{ACK_DELAY, Lost, Sender};
use crate::frame::{Header, Kind, after};
use crate::link::cable::{Cable, Flight};
use crate::link::wire::Wire;

/// A peer that does not answer is soon polled only at the first of these intervals, and in the end
/// at the second. In between are many polls, so that a long run of lost frames is outlasted.
pub(in crate::link) const POLL_INTERVALS: (Duration, Duration) =
    (Duration::from_millis(5), Duration::from_millis(100));
pub(in crate::link) const POLLS_A_DOUBLING: u32 = 64;
/// Rounds of polls that a cable may miss.
const MISSES: u8 = 2;
/// How often a cable that is down is tried, while there is traffic.
const RETRY_EVERY: Duration = Duration::from_millis(10);
/// A frame that is reported lost for this long and this often is too large: the reports get through.
const STUCK: (Duration, u32) = (Duration::from_millis(500), 64);
/// Every network carries a frame of this size.
const ALWAYS_FITS: usize = 512;

impl Sender {
    /// How long to wait for news before asking for it.
    fn patience(&self) -> Duration {
        let delay = if self.polled { ACK_DELAY / 2 } else { 2 * ACK_DELAY };
        let doublings = self.unanswered_polls.saturating_sub(MISSES.into()).min(10);
        let least = self.longest_round_trip() + delay;
        let most = POLL_INTERVALS.0 * (1 << (self.unanswered_polls / POLLS_A_DOUBLING).min(10));
        (least * (1 << doublings)).min(most.max(least)).min(POLL_INTERVALS.1)
    }

    #[inline]
    pub(in crate::link) fn longest_round_trip(&self) -> Duration {
        Cable::longest_round_trip(&self.cables)
    }

    /// Whether it waits for an acknowledgement or for credit.
    #[inline]
    pub(in crate::link) fn is_waiting(&self) -> bool {
        self.transmitted > 0 || self.starved != [false; 3]
    }

    #[inline]
    pub(super) fn mind_timers(&mut self, ask: bool, wire: &mut Wire) {
        let waiting = self.is_waiting();
        let due = waiting && wire.now >= self.poll_at;
        if due || ask {
            self.unanswered_polls += u32::from(due);
            self.poll(wire);
        }
        if !waiting {
            self.poll_at = Time::NEVER;
        } else if due || self.poll_at == Time::NEVER {
            self.poll_at = wire.now + self.patience();
        }
        if self.cables.len() > 1 && (waiting || ask) && wire.now >= self.retry_at {
            self.retry_at = wire.now + RETRY_EVERY;
            self.cables.iter_mut().filter(|cable| !cable.up).for_each(Cable::ask);
        }
    }

    /// Asks on every cable, and gives up those that have missed too many rounds.
    #[cold]
    fn poll(&mut self, wire: &mut Wire) {
        let any_answered = self.cables.iter().any(|cable| cable.answered);
        for link in 0..self.cables.len() {
            let cable = &mut self.cables[link];
            let missed = cable.misses.saturating_add(any_answered.into());
            cable.misses = if std::mem::take(&mut cable.answered) { 0 } else { missed };
            cable.ask();
            if cable.up && cable.misses >= MISSES {
                cable.up = false;
                cable.mtu.abandon();
                wire.counters.cable_failures += 1;
                while let Some(flight) = self.cables[link].land() {
                    self.send_again(&flight);
                }
                self.fit_frames(wire);
                self.unanswered_polls = 0;
            }
        }
        self.transmit(wire);
        self.polled = true;
    }

    fn send_again(&mut self, &Flight { sequence, is_probe, .. }: &Flight) {
        if !after(self.base, sequence) {
            let index = self.lost.partition_point(|lost| after(sequence, lost.sequence));
            self.lost.insert(index, Lost { sequence, was_probe: is_probe });
        }
    }

    /// Takes in what a frame of the peer's says about ours. `held` is an `Ack` frame's bitmap.
    /// Returns whether it proves that the peer has heard something new of us.
    #[inline]
    pub(in crate::link) fn hear(&mut self, header: &Header, held: &[u8], wire: &mut Wire) -> bool {
        for class in 0..3 {
            if after(header.credits[class], self.credit_limit[class]) {
                self.credit_limit[class] = header.credits[class];
                self.starved[class] &= !self.has_credit(class);
            }
        }
        let cable = &mut self.cables[usize::from(header.link)];
        let heard = cable.hear_echo(header.echo);
        if heard && !std::mem::replace(&mut cable.up, true) {
            self.fit_frames(wire);
        }
        // An older frame that was overtaken, or one that acknowledges the future, says nothing.
        let acknowledged = header.ack.wrapping_sub(self.base) as usize;
        if acknowledged > self.transmitted || acknowledged == 0 && header.kind != Kind::Ack {
            return heard;
        }
        if acknowledged > 0 {
            self.framer.frames.drain(..acknowledged);
            (self.base, self.transmitted) = (header.ack, self.transmitted - acknowledged);
            (self.window_full, self.unanswered_polls, self.stuck.1) = (false, 0, 0);
            while self.lost.pop_front_if(|lost| after(header.ack, lost.sequence)).is_some() {}
            self.framer.rewind();
            self.poll_at = Time::NEVER;
        }
        (0..self.cables.len()).for_each(|link| self.settle(link, header, held, wire));
        if !self.lost.is_empty() {
            self.transmit(wire);
        }
        heard || acknowledged > 0
    }

    /// Ends the flights on cable `link` whose fate `header` tells.
    #[inline]
    fn settle(&mut self, link: usize, header: &Header, held: &[u8], wire: &mut Wire) {
        let own = link == usize::from(header.link);
        while let Some(&flight) = self.cables[link].flights.front() {
            let index = flight.sequence.wrapping_sub(self.base) as usize;
            let arrived = after(self.base, flight.sequence)
                || held.get(index / 8).is_some_and(|byte| byte << (index % 8) >= 0x80);
            if !(arrived || own && header.kind == Kind::Ack && after(header.echo, flight.stamp)) {
                return;
            }
            let cable = &mut self.cables[link];
            cable.land();
            if !arrived {
                self.lose(link, &flight, wire);
                continue;
            }
            cable.delivered(&flight);
            if own && flight.stamp == header.echo {
                let whole = wire.now.0.saturating_sub(flight.sent_at.0);
                wire.counters.rtt_ns = cable.measure(whole.saturating_sub(header.held.into()));
            }
            if flight.is_probe {
                cable.mtu.passed();
                self.fit_frames(wire);
            }
        }
    }

    #[cold]
    fn lose(&mut self, link: usize, flight: &Flight, wire: &mut Wire) {
        let cable = &mut self.cables[link];
        if flight.is_probe {
            cable.mtu.lost();
        } else if cable.congestion.lost(flight.stamp, flight.ahead as usize, cable.stamp as u32) {
            wire.counters.congestion_events += 1;
        }
        // While it proves its MTU again, the other cables take the frames that are built.
        if self.terms.links > 1 && cable.doubts_mtu(flight, wire.overhead(), &self.terms) {
            self.fit_frames(wire);
        }
        if flight.sequence == self.base {
            let (since, times) = self.stuck;
            self.stuck = (if times == 0 { wire.now } else { since }, times.saturating_add(1));
            self.poll_at = Time::NEVER;
        }
        self.unanswered_polls = 0;
        self.send_again(flight);
    }

    /// The size of the oldest frame, if the network has stopped carrying frames that large.
    #[inline]
    pub(in crate::link) fn too_large(&self, wire: &Wire) -> Option<usize> {
        if self.stuck.1 < STUCK.1 || wire.now - self.stuck.0 < STUCK.0 {
            return None;
        }
        Some(self.framer.frames.front()?.length + wire.overhead())
            .filter(|&size| size > ALWAYS_FITS)
    }
}
