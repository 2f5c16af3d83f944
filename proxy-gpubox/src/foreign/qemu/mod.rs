//! One of QEMU's device models, with each of its DMAs a TLP.
//!
//! The model sits in a machine without a guest, whose buses we drive over qtest. We are its
//! firmware too: we place the BARs, and program the IOMMU so that DMA lands in the [`Catcher`].
//! Or else it lands in the machine's [`Ram`], which is then a mirror.

mod catcher;
mod process;
mod qtest;
mod ram;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use dxpu_tlp::MAX_PAYLOAD;
use dxpu_tlp::config::reg::{self, cap, command, msi, msix};
use dxpu_tlp::config::{self, Bar};
use dxpu_tlp::memory::Region;
use nix::poll::{PollFd, PollFlags, poll};

use self::catcher::Catcher;
use self::process::{CATCHER, MODEL, Process};
use self::qtest::Qtest;
use self::ram::Ram;
use crate::device::{Device, Host, Interrupts, Iommu, Space, config_dword};

/// How long QEMU may be silent while it owes an answer, in milliseconds.
const PATIENCE: u16 = 30_000;

const ECAM: u64 = 0xb000_0000;
const ROM: u64 = 0xfc00_0000;
/// Where BARs go: I/O, 32-bit and 64-bit.
const WINDOWS: [u64; 3] = [0xc000, 0xc000_0000, 1 << 36];
/// The IOMMU's registers, and its tables in the machine's RAM (VT-d specification, §9, §11.4).
const IOMMU: u64 = 0xfed9_0000;
const TABLES: [u64; 5] = [0x10_0000, 0x10_1000, 0x10_2000, 0x10_3000, 0x10_4000];
const READ_WRITE: u64 = 3;
const LARGE_PAGE: u64 = 1 << 7;
/// QEMU does not translate 0xfee..., so the model is given that address in a second view.
const INTERRUPT_ADDRESS: u64 = catcher::SIZE | catcher::INTERRUPTS;

pub(super) struct Qemu {
    // Closed before QEMU is ended, so that it cannot wait on them.
    qtest: Qtest,
    catcher: Catcher,
    process: Process,
    mirror: Option<Ram>,
    /// Each with its address.
    bars: [Option<(Bar, u64)>; 6],
    rom_size: u64,
    /// Neighbouring writes to a prefetchable BAR, which PCI allows to be merged, and their address.
    merged: (u64, Vec<u8>),
}

fn config_address(device: u64, offset: u16) -> u64 {
    ECAM + (device << 15) + u64::from(offset)
}

/// Says why the `-device` option `device` cannot work here.
pub(super) fn check_model(device: &str, mirror_limit: Option<u64>) -> Result<(), String> {
    let mut parts = device.split(',');
    if mirror_limit.is_some_and(|limit| limit > ram::MAX_LIMIT) {
        Err(format!("mirror-limit: a model takes at most {}GiB", ram::MAX_LIMIT >> 30))
    } else if matches!(parts.next(), Some("ahci" | "ich9-ahci")) && mirror_limit.is_none() {
        Err("QEMU's AHCI keeps its command list mapped, and so would never see the host change it: add ,mirror-limit=256MiB"
            .into())
    } else if parts.any(|part| part.starts_with("addr=") || part.starts_with("bus=")) {
        Err("the box places the model itself: leave addr= and bus= out".into())
    } else {
        Ok(())
    }
}

impl Qemu {
    pub(super) fn start(
        device: &str,
        arguments: &[String],
        mirror_limit: Option<u64>,
    ) -> io::Result<Self> {
        let mirror = mirror_limit.map(Ram::new).transpose()?;
        let (process, qtest, catcher) = Process::start(device, arguments, mirror.as_ref())?;
        let (qtest, catcher) = (Qtest::new(qtest)?, Catcher::new(catcher)?);
        let mut this = Self {
            qtest,
            catcher,
            process,
            mirror,
            bars: [None; 6],
            rom_size: 0,
            merged: Default::default(),
        };
        match this.call(None, "irq_intercept_in ioapic") {
            Ok(_) => Ok(this),
            Err(error) => Err(this.process.explain(error)),
        }
    }

