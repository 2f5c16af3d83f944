//! Allocating device and pinned memory, and telling what a pointer points to.

use dxpu_cuda_wire::{Result, Status};
use dxpu_tlp::memory::Region;

use super::context::{cuCtxSynchronize, current};
use super::stream::any_capture;
use crate::ffi::{In, Out, unsupported, value};
use crate::session::state::{Owner, Pinned};
use crate::session::{local, session, state};

const ALREADY_REGISTERED: Status = Status(712);
const NOT_REGISTERED: Status = Status(713);
/// `CU_MEMHOSTREGISTER_IOMEMORY`.
const IO_MEMORY: u32 = 4;
/// All `CU_MEMHOSTALLOC_…` flags, and all `CU_MEMHOSTREGISTER_…` flags.
const ALLOC_FLAGS: u32 = 7;
const REGISTER_FLAGS: u32 = 15;

pub(super) fn allocated(out: Out<'_, u64>, address: u64, size: u64) -> Result {
    state()?.known.device.insert(address, size, Owner::Context(current()));
    out.set(address)
}

pub(super) fn forget(address: u64) -> Result {
    let removed =
        state()?.known.device.remove_if(address, |owner| matches!(owner, Owner::Context(_)));
    removed.map(drop).ok_or(Status::INVALID_VALUE)
}

/// Waits until nothing can reach this pinned memory any more, and frees it if it is ours.
fn unpin(start: u64, ours: bool, if_unknown: Status) -> Result {
    let session = session()?;
    session.check()?;
    if any_capture()? {
        return Err(Status::CAPTURE_UNSUPPORTED);
    }
    let fits = |pinned: &Pinned| pinned.memory.is_some() == ours;
    let known = session.state().pinned.around(start).is_some();
    let refusal = if known { Status::INVALID_VALUE } else { if_unknown };
    let (size, pinned) = session.state().pinned.remove_if(start, fits).ok_or(refusal)?;
    let result = cuCtxSynchronize();
    session.unmap(start..start + size);
    if result.and(call!(Ping())).is_err() {
        // A copy may still be mapped.
        std::mem::forget(pinned);
    }
    result
}

/// A `CUpointer_attribute` of an address: its value and size. `None` if CUDA does not know the address.
fn pointer_attribute(key: u32, address: u64) -> Result<Option<(u64, usize)>> {
    let state = local()?.state();
    let (range, on_device, context) =
        match (state.known.device.around(address), state.pinned.around(address)) {
            (Some((range, &Owner::Context(context))), _) => (range, true, context),
            (Some((range, _)), _) => (range, true, current()),
            (_, Some((range, _))) => (range, false, current()),
            _ => return Ok(None),
        };
    Ok(Some(match key {
        1 => (context, 8),
        2 => (if on_device { 2 } else { 1 }, 4),
        3 | 4 if on_device != (key == 3) => return Ok(None),
        3 | 4 => (address, 8),
        6 | 8 | 9 | 10 | 15 | 21 => (0, 4),
        14 => (0, 8),
        16 => (3, 4),
        11 | 19 => (range.start, 8),
        12 | 18 => (range.end - range.start, 8),
        13 => (1, 4),
        _ => return unsupported(&format!("pointer attribute {key}")),
    }))
}

/// `cudaPointerAttributes`, as far as CUDA 12 and 13 agree.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PointerAttributes {
    memory: u32,
    ordinal: i32,
    device: u64,
    host: u64,
}

