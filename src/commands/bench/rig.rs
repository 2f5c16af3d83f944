//! Where the device under test is, and the figures that come of one setting.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use dxpu_accel::vfio::{Address, VfioBus};
use dxpu_fabric::frame::Route;
use dxpu_fabric::transport::{self, Capture, Delay, Endpoint, Impairment};
use dxpu_fabric::{Clock, Key, Link, Settings};
use dxpu_model::{NATIVE_RTT, Profile};
use dxpu_proxy_gpubox::{Backend, Distant, Slot, VirtualClock};
use dxpu_proxy_host::Path;
use dxpu_proxy_host::local::{LocalBus, Options};
use dxpu_tlp::{Bus, Time};

use super::measure::{Effort, Meter, median};
use super::report::Report;
use super::split::Split;
use super::{echo, faults, flood, profile, stream};

/// The network of the virtual clock, for a profile that names none: 400 Gbit/s.
const VIRTUAL_RATE: f64 = 50e9;

pub(crate) enum Rig {
    /// A GPU that is lent to a host on this machine.
    Leased { socket: PathBuf, gpu: Option<String>, endpoint: Endpoint },
    /// A box in this thread.
    Virtual(Option<Capture>),
    /// A device on this machine's own PCI bus, as in a guest.
    Kernel(Address),
}

/// One point to measure.
#[derive(Clone)]
pub(crate) struct Setting {
    pub(crate) profile: Profile,
    pub(crate) rtt: Option<Duration>,
    pub(crate) size: usize,
    pub(crate) mtu: usize,
    pub(crate) window: Option<usize>,
    pub(crate) batch: Option<u16>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) lanes: u8,
    /// Of a path that is made for this setting.
    pub(crate) cables: u8,
    pub(crate) encrypt: bool,
    pub(crate) impairment: Impairment,
    pub(crate) flood: bool,
    pub(crate) effort: Effort,
}

impl Setting {
    pub(crate) fn new(profile: Profile, rtt: Option<Duration>) -> Self {
        let (mtu, impairment) = (Settings::default().mtu, Impairment::default());
        Self {
            profile,
            rtt,
            size: 32_000_000,
            mtu,
            window: None,
            batch: None,
            timeout: None,
            lanes: 1,
            cables: 1,
            encrypt: false,
            impairment,
            flood: false,
            effort: Effort::WALL,
        }
    }

    fn link(&self) -> Settings {
        let usual = profile::settings(&self.profile, self.rtt, self.lanes);
        let (window_bytes, batch) =
            (self.window.unwrap_or(usual.window_bytes), self.batch.unwrap_or(usual.batch));
        let timeout = self.timeout.unwrap_or(usual.timeout);
        Settings { mtu: self.mtu, window_bytes, batch, timeout, ..usual }
    }

    pub(crate) fn is_impaired(&self) -> bool {
        self.rtt.is_some() || Impairment { seed: 0, ..self.impairment } != Impairment::default()
    }
}

impl Rig {
    pub(crate) fn measure(&self, setting: &Setting) -> anyhow::Result<Report> {
        match self {
            Self::Leased { socket, gpu, endpoint } => {
                let options = Options {
                    socket: socket.clone(),
                    gpu: gpu.clone(),
                    settings: setting.link(),
                    impairment: setting.is_impaired().then_some(setting.impairment),
                    read_ahead: setting.profile.read_ahead,
                    ..Options::default()
                };
                let setting = Setting { encrypt: endpoint.is_sealed(), ..setting.clone() };
                let bus = LocalBus::open(&options)?;
                let report = over_link(bus, None, &setting, endpoint.transport(), Some(endpoint))?;
                let flooded = setting.flood.then(|| flood::measure(&options, &setting));
                Ok(Report { flooded: flooded.transpose()?, ..report })
            }
            Self::Virtual(capture) => {
                let mut setting = Setting { effort: Effort::VIRTUAL, ..setting.clone() };
                setting.rtt.get_or_insert(NATIVE_RTT);
                // The profile's rate is that of all cables together.
                let (cables, given) = (f64::from(setting.cables), setting.impairment.rate);
                let rate = given.map(|rate| rate * cables).or(setting.profile.network_rate);
                let rate = *setting.profile.network_rate.insert(rate.unwrap_or(VIRTUAL_RATE));
                setting.impairment.rate = Some(rate / cables);
                let native = setting.profile.read_ahead.then(Delay::default);
                over_link(
                    virtual_bus(&setting, native.clone(), capture.as_ref())?,
                    native,
                    &setting,
                    "modelled",
                    None,
                )
            }
            Self::Kernel(address) => {
                let bus =
                    VfioBus::open(address).with_context(|| format!("cannot open {address}"))?;
                // The kernel hands a write over 8 bytes at a time.
                let effort = Effort { posted: false, ..setting.effort };
                let mut meter = Meter::new(bus, setting.impairment.seed)?;
                let mut setting = Setting { effort, ..setting.clone() };
                // Only the host proxy could turn it on.
                setting.profile.read_ahead = false;
                figures(&mut meter, &setting, "vfio", None)
            }
        }
    }
}