    /// Runs a qtest command, and serves the DMA that it causes meanwhile.
    fn call(&mut self, mut host: Option<&mut Host>, command: &str) -> io::Result<String> {
        self.send_merged(host.as_deref_mut())?;
        self.qtest.send(command)?;
        loop {
            let mut either = [self.qtest.as_fd(), self.catcher.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            if poll(&mut either, PATIENCE) == Ok(0) {
                return Err(self.process.explain(io::Error::other("QEMU stopped answering")));
            }
            let answer = self.qtest.answer()?;
            self.catcher.serve(host.as_deref_mut())?;
            if let Some(answer) = answer {
                return Ok(answer);
            }
        }
    }

    fn send_merged(&mut self, host: Option<&mut Host>) -> io::Result<()> {
        let (address, bytes) = std::mem::take(&mut self.merged);
        if bytes.is_empty() {
            Ok(())
        } else {
            self.call(host, &qtest::write(false, address, &bytes)).map(drop)
        }
    }

    fn put(&mut self, host: &mut Host, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.call(Some(host), &qtest::write(false, address, bytes)).map(drop)
    }

    fn put_config(
        &mut self,
        host: &mut Host,
        offset: u16,
        bytes: usize,
        value: u32,
    ) -> io::Result<()> {
        self.put(host, config_address(MODEL, offset), &value.to_le_bytes()[..bytes])
    }

    fn probe(&mut self, host: &mut Host, offset: u16, ones: u32) -> io::Result<u32> {
        self.put_config(host, offset, 4, ones)?;
        config_dword(self, host, offset)
    }

    /// Resets the machine, and turns memory-mapped configuration on again.
    fn reset_machine(&mut self, host: &mut Host) -> io::Result<()> {
        const SELECT_PCIEXBAR: &str = "outl 0xcf8 0x80000060";
        self.call(Some(host), "outb 0xcf9 6")?;
        let (start, mut base) = (Instant::now(), [1; 4]);
        // QEMU resets when it next gets round to it, which clears the enable bit.
        for round in 0.. {
            self.call(Some(host), SELECT_PCIEXBAR)?;
            qtest::value(&self.call(Some(host), "inl 0xcfc")?, &mut base)?;
            if base[0] & 1 == 0 && round > 0 {
                break;
            } else if start.elapsed() > Duration::from_millis(PATIENCE.into()) {
                return Err(io::Error::other("QEMU did not reset"));
            }
        }
        self.call(Some(host), SELECT_PCIEXBAR)?;
        self.call(Some(host), &format!("outl 0xcfc {:#x}", ECAM | 1)).map(drop)
    }

    fn place_bars(&mut self, host: &mut Host) -> io::Result<()> {
        let (mut next, mut index) = (WINDOWS, 0);
        while index < 6 {
            let register = reg::BAR0 + 4 * index as u16;
            let low = self.probe(host, register, !0)?;
            let wide = low & 7 == reg::bar::MEMORY_64;
            let high = if wide { self.probe(host, register + 4, !0)? } else { 0 };
            if let Some(bar) = Bar::from_probe(low, high) {
                let window = if bar.is_io() { 0 } else { 1 + usize::from(wide) };
                let address = next[window].next_multiple_of(bar.size);
                next[window] = address + bar.size;
                if next[window] > [0x1_0000, ROM, catcher::SIZE][window] {
                    return Err(io::Error::other(format!(
                        "there is no room for BAR {index}, of {} bytes",
                        bar.size
                    )));
                }
                self.put_config(host, register, 4, address as u32)?;
                if wide {
                    self.put_config(host, register + 4, 4, (address >> 32) as u32)?;
                }
                self.bars[index] = Some((bar, address));
            }
            index += 1 + usize::from(wide);
        }
        self.rom_size = self.probe(host, reg::ROM, 0xffff_f800)?.wrapping_neg().into();
        self.put_config(host, reg::ROM, 4, ROM as u32 | 1)
    }

    /// Maps every address that the model can use onto the catcher's BAR, in pages of 1 GiB.
    /// With a mirror, only the second view goes there.
    fn catch_dma(&mut self, host: &mut Host) -> io::Result<()> {
        const FOUR_LEVELS_DOMAIN_1: u64 = 1 << 8 | 2;
        let [root, context, top, pages, mirror] = TABLES;
        let words =
            |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
        self.put(
            host,
            config_address(CATCHER, reg::BAR0 + 4),
            &((catcher::SIZE >> 32) as u32).to_le_bytes(),
        )?;
        self.put(host, config_address(CATCHER, reg::COMMAND), &[command::MEMORY as u8])?;
        let gigabytes: Vec<u64> =
            (0..512).map(|page| catcher::SIZE | page << 30 | LARGE_PAGE | READ_WRITE).collect();
        self.put(host, pages, &words(&gigabytes))?;
        let mut views = [pages | READ_WRITE; 2];
        if self.mirror.is_some() {
            let directories: Vec<u64> =
                (0..512).map(|index| (ram::DIRECTORIES + 4096 * index) | READ_WRITE).collect();
            self.put(host, mirror, &words(&directories))?;
            views[0] = mirror | READ_WRITE;
        }
        self.put(host, top, &words(&views))?;
        self.put(host, context + 16 * (MODEL << 3), &words(&[top | 1, FOUR_LEVELS_DOMAIN_1]))?;
        self.put(host, root, &words(&[context | 1]))?;
        self.put(host, IOMMU + 0x20, &words(&[root]))?;
        // Set Root Table Pointer, then Translation Enable.
        [1u32 << 30, 1 << 31]
            .iter()
            .try_for_each(|bit| self.put(host, IOMMU + 0x18, &bit.to_le_bytes()))
    }

    /// Whether `space` is I/O, and where `offset` in it is.
    fn place(&self, space: Space, offset: u64, size: usize) -> io::Result<(bool, u64)> {
        let place = match space {
            Space::Config => Some((false, config_address(MODEL, 0))),
            Space::Rom => Some((false, ROM)),
            Space::Bar(index) => {
                self.bars.get(index).copied().flatten().map(|(bar, address)| (bar.is_io(), address))
            }
        };
        let place = place.filter(|&(io, _)| !io || matches!(size, 1 | 2 | 4));
        place
            .map(|(io, start)| (io, start + offset))
            .ok_or_else(|| io::Error::other("the model has no such register"))
    }

    fn route_msi(&mut self, host: &mut Host, at: u16, count: u16) -> io::Result<()> {
        if count > 0 {
            if config_dword(self, host, at)? >> 16 & msi::ADDRESS_64 == 0 {
                return Err(io::Error::other("the model's MSI has only 32-bit addresses"));
            }
            self.put_config(host, at + msi::ADDRESS, 4, INTERRUPT_ADDRESS as u32)?;
            self.put_config(host, at + msi::ADDRESS_UPPER, 4, (INTERRUPT_ADDRESS >> 32) as u32)?;
        }
        self.put_config(
            host,
            at + msi::CONTROL,
            2,
            count.checked_ilog2().map_or(0, |log| log << 4 | msi::ENABLE),
        )
    }

    fn route_msix(&mut self, host: &mut Host, at: u16, count: u16) -> io::Result<()> {
        let (table, control) =
            (config_dword(self, host, at + msix::TABLE)?, config_dword(self, host, reg::COMMAND)?);
        self.put_config(host, reg::COMMAND, 2, control | command::MEMORY)?;
        for vector in 0..u64::from(count) {
            let entry = [INTERRUPT_ADDRESS.to_le_bytes(), vector.to_le_bytes()];
            self.write(
                host,
                Space::Bar(table as usize & 7),
                u64::from(table & !7) + 16 * vector,
                entry.as_flattened(),
            )?;
        }
        self.put_config(host, reg::COMMAND, 2, control)?;
        self.put_config(host, at + msix::CONTROL, 2, if count > 0 { msix::ENABLE } else { 0 })
    }
}

impl Device for Qemu {
    fn size(&self, space: Space) -> u64 {
        match space {
            Space::Config => config::SIZE as u64,
            Space::Rom => self.rom_size,
            Space::Bar(index) => {
                self.bars.get(index).copied().flatten().map_or(0, |(bar, _)| bar.size)
            }
        }
    }

