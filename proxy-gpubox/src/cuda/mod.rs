//! The executor of CUDA commands, on a real GPU or on CPU memory.
//!
//! A driver call can block for seconds, and the link must not. So the path's data thread
//! ([`executor`], [`mover`]) only moves bytes, and hands each call to a [`worker`] thread, which
//! alone talks to the driver. A copy needs both; [`staging`] says how they keep in step.

mod console;
mod copies;
mod cpu;
mod driver;
mod executor;
mod gauges;
mod graphs;
mod hooks;
mod kept;
mod kernels;
mod landmark;
mod mail;
mod maths;
mod mover;
mod renewal;
mod session;
mod staging;
#[cfg(test)]
mod tests;
mod timing;
mod waits;
mod worker;

use std::ffi::CStr;
use std::io;

use dxpu_accel::Executor;
use dxpu_cuda_wire::Status;

use self::driver::{Driver, cu};

/// A list of folders, separated by colons, in which the box looks first for cuBLAS and cuDNN.
pub const LIBRARY_PATH: &str = "DXPU_CUDA_LIBRARY_PATH";

/// What runs the commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processor {
    /// Memory, copies, streams and events, but no kernels.
    Cpu,
    /// The GPU that NVIDIA's driver gives this number.
    Cuda(u32),
}

/// A GPU in this machine.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// For [`Processor::Cuda`].
    pub ordinal: u32,
    /// Such as `NVIDIA H200`.
    pub model: String,
    /// In bytes.
    pub memory: u64,
    /// As `nvidia-smi` writes it.
    pub uuid: String,
}

/// Why no GPU can be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum Error {
    #[error("cannot load {name}: {cause}")]
    Load { name: &'static str, cause: String },
    #[error("{0} is dxpu's stand-in, not NVIDIA's: a box cannot run under `dxpu run`")]
    StandIn(&'static str),
    #[error("NVIDIA's driver supports CUDA {}.{}; the box needs 12.4 or later", .0 / 1000, .0 % 1000 / 10)]
    Old(i32),
    #[error("NVIDIA's driver finds no GPU")]
    NoGpu,
    #[error("the driver failed with {0}")]
    Driver(#[from] Status),
}

/// The GPUs that NVIDIA's driver finds. Takes no memory on any of them.
pub fn discover() -> Result<Vec<Gpu>, Error> {
    let (driver, mut count) = (Driver::nvidia()?, 0u32);
    cu!(driver, cuDeviceGetCount(&raw mut count))?;
    let describe = |ordinal| {
        let device = driver.describe(ordinal)?;
        let model = CStr::from_bytes_until_nul(&device.name).unwrap_or_default().to_string_lossy();
        let uuid = dxpu_cuda_wire::layout::uuid_text(device.uuid);
        Ok(Gpu { ordinal, model: model.into_owned(), memory: device.memory, uuid })
    };
    (0..count).map(describe).collect()
}

/// An executor with `bar_bytes` behind its memory BAR, of which CUDA's copies need 16 MiB. It
/// leaves the processor alone until a host opens a session.
pub fn executor(processor: Processor, bar_bytes: u64) -> io::Result<Box<dyn Executor>> {
    Ok(Box::new(executor::CudaExecutor::new(processor, bar_bytes)?))
}
