//! The PCIe function.

mod builtin;
mod dealer;
mod dma;
mod interrupts;
mod io;
mod lane;
mod pacer;
mod queue;
mod target;

use std::os::fd::BorrowedFd;
use std::task::Waker;

use dxpu_tlp::config::reg::{DXPU_VENDOR, bar};
use dxpu_tlp::config::{Bar, ConfigSpace, Detected, Express, Identity, PortType, reg as pci};
use dxpu_tlp::memory::Region;
use dxpu_tlp::{Bdf, Delivery, Function, Lane, Run, Sink, Time, Tlp};

use self::builtin::Job;
pub use self::dma::DmaError;
use self::dma::{Limits, Owner, Tuning};
use self::interrupts::Interrupts;
pub use self::io::Io;
use self::queue::{BadRing, Queue};
use crate::Executor;
use crate::protocol::{DEVICE_ID, MEMORY_BAR, QUEUES, REGISTER_BAR, RING, opcode, reg, status};

/// "Processing accelerator".
const CLASS: u32 = 0x12_00_00;

/// The accelerator function, in front of an [`Executor`].
pub struct Accelerator {
    config: ConfigSpace,
    express: Express,
    /// What `config` allows, kept at hand for the data path.
    limits: Limits,
    interrupts: Interrupts,
    /// The registers from `SCRATCH` to `LINK_RATE`.
    settings: [u64; 5],
    queues: [Queue; QUEUES],
    io: Io,
    executor: Box<dyn Executor>,
    memory: Region,
    /// The codes of the messages that wait to be sent, each once.
    messages: Vec<u8>,
    refused: u64,
    poisoned: u64,
    oversized: u64,
}

impl Accelerator {
    /// A function as after power-on.
    pub fn new(executor: Box<dyn Executor>) -> Self {
        let memory = executor.memory();
        let identity =
            Identity { vendor: DXPU_VENDOR, device: DEVICE_ID, class: CLASS, revision: 1 };
        let mut config = ConfigSpace::endpoint(identity);
        config.define_bar(REGISTER_BAR, Bar { size: reg::SIZE, flags: 0 });
        let size = (memory.len() as u64).max(4096).next_power_of_two();
        config.define_bar(MEMORY_BAR, Bar { size, flags: bar::MEMORY_64 | bar::PREFETCHABLE });
        let express = Express::add(&mut config, PortType::Endpoint);
        express.add_phantoms(&mut config);
        Self {
            express,
            interrupts: Interrupts::add(&mut config),
            limits: Limits {
                id: Bdf(0),
                bus_master: false,
                max_read: 512,
                max_payload: 128,
                attributes: 0,
            },
            config,
            settings: [0; 5],
            queues: Default::default(),
            io: Io::new(),
            executor,
            memory,
            messages: Vec::new(),
            refused: 0,
            poisoned: 0,
            oversized: 0,
        }
    }

    /// Follows a change of configuration space or of the settings.
    fn reconfigure(&mut self) {
        self.limits.bus_master = self.config.command() & pci::command::BUS_MASTER != 0;
        self.limits.max_read = self.express.max_read(&self.config);
        self.limits.max_payload = self.express.max_payload(&self.config);
        let width = self.express.tag_width(&self.config);
        let control = self.express.0 + pci::express::DEVICE_CONTROL_2;
        let patient = self.config.has(control, pci::express::DISABLE_TIMEOUT);
        let [_scratch, tags, read_rate, write_rate, link_rate] = self.settings;
        let tuning = Tuning { width, patient, tags, read_rate, write_rate, link_rate };
        let setup = (self.limits, tuning, self.express.has_phantoms(&self.config));
        self.io.dealer.configure(&mut self.io.engine, setup);
    }

    /// What both kinds of reset do.
    fn clear(&mut self) {
        self.io.engine.abandon(self.io.now);
        self.io.dealer.abandon();
        self.io.finished.clear();
        self.io.replies = Default::default();
        self.queues = Default::default();
        self.settings = [0; 5];
        self.interrupts.reset();
        self.messages.clear();
        self.executor.reset();
        self.memory = self.executor.memory();
    }

