//! The front end for local programs. A program leases a path from `dxpu host` and runs the proxy
//! on its own thread, so no third process stands between it and the box.

pub(crate) mod lease;
mod peer;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use dxpu_fabric::transport::{Delay, Impaired, Impairment};
use dxpu_fabric::{Clock, Link, Settings, WallClock};
use dxpu_tlp::config::reg;
use dxpu_tlp::memory::{Region, Span};
use dxpu_tlp::{Bus, Time};

pub use self::peer::Peer;
use crate::{HostProxy, Path};

/// Where the first mapping goes.
const FIRST_ADDRESS: u64 = 1 << 32;
/// Many IOMMUs reach no further, so from here the addresses are used again.
const LAST_ADDRESS: u64 = 1 << 39;
const PAGE: u64 = 4096;

/// The first page from `start` on with room for `bytes` and a page's gap, which catches overruns.
fn room_from(mapped: &BTreeMap<u64, u64>, mut start: u64, bytes: u64) -> u64 {
    while let Some((address, size)) = mapped.range(..start + bytes + 2 * PAGE).next_back()
        && address + size + PAGE > start
    {
        start = (address + size + PAGE).next_multiple_of(PAGE);
    }
    start
}

/// Which device a program wants, and behind what kind of network.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Options {
    /// The host daemon's lease socket.
    pub socket: PathBuf,
    /// A GPU's ID, or `None` for the first that no program has.
    pub gpu: Option<String>,
    /// The link's settings.
    pub settings: Settings,
    /// Delay is added until a read's whole round trip takes this long.
    pub round_trip: Option<Duration>,
    /// Faults to inject.
    pub impairment: Option<Impairment>,
    /// Whether the box's proxy may fetch in front of the device's reads, on a path with one lane.
    pub read_ahead: bool,
}

impl Options {
    fn lease(&self) -> io::Result<(UnixStream, lease::Grant, Path)> {
        let (socket, grant) = lease::take(&self.socket, self.gpu.as_deref())?;
        let settings = self.round_trip.map_or(self.settings, |time| self.settings.spanning(time));
        let settings = Settings { key: Some(grant.key), ..settings };
        let path = Path::connect(&grant.endpoint, grant.route, settings)?;
        Ok((socket, grant, path))
    }
}

/// One device, for a driver in this process.
pub struct LocalBus<C: Clock = WallClock> {
    proxy: HostProxy<C>,
    entry: u8,
    delay: Option<Delay>,
    /// Addresses are never used twice, so DMA that comes after an unmap always faults.
    next_address: u64,
    mapped: BTreeMap<u64, u64>,
    lease: Option<(UnixStream, String)>,
}

impl LocalBus {
    /// Leases a device, which is reset for us.
    pub fn open(options: &Options) -> io::Result<Self> {
        let (socket, grant, path) = options.lease()?;
        let impairment = options.impairment.or(options.round_trip.map(|_| Impairment::default()));
        let mut bus = Self::new(WallClock::default(), grant.entry, path, impairment)?;
        bus.lease = Some((socket, grant.gpu));
        let terms = bus.proxy.link(bus.entry).and_then(Link::terms);
        if options.read_ahead && terms.is_some_and(|terms| terms.lanes == 1) {
            bus.proxy.set_read_ahead(bus.entry, true)?;
        }
        if let Some(wanted) = options.round_trip {
            let floor = bus.round_trip()?;
            bus.set_delay(wanted.saturating_sub(floor));
        }
        Ok(bus)
    }
}

impl<C: Clock> LocalBus<C> {
    /// Plugs in a path that needs no lease. With an impairment, a delay can be set too.
    pub fn new(
        clock: C,
        entry: u8,
        mut path: Path,
        impairment: Option<Impairment>,
    ) -> io::Result<Self> {
        let delay = impairment.map(|_| Delay::default());
        if let Some((impairment, delay)) = impairment.zip(delay.clone()) {
            path.transport = Box::new(Impaired::new(path.transport, impairment, delay));
        }
        let mut proxy = HostProxy::new(clock);
        proxy.plug(entry, path)?;
        Ok(Self {
            proxy,
            entry,
            delay,
            next_address: FIRST_ADDRESS,
            mapped: BTreeMap::new(),
            lease: None,
        })
    }

