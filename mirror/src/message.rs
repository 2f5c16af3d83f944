//! The mirror's vendor-defined messages. Payloads are little-endian 64-bit words.

use std::collections::VecDeque;
use std::ops::Range;

use dxpu_tlp::config::reg::DXPU_VENDOR;
use dxpu_tlp::message::VENDOR_1;
use dxpu_tlp::{Bdf, Class, Header, MAX_PAYLOAD, Routing, Sink, Tlp};

use crate::Error;

/// The upper bytes of the vendor's dword: "M" and the version.
const FAMILY: u32 = 0x4d02_0000;

const OFFER: u32 = FAMILY | 1;
const MAP: u32 = FAMILY | 2;
const UNMAP: u32 = FAMILY | 3;
const CONTROL: u32 = FAMILY | 4;
const CHANGES: u32 = FAMILY | 5;
const FLUSH: u32 = FAMILY | 6;
const FLUSHED: u32 = FAMILY | 7;
const ECHO: u32 = FAMILY | 8;

/// Pinning memory takes the box a while. It is asked for an echo after so many bytes of maps and
/// unmaps, so that no access times out behind gigabytes of them.
pub(crate) const PIECE: u64 = 64 << 20;

const RUN_HEADER: usize = 16;
/// In a run's count: it has no masks.
const WHOLE: u32 = 1 << 31;

/// Whether `header` starts a message of the mirror's, of any version.
pub fn is_ours(header: &Header) -> bool {
    let (vendor, kind) = header.vendor();
    header.kind().is_message()
        && header.message_code() == VENDOR_1
        && (vendor, kind >> 24) == (DXPU_VENDOR, FAMILY >> 24)
}

/// Whether `header` starts a message of the host's that matters only once another TLP has followed.
pub fn can_wait(header: &Header) -> bool {
    is_ours(header) && matches!(header.vendor().1, MAP | UNMAP | CHANGES)
}

/// Neighbouring pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stretch {
    pub(crate) address: u64,
    pub(crate) size: u64,
    /// Under which the first is kept, or zero. Tickets run on as addresses do.
    pub(crate) ticket: u64,
}

impl Stretch {
    pub(crate) fn range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }

    pub(crate) fn ticket_of(&self, page: u64) -> u64 {
        if self.ticket == 0 { 0 } else { self.ticket.wrapping_add(page - self.address) }
    }

    /// Takes `next` in, if that follows on and this is no whole piece yet.
    pub(crate) fn join(&mut self, next: Self) -> bool {
        let follows = self.size < PIECE
            && self.range().end == next.address
            && self.ticket_of(next.address) == next.ticket;
        self.size += if follows { next.size } else { 0 };
        follows
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message<'a> {
    /// From the box: this device needs a mirror, of at most `limit` bytes.
    Offer { limit: u64 },
    /// These pages exist, as they were kept or else zero. `serial` tells them from earlier ones.
    Map { pages: Stretch, serial: u32, writable: bool },
    /// With a ticket, the writable pages are kept as they were at the last `Flushed`.
    Unmap(Stretch),
    /// The driver polls these bytes.
    Control { address: u64, size: u64 },
    /// Its sender has `heard` so many of the other side's.
    Changes { heard: u64, runs: &'a [u8] },
    /// Asks for all of the device's changes, and then for `Flushed`.
    Flush { token: u64 },
    /// `ordered`: the box knows the control ranges.
    Flushed { token: u64, ordered: bool },
    /// The box sends it back, to show that it has come this far.
    Echo,
}

impl<'a> Message<'a> {
    pub(crate) fn parse(tlp: &Tlp<'a>) -> Result<Self, Error> {
        let (_, kind) = tlp.header.vendor();
        let (words, rest) = tlp.payload.as_chunks();
        let word = |index: usize| u64::from_le_bytes(words[index]);
        let pages = || Stretch { address: word(0), size: word(1), ticket: word(2) };
        Ok(match (kind, words.len(), rest.len()) {
            (OFFER, 1, 0) => Self::Offer { limit: word(0) },
            (MAP, 4, 0) => Self::Map {
                pages: pages(),
                serial: word(3) as u32,
                writable: word(3) >> 32 & 1 == 1,
            },
            (UNMAP, 3, 0) => Self::Unmap(pages()),
            (CONTROL, 2, 0) => Self::Control { address: word(0), size: word(1) },
            (CHANGES, 1.., 0) => Self::Changes { heard: word(0), runs: &tlp.payload[8..] },
            (FLUSH, 1, 0) => Self::Flush { token: word(0) },
            (FLUSHED, 2, 0) => Self::Flushed { token: word(0), ordered: word(1) & 1 == 1 },

            (ECHO, 0, 0) => Self::Echo,
            _ => return Err(Error::Message(kind)),
        })
    }

    fn encode(self) -> (u32, Vec<u8>) {
        let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
        match self {
            Self::Offer { limit } => (OFFER, words(&[limit])),
            Self::Map { pages: Stretch { address, size, ticket }, serial, writable } => (
                MAP,
                words(&[address, size, ticket, u64::from(serial) | u64::from(writable) << 32]),
            ),
            Self::Unmap(Stretch { address, size, ticket }) => {
                (UNMAP, words(&[address, size, ticket]))
            }
            Self::Control { address, size } => (CONTROL, words(&[address, size])),
            Self::Changes { heard, runs } => (CHANGES, [&heard.to_le_bytes(), runs].concat()),
            Self::Flush { token } => (FLUSH, words(&[token])),
            Self::Flushed { token, ordered } => (FLUSHED, words(&[token, ordered.into()])),

            Self::Echo => (ECHO, Vec::new()),
        }
    }

    pub(crate) fn unexpected(self) -> Error {
        Error::Message(self.encode().0)
    }
}

/// Neighbouring words of one page, each with a mask of its bytes that count, unless all do.
pub(crate) struct Run<'a> {
    pub(crate) address: u64,
    pub(crate) serial: u32,
    pub(crate) masks: Option<&'a [u8]>,
    pub(crate) words: &'a [[u8; 8]],
}

