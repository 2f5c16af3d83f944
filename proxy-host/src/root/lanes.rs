//! Host memory as the completer of a path's further lanes.
//!
//! Each lane's thread keeps the mappings that it has used, as an IOMMU's TLB does, so DMA shares no
//! lock among threads. Whatever takes a right away empties those caches before it returns.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use dxpu_tlp::memory::Region;
use dxpu_tlp::{Header, Kind, Lane, Run, Sink, Status, Tlp};

use super::maps::Maps;
use super::{Device, ROOT, dma};

/// What the device may do.
#[derive(Default)]
struct Rights {
    maps: Maps,
    /// While it may make requests: its bus number and Max_Payload_Size.
    master: Option<(u8, usize)>,
}

#[derive(Default)]
struct Table {
    rights: Rights,
    /// Whether a lane has looked here since the caches were last emptied.
    is_cached: bool,
    faults: u64,
}

/// The owner's side.
#[derive(Default)]
pub(crate) struct Lanes {
    table: Arc<Mutex<Table>>,
    caches: Vec<Arc<Mutex<Rights>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Lanes {
    pub(crate) fn add(&mut self) -> Box<dyn Lane> {
        let cache = Arc::default();
        self.caches.push(Arc::clone(&cache));
        Box::new(Completer { table: Arc::clone(&self.table), cache })
    }

    /// Follows the same mapping on lane 0, which has refused any that overlaps.
    pub(crate) fn map(&self, address: u64, memory: Region, writable: bool) {
        let _ = lock(&self.table).rights.maps.insert(address, memory, writable);
    }

    pub(crate) fn unmap(&self, address: u64, bytes: u64) {
        self.change(|rights| rights.maps.remove(address, bytes));
    }

    pub(crate) fn follow(&self, device: &Device) {
        let master = device.bus_master.then_some((device.id.bus(), device.max_payload));
        self.change(|rights| rights.master = master);
    }

    pub(crate) fn faults(&self) -> u64 {
        lock(&self.table).faults
    }

    fn change(&self, change: impl FnOnce(&mut Rights)) {
        let mut table = lock(&self.table);
        change(&mut table.rights);
        if !std::mem::take(&mut table.is_cached) {
            return;
        }
        drop(table);
        for cache in &self.caches {
            // A lane holds it for one TLP, and would have it again before a sleeper woke.
            *loop {
                match cache.try_lock() {
                    Ok(cache) => break cache,
                    Err(TryLockError::Poisoned(error)) => break error.into_inner(),
                    Err(TryLockError::WouldBlock) => std::thread::yield_now(),
                }
            } = Rights::default();
        }
    }
}

struct Completer {
    table: Arc<Mutex<Table>>,
    cache: Arc<Mutex<Rights>>,
}

impl Completer {
    /// Runs `access` with the maps and the largest payload, if the device may make this request.
    #[inline]
    fn serve(
        &self,
        request: &Header,
        access: impl FnOnce(&mut Maps, usize) -> Option<()>,
    ) -> Option<()> {
        let (mut cache, write) = (lock(&self.cache), request.kind() == Kind::MWr);
        if !(write || request.kind() == Kind::MRd) || request.is_poisoned() {
            return None;
        }
        let first = request.address() + request.enabled_bytes().0 as u64;
        if cache.maps.find(first, 1, write).is_none() {
            let mut table = lock(&self.table);
            table.is_cached = true;
            cache.master = table.rights.master;
            cache.maps.copy_from(&table.rights.maps, first);
        }
        let (bus, max_payload) = cache.master?;
        let allowed = request.requester().bus() == bus && request.address_type() == 0;
        allowed.then(|| access(&mut cache.maps, max_payload))?
    }
}

impl Lane for Completer {
    #[inline]
    fn receive(&mut self, tlp: &Tlp<'_>, out: &mut dyn Sink) {
        let access = |maps: &mut Maps, max_payload| match tlp.header.kind() {
            Kind::MWr => dma::write(maps, tlp),
            _ => dma::read(maps, &tlp.header, max_payload, out),
        };
        if self.serve(&tlp.header, access).is_none() {
            lock(&self.table).faults += 1;
            out.refuse(&tlp.header, ROOT, Status::Unsupported);
        }
    }

    #[inline]
    fn receive_run(&mut self, run: &Run<'_>, out: &mut dyn Sink) -> bool {
        let access = |maps: &mut Maps, max_payload| match run.first().kind() {
            Kind::MWr => dma::write_run(maps, run),
            _ => dma::read_run(maps, run, max_payload, out),
        };
        self.serve(run.first(), access).is_some()
    }
}
