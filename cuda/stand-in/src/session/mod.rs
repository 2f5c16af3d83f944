//! The process's session with its GPU: opened by the first call that needs it, closed at exit.

mod callbacks;
mod connect;
mod link;
mod memo;
mod pump;
pub(crate) mod state;
pub(crate) mod stats;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use dxpu_cuda_wire::layout::{Device, Transfer, hello};
use dxpu_cuda_wire::settings::{PATH, Settings};
use dxpu_cuda_wire::{Call, Kind, Mode, Param, Result, Status, VERSION, calls};
use nix::sys::signal::{SigSet, SigmaskHow};

use self::callbacks::Callbacks;
use self::link::{Link, UNMAP};
pub(crate) use self::link::{Reply, Ticket};
use self::pump::Pump;
use self::state::State;
use crate::api;
use crate::ffi::{lock, say};

pub(crate) struct Session {
    pub(crate) settings: Settings,
    pub(crate) device: Device,
    pub(crate) link: &'static Link,
    pub(crate) callbacks: &'static Callbacks,
    state: Mutex<State>,
}

static SESSION: OnceLock<Result<Session>> = OnceLock::new();
/// This is a child that was forked after the session began. It has none of the session's threads.
static FORKED: AtomicBool = AtomicBool::new(false);

/// The session, opened if need be.
pub(crate) fn session() -> Result<&'static Session> {
    if FORKED.load(Ordering::Relaxed) {
        return Err(Status::NOT_INITIALIZED);
    }
    let mut first = false;
    let opened = SESSION.get_or_init(|| {
        first = true;
        Session::open()
    });
    if first && opened.is_ok() {
        api::maths::open_linked();
    }
    opened.as_ref().map_err(|status| *status)
}

/// The session, if it has been opened.
pub(crate) fn existing() -> Option<&'static Session> {
    SESSION.get().filter(|_| !FORKED.load(Ordering::Relaxed))?.as_ref().ok()
}

/// Whether `dxpu run` has a GPU for this process, which has not yet tried to take it.
pub(crate) fn is_promised() -> bool {
    SESSION.get().is_none() && std::env::var_os(PATH).is_some()
}

/// The session, for a getter that the host can answer by itself.
pub(crate) fn local() -> Result<&'static Session> {
    let session = session()?;
    if session.settings.no_local_getters {
        call!(Ping())?;
    }
    Ok(session)
}

/// What the host knows. No call may be made while it is held.
pub(crate) fn state() -> Result<MutexGuard<'static, State>> {
    Ok(session()?.state())
}

/// Makes a call, in `mode` or else its row's.
///
/// # Safety
/// `arguments` must be valid for the row.
pub(crate) unsafe fn exchange(
    call: &'static Call,
    arguments: &mut [u64],
    mode: Option<Mode>,
) -> Reply {
    let prepare = |arguments: &mut [u64]| {
        let session = session()?;
        session.check()?;
        for (argument, param) in arguments.iter_mut().zip(call.params) {
            if *param == Param::Handle(Kind::Stream) {
                *argument = api::stream::resolve(*argument)?;
            }
        }
        Ok(session)
    };
    // SAFETY: the caller's.
    let reply =
        prepare(arguments).and_then(|session| unsafe { session.exchange(call, arguments, mode) });
    reply.unwrap_or_else(|status| Err(status).into())
}

/// Starts a thread that takes none of the program's signals.
fn spawn(name: &str, body: impl FnOnce() + Send + 'static) {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
    let spawned = std::thread::Builder::new().name(name.to_owned()).spawn(body);
    let _ = before.map(|mask| mask.thread_set_mask());
    spawned.expect("starting a thread");
}

extern "C" fn after_fork() {
    FORKED.store(true, Ordering::Relaxed);
}

/// Runs after the program's own exit handlers and destructors, which may still call CUDA.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn close() {
        existing().inspect(|session| session.close());
        if !FORKED.load(Ordering::Relaxed) {
            api::strays::name_local_driver();
        }
    }
    close
};

