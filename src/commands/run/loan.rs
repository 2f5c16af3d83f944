//! Getting the program a GPU: one that its host has, one from the pool, or one in a private pool.

use std::fmt;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use dxpu_api::Client;
use dxpu_api::pool::{Host, LentGpu, Request};
use dxpu_proxy_gpubox::cuda;

use super::reaper::Reaper;
use crate::Usage;
use crate::pool::{self, Connect, Layout, LocalPool};

/// Starts the request key of an allocation that a run made for itself.
const OURS: &str = "run-";

#[derive(clap::Args)]
#[command(next_help_heading = "Pool")]
pub(super) struct Wanted {
    /// The host that this machine is [default: the one that runs here]
    #[arg(long, value_parser = pool::name)]
    host: Option<String>,
    /// What carries the TLPs [default: the pool's, or shm in a private pool]
    #[arg(long, value_parser = ["shm", "udp", "eth"])]
    transport: Option<String>,
    /// What runs the commands; cpu runs no kernels [default: cuda if there is a GPU]
    #[arg(long, value_parser = ["cpu", "cuda"])]
    executor: Option<String>,
    #[command(flatten)]
    pool: Connect,
}

/// A GPU for the length of one run.
pub(super) struct Loan {
    pub(super) gpu: LentGpu,
    pub(super) socket: PathBuf,
    host: String,
    hold: Hold,
}

enum Hold {
    /// The host had it already. The lock keeps other runs from choosing it too.
    Borrowed {
        url: String,
        _lock: Option<File>,
    },
    Allocated {
        client: Client,
        id: String,
        _reaper: Option<Reaper>,
    },
    Private {
        _pool: LocalPool,
    },
}

impl Loan {
    /// `libraries` are folders in which a private pool's box may find cuBLAS and cuDNN.
    pub(super) fn take(wanted: &Wanted, libraries: &[PathBuf]) -> anyhow::Result<Self> {
        let loan = match wanted.pool.optional()? {
            Some(client) => Self::from_pool(client, wanted)?,
            None if wanted.host.is_some() => {
                return Err(Usage(
                    "--host needs a pool: give --manager and --token, or source a pool's env file"
                        .into(),
                )
                .into());
            }
            None => Self::private(wanted, libraries)?,
        };
        match wanted.transport.as_deref() {
            Some(transport) if transport != loan.transport() => {
                bail!(
                    "{} is reached over {}, not {transport}: a box chooses its transport",
                    loan.gpu.id,
                    loan.transport()
                )
            }
            _ => Ok(loan),
        }
    }

    fn private(wanted: &Wanted, libraries: &[PathBuf]) -> anyhow::Result<Self> {
        let mut box_args =
            vec![format!("--executor={}", wanted.executor.as_deref().unwrap_or("auto"))];
        let chosen = std::env::var_os(cuda::LIBRARY_PATH).filter(|list| !list.is_empty());
        let folders = chosen.iter().flat_map(std::env::split_paths).chain(libraries.to_vec());
        box_args.extend(folders.map(|folder| format!("--cuda-libraries={}", folder.display())));
        let transport = wanted.transport.clone().unwrap_or_else(|| "shm".to_owned());
        let pool = LocalPool::start(&Layout {
            transport,
            box_args,
            exit_on_signal: false,
            ..Layout::default()
        })?;
        let host = pool.client().host("host0")?;
        let gpu = pool.client().allocate(&Request::new(&host.name, 1))?.gpus.remove(0);
        Ok(Self {
            gpu,
            socket: socket(&host)?,
            host: host.name,
            hold: Hold::Private { _pool: pool },
        })
    }

    fn from_pool(client: Client, wanted: &Wanted) -> anyhow::Result<Self> {
        let host = match &wanted.host {
            Some(name) => client.host(name)?,
            None => this_host(&client)?,
        };
        let socket = socket(&host)?;
        let kind = match &wanted.executor {
            Some(kind) => kind.clone(),
            None if client.gpus()?.iter().any(|gpu| gpu.kind == "cuda") => "cuda".to_owned(),
            None => "cpu".to_owned(),
        };
        let allocations = client.allocations()?.into_iter().filter(|allocation| {
            allocation.host == host.name
                && !allocation.key.as_ref().is_some_and(|key| key.starts_with(OURS))
        });
        for gpu in allocations.flat_map(|allocation| allocation.gpus) {
            if gpu.kind == kind
                && gpu.path.is_some()
                && let Ok(lock) = claim(&socket, &gpu.id)
            {
                return Ok(Self {
                    gpu,
                    socket,
                    host: host.name,
                    hold: Hold::Borrowed { url: client.url(), _lock: lock },
                });
            }
        }
        let key = Some(format!("{OURS}{:016x}", fastrand::u64(..)));
        let request = Request { kind: Some(kind), key, ..Request::new(&host.name, 1) };
        let mut allocation = client.allocate(&request).map_err(pool::blame)?;
        let reaper = Reaper::start(&wanted.pool, &allocation.id).inspect_err(|error| {
            tracing::warn!("if this run is killed, its allocation will stay: {error}");
        });
        let hold = Hold::Allocated { client, id: allocation.id, _reaper: reaper.ok() };
        Ok(Self { gpu: allocation.gpus.remove(0), socket, host: host.name, hold })
    }

    fn transport(&self) -> &str {
        self.gpu
            .endpoint
            .as_deref()
            .and_then(|endpoint| endpoint.split(':').next())
            .unwrap_or("no path")
    }
}

fn socket(host: &Host) -> anyhow::Result<PathBuf> {
    let here = host.lease_socket.clone().filter(|socket| socket.exists());
    here.with_context(|| format!("{} is not a `dxpu host` on this machine", host.name))
}

fn this_host(client: &Client) -> anyhow::Result<Host> {
    let name = pool::machine_name()?;
    let here = client.hosts()?.into_iter().filter(|host| host.online && socket(host).is_ok());
    let host = here.min_by_key(|host| (host.name != name, host.node));
    host.context("none of the pool's hosts runs on this machine: start `dxpu host` here")
}

/// Fails if another run has chosen this GPU. Where no lock can be had, the lease still guards it.
fn claim(socket: &Path, gpu: &str) -> Result<Option<File>, std::fs::TryLockError> {
    let mut hasher = DefaultHasher::new();
    gpu.hash(&mut hasher);
    let path = socket.with_file_name(format!("run-{:016x}.lock", hasher.finish()));
    let lock = File::open(&path).or_else(|_| File::create_new(&path)).ok();
    lock.as_ref().map(File::try_lock).transpose().map(|_| lock)
}

impl fmt::Display for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hold {
            Hold::Borrowed { url, .. } => write!(f, "pool {url}, host {}", self.host),
            Hold::Allocated { client, id, .. } => {
                write!(f, "pool {}, host {}, allocation {id}", client.url(), self.host)
            }
            Hold::Private { .. } => write!(f, "private pool"),
        }?;
        let LentGpu { id, model, kind, .. } = &self.gpu;
        write!(f, ": GPU {id} ({model}), executor {kind}, over {}", self.transport())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Self::Allocated { client, id, .. } = self
            && let Err(error) = client.free(id)
        {
            tracing::warn!("cannot free allocation {id}: {error}");
        }
    }
}
