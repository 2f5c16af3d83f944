//! One direction of a shared-memory transport. The other process is not trusted: every number
//! read from the memory is checked, and the worst that it can do is to lose its own frames.

use std::sync::atomic::{Ordering, fence};

use dxpu_tlp::memory::{self, Region, Span};

use super::distance::Distance;
use crate::Settings;
use crate::frame::MAX_FRAME;

/// Words of the first page, each in a cache line of its own.
const CONSUMED: usize = 0;
const ASLEEP: usize = 128;
/// A slot is a word (the frame's ticket, then its length), the frame's offset, and room for a
/// small frame itself, which saves the reader a cache miss.
const SLOTS_AT: usize = 4096;
const SLOT: usize = 256;
const SLOT_HEAD: usize = 16;
pub(super) const SLOTS: usize = 2048;
/// For large frames that were not built in the arena, or that a distant reader gets sooner here.
const SPILL_AT: usize = SLOTS_AT + SLOTS * SLOT;
const SPILL: usize = 4 << 20;
/// Where the link builds its frames.
pub(super) const ARENA_AT: usize = SPILL_AT + SPILL;
/// Bytes of one direction. Pages that are never touched cost nothing.
pub(super) const SIZE: usize = (ARENA_AT + Settings::MAX_RING).next_multiple_of(4096);

/// A burst of this many bytes is about throughput, not latency.
const BULK: usize = 12 << 10;

fn slot_at(ticket: u32) -> usize {
    SLOTS_AT + ticket as usize % SLOTS * SLOT
}

#[derive(Clone, Copy)]
struct Place {
    ticket: u32,
    offset: u32,
    length: u32,
}

pub(super) struct Writer {
    pub(super) memory: Region,
    written: u32,
    /// The reader's count when it was last looked at.
    consumed: u32,
    /// The end of the spilt bytes, without wrapping: now, and before each slot was written.
    spilt: u64,
    spilt_before: Vec<u64>,
    distance: Distance,
}

impl Writer {
    pub(super) fn new(memory: Region) -> Self {
        let (spilt_before, distance) = (vec![0; SLOTS], Distance::default());
        Self { memory, written: 0, consumed: 0, spilt: 0, spilt_before, distance }
    }

    #[inline]
    fn has_room(&self, spill: bool) -> bool {
        let unread = self.written.wrapping_sub(self.consumed) as usize;
        let oldest = || self.spilt_before[self.consumed as usize % SLOTS];
        unread < SLOTS
            && (!spill || unread == 0 || self.spilt - oldest() < (SPILL - 2 * MAX_FRAME) as u64)
    }