impl Session {
    fn open() -> Result<Self> {
        api::strays::check_runtime()?;
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(after_fork)) };
        let settings = Settings::from_environment();
        let link: &Link = Box::leak(Box::new(Link::new().map_err(|_| Status::OPERATING_SYSTEM)?));
        let callbacks: &Callbacks = Box::leak(Box::default());
        spawn("dxpu-pump", move || {
            let pump = || match connect::open() {
                Ok(driver) => Pump::new(driver, link, callbacks).run().map_err(|error| {
                    say(format!("the pooled GPU is lost: {error}"));
                    (Status::DEVICE_UNAVAILABLE, String::new())
                }),
                Err(refusal) => Err(refusal),
            };
            let outcome = catch_unwind(AssertUnwindSafe(pump))
                .unwrap_or(Err((Status::UNKNOWN, String::new())));
            let (status, why) = outcome.err().unwrap_or((Status::DEINITIALIZED, String::new()));
            link.end(status, why);
        });

        let timed = if settings.stats.is_some() { hello::TIMED } else { 0 };
        let flags = timed | if settings.posted_writes { hello::POSTED_WRITES } else { 0 };
        let request = [VERSION, flags].map(u64::from);
        stats::ENABLED.store(timed != 0, Ordering::Relaxed);
        let ticket = link.send(calls::Hello.opcode, bytemuck::bytes_of(&request), true);
        let Reply { result, bytes } = stats::time_wait("cuInit", || link.wait(&ticket));
        let device = result
            .and_then(|()| bytemuck::try_pod_read_unaligned(&bytes).map_err(|_| Status::UNKNOWN));
        match device {
            Ok(device) => {
                Ok(Self { settings, device, link, callbacks, state: Mutex::new(State::new()) })
            }
            Err(status) => {
                link.closing.store(true, Ordering::SeqCst);
                link.bell.ring();
                let foreign = status.0 == dxpu_accel::protocol::status::UNKNOWN_OPCODE;
                if foreign {
                    say("no GPU: the device that was lent runs no CUDA commands");
                } else if !bytes.is_empty() {
                    say(format!("no GPU: {}", String::from_utf8_lossy(&bytes)));
                }
                Err(if foreign { Status::NO_DEVICE } else { status })
            }
        }
    }

    /// Gives the GPU back, so that the next process finds it free.
    fn close(&self) {
        let ask = |call: &Call, patience| {
            let ticket = self.link.send(call.opcode, &[], true);
            wait_up_to(patience, || ticket.is_done());
            if ticket.is_done() { self.link.wait(&ticket).bytes } else { Vec::new() }
        };
        if let Some(file) = &self.settings.stats {
            let reply = ask(&calls::Stats, PATIENCE);
            stats::report(file, bytemuck::try_pod_read_unaligned(&reply).unwrap_or_default());
        }
        // For what the last kernels printed. Behind a backlog, even to ask could hang.
        let is_drained = || self.link.commands.backlog() == 0;
        wait_up_to(PATIENCE / 8, is_drained);
        if is_drained() {
            ask(&calls::cuCtxSynchronize, PATIENCE / 8);
        }
        self.link.closing.store(true, Ordering::SeqCst);
        self.link.bell.ring();
        wait_up_to(PATIENCE, || self.link.has_ended());
    }

    /// Fails if the context is lost, or in a host function, where a wait would never end.
    pub(crate) fn check(&self) -> Result {
        if callbacks::INSIDE.get() { Err(Status::NOT_PERMITTED) } else { self.link.check() }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// # Safety
    /// `arguments` must be valid for the row.
    unsafe fn exchange(
        &self,
        call: &'static Call,
        arguments: &[u64],
        mode: Option<Mode>,
    ) -> Result<Reply> {
        let (mut guard, mode) = (self.state(), mode.unwrap_or(call.mode));
        let state = &mut *guard;
        let mut request = std::mem::take(&mut state.request);
        // SAFETY: the caller's.
        unsafe { call.encode(arguments, state, &mut request) }?;
        if let Some(reply) = state.known.memo.repeated(call, &request) {
            // SAFETY: the caller's.
            unsafe { call.deliver(arguments, &request, reply, &mut state.handles) }?;
            state.request = request;
            return Ok(Reply { result: Ok(()), bytes: reply.to_vec() });
        }
        let remembered = matches!(mode, Mode::Get | Mode::Set) && !self.settings.no_local_getters;
        let key = remembered.then(|| state.known.memo.key(call, &request));
        let known = key.as_ref().and_then(|key| state.known.memo.answer(key));
        let makes_handle =
            || call.params.iter().any(|param| matches!(param, Param::New(_) | Param::Part(_)));
        // Only the driver knows what a capture allows, and CUDA says so at the call.
        let may_be_captured =
            !state.known.captures.is_empty() && call.params.contains(&Param::Handle(Kind::Stream));
        let switched_off = self.settings.no_pipelining
            || may_be_captured
            || (self.settings.no_shadow_handles && makes_handle());
        let can_post =
            matches!((mode, known), (Mode::Post | Mode::Describe, _) | (Mode::Set, Some(_)))
                && !call.answers(&request)
                && !switched_off;

        let bytes = if let (Mode::Get, Some(answer)) = (mode, known) {
            if memo::fills(call) {
                stats::COMMANDS.fetch_add(1, Ordering::Relaxed);
                self.link.post(call.opcode, 0, &request);
            }
            answer.to_vec()
        } else if can_post {
            stats::COMMANDS.fetch_add(1, Ordering::Relaxed);
            self.link.post(call.opcode, 0, &request);
            Vec::new()
        } else {
            let ticket = self.send(call, &request, true);
            drop(guard);
            let reply = self.wait(call.name, &ticket);
            if reply.result == Err(Status::NOT_SUPPORTED) {
                say(format!("{} is not supported by the box's executor", call.name));
            }
            if reply.result.is_err() {
                return Ok(reply);
            }
            guard = self.state();
            key.into_iter().for_each(|key| guard.known.memo.learn(key, &reply.bytes));
            reply.bytes
        };
        // SAFETY: the caller's.
        unsafe { call.deliver(arguments, &request, &bytes, &mut guard.handles) }?;
        guard.known.memo.note(call, &request);
        if remembered && memo::fills(call) {
            guard.known.memo.expect_again(call, &request, &bytes);
        }
        request.shrink_to(64 << 10);
        guard.request = request;
        Ok(Reply { result: Ok(()), bytes })
    }

    fn send(&self, call: &Call, request: &[u8], awaited: bool) -> Arc<Ticket> {
        stats::COMMANDS.fetch_add(1, Ordering::Relaxed);
        self.link.send(call.opcode, request, awaited)
    }

    pub(crate) fn wait(&self, name: &'static str, ticket: &Ticket) -> Reply {
        let reply = stats::time_wait(name, || self.link.wait(ticket));
        Reply { result: self.link.check().and(reply.result), ..reply }
    }

    /// Starts a copy on a resolved stream.
    ///
    /// # Safety
    /// Its host memory must stay valid until the ticket is done, or if it is captured, until
    /// [`Self::unmap`].
    pub(crate) unsafe fn start_copy(
        &self,
        stream: u64,
        transfer: Transfer,
        awaited: bool,
    ) -> Result<Arc<Ticket>> {
        self.check()?;
        transfer.spans()?;
        let mut request = Vec::new();
        // SAFETY: the row reads a `Transfer`.
        unsafe {
            calls::Copy.encode(
                &[stream, &raw const transfer as u64],
                &mut *self.state(),
                &mut request,
            )
        }?;
        Ok(self.send(&calls::Copy, &request, awaited))
    }

    /// Ends graphs' hold on this host memory, by the time that a later call completes.
    pub(crate) fn unmap(&self, range: std::ops::Range<u64>) {
        self.link.post(UNMAP, 0, bytemuck::bytes_of(&[range.start, range.end]));
    }

    pub(crate) fn add_callback(
        &self,
        function: impl Fn(Result) + Send + Sync + 'static,
        in_graph: bool,
    ) -> u64 {
        self.callbacks.add(self.link, Arc::new(function), in_graph)
    }

    /// Replaces the box's context with a new one.
    pub(crate) fn reset(&self) -> Result {
        if callbacks::INSIDE.get() {
            return Err(Status::NOT_PERMITTED);
        }
        self.unmap(0..u64::MAX);
        let ticket = self.send(&calls::Reset, &[], true);
        match stats::time_wait(calls::Reset.name, || self.link.wait(&ticket)).result {
            // As in CUDA: the context that faulted has gone, and there can be no other.
            Err(status) if status.is_sticky() => {
                self.link.lose(Status::DEVICE_UNAVAILABLE);
                return Ok(());
            }
            result => result?,
        }
        let mut state = self.state();
        state.handles.clear();
        state.pinned = Default::default();
        (state.known, state.generation) = (Default::default(), state.generation + 1);
        self.callbacks.clear();
        self.link.recover();
        Ok(())
    }
}

/// An exit must not hang on a box that is busy or gone.
const PATIENCE: Duration = Duration::from_secs(2);

fn wait_up_to(patience: Duration, done: impl Fn() -> bool) {
    let deadline = Instant::now() + patience;
    while !done() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(200));
    }
}
