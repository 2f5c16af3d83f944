//! The CPU executor's streams and events, which order work as CUDA's do.

use std::collections::HashMap;
use std::sync::PoisonError;

use dxpu_cuda_wire::{Handles, Result, Status};

use super::engine::{Engine, Mark, Stamp, Work};

const LEGACY: u64 = Handles::LEGACY_STREAM;
/// `CU_STREAM_NON_BLOCKING`.
const NON_BLOCKING: u32 = 1;
/// `CUDA_ERROR_STREAM_CAPTURE_IMPLICIT`.
const CAPTURE_IMPLICIT: Status = Status(906);

#[derive(Default)]
pub(super) struct Stream {
    pub(super) flags: u32,
    /// Started by its first work.
    engine: Option<Engine>,
    /// The stream that began the capture which this one is in.
    pub(super) capture: Option<u64>,
}

#[derive(Default)]
struct Event {
    timed: bool,
    /// The work that it was last recorded after.
    after: Option<Vec<Mark>>,
    stamp: Stamp,
    /// As a stream's, if it was last recorded in a capture.
    capture: Option<u64>,
}

#[derive(Default)]
pub(super) struct Streams {
    streams: HashMap<u64, Stream>,
    events: HashMap<u64, Event>,
    /// The ends of streams that were destroyed while they had work.
    retired: Vec<Mark>,
    /// By the stream that began each. The order of the calls is one that the graph allows.
    captures: HashMap<u64, Vec<Work>>,
}

impl Stream {
    fn end(&self) -> Option<Mark> {
        self.engine.as_ref().map(Engine::end).filter(|end| !end.is_reached())
    }

    fn follows_legacy(&self) -> bool {
        self.flags & NON_BLOCKING == 0
    }
}

impl Streams {
    pub(super) fn stream(&mut self, stream: u64) -> &mut Stream {
        self.streams.entry(stream.max(LEGACY)).or_default()
    }

    pub(super) fn add_event(&mut self, event: u64, timed: bool) {
        self.events.insert(event, Event { timed, ..Event::default() });
    }

    pub(super) fn destroy(&mut self, handle: u64) {
        self.retired.retain(|end| !end.is_reached());
        let _ = self.end_capture(handle);
        self.retired.extend(self.streams.remove(&handle).and_then(|stream| stream.end()));
        self.events.remove(&handle);
    }

    /// The unfinished work of the streams that `count`, none of which may be in a capture.
    fn ends(&self, count: impl Fn(&Stream) -> bool, refusal: Status) -> Result<Vec<Mark>> {
        let streams = || self.streams.values().filter(|stream| count(stream));
        if streams().any(|stream| stream.capture.is_some()) {
            return Err(refusal);
        }
        Ok(streams().filter_map(Stream::end).chain(self.retired.iter().cloned()).collect())
    }

    /// What the stream's next work would wait for.
    fn ahead_of(&mut self, stream: u64) -> Result<Vec<Mark>> {
        if stream <= LEGACY {
            return self.ends(Stream::follows_legacy, CAPTURE_IMPLICIT);
        }
        let (legacy, own) = (self.stream(LEGACY).end(), self.stream(stream));
        Ok(legacy.filter(|_| own.follows_legacy()).into_iter().chain(own.end()).collect())
    }

    pub(super) fn queue(&mut self, stream: u64, work: Vec<Work>) -> Result {
        if let Some(origin) = self.stream(stream).capture {
            self.captures.entry(origin).or_default().extend(work);
            return Ok(());
        }
        let (ahead, slot) = (self.ahead_of(stream)?, &mut self.stream(stream).engine);
        let engine = slot.take().map_or_else(Engine::start, Ok)?;
        slot.insert(engine).push(ahead, work);
        Ok(())
    }

    pub(super) fn end_capture(&mut self, origin: u64) -> Result<Vec<Work>> {
        let work = self.captures.remove(&origin).ok_or(Status::ILLEGAL_STATE)?;
        let streams = self.streams.values_mut().map(|stream| &mut stream.capture);
        for capture in streams.chain(self.events.values_mut().map(|event| &mut event.capture)) {
            capture.take_if(|begun_by| *begun_by == origin);
        }
        Ok(work)
    }

    fn event(&mut self, event: u64) -> Result<&mut Event> {
        self.events.get_mut(&event).ok_or(Status::INVALID_HANDLE)
    }

    fn record(&mut self, event: u64, stream: u64) -> Result {
        self.event(event)?.capture = self.stream(stream).capture;
        if self.event(event)?.capture.is_none() {
            let stamp = Stamp::default();
            self.queue(stream, vec![Work::Fire(stamp.clone())])?;
            let after = Some(self.stream(stream).end().into_iter().collect());
            let event = self.event(event)?;
            (event.after, event.stamp) = (after, stamp);
        }
        Ok(())
    }

    fn follow(&mut self, stream: u64, event: u64) -> Result {
        if let Some(origin) = self.event(event)?.capture {
            self.stream(stream).capture.get_or_insert(origin);
            return Ok(());
        }
        let after = self.event(event)?.after.clone().unwrap_or_default();
        self.queue(stream, after.into_iter().map(Work::After).collect())
    }

    /// The calls that take nothing but handles.
    pub(super) fn call(&mut self, name: &str, arguments: &[u64]) -> Result {
        let everything = |all: &Self| all.ends(|_| true, Status::CAPTURE_UNSUPPORTED);
        let ahead = match (name, arguments) {
            ("cuCtxSynchronize", _) => everything(self)?,
            ("cuStreamQuery" | "cuStreamSynchronize", &[stream]) => match self.stream(stream) {
                Stream { capture: Some(_), .. } => return Err(Status::CAPTURE_UNSUPPORTED),
                own if stream > LEGACY => own.end().into_iter().collect(),
                _ => self.ahead_of(stream)?,
            },
            ("cuEventQuery" | "cuEventSynchronize", &[event]) => {
                self.event(event)?.after.clone().unwrap_or_default()
            }
            ("cuCtxRecordEvent", &[_, event]) => {
                self.event(event)?.after = Some(everything(self)?);
                return Ok(());
            }
            ("cuEventRecordWithFlags", &[event, stream, _]) => return self.record(event, stream),
            ("cuStreamWaitEvent", &[stream, event, _]) => return self.follow(stream, event),
            ("cuStreamBeginCapture_v2", &[..=LEGACY, _]) => {
                return Err(Status::CAPTURE_UNSUPPORTED);
            }
            ("cuStreamBeginCapture_v2", &[stream, _]) => {
                if self.stream(stream).capture.is_some() {
                    return Err(Status::ILLEGAL_STATE);
                }
                self.stream(stream).capture = Some(stream);
                self.captures.insert(stream, Vec::new());
                return Ok(());
            }
            _ => return Err(Status::NOT_SUPPORTED),
        };
        if name.ends_with("Synchronize") {
            ahead.iter().for_each(Mark::wait);
        }
        if ahead.iter().all(Mark::is_reached) { Ok(()) } else { Err(Status::NOT_READY) }
    }

    pub(super) fn elapsed(&mut self, start: u64, end: u64) -> Result<f32> {
        let mut fired = |event: u64| {
            let event = self.event(event)?;
            if !event.timed || event.after.is_none() {
                return Err(Status::INVALID_HANDLE);
            }
            event.stamp.lock().unwrap_or_else(PoisonError::into_inner).ok_or(Status::NOT_READY)
        };
        let (start, end) = (fired(start)?, fired(end)?);
        Ok(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    }
}
