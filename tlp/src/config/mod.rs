//! A function's configuration space (§7.5): a table of registers, and what its bits allow.

mod errors;
mod express;
pub mod reg;

pub use errors::Detected;
pub use express::{Express, PortType};

/// Bytes of configuration space.
pub const SIZE: usize = 4096;

/// Who a function says it is.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// Vendor ID.
    pub vendor: u16,
    /// Device ID.
    pub device: u16,
    /// Class, subclass and programming interface.
    pub class: u32,
    /// Revision ID.
    pub revision: u8,
}

/// What a Base Address Register asks for. Sizes are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bar {
    /// Its size in bytes.
    pub size: u64,
    /// Its low four bits, of [`reg::bar`].
    pub flags: u32,
}

impl Bar {
    /// Reads the answer to a write of all ones: `high` is that of the next register.
    pub fn from_probe(low: u32, high: u32) -> Option<Self> {
        let flags = low & if low & reg::bar::IO == 0 { 0xf } else { 0x3 };
        let bar = Self { size: 0, flags };
        let mask = u64::from(low & !flags) | if bar.is_64() { u64::from(high) << 32 } else { 0 };
        // Bit 1 is never set, so all ones come from a function that is gone.
        (mask != 0 && low != !0).then(|| Self { size: 1 << mask.trailing_zeros(), flags })
    }

    /// Whether it is in I/O space.
    pub fn is_io(self) -> bool {
        self.flags & reg::bar::IO != 0
    }

    /// Whether it takes two registers.
    pub fn is_64(self) -> bool {
        self.flags & 7 == reg::bar::MEMORY_64
    }

    /// Whether reading it has no side effects.
    pub fn is_prefetchable(self) -> bool {
        !self.is_io() && self.flags & reg::bar::PREFETCHABLE != 0
    }
}

#[derive(Clone, Copy, Default)]
struct Dword {
    value: u32,
    initial: u32,
    writable: u32,
    /// Bits that a written 1 clears.
    clearable: u32,
}

/// Registers that read as zero and ignore writes until they are defined.
#[derive(Clone)]
pub struct ConfigSpace {
    dwords: Vec<Dword>,
    bars: [Option<Bar>; 6],
    /// Where the next capability's offset is to be written, and where that capability goes.
    next: (u16, u16),
    next_extended: (Option<u16>, u16),
    /// The power management capability's control register.
    power_control: Option<u16>,
}

/// The shift and mask of `bytes` bytes at `offset` in their dword.
#[inline]
fn lane(offset: u16, bytes: usize) -> (u32, u32) {
    let shift = 8 * u32::from(offset & 3);
    debug_assert!(shift as usize / 8 + bytes <= 4);
    (shift, (u32::MAX >> (32 - 8 * bytes)) << shift)
}

impl ConfigSpace {
    fn new(identity: Identity, header_type: u32) -> Self {
        let mut space = Self {
            dwords: vec![Dword::default(); 0x140 / 4],
            bars: [None; 6],
            next: (reg::CAPABILITIES, 0x40),
            next_extended: (None, 0x100),
            power_control: None,
        };
        space.define(reg::VENDOR, 2, identity.vendor.into(), 0);
        space.define(reg::DEVICE, 2, identity.device.into(), 0);
        space.define(reg::COMMAND, 2, 0, reg::command::WRITABLE);
        space.define(reg::STATUS, 2, reg::status::CAPABILITIES, 0);
        space.define_clearable(reg::STATUS, 2, reg::status::ERRORS);
        space.define(reg::REVISION, 4, identity.class << 8 | u32::from(identity.revision), 0);
        space.define(reg::CACHE_LINE, 1, 0, 0xff);
        space.define(reg::HEADER_TYPE, 1, header_type, 0);
        space.define(reg::INTERRUPT_LINE, 1, 0, 0xff);
        space
    }

    /// A type 0 header.
    pub fn endpoint(identity: Identity) -> Self {
        let mut space = Self::new(identity, 0);
        let ids = u32::from(identity.device) << 16 | u32::from(identity.vendor);
        space.define(reg::SUBSYSTEM, 4, ids, 0);
        space
    }

