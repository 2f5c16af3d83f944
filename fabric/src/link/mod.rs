//! One end of a path: epochs, and within each an ordered, exactly-once stream of TLPs.

mod arrivals;
mod cable;
mod congestion;
mod early;
mod framer;
mod handshake;
mod lanes;
mod mtu;
mod queues;
mod receiver;
mod seal;
mod sender;
mod settings;
mod watch;
mod wire;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use dxpu_tlp::memory::Span;
use dxpu_tlp::{Class, Delivery, Outgoing, Run, Sink, Time, Tlp};

use self::handshake::{Call, Role};
use self::lanes::{Bell, Lanes};
use self::receiver::Receiver;
pub use self::seal::Key;
use self::sender::Sender;
pub use self::settings::Settings;
use self::watch::Watch;
use self::wire::{Received, Wire};
use crate::Counters;
use crate::frame::{self, Header, Kind, MAX_FRAME, Records, Route, Terms, flag, record};
use crate::transport::Transport;

/// What a dropped frame takes from the bytes that one poll receives.
const DROP_COST: usize = 1024;

/// Why an epoch ended, or never began.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum Down {
    #[error("no answer for {0:?}")]
    Silent(Duration),
    #[error("the other end closed the path")]
    Closed,
    #[error("the path has a new user")]
    Superseded,
    #[error("the other end broke the protocol: {0}")]
    Violation(&'static str),
    #[error("the network no longer carries packets of {0} bytes; has its MTU been lowered?")]
    TooLarge(usize),
    #[error("{0}")]
    Transport(String),
}

impl From<io::Error> for Down {
    fn from(error: io::Error) -> Self {
        Self::Transport(error.to_string())
    }
}

/// A change of epoch. Either is a reset for the function behind the link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A new epoch has begun.
    Up,
    /// The epoch is over. A host's link stays down; a box's waits for the next.
    Down(Down),
}

/// What a link hands to its owner.
pub enum Offer<'a> {
    /// A TLP, and a sink for its answers.
    One(&'a Tlp<'a>, &'a mut dyn Sink),
    /// TLPs that continue one another. Unless the run is taken, they are offered one by one.
    Run(&'a Run<'a>, &'a mut dyn Sink),
}

struct Session {
    terms: Terms,
    sender: Sender,
    receiver: Receiver,
    lanes: Option<Box<Lanes>>,
}

/// The way into a link, while its receiving half is busy.
struct Outlet<'a> {
    sender: &'a mut Sender,
    wire: &'a mut Wire,
}

impl Sink for Outlet<'_> {
    #[inline]
    fn ready(&mut self, class: Class) -> bool {
        self.sender.ready(class, self.wire)
    }

    #[inline]
    fn send(&mut self, tlp: &Outgoing<'_>) {
        self.sender.send(tlp, self.wire);
    }

    fn send_run(&mut self, first: dxpu_tlp::Header, payloads: Span<'_>) {
        self.sender.send_run(first, payloads, payloads.len() / first.payload_size(), self.wire);
    }

    fn send_reads(&mut self, first: dxpu_tlp::Header, count: usize) {
        self.sender.send_run(first, Span::EMPTY, count, self.wire);
    }
}

/// One end of a path. Its owner calls [`Link::receive`], sends, and calls [`Link::flush`], again
/// and again. As a [`Sink`] it has no room while it is down.
pub struct Link {
    /// Of the frames that this end sends.
    route: Route,
    settings: Settings,
    role: Role,
    epoch: u32,
    session: Option<Session>,
    /// The last two epochs that began, newest first. A sealed `Close` needs their nonces.
    recent: [Option<(u32, Terms)>; 2],
    event: Option<Event>,
    wire: Wire,
    watch: Watch,
    hurried: bool,
    buffer: Box<[u8; MAX_FRAME]>,
    /// Open, for the next epoch.
    spare_lanes: Vec<Link>,
    /// On a path with lanes, whose threads wake each other.
    bell: Option<Arc<Bell>>,
}

impl Link {
    /// A host's end, which starts a new epoch. `nonce` must be random.
    pub fn connect(
        transport: Box<dyn Transport>,
        route: Route,
        settings: Settings,
        nonce: [u8; 16],
        now: Time,
    ) -> Self {
        let wire = Wire::new(transport, 0, settings.key, now);
        let mut link = Self::new(wire, route, settings, Role::Host);
        link.restart(nonce);
        link
    }

    /// A box's end, which waits for a host. `route` is that of the host's frames.
    pub fn listen(
        transport: Box<dyn Transport>,
        route: Route,
        settings: Settings,
        now: Time,
    ) -> Self {
        let wire = Wire::new(transport, 0, settings.key, now);
        Self::new(wire, route.reversed(), settings, Role::Box { newest: None })
    }

    fn new(mut wire: Wire, route: Route, settings: Settings, role: Role) -> Self {
        wire.transport.expect(route.reversed());
        Self {
            route,
            settings,
            role,
            epoch: 0,
            session: None,
            recent: [None; 2],
            event: None,
            wire,
            watch: Watch::new(settings.timeout, !matches!(role, Role::Box { .. })),
            hurried: false,
            buffer: Box::new([0; MAX_FRAME]),
            spare_lanes: Vec::new(),
            bell: None,
        }
    }

