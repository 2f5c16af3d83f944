//! The root complex's part in mirroring memory for a device whose DMA the box cannot trap.

use std::sync::Arc;

use dxpu_fabric::Clock;
use dxpu_mirror::{HostSide, Ledger, Writers};
use dxpu_tlp::Tlp;
use dxpu_tlp::memory::Region;

use crate::root::{Port, TIMEOUT};
use crate::{Error, HostProxy};

impl Port {
    /// Takes a message of the mirror's. The first is the box's offer.
    pub(crate) fn mirror_message(&mut self, tlp: &Tlp<'_>) {
        let result = match &mut self.mirror {
            Some(mirror) => mirror.receive(tlp),
            // Memory that is mapped already would be missing from a later mirror.
            None if self.device.is_some() => return,
            none => HostSide::accept(tlp).map(|mirror| *none = Some(Box::new(mirror))),
        };
        if let Err(error) = result {
            // Without its offer, a box of another version would have a device that sees no memory.
            if self.device.is_none() {
                tracing::warn!("{error}; is the box as new as this host?")
            } else {
                tracing::debug!("{error}")
            }
        }
    }
}

impl<C: Clock> HostProxy<C> {
    #[inline]
    fn mirror(&mut self, entry: u8) -> Option<&mut HostSide> {
        self.root.ports.get_mut(usize::from(entry))?.mirror.as_deref_mut()
    }

    /// Like [`HostProxy::map`], for memory that another process writes, such as a guest's.
    pub fn map_shared(
        &mut self,
        entry: u8,
        address: u64,
        memory: Region,
        writable: bool,
    ) -> Result<(), Error> {
        self.map_for(Writers::Others, entry, address, memory, writable)
    }

    /// Has a mirror ask `ledger` what is written in later shared maps of its memory, and not
    /// compare all of it at each access.
    pub fn heed(&mut self, entry: u8, ledger: &Arc<Ledger>) {
        self.mirror(entry).into_iter().for_each(|mirror| mirror.heed(ledger));
    }

    pub(crate) fn map_for(
        &mut self,
        writers: Writers,
        entry: u8,
        address: u64,
        memory: Region,
        writable: bool,
    ) -> Result<(), Error> {
        self.device(entry)?;
        let Port { maps, lanes, mirror, .. } = &mut self.root.ports[usize::from(entry)];
        maps.insert(address, memory.clone(), writable)?;
        let mirrored = mirror
            .as_mut()
            .map_or(Ok(()), |mirror| mirror.map(address, &memory, writable, writers));
        mirrored.map_err(|error| {
            maps.remove(address, memory.len() as u64);
            Error::Mirror(error.to_string())
        })?;
        lanes.iter().for_each(|lanes| lanes.map(address, memory.clone(), writable));
        Ok(())
    }

    /// Says that the driver polls these mapped bytes to learn that others are ready. A mirror then
    /// never shows a change here before what the device wrote earlier. Others need not be told.
    pub fn declare_control(&mut self, entry: u8, address: u64, bytes: u64) {
        if let Some(mirror) = self.mirror(entry) {
            mirror.declare_control(address, bytes);
        }
    }

    /// Sends all that the mirror has to, and waits for the flush that it may have asked for.
    fn settle_mirror(&mut self, entry: u8, flushed: bool) -> Result<(), Error> {
        let moved = |proxy: &Self| {
            proxy.link(entry).map(|link| link.counters().tlps_sent + link.counters().tlps_received)
        };
        let give_up = self.now() + self.mirror(entry).map_or(TIMEOUT, |mirror| mirror.patience());
        loop {
            let before = moved(self);
            let settled = self.run_until(Some(entry), self.now() + TIMEOUT, |proxy| {
                let mirror = proxy.root.ports[usize::from(entry)].mirror.as_mut();
                let Some((mirror, link)) = mirror.zip(proxy.switch.link_mut(entry)) else {
                    return true;
                };
                let was_unsent = link.has_unsent();
                // What this adds leaves with the next poll, which must come before any sleep.
                let done = mirror.send(link) && (!flushed || mirror.is_flushed());
                if !done && !was_unsent && link.has_unsent() {
                    proxy.switch.flush(proxy.clock.now());
                }
                done
            });
            // Gigabytes take longer than a timeout.
            let is_stuck = moved(self) == before || self.now() >= give_up;
            if settled.is_ok() || self.device(entry).is_err() || is_stuck {
                return settled;
            }
        }
    }

    /// Sends the host's changes ahead of an access to the device.
    #[inline]
    pub(crate) fn push_mirror(&mut self, entry: u8) -> Result<(), Error> {
        let Some(mirror) = self.mirror(entry) else { return Ok(()) };
        mirror.push();
        self.settle_mirror(entry, false)
    }

    /// Brings the device's last changes to a range in, and ends its mirror.
    pub(crate) fn unmap_mirror(&mut self, entry: u8, address: u64, bytes: u64) {
        let now = self.now();
        let Some(mirror) = self.mirror(entry) else { return };
        mirror.flush_for_unmap(now, address, bytes);
        if !mirror.is_flushed()
            && let Err(error) = self.settle_mirror(entry, true)
        {
            tracing::debug!("entry {entry}: unmapped without the device's last writes: {error}");
        }
        let now = self.now();
        self.mirror(entry).into_iter().for_each(|mirror| mirror.unmap(now, address, bytes));
    }
}
