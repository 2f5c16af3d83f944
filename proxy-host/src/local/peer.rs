//! Several GPUs for one program, behind one switch, so that each can reach the others' BARs.

use std::cell::{RefCell, RefMut};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use dxpu_fabric::{Settings, WallClock};
use dxpu_tlp::memory::{Region, Span};
use dxpu_tlp::{Bus, Time};

use super::{LocalBus, Options, lease};
use crate::Path;

/// One of the devices of a program that has several. A call on any of them serves the TLPs of all.
pub struct Peer {
    shared: Rc<RefCell<LocalBus>>,
    entry: u8,
    lease: UnixStream,
    gpu: String,
}

impl Peer {
    /// Leases the GPU that `options` names, as the first of several. Of the options, only the
    /// socket, the GPU and the link's settings apply.
    pub fn open(options: &Options) -> io::Result<Self> {
        let (lease, grant, path) = Self::lease(options)?;
        let shared = LocalBus::new(WallClock::default(), grant.entry, path, None)?;
        Self { shared: Rc::new(shared.into()), entry: grant.entry, lease, gpu: grant.gpu }.allow()
    }

    /// Leases another from the same host. Its TLPs to the others go through our switch.
    pub fn another(&self, options: &Options) -> io::Result<Self> {
        let (lease, grant, path) = Self::lease(options)?;
        self.bus().proxy.plug(grant.entry, path)?;
        Self { shared: self.shared.clone(), entry: grant.entry, lease, gpu: grant.gpu }.allow()
    }

    /// With one lane, since the others lead only to host memory.
    fn lease(options: &Options) -> io::Result<(UnixStream, lease::Grant, Path)> {
        Options { settings: Settings { lanes: 1, ..options.settings }, ..options.clone() }.lease()
    }

    fn allow(self) -> io::Result<Self> {
        self.bus().proxy.allow_peers(self.entry)?;
        Ok(self)
    }

    /// Has the TLPs between this device and `other` stay inside their box. Both must be idle.
    /// Returns `false`, and changes nothing, unless they are under one proxy of one box.
    pub fn join_in_box(&self, other: &Self) -> io::Result<bool> {
        let together = Rc::ptr_eq(&self.shared, &other.shared);
        Ok(together && self.bus().proxy.join_in_box(self.entry, other.entry)?)
    }

    /// The address at which the other devices reach one of this one's BARs.
    pub fn address(&self, bar: usize) -> Option<u64> {
        Some(self.bus().proxy.device(self.entry).ok()?.bars.get(bar)?.as_ref()?.address)
    }

    /// The GPU's ID.
    pub fn gpu(&self) -> &str {
        &self.gpu
    }

    /// The counters of this end of its path.
    pub fn counters(&self) -> std::collections::BTreeMap<String, u64> {
        self.bus().counters()
    }

    fn bus(&self) -> RefMut<'_, LocalBus> {
        let mut bus = self.shared.borrow_mut();
        bus.entry = self.entry;
        bus
    }
}

impl Bus for Peer {
    fn config_read(&mut self, offset: u16, bytes: usize) -> io::Result<u32> {
        self.bus().config_read(offset, bytes)
    }

    fn config_write(&mut self, offset: u16, bytes: usize, value: u32) -> io::Result<()> {
        self.bus().config_write(offset, bytes, value)
    }

    fn read(&mut self, bar: usize, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.bus().read(bar, offset, out)
    }

    fn write(&mut self, bar: usize, offset: u64, bytes: Span<'_>) -> io::Result<()> {
        self.bus().write(bar, offset, bytes)
    }

    fn map(&mut self, memory: &Region, writable: bool) -> io::Result<u64> {
        self.bus().map(memory, writable)
    }

    fn unmap(&mut self, address: u64) -> io::Result<()> {
        self.bus().unmap(address)
    }

    fn enable_interrupts(&mut self, vectors: usize) -> io::Result<bool> {
        self.bus().enable_interrupts(vectors)
    }

    fn poll(&mut self) -> io::Result<bool> {
        self.bus().poll()
    }

    fn wait(&mut self, timeout: Duration, also: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.bus().wait(timeout, also)
    }

    fn now(&self) -> Time {
        self.bus().now()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let counters = self.counters();
        self.bus().proxy.unplug(self.entry);
        let _ = lease::write_line(&self.lease, &counters);
    }
}