/// `native` is the round trip between the device and the box's proxy, which read-ahead cannot hide.
fn virtual_bus(
    setting: &Setting,
    native: Option<Delay>,
    capture: Option<&Capture>,
) -> anyhow::Result<LocalBus<VirtualClock>> {
    let (near, far) = (0..setting.cables).map(|_| <(_, _)>::from(transport::pair())).unzip();
    let (near, mut far) = (transport::bundle(near), transport::bundle(far));
    if let Some(capture) = capture {
        far = capture.wrap(far)?;
    }
    let route = Route::to_box(1, 1, 2, 1);
    let key = setting.encrypt.then(|| Key(dxpu_api::secret::random()));
    let mut function = Backend::Cpu { memory: (setting.size as u64).max(4096) }.open()?;
    if let Some(native) = native {
        function = Box::new(Distant::new(function, native));
    }
    let slot = Slot::new(
        Link::listen(far, route, Settings { key, ..Settings::most() }, Time(0)),
        function,
    );
    let path = Path { transport: near, route, settings: Settings { key, ..setting.link() } };
    let mut bus = LocalBus::new(VirtualClock::new(vec![slot]), 0, path, Some(setting.impairment))?;
    bus.proxy().0.set_read_ahead(0, setting.profile.read_ahead)?;
    Ok(bus)
}

/// `wall` is the endpoint of a path that runs on the wall clock.
fn over_link<C: Clock>(
    bus: LocalBus<C>,
    native: Option<Delay>,
    setting: &Setting,
    name: &str,
    wall: Option<&Endpoint>,
) -> anyhow::Result<Report> {
    let mut meter = Meter::new(bus, setting.impairment.seed)?;
    let (mut shortest, mut delay, mut tries) = (None, Duration::ZERO, 0);
    // The round trip is that of a whole read, to its last completion.
    let read_time = |meter: &mut Meter<_>| {
        median(meter.read_times(setting.profile.read_size as usize, 1001)?).context("no reply")
    };
    let mut report = loop {
        let Some(wanted) = setting.rtt else { break figures(&mut meter, setting, name, wall)? };
        meter.driver.tune(profile::tuning(&setting.profile))?;
        for _ in 0..3 {
            let measured = read_time(&mut meter)?;
            shortest.get_or_insert(measured);
            delay = (delay + wanted).saturating_sub(measured);
            native.iter().for_each(|native| native.set(delay.min(NATIVE_RTT)));
            let own = native.as_ref().map_or(Duration::ZERO, Delay::get);
            meter.driver.bus().set_delay(delay - own);
        }
        let mut report = figures(&mut meter, setting, name, wall)?;
        // If the two ends shared a core while it was set, the delay is now too short.
        if wall.is_none() || read_time(&mut meter)? >= wanted.mul_f64(0.9) {
            break report;
        }
        (shortest, tries) = (None, tries + 1);
        if tries == 3 {
            report.limit = Some("this machine is unsteady: reads took less than --rtt".to_owned());
            break report;
        }
    };
    if let Some(outage) = &setting.impairment.outage {
        report.outage_stall = Some(faults::stall(&mut meter.driver, outage, setting.size)?);
    }
    let counters = meter.driver.bus().counters();
    let mtu = counters["path_mtu"] as usize;
    if let Some(endpoint) = wall.filter(|endpoint| endpoint.transport() != "shm") {
        std::thread::sleep(2 * Settings::default().spin);
        report.bare_gb_s = Some(stream::rate(endpoint, mtu, setting.size)? / 1e9);
    }
    report.describe_path(&counters, setting);
    report.retransmits = counters["retransmits"] + counters["retransmits_received"];
    let is_clean = Impairment { seed: 0, ..setting.impairment } == Impairment::default();
    if let Some(echo) =
        report.bare_rtt_us.filter(|_| is_clean && wall.is_some_and(is_on_this_machine))
    {
        report.rtt_split =
            Some(Split::measure(report.read_rtt_us, echo + 1e6 * delay.as_secs_f64())?);
    }
    report.judge(shortest, setting);
    report.counters = counters;
    Ok(report)
}

/// Only then does the bare echo cross what the path crosses.
fn is_on_this_machine(endpoint: &Endpoint) -> bool {
    endpoint.cables().iter().all(|cable| match cable {
        Endpoint::Udp(address) => address.ip().is_loopback(),
        cable => matches!(cable, Endpoint::Shm(_)),
    })
}

fn figures<B: Bus>(
    meter: &mut Meter<B>,
    setting: &Setting,
    name: &str,
    echo_like: Option<&Endpoint>,
) -> anyhow::Result<Report> {
    let tuning = meter.driver.tune(profile::tuning(&setting.profile))?;
    let copies = meter.copies(setting.size, setting.effort)?;
    // Turn and turn about, so that both see the same noise.
    let (mut reads, mut echoes) = (Vec::new(), Vec::new());
    for _ in 0..setting.effort.rounds.min(5) {
        reads.extend(meter.read_times(128, 2001)?);
        if let Some(endpoint) = echo_like {
            // Lets the box stop polling.
            std::thread::sleep(2 * Settings::default().spin);
            echoes.extend(echo::round_trips(endpoint)?);
        }
    }
    Ok(Report::new(
        setting,
        name,
        tuning,
        &copies,
        median(reads).context("no reply")?,
        median(echoes),
    ))
}
