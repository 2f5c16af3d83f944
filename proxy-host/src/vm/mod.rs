//! The front end for virtual machines: each lent device is a vfio-user server, which is hot-plugged
//! into QEMU over QMP.
//!
//! QEMU owns the guest's bridges and BAR addresses, so the guest sees one function and not our
//! switch. Each device has a thread and a [`HostProxy`] of its own.

mod capabilities;
mod interrupts;
mod memory;
pub mod qmp;
mod server;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use dxpu_api::agent::{Handle, HostDriver, PathStatus};
use dxpu_api::node::{Learnt, PathSpec};
use dxpu_fabric::Settings;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use serde_json::{Value, json};

use self::memory::GuestMemory;
use self::qmp::Qmp;
use self::server::{GIVEN_UP, Newcomer, Server};
use crate::daemon::{learnt, plug, reach, route};
use crate::{Crossbar, HostProxy, Watched};

/// The oldest QEMU that works, as major and minor. Earlier ones take a DMA message's data from the
/// wrong offset, and so lose interrupts.
pub const OLDEST_QEMU: (u64, u64) = (11, 1);
/// How long a guest has to let go of a device before it is pulled out from under its driver.
const EJECT_WITHIN: Duration = Duration::from_secs(20);
/// A late reply ruins QEMU's connection for good, so it must wait longer than we ever do.
const QEMU_PATIENCE_MS: u32 = 120_000;

/// How to reach a QEMU, and where its devices go.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Its QMP socket.
    pub qmp: PathBuf,
    /// The IDs of its empty `pcie-root-port`s, one for each entry of the mapping table.
    pub ports: Vec<String>,
    /// A folder for sockets, which QEMU can reach and strangers cannot.
    pub folder: PathBuf,
    /// Lets QEMU emulate MSI-X. Up to 11.1 at least, it then aborts when the device is removed.
    pub qemu_msix: bool,
    /// Lets the devices reach each other's BARs, whatever the guest's IOMMU says.
    pub peers: bool,
    /// The interfaces that lead to boxes on raw Ethernet.
    pub interfaces: Vec<String>,
    /// QEMU, if nothing but its threads and our devices write the guest's memory.
    pub watched: Option<Arc<Watched>>,
}

