//! Getting the GPU back from a program that left it unfit for the next.
//!
//! NVIDIA's driver lets no process go on after a kernel's fault. Only with its process does it stop
//! a running kernel, or free stream-ordered memory. In these cases the path's process starts afresh.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

/// How long a program's kernels may outlast it.
const GRACE: Duration = Duration::from_millis(300);

/// Of NVIDIA's driver in this process.
static STATE: AtomicU8 = AtomicU8::new(IDLE);
const IDLE: u8 = 0;
const IN_USE: u8 = 1;
const SPENT: u8 = 2;

fn change(from: u8, to: u8) {
    let _ = STATE.compare_exchange(from, to, SeqCst, SeqCst);
}

/// A session has begun.
pub(super) fn begin() {
    change(IDLE, IN_USE);
}

/// It must be this process's last.
pub(super) fn spend() {
    change(IN_USE, SPENT);
}

/// All of its work is done.
pub(super) fn end() {
    change(IN_USE, IDLE);
}

/// For the data thread, once it has closed a session. Returns if the process can serve another.
pub(super) fn renew_if_spent() {
    let deadline = Instant::now() + GRACE;
    while STATE.load(SeqCst) == IN_USE && Instant::now() < deadline {
        thread::sleep(Duration::from_micros(200));
    }
    if STATE.load(SeqCst) != IDLE {
        crate::worker::renew("the last program left the GPU unfit for the next");
    }
}
