//! Devices behind the kernel's VFIO, in a box that is a second guest, on stock drivers.

use std::net::UdpSocket;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::common::{Daemon, fails};
use crate::devices::{card, drive, image};
use crate::drivers::{self, NETWORK};
use crate::edu;
use crate::lab::{Guest, Lab, eventually, twenty_leak_nothing};

const ADDRESSES: &str = "0000:01:00.0 0000:02:00.0 0000:03:00.0";
const DISK: &str = "box:1";
/// A shell's word for the process of the box.
const BOX: &str = "$(cat /run/box.pid)";

/// A box in a guest of its own, with an NVMe disk, an e1000e and an edu behind VFIO.
pub(crate) struct BoxGuest<'a> {
    daemon: Option<Daemon>,
    pub(crate) guest: Guest<'a>,
    /// The box's flags that say where its paths listen.
    listen: String,
    disk: PathBuf,
    rom: Vec<u8>,
}

/// Three UDP ports in a row that are free now.
fn free_ports() -> String {
    let free = |port| UdpSocket::bind(("127.0.0.1", port)).is_ok();
    let first = std::iter::repeat_with(|| fastrand::u16(20_000..30_000))
        .find(|&first| (first..first + 3).all(free))
        .unwrap();
    format!("{first}-{}", first + 2)
}

/// Hands the devices to vfio-pci, with nothing but the doctor's own remedies.
fn follow_the_doctor(guest: &Guest<'_>) {
    let findings: Vec<serde_json::Value> =
        serde_json::from_str(&guest.run(&format!("! dxpu doctor --json {ADDRESSES}"))).unwrap();
    let remedies: Vec<_> = findings
        .iter()
        .filter(|it| it["ok"] == false && it["check"].as_str().unwrap().starts_with("0000"))
        .map(|it| it["remedy"].as_str().unwrap().strip_prefix("sudo ").unwrap())
        .collect();
    guest.run(&format!("{}; dxpu doctor {ADDRESSES}", remedies.join(";")));
}

impl<'a> BoxGuest<'a> {
    /// Its paths run through QEMU's user network, or else over `tap`, which is at 192.0.2.1.
    /// With a tap it also has a disk of its own, at 04:00.0.
    pub(crate) fn start(lab: &'a Lab, tap: Option<&str>) -> Self {
        let (disk, (card, rom), ports) = (image(lab, "disk"), card(lab), free_ports());
        let mut args =
            ["--slots=0", "--forward", &ports, "--", "-drive", &drive(&disk), "-netdev", NETWORK]
                .map(String::from)
                .to_vec();
        if let Some(tap) = tap {
            args.extend([
                "-netdev".into(),
                format!("tap,id=cable,ifname={tap},script=,downscript="),
            ]);
            args.extend(["-device".into(), "virtio-net-pci,netdev=cable,romfile=".into()]);
        }
        for (port, device) in
            (1..).zip(["nvme,serial=1,drive=disk", &card, "edu,addr=0.0,multifunction=on"])
        {
            args.extend(["-device".into(), format!("pcie-root-port,id=port{port},chassis={port}")]);
            args.extend(["-device".into(), format!("{device},bus=port{port}")]);
        }
        if tap.is_some() {
            let own = drive(&image(lab, "relayed")).replace("id=disk", "id=own");
            let (port, disk) =
                ("pcie-root-port,id=own,chassis=4", "nvme,serial=4,drive=own,bus=own");
            args.extend(["-drive", &own, "-device", port, "-device", disk].map(String::from));
        }
        // Like a GPU's audio, this leaves edu no reset but that of its whole bus.
        args.extend(["-device".into(), "edu,addr=0.1,bus=port3".into()]);
        let guest = lab.boot("box-guest", &args.iter().map(String::as_str).collect::<Vec<_>>());
        follow_the_doctor(&guest);
        let listen = if tap.is_some() {
            guest.run("ip address add 192.0.2.2/24 dev eth1; ip link set eth1 mtu 9000 up");
            "--listen=192.0.2.2".to_owned()
        } else {
            format!("--listen=10.0.2.15 --advertise=127.0.0.1 --data-ports={ports}")
        };
        let mut this = Self { daemon: None, guest, listen, disk, rom };
        this.start_box();
        this
    }

