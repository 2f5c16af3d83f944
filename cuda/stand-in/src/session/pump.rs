//! The thread that drives the device. It runs the host's proxy, so it also serves the device's DMA.
//!
//! A posted call costs its caller no system call, and calls that pile up behind one send leave
//! together in the next.

use std::collections::{HashMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dxpu_accel::protocol::MEMORY_BAR;
use dxpu_accel::{Driver, Error};
use dxpu_cuda_wire::layout::{ANSWER_QUEUE, CALL_QUEUE, Fill, PART_SIZE, Transfer, notice};
use dxpu_cuda_wire::{Backoff, MAX_MESSAGE, Record, Status, calls, records};
use dxpu_tlp::Bus;
use dxpu_tlp::memory::Region;

use super::callbacks::Callbacks;
use super::link::{Link, Tickets, UNMAP};

/// Where the `Transfer` lies in a `Copy` request: after its two words.
const TRANSFER_AT: usize = 16;

/// Host memory that the device may reach. It may reach no other, and this only while a copy needs it.
struct Mapping {
    address: u64,
    memory: Region,
}

pub(super) struct Pump<'a, B> {
    driver: Driver<B>,
    link: &'a Link,
    callbacks: &'a Callbacks,
    tickets: Tickets<'a>,
    /// Whether a command with a ticket has gone since they were last adopted.
    sent_ticket: bool,
    batch: Vec<u8>,
    /// How much of the batch has gone, and how much of its next command.
    sent: usize,
    sent_of_command: usize,
    /// By the ID of their copy.
    mappings: HashMap<u32, Mapping>,
    graph_mappings: Vec<Mapping>,
    fills: VecDeque<Fill>,
    answers: VecDeque<u16>,
    /// The start of a long reply.
    parts: Vec<u8>,
}

fn read<T: bytemuck::Pod>(bytes: &[u8]) -> Result<T, Error> {
    bytemuck::try_pod_read_unaligned(bytes).map_err(|_| Error::BadCompletion)
}

impl<'a, B: Bus> Pump<'a, B> {
    pub(super) fn new(driver: Driver<B>, link: &'a Link, callbacks: &'a Callbacks) -> Self {
        let (batch, sent, sent_of_command, mappings, graph_mappings, fills, answers, parts) =
            Default::default();
        Self {
            driver,
            link,
            callbacks,
            tickets: Tickets::new(link),
            sent_ticket: false,
            batch,
            sent,
            sent_of_command,
            mappings,
            graph_mappings,
            fills,
            answers,
            parts,
        }
    }

    /// Returns when the link is closed, or fails.
    pub(super) fn run(mut self) -> Result<(), Error> {
        let mut backoff = Backoff::default();
        while !self.link.closing.load(Ordering::SeqCst) {
            if self.step()? {
                backoff.reset();
            } else if !backoff.pause() {
                self.link.bell.arm();
                if self.step()? {
                    backoff.reset();
                } else if !self.link.closing.load(Ordering::SeqCst) {
                    let bell = Some(self.link.bell.as_fd());
                    self.driver.wait(CALL_QUEUE, Duration::from_millis(250), bell)?;
                }
                self.link.bell.disarm();
            }
        }
        Ok(())
    }

    /// Returns whether anything happened.
    fn step(&mut self) -> Result<bool, Error> {
        let mut busy = self.send_commands()? | self.send_answers()?;
        busy |= self.driver.bus().poll()?;
        if std::mem::take(&mut self.sent_ticket) {
            self.tickets.adopt();
        }
        while let Some(completion) = self.driver.completion(CALL_QUEUE)? {
            let (id, status) = (completion.id as u32, completion.status);
            self.parts.extend_from_slice(completion.reply);
            if self.parts.len() > MAX_MESSAGE {
                return Err(Error::BadCompletion);
            }
            if (id, status) != (0, notice::PART) {
                let bytes = std::mem::take(&mut self.parts);
                if id == 0 {
                    self.notice(status, bytes)?
                } else {
                    self.complete(id, status, bytes)?
                }
            }
            busy = true;
        }
        Ok(busy)
    }

    fn send_commands(&mut self) -> Result<bool, Error> {
        if self.sent == self.batch.len() {
            self.link.commands.take(&mut self.batch);
            self.sent = 0;
        }
        let (batch, before) = (std::mem::take(&mut self.batch), (self.sent, self.sent_of_command));
        for (record, size) in records(&batch[self.sent..]) {
            let taken = match record.opcode {
                UNMAP => self.unmap_range(read(record.bytes)?).map(|()| true)?,
                opcode if opcode == calls::Copy.opcode => self.push_copy(record)?,
                _ => self.push(record),
            };
            if !taken {
                break;
            }
            self.sent += size;
            self.sent_ticket |= record.id != 0;
        }
        self.batch = batch;
        self.driver.ring(CALL_QUEUE)?;
        Ok(before != (self.sent, self.sent_of_command))
    }