    fn read(
        &mut self,
        host: &mut Host,
        space: Space,
        offset: u64,
        out: &mut [u8],
    ) -> io::Result<()> {
        let (io, address) = self.place(space, offset, out.len())?;
        qtest::value(&self.call(Some(host), &qtest::read(io, address, out.len()))?, out)?;
        // The answer can pass the model's writes, but not a read of the catcher.
        if self.catcher.wrote {
            self.call(Some(host), &qtest::read(false, INTERRUPT_ADDRESS, 1))?;
            self.catcher.wrote = false;
        }
        Ok(())
    }

    fn write(
        &mut self,
        host: &mut Host,
        space: Space,
        offset: u64,
        bytes: &[u8],
    ) -> io::Result<()> {
        let (io, address) = self.place(space, offset, bytes.len())?;
        self.catcher.forget();
        // A guest draws on a frame buffer a word at a time, far faster than qtest takes words.
        if !matches!(space, Space::Bar(bar) if self.bars[bar].is_some_and(|(bar, _)| bar.is_prefetchable()))
        {
            return self.call(Some(host), &qtest::write(io, address, bytes)).map(drop);
        }
        let (start, merged) = &self.merged;
        if address != start + merged.len() as u64 || merged.len() >= MAX_PAYLOAD {
            self.send_merged(Some(host))?;
            self.merged.0 = address;
        }
        self.merged.1.extend_from_slice(bytes);
        Ok(())
    }

