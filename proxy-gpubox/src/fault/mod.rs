//! Faults on purpose, so that a driver meets the errors which a reliable link would hide.

mod rules;

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixListener;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use dxpu_tlp::config::reg;
use dxpu_tlp::{
    Bdf, Class, Delivery, Function, Header, Kind, Lane, Outgoing, Run, Sink, Status, Tag, Time,
    Tlp, message,
};

pub use self::rules::{Fault, MAX_RULES, Order, Rule, Target, order};
use self::rules::{Rules, socket};

/// All of the injector but the function, which is borrowed beside it.
struct State {
    rules: Arc<Rules>,
    id: Bdf,
    /// The BAR registers as the host wrote them, and which of them it has read as 64 bits wide.
    bars: [u32; 7],
    wide: [bool; 6],
    bar_reads: HashMap<Tag, usize>,
    /// Reads whose completions are to be spoilt: the host's, and the device's.
    to_poison: Vec<Tag>,
    dma_reads: HashMap<Tag, (Header, Fault)>,
    struck: u64,
}

fn is_interrupt(header: &Header) -> bool {
    match header.kind() {
        Kind::MWr => reg::msi::WINDOW.contains(&header.address()),
        Kind::Msg => header.message_code() & !3 == message::ASSERT_INTA,
        _ => false,
    }
}

impl State {
    fn is_quiet(&self) -> bool {
        !self.rules.any.load(Ordering::Relaxed)
            && self.bar_reads.is_empty()
            && self.to_poison.is_empty()
            && self.dma_reads.is_empty()
    }

    /// Where in `target` a request starts, if it goes there.
    fn offset(&self, header: &Header, from_host: bool, target: Target) -> Option<u64> {
        let to_bar = from_host && (header.kind().is_memory() || header.kind().is_io());
        match target {
            Target::Config => header.kind().is_config().then(|| header.register().into()),
            Target::Dma => (!from_host && header.kind() == Kind::MRd).then(|| header.address()),
            Target::Bars => to_bar.then_some(0),
            Target::Bar(wanted) => {
                let upper_half = |bar: usize| bar > 0 && self.wide[bar - 1];
                let base = |bar: usize| {
                    u64::from(self.bars[bar] & !0xf)
                        | if self.wide[bar] { u64::from(self.bars[bar + 1]) << 32 } else { 0 }
                };
                let placed = (0..6).filter(|&bar| to_bar && !upper_half(bar) && base(bar) != 0);
                let nearest = placed
                    .filter_map(|bar| Some((header.address().checked_sub(base(bar))?, bar)))
                    .min();
                nearest.filter(|&(_, bar)| bar == usize::from(wanted)).map(|(offset, _)| offset)
            }
        }
    }

    /// The fault that strikes this TLP, if one does.
    fn strike(&mut self, header: &Header, from_host: bool) -> Option<Fault> {
        let matches = |rule: &Rule| match rule.fault {
            Fault::LostInterrupt => !from_host && is_interrupt(header),
            fault if fault != Fault::Removal && header.payload_size() > 0 => false,
            _ => self.offset(header, from_host, rule.target).is_some_and(|offset| {
                let (skip, bytes) = header.enabled_bytes();
                let first = offset.saturating_add(skip as u64);
                first <= rule.range.1 && rule.range.0 < first.saturating_add(bytes.max(1) as u64)
            }),
        };
        let fault = self
            .rules
            .list()
            .iter_mut()
            .find_map(|rule| (matches(rule) && rule.strikes()).then_some(rule.fault))?;
        self.struck += 1;
        if fault == Fault::Removal {
            (self.rules.remove)();
        }
        Some(fault)
    }

    fn note_config(&mut self, tlp: &Tlp<'_>) {
        let bar = usize::from(tlp.header.register().wrapping_sub(reg::BAR0) / 4);
        self.id = tlp.header.target();
        match tlp.payload.first_chunk() {
            Some(value) if bar < 6 => self.bars[bar] = u32::from_le_bytes(*value),
            None if bar < 6 => _ = self.bar_reads.insert(tlp.header.tag(), bar),
            _ => {}
        }
    }
}

struct Watching<'a> {
    state: &'a mut State,
    out: &'a mut dyn Sink,
}

