//! The structures inside commands, replies and notices.

use bytemuck::{Pod, Zeroable};

use crate::{Result, Status};

/// The most bytes in one command or completion. Longer messages go in parts.
pub const PART_SIZE: usize = 32 << 10;

/// A copy crosses in pieces, each through a slot of pinned memory in the box, so that the network
/// and the GPU's copy engines work at the same time.
pub const SLOT_SIZE: usize = 1 << 20;
/// Slots in a ring, which serves one direction. The inward rings are the start of the memory BAR.
pub const SLOTS: usize = 16;
/// The most rows of a strided copy in one piece.
const PIECE_ROWS: u64 = 256;

/// The function's queue for calls.
pub const CALL_QUEUE: usize = 0;
/// Its queue for answers to notices, which must not wait behind calls that wait for them.
pub const ANSWER_QUEUE: usize = 1;

/// Set in the ID of a command that no thread of the host waits for.
pub const BACKGROUND: u32 = 1 << 31;

/// Flags of `Hello`.
pub mod hello {
    /// Time the GPU's work, for `Stats`.
    pub const TIMED: u32 = 1;
    /// Copy in by the host's posted writes, not by the device's reads.
    pub const POSTED_WRITES: u32 = 2;
}

/// The statuses of completions with ID 0, which answer no command.
pub mod notice {
    /// A posted call failed: its status and its opcode, as 32-bit words.
    pub const FAILED: u32 = 1;
    /// The context is lost: the status of every call from now on, as a 32-bit word.
    pub const LOST: u32 = 2;
    /// Run the callback with this 64-bit number.
    pub const CALLBACK: u32 = 3;
    /// A [`Fill`](super::Fill).
    pub const FILL: u32 = 4;
    /// What kernels printed.
    pub const STDOUT: u32 = 5;
    /// What the driver, a library or the executor has to say.
    pub const STDERR: u32 = 6;
    /// The start of the next completion's bytes.
    pub const PART: u32 = 7;
}

/// The reply to `Hello`: all that the host needs to answer questions about the device by itself.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Device {
    /// Padded with zeros.
    pub name: [u8; 256],
    /// As the driver reports it.
    pub uuid: [u8; 16],
    /// In bytes.
    pub memory: u64,
    /// As `cuDriverGetVersion` gives it.
    pub driver_version: i32,
    /// 0 for the CPU executor.
    pub runs_kernels: u32,
    /// The least and the greatest stream priority.
    pub priorities: [i32; 2],
    /// By `CUdevice_attribute`; [`Self::NO_ATTRIBUTE`] where the driver knows none.
    pub attributes: [i32; 256],
}

impl Device {
    /// See [`Self::attributes`].
    pub const NO_ATTRIBUTE: i32 = i32::MIN;
}

/// A GPU's UUID as `nvidia-smi` writes it.
pub fn uuid_text(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

/// The reply to `Stats`, in nanoseconds.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Times {
    /// In calls to the driver and libraries, but for those that wait for the GPU.
    pub calls: u64,
    /// With a copy's bytes on their way across the network.
    pub transfers: u64,
    /// From the arrival of each command that the host waited for, to its completion.
    pub held: u64,
    /// The GPU, copying.
    pub copies: u64,
    /// The GPU, running kernels and graphs.
    pub kernels: u64,
}

/// What the host needs to check a launch by itself.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Kernel {
    /// The most threads in a block.
    pub max_threads: u32,
    /// The most dynamic shared memory, until the program raises it.
    pub max_shared: u32,
    /// The blocks in a cluster, or zeros if the kernel does not fix them.
    pub cluster: [u32; 3],
}

/// Whether a `CUjit_option` is a plain number that the compiler only reads.
pub fn is_plain_jit_option(option: u64) -> bool {
    matches!(option, 0 | 1 | 7..=16 | 30..=34)
}

/// A launch's dimensions, in the order that the driver takes them.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Shape {
    /// In blocks.
    pub grid: [u32; 3],
    /// In threads.
    pub block: [u32; 3],
    /// Dynamic shared memory, in bytes.
    pub shared: u32,
}

