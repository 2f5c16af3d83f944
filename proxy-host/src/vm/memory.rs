//! The guest's RAM, through the files that QEMU sends with its DMA maps.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use dxpu_tlp::memory::Region;
use memmap2::MmapOptions;

use crate::{Ledger, Watched};

/// Each file is mapped once and whole: with a guest IOMMU, maps come for every page of every DMA.
#[derive(Default)]
pub(super) struct GuestMemory {
    /// By device and inode, with whether the mapping can be written.
    files: HashMap<(u64, u64), (Region, bool)>,
    qemu: Option<Arc<Watched>>,
    /// If QEMU is watched, all of the guest's devices share each file's ledger and its mapping.
    pub(super) ledgers: Vec<Arc<Ledger>>,
}

impl GuestMemory {
    pub(super) fn new(qemu: Option<Arc<Watched>>) -> Self {
        Self { qemu, ..Self::default() }
    }

    /// `size` bytes at `offset` in the file `fd`.
    pub(super) fn part(
        &mut self,
        fd: OwnedFd,
        offset: u64,
        size: u64,
        writable: bool,
    ) -> io::Result<Region> {
        let file = File::from(fd);
        let facts = file.metadata()?;
        let key = (facts.dev(), facts.ino());
        let fits = |(memory, can_write): &(Region, bool)| {
            memory.len() as u64 == facts.len() && (*can_write || !writable)
        };
        if !self.files.get(&key).is_some_and(fits) {
            let whole = || Ok(Region::from(MmapOptions::new().map_raw(&file)?));
            let mapped = match &self.qemu {
                Some(qemu) => {
                    let ledger = qemu.ledger(&file, whole).map_err(|error| {
                        io::Error::other(format!(
                            "cannot track the guest's writes (is DXPU_QEMU a script?): {error}"
                        ))
                    })?;
                    self.ledgers.push(ledger.clone());
                    Ok(ledger.memory().clone())
                }
                None => whole(),
            };
            let mapped = match mapped {
                Err(_) if !writable => (MmapOptions::new().map_raw_read_only(&file)?.into(), false),
                mapped => (mapped?, true),
            };
            self.files.insert(key, mapped);
        }
        let outside = || {
            io::Error::other(format!(
                "{size} bytes at {offset:#x} are outside the file of the guest's RAM"
            ))
        };
        self.files[&key].0.part(offset, size).ok_or_else(outside)
    }
}
