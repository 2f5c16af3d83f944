//! Waiting for the GPU without holding up the calls of the program's other threads.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use dxpu_cuda_wire::{Kind, Result, Status, calls};

use super::driver::{Driver, cu};
use super::landmark::Landmark;
use super::session::{Request, Session};

/// `CU_EVENT_DISABLE_TIMING`.
const UNTIMED: u32 = 2;
/// How often to ask whether a fault is why a copy makes no progress.
const PROBE_EVERY: Duration = Duration::from_millis(2);
/// No kernel is over so soon after its launch.
const SHORTEST_KERNEL: Duration = Duration::from_micros(4);
/// After this long the driver is asked instead, since a landmark would not show a fault.
const LANDMARK_TIME: Duration = Duration::from_micros(200);
/// The most waits at once: one for each of the program's threads.
const LIMIT: usize = 4096;

#[derive(Clone, Copy)]
enum Target {
    Stream(u64),
    /// By its shadow, since the host may end it meanwhile.
    Event(u64),
    /// An event of ours, at what was the end of a stream or of them all.
    Marker {
        event: u64,
        covers_all: bool,
    },
    Landmark {
        stream: u64,
        until: Instant,
    },
    Over(Result),
}

struct Wait {
    id: u32,
    opcode: u16,
    target: Target,
    /// Later commands have come.
    overtaken: bool,
}

#[derive(Default)]
pub(super) struct Waits {
    pending: Vec<Wait>,
    /// The shadow of the stream that was last given work, and so is likely to finish last.
    last_stream: u64,
    /// Other streams were too, since the last wait for the whole context.
    several_streams: bool,
    pub(super) landmark: Option<Landmark>,
    /// The driver's own wait may have chores: to print for a kernel, or to trim a memory pool.
    pub(super) has_chores: bool,
    /// The stream and time of the last command, if that was a launch.
    pub(super) last_launch: Option<(u64, Instant)>,
    /// A stream that is idle, as only its landmark has shown. The driver may still call it busy.
    unsettled: Option<u64>,
    /// An event after the last copy.
    probe: u64,
    probed: Option<Instant>,
}

impl Waits {
    pub(super) fn note_stream(&mut self, stream: u64) {
        self.several_streams |= std::mem::replace(&mut self.last_stream, stream) != stream;
    }
}

impl Wait {
    fn is_for_context(&self) -> bool {
        self.opcode == calls::cuCtxSynchronize.opcode
    }
}

/// An event after the work of a stream, or else of the whole context, for which a driver older than
/// CUDA 12.5 has no call.
fn marker(driver: &Driver, stream: Option<u64>, context: u64) -> Result<Target> {
    let mut event = 0u64;
    cu!(driver, cuEventCreate(&raw mut event, UNTIMED))?;
    let recorded = match stream {
        Some(stream) => cu!(driver, cuEventRecordWithFlags(event, stream, 0)),
        None => cu!(driver, cuCtxRecordEvent(context, event)),
    };
    recorded.inspect_err(|_| _ = cu!(driver, cuEventDestroy_v2(event)))?;
    Ok(Target::Marker { event, covers_all: stream.is_none() })
}

impl Session {
    pub(super) fn wait(&mut self, request: &mut Request<'_>) -> Result {
        if self.context.waits.pending.len() >= LIMIT {
            return Err(Status::OUT_OF_MEMORY);
        }
        let last = self.handles.get(self.context.waits.last_stream, Kind::Stream).unwrap_or(0);
        let target = match request.call.name {
            "cuEventSynchronize" => Target::Event(request.word(0)),
            "cuCtxSynchronize" if std::mem::take(&mut self.context.waits.several_streams) => {
                match marker(&self.driver, None, self.context.real) {
                    Err(Status::NOT_SUPPORTED) => Target::Stream(last),
                    marker => marker?,
                }
            }
            "cuStreamSynchronize" => self.end_of(request.stream().unwrap_or(last)),
            _ => Target::Stream(last),
        };
        self.context.waits.pending.push(Wait {
            id: request.hand_on(),
            opcode: request.call.opcode,
            target,
            overtaken: false,
        });
        Ok(())
    }

    /// The quickest way to learn of the end of a stream. A landmark is new work, which would wait for
    /// any that the null stream was given since, so it only ever follows a launch at once.
    fn end_of(&mut self, stream: u64) -> Target {
        let launched = self.context.waits.last_launch.take().filter(|(last, _)| *last == stream);
        let is_plain = || !self.context.waits.has_chores && self.is_capturing(stream) == Ok(false);
        let Some((_, at)) = launched.filter(|_| is_plain()) else { return Target::Stream(stream) };
        let now = Instant::now();
        if now - at > SHORTEST_KERNEL {
            match cu!(self.driver, cuStreamQuery(stream)) {
                Err(Status::NOT_READY) => {}
                result => return Target::Over(result),
            }
        }
        let free = self.context.waits.landmark.as_mut().filter(|landmark| landmark.is_reached());
        match free.map(|landmark| landmark.place(&self.driver, stream)) {
            Some(Ok(())) => Target::Landmark { stream, until: now + LANDMARK_TIME },
            _ => Target::Stream(stream),
        }
    }

