//! What one end of a link asks for.

use std::time::Duration;

use super::Key;
use super::framer::SLACK;
use crate::frame::{CREDIT_BYTES, MAX_FRAME, MAX_LANES, MIN_CREDITS, MIN_FRAME, Terms};
use crate::transport::Limits;

/// One end's wishes. The link runs with the smaller of each, and of what the transport allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The network's MTU, from 1280 to 9216.
    pub mtu: usize,
    /// Bytes that may be unacknowledged. Larger spans a longer network; smaller stays in cache.
    pub window_bytes: usize,
    /// Frames that may be unacknowledged, up to 8192.
    pub window_frames: u16,
    /// The most records in a frame. Fewer let the two ends overlap their work on a short burst.
    pub batch: u16,
    /// Threads at each end that carry the DMA of a function which can use them; up to 8.
    pub lanes: u8,
    /// How long the proxies poll after the last frame before they sleep.
    pub spin: Duration,
    /// How long a host waits for a box that does not answer.
    pub timeout: Duration,
    /// With a key, every frame is sealed and no other is taken. Both ends must agree.
    pub key: Option<Key>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mtu: 9000,
            window_bytes: 1 << 20,
            window_frames: 4096,
            batch: u16::MAX,
            lanes: 1,
            spin: Duration::from_millis(1),
            timeout: Duration::from_millis(1500),
            key: None,
        }
    }
}

impl Settings {
    /// The smallest and largest MTU.
    pub const MTUS: std::ops::RangeInclusive<usize> = 1280..=MAX_FRAME;
    /// The largest window.
    pub const MAX_WINDOW: usize = 16 << 20;
    /// Bytes of the ring in which the frames of the largest window are built.
    pub(crate) const MAX_RING: usize = Self::MAX_WINDOW + SLACK;

    /// What a box allows unless told otherwise: whatever its host asks for.
    pub fn most() -> Self {
        let (window_bytes, window_frames) = (Self::MAX_WINDOW, 8192);
        let spin = Duration::from_secs(1);
        Self {
            mtu: MAX_FRAME,
            window_bytes,
            window_frames,
            lanes: MAX_LANES,
            spin,
            ..Self::default()
        }
    }

    /// These settings, with a window that keeps a 400 Gbit/s network of this round trip full.
    pub fn spanning(self, round_trip: Duration) -> Self {
        // A quarter of the window may have arrived and not yet be acknowledged.
        let bytes = (round_trip.as_secs_f64() * 1.5 * 50e9) as usize;
        let window_bytes = self.window_bytes.max(bytes).min(Self::MAX_WINDOW);
        Self { window_bytes, window_frames: 8192, timeout: self.timeout + round_trip, ..self }
    }

    pub(super) fn terms(&self, limits: &Limits) -> Terms {
        let max_frame = self.mtu.min(limits.mtu).saturating_sub(limits.overhead);
        let window_bytes = self.window_bytes.min(limits.window_bytes);
        Terms {
            host_nonce: [0; 16],
            box_nonce: [0; 16],
            max_frame: max_frame.clamp(MIN_FRAME, MAX_FRAME) as u16 & !3,
            lanes: self.lanes.clamp(1, MAX_LANES),
            links: limits.cables,
            // A bitmap of the largest window fits the smallest frame.
            window_frames: usize::from(self.window_frames).min(limits.window_frames).clamp(1, 8192)
                as u16,
            batch: self.batch.max(1),
            window_bytes: window_bytes.clamp(MIN_FRAME, Self::MAX_WINDOW) as u32,
            spin_us: u32::try_from(self.spin.as_micros()).unwrap_or(u32::MAX),
        }
    }
}

/// The credits with which a peer starts: enough that only a receiver which stalls holds it up.
pub(super) fn credits(terms: &Terms) -> [u32; 3] {
    let bulk = 2 * terms.window_bytes / CREDIT_BYTES as u32 + MIN_CREDITS;
    [bulk, 8192, bulk]
}
