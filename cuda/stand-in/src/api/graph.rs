//! Graphs as wholes: making, inspecting, instantiating and launching them.

use dxpu_cuda_wire::{Kind, Result, Status};

use super::context::synchronised;
use super::lookup::caller_runtime;
use crate::ffi::{In, Out, Word, unsupported};
use crate::session::state;

/// `CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD`.
const UPLOAD: u64 = 2;

/// `CUDA_GRAPH_INSTANTIATE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Instantiation {
    flags: u64,
    stream: u64,
    failed_node: u64,
    result: u32,
}

/// Takes in the handles that the box chose, from its reply.
pub(super) fn adopt(kind: Kind, reply: &[u8], owner: u64) -> Result<Vec<u64>> {
    let ids: Vec<u64> = reply.chunks_exact(8).map(bytemuck::pod_read_unaligned).collect();
    let handles = &mut state()?.handles;
    for &id in &ids {
        if handles.get(id, kind).is_err() {
            handles.insert(id, kind, 0, owner);
        }
    }
    Ok(ids)
}

/// Gives the caller a list of nodes, or with no room for it, only their count.
fn list(reply: &[u8], graph: u64, nodes: Out<'_, u64>, count: Out<'_, usize>) -> Result {
    let mut ids = adopt(Kind::Node, reply, graph)?;
    if nodes.is_null() {
        return count.set(ids.len());
    }
    let (found, room) = (ids.len(), count.get()?);
    ids.resize(room, 0);
    nodes.set_all(&ids).and(count.set(found.min(room)))
}

fn neighbours(
    node: u64,
    followers: bool,
    nodes: Out<'_, u64>,
    edges: u64,
    count: Out<'_, usize>,
) -> Result {
    no_edge_data(edges)?;
    let graph = state()?.handles.owner(node);
    list(&ask!(ListNeighbours(node, followers))?, graph, nodes, count)
}

pub(super) fn no_edge_data(edges: u64) -> Result {
    if edges == 0 { Ok(()) } else { unsupported("graph edge data") }
}

/// CUDA 13's runtime put edge data before the last parameters of some functions, under the same
/// names. Gives the arguments from there on as it would have passed them.
pub(super) fn with_edges<const N: usize>(mut last: [u64; N]) -> [u64; N] {
    if caller_runtime() == 12 {
        last.rotate_right(1);
        last[0] = 0;
    }
    last
}

pub(super) fn forget_ended_nodes() -> Result {
    let state = &mut *state()?;
    let is_live = |node: &u64| state.handles.get(*node, Kind::Node).is_ok();
    state.known.node_types.retain(|node, _| is_live(node));
    state.known.node_changes.retain(|node, _| is_live(node));
    state.known.node_arguments.retain(|node, _| is_live(node));
    Ok(())
}

