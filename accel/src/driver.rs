//! The host driver, for any [`Bus`].

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dxpu_tlp::config::reg::{self as pci, express};
use dxpu_tlp::memory::Region;
use dxpu_tlp::{Bus, config};

use crate::protocol::*;

/// How long one of the function's own commands may take, with a microsecond more for each byte.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long to wait for an interrupt before asking whether the function is still there.
const CHECK_AFTER: Duration = Duration::from_millis(250);

/// Why the driver could not do something.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum Error {
    #[error(transparent)]
    Bus(#[from] io::Error),
    #[error("device {:04x}:{:04x} is not a dxpu accelerator", .0 & 0xffff, .0 >> 16)]
    Foreign(u32),
    #[error(
        "the accelerator's identity register reads {0:#010x}; this driver knows {IDENTITY:#010x}"
    )]
    Version(u32),
    #[error("the accelerator is gone: its registers read as all ones")]
    Gone,
    #[error("{name} must be {allowed}, not {value}")]
    Setting { name: &'static str, allowed: &'static str, value: usize },
    #[error("the accelerator refused the command: {0}")]
    Command(String),
    #[error("the accelerator wrote a completion that does not fit its ring")]
    BadCompletion,
    #[error("the accelerator did not finish the command in {0:?}")]
    Timeout(Duration),
}

/// The settings of the DMA engine. Rates are in bytes a second; `None` is no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    /// Reads that may be outstanding, up to 768.
    pub tags: usize,
    /// Max_Read_Request_Size.
    pub max_read: usize,
    /// Max_Payload_Size.
    pub max_payload: usize,
    /// The engine's limit from host to device.
    pub read_rate: Option<f64>,
    /// The engine's limit from device to host.
    pub write_rate: Option<f64>,
    /// The rate of the PCIe link that it stands for, of which each TLP's overhead takes a part.
    pub link_rate: Option<f64>,
}

impl Tuning {
    /// The most that PCIe allows.
    pub const FASTEST: Self = Self {
        tags: 768,
        max_read: 4096,
        max_payload: 4096,
        read_rate: None,
        write_rate: None,
        link_rate: None,
    };

    /// Whether PCIe allows it.
    pub fn check(&self) -> Result<(), Error> {
        let refuse = |name, allowed, value| Err(Error::Setting { name, allowed, value });
        for (name, value) in [("MRRS", self.max_read), ("MPS", self.max_payload)] {
            if !value.is_power_of_two() || !(128..=4096).contains(&value) {
                return refuse(name, "128, 256, 512, 1024, 2048 or 4096", value);
            }
        }
        if (1..=768).contains(&self.tags) { Ok(()) } else { refuse("tags", "1 to 768", self.tags) }
    }
}

/// The end of a command.
#[derive(Debug)]
pub struct Completion<'a> {
    /// The command's ID.
    pub id: u64,
    /// 0 for success.
    pub status: u32,
    /// What the command gave back.
    pub reply: &'a [u8],
}

struct Queue {
    /// The progress word, then the completion ring.
    memory: Region,
    /// Commands that are not in the function's ring yet, and the position at which they go.
    staged: Vec<u8>,
    pushed: u32,
    /// The position up to which completions were read, and what the function was told of that.
    read: u32,
    reported: u32,
    /// The progress that the caller last acted on.
    seen: Progress,
}

impl Queue {
    fn progress(&self) -> Progress {
        self.memory.atomic_u64(0).load(Ordering::Acquire).into()
    }

    fn read_ring(&self, at: u32, out: &mut [u8]) {
        let (offset, bytes) = until_wrap(at, out.len());
        let (first, wrapped) = out.split_at_mut(bytes);
        self.memory.read(PROGRESS_PAGE + offset, first);
        self.memory.read(PROGRESS_PAGE, wrapped);
    }
}

/// Drives one accelerator, which must be fresh from a reset. Queues are numbered from 0 to
/// [`QUEUES`] - 1.
pub struct Driver<B> {
    bus: B,
    express: u16,
    interrupts: bool,
    memory_size: u64,
    queues: Vec<Queue>,
    reply: Vec<u8>,
}

impl<B: Bus> Driver<B> {
    /// Enables the function and sets up its queues.
    pub fn open(mut bus: B) -> Result<Self, Error> {
        let ids = bus.config_read(pci::VENDOR, 4)?;
        let capabilities = config::capabilities(|offset| bus.config_read(offset, 4))?;
        let express = capabilities.iter().find(|(id, _)| *id == pci::cap::EXPRESS);
        let ours = ids == u32::from(DEVICE_ID) << 16 | u32::from(pci::DXPU_VENDOR);
        let Some(&(_, express)) = express.filter(|_| ours) else {
            return Err(if ids == !0 { Error::Gone } else { Error::Foreign(ids) });
        };
        let command = bus.config_read(pci::COMMAND, 2)?;
        let enable = pci::command::MEMORY | pci::command::BUS_MASTER;
        bus.config_write(pci::COMMAND, 2, command | enable)?;

        let interrupts = bus.enable_interrupts(QUEUES)?;
        let (queues, reply) = Default::default();
        let mut driver = Self { bus, express, interrupts, memory_size: 0, queues, reply };
        driver.check_identity()?;
        driver.memory_size = driver.register(reg::MEMORY_SIZE)?;
        for index in 0..QUEUES {
            let memory = Region::lazy(PROGRESS_PAGE + RING)?;
            let address = driver.bus.map(&memory, true)?;
            driver.set_register(reg::of_queue(index, reg::COMPLETION_RING), address)?;
            let (staged, seen) = Default::default();
            driver.queues.push(Queue { memory, staged, pushed: 0, read: 0, reported: 0, seen });
        }
        Ok(driver)
    }

