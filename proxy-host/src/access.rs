//! A processor's accesses to a device, each as the TLPs that a root complex would make of it.

use std::time::Duration;

use dxpu_fabric::Clock;
use dxpu_tlp::config::reg::{self, command, express};
use dxpu_tlp::memory::Span;
use dxpu_tlp::split::{self, Read, ReadError};
use dxpu_tlp::{Bdf, Header, Kind, MAX_PAYLOAD, Status, config};

use crate::root::{Expects, ROOT, Request, TIMEOUT, UPSTREAM};
use crate::{Error, HostProxy};

/// The most bytes that are read at once: half of our tags' worth.
const READ_STEP: usize = 128 * MAX_PAYLOAD;
/// How long after a reset a function may ask for a configuration request to be tried again
/// (§6.6.1), and how often it is.
const NOT_READY_FOR: Duration = Duration::from_millis(1500);
const RETRY_AFTER: Duration = Duration::from_millis(1);

impl<C: Clock> HostProxy<C> {
    /// Sends non-posted requests and waits for all of their `bytes` bytes of answer.
    fn transact<'a>(
        &mut self,
        entry: Option<u8>,
        bytes: usize,
        requests: impl IntoIterator<Item = (Header, Span<'a>, usize, Expects)>,
    ) -> Result<&[u8], Error> {
        let mut now = self.clock.now();
        self.root.answer.resize(bytes, 0);
        self.root.error = None;
        // Frees the tags that have rested long enough.
        self.root.tags.expire(now, drop);
        let sent = requests.into_iter().try_for_each(|(header, payload, offset, expects)| {
            let tag = self.root.tags.issue(now, Request { entry, offset, expects });
            let header = header.with_tag(tag.ok_or(ReadError::Timeout)?);
            self.send_at(entry, &mut now, &header.carrying(payload))
        });
        let answered = |proxy: &mut Self| proxy.root.tags.outstanding() == 0;
        let result = sent.and_then(|()| self.run_until(entry, now + TIMEOUT, answered));
        result.inspect_err(|_| self.root.tags.abandon(now, |_| true))?;
        let Some(error) = self.root.error else { return Ok(&self.root.answer) };
        // The switch refuses at once for a link that is down, perhaps before we have heard why.
        self.poll();
        let down = entry.and_then(|entry| self.root.ports[usize::from(entry)].down.clone());
        Err(down.map_or(error.into(), Error::Gone))
    }

    /// Reads a register of any function, or writes `value` to it.
    pub(crate) fn configure(
        &mut self,
        entry: Option<u8>,
        target: Bdf,
        offset: u16,
        bytes: usize,
        value: Option<u32>,
    ) -> Result<u32, Error> {
        let give_up = self.now() + NOT_READY_FOR;
        loop {
            match self.configure_once(entry, target, offset, bytes, value) {
                Err(Error::Request(ReadError::Status(Status::Retry))) if self.now() < give_up => {
                    let again = self.now() + RETRY_AFTER;
                    self.run_until(entry, again, |proxy| proxy.now() >= again)?;
                }
                result => return result,
            }
        }
    }

