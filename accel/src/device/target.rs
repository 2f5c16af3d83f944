//! The function as a completer: configuration requests and accesses to its BARs (§2.3.1).

use dxpu_tlp::config::Detected;
use dxpu_tlp::config::reg::express;
use dxpu_tlp::{Class, Header, Kind, Routing, Run, Sink, Status, Tlp, message, split};

use super::Accelerator;
use crate::protocol::{IDENTITY, MEMORY_BAR, QUEUES, RING, reg};

/// Every completer but a root complex has this Read Completion Boundary.
const BOUNDARY: usize = 128;

impl Accelerator {
    #[inline]
    pub(super) fn serve(&mut self, tlp: &Tlp<'_>, out: &mut dyn Sink) {
        let header = &tlp.header;
        if tlp.payload.len() > self.limits.max_payload {
            self.oversized += 1;
            return self.detect(Detected::Malformed);
        }
        let result = match header.kind() {
            kind if kind.class() == Class::Completion => return self.complete(tlp),
            Kind::MWr | Kind::CfgWr0 | Kind::MsgD if header.is_poisoned() => {
                self.poisoned += 1;
                self.detect(Detected::Poisoned(header.class()));
                return out.refuse(header, self.limits.id, Status::Unsupported);
            }
            Kind::MWr => self.write(tlp),
            Kind::MRd => self.read(header, out),
            Kind::CfgRd0 | Kind::CfgWr0 if header.target().function() == 0 => {
                return self.configure(tlp, out);
            }
            Kind::Msg | Kind::MsgD => self.take_message(tlp),
            _ => Err(Status::Unsupported),
        };
        if let Err(status) = result {
            self.refused += 1;
            self.detect(Detected::Refused(header.class(), status));
            out.refuse(header, self.limits.id, status);
        }
    }

    /// Takes a run of completions, or of writes to the memory BAR.
    #[inline]
    pub(super) fn serve_run(&mut self, run: &Run<'_>) -> bool {
        if run.first().payload_size() > self.limits.max_payload {
            return false;
        }
        let whole = run.whole();
        if whole.kind() == Kind::CplD && run.has_many_tags() {
            for index in 0..run.count() {
                self.complete(&run.tlp(index));
            }
            return true;
        }
        if whole.kind() == Kind::CplD {
            return self.io.engine.complete_run(run, &self.limits);
        }
        let Ok((MEMORY_BAR, start)) = self.locate(&whole) else { return false };
        run.write_to(&self.memory, start as usize);
        true
    }

    #[inline]
    fn complete(&mut self, tlp: &Tlp<'_>) {
        let header = &tlp.header;
        if !self.io.engine.complete(tlp, &self.limits) {
            self.io.engine.counters.unexpected_completions += 1;
            self.detect(Detected::UnexpectedCompletion);
        } else if header.status() != Status::Success || header.is_poisoned() {
            self.express.note_failure(&mut self.config, header);
        }
    }

    fn take_message(&mut self, tlp: &Tlp<'_>) -> Result<(), Status> {
        match (tlp.header.message_code(), tlp.payload) {
            (message::PME_TURN_OFF, _) => self.queue_message(message::PME_TO_ACK),
            (message::SET_SLOT_POWER_LIMIT, &[value, scale, _, _]) => {
                let limit = u16::from_le_bytes([value, scale]);
                self.express.capture_power_limit(&mut self.config, limit);
            }
            (code, _) if message::is_ignorable(code) => {}
            _ => return Err(Status::Unsupported),
        }
        Ok(())
    }

    #[cold]
    pub(super) fn detect(&mut self, error: Detected) {
        if let Some(code) = self.express.detect(&mut self.config, error) {
            self.queue_message(code);
        }
    }

    fn queue_message(&mut self, code: u8) {
        if !self.messages.contains(&code) {
            self.messages.push(code);
        }
    }

    /// Bus Master Enable does not hold messages back.
    #[inline]
    pub(super) fn send_messages(&mut self, out: &mut dyn Sink) {
        while let Some(code) = self.messages.pop_if(|_| out.ready(Class::Posted)) {
            let routing =
                if code == message::PME_TO_ACK { Routing::Gather } else { Routing::ToRoot };
            out.send(&Header::message(self.limits.id, routing, code, 0).alone());
        }
    }