    /// Called for each command, once it is decoded.
    pub(super) fn settle(&mut self, request: &Request<'_>) {
        let (waits, opcode) = (&mut self.context.waits, request.call.opcode);
        waits.has_chores |= opcode == calls::cuMemFreeAsync.opcode;
        waits.last_launch.take_if(|_| opcode != calls::cuStreamSynchronize.opcode);
        if let Some(stream) = waits.unsettled.take()
            && (opcode, request.stream()) != (calls::Launch.opcode, Some(stream))
        {
            // Should it fail, so will the command.
            let _ = cu!(self.driver, cuStreamSynchronize(stream));
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.context.waits.pending.is_empty() || self.shared.moving.load(Ordering::Relaxed)
    }

    /// Called before each command: a wait for a stream must not take in work that comes after it.
    pub(super) fn pin_down_waits(&mut self) {
        for wait in &mut self.context.waits.pending {
            if let Target::Stream(stream) | Target::Landmark { stream, .. } = wait.target {
                let mark = |stream| marker(&self.driver, stream, self.context.real);
                let all = wait.is_for_context().then(|| mark(None).ok()).flatten();
                wait.target = all
                    .map_or_else(|| mark(Some(stream)), Ok)
                    .unwrap_or_else(|status| Target::Over(Err(status)));
            }
            wait.overtaken = true;
        }
    }

    /// Completes the waits that are over. Returns whether there were any.
    pub(super) fn poll_waits(&mut self) -> bool {
        let mut pending = std::mem::take(&mut self.context.waits.pending);
        let before = pending.len();
        pending.retain_mut(|wait| match self.query(wait) {
            Err(Status::NOT_READY) => true,
            result => {
                self.answer(wait.id, wait.opcode, result, Vec::new());
                false
            }
        });
        self.context.waits.pending = pending;
        self.context.waits.pending.len() < before
    }

    /// Ends with the driver's own wait where that may have chores. By then it is quick.
    fn query(&mut self, wait: &mut Wait) -> Result {
        let mut whole_context = wait.is_for_context();
        match wait.target {
            Target::Stream(stream) => {
                cu!(self.driver, cuStreamQuery(stream))?;
                if !whole_context && self.context.waits.has_chores {
                    cu!(self.driver, cuStreamSynchronize(stream))?;
                }
            }
            Target::Event(id) => {
                let event = self.handles.get(id, Kind::Event)?;
                cu!(self.driver, cuEventQuery(event))?;
                cu!(self.driver, cuEventSynchronize(event))?;
            }
            Target::Marker { event, covers_all } => {
                cu!(self.driver, cuEventQuery(event))?;
                cu!(self.driver, cuEventSynchronize(event))?;
                cu!(self.driver, cuEventDestroy_v2(event))?;
                whole_context &= !(covers_all && wait.overtaken);
            }
            Target::Landmark { stream, until } => {
                let waits = &mut self.context.waits;
                if waits.landmark.as_ref().is_some_and(Landmark::is_reached) {
                    waits.unsettled = Some(stream);
                    return Ok(());
                }
                if Instant::now() > until {
                    wait.target = Target::Stream(stream);
                }
                return Err(Status::NOT_READY);
            }
            Target::Over(result) => return result,
        }
        if whole_context { cu!(self.driver, cuCtxSynchronize()) } else { Ok(()) }
    }

    pub(super) fn end_waits(&mut self, status: Status) {
        for wait in std::mem::take(&mut self.context.waits.pending) {
            self.answer(wait.id, wait.opcode, Err(status), Vec::new());
        }
    }

    /// Marks the end of a copy, for [`Self::probe`].
    pub(super) fn mark_copy(&mut self, stream: u64) -> Result {
        let probe = &mut self.context.waits.probe;
        if *probe == 0 {
            cu!(self.driver, cuEventCreate(&raw mut *probe, UNTIMED))?;
        }
        cu!(self.driver, cuEventRecordWithFlags(*probe, stream, 0))
    }

    /// Fails if the context has faulted.
    pub(super) fn probe(&self) -> Result {
        let (mut free, mut total) = (0u64, 0u64);
        let result = match self.context.waits.probe {
            0 => cu!(self.driver, cuMemGetInfo_v2(&raw mut free, &raw mut total)),
            event => cu!(self.driver, cuEventQuery(event)),
        };
        result.or_else(|status| if status.is_sticky() { Err(status) } else { Ok(()) })
    }

    /// After a fault the GPU writes no more words, and the data thread would wait for ever.
    pub(super) fn watch_for_faults(&mut self) {
        let probed = &mut self.context.waits.probed;
        if self.shared.moving.load(Ordering::Relaxed)
            && probed.is_none_or(|at| at.elapsed() > PROBE_EVERY)
        {
            *probed = Some(Instant::now());
            self.probe().unwrap_or_else(|status| self.lose(status));
        }
    }
}
