//! Filling memory. As in CUDA, only the blocking calls wait, and only for pinned memory.

use dxpu_cuda_wire::{Result, Status};

use super::copy::Extent;
use super::stream;
use super::transfer::{When, mode_for};
use crate::session::state;

/// Sets `height` rows of `width` elements of `size` bytes.
fn set(to: u64, pitch: u64, value: u32, size: u64, width: u64, height: u64, when: When) -> Result {
    let stream = if let When::On(stream) = when { stream } else { 0 };
    if width == 0 || height == 0 {
        return Ok(());
    }
    let bytes = width.saturating_mul(size);
    if !to.is_multiple_of(size) || (height > 1 && pitch < bytes) {
        return Err(Status::INVALID_VALUE);
    }
    if state()?.pinned.holds(to, pitch.saturating_mul(height - 1).saturating_add(bytes)) {
        return set_pinned(to, pitch, value, size, width, height, when);
    }
    let mode = mode_for(to, pitch, bytes, height)?;
    let reply = match (size, height) {
        (1, 1) => exchange!(mode, cuMemsetD8Async(to, value, width, stream)),
        (2, 1) => exchange!(mode, cuMemsetD16Async(to, value, width, stream)),
        (_, 1) => exchange!(mode, cuMemsetD32Async(to, value, width, stream)),
        (1, _) => exchange!(mode, cuMemsetD2D8Async(to, pitch, value, width, height, stream)),
        (2, _) => exchange!(mode, cuMemsetD2D16Async(to, pitch, value, width, height, stream)),
        _ => exchange!(mode, cuMemsetD2D32Async(to, pitch, value, width, height, stream)),
    };
    reply.result
}

fn set_pinned(
    to: u64,
    pitch: u64,
    value: u32,
    size: u64,
    width: u64,
    height: u64,
    when: When,
) -> Result {
    let value = value.to_le_bytes();
    let run = move || {
        for row in 0..height {
            // SAFETY: inside the program's pinned memory, which it has asked us to set.
            let row = unsafe {
                std::slice::from_raw_parts_mut(
                    (to + row * pitch) as *mut u8,
                    (width * size) as usize,
                )
            };
            row.chunks_mut(size as usize)
                .for_each(|element| element.copy_from_slice(&value[..element.len()]));
        }
    };
    match when {
        When::Blocking => stream::run_in_turn(0, run),
        When::On(stream) => stream::run_on(stream, run),
    }
}

/// `cudaPitchedPtr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Pitched {
    address: u64,
    pitch: u64,
    width: u64,
    height: u64,
}

fn set_slices(to: Pitched, value: u32, extent: Extent, when: When) -> Result {
    let Extent { width, height, depth } = extent;
    if depth <= 1 || height == to.height || width == 0 || height == 0 {
        return set(to.address, to.pitch, value, 1, width, height.saturating_mul(depth), when);
    }
    let slice = to.pitch.checked_mul(to.height).filter(|_| height < to.height);
    (0..depth).try_for_each(|z| {
        let start = slice.and_then(|slice| slice.checked_mul(z)?.checked_add(to.address));
        set(start.ok_or(Status::INVALID_VALUE)?, to.pitch, value, 1, width, height, when)
    })
}

export!(
    #[with(_ptds)]
    fn cudaMemset3D(to: Pitched, value: u32, extent: Extent) {
        set_slices(to, value, extent, When::Blocking)
    }

    #[with(_ptsz)]
    fn cudaMemset3DAsync(to: Pitched, value: u32, extent: Extent, stream: u64) {
        set_slices(to, value, extent, When::On(stream))
    }
);

/// Exports the four functions for one size of element.
macro_rules! memsets {
    ($size:literal: $line:ident $line_async:ident $rows:ident $rows_async:ident) => {
        export!(
            #[with(_ptds)]
            fn $line(to: u64, value: u32, count: u64) {
                set(to, 0, value, $size, count, 1, When::Blocking)
            }

            #[with(_ptsz)]
            fn $line_async(to: u64, value: u32, count: u64, stream: u64) {
                set(to, 0, value, $size, count, 1, When::On(stream))
            }

            #[with(_ptds)]
            fn $rows(to: u64, pitch: u64, value: u32, width: u64, height: u64) {
                set(to, pitch, value, $size, width, height, When::Blocking)
            }

            #[with(_ptsz)]
            fn $rows_async(to: u64, pitch: u64, value: u32, width: u64, height: u64, stream: u64) {
                set(to, pitch, value, $size, width, height, When::On(stream))
            }
        );
    };
}

memsets!(1: cudaMemset cudaMemsetAsync cudaMemset2D cudaMemset2DAsync);
memsets!(1: cuMemsetD8_v2 cuMemsetD8Async cuMemsetD2D8_v2 cuMemsetD2D8Async);
memsets!(2: cuMemsetD16_v2 cuMemsetD16Async cuMemsetD2D16_v2 cuMemsetD2D16Async);
memsets!(4: cuMemsetD32_v2 cuMemsetD32Async cuMemsetD2D32_v2 cuMemsetD2D32Async);
