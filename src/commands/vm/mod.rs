//! `dxpu vm`: a QEMU guest as a host of the pool.

mod exec;
mod initramfs;
mod machine;

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use dxpu_api::Client;
use dxpu_api::agent::Agent;
use dxpu_api::node::HostInfo;
use dxpu_proxy_host::vm::qmp::Qmp;
use dxpu_proxy_host::vm::{Guest, Options};

use crate::output::Output;
use crate::pool::network::HostNetwork;
use crate::pool::{Connect, name, on_stop, state_dir};
use machine::Machine;

/// The files in a guest's folder.
mod layout {
    pub(super) const LOCK: &str = "lock";
    pub(super) const CONSOLE: &str = "console.log";
    pub(super) const QMP: &str = "qmp";
    pub(super) const EXEC: &str = "exec";
}

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// The guest's name, in the pool and for `dxpu vm exec`
    #[arg(long, default_value = "vm0", value_parser = name)]
    name: String,
    /// Where guests keep their sockets and console logs [default: ~/.local/state/dxpu/vms]
    #[arg(long, global = true, env = "DXPU_VM_DIR", value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Let its lent devices reach each other's BARs, whatever its IOMMU says
    #[arg(long)]
    peers: bool,
    #[command(flatten)]
    machine: machine::Options,
    #[command(flatten)]
    network: HostNetwork,
    #[command(flatten)]
    pool: Connect,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Run a command in a running guest, and exit as it does
    Exec {
        /// The guest
        #[arg(value_parser = name)]
        name: String,
        /// A program and its arguments, or one word that is a shell script
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Make a QEMU that you started a host of the pool
    Attach(Attach),
    #[command(hide = true)]
    Agent,
}

#[derive(clap::Args)]
struct Attach {
    /// The host's name in the pool
    #[arg(value_parser = name)]
    name: String,
    /// A QMP socket of that QEMU
    #[arg(long, value_name = "SOCKET")]
    qmp: PathBuf,
    /// The IDs of its empty pcie-root-ports
    #[arg(long, required = true, value_delimiter = ',', num_args = 1..=32, value_name = "ID,...")]
    ports: Vec<String>,
    /// Let QEMU emulate MSI-X. QEMU 11.1 then aborts when the device is freed
    #[arg(long)]
    qemu_msix: bool,
    /// Let its lent devices reach each other's BARs, whatever its IOMMU says
    #[arg(long)]
    peers: bool,
    #[command(flatten)]
    network: HostNetwork,
    #[command(flatten)]
    pool: Connect,
}

fn script(command: &[String]) -> String {
    if let [script] = command {
        return script.clone();
    }
    let quoted = command.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''")));
    quoted.collect::<Vec<_>>().join(" ")
}

/// A guest's folder, which no other guest can take until this is dropped.
struct Claim {
    folder: PathBuf,
    _lock: File,
}

impl Claim {
    fn take(folder: &Path, name: &str) -> Result<Self> {
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
        made.with_context(|| format!("cannot make {}", folder.display()))?;
        let lock = File::create(folder.join(layout::LOCK))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("a guest named {name} is running: choose another with --name")
            }
            result => result?,
        }
        let claim = Self { folder: folder.to_owned(), _lock: lock };
        // A guest that was killed has left its own.
        claim.remove_sockets();
        Ok(claim)
    }

    fn remove_sockets(&self) {
        for socket in [layout::QMP, layout::EXEC] {
            let _ = fs::remove_file(self.folder.join(socket));
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.remove_sockets();
    }
}

#[derive(serde::Serialize)]
struct Started<'a> {
    name: &'a str,
    in_pool: bool,
    qemu_pid: u32,
    console: PathBuf,
}

/// An agent that SIGINT and SIGTERM stop.
fn agent(client: Client, name: &str, folder: &Path) -> Result<Agent> {
    let agent = Agent::new(client, name, folder)?;
    let handle = agent.handle();
    on_stop(move || handle.stop())?;
    Ok(agent)
}

/// Is a host of the pool until the agent stops, and has given every device back by then.
fn serve(agent: Agent, options: Options) -> Result<()> {
    let info = HostInfo { entries: options.ports.len() as u16, ..HostInfo::default() };
    let guest = Guest::new(options, agent.handle());
    Ok(agent.run_host(info, Arc::new(guest))?)
}

fn attach(args: Attach, folder: PathBuf) -> Result<()> {
    let (client, _claim) = (args.pool.client()?, Claim::take(&folder, &args.name)?);
    Qmp::connect(&args.qmp).with_context(|| args.qmp.display().to_string())?;
    let agent = agent(client, &args.name, &folder)?;
    let mut options = Options::new(args.qmp, args.ports, folder);
    options.qemu_msix = args.qemu_msix;
    options.peers = args.peers;
    options.interfaces = args.network.interface;
    serve(agent, options)
}

fn start(args: &Args, folder: PathBuf, out: Output) -> Result<()> {
    let (name, ports) = (&args.name, args.machine.ports());
    let client = if ports.is_empty() { None } else { args.pool.optional()? };
    let _claim = Claim::take(&folder, name)?;
    let mut machine = Machine::boot(name, &folder, &args.machine)?;
    let (qemu_pid, console) = (machine.pid(), folder.join(layout::CONSOLE));
    let started = Started { name, in_pool: client.is_some(), qemu_pid, console };
    let Some(client) = client else {
        on_stop(move || machine::end(qemu_pid))?;
        out.show(&started, |_| format!("{name} is up, in no pool"))?;
        return machine.wait();
    };
    let agent = agent(client, name, &folder)?;
    let (handle, mut options) =
        (agent.handle(), Options::new(folder.join(layout::QMP), ports, folder));
    options.peers = args.peers;
    options.watched = machine.watched.take().map(Arc::new);
    options.interfaces.clone_from(&args.network.interface);
    thread::scope(|scope| {
        let host = scope.spawn(move || {
            let result = serve(agent, options);
            machine::end(qemu_pid);
            result
        });
        while handle.node().is_none() && !host.is_finished() && machine.is_running() {
            thread::sleep(Duration::from_millis(10));
        }
        if handle.node().is_some() {
            let _ = out.show(&started, |_| {
                format!("{name} is up; lend it a device with `dxpu alloc {name}`")
            });
        }
        // QEMU stays unreaped until the host is done with its process ID.
        machine.wait_unreaped();
        handle.stop();
        host.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    machine.wait()
}

pub(crate) fn run(args: Args, out: Output) -> Result<()> {
    let folder = |name: &str| state_dir(args.dir.clone(), "vms").map(|guests| guests.join(name));
    match args.action {
        Some(Action::Agent) => exec::agent(),
        Some(Action::Exec { ref name, ref command }) => {
            let status = exec::client(&folder(name)?.join(layout::EXEC), &script(command));
            std::process::exit(
                status.with_context(|| format!("cannot run a command in the guest {name}"))?.into(),
            );
        }
        Some(Action::Attach(options)) => {
            let folder = folder(&options.name)?;
            attach(options, folder)
        }
        None => start(&args, folder(&args.name)?, out),
    }
}