    /// The ID of the GPU that was leased.
    pub fn gpu(&self) -> Option<&str> {
        self.lease.as_ref().map(|(_, gpu)| gpu.as_str())
    }

    /// The proxy, and the device's entry in it.
    pub fn proxy(&mut self) -> (&mut HostProxy<C>, u8) {
        (&mut self.proxy, self.entry)
    }

    /// The counters of this end.
    pub fn counters(&self) -> std::collections::BTreeMap<String, u64> {
        let mut counters = lease::Counters::new();
        self.proxy
            .counters(self.entry, &mut |name, count| _ = counters.insert(name.to_owned(), count));
        counters
    }

    /// Sets the delay that is added to each round trip. Without an impairment or a round trip in
    /// the options there is nothing to set.
    pub fn set_delay(&mut self, added: Duration) {
        self.delay.iter().for_each(|delay| delay.set(added));
    }

    /// The median round trip of a configuration read.
    pub fn round_trip(&mut self) -> io::Result<Duration> {
        let (mut samples, start) = (Vec::new(), self.now());
        while samples.len() < 501
            && (samples.len() < 5 || self.now() - start < Duration::from_millis(20))
        {
            let before = self.now();
            self.config_read(reg::VENDOR, 4)?;
            samples.push(self.now() - before);
        }
        samples.sort();
        Ok(samples[samples.len() / 2])
    }

    /// A driver here looks at its memory after each poll, so events tell it nothing.
    #[inline]
    fn after_poll(&mut self) -> io::Result<()> {
        while self.proxy.next_event().is_some() {}
        Ok(self.proxy.device(self.entry).map(drop)?)
    }
}

impl<C: Clock> Bus for LocalBus<C> {
    fn config_read(&mut self, offset: u16, bytes: usize) -> io::Result<u32> {
        Ok(self.proxy.config_read(self.entry, offset, bytes)?)
    }

    fn config_write(&mut self, offset: u16, bytes: usize, value: u32) -> io::Result<()> {
        Ok(self.proxy.config_write(self.entry, offset, bytes, value)?)
    }

    fn read(&mut self, bar: usize, offset: u64, out: &mut [u8]) -> io::Result<()> {
        Ok(self.proxy.read(self.entry, bar, offset, out)?)
    }

    fn write(&mut self, bar: usize, offset: u64, bytes: Span<'_>) -> io::Result<()> {
        Ok(self.proxy.write(self.entry, bar, offset, bytes)?)
    }

    fn map(&mut self, memory: &Region, writable: bool) -> io::Result<u64> {
        let bytes = memory.len() as u64;
        let mut page = room_from(&self.mapped, self.next_address, bytes);
        if page + bytes >= LAST_ADDRESS {
            page = room_from(&self.mapped, FIRST_ADDRESS, bytes);
        }
        // The same place in its page keeps copies aligned.
        let address = page + memory.as_ptr() as u64 % PAGE;
        self.proxy.map(self.entry, address, memory.clone(), writable)?;
        self.next_address = (address + bytes + PAGE).next_multiple_of(PAGE);
        self.mapped.insert(address, bytes);
        Ok(address)
    }

    fn unmap(&mut self, address: u64) -> io::Result<()> {
        let unknown = || {
            io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("nothing is mapped at {address:#x}"),
            )
        };
        let bytes = self.mapped.remove(&address).ok_or_else(unknown)?;
        self.proxy.unmap(self.entry, address, bytes);
        Ok(())
    }

    fn enable_interrupts(&mut self, _: usize) -> io::Result<bool> {
        Ok(false)
    }

    fn poll(&mut self) -> io::Result<bool> {
        let busy = self.proxy.poll();
        self.after_poll().map(|()| busy)
    }

    fn wait(&mut self, timeout: Duration, also: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.after_poll()?;
        self.proxy.wait(timeout, also.as_slice());
        self.after_poll()
    }

    fn now(&self) -> Time {
        self.proxy.now()
    }
}

impl<C: Clock> Drop for LocalBus<C> {
    fn drop(&mut self) {
        let counters = self.counters();
        // Close the path before the lease, or the daemon's new epoch would race our goodbye.
        self.proxy.unplug(self.entry);
        if let Some((socket, _)) = &self.lease {
            let _ = lease::write_line(socket, &counters);
        }
    }
}