    /// Frames for which there is no room are lost.
    #[inline]
    pub(super) fn write(&mut self, frames: &[Span<'_>]) {
        let is_bulk = frames.iter().map(Span::len).sum::<usize>() >= BULK;
        if is_bulk && self.distance.is_far(self.memory.atomic_u32(CONSUMED)) {
            return self.write_far(frames);
        }
        for &frame in frames {
            self.place(frame, false).into_iter().for_each(|place| self.publish(place));
        }
    }

    /// Through memory, in place of from cache to cache.
    #[inline(never)]
    fn write_far(&mut self, frames: &[Span<'_>]) {
        for frames in frames.chunks(8) {
            let places: [_; 8] = std::array::from_fn(|at| self.place(*frames.get(at)?, true));
            memory::finish_streams();
            places.into_iter().flatten().for_each(|place| self.publish(place));
        }
    }

    /// Gives a frame its slot, and puts it where the reader can reach it.
    #[inline]
    fn place(&mut self, frame: Span<'_>, stream: bool) -> Option<Place> {
        let own = (frame.as_ptr() as usize).wrapping_sub(self.memory.as_ptr() as usize);
        let small = frame.len() <= SLOT - SLOT_HEAD;
        let mut spill = !small && (stream || own >= SIZE);
        if !self.has_room(spill) {
            self.consumed = self.memory.atomic_u32(CONSUMED).load(Ordering::Acquire);
            spill &= own >= SIZE || self.has_room(true);
            if !self.has_room(spill) {
                return None;
            }
        }
        self.spilt_before[self.written as usize % SLOTS] = self.spilt;
        let mut offset = if small { slot_at(self.written) + SLOT_HEAD } else { own };
        if spill {
            if self.spilt as usize % SPILL + frame.len() > SPILL {
                self.spilt = self.spilt.next_multiple_of(SPILL as u64);
            }
            offset = SPILL_AT + self.spilt as usize % SPILL;
            self.spilt += frame.len().next_multiple_of(64) as u64;
        }
        if spill && stream {
            self.memory.stream(offset, frame);
        } else if small || spill {
            self.memory.write(offset, frame);
        }
        if !small && !stream && frame.len() < BULK / 4 {
            // The reader still has the lines of the next frame but one, from the last time round.
            self.memory.expect_write(offset + 2 * frame.len(), frame.len());
        }
        let ticket = self.written;
        self.written = ticket.wrapping_add(1);
        Some(Place { ticket, offset: offset as u32, length: frame.len() as u32 })
    }

    #[inline]
    fn publish(&self, Place { ticket, offset, length }: Place) {
        self.memory.atomic_u32(slot_at(ticket) + 8).store(offset, Ordering::Relaxed);
        let word = u64::from(ticket.wrapping_add(1)) << 32 | u64::from(length);
        self.memory.atomic_u64(slot_at(ticket)).store(word, Ordering::Release);
    }

    /// After writing: whether the reader sleeps, and this caller must wake it.
    #[inline]
    pub(super) fn must_wake(&self) -> bool {
        fence(Ordering::SeqCst);
        let asleep = self.memory.atomic_u32(ASLEEP);
        asleep.load(Ordering::Relaxed) != 0 && asleep.swap(0, Ordering::Relaxed) != 0
    }
}

pub(super) struct Reader {
    memory: Region,
    read: u32,
    /// Whether the last frame fitted its slot.
    pub(super) was_small: bool,
}

impl Reader {
    pub(super) fn new(memory: Region) -> Self {
        Self { memory, read: 0, was_small: false }
    }

    /// The length of the next frame.
    #[inline]
    pub(super) fn peek(&self) -> Option<usize> {
        let word = self.memory.atomic_u64(slot_at(self.read)).load(Ordering::Acquire);
        ((word >> 32) as u32 == self.read.wrapping_add(1)).then_some(word as u32 as usize)
    }

    /// The next frame, which stays in place until the one after it is read.
    #[inline]
    pub(super) fn read(&mut self) -> Option<Span<'_>> {
        let length = self.peek()?;
        let offset =
            self.memory.atomic_u32(slot_at(self.read) + 8).load(Ordering::Relaxed) as usize;
        self.memory.atomic_u32(CONSUMED).store(self.read, Ordering::Release);
        (self.read, self.was_small) = (self.read.wrapping_add(1), length <= SLOT - SLOT_HEAD);
        Some(if offset + length <= SIZE { self.memory.span(offset, length) } else { Span::EMPTY })
    }

    pub(super) fn set_asleep(&self, asleep: bool) {
        self.memory.atomic_u32(ASLEEP).store(asleep.into(), Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_arrive_whole_and_in_order_by_either_way() {
        let memory = Region::lazy(SIZE).unwrap();
        let (mut writer, mut reader) = (Writer::new(memory.clone()), Reader::new(memory.clone()));
        let (mut random, mut elsewhere) = (fastrand::Rng::with_seed(1), vec![0; 2 * MAX_FRAME]);
        random.fill(&mut elsewhere);
        memory.write(ARENA_AT, &elsewhere);
        let sources = [memory.span(ARENA_AT, elsewhere.len()), (&elsewhere).into()];
        for round in 0..40 {
            // More than the spill holds, where the arena can take the rest.
            let (count, choice) = if round % 10 == 0 { (1500, 1) } else { (100, 2) };
            let frame = |_| {
                let (at, bytes) = (random.usize(..MAX_FRAME), random.usize(1..=MAX_FRAME));
                (sources[random.usize(..choice)].slice(at, bytes), &elsewhere[at..at + bytes])
            };
            let (frames, sent): (Vec<_>, Vec<_>) = (0..count).map(frame).unzip();
            if round % 3 == 1 {
                writer.write(&frames)
            } else {
                writer.write_far(&frames)
            }
            for sent in sent {
                let mut arrived = Vec::new();
                reader.read().unwrap().append_to(&mut arrived);
                assert!(arrived == sent, "round {round}");
            }
            assert!(reader.read().is_none());
        }
    }
}
