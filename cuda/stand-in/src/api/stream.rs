//! Streams, capture, and host functions in streams.

use std::cell::Cell;

use dxpu_cuda_wire::{Kind, Result, Status};

use super::context::{current, synchronised};
use super::graph::{adopt, no_edge_data, with_edges};
use super::lookup::caller_runtime;
use crate::ffi::{In, Out, PER_THREAD, Word, value};
use crate::session::{existing, local, session, state};

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: u64 = 2;

/// A thread's own default stream, and the generation of the context that it is in.
struct Own(Cell<(u64, u64)>);

impl Drop for Own {
    fn drop(&mut self) {
        if let ((stream @ 1.., _), Some(_)) = (self.0.get(), existing()) {
            let _ = call!(cuStreamDestroy_v2(stream));
        }
    }
}

thread_local! {
    static OWN: Own = const { Own(Cell::new((0, 0))) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
    /// What `cuStreamGetCaptureInfo` last pointed this thread to.
    static DEPENDENCIES: Cell<Vec<u64>> = const { Cell::new(Vec::new()) };
}

/// Turns the names for a thread's default stream into a stream's handle.
pub(crate) fn resolve(stream: u64) -> Result<u64> {
    if stream != PER_THREAD_STREAM && (stream != 0 || !PER_THREAD.get()) {
        return Ok(stream);
    }
    let generation = state()?.generation;
    let own = OWN.try_with(|own| match own.0.get() {
        (stream @ 1.., made_in) if made_in == generation => Ok(stream),
        _ => value(|out| cuStreamCreate(out, 0)).inspect(|&stream| own.0.set((stream, generation))),
    });
    // In a thread's last destructors, the legacy stream is the one that is ordered after it.
    own.unwrap_or(Ok(1))
}

pub(super) fn check(stream: u64) -> Result {
    let stream = resolve(stream)?;
    local()?.state().handles.get(stream, Kind::Stream).map(drop)
}

/// Whether the box has to be asked about capture.
pub(super) fn any_capture() -> Result<bool> {
    Ok(!state()?.known.captures.is_empty())
}

pub(super) fn is_capturing(stream: u64) -> Result<bool> {
    Ok(any_capture()? && value::<u32>(|status| call!(cuStreamIsCapturing(stream, status)))? != 0)
}

/// The one flag of recording an event, and of waiting for one, is for captures.
pub(super) fn check_event_flags(stream: u64, flags: u32) -> Result {
    match flags {
        0 => Ok(()),
        1 if is_capturing(stream)? => Ok(()),
        1 => Err(Status::ILLEGAL_STATE),
        _ => Err(Status::INVALID_VALUE),
    }
}

/// Has the stream run `function` on the host, or else gives it the error that ended the context.
fn call_back(stream: u64, function: impl Fn(Result) + Send + Sync + 'static) -> Result {
    let session = check(stream).and_then(|()| session())?;
    let number = session.check().and_then(|()| is_capturing(stream));
    let number = number.map(|in_graph| session.add_callback(function, in_graph))?;
    call!(Callback(stream, number)).inspect_err(|_| session.callbacks.remove(number))
}

pub(super) fn run_on(stream: u64, function: impl Fn() + Send + Sync + 'static) -> Result {
    call_back(stream, move |result| _ = result.map(|()| function()))
}

/// Runs `function` after the stream's work: before returning, unless the stream is being captured.
pub(super) fn run_in_turn(stream: u64, function: impl Fn() + Send + Sync + 'static) -> Result {
    if is_capturing(stream)? {
        run_on(stream, function)
    } else {
        cuStreamSynchronize(stream).map(|()| function())
    }
}

export!(
    #[also(cudaStreamCreateWithPriority)]
    fn cuStreamCreateWithPriority(out: Out<'_, u64>, flags: u32, priority: i32) {
        if flags > 1 {
            return Err(Status::INVALID_VALUE);
        }
        call!(cuStreamCreateWithPriority(out, flags, priority))?;
        state()?.known.stream_contexts.insert(out.get()?, current());
        Ok(())
    }

    #[also(cudaStreamCreateWithFlags)]
    fn cuStreamCreate(out: Out<'_, u64>, flags: u32) {
        cuStreamCreateWithPriority(out, flags, 0)
    }

    fn cudaStreamCreate(out: Out<'_, u64>) {
        cuStreamCreate(out, 0)
    }

    #[also(cudaStreamDestroy, cuStreamDestroy)]
    fn cuStreamDestroy_v2(stream: u64) {
        state()?.known.captures.remove(&stream);
        state()?.known.stream_contexts.remove(&stream);
        call!(cuStreamDestroy_v2(stream))
    }

    #[also(cudaStreamSynchronize)]
    #[with(_ptsz)]
    fn cuStreamSynchronize(stream: u64) {
        synchronised(call!(cuStreamSynchronize(stream)))
    }

    #[also(cudaStreamQuery)]
    #[with(_ptsz)]
    fn cuStreamQuery(stream: u64) {
        synchronised(call!(cuStreamQuery(stream)))
    }

    #[also(cudaStreamWaitEvent)]
    #[with(_ptsz)]
    fn cuStreamWaitEvent(stream: u64, event: u64, flags: u32) {
        check_event_flags(stream, flags)
            .and_then(|()| call!(cuStreamWaitEvent(stream, event, flags)))
    }

    #[also(cudaStreamGetFlags)]
    #[with(_ptsz)]
    fn cuStreamGetFlags(stream: u64, flags: Out<'_, u32>) {
        call!(cuStreamGetFlags(stream, flags))
    }

    #[also(cudaStreamGetPriority)]
    #[with(_ptsz)]
    fn cuStreamGetPriority(stream: u64, priority: Out<'_, i32>) {
        call!(cuStreamGetPriority(stream, priority))
    }

    #[also(cudaStreamGetId)]
    #[with(_ptsz)]
    fn cuStreamGetId(stream: u64, id: Out<'_, u64>) {
        call!(cuStreamGetId(stream, id))
    }

    #[also(cudaStreamGetDevice)]
    #[with(_ptsz)]
    fn cuStreamGetDevice(stream: u64, ordinal: Out<'_, i32>) {
        check(stream).and_then(|()| ordinal.set(0))
    }

    #[with(_ptsz)]
    fn cuStreamGetCtx(stream: u64, context: Out<'_, u64>) {
        check(stream)?;
        context.set(state()?.known.stream_contexts.get(&stream).copied().unwrap_or_else(current))
    }

    #[with(_ptsz)]
    fn cuStreamGetCtx_v2(stream: u64, context: Out<'_, u64>, green: Out<'_, u64>) {
        green.offer(0);
        cuStreamGetCtx(stream, context)
    }

    #[also(cudaStreamSetAttribute)]
    #[with(_ptsz)]
    fn cuStreamSetAttribute(stream: u64, key: u32, value: In<'_, u8>) {
        call!(cuStreamSetAttribute(stream, key, value))
    }

    #[also(cudaStreamGetAttribute)]
    #[with(_ptsz)]
    fn cuStreamGetAttribute(stream: u64, key: u32, value: Out<'_, u8>) {
        call!(cuStreamGetAttribute(stream, key, value))
    }

    #[also(cudaLaunchHostFunc)]
    #[with(_ptsz)]
    fn cuLaunchHostFunc(stream: u64, function: Option<extern "C" fn(u64)>, data: u64) {
        let function = function.ok_or(Status::INVALID_VALUE)?;
        run_on(stream, move || function(data))
    }

    #[also(cudaStreamAddCallback)]
    #[with(_ptsz)]
    fn cuStreamAddCallback(
        stream: u64,
        function: Option<extern "C" fn(u64, u32, u64)>,
        data: u64,
        flags: u32,
    ) {
        let function = function.filter(|_| flags == 0).ok_or(Status::INVALID_VALUE)?;
        if is_capturing(stream)? {
            return Err(Status::CAPTURE_UNSUPPORTED);
        }
        call_back(stream, move |result| function(stream, Status::code(&result), data))
    }

    #[also(cudaStreamBeginCapture)]
    #[with(_ptsz)]
    fn cuStreamBeginCapture_v2(stream: u64, mode: u32) {
        let stream = resolve(stream)?;
        call!(cuStreamBeginCapture_v2(stream, mode))?;
        state()?.known.captures.insert(stream);
        Ok(())
    }

    #[also(cudaStreamEndCapture)]
    #[with(_ptsz)]
    fn cuStreamEndCapture(stream: u64, graph: Out<'_, u64>) {
        let stream = resolve(stream)?;
        graph.offer(0);
        state()?.known.captures.remove(&stream);
        let ended = ask!(EndCapture(stream)).and_then(|reply| adopt(Kind::Graph, &reply, 0));
        // A call that failed while it was captured is missing from the graph.
        synchronised(ended.map(|ids| ids.into_iter().for_each(|id| graph.offer(id))))
    }

    #[also(cudaStreamIsCapturing)]
    #[with(_ptsz)]
    fn cuStreamIsCapturing(stream: u64, status: Out<'_, u32>) {
        if any_capture()? {
            call!(cuStreamIsCapturing(stream, status))
        } else {
            check(stream).and_then(|()| status.set(0))
        }
    }

    #[also(cudaStreamGetCaptureInfo_v2)]
    #[with(_ptsz)]
    fn cuStreamGetCaptureInfo_v2(
        stream: u64,
        status: Out<'_, u32>,
        id: Out<'_, u64>,
        graph: Out<'_, u64>,
        nodes: Out<'_, *const u64>,
        count: Out<'_, usize>,
    ) {
        if !any_capture()? {
            return check(stream).and_then(|()| status.set(0));
        }
        let reply = ask!(CaptureInfo(stream))?;
        let (head, rest) = reply.split_at_checked(24).ok_or(Status::UNKNOWN)?;
        let [now, number, captured]: [u64; 3] = bytemuck::pod_read_unaligned(head);
        if captured != 0 {
            adopt(Kind::Graph, &head[16..], 0)?;
            let dependencies = adopt(Kind::Node, rest, captured)?;
            graph.offer(captured);
            nodes.offer(dependencies.as_ptr());
            count.offer(dependencies.len());
            DEPENDENCIES.set(dependencies);
        }
        id.offer(number);
        status.set(now as u32)
    }

    #[also(cudaStreamGetCaptureInfo_v3)]
    #[with(_ptsz)]
    fn cuStreamGetCaptureInfo_v3(
        stream: u64,
        status: Out<'_, u32>,
        id: Out<'_, u64>,
        graph: Out<'_, u64>,
        nodes: Out<'_, *const u64>,
        edges: Out<'_, u64>,
        count: Out<'_, usize>,
    ) {
        no_edge_data(edges.word())?;
        cuStreamGetCaptureInfo_v2(stream, status, id, graph, nodes, count)
    }

    #[with(_ptsz)]
    fn cuStreamGetCaptureInfo(stream: u64, status: Out<'_, u32>, id: Out<'_, u64>) {
        cuStreamGetCaptureInfo_v2(stream, status, id, Out::NULL, Out::NULL, Out::NULL)
    }

    /// CUDA 13 gave this name the parameters of `_v3`.
    #[with(_ptsz)]
    fn cudaStreamGetCaptureInfo(
        stream: u64,
        status: Out<'_, u32>,
        id: Out<'_, u64>,
        graph: Out<'_, u64>,
        nodes: Out<'_, *const u64>,
        edges: Out<'_, u64>,
        count: Out<'_, usize>,
    ) {
        if !any_capture()? || caller_runtime() == 12 {
            return cuStreamGetCaptureInfo(stream, status, id);
        }
        cuStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, edges, count)
    }

    #[with(_ptsz)]
    fn cuStreamUpdateCaptureDependencies(stream: u64, nodes: In<'_, u64>, count: u64, flags: u32) {
        call!(cuStreamUpdateCaptureDependencies(stream, nodes, count, flags))
    }

    #[also(cudaStreamUpdateCaptureDependencies_v2)]
    #[with(_ptsz)]
    fn cuStreamUpdateCaptureDependencies_v2(
        stream: u64,
        nodes: In<'_, u64>,
        edges: u64,
        count: u64,
        flags: u32,
    ) {
        no_edge_data(edges)?;
        cuStreamUpdateCaptureDependencies(stream, nodes, count, flags)
    }

    #[with(_ptsz)]
    fn cudaStreamUpdateCaptureDependencies(
        stream: u64,
        nodes: In<'_, u64>,
        third: u64,
        fourth: u64,
        fifth: u64,
    ) {
        let [edges, count, flags] = with_edges([third, fourth, fifth]);
        cuStreamUpdateCaptureDependencies_v2(stream, nodes, edges, count, flags as u32)
    }

    /// Only remembered: the box captures in the relaxed mode.
    #[also(cudaThreadExchangeStreamCaptureMode)]
    fn cuThreadExchangeStreamCaptureMode(mode: Out<'_, u32>) {
        mode.set(CAPTURE_MODE.replace(mode.get()?))
    }
);
