//! The part of the driver's API that needs no GPU: memory, copies, streams, events, and graphs of
//! those. The rest of the executor cannot tell it from NVIDIA's, so tests without a GPU cover it.

mod engine;
mod memory;
mod streams;

use std::collections::HashMap;
use std::sync::Arc;

use dxpu_cuda_wire::layout::{Copy3d, MemsetNode, Side};
use dxpu_cuda_wire::{Result, Status};
use dxpu_tlp::memory::Region;

use self::engine::{Function, Rows, UserObject, Work};
use self::memory::{Ranges, capacity};
use self::streams::Streams;

const NAME: &[u8; 18] = b"dxpu CPU executor\0";
const VERSION: i32 = 13000;
/// The device attributes that are not 0: launch limits, warp size, pitch and alignment, copy
/// engines, unified addressing and registered memory.
const ATTRIBUTES: [(u64, i32); 16] = [
    (1, 1024),
    (2, 1024),
    (3, 1024),
    (4, 64),
    (5, i32::MAX),
    (6, 65535),
    (7, 65535),
    (8, 48 << 10),
    (10, 32),
    (11, i32::MAX),
    (14, 512),
    (15, 1),
    (16, 1),
    (40, 1),
    (41, 1),
    (99, 1),
];
const LAST_ATTRIBUTE: u64 = 147;
/// Each slice of a copy is a piece of work, and takes memory until it is done.
const MAX_DEPTH: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Cpu {
    device: Ranges,
    pinned: Ranges,
    allocated: u64,
    streams: Streams,
    /// Graphs and their instances, as work in the order in which it was added.
    graphs: HashMap<u64, Vec<Work>>,
    /// Those that no graph has yet.
    objects: HashMap<u64, UserObject>,
    last_handle: u64,
}

/// # Safety
/// `to` must be writable.
unsafe fn put<T>(to: u64, value: T) -> Result {
    // SAFETY: the caller's.
    unsafe { (to as *mut T).write_unaligned(value) };
    Ok(())
}

