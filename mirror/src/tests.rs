//! Both sides against a model of a driver and a device that share rings and buffers.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::Duration;

use dxpu_tlp::memory::Region;
use dxpu_tlp::{Class, Outgoing, Recorder, Sink, Time, Tlp};
use fastrand::Rng;

use crate::*;

/// The device's view of its memory, by page and by block.
struct Iommu(BTreeMap<u64, Region>, BTreeMap<u64, Region>, Writers);

impl Memory for Iommu {
    fn take(&mut self, address: u64) -> io::Result<Region> {
        let block = self.1.entry(address & !(BLOCK - 1));
        let block = block.or_insert_with(|| Region::lazy(BLOCK as usize).unwrap());
        let page = block.part(address % BLOCK, PAGE).unwrap();
        page.fill(0, page.len(), 0xa5);
        self.0.insert(address, page.clone());
        Ok(page)
    }

    fn give_back(&mut self, address: u64) {
        self.0.remove(&address).unwrap();
    }

    fn own_block(&self, address: u64) -> Option<Region> {
        (self.2 == Writers::ThisProcess).then(|| self.1[&address].clone())
    }
}

impl Iommu {
    fn read(&self, address: u64, size: usize) -> Vec<u8> {
        read(&self.0[&(address & !(PAGE - 1))], (address % PAGE) as usize, size)
    }

    fn write(&self, address: u64, bytes: &[u8]) {
        self.0[&(address & !(PAGE - 1))].write((address % PAGE) as usize, bytes);
    }
}

fn read(memory: &Region, offset: usize, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    memory.read(offset, &mut bytes);
    bytes
}

struct Pair {
    host: HostSide,
    far: BoxSide,
    iommu: Iommu,
    up: Recorder,
}

impl Pair {
    fn new(limit: u64) -> Self {
        let mut up = Recorder::default();
        let far = BoxSide::offer(limit, Default::default(), &mut up);
        let host = HostSide::accept(&Tlp::parse(&up.0.remove(0)).unwrap()).unwrap();
        Self { host, far, iommu: Iommu(BTreeMap::new(), BTreeMap::new(), Writers::Others), up }
    }

    /// Delivers what the host has to send, and returns how many bytes that was.
    fn send_down(&mut self) -> usize {
        let mut down = Recorder::default();
        assert!(self.host.send(&mut down));
        for bytes in &down.0 {
            self.far.receive(&Tlp::parse(bytes).unwrap(), &mut self.iommu).unwrap();
            if self.far.owes_sweep() {
                self.far.sweep(&mut self.up);
            }
        }
        down.0.iter().map(Vec::len).sum()
    }

    fn push(&mut self) -> usize {
        self.host.push();
        self.send_down()
    }

    fn send_up(&mut self, most: usize) {
        for bytes in self.up.0.drain(..most.min(self.up.0.len())) {
            self.host.receive(&Tlp::parse(&bytes).unwrap()).unwrap();
        }
    }

    fn unmap(&mut self, now: Time, address: u64, size: u64) {
        self.host.flush_for_unmap(now, address, size);
        self.send_down();
        while !self.host.is_flushed() {
            self.send_up(1);
        }
        self.host.unmap(now, address, size);
    }
}

/// Jobs in flight. Each has a buffer page that it shares with bytes of the driver's own.
const DEPTH: u64 = 6;
/// The buffers lie on both sides of the ring, so that no order of scanning is right by luck.
const RING: u64 = 0x1_0000_0000 + DEPTH / 2 * 2 * PAGE + PAGE;

fn buffer(slot: u64) -> u64 {
    0x1_0000_0000 + slot * 2 * PAGE
}

/// The device inverts `size` bytes at `offset` into the bytes after them, then writes the job's number.
#[derive(Clone, Copy)]
struct Job {
    number: u64,
    offset: u64,
    size: usize,
}

impl Job {
    fn flag(&self) -> u64 {
        RING + 8 * (self.number % DEPTH)
    }
}

/// A link on which the device goes on working while the box sweeps.
struct Meanwhile<'a> {
    up: &'a mut Recorder,
    work: &'a mut dyn FnMut(),
}

impl Sink for Meanwhile<'_> {
    fn ready(&mut self, _: Class) -> bool {
        true
    }

    fn send(&mut self, tlp: &Outgoing<'_>) {
        (self.work)();
        self.up.send(tlp);
    }
}

