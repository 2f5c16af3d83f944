//! One host program's context, and what each of its calls does.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use dxpu_cuda_wire::layout::{Times, notice};
use dxpu_cuda_wire::{Call, Frame, Handles, Kind, Library, Param, Record, Result, Status, calls};

use super::copies::Copies;
use super::driver::{Driver, cu};
use super::hooks::Hooks;
use super::kernels::Kernels;
use super::landmark::Landmark;
use super::maths::Maths;
use super::renewal;
use super::staging::{Message, Shared};
use super::timing::Timing;
use super::waits::Waits;

/// `CU_CTX_SCHED_SPIN`.
const SPIN: u32 = 1;

pub(super) struct Session {
    pub(super) driver: Driver,
    pub(super) shared: Arc<Shared>,
    pub(super) handles: Handles,
    pub(super) maths: Maths,
    pub(super) timing: Option<Timing>,
    ordinal: u32,
    pub(super) context: Context,
}

/// All that ends with the context.
#[derive(Default)]
pub(super) struct Context {
    pub(super) real: u64,
    pub(super) copies: Copies,
    pub(super) hooks: Hooks,
    pub(super) kernels: Kernels,
    pub(super) waits: Waits,
    /// Graphs that are being captured, which `CaptureInfo` gave handles.
    pub(super) borrowed_graphs: Vec<u64>,
    pub(super) has_captured: bool,
}

/// A decoded call.
pub(super) struct Request<'a> {
    pub(super) call: &'static Call,
    pub(super) frame: &'a Frame,
    record: Record<'a>,
    /// What the host gets, before the call's `Out` parameters.
    pub(super) reply: Vec<u8>,
    /// The completion is somebody else's to send.
    handed_on: bool,
}

impl Request<'_> {
    /// The C arguments, of which the row has `N`.
    pub(super) fn arguments<const N: usize>(&self) -> [u64; N] {
        self.frame.arguments().try_into().expect("as many arguments as the row")
    }

    /// Each parameter with the host's word for it.
    pub(super) fn fields(&self) -> impl Iterator<Item = (Param, u64)> {
        self.call.fields(self.record.bytes)
    }

    /// The host's word for a parameter: for a handle, its shadow.
    pub(super) fn word(&self, index: usize) -> u64 {
        self.fields().nth(index).map_or(0, |(_, word)| word)
    }

    /// The real stream among its parameters.
    pub(super) fn stream(&self) -> Option<u64> {
        let index = self.call.params.iter().position(|param| *param == Param::Handle(Kind::Stream));
        Some(self.frame.arguments()[index?])
    }

    /// Takes over the completion, and returns its ID.
    pub(super) fn hand_on(&mut self) -> u32 {
        self.handed_on = true;
        self.record.id
    }
}

impl Session {
    pub(super) fn open(
        driver: Driver,
        ordinal: u32,
        shared: Arc<Shared>,
        timed: bool,
    ) -> Result<Self> {
        let (handles, timing) = (Handles::of_box(), timed.then(Timing::default));
        let (maths, context) = Default::default();
        if matches!(driver, Driver::Nvidia(_)) {
            renewal::begin();
        }
        let mut session = Self { driver, shared, handles, maths, timing, ordinal, context };
        session.make_context()?;
        Ok(session)
    }

    /// The primary context, because that is the one that the maths libraries' runtime uses.
    fn make_context(&mut self) -> Result {
        cu!(self.driver, cuDevicePrimaryCtxSetFlags_v2(self.ordinal, SPIN))?;
        cu!(self.driver, cuDevicePrimaryCtxRetain(&raw mut self.context.real, self.ordinal))?;
        cu!(self.driver, cuCtxSetCurrent(self.context.real))?;
        self.context.waits.landmark = Some(Landmark::new(&self.driver)?);
        self.pin_slots()
    }

