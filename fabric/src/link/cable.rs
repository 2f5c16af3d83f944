//! One cable of a path, as one lane uses it within one epoch: what is in flight on it, and whether it works.

use std::collections::VecDeque;
use std::time::Duration;

use dxpu_tlp::Time;

use super::arrivals::Arrivals;
use super::congestion::Congestion;
use super::framer::SLACK;
use super::mtu::Search;
use crate::frame::{MIN_FRAME, Terms, after};

const FIRST_ROUND_TRIP: Duration = Duration::from_millis(1);
const DOUBTFUL_ROUNDS: u8 = 4;

/// The one transmission of a `Data` frame whose fate is open.
#[derive(Clone, Copy)]
pub(super) struct Flight {
    pub(super) stamp: u32,
    pub(super) sequence: u32,
    pub(super) sent_at: Time,
    /// Bytes that were in flight before it.
    pub(super) ahead: u32,
    pub(super) bytes: u16,
    pub(super) is_probe: bool,
}

/// Round trips in a row in which frames of this size were lost, and none arrived.
#[derive(Default)]
struct Doubt {
    rounds: u8,
    round_ends: u32,
    bytes: u16,
}

pub(super) struct Cable {
    pub(super) link: u8,
    pub(super) arrivals: Arrivals,
    /// When an `Ack` frame must go out on it, and whether that asks for one in return.
    pub(super) report_at: Time,
    pub(super) poll: bool,
    /// The last stamp that was sent, and the highest that was echoed.
    pub(super) stamp: u64,
    echoed: u32,
    /// In the order of their stamps.
    pub(super) flights: VecDeque<Flight>,
    pub(super) in_flight: usize,
    /// Bytes sent since the last `POLL`.
    unpolled: usize,
    pub(super) congestion: Congestion,
    pub(super) mtu: Search,
    doubt: Doubt,
    /// Smoothed, and its variation, in nanoseconds.
    round_trip: Option<u64>,
    variation: u64,
    /// Whether it may be given data.
    pub(super) up: bool,
    /// Whether the echo has moved since the last round of polls, and for how many rounds it has
    /// not while another cable's did.
    pub(super) answered: bool,
    pub(super) misses: u8,
}

impl Cable {
    pub(super) fn new(terms: &Terms, link: u8, up: bool, mtu_known: bool) -> Self {
        let frame = terms.max_frame.into();
        Self {
            link,
            arrivals: Arrivals::default(),
            report_at: Time::NEVER,
            poll: false,
            stamp: 0,
            echoed: 0,
            flights: VecDeque::new(),
            in_flight: 0,
            unpolled: 0,
            congestion: Congestion::new(terms.window_bytes as usize + SLACK, frame),
            mtu: Search::new(frame, mtu_known),
            doubt: Doubt::default(),
            round_trip: None,
            variation: 0,
            up,
            answered: false,
            misses: 0,
        }
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.in_flight < self.congestion.window()
    }

    /// Has the next flush ask the peer for a report.
    pub(super) fn ask(&mut self) {
        (self.report_at, self.poll) = (Time(0), true);
    }

    /// Notes a transmission under the last stamp. Returns whether it should ask for a report: the
    /// peer does not know of a congestion window, and would wait for more than fits.
    #[inline]
    pub(super) fn launch(&mut self, sequence: u32, bytes: u16, is_probe: bool, now: Time) -> bool {
        let (stamp, ahead) = (self.stamp as u32, self.in_flight as u32);
        self.flights.push_back(Flight { stamp, sequence, sent_at: now, ahead, bytes, is_probe });
        self.in_flight += usize::from(bytes);
        self.unpolled = self.unpolled.saturating_add(bytes.into());
        let poll = self.unpolled >= self.congestion.window() / 4;
        if poll {
            self.unpolled = 0;
        }
        poll
    }

    #[inline]
    pub(super) fn delivered(&mut self, flight: &Flight) {
        self.congestion.delivered(flight.stamp, self.stamp as u32);
        if flight.bytes >= self.doubt.bytes {
            self.doubt.rounds = 0;
        }
    }

    /// Notes a loss. Returns whether the search for the MTU starts again because of it.
    pub(super) fn doubts_mtu(&mut self, lost: &Flight, overhead: usize, terms: &Terms) -> bool {
        let was_proven = MIN_FRAME + 1..=self.mtu.proven;
        let is_news = self.doubt.rounds == 0 || after(lost.stamp, self.doubt.round_ends);
        if lost.is_probe || !is_news || !was_proven.contains(&(usize::from(lost.bytes) + overhead))
        {
            return false;
        }
        let rounds = (self.doubt.rounds + 1) % DOUBTFUL_ROUNDS;
        self.doubt = Doubt { rounds, round_ends: self.stamp as u32, bytes: lost.bytes };
        if rounds == 0 {
            self.mtu = Search::new(terms.max_frame.into(), false);
            self.flights.iter_mut().for_each(|flight| flight.is_probe = false);
        }
        rounds == 0
    }

    /// Takes the oldest flight off the cable.
    #[inline]
    pub(super) fn land(&mut self) -> Option<Flight> {
        self.flights.pop_front().inspect(|flight| self.in_flight -= usize::from(flight.bytes))
    }

    /// Returns whether `echo` is news, which proves that the cable works both ways.
    #[inline]
    pub(super) fn hear_echo(&mut self, echo: u32) -> bool {
        let news = after(echo, self.echoed);
        if news {
            (self.echoed, self.answered) = (echo, true);
        }
        news
    }

    /// The estimator of RFC 6298. Returns the smoothed round trip.
    pub(super) fn measure(&mut self, sample: u64) -> u64 {
        let smoothed = self.round_trip.unwrap_or(sample);
        self.variation = (3 * self.variation + smoothed.abs_diff(sample)) / 4;
        *self.round_trip.insert((7 * smoothed + sample) / 8)
    }

    /// The longest that an answer should take, if it has ever been measured.
    #[inline]
    pub(super) fn longest_round_trip(cables: &[Self]) -> Duration {
        let longest = |cable: &Self| Some(cable.round_trip? + 4 * cable.variation);
        let up = cables.iter().filter(|cable| cable.up);
        up.filter_map(longest).max().map_or(FIRST_ROUND_TRIP, Duration::from_nanos)
    }
}