/// Runs jobs whose flags the driver polls, and returns how many it saw done with wrong bytes.
fn wrong_jobs(seed: u64, declare: bool) -> usize {
    let mut random = Rng::with_seed(seed);
    let mut pair = Pair::new(1 << 20);
    pair.iommu.2 = [Writers::Others, Writers::ThisProcess][seed as usize % 2];
    let ring = Region::lazy(PAGE as usize).unwrap();
    pair.host.map(RING, &ring, true, Writers::Others).unwrap();
    if declare {
        pair.host.declare_control(RING, 8 * DEPTH);
    }
    let mut waiting: VecDeque<(Job, Region, Vec<u8>)> = VecDeque::new();
    let mut rung: VecDeque<Job> = VecDeque::new();
    let (mut number, mut wrong, mut now) = (1, 0, Time(0));
    while number < 200 {
        now = now + Duration::from_micros(random.u64(..400));
        let iommu = &pair.iommu;
        let mut work = || {
            let Some(job) = rung.pop_front() else { return };
            let at = buffer(job.number % DEPTH) + job.offset;
            let inverted: Vec<u8> = iommu.read(at, job.size).iter().map(|byte| !byte).collect();
            iommu.write(at + job.size as u64, &inverted);
            iommu.write(job.flag(), &job.number.to_le_bytes());
        };
        match random.u8(..8) {
            0 => work(),
            1 => pair.far.sweep(&mut Meanwhile { up: &mut pair.up, work: &mut work }),
            2 | 3 => pair.send_up(1),
            4 | 5 if waiting.len() < DEPTH as usize => {
                let job = Job { number, offset: random.u64(1..90), size: random.usize(1..2000) };
                // Few values, so that new bytes often equal old ones and zero.
                let values = [0, 0xff, random.u8(..), random.u8(..)];
                let mut expected: Vec<u8> = (0..PAGE).map(|_| values[random.usize(..4)]).collect();
                let page = Region::lazy(PAGE as usize).unwrap();
                page.write(0, &expected);
                for at in (job.offset as usize..).take(job.size) {
                    expected[at + job.size] = !expected[at];
                }
                pair.host.map(buffer(number % DEPTH), &page, true, Writers::Others).unwrap();
                pair.push();
                rung.push_back(job);
                waiting.push_back((job, page, expected));
                number += 1;
            }
            _ => {
                // The byte right after the device's, in the same word more often than not.
                for (job, page, expected) in &mut waiting {
                    let own = job.offset as usize + 2 * job.size;
                    expected[own] = random.u8(..);
                    page.write(own, &expected[own..=own]);
                }
            }
        }
        let done =
            |job: &Job| read(&ring, (job.flag() - RING) as usize, 8) == job.number.to_le_bytes();
        if let Some((job, page, expected)) = waiting.pop_front_if(|(job, ..)| done(job)) {
            wrong += usize::from(read(&page, 0, PAGE as usize) != expected);
            pair.unmap(now, buffer(job.number % DEPTH), PAGE);
            assert_eq!(read(&page, 0, PAGE as usize), expected, "seed {seed}, after the unmap");
        }
    }
    wrong
}

#[test]
fn a_polling_driver_sees_no_stale_or_lost_byte() {
    for seed in 0..20 {
        assert_eq!(wrong_jobs(seed, true), 0, "seed {seed}");
    }
}

#[test]
fn without_control_ranges_a_flag_can_pass_its_data_but_an_unmap_still_brings_it() {
    assert!((0..3).map(|seed| wrong_jobs(seed, false)).sum::<usize>() > 0);
}

#[test]
fn changes_in_flight_reach_neither_unmapped_memory_nor_the_next_map() {
    let mut pair = Pair::new(1 << 20);
    let [old, new] = [(); 2].map(|()| Region::lazy(PAGE as usize).unwrap());
    pair.host.map(PAGE, &old, true, Writers::Others).unwrap();
    pair.push();
    pair.unmap(Time(0), PAGE, PAGE);
    pair.iommu.write(PAGE, b"late");
    pair.far.sweep(&mut pair.up);
    assert_eq!(pair.up.0.len(), 1);
    pair.host.map(PAGE, &new, true, Writers::Others).unwrap();
    pair.send_up(1);
    pair.push();
    assert_eq!([read(&old, 0, 4), read(&new, 0, 4), pair.iommu.read(PAGE, 4)], [[0; 4]; 3]);
}