    /// A type 1 header, with 32-bit I/O and 64-bit prefetchable windows.
    pub fn bridge(identity: Identity) -> Self {
        use reg::bridge::*;
        let mut space = Self::new(identity, 1);
        space.define(BUSES, 3, 0, 0xff_ffff);
        space.define(IO, 2, 0x0101, 0xf0f0);
        space.define_clearable(SECONDARY_STATUS, 2, reg::status::ERRORS);
        space.define(MEMORY, 4, 0, 0xfff0_fff0);
        space.define(PREFETCH, 4, 0x0001_0001, 0xfff0_fff0);
        for upper in [PREFETCH_BASE_UPPER, PREFETCH_LIMIT_UPPER, IO_UPPER] {
            space.define(upper, 4, 0, !0);
        }
        space.define(CONTROL, 2, 0, 0x3 | SECONDARY_RESET);
        space
    }

    fn dword(&mut self, offset: u16) -> &mut Dword {
        let index = usize::from(offset) / 4;
        if index >= self.dwords.len() {
            self.dwords.resize(index + 1, Dword::default());
        }
        &mut self.dwords[index]
    }

    /// Defines a register of `bytes` bytes within one dword: its value after a reset, and the
    /// bits that software may write.
    pub fn define(&mut self, offset: u16, bytes: usize, value: u32, writable: u32) {
        let (shift, mask) = lane(offset, bytes);
        let dword = self.dword(offset);
        dword.initial = dword.initial & !mask | value << shift & mask;
        dword.writable = dword.writable & !mask | writable << shift & mask;
        self.set(offset, bytes, value);
    }

    /// Lets software write `bits` of a register too.
    fn allow(&mut self, offset: u16, bytes: usize, bits: u32) {
        let (shift, mask) = lane(offset, bytes);
        self.dword(offset).writable |= bits << shift & mask;
    }

    /// Makes `bits` of a register write-1-to-clear.
    pub fn define_clearable(&mut self, offset: u16, bytes: usize, bits: u32) {
        let (shift, mask) = lane(offset, bytes);
        self.dword(offset).clearable |= bits << shift & mask;
    }

    /// Defines BAR `index`, and the next one too if it is 64 bits wide.
    pub fn define_bar(&mut self, index: usize, bar: Bar) {
        assert!(bar.size.is_power_of_two() && bar.size >= if bar.is_io() { 4 } else { 16 });
        let (offset, mask) = (reg::BAR0 + 4 * index as u16, !(bar.size - 1));
        self.define(offset, 4, bar.flags, mask as u32);
        if bar.is_64() {
            self.define(offset + 4, 4, 0, (mask >> 32) as u32);
        }
        self.bars[index] = Some(bar);
    }

    /// Appends a capability of `bytes` bytes to the list, and returns its offset.
    pub fn add_capability(&mut self, id: u8, bytes: u16) -> u16 {
        let (pointer, offset) = self.next;
        assert!(offset + bytes <= 0x100);
        self.define(pointer, 1, offset.into(), 0);
        self.define(offset, 1, id.into(), 0);
        self.next = (offset + 1, (offset + bytes).next_multiple_of(8));
        offset
    }

    /// Appends an extended capability of `bytes` bytes, and returns its offset.
    pub fn add_extended(&mut self, id: u16, version: u8, bytes: u16) -> u16 {
        let (last, offset) = self.next_extended;
        if let Some(last) = last {
            self.define(last, 4, self.get(last, 4) | u32::from(offset) << 20, 0);
        }
        self.define(offset, 4, u32::from(version) << 16 | u32::from(id), 0);
        self.next_extended = (Some(offset), (offset + bytes).next_multiple_of(4));
        offset
    }

    /// Reads `bytes` bytes within one dword.
    #[inline]
    pub fn get(&self, offset: u16, bytes: usize) -> u32 {
        let (shift, mask) = lane(offset, bytes);
        self.dwords.get(usize::from(offset) / 4).map_or(0, |dword| (dword.value & mask) >> shift)
    }

