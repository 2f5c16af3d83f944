//! The host's half: it pushes its changes ahead of each access to the device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use dxpu_tlp::memory::Region;
use dxpu_tlp::{Sink, Time, Tlp};

use crate::ledger::{Ledger, Reader};
use crate::message::{Message, Outbox, PIECE, Stretch};
use crate::pages::{MAX_KEPT, Page, Pages, WORDS};
use crate::written::{Tracker, Writers, place};
use crate::{Error, PAGE, pages_of};

/// A guest's IOMMU unmaps a buffer page by page. Unmaps this close together share one flush.
const SAME_UNMAP: Duration = Duration::from_millis(1);
/// A ledger covers all of its memory, so it is asked only once one part in so many is mapped.
const WORTH_ASKING: usize = 16;
/// Maps and unmaps leave with an access or a flush. With so many waiting, any unmap asks for one.
const MAX_WAITING: usize = 1024;

/// The host's end of a mirror.
pub struct HostSide {
    pages: Pages,
    /// The last map or unmap, held back so that its neighbours can join it.
    open: Option<Message<'static>>,
    serial: u32,
    /// Under which the memory at each place was last kept, and the last ticket given.
    tickets: BTreeMap<u64, u64>,
    ticket: u64,
    tracker: Tracker,
    untracked: BTreeSet<u64>,
    ledger: Option<Reader>,
    /// The place in this process and the address of each page that the ledger covers.
    listed: BTreeSet<(u64, u64)>,
    /// Those of them that were mapped since the last push.
    unpushed: Vec<u64>,
    /// The pages that the push under way has yet to compare.
    to_compare: Vec<u64>,
    ledger_reads: u64,
    flushes_asked: u64,
    flushes_done: u64,
    /// How many `Changes` had been made at the last `Flush`, and applied at its `Flushed`.
    at_flush: (u64, u64),
    /// The bytes mapped and unmapped since the last echo was asked for, and the echoes to come.
    unechoed: u64,
    echoes: u64,
    ordered: bool,
    /// When the last unmap ended, if the host has done nothing else since.
    last_unmap: Option<Time>,
    /// The most pages that were mapped before any unmap.
    most_pages: usize,
}

impl HostSide {
    /// Takes up the offer that a box makes, ahead of its first completion, for a device that
    /// needs a mirror.
    pub fn accept(offer: &Tlp<'_>) -> Result<Self, Error> {
        let limit = match Message::parse(offer)? {
            Message::Offer { limit } => limit,
            other => return Err(other.unexpected()),
        };
        Ok(Self {
            pages: Pages::new(limit),
            open: None,
            serial: 0,
            tickets: BTreeMap::new(),
            ticket: 0,
            tracker: Tracker::default(),
            untracked: BTreeSet::new(),
            ledger: None,
            listed: BTreeSet::new(),
            unpushed: Vec::new(),
            to_compare: Vec::new(),
            ledger_reads: 0,
            flushes_asked: 0,
            flushes_done: 0,
            at_flush: (0, 0),
            unechoed: 0,
            echoes: 0,
            ordered: false,
            last_unmap: None,
            most_pages: 0,
        })
    }

    /// Takes any later message of the box's.
    pub fn receive(&mut self, tlp: &Tlp<'_>) -> Result<(), Error> {
        match Message::parse(tlp)? {
            Message::Changes { heard, runs } => self.pages.apply(heard, runs),
            Message::Echo if self.echoes > 0 => {
                self.echoes -= 1;
                Ok(())
            }
            Message::Flushed { token, ordered } if token <= self.flushes_asked => {
                (self.flushes_done, self.ordered) = (token, ordered);
                self.at_flush.1 = self.outbox().heard;
                Ok(())
            }
            other => Err(other.unexpected()),
        }
    }

    fn outbox(&mut self) -> &mut Outbox {
        &mut self.pages.reporter.outbox
    }

