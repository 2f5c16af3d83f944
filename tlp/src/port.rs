//! The two sides of a link, as a state machine sees them.

use std::os::fd::BorrowedFd;
use std::task::Waker;

use crate::memory::Span;
use crate::{Bdf, Class, Header, Kind, MAX_PAYLOAD, Outgoing, Run, Status, Time, Tlp};

/// Where TLPs go. They arrive in an order that PCIe allows, once and unaltered.
pub trait Sink {
    /// Whether there is room for one burst: a non-posted request or a run of reads, or up to 4 KiB
    /// of payload in at most 33 posted TLPs or completions.
    fn ready(&mut self, class: Class) -> bool;

    /// Sends a TLP of a burst for which there was room.
    fn send(&mut self, tlp: &Outgoing<'_>);

    /// Sends as many TLPs as it takes to carry `payloads`, each of the size of `first` and
    /// continuing the one before. There must be no more than [`Header::longest_run`].
    fn send_run(&mut self, first: Header, payloads: Span<'_>) {
        let size = first.payload_size();
        for index in 0..payloads.len() / size {
            self.send(&first.nth_in_run(index).carrying(payloads.slice(index * size, size)));
        }
    }

    /// Sends a run of `count` reads, which is no more than [`Header::longest_run`].
    fn send_reads(&mut self, first: Header, count: usize) {
        (0..count).for_each(|index| self.send(&first.nth_in_run(index).alone()));
    }

    /// Sends `header` with `bytes` placed `skip` bytes into a payload that is otherwise zero.
    #[inline]
    fn send_padded(&mut self, header: Header, skip: usize, bytes: Span<'_>) {
        if bytes.len() == header.payload_size() {
            return self.send(&header.carrying(bytes));
        }
        let mut padded = [0; MAX_PAYLOAD];
        bytes.copy_to(&mut padded[skip..skip + bytes.len()]);
        self.send(&header.carrying(&padded[..header.payload_size()]));
    }

    /// Sends one memory write of any alignment, within a 4 KiB page.
    #[inline]
    fn write(&mut self, requester: Bdf, address: u64, bytes: Span<'_>) {
        let header = Header::request(Kind::MWr, requester, address, bytes.len());
        self.send_padded(header, address as usize & 3, bytes);
    }

    /// Answers `request` with an error, if it is of a kind that is answered.
    fn refuse(&mut self, request: &Header, completer: Bdf, status: Status) {
        if request.class() == Class::NonPosted {
            self.send(&request.completion(completer, status).alone());
        }
    }
}

/// What a receiver did with a TLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Delivery {
    /// Dealt with; its credit goes back to the sender.
    Taken,
    /// Not now. It is offered again at each poll, and only what may pass it is offered meanwhile.
    Later,
}

/// A PCIe function at the end of a link: what sits in a box's slot.
pub trait Function {
    /// Takes a well-formed TLP. For a non-posted one, `out` has room for the answer.
    fn receive(&mut self, now: Time, tlp: &Tlp<'_>, out: &mut dyn Sink) -> Delivery;

    /// May take a run of writes or completions at once, with the effect of taking its TLPs one by
    /// one. If it does not, they are offered one by one.
    fn receive_run(&mut self, _now: Time, _run: &Run<'_>) -> bool {
        false
    }

    /// Does a bounded amount of its own work. Returns when it wants to be polled next: `now` if
    /// there is more, and [`Time::NEVER`] if only a TLP, room in `out` or a waker can bring any.
    fn poll(&mut self, now: Time, out: &mut dyn Sink) -> Time;

    /// A conventional reset: the link is new. Nothing of the last user's may remain, and no
    /// request that was outstanding will be answered.
    fn reset(&mut self);

    /// Descriptors that become readable when it wants a poll.
    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Reports each of its counters by name.
    fn counters(&self, _report: &mut dyn FnMut(&'static str, u64)) {}

    /// Offers it further lanes until the next reset, each with the waker of its thread. `own` wakes
    /// the thread that polls the function. Returns what runs on as many of them as it can use.
    fn lanes(&mut self, _own: &Waker, _lanes: &[Waker]) -> Vec<Box<dyn Lane>> {
        Vec::new()
    }
}

/// One end of a further lane of a path, which has a thread of its own. A lane's TLPs keep their
/// order among themselves, and have none with those of other lanes.
pub trait Lane: Send {
    /// Takes a well-formed TLP. For a non-posted one, `out` has room for the answer.
    fn receive(&mut self, tlp: &Tlp<'_>, out: &mut dyn Sink);

    /// May take a run at once. If it does not, its TLPs are offered one by one.
    fn receive_run(&mut self, run: &Run<'_>, out: &mut dyn Sink) -> bool;

    /// Like [`Function::poll`]. The first call says that the lane works.
    fn poll(&mut self, _now: Time, _out: &mut dyn Sink) -> Time {
        Time::NEVER
    }
}

/// A sink that always has room, and keeps each TLP's bytes.
#[derive(Debug, Default)]
pub struct Recorder(pub Vec<Vec<u8>>);

impl Sink for Recorder {
    fn ready(&mut self, _: Class) -> bool {
        true
    }

    fn send(&mut self, tlp: &Outgoing<'_>) {
        let mut bytes = Vec::with_capacity(tlp.size());
        tlp.encode(&mut bytes);
        self.0.push(bytes);
    }
}
