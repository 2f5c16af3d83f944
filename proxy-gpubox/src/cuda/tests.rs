//! Whatever a host sends, a session answers and goes on.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread;

use dxpu_cuda_wire::layout::{Copy3d, MemsetNode, Side, Transfer};
use dxpu_cuda_wire::{Bell, Call, Frame, Kind, Library, Param, Record, calls};
use dxpu_tlp::memory::Region;
use fastrand::Rng;

use super::cpu::Cpu;
use super::driver::Driver;
use super::session::Session;
use super::staging::{Message, Shared};

/// Makes requests that are well formed, with values that are often nearly right.
struct Host {
    random: Rng,
    handles: Vec<(Kind, u64)>,
    addresses: Vec<u64>,
}

impl Host {
    fn small(&mut self) -> u64 {
        [0, 1, 1, 2, 4, 8, 64, 4096][self.random.usize(..8)]
    }

    fn address(&mut self) -> u64 {
        self.random.choice(&self.addresses).map_or(0, |&start| start) + self.small()
    }

    fn number(&mut self) -> u64 {
        match self.random.u8(..8) {
            0 => [u64::MAX, 1 << 63, 1 << 62][self.random.usize(..3)],
            1..4 => self.address(),
            _ => self.small(),
        }
    }

    /// Often a recent one, which is likelier to be live.
    fn handle(&mut self, kind: Kind) -> u64 {
        let mut fitting = self.handles.iter().rev().filter(|(found, _)| *found == kind);
        fitting.nth(self.random.usize(..4)).map_or(0, |&(_, id)| id)
    }

    fn array(&mut self, length: usize) -> Vec<u8> {
        let words: Vec<u64> = (0..length.div_ceil(8)).map(|_| self.number()).collect();
        let mut bytes = bytemuck::cast_slice(&words)[..length].to_vec();
        let (device, other) = (self.address(), self.address());
        let [pitch, width, height, depth] = [0; 4].map(|_| self.small());
        let side = |address| Side::on_device(address, pitch, height);
        let copy = Copy3d { from: side(other), to: side(device), width, height, depth };
        let (value, element, flags) = (7, depth as u32, self.random.u64(..16));
        let memset = MemsetNode { address: device, pitch, value, element, width, height };
        let transfer = Transfer {
            host: 0,
            host_pitch: pitch,
            device,
            device_pitch: pitch,
            width,
            height,
            flags,
        };
        let likely =
            [bytemuck::bytes_of(&copy), bytemuck::bytes_of(&memset), bytemuck::bytes_of(&transfer)];
        if let Some(likely) = likely.iter().find(|likely| likely.len() == length) {
            // Each word is likely to be right, and yet many requests have one that is not.
            for (word, right) in bytes.chunks_mut(8).zip(likely.chunks(8)) {
                if self.random.usize(..length / 4) != 0 {
                    word.copy_from_slice(right);
                }
            }
        }
        bytes
    }

    fn request(&mut self, call: &Call, fresh: u64) -> Vec<u8> {
        let word = |param: &Param| match *param {
            Param::Handle(kind) | Param::Free(kind) => self.handle(kind),
            Param::New(_) | Param::Part(_) => fresh,
            Param::Long => self.number(),
            Param::Int | Param::Key => self.small(),
            Param::Text => 1,
            _ => 0,
        };
        let words: Vec<u64> = call.params.iter().map(word).collect();
        let (mut request, mut lengths) =
            (bytemuck::cast_slice(&words).to_vec(), vec![0; words.len()]);
        (call.lengths)(&words.iter().map(|&word| word.into()).collect::<Vec<_>>(), &mut lengths);
        for (param, length) in call.params.iter().zip(lengths) {
            let length = length.min(4096) as usize;
            match *param {
                Param::In => request.extend(self.array(length)),
                Param::Text => request.push(0),
                Param::Handles(kind) => {
                    request.extend((0..length / 8).flat_map(|_| self.handle(kind).to_le_bytes()))
                }
                _ => {}
            }
        }
        request
    }
}

/// Returns how many commands succeeded.
fn survives(seed: u64) -> usize {
    let ((sender, mut messages), (replier, replies)) = (super::mail::open(), channel());
    let bell = Arc::new(Bell::new().unwrap());
    let shared = Arc::new(Shared::new(&Region::lazy(32 << 20).unwrap(), sender, bell).unwrap());
    // With no data thread, no copy waits for the network, and no hook for the host.
    shared.open_all();
    let session = Arc::downgrade(&shared);
    thread::spawn(move || {
        while session.strong_count() > 0 {
            let Some(message) = messages.try_receive() else {
                thread::sleep(std::time::Duration::from_micros(20));
                continue;
            };
            let _ = match message {
                Message::Complete { id, status, bytes } => replier.send((id, status, bytes)),
                Message::Move(job) => replier.send((job.id, 0, Vec::new())),
                _ => Ok(()),
            };
        }
    });
    let driver = Driver::Cpu(Box::new(Cpu::default().into()));
    let mut session = Session::open(driver, 0, shared, seed.is_multiple_of(2)).unwrap();
    let mut host =
        Host { random: Rng::with_seed(seed), handles: Vec::new(), addresses: Vec::new() };
    let is_ours = |call: &&Call| call.library == Library::Driver || call.opcode < 0x200;
    let rows: Vec<&Call> =
        calls::all().filter(is_ours).filter(|call| call.name != "OpenLibrary").collect();
    let (mut frame, mut succeeded) = (Frame::default(), 0);
    for id in 16..3000 {
        let call = rows[host.random.usize(..rows.len())];
        if call.name == "Reset" && host.random.u8(..8) != 0 {
            continue;
        }
        let bytes = host.request(call, id.into());
        session.execute(Record { opcode: call.opcode, id, bytes: &bytes }, &mut frame);
        while session.is_waiting() {
            session.poll_waits();
            thread::yield_now();
        }
        let (_, status, reply) = replies.iter().find(|reply| reply.0 == id).unwrap();
        if status != 0 {
            continue;
        }
        succeeded += 1;
        let first = reply.first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
        match call.params.first() {
            Some(&(Param::New(kind) | Param::Part(kind))) => host.handles.push((kind, id.into())),
            _ if call.name == "EndCapture" => host.handles.push((Kind::Graph, first)),
            _ if call.name.starts_with("cuMemAlloc") => host.addresses.push(first),
            _ => {}
        }
    }
    succeeded
}

#[test]
fn no_command_crashes_or_hangs_a_session() {
    let seeds = std::env::var("DXPU_SEEDS").map_or(8, |count| count.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        assert!(survives(seed) > 300, "too few commands got past the checks");
    }
}
