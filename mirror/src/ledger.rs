//! The pages that a child process, such as a guest's QEMU, writes in a file that we share with it.
//!
//! The child has a userfaultfd that it knows nothing of (see [`crate::child`]). With that, its pages
//! can be listed as ours are.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use dxpu_tlp::memory::Region;

use crate::written::{Kernel, place};

/// Beyond so many stretches that a reader has yet to take, all counts as written.
const MAX_UNTAKEN: usize = 1 << 16;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A child whose writes the kernel can list.
#[derive(Debug)]
pub struct Watched {
    pid: u32,
    kernel: Arc<Kernel>,
    /// By device and inode. A page's mark can be taken only once, so a file has one ledger.
    ledgers: Mutex<HashMap<(u64, u64), Weak<Ledger>>>,
}

impl Watched {
    /// Starts `command`, which must not go on to run another program.
    pub fn spawn(command: &mut Command) -> io::Result<(Child, Self)> {
        let (child, kernel) = crate::child::spawn(command)?;
        let pid = child.id();
        Ok((child, Self { pid, kernel: Arc::new(kernel), ledgers: Mutex::default() }))
    }

    /// The ledger of `file`, which the child has mapped whole. If there is none yet, `map` is asked
    /// for this process's mapping.
    pub fn ledger(
        &self,
        file: &File,
        map: impl FnOnce() -> io::Result<Region>,
    ) -> io::Result<Arc<Ledger>> {
        let facts = file.metadata()?;
        let mut ledgers = lock(&self.ledgers);
        let known = ledgers.entry((facts.dev(), facts.ino())).or_default();
        if let Some(ledger) = known.upgrade() {
            return Ok(ledger);
        }
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid))?;
        let (major, minor) = (libc::major(facts.dev()), libc::minor(facts.dev()));
        let start = start_of(&maps, &format!("{major:02x}:{minor:02x}"), facts.ino())
            .ok_or_else(|| io::Error::other("the process has not mapped that file once"))?;
        let memory = map()?;
        let theirs = start..start + memory.len() as u64;
        let views = [(self.kernel.clone(), theirs), (Arc::new(Kernel::open()?), place(&memory))];
        views.iter().try_for_each(|(kernel, range)| kernel.register(range.clone()))?;
        let ledger = Arc::new(Ledger { views, memory, readers: Mutex::default() });
        *known = Arc::downgrade(&ledger);
        Ok(ledger)
    }
}

/// Where a file's first byte is, by the text of `/proc/PID/maps`, if that is one place.
fn start_of(maps: &str, device: &str, inode: u64) -> Option<u64> {
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let mut starts = maps.lines().filter_map(|line| {
        let fields: Vec<&str> = line.split_whitespace().take(5).collect();
        let [range, _, offset, its_device, its_inode] = fields[..] else { return None };
        (its_device == device && its_inode.parse() == Ok(inode))
            .then(|| hex(range.split('-').next()?)?.checked_sub(hex(offset)?))
    });
    let first = starts.next()?;
    first.filter(|_| starts.all(|other| other == first))
}

/// The offsets that have been written since a reader last asked.
type Untaken = Mutex<Vec<Range<u64>>>;

/// A shared file, and what the child and this process write in it.
#[derive(Debug)]
pub struct Ledger {
    views: [(Arc<Kernel>, Range<u64>); 2],
    memory: Region,
    readers: Mutex<Vec<Weak<Untaken>>>,
}

impl Ledger {
    /// The file's contents. This process must write them through no other mapping.
    pub fn memory(&self) -> &Region {
        &self.memory
    }

    fn all(&self) -> Range<u64> {
        0..self.memory.len() as u64
    }
}

/// One mirror's place in a ledger.
pub(crate) struct Reader {
    pub(crate) ledger: Arc<Ledger>,
    untaken: Arc<Untaken>,
}

impl Reader {
    pub(crate) fn new(ledger: Arc<Ledger>) -> Self {
        let untaken = Arc::new(Mutex::new(vec![ledger.all()]));
        lock(&ledger.readers).push(Arc::downgrade(&untaken));
        Self { ledger, untaken }
    }

    /// The places in this process that were written since the last call, or may have been.
    pub(crate) fn take(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let ledger = &*self.ledger;
        // Held through the scan, or another reader could miss what this one has found.
        let mut readers = lock(&ledger.readers);
        let mut written = Vec::new();
        for (kernel, view) in &ledger.views {
            let found =
                |part: Range<u64>| written.push(part.start - view.start..part.end - view.start);
            if kernel.scan(view.clone(), found).is_err() {
                written.push(ledger.all());
            }
        }
        readers.retain(|reader| {
            let Some(reader) = reader.upgrade() else { return false };
            let mut untaken = lock(&reader);
            untaken.extend_from_slice(&written);
            if untaken.len() > MAX_UNTAKEN {
                *untaken = vec![ledger.all()];
            }
            true
        });
        let own = std::mem::take(&mut *lock(&self.untaken));
        let start = place(&ledger.memory).start;
        own.into_iter().map(move |part| start + part.start..start + part.end)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_that_is_mapped_in_two_places_has_no_start() {
        let maps = "1000-3000 rw-s 00000000 00:01 7 /memfd:ram (deleted)\n\
                    3000-4000 rw-s 00002000 00:01 7 /memfd:ram (deleted)\n\
                    5000-6000 rw-s 00000000 00:01 8\n6000-7000 rw-s 00000000 00:01 8\n\
                    8000-9000 rw-p 00000000 fe:01 7\nnonsense";
        let starts = [7, 8, 9].map(|inode| super::start_of(maps, "00:01", inode));
        assert_eq!(starts, [Some(0x1000), None, None]);
    }
}
