//! What the mirror must know about a kind of device: where its control ranges are, and which of
//! its features work through memory alone and so cannot be mirrored.

use std::io;

use dxpu_mirror::BoxSide;

use super::mirrored::Chunks;

const NVME_CLASS: u32 = 0x01_08_02;
const ETHERNET_CLASS: u32 = 0x02_00_00;
const INTEL: u32 = 0x8086;
const VIRTIO: u32 = 0x1af4;
/// The 82574, 82583 and 82540EM.
const E1000: [u32; 4] = [0x10d3, 0x10f6, 0x150c, 0x100e];

/// NVM Express Base Specification, "Controller Properties" and "Admin Command Set".
mod nvme {
    pub(super) const CONFIGURATION: u64 = 0x14;
    pub(super) const ADMIN_SIZES: u64 = 0x24;
    pub(super) const ADMIN_SUBMISSIONS: u64 = 0x28;
    pub(super) const ADMIN_COMPLETIONS: u64 = 0x30;
    pub(super) const ADMIN_DOORBELL: u64 = 0x1000;
    pub(super) const COMMAND: u64 = 64;
    pub(super) const COMPLETION: u64 = 16;
    pub(super) const CREATE_COMPLETION_QUEUE: u8 = 0x05;
    pub(super) const CONTIGUOUS: u64 = 1 << 32;
    pub(super) const INTERRUPTS: u64 = 1 << 33;
    pub(super) const DOORBELL_BUFFER_CONFIG: u8 = 0x7c;
    pub(super) const RESERVED_OPCODE: u8 = 0x7e;
}

/// The first registers of the 82574's descriptor rings: base, length at 8, and tail at 0x18.
const RINGS: [u64; 4] = [0x2800, 0x2900, 0x3800, 0x3900];

pub(super) enum Class {
    Nvme { registers: [u8; 0x38], tail: u64, polled: bool },
    E1000 { rings: [[u8; 12]; 4] },
    Other,
}

/// Copies the part of a write that falls in the registers `copy`, which start at `start`.
fn note(copy: &mut [u8], start: u64, offset: u64, bytes: &[u8]) {
    let inside = offset.checked_sub(start).and_then(|at| copy.get_mut(at as usize..));
    inside.into_iter().flatten().zip(bytes).for_each(|(old, new)| *old = *new);
}

fn number(bytes: &[u8], offset: u64, size: usize) -> u64 {
    bytes
        .iter()
        .skip(offset as usize)
        .take(size)
        .rev()
        .fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

impl Class {
    /// From the first and third dwords of configuration space.
    pub(super) fn of(ids: u32, class: u32) -> io::Result<Self> {
        Ok(match (ids & 0xffff, ids >> 16, class >> 8) {
            (VIRTIO, 0x1000..=0x107f, _) => {
                return Err(io::Error::other(
                    "a virtio device and its driver suppress notifications through memory alone, \
                     which a mirror cannot keep in order; QEMU's own virtio models work with the qemu back end, without a mirror-limit",
                ));
            }
            (_, _, NVME_CLASS) => Self::Nvme { registers: [0; 0x38], tail: 0, polled: false },
            (INTEL, id, ETHERNET_CLASS) if E1000.contains(&id) => {
                Self::E1000 { rings: [[0; 12]; 4] }
            }
            _ => Self::Other,
        })
    }

    /// Whether the driver has asked for completions without interrupts.
    pub(super) fn is_polled(&self) -> bool {
        matches!(self, Self::Nvme { polled: true, .. })
    }

    /// Watches a write to BAR 0, after the host's memory has arrived and before the device sees it.
    pub(super) fn watch(
        &mut self,
        offset: u64,
        bytes: &[u8],
        mirror: &mut BoxSide,
        memory: &Chunks,
    ) {
        match self {
            Self::Nvme { registers, tail, polled } if offset == nvme::ADMIN_DOORBELL => {
                let entries = |at| (number(registers, nvme::ADMIN_SIZES + at, 2) & 0xfff) + 1;
                let [submissions, completions] = [nvme::ADMIN_SUBMISSIONS, nvme::ADMIN_COMPLETIONS]
                    .map(|at| number(registers, at, 8) & !0xfff);
                mirror.add_control(completions, entries(2) * nvme::COMPLETION);
                let new = number(bytes, 0, 2);
                while *tail != new && new < entries(0) {
                    *polled |= admin_command(
                        submissions.wrapping_add(*tail * nvme::COMMAND),
                        mirror,
                        memory,
                    );
                    *tail = (*tail + 1) % entries(0);
                }
            }
            Self::Nvme { registers, tail, polled } => {
                note(registers, 0, offset, bytes);
                if number(registers, nvme::CONFIGURATION, 1) & 1 == 0 {
                    (*tail, *polled) = (0, false);
                }
            }
            Self::E1000 { rings } => {
                for (ring, start) in rings.iter_mut().zip(RINGS) {
                    note(ring, start, offset, bytes);
                    if offset == start + 0x18 {
                        mirror
                            .add_control(number(ring, 0, 8) & !0xf, number(ring, 8, 4) & 0xf_ff80);
                    }
                }
            }
            Self::Other => {}
        }
    }
}

/// Looks at the admin command at `address`, and says whether it makes a queue without interrupts.
fn admin_command(address: u64, mirror: &mut BoxSide, memory: &Chunks) -> bool {
    let Some(entry) = memory.region(address, nvme::COMMAND) else { return false };
    let mut command = [0; nvme::COMMAND as usize];
    entry.read(0, &mut command);
    let (queue, options) = (number(&command, 24, 8), number(&command, 40, 8));
    match command[0] {
        nvme::CREATE_COMPLETION_QUEUE if options & nvme::CONTIGUOUS != 0 => {
            mirror.add_control(queue, ((options >> 16 & 0xffff) + 1) * nvme::COMPLETION);
            return options & nvme::INTERRUPTS == 0;
        }
        // The device refuses what this leaves, and the driver goes on with its real doorbells.
        nvme::CREATE_COMPLETION_QUEUE | nvme::DOORBELL_BUFFER_CONFIG => {
            entry.write(0, &[nvme::RESERVED_OPCODE])
        }
        _ => {}
    }
    false
}
