//! The thread that talks to the driver.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use dxpu_cuda_wire::{Backoff, Frame, Status, records};

use super::driver::Driver;
use super::session::Session;
use super::staging::{Message, Shared};
use super::{Processor, console};

/// How long the last session may take to give up the GPU. It waits for its kernels to end.
const HANDOVER: Duration = Duration::from_secs(20);

pub(super) fn spawn(
    processor: Processor,
    shared: Arc<Shared>,
    timed: bool,
    last: Option<JoinHandle<()>>,
) -> io::Result<JoinHandle<()>> {
    // cuDNN's compilers recurse deeply, and expect a main thread's stack.
    thread::Builder::new().name("cuda".into()).stack_size(64 << 20).spawn(move || {
        let deadline = Instant::now() + HANDOVER;
        let busy = || last.as_ref().is_some_and(|last| !last.is_finished());
        while busy() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        let session = if busy() {
            Err((
                Status::DEVICE_UNAVAILABLE,
                "the GPU still runs the last program's kernels".to_owned(),
            ))
        } else {
            open(processor, &shared, timed)
        };
        match session {
            Ok(session) => serve(session),
            Err((status, why)) => refuse_all(&shared, status, &why),
        }
        // So that the next session waits for both.
        last.map(JoinHandle::join);
    })
}

fn open(
    processor: Processor,
    shared: &Arc<Shared>,
    timed: bool,
) -> Result<Session, (Status, String)> {
    let driver = Driver::open(processor).map_err(|error| (Status::NO_DEVICE, error.to_string()))?;
    let ordinal = match processor {
        Processor::Cpu => 0,
        Processor::Cuda(ordinal) => {
            console::forward_to(shared);
            ordinal
        }
    };
    Session::open(driver, ordinal, Arc::clone(shared), timed)
        .map_err(|status| (status, format!("the box cannot make a context on its GPU: {status}")))
}

fn serve(mut session: Session) {
    let shared = Arc::clone(&session.shared);
    let (mut batch, mut frame, mut backoff) = (Vec::new(), Frame::default(), Backoff::default());
    while !shared.closed.load(Ordering::SeqCst) {
        shared.commands.take(&mut batch);
        for (record, _) in records(&batch) {
            session.execute(record, &mut frame);
            session.poll_waits();
            if shared.closed.load(Ordering::Relaxed) {
                return;
            }
        }
        if session.poll_waits() | !batch.is_empty() {
            backoff.reset();
        } else if !backoff.pause() {
            let pause = if session.is_waiting() { 100 } else { 100_000 };
            thread::park_timeout(Duration::from_micros(pause));
        }
        session.watch_for_faults();
    }
}

fn refuse_all(shared: &Shared, status: Status, why: &str) {
    tracing::warn!("{why}");
    let mut batch = Vec::new();
    while !shared.closed.load(Ordering::SeqCst) {
        shared.commands.take(&mut batch);
        for (record, _) in records(&batch).filter(|(record, _)| record.id != 0) {
            shared.send(Message::Complete { id: record.id, status: status.0, bytes: why.into() });
        }
        if batch.is_empty() {
            thread::park();
        }
    }
}
