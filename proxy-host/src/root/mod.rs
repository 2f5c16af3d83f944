//! Our root complex: what it knows of each device, and how it answers what comes up.

mod dma;
mod enumerate;
mod fetch;
mod lanes;
mod maps;

use std::collections::VecDeque;
use std::time::Duration;

use dxpu_fabric::Down;
use dxpu_fabric::read_ahead::is_fetch;
use dxpu_tlp::config::Bar;
use dxpu_tlp::config::reg::msi;
use dxpu_tlp::split::{Read, ReadError};
use dxpu_tlp::{
    Bdf, Class, Delivery, Header, Kind, Outgoing, Run, Sink, Status, TagWidth, Tags, Time, Tlp,
};

pub(crate) use self::enumerate::UPSTREAM;
use self::lanes::Lanes;
use self::maps::Maps;
use crate::switch::{ENTRIES, Switch, Upstream};

/// The root complex's own ID.
pub(crate) const ROOT: Bdf = Bdf(0);
/// The completion timeout. QEMU gives up on a device for good after 5 s.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(3);
/// Events that may wait for the front end before the devices are held up.
const MAX_EVENTS: usize = 1 << 16;

/// Something for the front end, in the order in which it came among the device's writes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields' names say it")]
pub enum Event {
    /// An MSI or MSI-X write.
    Interrupt { entry: u8, address: u64, data: u32 },
    /// A message, such as INTx or a vendor's.
    Message { entry: u8, header: Header, payload: Vec<u8> },
    /// The path is down, and stays so.
    Gone { entry: u8, why: Down },
}

/// A BAR, and where enumeration put it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// Its size and kind.
    pub bar: Bar,
    /// Its address below our switch.
    pub address: u64,
}

/// What enumeration found behind a port.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Device {
    /// Where it is.
    pub id: Bdf,
    /// Its vendor ID.
    pub vendor: u16,
    /// Its device ID.
    pub device: u16,
    /// Its class, subclass and programming interface.
    pub class: u32,
    /// Its six BARs, then its expansion ROM.
    pub bars: [Option<Window>; 7],
    /// Where its PCI Express capability stands.
    pub(crate) express: Option<u16>,
    /// As its Device Control has them.
    pub(crate) max_payload: usize,
    pub(crate) bus_master: bool,
}

#[derive(Default)]
pub(crate) struct Port {
    pub(crate) device: Option<Device>,
    pub(crate) maps: Maps,
    pub(crate) lanes: Option<Lanes>,
    pub(crate) read_ahead: bool,
    pub(crate) mirror: Option<Box<dxpu_mirror::HostSide>>,
    pub(crate) down: Option<Down>,
}

/// A request of ours that waits for its completion.
pub(crate) struct Request {
    /// The port that must answer it; `None` for the switch's own registers.
    pub(crate) entry: Option<u8>,
    /// Where its bytes go in [`Root::answer`].
    pub(crate) offset: usize,
    pub(crate) expects: Expects,
}

pub(crate) enum Expects {
    Memory(Read),
    Dword,
    Nothing,
}

#[derive(Default)]
pub(crate) struct Counters {
    dma_faults: u64,
    read_ahead_fetches: u64,
    poisoned_writes: u64,
    unsupported_requests: u64,
    unexpected_completions: u64,
    pub(crate) completion_timeouts: u64,
}

pub(crate) struct Root {
    pub(crate) ports: Vec<Port>,
    pub(crate) tags: Tags<Request>,
    /// The data, and the first error, of the access that is under way.
    pub(crate) answer: Vec<u8>,
    pub(crate) error: Option<ReadError>,
    pub(crate) events: VecDeque<Event>,
    pub(crate) counters: Counters,
}

impl Root {
    pub(crate) fn new() -> Self {
        Self {
            ports: (0..ENTRIES).map(|_| Port::default()).collect(),
            // Every function can complete 8-bit tags.
            tags: Tags::new(TagWidth::Eight, TIMEOUT),
            answer: Vec::new(),
            error: None,
            events: VecDeque::new(),
            counters: Counters::default(),
        }
    }

    /// The data path. Not generic, so that it is compiled once, in this crate.
    pub(crate) fn receive_from(&mut self, switch: &mut Switch, now: Time) -> bool {
        switch.receive(now, self)
    }

    pub(crate) fn report(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let on_lanes = self.ports.iter().flat_map(|port| &port.lanes).map(Lanes::faults);
        report("dma_faults", self.counters.dma_faults + on_lanes.sum::<u64>());
        report("read_ahead_fetches", self.counters.read_ahead_fetches);
        report("poisoned_writes", self.counters.poisoned_writes);
        report("unsupported_requests", self.counters.unsupported_requests);
        report("unexpected_completions", self.counters.unexpected_completions);
        report("completion_timeouts", self.counters.completion_timeouts);
    }

