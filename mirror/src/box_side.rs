//! The box's half: it sweeps the mirror for what the device wrote.

use std::collections::BTreeSet;
use std::io;
use std::ops::{Range, RangeInclusive};

use dxpu_tlp::memory::Region;
use dxpu_tlp::{Bdf, Sink, Tlp};

use crate::message::{Message, Stretch};
use crate::pages::{Page, Pages, WORDS, Words};
use crate::written::Tracker;
use crate::{Error, PAGE, pages_of};

/// The most control ranges that a device can have.
const MAX_CONTROL: usize = 4096;
/// A sweep passes over aligned blocks of this size in which the device may write nothing.
pub const BLOCK: u64 = 2 << 20;

/// Where the mirror's pages come from.
pub trait Memory {
    /// A page, with any contents, that the device reaches at `address`.
    fn take(&mut self, address: u64) -> io::Result<Region>;

    /// The page at `address` is no longer needed.
    fn give_back(&mut self, address: u64);

    /// The whole [`BLOCK`] at `address`, of which a page has been taken, if only this process's
    /// threads write it.
    fn own_block(&self, _address: u64) -> Option<Region> {
        None
    }
}

/// The box's end of a mirror. Its `out` must wait for room rather than have none.
pub struct BoxSide {
    pages: Pages,
    /// The blocks that may have a writable page: those that each sweep compares, and those of
    /// which the kernel lists the written pages.
    compared: BTreeSet<u64>,
    tracked: BTreeSet<u64>,
    tracker: Tracker,
    /// Pages of the latter that the next sweep compares.
    written: Vec<u64>,
    /// Whole words, sorted and apart.
    control: Vec<Range<u64>>,
    declared: bool,
    flush: Option<u64>,
    sweeps: u64,
}

/// The words of the page at `address` that lie in `range`.
fn words_in(address: u64, range: &Range<u64>) -> Range<usize> {
    let word = |at: u64| (at.saturating_sub(address).min(PAGE) / 8) as usize;
    word(range.start)..word(range.end)
}

fn pages_in(block: u64) -> RangeInclusive<u64> {
    block..=block + (BLOCK - 1)
}

impl BoxSide {
    /// A mirror of at most `limit` bytes, which the function `id` offers to the host.
    pub fn offer(limit: u64, id: Bdf, out: &mut dyn Sink) -> Self {
        let mut pages = Pages::new(limit);
        let outbox = &mut pages.reporter.outbox;
        outbox.requester = id;
        outbox.push(Message::Offer { limit });
        outbox.send(out, 0);
        Self {
            pages,
            compared: BTreeSet::new(),
            tracked: BTreeSet::new(),
            tracker: Tracker::default(),
            written: Vec::new(),
            control: Vec::new(),
            declared: false,
            flush: None,
            sweeps: 0,
        }
    }

    /// Takes a message of the host's. Then see to [`BoxSide::owes_sweep`] and [`BoxSide::answer`].
    pub fn receive(&mut self, tlp: &Tlp<'_>, memory: &mut dyn Memory) -> Result<(), Error> {
        match Message::parse(tlp)? {
            Message::Changes { heard, runs } => {
                self.pages.reporter.earlier = None;
                self.pages.apply(heard, runs)?
            }
            Message::Map { pages, serial, writable } => {
                let addresses = pages_of(pages.address, pages.size)?;
                self.pages.reporter.earlier = None;
                self.unmap(Stretch { ticket: 0, ..pages }, memory);
                self.pages.admit(pages.size)?;
                for address in addresses {
                    let live =
                        memory.take(address).map_err(|cause| Error::Memory { address, cause })?;
                    let mut page = Page::new(live, serial, writable, true);
                    page.start_as(self.pages.redeem(pages, address));
                    self.pages.table.insert(address, page);
                    if writable {
                        self.watch(address & !(BLOCK - 1), memory);
                    }
                }
            }
            Message::Unmap(pages) if pages.ticket == 0 || self.pages.reporter.earlier.is_some() => {
                self.unmap(pages, memory)
            }
            Message::Echo => self.pages.reporter.outbox.push(Message::Echo),
            Message::Control { address, size } => {
                self.add_control(address, size);
                self.declared = true;
            }
            Message::Flush { token } => self.flush = Some(token),
            other => return Err(other.unexpected()),
        }
        Ok(())
    }

    /// Whether the host waits for a sweep.
    pub fn owes_sweep(&self) -> bool {
        self.flush.is_some()
    }

    /// Sends any other answer that the host waits for, and says whether there was one.
    pub fn answer(&mut self, out: &mut dyn Sink) -> bool {
        let outbox = &mut self.pages.reporter.outbox;
        outbox.waiting() > 0 && outbox.send(out, 0)
    }

