//! The flags that shape the path under test.

use std::time::Duration;

use anyhow::bail;
use dxpu_fabric::transport::Endpoint;

use super::rig::Setting;
use super::veth;
use crate::commands::gpubox::{self, Transport};
use crate::pool::{Layout, network};
use crate::{Usage, units};

#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub(super) struct Network {
    /// Add delay until a read's whole round trip takes this long, up to 100ms
    #[arg(long, value_parser = super::round_trip, value_name = "TIME")]
    pub(super) rtt: Option<Duration>,
    /// The largest packet, from 1280 to 9216 [default: 9000]
    #[arg(long, value_parser = gpubox::mtu, value_name = "BYTES")]
    mtu: Option<usize>,
    /// Bytes that may be unacknowledged, from 4KiB to 16MiB
    #[arg(long, value_parser = network::window, value_name = "SIZE")]
    window: Option<usize>,
    /// The most TLPs in a frame
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    batch: Option<u16>,
    /// How long the box may be silent before the device counts as removed [default: 1.5s]
    #[arg(long, value_parser = timeout, value_name = "TIME")]
    timeout: Option<Duration>,
    /// Whether the private pool encrypts its frames [default: off]
    #[arg(long, value_parser = network::on_or_off(), conflicts_with = "vfio", value_name = "on|off")]
    encrypt: Option<bool>,
    /// The private pool's cables, up to 4; not with shm [default: 1]
    #[arg(long, value_parser = network::cables(), conflicts_with = "vfio", value_name = "N")]
    cables: Option<u8>,
    /// Threads at each end that carry the frames, up to 8; not with shm [default: 1]
    #[arg(long, value_parser = network::lanes(), value_name = "N")]
    lanes: Option<u8>,
}

fn timeout(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let time = Some(units::time(text)?).filter(|time| allowed.contains(time));
    time.ok_or("must be from 100ms to 3600s".to_owned())
}

impl Network {
    pub(super) fn apply(&self, mut usual: Setting) -> Setting {
        let lanes = self.lanes.unwrap_or(1);
        usual.profile.read_ahead &= lanes == 1;
        Setting {
            mtu: self.mtu.unwrap_or(usual.mtu),
            window: self.window,
            batch: self.batch,
            timeout: self.timeout,
            lanes,
            cables: self.cables.unwrap_or(1),
            encrypt: self.encrypt.unwrap_or(false),
            ..usual
        }
    }

    /// Whether any but `--rtt` is given.
    pub(super) fn is_given(&self) -> bool {
        let Self { mtu, window, batch, encrypt, cables, lanes, timeout, .. } = self;
        mtu.or(*window).is_some()
            || timeout.is_some()
            || batch.is_some()
            || encrypt.is_some()
            || cables.or(*lanes).is_some()
    }

    /// Refuses what only the box of a lent device can decide.
    pub(super) fn check_lent(&self, endpoint: &Endpoint) -> Result<(), Usage> {
        let (sealed, cables) = (endpoint.is_sealed(), endpoint.cables().len());
        if self.encrypt.is_some_and(|wanted| wanted != sealed) {
            let now = if sealed { "on" } else { "off" };
            return Err(Usage(format!("this path's box has --encrypt {now}, and it decides")));
        }
        if self.cables.is_some_and(|wanted| usize::from(wanted) != cables) {
            return Err(Usage(format!("this path's box has --cables {cables}, and it decides")));
        }
        Ok(())
    }
}

/// Refuses a setting that a path of so many cables, on the `wall` clock or not, would ignore.
pub(super) fn check(setting: &Setting, cables: usize, wall: bool) -> Result<(), Usage> {
    let cut = setting.impairment.outage.and_then(|outage| outage.cable);
    if cut.is_some_and(|cable| usize::from(cable) >= cables) {
        return Err(Usage(format!("--outage-cable counts from 0, and the path has {cables}")));
    }
    if setting.lanes > 1 && (!wall || setting.impairment.rate.is_some()) {
        return Err(Usage("--lanes needs the wall clock, and no --rate".to_owned()));
    }
    Ok(())
}

/// A private pool for this setting. For raw Ethernet, the process moves to a network of its own.
pub(super) fn layout(transport: Transport, setting: &Setting) -> anyhow::Result<Layout> {
    let mut layout = Layout { transport: transport.name().to_owned(), ..Layout::default() };
    let each = |flag: &str, value: &dyn Fn(u8) -> String| {
        format!("--{flag}={}", (0..setting.cables).map(value).collect::<Vec<_>>().join(","))
    };
    layout.box_args.push(format!("--cables={}", setting.cables));
    layout.box_args.push(format!("--encrypt={}", if setting.encrypt { "on" } else { "off" }));
    match transport {
        Transport::Shm if setting.cables > 1 => {
            bail!(Usage("--cables needs --transport udp or eth".to_owned()))
        }
        Transport::Shm => {}
        Transport::Udp => layout.box_args.push(each("listen", &|_| "127.0.0.1".to_owned())),
        Transport::Eth => {
            veth::enter(setting.cables, setting.mtu)?;
            layout.box_args.push(each("interface", &|cable| veth::name("box", cable)));
            layout.host_args.push(each("interface", &|cable| veth::name("host", cable)));
        }
    }
    Ok(layout)
}