    fn close(&mut self) {
        let Some(message @ (Message::Map { pages, .. } | Message::Unmap(pages))) = self.open.take()
        else {
            return;
        };
        self.outbox().push(message);
        self.unechoed += pages.size;
        if self.unechoed >= PIECE {
            self.outbox().push(Message::Echo);
            (self.unechoed, self.echoes) = (0, self.echoes + 1);
        }
    }

    /// Learns from `ledger` what is written in later maps of its memory. Only the first counts.
    pub fn heed(&mut self, ledger: &Arc<Ledger>) {
        self.ledger.get_or_insert_with(|| Reader::new(ledger.clone()));
    }

    /// Mirrors `memory` at `address`, where nothing is mapped. Its contents go with the next push.
    pub fn map(
        &mut self,
        address: u64,
        memory: &Region,
        writable: bool,
        writers: Writers,
    ) -> Result<(), Error> {
        let size = memory.len() as u64;
        let pages = pages_of(address, size)?;
        if !(memory.as_ptr() as u64).is_multiple_of(PAGE) {
            return Err(Error::Pages { address: memory.as_ptr() as u64, size });
        }
        self.pages.admit(size)?;
        let tracked = writers == Writers::ThisProcess && self.tracker.add(address, memory);
        let listed = self
            .ledger
            .as_ref()
            .is_some_and(|it| place(it.ledger.memory()).contains(&place(memory).start));
        for (page, live) in
            pages.filter_map(|page| Some((page, memory.part(page - address, PAGE)?)))
        {
            let place = place(&live).start;
            let ticket = self.tickets.remove(&place).unwrap_or(0);
            let new = Stretch { address: page, size: PAGE, ticket };
            let joined = match &mut self.open {
                Some(Message::Map { pages, writable: same, .. }) => {
                    *same == writable && pages.join(new)
                }
                _ => false,
            };
            if !joined {
                self.close();
                self.serial = self.serial.wrapping_add(1);
                self.open = Some(Message::Map { pages: new, serial: self.serial, writable });
            }
            let mut entry = Page::new(live, self.serial, true, writable);
            (entry.baseline, entry.fresh) = (self.pages.redeem(new, page), true);
            self.pages.table.insert(page, entry);
            if tracked {
                self.to_compare.push(page);
            } else if listed {
                self.listed.insert((place, page));
                self.unpushed.push(page);
            } else {
                self.untracked.insert(page);
            }
        }
        self.last_unmap = None;
        Ok(())
    }

    /// Says that the driver polls these bytes: the box publishes them after all else.
    pub fn declare_control(&mut self, address: u64, size: u64) {
        self.close();
        self.outbox().push(Message::Control { address, size });
    }

    /// Starts a push. The access that it precedes may go once [`HostSide::send`] returns true.
    pub fn push(&mut self) {
        self.close();
        self.last_unmap = None;
        self.to_compare.extend(self.untracked.iter().rev());
        self.tracker.take_written(&mut self.to_compare);
        let Some(reader) = &self.ledger else { return };
        if self.listed.len() * PAGE as usize * WORTH_ASKING < reader.ledger.memory().len() {
            self.unpushed.clear();
            return self.to_compare.extend(self.listed.iter().rev().map(|&(_, page)| page));
        }
        self.to_compare.append(&mut self.unpushed);
        for written in reader.take() {
            let pages = self.listed.range((written.start, 0)..(written.end, 0));
            self.to_compare.extend(pages.map(|&(_, page)| page));
        }
        self.to_compare.sort_unstable_by(|a, b| b.cmp(a));
        self.to_compare.dedup();
        self.ledger_reads += 1;
    }

    /// Sends what `out` has room for, and says whether that was everything and the box keeps up.
    pub fn send(&mut self, out: &mut dyn Sink) -> bool {
        while self.outbox().send(out, 1) {
            let Some(address) = self.to_compare.pop() else {
                return self.outbox().send(out, 0) && self.echoes == 0;
            };
            self.close();
            if let Some(page) = self.pages.table.get_mut(&address) {
                self.pages.reporter.report(address, page, 0..WORDS);
            }
        }
        false
    }

