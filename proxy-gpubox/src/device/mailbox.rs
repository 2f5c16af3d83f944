//! The queues between the path's data thread, which must never block, and the device's thread.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use dxpu_tlp::{Class, Delivery, Function, Header, Sink, Time, Tlp};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::serve::Server;
use super::{Device, Host};

/// Requests may pile up this far. A completion that the device waits for can be behind them.
pub(super) const MAX_REQUEST_BYTES: usize = 16 << 20;
/// The device's thread waits while so many of its TLPs are unsent.
pub(super) const MAX_OUTGOING: usize = 256;

/// The device's thread is woken for so many bytes of requests, even if all of them can wait.
const WORTH_WAKING: usize = 256 << 10;

/// An eventfd that costs a system call only when its state changes.
pub(super) struct Bell {
    event: EventFd,
    rung: AtomicBool,
}

impl Bell {
    fn new() -> io::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { event, rung: false.into() })
    }

    pub(super) fn ring(&self) {
        if !self.rung.swap(true, SeqCst) {
            let _ = self.event.write(1);
        }
    }

    /// Call this before looking for what it may have rung for.
    pub(super) fn silence(&self) {
        // If the ringer has yet to write, that wakes the caller for another try.
        if self.rung.load(SeqCst) && self.event.read().is_ok() {
            self.rung.store(false, SeqCst);
        }
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// A TLP that owns its payload.
pub(super) struct Packet {
    pub(super) header: Header,
    pub(super) payload: Vec<u8>,
}

impl Packet {
    pub(super) fn tlp(&self) -> Tlp<'_> {
        Tlp { prefixes: &[], header: self.header, payload: &self.payload, digest: None }
    }
}

#[derive(Default)]
pub(super) struct Queues {
    pub(super) requests: VecDeque<Packet>,
    pub(super) request_bytes: usize,
    pub(super) completions: VecDeque<Packet>,
    pub(super) outgoing: VecDeque<Packet>,
    /// Counts resets. What the device's thread does for an earlier one goes nowhere.
    pub(super) epoch: u64,
    pub(super) closing: bool,
    pub(super) counters: BTreeMap<&'static str, u64>,
}

pub(super) struct Mailbox {
    queues: Mutex<Queues>,
    /// A completion has come, there is room to send, or the epoch is over.
    pub(super) changed: Condvar,
    pub(super) for_device: Bell,
    pub(super) for_link: Bell,
}

impl Mailbox {
    pub(super) fn lock(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A [`Device`] as a PCIe function. Dropping it resets and closes the device.
pub struct Slot {
    mailbox: Arc<Mailbox>,
    thread: Option<JoinHandle<()>>,
    unannounced: bool,
}

impl Slot {
    /// Resets `device` and reads its configuration, or says why it cannot be lent. `lost` is
    /// called if it fails later, after which every request is an Unsupported Request.
    pub fn new(
        device: Box<dyn Device>,
        lost: impl FnOnce(io::Error) + Send + 'static,
    ) -> io::Result<Self> {
        let (queues, changed) = Default::default();
        let mailbox =
            Arc::new(Mailbox { queues, changed, for_device: Bell::new()?, for_link: Bell::new()? });
        let server = Server::new(device, Host::new(mailbox.clone()))?;
        let thread =
            thread::Builder::new().name("device".into()).spawn(move || server.run(lost))?;
        Ok(Self { mailbox, thread: Some(thread), unannounced: false })
    }

    fn end_epoch(&mut self, closing: bool) {
        let mut queues = self.mailbox.lock();
        let (epoch, counters) = (queues.epoch + 1, std::mem::take(&mut queues.counters));
        *queues = Queues { epoch, closing, counters, ..Queues::default() };
        self.mailbox.changed.notify_all();
        self.mailbox.for_device.ring();
    }
}

impl Function for Slot {
    fn receive(&mut self, _: Time, tlp: &Tlp<'_>, _: &mut dyn Sink) -> Delivery {
        let mut queues = self.mailbox.lock();
        let packet = || Packet { header: tlp.header, payload: tlp.payload.to_vec() };
        if tlp.header.class() == Class::Completion {
            // The device has fewer reads outstanding than this, so the oldest is nobody's.
            if queues.completions.len() == 4096 {
                queues.completions.pop_front();
            }
            queues.completions.push_back(packet());
            self.mailbox.changed.notify_all();
        } else if queues.request_bytes < MAX_REQUEST_BYTES {
            queues.request_bytes += tlp.header.tlp_size();
            queues.requests.push_back(packet());
            self.unannounced |=
                !dxpu_mirror::can_wait(&tlp.header) || queues.request_bytes >= WORTH_WAKING;
        } else {
            return Delivery::Later;
        }
        Delivery::Taken
    }

    fn poll(&mut self, _: Time, out: &mut dyn Sink) -> Time {
        self.mailbox.for_link.silence();
        let mut queues = self.mailbox.lock();
        let was_full = queues.outgoing.len() >= MAX_OUTGOING;
        while let Some(packet) =
            queues.outgoing.pop_front_if(|packet| out.ready(packet.header.class()))
        {
            out.send(&packet.header.carrying(&packet.payload));
        }
        drop(queues);
        if was_full {
            self.mailbox.changed.notify_all();
        }
        if std::mem::take(&mut self.unannounced) {
            self.mailbox.for_device.ring();
        }
        Time::NEVER
    }

    fn reset(&mut self) {
        self.end_epoch(false);
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.mailbox.for_link.as_fd()]
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.mailbox.lock().counters.iter().for_each(|(name, &count)| report(name, count));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.end_epoch(true);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
