//! What the figures' set-up allows, with no dxpu in the way.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use dxpu_tlp::config::{ConfigSpace, Identity, reg};
use dxpu_vfio_user::{Connection, Error, Reply, Request, vfio};

use crate::lab::Guest;

/// How many maps and unmaps bystanders have answered.
pub(crate) static MESSAGES: AtomicU64 = AtomicU64::new(0);

/// Starts a vfio-user device that does nothing but answer, and returns QEMU's `-device` for it. As
/// function 1 on `bus` it shares the maps of function 0, which then pays for QEMU's messages alone.
pub(crate) fn bystander(socket: &Path, bus: &str) -> String {
    let listener = UnixListener::bind(socket).unwrap();
    thread::spawn(move || answer(Connection::new(listener.accept().unwrap().0).unwrap()));
    let socket = serde_json::json!({"type": "unix", "path": socket});
    serde_json::json!({"driver": "vfio-user-pci", "bus": bus, "addr": "0.1", "rombar": 0, "socket": socket})
        .to_string()
}

fn answer(mut qemu: Connection) -> Result<(), Error> {
    let identity =
        Identity { vendor: reg::DXPU_VENDOR, device: 0xcafe, class: 0xff_00_00, revision: 0 };
    let mut config = ConfigSpace::endpoint(identity);
    config.define(reg::STATUS, 2, 0, 0);
    let config: Vec<u8> = (0..256).map(|at| config.get(at, 1) as u8).collect();
    while let Some(message) = qemu.receive(Duration::from_secs(3600))? {
        let reply = match message.request()? {
            Request::Version { .. } => {
                Reply::Version { major: 0, minor: 0, json: br#"{"capabilities":{}}"# }
            }
            Request::DeviceInfo => Reply::DeviceInfo {
                flags: vfio::DEVICE_PCI,
                regions: vfio::REGIONS,
                irqs: vfio::IRQ_INDEXES,
            },
            Request::RegionInfo { index: vfio::CONFIG_REGION } => {
                Reply::RegionInfo { flags: vfio::READ | vfio::WRITE, size: 256 }
            }
            Request::RegionInfo { .. } => Reply::RegionInfo { flags: 0, size: 0 },
            Request::IrqInfo { .. } => Reply::IrqInfo { flags: 0, count: 0 },
            Request::RegionRead { offset, count, .. } => {
                Reply::Data(&config[offset as usize..][..count as usize])
            }
            Request::DmaMap { .. } | Request::DmaUnmap { .. } => {
                MESSAGES.fetch_add(1, Relaxed);
                Reply::Done
            }
            _ => Reply::Done,
        };
        qemu.answer(&message, Ok(reply))?;
    }
    Ok(())
}

/// The MB/s at which `guest` writes a TCP stream from 192.0.2.1 to `disk` with `dd`, and reads it back.
pub(crate) fn relay(guest: &Guest<'_>, disk: &str) -> [f64; 2] {
    let mut sent = vec![0; 64 << 20];
    fastrand::fill(&mut sent);
    let listener = TcpListener::bind("192.0.2.1:0").unwrap();
    let dd = format!("nc 192.0.2.1 {} -e dd bs=128k", listener.local_addr().unwrap().port());
    let script =
        format!("{dd} of={disk} iflag=fullblock oflag=direct; {dd} if={disk} iflag=direct");
    let mut back = vec![1; sent.len()];
    let mut command = guest.command(&script);
    let rates = thread::scope(|scope| {
        scope.spawn(|| assert!(command.output().unwrap().status.success()));
        [true, false].map(|write| {
            let (mut stream, start) = (listener.accept().unwrap().0, Instant::now());
            if write {
                stream.write_all(&sent).unwrap();
                stream.shutdown(std::net::Shutdown::Write).unwrap();
                stream.read_to_end(&mut Vec::new()).unwrap();
            } else {
                stream.read_exact(&mut back).unwrap();
            }
            sent.len() as f64 / start.elapsed().as_secs_f64() / 1e6
        })
    });
    assert!(back == sent);
    rates
}
