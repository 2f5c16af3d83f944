//! Switch and root complex together, with a clock: what a front end drives.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use dxpu_fabric::frame::Route;
use dxpu_fabric::transport::{Endpoint, Transport};
use dxpu_fabric::{Clock, Link, Settings, WallClock};
use dxpu_tlp::memory::Region;
use dxpu_tlp::split::ReadError;
use dxpu_tlp::{Delivery, Outgoing, Time};

use crate::crossbar::Member;
use crate::root::{Port, Root, TIMEOUT};
use crate::switch::{Row, Switch};
use crate::{Device, Error, Event};

/// A path to a box, ready to be plugged in.
pub struct Path {
    /// What carries it.
    pub transport: Box<dyn Transport>,
    /// From this host to the box's slot.
    pub route: Route,
    /// This end's wishes.
    pub settings: Settings,
}

impl Path {
    /// Opens the host's end of an endpoint. The key of `settings` is used if that is sealed.
    pub fn connect(endpoint: &str, route: Route, settings: Settings) -> std::io::Result<Self> {
        let endpoint: Endpoint = endpoint.parse()?;
        let key = settings.key.filter(|_| endpoint.is_sealed());
        Ok(Self { transport: endpoint.connect()?, route, settings: Settings { key, ..settings } })
    }
}

/// A host's PCIe hierarchy, run by the thread that calls it. Devices are named by their entry in
/// the mapping table. DMA is served only during a call, so a front end with nothing else to do
/// calls [`HostProxy::wait`].
pub struct HostProxy<C = WallClock> {
    pub(crate) clock: C,
    pub(crate) switch: Switch,
    pub(crate) root: Root,
    pub(crate) crossbar: Option<Member>,
    /// When the last poll wanted the next.
    deadline: Time,
}

pub(crate) fn nonce() -> [u8; 16] {
    let mut nonce = [0; 16];
    getrandom::fill(&mut nonce).expect("Linux always has random bytes");
    nonce
}

impl Default for HostProxy {
    fn default() -> Self {
        Self::new(WallClock::default())
    }
}

impl<C: Clock> HostProxy<C> {
    /// An enumerated switch with empty ports.
    pub fn new(clock: C) -> Self {
        let mut proxy = Self {
            clock,
            switch: Switch::default(),
            root: Root::new(),
            crossbar: None,
            deadline: Time(0),
        };
        proxy.enumerate_switch().expect("our own switch answers");
        proxy
    }

    /// Starts a new epoch on `path`, which resets the device, and enumerates it. Decoding and Bus
    /// Master Enable are left off.
    pub fn plug(&mut self, entry: u8, path: Path) -> Result<&Device, Error> {
        let link =
            Link::connect(path.transport, path.route, path.settings, nonce(), self.clock.now());
        if !self.switch.plug(entry, path.route, link) {
            return Err(Error::Taken(entry));
        }
        let is_up =
            |proxy: &mut Self| proxy.switch.link(entry).is_some_and(|link| link.terms().is_some());
        let device = match self.run_until(Some(entry), Time::NEVER, is_up) {
            Err(Error::Gone(why)) => Err(Error::Unreachable(why)),
            _ => self.enumerate_device(entry),
        };
        let device = device.inspect_err(|_| drop(self.unplug(entry)))?;
        let port = &mut self.root.ports[usize::from(entry)];
        self.switch.link_mut(entry).expect("it was plugged in").start_lanes(|_, wakers| {
            let lanes = port.lanes.insert(Default::default());
            wakers.iter().map(|_| lanes.add()).collect()
        });
        Ok(port.device.insert(device))
    }

    /// Removes a device, with its maps and events. Returns its link, which closes when dropped.
    pub fn unplug(&mut self, entry: u8) -> Option<Link> {
        let link = self.switch.unplug(entry)?;
        self.root.ports[usize::from(entry)] = Port::default();
        self.crossbar.take_if(|member| member.entry() == entry);
        self.root.events.retain(|event| match *event {
            Event::Interrupt { entry: from, .. }
            | Event::Message { entry: from, .. }
            | Event::Gone { entry: from, .. } => from != entry,
        });
        Some(link)
    }

    /// What enumeration found at `entry`; an error once it is gone.
    #[inline]
    pub fn device(&self, entry: u8) -> Result<&Device, Error> {
        match self.root.ports.get(usize::from(entry)) {
            Some(Port { down: Some(why), .. }) => Err(Error::Gone(why.clone())),
            Some(Port { device: Some(device), .. }) => Ok(device),
            _ => Err(Error::Empty(entry)),
        }
    }

    /// The used rows of the mapping table.
    pub fn table(&self) -> impl Iterator<Item = Row> {
        self.switch.table()
    }

    /// The link of `entry`.
    pub fn link(&self, entry: u8) -> Option<&Link> {
        self.switch.link(entry)
    }

