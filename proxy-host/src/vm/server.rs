//! The vfio-user server of one device: QEMU's requests become accesses through the host proxy.
//!
//! No request of QEMU's is refused for the device's sake, since QEMU
//! takes that for a fault of its own. A failed read gives all ones, and a failed write is dropped.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dxpu_api::node::Counters;
use dxpu_tlp::config::reg::{self, express, msi, msix};
use dxpu_tlp::{config, split};
use dxpu_vfio_user::{Connection, Error, Message, Reply, Request, vfio};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

use super::capabilities::{end_capabilities, find_msix, hide_msix};
use super::interrupts::Interrupts;
use super::memory::GuestMemory;
use crate::{Device, HostProxy};

const CAPABILITIES: &[u8] = br#"{"capabilities":{"max_msg_fds":16,"max_data_xfer_size":1048576}}"#;
/// Why a device is lost when QEMU closes its socket.
pub(super) const GIVEN_UP: &str = "the guest has given the device up";
const REPORT_AFTER: Duration = Duration::from_millis(250);
/// The device's DMA is served after so many of QEMU's messages, however fast they come.
const TURN: usize = 64;
/// After so many posted writes we wait for the device. A slow one would otherwise fall so far
/// behind that the next read times out.
const MAX_UNANSWERED: usize = 256;

/// A device as QEMU first meets it. QEMU 11.1 crashes when it fails to add a device, so one that is
/// lost meanwhile must look like this until `added`.
pub(super) struct Newcomer {
    pub(super) device: Device,
    config: Vec<u8>,
    added: Arc<AtomicBool>,
}

impl Newcomer {
    pub(super) fn of(
        proxy: &mut HostProxy,
        entry: u8,
        added: Arc<AtomicBool>,
    ) -> Result<Self, crate::Error> {
        let device = proxy.device(entry)?.clone();
        let mut config = vec![0; if device.express.is_some() { config::SIZE } else { 256 }];
        proxy.config_dump(entry, config.as_chunks_mut().0)?;
        Ok(Self { device, config, added })
    }

    /// Up to a dword of its configuration space.
    fn register(&self, offset: u16, bytes: usize) -> u32 {
        let bytes = self.config.iter().skip(offset.into()).take(bytes);
        bytes.rev().fold(0, |value, &byte| value << 8 | u32::from(byte))
    }
}

pub(super) struct Server {
    qemu: Connection,
    proxy: HostProxy,
    entry: u8,
    first: Newcomer,
    can_reset: bool,
    memory: GuestMemory,
    interrupts: Interrupts,
    qemu_msix: bool,
    /// The Table Offset register, once QEMU has read of it.
    msix_table: Option<u32>,
    /// The ROM's register as QEMU wrote it. Unlike a BAR, QEMU sizes it by writing to it.
    rom: u32,
    /// The BARs as the guest wrote them.
    bars: [u32; 6],
    /// Why the device is of no more use, though its path is up.
    failure: Option<String>,
    failed_reads: u64,
    /// The posted writes since the last read.
    unanswered: usize,
}

impl Server {
    pub(super) fn new(
        socket: UnixStream,
        proxy: HostProxy,
        entry: u8,
        first: Newcomer,
        qemu_msix: bool,
        memory: GuestMemory,
    ) -> io::Result<Self> {
        let abilities =
            first.device.express.map_or(0, |at| first.register(at + express::DEVICE_CAPS, 4));
        Ok(Self {
            qemu: Connection::new(socket)?,
            proxy,
            entry,
            first,
            can_reset: abilities & express::CAN_RESET != 0,
            memory,
            interrupts: Interrupts::default(),
            qemu_msix,
            msix_table: None,
            rom: 0,
            bars: [0; 6],
            failure: None,
            failed_reads: 0,
            unanswered: 0,
        })
    }

