//! The DMA engine: transfers in, TLPs out. Reads and writes run side by side, each in order.

use std::collections::VecDeque;
use std::time::Duration;

use dxpu_tlp::memory::Region;
use dxpu_tlp::split::{self, Read, ReadError};
use dxpu_tlp::{Bdf, Class, Header, Kind, Run, Sink, Tag, TagWidth, Tags, Time, Tlp};

use super::pacer::Pacer;

/// The completion timeout. PCIe's usual 50 ms would fail a read whenever a loaded host is not
/// scheduled, and a dead link is reported sooner than this in any case.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Bytes written in one poll, before incoming TLPs get their turn.
const WRITE_BUDGET: usize = 256 << 10;

/// Why a transfer failed. A write that the host refuses does not: writes are not answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DmaError {
    /// A read came back without good data.
    #[error("reading host address {address:#x}: {cause}")]
    Read {
        /// Where the failed request began.
        address: u64,
        /// What came instead.
        cause: ReadError,
    },
    /// The function may not issue requests.
    #[error("Bus Master Enable is clear, or the function is in D3hot")]
    BusMasterOff,
    /// The transfer runs past the end of the address space.
    #[error("the transfer wraps around the address space")]
    Wraps,
}

impl DmaError {
    /// What fails a transfer of `memory` at `address` before it starts.
    pub(super) fn of_range(address: u64, memory: &Region) -> Option<Self> {
        address.checked_add(memory.len() as u64).is_none().then_some(Self::Wraps)
    }

    pub(super) fn is_timeout(self) -> bool {
        matches!(self, Self::Read { cause: ReadError::Timeout, .. })
    }
}

/// Who is told of a transfer's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Executor(u64),
    Queue(usize),
    /// A part of the transfer with this number, which several lanes share.
    Part(Part),
    /// The read that shows a part's writes to have landed.
    Flush(Part),
    /// The same for all of lane 0's writes so far.
    Fence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Part {
    pub(super) write: bool,
    /// Whether it ends only once its writes have landed.
    pub(super) flushed: bool,
    pub(super) transfer: u64,
    pub(super) address: u64,
    pub(super) bytes: u32,
}

/// What configuration space allows the engine.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) id: Bdf,
    pub(super) bus_master: bool,
    pub(super) max_read: usize,
    pub(super) max_payload: usize,
    /// Of its requests.
    pub(super) attributes: u8,
}

impl Limits {
    #[inline]
    fn request(&self, kind: Kind, address: u64, bytes: usize) -> Header {
        Header::request(kind, self.id, address, bytes).with_attributes(self.attributes)
    }

    #[inline]
    fn is_answer(&self, header: &Header) -> bool {
        matches!(header.kind(), Kind::Cpl | Kind::CplD) && header.requester() == self.id
    }
}

/// What the registers set. Rates are in bytes a second. Zero means no limit, for `tags` too.
#[derive(Clone, Copy)]
pub(super) struct Tuning {
    pub(super) width: TagWidth,
    /// Completion Timeout Disable.
    pub(super) patient: bool,
    pub(super) tags: u64,
    pub(super) read_rate: u64,
    pub(super) write_rate: u64,
    pub(super) link_rate: u64,
}

struct Transfer {
    owner: Owner,
    address: u64,
    memory: Region,
    issued: usize,
    /// It is a read of no bytes, which has yet to be made.
    is_flush: bool,
    unanswered: usize,
    error: Option<DmaError>,
}

impl Transfer {
    fn all_issued(&self) -> bool {
        self.issued == self.memory.len() && !self.is_flush || self.error.is_some()
    }

    /// The next request: its address, offset and size.
    #[inline]
    fn peek(&self, limit: usize) -> (u64, usize, usize) {
        let (offset, address) = (self.issued, self.address + self.issued as u64);
        (address, offset, split::next_request(address, self.memory.len() - offset, limit))
    }

