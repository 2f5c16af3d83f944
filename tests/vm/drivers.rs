//! What each stock driver must manage, whichever back end has its device.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::{fs, thread};

use dxpu_proxy_host::vm::qmp::Qmp;
use serde_json::{Value, json};

use crate::common::Daemon;
use crate::lab::{Guest, Lent, eventually};

pub(crate) const NVME: &str = "1b36:0010";
/// The network behind the e1000e, on which this machine's loopback is 10.0.3.2.
pub(crate) const NETWORK: &str = "user,id=wire,net=10.0.3.0/24,ipv6=off";

/// Lends the guest an NVMe controller, and returns its namespace's device too.
pub(crate) fn borrow_disk(guest: &Guest<'_>, gpu: &str) -> (Lent, String) {
    let lent = guest.borrow(gpu, NVME);
    let disk = disk_at(guest, &lent.address);
    (lent, disk)
}

pub(crate) fn disk_at(guest: &Guest<'_>, address: &str) -> String {
    // Quoted, or a pattern that matches nothing yet would find another disk in /dev.
    guest.until(&format!("ls \"/dev/$(basename /sys/bus/pci/devices/{address}/nvme/*/nvme*n1)\""))
}

/// Runs one fio job, and returns its results.
pub(crate) fn fio(guest: &Guest<'_>, disk: &str, options: &str) -> Value {
    let common = "--name=job --direct=1 --ioengine=libaio --thread --output-format=json --verify_state_save=0";
    let mut result: Value =
        serde_json::from_str(&guest.run(&format!("fio {common} --filename={disk} {options}")))
            .unwrap();
    assert_eq!(result["jobs"][0]["error"], 0);
    result["jobs"][0].take()
}

/// A file system outlasts its allocation, and fio verifies at depth. Each of those moves about `size` bytes.
pub(crate) fn nvme(guest: &Guest<'_>, gpu: &str, size: usize) {
    let sizes = [1, 4097, size / 3, size / 2];
    let files = sizes.map(|size| (size, guest.lab.random_file(&format!("file{size}"), size)));
    let (lent, disk) = borrow_disk(guest, gpu);
    guest.run(&format!(
        "/usr/sbin/mke2fs -qF -t ext4 -O ^has_journal,^resize_inode -b 4096 -N 32 -E nodiscard {disk} 16M
         mount -t ext4 {disk} /mnt; mv /share/file* /mnt; umount /mnt"
    ));
    guest.give_back(&lent);

    let (lent, disk) = borrow_disk(guest, gpu);
    guest.run(&format!("mount -t ext4 -o ro {disk} /mnt; cp /mnt/file* /share; umount /mnt"));
    for (size, bytes) in files {
        let file = guest.lab.shared(&format!("file{size}"));
        assert!(fs::read(&file).unwrap() == bytes, "the file of {size} bytes");
        fs::remove_file(file).unwrap();
    }
    let job = fio(
        guest,
        &disk,
        &format!(
            "--rw=randwrite --bsrange=512-12k --size={size} --iodepth=16 --verify=crc32c --verify_fatal=1"
        ),
    );
    assert!(
        job["read"]["io_bytes"].as_u64().unwrap() >= size as u64 / 2
            && job["iodepth_level"]["16"].as_f64() > Some(0.0),
        "{job}"
    );
    assert_eq!(guest.run("dmesg | grep 'nvme.*timeout' || true"), "", "an interrupt was lost");
    guest.give_back(&lent);
}

/// Writes random bytes in several requests of several pages, and reads them back.
pub(crate) fn plain_disk(guest: &Guest<'_>, gpu: &str, ids: &str, disk: &str, image: &Path) {
    let sent = guest.lab.random_file("sent", 32 << 10);
    let lent = guest.borrow(gpu, ids);
    guest.until(&format!("[ -b {disk} ]"));
    guest.run(&format!(
        "dd if=/share/sent of={disk} bs=16k oflag=direct
         dd if={disk} of=/share/back bs=8k count=4 iflag=direct"
    ));
    assert!(fs::read(image).unwrap().starts_with(&sent), "what the disk holds");
    assert!(fs::read(guest.lab.shared("back")).unwrap() == sent, "what came back");
    guest.give_back(&lent);
}

