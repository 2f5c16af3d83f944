//! One side's pages and their baselines.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use dxpu_tlp::memory::Region;

use crate::live::Live;
use crate::masks::{self, BITS};
use crate::message::{Outbox, Run, Stretch};
use crate::{Error, PAGE};

pub(crate) const WORDS: usize = PAGE as usize / 8;
/// A page as words.
pub(crate) type Words = [[u8; 8]; WORDS];
static ZERO: Words = [[0; 8]; WORDS];
/// What both sides last knew of a page. One that was only ever zero has none.
pub(crate) type Baseline = Option<Box<Words>>;
/// The most baselines that outlast their maps.
pub(crate) const MAX_KEPT: usize = 2048;

pub(crate) struct Page {
    live: Live,
    pub(crate) baseline: Baseline,
    serial: u32,
    /// Whether this side's writes are reported.
    pub(crate) sends: bool,
    /// Whether the other side's are taken.
    pub(crate) accepts: bool,
    /// Whether its first contents have yet to go, for which masks are of no use.
    pub(crate) fresh: bool,
    /// The numbers of the last `Changes` that had a run of it, each way.
    sent_in: u64,
    pub(crate) heard_in: u64,
    /// Whether runs of it have passed each other, after which the baselines may differ.
    pub(crate) crossed: bool,
}

impl Page {
    pub(crate) fn new(live: Region, serial: u32, sends: bool, accepts: bool) -> Self {
        let (baseline, fresh, sent_in, heard_in, crossed) = Default::default();
        let live = Live::new(live);
        Self { live, baseline, serial, sends, accepts, fresh, sent_in, heard_in, crossed }
    }

    /// Where it is in this process.
    pub(crate) fn place(&self) -> u64 {
        self.live.words().as_ptr() as u64
    }

    /// Makes `baseline` its contents too.
    pub(crate) fn start_as(&mut self, baseline: Baseline) {
        self.live.write(0, baseline.as_deref().unwrap_or(&ZERO));
        self.baseline = baseline.filter(|_| self.sends);
    }

    /// Whether any of `words` differs from the baseline.
    pub(crate) fn differs(&self, words: Range<usize>) -> bool {
        let baseline = self.baseline.as_deref().unwrap_or(&ZERO);
        !self.live.equals(words.start, &baseline[words])
    }

    /// Copies `words` from the top down, so that what stands below a flag is no older than it.
    pub(crate) fn snapshot(&self, words: Range<usize>) -> Box<Words> {
        let mut to = Box::new(ZERO);
        for (copy, word) in to[words.clone()].iter_mut().zip(&self.live.words()[words]).rev() {
            *copy = word.load(Acquire).to_le_bytes();
        }
        to
    }

    /// Writes `run` upwards, each word at once, and leaves the bytes outside its masks alone.
    fn apply(&mut self, run: &Run<'_>) {
        let first = (run.address % PAGE / 8) as usize;
        let mut baseline =
            self.sends.then(|| &mut self.baseline.get_or_insert_with(|| Box::new(ZERO))[first..]);
        let Some(masks) = run.masks else {
            baseline.into_iter().for_each(|old| old[..run.words.len()].copy_from_slice(run.words));
            return self.live.write(first, run.words);
        };
        let live = &self.live.words()[first..];
        for (index, ((live, word), &mask)) in live.iter().zip(run.words).zip(masks).enumerate() {
            let (word, bits) = (u64::from_le_bytes(*word), BITS[usize::from(mask)]);
            let merged = |old: u64| old & !bits | word & bits;
            match mask {
                0xff => live.store(word, Release),
                0 => continue,
                _ => drop(live.update(Release, Relaxed, merged)),
            }
            if let Some(old) = &mut baseline {
                old[index] = merged(u64::from_le_bytes(old[index])).to_le_bytes();
            }
        }
    }
}

/// What turns a side's changes into messages.
pub(crate) struct Reporter {
    pub(crate) outbox: Outbox,
    /// If it is asked for, the baseline that each page had before it first changed.
    pub(crate) earlier: Option<BTreeMap<u64, Baseline>>,
    scratch: Option<Box<Words>>,
    bytes_sent: u64,
}

