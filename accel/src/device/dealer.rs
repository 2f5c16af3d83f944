//! Deals long transfers out to the engines of a path's lanes, and puts their ends back in order.
//!
//! Lane *n* makes its requests as phantom function *n*, so it has tags of its own, and with Relaxed
//! and ID-Based Ordering, so PCIe lets them pass those of the other lanes (§2.4.1). So that
//! nothing passes the writes of a transfer that has ended, each lane flushes its part of a shared
//! one. A short transfer stays on lane 0, and is flushed only when a shared one follows it.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::Waker;

use dxpu_tlp::memory::Region;
use dxpu_tlp::{Bdf, Lane, MAX_PAYLOAD, TagWidth, Time};

use super::dma::{DmaError, Engine, Limits, Owner, Part, Tuning};
use super::lane::{LaneEngine, News, Order};

/// Attr\[2:1\].
const UNORDERED: u8 = 0b110;
/// The smallest part, which lane 0 moves sooner than another lane wakes up, and the largest.
const PART: (usize, usize) = (128 << 10, 256 << 10);
/// What one lane is dealt in advance, each way: more than its tags can ask for.
const BACKLOG: usize = 4 << 20;

struct Transfer {
    owner: Owner,
    address: u64,
    memory: Region,
    dealt: usize,
    parts_out: usize,
    /// Whether the writes that ended before it are known, or about to be known, to have landed.
    is_fenced: bool,
    error: Option<DmaError>,
}

/// The transfers of one direction.
#[derive(Default)]
struct Line {
    transfers: VecDeque<Transfer>,
    /// The number of the first, and the index of the first that is not all dealt.
    first: u64,
    dealing: usize,
}

/// Lane 0 has no thread to tell.
#[derive(Default)]
struct Hand {
    thread: Option<(Sender<Order>, Waker)>,
    works: bool,
    /// Bytes that it has not finished, of reads and of writes.
    load: [usize; 2],
}

impl Hand {
    fn order(&self, order: Order) {
        if let Some((orders, waker)) = &self.thread {
            // A thread ends only with its path.
            let _ = orders.send(order);
            waker.wake_by_ref();
        }
    }
}

#[derive(Default)]
pub(super) struct Dealer {
    /// None on a path with one lane.
    hands: Vec<Hand>,
    news: Option<Receiver<(usize, News)>>,
    lines: [Line; 2],
    /// The function's, and whether it may use phantoms.
    setup: Option<(Limits, Tuning, bool)>,
    /// How many lanes share its tags and rates, and whether lane 0 keeps to its share just now.
    sharers: usize,
    is_sharing: bool,
    /// An address of the writes that have ended on lane 0 without a flush.
    unflushed: Option<u64>,
    fences_out: usize,
}

impl Tuning {
    /// One lane's part of the limits. With all the tags that there are, each has all of its own.
    fn share(self, lane: usize, lanes: usize) -> Self {
        let (lane, lanes) = (lane as u64, lanes as u64);
        let rate = |rate: u64| rate.div_ceil(lanes);
        Self {
            tags: if self.has_few_tags() { (self.tags + lanes - 1 - lane) / lanes } else { 0 },
            read_rate: rate(self.read_rate),
            write_rate: rate(self.write_rate),
            link_rate: rate(self.link_rate),
            ..self
        }
    }

    fn has_few_tags(&self) -> bool {
        (1..TagWidth::Ten.range().len() as u64).contains(&self.tags)
    }
}

impl Dealer {
    pub(super) fn add_lanes(
        &mut self,
        limits: Limits,
        own: &Waker,
        wakers: &[Waker],
    ) -> Vec<Box<dyn Lane>> {
        let (news, inbox) = channel();
        (self.hands, self.news) = (vec![Hand { works: true, ..Hand::default() }], Some(inbox));
        let add = |(index, waker): (usize, &Waker)| {
            let (sender, orders) = channel();
            self.hands.push(Hand { thread: Some((sender, waker.clone())), ..Hand::default() });
            Box::new(LaneEngine {
                number: index + 1,
                engine: Engine::new(),
                limits,
                orders,
                news: news.clone(),
                function: own.clone(),
                works: false,
            }) as Box<dyn Lane>
        };
        wakers.iter().enumerate().map(add).collect()
    }

    #[inline]
    pub(super) fn has_lanes(&self) -> bool {
        !self.hands.is_empty()
    }

    /// Whether lanes other than 0 have work.
    pub(super) fn has_dealt(&self) -> bool {
        self.hands.iter().skip(1).any(|hand| hand.load != [0; 2])
    }

    pub(super) fn configure(&mut self, engine: &mut Engine, setup: (Limits, Tuning, bool)) {
        let (limits, tuning, phantoms) = *self.setup.insert(setup);
        let working = self.hands.iter().filter(|hand| hand.works);
        let most = if tuning.has_few_tags() { tuning.tags as usize } else { usize::MAX };
        self.sharers = if phantoms { working.count().min(most) } else { 1 };
        let working = self.hands.iter().enumerate().filter(|(_, hand)| hand.works);
        for (place, (number, hand)) in working.enumerate().skip(1) {
            let id = Bdf::new(limits.id.bus(), limits.id.device(), number as u8);
            let bus_master = limits.bus_master && phantoms;
            let limits = Limits { id, bus_master, attributes: UNORDERED, ..limits };
            hand.order(Order::Configure(
                limits,
                tuning.share(place.min(self.sharers - 1), self.sharers),
            ));
        }
        if !limits.bus_master {
            // The write that said so did not wait for other lanes' writes, which may now be refused.
            let out = self.lines[1].transfers.iter_mut().filter(|transfer| transfer.parts_out > 0);
            out.for_each(|transfer| transfer.error = Some(DmaError::BusMasterOff));
        }
        self.is_sharing = false;
        engine.tune(tuning);
    }

