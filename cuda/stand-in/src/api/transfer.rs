//! How a copy is carried out, whichever function asked for it.

use std::sync::atomic::Ordering;

use dxpu_cuda_wire::layout::{Copy3d, Side, Transfer};
use dxpu_cuda_wire::{Host, Mode, Result, Status};

use super::context::synchronised;
use super::stream::{self, cuStreamSynchronize};
use crate::ffi::unsupported;
use crate::session::{Session, session, state, stats};

/// `CU_MEMORYTYPE_UNIFIED`: the address says where it is.
pub(super) const UNIFIED: u32 = 4;

/// The longest copies in that travel inside their command. For pageable memory that saves a wait,
/// and for pinned memory only the device's read.
const INLINE_PAGEABLE: u64 = 64 << 10;
const INLINE_PINNED: u64 = 4 << 10;

/// When a copy's call returns.
#[derive(Clone, Copy)]
pub(super) enum When {
    /// On the null stream, and once the copy is over.
    Blocking,
    /// On this stream, and as soon as the memory allows.
    On(u64),
}

/// Settles where each side is, and clears what that leaves unused.
pub(super) fn locate(copy: Copy3d) -> Result<Copy3d> {
    let state = state()?;
    let locate = |side: Side| {
        if !matches!(side.memory, Side::HOST | Side::DEVICE | UNIFIED) {
            return unsupported("a copy to or from an array");
        }
        let start = side.start(0).filter(|&start| start != 0).ok_or(Status::INVALID_VALUE)?;
        let pitch = if copy.height == 1 && copy.depth == 1 { copy.width } else { side.pitch };
        let height = if copy.depth == 1 { copy.height } else { side.height };
        // One row, or one slice, may start anywhere.
        let x = if copy.height == 1 && copy.depth == 1 { 0 } else { side.x };
        let y = if copy.depth == 1 { 0 } else { side.y };
        if pitch < copy.width.saturating_add(x) || height < copy.height.saturating_add(y) {
            return Err(Status::INVALID_VALUE);
        }
        let on_device = state.is_device(start)
            || (side.memory == Side::DEVICE && state.pinned.around(start).is_none());
        Ok(if on_device {
            Side::on_device(start, pitch, height)
        } else {
            Side::on_host(start, pitch, height)
        })
    };
    Ok(Copy3d { from: locate(copy.from)?, to: locate(copy.to)?, ..copy })
}

/// How to send a call that touches this device memory. If the host does not know it to be all
/// there, it waits for the box's verdict, since CUDA gives this error at once.
pub(super) fn mode_for(start: u64, pitch: u64, width: u64, rows: u64) -> Result<Option<Mode>> {
    let span = pitch.saturating_mul(rows - 1).saturating_add(width);
    // The driver takes a size that wraps for a small one.
    start.checked_add(span).ok_or(Status::INVALID_VALUE)?;
    Ok((!state()?.known.device.holds(start, span)).then_some(Mode::Wait))
}

pub(super) fn transfer(copy: Copy3d, when: When) -> Result {
    let session = session()?;
    if copy.width == 0 || copy.height == 0 || copy.depth == 0 {
        return session.link.check();
    }
    let (copy, blocking) = (locate(copy)?, matches!(when, When::Blocking));
    let stream = stream::resolve(if let When::On(stream) = when { stream } else { 0 })?;
    let (host, device, flags) = match (copy.from.memory, copy.to.memory) {
        (Side::DEVICE, Side::DEVICE) => return on_device(&copy, stream),
        (Side::HOST, Side::HOST) => return on_host(&copy, stream),
        (Side::HOST, _) => (copy.from, copy.to, 0),
        _ => (copy.to, copy.from, Transfer::OUT),
    };
    let (width, height) = (copy.width, copy.height);
    for slice in 0..copy.depth {
        let starts = host.start(slice).zip(device.start(slice)).ok_or(Status::INVALID_VALUE)?;
        let mut rows = Transfer {
            host: starts.0,
            host_pitch: host.pitch,
            device: starts.1,
            device_pitch: device.pitch,
            width,
            height,
            flags,
        };
        let [span, _] = rows.spans()?;
        if host.pitch == width && device.pitch == width {
            rows =
                Transfer { host_pitch: span, device_pitch: span, width: span, height: 1, ..rows };
        }
        across(session, rows, stream, blocking)?;
        stats::COPIED[usize::from(flags != 0)].fetch_add(width * height, Ordering::Relaxed);
    }
    if blocking && flags == 0 { cuStreamSynchronize(stream) } else { Ok(()) }
}