export!(
    #[also(cudaMemGetInfo)]
    fn cuMemGetInfo_v2(free: Out<'_, u64>, total: Out<'_, u64>) {
        let [mut now, mut all] = [0u64; 2];
        call!(cuMemGetInfo_v2(&mut now, &mut all))?;
        free.offer(now);
        total.offer(all);
        Ok(())
    }

    fn cuMemAlloc_v2(out: Out<'_, u64>, size: u64) {
        allocated(out.needed()?, value(|address| call!(cuMemAlloc_v2(address, size)))?, size)
    }

    fn cudaMalloc(out: Out<'_, u64>, size: u64) {
        out.set(0)?;
        if size == 0 { session()?.check() } else { cuMemAlloc_v2(out, size) }
    }

    fn cuMemAllocPitch_v2(
        out: Out<'_, u64>,
        pitch: Out<'_, u64>,
        width: u64,
        height: u64,
        element: u32,
    ) {
        out.needed()?;
        let address =
            value(|address| call!(cuMemAllocPitch_v2(address, pitch, width, height, element)))?;
        allocated(out, address, pitch.get()?.saturating_mul(height))
    }

    fn cudaMallocPitch(out: Out<'_, u64>, pitch: Out<'_, u64>, width: u64, height: u64) {
        if width == 0 || height == 0 {
            return pitch.set(0).and(out.set(0));
        }
        cuMemAllocPitch_v2(out, pitch, width, height, 16)
    }

    /// Fills a `cudaPitchedPtr` for a `cudaExtent`.
    fn cudaMalloc3D(out: Out<'_, [u64; 4]>, extent: super::copy::Extent) {
        let [mut address, mut pitch] = [0; 2];
        let rows = extent.height.saturating_mul(extent.depth);
        out.needed()?;
        cudaMallocPitch((&mut address).into(), (&mut pitch).into(), extent.width, rows)?;
        out.set([address, pitch, extent.width, extent.height])
    }

    /// It waits for the GPU, as CUDA's does, since programs rely on that.
    #[also(cudaFree)]
    fn cuMemFree_v2(address: u64) {
        session()?.check()?;
        if address == 0 {
            return Ok(());
        }
        forget(address)?;
        // First, or the box would wait inside the driver, and other threads' calls behind it.
        let waited = if any_capture()? { Ok(()) } else { cuCtxSynchronize() };
        call!(cuMemFree_v2(address)).and(waited)
    }

    fn cuMemGetAddressRange_v2(base: Out<'_, u64>, size: Out<'_, u64>, address: u64) {
        let (range, _) = local()?
            .state()
            .known
            .device
            .around(address)
            .map(|(range, _)| (range, ()))
            .ok_or(Status::NOT_FOUND)?;
        base.offer(range.start);
        size.offer(range.end - range.start);
        Ok(())
    }

    /// The proxy reaches any memory of this process, so pinning only makes the pages present.
    #[also(cudaHostAlloc)]
    fn cuMemHostAlloc(out: Out<'_, u64>, size: u64, flags: u32) {
        session()?.check().and(out.set(0))?;
        if flags & !ALLOC_FLAGS != 0 {
            return Err(Status::INVALID_VALUE);
        }
        if size == 0 {
            return Ok(());
        }
        // SAFETY: sysconf has no preconditions.
        let ram =
            unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) };
        let memory = Region::bulk(size as usize)
            .ok()
            .filter(|_| size < ram as u64)
            .ok_or(Status::OUT_OF_MEMORY)?;
        (0..memory.len()).step_by(4096).for_each(|page| memory.fill(page, 1, 0));
        let start = memory.as_ptr() as u64;
        state()?.pinned.insert(start, size, Pinned { flags, memory: Some(memory) });
        out.set(start)
    }

    #[also(cudaMallocHost)]
    fn cuMemAllocHost_v2(out: Out<'_, u64>, size: u64) {
        cuMemHostAlloc(out, size, 0)
    }

    #[also(cudaFreeHost)]
    fn cuMemFreeHost(start: u64) {
        if start == 0 { session()?.check() } else { unpin(start, true, Status::INVALID_VALUE) }
    }

    #[also(cudaHostRegister, cuMemHostRegister)]
    fn cuMemHostRegister_v2(start: u64, size: u64, flags: u32) {
        let end = start
            .checked_add(size)
            .filter(|_| start != 0 && size != 0 && flags & !REGISTER_FLAGS == 0)
            .ok_or(Status::INVALID_VALUE)?;
        if flags & IO_MEMORY != 0 {
            return unsupported("registering another device's memory");
        }
        let page = start & !4095;
        // SAFETY: an asynchronous msync changes nothing; it fails if any page is not mapped.
        if unsafe { libc::msync(page as _, (end - page) as usize, libc::MS_ASYNC) } != 0 {
            return Err(Status::INVALID_VALUE);
        }
        let mut state = state()?;
        if state.pinned.around(start).is_some_and(|(_, pinned)| pinned.memory.is_some()) {
            return Err(Status::INVALID_VALUE);
        }
        if state.pinned.overlaps(start..end) {
            return Err(ALREADY_REGISTERED);
        }
        state.pinned.insert(start, size, Pinned { flags, memory: None });
        Ok(())
    }

    #[also(cudaHostUnregister)]
    fn cuMemHostUnregister(start: u64) {
        unpin(start, false, NOT_REGISTERED)
    }

    #[also(cudaHostGetFlags)]
    fn cuMemHostGetFlags(flags: Out<'_, u32>, address: u64) {
        flags.set(local()?.state().pinned.around(address).ok_or(Status::INVALID_VALUE)?.1.flags)
    }

    fn cuPointerGetAttribute(out: Out<'_, u8>, key: u32, address: u64) {
        let (value, size) = pointer_attribute(key, address)?.ok_or(Status::INVALID_VALUE)?;
        out.set_all(&value.to_le_bytes()[..size])
    }

    /// Unlike the above, it gives zeros for an address that it does not know.
    fn cuPointerGetAttributes(count: u32, keys: In<'_, u32>, outs: In<'_, u64>, address: u64) {
        for (&key, &out) in keys.slice(count as usize)?.iter().zip(outs.slice(count as usize)?) {
            let unknown =
                (0, if matches!(key, 1 | 3 | 4 | 11 | 12 | 14 | 18 | 19) { 8 } else { 4 });
            let (value, size) = pointer_attribute(key, address)?.unwrap_or(unknown);
            Out::at(out).set_all(&value.to_le_bytes()[..size])?;
        }
        Ok(())
    }

    fn cudaPointerGetAttributes(out: Out<'_, PointerAttributes>, address: u64) {
        let memory = pointer_attribute(2, address)?.map_or(0, |(memory, _)| memory as u32);
        let (device, host) = if memory == 2 { (address, 0) } else { (0, address) };
        // -2 is `cudaInvalidDeviceId`.
        out.set(PointerAttributes {
            memory,
            ordinal: if memory == 0 { -2 } else { 0 },
            device,
            host,
        })
    }
);
