//! Adding nodes to a graph.

use dxpu_cuda_wire::layout::{Copy3d, MemsetNode, Shape, Side};
use dxpu_cuda_wire::{Mode, Result};

use super::copy::{RuntimeCopy, from_symbol, line, to_symbol};
use super::graph::{cuGraphDestroy, forget_ended_nodes, no_edge_data, with_edges};
use super::launch::{Arguments, prepare};
use super::registry::function_of;
use super::stream::*;
use super::transfer::{When, locate, transfer};
use crate::ffi::{In, Out, Word, unsupported, value};
use crate::session::state;

/// `CUgraphNodeType`s.
const KERNEL: u32 = 0;
const COPY: u32 = 1;
const MEMSET: u32 = 2;
const HOST: u32 = 3;
const CHILD: u32 = 4;
const EMPTY: u32 = 5;
const WAIT: u32 = 6;
const RECORD: u32 = 7;

/// `CUDA_KERNEL_NODE_PARAMS_v1`, which is also `cudaKernelNodeParams`. Version 2 adds a kernel,
/// which counts if the function is null, and a context.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct KernelNode<'a> {
    function: u64,
    shape: Shape,
    arguments: Arguments<'a>,
}

/// `CUDA_HOST_NODE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct HostNode {
    function: Option<extern "C" fn(u64)>,
    data: u64,
}

impl HostNode {
    pub(super) fn launch(self, stream: u64) -> Result {
        cuLaunchHostFunc(stream, self.function, self.data)
    }
}