/// `CUlaunchAttribute`, which is also `cudaLaunchAttribute`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LaunchAttribute {
    /// A `CUlaunchAttributeID`.
    pub key: u32,
    /// Unused.
    pub padding: u32,
    /// A union.
    pub value: [u64; 8],
}

impl LaunchAttribute {
    /// Makes a launch cooperative.
    pub const COOPERATIVE: Self = Self { key: 2, padding: 0, value: [1, 0, 0, 0, 0, 0, 0, 0] };

    /// Whether its value is known to hold no handle or host pointer, and so can cross as it is.
    pub fn is_plain(&self) -> bool {
        matches!(self.key, 0..=6 | 8..=11 | 14 | 16)
    }
}

/// `CUDA_MEMSET_NODE_PARAMS`, which is also `cudaMemsetParams`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "CUDA's own structure")]
pub struct MemsetNode {
    pub address: u64,
    pub pitch: u64,
    pub value: u32,
    pub element: u32,
    pub width: u64,
    pub height: u64,
}

/// One side of a [`Copy3d`].
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "CUDA's own structure")]
pub struct Side {
    pub x: u64,
    pub y: u64,
    pub z: u64,
    pub level: u64,
    pub memory: u32,
    pub padding: u32,
    pub host: u64,
    pub device: u64,
    pub array: u64,
    pub reserved: u64,
    pub pitch: u64,
    pub height: u64,
}

impl Side {
    /// `CU_MEMORYTYPE_HOST`.
    pub const HOST: u32 = 1;
    /// `CU_MEMORYTYPE_DEVICE`.
    pub const DEVICE: u32 = 2;

    /// The address of the copy's first byte in one of its slices, unless that wraps.
    pub fn start(&self, slice: u64) -> Option<u64> {
        let row = self.z.checked_add(slice)?.checked_mul(self.height)?.checked_add(self.y)?;
        let base = if self.memory == Self::HOST { self.host } else { self.device };
        row.checked_mul(self.pitch)?.checked_add(self.x)?.checked_add(base)
    }

    /// Rows of device memory, `height` to a slice.
    pub fn on_device(address: u64, pitch: u64, height: u64) -> Self {
        Self { memory: Self::DEVICE, device: address, pitch, height, ..Self::default() }
    }

    /// Rows of host memory, `height` to a slice.
    pub fn on_host(address: u64, pitch: u64, height: u64) -> Self {
        Self { memory: Self::HOST, host: address, pitch, height, ..Self::default() }
    }
}

/// `CUDA_MEMCPY3D`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "CUDA's own structure")]
pub struct Copy3d {
    pub from: Side,
    pub to: Side,
    pub width: u64,
    pub height: u64,
    pub depth: u64,
}

/// A copy between host and device: `height` rows of `width` bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Transfer {
    /// The bus address of the first row.
    pub host: u64,
    /// From one row to the next, on the host.
    pub host_pitch: u64,
    /// The device address of the first row.
    pub device: u64,
    /// From one row to the next, on the device.
    pub device_pitch: u64,
    /// In bytes.
    pub width: u64,
    /// In rows.
    pub height: u64,
    /// The constants below.
    pub flags: u64,
}

impl Transfer {
    /// From the device to the host.
    pub const OUT: u64 = 1;
    /// Earlier work may still write the source, so read none of it until the stream gets here.
    pub const IN_TURN: u64 = 2;
    /// The caller waits for the completion, so the stream need not wait for the network.
    pub const AWAITED: u64 = 4;
    /// The stream is being captured. The copy completes at once, and is made at each launch.
    pub const CAPTURED: u64 = 8;

