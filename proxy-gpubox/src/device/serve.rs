//! The device's thread: it turns requests into accesses, in the order in which they came.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use dxpu_tlp::config::reg::{self, command, express, status};
use dxpu_tlp::{Class, Header, Kind, MAX_PAYLOAD, Routing, Sink, Status, Tlp, message, split};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::mailbox::Packet;
use super::mirrored::Mirrored;
use super::shadow::Shadow;
use super::vectors::Vectors;
use super::{Device, Host, Interrupts, Space, classes, config_dword};

/// Why a request is refused.
enum Refusal {
    Unsupported,
    Failed(io::Error),
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) struct Server {
    device: Box<dyn Device>,
    host: Host,
    shadow: Shadow,
    vectors: Vectors,
    routed: Interrupts,
    /// 0 for INTA.
    pin: u8,
    /// What the device's pin does, and what the host was last told.
    pin_up: bool,
    pin_reported: bool,
    /// It has risen and the host has not been told, so it stays up: some models only pulse it.
    pin_untold: bool,
    /// The IDs and class, by which the mirror knows the device.
    identity: [u32; 2],
    /// Made at a tenant's first request, so that its offer leads the first completion.
    mirror: Option<Mirrored>,
    /// Whether a request has come since the last reset.
    used: bool,
}

impl Server {
    pub(super) fn new(mut device: Box<dyn Device>, mut host: Host) -> io::Result<Self> {
        device.reset(&mut host)?;
        let shadow = Shadow::new(&mut *device, &mut host)?;
        let mut read = |offset| config_dword(&mut *device, &mut host, offset);
        let (identity, pin) =
            ([read(reg::VENDOR)?, read(reg::REVISION)?], (read(reg::INTERRUPT_LINE)? >> 8) as u8);
        if device.iommu().is_some() {
            classes::Class::of(identity[0], identity[1])?;
        }
        device.route(&mut host, Interrupts::Pin)?;
        Ok(Self {
            vectors: Vectors::new(&shadow),
            device,
            host,
            shadow,
            routed: Interrupts::Pin,
            pin: pin.saturating_sub(1) & 3,
            pin_up: false,
            pin_reported: false,
            pin_untold: false,
            identity,
            mirror: None,
            used: false,
        })
    }

    pub(super) fn run(mut self, lost: impl FnOnce(io::Error)) {
        let Err(error) = self.serve() else { return };
        let Self { device, mut host, .. } = self;
        drop(device);
        lost(error);
        let mailbox = host.link.mailbox.clone();
        while let Some((epoch, requests)) = take_requests(&host) {
            host.link.epoch = epoch;
            requests.iter().for_each(|request| {
                host.link.refuse(&request.header, host.id, Status::Unsupported)
            });
            host.link.flush();
            let _ = ppoll(
                &mut [PollFd::new(mailbox.for_device.as_fd(), PollFlags::POLLIN)],
                None,
                None,
            );
        }
    }

    fn serve(&mut self) -> io::Result<()> {
        while let Some((epoch, requests)) = take_requests(&self.host) {
            if epoch != self.host.link.epoch {
                self.end_tenancy()?;
                self.host.link.flush();
                self.host.link.epoch = epoch;
            }
            for request in requests {
                self.handle(&request.tlp())?;
            }
            self.device.poll(&mut self.host)?;
            self.send_interrupts();
            let pause = self.mirror.as_mut().and_then(|mirror| mirror.tick(&mut self.host));
            self.host.link.flush();
            self.sleep(pause);
        }
        self.end_tenancy()
    }

    fn sleep(&self, limit: Option<Duration>) {
        let mailbox = &self.host.link.mailbox;
        if let Some(mirror) = &self.mirror {
            let mut queues = mailbox.lock();
            mirror.side.counters(&mut |name, count| _ = queues.counters.insert(name, count));
        }
        let wakers = self.device.wakers().into_iter().chain([mailbox.for_device.as_fd()]);
        let mut wakers: Vec<_> = wakers.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // Waking early, as a signal makes it, does no harm.
        let _ = ppoll(&mut wakers, limit.map(Into::into), None);
    }

