//! More threads for one path.
//!
//! Lane 0 is the owner's own. Each other lane is a link of its own, with a thread and a transport,
//! and shares only the epoch: it begins without a handshake, on lane 0's terms, and ends with it.
//! Nothing on the way of a TLP is shared, so a path's speed grows with its lanes.

mod bell;
mod thread;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::thread::{Builder, JoinHandle};
use std::{io, mem};

use dxpu_tlp::Lane;

pub(super) use self::bell::Bell;
use super::handshake::Role;
use super::wire::Wire;
use super::{Down, Link};
use crate::Counters;
use crate::frame::{Header, Terms};

/// What the lanes have to tell their owner.
#[derive(Default)]
struct News {
    counters: Counters,
    failure: Option<Down>,
}

#[derive(Default)]
struct Shared {
    news: Mutex<News>,
    has_news: AtomicBool,
    stop: AtomicBool,
}

impl Shared {
    fn news(&self) -> MutexGuard<'_, News> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An epoch's further lanes.
pub(super) struct Lanes {
    /// Until they are started.
    idle: Vec<Link>,
    threads: Vec<(JoinHandle<()>, Waker)>,
    shared: Arc<Shared>,
    /// The process that has the threads: a forked child has not.
    process: u32,
}

impl Link {
    /// Opens lanes for the next epoch until there are `wanted`, or the transport or the system has
    /// no more. Returns how many of those there are.
    pub(super) fn open_lanes(&mut self, wanted: u8) -> u8 {
        let count = |link: &Self| link.spare_lanes.len() as u8 + 1;
        while count(self) < wanted && self.open_lane(count(self)).is_ok() {}
        count(self).min(wanted)
    }

    fn open_lane(&mut self, number: u8) -> io::Result<()> {
        if self.bell.is_none() {
            self.bell = Some(Bell::new()?);
        }
        let (transport, bell) = (self.wire.transport.lane(number)?, Bell::new()?);
        let role = if let Role::Calling(_) = self.role { Role::Host } else { self.role };
        let wire = Wire::new(transport, number, self.settings.key, self.wire.now);
        let mut lane = Self::new(wire, self.route, self.settings, role);
        lane.bell = Some(bell);
        self.spare_lanes.push(lane);
        Ok(())
    }

    /// Begins this epoch on the lanes that were opened for it.
    pub(super) fn begin_lanes(
        &mut self,
        terms: Terms,
        credits: [u32; 3],
        peer: &Header,
    ) -> Option<Box<Lanes>> {
        let mut idle = mem::take(&mut self.spare_lanes);
        idle.truncate(usize::from(terms.lanes) - 1);
        idle.retain_mut(|lane| {
            (lane.epoch, lane.wire.now) = (self.epoch, self.wire.now);
            lane.begin(terms, credits, peer)
        });
        let (threads, shared, process) = (Vec::new(), Arc::default(), std::process::id());
        (!idle.is_empty()).then(|| Box::new(Lanes { idle, threads, shared, process }))
    }

    /// Starts the threads of the further lanes that this epoch has. `make` gets the wakers of this
    /// link's thread and of theirs, and returns what runs on them. They end before the epoch does.
    pub fn start_lanes(&mut self, make: impl FnOnce(&Waker, &[Waker]) -> Vec<Box<dyn Lane>>) {
        let lanes = self.session.as_mut().and_then(|session| session.lanes.as_mut());
        let Some(lanes) = lanes.filter(|lanes| !lanes.idle.is_empty()) else { return };
        let waker = |bell: &Option<Arc<Bell>>| Waker::from(bell.clone().expect("opened with one"));
        let wakers: Vec<_> = lanes.idle.iter().map(|lane| waker(&lane.bell)).collect();
        let ends = make(&waker(&self.bell), &wakers);
        for ((mut link, end), own) in lanes.idle.drain(..).zip(ends).zip(wakers) {
            let (shared, owner) = (Arc::clone(&lanes.shared), waker(&self.bell));
            link.set_time(self.wire.now);
            let builder = Builder::new().name(format!("lane-{}", link.wire.lane));
            // A lane without a thread never answers, and so is never used.
            let thread = builder.spawn(move || thread::run(link, end, &shared, &owner));
            lanes.threads.extend(thread.map(|thread| (thread, own)));
        }
    }
}

impl Lanes {
    /// Adds what they have counted. Fails if one that was in use is down.
    #[inline]
    pub(super) fn check(&self, counters: &mut Counters) -> Result<(), Down> {
        let has_news = &self.shared.has_news;
        if !(has_news.load(Ordering::Relaxed) && has_news.swap(false, Ordering::Acquire)) {
            return Ok(());
        }
        let news = mem::take(&mut *self.shared.news());
        counters.add(&news.counters);
        news.failure.map_or(Ok(()), Err)
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return mem::forget(mem::take(&mut self.threads));
        }
        self.shared.stop.store(true, Ordering::SeqCst);
        self.threads.iter().for_each(|(_, waker)| waker.wake_by_ref());
        self.threads.drain(..).for_each(|(thread, _)| drop(thread.join()));
    }
}
