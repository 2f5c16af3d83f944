//! What the data thread, the worker and the GPU share.
//!
//! A copy crosses in pieces, and piece number `n` of a ring uses its slot `n % SLOTS`. Each slot
//! has two words in pinned memory: how many times it has been filled, and how many times emptied.
//! The worker queues a whole copy on its stream at once, each piece between a wait for one word and
//! a write of the other. The data thread does the other half. So the driver orders copies with
//! kernels and events as it always does, and the network runs beside the GPU's copy engines.
//!
//! A copy that waits behind a kernel holds up its ring, so each stream that has copies under way
//! gets a ring of its own, as far as they go.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};

use dxpu_cuda_wire::layout::{SLOT_SIZE, SLOTS, Transfer};
use dxpu_cuda_wire::{Bell, Queue, Status};
use dxpu_tlp::memory::Region;

use super::mail::Outbox;

const RING_BYTES: usize = SLOTS * SLOT_SIZE;
/// The most rings in each direction.
pub(super) const RINGS: usize = 8;
/// A cache line for each word.
const WORD_STRIDE: usize = 128;
const WORDS_BYTES: usize = 2 * SLOTS * WORD_STRIDE;

/// Slots that are used in turn.
pub(super) struct Ring {
    /// Where an inward ring's slots are in the memory BAR.
    pub(super) in_bar: Option<u64>,
    pub(super) slots: Region,
    pub(super) words: Region,
}

/// One piece's use of its slot.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    slot: usize,
    /// What both words read before this use.
    pub(super) round: u32,
}

impl Turn {
    pub(super) fn of(number: u64) -> Self {
        Self { slot: number as usize % SLOTS, round: (number / SLOTS as u64) as u32 }
    }

    /// What both words read after this use.
    pub(super) fn next(self) -> u32 {
        self.round.wrapping_add(1)
    }

    pub(super) fn offset(self) -> u64 {
        (self.slot * SLOT_SIZE) as u64
    }
}

/// Whether a word has got to `value`, compared as `cuStreamWaitValue32` does.
pub(super) fn reached(word: &AtomicU32, value: u32) -> bool {
    word.load(Ordering::Acquire).wrapping_sub(value) as i32 >= 0
}

impl Ring {
    /// The inward rings, as many as fit `bar`, and then the outward ones.
    fn all(bar: &Region) -> io::Result<Vec<Self>> {
        let ring = |in_bar, slots| Ok(Self { in_bar, slots, words: Region::lazy(WORDS_BYTES)? });
        let starts = (0..RINGS).map(|index| (index * RING_BYTES) as u64);
        let inward = starts.map_while(|at| Some(ring(Some(at), bar.part(at, RING_BYTES as u64)?)));
        let outward = (0..RINGS).map(|_| ring(None, Region::bulk(RING_BYTES)?));
        inward.chain(outward).collect()
    }

    pub(super) fn is_outward(&self) -> bool {
        self.in_bar.is_none()
    }

    /// Whether all of its first `pieces` have been through.
    pub(super) fn has_passed(&self, pieces: u64) -> bool {
        let mut last = (pieces.saturating_sub(SLOTS as u64)..pieces).map(Turn::of);
        last.all(|turn| reached(self.emptied(turn), turn.next()))
    }

    pub(super) fn filled(&self, turn: Turn) -> &AtomicU32 {
        self.words.atomic_u32(2 * turn.slot * WORD_STRIDE)
    }

    pub(super) fn emptied(&self, turn: Turn) -> &AtomicU32 {
        self.words.atomic_u32((2 * turn.slot + 1) * WORD_STRIDE)
    }
}

/// Lets a thread that waits on the data thread go on, when dropped.
pub(super) struct Release(#[expect(dead_code, reason = "its drop is the signal")] SyncSender<()>);

/// Where a copy's bytes wait in the box.
pub(super) enum Place {
    /// In the slots of the ring with this index, from this piece number on.
    Slots { ring: usize, first: u64 },
    /// All at once, with the rows end to end.
    Buffer(Region),
}

/// The network's half of a copy.
pub(super) struct Job {
    pub(super) transfer: Transfer,
    pub(super) place: Place,
    /// The command to complete, or 0.
    pub(super) id: u32,
    /// If present, nothing may move until it is set.
    pub(super) gate: Option<Arc<AtomicBool>>,
    #[expect(dead_code, reason = "held until the job ends")]
    pub(super) waiter: Option<Release>,
}

/// From the worker, or a thread of the driver's, to the data thread.
pub(super) enum Message {
    /// A completion, or with ID 0 a notice.
    Complete {
        id: u32,
        status: u32,
        bytes: Vec<u8>,
    },
    Move(Job),
    /// Have the host run a callback.
    Callback(u64, Release),
    /// The context is lost.
    Lost(Status),
    /// The context is gone, and the next one counts pieces from 0.
    Restart(Release),
}

/// One session's.
pub(super) struct Shared {
    pub(super) rings: Vec<Ring>,
    pub(super) commands: Queue,
    pub(super) messages: Outbox,
    pub(super) bell: Arc<Bell>,
    /// The host has gone.
    pub(super) closed: AtomicBool,
    /// The status of every call from now on, or 0.
    pub(super) lost: AtomicU32,
    /// The data thread has jobs.
    pub(super) moving: AtomicBool,
    /// See `Times`, in nanoseconds.
    pub(super) transfer_time: AtomicU64,
    pub(super) held_time: AtomicU64,
}

impl Shared {
    pub(super) fn new(bar: &Region, messages: Outbox, bell: Arc<Bell>) -> io::Result<Self> {
        let rings = Ring::all(bar)?;
        if rings.iter().all(Ring::is_outward) {
            return Err(io::Error::other("the device's memory BAR is under 16 MiB"));
        }
        let (commands, closed, lost, moving, transfer_time, held_time) = Default::default();
        Ok(Self { rings, commands, messages, bell, closed, lost, moving, transfer_time, held_time })
    }

    pub(super) fn send(&self, message: Message) {
        self.messages.send(message);
        self.bell.ring();
    }

    pub(super) fn notify(&self, notice: u32, bytes: &[u8]) {
        self.send(Message::Complete { id: 0, status: notice, bytes: bytes.to_vec() });
    }

    /// Sends a message, and waits until the data thread is done with it.
    pub(super) fn send_and_wait(&self, message: impl FnOnce(Release) -> Message) {
        let (release, released) = sync_channel(0);
        self.send(message(Release(release)));
        let _ = released.recv();
    }

    /// Ends every wait that is queued on the GPU, so that its streams drain.
    pub(super) fn open_all(&self) {
        for ring in &self.rings {
            for turn in (0..SLOTS as u64).map(Turn::of) {
                let word = if ring.is_outward() { ring.emptied(turn) } else { ring.filled(turn) };
                word.fetch_add(1 << 30, Ordering::Release);
            }
        }
    }
}
