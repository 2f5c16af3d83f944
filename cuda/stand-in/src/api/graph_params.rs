//! Reading and changing the nodes of a graph, or of its instance.

use dxpu_cuda_wire::layout::{Copy3d, MemsetNode, Shape};
use dxpu_cuda_wire::{Kind, Mode, Result, Status};

use super::copy::{RuntimeCopy, from_symbol, line, to_symbol};
use super::graph::adopt;
use super::graph_nodes::{HostNode, KernelNode, is_on_device, with_captured, with_kernel};
use super::module::with_function;
use super::transfer::{When, locate, transfer};
use crate::ffi::{In, Out, Word, unsupported};
use crate::session::state;

/// `CUDA_KERNEL_NODE_PARAMS_v1`, as it is given to a caller.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct KernelParams {
    function: u64,
    shape: Shape,
    each: *const u64,
    extra: u64,
}

/// Its arguments stay where they are until the node's graph is destroyed.
fn kernel_params(node: u64) -> Result<KernelParams> {
    let reply = ask!(KernelNodeInfo(node))?;
    let (function, rest) = reply.split_first_chunk().ok_or(Status::UNKNOWN)?;
    let (shape, packed) = rest.split_at_checked(size_of::<Shape>()).ok_or(Status::UNKNOWN)?;
    let function = u64::from_le_bytes(*function);
    let params = with_function(function, |function| Ok(function.params.clone()))?;
    let mut state = state()?;
    let (values, pointers) = state.known.node_arguments.entry(node).or_default();
    values.resize(packed.len().div_ceil(size_of::<u128>()), 0);
    bytemuck::cast_slice_mut(values)[..packed.len()].copy_from_slice(packed);
    let start = values.as_mut_ptr() as u64;
    pointers.clear();
    pointers.extend(params.iter().map(|&[offset, _]| start + u64::from(offset)));
    let shape = bytemuck::pod_read_unaligned(shape);
    Ok(KernelParams { function, shape, each: pointers.as_ptr(), extra: 0 })
}

/// Changes a node that [`with_captured`] made.
fn change_captured(exec: u64, node: u64, work: impl FnOnce(u64) -> Result) -> Result {
    if !state()?.known.node_types.contains_key(&node) {
        return unsupported("changing a node that involves the host, unless it was added as such,");
    }
    with_captured(work, |child| cuGraphExecChildGraphNodeSetParams(exec, node, child))
}

fn change_copy(exec: u64, node: u64, copy: Copy3d) -> Result {
    let copy = locate(copy)?;
    if is_on_device(&copy) {
        return call!(cuGraphExecMemcpyNodeSetParams(exec, node, &copy, 0));
    }
    change_captured(exec, node, |stream| transfer(copy, When::On(stream)))
}

/// Programs try this, and instantiate anew if it fails. So it waits until the like has succeeded.
fn change_kernel(exec: u64, node: u64, kernel: In<'_, KernelNode<'_>>, version_2: bool) -> Result {
    with_kernel(kernel, version_2, |mode, function, shape, packed| {
        let is_new = state()?.known.node_changes.get(&node) != Some(&[exec, function]);
        let mode = mode.or(is_new.then_some(Mode::Wait));
        exchange!(mode, SetExecKernelNode(exec, node, function, shape, packed.len(), packed))
            .result?;
        if is_new {
            state()?.known.node_changes.insert(node, [exec, function]);
        }
        Ok(())
    })
}

/// Exports the two calls that change a kernel node, for one version of their parameters.
macro_rules! kernel_setters {
    ($version_2:literal: $set:ident $set_exec:ident) => {
        export!(
            fn $set(node: u64, kernel: In<'_, KernelNode<'_>>) {
                with_kernel(kernel, $version_2, |mode, function, shape, packed| {
                    exchange!(mode, SetKernelNode(node, function, shape, packed.len(), packed))
                        .result
                })
            }

            fn $set_exec(exec: u64, node: u64, kernel: In<'_, KernelNode<'_>>) {
                change_kernel(exec, node, kernel, $version_2)
            }
        );
    };
}

kernel_setters!(false: cuGraphKernelNodeSetParams cuGraphExecKernelNodeSetParams);
kernel_setters!(true: cuGraphKernelNodeSetParams_v2 cuGraphExecKernelNodeSetParams_v2);
kernel_setters!(false: cudaGraphKernelNodeSetParams cudaGraphExecKernelNodeSetParams);

