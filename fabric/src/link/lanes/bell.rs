//! How another thread wakes the one that sleeps on a link.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Wake;

use nix::sys::eventfd::{EfdFlags, EventFd};

/// Costs a system call only while its thread sleeps.
pub(in crate::link) struct Bell {
    rung: AtomicBool,
    asleep: AtomicBool,
    event: EventFd,
}

impl Bell {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Arc::new(Self { rung: false.into(), asleep: false.into(), event }))
    }

    /// Prepares for sleep. Returns `false` if it has rung since the last time.
    pub(in crate::link) fn park(&self, watch: &mut dyn FnMut(BorrowedFd<'_>)) -> bool {
        watch(self.event.as_fd());
        self.asleep.store(true, SeqCst);
        !self.rung.swap(false, SeqCst)
    }

    pub(in crate::link) fn unpark(&self) {
        self.asleep.store(false, SeqCst);
        // Fails only if it did not ring.
        let _ = self.event.read();
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.rung.store(true, SeqCst);
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            let _ = self.event.write(1);
        }
    }
}
