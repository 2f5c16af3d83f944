//! The accelerator on several lanes, which are threads, and so run on the wall clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use dxpu_accel::protocol::opcode;
use dxpu_accel::{Accelerator, Cpu, Driver, Tuning};
use dxpu_fabric::frame::Route;
use dxpu_fabric::transport::{Endpoint, Impairment};
use dxpu_fabric::{Clock, Link, Settings, WallClock};
use dxpu_proxy_gpubox::Slot;
use dxpu_proxy_host::Path;
use dxpu_proxy_host::local::LocalBus;
use dxpu_tlp::config::reg;
use dxpu_tlp::memory::Region;
use dxpu_tlp::{Bus, Time};

use crate::rig::{contents, random_region};

const MEMORY: usize = 12 << 20;
const LANES: u8 = 3;

struct GpuBox(Arc<AtomicBool>, JoinHandle<BTreeMap<&'static str, u64>>);

impl GpuBox {
    fn counters(self) -> BTreeMap<&'static str, u64> {
        self.0.store(true, Ordering::Relaxed);
        self.1.join().unwrap()
    }
}

fn open(impairment: Option<Impairment>, tuning: Tuning) -> (Driver<LocalBus>, GpuBox) {
    let (route, stop) = (Route::to_box(1, 1, 2, 1), Arc::new(AtomicBool::new(false)));
    let (far, bound) = "udp:127.0.0.1:0".parse::<Endpoint>().unwrap().listen().unwrap();
    let stopped = Arc::clone(&stop);
    let thread = thread::spawn(move || {
        let function = Box::new(Accelerator::new(Box::new(Cpu::new(MEMORY as u64).unwrap())));
        let mut slot = Slot::new(Link::listen(far, route, Settings::most(), Time(0)), function);
        let (mut clock, mut counters) = (WallClock::default(), BTreeMap::new());
        while !stopped.load(Ordering::Relaxed) {
            let (busy, next) = slot.poll(clock.now());
            let until = next.min(clock.now() + Duration::from_millis(100));
            clock.pause(busy, until, std::slice::from_mut(slot.parts().0), &[]);
        }
        slot.counters(&mut |name, count| _ = counters.insert(name, count));
        counters
    });
    let (spin, timeout) = (Duration::ZERO, Duration::from_secs(60));
    let settings = Settings { lanes: LANES, spin, timeout, ..Settings::default() };
    let path = Path::connect(&bound.to_string(), route, settings).unwrap();
    let bus = LocalBus::new(WallClock::default(), 0, path, impairment).unwrap();
    let mut driver = Driver::open(bus).unwrap();
    driver.tune(tuning).unwrap();
    wait_for(&mut driver, "path_lanes", LANES.into());
    (driver, GpuBox(stop, thread))
}

fn wait_for(driver: &mut Driver<LocalBus>, counter: &str, least: u64) {
    let start = Instant::now();
    while driver.bus().counters()[counter] < least {
        assert!(start.elapsed() < Duration::from_secs(60), "{:?}", driver.bus().counters());
        driver.bus().wait(Duration::from_millis(1), None).unwrap();
    }
}

