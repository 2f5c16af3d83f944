//! Offsets and bits of the standard registers (§7.5).
#![allow(missing_docs, reason = "the specification's names")]

/// The vendor ID of dxpu's own functions and vendor-defined messages. PCI-SIG has assigned us
/// none; this one is by custom that of emulated devices.
pub const DXPU_VENDOR: u16 = 0x1234;

pub const VENDOR: u16 = 0x00;
pub const DEVICE: u16 = 0x02;
pub const COMMAND: u16 = 0x04;
pub const STATUS: u16 = 0x06;
pub const REVISION: u16 = 0x08;
pub const CACHE_LINE: u16 = 0x0c;
pub const HEADER_TYPE: u16 = 0x0e;
pub const BAR0: u16 = 0x10;
pub const SUBSYSTEM: u16 = 0x2c;
pub const ROM: u16 = 0x30;
pub const CAPABILITIES: u16 = 0x34;
pub const INTERRUPT_LINE: u16 = 0x3c;
pub const INTERRUPT_PIN: u16 = 0x3d;

pub mod command {
    pub const IO: u32 = 1 << 0;
    pub const MEMORY: u32 = 1 << 1;
    pub const BUS_MASTER: u32 = 1 << 2;
    pub const PARITY_RESPONSE: u32 = 1 << 6;
    pub const SERR: u32 = 1 << 8;
    pub const INTX_DISABLE: u32 = 1 << 10;
    pub const WRITABLE: u32 = IO | MEMORY | BUS_MASTER | PARITY_RESPONSE | SERR | INTX_DISABLE;
}

pub mod status {
    pub const INTERRUPT: u32 = 1 << 3;
    pub const CAPABILITIES: u32 = 1 << 4;
    pub const MASTER_POISON: u32 = 1 << 8;
    pub const SIGNALED_ABORT: u32 = 1 << 11;
    pub const RECEIVED_ABORT: u32 = 1 << 12;
    pub const RECEIVED_UNSUPPORTED: u32 = 1 << 13;
    pub const SIGNALED_SERR: u32 = 1 << 14;
    pub const DETECTED_POISON: u32 = 1 << 15;
    pub const ERRORS: u32 = 0xf900;
}

pub mod bar {
    pub const IO: u32 = 1;
    pub const MEMORY_64: u32 = 4;
    pub const PREFETCHABLE: u32 = 8;
}

/// The type 1 header. A window's register holds its base, then its limit.
pub mod bridge {
    /// Primary, secondary and subordinate bus.
    pub const BUSES: u16 = 0x18;
    pub const IO: u16 = 0x1c;
    pub const SECONDARY_STATUS: u16 = 0x1e;
    pub const MEMORY: u16 = 0x20;
    pub const PREFETCH: u16 = 0x24;
    pub const PREFETCH_BASE_UPPER: u16 = 0x28;
    pub const PREFETCH_LIMIT_UPPER: u16 = 0x2c;
    pub const IO_UPPER: u16 = 0x30;
    pub const CONTROL: u16 = 0x3e;
    pub const FORWARD_ERRORS: u32 = 1 << 1;
    pub const SECONDARY_RESET: u32 = 1 << 6;
}

/// Capability IDs.
pub mod cap {
    pub const POWER: u8 = 0x01;
    pub const MSI: u8 = 0x05;
    pub const EXPRESS: u8 = 0x10;
    pub const MSIX: u8 = 0x11;
    /// Access Control Services, an extended capability.
    pub const ACS: u16 = 0x000d;
}

