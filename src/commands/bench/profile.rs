//! The flags that say what kind of device to assume.

use std::time::Duration;

use dxpu_accel::Tuning;
use dxpu_fabric::Settings;
use dxpu_model::Profile;

use crate::pool::network::on_or_off;
use crate::{Usage, units};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Name {
    /// The most that PCIe allows: 768 tags, 4 KiB reads and writes
    Fast,
    /// The paper's V100: 140 tags, 128 B reads, 256 B writes, PCIe Gen 3 x16
    Paper,
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Device")]
pub(crate) struct ProfileArgs {
    /// The device to stand for
    #[arg(long, value_enum, default_value = "fast")]
    profile: Name,
    /// Reads that the device keeps outstanding, up to 768
    #[arg(long, value_name = "N")]
    tags: Option<u32>,
    /// Bytes that one read asks for, a power of two from 128 to 4096
    #[arg(long, value_parser = units::size, value_name = "BYTES")]
    mrrs: Option<u64>,
    /// Bytes that one write or completion carries, a power of two from 128 to 4096
    #[arg(long, value_parser = units::size, value_name = "BYTES")]
    mps: Option<u64>,
    /// Where the device's DMA engine stops, each way, such as 100Gbps or 12.5GB/s
    #[arg(long, value_parser = units::rate, value_name = "RATE")]
    bandwidth: Option<f64>,
    /// Whether the box's proxy fetches in front of the device's sequential reads [default: on for
    /// profile fast, unless --tags or --mrrs sets a limit to be measured]
    #[arg(long, value_parser = on_or_off(), value_name = "on|off")]
    read_ahead: Option<bool>,
}

impl ProfileArgs {
    /// The profile with its overrides, if PCIe allows it.
    pub(crate) fn resolve(&self) -> Result<Profile, Usage> {
        let mut profile = if self.profile == Name::Paper { Profile::PAPER } else { Profile::FAST };
        let bytes = |given: Option<u64>, usual| {
            given.map_or(usual, |bytes| bytes.min(u32::MAX.into()) as u32)
        };
        profile.tags = self.tags.unwrap_or(profile.tags);
        profile.read_size = bytes(self.mrrs, profile.read_size);
        profile.write_size = bytes(self.mps, profile.write_size);
        let limited = self.tags.is_some() || self.mrrs.is_some();
        profile.read_ahead = self.read_ahead.unwrap_or(profile.read_ahead && !limited);
        if self.bandwidth.is_some() {
            (profile.engine_in, profile.engine_out) = (self.bandwidth, self.bandwidth);
            profile.pcie_rate = None;
        }
        tuning(&profile).check().map_err(|error| Usage(error.to_string()))?;
        Ok(profile)
    }
}

/// What the accelerator's DMA engine is set to for a profile.
pub(crate) fn tuning(profile: &Profile) -> Tuning {
    Tuning {
        tags: profile.tags as usize,
        max_read: profile.read_size as usize,
        max_payload: profile.write_size as usize,
        read_rate: profile.engine_in,
        write_rate: profile.engine_out,
        link_rate: profile.pcie_rate,
    }
}

/// The link's settings for a profile behind a network of this round trip.
pub(crate) fn settings(profile: &Profile, rtt: Option<Duration>, lanes: u8) -> Settings {
    let settings = Settings { lanes, ..Settings::default() };
    let Some(rtt) = rtt else { return settings };
    let mut settings = settings.spanning(rtt);
    // A read waits for all that share its frame. Where tags are scarce, that time is throughput.
    if profile.tag_limit(rtt) < 10e9 && rtt < Duration::from_micros(200) {
        // Yet each frame costs the proxies about a microsecond, so one leaves every few.
        let frames = (rtt.as_micros() as u32 / 3).clamp(8, 32);
        settings.batch = (profile.tags / frames / u32::from(lanes)).max(4) as u16;
    }
    settings
}