    fn end_tenancy(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.used) {
            self.reset()?;
        }
        self.pin_reported = false;
        match (self.mirror.take(), self.device.iommu()) {
            (Some(mirror), Some(iommu)) => mirror.release(iommu, &mut self.host),
            _ => Ok(()),
        }
    }

    fn reset(&mut self) -> io::Result<()> {
        self.host.bus_master = false;
        self.device.reset(&mut self.host)?;
        self.device.route(&mut self.host, Interrupts::Pin)?;
        self.shadow.space.reset();
        self.vectors = Vectors::new(&self.shadow);
        self.host.raised.clear();
        (self.routed, self.pin_up, self.host.pin_raised) = (Interrupts::Pin, false, false);
        Ok(())
    }

    /// Serves one request. An error is the end of the device.
    fn handle(&mut self, tlp: &Tlp<'_>) -> io::Result<()> {
        let header = &tlp.header;
        self.used = true;
        if matches!(header.kind(), Kind::CfgRd0 | Kind::CfgWr0) && header.target().function() == 0 {
            self.host.id = header.target();
        }
        if let Some(iommu) = self.device.iommu() {
            let mirror = match &mut self.mirror {
                Some(mirror) => mirror,
                none => {
                    let class = classes::Class::of(self.identity[0], self.identity[1])?;
                    none.insert(Mirrored::new(class, iommu.limit(), &mut self.host))
                }
            };
            if dxpu_mirror::is_ours(header) {
                return mirror.receive(tlp, iommu, &mut self.host);
            }
        }
        let mut data = [0; MAX_PAYLOAD];
        let result = match header.kind() {
            Kind::Msg | Kind::MsgD if header.message_code() != message::VENDOR_0 => return Ok(()),
            _ if header.is_poisoned() => Err(Refusal::Unsupported),
            Kind::CfgRd0 | Kind::CfgWr0 if header.target().function() != 0 => {
                Err(Refusal::Unsupported)
            }
            Kind::CfgWr0 => self.config_write(tlp)?.map_err(Refusal::Failed),
            Kind::CfgRd0 | Kind::MRd | Kind::IORd => self.read(header, &mut data),
            Kind::MWr | Kind::IOWr => self.write(tlp),
            _ => Err(Refusal::Unsupported),
        };
        if self.pin_up
            && !self.pin_untold
            && config_dword(&mut *self.device, &mut self.host, reg::COMMAND)? >> 16
                & status::INTERRUPT
                == 0
        {
            self.pin_up = false;
            self.device.pin_released(&mut self.host)?;
        }
        self.send_interrupts();
        match result {
            Ok(()) if header.class() == Class::Posted => {}
            Ok(()) => self.complete(header, &data),
            Err(Refusal::Unsupported) => {
                self.host.count("unsupported_requests");
                self.host.link.refuse(header, self.host.id, Status::Unsupported);
            }
            Err(Refusal::Failed(error)) => {
                tracing::debug!("the device failed {header:?}: {error}");
                self.host.count("failed_accesses");
                self.host.link.refuse(header, self.host.id, Status::Abort);
            }
        }
        Ok(())
    }

    fn complete(&mut self, request: &Header, data: &[u8]) {
        let host = &mut self.host;
        // A driver may conclude from any register that the device has written memory.
        if let Some(mirror) = self.mirror.as_mut().filter(|_| request.kind() != Kind::CfgWr0) {
            mirror.sweep(host);
        }
        if request.kind() == Kind::MRd {
            for (header, offset) in split::completions(request, host.id, host.max_payload, 128) {
                host.link.send(&header.carrying(&data[offset..offset + header.payload_size()]));
            }
        } else {
            let header = request.completion(host.id, Status::Success);
            host.link.send(&header.carrying(&data[..header.payload_size()]));
        }
    }

    /// Reads the enabled bytes into their places in `data`.
    fn read(&mut self, header: &Header, data: &mut [u8]) -> Result<(), Refusal> {
        let (skip, size) = header.enabled_bytes();
        let out = &mut data[skip..skip + size];
        if header.kind().is_config() {
            let offset = header.register() + skip as u16;
            if size > 0 {
                self.shadow.read(&mut *self.device, &mut self.host, offset, out)?;
            }
            return Ok(());
        }
        let found = self.shadow.decode(header.kind().is_io(), header.address() + skip as u64, size);
        let (space, offset) = found.ok_or(Refusal::Unsupported)?;
        // A BAR or a ROM is rounded up to a power of two.
        let present = self.device.size(space).saturating_sub(offset).min(size as u64) as usize;
        out[present..].fill(0xff);
        for (bytes, part) in self.shadow.cut(space, offset, present) {
            let (offset, out) = (offset + bytes.start as u64, &mut out[bytes]);
            match part {
                Some(part) => self.vectors.read(part, out),
                None => self.device.read(&mut self.host, space, offset, out)?,
            }
        }
        Ok(())
    }

    fn write(&mut self, tlp: &Tlp<'_>) -> Result<(), Refusal> {
        let mut result = Ok(());
        tlp.for_each_write(|address, bytes| {
            let Some((space @ Space::Bar(bar), offset)) =
                self.shadow.decode(tlp.header.kind().is_io(), address, bytes.len())
            else {
                return result = Err(Refusal::Unsupported);
            };
            for (piece, part) in self.shadow.cut(space, offset, bytes.len()) {
                let (offset, bytes) = (offset + piece.start as u64, &bytes[piece]);
                if let Some(part) = part {
                    self.vectors.write(part, bytes);
                    continue;
                }
                if let Some(mirror) = &mut self.mirror {
                    mirror.before_write(bar, offset, bytes);
                }
                if let Err(error) = self.device.write(&mut self.host, space, offset, bytes) {
                    result = Err(error.into());
                }
            }
        });
        result
    }

    /// The outer error is that of a failed reset, or of interrupts that would never come.
    fn config_write(&mut self, tlp: &Tlp<'_>) -> io::Result<io::Result<()>> {
        let header = &tlp.header;
        let (mut result, mut reset) = (Ok(()), false);
        tlp.for_each_write(|address, bytes| {
            let offset = header.register() + (address - header.address()) as u16;
            reset |= self.shadow.starts_reset(offset, bytes);
            if let Err(error) = self.shadow.write(&mut *self.device, &mut self.host, offset, bytes)
            {
                result = Err(error);
            }
        });
        if reset {
            self.reset()?;
        }
        let space = &self.shadow.space;
        let control =
            self.shadow.express.map_or(0, |at| space.get(at + express::DEVICE_CONTROL, 2));
        self.host.bus_master = space.has(reg::COMMAND, command::BUS_MASTER);
        self.host.max_read = express::size(control, express::MAX_READ_SHIFT);
        self.host.max_payload = express::size(control, express::MAX_PAYLOAD_SHIFT);
        let wanted = self.shadow.interrupts();
        if std::mem::replace(&mut self.routed, wanted) != wanted {
            self.vectors.clear();
            self.pin_up = false;
            self.device.route(&mut self.host, wanted)?;
        }
        Ok(result)
    }

    /// Sends the interrupts that are raised and not masked, behind all that the device wrote.
    fn send_interrupts(&mut self) {
        let host = &mut self.host;
        if std::mem::take(&mut host.pin_raised) && self.routed == Interrupts::Pin {
            (self.pin_up, self.pin_untold) = (true, true);
        }
        let pin = self.pin_up && !self.shadow.space.has(reg::COMMAND, command::INTX_DISABLE);
        self.pin_untold &= !pin;
        let due = self.vectors.take(&mut self.shadow, std::mem::take(&mut host.raised));
        if let Some(mirror) =
            self.mirror.as_mut().filter(|_| !due.is_empty() || pin && !self.pin_reported)
        {
            mirror.sweep(host);
        }
        for (address, data) in due {
            host.link.write(host.id, address, (&data.to_le_bytes()).into());
        }
        if std::mem::replace(&mut self.pin_reported, pin) != pin {
            let code = self.pin + if pin { message::ASSERT_INTA } else { message::DEASSERT_INTA };
            host.link.send(&Header::message(host.id, Routing::Local, code, 0).alone());
        }
    }
}

/// The requests that have come and their epoch, or `None` once the slot is dropped.
fn take_requests(host: &Host) -> Option<(u64, Vec<Packet>)> {
    let mailbox = &host.link.mailbox;
    mailbox.for_device.silence();
    let mut queues = mailbox.lock();
    if std::mem::take(&mut queues.request_bytes) >= super::mailbox::MAX_REQUEST_BYTES {
        mailbox.for_link.ring();
    }
    (!queues.closing).then(|| (queues.epoch, queues.requests.drain(..).collect()))
}
