//! What the program's threads share with the pump, which alone touches the device.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use dxpu_cuda_wire::layout::{BACKGROUND, notice};
use dxpu_cuda_wire::{Backoff, Bell, Queue, Record, Result, Status, calls};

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

/// A command whose completion will come.
pub(crate) struct Ticket {
    status: OnceLock<u32>,
    bytes: Mutex<Vec<u8>>,
    waiter: Option<Thread>,
}

impl Ticket {
    pub(crate) fn is_done(&self) -> bool {
        self.status.get().is_some()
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
        *lock(&self.bytes) = bytes;
        let _ = self.status.set(status);
        self.waiter.iter().for_each(Thread::unpark);
    }
}

#[derive(Default)]
struct Pending {
    tickets: HashMap<u32, Arc<Ticket>>,
    last_id: u32,
    /// The status with which the pump ended, and why.
    ended: Option<(Status, String)>,
}

pub(crate) struct Link {
    pub(super) commands: Queue,
    pub(super) bell: Bell,
    pending: Mutex<Pending>,
    /// The status of every call from now on, or 0.
    lost: AtomicU32,
    /// The first failure of a posted call that has not been reported, or 0.
    deferred: AtomicU32,
    /// Callbacks that have run, of which the box has not been told.
    pub(super) callbacks_run: AtomicUsize,
    pub(super) closing: AtomicBool,
    /// What the box printed, each with its notice.
    printed: Mutex<Vec<(u32, Vec<u8>)>>,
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
        let pending = lock(&self.pending);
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
        let ticket = Arc::new(Ticket { status: OnceLock::new(), bytes: Mutex::default(), waiter });
        let mut pending = lock(&self.pending);
        if let Some((status, why)) = &pending.ended {
            ticket.finish(status.0, why.clone().into());
            return ticket;
        }
        pending.last_id = pending.last_id % (BACKGROUND - 1) + 1;
        let id = pending.last_id | if awaited { 0 } else { BACKGROUND };
        pending.tickets.insert(id, Arc::clone(&ticket));
        drop(pending);
        self.post(opcode, id, bytes);
        ticket
    }

    pub(super) fn wait(&self, ticket: &Ticket) -> Reply {
        let mut backoff = Backoff::default();
        let status = loop {
            match ticket.status.get() {
                Some(&status) => break status,
                None if backoff.pause() => {}
                None => thread::park(),
            }
        };
        self.flush_printed();
        Reply { result: Status::check(status), bytes: std::mem::take(&mut lock(&ticket.bytes)) }
    }

    /// Through C's streams, to keep its place among the program's own output. On the program's
    /// thread, because a full pipe must not stall the pump.
    fn flush_printed(&self) {
        let printed = std::mem::take(&mut *lock(&self.printed));
        for (notice, bytes) in printed {
            // SAFETY: C's own streams, and a live buffer.
            unsafe {
                let stream = if notice == notice::STDOUT { stdout } else { stderr };
                libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), stream);
            }
        }
    }

    pub(super) fn print(&self, notice: u32, bytes: Vec<u8>) {
        lock(&self.printed).push((notice, bytes));
    }

    pub(super) fn complete(&self, id: u32, status: u32, bytes: Vec<u8>) {
        if id & BACKGROUND != 0 && status != 0 {
            self.defer(Status(status), calls::Copy.opcode);
        }
        let ticket = lock(&self.pending).tickets.remove(&id);
        ticket.inspect(|ticket| ticket.finish(status, bytes));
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
        let mut pending = lock(&self.pending);
        self.lose(status);
        pending.tickets.drain().for_each(|(_, ticket)| ticket.finish(status.0, why.clone().into()));
        pending.ended = Some((status, why));
    }

    pub(super) fn has_ended(&self) -> bool {
        lock(&self.pending).ended.is_some()
    }
}
