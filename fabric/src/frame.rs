//! The frame format: a header, then records. All numbers are big-endian.
//!
//! Each byte is covered by one CRC. A CRC over bytes that end in their own CRC of the same
//! polynomial would add nothing, so the frame's CRC covers its header and each record has its own.

use dxpu_tlp::crc::Crc;
use dxpu_tlp::memory::Span;

/// The format's version.
pub const VERSION: u8 = 1;
/// Bytes of a frame's header.
pub const HEADER: usize = 64;
/// Bytes that a record adds to its content: 4 before, and a CRC after.
pub const RECORD_OVERHEAD: usize = 8;
/// Every peer takes frames of this size.
pub const MIN_FRAME: usize = 1200;
/// No frame is larger.
pub const MAX_FRAME: usize = 9216;
/// Bytes of a sealed frame's authentication tag.
pub const TAG: usize = 16;
/// The most cables that a path may have.
pub const MAX_CABLES: usize = 4;
/// The most lanes.
pub const MAX_LANES: u8 = 8;
/// Bytes of TLP that one credit pays for.
pub const CREDIT_BYTES: usize = 16;
/// The fewest credits of each class with which a peer may start.
pub const MIN_CREDITS: u32 = 512;
/// TLP sequence numbers are 12 bits wide, as on a PCIe link.
pub const TLP_SEQUENCE_MASK: u16 = 0xfff;

/// Offsets in the header.
#[allow(missing_docs, reason = "named after the fields of `Header`")]
pub mod offset {
    pub const VERSION: usize = 0;
    pub const KIND: usize = 1;
    pub const LENGTH: usize = 2;
    pub const SOURCE: usize = 4;
    pub const DESTINATION: usize = 8;
    pub const PATH: usize = 12;
    pub const EPOCH: usize = 16;
    pub const LANE: usize = 20;
    pub const LINK: usize = 21;
    pub const FLAGS: usize = 22;
    pub const SEQUENCE: usize = 24;
    pub const ACK: usize = 28;
    pub const STAMP: usize = 32;
    pub const ECHO: usize = 40;
    pub const HELD: usize = 44;
    pub const CREDITS: usize = 48;
    pub const CRC: usize = 60;
}

/// Bits of [`Header::flags`].
pub mod flag {
    /// Answer with an `Ack` frame at once.
    pub const POLL: u16 = 1;
    /// The records are encrypted, and the frame ends in a 16-byte authentication tag.
    pub const SEALED: u16 = 2;
    /// This `Data` frame has been sent before. Only for counting.
    pub const RESENT: u16 = 4;
}

/// Why bytes are not a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum Error {
    #[error("{0} bytes are too few for a frame's header")]
    Short(usize),
    #[error("frame format version {0}; this build speaks {VERSION}")]
    Version(u8),
    #[error("the header's CRC is wrong")]
    HeaderCrc,
    #[error("frame kind {0} is unknown")]
    Kind(u8),
    #[error("the frame's length {length} is not a multiple of 4 from 64 to {limit}")]
    Length { length: usize, limit: usize },
    #[error("the record at offset {0} runs past the frame's end")]
    RecordLength(usize),
    #[error("the CRC of the record at offset {0} is wrong")]
    RecordCrc(usize),
}

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// TLPs, under a sequence number.
    Data = 0,
    /// A full report of what has arrived.
    Ack = 1,
    /// The host asks for a new epoch.
    Hello = 2,
    /// The box grants it.
    Welcome = 3,
    /// That epoch is over, or never was.
    Close = 4,
}

/// One end of a path. A host's slot is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Address {
    /// The host's or box's node ID.
    pub node: u16,
    /// The slot in a box.
    pub slot: u16,
}

/// The paper's route header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Route {
    /// Who sends.
    pub source: Address,
    /// Who receives.
    pub destination: Address,
    /// The path's ID.
    pub path: u32,
}

impl Route {
    /// The route from a host to a slot.
    pub fn to_box(path: u32, host_node: u16, box_node: u16, slot: u16) -> Self {
        let source = Address { node: host_node, slot: 0 };
        Self { source, destination: Address { node: box_node, slot }, path }
    }