    fn fail(&mut self, offset: usize, cause: ReadError) {
        self.error.get_or_insert(DmaError::Read { address: self.address + offset as u64, cause });
    }
}

struct Request {
    /// Counted from the first transfer ever.
    transfer: u64,
    offset: usize,
    read: Read,
}

/// Reads that will leave as one run.
struct Reads {
    first: Header,
    count: usize,
    longest: usize,
    /// The address, size and tag of the read that would continue it.
    next: (u64, usize, Tag),
}

impl Reads {
    #[inline]
    fn new(limits: &Limits, address: u64, bytes: usize, tag: Tag) -> Self {
        let first = limits.request(Kind::MRd, address, bytes).with_tag(tag);
        let next = (address.wrapping_add(bytes as u64), bytes, Tag(tag.0 + 1));
        Self { first, count: 1, longest: first.longest_run(), next }
    }

    #[inline]
    fn extend(&mut self, address: u64, bytes: usize, tag: Tag) -> bool {
        let fits = self.count < self.longest && self.next == (address, bytes, tag);
        if fits {
            self.count += 1;
            self.next = (address.wrapping_add(bytes as u64), bytes, Tag(tag.0 + 1));
        }
        fits
    }

    #[inline]
    fn send(self, out: &mut dyn Sink) {
        out.send_reads(self.first, self.count);
    }
}

#[derive(Default)]
pub(super) struct Counters {
    pub(super) bytes_read: u64,
    pub(super) bytes_written: u64,
    pub(super) flushes: u64,
    pub(super) tag_stalls: u64,
    pub(super) failed_reads: u64,
    pub(super) unexpected_completions: u64,
}

impl Counters {
    pub(super) fn add(&mut self, other: &Self) {
        self.bytes_read += other.bytes_read;
        self.bytes_written += other.bytes_written;
        self.flushes += other.flushes;
        self.tag_stalls += other.tag_stalls;
        self.failed_reads += other.failed_reads;
        self.unexpected_completions += other.unexpected_completions;
    }
}

pub(super) struct Engine {
    reads: VecDeque<Transfer>,
    /// The number of the first of `reads`, and the index of the first with requests to issue.
    first_read: u64,
    issuing: usize,
    writes: VecDeque<Transfer>,
    tags: Tags<Request>,
    tag_limit: usize,
    out_of_tags: bool,
    patient: bool,
    /// Whether a read has timed out since this was last cleared.
    pub(super) timed_out: bool,
    read_pacer: Pacer,
    write_pacer: Pacer,
    pub(super) finished: VecDeque<(Owner, Result<(), DmaError>)>,
    pub(super) counters: Counters,
}

impl Engine {
    pub(super) fn new() -> Self {
        Self {
            reads: VecDeque::new(),
            first_read: 0,
            issuing: 0,
            writes: VecDeque::new(),
            tags: Tags::new(TagWidth::Five, TIMEOUT),
            tag_limit: usize::MAX,
            out_of_tags: false,
            patient: false,
            timed_out: false,
            read_pacer: Pacer::default(),
            write_pacer: Pacer::default(),
            finished: VecDeque::new(),
            counters: Counters::default(),
        }
    }

    pub(super) fn tune(&mut self, tuning: Tuning) {
        let Tuning { width, patient, tags, read_rate, write_rate, link_rate } = tuning;
        self.tags.set_width(width);
        self.patient = patient;
        self.tag_limit = if tags == 0 { usize::MAX } else { tags as usize };
        self.read_pacer.set_rates(read_rate, link_rate);
        self.write_pacer.set_rates(write_rate, link_rate);
    }

    /// Drops every transfer. Their completions may still come, so their tags rest.
    pub(super) fn abandon(&mut self, now: Time) {
        self.tags.abandon(now, |_| true);
        self.reads.clear();
        self.writes.clear();
        self.finished.clear();
        self.issuing = 0;
    }

    /// After [`Engine::abandon`], when nothing of the old link can arrive any more.
    pub(super) fn forget_tags(&mut self) {
        self.tags = Tags::new(TagWidth::Five, TIMEOUT);
    }