export!(
    #[also(cudaGraphCreate)]
    fn cuGraphCreate(out: Out<'_, u64>, flags: u32) {
        if flags == 0 { call!(cuGraphCreate(out, flags)) } else { Err(Status::INVALID_VALUE) }
    }

    #[also(cudaGraphDestroy)]
    fn cuGraphDestroy(graph: u64) {
        call!(cuGraphDestroy(graph)).and_then(|()| forget_ended_nodes())
    }

    #[also(cudaGraphClone)]
    fn cuGraphClone(out: Out<'_, u64>, graph: u64) {
        call!(cuGraphClone(out, graph))
    }

    #[also(cudaGraphGetNodes)]
    fn cuGraphGetNodes(graph: u64, nodes: Out<'_, u64>, count: Out<'_, usize>) {
        list(&ask!(ListNodes(graph, false))?, graph, nodes, count)
    }

    #[also(cudaGraphGetRootNodes)]
    fn cuGraphGetRootNodes(graph: u64, nodes: Out<'_, u64>, count: Out<'_, usize>) {
        list(&ask!(ListNodes(graph, true))?, graph, nodes, count)
    }

    fn cuGraphGetEdges(graph: u64, from: Out<'_, u64>, to: Out<'_, u64>, count: Out<'_, usize>) {
        let (reply, mut room) = (ask!(ListEdges(graph))?, count.get()?);
        let (starts, ends) = reply.split_at(reply.len() / 2);
        list(starts, graph, from, (&mut room).into()).and_then(|()| list(ends, graph, to, count))
    }

    #[also(cudaGraphGetEdges_v2)]
    fn cuGraphGetEdges_v2(
        graph: u64,
        from: Out<'_, u64>,
        to: Out<'_, u64>,
        edges: u64,
        count: Out<'_, usize>,
    ) {
        no_edge_data(edges).and_then(|()| cuGraphGetEdges(graph, from, to, count))
    }

    fn cudaGraphGetEdges(
        graph: u64,
        from: Out<'_, u64>,
        to: Out<'_, u64>,
        fourth: u64,
        fifth: u64,
    ) {
        let [edges, count] = with_edges([fourth, fifth]);
        cuGraphGetEdges_v2(graph, from, to, edges, Out::at(count))
    }

    fn cuGraphNodeGetDependencies(node: u64, nodes: Out<'_, u64>, count: Out<'_, usize>) {
        neighbours(node, false, nodes, 0, count)
    }

    #[also(cudaGraphNodeGetDependencies_v2)]
    fn cuGraphNodeGetDependencies_v2(
        node: u64,
        nodes: Out<'_, u64>,
        edges: u64,
        count: Out<'_, usize>,
    ) {
        neighbours(node, false, nodes, edges, count)
    }

    fn cudaGraphNodeGetDependencies(node: u64, nodes: Out<'_, u64>, third: u64, fourth: u64) {
        let [edges, count] = with_edges([third, fourth]);
        neighbours(node, false, nodes, edges, Out::at(count))
    }

    fn cuGraphNodeGetDependentNodes(node: u64, nodes: Out<'_, u64>, count: Out<'_, usize>) {
        neighbours(node, true, nodes, 0, count)
    }

    #[also(cudaGraphNodeGetDependentNodes_v2)]
    fn cuGraphNodeGetDependentNodes_v2(
        node: u64,
        nodes: Out<'_, u64>,
        edges: u64,
        count: Out<'_, usize>,
    ) {
        neighbours(node, true, nodes, edges, count)
    }

    fn cudaGraphNodeGetDependentNodes(node: u64, nodes: Out<'_, u64>, third: u64, fourth: u64) {
        let [edges, count] = with_edges([third, fourth]);
        neighbours(node, true, nodes, edges, Out::at(count))
    }

    fn cuGraphAddDependencies(graph: u64, from: In<'_, u64>, to: In<'_, u64>, count: u64) {
        call!(cuGraphAddDependencies(graph, from, to, count))
    }

    #[also(cudaGraphAddDependencies_v2)]
    fn cuGraphAddDependencies_v2(
        graph: u64,
        from: In<'_, u64>,
        to: In<'_, u64>,
        edges: u64,
        count: u64,
    ) {
        no_edge_data(edges).and_then(|()| cuGraphAddDependencies(graph, from, to, count))
    }

    fn cudaGraphAddDependencies(
        graph: u64,
        from: In<'_, u64>,
        to: In<'_, u64>,
        third: u64,
        fourth: u64,
    ) {
        let [edges, count] = with_edges([third, fourth]);
        cuGraphAddDependencies_v2(graph, from, to, edges, count)
    }

    fn cuGraphRemoveDependencies(graph: u64, from: In<'_, u64>, to: In<'_, u64>, count: u64) {
        call!(cuGraphRemoveDependencies(graph, from, to, count))
    }

    #[also(cudaGraphRemoveDependencies_v2)]
    fn cuGraphRemoveDependencies_v2(
        graph: u64,
        from: In<'_, u64>,
        to: In<'_, u64>,
        edges: u64,
        count: u64,
    ) {
        no_edge_data(edges).and_then(|()| cuGraphRemoveDependencies(graph, from, to, count))
    }

    fn cudaGraphRemoveDependencies(
        graph: u64,
        from: In<'_, u64>,
        to: In<'_, u64>,
        third: u64,
        fourth: u64,
    ) {
        let [edges, count] = with_edges([third, fourth]);
        cuGraphRemoveDependencies_v2(graph, from, to, edges, count)
    }

    /// Nodes are added without waiting, so this is where a failure to add one surfaces.
    #[also(cudaGraphInstantiate, cudaGraphInstantiateWithFlags)]
    fn cuGraphInstantiateWithFlags(out: Out<'_, u64>, graph: u64, flags: u64) {
        synchronised(call!(cuGraphInstantiateWithFlags(out, graph, flags)))
    }

    #[also(cuGraphInstantiate)]
    fn cuGraphInstantiate_v2(
        out: Out<'_, u64>,
        graph: u64,
        failed_node: Out<'_, u64>,
        log: Out<'_, u8>,
        room: usize,
    ) {
        failed_node.offer(0);
        let _ = log.set_text(b"", room);
        cuGraphInstantiateWithFlags(out, graph, 0)
    }

    #[also(cudaGraphInstantiateWithParams)]
    #[with(_ptsz)]
    fn cuGraphInstantiateWithParams(out: Out<'_, u64>, graph: u64, params: Out<'_, Instantiation>) {
        let given = params.get()?;
        let result = cuGraphInstantiateWithFlags(out, graph, given.flags & !UPLOAD);
        params.set(Instantiation { failed_node: 0, result: result.is_err().into(), ..given })?;
        result.and_then(|()| {
            if given.flags & UPLOAD == 0 { Ok(()) } else { cuGraphUpload(out.get()?, given.stream) }
        })
    }

    /// `info` is `CUgraphExecUpdateResultInfo`: the result, and two nodes that are not reported.
    #[also(cudaGraphExecUpdate)]
    fn cuGraphExecUpdate_v2(exec: u64, graph: u64, info: Out<'_, [u64; 3]>) {
        let reply = exchange!(None, UpdateExec(exec, graph));
        let why = bytemuck::try_pod_read_unaligned::<u32>(&reply.bytes).unwrap_or(1);
        info.offer([why.word(), 0, 0]);
        reply.result
    }

    #[also(cudaGraphExecGetFlags)]
    fn cuGraphExecGetFlags(exec: u64, flags: Out<'_, u64>) {
        call!(cuGraphExecGetFlags(exec, flags))
    }

    #[also(cudaGraphExecDestroy)]
    fn cuGraphExecDestroy(exec: u64) {
        call!(cuGraphExecDestroy(exec))
    }

    #[also(cudaGraphLaunch)]
    #[with(_ptsz)]
    fn cuGraphLaunch(exec: u64, stream: u64) {
        call!(cuGraphLaunch(exec, stream))
    }

    #[also(cudaGraphUpload)]
    #[with(_ptsz)]
    fn cuGraphUpload(exec: u64, stream: u64) {
        call!(cuGraphUpload(exec, stream))
    }
);