    /// The driver frees all of the context's memory, and clears it before anybody else gets it.
    fn end_context(&mut self) {
        if self.context.real != 0 {
            // A context that has faulted fails these, and ends all the same.
            let _ = cu!(self.driver, cuCtxSynchronize());
            self.maths.forget(&self.handles);
            let _ = cu!(self.driver, cuDevicePrimaryCtxRelease_v2(self.ordinal));
            let _ = cu!(self.driver, cuDevicePrimaryCtxReset_v2(self.ordinal));
        }
        self.end_waits(Status::DEINITIALIZED);
        self.timing.iter_mut().for_each(Timing::forget_events);
        self.handles.clear();
        self.context = Context::default();
    }

    pub(super) fn execute(&mut self, record: Record<'_>, frame: &mut Frame) {
        let Some(call) = calls::find(record.opcode) else {
            return self.answer(record.id, record.opcode, Err(Status::NOT_SUPPORTED), Vec::new());
        };
        let start = self.timing.is_some().then(Instant::now);
        if let Err(status) = self.admit(call, record.bytes, frame) {
            return self.answer(record.id, record.opcode, Err(status), Vec::new());
        }
        let mut request = Request { call, frame, record, reply: Vec::new(), handed_on: false };
        let mut result = self.run(&mut request);
        if result.is_ok() {
            frame.finish(call, record.bytes, &mut self.handles, &mut request.reply);
        }
        if let (Some(timing), Some(start)) = (&mut self.timing, start) {
            timing.times.calls += start.elapsed().as_nanos() as u64;
        }
        if request.handed_on {
            // Half of it is under way and cannot be called back.
            result.unwrap_or_else(|status| self.lose(status));
            return;
        }
        // A library has its own word for a context that has faulted.
        if result.is_err_and(|status| status.library_code().is_some()) {
            result = self.probe().and(result);
        }
        self.answer(record.id, record.opcode, result, request.reply);
    }

    fn admit(&mut self, call: &'static Call, bytes: &[u8], frame: &mut Frame) -> Result {
        if !matches!(call.name, "Reset" | "Stats") {
            Status::check(self.shared.lost.load(Ordering::Acquire))?;
        }
        self.pin_down_waits();
        frame.decode(call, bytes, &self.handles, self.context.real, self.ordinal)
    }

    /// Completes a command, or if it was posted and failed, sends a notice.
    pub(super) fn answer(&self, id: u32, opcode: u16, result: Result, bytes: Vec<u8>) {
        if let Err(status) = result
            && status.is_sticky()
        {
            self.lose(status);
        }
        // A stream drains when its copies are abandoned, which is no success.
        let lost = self.shared.lost.load(Ordering::Acquire);
        let status =
            if lost != 0 && opcode != calls::Stats.opcode { lost } else { Status::code(&result) };
        if id != 0 {
            self.shared.send(Message::Complete { id, status, bytes });
        } else if status != 0 && lost == 0 {
            self.shared.notify(notice::FAILED, bytemuck::bytes_of(&[status, opcode.into()]));
        }
    }

    pub(super) fn lose(&self, status: Status) {
        if self.shared.lost.load(Ordering::Acquire) == 0 {
            self.shared.send(Message::Lost(status));
        }
    }

    /// Calls the function that the row names, with the host's arguments.
    pub(super) fn forward(&mut self, request: &Request<'_>) -> Result {
        let Call { name, params, library, .. } = *request.call;
        let arguments = request.frame.arguments();
        // SAFETY: the frame holds live handles, and arrays of the lengths that the row gives.
        unsafe {
            match library {
                Library::Executor => Err(Status::NOT_SUPPORTED),
                Library::Driver => self.driver.call(name, params, arguments),
                maths => self.maths.library(maths)?.call(name, params, arguments),
            }
        }
    }

