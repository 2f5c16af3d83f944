//! The thread that runs one stream's work for the CPU executor.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use dxpu_cuda_wire::{Backoff, Result, Status};
use dxpu_tlp::memory::Region;

use crate::cuda::staging::reached;

/// Rows of memory that has been checked, and is kept alive.
#[derive(Clone)]
pub(super) struct Rows {
    pub(super) memory: Region,
    pub(super) pitch: usize,
}

/// When an event last fired.
pub(super) type Stamp = Arc<Mutex<Option<Instant>>>;

/// A host function, with its data.
#[derive(Clone, Copy)]
pub(super) struct Function(extern "C" fn(*mut c_void), usize);

impl Function {
    /// # Safety
    /// `function` must be one that takes `data`.
    pub(super) unsafe fn new(function: u64, data: u64) -> Self {
        // SAFETY: the caller's.
        Self(
            unsafe { std::mem::transmute::<u64, extern "C" fn(*mut c_void)>(function) },
            data as usize,
        )
    }

    fn call(self) {
        (self.0)(self.1 as *mut c_void)
    }
}

/// Calls its destructor when dropped.
pub(super) struct UserObject(pub(super) Function);

impl Drop for UserObject {
    fn drop(&mut self) {
        self.0.call();
    }
}

#[derive(Clone)]
pub(super) enum Work {
    Copy {
        to: Rows,
        from: Rows,
        width: usize,
        height: usize,
    },
    /// Repeats the first `size` bytes of `value`.
    Set {
        to: Rows,
        value: [u8; 4],
        size: usize,
        width: usize,
        height: usize,
    },
    Wait(Region, u32),
    Write(Region, u32),
    Call(Function),
    /// Does nothing, but keeps the object for as long as a graph or a queue has this.
    Hold(#[expect(dead_code, reason = "its drop is what counts")] Arc<UserObject>),
    Fire(Stamp),
    After(Mark),
}

/// A point in an engine's work.
#[derive(Clone)]
pub(super) struct Mark {
    done: Arc<AtomicU64>,
    position: u64,
}

pub(super) struct Engine {
    queue: SyncSender<Work>,
    end: Mark,
}

fn wait_until(ready: impl Fn() -> bool) {
    let mut backoff = Backoff::default();
    while !ready() {
        if !backoff.pause() {
            thread::sleep(Duration::from_micros(50));
        }
    }
}

impl Mark {
    pub(super) fn is_reached(&self) -> bool {
        self.done.load(Ordering::Acquire) >= self.position
    }

    pub(super) fn wait(&self) {
        wait_until(|| self.is_reached());
    }
}

impl Engine {
    /// Its thread ends once it has been dropped and its work is done.
    pub(super) fn start() -> Result<Self> {
        let ((queue, works), done) = (sync_channel::<Work>(4096), Arc::new(AtomicU64::new(0)));
        let end = Mark { done: Arc::clone(&done), position: 0 };
        let run = move || {
            for work in works {
                work.run();
                done.fetch_add(1, Ordering::Release);
            }
        };
        thread::Builder::new().spawn(run).map_err(|_| Status::OUT_OF_MEMORY)?;
        Ok(Self { queue, end })
    }

    /// Queues `work`, to start when other engines have got to their marks.
    pub(super) fn push(&mut self, mut after: Vec<Mark>, work: Vec<Work>) {
        after.retain(|mark| !Arc::ptr_eq(&mark.done, &self.end.done));
        for work in after.into_iter().map(Work::After).chain(work) {
            self.queue.send(work).expect("the engine runs until its queue is dropped");
            self.end.position += 1;
        }
    }

    pub(super) fn end(&self) -> Mark {
        self.end.clone()
    }
}

impl Work {
    fn run(self) {
        match self {
            Self::Copy { to, from, width, height } => {
                for row in 0..height {
                    to.memory.write(row * to.pitch, from.memory.span(row * from.pitch, width));
                }
            }
            Self::Set { to, value, size, width, height } => {
                let pattern = value[..size].repeat(width.min(4096));
                for row in 0..height {
                    for at in (0..width * size).step_by(pattern.len()) {
                        to.memory.write(
                            row * to.pitch + at,
                            &pattern[..pattern.len().min(width * size - at)],
                        );
                    }
                }
            }
            Self::Wait(memory, value) => wait_until(|| reached(memory.atomic_u32(0), value)),
            Self::Write(memory, value) => memory.atomic_u32(0).store(value, Ordering::Release),
            Self::Call(function) => function.call(),
            Self::Hold(_) => {}
            Self::After(mark) => mark.wait(),
            Self::Fire(stamp) => {
                *stamp.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now())
            }
        }
    }
}
