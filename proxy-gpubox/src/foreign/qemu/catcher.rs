//! A vfio-user device with one vast BAR, onto which QEMU's IOMMU turns all of the model's DMA.
//!
//! QEMU cuts each DMA into accesses of at most 8 bytes. Neighbouring writes are joined again, and
//! a read fetches ahead within its page, until anything else happens.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use dxpu_tlp::config::{self, Bar, ConfigSpace, Identity, reg};
use dxpu_vfio_user::{Connection, Message, Reply, Request, vfio};
use nix::errno::Errno;

use crate::device::Host;

/// The BAR's size: the model's DMA can reach addresses below this.
pub(super) const SIZE: u64 = 1 << 39;
/// The model's interrupts are written here, where no host maps memory. Their data is the vector.
pub(super) const INTERRUPTS: u64 = dxpu_tlp::config::reg::msi::WINDOW.start;
const PAGE: u64 = 4096;
const FIRST_FETCH: u64 = 64;
/// The host's accesses get their turn after so long.
const TURN: Duration = Duration::from_millis(5);

/// Bytes at an address.
#[derive(Default)]
struct Burst {
    address: u64,
    bytes: Vec<u8>,
}

pub(super) struct Catcher {
    connection: Connection,
    config: ConfigSpace,
    written: Burst,
    /// What was fetched, of which the model has read the first `taken` bytes.
    fetched: Burst,
    taken: usize,
    /// Whether writes have come since this was last cleared.
    pub(super) wrote: bool,
}

impl AsFd for Catcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}

impl Catcher {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        let mut config = ConfigSpace::endpoint(Identity {
            vendor: reg::DXPU_VENDOR,
            device: 0xcafe,
            class: 0xff_00_00,
            revision: 0,
        });
        config.define(reg::STATUS, 2, 0, 0);
        config
            .define_bar(0, Bar { size: SIZE, flags: reg::bar::MEMORY_64 | reg::bar::PREFETCHABLE });
        let (written, fetched) = Default::default();
        Ok(Self {
            connection: Connection::new(socket)?,
            config,
            written,
            fetched,
            taken: 0,
            wrote: false,
        })
    }

    /// Drops what was fetched ahead: the host may have changed it.
    pub(super) fn forget(&mut self) {
        self.fetched.bytes.clear();
        self.taken = 0;
    }

    /// Serves what QEMU has sent, and says whether that was anything.
    pub(super) fn serve(&mut self, mut host: Option<&mut Host>) -> io::Result<bool> {
        let (start, mut any) = (Instant::now(), false);
        while let Some(message) = self.connection.try_receive()? {
            self.handle(host.as_deref_mut(), &message)?;
            any = true;
            if self.connection.is_drained() && start.elapsed() > TURN {
                break;
            }
        }
        if let Some(host) = host {
            self.send_written(host);
        }
        Ok(any)
    }

    fn send_written(&mut self, host: &mut Host) {
        // A write without Bus Master Enable is lost, as on a real link.
        let _ = host.write(self.written.address, &self.written.bytes);
        self.written.bytes.clear();
    }

    fn write(&mut self, host: &mut Host, address: u64, data: &[u8]) {
        self.forget();
        self.wrote = true;
        if address != self.written.address + self.written.bytes.len() as u64
            || address.is_multiple_of(PAGE)
        {
            self.send_written(host);
            self.written.address = address;
        }
        match data {
            &[low, high, ..] if address == INTERRUPTS => {
                host.interrupt(u16::from_le_bytes([low, high]))
            }
            _ => self.written.bytes.extend_from_slice(data),
        }
    }

    /// A failed read gives all ones.
    fn read(&mut self, host: &mut Host, address: u64, out: &mut [u8]) {
        self.send_written(host);
        let follows = self.taken > 0 && address == self.fetched.address + self.taken as u64;
        if !follows || self.taken + out.len() > self.fetched.bytes.len() {
            let ahead =
                if follows { PAGE } else { FIRST_FETCH }.min(PAGE - address % PAGE) as usize;
            (self.fetched.address, self.taken) = (address, 0);
            self.fetched.bytes.resize(ahead.max(out.len()), 0);
            if host.read(address, &mut self.fetched.bytes).is_err() {
                self.fetched.bytes.fill(0xff);
            }
        }
        out.copy_from_slice(&self.fetched.bytes[self.taken..][..out.len()]);
        self.taken += out.len();
    }

    fn handle(&mut self, host: Option<&mut Host>, message: &Message) -> io::Result<()> {
        let mut buffer = [0xff; 8];
        let registers: Vec<u8>;
        let result = match (message.request(), host) {
            (Ok(Request::RegionWrite { region: 0, offset, data }), Some(host)) if offset < SIZE => {
                self.write(host, offset, data);
                Ok(Reply::Done)
            }
            (Ok(Request::RegionRead { region: 0, offset, count: count @ 1..=8 }), Some(host)) => {
                let out = &mut buffer[..count as usize];
                if offset != INTERRUPTS {
                    self.read(host, offset, out);
                }
                Ok(Reply::Data(out))
            }
            (Ok(Request::RegionRead { region: vfio::CONFIG_REGION, offset, count }), _) => {
                let end = offset.saturating_add(count.into()).min(config::SIZE as u64);
                registers = (offset..end).map(|at| self.config.get(at as u16, 1) as u8).collect();
                Ok(Reply::Data(&registers))
            }
            (Ok(Request::Version { .. }), _) => {
                Ok(Reply::Version { major: 0, minor: 0, json: br#"{"capabilities":{}}"# })
            }
            (Ok(Request::DeviceInfo), _) => Ok(Reply::DeviceInfo {
                flags: vfio::DEVICE_PCI,
                regions: vfio::REGIONS,
                irqs: vfio::IRQ_INDEXES,
            }),
            (Ok(Request::RegionInfo { index: 0 }), _) => {
                Ok(Reply::RegionInfo { flags: vfio::READ | vfio::WRITE, size: SIZE })
            }
            (Ok(Request::RegionInfo { index: vfio::CONFIG_REGION }), _) => {
                Ok(Reply::RegionInfo { flags: vfio::READ | vfio::WRITE, size: 256 })
            }
            (Ok(Request::RegionInfo { .. }), _) => Ok(Reply::RegionInfo { flags: 0, size: 0 }),
            (Ok(Request::IrqInfo { .. }), _) => Ok(Reply::IrqInfo { flags: 0, count: 0 }),
            (Ok(Request::RegionRead { .. }) | Err(_), _) => Err(Errno::EINVAL),
            (Ok(_), _) => Ok(Reply::Done),
        };
        Ok(self.connection.answer(message, result)?)
    }
}