fn on_device(copy: &Copy3d, stream: u64) -> Result {
    let mode = |side: Side| {
        let rows = side.height.saturating_mul(copy.depth - 1).saturating_add(copy.height);
        mode_for(side.device, side.pitch, copy.width, rows)
    };
    let mode = mode(copy.from)?.or(mode(copy.to)?);
    if copy.height == 1 && copy.depth == 1 {
        exchange!(mode, cuMemcpyDtoDAsync_v2(copy.to.device, copy.from.device, copy.width, stream))
            .result
    } else {
        exchange!(mode, cuMemcpy3DAsync_v2(copy, stream)).result
    }
}

fn on_host(copy: &Copy3d, stream: u64) -> Result {
    let Copy3d { from, to, width, height, depth } = *copy;
    from.start(depth).and(to.start(depth)).ok_or(Status::INVALID_VALUE)?;
    let run = move || {
        for (slice, row) in (0..depth).flat_map(|slice| (0..height).map(move |row| (slice, row))) {
            let at = |side: Side| side.host + (slice * side.height + row) * side.pitch;
            // SAFETY: the caller's own memory, on both sides.
            unsafe { (at(to) as *mut u8).copy_from(at(from) as *const u8, width as usize) };
        }
    };
    stream::run_in_turn(stream, run)
}

/// Copies between host and device.
fn across(session: &Session, mut rows: Transfer, stream: u64, blocking: bool) -> Result {
    let ([host_span, device_span], out) = (rows.spans()?, rows.has(Transfer::OUT));
    let (captured, host) = (stream::is_capturing(stream)?, rows.host..rows.host + host_span);
    let mut state = session.state();
    let pinned = state.pinned.holds(rows.host, host_span);
    if !pinned && state.pinned.around(rows.host).is_some_and(|(_, pinned)| pinned.memory.is_some())
    {
        return Err(Status::INVALID_VALUE);
    }
    let known = &mut state.known;
    known.graphs_write_host |= captured && out;
    known.copies_out.retain(|(_, ticket)| !ticket.is_done());
    // Pageable memory is read at the call, so only a blocking copy of it has to see earlier work.
    let overwritten = || {
        known.copies_out.iter().any(|(range, _)| range.start < host.end && host.start < range.end)
    };
    let in_turn = !out
        && (pinned || blocking)
        && (known.graphs_write_host || session.callbacks.any() || overwritten());
    let checked = known.device.holds(rows.device, device_span);
    drop(state);

    let small =
        rows.height == 1 && rows.width <= if pinned { INLINE_PINNED } else { INLINE_PAGEABLE };
    if small && checked && !(out || in_turn || captured) {
        return call!(Store(stream, rows.device, rows.width, rows.host));
    }
    let awaited =
        captured || !pinned || !checked || (blocking && out) || session.settings.no_pipelining;
    // CUDA prints what kernels printed when it waits for a stream. That wait runs beside the copy's.
    let flushes = blocking && out && checked && !captured;
    for (flag, set) in
        [(Transfer::IN_TURN, in_turn), (Transfer::AWAITED, awaited), (Transfer::CAPTURED, captured)]
    {
        rows.flags |= if set { flag } else { 0 };
    }
    // SAFETY: pinned memory lasts until `unpin` has waited, and other memory until we return. What
    // a graph's copy names must last as long as the graph, as in CUDA.
    let ticket = unsafe { session.start_copy(stream, rows, awaited && !flushes) }?;
    if flushes {
        let waited = cuStreamSynchronize(stream);
        stats::time_crossing(|| ticket.poll());
        return synchronised(session.link.check().and(waited));
    }
    if awaited {
        let result = session.wait(if out { "copy out" } else { "copy in" }, &ticket).result;
        return if out { synchronised(result) } else { result };
    }
    if out {
        session.state().known.copies_out.push((host, ticket));
    }
    Ok(())
}
