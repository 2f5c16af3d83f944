//! `dxpu bench`: bandwidth and latency through real TLPs, beside the machine's own floors.

mod chart;
mod echo;
mod faults;
mod flood;
mod measure;
mod network;
pub(crate) mod profile;
mod report;
mod rig;
mod split;
mod stream;
mod sweep;
mod veth;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use dxpu_accel::vfio::{self, Address};
use dxpu_api::Client;
use dxpu_api::pool::Request;
use dxpu_fabric::transport::Capture;

use self::faults::Faults;
pub(crate) use self::measure::Effort;
use self::network::Network;
pub(crate) use self::profile::ProfileArgs;
pub(crate) use self::report::Report;
pub(crate) use self::rig::{Rig, Setting};
use self::sweep::Axis;
use super::gpubox::Transport;
use crate::output::Output;
use crate::pool::{Connect, LocalPool};
use crate::{Usage, units};

/// Three buffers of this size are made, and the device holds a fourth.
const MAX_SIZE: u64 = 4 << 30;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Clock {
    /// Real processes, in real time
    Wall,
    /// The same state machines over a modelled link; work takes no time
    Virtual,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Bytes of each copy, up to 4GiB
    #[arg(long, default_value = "32MB", value_parser = size)]
    size: usize,
    /// Which clock the figures come from
    #[arg(long, value_enum, default_value = "wall")]
    clock: Clock,
    /// The private pool's transport [default: shm]
    #[arg(long, value_enum, conflicts_with_all = ["host", "vfio"])]
    transport: Option<Transport>,
    /// Measure a GPU that is lent to this host, in place of a private pool
    #[arg(long)]
    host: Option<String>,
    /// Which of the host's GPUs [default: the first that no program has]
    #[arg(long, requires = "host", value_name = "ID")]
    gpu: Option<String>,
    /// Measure the accelerator at this PCI address through vfio-pci. In a guest that has one, this
    /// is the default
    #[arg(long, conflicts_with = "host", value_name = "ADDRESS")]
    vfio: Option<Address>,
    /// Measure a series of sizes or round trips
    #[arg(long, value_enum)]
    sweep: Option<Axis>,
    /// The sweep's values, with commas between
    #[arg(long, requires = "sweep", value_name = "LIST")]
    points: Option<String>,
    /// Copy again while a neighbour floods a second GPU of the box with 4-byte writes
    #[arg(long, conflicts_with_all = ["vfio", "sweep", "rtt"])]
    flood: bool,
    /// Also write the figures as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Also draw the sweep as an SVG chart
    #[arg(long, requires = "sweep", value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    capture: super::capture::Args,
    #[command(flatten)]
    profile: ProfileArgs,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    faults: Faults,
    #[command(flatten)]
    pool: Connect,
}

pub(crate) fn size(text: &str) -> Result<usize, String> {
    units::size_within(text, 1..=MAX_SIZE).map(|bytes| bytes as usize)
}

pub(crate) fn round_trip(text: &str) -> Result<Duration, String> {
    let time = units::time(text)?;
    let allowed = !time.is_zero() && time <= Duration::from_millis(100);
    allowed.then_some(time).ok_or("must be more than zero and at most 100ms".to_owned())
}

impl Rig {
    /// The GPUs that are lent to `host`, or the one of them named.
    pub(crate) fn leased(client: &Client, host: &str, gpu: Option<String>) -> anyhow::Result<Self> {
        let socket = client
            .host(host)?
            .lease_socket
            .with_context(|| format!("{host} is a virtual machine: run `dxpu bench` inside it"))?;
        let allocations =
            client.allocations()?.into_iter().filter(|allocation| allocation.host == host);
        let mut lent = allocations.flat_map(|allocation| allocation.gpus);
        let Some(found) = lent.find(|lent| gpu.as_ref().is_none_or(|id| *id == lent.id)) else {
            bail!(
                "{host} has no GPU{}: lend it one with `dxpu alloc {host}`",
                gpu.map(|id| format!(" {id}")).unwrap_or_default()
            );
        };
        let endpoint =
            found.endpoint.with_context(|| format!("{} has no path yet", found.id))?.parse()?;
        Ok(Self::Leased { socket, gpu, endpoint })
    }
}

