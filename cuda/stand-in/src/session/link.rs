//! What the program's threads share with the pump, which alone touches the device.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::Duration;

use dxpu_cuda_wire::layout::{BACKGROUND, notice};
use dxpu_cuda_wire::{Apart, Backoff, Bell, Queue, Record, Result, Status, calls};
use rustc_hash::FxHashMap;

use crate::api::errors;
use crate::ffi::{lock, say};

/// Bytes of calls that may wait for the pump before their callers are held up.
const BACKLOG: usize = 4 << 20;

/// Asks the pump to take back what graphs' copies had mapped in a range of host memory: its start
/// and end. It goes no further than the pump.
pub(super) const UNMAP: u16 = 0;

/// How a call ended.
pub(crate) struct Reply {
    pub(crate) result: Result,
    pub(crate) bytes: Vec<u8>,
}

impl Reply {
    pub(crate) fn into_result(self) -> Result<Vec<u8>> {
        self.result.map(|()| self.bytes)
    }
}

impl From<Result> for Reply {
    fn from(result: Result) -> Self {
        Self { result, bytes: Vec::new() }
    }
}

/// A command whose completion will come. The pump's one write to it is what its waiter polls.
#[repr(align(64))]
pub(crate) struct Ticket {
    id: u32,
    /// Its status and these flags, once it has ended.
    outcome: AtomicU64,
    bytes: Mutex<Vec<u8>>,
    waiter: Option<Thread>,
}

const DONE: u64 = 1 << 32;
const HAS_BYTES: u64 = 1 << 33;

impl Ticket {
    pub(crate) fn is_done(&self) -> bool {
        self.outcome.load(Ordering::Acquire) != 0
    }

    /// Waits for a command that no thread was meant to wait for, and which is about to end.
    pub(crate) fn poll(&self) {
        let mut backoff = Backoff::default();
        while !self.is_done() {
            if !backoff.pause() {
                thread::sleep(Duration::from_micros(50));
            }
        }
    }

    fn finish(&self, status: u32, bytes: Vec<u8>) {
        let mut outcome = DONE | u64::from(status);
        if !bytes.is_empty() {
            *lock(&self.bytes) = bytes;
            outcome |= HAS_BYTES;
        }
        self.outcome.store(outcome, Ordering::Release);
        self.waiter.iter().for_each(Thread::unpark);
    }
}

/// The pump's own table of the tickets that are out, so that a completion needs no shared lock.
pub(super) struct Tickets<'a> {
    link: &'a Link,
    by_id: FxHashMap<u32, Arc<Ticket>>,
    /// Let go of later, so that their waiters do not have to share their counts meanwhile.
    finished: Vec<Arc<Ticket>>,
}

impl<'a> Tickets<'a> {
    pub(super) fn new(link: &'a Link) -> Self {
        Self { link, by_id: FxHashMap::default(), finished: Vec::new() }
    }

    /// Takes over the new ones. Best done while their commands are on their way.
    pub(super) fn adopt(&mut self) {
        self.finished.clear();
        let mut pending = lock(&self.link.pending.0);
        self.by_id.extend(pending.tickets.drain(..).map(|ticket| (ticket.id, ticket)));
    }

    pub(super) fn complete(&mut self, id: u32, status: u32, bytes: Vec<u8>) {
        if id & BACKGROUND != 0 && status != 0 {
            self.link.defer(Status(status), calls::Copy.opcode);
        }
        if !self.by_id.contains_key(&id) {
            self.adopt();
        }
        self.finished.extend(self.by_id.remove(&id).inspect(|ticket| ticket.finish(status, bytes)));
    }
}

impl Drop for Tickets<'_> {
    /// Hands them back, for [`Link::end`].
    fn drop(&mut self) {
        lock(&self.link.pending.0).tickets.extend(self.by_id.drain().map(|(_, ticket)| ticket));
    }
}

#[derive(Default)]
struct Pending {
    /// Those that the pump has not taken over.
    tickets: Vec<Arc<Ticket>>,
    last_id: u32,
    /// The status with which the pump ended, and why.
    ended: Option<(Status, String)>,
}

/// What the box printed, with its notice.
type Printed = (u32, Vec<u8>);

pub(crate) struct Link {
    pub(super) commands: Queue,
    pub(super) bell: Bell,
    pending: Apart<Mutex<Pending>>,
    /// The status of every call from now on, or 0.
    lost: AtomicU32,
    /// The first failure of a posted call that has not been reported, or 0.
    deferred: AtomicU32,
    /// Callbacks that have run, of which the box has not been told.
    pub(super) callbacks_run: AtomicUsize,
    pub(super) closing: AtomicBool,
    printed: Apart<Mutex<Vec<Printed>>>,
}

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    static stderr: *mut libc::FILE;
}