/// Maps and unmaps a few buffers at changing addresses, while a device scribbles on them whenever it
/// likes, over the host's bytes too. Returns how many maps there were, and how many cost no data.
fn reuse_buffers(seed: u64) -> [usize; 2] {
    let (mut random, mut pair) = (Rng::with_seed(seed), Pair::new(1 << 20));
    let ring = Region::lazy(PAGE as usize).unwrap();
    pair.host.map(0, &ring, true, Writers::Others).unwrap();
    pair.host.declare_control(0, 8);
    let mut idle: Vec<Region> = (0..4).map(|_| Region::lazy(2 * PAGE as usize).unwrap()).collect();
    for buffer in &idle {
        buffer.write(0, &(0..2 * PAGE).map(|_| random.u8(..)).collect::<Vec<_>>());
    }
    let (mut mapped, mut counts, mut now) = (BTreeMap::new(), [0; 2], Time(0));
    for _ in 0..2000 {
        now = now + Duration::from_micros(random.u64(..300));
        let address = 2 * PAGE * random.u64(1..6);
        let (at, byte) = (random.u64(..2) * PAGE + random.u64(..3), [random.u8(..)]);
        match (random.u8(..12), mapped.get(&address)) {
            (0..4, None) if !idle.is_empty() => {
                let buffer = idle.swap_remove(random.usize(..idle.len()));
                pair.host.map(address, &buffer, random.u8(..8) > 0, Writers::Others).unwrap();
                counts = [counts[0] + 1, counts[1] + usize::from(pair.push() < 1000)];
                let seen = [0, PAGE].map(|at| pair.iommu.read(address + at, PAGE as usize));
                assert!(seen.concat() == read(&buffer, 0, buffer.len()), "seed {seed}");
                mapped.insert(address, buffer);
            }
            (0..4, Some(_)) => {
                pair.unmap(now, address, PAGE);
                pair.unmap(now, address + PAGE, PAGE);
                idle.extend(mapped.remove(&address));
            }
            (4..7, _) if pair.iommu.0.contains_key(&(address + (at & PAGE))) => {
                pair.iommu.write(address + at, &byte);
                pair.far.sweep(&mut pair.up);
            }
            (7, Some(buffer)) => {
                Region::write(buffer, at as usize, &byte);
                pair.push();
            }
            (8, _) => pair.send_up(random.usize(..4)),
            _ => {}
        }
    }
    counts
}

#[test]
fn a_buffer_that_is_mapped_again_starts_right_and_seldom_travels() {
    for seed in 0..20 {
        let [maps, free] = reuse_buffers(seed);
        assert!(free > maps / 3, "seed {seed}: {free} of {maps}");
    }
}

#[test]
fn both_sides_forget_the_same_buffers() {
    let mut pair = Pair::new(1 << 20);
    let count = pages::MAX_KEPT + 9;
    let memory = Region::lazy(count * PAGE as usize).unwrap();
    let mut free = 0;
    for index in (0..count).chain((0..count).rev()) {
        let page = memory.part(index as u64 * PAGE, PAGE).unwrap();
        page.write(0, &[index.to_le_bytes().map(|byte| !byte); 64].concat());
        pair.host.map(0, &page, true, Writers::Others).unwrap();
        free += usize::from(pair.push() < 512);
        assert_eq!(pair.iommu.read(0, 512), read(&page, 0, 512));
        pair.unmap(Time(0), 0, PAGE);
    }
    assert_eq!(free, pages::MAX_KEPT);
}

#[test]
fn an_access_waits_until_the_box_has_shown_that_it_keeps_up_with_a_large_map() {
    let (mut pair, mut down) = (Pair::new(1 << 30), Recorder::default());
    let memory = Region::lazy((2 * message::PIECE + PAGE) as usize).unwrap();
    pair.host.map(0, &memory, true, Writers::Others).unwrap();
    pair.host.push();
    assert!(!pair.host.send(&mut down));
    let mut mapped_at_echoes = Vec::new();
    for bytes in &down.0 {
        pair.far.receive(&Tlp::parse(bytes).unwrap(), &mut pair.iommu).unwrap();
        if pair.far.answer(&mut pair.up) {
            mapped_at_echoes.push(pair.iommu.0.len() as u64 * PAGE);
        }
    }
    assert_eq!(mapped_at_echoes, [message::PIECE, 2 * message::PIECE]);
    for done in [false, true] {
        pair.send_up(1);
        assert_eq!(pair.host.send(&mut down), done);
    }
}