    /// The bus, for mapping memory and for the memory BAR.
    pub fn bus(&mut self) -> &mut B {
        &mut self.bus
    }

    /// Bytes behind the memory BAR.
    pub fn memory_size(&self) -> u64 {
        self.memory_size
    }

    fn register(&mut self, offset: u64) -> io::Result<u64> {
        let mut word = [0; 8];
        self.bus.read(REGISTER_BAR, offset, &mut word)?;
        Ok(u64::from_le_bytes(word))
    }

    fn set_register(&mut self, offset: u64, value: u64) -> io::Result<()> {
        self.bus.write(REGISTER_BAR, offset, (&value.to_le_bytes()).into())
    }

    /// One read of a register: a whole round trip, behind all earlier writes.
    pub fn check_identity(&mut self) -> Result<(), Error> {
        match self.register(reg::IDENTITY)? as u32 {
            IDENTITY => Ok(()),
            u32::MAX => Err(Error::Gone),
            other => Err(Error::Version(other)),
        }
    }

    /// Sets up the DMA engine while it is idle. Returns what took effect: a kernel keeps
    /// Max_Payload_Size to itself.
    pub fn tune(&mut self, wanted: Tuning) -> Result<Tuning, Error> {
        wanted.check()?;
        let (first, second) =
            (self.express + express::DEVICE_CONTROL, self.express + express::DEVICE_CONTROL_2);
        let mut control = self.bus.config_read(first, 2)? | express::EXTENDED_TAGS;
        // With these the function may use a path's further lanes.
        control |= express::PHANTOM_FUNCTIONS | express::RELAXED_ORDERING;
        control = express::with_size(control, express::MAX_READ_SHIFT, wanted.max_read);
        control = express::with_size(control, express::MAX_PAYLOAD_SHIFT, wanted.max_payload);
        self.bus.config_write(first, 2, control)?;
        let ten_bits = if wanted.tags > 256 { express::TEN_BIT_TAGS } else { 0 };
        let others = self.bus.config_read(second, 2)? & !express::TEN_BIT_TAGS;
        self.bus.config_write(second, 2, others | ten_bits | express::ID_ORDERED_REQUESTS)?;

        self.set_register(reg::TAGS, wanted.tags as u64)?;
        for (register, rate) in [
            (reg::READ_RATE, wanted.read_rate),
            (reg::WRITE_RATE, wanted.write_rate),
            (reg::LINK_RATE, wanted.link_rate),
        ] {
            self.set_register(register, rate.map_or(0, |rate| (rate as u64).max(1)))?;
        }
        let ten_bits = self.bus.config_read(second, 2)? & express::TEN_BIT_TAGS != 0;
        let control = self.bus.config_read(first, 2)?;
        Ok(Tuning {
            tags: wanted.tags.min(if ten_bits { 768 } else { 256 }),
            max_read: express::size(control, express::MAX_READ_SHIFT),
            max_payload: express::size(control, express::MAX_PAYLOAD_SHIFT),
            ..wanted
        })
    }

    /// Stages a command of up to [`MAX_BODY`] bytes for the next [`Driver::ring`]. Returns `false`
    /// if the ring is full: then ring, read completions, wait, and try again.
    #[must_use]
    pub fn push(&mut self, queue: usize, opcode: u32, id: u64, body: &[u8]) -> bool {
        assert!(body.len() <= MAX_BODY);
        let queue = &mut self.queues[queue];
        queue.seen.commands_read = queue.progress().commands_read;
        let used =
            queue.pushed.wrapping_sub(queue.seen.commands_read) as usize + queue.staged.len();
        let fits = used + Entry::SIZE + body.len().next_multiple_of(Entry::SIZE) <= RING;
        if fits {
            Entry::append(opcode, id, body, &mut queue.staged);
        }
        fits
    }