    /// Reports the counters of the link of `entry`, the switch and the root complex.
    pub fn counters(&self, entry: u8, report: &mut dyn FnMut(&'static str, u64)) {
        self.link(entry).iter().for_each(|link| link.counters().report(report));
        self.switch.counters(report);
        self.root.report(report);
        self.crossbar.iter().for_each(|member| report("peer_tlps_sent", member.tlps_sent));
        let port = self.root.ports.get(usize::from(entry));
        port.and_then(|port| port.mirror.as_ref())
            .iter()
            .for_each(|mirror| mirror.counters(report));
    }

    /// Lets a device reach `memory` at `address`.
    pub fn map(
        &mut self,
        entry: u8,
        address: u64,
        memory: Region,
        writable: bool,
    ) -> Result<(), Error> {
        self.map_for(dxpu_mirror::Writers::ThisProcess, entry, address, memory, writable)
    }

    /// Takes back whatever is mapped in a range. The device cannot touch it after this returns.
    pub fn unmap(&mut self, entry: u8, address: u64, bytes: u64) {
        self.unmap_mirror(entry, address, bytes);
        if let Some(port) = self.root.ports.get_mut(usize::from(entry)) {
            port.maps.remove(address, bytes);
            port.lanes.iter().for_each(|lanes| lanes.unmap(address, bytes));
        }
        self.unmap_fetched(entry);
    }

    /// The oldest event.
    pub fn next_event(&mut self) -> Option<Event> {
        self.root.events.pop_front()
    }

    /// Its clock.
    pub fn clock(&mut self) -> &mut C {
        &mut self.clock
    }

    /// The time on its clock.
    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// Serves what has arrived and sends what is waiting. Returns whether anything had arrived.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let now = self.clock.now();
        // Over a socket, looking for what has arrived would first cost a system call.
        if self.switch.links().iter().any(Link::has_unsent) {
            self.switch.flush(now);
        }
        self.poll_at(now)
    }

    #[inline]
    fn poll_at(&mut self, now: Time) -> bool {
        let busy = match &mut self.crossbar {
            None => self.root.receive_from(&mut self.switch, now),
            Some(member) => member.poll(&mut self.switch, &mut self.root, now),
        };
        self.deadline = self.switch.flush(now);
        if busy {
            self.clock.pause(true, now, self.switch.links(), &[]);
        }
        busy
    }

    /// Sends what is waiting, and expects an answer soon.
    #[inline]
    fn kick(&mut self, now: Time) {
        self.switch.flush(now);
        self.clock.pause(true, now, self.switch.links(), &[]);
    }

    /// Follows a poll that found nothing.
    #[inline]
    fn pause(&mut self, until: Time, fds: &[BorrowedFd<'_>]) {
        let (until, links) = (self.deadline.min(until), self.switch.links());
        match &self.crossbar {
            None => self.clock.pause(false, until, links, fds),
            Some(member) => {
                self.clock.pause(false, until, links, &[fds, &[member.bell()]].concat())
            }
        }
    }

    /// Polls until something arrives, one of `fds` is readable, or `timeout` is over. May return
    /// early. While it polls instead of sleeping, it notices `fds` only by returning.
    pub fn wait(&mut self, timeout: Duration, fds: &[BorrowedFd<'_>]) {
        let now = self.clock.now();
        let sent = self.switch.links().iter().any(Link::has_unsent);
        if sent {
            self.kick(now);
        }
        if !self.poll_at(now) && self.root.events.is_empty() {
            self.pause(now + timeout, fds);
        }
    }

    /// Polls until `done`, the end of the link of `entry`, or `deadline`.
    pub(crate) fn run_until(
        &mut self,
        entry: Option<u8>,
        deadline: Time,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> Result<(), Error> {
        if done(self) {
            return Ok(());
        }
        self.kick(self.clock.now());
        loop {
            let now = self.clock.now();
            let busy = self.poll_at(now);
            if let Some(why) =
                entry.and_then(|entry| self.root.ports[usize::from(entry)].down.clone())
            {
                return Err(Error::Gone(why));
            }
            if done(self) {
                return Ok(());
            }
            if now >= deadline {
                self.root.counters.completion_timeouts += 1;
                return Err(ReadError::Timeout.into());
            }
            if !busy {
                self.pause(deadline, &[]);
            }
        }
    }

    /// Sends a posted TLP into the switch, waiting while the link of `entry` is full. It leaves
    /// with the next poll or wait.
    pub fn send(&mut self, entry: u8, tlp: &Outgoing<'_>) -> Result<(), Error> {
        self.device(entry)?;
        self.send_at(Some(entry), &mut self.clock.now(), tlp)
    }

    /// `now` is kept up to date, so that a run of TLPs reads the clock only when it waits.
    #[inline]
    pub(crate) fn send_at(
        &mut self,
        entry: Option<u8>,
        now: &mut Time,
        tlp: &Outgoing<'_>,
    ) -> Result<(), Error> {
        if self.switch.send_down(*now, tlp, &mut self.root) == Delivery::Taken {
            return Ok(());
        }
        self.run_until(entry, *now + TIMEOUT, |proxy| {
            *now = proxy.clock.now();
            proxy.switch.send_down(*now, tlp, &mut proxy.root) == Delivery::Taken
        })
    }
}