impl Link {
    pub(super) fn new() -> io::Result<Self> {
        let (commands, pending, lost, deferred, callbacks_run, closing, printed) =
            Default::default();
        Ok(Self {
            commands,
            bell: Bell::new()?,
            pending,
            lost,
            deferred,
            callbacks_run,
            closing,
            printed,
        })
    }

    /// Fails if the context or the box is lost.
    pub(crate) fn check(&self) -> Result {
        Status::check(self.lost.load(Ordering::Acquire))
    }

    /// Reports a posted call's failure, once.
    pub(crate) fn take_deferred(&self) -> Result {
        Status::check(self.deferred.swap(0, Ordering::AcqRel))
    }

    /// After a new context was made.
    pub(super) fn recover(&self) {
        let pending = lock(&self.pending.0);
        self.deferred.store(0, Ordering::Release);
        self.lost
            .store(pending.ended.as_ref().map_or(0, |(status, _)| status.0), Ordering::Release);
    }

    pub(super) fn post(&self, opcode: u16, id: u32, bytes: &[u8]) {
        let mut backoff = Backoff::default();
        while self.commands.backlog() > BACKLOG && self.check().is_ok() {
            if !backoff.pause() {
                thread::sleep(Duration::from_micros(100));
            }
        }
        self.commands.push(Record { opcode, id, bytes });
        self.bell.ring();
    }

    /// Sends a command for which this thread will wait, or else nobody will.
    pub(super) fn send(&self, opcode: u16, bytes: &[u8], awaited: bool) -> Arc<Ticket> {
        let waiter = awaited.then(thread::current);
        let mut pending = lock(&self.pending.0);
        pending.last_id = pending.last_id % (BACKGROUND - 1) + 1;
        let id = pending.last_id | if awaited { 0 } else { BACKGROUND };
        let ticket = Arc::new(Ticket { id, outcome: 0.into(), bytes: Mutex::default(), waiter });
        if let Some((status, why)) = &pending.ended {
            ticket.finish(status.0, why.clone().into());
            return ticket;
        }
        pending.tickets.push(Arc::clone(&ticket));
        drop(pending);
        self.post(opcode, id, bytes);
        ticket
    }

    pub(super) fn wait(&self, ticket: &Ticket) -> Reply {
        let mut backoff = Backoff::default();
        let outcome = loop {
            match ticket.outcome.load(Ordering::Acquire) {
                0 if backoff.pause() => {}
                0 => thread::park(),
                outcome => break outcome,
            }
        };
        self.flush_printed();
        let bytes = (outcome & HAS_BYTES != 0).then(|| std::mem::take(&mut *lock(&ticket.bytes)));
        Reply { result: Status::check(outcome as u32), bytes: bytes.unwrap_or_default() }
    }

    /// Through C's streams, to keep its place among the program's own output. On the program's
    /// thread, because a full pipe must not stall the pump.
    fn flush_printed(&self) {
        let printed = std::mem::take(&mut *lock(&self.printed.0));
        for (notice, bytes) in printed {
            // SAFETY: C's own streams, and a live buffer.
            unsafe {
                let stream = if notice == notice::STDOUT { stdout } else { stderr };
                libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), stream);
            }
        }
    }

    pub(super) fn print(&self, notice: u32, bytes: Vec<u8>) {
        lock(&self.printed.0).push((notice, bytes));
    }

    pub(super) fn defer(&self, status: Status, opcode: u16) {
        if !status.is_sticky() && self.check().is_ok() {
            let call = calls::find(opcode).map_or("a call", |call| call.name);
            say(format!(
                "{call} failed in the box after it had returned: {}",
                errors::describe(status)
            ));
        }
        let code = if status.library_code().is_some() { Status::UNKNOWN.0 } else { status.0 };
        let _ = self.deferred.compare_exchange(0, code, Ordering::AcqRel, Ordering::Acquire);
    }

    pub(super) fn lose(&self, status: Status) {
        self.lost.store(status.0, Ordering::Release);
    }

    /// The pump has ended: fails every call that waits, and all to come.
    pub(super) fn end(&self, status: Status, why: String) {
        let mut pending = lock(&self.pending.0);
        self.lose(status);
        pending.tickets.drain(..).for_each(|ticket| ticket.finish(status.0, why.clone().into()));
        pending.ended = Some((status, why));
    }

    pub(super) fn has_ended(&self) -> bool {
        lock(&self.pending.0).ended.is_some()
    }
}