impl Args {
    fn setting(&self) -> Result<Setting, Usage> {
        let usual = self.network.apply(Setting::new(self.profile.resolve()?, self.network.rtt));
        let (size, flood) = (self.size, self.flood);
        Ok(Setting { size, flood, impairment: self.faults.impairment(), ..usual })
    }

    /// The rig, and the pool that must live as long.
    fn rig(
        &self,
        setting: &Setting,
        capture: Option<Capture>,
    ) -> anyhow::Result<(Rig, Option<LocalPool>)> {
        let shapes_link = setting.is_impaired() || self.network.is_given();
        if self.clock == Clock::Virtual {
            if self.host.is_some() || self.vfio.is_some() || self.flood {
                bail!(Usage(
                    "--clock virtual has a device of its own: leave out --host, --vfio and --flood"
                        .to_owned()
                ));
            }
            network::check(setting, setting.cables.into(), false)?;
            return Ok((Rig::Virtual(capture), None));
        }
        if let Some(host) = &self.host {
            let rig = Rig::leased(&self.pool.client()?, host, self.gpu.clone())?;
            if let Rig::Leased { endpoint, .. } = &rig {
                self.network.check_lent(endpoint)?;
                network::check(setting, endpoint.cables().len(), true)?;
            }
            return Ok((rig, None));
        }
        if self.vfio.is_some() && shapes_link {
            bail!(Usage(
                "with --vfio the network is the host proxy's: leave out the network's flags"
                    .to_owned()
            ));
        }
        let found = || {
            (self.transport.is_none() && !shapes_link && capture.is_none() && !self.flood)
                .then(vfio::find)?
                .into_iter()
                .next()
        };
        if let Some(address) = self.vfio.clone().or_else(found) {
            return Ok((Rig::Kernel(address), None));
        }
        let transport = self.transport.unwrap_or(Transport::Shm);
        network::check(setting, setting.cables.into(), true)?;
        let mut layout = network::layout(transport, setting)?;
        layout.box_args.extend(self.capture.flags()?);
        layout.gpus_per_box = 1 + u16::from(self.flood);
        let pool = LocalPool::start(&layout)?;
        pool.client().allocate(&Request::new("host0", layout.gpus_per_box))?;
        Ok((Rig::leased(pool.client(), "host0", None)?, Some(pool)))
    }
}

pub(crate) fn run(args: Args, out: Output) -> anyhow::Result<()> {
    let mut base = args.setting()?;
    if args.sweep == Some(Axis::Rtt) && base.rtt.is_some() {
        bail!(Usage("--sweep rtt takes its round trips from --points, not --rtt".to_owned()));
    }
    let settings = match args.sweep {
        Some(axis) => {
            base.effort.time /= 4;
            axis.settings(&base, args.points.as_deref())?
        }
        None => vec![base],
    };
    // Before the work, so that a wrong path costs none.
    let create = |path: &PathBuf| {
        File::create(path).with_context(|| format!("cannot write {}", path.display()))
    };
    let (csv, svg) =
        (args.csv.as_ref().map(create).transpose()?, args.svg.as_ref().map(create).transpose()?);

    if (args.host.is_some() || args.vfio.is_some()) && !args.capture.flags()?.is_empty() {
        bail!(Usage("a lent device is captured at its box: see `dxpu box --capture`".to_owned()));
    }
    let capture = args.capture.restart()?;

    let (rig, _pool) = args.rig(&settings[0], capture.clone())?;
    let reports = settings.iter().enumerate().map(|(index, setting)| {
        if settings.len() > 1 {
            tracing::info!("point {} of {}", index + 1, settings.len());
        }
        rig.measure(setting)
    });
    let reports = reports.collect::<anyhow::Result<Vec<_>>>()?;
    // A box has its own log, and the virtual one has said so already.
    if args.clock == Clock::Wall && capture.is_some_and(|capture| capture.is_full()) {
        tracing::warn!("the capture stopped at its limit: lower --size, or raise --capture-limit");
    }
    if let Some(mut file) = csv {
        file.write_all(sweep::csv(&reports).as_bytes()).context("cannot write the CSV")?;
    }
    let Some(axis) = args.sweep else { return out.show(&reports[0], Report::to_string) };
    if let Some(mut file) = svg {
        file.write_all(sweep::svg(axis, &reports).as_bytes()).context("cannot write the chart")?;
    }
    out.show(&reports, |_| sweep::table(axis, &reports))
}
