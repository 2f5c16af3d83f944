//! The mirror on a GPU's pattern: gigabytes mapped, few pages touched, a doorbell for each job, and
//! completions that the driver polls. `cargo bench --bench mirror [SIZE_IN_MIB]...`

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use dxpu_fabric::frame::Route;
use dxpu_fabric::transport::Endpoint;
use dxpu_fabric::{Clock, Link, Settings, WallClock};
use dxpu_proxy_gpubox::device::{self, Device, Host, Iommu, Space, Writers};
use dxpu_proxy_host::{HostProxy, Ledger, Path, Watched};
use dxpu_tlp::config::reg::{self, command};
use dxpu_tlp::config::{ConfigSpace, Identity};
use dxpu_tlp::memory::Region;
use nix::sys::memfd::{MFdFlags, memfd_create};

const PAGE: usize = 4096;
/// The pages that one job reads.
const TOUCHED: usize = 4;
/// A page with the job's addresses, and at `FLAG` the number of the last job done.
const RING: u64 = 1 << 20;
const FLAG: usize = 2048;
/// A page for the exclusive or of those that were read.
const RESULT: u64 = 2 << 20;
const BULK: u64 = 1 << 32;
/// The argument with which this program plays a guest.
const GUEST: &str = "--guest";

/// Whether the box must do without the kernel's list of the pages that the device wrote.
static AS_HARDWARE: AtomicBool = AtomicBool::new(false);

/// A device that reaches its memory directly, as a real one does.
struct Engine {
    config: ConfigSpace,
    maps: BTreeMap<u64, Region>,
}

impl Engine {
    fn page(&self, address: u64) -> Region {
        let (start, map) = self.maps.range(..=address).next_back().expect("it is mapped");
        map.part(address - start, PAGE as u64).expect("it is mapped")
    }
}

fn fold_in(sum: &mut [u8], page: &[u8]) {
    sum.iter_mut().zip(page).for_each(|(sum, byte)| *sum ^= byte);
}

impl Device for Engine {
    fn size(&self, space: Space) -> u64 {
        if matches!(space, Space::Config | Space::Bar(0)) { 256 } else { 0 }
    }

    fn read(&mut self, _: &mut Host, space: Space, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let value =
            if space == Space::Config { self.config.get(offset as u16, out.len()) } else { 0 };
        out.copy_from_slice(&value.to_le_bytes()[..out.len()]);
        Ok(())
    }

    fn write(&mut self, _: &mut Host, space: Space, _: u64, bytes: &[u8]) -> io::Result<()> {
        let (Space::Bar(0), Ok(number)) = (space, bytes.try_into()) else { return Ok(()) };
        let (ring, mut sum, mut page) = (self.page(RING), [0; PAGE], [0; PAGE]);
        for index in 0..TOUCHED {
            self.page(ring.atomic_u64(8 * index).load(Acquire)).read(0, &mut page);
            fold_in(&mut sum, &page);
        }
        self.page(RESULT).write(0, &sum);
        ring.atomic_u64(FLAG).store(u64::from_le_bytes(number), Release);
        Ok(())
    }

    fn reset(&mut self, _: &mut Host) -> io::Result<()> {
        Ok(())
    }

    fn iommu(&mut self) -> Option<&mut dyn Iommu> {
        Some(self)
    }
}

impl Iommu for Engine {
    fn limit(&self) -> u64 {
        1 << 40
    }

    fn writers(&self) -> Writers {
        if AS_HARDWARE.load(Relaxed) { Writers::Others } else { Writers::ThisProcess }
    }

    fn map(&mut self, _: &mut Host, address: u64, size: usize) -> io::Result<Region> {
        Ok(self.maps.entry(address).insert_entry(Region::bulk(size)?).get().clone())
    }

    fn unmap(&mut self, _: &mut Host, address: u64, _: usize) -> io::Result<()> {
        self.maps.remove(&address);
        Ok(())
    }
}

fn serve(link: Link, stop: &AtomicBool) -> io::Result<()> {
    let identity = Identity { vendor: reg::DXPU_VENDOR, device: 0, class: 0x03_02_00, revision: 0 };
    let engine = Engine { config: ConfigSpace::endpoint(identity), maps: BTreeMap::new() };
    let function = device::Slot::new(Box::new(engine), |error| eprintln!("{error}"))?;
    let (mut slot, mut clock) =
        (dxpu_proxy_gpubox::Slot::new(link, Box::new(function)), WallClock::default());
    while !stop.load(Relaxed) {
        let now = clock.now();
        let (busy, next) = slot.poll(now);
        let (link, function) = slot.parts();
        let until = next.min(now + Duration::from_millis(50));
        clock.pause(busy, until, std::slice::from_mut(link), &function.wakers());
    }
    Ok(())
}