    /// Starts to unmap a range: asks for the device's last changes, if it can have made any.
    /// Send and receive until [`HostSide::is_flushed`], then call [`HostSide::unmap`].
    pub fn flush_for_unmap(&mut self, now: Time, address: u64, size: u64) {
        self.most_pages = self.most_pages.max(self.pages.table.len());
        // With control ranges, whatever the driver has seen came after its data.
        let shared = self.ordered && self.last_unmap.is_some_and(|last| now - last < SAME_UNMAP);
        let piled_up = self.outbox().waiting() >= MAX_WAITING;
        let mut pages = self.pages.table.range(address..address.saturating_add(size));
        if shared {
            return;
        }
        self.last_unmap = None;
        if pages.any(|(_, page)| page.accepts || piled_up) {
            self.close();
            self.flushes_asked += 1;
            self.pages.reporter.outbox.push(Message::Flush { token: self.flushes_asked });
            self.at_flush.0 = self.outbox().changes;
            self.last_unmap = Some(now);
        }
    }

    /// The longest to wait for a box that keeps sending: a second for each MiB, and half a minute.
    pub fn patience(&self) -> Duration {
        let pages = self.most_pages.max(self.pages.table.len());
        Duration::from_secs(30 + ((pages as u64 * PAGE) >> 20))
    }

    /// Whether the box has answered every flush.
    pub fn is_flushed(&self) -> bool {
        self.flushes_done == self.flushes_asked
    }

    /// A ticket for a page whose baseline is the one that the box had at the last `Flushed`.
    fn ticket_for(&mut self, address: u64) -> Option<u64> {
        let (made, heard) = self.at_flush;
        let flushed =
            self.last_unmap.is_some() && self.is_flushed() && self.outbox().changes == made;
        let settled =
            |page: &&Page| flushed && page.accepts && !page.crossed && page.heard_in <= heard;
        let place = self.pages.table.get(&address).filter(settled)?.place();
        if self.tickets.len() > 2 * MAX_KEPT {
            self.tickets.clear();
        }
        self.ticket += PAGE;
        self.tickets.insert(place, self.ticket);
        Some(self.ticket)
    }

    /// Stops mirroring a range. Nothing of the device's reaches it after this.
    pub fn unmap(&mut self, now: Time, address: u64, size: u64) {
        let range = address..address.saturating_add(size);
        let mapped: Vec<(u64, u64)> = self
            .pages
            .table
            .range(range.clone())
            .map(|(&address, page)| (page.place(), address))
            .collect();
        for &(place, address) in &mapped {
            self.listed.remove(&(place, address));
            let ticket = if mapped.len() <= MAX_KEPT { self.ticket_for(address) } else { None };
            let page = Stretch { address, size: PAGE, ticket: ticket.unwrap_or(0) };
            self.pages.remove(page);
            self.untracked.remove(&address);
            let joined = match &mut self.open {
                Some(Message::Unmap(open)) => open.join(page),
                _ => false,
            };
            if !joined {
                self.close();
                self.open = Some(Message::Unmap(page));
            }
            self.last_unmap = self.last_unmap.map(|_| now);
        }
        // A guest could otherwise map and unmap for ever, with no access between.
        if self.unpushed.len() > 2 * self.listed.len() {
            self.unpushed.sort_unstable();
            self.unpushed.dedup();
            self.unpushed.retain(|page| self.pages.table.contains_key(page));
        }
        for rest in self.tracker.remove(range) {
            self.untracked.extend(self.pages.table.range(rest).map(|(&page, _)| page));
        }
    }

    /// Reports each of its counters by name.
    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.pages.counters(report);
        report("mirror_ledger_reads", self.ledger_reads);
        report("mirror_flushes", self.flushes_asked);
    }
}
