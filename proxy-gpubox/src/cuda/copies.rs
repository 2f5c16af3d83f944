//! The GPU's half of each copy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use dxpu_cuda_wire::layout::{Copy3d, Side, Transfer};
use dxpu_cuda_wire::{Result, Status};

use super::driver::cu;
use super::session::{Request, Session};
use super::staging::{Job, Message, Place, RINGS, Ring, Turn, reached};

/// `CU_MEMHOSTREGISTER_DEVICEMAP`.
pub(super) const MAPPED: u32 = 2;

/// A context's use of a ring.
#[derive(Clone, Copy, Default)]
struct Use {
    /// The GPU's address for the ring's words, or 0 until the ring is pinned.
    words: u64,
    next_piece: u64,
    /// The stream of its last copy.
    stream: u64,
}

#[derive(Default)]
pub(super) struct Copies {
    /// By ring.
    uses: [Use; 2 * RINGS],
}

impl Session {
    /// Pins the first ring of each direction. Most programs need no other.
    pub(super) fn pin_slots(&mut self) -> Result {
        [false, true].into_iter().try_for_each(|out| self.choose_ring(0, out).map(drop))
    }

    /// The ring that the stream used last, unless another has since; or else an idle one; or else
    /// the least used.
    fn choose_ring(&mut self, stream: u64, out: bool) -> Result<usize> {
        let (rings, uses) = (&self.shared.rings, &mut self.context.copies.uses);
        let fit = || (0..rings.len()).filter(|&index| rings[index].is_outward() == out);
        let own = fit().find(|&index| uses[index].words != 0 && uses[index].stream == stream);
        let index = own
            .or_else(|| fit().find(|&index| rings[index].has_passed(uses[index].next_piece)))
            .or_else(|| fit().min_by_key(|&index| uses[index].next_piece))
            .expect("a ring in each direction");
        let (Ring { slots, words, .. }, used) = (&rings[index], &mut uses[index]);
        if used.words == 0 {
            for memory in [slots, words] {
                cu!(self.driver, cuMemHostRegister_v2(memory.as_ptr(), memory.len(), MAPPED))?;
            }
            cu!(self.driver, cuMemHostGetDevicePointer_v2(&raw mut used.words, words.as_ptr(), 0))?;
        }
        used.stream = stream;
        Ok(index)
    }

    pub(super) fn is_capturing(&self, stream: u64) -> Result<bool> {
        let mut status = 0u32;
        if self.context.has_captured {
            cu!(self.driver, cuStreamIsCapturing(stream, &raw mut status))?;
        }
        Ok(status != 0)
    }

    /// Forwards a copy whose description the host wrote, unless it names any of the box's memory.
    pub(super) fn on_device_only(&mut self, request: &Request<'_>, index: usize) -> Result {
        let copy: Copy3d = request.frame.value(index);
        let fits =
            |side: Side| side.memory == Side::DEVICE && side.host | side.array | side.reserved == 0;
        if fits(copy.from) && fits(copy.to) {
            self.forward(request)
        } else {
            Err(Status::INVALID_VALUE)
        }
    }

    pub(super) fn store(&mut self, request: &Request<'_>) -> Result {
        let [stream, device, length, bytes] = request.arguments();
        if self.is_capturing(stream)? {
            return Err(Status::CAPTURE_UNSUPPORTED);
        }
        // The driver has taken its own copy of pageable memory by the time that it returns.
        self.timed_copy(stream, |session| {
            cu!(session.driver, cuMemcpyHtoDAsync_v2(device, bytes, length, stream))
        })
    }

