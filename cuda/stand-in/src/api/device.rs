//! The one device that a program sees.

use std::ffi::CStr;

use dxpu_cuda_wire::layout::Device;
use dxpu_cuda_wire::{Result, Status};

use super::lookup::{caller_is_compiler, caller_runtime};
use crate::ffi::{In, Out, Text};
use crate::session::{existing, is_promised, local, session};

/// The attributes that read 0 whatever the GPU can do, because they need the host's memory to be
/// on the GPU's own bus, or calls that are absent: mapped, managed and pageable memory, virtual
/// memory management, sharing with other processes and devices, and stream memory operations.
const WITHHELD: [usize; 33] = [
    19, 83, 86, 88, 89, 91, 92, 93, 94, 98, 100, 101, 102, 103, 107, 110, 112, 114, 116, 119, 121,
    122, 123, 124, 125, 128, 132, 141, 142, 143, 144, 145, 146,
];

/// The newest API that these libraries implement.
pub(super) const API_VERSION: i32 = 13000;

pub(super) fn device(ordinal: i32) -> Result<&'static Device> {
    let device = &local()?.device;
    if ordinal == 0 { Ok(device) } else { Err(Status::INVALID_DEVICE) }
}

pub(super) fn attribute(device: &Device, key: usize) -> Result<i32> {
    let known = device.attributes.get(key).filter(|value| **value != Device::NO_ATTRIBUTE);
    Ok(known.ok_or(Status::INVALID_VALUE)? * i32::from(!WITHHELD.contains(&key)))
}

pub(super) fn name(device: &Device) -> &[u8] {
    CStr::from_bytes_until_nul(&device.name).unwrap_or_default().to_bytes()
}

/// Where the GPU is in the box, as `domain:bus:device.function`.
pub(super) fn bus_id(device: &Device) -> Result<String> {
    let [domain, bus, slot] = [50, 33, 34].map(|key| attribute(device, key));
    Ok(format!("{:04X}:{:02X}:{:02X}.0", domain?, bus?, slot?))
}

export!(
    fn cuInit(flags: u32) {
        // A helper process that only compiles must not take the GPU from its parent.
        if existing().is_none() && caller_is_compiler() {
            return Err(Status::NO_DEVICE);
        }
        if flags == 0 { session().map(drop) } else { Err(Status::INVALID_VALUE) }
    }

    /// The box's, but no later than the API that is here, so that callers ask for nothing newer.
    #[also(cudaDriverGetVersion)]
    fn cuDriverGetVersion(version: Out<'_, i32>) {
        // NVRTC asks this in programs that may never use the GPU, so it does not take one.
        let opened = existing().map(|session| session.device.driver_version);
        version.set(opened.unwrap_or(API_VERSION).min(API_VERSION))
    }

    fn cudaRuntimeGetVersion(version: Out<'_, i32>) {
        version.set(if caller_runtime() == 12 { 12080 } else { API_VERSION })
    }

    /// Launchers count GPUs and then start the process that uses one, so counting does not take it.
    #[also(cudaGetDeviceCount)]
    fn cuDeviceGetCount(count: Out<'_, i32>) {
        count.set(0)?;
        if !is_promised() {
            local()?;
        }
        count.set(1)
    }

    fn cuDeviceGet(out: Out<'_, i32>, ordinal: i32) {
        device(ordinal).and_then(|_| out.set(0))
    }

    fn cudaChooseDevice(out: Out<'_, i32>, _wanted: u64) {
        cuDeviceGet(out, 0)
    }

    fn cudaSetValidDevices(ordinals: In<'_, i32>, count: u32) {
        ordinals.slice(count as usize)?.iter().try_for_each(|&ordinal| device(ordinal).map(drop))
    }

    fn cuDeviceGetName(out: Out<'_, u8>, room: i32, ordinal: i32) {
        out.set_text(name(device(ordinal)?), room.max(0) as usize)
    }

    #[also(cuDeviceGetUuid)]
    fn cuDeviceGetUuid_v2(uuid: Out<'_, [u8; 16]>, ordinal: i32) {
        uuid.set(device(ordinal)?.uuid)
    }

    fn cuDeviceTotalMem_v2(bytes: Out<'_, u64>, ordinal: i32) {
        bytes.set(device(ordinal)?.memory)
    }

    #[also(cudaDeviceGetAttribute)]
    fn cuDeviceGetAttribute(out: Out<'_, i32>, key: u32, ordinal: i32) {
        out.set(attribute(device(ordinal)?, key as usize)?)
    }

    fn cuDeviceComputeCapability(major: Out<'_, i32>, minor: Out<'_, i32>, ordinal: i32) {
        cuDeviceGetAttribute(major, 75, ordinal).and(cuDeviceGetAttribute(minor, 76, ordinal))
    }

    #[also(cudaDeviceGetPCIBusId)]
    fn cuDeviceGetPCIBusId(out: Out<'_, u8>, room: i32, ordinal: i32) {
        out.set_text(bus_id(device(ordinal)?)?.as_bytes(), room.max(0) as usize)
    }

    #[also(cudaDeviceGetByPCIBusId)]
    fn cuDeviceGetByPCIBusId(out: Out<'_, i32>, wanted: Text<'_>) {
        let (ours, wanted) = (bus_id(device(0)?)?, wanted.text()?.to_string_lossy().to_uppercase());
        // The domain and the function may be left out.
        let found = wanted.contains(':') && (ours.contains(&wanted) || wanted.ends_with(&ours));
        if found { out.set(0) } else { Err(Status::INVALID_DEVICE) }
    }

    #[also(cudaDeviceCanAccessPeer)]
    fn cuDeviceCanAccessPeer(can: Out<'_, i32>, ordinal: i32, peer: i32) {
        device(ordinal).and(device(peer)).and_then(|_| can.set(0))
    }

    #[also(cudaDeviceGetStreamPriorityRange)]
    fn cuCtxGetStreamPriorityRange(least: Out<'_, i32>, greatest: Out<'_, i32>) {
        let priorities = device(0)?.priorities;
        least.offer(priorities[0]);
        greatest.offer(priorities[1]);
        Ok(())
    }

    #[also(cudaProfilerStart)]
    fn cuProfilerStart() {
        call!(cuProfilerStart())
    }

    #[also(cudaProfilerStop)]
    fn cuProfilerStop() {
        call!(cuProfilerStop())
    }
);
