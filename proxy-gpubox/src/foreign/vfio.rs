//! A real device, through the kernel's VFIO.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use dxpu_tlp::config::reg::{self, msi};
use dxpu_tlp::memory::Region;
use dxpu_vfio::{Address, CONFIG, Error, Interrupt, Lack, Lines, PciDevice, System};

use crate::device::{Device, Host, Interrupts, Iommu, Space, check_mirrorable, most_pinned};

pub(super) struct Vfio {
    device: PciDevice,
    address: Address,
    mirror_limit: u64,
    routed: Interrupts,
    lines: Lines,
}

/// Says why no device like the one at `address` can be lent through VFIO.
pub fn check_kind(address: &Address) -> Result<(), Lack> {
    let [vendor, device, class] = ["vendor", "device", "class"]
        .map(|name| System::default().number(address, name).unwrap_or(0));
    let problem = match check_mirrorable(device << 16 | vendor, class << 8) {
        _ if matches!(class >> 8, 0x0600 | 0x0604 | 0x0607 | 0x0609) => {
            format!("{address} is a bridge")
        }
        Err(error) => error.to_string(),
        Ok(()) => return Ok(()),
    };
    Err(Lack { problem, remedy: "lend another device".into() })
}

/// Whether this process may pin all that a mirror with this limit can need.
pub fn check_locked_memory(mirror_limit: u64) -> Result<(), Lack> {
    System::default().check_locked_memory(most_pinned(mirror_limit))
}

impl Vfio {
    pub(super) fn open(address: &Address, mirror_limit: u64) -> io::Result<Self> {
        check_kind(address).map_err(Error::Lacks)?;
        let (device, lines) = (PciDevice::open(address)?, Lines::new(0)?);
        check_locked_memory(mirror_limit).map_err(Error::Lacks)?;
        Ok(Self { device, address: address.clone(), mirror_limit, routed: Interrupts::Pin, lines })
    }
}

/// Raises what has fired on `lines`, which were set up for `routed`.
pub(super) fn raise(lines: &Lines, routed: Interrupts, host: &mut Host) {
    for vector in lines.take() {
        if routed == Interrupts::Pin { host.assert_pin() } else { host.interrupt(vector) }
    }
}

impl Device for Vfio {
    fn size(&self, space: Space) -> u64 {
        self.device.size(space.region())
    }

    fn read(&mut self, _: &mut Host, space: Space, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.device.read(space.region(), offset, out)
    }

    fn write(&mut self, _: &mut Host, space: Space, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.device.write(space.region(), offset, bytes)
    }

    fn reset(&mut self, _: &mut Host) -> io::Result<()> {
        self.lines = self.device.route(Interrupt::Pin, 0)?;
        // The kernel puts the Command register back after the reset, so clear it first.
        self.device.write(CONFIG, reg::COMMAND.into(), &[0, 0])?;
        self.device.reset().map_err(|error| {
            io::Error::other(format!(
                "cannot reset {0} between tenants: {error}; ask `dxpu doctor {0}`",
                self.address
            ))
        })
    }

    fn route(&mut self, _: &mut Host, interrupts: Interrupts) -> io::Result<()> {
        let (kind, count) = match interrupts {
            Interrupts::Pin => (Interrupt::Pin, self.device.vectors(Interrupt::Pin)),
            Interrupts::Msi(count) => (Interrupt::Msi, count.into()),
            Interrupts::MsiX(count) => (Interrupt::MsiX, count.into()),
        };
        (self.lines, self.routed) = (self.device.route(kind, count)?, interrupts);
        Ok(())
    }

    fn pin_released(&mut self, _: &mut Host) -> io::Result<()> {
        self.device.unmask_pin()
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.lines.as_fd(), self.device.request()]
    }

    fn poll(&mut self, host: &mut Host) -> io::Result<()> {
        if self.device.is_wanted_back() {
            return Err(io::Error::other(format!(
                "the box's kernel is removing or unbinding {}",
                self.address
            )));
        }
        raise(&self.lines, self.routed, host);
        Ok(())
    }

    fn iommu(&mut self) -> Option<&mut dyn Iommu> {
        Some(self)
    }
}

/// Where the IOMMU's map starts for memory at `address`.
fn mappable(address: u64) -> u64 {
    if msi::WINDOW.contains(&address) { msi::WINDOW.end } else { address }
}

impl Iommu for Vfio {
    fn limit(&self) -> u64 {
        self.mirror_limit
    }

    fn map(&mut self, _: &mut Host, address: u64, size: usize) -> io::Result<Region> {
        // One huge page is pinned at once, and takes one entry of the IOTLB. It also keeps a buffer
        // in one piece, without which QEMU's network cards drop the frame.
        let room = Region::bulk(2 * size)?;
        let aligned = room.part(room.as_ptr().align_offset(size) as u64, size as u64);
        let (memory, start) = (aligned.expect("there is room"), mappable(address));
        let skipped = start - address;
        if let Some(rest) = memory.part(skipped, (size as u64).saturating_sub(skipped)) {
            self.device.map(start, &rest, true)?;
        }
        Ok(memory)
    }

    fn unmap(&mut self, _: &mut Host, address: u64, _: usize) -> io::Result<()> {
        self.device.unmap(mappable(address))
    }
}