    fn watch(&mut self, block: u64, memory: &dyn Memory) {
        if !self.compared.contains(&block) && !self.tracked.contains(&block) {
            let tracked = memory.own_block(block).is_some_and(|own| self.tracker.add(block, &own));
            if tracked { &mut self.tracked } else { &mut self.compared }.insert(block);
        }
    }

    fn unmap(&mut self, pages: Stretch, memory: &mut dyn Memory) {
        let (range, removed) = (pages.range(), self.pages.remove(pages));
        let Some(&first) = removed.first() else { return };
        let table = &self.pages.table;
        // A control range ends with its memory, and what is left of it is data.
        for ended in self.control.extract_if(.., |it| range.start < it.end && it.start < range.end)
        {
            let rest = table.range(ended.start & !(PAGE - 1)..ended.end);
            self.written.extend(rest.map(|(&address, _)| address));
        }
        let is_empty = |block: &u64| table.range(pages_in(*block)).next().is_none();
        for block in self.tracked.extract_if(first & !(BLOCK - 1)..range.end, is_empty) {
            self.tracker.remove(block..block + PAGE);
        }
        removed.into_iter().for_each(|address| memory.give_back(address));
    }

    /// Notes that the driver learns from these bytes that others are ready.
    pub fn add_control(&mut self, address: u64, size: u64) {
        let mut new = address & !7..address.saturating_add(size).saturating_add(7) & !7;
        if size == 0 || self.control.len() == MAX_CONTROL {
            return;
        }
        let first = self.control.partition_point(|old| old.end <= new.start);
        let end = self.control.partition_point(|old| old.start < new.end);
        for old in self.control.drain(first..end) {
            new = new.start.min(old.start)..new.end.max(old.end);
        }
        self.control.insert(first, new);
    }

    /// Whether the host's driver has said that it polls.
    pub fn is_polled(&self) -> bool {
        self.declared && !self.control.is_empty()
    }

    /// Whether nothing is mapped.
    pub fn is_empty(&self) -> bool {
        self.pages.table.is_empty()
    }

    /// The parts of control ranges that have changed, from the top down.
    fn changed_control(&self) -> impl Iterator<Item = (u64, &Page, Range<usize>)> {
        let parts = self.control.iter().rev().flat_map(|range| {
            let pages = self.pages.table.range(range.start & !(PAGE - 1)..range.end).rev();
            pages.map(|(&address, page)| (address, page, words_in(address, range)))
        });
        parts.filter(|(_, page, words)| page.sends && page.differs(words.clone()))
    }

    /// Whether the device has written a control range. This is cheap, and a sweep is not.
    pub fn control_changed(&self) -> bool {
        self.changed_control().next().is_some()
    }

    /// Sends all that the device has written: data first, then the control ranges as they were
    /// before the data was read.
    pub fn sweep(&mut self, out: &mut dyn Sink) {
        let snapshots: Vec<(u64, Range<usize>, Box<Words>)> = self
            .changed_control()
            .map(|(address, page, words)| (address, words.clone(), page.snapshot(words)))
            .collect();
        let Pages { table, reporter, .. } = &mut self.pages;
        let mut send_data = |address: u64, page: &mut Page| {
            let control = &self.control[self.control.partition_point(|it| it.end <= address)..];
            let inside = control.iter().map(|range| words_in(address, range));
            let mut start = 0;
            for skipped in
                inside.take_while(|words| words.start < WORDS).chain(std::iter::once(WORDS..WORDS))
            {
                reporter.report(address, page, start..skipped.start);
                start = skipped.end;
            }
            reporter.outbox.send(out, 1);
        };
        self.tracker.take_written(&mut self.written);
        for address in self.written.drain(..) {
            if let Some(page) = table.get_mut(&address).filter(|page| page.sends) {
                send_data(address, page);
            }
        }
        self.compared.retain(|&block| {
            let writable = table.range_mut(pages_in(block)).filter(|(_, page)| page.sends);
            writable.map(|(&address, page)| send_data(address, page)).count() > 0
        });
        for (address, words, snapshot) in snapshots.into_iter().rev() {
            if let Some(page) = table.get_mut(&address) {
                reporter.publish(address, page, words, snapshot);
            }
        }
        if let Some(token) = self.flush.take() {
            reporter.outbox.push(Message::Flushed { token, ordered: !self.control.is_empty() });
            // The host may unmap a page before any later changes to it arrive.
            reporter.earlier = Some(Default::default());
        }
        reporter.outbox.send(out, 0);
        self.sweeps += 1;
    }

    /// Reports each of its counters by name.
    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.pages.counters(report);
        report("mirror_sweeps", self.sweeps);
    }
}
