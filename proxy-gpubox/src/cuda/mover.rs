//! The data thread's half of each copy: between the host's memory and the box's.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dxpu_accel::Io;
use dxpu_cuda_wire::Status;
use dxpu_cuda_wire::layout::{CALL_QUEUE, Fill, SLOTS, Transfer, notice};
use dxpu_tlp::Time;

use super::staging::{Job, Place, RINGS, Shared, Turn, reached};

/// The token of a transfer that does not end a piece. Others' are the index of their line.
const MID_PIECE: u64 = u64::MAX;
const READS: usize = 0;
const WRITES: usize = 1;
const FILLS: usize = 2;
/// The index of the queue of graphs' copies, after those of the rings.
const BUFFERED: usize = 2 * RINGS;
/// How often to look for pieces to start while the DMA engine has reads to go on with.
const LOOK_EVERY: Duration = Duration::from_micros(20);

/// The queue and key of the job of each piece under way, by the means that moves it. Each line ends
/// in order.
type Lines = [VecDeque<(usize, u64)>; 3];

struct Active {
    key: u64,
    job: Job,
    started: u64,
    finished: u64,
}

#[derive(Default)]
pub(super) struct Mover {
    /// Whether copies in go by the host's posted writes.
    pub(super) posted_writes: bool,
    jobs: [VecDeque<Active>; BUFFERED + 1],
    lines: Lines,
    next_key: u64,
    next_look: Time,
    busy_since: Option<Time>,
    /// Commands whose copies have ended, for the executor to complete.
    pub(super) done: Vec<(u32, u32)>,
}

impl Mover {
    pub(super) fn add(&mut self, job: Job) {
        self.next_key += 1;
        let active = Active { key: self.next_key, job, started: 0, finished: 0 };
        self.jobs[active.queue()].push_back(active);
    }

    pub(super) fn has_jobs(&self) -> bool {
        self.jobs.iter().any(|jobs| !jobs.is_empty())
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.lines.iter().any(|line| !line.is_empty())
    }

    /// Fails every job. Pieces under way still end, and are ignored.
    pub(super) fn abandon(&mut self, status: Status) {
        let jobs = self.jobs.iter_mut().flat_map(|jobs| jobs.drain(..));
        self.done.extend(jobs.map(|active| (active.job.id, status.0)));
    }

    /// The host has written the oldest piece that it was asked for.
    pub(super) fn filled(&mut self, shared: &Shared) {
        self.end_piece(FILLS, shared);
    }

    /// Ends and starts what pieces it can. Returns whether there were any.
    pub(super) fn poll(&mut self, shared: &Shared, io: &mut Io) -> Result<bool, Status> {
        let mut progress = false;
        while let Some((token, outcome)) = io.finished() {
            progress = true;
            if outcome.is_err() {
                // Before the piece ends, which would tell the GPU that its slot is good.
                self.abandon(Status::ILLEGAL_ADDRESS);
            }
            if token != MID_PIECE {
                self.end_piece(token as usize, shared);
            }
            if let Err(error) = outcome {
                tracing::warn!("a copy from the host failed: {error}");
                return Err(Status::ILLEGAL_ADDRESS);
            }
        }
        // With small reads, the length of a poll sets the rate, and there is a piece in hand.
        if !progress && self.lines[READS].len() > 1 && io.now() < self.next_look {
            return Ok(false);
        }
        self.next_look = io.now() + LOOK_EVERY;
        for jobs in &mut self.jobs {
            // Later jobs' slots are all held by earlier ones.
            for active in jobs.iter_mut().take(SLOTS) {
                let posted = self.posted_writes && active.queue() != BUFFERED;
                progress |= active.start(posted, &mut self.lines, shared, io);
            }
        }
        if self.is_under_way() {
            self.busy_since.get_or_insert(io.now());
        } else if let Some(since) = self.busy_since.take() {
            shared.transfer_time.fetch_add((io.now() - since).as_nanos() as u64, Ordering::Relaxed);
        }
        Ok(progress)
    }

    fn end_piece(&mut self, line: usize, shared: &Shared) {
        let Some((queue, key)) = self.lines[line].pop_front() else { return };
        let jobs = &mut self.jobs[queue];
        let Some(index) = jobs.iter().position(|active| active.key == key) else { return };
        let active = &mut jobs[index];
        if let Place::Slots { ring, first } = active.job.place {
            let (ring, turn) = (&shared.rings[ring], Turn::of(first + active.finished));
            let word = if line == WRITES { ring.emptied(turn) } else { ring.filled(turn) };
            word.store(turn.next(), Ordering::Release);
        }
        active.finished += 1;
        if active.finished == active.job.transfer.pieces() {
            self.done.push((active.job.id, 0));
            jobs.remove(index);
        }
    }
}

impl Active {
    fn queue(&self) -> usize {
        if let Place::Slots { ring, .. } = self.job.place { ring } else { BUFFERED }
    }

    fn start(&mut self, posted: bool, lines: &mut Lines, shared: &Shared, io: &mut Io) -> bool {
        let Job { transfer, place, gate, .. } = &self.job;
        if gate.as_ref().is_some_and(|gate| !gate.load(Ordering::Acquire)) {
            return false;
        }
        let (out, before) = (transfer.has(Transfer::OUT), self.started);
        let line = if out {
            WRITES
        } else if posted {
            FILLS
        } else {
            READS
        };
        while self.started < transfer.pieces().min(self.finished + SLOTS as u64) {
            let (piece, packed) = transfer.piece(self.started);
            let (memory, in_bar, offset) = match place {
                Place::Buffer(buffer) => (buffer, None, packed),
                Place::Slots { ring, first } => {
                    let (ring, turn) = (&shared.rings[*ring], Turn::of(first + self.started));
                    let (word, value) = if out {
                        (ring.filled(turn), turn.next())
                    } else {
                        (ring.emptied(turn), turn.round)
                    };
                    if !reached(word, value) {
                        break;
                    }
                    (&ring.slots, ring.in_bar, turn.offset())
                }
            };
            if line == FILLS {
                io.complete(
                    CALL_QUEUE,
                    0,
                    notice::FILL,
                    bytemuck::bytes_of(&Fill { piece, offset: in_bar.unwrap_or(0) + offset }),
                );
            } else {
                let mut runs = piece.runs().peekable();
                while let Some((host, at, length)) = runs.next() {
                    let part = memory
                        .part(offset + at as u64, length as u64)
                        .expect("a piece fits its place");
                    let token = if runs.peek().is_some() { MID_PIECE } else { line as u64 };
                    if out {
                        io.dma_write(host, part, token)
                    } else {
                        io.dma_read(host, part, token)
                    }
                }
            }
            lines[line].push_back((self.queue(), self.key));
            self.started += 1;
        }
        self.started > before
    }
}
