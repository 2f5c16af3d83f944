//! Where this process's time went, for `dxpu run --stats`.

use std::cell::Cell;
use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::Instant;

use dxpu_cuda_wire::layout::Times;
use dxpu_cuda_wire::settings::Tally;

use crate::ffi::{lock, say};

pub(super) static ENABLED: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicU64 = AtomicU64::new(0);
static HOST_NS: AtomicU64 = AtomicU64::new(0);
static CROSSING_NS: AtomicU64 = AtomicU64::new(0);
pub(super) static COMMANDS: AtomicU64 = AtomicU64::new(0);
/// Bytes copied in and out.
pub(crate) static COPIED: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
/// How many times each call waited for the box, and for how many nanoseconds.
static WAITS: LazyLock<Mutex<HashMap<&str, [u64; 2]>>> = LazyLock::new(Mutex::default);

thread_local! {
    /// How long the call in hand has waited.
    static WAITED: Cell<u64> = const { Cell::new(0) };
}

pub(crate) struct CallTimer(Instant);

pub(crate) fn time_call() -> Option<CallTimer> {
    ENABLED.load(Relaxed).then(|| CallTimer(Instant::now()))
}

impl Drop for CallTimer {
    fn drop(&mut self) {
        CALLS.fetch_add(1, Relaxed);
        HOST_NS
            .fetch_add((self.0.elapsed().as_nanos() as u64).saturating_sub(WAITED.take()), Relaxed);
    }
}

pub(super) fn time_wait<T>(name: &'static str, wait: impl FnOnce() -> T) -> T {
    if !ENABLED.load(Relaxed) {
        return wait();
    }
    let start = Instant::now();
    let result = wait();
    let waited = start.elapsed().as_nanos() as u64;
    WAITED.set(WAITED.get() + waited);
    let mut waits = lock(&WAITS);
    let [count, total] = waits.entry(name).or_default();
    (*count, *total) = (*count + 1, *total + waited);
    result
}

/// For a wait in which the box counts the time as a copy's, so that the wire is not charged twice.
pub(crate) fn time_crossing(wait: impl FnOnce()) {
    let before = WAITED.get();
    time_wait("copy out", wait);
    CROSSING_NS.fetch_add(WAITED.get() - before, Relaxed);
}

pub(super) fn report(file: &Path, times: Times) {
    let (mut tally, mut waited) = (Tally::default(), 0);
    for (name, &[count, ns]) in lock(&WAITS).iter() {
        tally.add(&format!("waits {name}"), count);
        tally.add(&format!("waited {name}"), ns);
        waited += ns;
    }
    for (name, count) in [
        ("processes", 1),
        ("calls", CALLS.load(Relaxed)),
        ("commands", COMMANDS.load(Relaxed)),
        ("bytes_in", COPIED[0].load(Relaxed)),
        ("bytes_out", COPIED[1].load(Relaxed)),
        ("host", HOST_NS.load(Relaxed)),
        ("wire", waited.saturating_sub(times.held + CROSSING_NS.load(Relaxed)) + times.transfers),
        ("box", times.calls),
        ("gpu_copy", times.copies),
        ("kernel", times.kernels),
    ] {
        tally.add(name, count);
    }
    let opened = std::fs::OpenOptions::new().append(true).open(file);
    if let Err(error) = opened.and_then(|mut file| file.write_all(tally.to_string().as_bytes())) {
        say(format!("cannot write this process's statistics: {error}"));
    }
}