    /// Returns whether all of it fitted in the ring.
    fn push(&mut self, record: Record<'_>) -> bool {
        loop {
            let rest = &record.bytes[self.sent_of_command..];
            if rest.len() <= PART_SIZE {
                let taken =
                    self.driver.push(CALL_QUEUE, record.opcode.into(), record.id.into(), rest);
                if taken {
                    self.sent_of_command = 0;
                }
                return taken;
            }
            if !self.driver.push(CALL_QUEUE, calls::PART.into(), 0, &rest[..PART_SIZE]) {
                return false;
            }
            self.sent_of_command += PART_SIZE;
        }
    }

    /// Maps the copy's host memory, and sends it with the bus address in place of the pointer.
    fn push_copy(&mut self, record: Record<'_>) -> Result<bool, Error> {
        let mut transfer: Transfer = read(&record.bytes[TRANSFER_AT..])?;
        let [span, _] = transfer.spans().expect("checked by the caller");
        // SAFETY: the program lends this memory until the copy completes, or for a graph's copy
        // until it frees it, and the mapping ends then.
        let memory =
            unsafe { Region::from_raw(transfer.host as *mut u8, span as usize, Arc::new(())) };
        transfer.host = self.driver.bus().map(&memory, transfer.has(Transfer::OUT))?;
        let bytes = [&record.bytes[..TRANSFER_AT], bytemuck::bytes_of(&transfer)].concat();
        let (taken, mapping) = (
            self.push(Record { bytes: &bytes, ..record }),
            Mapping { address: transfer.host, memory },
        );
        if !taken {
            self.driver.bus().unmap(mapping.address)?;
        } else if transfer.has(Transfer::CAPTURED) {
            self.graph_mappings.push(mapping);
        } else {
            self.mappings.insert(record.id, mapping);
        }
        Ok(taken)
    }

    fn unmap_range(&mut self, [start, end]: [u64; 2]) -> Result<(), Error> {
        let inside =
            |mapping: &mut Mapping| (start..end).contains(&(mapping.memory.as_ptr() as u64));
        for mapping in self.graph_mappings.extract_if(.., inside) {
            self.driver.bus().unmap(mapping.address)?;
        }
        Ok(())
    }

    /// One piece at a time, so that calls and completions get their turn in between.
    fn send_answers(&mut self) -> Result<bool, Error> {
        if self.link.callbacks_run.load(Ordering::SeqCst) > 0 {
            let count = self.link.callbacks_run.swap(0, Ordering::SeqCst);
            self.answers.extend(std::iter::repeat_n(calls::CALLBACK_RUN, count));
        }
        if let Some(fill) = self.fills.pop_front() {
            self.fill(fill)?;
            self.answers.push_back(calls::FILLED);
        }
        let busy = !self.answers.is_empty();
        while self
            .answers
            .pop_front_if(|opcode| self.driver.push(ANSWER_QUEUE, (*opcode).into(), 0, &[]))
            .is_some()
        {}
        self.driver.ring(ANSWER_QUEUE)?;
        Ok(busy)
    }

    fn fill(&mut self, Fill { piece, offset }: Fill) -> Result<(), Error> {
        let [span, _] =
            piece.spans().ok().filter(|_| piece.pieces() == 1).ok_or(Error::BadCompletion)?;
        let holds =
            |mapping: &Mapping| mapping.memory.part(piece.host.checked_sub(mapping.address)?, span);
        // A copy that has failed meanwhile has no mapping.
        let Some(source) = self.mappings.values().find_map(holds) else { return Ok(()) };
        for (host, at, length) in piece.runs() {
            let bytes = source.span((host - piece.host) as usize, length);
            self.driver.bus().write(MEMORY_BAR, offset.saturating_add(at as u64), bytes)?;
        }
        Ok(())
    }

    fn complete(&mut self, id: u32, status: u32, bytes: Vec<u8>) -> Result<(), Error> {
        if let Some(mapping) = self.mappings.remove(&id) {
            self.driver.bus().unmap(mapping.address)?;
        }
        self.tickets.complete(id, status, bytes);
        Ok(())
    }

    fn notice(&mut self, notice: u32, bytes: Vec<u8>) -> Result<(), Error> {
        match notice {
            notice::FAILED => {
                let [status, opcode]: [u32; 2] = read(&bytes)?;
                self.link.defer(Status(status), opcode as u16);
            }
            notice::LOST => self.link.lose(Status(read(&bytes)?)),
            notice::CALLBACK => self.callbacks.call(read(&bytes)?),
            notice::FILL => self.fills.push_back(read(&bytes)?),
            notice::STDOUT | notice::STDERR => self.link.print(notice, bytes),
            _ => return Err(Error::BadCompletion),
        }
        Ok(())
    }
}