    /// Takes a completion from port `from`, or from the switch itself.
    fn complete(&mut self, from: Option<u8>, tlp: &Tlp<'_>) {
        let Self { tags, answer, error, counters, .. } = self;
        let header = &tlp.header;
        // One device must not answer for another.
        let forged = from.is_some()
            && tags.request(header.tag()).is_some_and(|request| request.entry != from);
        let take = |request: &mut Request| {
            let (offset, bytes) = match &mut request.expects {
                Expects::Memory(read) => read.accept(tlp)?,
                _ if header.status() != Status::Success => {
                    return Err(ReadError::Status(header.status()));
                }
                _ if header.is_poisoned() => return Err(ReadError::Poisoned),
                Expects::Dword if tlp.payload.len() == 4 => (0, tlp.payload),
                Expects::Nothing if tlp.payload.is_empty() => (0, tlp.payload),
                _ => return Err(ReadError::Mismatch),
            };
            answer[request.offset + offset..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        };
        match (header.requester() == ROOT && !forged).then(|| tags.complete(header, take)).flatten()
        {
            Some(result) => *error = error.or(result.err()),
            None => counters.unexpected_completions += 1,
        }
    }

    fn notify(&mut self, event: Event) -> Delivery {
        if self.events.len() >= MAX_EVENTS {
            return Delivery::Later;
        }
        self.events.push_back(event);
        Delivery::Taken
    }

    #[cold]
    fn fault(&mut self, entry: u8, header: &Header, back: &mut dyn Sink) {
        self.counters.dma_faults += 1;
        if self.counters.dma_faults.is_power_of_two() {
            let (kind, address, count) =
                (header.kind(), header.address(), self.counters.dma_faults);
            tracing::warn!(
                "entry {entry}: refused {kind} at {address:#x}: not mapped for it, or Bus Master Enable is clear \
                 ({count} so far)"
            );
        }
        back.refuse(header, ROOT, Status::Unsupported);
    }
}

/// A write with no byte enabled changes nothing, and so is none.
#[inline]
fn is_interrupt(write: &Header) -> bool {
    msi::WINDOW.contains(&write.address()) && write.byte_enables().0 != 0
}

impl Upstream for Root {
    #[inline]
    fn receive(&mut self, entry: u8, tlp: &Tlp<'_>, back: &mut dyn Sink) -> Delivery {
        let header = &tlp.header;
        let Port { device, maps, .. } = &mut self.ports[usize::from(entry)];
        // The device is not trusted to heed its own Bus Master Enable.
        let master =
            device.as_ref().filter(|device| device.bus_master && header.address_type() == 0);
        let done = match header.kind() {
            Kind::MRd if is_fetch(header) => {
                self.counters.read_ahead_fetches += 1;
                fetch::answer(master.map(|_| maps), header, back);
                Some(())
            }
            Kind::MRd => {
                master.and_then(|device| dma::read(maps, header, device.max_payload, back))
            }
            kind if header.is_poisoned() && (kind == Kind::MWr || kind.is_atomic()) => {
                self.counters.poisoned_writes += 1;
                back.refuse(header, ROOT, Status::Unsupported);
                Some(())
            }
            Kind::MWr => match tlp.payload.try_into().map(u32::from_le_bytes) {
                Ok(data) if master.is_some() && is_interrupt(header) => {
                    return self.notify(Event::Interrupt {
                        entry,
                        address: header.address(),
                        data,
                    });
                }
                _ => master.and_then(|_| dma::write(maps, tlp)),
            },
            kind if kind.is_atomic() => master.and_then(|_| dma::atomic(maps, tlp, back)),
            kind if kind.is_message() => return self.local_message(entry, tlp),
            kind if kind.class() == Class::Completion => {
                self.complete(Some(entry), tlp);
                Some(())
            }
            _ => {
                self.counters.unsupported_requests += 1;
                back.refuse(header, ROOT, Status::Unsupported);
                Some(())
            }
        };
        if done.is_none() {
            self.fault(entry, header, back);
        }
        Delivery::Taken
    }

    #[inline]
    fn receive_run(&mut self, entry: u8, run: &Run<'_>, back: &mut dyn Sink) -> bool {
        let Port { device, maps, .. } = &mut self.ports[usize::from(entry)];
        let first = run.first();
        let master = device.as_ref().filter(|it| it.bus_master && first.address_type() == 0);
        let done = master.and_then(|device| match first.kind() {
            Kind::MWr => dma::write_run(maps, run),
            Kind::MRd if !is_fetch(first) => dma::read_run(maps, run, device.max_payload, back),
            _ => None,
        });
        done.is_some()
    }

    fn local_message(&mut self, entry: u8, tlp: &Tlp<'_>) -> Delivery {
        if dxpu_mirror::is_ours(&tlp.header) {
            self.ports[usize::from(entry)].mirror_message(tlp);
            return Delivery::Taken;
        }
        self.notify(Event::Message { entry, header: tlp.header, payload: tlp.payload.to_vec() })
    }

    fn link_down(&mut self, entry: u8, why: Down) {
        self.ports[usize::from(entry)].down = Some(why.clone());
        self.events.push_back(Event::Gone { entry, why });
    }
}

/// The switch's own completions come straight back.
impl Sink for Root {
    fn ready(&mut self, _: Class) -> bool {
        true
    }

    fn send(&mut self, tlp: &Outgoing<'_>) {
        let mut payload = [0; 4];
        let payload = &mut payload[..tlp.payload.len()];
        tlp.payload.copy_to(payload);
        self.complete(None, &Tlp::new(tlp.header, payload));
    }
}
