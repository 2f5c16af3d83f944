//! Capture, and the calls about graphs in which the driver hands out handles of its own.

use dxpu_cuda_wire::{Kind, Result, Status};

use super::driver::cu;
use super::session::{Request, Session};

/// `CU_STREAM_CAPTURE_MODE_RELAXED`.
const RELAXED: u32 = 2;

impl Session {
    /// The stricter modes forbid calls by thread, and here every thread's calls are on one.
    pub(super) fn begin_capture(&mut self, request: &Request<'_>) -> Result {
        let [stream, mode] = request.arguments();
        if mode > RELAXED.into() {
            return Err(Status::INVALID_VALUE);
        }
        self.context.has_captured = true;
        cu!(self.driver, cuStreamBeginCapture_v2(stream, RELAXED))
    }

    pub(super) fn capture_info(&mut self, request: &mut Request<'_>) -> Result {
        let [stream] = request.arguments();
        let (mut status, mut id, mut graph, mut nodes, mut count) =
            (0u32, 0u64, 0u64, std::ptr::null::<u64>(), 0usize);
        cu!(
            self.driver,
            cuStreamGetCaptureInfo_v2(
                stream,
                &raw mut status,
                &raw mut id,
                &raw mut graph,
                &raw mut nodes,
                &raw mut count
            )
        )?;
        let mut words = vec![status.into(), id, 0];
        if graph != 0 {
            words[2] = self.handles.name(Kind::Graph, &[graph], 0)[0];
            if !self.context.borrowed_graphs.contains(&words[2]) {
                self.context.borrowed_graphs.push(words[2]);
            }
            if count > 0 {
                // SAFETY: the driver's array, which is good until the next call on this stream.
                let nodes = unsafe { std::slice::from_raw_parts(nodes, count) };
                words.extend(self.handles.name(Kind::Node, nodes, words[2]));
            }
        }
        request.reply.extend_from_slice(bytemuck::cast_slice(&words));
        Ok(())
    }

    pub(super) fn end_capture(&mut self, request: &mut Request<'_>) -> Result {
        let ([stream], mut graph) = (request.arguments(), 0u64);
        if let Err(status) = cu!(self.driver, cuStreamEndCapture(stream, &raw mut graph)) {
            self.forget_borrowed_graphs();
            return Err(status);
        }
        let graph = self.handles.name(Kind::Graph, &[graph], 0)[0];
        self.context.borrowed_graphs.retain(|&borrowed| borrowed != graph);
        request.reply.extend_from_slice(&graph.to_le_bytes());
        Ok(())
    }

    pub(super) fn destroy_stream(&mut self, request: &Request<'_>) -> Result {
        let [stream] = request.arguments();
        if self.is_capturing(stream) != Ok(false) {
            self.forget_borrowed_graphs();
        }
        self.forward(request)
    }

    /// The driver destroys the graph of a capture that ends badly.
    fn forget_borrowed_graphs(&mut self) {
        self.context.borrowed_graphs.drain(..).for_each(|graph| self.handles.remove(graph));
    }

    pub(super) fn list_nodes(&mut self, request: &mut Request<'_>) -> Result {
        let ([of, variant], whole_graph) = (request.arguments(), request.call.name == "ListNodes");
        let list = |nodes: *mut u64, count: *mut usize| match (whole_graph, variant) {
            (true, 0) => cu!(self.driver, cuGraphGetNodes(of, nodes, count)),
            (true, _) => cu!(self.driver, cuGraphGetRootNodes(of, nodes, count)),
            (false, 0) => cu!(self.driver, cuGraphNodeGetDependencies(of, nodes, count)),
            (false, _) => cu!(self.driver, cuGraphNodeGetDependentNodes(of, nodes, count)),
        };
        let mut count = 0;
        list(std::ptr::null_mut(), &raw mut count)?;
        let mut nodes = vec![0; count];
        if count > 0 {
            list(nodes.as_mut_ptr(), &raw mut count)?;
        }
        let graph = if whole_graph { request.word(0) } else { self.handles.owner(request.word(0)) };
        self.reply_with_nodes(request, &nodes, graph);
        Ok(())
    }

    pub(super) fn list_edges(&mut self, request: &mut Request<'_>) -> Result {
        let ([graph], mut count) = (request.arguments(), 0usize);
        cu!(self.driver, cuGraphGetEdges(graph, 0, 0, &raw mut count))?;
        let mut ends = vec![0u64; 2 * count];
        if count > 0 {
            let (from, to) = ends.split_at_mut(count);
            let (from, to) = (from.as_mut_ptr(), to.as_mut_ptr());
            cu!(self.driver, cuGraphGetEdges(graph, from, to, &raw mut count))?;
        }
        self.reply_with_nodes(request, &ends, request.word(0));
        Ok(())
    }

    pub(super) fn find_in_clone(&mut self, request: &mut Request<'_>) -> Result {
        let ([clone, node], mut found) = (request.arguments(), 0u64);
        cu!(self.driver, cuGraphNodeFindInClone(&raw mut found, node, clone))?;
        self.reply_with_nodes(request, &[found], request.word(0));
        Ok(())
    }

    fn reply_with_nodes(&mut self, request: &mut Request<'_>, nodes: &[u64], graph: u64) {
        let handles = self.handles.name(Kind::Node, nodes, graph);
        request.reply.extend_from_slice(bytemuck::cast_slice(&handles));
    }

    pub(super) fn update_exec(&mut self, request: &mut Request<'_>) -> Result {
        // `CUgraphExecUpdateResultInfo`: the result, and two nodes.
        let ([exec, graph], mut info) = (request.arguments(), [0u64; 3]);
        let result = cu!(self.driver, cuGraphExecUpdate_v2(exec, graph, &raw mut info));
        request.reply.extend_from_slice(&(info[0] as u32).to_le_bytes());
        result
    }
}
