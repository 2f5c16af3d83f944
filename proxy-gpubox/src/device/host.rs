//! The host, as a device sees it.

use std::collections::BTreeSet;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use dxpu_tlp::split::{self, Read, ReadError};
use dxpu_tlp::{Bdf, Class, Header, Kind, Outgoing, Sink, TagWidth, Tags, Time};

use super::mailbox::{MAX_OUTGOING, Mailbox, Packet};

const COMPLETION_TIMEOUT: Duration = Duration::from_secs(4);
/// TLPs are handed to the data thread at the end of a step, or so many at a time.
const BATCH: usize = 64;

/// Why a DMA did not happen.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DmaError {
    /// The host has not set Bus Master Enable, or has reset the device.
    #[error("the device may not do DMA now")]
    Disabled,
    /// The host refused a read, or did not answer.
    #[error(transparent)]
    Read(#[from] ReadError),
}

/// A device's way to its host's memory and interrupts. All arrive in the order of the calls.
pub struct Host {
    pub(super) link: Link,
    pub(super) id: Bdf,
    pub(super) bus_master: bool,
    pub(super) max_read: usize,
    pub(super) max_payload: usize,
    pub(super) raised: BTreeSet<u16>,
    pub(super) pin_raised: bool,
    tags: Tags<(usize, Read)>,
    start: Instant,
}

/// A sink that waits for room.
pub(super) struct Link {
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) epoch: u64,
    unsent: Vec<Packet>,
}

impl Link {
    pub(super) fn flush(&mut self) {
        if self.unsent.is_empty() {
            return;
        }
        let full = self.mailbox.changed.wait_while(self.mailbox.lock(), |queues| {
            queues.epoch == self.epoch && queues.outgoing.len() >= MAX_OUTGOING
        });
        let mut queues = full.unwrap_or_else(PoisonError::into_inner);
        if queues.epoch == self.epoch {
            queues.outgoing.extend(self.unsent.drain(..));
        }
        drop(queues);
        self.unsent.clear();
        self.mailbox.for_link.ring();
    }
}

impl Sink for Link {
    fn ready(&mut self, _: Class) -> bool {
        true
    }

    fn send(&mut self, tlp: &Outgoing<'_>) {
        let mut payload = Vec::new();
        tlp.payload.append_to(&mut payload);
        self.unsent.push(Packet { header: tlp.header, payload });
        if self.unsent.len() == BATCH {
            self.flush();
        }
    }
}

impl Host {
    pub(super) fn new(mailbox: Arc<Mailbox>) -> Self {
        Self {
            link: Link { mailbox, epoch: 0, unsent: Vec::new() },
            id: Bdf::default(),
            bus_master: false,
            max_read: 128,
            max_payload: 128,
            raised: BTreeSet::new(),
            pin_raised: false,
            tags: Tags::new(TagWidth::Five, COMPLETION_TIMEOUT),
            start: Instant::now(),
        }
    }

    fn now(&self) -> Time {
        Time(0) + self.start.elapsed()
    }

    pub(super) fn count(&self, name: &'static str) {
        *self.link.mailbox.lock().counters.entry(name).or_default() += 1;
    }

    /// Reads the host's memory, and waits for it.
    pub fn read(&mut self, address: u64, out: &mut [u8]) -> Result<(), DmaError> {
        let result = self.try_read(address, out);
        if result.is_err() {
            self.tags.abandon(self.now(), |_| true);
            self.count("dma_reads_failed");
        }
        result
    }

    fn try_read(&mut self, address: u64, out: &mut [u8]) -> Result<(), DmaError> {
        if !self.bus_master {
            return Err(DmaError::Disabled);
        }
        let mut requests = split::requests(address, out.len(), self.max_read).peekable();
        loop {
            let (now, mut timed_out) = (self.now(), false);
            self.tags.expire(now, |_| timed_out = true);
            while let Some(&(address, offset, size)) = requests.peek() {
                let Some(tag) = self.tags.issue(now, (offset, Read::new(address, size))) else {
                    break;
                };
                self.link.send(
                    &Header::request(Kind::MRd, self.id, address, size).with_tag(tag).alone(),
                );
                requests.next();
            }
            if !timed_out && self.tags.outstanding() == 0 && requests.peek().is_none() {
                return Ok(());
            }
            let completion = if timed_out { None } else { self.next_completion()? };
            let completion = completion.ok_or(ReadError::Timeout)?;
            let tlp = completion.tlp();
            let taken = self.tags.complete(&tlp.header, |(offset, read)| {
                let (at, bytes) = read.accept(&tlp)?;
                out[*offset + at..][..bytes.len()].copy_from_slice(bytes);
                Ok::<_, ReadError>(())
            });
            taken.transpose()?;
        }
    }

    fn next_completion(&mut self) -> Result<Option<Packet>, DmaError> {
        self.link.flush();
        let Link { mailbox, epoch, .. } = &self.link;
        let waited =
            mailbox.changed.wait_timeout_while(mailbox.lock(), COMPLETION_TIMEOUT, |queues| {
                queues.epoch == *epoch && queues.completions.is_empty()
            });
        let (mut queues, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if queues.epoch == *epoch {
            Ok(queues.completions.pop_front())
        } else {
            Err(DmaError::Disabled)
        }
    }

    /// Writes the host's memory. As on any PCIe link, nothing says whether the host took it.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), DmaError> {
        if !self.bus_master {
            return Err(DmaError::Disabled);
        }
        for (address, offset, size) in split::requests(address, bytes.len(), self.max_payload) {
            self.link.write(self.id, address, (&bytes[offset..offset + size]).into());
        }
        Ok(())
    }

    /// Raises an MSI or MSI-X vector, when the call into the device has returned.
    pub fn interrupt(&mut self, vector: u16) {
        self.raised.insert(vector);
    }

    /// Raises INTx. It stays up until the Status register's Interrupt Status bit reads as zero.
    pub fn assert_pin(&mut self) {
        self.pin_raised = true;
    }
}