    /// Writes the staged commands and the doorbell. They leave at the next poll or wait.
    pub fn ring(&mut self, index: usize) -> Result<(), Error> {
        let queue = &mut self.queues[index];
        if queue.staged.is_empty() {
            return Ok(());
        }
        let ring = reg::COMMAND_RINGS + (index * RING) as u64;
        let (offset, bytes) = until_wrap(queue.pushed, queue.staged.len());
        let (first, wrapped) = queue.staged.split_at(bytes);
        self.bus.write(REGISTER_BAR, ring + offset as u64, first.into())?;
        if !wrapped.is_empty() {
            self.bus.write(REGISTER_BAR, ring, wrapped.into())?;
        }
        queue.pushed = queue.pushed.wrapping_add(queue.staged.len() as u32);
        queue.staged.clear();
        let doorbell = queue.pushed.into();
        Ok(self.set_register(reg::of_queue(index, reg::DOORBELL), doorbell)?)
    }

    /// The next completion that has arrived on a queue.
    pub fn completion(&mut self, index: usize) -> Result<Option<Completion<'_>>, Error> {
        let queue = &mut self.queues[index];
        let waiting = queue.progress().completions_written.wrapping_sub(queue.read) as usize;
        if waiting == 0 {
            return Ok(None);
        }
        let mut head = [0; Entry::SIZE];
        queue.read_ring(queue.read, &mut head);
        let entry = Entry::parse(head);
        if entry.body as usize > MAX_BODY || entry.stride() > waiting {
            return Err(Error::BadCompletion);
        }
        self.reply.resize(entry.body as usize, 0);
        queue.read_ring(queue.read.wrapping_add(Entry::SIZE as u32), &mut self.reply);
        queue.read = queue.read.wrapping_add(entry.stride() as u32);
        if queue.read.wrapping_sub(queue.reported) as usize >= RING / 4 {
            queue.reported = queue.read;
            let read = queue.read.into();
            self.set_register(reg::of_queue(index, reg::COMPLETIONS_READ), read)?;
        }
        Ok(Some(Completion { id: entry.id, status: entry.code, reply: &self.reply }))
    }

    /// Waits until `queue` may have a completion or more room, or `also` is readable, or
    /// `timeout` is over. May return early.
    pub fn wait(
        &mut self,
        index: usize,
        timeout: Duration,
        also: Option<BorrowedFd<'_>>,
    ) -> Result<(), Error> {
        let queue = &mut self.queues[index];
        let (progress, seen) = (queue.progress(), queue.seen);
        queue.seen = progress;
        if progress.completions_written != queue.read
            || progress.commands_read != seen.commands_read
        {
            self.bus.poll()?;
            return Ok(());
        }
        if !self.interrupts {
            return Ok(self.bus.wait(timeout, also)?);
        }
        self.set_register(reg::of_queue(index, reg::ARM), progress.into())?;
        let start = self.bus.now();
        self.bus.wait(timeout.min(CHECK_AFTER), also)?;
        if self.bus.now() - start >= CHECK_AFTER { self.check_identity() } else { Ok(()) }
    }

    /// Runs one of the function's own commands on an idle queue, and returns its reply.
    fn call(&mut self, opcode: u32, arguments: [u64; 3]) -> Result<&[u8], Error> {
        let pushed = self.push(0, opcode, 0, arguments.map(u64::to_le_bytes).as_flattened());
        assert!(pushed, "queue 0 is idle");
        self.ring(0)?;
        let (start, patience) = (self.bus.now(), PATIENCE + Duration::from_micros(arguments[2]));
        loop {
            let late = self.bus.now() - start > patience;
            let cause = match self.completion(0)? {
                Some(Completion { status: status::OK, .. }) => return Ok(&self.reply),
                Some(Completion { status: status::DMA_FAILED, reply, .. }) => {
                    String::from_utf8_lossy(reply).into_owned()
                }
                Some(Completion { status: status::BAD_ARGUMENT, .. }) => {
                    "a size or offset lies outside its limits".to_owned()
                }
                Some(Completion { status, .. }) => format!("status {status:#x}"),
                None if late => return Err(Error::Timeout(patience)),
                None => {
                    self.wait(0, patience, None)?;
                    continue;
                }
            };
            return Err(Error::Command(cause));
        }
    }

    /// Has the function read `bytes` at the mapped `address` to `offset` in its memory, and waits.
    /// Like the next two, this needs queue 0 to itself.
    pub fn copy_in(&mut self, offset: u64, address: u64, bytes: u64) -> Result<(), Error> {
        self.call(opcode::COPY_IN, [offset, address, bytes]).map(drop)
    }

    /// Has the function write `bytes` from `offset` in its memory to `address`, and waits.
    pub fn copy_out(&mut self, offset: u64, address: u64, bytes: u64) -> Result<(), Error> {
        self.call(opcode::COPY_OUT, [offset, address, bytes]).map(drop)
    }

    /// The round trips of `count` reads of `bytes` at `address`, as the function times them.
    pub fn probe(&mut self, address: u64, bytes: u64, count: u64) -> Result<Vec<Duration>, Error> {
        let (words, _) = self.call(opcode::PROBE, [count, address, bytes])?.as_chunks::<4>();
        Ok(words
            .iter()
            .map(|word| Duration::from_nanos(u32::from_le_bytes(*word).into()))
            .collect())
    }
}