impl Reporter {
    /// Sends the bytes of `words` in which `snapshot` differs, and makes them the baseline.
    pub(crate) fn publish(
        &mut self,
        address: u64,
        page: &mut Page,
        words: Range<usize>,
        mut snapshot: Box<Words>,
    ) {
        if let Some(earlier) = &mut self.earlier {
            earlier.entry(address).or_insert_with(|| page.baseline.clone());
        }
        let (baseline, mut masks) =
            (page.baseline.get_or_insert_with(|| Box::new(ZERO)), [0; WORDS]);
        let (new, old) = (&snapshot[words.clone()], &mut baseline[words.clone()]);
        masks::compare(new, old, &mut masks[words]);
        if new.len() == WORDS {
            std::mem::swap(baseline, &mut snapshot);
        } else {
            old.copy_from_slice(new);
        }
        for words in masks::runs(&masks) {
            self.bytes_sent += 8 * words.len() as u64;
            self.outbox.push_run(Run {
                address: address + 8 * words.start as u64,
                serial: page.serial,
                masks: (!page.fresh).then(|| &masks[words.clone()]),
                words: &baseline[words],
            });
        }
        (page.sent_in, self.scratch) = (self.outbox.changes, Some(snapshot));
    }

    /// Sends what has changed in `words`, in no order.
    pub(crate) fn report(&mut self, address: u64, page: &mut Page, words: Range<usize>) {
        if page.differs(words.clone()) {
            let mut snapshot = self.scratch.take().unwrap_or_else(|| Box::new(ZERO));
            page.live.read(words.start, &mut snapshot[words.clone()]);
            self.publish(address, page, words, snapshot);
        }
        page.fresh = false;
    }
}

/// Pages by address.
pub(crate) struct Pages {
    pub(crate) table: BTreeMap<u64, Page>,
    /// Baselines by ticket, the same on both sides. A driver reads into the same buffers again and
    /// again, and their old contents need not travel back at each map.
    kept: BTreeMap<u64, Baseline>,
    pub(crate) limit: u64,
    pub(crate) reporter: Reporter,
    bytes_received: u64,
    dropped: u64,
}

impl Pages {
    pub(crate) fn new(limit: u64) -> Self {
        let (outbox, earlier, scratch, bytes_sent) = Default::default();
        let reporter = Reporter { outbox, earlier, scratch, bytes_sent };
        let (table, kept) = Default::default();
        Self { table, kept, limit, reporter, bytes_received: 0, dropped: 0 }
    }

    /// Checks that `size` more bytes stay within the limit.
    pub(crate) fn admit(&self, size: u64) -> Result<(), Error> {
        let wanted = (self.table.len() as u64 * PAGE).saturating_add(size);
        if wanted > self.limit { Err(Error::Limit { wanted, limit: self.limit }) } else { Ok(()) }
    }

    /// Removes `pages`, and returns their addresses. With a ticket, the writable ones leave their
    /// baselines, as they were before any change that `earlier` knows of.
    pub(crate) fn remove(&mut self, pages: Stretch) -> Vec<u64> {
        let removed = self.table.extract_if(pages.range(), |_, _| true).map(|(address, page)| {
            if pages.ticket != 0 && page.sends && page.accepts {
                let earlier = self.reporter.earlier.as_mut().and_then(|it| it.remove(&address));
                self.kept.insert(pages.ticket_of(address), earlier.unwrap_or(page.baseline));
                if self.kept.len() > MAX_KEPT {
                    self.kept.pop_first();
                }
            }
            address
        });
        removed.collect()
    }

    /// The baseline with which the page at `address` starts.
    pub(crate) fn redeem(&mut self, pages: Stretch, address: u64) -> Baseline {
        self.kept.remove(&pages.ticket_of(address)).flatten()
    }

    /// Applies a `Changes`, whose sender had `heard` so many of ours. A run for a page that is gone
    /// or read-only is dropped.
    pub(crate) fn apply(&mut self, heard: u64, mut runs: &[u8]) -> Result<(), Error> {
        self.reporter.outbox.heard += 1;
        while !runs.is_empty() {
            let run = Run::take(&mut runs)?;
            match self.table.get_mut(&(run.address & !(PAGE - 1))) {
                Some(page) if page.accepts && page.serial == run.serial => {
                    page.apply(&run);
                    (page.fresh, page.heard_in) = (false, self.reporter.outbox.heard);
                    page.crossed |= heard < page.sent_in;
                    self.bytes_received += 8 * run.words.len() as u64;
                }
                _ => self.dropped += 1,
            }
        }
        Ok(())
    }

    pub(crate) fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("mirror_bytes_sent", self.reporter.bytes_sent);
        report("mirror_bytes_received", self.bytes_received);
        report("mirror_runs_dropped", self.dropped);
    }
}