#[test]
fn maps_and_unmaps_with_no_access_between_do_not_pile_up() {
    let (mut pair, mut down) = (Pair::new(1 << 20), Recorder::default());
    let memory = Region::lazy(PAGE as usize).unwrap();
    for _ in 0..5000 {
        pair.host.map(0, &memory, false, Writers::Others).unwrap();
        pair.host.flush_for_unmap(Time(0), 0, PAGE);
        // As in the host proxy, an unmap sends only if it waits for a flush.
        if !pair.host.is_flushed() {
            pair.send_down();
            pair.send_up(usize::MAX);
        }
        pair.host.unmap(Time(0), 0, PAGE);
    }
    assert!(pair.host.send(&mut down));
    assert!(down.0.len() < 1100, "{} messages were waiting", down.0.len());
}

#[test]
fn a_device_cannot_change_read_only_memory() {
    let mut pair = Pair::new(1 << 20);
    let memory = Region::lazy(PAGE as usize).unwrap();
    pair.host.map(0, &memory, false, Writers::Others).unwrap();
    let mut outbox = message::Outbox::default();
    outbox.push_run(message::Run { address: 0, serial: 1, masks: None, words: &[[7; 8]] });
    outbox.send(&mut pair.up, 0);
    pair.send_up(1);
    assert_eq!(read(&memory, 0, 8), [0; 8]);
}

#[test]
fn only_changed_bytes_travel_whether_or_not_the_kernel_tracks_pages() {
    for writers in [Writers::ThisProcess, Writers::Others] {
        let mut pair = Pair::new(4 << 20);
        pair.iommu.2 = writers;
        let memory = Region::lazy(4 << 20).unwrap();
        memory.write(5000, b"before");
        pair.host.map(0, &memory, true, writers).unwrap();
        assert!(pair.push() < 200);
        assert_eq!(pair.iommu.read(5000, 6), b"before");
        // More separate pages than one answer of the kernel's holds.
        let places = || (0..400).map(|page| page * 2 * PAGE + 77);
        for round in [1, 2] {
            places().for_each(|at| memory.write(at as usize, &[round]));
            assert!(pair.push() < 400 * 40);
            assert!(places().all(|at| pair.iommu.read(at, 1) == [round]));
            assert_eq!(pair.push(), 0);
            places().for_each(|at| pair.iommu.write(at + 1, &[round]));
            pair.far.sweep(&mut pair.up);
            assert!(pair.up.0.iter().map(Vec::len).sum::<usize>() < 400 * 40);
            pair.send_up(usize::MAX);
            assert!(places().all(|at| read(&memory, at as usize, 2) == [round; 2]));
            // The rest of a map that has lost a page must still be watched.
            pair.unmap(Time(0), PAGE, PAGE);
        }
    }
}

#[test]
fn too_much_memory_is_refused_with_the_remedy() {
    let mut pair = Pair::new(1 << 20);
    let error =
        pair.host.map(0, &Region::lazy(2 << 20).unwrap(), true, Writers::Others).unwrap_err();
    assert!(error.to_string().contains("at most 1 MiB. Turn the guest's IOMMU on"), "{error}");
}

#[test]
fn damaged_messages_are_refused_or_harmless() {
    let mut random = Rng::with_seed(7);
    let mut pair = Pair::new(1 << 20);
    let memory = Region::lazy(2 * PAGE as usize).unwrap();
    memory.write(4000, &[9; 200]);
    pair.host.map(0, &memory, true, Writers::Others).unwrap();
    pair.host.declare_control(8, 16);
    pair.host.push();
    let mut sent = Recorder::default();
    pair.host.send(&mut sent);
    let mut refused = 0;
    for _ in 0..5000 {
        let mut bytes = sent.0[random.usize(..sent.0.len())].clone();
        let at = random.usize(15..bytes.len().min(40));
        bytes[at] = if random.bool() { random.u8(..9) } else { random.u8(..) };
        let tlp = Tlp::parse(&bytes).unwrap();
        refused += usize::from(pair.far.receive(&tlp, &mut pair.iommu).is_err());
        let _ = pair.host.receive(&tlp);
    }
    pair.far.sweep(&mut pair.up);
    assert!(refused > 500 && pair.iommu.0.len() <= 256);
}
