//! Lanes, which have real threads and sockets, and so run on the wall clock.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dxpu_fabric::transport::{Delay, Endpoint, Impaired, Impairment};
use dxpu_fabric::{Clock, Down, Event, Key, Link, Settings, WallClock};
use dxpu_tlp::{Class, Lane, Recorder, Run, Sink, Time, Tlp};

use crate::world::{End, route, writes};

type Received = Arc<Mutex<Recorder>>;

struct Talker {
    to_send: VecDeque<Vec<u8>>,
    received: Received,
}

impl Lane for Talker {
    fn receive(&mut self, tlp: &Tlp<'_>, _: &mut dyn Sink) {
        self.received.lock().unwrap().send(&tlp.outgoing());
    }

    fn receive_run(&mut self, _: &Run<'_>, _: &mut dyn Sink) -> bool {
        false
    }

    fn poll(&mut self, _: Time, out: &mut dyn Sink) -> Time {
        while let Some(tlp) = self.to_send.pop_front_if(|_| out.ready(Class::Posted)) {
            out.send(&Tlp::parse(&tlp).unwrap().outgoing());
        }
        Time::NEVER
    }
}

/// What lane `index + 1` sends.
fn script(index: usize) -> Vec<Vec<u8>> {
    writes(600, 4096 >> index)
}

fn start(end: &mut End) -> Vec<Received> {
    let mut all = Vec::new();
    end.link.start_lanes(|_, wakers| {
        all.resize_with(wakers.len(), Received::default);
        let talker = |(index, received): (usize, &Received)| {
            Box::new(Talker { to_send: script(index).into(), received: received.clone() }) as Box<_>
        };
        all.iter().enumerate().map(talker).collect()
    });
    all
}

fn run(ends: &mut [End; 2], clock: &WallClock, done: impl Fn(&[End; 2]) -> bool) {
    let deadline = clock.now() + Duration::from_secs(60);
    while !done(ends) {
        assert!(clock.now() < deadline, "{:?}", ends[0].link.counters());
        ends.iter_mut().for_each(|end| _ = end.poll(clock.now()));
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn connect(endpoint: &str, key: Option<Key>, loss: f64, timeout: Duration) -> (Endpoint, [End; 2]) {
    let (far, bound) = endpoint.parse::<Endpoint>().unwrap().listen().unwrap();
    let faults = Impairment { loss, corrupt: loss, reorder: loss, ..Impairment::default() };
    let near = Box::new(Impaired::new(bound.connect().unwrap(), faults, Delay::default()));
    let settings = Settings { lanes: 4, key, spin: Duration::ZERO, timeout, ..Settings::default() };
    let gpubox =
        Link::listen(far, route(), Settings { key, lanes: 3, ..Settings::most() }, Time(0));
    (bound, [Link::connect(near, route(), settings, [1; 16], Time(0)), gpubox].map(End::new))
}

#[test]
fn each_lane_keeps_its_own_order_over_any_transport_and_ends_with_its_epoch() {
    let shm = format!("shm:{}/dxpu-lanes-{}", std::env::temp_dir().display(), std::process::id());
    for (endpoint, key, loss) in [
        ("udp:127.0.0.1:0", None, 0.0),
        ("udp:127.0.0.1:0+udp:127.0.0.1:0", Some(Key([1; 32])), 0.03),
        (&shm, None, 0.01),
    ] {
        let (bound, mut ends) = connect(endpoint, key, loss, Duration::from_secs(60));
        let (clock, mut earlier) = (WallClock::default(), Vec::<Received>::new());
        for epoch in 1..=3 {
            // Over shared memory, a box may see the lanes close before it hears of the next epoch.
            let epochs = |end: &End| end.events.iter().filter(|it| **it == Event::Up).count();
            run(&mut ends, &clock, |ends| ends.iter().all(|end| epochs(end) == epoch));
            assert_eq!(ends[0].events.len(), epoch);
            assert!(earlier.iter().all(|lane| Arc::strong_count(lane) == 1), "a thread lives on");
            let lanes = ends.each_mut().map(start);
            assert_eq!(lanes.each_ref().map(Vec::len), [2, 2], "{endpoint}");
            run(&mut ends, &clock, |ends| {
                let counted = |end: &End| end.link.counters().tlps_received >= 1200 * epoch as u64;
                ends.iter().all(|end| end.link.counters().path_lanes == 3 && counted(end))
            });
            for (index, lane) in lanes.iter().flat_map(|lanes| lanes.iter().enumerate()) {
                assert!(lane.lock().unwrap().0 == script(index), "{endpoint}");
            }
            assert!(ends.iter().all(|end| end.received.is_empty()));
            earlier = lanes.concat();
            ends[0].link.restart([1 + epoch as u8; 16]);
        }
        let taken = bound.listen().err().map(|error| error.kind());
        assert_eq!(taken, Some(std::io::ErrorKind::AddrInUse));
    }
}

/// Stands still once it has the lock.
struct Stuck(Arc<Mutex<()>>);

impl Lane for Stuck {
    fn receive(&mut self, _: &Tlp<'_>, _: &mut dyn Sink) {}

    fn receive_run(&mut self, _: &Run<'_>, _: &mut dyn Sink) -> bool {
        true
    }

    fn poll(&mut self, _: Time, _: &mut dyn Sink) -> Time {
        drop(self.0.lock());
        Time::NEVER
    }
}

#[test]
fn a_lane_that_falls_silent_takes_its_path_down_unless_it_never_worked() {
    let (timeout, gate) = (Duration::from_millis(1500), Arc::new(Mutex::new(())));
    let (_, mut ends) = connect("udp:127.0.0.1:0", None, 0.0, timeout);
    let clock = WallClock::default();
    run(&mut ends, &clock, |ends| ends.iter().all(|end| !end.events.is_empty()));
    start(&mut ends[0]);
    ends[1].link.start_lanes(|_, _| vec![Box::new(Stuck(gate.clone()))]);
    let later = clock.now() + timeout * 3 / 2;
    run(&mut ends, &clock, |_| clock.now() > later);
    assert_eq!((&ends[0].events[..], ends[0].link.counters().path_lanes), (&[Event::Up][..], 2));

    let held = gate.lock();
    while ends[0].events.len() < 2 {
        // The box would wait for its lane as soon as it heard of the end.
        if ends[0].link.terms().is_some() {
            ends[1].poll(clock.now());
        }
        ends[0].poll(clock.now());
        assert!(clock.now() < later + 40 * timeout);
        std::thread::sleep(Duration::from_millis(1));
    }
    drop(held);
    assert_eq!(ends[0].events[1], Event::Down(Down::Silent(timeout)));
}