    fn configure_once(
        &mut self,
        entry: Option<u8>,
        target: Bdf,
        offset: u16,
        bytes: usize,
        value: Option<u32>,
    ) -> Result<u32, Error> {
        let skip = usize::from(offset & 3);
        if usize::from(offset) >= config::SIZE || !(1..=4 - skip).contains(&bytes) {
            return Err(Error::OutsideConfig { offset, bytes });
        }
        let (kind, expects) = match value {
            Some(_) => (Kind::CfgWr1, Expects::Nothing),
            None => (Kind::CfgRd1, Expects::Dword),
        };
        let header = Header::config(kind, ROOT, target, offset, bytes);
        let header = if target.bus() == UPSTREAM.bus() { header.to_type_0() } else { header };
        let data = (value.unwrap_or(0) << (8 * skip)).to_le_bytes();
        let answer = self.transact(
            entry,
            4,
            [(header, (&data[..header.payload_size()]).into(), 0, expects)],
        )?;
        Ok(answer[skip..skip + bytes]
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | u32::from(byte)))
    }

    /// Reads up to 4 bytes of a device's configuration space, within one dword.
    pub fn config_read(&mut self, entry: u8, offset: u16, bytes: usize) -> Result<u32, Error> {
        self.configure(Some(entry), self.device(entry)?.id, offset, bytes, None)
    }

    /// Reads the start of a device's configuration space, many dwords in each round trip.
    pub fn config_dump(&mut self, entry: u8, out: &mut [[u8; 4]]) -> Result<(), Error> {
        const STEP: usize = 32;
        let id = self.device(entry)?.id;
        for (first, out) in (0..config::SIZE as u16).step_by(4 * STEP).zip(out.chunks_mut(STEP)) {
            let out = out.as_flattened_mut();
            let requests = (0..out.len()).step_by(4).map(|at| {
                let header = Header::config(Kind::CfgRd1, ROOT, id, first + at as u16, 4);
                (header, Span::EMPTY, at, Expects::Dword)
            });
            out.copy_from_slice(self.transact(Some(entry), out.len(), requests)?);
        }
        Ok(())
    }

    /// Writes up to 4 bytes of a device's configuration space, within one dword. Its BARs are
    /// the root complex's, so a write to one is dropped, and they outlast a function reset.
    pub fn config_write(
        &mut self,
        entry: u8,
        offset: u16,
        bytes: usize,
        value: u32,
    ) -> Result<(), Error> {
        let (id, express) = self.device(entry).map(|device| (device.id, device.express))?;
        if (reg::BAR0..reg::BAR0 + 24).contains(&offset) || offset & !3 == reg::ROM {
            return Ok(());
        }
        // Set before the write and cleared after it, so that no legal DMA is ever refused.
        let master = (offset == reg::COMMAND).then_some(value & command::BUS_MASTER != 0);
        if master == Some(true) {
            self.update(entry, |device| device.bus_master = true);
        }
        self.configure(Some(entry), id, offset, bytes, Some(value))?;
        if master == Some(false) {
            self.update(entry, |device| device.bus_master = false);
        }

        let Some(control) =
            express.map(|at| at + express::DEVICE_CONTROL).filter(|&at| at == offset & !3)
        else {
            return Ok(());
        };
        let written = (value & u32::MAX >> (32 - 8 * bytes)) << (8 * (offset & 3));
        if written & express::START_RESET != 0 {
            self.restore(entry)?;
        }
        let control = self.config_read(entry, control, 2)?;
        self.update(entry, |device| {
            device.max_payload = express::size(control, express::MAX_PAYLOAD_SHIFT)
        });
        Ok(())
    }

    /// Follows a reset of the device: gives it its BARs again, and stops its DMA.
    pub fn restore(&mut self, entry: u8) -> Result<(), Error> {
        let device = self.device(entry)?.clone();
        self.update(entry, |device| device.bus_master = false);
        self.write_bars(entry, &device)
    }

    fn update(&mut self, entry: u8, change: impl FnOnce(&mut crate::Device)) {
        let port = &mut self.root.ports[usize::from(entry)];
        if let Some(device) = &mut port.device {
            change(device);
            port.lanes.iter().for_each(|lanes| lanes.follow(device));
        }
    }

    /// The address of a range in a BAR (6 is the ROM), and whether that is in I/O space.
    #[inline]
    fn locate(
        &self,
        entry: u8,
        bar: usize,
        offset: u64,
        bytes: usize,
    ) -> Result<(u64, bool), Error> {
        let window = self.device(entry)?.bars.get(bar).copied().flatten();
        let inside =
            window.filter(|it| offset < it.bar.size && bytes as u64 <= it.bar.size - offset);
        inside.map(|it| (it.address + offset, it.bar.is_io())).ok_or(Error::OutsideBar {
            bar,
            offset,
            bytes,
        })
    }

    /// Reads from a BAR, with requests of exactly those bytes. On an error `out` is all ones.
    pub fn read(
        &mut self,
        entry: u8,
        bar: usize,
        offset: u64,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let result = self.locate(entry, bar, offset, out.len()).and_then(|(address, io)| {
            self.push_mirror(entry)?;
            if io {
                self.read_io(entry, address, out)
            } else {
                self.read_memory(entry, address, out)
            }
        });
        result.inspect_err(|_| out.fill(0xff))
    }

    fn read_memory(&mut self, entry: u8, address: u64, out: &mut [u8]) -> Result<(), Error> {
        for (step, out) in out.chunks_mut(READ_STEP).enumerate() {
            let requests =
                split::requests(address + (step * READ_STEP) as u64, out.len(), MAX_PAYLOAD);
            let requests = requests.map(|(address, at, bytes)| {
                let header = Header::request(Kind::MRd, ROOT, address, bytes);
                (header, Span::EMPTY, at, Expects::Memory(Read::new(address, bytes)))
            });
            out.copy_from_slice(self.transact(Some(entry), out.len(), requests)?);
        }
        Ok(())
    }

    fn read_io(&mut self, entry: u8, address: u64, out: &mut [u8]) -> Result<(), Error> {
        for (address, at, bytes) in split::requests(address, out.len(), 4) {
            let header = Header::request(Kind::IORd, ROOT, address, bytes);
            let dword =
                self.transact(Some(entry), 4, [(header, Span::EMPTY, 0, Expects::Dword)])?;
            out[at..at + bytes].copy_from_slice(&dword[address as usize & 3..][..bytes]);
        }
        Ok(())
    }

    /// Writes to a BAR. A memory write is posted, and leaves with the next read, poll or wait.
    pub fn write(
        &mut self,
        entry: u8,
        bar: usize,
        offset: u64,
        data: Span<'_>,
    ) -> Result<(), Error> {
        let (address, io) = self.locate(entry, bar, offset, data.len())?;
        self.push_mirror(entry)?;
        let (kind, limit) =
            if io { (Kind::IOWr, 4) } else { (Kind::MWr, self.device(entry)?.max_payload) };
        let (mut now, mut padded) = (self.clock.now(), Vec::new());
        let mut at = 0;
        while at < data.len() {
            let (address, left) = (address + at as u64, data.len() - at);
            let bytes = split::next_request(address, left, limit);
            let header = Header::request(kind, ROOT, address, bytes);
            let run = if io { 0 } else { split::next_run(address, left, limit) };
            if run > 0 && self.switch.send_run_down(now, header, data.slice(at, run)) {
                at += run;
                continue;
            }
            let mut payload = data.slice(at, bytes);
            at += bytes;
            if bytes != header.payload_size() {
                padded.clear();
                padded.resize(header.payload_size(), 0);
                payload.copy_to(&mut padded[address as usize & 3..][..bytes]);
                payload = (&padded).into();
            }
            if io {
                self.transact(Some(entry), 0, [(header, payload, 0, Expects::Nothing)])?;
            } else {
                self.send_at(Some(entry), &mut now, &header.carrying(payload))?;
            }
        }
        Ok(())
    }
}