    fn run(&mut self, request: &mut Request<'_>) -> Result {
        if request.stream().is_some() {
            let stream = request.fields().find(|(param, _)| *param == Param::Handle(Kind::Stream));
            self.context.waits.note_stream(stream.map_or(0, |(_, id)| id));
        }
        let stream = request.stream().unwrap_or(0);
        self.settle(request);
        match request.call.name {
            "Launch" => self
                .timed_kernel(stream, |session| session.launch(request))
                .inspect(|()| self.context.waits.last_launch = Some((stream, Instant::now()))),
            "cuGraphLaunch" => self.timed_kernel(stream, |session| session.forward(request)),
            "Copy" => self.copy(request),
            "Store" => self.store(request),
            "Callback" => self.callback(request),
            "cuMemcpyDtoDAsync_v2" => self.timed_copy(stream, |session| session.forward(request)),
            "cuMemcpy3DAsync_v2" => {
                self.timed_copy(stream, |session| session.on_device_only(request, 0))
            }
            "cuGraphAddMemcpyNode" => self.on_device_only(request, 4),
            "cuGraphExecMemcpyNodeSetParams" => self.on_device_only(request, 2),
            "cuCtxSynchronize" | "cuStreamSynchronize" | "cuEventSynchronize" => self.wait(request),
            "cuMemAllocAsync" | "cuMemAllocFromPoolAsync" | "cuDeviceSetMemPool" => {
                // Pools and their memory outlive the context.
                renewal::spend();
                self.forward(request)
            }
            "cuStreamDestroy_v2" => self.destroy_stream(request),
            "Load" => self.load(request),
            "LoadKept" => self.load_kept(request),
            "Link" => self.link(request),
            "CreatePool" => self.create_pool(request),
            "KernelNodeInfo" => self.kernel_node_info(request),
            "ListEdges" => self.list_edges(request),
            "FindInClone" => self.find_in_clone(request),
            "ListKernels" => self.list_kernels(request),
            "FindKernel" => self.find_kernel(request),
            "ClusterOccupancy" => self.cluster_occupancy(request),
            "AddKernelNode" | "SetKernelNode" | "SetExecKernelNode" => self.kernel_node(request),
            "ListNodes" | "ListNeighbours" => self.list_nodes(request),
            "cuStreamBeginCapture_v2" => self.begin_capture(request),
            "CaptureInfo" => self.capture_info(request),
            "EndCapture" => self.end_capture(request),
            "UpdateExec" => self.update_exec(request),
            "Hello" => self.hello(request),
            "Ping" => Ok(()),
            "Reset" => self.reset(),
            "Stats" => {
                request.reply.extend_from_slice(bytemuck::bytes_of(&self.times()));
                Ok(())
            }
            _ if request.call.library == Library::Driver => self.forward(request),
            _ => self.run_maths(request),
        }
    }

    fn hello(&mut self, request: &mut Request<'_>) -> Result {
        let mut device = self.driver.describe(self.ordinal)?;
        let [least, greatest] = &mut device.priorities;
        cu!(self.driver, cuCtxGetStreamPriorityRange(&raw mut *least, &raw mut *greatest))?;
        request.reply.extend_from_slice(bytemuck::bytes_of(&device));
        Ok(())
    }

    fn create_pool(&self, request: &Request<'_>) -> Result {
        // `CUmemPoolProps`: pinned memory that is not exported, on a device, and at most so much.
        let ([pool, ordinal, limit], mut properties) = (request.arguments(), [0u64; 11]);
        properties[..4].copy_from_slice(&[1, 1 | ordinal << 32, 0, limit]);
        cu!(self.driver, cuMemPoolCreate(pool, &raw const properties))
    }

    fn reset(&mut self) -> Result {
        self.end_context();
        self.shared.send_and_wait(Message::Restart);
        self.make_context().inspect_err(|&status| self.lose(status))
    }

    fn times(&mut self) -> Times {
        self.collect_times(true);
        Times {
            transfers: self.shared.transfer_time.load(Ordering::Relaxed),
            held: self.shared.held_time.load(Ordering::Relaxed),
            ..self.timing.as_ref().map(|timing| timing.times).unwrap_or_default()
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.lose(Status::UNKNOWN);
        }
        if cu!(self.driver, cuCtxSynchronize()).is_err() {
            renewal::spend();
        }
        renewal::end();
        self.end_context();
    }
}
