//! Getting the GPU back from a program that left it unfit for the next.
//!
//! NVIDIA's driver lets no process go on after a kernel's fault, and stops a running kernel only
//! when its process ends. In either case the path's process starts afresh.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

/// How long a program's kernels may outlast it.
const GRACE: Duration = Duration::from_millis(300);

/// The driver has had a session that it has not yet been seen to finish without a fault.
static IN_USE: AtomicBool = AtomicBool::new(false);

pub(super) fn set_in_use(in_use: bool) {
    IN_USE.store(in_use, SeqCst);
}

/// For the data thread, once it has closed a session. Returns if the process can serve another.
pub(super) fn renew_if_spent() {
    let deadline = Instant::now() + GRACE;
    while IN_USE.load(SeqCst) {
        if Instant::now() > deadline {
            return crate::worker::renew("the last program's kernels faulted, or still run");
        }
        thread::sleep(Duration::from_micros(200));
    }
}