impl Options {
    /// With MSI-X kept from QEMU.
    pub fn new(qmp: PathBuf, ports: Vec<String>, folder: PathBuf) -> Self {
        Self {
            qmp,
            ports,
            folder,
            qemu_msix: false,
            peers: false,
            interfaces: Vec::new(),
            watched: None,
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// QEMU's monitor. It is connected for one command at a time, so that others can use it too.
#[derive(Clone)]
struct Monitor(Arc<Mutex<PathBuf>>);

impl Monitor {
    fn execute(&self, command: &str, arguments: Value) -> Result<Value, qmp::Error> {
        let socket = lock(&self.0);
        Qmp::connect(&socket)?.execute(command, arguments)
    }

    fn check_version(&self) -> Result<(), String> {
        let version =
            self.execute("query-version", json!({})).map_err(|error| error.to_string())?;
        let [major, minor] =
            ["major", "minor"].map(|part| version["qemu"][part].as_u64().unwrap_or(0));
        if (major, minor) < OLDEST_QEMU {
            let (least_major, least_minor) = OLDEST_QEMU;
            return Err(format!("QEMU {major}.{minor} is older than {least_major}.{least_minor}"));
        }
        Ok(())
    }

    /// The number that the guest has given the bus behind the root port `port`.
    fn bus_behind(&self, port: &str) -> Option<u8> {
        let buses = self.execute("query-pci", json!({})).ok()?;
        let mut devices = buses.as_array()?.iter().filter_map(|bus| bus["devices"].as_array());
        let port = devices.find_map(|devices| devices.iter().find(|it| it["qdev_id"] == port))?;
        port["pci_bridge"]["bus"]["secondary"].as_u64()?.try_into().ok().filter(|&bus| bus != 0)
    }

    /// Asks the guest to give a device up. It may be gone, or on its way, already.
    fn eject(&self, id: &str) {
        if let Err(error) = self.execute("device_del", json!({"id": id})) {
            tracing::debug!("{id}: {error}");
        }
    }
}

/// What a device's thread shares with the agent's.
struct Shared {
    status: Mutex<PathStatus>,
    /// Tells the thread to close the path, whatever the guest does.
    cut: EventFd,
    /// Whether QEMU has finished adding the device.
    added: Arc<AtomicBool>,
}

/// A device that QEMU has.
struct Plugged {
    id: String,
    shared: Arc<Shared>,
    /// It ends when QEMU has let go of the device.
    thread: thread::JoinHandle<()>,
    /// Closed when the path is.
    released: Receiver<Result<(Learnt, bool), String>>,
}

/// A QEMU guest as a host of the pool.
pub struct Guest {
    options: Options,
    monitor: Monitor,
    agent: Handle,
    crossbar: Option<Crossbar>,
    devices: Mutex<BTreeMap<u16, Plugged>>,
}

/// All that a device's thread needs.
struct Job {
    path: PathSpec,
    listener: UnixListener,
    qemu_msix: bool,
    memory: GuestMemory,
    crossbar: Option<Crossbar>,
    shared: Arc<Shared>,
    /// Takes the table's row, and whether there is a ROM.
    report: Sender<Result<(Learnt, bool), String>>,
}

impl Job {
    fn run(self, lost: impl FnOnce()) {
        let Self { path, listener, qemu_msix, memory, crossbar, shared, report } = self;
        // Polling would take a core from the guest, and a box inside another guest can be slow.
        let settings = Settings {
            spin: Duration::ZERO,
            timeout: Duration::from_secs(5),
            key: Some(dxpu_fabric::Key(path.key.0)),
            ..Settings::default()
        };
        let (mut proxy, entry) = (HostProxy::default(), path.entry as u8);
        let plugged =
            plug(&mut proxy, entry, &path.endpoint, route(&path), settings).and_then(|()| {
                Newcomer::of(&mut proxy, entry, shared.added.clone())
                    .map_err(|error| error.to_string())
            });
        let _ = report.send(
            plugged
                .as_ref()
                .map(|first| (learnt(&proxy, entry), first.device.bars[6].is_some()))
                .map_err(String::clone),
        );
        let Ok(first) = plugged else { return };
        let waiting = [listener.as_fd(), shared.cut.as_fd()];
        let mut ready = waiting.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        while poll(&mut ready, 0u8) != Ok(2) && ready.iter().all(|fd| fd.any() != Some(true)) {
            proxy.wait(Duration::MAX, &waiting);
        }
        if ready[1].any() == Some(true) {
            return;
        }
        let server = listener.accept().and_then(|(socket, _)| {
            crossbar.iter().try_for_each(|crossbar| proxy.join_crossbar(entry, crossbar))?;
            Server::new(socket, proxy, entry, first, qemu_msix, memory)
        });
        drop(listener);
        let mut server = match server {
            Ok(server) => server,
            Err(error) => return lock(&shared.status).lost = Some(error.to_string()),
        };
        let why =
            server.serve(shared.cut.as_fd(), |counters| lock(&shared.status).counters = counters);
        server.close_path();
        drop(report);
        if let Some(why) = why {
            // The pool's next try replaces this reason with its own, such as a port still in use.
            if why != GIVEN_UP {
                tracing::warn!("path {} to {} is lost: {why}", path.id, path.gpu);
            }
            lock(&shared.status).lost = Some(why);
            lost();
        }
        server.answer_all_ones();
    }
}

impl Guest {
    /// `agent` is woken when a device is lost.
    pub fn new(options: Options, agent: Handle) -> Self {
        let monitor = Monitor(Arc::new(Mutex::new(options.qmp.clone())));
        let crossbar = options.peers.then(Crossbar::default);
        Self { options, monitor, agent, crossbar, devices: Mutex::default() }
    }

    fn start(&self, path: &PathSpec, listener: UnixListener) -> std::io::Result<Plugged> {
        let cut = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
        let (shared, (report, released)) = (
            Arc::new(Shared { status: Mutex::default(), cut, added: Arc::default() }),
            mpsc::channel(),
        );
        let id = format!("dxpu-path{}", path.id);
        let job = Job {
            path: PathSpec { endpoint: reach(path, &self.options.interfaces), ..path.clone() },
            listener,
            qemu_msix: self.options.qemu_msix,
            memory: GuestMemory::new(self.options.watched.clone()),
            crossbar: self.crossbar.clone(),
            shared: shared.clone(),
            report,
        };
        let (monitor, agent, own_id) = (self.monitor.clone(), self.agent.clone(), id.clone());
        let lost = move || {
            agent.wake();
            // Not on this thread, which QEMU needs meanwhile, and not waiting for a manager.
            let _ = thread::Builder::new().spawn(move || monitor.eject(&own_id));
        };
        let thread =
            thread::Builder::new().name("vfio-user".into()).spawn(move || job.run(lost))?;
        Ok(Plugged { id, shared, thread, released })
    }

    fn add(
        &self,
        device: &Plugged,
        port: &str,
        socket: &std::path::Path,
    ) -> Result<Learnt, String> {
        let (row, has_rom) = device.released.recv().map_err(|_| "the device's thread ended")??;
        self.monitor.check_version()?;
        let row = Learnt { guest_bus: self.monitor.bus_behind(port), ..row };
        let arguments = json!({
            "driver": "vfio-user-pci", "id": device.id, "bus": port, "rombar": u8::from(has_rom),
            "x-msg-timeout": QEMU_PATIENCE_MS, "socket": {"type": "unix", "path": socket},
        });
        let added = self.monitor.execute("device_add", arguments);
        device.shared.added.store(true, Ordering::Release);
        let (lost, start) = (lock(&device.shared.status).lost.clone(), Instant::now());
        // The port must be empty for the next allocation.
        while lost.is_some() && !device.thread.is_finished() && start.elapsed() < EJECT_WITHIN {
            thread::sleep(Duration::from_millis(10));
        }
        // Our own reason says more than QEMU's.
        match (lost, added) {
            (Some(why), added) if added.is_ok() || why != GIVEN_UP => Err(why),
            (_, Err(error)) => Err(error.to_string()),
            (_, Ok(_)) => Ok(row),
        }
    }
}

impl Drop for Plugged {
    fn drop(&mut self) {
        let _ = self.shared.cut.write(1);
        while self.released.recv().is_ok() {}
    }
}

impl HostDriver for Guest {
    fn attach(&self, path: &PathSpec) -> Result<Learnt, String> {
        let port =
            self.options.ports.get(usize::from(path.entry)).ok_or("the guest has no port left")?;
        let socket = self.options.folder.join(format!("entry{}", path.entry));
        let _ = fs::remove_file(&socket);
        let started = UnixListener::bind(&socket).and_then(|listener| self.start(path, listener));
        let device = started.map_err(|error| format!("{}: {error}", socket.display()))?;
        let row = self.add(&device, port, &socket);
        let _ = fs::remove_file(&socket);
        row.inspect(|_| drop(lock(&self.devices).insert(path.entry, device)))
    }

    fn detach(&self, path: &PathSpec) {
        let Some(device) = lock(&self.devices).remove(&path.entry) else { return };
        self.monitor.eject(&device.id);
        if device.released.recv_timeout(EJECT_WITHIN) == Err(RecvTimeoutError::Timeout) {
            tracing::warn!(
                "the guest did not give {} up in {EJECT_WITHIN:?}; it now reads as all ones",
                path.gpu
            );
        }
    }

    fn status(&self, path: &PathSpec) -> PathStatus {
        lock(&self.devices)
            .get(&path.entry)
            .map(|device| lock(&device.shared.status).clone())
            .unwrap_or_default()
    }
}