    fn start_box(&mut self) {
        let Self { guest, listen, .. } = self;
        let [(_, url), (_, token)] = &guest.lab.pool.env;
        let port = url.rsplit(':').next().unwrap();
        let devices = ADDRESSES.replace("0000", "--device=vfio:0000");
        let script = format!(
            "echo $$ > /run/box.pid; exec dxpu box --name=box --manager=https://10.0.2.2:{port} \
             --token={token} {listen} --encrypt=off {devices}"
        );
        let daemon = Daemon::start(&mut guest.lab.dxpu(&["vm", "exec", guest.name, &script]));
        guest.lab.await_box("box", self.daemon.insert(daemon));
    }

    /// The box's descriptors, threads and mappings of VFIO, and the processes that have a device open.
    fn resources(&self) -> Vec<usize> {
        let counts = self.guest.run(&format!(
            "cd /proc/{BOX}; ls fd | wc -l; ls task | wc -l; grep vfio maps | wc -l
             ls -l /proc/[0-9]*/fd 2>/dev/null | grep vfio | wc -l"
        ));
        counts.lines().map(|count| count.parse().unwrap()).collect()
    }
}

fn what_cannot_be_lent_is_refused(guest: &Guest<'_>) {
    let [virtio, bridge] = ["virtio-pci", "pcieport"]
        .map(|driver| format!("$(ls /sys/bus/pci/drivers/{driver} | grep -m 1 ^0000)"));
    let said = guest.run(&format!("! dxpu doctor {virtio} {bridge} 2>&1"));
    assert!(said.contains("a virtio device") && said.contains("is a bridge"), "{said}");
    let said = guest.run("! dxpu box --device vfio:03:00.0 --device vfio:03:00.1 2>&1");
    assert!(said.contains("one IOMMU group"), "{said}");
}

fn a_killed_box_loses_no_write(far: &mut BoxGuest<'_>, guest: &Guest<'_>) {
    let (lent, device) = drivers::borrow_disk(guest, DISK);
    let end = || drop(far.guest.run(&format!("kill -KILL {BOX}")));
    drivers::acknowledged_writes_survive(guest, &device, &far.disk, end);
    guest.give_back(&lent);
    far.start_box();
    let client = guest.lab.pool.client();
    eventually("the disk can be lent again", || {
        let request = dxpu_api::pool::Request {
            host: guest.name.into(),
            gpus: vec![DISK.into()],
            ..Default::default()
        };
        client.plan(&request).ok()
    });
}

fn a_killed_host_loses_no_write(far: &BoxGuest<'_>, mut guest: Guest<'_>) {
    let (lent, device) = drivers::borrow_disk(&guest, DISK);
    let end = || kill(Pid::from_raw(guest.qemu as i32), Signal::SIGKILL).unwrap();
    drivers::acknowledged_writes_survive(&guest, &device, &far.disk, end);
    guest.process.0.wait().unwrap();
    assert!(!guest.lab.pool.dir().join(guest.name).join("exec").exists(), "its socket is left");
    guest.lab.pool.client().force_free(&lent.id).unwrap();
}

#[test]
#[ignore = "boots three guests"]
fn real_devices_run_through_vfio_and_the_mirror() {
    let lab = Lab::new();
    let mut far = BoxGuest::start(&lab, None);
    what_cannot_be_lent_is_refused(&far.guest);
    let guest = lab.boot("guest", &[]);

    drivers::nvme(&guest, DISK, 768 << 10);
    drivers::e1000e(&guest, "box:2", 128 << 10, &far.rom);
    edu::run(&guest, "box:3");
    let round = || guest.give_back(&drivers::borrow_disk(&guest, DISK).0);
    twenty_leak_nothing(&guest, || far.resources(), round);

    let (lent, device) = drivers::borrow_disk(&guest, DISK);
    drivers::acknowledged_writes_survive(&guest, &device, &far.disk, || guest.give_back(&lent));
    a_killed_box_loses_no_write(&mut far, &guest);
    guest.assert_healthy();
    a_killed_host_loses_no_write(&far, guest);

    let guest = lab.boot("plain", &["--iommu", "off"]);
    let said = fails(1, &mut lab.dxpu(&["alloc", guest.name, "--gpu", DISK]));
    assert!(said.contains("Turn the guest's IOMMU on"), "{said}");
    guest.assert_healthy();
    // Its kernel logs each DMA that the IOMMU refused, and there must have been none.
    far.guest.assert_healthy();
}