    /// On a host, drops the epoch and asks for a new one, which resets the function.
    pub fn restart(&mut self, nonce: [u8; 16]) {
        (self.session, self.role) = (None, Role::Calling(Call::new(nonce)));
        self.epoch = self.epoch.wrapping_add(1);
        self.watch.start(self.wire.now);
    }

    /// The last change of epoch. Until it is taken, nothing more is received.
    #[inline]
    pub fn take_event(&mut self) -> Option<Event> {
        self.event.take()
    }

    /// What the two ends agreed on, while the link is up.
    #[inline]
    pub fn terms(&self) -> Option<&Terms> {
        self.session.as_ref().map(|session| &session.terms)
    }

    /// What it has counted.
    pub fn counters(&self) -> &Counters {
        &self.wire.counters
    }

    /// The largest packet that the network carries and the largest that the two ends agreed on,
    /// once the first is found to be less. Frames are then built to fit.
    pub fn narrow_mtu(&self) -> Option<(usize, usize)> {
        let (session, overhead) = (self.session.as_ref()?, self.wire.transport.limits().overhead);
        Some((
            session.sender.narrowest()? + overhead,
            usize::from(session.terms.max_frame) + overhead,
        ))
    }

    /// Whether more traffic would tell it more about the MTU.
    pub fn seeks_mtu(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.sender.seeks_mtu())
    }

    /// Whether the peer has acknowledged all that was flushed, or the link is down.
    pub fn is_drained(&self) -> bool {
        self.session.as_ref().is_none_or(|session| session.sender.is_drained())
    }

    /// Has the next flush ask the peer to acknowledge at once.
    pub fn hurry(&mut self) {
        self.hurried = true;
    }

    /// Whether TLPs wait for the next flush.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.sender.has_unsent())
    }

    /// Its transport, to sleep on.
    pub fn transport(&mut self) -> &mut dyn Transport {
        &mut *self.wire.transport
    }

    /// Like [`Transport::park`], and its lanes can end the sleep too.
    pub(crate) fn park(&mut self, watch: &mut dyn FnMut(BorrowedFd<'_>)) -> bool {
        self.bell.as_ref().is_none_or(|bell| bell.park(watch)) & self.wire.transport.park(watch)
    }

    pub(crate) fn unpark(&mut self) {
        self.bell.iter().for_each(|bell| bell.unpark());
        self.wire.transport.unpark();
    }

    /// Sets the time for the TLPs that are sent before the next receive or flush.
    #[inline]
    pub fn set_time(&mut self, now: Time) {
        self.wire.now = now;
    }

    /// Hands the TLPs that have arrived to `take`, with a sink for its answers. Stops after a
    /// burst of frames. Returns whether anything but an idle peer's sign of life came.
    #[inline]
    pub fn receive(
        &mut self,
        now: Time,
        mut take: impl FnMut(&Tlp<'_>, &mut dyn Sink) -> Delivery,
    ) -> bool {
        self.receive_runs(now, |offer| match offer {
            Offer::One(tlp, out) => take(tlp, out),
            Offer::Run(..) => Delivery::Later,
        })
    }

    /// Like [`Link::receive`], for a taker that can deal with a run at once.
    #[inline]
    pub fn receive_runs(&mut self, now: Time, mut take: impl FnMut(Offer<'_>) -> Delivery) -> bool {
        self.wire.now = now;
        let eager = self.session.as_ref().map_or(0, |session| session.sender.eager_frame);
        let (mut busy, mut budget) = (false, self.wire.burst);
        // Leave the frames alone while the last epoch's end has not been acted on.
        while budget > 0 && self.event.is_none() {
            let running = self.session.is_some().then_some(self.epoch);
            match self.wire.receive(self.route.reversed(), running, &mut self.buffer) {
                Ok(Received::Nothing) => break,
                Ok(Received::Frame(header)) => {
                    let alone = header.kind == Kind::Data && usize::from(header.length) <= eager;
                    budget = if alone { 0 } else { budget.saturating_sub(header.length.into()) };
                    busy |= self.dispatch(&header, &mut take);
                }
                Ok(Received::Stale(header)) => {
                    budget = budget.saturating_sub(DROP_COST);
                    self.handshake(&header, None);
                }
                Ok(Received::Dropped) => budget = budget.saturating_sub(DROP_COST),
                Err(error) => {
                    self.transport_failed(error);
                    break;
                }
            }
            // Asking the kernel once more, for nothing, would delay the answer to this frame.
            if !self.wire.transport.has_more() {
                break;
            }
        }
        if let Some(Session { sender, receiver, .. }) = &mut self.session {
            busy |= receiver.queues.retry(&mut Outlet { sender, wire: &mut self.wire }, &mut take);
        }
        busy || budget == 0 || self.event.is_some()
    }

    /// Acts on the intact frame in the buffer. Returns whether it was more than a sign of life.
    #[inline]
    fn dispatch(&mut self, header: &Header, take: &mut impl FnMut(Offer<'_>) -> Delivery) -> bool {
        let mut records = Records(&self.buffer[frame::HEADER..header.length.into()]);
        let traffic = matches!(header.kind, Kind::Data | Kind::Ack) && header.epoch == self.epoch;
        let agreed = |terms: &Terms| header.link < terms.links;
        let session = self.session.as_mut().filter(|session| traffic && agreed(&session.terms));
        let Some(Session { sender, receiver, .. }) = session else {
            let terms = records.find(|record| record.kind == record::TERMS);
            self.handshake(header, terms.and_then(|record| Terms::parse(record.content)));
            return false;
        };
        let (wire, waiting) = (&mut self.wire, sender.is_waiting());
        if !sender.note_arrival(header, wire) {
            wire.counters.dropped_replayed += 1;
            return false;
        }
        wire.counters.frames_received += 1;
        wire.counters.retransmits_received += u64::from(header.flags & flag::RESENT != 0);
        wire.counters.bytes_received += u64::from(header.length);
        let is_report = header.kind == Kind::Ack;
        let held = is_report.then(|| records.find(|record| record.kind == record::SACK)).flatten();
        // A box that talks but cannot hear is as good as gone.
        if sender.hear(header, held.map_or(&[], |record| record.content), wire) {
            self.watch.answered(wire.now);
        }
        if is_report {
            return waiting;
        }
        if let Err(rule) = receiver.accept(header, records, &mut Outlet { sender, wire }, take) {
            self.abort(Down::Violation(rule));
        }
        true
    }

    /// Sends what is waiting, acknowledges, and minds the timers. Returns when it must be called
    /// again, even if nothing arrives.
    #[inline]
    pub fn flush(&mut self, now: Time) -> Time {
        self.wire.now = now;
        let ask =
            (now >= self.watch.ask_at && self.must_ask(now)) | std::mem::take(&mut self.hurried);
        let mut deadline = Time::NEVER;
        if let Some(Session { sender, receiver, lanes, .. }) = &mut self.session {
            sender.flush(ask, || receiver.early.bitmap(), &mut self.wire);
            deadline = sender.deadline();
            if let Some(frame) = sender.too_large(&self.wire) {
                self.abort(Down::TooLarge(frame + self.wire.transport.limits().overhead));
            } else if let Some(Err(why)) =
                lanes.as_ref().map(|it| it.check(&mut self.wire.counters))
            {
                self.abort(why);
            }
        } else if ask {
            self.call();
        }
        if let Some(error) = self.wire.error.take() {
            self.transport_failed(error);
        }
        let deadline = deadline.min(self.watch.ask_at);
        if self.event.is_some() { now } else { deadline.min(self.wire.transport.advance(now)) }
    }

    #[cold]
    fn must_ask(&mut self, now: Time) -> bool {
        let round_trip = self.session.as_ref().map(|session| session.sender.longest_round_trip());
        self.watch.ask(now, round_trip).map_err(|why| self.go_down(why)).is_ok()
    }

    #[cold]
    fn transport_failed(&mut self, error: io::Error) {
        let running = matches!(self.role, Role::Host) && self.session.is_some();
        match error.kind() {
            io::ErrorKind::ConnectionRefused if running => {
                self.watch.refused(self.wire.now, error.into());
            }
            _ => self.go_down(error.into()),
        }
    }

    /// Ends the epoch, and tells the peer. What it has not acknowledged may be lost.
    pub fn close(&mut self) {
        self.abort(Down::Closed);
    }

    #[cold]
    fn abort(&mut self, why: Down) {
        if self.session.is_some() && self.wire.lane == 0 {
            self.say_goodbye(&why);
            self.wire.transport.advance(Time::NEVER);
        }
        self.go_down(why);
    }

    fn go_down(&mut self, why: Down) {
        let was_calling = matches!(self.role, Role::Calling(_));
        if was_calling {
            self.role = Role::Host;
        }
        if self.session.take().is_some() || was_calling {
            self.event = Some(Event::Down(why));
        }
        self.watch.start(Time::NEVER);
    }
}

impl Sink for Link {
    #[inline]
    fn ready(&mut self, class: Class) -> bool {
        self.session.as_mut().is_some_and(|session| session.sender.ready(class, &mut self.wire))
    }

    #[inline]
    fn send(&mut self, tlp: &Outgoing<'_>) {
        if let Some(session) = &mut self.session {
            session.sender.send(tlp, &mut self.wire);
        }
    }

    fn send_run(&mut self, first: dxpu_tlp::Header, payloads: Span<'_>) {
        if let Some(session) = &mut self.session {
            Outlet { sender: &mut session.sender, wire: &mut self.wire }.send_run(first, payloads);
        }
    }

    fn send_reads(&mut self, first: dxpu_tlp::Header, count: usize) {
        if let Some(session) = &mut self.session {
            session.sender.send_run(first, Span::EMPTY, count, &mut self.wire);
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}