/// Writes block after block until `end` takes the disk away. Every block whose write was
/// acknowledged must then be in `image`.
pub(crate) fn acknowledged_writes_survive(
    guest: &Guest<'_>,
    disk: &str,
    image: &Path,
    end: impl FnOnce(),
) {
    const BLOCK: usize = 8192;
    let data = guest.lab.random_file("blocks", 2000 * BLOCK);
    let script = format!(
        "for n in $(seq 0 1999); do
           dd if=/share/blocks of={disk} bs={BLOCK} count=1 skip=$n seek=$n oflag=direct conv=notrunc 2>/dev/null || exit 0
           [ -b {disk} ] || {{ rm -f {disk}; exit 0; }}
           echo >> /share/acknowledged
         done; exit 1"
    );
    let log = guest.lab.shared("acknowledged");
    let count = || fs::metadata(&log).map_or(0, |facts| facts.len() as usize);
    let mut writer = Daemon::start(&mut guest.command(&script));
    eventually("some blocks are written", || (count() >= 8).then_some(()));
    end();
    let ended = writer.0.wait().unwrap();
    let guest_died = || !guest.command("true").output().unwrap().status.success();
    assert!(ended.success() || guest_died(), "the writer hung, or never noticed");
    let written = count() * BLOCK;
    assert!(
        fs::read(image).unwrap()[..written] == data[..written],
        "{} blocks were acknowledged",
        count()
    );
    fs::remove_file(log).unwrap();
}

/// Pings, has `size` random bytes echoed by a peer, and reads the expansion ROM.
pub(crate) fn e1000e(guest: &Guest<'_>, gpu: &str, size: usize, rom: &[u8]) {
    let sent = guest.lab.random_file("sent", size);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let peer = thread::spawn(move || {
        let (mut stream, mut bytes) = (listener.accept().unwrap().0, vec![0; size]);
        stream.read_exact(&mut bytes).unwrap();
        stream.write_all(&bytes).unwrap();
        bytes
    });
    let lent = guest.borrow(gpu, "8086:10d3");
    let device = format!("/sys/bus/pci/devices/{}", lent.address);
    let card = guest.until(&format!("ls {device}/net | grep ."));
    guest.run(&format!("ip address add 10.0.3.15/24 dev {card}; ip link set {card} up"));
    guest.until(&format!("grep -q up /sys/class/net/{card}/operstate"));
    guest.until("ping -c 1 -W 10 10.0.3.2 >/dev/null");
    // With several in one run, ping takes a late answer for a lost one.
    guest.run("for n in 1 2 3 4 5; do ping -c 1 -W 60 -s 1400 10.0.3.2; done");
    guest.run(&format!("nc 10.0.3.2 {port} < /share/sent > /tmp/back; cp /tmp/back /share"));
    assert!(peer.join().unwrap() == sent, "what the peer received");
    assert!(fs::read(guest.lab.shared("back")).unwrap() == sent, "what came back");
    guest.run(&format!("echo 1 > {device}/rom; cat {device}/rom > /share/rom-read"));
    assert!(fs::read(guest.lab.shared("rom-read")).unwrap() == rom, "the ROM");
    guest.give_back(&lent);
}

/// An expansion ROM with random contents, which Linux takes for one image of 2 KiB.
pub(crate) fn rom() -> Vec<u8> {
    let mut rom = vec![0; 2048];
    fastrand::fill(&mut rom[0x40..]);
    rom[..3].copy_from_slice(&[0x55, 0xaa, 4]);
    rom[0x18] = 0x20;
    rom[0x20..0x28].copy_from_slice(b"PCIR\x86\x80\xd3\x10");
    (rom[0x2a], rom[0x30], rom[0x35]) = (0x18, 4, 0x80);
    rom
}

/// Draws on the frame buffer, and finds the same pixels on the screen of the box's QEMU.
pub(crate) fn display(guest: &Guest<'_>, gpu: &str, qmp: &Path) {
    const WIDTH: usize = 320;
    const ROWS: usize = 16;
    let pattern = guest.lab.random_file("pattern", 4 * WIDTH * ROWS);
    let lent = guest.borrow(gpu, "1234:1111");
    guest.until("ls /dev/fb0");
    assert_eq!(guest.run("cat /sys/class/graphics/fb0/stride"), (4 * WIDTH).to_string());
    guest.run("echo 0 > /sys/class/graphics/fbcon/cursor_blink; cat /share/pattern > /dev/fb0");
    let expected: Vec<u8> =
        pattern.chunks(4).flat_map(|pixel| [pixel[2], pixel[1], pixel[0]]).collect();
    let shot = guest.lab.shared("screen.ppm");
    eventually("the screen has the pattern", || {
        Qmp::connect(qmp).unwrap().execute("screendump", json!({"filename": shot})).unwrap();
        let image = fs::read(&shot).unwrap();
        image.splitn(4, |&byte| byte == b'\n').nth(3)?.starts_with(&expected).then_some(())
    });
    guest.give_back(&lent);
}
