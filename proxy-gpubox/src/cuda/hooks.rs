//! The points at which a stream waits for the host, and what graphs hold for theirs.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use dxpu_cuda_wire::{Result, Status};
use dxpu_tlp::memory::Region;

use super::driver::cu;
use super::session::{Request, Session};
use super::staging::Message;

/// The most pinned memory that a context's graphs may hold for their copies.
const GRAPH_BYTES: usize = 4 << 30;
/// `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC` and `CU_GRAPH_USER_OBJECT_MOVE`.
const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

/// Runs on a thread of the driver's, and holds its stream up until it returns.
pub(super) type Hook = Box<dyn Fn() + Send + Sync>;

/// The addresses of the hooks that no graph has any more.
type Ended = Arc<Mutex<Vec<usize>>>;

#[derive(Default)]
pub(super) struct Hooks {
    /// Those in graphs, each with its copy's buffer, by address.
    held: HashMap<usize, (Box<Hook>, Option<Region>)>,
    ended: Ended,
    /// Buffers are used again, since to unpin one would wait for the GPU.
    spare: Vec<Region>,
    /// Every buffer that is pinned.
    buffers: Vec<Region>,
}

extern "C" fn run_hook(hook: *mut c_void) {
    // SAFETY: a hook of `held`, which stays there for as long as any graph has it.
    unsafe { (*hook.cast::<Hook>())() }
}

extern "C" fn run_hook_once(hook: *mut c_void) {
    // SAFETY: its maker gave up this box, and the driver calls us once.
    let hook = unsafe { Box::from_raw(hook.cast::<Hook>()) };
    hook();
}

impl Session {
    pub(super) fn callback(&mut self, request: &Request<'_>) -> Result {
        let ([stream, number], shared) = (request.arguments(), Arc::clone(&self.shared));
        let hook = move || shared.send_and_wait(|release| Message::Callback(number, release));
        if self.is_capturing(stream)? {
            self.capture_hook(stream, Box::new(hook), None)
        } else {
            self.hook(stream, Box::new(hook))
        }
    }

    pub(super) fn hook(&self, stream: u64, hook: Hook) -> Result {
        let hook = Box::into_raw(Box::new(hook));
        cu!(self.driver, cuLaunchHostFunc(stream, run_hook_once as *const (), hook))
    }

    /// The hook and the buffer last until the graph, its clones and their instances have all gone.
    pub(super) fn capture_hook(
        &mut self,
        stream: u64,
        hook: Hook,
        buffer: Option<Region>,
    ) -> Result {
        self.collect_hooks();
        let (hook, hooks) = (Box::new(hook), &mut self.context.hooks);
        let (address, ended) = (&raw const *hook as usize, Arc::clone(&hooks.ended));
        hooks.held.insert(address, (hook, buffer));
        let end: Hook =
            Box::new(move || ended.lock().unwrap_or_else(PoisonError::into_inner).push(address));
        let (mut status, mut graph, mut object) = (0u32, 0u64, 0u64);
        cu!(self.driver, cuLaunchHostFunc(stream, run_hook as *const (), address))?;
        cu!(
            self.driver,
            cuStreamGetCaptureInfo_v2(stream, &raw mut status, 0, &raw mut graph, 0, 0)
        )?;
        let (end, run) = (Box::into_raw(Box::new(end)), run_hook_once as *const ());
        cu!(self.driver, cuUserObjectCreate(&raw mut object, end, run, 1, NO_DESTRUCTOR_SYNC))?;
        cu!(self.driver, cuGraphRetainUserObject(graph, object, 1, MOVE))
    }

    fn collect_hooks(&mut self) {
        let Hooks { held, ended, spare, .. } = &mut self.context.hooks;
        for address in ended.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            spare.extend(held.remove(&address).and_then(|(_, buffer)| buffer));
        }
    }

    /// Pinned memory of at least this size, to be given to [`Self::capture_hook`].
    pub(super) fn graph_buffer(&mut self, bytes: usize) -> Result<Region> {
        self.collect_hooks();
        let Hooks { spare, buffers, .. } = &mut self.context.hooks;
        let fitting = (0..spare.len()).filter(|&index| spare[index].len() >= bytes);
        if let Some(index) = fitting.min_by_key(|&index| spare[index].len()) {
            return Ok(spare.swap_remove(index));
        }
        let bytes = bytes.min(GRAPH_BYTES + 1).next_multiple_of(4096);
        if buffers.iter().map(Region::len).sum::<usize>() + bytes > GRAPH_BYTES {
            return Err(Status::OUT_OF_MEMORY);
        }
        let buffer = Region::lazy(bytes).map_err(|_| Status::OUT_OF_MEMORY)?;
        cu!(self.driver, cuMemHostRegister_v2(buffer.as_ptr(), bytes, 0))?;
        buffers.push(buffer.clone());
        Ok(buffer)
    }
}