export!(
    fn cuGraphKernelNodeGetParams(node: u64, out: Out<'_, KernelParams>) {
        out.set(kernel_params(node)?)
    }

    /// Version 2 goes on with a kernel and a context.
    fn cuGraphKernelNodeGetParams_v2(node: u64, out: Out<'_, KernelParams>) {
        cuGraphKernelNodeGetParams(node, out)?;
        Out::at(out.word() + size_of::<KernelParams>() as u64).set([0, super::context::current()])
    }

    fn cudaGraphKernelNodeGetParams(node: u64, out: Out<'_, KernelParams>) {
        let params = kernel_params(node)?;
        let known = &state()?.known;
        let stub = known.registered.iter().find(|(_, function)| **function == params.function);
        out.set(KernelParams {
            function: stub.map_or(params.function, |(&stub, _)| stub),
            ..params
        })
    }

    #[also(cudaGraphMemsetNodeGetParams)]
    fn cuGraphMemsetNodeGetParams(node: u64, memset: Out<'_, MemsetNode>) {
        call!(cuGraphMemsetNodeGetParams(node, memset))
    }

    #[also(cudaGraphMemsetNodeSetParams)]
    fn cuGraphMemsetNodeSetParams(node: u64, memset: In<'_, MemsetNode>) {
        call!(cuGraphMemsetNodeSetParams(node, memset))
    }

    #[also(cudaGraphExecMemsetNodeSetParams)]
    fn cuGraphExecMemsetNodeSetParams(exec: u64, node: u64, memset: In<'_, MemsetNode>) {
        call!(cuGraphExecMemsetNodeSetParams(exec, node, memset, 0))
    }

    fn cuGraphExecMemcpyNodeSetParams(exec: u64, node: u64, copy: In<'_, Copy3d>) {
        change_copy(exec, node, copy.get()?)
    }

    fn cudaGraphExecMemcpyNodeSetParams(exec: u64, node: u64, copy: In<'_, RuntimeCopy>) {
        change_copy(exec, node, copy.get()?.to_driver()?)
    }

    fn cudaGraphExecMemcpyNodeSetParams1D(
        exec: u64,
        node: u64,
        to: u64,
        from: u64,
        size: u64,
        kind: u32,
    ) {
        change_copy(exec, node, line(to, from, size, kind)?)
    }

    fn cudaGraphExecMemcpyNodeSetParamsToSymbol(
        exec: u64,
        node: u64,
        symbol: u64,
        from: u64,
        size: u64,
        offset: u64,
        kind: u32,
    ) {
        change_copy(exec, node, to_symbol(symbol, from, size, offset, kind)?)
    }

    fn cudaGraphExecMemcpyNodeSetParamsFromSymbol(
        exec: u64,
        node: u64,
        to: u64,
        symbol: u64,
        size: u64,
        offset: u64,
        kind: u32,
    ) {
        change_copy(exec, node, from_symbol(to, symbol, size, offset, kind)?)
    }

    #[also(cudaGraphExecHostNodeSetParams)]
    fn cuGraphExecHostNodeSetParams(exec: u64, node: u64, host: In<'_, HostNode>) {
        change_captured(exec, node, |stream| host.get()?.launch(stream))
    }

    #[also(cudaGraphExecChildGraphNodeSetParams)]
    fn cuGraphExecChildGraphNodeSetParams(exec: u64, node: u64, child: u64) {
        call!(cuGraphExecChildGraphNodeSetParams(exec, node, child))
    }

    #[also(cudaGraphExecEventRecordNodeSetEvent)]
    fn cuGraphExecEventRecordNodeSetEvent(exec: u64, node: u64, event: u64) {
        call!(cuGraphExecEventRecordNodeSetEvent(exec, node, event))
    }

    #[also(cudaGraphExecEventWaitNodeSetEvent)]
    fn cuGraphExecEventWaitNodeSetEvent(exec: u64, node: u64, event: u64) {
        call!(cuGraphExecEventWaitNodeSetEvent(exec, node, event))
    }

    #[also(cudaGraphNodeGetType)]
    fn cuGraphNodeGetType(node: u64, kind: Out<'_, u32>) {
        let added_as = state()?.known.node_types.get(&node).copied();
        added_as.map_or_else(|| call!(cuGraphNodeGetType(node, kind)), |known| kind.set(known))
    }

    #[also(cudaGraphNodeSetEnabled)]
    fn cuGraphNodeSetEnabled(exec: u64, node: u64, enabled: u32) {
        if state()?.known.node_types.contains_key(&node) {
            return unsupported("disabling a node that involves the host");
        }
        call!(cuGraphNodeSetEnabled(exec, node, enabled))
    }

    #[also(cudaGraphNodeGetEnabled)]
    fn cuGraphNodeGetEnabled(exec: u64, node: u64, enabled: Out<'_, u32>) {
        call!(cuGraphNodeGetEnabled(exec, node, enabled))
    }

    #[also(cudaGraphNodeFindInClone)]
    fn cuGraphNodeFindInClone(out: Out<'_, u64>, node: u64, clone: u64) {
        let found = adopt(Kind::Node, &ask!(FindInClone(clone, node))?, clone)?;
        let (&twin, types) =
            (found.first().ok_or(Status::UNKNOWN)?, &mut state()?.known.node_types);
        types.extend(types.get(&node).map(|&kind| (twin, kind)));
        out.set(twin)
    }
);