    /// Tells the owners of the transfers that have ended. Returns whether there were any.
    fn hand_over_finished(&mut self) -> bool {
        let mut any = !self.io.engine.finished.is_empty();
        while let Some((owner, result)) = self.io.ended() {
            any = true;
            match owner {
                Owner::Executor(token) => self.io.finished.push_back((token, result)),
                Owner::Queue(index) => {
                    let job = &mut self.queues[index].job;
                    *job = job.take().and_then(|job| job.step(index, result, &mut self.io));
                }
                Owner::Part(_) | Owner::Flush(_) | Owner::Fence => {
                    unreachable!("the dealer takes the parts")
                }
            }
        }
        any
    }

    fn take_commands(&mut self, index: usize) {
        let Self { queues, io, executor, memory, .. } = self;
        let queue = &mut queues[index];
        // A driver that reads no completions gets no more commands run, which bounds our memory.
        while queue.job.is_none() && io.replies[index].len() < RING {
            let mut started = None;
            let taken = queue.next_command(index, |command| {
                if command.opcode >= opcode::FIRST_EXECUTOR {
                    return executor.submit(command, io);
                }
                match Job::start(command, memory, io) {
                    Ok(job) => started = Some(job),
                    Err(status) => io.complete(index, command.id, status, &[]),
                }
                Delivery::Taken
            });
            queue.job = started;
            match taken {
                Ok(true) => {}
                Ok(false) => break,
                Err(BadRing) => io.complete(index, 0, status::BAD_RING, &[]),
            }
        }
    }
}

impl Function for Accelerator {
    #[inline]
    fn receive(&mut self, now: Time, tlp: &Tlp<'_>, out: &mut dyn Sink) -> Delivery {
        self.io.now = now;
        self.serve(tlp, out);
        Delivery::Taken
    }

    fn receive_run(&mut self, now: Time, run: &Run<'_>) -> bool {
        self.io.now = now;
        self.serve_run(run)
    }

    fn poll(&mut self, now: Time, out: &mut dyn Sink) -> Time {
        self.io.now = now;
        self.io.engine.retire(now);
        self.io.dealer.listen(&mut self.io.engine);
        self.hand_over_finished();
        // The executor goes first, so that a command which it put off sees the room made.
        let mut next = self.executor.poll(&mut self.io);
        for index in 0..QUEUES {
            if self.queues[index].has_commands() {
                self.take_commands(index);
                next = self.executor.poll(&mut self.io);
            }
        }
        if self.io.dealer.has_lanes() {
            self.io.dealer.deal(now, &mut self.io.engine);
        }
        next = next.min(self.io.engine.issue(now, self.limits, out));
        next = next.min(self.io.engine.retire(now));
        if self.hand_over_finished() {
            next = now;
        }
        for (index, (queue, replies)) in
            self.queues.iter_mut().zip(&mut self.io.replies).enumerate()
        {
            if replies.is_empty() && queue.is_published() {
                continue;
            }
            let was_full = replies.len() >= RING;
            if queue.publish(replies, self.limits, out) {
                self.interrupts.raise(index, &self.config);
            }
            if was_full && replies.len() < RING {
                next = now;
            }
        }
        if self.limits.bus_master {
            self.interrupts.deliver(self.limits.id, &mut self.config, out);
        }
        if std::mem::take(&mut self.io.engine.timed_out) {
            self.detect(Detected::CompletionTimeout);
        }
        self.send_messages(out);
        next
    }

    fn reset(&mut self) {
        self.clear();
        self.config.reset();
        self.io.engine.forget_tags();
        self.io.dealer = Default::default();
        self.limits.id = Bdf(0);
        self.reconfigure();
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.executor.waker().into_iter().collect()
    }

    fn lanes(&mut self, own: &Waker, lanes: &[Waker]) -> Vec<Box<dyn Lane>> {
        let lanes = self.io.dealer.add_lanes(self.limits, own, lanes);
        self.reconfigure();
        lanes
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let dma = &self.io.engine.counters;
        report("dma_bytes_read", dma.bytes_read);
        report("dma_bytes_written", dma.bytes_written);
        report("dma_failed_reads", dma.failed_reads);
        report("dma_flushes", dma.flushes);
        report("tag_stalls", dma.tag_stalls);
        report("unexpected_completions", dma.unexpected_completions);
        report("interrupts", self.interrupts.sent);
        report("refused_requests", self.refused);
        report("poisoned_writes", self.poisoned);
        report("oversized_tlps", self.oversized);
    }
}