    pub(super) fn has_outstanding_reads(&self) -> bool {
        self.tags.outstanding() > 0
    }

    pub(super) fn start(
        &mut self,
        now: Time,
        write: bool,
        owner: Owner,
        address: u64,
        memory: Region,
    ) {
        let error = DmaError::of_range(address, &memory);
        let (queue, pacer) = match write {
            true => (&mut self.writes, &mut self.write_pacer),
            false => (&mut self.reads, &mut self.read_pacer),
        };
        if queue.is_empty() {
            pacer.start(now);
        }
        let (issued, is_flush, unanswered) = Default::default();
        queue.push_back(Transfer { owner, address, memory, issued, is_flush, unanswered, error });
    }

    /// Starts a read of no bytes. It cannot pass this engine's earlier writes, so its answer shows
    /// that they have landed (§2.2.5).
    pub(super) fn flush(&mut self, now: Time, owner: Owner, address: u64) {
        self.start(now, false, owner, address, Region::empty());
        self.reads.back_mut().expect("just started").is_flush = true;
        self.counters.flushes += 1;
    }

    /// The next transfer that is over. A part that is to be flushed is so only after its flush.
    pub(super) fn next_finished(&mut self, now: Time) -> Option<(Owner, Result<(), DmaError>)> {
        loop {
            match self.finished.pop_front()? {
                (Owner::Part(part), Ok(())) if part.flushed => {
                    self.flush(now, Owner::Flush(part), part.address);
                }
                (Owner::Flush(part), result) => return Some((Owner::Part(part), result)),
                over => return Some(over),
            }
        }
    }

    /// Takes a completion. Returns whether it was expected.
    #[inline]
    pub(super) fn complete(&mut self, completion: &Tlp<'_>, limits: &Limits) -> bool {
        if !limits.is_answer(&completion.header) {
            return false;
        }
        let Self { tags, reads, first_read, counters, .. } = self;
        let expected = tags.complete(&completion.header, |request| {
            let transfer = &mut reads[(request.transfer - *first_read) as usize];
            match request.read.accept(completion) {
                Ok((offset, bytes)) => {
                    transfer.memory.write_onward(request.offset + offset, bytes);
                    counters.bytes_read += bytes.len() as u64;
                }
                Err(cause) => {
                    transfer.fail(request.offset, cause);
                    counters.failed_reads += 1;
                }
            }
            transfer.unanswered -= usize::from(completion.header.is_last_completion());
        });
        expected.is_some()
    }

    /// The same for a run of completions. Returns whether it was the next of a read.
    #[inline]
    pub(super) fn complete_run(&mut self, run: &Run<'_>, limits: &Limits) -> bool {
        let whole = run.whole();
        if !limits.is_answer(&whole) {
            return false;
        }
        let Some(request) = self.tags.request_mut(whole.tag()) else { return false };
        let Some(start) = request.read.accept_run(run) else { return false };
        let transfer = &mut self.reads[(request.transfer - self.first_read) as usize];
        run.write_to(&transfer.memory, request.offset + start);
        transfer.unanswered -= usize::from(whole.is_last_completion());
        self.counters.bytes_read += whole.payload_size() as u64;
        self.tags.complete(&whole, |_| ());
        true
    }

    /// Moves the reads that are over to `finished`, and returns the time of the next timeout.
    pub(super) fn retire(&mut self, now: Time) -> Time {
        let Self { tags, reads, first_read, counters, timed_out, .. } = self;
        let expired = |request: Request| {
            let transfer = &mut reads[(request.transfer - *first_read) as usize];
            transfer.fail(request.offset, ReadError::Timeout);
            transfer.unanswered -= 1;
            counters.failed_reads += 1;
            *timed_out = true;
        };
        let timeout = if self.patient { Time::NEVER } else { tags.expire(now, expired) };
        while let Some(done) = reads.pop_front_if(|read| read.all_issued() && read.unanswered == 0)
        {
            self.finished.push_back((done.owner, done.error.map_or(Ok(()), Err)));
            self.first_read += 1;
            self.issuing = self.issuing.saturating_sub(1);
        }
        timeout
    }