impl Sink for Watching<'_> {
    fn ready(&mut self, class: Class) -> bool {
        self.out.ready(class)
    }

    fn send(&mut self, tlp: &Outgoing<'_>) {
        let (state, mut tlp) = (&mut *self.state, *tlp);
        let tag = tlp.header.tag();
        if tlp.header.class() == Class::Completion {
            if let Some(bar) = state.bar_reads.remove(&tag).filter(|_| tlp.payload.len() == 4) {
                let mut low = [0; 4];
                tlp.payload.copy_to(&mut low);
                state.wide[bar] = u32::from(low[0]) & 7 == reg::bar::MEMORY_64
                    && !(bar > 0 && state.wide[bar - 1]);
            }
            if state.to_poison.contains(&tag) && !tlp.payload.is_empty() {
                tlp.header = tlp.header.poisoned();
            }
            state.to_poison.retain(|&other| other != tag || !tlp.header.is_last_completion());
        } else {
            match state.strike(&tlp.header, false) {
                Some(Fault::LostInterrupt | Fault::Removal | Fault::Timeout) => return,
                Some(fault) => _ = state.dma_reads.insert(tag, (tlp.header, fault)),
                None => {}
            }
        }
        self.out.send(&tlp);
    }
}

/// A function with faults. While it has no rules it only passes calls on.
pub struct Faulty<F: ?Sized> {
    state: State,
    function: Box<F>,
}

impl<F: Function + ?Sized> Faulty<F> {
    /// Wraps `function`. `remove` must take the device off its path.
    pub fn new(function: Box<F>, remove: impl Fn() + Send + Sync + 'static) -> Self {
        let rules =
            Arc::new(Rules { any: false.into(), list: Mutex::default(), remove: Box::new(remove) });
        let (id, bars, wide, bar_reads, to_poison, dma_reads, struck) = Default::default();
        Self {
            state: State { rules, id, bars, wide, bar_reads, to_poison, dma_reads, struck },
            function,
        }
    }

    /// Takes [`order`]s for `endpoint` from this user and root, on a thread that ends with the process.
    pub fn listen(&self, path: u32, endpoint: &str) -> io::Result<()> {
        let (listener, rules) =
            (UnixListener::bind_addr(&socket(path, endpoint)?)?, self.state.rules.clone());
        let serve =
            move || listener.incoming().flatten().for_each(|client| _ = rules.serve(&client));
        std::thread::Builder::new().name("faults".into()).spawn(serve).map(drop)
    }

    #[cold]
    fn receive_watched(&mut self, now: Time, tlp: &Tlp<'_>, out: &mut dyn Sink) -> Delivery {
        let (state, header, mut tlp) = (&mut self.state, tlp.header, *tlp);
        let status =
            |fault| if fault == Fault::Abort { Status::Abort } else { Status::Unsupported };
        if header.class() != Class::Completion {
            match state.strike(&header, true) {
                None => {}
                Some(Fault::Poison) => state.to_poison.push(header.tag()),
                Some(fault) => {
                    state.bar_reads.remove(&header.tag());
                    if matches!(fault, Fault::Unsupported | Fault::Abort) {
                        out.refuse(&header, state.id, status(fault));
                    }
                    return Delivery::Taken;
                }
            }
        } else if let Some(&(request, fault)) = state.dma_reads.get(&header.tag()) {
            if header.is_last_completion() {
                state.dma_reads.remove(&header.tag());
            }
            match fault {
                Fault::Poison => tlp.header = header.poisoned(),
                _ if header.is_last_completion() => {
                    tlp = Tlp::new(request.completion(header.completer(), status(fault)), &[])
                }
                _ => return Delivery::Taken,
            }
        }
        self.function.receive(now, &tlp, &mut Watching { state, out })
    }
}

impl<F: Function + ?Sized> Function for Faulty<F> {
    #[inline]
    fn receive(&mut self, now: Time, tlp: &Tlp<'_>, out: &mut dyn Sink) -> Delivery {
        if tlp.header.kind().is_config() {
            self.state.note_config(tlp);
        }
        if self.state.is_quiet() {
            self.function.receive(now, tlp, out)
        } else {
            self.receive_watched(now, tlp, out)
        }
    }

    #[inline]
    fn receive_run(&mut self, now: Time, run: &Run<'_>) -> bool {
        self.state.is_quiet() && self.function.receive_run(now, run)
    }

    #[inline]
    fn poll(&mut self, now: Time, out: &mut dyn Sink) -> Time {
        if self.state.is_quiet() {
            return self.function.poll(now, out);
        }
        self.function.poll(now, &mut Watching { state: &mut self.state, out })
    }

    /// Rules outlast a reset, so that they can be set before a program starts.
    fn reset(&mut self) {
        self.state.bar_reads.clear();
        self.state.to_poison.clear();
        self.state.dma_reads.clear();
        self.function.reset();
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.function.wakers()
    }

    /// Faults strike only on lane 0, so a program that starts under rules gets no other.
    fn lanes(&mut self, own: &Waker, lanes: &[Waker]) -> Vec<Box<dyn Lane>> {
        if self.state.is_quiet() { self.function.lanes(own, lanes) } else { Vec::new() }
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.function.counters(report);
        report("faults_injected", self.state.struck);
    }
}
