//! Stream-ordered memory, and its pools.

use dxpu_cuda_wire::{Result, Status};

use super::device::device;
use super::memory::{allocated, forget};
use super::stream;
use crate::ffi::{In, Out, unsupported, value};
use crate::session::state;

/// The start of `CUmemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Properties {
    /// The kind of memory, how it may be exported, and the kind of place that it is in.
    kinds: [u32; 3],
    ordinal: i32,
    security: u64,
    limit: u64,
}

fn allocate(out: Out<'_, u64>, size: u64, ask: impl FnOnce(Out<'_, u64>) -> Result) -> Result {
    out.set(0)?;
    if size == 0 { Ok(()) } else { allocated(out, value(ask)?, size) }
}

export!(
    #[also(cudaMallocAsync)]
    #[with(_ptsz)]
    fn cuMemAllocAsync(out: Out<'_, u64>, size: u64, stream: u64) {
        allocate(out, size, |address| call!(cuMemAllocAsync(address, size, stream)))
    }

    #[also(cudaMallocFromPoolAsync)]
    #[with(_ptsz)]
    fn cuMemAllocFromPoolAsync(out: Out<'_, u64>, size: u64, pool: u64, stream: u64) {
        allocate(out, size, |address| call!(cuMemAllocFromPoolAsync(address, size, pool, stream)))
    }

    #[also(cudaFreeAsync)]
    #[with(_ptsz)]
    fn cuMemFreeAsync(address: u64, stream: u64) {
        stream::check(stream)?;
        if address == 0 {
            return Ok(());
        }
        forget(address).and_then(|()| call!(cuMemFreeAsync(address, stream)))
    }

    #[also(cudaDeviceGetDefaultMemPool)]
    fn cuDeviceGetDefaultMemPool(out: Out<'_, u64>, ordinal: i32) {
        device(ordinal)?;
        if state()?.known.default_pool == 0 {
            let pool = value(|pool| call!(cuDeviceGetDefaultMemPool(pool, ordinal)))?;
            state()?.known.default_pool = pool;
        }
        out.set(state()?.known.default_pool)
    }

    #[also(cudaDeviceGetMemPool)]
    fn cuDeviceGetMemPool(out: Out<'_, u64>, ordinal: i32) {
        let current = device(ordinal).and_then(|_| Ok(state()?.known.current_pool))?;
        if current == 0 { cuDeviceGetDefaultMemPool(out, ordinal) } else { out.set(current) }
    }

    #[also(cudaDeviceSetMemPool)]
    fn cuDeviceSetMemPool(ordinal: i32, pool: u64) {
        call!(cuDeviceSetMemPool(ordinal, pool))?;
        state()?.known.current_pool = pool;
        Ok(())
    }

    #[also(cudaMemPoolCreate)]
    fn cuMemPoolCreate(out: Out<'_, u64>, properties: In<'_, Properties>) {
        match properties.get()? {
            Properties { kinds: [1, 0, 1], ordinal, limit, .. } => {
                call!(CreatePool(out, ordinal, limit))
            }
            Properties { kinds: [0, _, _] | [_, _, 0], .. } => Err(Status::INVALID_VALUE),
            _ => unsupported("a pool of host, managed or exported memory"),
        }
    }

    #[also(cudaMemPoolDestroy)]
    fn cuMemPoolDestroy(pool: u64) {
        call!(cuMemPoolDestroy(pool))?;
        let current = &mut state()?.known.current_pool;
        if *current == pool {
            *current = 0;
        }
        Ok(())
    }

    #[also(cudaMemPoolSetAttribute)]
    fn cuMemPoolSetAttribute(pool: u64, key: u32, value: In<'_, u8>) {
        call!(cuMemPoolSetAttribute(pool, key, value))
    }

    #[also(cudaMemPoolGetAttribute)]
    fn cuMemPoolGetAttribute(pool: u64, key: u32, value: Out<'_, u8>) {
        call!(cuMemPoolGetAttribute(pool, key, value))
    }

    #[also(cudaMemPoolTrimTo)]
    fn cuMemPoolTrimTo(pool: u64, keep: u64) {
        call!(cuMemPoolTrimTo(pool, keep))
    }
);
