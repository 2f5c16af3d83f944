//! Contexts. All of a program's stand for the one that it has in the box, so they are local.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use dxpu_cuda_wire::{Result, Status};

use super::device::device;
use crate::ffi::{In, Out, lock, unsupported};
use crate::session::state::Owner;
use crate::session::{existing, local, session};

const PRIMARY: u64 = 0x0c00_0000_0000_0000;
/// The last change to what a context is, which is what CUDA reports as its version.
const CONTEXT_API: i32 = 3020;

struct Contexts {
    /// With the flags of each.
    created: BTreeMap<u64, u32>,
    primary_flags: u32,
    last: u64,
    primary_holders: u64,
}

static CONTEXTS: Mutex<Contexts> = Mutex::new(Contexts {
    created: BTreeMap::new(),
    primary_flags: 0,
    last: PRIMARY,
    primary_holders: 0,
});
/// The runtime holds the primary context.
static RUNTIME_BOUND: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CURRENT: Cell<u64> = const { Cell::new(0) };
    /// What was current before each push.
    static STACK: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

/// Any call to the runtime makes the primary context current, if none is.
pub(crate) fn bind_runtime() {
    if CURRENT.get() == 0 {
        CURRENT.set(PRIMARY);
    }
    if CURRENT.get() == PRIMARY && !RUNTIME_BOUND.load(Ordering::Relaxed) {
        RUNTIME_BOUND.store(true, Ordering::Relaxed);
    }
}

pub(super) fn current() -> u64 {
    if CURRENT.get() == 0 { PRIMARY } else { CURRENT.get() }
}

fn check(context: u64) -> Result {
    let live = context == PRIMARY || lock(&CONTEXTS).created.contains_key(&context);
    if live { Ok(()) } else { Err(Status::INVALID_CONTEXT) }
}

/// They choose how a thread waits, which here is always to poll for a while, then to sleep.
fn check_flags(flags: u32) -> Result {
    if flags <= 0xff && (flags & 7).count_ones() <= 1 { Ok(()) } else { Err(Status::INVALID_VALUE) }
}

fn with_flags<T>(context: u64, look: impl FnOnce(&mut u32) -> T) -> Result<T> {
    let Contexts { created, primary_flags, .. } = &mut *lock(&CONTEXTS);
    let flags = if context == PRIMARY { Some(primary_flags) } else { created.get_mut(&context) };
    flags.map(look).ok_or(Status::INVALID_CONTEXT)
}

fn primary_is_active() -> bool {
    lock(&CONTEXTS).primary_holders > 0 || RUNTIME_BOUND.load(Ordering::Relaxed)
}

/// Frees a context's memory. The last one to go takes everything with it, unless the program has a
/// library, which only a `reset` ends.
fn end(context: u64, reset: bool) -> Result {
    let Some(session) = existing() else { return Ok(()) };
    let others = !lock(&CONTEXTS).created.is_empty() || (context != PRIMARY && primary_is_active());
    if !others && (reset || session.state().known.libraries.is_empty()) {
        return session.reset();
    }
    let owned = session.state().known.device.remove_all(|owner| *owner == Owner::Context(context));
    owned.into_iter().try_for_each(|address| call!(cuMemFree_v2(address)))
}

/// Passes on the outcome of a call that waits for the GPU, where posted calls' failures surface.
pub(super) fn synchronised(result: Result) -> Result {
    session()?.link.take_deferred().and(result)
}

