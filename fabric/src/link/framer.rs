//! Packs TLPs into frames, in the memory from which they are sent and, if need be, sent again.

use std::collections::VecDeque;

use dxpu_tlp::crc::Crc;
use dxpu_tlp::memory::{Region, Span};
use dxpu_tlp::{Header, Kind, MAX_TLP, Outgoing};

use crate::frame::{HEADER, MAX_FRAME, RECORD_OVERHEAD, Record, TLP_SEQUENCE_MASK, Terms, record};

/// Memory beyond the window, for the burst that began inside it and for wrapping.
pub(crate) const SLACK: usize = (16 << 10) + 3 * MAX_FRAME;

/// Bytes of a frame of answers to small reads. A jumbo frame could hold all that a device has tags
/// for, and the device would then stand still while that crosses the cable.
const ANSWERS: usize = 1500;

/// A TLP of more bytes than this is likely to be followed by others.
const LONG: usize = 2048;

/// A `Data` frame that has not been acknowledged.
pub(super) struct Frame {
    /// Its place in the ring, counted without wrapping, and in the ring's memory.
    position: u64,
    pub(super) offset: usize,
    pub(super) length: usize,
}

pub(super) struct Framer {
    pub(super) ring: Region,
    /// Finished frames, oldest first.
    pub(super) frames: VecDeque<Frame>,
    /// Bytes of frames that were finished since this was last cleared.
    pub(super) fresh_bytes: usize,
    /// The frame being filled.
    position: u64,
    offset: usize,
    length: usize,
    records: u16,
    sequence: u16,
    /// The size to which frames are built now; the ring has room for that of the terms.
    max_frame: usize,
    /// Whether another process reads the ring itself.
    is_shared: bool,
    terms: Terms,
    whole: Vec<u8>,
}

impl Framer {
    /// `ring` holds the window and [`SLACK`].
    pub(super) fn new(ring: Region, terms: Terms, is_shared: bool) -> Self {
        Self {
            ring,
            frames: VecDeque::new(),
            fresh_bytes: 0,
            position: 0,
            offset: 0,
            length: HEADER,
            records: 0,
            sequence: 0,
            max_frame: terms.max_frame.into(),
            is_shared,
            terms,
            whole: Vec::with_capacity(MAX_TLP),
        }
    }

    pub(super) fn limit(&mut self, max_frame: usize) {
        self.max_frame = max_frame;
    }

    #[inline]
    fn used(&self) -> usize {
        self.frames.front().map_or(0, |oldest| (self.position - oldest.position) as usize)
    }

    #[inline]
    pub(super) fn is_filling(&self) -> bool {
        self.records > 0
    }

