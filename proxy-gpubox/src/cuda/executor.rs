//! The data thread's side: takes commands for the worker, and sends what comes back.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

use dxpu_accel::{Command, Executor, Io};
use dxpu_cuda_wire::layout::{BACKGROUND, CALL_QUEUE, PART_SIZE, hello, notice};
use dxpu_cuda_wire::{Backoff, Bell, MAX_MESSAGE, Record, Status, VERSION, calls};
use dxpu_tlp::memory::Region;
use dxpu_tlp::{Delivery, Time};

use super::mail::{self, Inbox};
use super::mover::Mover;
use super::staging::{Message, Release, Shared};
use super::{Processor, worker};

/// Bytes of commands that may wait for the worker before the host is held up.
const BACKLOG: usize = 4 << 20;
/// How often to look at the slots' words once the GPU has been long about it.
const SLOW_POLL: Duration = Duration::from_micros(100);

pub(super) struct CudaExecutor {
    processor: Processor,
    bar: dxpu_accel::Cpu,
    bell: Arc<Bell>,
    open: Option<Open>,
    /// The last session's worker, which may still be giving up the GPU.
    last_worker: Option<JoinHandle<()>>,
}

/// A session, as the data thread sees it.
struct Open {
    shared: Arc<Shared>,
    messages: Inbox,
    worker: JoinHandle<()>,
    mover: Mover,
    /// The start of a long request.
    parts: Vec<u8>,
    callbacks: VecDeque<Release>,
    restart: Option<Release>,
    /// When each command that the host waits for arrived, if the session is timed.
    arrivals: Option<HashMap<u32, Time>>,
    backoff: Backoff,
}

impl CudaExecutor {
    pub(super) fn new(processor: Processor, bar_bytes: u64) -> io::Result<Self> {
        let (bar, bell) = (dxpu_accel::Cpu::new(bar_bytes)?, Arc::new(Bell::new()?));
        Ok(Self { processor, bar, bell, open: None, last_worker: None })
    }

    fn start(&mut self, hello: &[u8]) -> io::Result<Open> {
        let [version, flags]: [u64; 2] =
            bytemuck::try_pod_read_unaligned(hello).unwrap_or_default();
        if version != u64::from(VERSION) {
            let text =
                format!("the box speaks version {VERSION} of the CUDA commands, not {version}");
            return Err(io::Error::other(text));
        }
        let (sender, messages) = mail::open();
        let shared = Arc::new(Shared::new(&self.memory(), sender, Arc::clone(&self.bell))?);
        let timed = flags as u32 & hello::TIMED != 0;
        let worker =
            worker::spawn(self.processor, Arc::clone(&shared), timed, self.last_worker.take())?;
        let mut mover = Mover::default();
        mover.posted_writes = flags as u32 & hello::POSTED_WRITES != 0;
        let (parts, callbacks, restart, backoff) = Default::default();
        let arrivals = timed.then(HashMap::new);
        Ok(Open { shared, messages, worker, mover, parts, callbacks, restart, arrivals, backoff })
    }

    fn close(&mut self) {
        if let Some(open) = self.open.take() {
            open.shared.closed.store(true, Ordering::SeqCst);
            open.shared.open_all();
            open.worker.thread().unpark();
            self.last_worker = Some(open.worker);
        }
    }
}

impl Drop for CudaExecutor {
    fn drop(&mut self) {
        self.close();
    }
}

impl Executor for CudaExecutor {
    fn memory(&self) -> Region {
        match self.processor {
            Processor::Cpu => self.bar.memory(),
            Processor::Cuda(_) => self.bar.memory().for_device(),
        }
    }

    fn submit(&mut self, command: &Command<'_>, io: &mut Io) -> Delivery {
        let mut refuse = |status: Status, why: &str| {
            if command.id != 0 {
                io.complete(command.queue, command.id, status.0, why.as_bytes());
            }
            Delivery::Taken
        };
        let (Ok(opcode), Ok(id)) = (u16::try_from(command.opcode), u32::try_from(command.id))
        else {
            return refuse(Status::NOT_SUPPORTED, "no such command");
        };
        if self.open.is_none() && opcode == calls::Hello.opcode {
            match self.start(command.body) {
                Ok(open) => self.open = Some(open),
                Err(error) => return refuse(Status::SYSTEM_DRIVER_MISMATCH, &error.to_string()),
            }
        }
        match &mut self.open {
            Some(open) => open.submit(Record { opcode, id, bytes: command.body }, io),
            None => refuse(Status::NOT_INITIALIZED, "no session is open"),
        }
    }

