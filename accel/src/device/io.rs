//! What an executor can ask of the function.

use std::collections::VecDeque;

use dxpu_tlp::Time;
use dxpu_tlp::memory::Region;

use super::dealer::Dealer;
use super::dma::{DmaError, Engine, Owner};
use crate::protocol::{Entry, MAX_BODY, QUEUES};

/// An executor's way to the host: DMA and completions.
pub struct Io {
    pub(super) now: Time,
    /// Lane 0's.
    pub(super) engine: Engine,
    pub(super) dealer: Dealer,
    pub(super) finished: VecDeque<(u64, Result<(), DmaError>)>,
    /// Completions that are not in their queue's ring yet.
    pub(super) replies: [Vec<u8>; QUEUES],
}

impl Io {
    pub(super) fn new() -> Self {
        let (dealer, finished, replies) = Default::default();
        Self { now: Time::default(), engine: Engine::new(), dealer, finished, replies }
    }

    pub(super) fn start(&mut self, write: bool, owner: Owner, address: u64, memory: Region) {
        if self.dealer.has_lanes() {
            self.dealer.start(write, owner, address, memory);
        } else {
            self.engine.start(self.now, write, owner, address, memory);
        }
    }

    /// The next transfer that is over.
    #[inline]
    pub(super) fn ended(&mut self) -> Option<(Owner, Result<(), DmaError>)> {
        if !self.dealer.has_lanes() {
            return self.engine.finished.pop_front();
        }
        self.dealer.collect(self.now, &mut self.engine);
        self.dealer.finished()
    }

    /// The time of this poll.
    pub fn now(&self) -> Time {
        self.now
    }

    /// Starts to fill `into` from host memory. Reads finish in the order of their start.
    pub fn dma_read(&mut self, address: u64, into: Region, token: u64) {
        self.start(false, Owner::Executor(token), address, into);
    }

    /// Starts to copy `from` to host memory. Writes finish in the order of their start, and a
    /// finished one reaches the host before any later completion does. The bytes of writes that
    /// are under way together may land in any order, but no later transfer passes a finished one.
    pub fn dma_write(&mut self, address: u64, from: Region, token: u64) {
        self.start(true, Owner::Executor(token), address, from);
    }

    /// The token of the next transfer that has ended, and how.
    pub fn finished(&mut self) -> Option<(u64, Result<(), DmaError>)> {
        self.finished.pop_front()
    }

    /// Sends the driver a completion, with a reply of up to [`MAX_BODY`] bytes.
    pub fn complete(&mut self, queue: usize, id: u64, status: u32, reply: &[u8]) {
        assert!(reply.len() <= MAX_BODY);
        Entry::append(status, id, reply, &mut self.replies[queue]);
    }
}
