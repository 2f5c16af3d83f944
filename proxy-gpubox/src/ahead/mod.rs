//! Read-ahead: the box's proxy spots a device that reads host memory in sequence, and fetches in
//! front of it. `docs/read-ahead.md` argues that neither device nor driver can tell.

mod fetches;
mod stream;
mod tap;

use std::os::fd::BorrowedFd;
use std::task::Waker;

use dxpu_fabric::read_ahead::Notice;
use dxpu_tlp::{Delivery, Function, Lane, Run, Sink, Time, Tlp};

use self::tap::{State, Tap};

#[derive(Default)]
struct Counters {
    fetched: u64,
    served: u64,
    generations: u64,
    resent_reads: u64,
}

/// A function behind read-ahead, which is off until its host turns it on.
pub(crate) struct ReadAhead {
    function: Box<dyn Function>,
    /// `None` while it is off and no fetch is under way.
    state: Option<Box<State>>,
    counters: Counters,
}

impl ReadAhead {
    pub(crate) fn new(function: Box<dyn Function>) -> Self {
        Self { function, state: None, counters: Counters::default() }
    }

    #[cold]
    fn heed(&mut self, notice: Notice, tlp: &Tlp<'_>) {
        if notice == Notice::On {
            self.state.get_or_insert_default().host = Some(tlp.header.requester());
        }
        if let Some(state) = &mut self.state {
            state.end_stream();
            state.host.take_if(|_| notice == Notice::Off);
        }
    }
}

impl Function for ReadAhead {
    #[inline]
    fn receive(&mut self, now: Time, tlp: &Tlp<'_>, out: &mut dyn Sink) -> Delivery {
        if let Some(notice) = Notice::parse(&tlp.header) {
            self.heed(notice, tlp);
            return Delivery::Taken;
        }
        match &mut self.state {
            None => self.function.receive(now, tlp, out),
            Some(state) => Tap { state, counters: &mut self.counters, now, out }
                .arrive(tlp, &mut *self.function),
        }
    }

    #[inline]
    fn receive_run(&mut self, now: Time, run: &Run<'_>) -> bool {
        match &mut self.state {
            None => self.function.receive_run(now, run),
            Some(state) => state.arrive_run(now, run, &mut *self.function),
        }
    }

    #[inline]
    fn poll(&mut self, now: Time, out: &mut dyn Sink) -> Time {
        let Some(state) = &mut self.state else { return self.function.poll(now, out) };
        let next = Tap { state, counters: &mut self.counters, now, out }.poll(&mut *self.function);
        self.state.take_if(|state| state.is_over());
        next
    }

    fn reset(&mut self) {
        self.state = None;
        self.function.reset();
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.function.wakers()
    }

    fn lanes(&mut self, own: &Waker, lanes: &[Waker]) -> Vec<Box<dyn Lane>> {
        self.function.lanes(own, lanes)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.function.counters(report);
        report("read_ahead_bytes_fetched", self.counters.fetched);
        report("read_ahead_bytes_served", self.counters.served);
        report("read_ahead_generations", self.counters.generations);
        report("read_ahead_resent_reads", self.counters.resent_reads);
    }
}
