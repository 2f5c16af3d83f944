//! The commands that the function runs itself.

use dxpu_tlp::Time;
use dxpu_tlp::memory::Region;

use super::Io;
use super::dma::{DmaError, Owner};
use crate::Command;
use crate::protocol::{MAX_BODY, opcode, status};

/// A command that waits for the DMA engine. It holds up its queue.
pub(super) struct Job {
    id: u64,
    probe: Option<Probe>,
}

struct Probe {
    address: u64,
    into: Region,
    left: u64,
    started: Time,
    round_trips: Vec<u8>,
}

impl Job {
    /// Starts `command`, or gives the status with which it fails.
    pub(super) fn start(command: &Command<'_>, memory: &Region, io: &mut Io) -> Result<Self, u32> {
        if !matches!(command.opcode, opcode::COPY_IN | opcode::COPY_OUT | opcode::PROBE) {
            return Err(status::UNKNOWN_OPCODE);
        }
        let ([first, address, bytes], []) = command.body.as_chunks::<8>() else {
            return Err(status::BAD_ARGUMENT);
        };
        let [first, address, bytes] = [first, address, bytes].map(|word| u64::from_le_bytes(*word));
        let (part, probe) = if command.opcode == opcode::PROBE {
            let fits = (1..=MAX_BODY as u64 / 4).contains(&first) && (1..=4096).contains(&bytes);
            let scratch = fits.then(|| Region::lazy(bytes as usize).ok()).flatten();
            let into = scratch.ok_or(status::BAD_ARGUMENT)?;
            let round_trips = Vec::with_capacity(4 * first as usize);
            (into.clone(), Some(Probe { address, into, left: first, started: io.now, round_trips }))
        } else {
            (memory.part(first, bytes).ok_or(status::BAD_ARGUMENT)?, None)
        };
        let write = command.opcode == opcode::COPY_OUT;
        io.start(write, Owner::Queue(command.queue), address, part);
        Ok(Self { id: command.id, probe })
    }

    /// Takes the end of its transfer. Returns itself if it goes on.
    pub(super) fn step(
        mut self,
        queue: usize,
        result: Result<(), DmaError>,
        io: &mut Io,
    ) -> Option<Self> {
        match (result, &mut self.probe) {
            (Err(error), _) => {
                io.complete(queue, self.id, status::DMA_FAILED, error.to_string().as_bytes());
            }
            (Ok(()), None) => io.complete(queue, self.id, status::OK, &[]),
            (Ok(()), Some(probe)) => {
                // Each read starts at the instant at which the last ended, so no time goes missing.
                let nanos = u32::try_from((io.now - probe.started).as_nanos()).unwrap_or(u32::MAX);
                probe.round_trips.extend(nanos.to_le_bytes());
                (probe.started, probe.left) = (io.now, probe.left - 1);
                if probe.left > 0 {
                    let into = probe.into.clone();
                    io.start(false, Owner::Queue(queue), probe.address, into);
                    return Some(self);
                }
                io.complete(queue, self.id, status::OK, &probe.round_trips);
            }
        }
        None
    }
}
