//! Two copies of DMA memory, kept in step.
//!
//! Software cannot trap a real device's DMA, so the box gives the device a mirror of the memory that
//! the host has mapped for it. Each side compares its copy with a baseline and sends the bytes that
//! differ. docs/mirror.md has the guarantee and the messages.

mod box_side;
mod child;
mod host_side;
mod ledger;
mod live;
mod masks;
mod message;
mod pages;
#[cfg(test)]
mod tests;
mod written;

pub use box_side::{BLOCK, BoxSide, Memory};
pub use host_side::HostSide;
pub use ledger::{Ledger, Watched};
pub use message::{can_wait, is_ours};
pub use written::Writers;

/// The unit in which memory is mapped.
pub const PAGE: u64 = 4096;

/// Why memory is not mirrored, or a message was dropped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// More would be mapped than the box allows.
    #[error(
        "{} MiB would be mapped for a device whose box mirrors at most {} MiB. Turn the guest's IOMMU on \
         (dxpu vm --iommu strict; by hand, QEMU's -device intel-iommu,caching-mode=on and the kernel's \
         intel_iommu=on iommu.strict=1), or raise the device's mirror-limit in the box",
        wanted.div_ceil(1 << 20), limit >> 20
    )]
    Limit {
        /// Bytes, with this map.
        wanted: u64,
        /// Bytes.
        limit: u64,
    },
    /// A range is not whole pages, or wraps around.
    #[error("{size:#x} bytes at {address:#x} are not whole 4 KiB pages")]
    Pages {
        /// Its start.
        address: u64,
        /// Its bytes.
        size: u64,
    },
    /// The peer sent something that version 2 does not have.
    #[error("a mirror message of kind {0:#x} is malformed or out of place")]
    Message(u32),
    /// The box has no memory for the mirror.
    #[error("cannot map the mirror of {address:#x}: {cause}")]
    Memory {
        /// The page.
        address: u64,
        /// What the system said.
        cause: std::io::Error,
    },
}

/// The address of each page of a range.
fn pages_of(address: u64, size: u64) -> Result<impl Iterator<Item = u64>, Error> {
    match address.checked_add(size) {
        Some(end) if (address | size).is_multiple_of(PAGE) => {
            Ok((address..end).step_by(PAGE as usize))
        }
        _ => Err(Error::Pages { address, size }),
    }
}
