//! Where a proxy gets the time, and how it passes it.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use dxpu_tlp::Time;
use nix::sys::resource::{UsageWho, getrusage};

use crate::Link;

/// Deadlines nearer than this are polled for while traffic flows: a sleep would overshoot them.
const TOO_NEAR: Duration = Duration::from_micros(150);
/// After polling for this long, let a peer that shares our core run.
const YIELD_AFTER: Duration = Duration::from_micros(60);

/// The wall clock, or a virtual one that runs the other end while this one waits.
pub trait Clock {
    /// The time.
    fn now(&self) -> Time;

    /// Lets time pass between two polls: no further than `until`, a frame on one of `links`, or
    /// one of `fds` becoming readable. `busy` says that the last poll found work.
    fn pause(&mut self, busy: bool, until: Time, links: &mut [Link], fds: &[BorrowedFd<'_>]);
}

/// Polls for as long after the last work as the links' terms say, then sleeps.
#[derive(Debug)]
pub struct WallClock {
    start: Instant,
    /// When the first poll that found nothing ended; `None` while there is work.
    idle_since: Option<Time>,
    /// Whether another thread ran at the last yield. If so, polling only keeps it waiting.
    crowded: bool,
    switches: libc::c_long,
    polled: Vec<libc::pollfd>,
}

impl Default for WallClock {
    fn default() -> Self {
        Self {
            start: Instant::now(),
            idle_since: None,
            crowded: false,
            switches: 0,
            polled: Vec::new(),
        }
    }
}

impl WallClock {
    /// The first half of a pause: whether to poll again at once.
    #[inline]
    pub fn polls(&mut self, busy: bool, until: Time, links: &[Link]) -> bool {
        if busy {
            self.idle_since = None;
            return true;
        }
        let now = self.now();
        let idle = now - *self.idle_since.get_or_insert(now);
        let spin = links.iter().filter_map(Link::terms).map(|terms| terms.spin_us).max();
        let spin = Duration::from_micros(spin.unwrap_or(0).into());
        let polls = idle < spin || until <= now || !spin.is_zero() && until - now < TOO_NEAR;
        if polls && (self.crowded || idle >= YIELD_AFTER) {
            std::thread::yield_now();
            // Timing the yield would not tell: on some machines a lone one takes microseconds.
            let switches = getrusage(UsageWho::RUSAGE_THREAD)
                .map_or(0, |it| it.involuntary_context_switches());
            self.crowded = std::mem::replace(&mut self.switches, switches) != switches;
        }
        polls
    }

    /// The second half.
    pub fn sleep(&mut self, until: Time, links: &mut [Link], fds: &[BorrowedFd<'_>]) {
        self.polled.clear();
        self.polled.extend(fds.iter().copied().map(readable));
        let mut empty = true;
        for link in links.iter_mut() {
            empty &= link.park(&mut |fd| self.polled.push(readable(fd)));
        }
        if empty {
            self.block(until);
        }
        links.iter_mut().for_each(Link::unpark);
    }

    fn block(&mut self, until: Time) {
        let span = (until - self.now()).min(Duration::from_secs(3600));
        let timeout =
            libc::timespec { tv_sec: span.as_secs() as _, tv_nsec: span.subsec_nanos().into() };
        let (polled, count) = (self.polled.as_mut_ptr(), self.polled.len() as libc::nfds_t);
        // SAFETY: the array and the timeout outlive the call. An interrupted sleep is a short one.
        unsafe { libc::ppoll(polled, count, &timeout, std::ptr::null()) };
    }
}

fn readable(fd: BorrowedFd<'_>) -> libc::pollfd {
    libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 }
}

impl Clock for WallClock {
    #[inline]
    fn now(&self) -> Time {
        let elapsed = self.start.elapsed();
        Time(elapsed.as_secs() * 1_000_000_000 + u64::from(elapsed.subsec_nanos()))
    }

    #[inline]
    fn pause(&mut self, busy: bool, until: Time, links: &mut [Link], fds: &[BorrowedFd<'_>]) {
        if !self.polls(busy, until, links) {
            self.sleep(until, links, fds);
        }
    }
}
