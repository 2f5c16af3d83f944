//! A word that the GPU writes at the end of a stream. Polling it ends a wait 2 µs sooner than asking
//! the driver does, but does none of the chores that the driver's own wait would.

use std::sync::atomic::Ordering;

use dxpu_cuda_wire::{Result, Status};
use dxpu_tlp::memory::Region;

use super::copies::MAPPED;
use super::driver::{Driver, cu};

pub(super) struct Landmark {
    page: Region,
    on_gpu: u64,
    value: u32,
}

impl Landmark {
    /// It must not outlast the context.
    pub(super) fn new(driver: &Driver) -> Result<Self> {
        let (page, mut on_gpu) = (Region::lazy(4096).map_err(|_| Status::OUT_OF_MEMORY)?, 0u64);
        cu!(driver, cuMemHostRegister_v2(page.as_ptr(), page.len(), MAPPED))?;
        cu!(driver, cuMemHostGetDevicePointer_v2(&raw mut on_gpu, page.as_ptr(), 0))?;
        Ok(Self { page, on_gpu, value: 0 })
    }

    /// Puts it behind the work that `stream` has. The last one must have been reached.
    pub(super) fn place(&mut self, driver: &Driver, stream: u64) -> Result {
        let value = self.value.wrapping_add(1);
        cu!(driver, cuStreamWriteValue32_v2(stream, self.on_gpu, value, 0))?;
        self.value = value;
        Ok(())
    }

    /// After a fault it never is.
    pub(super) fn is_reached(&self) -> bool {
        self.page.atomic_u32(0).load(Ordering::Acquire) == self.value
    }
}