#[test]
fn a_copy_is_whole_when_it_completes_though_lanes_lose_frames() {
    let lossy = Impairment { loss: 0.02, reorder: 0.02, ..Impairment::default() };
    let few = |tags| Tuning { tags, max_read: 512, max_payload: 256, ..Tuning::FASTEST };
    let mut random = fastrand::Rng::with_seed(1);
    for (impairment, tuning, largest) in [
        (None, Tuning::FASTEST, MEMORY),
        (Some(lossy), Tuning::FASTEST, 1 << 20),
        (Some(lossy), few(140), 400_000),
        (None, few(2), 140_000),
    ] {
        let ((mut driver, gpubox), mut total) = (open(impairment, tuning), 0);
        for round in 0..8 {
            let size = if round % 2 == 0 { largest } else { random.usize(1..largest.min(1 << 20)) };
            let skew = random.u64(..4096);
            let source = random_region(&mut random, size + 4096).part(skew, size as u64).unwrap();
            let target = Region::lazy(size + 4096).unwrap().part(4095 - skew, size as u64).unwrap();
            let from = driver.bus().map(&source, false).unwrap();
            let to = driver.bus().map(&target, true).unwrap();
            driver.copy_in(0, from, size as u64).unwrap();
            driver.copy_out(0, to, size as u64).unwrap();
            // Any write that is still on its way is now refused.
            [from, to].into_iter().for_each(|address| driver.bus().unmap(address).unwrap());
            assert!(contents(&source) == contents(&target), "{size} bytes, {tuning:?}");
            total += size as u64;
        }
        assert_eq!(driver.bus().counters()["dma_faults"], 0);
        let counters = gpubox.counters();
        assert_eq!((counters["dma_bytes_written"], counters["unexpected_completions"]), (total, 0));
        assert_eq!(counters["dma_bytes_read"], total);
        // Only a transfer that lanes share is flushed.
        assert!(counters["dma_flushes"] > 0, "{tuning:?}");
    }
}

#[test]
fn no_lane_passes_the_writes_of_an_earlier_command() {
    let lossy = Impairment { loss: 0.1, ..Impairment::default() };
    let ((mut driver, gpubox), size) = (open(Some(lossy), Tuning::FASTEST), 384 << 10);
    let mut random = fastrand::Rng::with_seed(3);
    let [first, second] = [(); 2].map(|()| random_region(&mut random, size as usize));
    for (offset, memory) in [(0, &first), (size, &second)] {
        let address = driver.bus().map(memory, false).unwrap();
        driver.copy_in(offset, address, size).unwrap();
    }
    let host = Region::lazy(size as usize).unwrap();
    let address = driver.bus().map(&host, true).unwrap();
    for round in 0..40 {
        // A short write and a shared one, and then over either a write by other lanes.
        let (skip, bytes) =
            if round % 2 == 0 { (size - 8192, 8192) } else { (128 << 10, 256 << 10) };
        for (id, arguments) in [(1, [0, address + skip, bytes]), (2, [size, address, size])] {
            let body = arguments.map(u64::to_le_bytes);
            assert!(driver.push(0, opcode::COPY_OUT, id, body.as_flattened()));
        }
        driver.ring(0).unwrap();
        while driver.completion(0).unwrap().is_none_or(|done| done.id == 1) {
            driver.wait(0, Duration::from_millis(100), None).unwrap();
        }
        assert!(contents(&host) == contents(&second), "round {round}");
    }
    gpubox.counters();
}

#[test]
fn no_lane_reaches_what_was_unmapped_or_is_read_only() {
    let (mut driver, gpubox) = open(None, Tuning::FASTEST);
    let (size, mut random) = (2 << 20, fastrand::Rng::with_seed(2));
    let memory = random_region(&mut random, size as usize);
    let before = contents(&memory);
    let read_only = driver.bus().map(&memory, false).unwrap();
    let gone = driver.bus().map(&memory, true).unwrap();
    // Every lane now has both in its cache.
    for address in [read_only, gone] {
        driver.copy_in(0, address, size).unwrap();
    }
    driver.bus().unmap(gone).unwrap();
    for address in [read_only, gone] {
        driver.copy_out(size, address, size).unwrap();
    }
    assert!(contents(&memory) == before);
    assert!(driver.bus().counters()["dma_faults"] >= 2 * size / 4096);
    let error = driver.copy_in(0, gone, size).unwrap_err().to_string();
    assert!(error.contains("Unsupported Request"), "{error}");

    let command = driver.bus().config_read(reg::COMMAND, 2).unwrap();
    for value in [command & !reg::command::BUS_MASTER, command] {
        driver.bus().config_write(reg::COMMAND, 2, value).unwrap();
    }
    driver.copy_in(0, read_only, size).unwrap();
    gpubox.counters();
}
