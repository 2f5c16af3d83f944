//! How epochs begin and end.
//!
//! The host picks the epoch, and the box grants only one that is past its newest. A refusal names
//! that one, so a host needs no memory of earlier users, and a delayed `Hello` resets nothing.
//!
//! Epoch numbers come round again when a box restarts. So on a sealed path each of these frames
//! also bears a nonce that its receiver chose, and a recording of it is worth nothing.

use super::framer::SLACK;
use super::receiver::Receiver;
use super::sender::Sender;
use super::{Down, Event, Link, Session, settings};
use crate::frame::{Header, Kind, MIN_CREDITS, Record, Terms, after, record};

#[derive(Clone, Copy)]
pub(super) enum Role {
    /// A host that waits for its `Welcome`.
    Calling(Call),
    Host,
    Box {
        newest: Option<u32>,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    nonce: [u8; 16],
    /// What the box's last refusal asked for.
    box_nonce: [u8; 16],
    /// The cable for the next `Hello`.
    link: u8,
}

impl Call {
    pub(super) fn new(nonce: [u8; 16]) -> Self {
        Self { nonce, box_nonce: [0; 16], link: 0 }
    }
}

fn terms_record(content: &[u8]) -> Record<'_> {
    Record { kind: record::TERMS, aux: 0, content }
}

fn same_nonces(a: &Terms, b: &Terms) -> bool {
    (a.host_nonce, a.box_nonce) == (b.host_nonce, b.box_nonce)
}

impl Link {
    /// What this end can do, with up to `lanes` lanes, which are opened if need be.
    fn own_terms(&mut self, lanes: u8) -> Terms {
        let terms = self.settings.terms(&self.wire.transport.limits());
        Terms { lanes: self.open_lanes(lanes.min(terms.lanes)), ..terms }
    }

    fn send_terms(&mut self, kind: Kind, link: u8, terms: &Terms) {
        let credits = settings::credits(terms);
        let header = Header { link, credits, ..Header::new(kind, self.route, self.epoch) };
        self.wire.send_control(header, &[terms_record(&terms.to_bytes())]);
    }

    /// Sends a `Hello`, if this is a host that waits for an answer to one. The cables take turns.
    pub(super) fn call(&mut self) {
        if let Role::Calling(call @ Call { nonce, box_nonce, link }) = self.role {
            self.role = Role::Calling(Call { link: (link + 1) % self.wire.cables, ..call });
            let terms = Terms { host_nonce: nonce, box_nonce, ..self.own_terms(u8::MAX) };
            self.send_terms(Kind::Hello, link, &terms);
        }
    }

    /// Sends the running epoch's `Close` on every cable.
    pub(super) fn say_goodbye(&mut self, why: &Down) {
        let Some(&terms) = self.terms() else { return };
        let (header, content) =
            (Header::new(Kind::Close, self.route, self.epoch), terms.to_bytes());
        let ack = if let Down::TooLarge(packet) = *why { packet as u32 } else { 0 };
        for link in 0..terms.links {
            let records = &[terms_record(&content)][..self.wire.seal.iter().len()];
            self.wire.send_control(Header { link, sequence: self.epoch, ack, ..header }, records);
        }
    }

    /// Acts on any frame of this path that is not traffic of the present epoch.
    pub(super) fn handshake(&mut self, header: &Header, terms: Option<Terms>) {
        let (current, plain) = (header.epoch == self.epoch, self.wire.seal.is_none());
        let credit = header.credits.iter().all(|&credits| credits >= MIN_CREDITS);
        let answers = |call: Call| terms.is_some_and(|terms| terms.host_nonce == call.nonce);
        let ends = |own: &Terms| plain || terms.is_some_and(|terms| same_nonces(&terms, own));
        match (self.role, header.kind, terms) {
            _ if self.wire.lane > 0 => self.wire.counters.dropped_stale += 1,
            (_, Kind::Hello | Kind::Welcome, _) if terms.is_none() || !credit => {
                self.wire.counters.dropped_malformed += 1;
            }
            (Role::Box { newest }, Kind::Hello, Some(offer)) => self.answer(header, offer, newest),
            (Role::Calling(call), Kind::Welcome, Some(terms)) if current && answers(call) => {
                let own = self.own_terms(u8::MAX);
                if self.begin(terms.within(&own), settings::credits(&own), header) {
                    self.role = Role::Host;
                }
            }
            (Role::Calling(call), Kind::Close, _) if current && (plain || answers(call)) => {
                let box_nonce = terms.map_or([0; 16], |terms| terms.box_nonce);
                self.role = Role::Calling(Call { box_nonce, link: header.link, ..call });
                self.epoch = header.sequence.wrapping_add(1);
                self.call();
            }
            (_, Kind::Close, _) if current && self.terms().is_some_and(ends) => {
                self.go_down(match header.ack {
                    _ if after(header.sequence, self.epoch) => Down::Superseded,
                    0 => Down::Closed,
                    packet => Down::TooLarge(packet as usize),
                });
            }
            (Role::Box { newest }, Kind::Data | Kind::Ack, _)
                if !current || self.session.is_none() =>
            {
                self.wire.counters.dropped_stale += 1;
                let known = self.recent.into_iter().flatten().find(|it| it.0 == header.epoch);
                self.refuse(header, newest, known.map(|(_, terms)| terms));
            }
            _ if current => self.wire.counters.dropped_duplicate += 1,
            _ => self.wire.counters.dropped_stale += 1,
        }
    }