export!(
    fn cuDevicePrimaryCtxRetain(out: Out<'_, u64>, ordinal: i32) {
        device(ordinal).and_then(|_| out.set(PRIMARY))?;
        lock(&CONTEXTS).primary_holders += 1;
        Ok(())
    }

    #[also(cuDevicePrimaryCtxRelease)]
    fn cuDevicePrimaryCtxRelease_v2(ordinal: i32) {
        device(ordinal)?;
        let mut contexts = lock(&CONTEXTS);
        contexts.primary_holders =
            contexts.primary_holders.checked_sub(1).ok_or(Status::INVALID_CONTEXT)?;
        drop(contexts);
        if primary_is_active() { Ok(()) } else { end(PRIMARY, false) }
    }

    #[also(cuDevicePrimaryCtxReset)]
    fn cuDevicePrimaryCtxReset_v2(ordinal: i32) {
        if ordinal == 0 { end(PRIMARY, true) } else { Err(Status::INVALID_DEVICE) }
    }

    #[also(cudaThreadExit)]
    fn cudaDeviceReset() {
        end(PRIMARY, true)
    }

    fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: Out<'_, u32>, active: Out<'_, i32>) {
        device(ordinal)?;
        with_flags(PRIMARY, |known| flags.set(*known))?.and(active.set(primary_is_active().into()))
    }

    #[also(cuDevicePrimaryCtxSetFlags)]
    fn cuDevicePrimaryCtxSetFlags_v2(ordinal: i32, flags: u32) {
        device(ordinal).and(check_flags(flags))?;
        with_flags(PRIMARY, |known| *known = flags)
    }

    /// `valid` says whether `flags` count.
    fn cudaInitDevice(ordinal: i32, flags: u32, valid: u32) {
        if valid == 0 {
            device(ordinal).map(drop)
        } else {
            cuDevicePrimaryCtxSetFlags_v2(ordinal, flags)
        }
    }

    #[also(cuCtxSetFlags)]
    fn cudaSetDeviceFlags(flags: u32) {
        device(0).and(check_flags(flags))?;
        with_flags(current(), |known| *known = flags)
    }

    #[also(cuCtxGetFlags)]
    fn cudaGetDeviceFlags(flags: Out<'_, u32>) {
        device(0).and_then(|_| with_flags(current(), |known| flags.set(*known))?)
    }

    /// Programs ask this to learn whether they have a context.
    #[also(cudaGetDevice)]
    fn cuCtxGetDevice(out: Out<'_, i32>) {
        cuCtxGetDevice_v2(out, 0)
    }

    fn cuCtxGetDevice_v2(out: Out<'_, i32>, context: u64) {
        device(0)?;
        if context | CURRENT.get() == 0 { Err(Status::INVALID_CONTEXT) } else { out.set(0) }
    }

    fn cudaSetDevice(ordinal: i32) {
        device(ordinal)?;
        CURRENT.set(0);
        bind_runtime();
        Ok(())
    }

    fn cuCtxCreate_v2(out: Out<'_, u64>, flags: u32, ordinal: i32) {
        device(ordinal).and(out.needed()).and(check_flags(flags))?;
        let mut contexts = lock(&CONTEXTS);
        contexts.last += 16;
        let context = contexts.last;
        contexts.created.insert(context, flags);
        drop(contexts);
        cuCtxPushCurrent_v2(context).and(out.set(context))
    }

    fn cuCtxCreate_v3(out: Out<'_, u64>, _affinities: u64, count: i32, flags: u32, ordinal: i32) {
        if count == 0 {
            cuCtxCreate_v2(out, flags, ordinal)
        } else {
            unsupported("a context with execution affinity")
        }
    }

    /// `params` is `CUctxCreateParams`: affinities, their count, and a graphics client.
    fn cuCtxCreate_v4(out: Out<'_, u64>, params: In<'_, [u64; 3]>, flags: u32, ordinal: i32) {
        match params.get().unwrap_or_default() {
            [affinities, count, 0] => cuCtxCreate_v3(out, affinities, count as i32, flags, ordinal),
            _ => unsupported("a context shared with graphics"),
        }
    }

    #[also(cuCtxDestroy, cuCtxDetach)]
    fn cuCtxDestroy_v2(context: u64) {
        if lock(&CONTEXTS).created.remove(&context).is_none() {
            return Err(Status::INVALID_CONTEXT);
        }
        if CURRENT.get() == context {
            cuCtxPopCurrent_v2(Out::NULL)?;
        }
        end(context, false)
    }

    #[also(cuCtxPushCurrent)]
    fn cuCtxPushCurrent_v2(context: u64) {
        check(context)?;
        // A thread's last destructors run after its stack has gone.
        let _ = STACK.try_with(|stack| stack.borrow_mut().push(CURRENT.get()));
        CURRENT.set(context);
        Ok(())
    }

    #[also(cuCtxPopCurrent)]
    fn cuCtxPopCurrent_v2(out: Out<'_, u64>) {
        if CURRENT.get() == 0 {
            return Err(Status::INVALID_CONTEXT);
        }
        let before = STACK.try_with(|stack| stack.borrow_mut().pop()).ok().flatten();
        out.offer(CURRENT.replace(before.unwrap_or(0)));
        Ok(())
    }

    fn cuCtxSetCurrent(context: u64) {
        local()?;
        if context == 0 {
            return cuCtxPopCurrent_v2(Out::NULL).or(Ok(()));
        }
        check(context).map(|()| CURRENT.set(context))
    }

    fn cuCtxGetCurrent(out: Out<'_, u64>) {
        local().and_then(|_| out.set(CURRENT.get()))
    }

    fn cuCtxGetId(context: u64, id: Out<'_, u64>) {
        let context = if context == 0 { current() } else { context };
        check(context).and_then(|()| id.set((context - PRIMARY) / 16 + 1))
    }

    fn cuCtxGetApiVersion(_context: u64, version: Out<'_, i32>) {
        version.set(CONTEXT_API)
    }

    #[also(cudaDeviceSynchronize, cudaThreadSynchronize)]
    fn cuCtxSynchronize() {
        synchronised(call!(cuCtxSynchronize()))
    }

    fn cuCtxSynchronize_v2(_context: u64) {
        cuCtxSynchronize()
    }

    #[also(cudaDeviceGetLimit, cudaThreadGetLimit)]
    fn cuCtxGetLimit(value: Out<'_, u64>, limit: u32) {
        call!(cuCtxGetLimit(value, limit))
    }

    #[also(cudaDeviceSetLimit, cudaThreadSetLimit)]
    fn cuCtxSetLimit(limit: u32, value: u64) {
        call!(cuCtxSetLimit(limit, value))
    }

    #[also(cudaDeviceGetCacheConfig, cudaThreadGetCacheConfig)]
    fn cuCtxGetCacheConfig(config: Out<'_, u32>) {
        call!(cuCtxGetCacheConfig(config))
    }

    #[also(cudaDeviceSetCacheConfig, cudaThreadSetCacheConfig)]
    fn cuCtxSetCacheConfig(config: u32) {
        call!(cuCtxSetCacheConfig(config))
    }

    #[also(cudaCtxResetPersistingL2Cache)]
    fn cuCtxResetPersistingL2Cache() {
        call!(cuCtxResetPersistingL2Cache())
    }
);
