//! Handing commands from one thread to another, as both ends do.
//!
//! A cache line takes up to 0.2 µs from one core to another, and a call that waits crosses four
//! queues. So the consumer polls the very line that the next command will arrive in, and shares no
//! lock or counter with the producers on the way.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A command in a [`Queue`].
#[derive(Clone, Copy)]
pub struct Record<'a> {
    /// What to do.
    pub opcode: u16,
    /// What its completion will carry, or 0 if it wants none.
    pub id: u32,
    /// The request.
    pub bytes: &'a [u8],
}

const HEAD: usize = 12;
/// Lines of the ring, and the most that one command takes of them.
const LINES: usize = 1024;
const LONGEST: usize = 80;
/// Bytes of a command in each line.
const PAYLOAD: usize = 56;

#[derive(Default)]
#[repr(align(64))]
struct Line {
    /// In a command's first line: the count of lines ever written, up to that command's last.
    end: AtomicU64,
    words: [AtomicU64; PAYLOAD / 8],
}

/// Keeps what one thread writes away from what another reads.
#[derive(Default)]
#[repr(align(128))]
pub struct Apart<T>(pub T);

#[derive(Default)]
struct Tail {
    written: u64,
    /// The consumer's count when it was last looked at.
    read: u64,
    /// Commands that come after all of the ring's: too long for it, or it was full.
    spill: Vec<u8>,
}

/// For any number of producers and one consumer. Nothing is allocated for each command.
pub struct Queue {
    lines: Box<[Line]>,
    tail: Apart<Mutex<Tail>>,
    read: Apart<AtomicU64>,
    spilt: Apart<AtomicUsize>,
}

impl Default for Queue {
    fn default() -> Self {
        let (tail, read, spilt) = Default::default();
        Self { lines: (0..LINES).map(|_| Line::default()).collect(), tail, read, spilt }
    }
}

impl Queue {
    fn tail(&self) -> MutexGuard<'_, Tail> {
        self.tail.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn line(&self, number: u64) -> &Line {
        &self.lines[number as usize % LINES]
    }

    /// Appends a command. To wake a consumer that may sleep is the caller's job.
    pub fn push(&self, record: Record<'_>) {
        let head = [record.opcode.into(), record.id, record.bytes.len() as u32];
        let (head, count) =
            (bytemuck::bytes_of(&head), (HEAD + record.bytes.len()).div_ceil(PAYLOAD));
        let mut tail = self.tail();
        let (first, end) = (tail.written, tail.written + count as u64);
        if end - tail.read > LINES as u64 {
            tail.read = self.read.0.load(Ordering::Acquire);
        }
        if count > LONGEST || end - tail.read > LINES as u64 || !tail.spill.is_empty() {
            tail.spill.extend_from_slice(head);
            tail.spill.extend_from_slice(record.bytes);
            return self.spilt.0.store(tail.spill.len(), Ordering::Release);
        }
        let fill = |number: u64, head: &[u8], bytes: &[u8]| {
            let mut words = [0; PAYLOAD / 8];
            let (start, rest) = bytemuck::bytes_of_mut(&mut words).split_at_mut(head.len());
            start.copy_from_slice(head);
            rest[..bytes.len()].copy_from_slice(bytes);
            let line = self.line(number).words.iter().zip(words);
            line.for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        };
        // The line that is polled goes last, so that it is taken from the consumer only once.
        let (start, rest) = record.bytes.split_at(record.bytes.len().min(PAYLOAD - HEAD));
        (first + 1..)
            .zip(rest.chunks(PAYLOAD))
            .for_each(|(number, bytes)| fill(number, &[], bytes));
        fill(first, head, start);
        self.line(first).end.store(end, Ordering::Release);
        tail.written = end;
    }

    /// How many bytes wait, beyond the 56 KiB that the ring holds.
    pub fn backlog(&self) -> usize {
        self.spilt.0.load(Ordering::Acquire)
    }

    /// Replaces `batch` with commands that wait, for [`records`] to read.
    pub fn take(&self, batch: &mut Vec<u8>) {
        batch.clear();
        self.take_ring(batch);
        if batch.is_empty() && self.backlog() > 0 {
            let mut tail = self.tail();
            // More may have come before the first that was spilt.
            self.take_ring(batch);
            if batch.is_empty() {
                batch.shrink_to(1 << 20);
                std::mem::swap(&mut tail.spill, batch);
                self.spilt.0.store(0, Ordering::Release);
            }
        }
    }

    /// Stops after a command that is waited for: a look behind it would cost another cache miss.
    fn take_ring(&self, batch: &mut Vec<u8>) {
        let mut read = self.read.0.load(Ordering::Relaxed);
        let before = read;
        while let end = self.line(read).end.load(Ordering::Acquire)
            && end > read
        {
            let start = batch.len();
            for number in read..end {
                let words = self.line(number).words.each_ref().map(|it| it.load(Ordering::Relaxed));
                batch.extend_from_slice(bytemuck::bytes_of(&words));
            }
            let [_, id, length]: [u32; 3] = bytemuck::pod_read_unaligned(&batch[start..][..HEAD]);
            batch.truncate(start + HEAD + length as usize);
            read = end;
            if id != 0 {
                break;
            }
        }
        if read != before {
            self.read.0.store(read, Ordering::Release);
        }
    }
}

/// The commands in a batch, each with the count of bytes that it takes up there.
pub fn records(mut batch: &[u8]) -> impl Iterator<Item = (Record<'_>, usize)> {
    std::iter::from_fn(move || {
        let [opcode, id, length]: [u32; 3] = bytemuck::pod_read_unaligned(batch.split_off(..HEAD)?);
        let bytes = batch.split_off(..length as usize)?;
        Some((Record { opcode: opcode as u16, id, bytes }, HEAD + bytes.len()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_producers_commands_arrive_whole_and_in_order_by_ring_and_spill() {
        const COUNT: u32 = 20_000;
        let command = |producer: u16, index: u32| {
            let mut random = fastrand::Rng::with_seed(u64::from(producer) << 32 | u64::from(index));
            let most = if random.u8(..) == 0 { 3 * LONGEST * PAYLOAD } else { 3 * PAYLOAD };
            let mut bytes = vec![0; random.usize(..most)];
            random.fill(&mut bytes);
            (if random.bool() { index } else { 0 }, bytes)
        };
        let (queue, mut next, mut batch) = (&Queue::default(), [0; 2], Vec::new());
        std::thread::scope(|scope| {
            for opcode in 0..2 {
                scope.spawn(move || {
                    for (id, bytes) in (0..COUNT).map(|index| command(opcode, index)) {
                        queue.push(Record { opcode, id, bytes: &bytes });
                    }
                });
            }
            while next != [COUNT; 2] {
                queue.take(&mut batch);
                for (record, _) in records(&batch) {
                    let index = &mut next[usize::from(record.opcode)];
                    assert_eq!((record.id, record.bytes.to_vec()), command(record.opcode, *index));
                    *index += 1;
                }
            }
        });
        queue.take(&mut batch);
        assert_eq!((batch.len(), queue.backlog()), (0, 0));
    }
}