    pub(super) fn copy(&mut self, request: &mut Request<'_>) -> Result {
        let (stream, transfer) = (request.arguments::<2>()[0], request.frame.value::<Transfer>(1));
        let [_, span] = transfer.spans()?;
        if self.is_capturing(stream)? != transfer.has(Transfer::CAPTURED) {
            return Err(Status::ILLEGAL_STATE);
        }
        // Memory that the graph itself allocates is not there yet, so only the driver can check it.
        if transfer.has(Transfer::CAPTURED) {
            return self.capture_copy(stream, transfer);
        }
        // Checked first: once the data thread has the job, a failure costs the context.
        let (mut base, mut size) = (0u64, 0u64);
        cu!(self.driver, cuMemGetAddressRange_v2(&raw mut base, &raw mut size, transfer.device))
            .map_err(|status| if status.is_sticky() { status } else { Status::INVALID_VALUE })?;
        if transfer.device + span > base + size {
            return Err(Status::INVALID_VALUE);
        }

        let ring = self.choose_ring(stream, transfer.has(Transfer::OUT))?;
        let gate = transfer.has(Transfer::IN_TURN).then(|| Arc::new(AtomicBool::new(false)));
        if let Some(gate) = gate.clone() {
            self.hook(stream, Box::new(move || gate.store(true, Ordering::Release)))?;
        }
        let next = &mut self.context.copies.uses[ring].next_piece;
        let first = std::mem::replace(next, *next + transfer.pieces());
        let job = Job {
            transfer,
            place: Place::Slots { ring, first },
            id: request.hand_on(),
            gate,
            waiter: None,
        };
        self.shared.send(Message::Move(job));
        let (shared, words) = (Arc::clone(&self.shared), self.context.copies.uses[ring].words);
        for index in 0..transfer.pieces() {
            let turn = Turn::of(first + index);
            self.queue_piece(stream, &transfer, index, &shared.rings[ring], words, turn)?;
        }
        self.mark_copy(stream)
    }

    fn queue_piece(
        &mut self,
        stream: u64,
        transfer: &Transfer,
        index: u64,
        ring: &Ring,
        words: u64,
        turn: Turn,
    ) -> Result {
        let out = transfer.has(Transfer::OUT);
        let on_gpu = |word: &AtomicU32| words + (word.as_ptr() as u64 - ring.words.as_ptr() as u64);
        let wait = |session: &Self, word: &AtomicU32, value: u32| {
            if reached(word, value) {
                Ok(())
            } else {
                cu!(session.driver, cuStreamWaitValue32_v2(stream, on_gpu(word), value, 0))
            }
        };
        let (filled, emptied) = (ring.filled(turn), ring.emptied(turn));
        if out {
            wait(self, emptied, turn.round)?
        } else {
            wait(self, filled, turn.next())?
        }
        let (piece, slot) = (transfer.piece(index).0, ring.slots.as_ptr() as u64 + turn.offset());
        self.timed_copy(stream, |session| session.gpu_copy(stream, &piece, slot))?;
        cu!(
            self.driver,
            cuStreamWriteValue32_v2(
                stream,
                on_gpu(if out { filled } else { emptied }),
                turn.next(),
                0
            )
        )?;
        // An event after a copy out must not fire until the bytes have left.
        if out && index + 1 == transfer.pieces() && !transfer.has(Transfer::AWAITED) {
            wait(self, emptied, turn.next())?;
        }
        Ok(())
    }

    /// Copies between the device and rows that lie end to end in the box's pinned memory.
    fn gpu_copy(&self, stream: u64, rows: &Transfer, pinned: u64) -> Result {
        let Transfer { device, device_pitch, width, height, .. } = *rows;
        match (rows.has(Transfer::OUT), height == 1 || device_pitch == width) {
            (false, true) => {
                cu!(self.driver, cuMemcpyHtoDAsync_v2(device, pinned, width * height, stream))
            }
            (true, true) => {
                cu!(self.driver, cuMemcpyDtoHAsync_v2(pinned, device, width * height, stream))
            }
            (out, false) => {
                let (host, device) = (
                    Side::on_host(pinned, width, height),
                    Side::on_device(device, device_pitch, height),
                );
                let (from, to) = if out { (device, host) } else { (host, device) };
                let copy = Copy3d { from, to, width, height, depth: 1 };
                cu!(self.driver, cuMemcpy3DAsync_v2(&raw const copy, stream))
            }
        }
    }

    /// A graph is launched many times, so its copy cannot use numbered turns at the slots. It gets
    /// a buffer of its own, and a host node that waits for the network.
    fn capture_copy(&mut self, stream: u64, transfer: Transfer) -> Result {
        let buffer = self.graph_buffer((transfer.width * transfer.height) as usize)?;
        let (pinned, shared, held) =
            (buffer.as_ptr() as u64, Arc::clone(&self.shared), Some(buffer.clone()));
        let hook = Box::new(move || {
            let place = Place::Buffer(buffer.clone());
            shared.send_and_wait(|release| {
                Message::Move(Job { transfer, place, id: 0, gate: None, waiter: Some(release) })
            });
        });
        if transfer.has(Transfer::OUT) {
            self.gpu_copy(stream, &transfer, pinned)?;
            self.capture_hook(stream, hook, held)
        } else {
            self.capture_hook(stream, hook, held)?;
            self.gpu_copy(stream, &transfer, pinned)
        }
    }
}
