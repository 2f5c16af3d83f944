//! QEMU's device models in a box, on stock drivers.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::common::{Daemon, fails, text};
use crate::drivers::{self, NETWORK};
use crate::lab::{Guest, Lab, eventually};

pub(crate) fn image(lab: &Lab, name: &str) -> PathBuf {
    let path = lab.pool.dir().join(name);
    File::create(&path).unwrap().set_len(64 << 20).unwrap();
    path
}

pub(crate) fn drive(image: &Path) -> String {
    format!("id=disk,if=none,format=raw,file={}", text(&image))
}

/// Makes the e1000e's ROM, and returns QEMU's name for the device with it.
pub(crate) fn card(lab: &Lab) -> (String, Vec<u8>) {
    let (path, rom) = (lab.shared("rom"), drivers::rom());
    fs::write(&path, &rom).unwrap();
    (format!("e1000e,netdev=wire,romfile={}", text(&path)), rom)
}

/// A guest that names its kernel and root port itself, and joins the pool with `dxpu vm attach`.
fn own_guest(lab: &Lab) -> (Guest<'_>, Daemon) {
    let root = dxpu_provision::guest().fetch().unwrap();
    let kernel = root.path(format!("boot/vmlinuz-{}", root.kernel_release().unwrap()));
    let port = "pcie-root-port,id=port0,chassis=1,pref64-reserve=256G,mem-reserve=64M";
    let guest = lab.boot("guest", &["--slots=0", "--kernel", text(&kernel), "--", "-device", port]);
    let mut attach = lab.dxpu(&["vm", "attach", guest.name, "--ports=port0", "--qmp"]);
    attach.arg(lab.pool.dir().join("guest/qmp")).env("DXPU_VM_DIR", lab.pool.dir().join("own"));
    let (host, client) = (Daemon::start(&mut attach), lab.pool.client());
    eventually("the guest has joined", || client.host(guest.name).ok());
    (guest, host)
}

#[test]
#[ignore = "boots a guest"]
fn qemu_models_run_under_stock_drivers() {
    let lab = Lab::new();
    let (disk, (card, rom), qmp) = (image(&lab, "disk"), card(&lab), lab.pool.dir().join("screen"));
    let virtio = image(&lab, "virtio");
    let devices = [
        format!("--device=qemu:nvme,serial=1,drive=disk -drive {}", drive(&disk)),
        format!("--device=qemu:{card} -netdev {NETWORK}"),
        format!(
            "--device=qemu:bochs-display,xres=320,yres=200,romfile= -qmp unix:{},server=on,wait=off",
            text(&qmp)
        ),
        format!("--device=qemu:virtio-blk-pci,drive=disk -drive {}", drive(&virtio)),
    ];
    let said = fails(
        1,
        &mut lab.dxpu(&["box", "--dir", text(&lab.shared("")), "--device=qemu:nvme,colour=red"]),
    );
    assert!(said.contains("colour"), "{said}");
    let mut device_box = lab.start_box("box", &devices.each_ref().map(String::as_str));
    let (guest, _host) = own_guest(&lab);

    drivers::nvme(&guest, "box:1", 192 << 10);
    drivers::e1000e(&guest, "box:2", 64 << 10, &rom);
    drivers::display(&guest, "box:3", &qmp);
    drivers::plain_disk(&guest, "box:4", "1af4:1042", "/dev/vda", &virtio);

    let (lent, device) = drivers::borrow_disk(&guest, "box:1");
    drivers::acknowledged_writes_survive(&guest, &device, &disk, || {
        _ = device_box.stop(Signal::SIGKILL)
    });
    guest.until(&format!("! [ -e /sys/bus/pci/devices/{} ]", lent.address));
    guest.assert_healthy();
}

#[test]
#[ignore = "boots a guest"]
fn mirrored_models_run_behind_a_virtio_iommu() {
    let (lab, mirrored) = (Lab::new(), "mirror-limit=256MiB");
    let [disk, sata] = ["disk", "sata"].map(|name| image(&lab, name));
    let devices = [
        format!("--device=qemu:nvme,serial=1,drive=disk,{mirrored} -drive {}", drive(&disk)),
        format!(
            "--device=qemu:ich9-ahci,id=a,{mirrored} -drive {} -device ide-hd,drive=disk,bus=a.0",
            drive(&sata)
        ),
    ];
    let _box = lab.start_box("box", &devices.each_ref().map(String::as_str));
    let guest = lab.boot("guest", &["--iommu=virtio"]);
    drivers::nvme(&guest, "box:1", 2 << 20);
    guest.run("/usr/sbin/modprobe sd_mod");
    drivers::plain_disk(&guest, "box:2", "8086:2922", "/dev/sda", &sata);
    guest.assert_healthy();
}

#[test]
#[ignore = "boots a guest"]
fn a_guest_whose_writes_are_tracked_needs_no_iommu() {
    match dxpu_proxy_host::Watched::spawn(&mut Command::new("true")) {
        Ok((mut child, _)) => assert!(child.wait().unwrap().success()),
        Err(error) => {
            return println!("not run, since this machine cannot track a process: {error}");
        }
    }
    let lab = Lab::new();
    let [from, to] = ["from", "to"].map(|name| image(&lab, name));
    let sent = lab.random_file("sent", 256 << 10);
    File::options().write(true).open(&from).unwrap().write_all(&sent).unwrap();
    let disk = |serial, image| {
        format!(
            "--device=qemu:nvme,serial={serial},drive=disk,mirror-limit=256MiB -drive {}",
            drive(image)
        )
    };
    let _box = lab.start_box(
        "box",
        &[&disk(1, &from), &disk(2, &to), "--device=qemu:edu,mirror-limit=255MiB"],
    );
    let guest = lab.boot("guest", &["--iommu=off", "--memory=256MiB", "--track-writes"]);
    let said = fails(1, &mut lab.dxpu(&["alloc", guest.name, "--gpu", "box:3"]));
    assert!(said.contains("Turn the guest's IOMMU on"), "{said}");

    // The guest itself never touches these bytes: one disk writes them, and the other reads them.
    let [source, target] = ["box:1", "box:2"].map(|gpu| drivers::borrow_disk(&guest, gpu).1);
    guest.run(&format!("dd if={source} of={target} bs=64k count=4 iflag=direct oflag=direct"));
    assert!(fs::read(&to).unwrap().starts_with(&sent), "what the other disk holds");
    drivers::fio(
        &guest,
        &source,
        "--rw=randwrite --bs=12k --size=192k --iodepth=4 --verify=crc32c",
    );
    eventually("the kernel's list was used", || {
        (lab.traffic().host_counters.get("mirror_ledger_reads") > Some(&0)).then_some(())
    });
    guest.assert_healthy();
}
