//! A link's transport, with its encryption, the time of this poll and the counters.

use std::io;

use dxpu_tlp::Time;
use dxpu_tlp::memory::Span;

use super::seal::{Key, Seal};
use crate::Counters;
use crate::frame::{self, Header, Kind, MAX_FRAME, Record, Route, TAG, flag};
use crate::transport::{Limits, Transport};

/// The most frames that are handed to the transport at once.
pub(super) const GROUP: usize = 64;

/// What came of looking for a frame.
pub(super) enum Received {
    Nothing,
    /// It has been counted.
    Dropped,
    /// Its records are in the buffer.
    Frame(Header),
    /// Sealed traffic of an epoch that is not running, which cannot be checked.
    Stale(Header),
}

pub(super) struct Wire {
    pub(super) transport: Box<dyn Transport>,
    /// The transport's [`crate::transport::Limits::burst`].
    pub(super) burst: usize,
    pub(super) cables: u8,
    pub(super) lane: u8,
    pub(super) now: Time,
    pub(super) counters: Counters,
    /// The first error of a send, until the link acts on it.
    pub(super) error: Option<io::Error>,
    pub(super) seal: Option<Seal>,
    control: Vec<u8>,
    /// Frames that cannot be sent from where they were built.
    copies: Vec<u8>,
}

impl Wire {
    pub(super) fn new(
        transport: Box<dyn Transport>,
        lane: u8,
        key: Option<Key>,
        now: Time,
    ) -> Self {
        let (counters, error, control, copies) = Default::default();
        let (Limits { burst, cables, .. }, seal) = (transport.limits(), key.map(Seal::new));
        Self { transport, burst, cables, lane, now, counters, error, seal, control, copies }
    }

    /// Bytes that sending adds to each frame.
    pub(super) fn overhead(&self) -> usize {
        if self.seal.is_some() { TAG } else { 0 }
    }

    /// Sends up to [`GROUP`] frames, all on one cable, sealed if need be and padded to `size`.
    #[inline]
    pub(super) fn send(&mut self, frames: &[Span<'_>], size: usize) {
        let bytes = |frame: &Span<'_>| size.max(frame.len() + self.overhead()) as u64;
        self.counters.bytes_sent += frames.iter().map(bytes).sum::<u64>();
        self.counters.frames_sent += frames.len() as u64;
        if self.seal.is_some() || size > 0 {
            self.send_copies(frames, size);
        } else {
            self.send_as_is(frames);
        }
    }

    #[inline]
    fn send_as_is(&mut self, frames: &[Span<'_>]) {
        if let Err(error) = self.transport.send(self.now, frames) {
            self.error.get_or_insert(error);
        }
    }

    fn send_copies(&mut self, mut frames: &[Span<'_>], size: usize) {
        let mut copies = std::mem::take(&mut self.copies);
        while !frames.is_empty() {
            // A burst at a time, so that it is still in the cache when the transport takes it.
            let (mut ends, mut count) = ([0; GROUP + 1], 0);
            copies.clear();
            for &frame in frames {
                if count > 0 && copies.len() + frame.len() + TAG > self.burst {
                    break;
                }
                match &mut self.seal {
                    Some(seal) => seal.seal(frame, &mut copies),
                    None => frame.append_to(&mut copies),
                }
                copies.resize(copies.len().max(ends[count] + size), 0);
                count += 1;
                ends[count] = copies.len();
            }
            let mut spans = [Span::EMPTY; GROUP];
            (0..count).for_each(|at| spans[at] = (&copies[ends[at]..ends[at + 1]]).into());
            self.send_as_is(&spans[..count]);
            frames = &frames[count..];
        }
        self.copies = copies;
    }

    pub(super) fn send_control(&mut self, header: Header, records: &[Record<'_>]) {
        let mut frame = std::mem::take(&mut self.control);
        header.encode(records, &mut frame);
        self.send(&[(&frame).into()], 0);
        self.control = frame;
    }

    /// Answers whoever sent the last frame, who may not be the peer.
    pub(super) fn reply(&mut self, header: Header, records: &[Record<'_>]) {
        header.encode(records, &mut self.control);
        self.copies.clear();
        match &mut self.seal {
            Some(seal) => seal.seal((&self.control).into(), &mut self.copies),
            None => self.copies.extend(&self.control),
        }
        self.counters.frames_sent += 1;
        self.transport.reply(self.now, &self.copies);
    }

    /// Takes the next frame, if it is intact, bears `route` and, where it is sealed, is authentic.
    #[inline]
    pub(super) fn receive(
        &mut self,
        route: Route,
        running: Option<u32>,
        buffer: &mut [u8; MAX_FRAME],
    ) -> io::Result<Received> {
        let Some(frame) = self.transport.receive(self.now)? else { return Ok(Received::Nothing) };
        let counters = &mut self.counters;
        let checked = Header::parse(frame).and_then(|mut header| {
            if header.route != route || header.lane != self.lane || header.link >= self.cables {
                counters.dropped_foreign += 1;
                return Ok(Received::Dropped);
            }
            let mut frame = frame;
            if (header.flags & flag::SEALED != 0) != self.seal.is_some() {
                counters.dropped_unauthentic += 1;
                return Ok(Received::Dropped);
            }
            if let Some(seal) = &mut self.seal {
                if matches!(header.kind, Kind::Data | Kind::Ack) && running != Some(header.epoch) {
                    return Ok(Received::Stale(header));
                }
                let Some(open) = seal.open(&header, frame) else {
                    counters.dropped_unauthentic += 1;
                    return Ok(Received::Dropped);
                };
                (header.length, frame) = (open.len() as u16, open.into());
            }
            frame::check_records(&header, frame, buffer).map(|_| Received::Frame(header))
        });
        Ok(checked.unwrap_or_else(|error| {
            *match error {
                frame::Error::HeaderCrc | frame::Error::RecordCrc(_) => {
                    &mut counters.dropped_corrupt
                }
                _ => &mut counters.dropped_malformed,
            } += 1;
            Received::Dropped
        }))
    }
}