/// Offsets in the PCI Express capability, each followed by its bits.
pub mod express {
    pub const FLAGS: u16 = 0x02;
    pub const DEVICE_CAPS: u16 = 0x04;
    pub const CAN_SEVEN_PHANTOMS: u32 = 3 << 3;
    pub const CAN_EXTENDED_TAGS: u32 = 1 << 5;
    pub const CAN_RESET: u32 = 1 << 28;
    pub const DEVICE_CONTROL: u16 = 0x08;
    pub const REPORT_CORRECTABLE: u32 = 1 << 0;
    pub const REPORT_NON_FATAL: u32 = 1 << 1;
    pub const REPORT_FATAL: u32 = 1 << 2;
    pub const REPORT_UNSUPPORTED: u32 = 1 << 3;
    pub const RELAXED_ORDERING: u32 = 1 << 4;
    pub const MAX_PAYLOAD_SHIFT: u32 = 5;
    pub const EXTENDED_TAGS: u32 = 1 << 8;
    pub const PHANTOM_FUNCTIONS: u32 = 1 << 9;
    pub const MAX_READ_SHIFT: u32 = 12;
    pub const START_RESET: u32 = 1 << 15;
    pub const DEVICE_STATUS: u16 = 0x0a;
    pub const CORRECTABLE_DETECTED: u32 = 1 << 0;
    pub const NON_FATAL_DETECTED: u32 = 1 << 1;
    pub const FATAL_DETECTED: u32 = 1 << 2;
    pub const UNSUPPORTED_DETECTED: u32 = 1 << 3;
    pub const TRANSACTIONS_PENDING: u32 = 1 << 5;
    pub const LINK_CAPS: u16 = 0x0c;
    pub const LINK_CONTROL: u16 = 0x10;
    pub const LINK_DISABLE: u32 = 1 << 4;
    pub const LINK_STATUS: u16 = 0x12;
    pub const LINK_ACTIVE: u32 = 1 << 13;
    pub const SLOT_CAPS: u16 = 0x14;
    pub const SLOT_CONTROL: u16 = 0x18;
    pub const PRESENCE_INTERRUPT: u32 = 1 << 3;
    pub const HOT_PLUG_INTERRUPT: u32 = 1 << 5;
    pub const LINK_INTERRUPT: u32 = 1 << 12;
    pub const SLOT_STATUS: u16 = 0x1a;
    pub const PRESENCE_CHANGED: u32 = 1 << 3;
    pub const PRESENT: u32 = 1 << 6;
    pub const LINK_CHANGED: u32 = 1 << 8;
    pub const DEVICE_CAPS_2: u16 = 0x24;
    pub const CAN_DISABLE_TIMEOUT: u32 = 1 << 4;
    pub const CAN_REQUEST_TEN_BIT_TAGS: u32 = 1 << 17;
    pub const DEVICE_CONTROL_2: u16 = 0x28;
    pub const DISABLE_TIMEOUT: u32 = 1 << 4;
    pub const BLOCK_ATOMICS: u32 = 1 << 7;
    pub const ID_ORDERED_REQUESTS: u32 = 1 << 8;
    pub const TEN_BIT_TAGS: u32 = 1 << 12;
    pub const LINK_CAPS_2: u16 = 0x2c;
    pub const LINK_CONTROL_2: u16 = 0x30;

    /// The bytes that a size field of Device Control or Device Capabilities stands for.
    /// The two reserved values count as the largest size.
    #[inline]
    pub fn size(register: u32, shift: u32) -> usize {
        128 << (register >> shift & 7).min(5)
    }

    /// `register` with a size field set to `bytes`, a power of two from 128 to 4096.
    pub fn with_size(register: u32, shift: u32, bytes: usize) -> u32 {
        register & !(7 << shift) | (bytes / 128).ilog2() << shift
    }
}

/// Offsets in an MSI capability with 64-bit addresses and masking.
pub mod msi {
    /// Where a write is an interrupt, as on x86. No IOMMU maps memory there.
    pub const WINDOW: std::ops::Range<u64> = 0xfee0_0000..0xfef0_0000;
    pub const CONTROL: u16 = 0x02;
    pub const ENABLE: u32 = 1 << 0;
    pub const ADDRESS_64: u32 = 1 << 7;
    pub const MASKING: u32 = 1 << 8;
    pub const ADDRESS: u16 = 0x04;
    pub const ADDRESS_UPPER: u16 = 0x08;
    pub const DATA: u16 = 0x0c;
    pub const MASK: u16 = 0x10;
    pub const PENDING: u16 = 0x14;
}

/// Offsets in the MSI-X capability.
pub mod msix {
    pub const CONTROL: u16 = 0x02;
    pub const MASK_ALL: u32 = 1 << 14;
    pub const ENABLE: u32 = 1 << 15;
    pub const TABLE: u16 = 0x04;
    pub const PENDING: u16 = 0x08;
}