    fn configure(&mut self, tlp: &Tlp<'_>, out: &mut dyn Sink) {
        let (header, offset) = (&tlp.header, tlp.header.register());
        let Ok(value) = tlp.payload.try_into().map(u32::from_le_bytes) else {
            let (status, busy) =
                (self.express.0 + express::DEVICE_STATUS, express::TRANSACTIONS_PENDING);
            let pending = self.io.engine.has_outstanding_reads() || self.io.dealer.has_dealt();
            self.config.set_bits(status, busy, pending);
            let value = self.config.get(offset, 4).to_le_bytes();
            return out.send(&header.completion(self.limits.id, Status::Success).carrying(&value));
        };
        // A function learns its own bus number from the writes that reach it (§2.2.6.2).
        self.limits.id = header.target();
        let (enables, _) = header.byte_enables();
        self.config.write(offset, enables, value);
        out.send(&header.completion(self.limits.id, Status::Success).alone());

        let control = self.express.0 + express::DEVICE_CONTROL;
        if offset == control && enables & 2 != 0 && value & express::START_RESET != 0 {
            self.clear();
            self.express.reset_function(&mut self.config);
        }
        self.reconfigure();
    }

    #[inline]
    fn locate(&self, header: &Header) -> Result<(usize, u64), Status> {
        let bytes = 4 * header.length_dw();
        let (bar, offset) =
            self.config.decode(false, header.address(), bytes).ok_or(Status::Unsupported)?;
        let fits = match bar {
            MEMORY_BAR => offset as usize + bytes <= self.memory.len(),
            _ if offset >= reg::COMMAND_RINGS => header.kind() == Kind::MWr,
            // A register access stays within one quadword.
            _ => offset as usize % 8 + bytes <= 8,
        };
        if fits { Ok((bar, offset)) } else { Err(Status::Abort) }
    }

    fn read(&mut self, header: &Header, out: &mut dyn Sink) -> Result<(), Status> {
        let (bar, offset) = self.locate(header)?;
        let Self { limits, memory, .. } = &*self;
        if bar == MEMORY_BAR {
            for (part, at) in split::completions(header, limits.id, limits.max_payload, BOUNDARY) {
                out.send(&part.carrying(memory.span(offset as usize + at, part.payload_size())));
            }
        } else {
            let word = self.register(offset & !7).to_le_bytes();
            let bytes = &word[offset as usize % 8..][..4 * header.length_dw()];
            out.send(&header.completion(limits.id, Status::Success).carrying(bytes));
        }
        Ok(())
    }

    #[inline]
    fn write(&mut self, tlp: &Tlp<'_>) -> Result<(), Status> {
        let (bar, base) = self.locate(&tlp.header)?;
        tlp.for_each_write(|address, bytes| {
            let offset = base + (address - tlp.header.address());
            if bar == MEMORY_BAR {
                self.memory.write_onward(offset as usize, bytes);
            } else if let Some(at) = offset.checked_sub(reg::COMMAND_RINGS) {
                let ring = self.queues[at as usize / RING].ring();
                ring[at as usize % RING..][..bytes.len()].copy_from_slice(bytes);
            } else {
                let mut word = self.register(offset & !7).to_le_bytes();
                word[offset as usize % 8..][..bytes.len()].copy_from_slice(bytes);
                self.set_register(offset & !7, u64::from_le_bytes(word));
            }
        });
        Ok(())
    }

    fn register(&self, offset: u64) -> u64 {
        match offset {
            reg::IDENTITY => IDENTITY.into(),
            reg::MEMORY_SIZE => self.memory.len() as u64,
            reg::SCRATCH..=reg::LINK_RATE => self.settings[(offset - reg::SCRATCH) as usize / 8],
            reg::MSIX_TABLE.. => self.interrupts.register(offset),
            _ => queue_at(offset).map_or(0, |(queue, at)| self.queues[queue].register(at)),
        }
    }

    fn set_register(&mut self, offset: u64, value: u64) {
        if let Some((queue, at)) = queue_at(offset) {
            self.queues[queue].set_register(at, value);
        } else if offset >= reg::MSIX_TABLE {
            self.interrupts.set_register(offset, value);
        } else if (reg::SCRATCH..=reg::LINK_RATE).contains(&offset) {
            self.settings[(offset - reg::SCRATCH) as usize / 8] = value;
            self.reconfigure();
        }
    }
}

/// The queue whose registers `offset` lies in, and the offset among them.
fn queue_at(offset: u64) -> Option<(usize, u64)> {
    let at = offset.checked_sub(reg::QUEUE)?;
    let queue = (at / reg::QUEUE_STRIDE) as usize;
    (queue < QUEUES).then_some((queue, at % reg::QUEUE_STRIDE))
}
