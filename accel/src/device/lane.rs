//! A further DMA engine, on the thread of a lane.

use std::sync::mpsc::{Receiver, Sender};
use std::task::Waker;

use dxpu_tlp::memory::Region;
use dxpu_tlp::{Kind, Lane, Run, Sink, Time, Tlp};

use super::dma::{Counters, DmaError, Engine, Limits, Owner, Part, Tuning};

pub(super) enum Order {
    Configure(Limits, Tuning),
    Start(Part, Region),
    Abandon,
}

pub(super) enum News {
    Works,
    Ended(Part, Result<(), DmaError>, Counters),
}

pub(super) struct LaneEngine {
    pub(super) number: usize,
    pub(super) engine: Engine,
    pub(super) limits: Limits,
    pub(super) orders: Receiver<Order>,
    pub(super) news: Sender<(usize, News)>,
    pub(super) function: Waker,
    pub(super) works: bool,
}

impl LaneEngine {
    fn tell(&self, news: News) {
        // A function that has been reset does not care.
        let _ = self.news.send((self.number, news));
        self.function.wake_by_ref();
    }
}

impl Lane for LaneEngine {
    #[inline]
    fn receive(&mut self, tlp: &Tlp<'_>, out: &mut dyn Sink) {
        if !self.engine.complete(tlp, &self.limits) {
            self.engine.counters.unexpected_completions += 1;
            out.refuse(&tlp.header, self.limits.id, dxpu_tlp::Status::Unsupported);
        }
    }

    #[inline]
    fn receive_run(&mut self, run: &Run<'_>, out: &mut dyn Sink) -> bool {
        if run.first().kind() != Kind::CplD {
            return false;
        }
        if !run.has_many_tags() {
            return self.engine.complete_run(run, &self.limits);
        }
        (0..run.count()).for_each(|index| self.receive(&run.tlp(index), out));
        true
    }

    fn poll(&mut self, now: Time, out: &mut dyn Sink) -> Time {
        if !std::mem::replace(&mut self.works, true) {
            self.tell(News::Works);
        }
        for order in self.orders.try_iter() {
            match order {
                Order::Configure(limits, tuning) => {
                    self.limits = limits;
                    self.engine.tune(tuning);
                }
                Order::Start(part, memory) => {
                    self.engine.start(now, part.write, Owner::Part(part), part.address, memory);
                }
                Order::Abandon => self.engine.abandon(now),
            }
        }
        let mut next = self.engine.issue(now, self.limits, out).min(self.engine.retire(now));
        if !self.engine.finished.is_empty() {
            next = now;
        }
        while let Some((Owner::Part(part), result)) = self.engine.next_finished(now) {
            let counters = std::mem::take(&mut self.engine.counters);
            self.tell(News::Ended(part, result, counters));
        }
        next
    }
}
