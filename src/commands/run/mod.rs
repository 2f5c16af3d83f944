//! `dxpu run`

mod loan;
mod reaper;
mod stats;
mod wheels;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use dxpu_cuda_wire::settings::{PATH, Settings, Tally};
use dxpu_fabric::transport::Impairment;
use dxpu_model::Profile;
use dxpu_proxy_host::local::Options;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

use self::loan::{Loan, Wanted};
use self::wheels::Wheels;
use super::bench::profile::{self, ProfileArgs};
use crate::output::Output;
use crate::pool::network;
use crate::{Usage, child, libraries, units};

/// Past this, the device's reads would time out.
const LONGEST_RTT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum CopyIn {
    /// The device reads the host's memory, as a GPU does
    Reads,
    /// The host writes the device's memory, which needs no tags
    Writes,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Add delay until a read's whole round trip takes this long, such as 6.8us
    #[arg(long, value_parser = units::time, value_name = "TIME")]
    rtt: Option<Duration>,
    /// Threads at each end that carry copies, up to 8 [default: by this machine's cores]
    #[arg(long, value_parser = network::lanes(), value_name = "N")]
    lanes: Option<u8>,
    /// How copies reach the device
    #[arg(long, value_enum, default_value = "reads")]
    copy_in: CopyIn,
    /// Send asynchronous calls without waiting for the box
    #[arg(long, value_enum, default_value = "on")]
    pipelining: Switch,
    /// Make up new handles on the host, without waiting for the box
    #[arg(long, value_enum, default_value = "on")]
    shadow_handles: Switch,
    /// Answer getters on the host
    #[arg(long, value_enum, default_value = "on")]
    local_getters: Switch,
    /// Say on standard error where the time went; timing each kernel slows the box
    #[arg(long)]
    stats: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    wanted: Wanted,
    #[command(flatten)]
    device: ProfileArgs,
}

pub(crate) fn run(args: Args, out: Output) -> anyhow::Result<()> {
    child::exit_like(run_program(args, out)?)
}

/// As many as leave a core for each, and for the program, even if the box is on this machine.
fn usual_lanes(profile: &Profile) -> u8 {
    // Read-ahead needs a path with one lane, and a device with small reads gains more from it.
    if profile.read_ahead && profile.tags * profile.read_size < 1 << 20 {
        return 1;
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    (cores.saturating_sub(4) / 2).clamp(1, 6) as u8
}

fn run_program(args: Args, out: Output) -> anyhow::Result<ExitStatus> {
    if args.rtt.is_some_and(|rtt| rtt > LONGEST_RTT) {
        return Err(Usage(format!("--rtt can be at most {LONGEST_RTT:?}")).into());
    }
    let (profile, wheels) = (args.device.resolve()?, Wheels::beside(&args.command[0]));
    let stand_ins = libraries::unpack("dxpu-cuda")?;
    let stats_file = args.stats.then(tempfile::NamedTempFile::new).transpose()?;
    let loan = Loan::take(&args.wanted, &wheels.folders)?;
    let rtt = args.rtt.map(|rtt| format!(", round trip {rtt:?}")).unwrap_or_default();
    tracing::info!(
        "{loan}; profile {}: {} tags, {} B reads{rtt}",
        profile.name,
        profile.tags,
        profile.read_size
    );

    let options = Options {
        socket: loan.socket.clone(),
        gpu: Some(loan.gpu.id.clone()),
        settings: profile::settings(
            &profile,
            args.rtt,
            args.lanes.unwrap_or(usual_lanes(&profile)),
        ),
        round_trip: args.rtt,
        impairment: args.rtt.map(|_| Impairment::default()),
        read_ahead: profile.read_ahead,
    };
    let tuning = profile::tuning(&profile);
    let sizes = [tuning.tags, tuning.max_read, tuning.max_payload];
    let rates = [tuning.read_rate, tuning.write_rate, tuning.link_rate];
    let settings = Settings {
        no_pipelining: args.pipelining == Switch::Off,
        no_shadow_handles: args.shadow_handles == Switch::Off,
        no_local_getters: args.local_getters == Switch::Off,
        posted_writes: args.copy_in == CopyIn::Writes,
        stats: stats_file.as_ref().map(|file| file.path().to_owned()),
        versions: wheels.versions,
    };
    let mut command = child::command(&args.command);
    command.env(PATH, serde_json::to_string(&(options, sizes, rates))?).envs(settings.variables());
    // The program has one device, whatever this says of the host's own.
    command.env_remove("CUDA_VISIBLE_DEVICES");
    stand_ins.preload(&mut command);
    stand_ins.put_on_search_path(&mut command);
    // The one signal that cannot be passed on, and which takes the program's GPU away.
    // SAFETY: `prctl` is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };

    let start = Instant::now();
    let status = child::run(&mut command)?;
    if let Some(file) = stats_file {
        let stats =
            stats::Stats::new(&Tally::parse(&std::fs::read_to_string(file)?), start.elapsed());
        let text = if out.json { serde_json::to_string(&stats)? } else { stats.to_string() };
        let _ = writeln!(std::io::stderr(), "{text}");
    }
    Ok(status)
}
