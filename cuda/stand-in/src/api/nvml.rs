//! Enough of NVML to count and describe the device, and to read its gauges.

use std::ffi::{CStr, c_char};

use dxpu_cuda_wire::calls::Gauge;
use dxpu_cuda_wire::layout::{Device, uuid_text};
use dxpu_cuda_wire::{Result, Status};

use super::device::{attribute, cuDeviceGetByPCIBusId, cuDriverGetVersion, device, name};
use super::memory::cuMemGetInfo_v2;
use crate::ffi::{Out, Text, value};

const HANDLE: u64 = 0x0b00_0000_0000_0000;
/// `NVML_ERROR_NOT_FOUND`.
const NOT_FOUND: u32 = 6;

fn described(handle: u64) -> Result<&'static Device> {
    if handle == HANDLE { device(0) } else { Err(Status::INVALID_VALUE) }
}

/// `nvmlMemory_t`: total, free and used.
fn memory(handle: u64) -> Result<[u64; 3]> {
    let (total, mut free) = (described(handle)?.memory, 0);
    cuMemGetInfo_v2((&mut free).into(), Out::NULL)?;
    Ok([total, free, total.saturating_sub(free)])
}

fn read(handle: u64, gauge: Gauge, which: u32) -> Result<[u32; Gauge::SIZE / 4]> {
    let mut reading = [0; _];
    described(handle)?;
    call!(ReadGauge(0, gauge as u32, which, &mut reading))?;
    Ok(reading)
}

export!(
    /// Programs use NVML to count GPUs before they fork, so neither this nor counting takes the GPU.
    #[also(nvmlInit, nvmlInitWithFlags, nvmlShutdown)]
    fn nvmlInit_v2() {
        Ok(())
    }

    #[also(nvmlDeviceGetCount)]
    fn nvmlDeviceGetCount_v2(count: Out<'_, u32>) {
        count.set(1)
    }

    #[also(nvmlDeviceGetHandleByIndex)]
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out<'_, u64>) {
        if index == 0 { out.set(HANDLE) } else { Err(Status::INVALID_VALUE) }
    }

    #[also(nvmlDeviceGetHandleByPciBusId)]
    fn nvmlDeviceGetHandleByPciBusId_v2(bus_id: Text<'_>, out: Out<'_, u64>) {
        value(|found| cuDeviceGetByPCIBusId(found, bus_id)).and_then(|_| out.set(HANDLE))
    }

    fn nvmlDeviceGetHandleByUUID(uuid: Text<'_>, out: Out<'_, u64>) {
        if uuid.text()?.to_bytes() != uuid_text(device(0)?.uuid).as_bytes() {
            return Err(Status::from_library(NOT_FOUND));
        }
        out.set(HANDLE)
    }

    fn nvmlDeviceGetIndex(handle: u64, index: Out<'_, u32>) {
        described(handle).and_then(|_| index.set(0))
    }

    fn nvmlDeviceGetName(handle: u64, out: Out<'_, u8>, room: u32) {
        out.set_text(name(described(handle)?), room as usize)
    }

    fn nvmlDeviceGetUUID(handle: u64, out: Out<'_, u8>, room: u32) {
        out.set_text(uuid_text(described(handle)?.uuid).as_bytes(), room as usize)
    }

    fn nvmlDeviceGetCudaComputeCapability(handle: u64, major: Out<'_, i32>, minor: Out<'_, i32>) {
        let device = described(handle)?;
        major.set(attribute(device, 75)?).and(minor.set(attribute(device, 76)?))
    }

    fn nvmlDeviceGetMemoryInfo(handle: u64, out: Out<'_, [u64; 3]>) {
        out.set(memory(handle)?)
    }

    /// `nvmlMemory_v2_t` starts with its version, and has reserved memory after the total.
    fn nvmlDeviceGetMemoryInfo_v2(handle: u64, out: Out<'_, [u64; 5]>) {
        let [total, free, used] = memory(handle)?;
        out.set([out.get()?[0], total, 0, free, used])
    }

    fn nvmlDeviceGetUtilizationRates(handle: u64, rates: Out<'_, u32>) {
        rates.set_all(&read(handle, Gauge::Utilization, 0)?[..2])
    }

    fn nvmlDeviceGetTemperature(handle: u64, sensor: u32, degrees: Out<'_, u32>) {
        degrees.set(read(handle, Gauge::Temperature, sensor)?[0])
    }

    fn nvmlDeviceGetPowerUsage(handle: u64, milliwatts: Out<'_, u32>) {
        milliwatts.set(read(handle, Gauge::Power, 0)?[0])
    }

    fn nvmlDeviceGetClockInfo(handle: u64, clock: u32, megahertz: Out<'_, u32>) {
        megahertz.set(read(handle, Gauge::Clock, clock)?[0])
    }

    fn nvmlSystemGetDriverVersion(out: Out<'_, u8>, room: u32) {
        let reading = read(HANDLE, Gauge::DriverVersion, 0)?;
        let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(&reading));
        out.set_text(text.map_err(|_| Status::UNKNOWN)?.to_bytes(), room as usize)
    }

    /// The box's processes mean nothing on this host.
    #[also(nvmlDeviceGetComputeRunningProcesses_v2, nvmlDeviceGetComputeRunningProcesses_v3)]
    fn nvmlDeviceGetComputeRunningProcesses(handle: u64, count: Out<'_, u32>) {
        described(handle).and_then(|_| count.set(0))
    }

    #[also(nvmlSystemGetCudaDriverVersion)]
    fn nvmlSystemGetCudaDriverVersion_v2(version: Out<'_, i32>) {
        cuDriverGetVersion(version)
    }
);

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    let text = match code {
        0 => c"Success",
        2 => c"Invalid Argument",
        3 => c"Not Supported",
        NOT_FOUND => c"Not Found",
        9 => c"Driver Not Loaded",
        15 => c"GPU is lost",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}