    /// Sends the requests that tags, rate and `out` allow. Returns when to call again.
    pub(super) fn issue(&mut self, now: Time, limits: Limits, out: &mut dyn Sink) -> Time {
        if !limits.bus_master {
            for transfer in self.reads.iter_mut().chain(&mut self.writes) {
                if !transfer.all_issued() {
                    transfer.error = Some(DmaError::BusMasterOff);
                }
            }
        }
        self.issue_reads(now, limits, out).min(self.issue_writes(now, limits, out))
    }

    fn issue_reads(&mut self, now: Time, limits: Limits, out: &mut dyn Sink) -> Time {
        let (mut run, mut next) = (None::<Reads>, Time::NEVER);
        while let Some(transfer) = self.reads.get_mut(self.issuing) {
            if transfer.all_issued() {
                self.issuing += 1;
                continue;
            }
            let tag = self.tags.next().filter(|_| self.tags.outstanding() < self.tag_limit);
            let Some(tag) = tag else {
                self.counters.tag_stalls += u64::from(!self.out_of_tags);
                self.out_of_tags = true;
                break;
            };
            if let Some(until) = self.read_pacer.holds(now) {
                next = until;
                break;
            }
            let (address, offset, bytes) = transfer.peek(limits.max_read);
            if !run.as_mut().is_some_and(|run| run.extend(address, bytes, tag)) {
                run.take().into_iter().for_each(|run| run.send(out));
                if !out.ready(Class::NonPosted) {
                    break;
                }
                run = Some(Reads::new(&limits, address, bytes, tag));
            }
            let read = Read::new(address, bytes);
            let request = Request { transfer: self.first_read + self.issuing as u64, offset, read };
            self.tags.issue(now, request);
            (transfer.issued, transfer.is_flush) = (offset + bytes, false);
            transfer.unanswered += 1;
            self.out_of_tags = false;
            self.read_pacer.charge(now, bytes, 1);
        }
        run.into_iter().for_each(|run| run.send(out));
        next
    }

    fn issue_writes(&mut self, now: Time, limits: Limits, out: &mut dyn Sink) -> Time {
        let mut written = 0;
        let next = loop {
            let Some(transfer) = self.writes.front_mut() else { break Time::NEVER };
            if transfer.all_issued() {
                self.finished.push_back((transfer.owner, transfer.error.map_or(Ok(()), Err)));
                self.writes.pop_front();
                continue;
            }
            if let Some(until) = self.write_pacer.holds(now) {
                break until;
            }
            if written >= WRITE_BUDGET {
                break now;
            }
            if !out.ready(Class::Posted) {
                break Time::NEVER;
            }
            // A burst is the rest of a page.
            let (offset, size) = (transfer.issued, limits.max_payload);
            let address = transfer.address + offset as u64;
            let run = split::next_run(address, transfer.memory.len() - offset, size);
            if run > 0 {
                let first = limits.request(Kind::MWr, address, size);
                out.send_run(first, transfer.memory.span(offset, run));
                (transfer.issued, written) = (offset + run, written + run);
                self.write_pacer.charge(now, run, run / size);
                continue;
            }
            loop {
                let (address, offset, bytes) = transfer.peek(limits.max_payload);
                transfer.issued += bytes;
                let header = limits.request(Kind::MWr, address, bytes);
                out.send_padded(header, address as usize & 3, transfer.memory.span(offset, bytes));
                written += bytes;
                self.write_pacer.charge(now, bytes, 1);
                let page_done = (address + bytes as u64).is_multiple_of(4096);
                if page_done || transfer.all_issued() || self.write_pacer.holds(now).is_some() {
                    break;
                }
            }
        };
        self.counters.bytes_written += written as u64;
        next
    }
}