    /// Whether any of `bits` is set in the 16-bit register at `offset`.
    #[inline]
    pub fn has(&self, offset: u16, bits: u32) -> bool {
        self.get(offset, 2) & bits != 0
    }

    /// Sets a register as the hardware would, whatever software may write.
    pub fn set(&mut self, offset: u16, bytes: usize, value: u32) {
        let (shift, mask) = lane(offset, bytes);
        let dword = self.dword(offset);
        dword.value = dword.value & !mask | value << shift & mask;
    }

    /// Sets or clears `bits` of the 16-bit register at `offset`, as the hardware would.
    pub fn set_bits(&mut self, offset: u16, bits: u32, on: bool) {
        self.set(offset, 2, self.get(offset, 2) & !bits | if on { bits } else { 0 });
    }

    /// Applies a configuration write to the dword at `offset`.
    pub fn write(&mut self, offset: u16, byte_enables: u8, value: u32) {
        let enabled = u32::from_le_bytes([0, 1, 2, 3].map(|n| (byte_enables >> n & 1) * 0xff));
        if let Some(dword) = self.dwords.get_mut(usize::from(offset) / 4) {
            // A write of D1 or D2, which are not offered, changes no state (§7.5.2.2).
            let refused = self.power_control == Some(offset & !3) && matches!(value & 3, 1 | 2);
            let written = enabled & dword.writable & if refused { !3 } else { !0 };
            dword.value = dword.value & !written | value & written;
            dword.value &= !(value & enabled & dword.clearable);
        }
    }

    /// Puts every register back to its defined value.
    pub fn reset(&mut self) {
        self.dwords.iter_mut().for_each(|dword| dword.value = dword.initial);
    }

    /// The Command register as it takes effect: in D3hot a function takes only configuration
    /// requests and messages, and issues no request (§5.3.1.4.1).
    #[inline]
    pub fn command(&self) -> u32 {
        let off = reg::command::IO | reg::command::MEMORY | reg::command::BUS_MASTER;
        self.get(reg::COMMAND, 2) & if self.is_asleep() { !off } else { !0 }
    }

    /// Whether it is in D3hot.
    #[inline]
    pub fn is_asleep(&self) -> bool {
        self.power_control.is_some_and(|at| self.has(at, 3))
    }

    /// The BAR that claims `bytes` bytes at `address`, and the offset in it. None does while
    /// decoding of that space is off.
    #[inline]
    pub fn decode(&self, io: bool, address: u64, bytes: usize) -> Option<(usize, u64)> {
        if self.command() & if io { reg::command::IO } else { reg::command::MEMORY } == 0 {
            return None;
        }
        self.bars.iter().enumerate().find_map(|(index, bar)| {
            let bar = bar.filter(|bar| bar.is_io() == io)?;
            let register = reg::BAR0 + 4 * index as u16;
            let high = if bar.is_64() { self.get(register + 4, 4) } else { 0 };
            let base = (u64::from(high) << 32 | u64::from(self.get(register, 4))) & !(bar.size - 1);
            let offset = address.wrapping_sub(base);
            (offset < bar.size && bytes as u64 <= bar.size - offset).then_some((index, offset))
        })
    }
}

/// Walks a function's capability list through `read`, which fetches an aligned dword. Returns
/// each ID with its offset. A list that loops, or whose function is gone, ends early.
pub fn capabilities<E>(mut read: impl FnMut(u16) -> Result<u32, E>) -> Result<Vec<(u8, u16)>, E> {
    let mut found = Vec::new();
    if read(reg::COMMAND)? >> 16 & reg::status::CAPABILITIES == 0 {
        return Ok(found);
    }
    let mut offset = read(reg::CAPABILITIES)? as u16 & 0xfc;
    while offset >= 0x40 && found.iter().all(|&(_, seen)| seen != offset) {
        let dword = read(offset)?;
        if dword as u8 == 0xff {
            break;
        }
        found.push((dword as u8, offset));
        offset = (dword >> 8) as u16 & 0xfc;
    }
    Ok(found)
}