    /// The route of the answers.
    #[inline]
    pub fn reversed(self) -> Self {
        Self { source: self.destination, destination: self.source, path: self.path }
    }
}

/// A frame's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the frame is for.
    pub kind: Kind,
    /// Bytes of header and records. What follows them is padding.
    pub length: u16,
    /// From where to where.
    pub route: Route,
    /// Which use of the path.
    pub epoch: u32,
    /// Which of the path's threads, each with a socket of its own, it was sent by.
    pub lane: u8,
    /// Which cable it was sent on.
    pub link: u8,
    /// Of [`flag`].
    pub flags: u16,
    /// A `Data` frame's number. In a `Close`, the sender's newest epoch.
    pub sequence: u32,
    /// The first `Data` frame that has not arrived. In a `Close`, a size of packet that is lost.
    pub ack: u32,
    /// Counts every transmission on its lane and cable, from 1. Also the nonce of a sealed frame.
    pub stamp: u64,
    /// The low half of the highest stamp that has arrived.
    pub echo: u32,
    /// Nanoseconds since that stamp arrived.
    pub held: u32,
    /// All credits granted in this epoch: posted, non-posted, completion.
    pub credits: [u32; 3],
}

#[inline(always)]
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("N bytes")
}

impl Header {
    /// A frame without records, with every counter at zero.
    pub fn new(kind: Kind, route: Route, epoch: u32) -> Self {
        Self {
            kind,
            length: HEADER as u16,
            route,
            epoch,
            lane: 0,
            link: 0,
            flags: 0,
            sequence: 0,
            ack: 0,
            stamp: 0,
            echo: 0,
            held: 0,
            credits: [0; 3],
        }
    }

    /// Reads and checks the header of `frame`.
    #[inline]
    pub fn parse(frame: Span<'_>) -> Result<Self, Error> {
        if frame.len() < HEADER {
            return Err(Error::Short(frame.len()));
        }
        let mut bytes = [0; HEADER];
        frame.slice(0, HEADER).copy_to(&mut bytes);
        if bytes[offset::VERSION] != VERSION {
            return Err(Error::Version(bytes[offset::VERSION]));
        }
        if Crc::new().update(&bytes[..offset::CRC]).finish() != bytes[offset::CRC..] {
            return Err(Error::HeaderCrc);
        }
        let half = |at| u16::from_be_bytes(field(&bytes, at));
        let word = |at| u32::from_be_bytes(field(&bytes, at));
        let address = |at| Address { node: half(at), slot: half(at + 2) };
        let (length, limit) = (usize::from(half(offset::LENGTH)), frame.len().min(MAX_FRAME));
        if !(HEADER..=limit).contains(&length) || !length.is_multiple_of(4) {
            return Err(Error::Length { length, limit });
        }
        let kinds = [Kind::Data, Kind::Ack, Kind::Hello, Kind::Welcome, Kind::Close];
        let kind = bytes[offset::KIND];
        Ok(Self {
            kind: *kinds.get(usize::from(kind)).ok_or(Error::Kind(kind))?,
            length: length as u16,
            route: Route {
                source: address(offset::SOURCE),
                destination: address(offset::DESTINATION),
                path: word(offset::PATH),
            },
            epoch: word(offset::EPOCH),
            lane: bytes[offset::LANE],
            link: bytes[offset::LINK],
            flags: half(offset::FLAGS),
            sequence: word(offset::SEQUENCE),
            ack: word(offset::ACK),
            stamp: u64::from_be_bytes(field(&bytes, offset::STAMP)),
            echo: word(offset::ECHO),
            held: word(offset::HELD),
            credits: [0, 4, 8].map(|class| word(offset::CREDITS + class)),
        })
    }