    fn reset(&mut self, host: &mut Host) -> io::Result<()> {
        self.reset_machine(host)?;
        self.catcher.forget();
        self.qtest.pin_raised = false;
        self.place_bars(host)?;
        self.catch_dma(host)
    }

    fn route(&mut self, host: &mut Host, interrupts: Interrupts) -> io::Result<()> {
        for (id, at) in config::capabilities(|offset| config_dword(self, host, offset))? {
            match (id, interrupts) {
                (cap::MSI, Interrupts::Msi(count)) => self.route_msi(host, at, count)?,
                (cap::MSI, _) => self.route_msi(host, at, 0)?,
                (cap::MSIX, Interrupts::MsiX(count)) => self.route_msix(host, at, count)?,
                (cap::MSIX, _) => self.route_msix(host, at, 0)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.qtest.as_fd(), self.catcher.as_fd()]
    }

    fn poll(&mut self, host: &mut Host) -> io::Result<()> {
        let served = self
            .send_merged(Some(host))
            .and_then(|()| self.qtest.answer())
            .and_then(|_| self.catcher.serve(Some(host)));
        served.map_err(|error| self.process.explain(error))?;
        self.process.check_dma()?;
        while std::mem::take(&mut self.qtest.pin_raised) {
            // This read also brings in the writes that came before the interrupt.
            if config_dword(self, host, reg::COMMAND)? >> 16 & reg::status::INTERRUPT != 0 {
                host.assert_pin();
            }
        }
        Ok(())
    }

    fn iommu(&mut self) -> Option<&mut dyn Iommu> {
        if self.mirror.is_some() { Some(self) } else { None }
    }
}

impl Qemu {
    fn ram(&mut self) -> &mut Ram {
        self.mirror.as_mut().expect("only a model with a mirror offers its IOMMU")
    }
}

impl Iommu for Qemu {
    fn limit(&self) -> u64 {
        self.mirror.as_ref().map_or(0, |ram| ram.limit)
    }

    fn map(&mut self, _: &mut Host, address: u64, size: usize) -> io::Result<Region> {
        self.ram().map(address, size)
    }

    fn unmap(&mut self, host: &mut Host, address: u64, _: usize) -> io::Result<()> {
        const INVALIDATE_ALL: u64 = 1 << 63 | 1 << 60;
        let Some(block) = self.ram().unmap(address) else { return Ok(()) };
        self.put(host, IOMMU + 0xf8, &INVALIDATE_ALL.to_le_bytes())?;
        self.ram().free(block)
    }
}