/// Hands `send` a kernel node's function, shape and packed arguments.
pub(super) fn with_kernel(
    node: In<'_, KernelNode<'_>>,
    version_2: bool,
    send: impl FnOnce(Option<Mode>, u64, &Shape, &[u8]) -> Result,
) -> Result {
    let KernelNode { function, shape, arguments } = node.get()?;
    let kernel = || In::<u64>::at(node.word() + size_of::<KernelNode<'_>>() as u64).get();
    let function = function_of(if function == 0 && version_2 { kernel()? } else { function })?;
    prepare(function, &shape, arguments, |mode, packed| send(mode, function, &shape, packed))
}

/// Hands `with` a graph of work that involves the host. In the box such work takes several nodes,
/// so it is captured from a stream, and stands in a graph as a child.
pub(super) fn with_captured(
    work: impl FnOnce(u64) -> Result,
    with: impl FnOnce(u64) -> Result,
) -> Result {
    let stream = value(|out| cuStreamCreate(out, 1))?;
    let child = cuStreamBeginCapture_v2(stream, 2).and_then(|()| {
        let result = work(stream);
        let child = value(|out| cuStreamEndCapture(stream, out));
        Ok((child?, result))
    });
    cuStreamDestroy_v2(stream)?;
    let (child, result) = child?;
    result.and_then(|()| with(child)).and(cuGraphDestroy(child))
}

fn add_captured(
    out: Out<'_, u64>,
    graph: u64,
    after: In<'_, u64>,
    count: u64,
    kind: u32,
    work: impl FnOnce(u64) -> Result,
) -> Result {
    with_captured(work, |child| cuGraphAddChildGraphNode(out, graph, after, count, child))?;
    state()?.known.node_types.insert(out.get()?, kind);
    Ok(())
}

pub(super) fn is_on_device(copy: &Copy3d) -> bool {
    copy.from.memory == Side::DEVICE && copy.to.memory == Side::DEVICE
}

fn add_copy(out: Out<'_, u64>, graph: u64, after: In<'_, u64>, count: u64, copy: Copy3d) -> Result {
    let copy = locate(copy)?;
    if is_on_device(&copy) {
        return call!(cuGraphAddMemcpyNode(out, graph, after, count, &copy, 0));
    }
    add_captured(out, graph, after, count, COPY, |stream| transfer(copy, When::On(stream)))
}

fn add_kernel(
    out: Out<'_, u64>,
    graph: u64,
    after: In<'_, u64>,
    count: u64,
    kernel: In<'_, KernelNode<'_>>,
    version_2: bool,
) -> Result {
    with_kernel(kernel, version_2, |mode, function, shape, packed| {
        exchange!(
            mode,
            AddKernelNode(out, graph, after, count, function, shape, packed.len(), packed)
        )
        .result
    })
}

/// `params` is `CUgraphNodeParams` or `cudaGraphNodeParams`: a type, and 16 bytes on, what the call
/// for that type takes. A copy's description comes after another 16.
fn add_any(
    out: Out<'_, u64>,
    graph: u64,
    after: In<'_, u64>,
    count: u64,
    params: u64,
    runtime: bool,
) -> Result {
    let (kind, at) = (In::<u32>::at(params).get()?, params + 16);
    let handle = || In::<u64>::at(at).get();
    match kind {
        KERNEL => add_kernel(out, graph, after, count, In::at(at), !runtime),
        COPY if runtime => cudaGraphAddMemcpyNode(out, graph, after, count, In::at(at + 16)),
        COPY => cuGraphAddMemcpyNode(out, graph, after, count, In::at(at + 16)),
        MEMSET => cuGraphAddMemsetNode(out, graph, after, count, In::at(at)),
        HOST => cuGraphAddHostNode(out, graph, after, count, In::at(at)),
        CHILD => cuGraphAddChildGraphNode(out, graph, after, count, handle()?),
        EMPTY => cuGraphAddEmptyNode(out, graph, after, count),
        WAIT => cuGraphAddEventWaitNode(out, graph, after, count, handle()?),
        RECORD => cuGraphAddEventRecordNode(out, graph, after, count, handle()?),
        _ => unsupported(&format!("a graph node of type {kind}")),
    }
}

export!(
    #[also(cudaGraphAddEmptyNode)]
    fn cuGraphAddEmptyNode(out: Out<'_, u64>, graph: u64, after: In<'_, u64>, count: u64) {
        call!(cuGraphAddEmptyNode(out, graph, after, count))
    }

    #[also(cudaGraphAddChildGraphNode)]
    fn cuGraphAddChildGraphNode(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        child: u64,
    ) {
        call!(cuGraphAddChildGraphNode(out, graph, after, count, child))
    }

    #[also(cudaGraphAddEventRecordNode)]
    fn cuGraphAddEventRecordNode(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        event: u64,
    ) {
        call!(cuGraphAddEventRecordNode(out, graph, after, count, event))
    }

    #[also(cudaGraphAddEventWaitNode)]
    fn cuGraphAddEventWaitNode(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        event: u64,
    ) {
        call!(cuGraphAddEventWaitNode(out, graph, after, count, event))
    }

    #[also(cudaGraphAddHostNode)]
    fn cuGraphAddHostNode(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        host: In<'_, HostNode>,
    ) {
        add_captured(out, graph, after, count, HOST, |stream| host.get()?.launch(stream))
    }

    #[also(cudaGraphAddMemsetNode)]
    fn cuGraphAddMemsetNode(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        memset: In<'_, MemsetNode>,
    ) {
        call!(cuGraphAddMemsetNode(out, graph, after, count, memset, 0))
    }

    fn cuGraphAddMemcpyNode(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        copy: In<'_, Copy3d>,
    ) {
        add_copy(out, graph, after, count, copy.get()?)
    }

    fn cudaGraphAddMemcpyNode(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        copy: In<'_, RuntimeCopy>,
    ) {
        add_copy(out, graph, after, count, copy.get()?.to_driver()?)
    }

    fn cudaGraphAddMemcpyNode1D(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        to: u64,
        from: u64,
        size: u64,
        kind: u32,
    ) {
        add_copy(out, graph, after, count, line(to, from, size, kind)?)
    }

    fn cudaGraphAddMemcpyNodeToSymbol(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        symbol: u64,
        from: u64,
        size: u64,
        offset: u64,
        kind: u32,
    ) {
        add_copy(out, graph, after, count, to_symbol(symbol, from, size, offset, kind)?)
    }

    fn cudaGraphAddMemcpyNodeFromSymbol(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        to: u64,
        symbol: u64,
        size: u64,
        offset: u64,
        kind: u32,
    ) {
        add_copy(out, graph, after, count, from_symbol(to, symbol, size, offset, kind)?)
    }

    #[also(cudaGraphAddKernelNode)]
    fn cuGraphAddKernelNode(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        kernel: In<'_, KernelNode<'_>>,
    ) {
        add_kernel(out, graph, after, count, kernel, false)
    }

    fn cuGraphAddKernelNode_v2(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        count: u64,
        kernel: In<'_, KernelNode<'_>>,
    ) {
        add_kernel(out, graph, after, count, kernel, true)
    }

    fn cuGraphAddNode(out: Out<'_, u64>, graph: u64, after: In<'_, u64>, count: u64, params: u64) {
        add_any(out, graph, after, count, params, false)
    }

    fn cuGraphAddNode_v2(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        edges: u64,
        count: u64,
        params: u64,
    ) {
        no_edge_data(edges).and_then(|()| add_any(out, graph, after, count, params, false))
    }

    fn cudaGraphAddNode_v2(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        edges: u64,
        count: u64,
        params: u64,
    ) {
        no_edge_data(edges).and_then(|()| add_any(out, graph, after, count, params, true))
    }

    fn cudaGraphAddNode(
        out: Out<'_, u64>,
        graph: u64,
        after: In<'_, u64>,
        fourth: u64,
        fifth: u64,
        sixth: u64,
    ) {
        let [edges, count, params] = with_edges([fourth, fifth, sixth]);
        cudaGraphAddNode_v2(out, graph, after, edges, count, params)
    }

    #[also(cudaGraphDestroyNode)]
    fn cuGraphDestroyNode(node: u64) {
        call!(cuGraphDestroyNode(node)).and_then(|()| forget_ended_nodes())
    }
);