impl Cpu {
    /// # Safety
    /// `arguments` must be valid for the driver's function of this name, device addresses apart.
    pub(super) unsafe fn call(&mut self, name: &str, arguments: &[u64]) -> Result {
        // SAFETY: the pointers below are the ones that the caller vouches for.
        unsafe {
            match (name, arguments) {
                ("cuDriverGetVersion", &[out]) => put(out, VERSION),
                ("cuDeviceGetName", &[out, ..]) => put(out, *NAME),
                ("cuDeviceGetUuid_v2", &[out, _]) => put(out, [0u8; 16]),
                ("cuDeviceTotalMem_v2", &[out, _]) => put(out, capacity()),
                ("cuDeviceGetAttribute", &[out, key @ 1..=LAST_ATTRIBUTE, _]) => put(
                    out,
                    ATTRIBUTES.iter().find(|(known, _)| *known == key).map_or(0, |found| found.1),
                ),
                ("cuCtxGetStreamPriorityRange", &[least, greatest]) => {
                    put(least, 0).and(put(greatest, 0))
                }
                ("cuDevicePrimaryCtxRetain", &[out, _]) => put(out, self.fresh()),
                ("cuDevicePrimaryCtxReset_v2", _) => {
                    *self = Self::default();
                    Ok(())
                }
                (
                    "cuDevicePrimaryCtxSetFlags_v2"
                    | "cuDevicePrimaryCtxRelease_v2"
                    | "cuCtxSetCurrent",
                    _,
                ) => Ok(()),

                ("cuMemGetInfo_v2", &[free, total]) => {
                    put(free, capacity() - self.allocated).and(put(total, capacity()))
                }
                ("cuMemAlloc_v2" | "cuMemAllocAsync", &[out, size, ..]) => {
                    put(out, self.allocate(size)?)
                }
                ("cuMemAllocPitch_v2", &[out, pitch_out, width, height, _]) => {
                    let pitch = width.checked_next_multiple_of(512).ok_or(Status::INVALID_VALUE)?;
                    put(out, self.allocate(pitch.saturating_mul(height))?)
                        .and(put(pitch_out, pitch))
                }
                // Queued work keeps its memory alive.
                ("cuMemFree_v2" | "cuMemFreeAsync", &[address, ..]) => {
                    self.device.remove(address).map(|size| self.allocated -= size)
                }
                ("cuMemGetAddressRange_v2", &[base, size, address]) => {
                    let memory = self.device.around(address)?;
                    put(base, memory.as_ptr()).and(put(size, memory.len()))
                }
                ("cuMemHostRegister_v2", &[start, size, _]) => {
                    self.pinned.adopt(start, size);
                    Ok(())
                }
                ("cuMemHostGetDevicePointer_v2", &[out, host, _]) => put(out, host),

                // A module is taken so that the refusal comes where it makes sense: at the launch.
                ("cuModuleLoadDataEx" | "cuModuleGetFunction", &[out, ..]) => {
                    put(out, self.fresh())
                }
                ("cuModuleUnload", _) => Ok(()),
                ("cuFuncGetAttribute", &[out, ..]) => put(out, 0),
                ("cuFuncGetParamInfo", _) => Err(Status::INVALID_VALUE),

                ("cuStreamCreateWithPriority", &[out, flags, _]) => {
                    let stream = self.fresh();
                    self.streams.stream(stream).flags = flags as u32;
                    put(out, stream)
                }
                ("cuStreamGetFlags", &[stream, out]) => put(out, self.streams.stream(stream).flags),
                ("cuStreamGetPriority", &[_, out]) => put(out, 0),
                ("cuStreamGetId", &[stream, out]) => put(out, stream),
                ("cuStreamIsCapturing", &[stream, out]) => {
                    put(out, u32::from(self.streams.stream(stream).capture.is_some()))
                }
                // Only for the box's own use: the graph is the stream that began the capture.
                ("cuStreamGetCaptureInfo_v2", &[stream, _, 0, graph, ..]) => {
                    put(graph, self.streams.stream(stream).capture.ok_or(Status::ILLEGAL_STATE)?)
                }
                ("cuUserObjectCreate", &[out, data, destructor, ..]) => {
                    let object = self.fresh();
                    self.objects.insert(object, UserObject(Function::new(destructor, data)));
                    put(out, object)
                }
                ("cuGraphRetainUserObject", &[graph, object, ..]) => {
                    let object = self.objects.remove(&object).ok_or(Status::INVALID_VALUE)?;
                    self.streams.queue(graph, vec![Work::Hold(Arc::new(object))])
                }
                ("cuStreamEndCapture", &[stream, out]) => {
                    let work = self.streams.end_capture(stream)?;
                    put(out, self.new_graph(work))
                }
                ("cuEventCreate", &[out, flags]) => {
                    let event = self.fresh();
                    self.streams.add_event(event, flags & 2 == 0);
                    put(out, event)
                }
                ("cuEventElapsedTime", &[out, start, end]) => {
                    put(out, self.streams.elapsed(start, end)?)
                }

                ("cuGraphCreate", &[out, _]) => put(out, self.new_graph(Vec::new())),
                ("cuGraphClone" | "cuGraphInstantiateWithFlags", &[out, graph, ..]) => {
                    put(out, self.new_graph(self.graphs[&graph].clone()))
                }
                (
                    "cuGraphAddEmptyNode"
                    | "cuGraphAddMemcpyNode"
                    | "cuGraphAddMemsetNode"
                    | "cuGraphAddChildGraphNode",
                    &[out, graph, _, _, ref rest @ ..],
                ) => {
                    let work = self.work(name, rest)?;
                    self.graphs.entry(graph).or_default().extend(work);
                    put(out, self.fresh())
                }
                (
                    "cuStreamWaitValue32_v2" | "cuStreamWriteValue32_v2" | "cuLaunchHostFunc",
                    &[stream, ref rest @ ..],
                ) => {
                    let work = self.work(name, rest)?;
                    self.streams.queue(stream, work)
                }
                (_, &[ref rest @ .., stream])
                    if name.starts_with("cuMemcpy") || name.starts_with("cuMemset") =>
                {
                    let work = self.work(name, rest)?;
                    self.streams.queue(stream, work)
                }
                ("cuGraphLaunch", &[exec, stream]) => {
                    self.streams.queue(stream, self.graphs[&exec].clone())
                }
                (
                    "cuStreamDestroy_v2" | "cuEventDestroy_v2" | "cuGraphDestroy"
                    | "cuGraphExecDestroy",
                    &[handle],
                ) => {
                    self.streams.destroy(handle);
                    self.graphs.remove(&handle);
                    Ok(())
                }
                _ => self.streams.call(name, arguments),
            }
        }
    }