impl<'a> Run<'a> {
    /// Takes the next run off the payload of a `Changes`.
    pub(crate) fn take(payload: &mut &'a [u8]) -> Result<Self, Error> {
        let mut parse = || {
            let (address, rest) = payload.split_first_chunk()?;
            let (serial, rest) = rest.split_first_chunk()?;
            let (count, rest) = rest.split_first_chunk()?;
            let (address, count) = (u64::from_le_bytes(*address), u32::from_le_bytes(*count));
            let (masked, count) = (count & WHOLE == 0, (count & !WHOLE) as usize);
            let (masks, rest) =
                rest.split_at_checked(usize::from(masked) * count.next_multiple_of(8))?;
            let (words, rest) = rest.split_at_checked(8 * count)?;
            *payload = rest;
            let fits = address.is_multiple_of(8)
                && address % crate::PAGE + 8 * count as u64 <= crate::PAGE;
            let (serial, masks, words) =
                (u32::from_le_bytes(*serial), masked.then(|| &masks[..count]), words.as_chunks().0);
            fits.then_some(Self { address, serial, masks, words })
        };
        parse().ok_or(Error::Message(CHANGES))
    }
}

/// Messages that wait for room on the link, in order.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) requester: Bdf,
    /// How many `Changes` this side has made, and how many it has applied.
    pub(crate) changes: u64,
    pub(crate) heard: u64,
    queue: VecDeque<(u32, Vec<u8>)>,
}

impl Outbox {
    pub(crate) fn push(&mut self, message: Message<'_>) {
        self.queue.push_back(message.encode());
    }

    /// Adds a run, in as many pieces as it takes to fill each message.
    pub(crate) fn push_run(&mut self, mut run: Run<'_>) {
        let (flag, eight_words) = if run.masks.is_some() { (0, 72) } else { (WHOLE, 64) };
        let room = |payload: &[u8]| {
            MAX_PAYLOAD.saturating_sub(payload.len() + RUN_HEADER) / eight_words * 8
        };
        while !run.words.is_empty() {
            let payload = match self.queue.back_mut() {
                Some((CHANGES, payload)) if room(payload) > 0 => payload,
                _ => {
                    let mut payload = Vec::with_capacity(MAX_PAYLOAD);
                    payload.extend_from_slice(&self.heard.to_le_bytes());
                    self.changes += 1;
                    &mut self.queue.push_back_mut((CHANGES, payload)).1
                }
            };
            let count = run.words.len().min(room(payload));
            payload.extend_from_slice(&run.address.to_le_bytes());
            payload.extend_from_slice(&run.serial.to_le_bytes());
            payload.extend_from_slice(&(count as u32 | flag).to_le_bytes());
            if let Some(masks) = &mut run.masks {
                payload.extend_from_slice(&masks[..count]);
                payload.resize(payload.len().next_multiple_of(8), 0);
                *masks = &masks[count..];
            }
            payload.extend_from_slice(run.words[..count].as_flattened());
            run.address = run.address.wrapping_add(8 * count as u64);
            run.words = &run.words[count..];
        }
    }

    pub(crate) fn waiting(&self) -> usize {
        self.queue.len()
    }

    /// Sends all but the last `keep` messages, and says whether `out` had room for them.
    pub(crate) fn send(&mut self, out: &mut dyn Sink, keep: usize) -> bool {
        while self.queue.len() > keep && out.ready(Class::Posted) {
            let Some((kind, payload)) = self.queue.pop_front() else { break };
            let header = Header::message(self.requester, Routing::Local, VENDOR_1, payload.len());
            out.send(&header.with_vendor(DXPU_VENDOR, kind).carrying(&payload));
        }
        self.queue.len() <= keep
    }
}