    /// The header as sent.
    #[inline]
    pub fn to_bytes(&self) -> [u8; HEADER] {
        let mut bytes = [0; HEADER];
        let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
        let address =
            |end: Address| (u32::from(end.node) << 16 | u32::from(end.slot)).to_be_bytes();
        put(offset::VERSION, &[VERSION]);
        put(offset::KIND, &[self.kind as u8]);
        put(offset::LENGTH, &self.length.to_be_bytes());
        put(offset::SOURCE, &address(self.route.source));
        put(offset::DESTINATION, &address(self.route.destination));
        put(offset::PATH, &self.route.path.to_be_bytes());
        put(offset::EPOCH, &self.epoch.to_be_bytes());
        put(offset::LANE, &[self.lane]);
        put(offset::LINK, &[self.link]);
        put(offset::FLAGS, &self.flags.to_be_bytes());
        put(offset::SEQUENCE, &self.sequence.to_be_bytes());
        put(offset::ACK, &self.ack.to_be_bytes());
        put(offset::STAMP, &self.stamp.to_be_bytes());
        put(offset::ECHO, &self.echo.to_be_bytes());
        put(offset::HELD, &self.held.to_be_bytes());
        put(offset::CREDITS, self.credits.map(u32::to_be_bytes).as_flattened());
        let crc = Crc::new().update(&bytes[..offset::CRC]).finish();
        bytes[offset::CRC..].copy_from_slice(&crc);
        bytes
    }

    /// A whole frame: this header, with its length set, and `records`.
    pub fn encode(mut self, records: &[Record<'_>], out: &mut Vec<u8>) {
        out.clear();
        out.resize(HEADER, 0);
        for record in records {
            let head = Record::head(record.kind, record.aux, record.content.len());
            out.extend(head);
            out.extend_from_slice(record.content);
            out.extend(Record::crc_start(head).update(record.content).finish());
        }
        self.length = out.len() as u16;
        out[..HEADER].copy_from_slice(&self.to_bytes());
    }
}

/// Kinds of record, each with what its `aux` field and its content hold.
pub mod record {
    /// TLP sequence number; a whole TLP. The record's CRC is the TLP's LCRC.
    pub const TLP: u8 = 1;
    /// TLP sequence number; a TLP's prefixes and header, then its LCRC: the paper's header packet.
    pub const HEAD: u8 = 2;
    /// Offset behind the TLP's header; a piece of payload and ECRC: the paper's data packet.
    pub const DATA: u8 = 3;
    /// Zero; a bit for each frame from `ack` on that is held, the first in the first byte's top.
    pub const SACK: u8 = 5;
    /// Zero; [`super::Terms`].
    pub const TERMS: u8 = 6;
}

/// One record of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// Of [`record`].
    pub kind: u8,
    /// What its kind says.
    pub aux: u16,
    /// Whole dwords.
    pub content: &'a [u8],
}

impl Record<'_> {
    #[inline]
    pub(crate) fn head(kind: u8, aux: u16, content: usize) -> [u8; 4] {
        (u32::from(kind) << 28 | (content as u32 / 4) << 16 | u32::from(aux)).to_be_bytes()
    }

    #[inline]
    fn content_size(head: [u8; 4]) -> usize {
        4 * (u32::from_be_bytes(head) >> 16 & 0xfff) as usize
    }

    /// An LCRC leaves out the first two bytes. The TLP's own length vouches for them.
    #[inline]
    pub(crate) fn crc_start(head: [u8; 4]) -> Crc {
        match head[0] >> 4 {
            record::TLP => Crc::link(u16::from_be_bytes([head[2], head[3]])),
            _ => Crc::new().update(&head),
        }
    }
}

