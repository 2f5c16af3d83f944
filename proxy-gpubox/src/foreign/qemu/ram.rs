//! The machine's RAM as a mirror: we share its file, and write the IOMMU's page directories in it.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use dxpu_mirror::BLOCK;
use dxpu_tlp::memory::Region;
use memmap2::MmapRaw;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::{LARGE_PAGE, READ_WRITE, catcher};
use crate::device::most_pinned;

/// The RAM below 4 GiB. The rest of the file follows from there on, and is the mirror's.
pub(super) const LOW: u64 = 16 << 20;
const HIGH: u64 = 1 << 32;
/// An entry for each block that the model can address.
pub(super) const DIRECTORIES: u64 = 0x20_0000;
/// With more, the RAM could reach the BARs.
pub(super) const MAX_LIMIT: u64 = 16 << 30;

pub(super) struct Ram {
    pub(super) file: File,
    pub(super) limit: u64,
    memory: Region,
    /// The file's unused blocks, longest unused first.
    free: VecDeque<u64>,
}

impl Ram {
    pub(super) fn new(limit: u64) -> io::Result<Self> {
        let file = File::from(memfd_create("dxpu-mirror", MFdFlags::MFD_CLOEXEC)?);
        let size = LOW + most_pinned(limit).next_multiple_of(BLOCK);
        file.set_len(size)?;
        let free = (LOW..size).step_by(BLOCK as usize).collect();
        Ok(Self { memory: MmapRaw::map_raw(&file)?.into(), file, limit, free })
    }

    fn entry(&self, address: u64) -> Option<&AtomicU64> {
        let offset = DIRECTORIES + 8 * (address / BLOCK);
        (address < catcher::SIZE).then(|| self.memory.atomic_u64(offset as usize))
    }

    /// Gives the model a block of zeroes at `address`.
    pub(super) fn map(&mut self, address: u64, size: usize) -> io::Result<Region> {
        let found = self.free.front().filter(|_| size as u64 == BLOCK).zip(self.entry(address));
        let (&block, entry) =
            found.ok_or_else(|| io::Error::other("a model reaches only addresses below 2^39"))?;
        entry.store((block - LOW + HIGH) | LARGE_PAGE | READ_WRITE, SeqCst);
        self.free.pop_front();
        Ok(self.memory.part(block, BLOCK).expect("a block lies in the file"))
    }

    /// Takes the block at `address` away. Free it once the IOMMU has forgotten it too.
    pub(super) fn unmap(&mut self, address: u64) -> Option<u64> {
        (self.entry(address)?.swap(0, SeqCst) & !(BLOCK - 1)).checked_sub(HIGH - LOW)
    }

    pub(super) fn free(&mut self, block: u64) -> io::Result<()> {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        fallocate(&self.file, punch, block as i64, BLOCK as i64)?;
        self.free.push_back(block);
        Ok(())
    }
}
