//! The table of calls. Opcodes below 0x100 belong to the accelerator function itself.

mod blas;
mod blas_families;
mod dnn;
mod nvml;

use std::sync::LazyLock;

pub use blas::*;
pub use blas_families::*;
pub use dnn::*;
pub use nvml::*;

use crate::layout::{Copy3d, LaunchAttribute, MemsetNode, Shape, Transfer};
use crate::{Call, calls};

/// Holds the start of a request that is too long for one command. It has no row.
pub const PART: u16 = 0x100;
/// Answers the oldest `FILL` notice. It has no row.
pub const FILLED: u16 = 0x1f0;
/// Answers the oldest `CALLBACK` notice. It has no row.
pub const CALLBACK_RUN: u16 = 0x1f1;

/// The row with this opcode.
pub fn find(opcode: u16) -> Option<&'static Call> {
    static INDEX: LazyLock<Vec<Option<&Call>>> = LazyLock::new(|| {
        let mut index =
            vec![None; all().map(|call| usize::from(call.opcode) + 1).max().unwrap_or(0)];
        all().for_each(|call| index[usize::from(call.opcode)] = Some(call));
        index
    });
    *INDEX.get(usize::from(opcode))?
}

/// Every row.
pub fn all() -> impl Iterator<Item = &'static Call> {
    [
        EXECUTOR,
        DRIVER,
        CUBLAS,
        CUBLAS_FAMILIES,
        NVML,
        CUBLAS_LT,
        CUBLAS_BY_HAND,
        CUDNN,
        CUDNN_BY_HAND,
        BACKEND,
    ]
    .into_iter()
    .flatten()
    .copied()
}

const fn size<T>() -> u128 {
    size_of::<T>() as u128
}

calls! { EXECUTOR in Executor:
    /// Opens a session. Replies with a `Device`, or on failure with the cause as text.
    0x101 Wait Hello(version: Int, flags: Int);
    /// Does nothing.
    0x102 Wait Ping();
    /// Ends every handle and allocation, and clears a sticky error.
    0x103 Wait Reset();
    /// Replies with the session's `Times`.
    0x104 Wait Stats();
    /// Copies between host and device. Completes once the host's memory has been read or written.
    0x105 Wait Copy(stream: Handle(Stream), transfer: In(size::<Transfer>()));
    /// Copies the command's own bytes to the device.
    0x106 Post Store(stream: Handle(Stream), device: Long, length: Int, bytes: In(length));
    /// When the stream gets here, sends a `CALLBACK` notice and waits for the host to have run it.
    0x107 Post Callback(stream: Handle(Stream), callback: Long);
    /// `options` are pairs of 64-bit words, a `CUjit_option` and its value. Replies with the
    /// compiler's log, on failure too. `keep` asks the box to keep the image for `LoadKept`.
    0x108 Wait Load(
        module: New(Module), count: Int, options: In(count * 16), keep: Int,
        length: Long, image: In(length),
    );
    /// Loads the image with this BLAKE3 hash, or fails with `FILE_NOT_FOUND`.
    0x109 Wait LoadKept(module: New(Module), hash: In(32));
    /// Replies with a `Kernel`, then the offset and size of each parameter as 32-bit words.
    0x10a Wait FindKernel(function: Part(Function), module: Handle(Module), name: Text);
    0x10b Post Launch(
        function: Handle(Function), shape: In(size::<Shape>()), length: Int, params: In(length),
        stream: Handle(Stream), count: Int, attributes: In(count * size::<LaunchAttribute>()),
    );
    0x10c Post AddKernelNode(
        node: Part(Node), graph: Handle(Graph), after: Handles(Node, count), count: Long,
        function: Handle(Function), shape: In(size::<Shape>()), length: Int, params: In(length),
    );
    0x10d Post SetKernelNode(
        node: Handle(Node),
        function: Handle(Function), shape: In(size::<Shape>()), length: Int, params: In(length),
    );
    0x10e Post SetExecKernelNode(
        exec: Handle(GraphExec), node: Handle(Node),
        function: Handle(Function), shape: In(size::<Shape>()), length: Int, params: In(length),
    );
    /// Replies with a graph's nodes, or only its roots, as handles of the box's choosing.
    0x10f Wait ListNodes(graph: Handle(Graph), roots: Int);
    /// Replies with the nodes that this one follows, or with those that follow it.
    0x110 Wait ListNeighbours(node: Handle(Node), followers: Int);
    /// Replies with 64-bit words: capture status, capture ID, graph, then the next node's
    /// dependencies.
    0x111 Wait CaptureInfo(stream: Handle(Stream));
    /// Replies with the graph, as a handle of the box's choosing.
    0x112 Wait EndCapture(stream: Handle(Stream));
    /// Replies with a `CUgraphExecUpdateResult`, on failure too.
    0x113 Wait UpdateExec(exec: Handle(GraphExec), graph: Handle(Graph));
    /// Answers `cuOccupancyMaxActiveClusters`, or `cuOccupancyMaxPotentialClusterSize`.
    0x114 Get ClusterOccupancy(
        answer: Out(4), function: Handle(Function), shape: In(size::<Shape>()),
        count: Int, attributes: In(count * size::<LaunchAttribute>()), largest: Int,
    );
    /// Loads one of `Library::MATHS`. Replies with its version and that of the CUDA runtime inside
    /// it, as 64-bit words, or on failure with the cause as text.
    0x115 Wait OpenLibrary(library: Int);
    /// Replies with the first node of each of a graph's edges, then with the second of each.
    0x120 Wait ListEdges(graph: Handle(Graph));
    /// Replies with the clone's copy of the node.
    0x121 Wait FindInClone(clone: Handle(Graph), node: Handle(Node));
    /// Replies with a kernel node's function, its `Shape` and its packed arguments.
    0x122 Wait KernelNodeInfo(node: Handle(Node));
    /// `options` are as for `Load`, and `inputs` as `image::add_link_input` lays them out. Replies
    /// with the cubin, or on failure with the linker's log.
    0x123 Wait Link(count: Int, options: In(count * 16), length: Long, inputs: In(length));
    /// Makes a pool of the GPU's memory, with this limit unless that is 0.
    0x124 Wait CreatePool(pool: New(Pool), device: Ordinal, limit: Long);
    /// Replies with the name of each of a module's kernels, and a zero after each.
    0x125 Wait ListKernels(module: Handle(Module));
}

