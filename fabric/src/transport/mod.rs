//! How frames travel. Impairment and capture wrap any transport, so tests and users have the same tools.

mod cables;
mod capture;
mod endpoint;
mod eth;
mod impair;
mod memory;
mod options;
mod shm;
mod udp;

use std::io;
use std::os::fd::BorrowedFd;

use dxpu_tlp::Time;
use dxpu_tlp::memory::{Region, Span};

pub use self::cables::bundle;
pub use self::capture::Capture;
pub use self::endpoint::Endpoint;
pub use self::eth::Station;
pub use self::impair::{Delay, Impaired, Impairment, Outage};
pub use self::memory::pair;
pub(crate) use self::udp::any_port_for;
use crate::frame::Route;

/// What a transport can carry.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The largest packet that the network takes.
    pub mtu: usize,
    /// Bytes of such a packet that are not the frame's.
    pub overhead: usize,
    /// Bytes that can wait at this end without being lost.
    pub window_bytes: usize,
    /// Frames that can wait at this end without being lost.
    pub window_frames: usize,
    /// Bytes worth sending, or receiving, in one go.
    pub burst: usize,
    /// How many cables it has. A frame goes on the one that its header names.
    pub cables: u8,
    /// Whether `mtu` is sure to pass all the way. If not, the link finds out what does.
    pub exact_mtu: bool,
    /// Whether a send takes no system call, and a frame no time to cross.
    pub is_shared_memory: bool,
}

impl Limits {
    /// One cable that takes anything.
    pub const NONE: Self = Self {
        mtu: usize::MAX,
        overhead: 0,
        window_bytes: usize::MAX,
        window_frames: usize::MAX,
        burst: 64 << 10,
        cables: 1,
        exact_mtu: true,
        is_shared_memory: false,
    };
}

/// Carries frames to one peer, without blocking. It may lose, repeat, reorder or damage them; an
/// error means that the peer is known to be gone.
pub trait Transport: Send {
    /// What it can carry.
    fn limits(&self) -> Limits;

    /// Says which frames are wanted, for a transport that shares its address with other paths.
    fn expect(&mut self, _route: Route) {}

    /// Another socket to the same peer, for the frames of this lane. Each epoch's are asked for in
    /// order, from 1, once the last epoch's have been dropped.
    fn lane(&mut self, _lane: u8) -> io::Result<Box<dyn Transport>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Sends frames, all on one cable.
    fn send(&mut self, now: Time, frames: &[Span<'_>]) -> io::Result<()>;

    /// The next frame that has arrived, perhaps with padding.
    fn receive(&mut self, now: Time) -> io::Result<Option<Span<'_>>>;

    /// Whether another `receive` at once is cheap, or likely to find a frame.
    fn has_more(&self) -> bool {
        true
    }

    /// Sends a frame to whoever sent the last one, who may not be the peer.
    fn reply(&mut self, now: Time, frame: &[u8]) {
        // A stranger that is gone is no news.
        let _ = self.send(now, &[frame.into()]);
    }

    /// Makes whoever sent the last frame the peer.
    fn adopt_sender(&mut self) {}

    /// Memory in which to build an epoch's frames. A transport may send them from there without a
    /// copy, so a frame stays as it is until it is acknowledged.
    fn frame_memory(&mut self, bytes: usize) -> io::Result<Region> {
        Region::lazy(bytes)
    }

    /// Sends what it held back until `now`. Returns when it next has something to do.
    fn advance(&mut self, _now: Time) -> Time {
        Time::NEVER
    }

    /// Prepares for sleep, naming the descriptors that become readable when a frame arrives.
    /// Returns `false` if one is there already.
    fn park(&mut self, watch: &mut dyn FnMut(BorrowedFd<'_>)) -> bool;

    /// Follows each `park`.
    fn unpark(&mut self) {}
}