    /// Whether another burst may begin.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.frames.len() < self.terms.window_frames.into()
            && self.used() < self.terms.window_bytes as usize
    }

    /// Ends the frame being filled, if it holds anything.
    #[inline]
    pub(super) fn finish(&mut self) {
        if self.records == 0 {
            return;
        }
        let Self { position, offset, length, .. } = *self;
        self.frames.push_back(Frame { position, offset, length });
        self.fresh_bytes += length;
        let (mut step, largest) = (length.next_multiple_of(64), usize::from(self.terms.max_frame));
        if offset + step + largest > self.ring.len() {
            step = self.ring.len() - offset;
        }
        self.position += step as u64;
        self.offset = if offset + step == self.ring.len() { 0 } else { offset + step };
        (self.length, self.records) = (HEADER, 0);
        assert!(self.used() + largest <= self.ring.len(), "TLPs were sent without room");
    }

    /// With nothing in the ring, starts again at its beginning, which is still in the cache.
    pub(super) fn rewind(&mut self) {
        if self.frames.is_empty() && self.records == 0 && self.offset >= 16 << 10 {
            self.offset = 0;
        }
    }

    /// Bytes of content for which the frame being filled has room.
    #[inline]
    fn space(&self) -> usize {
        self.max_frame.saturating_sub(self.length + RECORD_OVERHEAD)
    }

    #[inline]
    pub(super) fn push(&mut self, tlp: &Outgoing<'_>) {
        let (size, sequence) = (tlp.size(), self.next_sequence());
        if size > self.space() {
            if HEADER + RECORD_OVERHEAD + size > self.max_frame {
                return self.push_in_pieces(tlp, sequence);
            }
            self.finish();
        }
        if !tlp.prefixes.is_empty() || tlp.digest.is_some() {
            let whole = self.flatten(tlp);
            self.push_record(record::TLP, sequence, (&whole).into());
            self.whole = whole;
            return;
        }
        self.push_plain(&tlp.header, tlp.payload, sequence);
    }

    /// Like a `push` of each TLP of a run.
    pub(super) fn push_run(&mut self, first: Header, payloads: Span<'_>, count: usize) {
        let (size, step) = (first.tlp_size(), first.payload_size());
        let is_awaited = first.kind() == Kind::CplD && first.byte_count() <= 512;
        let answers = if self.is_shared { MAX_FRAME } else { ANSWERS };
        if step <= 256 {
            // Longer ones ask for themselves, as their CRC is taken.
            payloads.expect_more();
        }
        for index in 0..count {
            let (header, payload) = (first.nth_in_run(index), payloads.slice(index * step, step));
            if is_awaited && self.length + size > answers {
                self.finish();
            }
            if size > self.space() {
                self.push(&header.carrying(payload));
            } else {
                let sequence = self.next_sequence();
                self.push_plain(&header, payload, sequence);
            }
        }
    }

    #[inline]
    fn next_sequence(&mut self) -> u16 {
        let next = (self.sequence + 1) & TLP_SEQUENCE_MASK;
        std::mem::replace(&mut self.sequence, next)
    }

    /// For a TLP that fits, without prefixes or ECRC.
    #[inline(always)]
    fn push_plain(&mut self, header: &Header, payload: Span<'_>, sequence: u16) {
        let (at, size) = (self.offset + self.length, header.size() + payload.len());
        if self.is_shared && size > LONG {
            // The reader's cache still has the ring's lines from the last time round.
            self.ring.expect_write(at + size, size);
        }
        self.ring.write(at, &Record::head(record::TLP, sequence, size));
        let crc = Crc::link(sequence).copy_tlp(header, payload, &self.ring, at + 4);
        self.end_record(size, crc);
    }

    /// Takes one copy of a payload that its owner may be changing, so that every CRC agrees.
    fn flatten(&mut self, tlp: &Outgoing<'_>) -> Vec<u8> {
        let mut whole = std::mem::take(&mut self.whole);
        whole.clear();
        tlp.encode(&mut whole);
        whole
    }

    /// As the paper does: a header packet with the TLP's CRC, then data packets.
    fn push_in_pieces(&mut self, tlp: &Outgoing<'_>, sequence: u16) {
        let whole = self.flatten(tlp);
        let (header, mut rest) = whole.split_at(tlp.prefixes.len() + tlp.header.size());
        let mut head = [0; 32 + 16 + 4];
        let head = &mut head[..header.len() + 4];
        head[..header.len()].copy_from_slice(header);
        head[header.len()..].copy_from_slice(&Crc::link(sequence).update(&whole).finish());
        if head.len() > self.space() {
            self.finish();
        }
        self.push_record(record::HEAD, sequence, (&*head).into());
        let total = rest.len();
        while !rest.is_empty() {
            if self.space() == 0 {
                self.finish();
            }
            let (piece, left) = rest.split_at(rest.len().min(self.space()));
            self.push_record(record::DATA, (total - rest.len()) as u16, piece.into());
            rest = left;
        }
        self.whole = whole;
    }

    fn push_record(&mut self, kind: u8, aux: u16, content: Span<'_>) {
        let (at, head) = (self.offset + self.length, Record::head(kind, aux, content.len()));
        self.ring.write(at, &head);
        let crc = Record::crc_start(head).copy_to_region(content, &self.ring, at + 4);
        self.end_record(content.len(), crc);
    }

    #[inline(always)]
    fn end_record(&mut self, content: usize, crc: Crc) {
        self.ring.write(self.offset + self.length + 4 + content, &crc.finish());
        self.length += content + RECORD_OVERHEAD;
        self.records += 1;
        if self.records == self.terms.batch {
            self.finish();
        }
    }
}