    /// Drops every transfer. What the lanes still report of them is ignored.
    pub(super) fn abandon(&mut self) {
        self.fences_out = 0;
        for line in &mut self.lines {
            *line = Line { first: line.first + line.transfers.len() as u64, ..Line::default() };
        }
        for hand in self.hands.iter_mut().filter(|hand| hand.works) {
            hand.load = [0; 2];
            hand.order(Order::Abandon);
        }
    }

    pub(super) fn start(&mut self, write: bool, owner: Owner, address: u64, memory: Region) {
        let error = DmaError::of_range(address, &memory);
        let transfer =
            Transfer { owner, address, memory, dealt: 0, parts_out: 0, is_fenced: false, error };
        self.lines[usize::from(write)].transfers.push_back(transfer);
    }

    /// Takes what lane 0 has finished.
    pub(super) fn collect(&mut self, now: Time, engine: &mut Engine) {
        while let Some((owner, result)) = engine.next_finished(now) {
            let Owner::Part(part) = owner else {
                self.fences_out -= 1;
                continue;
            };
            if part.write && !part.flushed {
                self.unflushed = Some(part.address);
            }
            self.end(0, part, result);
        }
    }

    fn end(&mut self, lane: usize, part: Part, result: Result<(), DmaError>) {
        let (way, line) = (usize::from(part.write), &mut self.lines[usize::from(part.write)]);
        let Some(index) = part.transfer.checked_sub(line.first) else { return };
        let transfer = &mut line.transfers[index as usize];
        transfer.parts_out -= 1;
        transfer.error = transfer.error.or(result.err());
        self.hands[lane].load[way] -= part.bytes as usize;
    }

    /// Hears the lanes. `engine` is lane 0's.
    pub(super) fn listen(&mut self, engine: &mut Engine) {
        while let Some(Ok((lane, news))) = self.news.as_ref().map(Receiver::try_recv) {
            match news {
                News::Works => {
                    self.hands[lane].works = true;
                    self.setup.into_iter().for_each(|setup| self.configure(engine, setup));
                }
                News::Ended(part, result, counters) => {
                    engine.counters.add(&counters);
                    engine.timed_out |= result.is_err_and(DmaError::is_timeout);
                    self.end(lane, part, result);
                }
            }
        }
    }

    /// The next transfer that is over. Reads end in the order of their start, and so do writes.
    pub(super) fn finished(&mut self) -> Option<(Owner, Result<(), DmaError>)> {
        self.lines.iter_mut().find_map(|line| {
            let over = |transfer: &mut Transfer| transfer.parts_out == 0;
            let transfer = (line.dealing > 0).then(|| line.transfers.pop_front_if(over))??;
            (line.first, line.dealing) = (line.first + 1, line.dealing - 1);
            Some((transfer.owner, transfer.error.map_or(Ok(()), Err)))
        })
    }

    /// Gives each part to the lane that has least to do, so that a slow lane gets less.
    pub(super) fn deal(&mut self, now: Time, engine: &mut Engine) {
        let Some((_, tuning, _)) = self.setup else { return };
        for (way, line) in self.lines.iter_mut().enumerate() {
            // With few tags, all lanes are needed for even a short read.
            let least = if way == 0 && tuning.has_few_tags() { MAX_PAYLOAD } else { PART.0 };
            while let Some(transfer) = line.transfers.get_mut(line.dealing) {
                let (whole, address) = (transfer.memory.len(), transfer.address);
                if transfer.dealt == whole || transfer.error.is_some() {
                    line.dealing += 1;
                    continue;
                }
                let lanes = if whole > least { self.sharers } else { 1 };
                if lanes > 1
                    && !std::mem::replace(&mut transfer.is_fenced, true)
                    && let Some(written) = self.unflushed.take()
                {
                    engine.flush(now, Owner::Fence, written);
                    self.fences_out += 1;
                }
                if lanes > 1 && self.fences_out > 0 {
                    break;
                }
                let working = self.hands.iter_mut().enumerate().filter(|(_, hand)| hand.works);
                let idlest = working.take(lanes).min_by_key(|(_, hand)| hand.load[way]);
                let Some((lane, hand)) = idlest.filter(|(_, hand)| hand.load[way] < BACKLOG) else {
                    break;
                };
                let parts = whole.div_ceil(PART.1).next_multiple_of(lanes);
                let size = whole.div_ceil(parts).next_multiple_of(MAX_PAYLOAD).max(least);
                let (address, left) = (address + transfer.dealt as u64, whole - transfer.dealt);
                // Parts meet at the edge of a page, as requests do.
                let bytes = if left <= size { left } else { size - address as usize % MAX_PAYLOAD };
                let memory = transfer.memory.part(transfer.dealt as u64, bytes as u64);
                let memory = memory.expect("a part lies inside its transfer");
                let number = line.first + line.dealing as u64;
                let (write, flushed) = (way == 1, way == 1 && lanes > 1);
                let part = Part { write, flushed, transfer: number, address, bytes: bytes as u32 };
                (transfer.dealt, transfer.parts_out) =
                    (transfer.dealt + bytes, transfer.parts_out + 1);
                hand.load[way] += bytes;
                match lane {
                    0 => engine.start(now, part.write, Owner::Part(part), address, memory),
                    _ => hand.order(Order::Start(part, memory)),
                }
            }
        }
        if self.is_sharing != self.has_dealt() {
            self.is_sharing ^= true;
            engine.tune(if self.is_sharing { tuning.share(0, self.sharers) } else { tuning });
        }
    }
}