    /// Serves until `cut` is readable, or else says why the device is lost.
    pub(super) fn serve(
        &mut self,
        cut: BorrowedFd<'_>,
        mut report: impl FnMut(Counters),
    ) -> Option<String> {
        let mut reported = Instant::now();
        loop {
            let caught_up = match self.turn() {
                Ok(caught_up) => caught_up,
                Err(Error::Closed) => return Some(GIVEN_UP.into()),
                Err(error) => return Some(error.to_string()),
            };
            if let Some(why) = self
                .failure
                .take()
                .or_else(|| Some(self.proxy.device(self.entry).err()?.to_string()))
            {
                return Some(why);
            }
            if caught_up {
                self.proxy.wait(REPORT_AFTER, &[self.qemu.as_fd(), cut]);
            } else {
                self.proxy.poll();
            }
            if reported.elapsed() >= REPORT_AFTER {
                reported = Instant::now();
                report(self.counters());
                if poll(&mut [PollFd::new(cut, PollFlags::POLLIN)], 0u8) == Ok(1) {
                    return None;
                }
            }
        }
    }

    /// Serves some of QEMU's requests, and says whether that was all of them.
    fn turn(&mut self) -> Result<bool, Error> {
        for _ in 0..TURN {
            self.deliver()?;
            let Some(message) = self.qemu.try_receive()? else { return Ok(true) };
            self.handle(message)?;
            if self.failure.is_some() {
                break;
            }
        }
        Ok(false)
    }

    fn deliver(&mut self) -> Result<(), Error> {
        self.interrupts.deliver(std::iter::from_fn(|| self.proxy.next_event()), &mut self.qemu)
    }

    fn counters(&self) -> Counters {
        let mut counters = Counters::new();
        let mut add = |name: &'static str, count| _ = counters.insert(name.to_owned(), count);
        self.proxy.counters(self.entry, &mut add);
        add("interrupts", self.interrupts.delivered);
        add("failed_reads", self.failed_reads);
        counters
    }

    /// After this the device cannot reach the guest.
    pub(super) fn close_path(&mut self) {
        self.proxy.unplug(self.entry);
        self.memory = GuestMemory::default();
        self.interrupts = Interrupts::default();
    }

    /// Stands in for a device that has been pulled out, until QEMU lets go of it.
    pub(super) fn answer_all_ones(mut self) {
        while let Ok(message) = self.qemu.receive(Duration::from_secs(3600)) {
            if message.is_some_and(|message| self.handle(message).is_err()) {
                return;
            }
        }
    }

    fn handle(&mut self, mut message: Message) -> Result<(), Error> {
        if message.is_reply() {
            return Ok(());
        }
        let (mut fds, mut data) = (std::mem::take(&mut message.fds), Vec::new());
        let result = match message.request() {
            // All ones would be a list of capabilities without end, in which QEMU stays for good.
            Ok(Request::RegionRead {
                region: vfio::CONFIG_REGION,
                offset: 0,
                count: count @ 256..,
            }) => {
                data.resize(count as usize, 0);
                self.introduce(&mut data);
                Ok(Reply::Data(&data))
            }
            Ok(Request::RegionRead { region, offset, count }) => {
                data.resize(count as usize, 0xff);
                self.read(region, offset, &mut data);
                Ok(Reply::Data(&data))
            }
            Ok(Request::RegionWrite { region, offset, data }) => {
                let _dropped = self.write(region, offset, data);
                Ok(Reply::Done)
            }
            Ok(Request::DmaMap { flags, offset, address, size }) => {
                // Without a file it is firmware or another device's memory, and stays out of reach.
                if let Some(fd) = fds.pop() {
                    self.map(fd, offset, address, size, flags & vfio::WRITE != 0);
                }
                Ok(Reply::Done)
            }
            Ok(Request::DmaUnmap { flags, address, size }) => {
                let (address, size) =
                    if flags & vfio::UNMAP_ALL == 0 { (address, size) } else { (0, u64::MAX) };
                self.proxy.unmap(self.entry, address, size);
                Ok(Reply::Done)
            }
            // With KVM, QEMU offers an eventfd that unmasks INTx. Refused, it unmasks by message.
            Ok(Request::SetIrqs { flags, .. }) if flags == vfio::SET_EVENTFD | vfio::SET_UNMASK => {
                Err(Errno::ENOTSUP)
            }
            Ok(Request::SetIrqs { flags, index, start, count }) => {
                self.set_irqs(flags, index, start..start.saturating_add(count), fds);
                Ok(Reply::Done)
            }
            Ok(Request::Reset) => {
                let _dropped = self.reset();
                Ok(Reply::Done)
            }
            Ok(request) => self.describe(request),
            Err(Error::Command(_)) => Err(Errno::ENOTSUP),
            Err(_) => Err(Errno::EINVAL),
        };
        self.qemu.answer(&message, result)
    }

