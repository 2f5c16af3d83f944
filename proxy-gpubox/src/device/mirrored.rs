//! The mirror of a device whose DMA cannot be trapped: its memory, and when to sweep it.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use dxpu_mirror::{BoxSide, Memory, PAGE};
use dxpu_tlp::Tlp;
use dxpu_tlp::memory::Region;

use super::classes::Class;
use super::{Host, Iommu, Writers};

/// Memory enters the IOMMU in aligned pieces of this size, which is that of a huge page.
const CHUNK: u64 = dxpu_mirror::BLOCK;
/// So many unused chunks stay mapped: drivers use the same few addresses over and over.
const SPARE: usize = 16;
/// How soon after an access the control ranges are first checked, with and without interrupts.
const FIRST_CHECK: [Duration; 2] = [Duration::from_millis(4), Duration::from_micros(20)];
/// The checks slow down to this while nothing happens.
const LAST_CHECK: Duration = Duration::from_millis(50);
/// A sweep that nothing asked for may take one part in so many of the time.
const DUTY: u32 = 100;

/// The most memory that a mirror with this limit gives its device, however scattered the pages.
pub(crate) fn most_pinned(limit: u64) -> u64 {
    limit.saturating_mul(2).max(128 * CHUNK)
}

#[derive(Default)]
pub(super) struct Chunks {
    /// Each with the number of its pages that are in use.
    mapped: BTreeMap<u64, (Region, usize)>,
    spare: VecDeque<u64>,
}

impl Chunks {
    /// Some of the device's memory, within one page.
    pub(super) fn region(&self, address: u64, size: u64) -> Option<Region> {
        self.mapped.get(&(address & !(CHUNK - 1)))?.0.part(address % CHUNK, size)
    }
}

struct Source<'a> {
    chunks: &'a mut Chunks,
    iommu: &'a mut dyn Iommu,
    host: &'a mut Host,
}

impl Memory for Source<'_> {
    fn take(&mut self, address: u64) -> io::Result<Region> {
        let (start, Chunks { mapped, spare }) = (address & !(CHUNK - 1), &mut *self.chunks);
        let full = (mapped.len() as u64 + 1) * CHUNK > most_pinned(self.iommu.limit());
        let (chunk, used) = match mapped.entry(start) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if full => {
                return Err(io::Error::other("the pages are too scattered for its mirror-limit"));
            }
            Entry::Vacant(entry) => {
                entry.insert((self.iommu.map(self.host, start, CHUNK as usize)?, 0))
            }
        };
        let page = chunk
            .part(address - start, PAGE)
            .ok_or_else(|| io::Error::other("the map is too small"))?;
        if *used == 0 {
            spare.retain(|&other| other != start);
        }
        *used += 1;
        Ok(page)
    }

    fn give_back(&mut self, address: u64) {
        let start = address & !(CHUNK - 1);
        if let Some((_, used)) = self.chunks.mapped.get_mut(&start) {
            *used -= 1;
            self.chunks.spare.extend((*used == 0).then_some(start));
        }
    }

    fn own_block(&self, address: u64) -> Option<Region> {
        self.chunks.region(address, CHUNK).filter(|_| self.iommu.writers() == Writers::ThisProcess)
    }
}

pub(super) struct Mirrored {
    pub(super) side: BoxSide,
    chunks: Chunks,
    class: Class,
    active: Instant,
    checked: Instant,
    next_sweep: Instant,
}

impl Mirrored {
    pub(super) fn new(class: Class, limit: u64, host: &mut Host) -> Self {
        let (side, now) = (BoxSide::offer(limit, host.id, &mut host.link), Instant::now());
        Self { side, chunks: Chunks::default(), class, active: now, checked: now, next_sweep: now }
    }

    pub(super) fn receive(
        &mut self,
        tlp: &Tlp<'_>,
        iommu: &mut dyn Iommu,
        host: &mut Host,
    ) -> io::Result<()> {
        let source = &mut Source { chunks: &mut self.chunks, iommu, host };
        self.side.receive(tlp, source).map_err(io::Error::other)?;
        while self.chunks.spare.len() > SPARE {
            let Some(start) = self.chunks.spare.pop_front() else { break };
            iommu.unmap(host, start, CHUNK as usize)?;
            self.chunks.mapped.remove(&start);
        }
        if self.side.owes_sweep() {
            self.sweep(host);
        }
        if self.side.answer(&mut host.link) {
            host.link.flush();
        }
        Ok(())
    }

    /// Takes all memory from the device.
    pub(super) fn release(self, iommu: &mut dyn Iommu, host: &mut Host) -> io::Result<()> {
        self.chunks.mapped.keys().try_for_each(|&start| iommu.unmap(host, start, CHUNK as usize))
    }

    /// Called before the device sees a write to a BAR.
    pub(super) fn before_write(&mut self, bar: usize, offset: u64, bytes: &[u8]) {
        self.active = Instant::now();
        self.checked = self.active;
        if bar == 0 {
            self.class.watch(offset, bytes, &mut self.side, &self.chunks);
        }
    }

    pub(super) fn sweep(&mut self, host: &mut Host) {
        let start = Instant::now();
        self.side.sweep(&mut host.link);
        self.checked = Instant::now();
        self.next_sweep = self.checked + ((self.checked - start) * DUTY).max(LAST_CHECK);
    }

    /// Sweeps for a driver that polls, if that is due. Returns how long to wait before the next call.
    pub(super) fn tick(&mut self, host: &mut Host) -> Option<Duration> {
        if self.side.is_empty() {
            return None;
        }
        let first = FIRST_CHECK[usize::from(self.side.is_polled() || self.class.is_polled())];
        let pause = |this: &Self| (this.active.elapsed() / 8).clamp(first, LAST_CHECK);
        if self.checked.elapsed() >= pause(self) {
            self.checked = Instant::now();
            if self.side.control_changed() {
                self.sweep(host);
                self.active = self.checked;
            } else if self.checked >= self.next_sweep {
                self.sweep(host);
            }
        }
        Some(pause(self).saturating_sub(self.checked.elapsed()))
    }
}
