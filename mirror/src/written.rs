//! Which pages this process has written, as the kernel saw it.
//!
//! Since Linux 6.7, userfaultfd can write-protect pages and lift that by itself on a write, and
//! `PAGEMAP_SCAN` lists those pages and protects them again in one step (the kernel's
//! `admin-guide/mm/pagemap.rst`).

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};

use dxpu_tlp::memory::Region;

use crate::PAGE;

/// Who writes one side's copy of some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writers {
    /// Only this process's threads, so that the kernel can say which pages they wrote.
    ThisProcess,
    /// Others too, such as a guest or a real device: every page is compared every time.
    Others,
}

const USER_MODE_ONLY: i32 = 1;
pub(crate) const FLAGS: i32 = libc::O_CLOEXEC | USER_MODE_ONLY;
const API: (u64, u64) = (0xc018_aa3f, 0xaa);
const FEATURE_WP_UNPOPULATED_AND_ASYNC: u64 = 1 << 13 | 1 << 15;
const REGISTER: u64 = 0xc020_aa00;
const UNREGISTER: u64 = 0x8010_aa01;
const MODE_WP: u64 = 2;
const PAGEMAP_SCAN: u64 = 0xc060_6610;
const SCAN_PROTECT_AND_CHECK: u64 = 1 | 2;
const PAGE_IS_WRITTEN: u64 = 2;

/// Each of these requests takes a structure of 64-bit fields, whose size is in its number.
fn ioctl<const N: usize>(file: &File, request: u64, fields: &mut [u64; N]) -> io::Result<usize> {
    assert_eq!(request as usize >> 16 & 0x3fff, 8 * N);
    // SAFETY: the argument has the size that the request says, and the one pointer in any of
    // these structures is to a buffer of the length given beside it.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request as _, fields.as_mut_ptr()) };
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

#[derive(Debug)]
pub(crate) struct Kernel {
    faults: File,
    pagemap: File,
}

impl Kernel {
    pub(crate) fn open() -> io::Result<Self> {
        // SAFETY: this call takes flags alone.
        let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, FLAGS) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        Self::of(unsafe { File::from_raw_fd(fd as i32) }, "self")
    }

    /// With a new userfaultfd of `process`, as `/proc` names that.
    pub(crate) fn of(faults: File, process: &str) -> io::Result<Self> {
        ioctl(&faults, API.0, &mut [API.1, FEATURE_WP_UNPOPULATED_AND_ASYNC, 0])?;
        Ok(Self { faults, pagemap: File::open(format!("/proc/{process}/pagemap"))? })
    }

    pub(crate) fn register(&self, memory: Range<u64>) -> io::Result<()> {
        ioctl(&self.faults, REGISTER, &mut [memory.start, memory.end - memory.start, MODE_WP, 0])
            .map(drop)
    }

    /// Calls `found` with each written part of `memory`, which then counts as not written.
    pub(crate) fn scan(
        &self,
        memory: Range<u64>,
        mut found: impl FnMut(Range<u64>),
    ) -> io::Result<()> {
        let mut parts = [[0u64; 3]; 256];
        let mut start = memory.start;
        while start < memory.end {
            let (buffer, room) = (parts.as_mut_ptr() as u64, parts.len() as u64);
            let (flags, wanted) = (SCAN_PROTECT_AND_CHECK, PAGE_IS_WRITTEN);
            let mut scan = [96, flags, start, memory.end, 0, buffer, room, 0, 0, wanted, 0, wanted];
            let count = ioctl(&self.pagemap, PAGEMAP_SCAN, &mut scan)?;
            parts[..count].iter().for_each(|&[start, end, _]| found(start..end));
            start = scan[4];
        }
        Ok(())
    }
}

struct Tracked {
    address: u64,
    memory: Region,
}

pub(crate) fn place(memory: &Region) -> Range<u64> {
    memory.as_ptr() as u64..memory.as_ptr() as u64 + memory.len() as u64
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Tracked {
    fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.memory.len() as u64
    }
}

#[derive(Default)]
pub(crate) struct Tracker {
    kernel: OnceCell<Option<Kernel>>,
    /// By their place in this process.
    tracked: BTreeMap<u64, Tracked>,
}

impl Tracker {
    /// Below this size, comparing costs less than asking.
    const WORTHWHILE: usize = 64 << 10;

    /// Watches `memory`, which is mapped at `address`, and says whether the kernel can.
    pub(crate) fn add(&mut self, address: u64, memory: &Region) -> bool {
        let range = place(memory);
        // A page's mark can be taken only once, so memory that is mapped twice is compared.
        let below = self.tracked.range(..range.end).next_back();
        if memory.len() < Self::WORTHWHILE
            || below.is_some_and(|(_, old)| overlap(&place(&old.memory), &range))
        {
            return false;
        }
        let Some(kernel) = self.kernel.get_or_init(|| Kernel::open().ok()) else { return false };
        let watching =
            kernel.register(range.clone()).is_ok() && kernel.scan(range.clone(), drop).is_ok();
        if watching {
            self.tracked.insert(range.start, Tracked { address, memory: memory.clone() });
        }
        watching
    }

    /// Stops watching each map that `addresses` touch, and returns where those were.
    pub(crate) fn remove(&mut self, addresses: Range<u64>) -> Vec<Range<u64>> {
        let Some(Some(kernel)) = self.kernel.get() else { return Vec::new() };
        let ended = self.tracked.extract_if(.., |_, old| overlap(&old.addresses(), &addresses));
        ended
            .map(|(start, old)| {
                // If this fails the memory stays registered, which costs a fault a page at most.
                let _ = ioctl(&kernel.faults, UNREGISTER, &mut [start, old.memory.len() as u64]);
                old.addresses()
            })
            .collect()
    }

    /// Adds the address of each page that was written since the last call, or may have been.
    pub(crate) fn take_written(&mut self, pages: &mut Vec<u64>) {
        let Some(Some(kernel)) = self.kernel.get() else { return };
        let address = |at: u64| {
            let (start, tracked) = self.tracked.range(..=at).next_back()?;
            Some(tracked.address + (at - start))
        };
        let mut add =
            |part: Range<u64>| pages.extend(part.step_by(PAGE as usize).filter_map(address));
        let mut places = self.tracked.values().map(|tracked| place(&tracked.memory)).peekable();
        while let Some(mut range) = places.next() {
            // Neighbours share a call.
            while let Some(next) = places.next_if(|next| next.start == range.end) {
                range.end = next.end;
            }
            if kernel.scan(range.clone(), &mut add).is_err() {
                add(range);
            }
        }
    }
}
