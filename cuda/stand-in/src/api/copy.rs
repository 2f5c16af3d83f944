//! The many ways to ask for a copy.

use dxpu_cuda_wire::layout::{Copy3d, Side};
use dxpu_cuda_wire::{Result, Status};

use super::device::device;
use super::registry::variable;
use super::transfer::When::{self, Blocking, On};
use super::transfer::{UNIFIED, transfer};
use crate::ffi::{In, unsupported};

const INVALID_PITCH: Status = Status(12);
const INVALID_DIRECTION: Status = Status(21);

/// `cudaMemcpyKind`.
const IN: u32 = 1;
const OUT: u32 = 2;
const ON_DEVICE: u32 = 3;
const DEFAULT: u32 = 4;

/// `cudaExtent`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Extent {
    pub(super) width: u64,
    pub(super) height: u64,
    pub(super) depth: u64,
}

/// One side of `CUDA_MEMCPY2D`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Side2d {
    x: u64,
    y: u64,
    memory: u32,
    host: u64,
    device: u64,
    array: u64,
    pitch: u64,
}

/// `CUDA_MEMCPY2D`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Copy2d {
    sides: [Side2d; 2],
    width: u64,
    height: u64,
}

/// One side of `cudaMemcpy3DParms`: an array, a position and a `cudaPitchedPtr`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RuntimeSide {
    array: u64,
    position: [u64; 3],
    address: u64,
    pitch: u64,
    width: u64,
    height: u64,
}

/// `cudaMemcpy3DParms`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RuntimeCopy {
    sides: [RuntimeSide; 2],
    extent: Extent,
    kind: u32,
}

/// What a `cudaMemcpyKind` says of the source's and the target's memory.
fn memories(kind: u32) -> Result<[u32; 2]> {
    let memory = |bit| if kind & bit == 0 { Side::HOST } else { Side::DEVICE };
    match kind {
        0..DEFAULT => Ok([memory(OUT), memory(IN)]),
        DEFAULT => Ok([UNIFIED; 2]),
        _ => Err(INVALID_DIRECTION),
    }
}

fn side(memory: u32, address: u64, pitch: u64) -> Side {
    Side { memory, host: address, device: address, pitch, ..Side::default() }
}

fn rows(
    to: u64,
    to_pitch: u64,
    from: u64,
    from_pitch: u64,
    width: u64,
    height: u64,
    kind: u32,
) -> Result<Copy3d> {
    let [source, target] = memories(kind)?;
    if width > to_pitch.min(from_pitch) {
        return Err(INVALID_PITCH);
    }
    Ok(Copy3d {
        from: side(source, from, from_pitch),
        to: side(target, to, to_pitch),
        width,
        height,
        depth: 1,
    })
}

pub(super) fn line(to: u64, from: u64, size: u64, kind: u32) -> Result<Copy3d> {
    rows(to, size, from, size, size, 1, kind)
}

fn copy(to: u64, from: u64, size: u64, kind: u32, when: When) -> Result {
    transfer(line(to, from, size, kind)?, when)
}

impl Copy2d {
    fn widen(self) -> Copy3d {
        let [from, to] = self.sides.map(|Side2d { x, y, memory, host, device, pitch, .. }| Side {
            x,
            y,
            memory,
            host,
            device,
            pitch,
            ..Side::default()
        });
        Copy3d { from, to, width: self.width, height: self.height, depth: 1 }
    }
}

impl RuntimeCopy {
    pub(super) fn to_driver(self) -> Result<Copy3d> {
        if self.sides.iter().any(|side| side.array != 0) {
            return unsupported("a copy to or from an array");
        }
        let memories = memories(self.kind)?;
        let [from, to] = [0, 1].map(|index| {
            let RuntimeSide { position: [x, y, z], address, pitch, height, .. } = self.sides[index];
            Side { x, y, z, height, ..side(memories[index], address, pitch) }
        });
        let Extent { width, height, depth } = self.extent;
        Ok(Copy3d { from, to, width, height, depth })
    }
}

/// The address of `size` bytes at `offset` in a `__device__` variable.
fn in_variable(symbol: u64, offset: u64, size: u64) -> Result<u64> {
    let [address, length] = variable(symbol)?;
    offset
        .checked_add(size)
        .filter(|&end| end <= length)
        .map(|_| address + offset)
        .ok_or(Status::INVALID_VALUE)
}

pub(super) fn to_symbol(
    symbol: u64,
    from: u64,
    size: u64,
    offset: u64,
    kind: u32,
) -> Result<Copy3d> {
    let to = in_variable(symbol, offset, size)?;
    if matches!(kind, IN | ON_DEVICE | DEFAULT) {
        line(to, from, size, kind)
    } else {
        Err(INVALID_DIRECTION)
    }
}

pub(super) fn from_symbol(
    to: u64,
    symbol: u64,
    size: u64,
    offset: u64,
    kind: u32,
) -> Result<Copy3d> {
    let from = in_variable(symbol, offset, size)?;
    if matches!(kind, OUT | ON_DEVICE | DEFAULT) {
        line(to, from, size, kind)
    } else {
        Err(INVALID_DIRECTION)
    }
}

/// It only fills in a structure, and headers call it before they make an array.
#[unsafe(no_mangle)]
extern "C" fn cudaCreateChannelDesc(x: i32, y: i32, z: i32, w: i32, kind: i32) -> Channels {
    Channels([x, y, z, w, kind])
}

/// `cudaChannelFormatDesc`.
#[repr(C)]
struct Channels([i32; 5]);