    /// What a call adds to a stream or graph, from the arguments that describe it.
    ///
    /// # Safety
    /// As for [`Self::call`].
    unsafe fn work(&self, name: &str, arguments: &[u64]) -> Result<Vec<Work>> {
        let line = |ranges: &Ranges, address, width| ranges.rows(address, 0, width, 1);
        let copy = |to, from, width: u64| Work::Copy { to, from, width: width as usize, height: 1 };
        let set = |address, pitch, value: u64, size: u64, width: u64, height: u64| {
            let to = self.device.rows(address, pitch, width.saturating_mul(size), height)?;
            let valid = matches!(size, 1 | 2 | 4) && address.is_multiple_of(size) && width > 0;
            let (value, [size, width, height]) =
                ((value as u32).to_le_bytes(), [size, width, height].map(|n| n as usize));
            if valid {
                Ok(Work::Set { to, value, size, width, height })
            } else {
                Err(Status::INVALID_VALUE)
            }
        };
        let element = if name.contains("D32") {
            4
        } else if name.contains("D16") {
            2
        } else {
            1
        };
        // SAFETY: the pointers below are the ones that the caller vouches for.
        let work = unsafe {
            match (name, arguments) {
                ("cuGraphAddEmptyNode", _) => return Ok(Vec::new()),
                ("cuGraphAddChildGraphNode", [child]) => return Ok(self.graphs[child].clone()),
                ("cuMemcpy3DAsync_v2" | "cuGraphAddMemcpyNode", &[copy, ..]) => {
                    return self.slices(&*(copy as *const Copy3d));
                }
                ("cuMemcpyDtoDAsync_v2", &[to, from, size]) => {
                    copy(line(&self.device, to, size)?, line(&self.device, from, size)?, size)
                }
                ("cuMemcpyDtoHAsync_v2", &[to, from, size]) => {
                    copy(line(&self.pinned, to, size)?, line(&self.device, from, size)?, size)
                }
                ("cuMemcpyHtoDAsync_v2", &[to, from, size]) => {
                    let to = line(&self.device, to, size)?;
                    let pageable = || {
                        let mut bytes =
                            std::slice::from_raw_parts(from as *const u8, size as usize).to_vec();
                        Rows {
                            memory: Region::from_raw(
                                bytes.as_mut_ptr(),
                                bytes.len(),
                                Arc::new(bytes),
                            ),
                            pitch: 0,
                        }
                    };
                    copy(to, line(&self.pinned, from, size).unwrap_or_else(|_| pageable()), size)
                }
                ("cuGraphAddMemsetNode", &[node, _]) => {
                    let MemsetNode { address, pitch, value, element, width, height } =
                        *(node as *const MemsetNode);
                    set(address, pitch, value.into(), element.into(), width, height)?
                }
                ("cuStreamWaitValue32_v2", &[word, value, _]) => {
                    Work::Wait(line(&self.pinned, word, 4)?.memory, value as u32)
                }
                ("cuStreamWriteValue32_v2", &[word, value, _]) => {
                    Work::Write(line(&self.pinned, word, 4)?.memory, value as u32)
                }
                ("cuLaunchHostFunc", &[function, data]) => {
                    Work::Call(Function::new(function, data))
                }
                (_, &[to, value, count]) => set(to, 0, value, element, count, 1)?,
                (_, &[to, pitch, value, width, height]) => {
                    set(to, pitch, value, element, width, height)?
                }
                _ => return Err(Status::NOT_SUPPORTED),
            }
        };
        Ok(vec![work])
    }

    fn slices(&self, copy: &Copy3d) -> Result<Vec<Work>> {
        let Copy3d { from, to, width, height, depth } = *copy;
        let rows = |side: Side, slice: u64| {
            let ranges = if side.memory == Side::HOST { &self.pinned } else { &self.device };
            ranges.rows(side.start(slice).ok_or(Status::INVALID_VALUE)?, side.pitch, width, height)
        };
        if width == 0
            || height == 0
            || depth > MAX_DEPTH
            || (depth > 1 && from.height.min(to.height) < height)
            || from.pitch.min(to.pitch) < width
        {
            return Err(Status::INVALID_VALUE);
        }
        let slice = |z| {
            Ok(Work::Copy {
                to: rows(to, z)?,
                from: rows(from, z)?,
                width: width as usize,
                height: height as usize,
            })
        };
        (0..depth).map(slice).collect()
    }

    fn fresh(&mut self) -> u64 {
        self.last_handle += 16;
        self.last_handle
    }

    fn new_graph(&mut self, work: Vec<Work>) -> u64 {
        let graph = self.fresh();
        self.graphs.insert(graph, work);
        graph
    }

    fn allocate(&mut self, size: u64) -> Result<u64> {
        if size == 0 {
            return Err(Status::INVALID_VALUE);
        }
        if size > capacity() - self.allocated {
            return Err(Status::OUT_OF_MEMORY);
        }
        let memory = Region::bulk(size as usize).map_err(|_| Status::OUT_OF_MEMORY)?;
        self.allocated += size;
        Ok(self.device.insert(memory))
    }
}
