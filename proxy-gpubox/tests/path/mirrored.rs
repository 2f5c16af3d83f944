//! A host whose box offers a mirror, and does not keep its side.

use std::time::Duration;

use dxpu_accel::Accelerator;
use dxpu_mirror::BoxSide;
use dxpu_proxy_gpubox::VirtualClock;
use dxpu_tlp::memory::Region;
use dxpu_tlp::{Bdf, Class, Delivery, Function, Sink, Time, Tlp};

use crate::rig::{Host, accelerator, path};

/// Repeats its offer every second, and answers none of the mirror's messages.
struct Chatterer(Accelerator, Option<Time>);

impl Function for Chatterer {
    fn receive(&mut self, now: Time, tlp: &Tlp<'_>, out: &mut dyn Sink) -> Delivery {
        if self.1.is_none() {
            self.1 = Some(now);
            BoxSide::offer(1 << 30, tlp.header.target(), out);
        }
        if dxpu_mirror::is_ours(&tlp.header) {
            Delivery::Taken
        } else {
            self.0.receive(now, tlp, out)
        }
    }

    fn poll(&mut self, now: Time, out: &mut dyn Sink) -> Time {
        assert!(now < Time(0) + Duration::from_secs(100), "the host waits for ever");
        if self.1.is_some_and(|due| due <= now) && out.ready(Class::Posted) {
            self.1 = Some(now + Duration::from_secs(1));
            BoxSide::offer(1 << 30, Bdf(0), out);
        }
        self.0.poll(now, out).min(self.1.unwrap_or(Time::NEVER))
    }

    fn reset(&mut self) {}
}

#[test]
fn an_unmap_ends_though_the_box_talks_and_never_answers() {
    let (slot, path) = path(Chatterer(accelerator(), None), 1);
    let mut host = Host::new(VirtualClock::new(vec![slot]));
    host.plug(0, path).unwrap();
    host.map(0, 0x1000, Region::lazy(4096).unwrap(), true).unwrap();
    let start = host.now();
    host.unmap(0, 0x1000, 4096);
    assert!((30..34).contains(&(host.now() - start).as_secs()), "{:?}", host.now() - start);
}