export!(
    #[with(_ptds)]
    fn cuMemcpy(to: u64, from: u64, size: u64) {
        copy(to, from, size, DEFAULT, Blocking)
    }

    #[with(_ptsz)]
    fn cuMemcpyAsync(to: u64, from: u64, size: u64, stream: u64) {
        copy(to, from, size, DEFAULT, On(stream))
    }

    #[with(_ptds)]
    fn cuMemcpyHtoD_v2(to: u64, from: u64, size: u64) {
        copy(to, from, size, IN, Blocking)
    }

    #[with(_ptsz)]
    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, size: u64, stream: u64) {
        copy(to, from, size, IN, On(stream))
    }

    #[with(_ptds)]
    fn cuMemcpyDtoH_v2(to: u64, from: u64, size: u64) {
        copy(to, from, size, OUT, Blocking)
    }

    #[with(_ptsz)]
    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, size: u64, stream: u64) {
        copy(to, from, size, OUT, On(stream))
    }

    #[with(_ptds)]
    fn cuMemcpyDtoD_v2(to: u64, from: u64, size: u64) {
        copy(to, from, size, ON_DEVICE, Blocking)
    }

    #[with(_ptsz)]
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: u64, stream: u64) {
        copy(to, from, size, ON_DEVICE, On(stream))
    }

    #[with(_ptds)]
    fn cuMemcpyPeer(to: u64, _to_context: u64, from: u64, _from_context: u64, size: u64) {
        copy(to, from, size, ON_DEVICE, Blocking)
    }

    #[with(_ptsz)]
    fn cuMemcpyPeerAsync(
        to: u64,
        _to_context: u64,
        from: u64,
        _from_context: u64,
        size: u64,
        stream: u64,
    ) {
        copy(to, from, size, ON_DEVICE, On(stream))
    }

    #[also(cuMemcpy2DUnaligned_v2)]
    #[with(_ptds)]
    fn cuMemcpy2D_v2(copy: In<'_, Copy2d>) {
        transfer(copy.get()?.widen(), Blocking)
    }

    #[with(_ptsz)]
    fn cuMemcpy2DAsync_v2(copy: In<'_, Copy2d>, stream: u64) {
        transfer(copy.get()?.widen(), On(stream))
    }

    #[with(_ptds)]
    fn cuMemcpy3D_v2(copy: In<'_, Copy3d>) {
        transfer(copy.get()?, Blocking)
    }

    #[with(_ptsz)]
    fn cuMemcpy3DAsync_v2(copy: In<'_, Copy3d>, stream: u64) {
        transfer(copy.get()?, On(stream))
    }

    #[with(_ptds)]
    fn cudaMemcpy(to: u64, from: u64, size: u64, kind: u32) {
        copy(to, from, size, kind, Blocking)
    }

    #[with(_ptsz)]
    fn cudaMemcpyAsync(to: u64, from: u64, size: u64, kind: u32, stream: u64) {
        copy(to, from, size, kind, On(stream))
    }

    fn cudaMemcpyPeer(to: u64, to_device: i32, from: u64, from_device: i32, size: u64) {
        cudaMemcpyPeerAsync(to, to_device, from, from_device, size, 0)
    }

    fn cudaMemcpyPeerAsync(
        to: u64,
        to_device: i32,
        from: u64,
        from_device: i32,
        size: u64,
        stream: u64,
    ) {
        device(to_device).and(device(from_device))?;
        copy(to, from, size, ON_DEVICE, On(stream))
    }

    #[with(_ptds)]
    fn cudaMemcpy2D(
        to: u64,
        to_pitch: u64,
        from: u64,
        from_pitch: u64,
        width: u64,
        height: u64,
        kind: u32,
    ) {
        transfer(rows(to, to_pitch, from, from_pitch, width, height, kind)?, Blocking)
    }

    #[with(_ptsz)]
    fn cudaMemcpy2DAsync(
        to: u64,
        to_pitch: u64,
        from: u64,
        from_pitch: u64,
        width: u64,
        height: u64,
        kind: u32,
        stream: u64,
    ) {
        transfer(rows(to, to_pitch, from, from_pitch, width, height, kind)?, On(stream))
    }

    #[with(_ptds)]
    fn cudaMemcpy3D(copy: In<'_, RuntimeCopy>) {
        transfer(copy.get()?.to_driver()?, Blocking)
    }

    #[with(_ptsz)]
    fn cudaMemcpy3DAsync(copy: In<'_, RuntimeCopy>, stream: u64) {
        transfer(copy.get()?.to_driver()?, On(stream))
    }

    #[with(_ptds)]
    fn cudaMemcpyToSymbol(symbol: u64, from: u64, size: u64, offset: u64, kind: u32) {
        transfer(to_symbol(symbol, from, size, offset, kind)?, Blocking)
    }

    #[with(_ptsz)]
    fn cudaMemcpyToSymbolAsync(
        symbol: u64,
        from: u64,
        size: u64,
        offset: u64,
        kind: u32,
        stream: u64,
    ) {
        transfer(to_symbol(symbol, from, size, offset, kind)?, On(stream))
    }

    #[with(_ptds)]
    fn cudaMemcpyFromSymbol(to: u64, symbol: u64, size: u64, offset: u64, kind: u32) {
        transfer(from_symbol(to, symbol, size, offset, kind)?, Blocking)
    }

    #[with(_ptsz)]
    fn cudaMemcpyFromSymbolAsync(
        to: u64,
        symbol: u64,
        size: u64,
        offset: u64,
        kind: u32,
        stream: u64,
    ) {
        transfer(from_symbol(to, symbol, size, offset, kind)?, On(stream))
    }
);