    fn describe(&mut self, request: Request<'_>) -> Result<Reply<'static>, Errno> {
        let region =
            |flags, size| Reply::RegionInfo { flags: if size == 0 { 0 } else { flags }, size };
        Ok(match request {
            Request::Version { major: 0, minor, .. } => {
                Reply::Version { major: 0, minor: minor.min(1), json: CAPABILITIES }
            }
            Request::DeviceInfo => {
                let flags = vfio::DEVICE_PCI | if self.can_reset { vfio::DEVICE_RESET } else { 0 };
                Reply::DeviceInfo { flags, regions: vfio::REGIONS, irqs: vfio::IRQ_INDEXES }
            }
            Request::RegionInfo { index: vfio::CONFIG_REGION } => {
                region(vfio::READ | vfio::WRITE, self.first.config.len() as u64)
            }
            Request::RegionInfo { index: vfio::ROM_REGION } => {
                region(vfio::READ, self.size(vfio::ROM_REGION))
            }
            Request::RegionInfo { index } => region(vfio::READ | vfio::WRITE, self.size(index)),
            Request::IrqInfo { index: vfio::INTX } => {
                Reply::IrqInfo { flags: vfio::IRQ_EVENTFD | vfio::IRQ_AUTOMASKED, count: 1 }
            }
            // QEMU takes the real counts from the capabilities.
            Request::IrqInfo { index: vfio::MSI } => {
                Reply::IrqInfo { flags: vfio::IRQ_EVENTFD, count: 32 }
            }
            Request::IrqInfo { index: vfio::MSIX } => {
                Reply::IrqInfo { flags: vfio::IRQ_EVENTFD, count: 2048 }
            }
            // QEMU warns of a PCI Express device without this one. It never fires, since that stops the guest.
            Request::IrqInfo { index: vfio::ERROR } => {
                Reply::IrqInfo { flags: vfio::IRQ_EVENTFD, count: 1 }
            }
            Request::IrqInfo { .. } => Reply::IrqInfo { flags: 0, count: 0 },
            _ => return Err(Errno::ENOTSUP),
        })
    }

    fn size(&self, region: u32) -> u64 {
        self.first
            .device
            .bars
            .get(region as usize)
            .copied()
            .flatten()
            .map_or(0, |window| window.bar.size)
    }

    /// Fills `out`, which is all ones, as far as the device answers.
    fn read(&mut self, region: u32, offset: u64, out: &mut [u8]) {
        self.unanswered = 0;
        let result = match region {
            vfio::CONFIG_REGION => self.read_config(offset, out),
            _ => self.proxy.read(self.entry, region as usize, offset, out),
        };
        if let Err(error) = result {
            self.failed_reads += 1;
            tracing::debug!(
                "entry {}: a read of region {region} at {offset:#x} gives all ones: {error}",
                self.entry
            );
        }
    }

    fn read_config(&mut self, offset: u64, out: &mut [u8]) -> Result<(), crate::Error> {
        for (offset, at, bytes) in split::requests(offset, out.len(), 4) {
            let offset = u16::try_from(offset).unwrap_or(u16::MAX);
            let value = match self.proxy.config_read(self.entry, offset, bytes) {
                Err(_) if !self.first.added.load(Ordering::Acquire) => {
                    self.first.register(offset, bytes)
                }
                value => value?,
            };
            let value =
                if offset & !3 == reg::ROM { self.rom >> (8 * (offset & 3)) } else { value };
            out[at..at + bytes].copy_from_slice(&value.to_le_bytes()[..bytes]);
        }
        Ok(())
    }

    /// The one long read from which QEMU learns the device's capabilities.
    fn introduce(&mut self, out: &mut [u8]) {
        out.iter_mut().zip(&self.first.config).for_each(|(out, byte)| *out = *byte);
        end_capabilities(out);
        out[reg::ROM.into()..][..4].copy_from_slice(&self.rom.to_le_bytes());
        if !self.qemu_msix {
            hide_msix(out);
        } else if let Some(at) = find_msix(out) {
            self.msix_table = Some(self.first.register(at + msix::TABLE, 4));
        }
    }

    fn write(&mut self, region: u32, offset: u64, data: &[u8]) -> Result<(), crate::Error> {
        if region != vfio::CONFIG_REGION {
            self.unanswered += 1;
            if self.unanswered > MAX_UNANSWERED {
                self.unanswered = 0;
                let _ = self.proxy.config_read(self.entry, reg::VENDOR, 2);
            }
            return self.proxy.write(self.entry, region as usize, offset, data.into());
        }
        for (offset, at, bytes) in split::requests(offset, data.len(), 4) {
            let offset = u16::try_from(offset).unwrap_or(u16::MAX);
            let value = data[at..at + bytes]
                .iter()
                .rev()
                .fold(0, |value, &byte| value << 8 | u32::from(byte));
            if (offset, bytes) == (reg::ROM, 4) {
                self.rom = value & (self.size(vfio::ROM_REGION) as u32).wrapping_neg();
            }
            if bytes == 4 && (reg::BAR0..reg::BAR0 + 24).contains(&offset) {
                self.place_bar(usize::from(offset - reg::BAR0) / 4, value);
            }
            self.proxy.config_write(self.entry, offset, bytes, value)?;
        }
        Ok(())
    }

    /// Tells the device's peers where the guest has put its BARs.
    fn place_bar(&mut self, register: usize, value: u32) {
        self.bars[register] = value;
        for (bar, &low) in self.bars.iter().enumerate() {
            let wide = self.first.device.bars[bar].is_some_and(|window| window.bar.is_64());
            let high = self.bars.get(bar + 1).filter(|_| wide).copied().unwrap_or(0);
            self.proxy.expose(bar, u64::from(high) << 32 | u64::from(low));
        }
    }

    fn map(&mut self, fd: OwnedFd, offset: u64, address: u64, size: u64, writable: bool) {
        if self.proxy.device(self.entry).is_err() {
            return;
        }
        // A guest's IOMMU may change a page's permissions without an unmap.
        self.proxy.unmap(self.entry, address, size);
        let memory = self.memory.part(fd, offset, size, writable);
        if let Some(ledger) = self.memory.ledgers.first() {
            self.proxy.heed(self.entry, ledger);
        }
        if let Err(error) = memory
            .and_then(|memory| Ok(self.proxy.map_shared(self.entry, address, memory, writable)?))
        {
            self.failure.get_or_insert(error.to_string());
        }
    }

    fn reset(&mut self) -> Result<(), crate::Error> {
        let Some(control) = self.first.device.express.map(|at| at + express::DEVICE_CONTROL) else {
            return Ok(());
        };
        let value = self.proxy.config_read(self.entry, control, 2)?;
        self.proxy.config_write(self.entry, control, 2, value | express::START_RESET)
    }

    fn set_irqs(
        &mut self,
        flags: u32,
        index: u32,
        vectors: std::ops::Range<u32>,
        mut fds: Vec<OwnedFd>,
    ) {
        let interrupts = &mut self.interrupts;
        match index {
            vfio::INTX if flags & vfio::SET_TRIGGER != 0 => {
                (interrupts.pin_fd, interrupts.pin_masked) = (fds.pop(), false)
            }
            vfio::INTX => {
                interrupts.pin_masked = flags & vfio::SET_MASK != 0;
                // The guest may just have lowered the pin; a read brings that news in.
                if interrupts.pin_up && !interrupts.pin_masked {
                    let _ = self.proxy.config_read(self.entry, reg::VENDOR, 2);
                }
            }
            vfio::MSIX if vectors.is_empty() => interrupts.msix_fds.clear(),
            vfio::MSIX => {
                let Some(table) = self.msix_table else { return };
                for (vector, fd) in vectors.zip(fds) {
                    interrupts.msix_fds.insert(vector, fd);
                    let entry = [msi::WINDOW.start as u32, 0, vector, 0].map(u32::to_le_bytes);
                    let offset = u64::from(table & !7) + 16 * u64::from(vector);
                    let _ = self.proxy.write(
                        self.entry,
                        table as usize & 7,
                        offset,
                        entry.as_flattened().into(),
                    );
                }
            }
            _ => {}
        }
    }
}