/// The median times of a doorbell, and from its start until the driver has seen the job done.
fn jobs(
    proxy: &mut HostProxy,
    ring: &Region,
    result: &Region,
    bulk: &Region,
) -> Result<[Duration; 2]> {
    let (mut times, mut start) = ([Vec::new(), Vec::new()], Instant::now());
    while times[0].len() < 6 || start.elapsed() < Duration::from_millis(500) {
        let (number, mut expected, mut page) =
            (ring.atomic_u64(FLAG).load(Acquire) + 1, [0; PAGE], [0; PAGE]);
        // One page in each quarter, among the few that this driver reuses.
        let quarter = bulk.len() / PAGE / TOUCHED;
        for index in 0..TOUCHED {
            let offset = PAGE * (index * quarter + fastrand::usize(..quarter.min(256)));
            fastrand::fill(&mut page);
            bulk.write(offset, &page);
            fold_in(&mut expected, &page);
            ring.atomic_u64(8 * index).store(BULK + offset as u64, Release);
        }
        let rung = Instant::now();
        proxy.write(0, 0, 0, (&number.to_le_bytes()).into())?;
        times[0].push(rung.elapsed());
        while ring.atomic_u64(FLAG).load(Acquire) != number {
            proxy.device(0)?;
            proxy.wait(Duration::from_millis(100), &[]);
        }
        times[1].push(rung.elapsed());
        result.read(0, &mut page);
        ensure!(page == expected, "job {number} was done with wrong bytes");
        // The first job warms up.
        if times[0].len() == 1 {
            start = Instant::now();
        }
    }
    Ok(times.map(|mut times| {
        times.remove(0);
        times.sort();
        times[times.len() / 2]
    }))
}

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Program,
    Guest,
    /// A guest under `dxpu vm --track-writes`.
    Tracked,
}

fn fill(bulk: &Region) {
    bulk.fill(0, bulk.len(), 0);
    // A page that is not zero takes two baselines, too much for all of 4 GiB.
    let mut random = vec![0; 1 << 20];
    for offset in (0..bulk.len().min(256 << 20)).step_by(random.len()) {
        fastrand::fill(&mut random);
        bulk.write(offset, &random);
    }
}

fn map_file(file: impl AsRawFd) -> io::Result<Region> {
    Ok(memmap2::MmapRaw::map_raw(&file)?.into())
}

/// Starts a process that stands for QEMU: it has written all of a file that is its standard error,
/// and ends with its input.
fn start_guest(size: usize) -> Result<(Child, Arc<Ledger>)> {
    let file = File::from(memfd_create("ram", MFdFlags::MFD_CLOEXEC)?);
    file.set_len(size as u64)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(GUEST).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(file.try_clone()?);
    let (mut child, watched) = Watched::spawn(&mut command)?;
    child.stdout.take().expect("it is piped").read_exact(&mut [0])?;
    Ok((child, watched.ledger(&file, || map_file(file.as_raw_fd()))?))
}

fn be_guest() -> Result<()> {
    let memory = map_file(io::stderr())?;
    memory.fill(0, memory.len(), 0);
    println!();
    Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}

fn measure(proxy: &mut HostProxy, size: usize) -> Result<()> {
    let (ring, result, mut bulk) = (Region::lazy(PAGE)?, Region::lazy(PAGE)?, Region::bulk(size)?);
    fill(&bulk);
    proxy.config_write(0, reg::COMMAND, 2, command::MEMORY | command::BUS_MASTER)?;
    proxy.map(0, RING, ring.clone(), true)?;
    proxy.map(0, RESULT, result.clone(), true)?;
    proxy.declare_control(0, RING + FLAG as u64, 8);
    let cases = [
        (Owner::Program, false, true),
        (Owner::Program, true, false),
        (Owner::Program, true, true),
        (Owner::Guest, true, true),
        (Owner::Tracked, false, true),
        (Owner::Tracked, true, true),
    ];
    let mut guest = None;
    for (owner, writable, as_hardware) in cases {
        AS_HARDWARE.store(as_hardware, Relaxed);
        if owner == Owner::Tracked && guest.is_none() {
            let (child, ledger) = start_guest(size)?;
            proxy.heed(0, &ledger);
            bulk = ledger.memory().clone();
            fill(&bulk);
            guest = Some(child);
        }
        let map = if owner == Owner::Program { HostProxy::map } else { HostProxy::map_shared };
        map(proxy, 0, BULK, bulk.clone(), writable)?;
        proxy.read(0, 0, 0, &mut [0; 4])?;
        let [doorbell, done] = jobs(proxy, &ring, &result, &bulk)?;
        let host = ["a program's", "a guest's", "tracked"][owner as usize];
        let access = if writable { "read, write" } else { "read" };
        let (device, size_mib) = (if as_hardware { "hardware" } else { "a model" }, size >> 20);
        println!(
            "{size_mib:6} MiB  {host:11}  {device:8}  {access:11}  {doorbell:9.1?}  {done:9.1?}"
        );
        proxy.unmap(0, BULK, size as u64);
        proxy.read(0, 0, 0, &mut [0; 4])?;
    }
    guest.map(|mut child| child.wait()).transpose()?;
    Ok(())
}

fn main() -> Result<()> {
    if std::env::args().any(|word| word == GUEST) {
        return be_guest();
    }
    let sizes = std::env::args().skip(1).filter(|word| word != "--bench").map(|word| word.parse());
    let mut sizes = sizes.collect::<Result<Vec<usize>, _>>()?;
    if sizes.is_empty() {
        sizes = vec![1, 256, 4096];
    }
    let (route, folder, stop) =
        (Route::to_box(1, 1, 2, 1), tempfile::tempdir()?, AtomicBool::new(false));
    let (transport, endpoint) = Endpoint::Shm(folder.path().join("path")).listen()?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            serve(Link::listen(transport, route, Settings::most(), dxpu_tlp::Time(0)), &stop)
        });
        let run = || {
            println!("    mapped  memory       device    which may     doorbell   job done");
            // The host's proxy is new for each size, since a mirror heeds one ledger.
            sizes.iter().try_for_each(|size| {
                let mut proxy = HostProxy::default();
                let settings = Settings { timeout: Duration::from_secs(30), ..Settings::default() };
                proxy.plug(0, Path { transport: endpoint.connect()?, route, settings })?;
                measure(&mut proxy, size << 20)
            })
        };
        let result = run();
        stop.store(true, Relaxed);
        result
    })
}