    fn poll(&mut self, io: &mut Io) -> Time {
        let Some(open) = &mut self.open else { return Time::NEVER };
        if open.poll(io) {
            self.bell.disarm();
            open.backoff.reset();
            return io.now();
        }
        // The link's traffic keeps the thread polling, and a pause here would delay it.
        if open.mover.is_under_way() {
            return io.now() + SLOW_POLL;
        }
        if open.backoff.pause() {
            return io.now();
        }
        self.bell.arm();
        if open.poll(io) {
            open.backoff.reset();
            return io.now();
        }
        // Neither the GPU nor the worker's progress through its backlog rings the bell.
        let watching = open.mover.has_jobs() || open.shared.commands.backlog() > 0;
        if watching { io.now() + SLOW_POLL } else { Time::NEVER }
    }

    fn reset(&mut self) {
        self.close();
        super::renewal::renew_if_spent();
        self.bar.reset();
    }

    fn waker(&self) -> Option<BorrowedFd<'_>> {
        self.open.is_some().then(|| self.bell.as_fd())
    }
}

impl Open {
    fn submit(&mut self, record: Record<'_>, io: &mut Io) -> Delivery {
        match record.opcode {
            calls::FILLED => self.mover.filled(&self.shared),
            calls::CALLBACK_RUN => drop(self.callbacks.pop_front()),
            _ if self.shared.commands.backlog() > BACKLOG => return Delivery::Later,
            // Once over the limit it stays so, and the worker refuses it.
            calls::PART if self.parts.len() > MAX_MESSAGE + (1 << 20) => {}
            calls::PART => self.parts.extend_from_slice(record.bytes),
            _ => {
                if let Some(arrivals) = &mut self.arrivals
                    && (1..BACKGROUND).contains(&record.id)
                {
                    arrivals.insert(record.id, io.now());
                }
                if self.parts.is_empty() {
                    self.shared.commands.push(record);
                } else {
                    let mut whole = std::mem::take(&mut self.parts);
                    whole.extend_from_slice(record.bytes);
                    self.shared.commands.push(Record { bytes: &whole, ..record });
                }
                self.worker.thread().unpark();
            }
        }
        self.backoff.reset();
        Delivery::Taken
    }

    /// Returns whether anything happened.
    fn poll(&mut self, io: &mut Io) -> bool {
        let mut progress = false;
        while let Some(message) = self.messages.try_receive() {
            progress = true;
            let lost = self.shared.lost.load(Ordering::Acquire);
            match message {
                Message::Complete { id, status, bytes } => self.complete(id, status, &bytes, io),
                Message::Move(job) if lost != 0 => self.mover.done.push((job.id, lost)),
                Message::Move(job) => self.mover.add(job),
                Message::Callback(number, release) => {
                    self.complete(0, notice::CALLBACK, &number.to_le_bytes(), io);
                    self.callbacks.push_back(release);
                }
                Message::Lost(status) => self.lose(status, io),
                Message::Restart(release) => {
                    self.mover.abandon(Status::DEINITIALIZED);
                    self.restart = Some(release);
                }
            }
        }
        match self.mover.poll(&self.shared, io) {
            Ok(moved) => progress |= moved,
            Err(status) => self.lose(status, io),
        }
        for index in 0..self.mover.done.len() {
            if let (id @ 1.., status) = self.mover.done[index] {
                self.complete(id, status, &[], io);
            }
        }
        self.mover.done.clear();
        if self.shared.moving.load(Ordering::Relaxed) != self.mover.has_jobs() {
            self.shared.moving.store(self.mover.has_jobs(), Ordering::Relaxed);
        }
        if self.restart.is_some() && !self.mover.is_under_way() {
            self.shared.rings.iter().for_each(|ring| ring.words.fill(0, ring.words.len(), 0));
            self.shared.lost.store(0, Ordering::Release);
            self.restart = None;
        }
        progress
    }

    fn lose(&mut self, status: Status, io: &mut Io) {
        if self
            .shared
            .lost
            .compare_exchange(0, status.0, Ordering::SeqCst, Ordering::SeqCst)
            .is_ok()
        {
            self.complete(0, notice::LOST, &status.0.to_le_bytes(), io);
            self.mover.abandon(status);
            self.shared.open_all();
        }
    }

    fn complete(&mut self, id: u32, status: u32, mut bytes: &[u8], io: &mut Io) {
        if let Some(arrived) = self.arrivals.as_mut().and_then(|arrivals| arrivals.remove(&id)) {
            self.shared
                .held_time
                .fetch_add((io.now() - arrived).as_nanos() as u64, Ordering::Relaxed);
        }
        while bytes.len() > PART_SIZE {
            io.complete(CALL_QUEUE, 0, notice::PART, &bytes[..PART_SIZE]);
            bytes = &bytes[PART_SIZE..];
        }
        io.complete(CALL_QUEUE, id.into(), status, bytes);
    }
}
