//! The memory that one device may reach: its IOMMU.

use std::collections::BTreeMap;

use dxpu_tlp::memory::Region;

use crate::Error;

#[derive(Clone)]
struct Mapping {
    address: u64,
    memory: Region,
    writable: bool,
}

impl Mapping {
    fn last(&self) -> u64 {
        self.address + (self.memory.len() as u64 - 1)
    }

    #[inline]
    fn holds(&self, address: u64, bytes: usize) -> bool {
        let offset = address.wrapping_sub(self.address);
        offset < self.memory.len() as u64 && bytes <= self.memory.len() - offset as usize
    }
}

#[derive(Default)]
pub(crate) struct Maps {
    by_address: BTreeMap<u64, Mapping>,
    /// The last hit for a read and for a write: most DMA goes where the last did.
    recent: [Option<Mapping>; 2],
}

impl Maps {
    /// The highest mapping with any byte from `first` to `last`.
    fn overlapping(&self, first: u64, last: u64) -> Option<&Mapping> {
        let (_, below) = self.by_address.range(..=last).next_back()?;
        (below.last() >= first).then_some(below)
    }

    pub(crate) fn insert(
        &mut self,
        address: u64,
        memory: Region,
        writable: bool,
    ) -> Result<(), Error> {
        let last = (memory.len() as u64).checked_sub(1).and_then(|rest| address.checked_add(rest));
        if last.is_none_or(|last| self.overlapping(address, last).is_some()) {
            return Err(Error::Mapping { address, bytes: memory.len() });
        }
        self.by_address.insert(address, Mapping { address, memory, writable });
        Ok(())
    }

    /// Takes over the mapping that `other` has at `address`, if it has one.
    pub(super) fn copy_from(&mut self, other: &Self, address: u64) {
        if let Some(found) = other.overlapping(address, address) {
            self.remove(found.address, found.memory.len() as u64);
            self.by_address.insert(found.address, found.clone());
        }
    }

    /// Removes a range, which may cut mappings in two.
    pub(crate) fn remove(&mut self, first: u64, bytes: u64) {
        let Some(last) = bytes.checked_sub(1).map(|rest| first.saturating_add(rest)) else {
            return;
        };
        self.recent = [None, None];
        while let Some(old) = self.overlapping(first, last).cloned() {
            self.by_address.remove(&old.address);
            let (below, above) =
                (first.saturating_sub(old.address), old.last().saturating_sub(last));
            for (offset, bytes) in [(0, below), (old.memory.len() as u64 - above, above)] {
                if let Some(memory) = old.memory.part(offset, bytes).filter(|_| bytes > 0) {
                    let address = old.address + offset;
                    self.by_address.insert(address, Mapping { address, memory, ..old });
                }
            }
        }
    }

    /// The memory that holds all of `bytes` bytes at `address`, and their offset in it.
    #[inline]
    pub(crate) fn find(
        &mut self,
        address: u64,
        bytes: usize,
        write: bool,
    ) -> Option<(&Region, usize)> {
        let which = usize::from(write);
        if !self.recent[which].as_ref().is_some_and(|recent| recent.holds(address, bytes)) {
            let found = self.overlapping(address, address);
            let allowed =
                found.filter(|found| found.holds(address, bytes) && (found.writable || !write))?;
            self.recent[which] = Some(allowed.clone());
        }
        let mapping = self.recent[which].as_ref()?;
        Some((&mapping.memory, (address - mapping.address) as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_mapped_is_reached() {
        let mut maps = Maps::default();
        maps.insert(0x1000, Region::lazy(0x3000).unwrap(), true).unwrap();
        maps.insert(u64::MAX - 0xfff, Region::lazy(0x1000).unwrap(), false).unwrap();
        assert!(maps.insert(0x3fff, Region::lazy(1).unwrap(), true).is_err());
        assert!(maps.insert(u64::MAX, Region::lazy(2).unwrap(), true).is_err());
        assert!(maps.find(u64::MAX, 1, false).is_some());
        assert!(maps.find(u64::MAX, 1, true).is_none());
        assert!(maps.find(0x3ffc, 5, true).is_none());

        assert_eq!(maps.find(0x2000, 4, true).unwrap().1, 0x1000);
        maps.remove(0x2000, 0x1000);
        assert!(maps.find(0x2000, 4, true).is_none());
        assert!(maps.find(0x1ffc, 4, true).is_some());
        assert_eq!(maps.find(0x3000, 4, true).unwrap().1, 0);
        maps.remove(0, u64::MAX);
        assert!(maps.find(0x1ffc, 4, true).is_none());
    }
}