    fn answer(&mut self, hello: &Header, offer: Terms, newest: Option<u32>) {
        let repeated =
            |terms: &&Terms| hello.epoch == self.epoch && terms.host_nonce == offer.host_nonce;
        if let Some(&terms) = self.terms().filter(repeated) {
            let credits = settings::credits(&terms);
            let welcome = Header::new(Kind::Welcome, self.route, self.epoch);
            let header = Header { link: hello.link, credits, ..welcome };
            return self.wire.reply(header, &[terms_record(&terms.to_bytes())]);
        }
        let challenge = self.wire.seal.as_ref().map(|seal| seal.challenge);
        let asked = Terms { box_nonce: challenge.unwrap_or_default(), ..offer };
        if newest.is_some_and(|newest| !after(hello.epoch, newest)) {
            return self.refuse(hello, newest, Some(asked));
        }
        if challenge.is_some_and(|challenge| challenge != offer.box_nonce) {
            // The host moves on to the next epoch, which a late copy of this refusal cannot end.
            return self.refuse(hello, None, Some(asked));
        }
        self.wire.transport.adopt_sender();
        (self.epoch, self.role) = (hello.epoch, Role::Box { newest: Some(hello.epoch) });
        // The last epoch's lanes close first, since a socket's number is its place among them.
        self.session = None;
        let terms = asked.within(&self.own_terms(offer.lanes));
        if self.begin(terms, settings::credits(&terms), hello) {
            self.send_terms(Kind::Welcome, hello.link, &terms);
        }
    }

    /// `nonces` are those by which the receiver knows a sealed refusal to be meant for it.
    fn refuse(&mut self, header: &Header, newest: Option<u32>, nonces: Option<Terms>) {
        let close = Header::new(Kind::Close, self.route, header.epoch);
        let close = Header { link: header.link, sequence: newest.unwrap_or(header.epoch), ..close };
        match (&self.wire.seal, nonces) {
            (None, _) => self.wire.reply(close, &[]),
            (Some(_), Some(terms)) => self.wire.reply(close, &[terms_record(&terms.to_bytes())]),
            (Some(_), None) => {}
        }
    }

    /// Starts the epoch that the `peer`'s frame has settled. Returns whether that worked.
    pub(super) fn begin(&mut self, terms: Terms, credits: [u32; 3], peer: &Header) -> bool {
        let ring = match self.wire.transport.frame_memory(terms.window_bytes as usize + SLACK) {
            Ok(ring) => ring,
            Err(error) => {
                let why = Down::from(error);
                self.go_down(why.clone());
                // At a box, the last epoch has ended without an event.
                self.event = Some(Event::Down(why));
                return false;
            }
        };
        if let Some(seal) = &mut self.wire.seal {
            seal.begin(&terms);
        }
        self.recent = [Some((self.epoch, terms)), self.recent[0]];
        let lane = self.wire.lane;
        let template = Header { lane, credits, ..Header::new(Kind::Data, self.route, self.epoch) };
        let sender = Sender::new(ring, template, terms, peer, &mut self.wire);
        let (receiver, lanes) =
            (Receiver::new(&terms, credits), self.begin_lanes(terms, credits, peer));
        self.wire.counters.path_lanes = 1;
        self.session = Some(Session { terms, sender, receiver, lanes });
        self.watch.answered(self.wire.now);
        self.event = Some(Event::Up);
        true
    }
}
