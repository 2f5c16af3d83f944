//! The figures of docs/devices.md: one guest's disks, attached directly and through each back end.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, sched_setaffinity, unshare};
use nix::unistd::Pid;

use crate::common::succeeds;
use crate::devices::{drive, image};
use crate::lab::{Guest, Lab, children};
use crate::real::BoxGuest;
use crate::{drivers, floors};

const SIZE: usize = 8 << 20;
const ROUNDS: usize = 3;

/// The processor time of `pid`, and with `family` of all below it.
fn used(pid: u32, family: bool) -> Duration {
    let own = nix::time::clock_getcpuclockid(Pid::from_raw(pid as i32)).unwrap().now().unwrap();
    let below = children(pid).into_iter().filter(|_| family).map(|child| used(child, true));
    Duration::from(own) + below.sum::<Duration>()
}

/// Runs `work`, and returns the percentage of a core that each of `pids` used meanwhile.
fn busy<T>(pids: [(u32, bool); 4], work: impl FnOnce() -> T) -> (T, [f64; 4]) {
    let all = || pids.map(|(pid, family)| used(pid, family));
    let (start, before) = (Instant::now(), all());
    let (result, after) = (work(), all());
    let share = |at: usize| 100.0 * (after[at] - before[at]).div_duration_f64(start.elapsed());
    (result, std::array::from_fn(share))
}

/// Confines all threads of `pid`, and with `family` all below it, to `cores`.
fn pin((pid, family): (u32, bool), cores: &[usize]) {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core).unwrap());
    for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
        let id = thread.file_name().to_str().unwrap().parse().unwrap();
        // It may have ended.
        let _ = sched_setaffinity(Pid::from_raw(id), &set);
    }
    children(pid).into_iter().filter(|_| family).for_each(|child| pin((child, true), cores));
}

/// The seconds for which a hypervisor has kept this machine's cores waiting.
fn stolen() -> f64 {
    let times = fs::read_to_string("/proc/stat").unwrap();
    times.split_whitespace().nth(8).unwrap().parse::<f64>().unwrap() / 100.0
}

/// Moves this thread, and all that it starts, to a network of its own with a tap for jumbo frames.
fn private_network() -> &'static str {
    unshare(CloneFlags::CLONE_NEWNET).expect("this needs root, or `unshare -r`");
    let script = "ip link set lo up; ip tuntap add cable mode tap
        ip address add 192.0.2.1/24 dev cable; ip link set cable mtu 9000 up";
    succeeds(Command::new("sh").args(["-ec", script]));
    "cable"
}

/// One second of a pattern: MB/s, the mean latency in milliseconds, and the bystander's
/// messages for each request.
fn measure(guest: &Guest<'_>, disk: &str, job: &str) -> [f64; 3] {
    // The mirror sends only bytes that differ, so no two writes may have the same ones.
    let options = format!("{job} --size={SIZE} --refill_buffers --time_based --runtime=1");
    floors::MESSAGES.store(0, Relaxed);
    let result = drivers::fio(guest, disk, &options);
    let side = &result[if job.contains("write") { "write" } else { "read" }];
    let [rate, latency, requests] =
        [&side["bw_bytes"], &side["lat_ns"]["mean"], &side["total_ios"]]
            .map(|it| it.as_f64().unwrap());
    [rate / 1e6, latency / 1e6, floors::MESSAGES.load(Relaxed) as f64 / requests]
}