/// Copies the records of `frame` into `buffer`, checking each one's CRC on the way.
#[inline]
pub fn check_records<'a>(
    header: &Header,
    frame: Span<'_>,
    buffer: &'a mut [u8; MAX_FRAME],
) -> Result<Records<'a>, Error> {
    let (mut at, end) = (HEADER, usize::from(header.length));
    let word = |at| {
        let mut bytes = [0; 4];
        frame.slice(at, 4).copy_to(&mut bytes);
        bytes
    };
    while at < end {
        let head = word(at);
        let size = Record::content_size(head);
        if at + size + RECORD_OVERHEAD > end {
            return Err(Error::RecordLength(at));
        }
        let (head_copy, content) = buffer[at..at + 4 + size].split_at_mut(4);
        head_copy.copy_from_slice(&head);
        let crc = Record::crc_start(head).copy(frame.slice(at + 4, size), content);
        if crc.finish() != word(at + 4 + size) {
            return Err(Error::RecordCrc(at));
        }
        at += size + RECORD_OVERHEAD;
    }
    Ok(Records(&buffer[HEADER..end]))
}

/// The records that [`check_records`] found intact.
#[derive(Clone, Copy, Debug)]
pub struct Records<'a>(pub(crate) &'a [u8]);

impl<'a> Iterator for Records<'a> {
    type Item = Record<'a>;

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let (&head, rest) = self.0.split_first_chunk()?;
        let (content, rest) = rest.split_at(Record::content_size(head));
        self.0 = &rest[4..];
        Some(Record { kind: head[0] >> 4, aux: u16::from_be_bytes([head[2], head[3]]), content })
    }
}

/// What a `Hello` offers, and a `Welcome` settles: the smaller of each number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// Chosen by the host, anew for each attempt to connect.
    pub host_nonce: [u8; 16],
    /// Chosen by the box, on a sealed path.
    pub box_nonce: [u8; 16],
    /// Bytes of the largest frame.
    pub max_frame: u16,
    /// Lanes of the path.
    pub lanes: u8,
    /// Cables of the path.
    pub links: u8,
    /// `Data` frames that may be unacknowledged.
    pub window_frames: u16,
    /// The most records in a frame.
    pub batch: u16,
    /// Bytes after which a sender starts no new TLP until some are acknowledged.
    pub window_bytes: u32,
    /// Microseconds for which a software proxy should poll before it sleeps.
    pub spin_us: u32,
}

impl Terms {
    /// Bytes of this version's terms. A longer record's rest is ignored.
    pub const SIZE: usize = 48;

    /// `None` if the record is short, or a number is below what every peer must allow.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.get(..Self::SIZE)?;
        let terms = Self {
            host_nonce: field(bytes, 0),
            box_nonce: field(bytes, 16),
            max_frame: u16::from_be_bytes(field(bytes, 32)) & !3,
            lanes: bytes[34],
            links: bytes[35],
            window_frames: u16::from_be_bytes(field(bytes, 36)),
            batch: u16::from_be_bytes(field(bytes, 38)),
            window_bytes: u32::from_be_bytes(field(bytes, 40)),
            spin_us: u32::from_be_bytes(field(bytes, 44)),
        };
        let counts = [terms.lanes.into(), terms.links.into(), terms.window_frames, terms.batch];
        let sizes = [terms.max_frame.into(), terms.window_bytes as usize];
        (!counts.contains(&0) && sizes.iter().all(|&size| size >= MIN_FRAME)).then_some(terms)
    }

    /// The record's content.
    pub fn to_bytes(&self) -> Vec<u8> {
        [
            &self.host_nonce[..],
            &self.box_nonce,
            &self.max_frame.to_be_bytes(),
            &[self.lanes, self.links],
            &self.window_frames.to_be_bytes(),
            &self.batch.to_be_bytes(),
            &self.window_bytes.to_be_bytes(),
            &self.spin_us.to_be_bytes(),
        ]
        .concat()
    }

    /// What both can do, with the nonces of `self`.
    pub fn within(self, other: &Self) -> Self {
        Self {
            max_frame: self.max_frame.min(other.max_frame),
            lanes: self.lanes.min(other.lanes),
            links: self.links.min(other.links),
            window_frames: self.window_frames.min(other.window_frames),
            batch: self.batch.min(other.batch),
            window_bytes: self.window_bytes.min(other.window_bytes),
            spin_us: self.spin_us.min(other.spin_us),
            ..self
        }
    }
}

/// Whether wrapping counter `a` is past `b`.
#[inline]
pub fn after(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) > 0
}