calls! { DRIVER in Driver:
    0x200 Wait cuCtxSynchronize();
    0x201 Get cuCtxGetLimit(value: Out(8), limit: Int);
    0x202 Set cuCtxSetLimit(limit: Key, value: Long);
    0x203 Get cuCtxGetCacheConfig(config: Out(4));
    0x204 Set cuCtxSetCacheConfig(config: Int);
    0x205 Post cuCtxResetPersistingL2Cache();
    0x206 Wait cuProfilerStart();
    0x207 Wait cuProfilerStop();

    0x210 Wait cuMemGetInfo_v2(free: Out(8), total: Out(8));
    0x211 Wait cuMemAlloc_v2(address: Out(8), size: Long);
    0x212 Wait cuMemAllocPitch_v2(address: Out(8), pitch: Out(8), width: Long, height: Long, element: Int);
    0x213 Post cuMemFree_v2(address: Long);
    0x214 Wait cuMemAllocAsync(address: Out(8), size: Long, stream: Handle(Stream));
    0x215 Post cuMemFreeAsync(address: Long, stream: Handle(Stream));
    0x216 Wait cuDeviceGetDefaultMemPool(pool: New(Pool), device: Ordinal);
    0x217 Wait cuMemPoolSetAttribute(pool: Handle(Pool), key: Int, value: In(if key < 4 { 4 } else { 8 }));
    0x218 Wait cuMemPoolGetAttribute(pool: Handle(Pool), key: Int, value: Out(if key < 4 { 4 } else { 8 }));
    0x219 Wait cuMemPoolTrimTo(pool: Handle(Pool), keep: Long);
    0x21a Wait cuMemPoolDestroy(pool: Free(Pool));
    0x21b Wait cuMemAllocFromPoolAsync(address: Out(8), size: Long, pool: Handle(Pool), stream: Handle(Stream));
    0x21c Wait cuDeviceSetMemPool(device: Ordinal, pool: Handle(Pool));

    0x220 Post cuMemcpyDtoDAsync_v2(to: Long, from: Long, size: Long, stream: Handle(Stream));
    0x221 Post cuMemcpy3DAsync_v2(copy: In(size::<Copy3d>()), stream: Handle(Stream));
    0x222 Post cuMemsetD8Async(to: Long, value: Int, count: Long, stream: Handle(Stream));
    0x223 Post cuMemsetD16Async(to: Long, value: Int, count: Long, stream: Handle(Stream));
    0x224 Post cuMemsetD32Async(to: Long, value: Int, count: Long, stream: Handle(Stream));
    0x225 Post cuMemsetD2D8Async(to: Long, pitch: Long, value: Int, width: Long, height: Long, stream: Handle(Stream));
    0x226 Post cuMemsetD2D16Async(to: Long, pitch: Long, value: Int, width: Long, height: Long, stream: Handle(Stream));
    0x227 Post cuMemsetD2D32Async(to: Long, pitch: Long, value: Int, width: Long, height: Long, stream: Handle(Stream));

    0x230 Post cuModuleUnload(module: Free(Module));
    0x231 Get cuModuleGetGlobal_v2(address: Out(8), size: Out(8), module: Handle(Module), name: Text);
    0x232 Get cuFuncGetAttribute(value: Out(4), key: Int, function: Handle(Function));
    0x233 Set cuFuncSetAttribute(function: Handle(Function), key: Key, value: Int);
    0x234 Set cuFuncSetCacheConfig(function: Handle(Function), config: Int);
    0x235 Get cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks: Out(4), function: Handle(Function), threads: Int, shared: Long, flags: Int,
    );
    0x236 Get cuOccupancyMaxPotentialBlockSizeWithFlags(
        grid: Out(4), threads: Out(4), function: Handle(Function), shared_for: Null, shared: Long,
        limit: Int, flags: Int,
    );
    0x237 Get cuOccupancyAvailableDynamicSMemPerBlock(
        shared: Out(8), function: Handle(Function), blocks: Int, threads: Int,
    );
    0x238 Get cuTensorMapEncodeTiled(
        map: Out(128), element: Int, rank: Int, address: Long, size: In(rank * 8),
        strides: In(rank.saturating_sub(1) * 8), tile: In(rank * 4), steps: In(rank * 4),
        interleave: Int, swizzle: Int, promotion: Int, fill: Int,
    );

    0x240 Post cuStreamCreateWithPriority(stream: New(Stream), flags: Int, priority: Int);
    0x241 Post cuStreamDestroy_v2(stream: Free(Stream));
    0x242 Wait cuStreamSynchronize(stream: Handle(Stream));
    0x243 Wait cuStreamQuery(stream: Handle(Stream));
    0x244 Post cuStreamWaitEvent(stream: Handle(Stream), event: Handle(Event), flags: Int);
    0x245 Get cuStreamGetFlags(stream: Handle(Stream), flags: Out(4));
    0x246 Get cuStreamGetPriority(stream: Handle(Stream), priority: Out(4));
    0x247 Get cuStreamGetId(stream: Handle(Stream), id: Out(8));
    0x248 Set cuStreamSetAttribute(stream: Handle(Stream), key: Key, value: In(64));
    0x249 Get cuStreamGetAttribute(stream: Handle(Stream), key: Int, value: Out(64));
    0x24a Wait cuStreamBeginCapture_v2(stream: Handle(Stream), mode: Int);
    0x24b Wait cuStreamIsCapturing(stream: Handle(Stream), status: Out(4));
    0x24c Wait cuStreamUpdateCaptureDependencies(
        stream: Handle(Stream), nodes: Handles(Node, count), count: Long, flags: Int,
    );

    0x250 Post cuEventCreate(event: New(Event), flags: Int);
    0x251 Post cuEventDestroy_v2(event: Free(Event));
    0x252 Post cuEventRecordWithFlags(event: Handle(Event), stream: Handle(Stream), flags: Int);
    0x253 Wait cuEventSynchronize(event: Handle(Event));
    0x254 Wait cuEventQuery(event: Handle(Event));
    0x255 Wait cuEventElapsedTime(milliseconds: Out(4), start: Handle(Event), end: Handle(Event));

    0x260 Post cuGraphCreate(graph: New(Graph), flags: Int);
    0x261 Post cuGraphDestroy(graph: Free(Graph));
    0x262 Wait cuGraphClone(clone: New(Graph), graph: Handle(Graph));
    0x263 Post cuGraphAddEmptyNode(node: Part(Node), graph: Handle(Graph), after: Handles(Node, count), count: Long);
    0x264 Post cuGraphAddMemcpyNode(
        node: Part(Node), graph: Handle(Graph), after: Handles(Node, count), count: Long,
        copy: In(size::<Copy3d>()), context: Context,
    );
    0x265 Wait cuGraphAddMemsetNode(
        node: Part(Node), graph: Handle(Graph), after: Handles(Node, count), count: Long,
        memset: In(size::<MemsetNode>()), context: Context,
    );
    0x266 Wait cuGraphAddChildGraphNode(
        node: Part(Node), graph: Handle(Graph), after: Handles(Node, count), count: Long,
        child: Handle(Graph),
    );
    0x267 Post cuGraphAddEventRecordNode(
        node: Part(Node), graph: Handle(Graph), after: Handles(Node, count), count: Long,
        event: Handle(Event),
    );
    0x268 Post cuGraphAddEventWaitNode(
        node: Part(Node), graph: Handle(Graph), after: Handles(Node, count), count: Long,
        event: Handle(Event),
    );
    0x269 Wait cuGraphAddDependencies(
        graph: Handle(Graph), from: Handles(Node, count), to: Handles(Node, count), count: Long,
    );
    0x26a Wait cuGraphRemoveDependencies(
        graph: Handle(Graph), from: Handles(Node, count), to: Handles(Node, count), count: Long,
    );
    0x26b Wait cuGraphDestroyNode(node: Free(Node));
    0x26c Get cuGraphNodeGetType(node: Handle(Node), kind: Out(4));
    0x26d Wait cuGraphInstantiateWithFlags(exec: New(GraphExec), graph: Handle(Graph), flags: Long);
    0x26e Post cuGraphExecDestroy(exec: Free(GraphExec));
    0x26f Post cuGraphLaunch(exec: Handle(GraphExec), stream: Handle(Stream));
    0x270 Post cuGraphUpload(exec: Handle(GraphExec), stream: Handle(Stream));
    0x271 Post cuGraphExecMemcpyNodeSetParams(
        exec: Handle(GraphExec), node: Handle(Node), copy: In(size::<Copy3d>()), context: Context,
    );
    0x272 Post cuGraphExecMemsetNodeSetParams(
        exec: Handle(GraphExec), node: Handle(Node), memset: In(size::<MemsetNode>()), context: Context,
    );
    0x273 Wait cuGraphNodeSetEnabled(exec: Handle(GraphExec), node: Handle(Node), enabled: Int);
    0x274 Wait cuGraphNodeGetEnabled(exec: Handle(GraphExec), node: Handle(Node), enabled: Out(4));
    0x275 Wait cuGraphMemsetNodeGetParams(node: Handle(Node), memset: Out(size::<MemsetNode>()));
    0x276 Wait cuGraphMemsetNodeSetParams(node: Handle(Node), memset: In(size::<MemsetNode>()));
    0x277 Wait cuGraphExecChildGraphNodeSetParams(exec: Handle(GraphExec), node: Handle(Node), child: Handle(Graph));
    0x278 Wait cuGraphExecEventRecordNodeSetEvent(exec: Handle(GraphExec), node: Handle(Node), event: Handle(Event));
    0x279 Wait cuGraphExecEventWaitNodeSetEvent(exec: Handle(GraphExec), node: Handle(Node), event: Handle(Event));
    0x27a Get cuGraphExecGetFlags(exec: Handle(GraphExec), flags: Out(8));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MAX_PARAMS, Mode, Param};

    #[test]
    fn rows_are_well_formed() {
        for call in all() {
            assert_eq!(find(call.opcode).unwrap().name, call.name, "two rows share an opcode");
            assert!(call.opcode > PART && call.params.len() <= MAX_PARAMS, "{}", call.name);
            let replies =
                call.params.iter().any(|param| matches!(param, Param::Out | Param::MaybeOut));
            assert!(!replies || matches!(call.mode, Mode::Wait | Mode::Get), "{}", call.name);
        }
    }
}