/// `buffers` is fio's word for its memory. With `exact`, the slow back end and idling are measured too.
fn fio_beside_a_direct_disk(iommu: &str, buffers: &str, exact: bool) {
    let tap = private_network();
    let lab = Lab::new();
    let far = BoxGuest::start(&lab, Some(tap));
    let images = ["mirrored", "exact", "own", "watched"];
    let [mirrored, model, own, watched] = images.map(|name| drive(&image(&lab, name)));
    let models = [
        format!("--device=qemu:nvme,serial=5,drive=disk,mirror-limit=256MiB -drive {mirrored}"),
        format!("--device=qemu:nvme,serial=3,drive=disk -drive {model}"),
    ];
    let models = lab.start_box("models", &[&models[0], &models[1], "--encrypt=off"]);
    let watched = watched.replace("id=disk", "id=watched");
    let bystander = floors::bystander(&lab.pool.dir().join("bystander"), "watched");
    let mut args = vec!["--iommu", iommu, "--", "-drive", &own, "-drive", &watched];
    let devices = [
        "pcie-root-port,id=own,chassis=1",
        "pcie-root-port,id=watched,chassis=2",
        "nvme,serial=2,drive=disk,bus=own",
        "nvme,serial=6,drive=watched,bus=watched,addr=0.0,multifunction=on",
        &bystander,
    ];
    args.extend(devices.iter().flat_map(|device| ["-device", device]));
    let guest = lab.boot("guest", &args);
    // A device joins a virtio IOMMU only when it gets a driver.
    guest.run(&format!(
        "/usr/sbin/modprobe pci-stub ids={:04x}:cafe",
        dxpu_tlp::config::reg::DXPU_VENDOR
    ));
    guest.run("/usr/sbin/modprobe nvme; echo 4 > /proc/sys/vm/nr_hugepages");
    let random = lab.random_file("random", SIZE);
    for name in images.iter().chain(&["disk"]) {
        let file = fs::File::options().write(true).open(lab.pool.dir().join(name));
        file.unwrap().write_all_at(&random, 0).unwrap();
    }

    let (proxy, models) = (guest.process.0.id(), models.0.id());
    let pids = [(guest.qemu, false), (proxy, false), (far.guest.qemu, false), (models, true)];
    println!("[..] is the percentage of a core: guest, host proxy, box's guest, box for qemu");
    let idle = |when| {
        if !exact {
            return;
        }
        std::thread::sleep(Duration::from_secs(2));
        let ((), shares) = busy(pids, || std::thread::sleep(Duration::from_secs(3)));
        println!("idle, {when}: {shares:.1?}");
    };
    idle("nothing lent");
    let mut disks = vec![
        ("direct", drivers::disk_at(&guest, "0000:05:00.0")),
        ("messages", drivers::disk_at(&guest, "0000:06:00.0")),
        ("vfio", drivers::borrow_disk(&guest, "box:1").1),
        ("mirrored", drivers::borrow_disk(&guest, "models:1").1),
    ];
    disks.extend(exact.then(|| ("qemu", drivers::borrow_disk(&guest, "models:2").1)));
    idle("the disks lent");

    // Host and box get half of the cores each, as on two machines. The direct disk keeps them all.
    let allowed = sched_getaffinity(Pid::this()).unwrap();
    let all: Vec<usize> =
        (0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap()).collect();
    let (of_host, of_box) = (&all[..all.len().div_ceil(2)], &all[all.len() / 2..]);
    pids[2..].iter().for_each(|&it| pin(it, of_box));
    [pids[1], (std::process::id(), false)].into_iter().for_each(|it| pin(it, of_host));
    let (start, stolen_before) = (Instant::now(), stolen());
    // Reads come first, while each block of the disks is unlike the others.
    for (pattern, block, depth) in
        [("read", "128k", 4), ("randread", "4k", 1), ("write", "128k", 4)]
    {
        let job = format!("--rw={pattern} --bs={block} --iodepth={depth} --iomem={buffers}");
        let mut results = vec![Vec::new(); disks.len()];
        for round in 0..ROUNDS {
            for (&(name, ref disk), results) in disks.iter().zip(&mut results) {
                pin(pids[0], if name == "direct" { &all } else { of_host });
                if round == 0 || name != "qemu" {
                    results.push(busy(pids, || measure(&guest, disk, &job)));
                }
            }
        }
        for ((name, _), mut results) in disks.iter().zip(results) {
            results.sort_by(|a, b| a.0[0].total_cmp(&b.0[0]));
            let ([rate, latency, messages], shares) = results[results.len() / 2];
            println!("{pattern:8} {name:8}: {rate:6.1} MB/s, mean {latency:.2} ms {shares:.0?}");
            if *name == "messages" {
                assert!(messages >= 2.0, "the bystander does not share the disk's maps");
                println!("                   with {messages:.1} for each request");
            }
        }
    }
    far.guest.run("/usr/sbin/modprobe nvme");
    let own = drivers::disk_at(&far.guest, "0000:04:00.0");
    let relayed = [(); ROUNDS].map(|()| floors::relay(&far.guest, &own));
    println!("the box's guest alone, by TCP, [write, read]: {relayed:.0?} MB/s");
    let share = 100.0 * (stolen() - stolen_before) / start.elapsed().as_secs_f64();
    println!("a hypervisor took {share:.0}% of a core meanwhile");
    for (name, disk) in &disks {
        let size = if *name == "qemu" { 256 << 10 } else { SIZE };
        let job = format!("--rw=write --bs=128k --iodepth=4 --iomem={buffers} --size={size}");
        drivers::fio(&guest, disk, &format!("{job} --verify=crc32c"));
    }
    println!("{:?}", lab.traffic());
    pin((std::process::id(), false), &all);
}

#[test]
#[ignore = "a benchmark"]
fn behind_intels_iommu() {
    fio_beside_a_direct_disk("strict", "malloc", true);
}

#[test]
#[ignore = "a benchmark"]
fn behind_a_virtio_iommu_with_huge_pages() {
    fio_beside_a_direct_disk("virtio", "mmaphuge", false);
}