    /// Whether this flag is set.
    pub fn has(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    /// The bytes from the first row's start to the last row's end, on the host and on the device.
    /// Fails if the copy is empty, its rows overlap or its addresses wrap.
    pub fn spans(&self) -> Result<[u64; 2]> {
        let span = |start: u64, pitch: u64| {
            let span = pitch.checked_mul(self.height.checked_sub(1)?)?.checked_add(self.width)?;
            start.checked_add(span)?;
            (self.width > 0 && pitch >= self.width).then_some(span)
        };
        let spans = span(self.host, self.host_pitch).zip(span(self.device, self.device_pitch));
        spans.map(Into::into).ok_or(Status::INVALID_VALUE)
    }

    /// Pieces across a row, and rows to a piece. One of the two is 1.
    fn tiling(&self) -> (u64, u64) {
        let slot = SLOT_SIZE as u64;
        (self.width.div_ceil(slot), (slot / self.width).clamp(1, PIECE_ROWS))
    }

    /// How many pieces it crosses in. [`Self::spans`] must have succeeded.
    pub fn pieces(&self) -> u64 {
        let (across, rows) = self.tiling();
        across * self.height.div_ceil(rows)
    }

    /// One piece, which fits a slot, and its offset were the rows laid end to end.
    pub fn piece(&self, index: u64) -> (Self, u64) {
        let (across, rows) = self.tiling();
        let (row, column) = (index / across * rows, index % across * SLOT_SIZE as u64);
        let piece = Self {
            host: self.host + row * self.host_pitch + column,
            device: self.device + row * self.device_pitch + column,
            width: (self.width - column).min(SLOT_SIZE as u64),
            height: (self.height - row).min(rows),
            ..*self
        };
        (piece, row * self.width + column)
    }

    /// Each run of host bytes: its bus address, its offset in the slot, and its length.
    pub fn runs(&self) -> impl Iterator<Item = (u64, usize, usize)> + use<> {
        let Self { host, host_pitch, width, height, .. } = *self;
        let (count, length) =
            if host_pitch == width { (1, width * height) } else { (height, width) };
        (0..count)
            .map(move |row| (host + row * host_pitch, (row * length) as usize, length as usize))
    }
}

/// Asks the host to write a piece into an inward slot, and then to send `FILLED`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Fill {
    /// What to write.
    pub piece: Transfer,
    /// Where, in the memory BAR.
    pub offset: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structures_are_the_size_of_cudas() {
        assert_eq!(
            [size_of::<Copy3d>(), size_of::<LaunchAttribute>(), size_of::<MemsetNode>()],
            [200, 72, 40]
        );
    }

    #[test]
    fn pieces_cover_a_copy_once_and_fit_a_slot() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let width = random.u64(1..1 << random.clone().u32(1..23));
            let height = random.u64(1..=((8 << 20) / width).min(2000));
            let (host_pitch, device_pitch) = (width + random.u64(..2), width + random.u64(..9));
            let whole = Transfer {
                host: 64,
                host_pitch,
                device: 1 << 40,
                device_pitch,
                width,
                height,
                flags: 0,
            };
            whole.spans().unwrap();
            let mut done = 0;
            for (piece, offset) in (0..whole.pieces()).map(|index| whole.piece(index)) {
                assert_eq!(offset, done);
                assert_eq!(piece.device, whole.device + done / width * device_pitch + done % width);
                for (host, at, length) in piece.runs() {
                    assert_eq!(host, 64 + done / width * host_pitch + done % width);
                    assert!(at as u64 == done - offset && at + length <= SLOT_SIZE);
                    done += length as u64;
                }
            }
            assert_eq!(done, width * height);
        }
    }

    #[test]
    fn impossible_copies_are_refused() {
        let good = Transfer {
            host_pitch: 8,
            device_pitch: 16,
            width: 8,
            height: 2,
            ..Transfer::default()
        };
        assert_eq!(good.spans(), Ok([16, 24]));
        for bad in [
            Transfer { width: 0, ..good },
            Transfer { height: 0, ..good },
            Transfer { width: 9, ..good },
            Transfer { height: u64::MAX, ..good },
            Transfer { device: u64::MAX - 8, ..good },
        ] {
            assert_eq!(bad.spans(), Err(Status::INVALID_VALUE), "{bad:?}");
        }
    }
}
