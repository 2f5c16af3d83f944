//! How a thread waits for another.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};

/// Wakes a thread that sleeps on a descriptor, and costs no system call while it is awake.
#[repr(align(128))]
pub struct Bell {
    event: EventFd,
    armed: AtomicBool,
}

impl Bell {
    /// A bell that is not armed.
    pub fn new() -> io::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { event, armed: AtomicBool::new(false) })
    }

    /// For the sleeper, who must then look for work once more before it sleeps.
    pub fn arm(&self) {
        // Fails only if the count is already zero.
        let _ = self.event.read();
        self.armed.store(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    /// For the sleeper, once awake.
    pub fn disarm(&self) {
        // A store would take the line from those who ring.
        if self.armed.load(Ordering::Relaxed) {
            self.armed.store(false, Ordering::SeqCst);
        }
    }

    /// For whoever has just left work.
    pub fn ring(&self) {
        fence(Ordering::SeqCst);
        if self.armed.load(Ordering::Relaxed) && self.armed.swap(false, Ordering::SeqCst) {
            // Fails only if the count is full, and so already readable.
            let _ = self.event.write(1);
        }
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// Polls while an answer is likely to come soon. Waking a thread costs about 50 µs, many times
/// what a call does.
#[derive(Default)]
pub struct Backoff {
    since: Option<Instant>,
}

/// Whether the program, the pump and the box's two threads can each have a core, with some over.
static ROOMY: LazyLock<bool> =
    LazyLock::new(|| std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= 6));

impl Backoff {
    /// Starts over, after some work was done.
    pub fn reset(&mut self) {
        self.since = None;
    }

    /// Lets a moment pass. Returns false once it is time to sleep instead.
    pub fn pause(&mut self) -> bool {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        let (spin, poll) = if *ROOMY { (2_000, 100_000) } else { (0, 500) };
        if waited < Duration::from_micros(spin) {
            std::hint::spin_loop();
        } else if waited < Duration::from_micros(poll) {
            std::thread::yield_now();
        } else {
            return false;
        }
        true
    }
}
