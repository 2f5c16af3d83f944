//! The QEMU process of a guest.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use dxpu_proxy_host::Watched;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::initramfs::{self, Kernel};
use super::{exec, layout};
use crate::commands::doctor::has_kvm;
use crate::commands::gpubox::ports;
use crate::{Usage, units};

const BOOT_LIMIT: Duration = Duration::from_secs(300);
const END_LIMIT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Iommu {
    /// A device reaches only what its driver has mapped right now
    Strict,
    /// As strict, but it maps contiguous pages at once, and vfio-pci does not work
    Virtio,
    /// No IOMMU: a device reaches all of the guest's memory, and vfio-pci does not work
    Off,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Accel {
    /// Hardware virtualisation
    Kvm,
    /// Software emulation
    Tcg,
}

#[derive(clap::Args)]
pub(super) struct Options {
    /// A kernel image to boot in place of Debian's
    #[arg(long, value_name = "K")]
    kernel: Option<PathBuf>,
    /// The folder of that kernel's modules [default: beside it, or in /lib/modules]
    #[arg(long, value_name = "DIR", requires = "kernel")]
    modules: Option<PathBuf>,
    /// More words for the kernel's command line
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    append: String,
    /// A folder that the guest sees, and may write, as /share
    #[arg(long, value_name = "DIR")]
    share: Option<PathBuf>,
    /// The guest's memory
    #[arg(long, default_value = "1GiB", value_parser = units::size)]
    memory: u64,
    /// The guest's processors
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    cpus: u8,
    /// How many lent devices the guest can hold; with 0 it joins no pool
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(0..=16))]
    slots: u8,
    /// The guest's IOMMU
    #[arg(long, default_value = "strict")]
    iommu: Iommu,
    /// Have the kernel list the pages that the guest writes, for a mirrored device with much memory
    /// mapped. Not with vhost-user, QEMU's own vfio-pci or drives with cache=none
    #[arg(long)]
    track_writes: bool,
    /// How to run the guest [default: kvm where the processor and /dev/kvm allow]
    #[arg(long)]
    accel: Option<Accel>,
    /// Give the guest a network card, on which this machine's loopback is 10.0.2.2
    #[arg(long)]
    network: bool,
    /// UDP ports of this machine's loopback that lead to the guest, for a box in it; implies --network
    #[arg(long, value_parser = ports, value_name = "FIRST-LAST")]
    forward: Option<RangeInclusive<u16>>,
    /// More arguments for QEMU
    #[arg(last = true, value_name = "QEMU_ARGS")]
    qemu: Vec<OsString>,
}

/// A running guest, which ends when this is dropped.
pub(super) struct Machine {
    child: Child,
    pub(super) watched: Option<Watched>,
}

/// `path` as a value in one of QEMU's options, where a comma is written twice.
fn quoted(path: &Path) -> String {
    path.display().to_string().replace(',', ",,")
}

/// The rate of this machine's time-stamp counter, which an emulated guest reads as its own.
#[cfg(target_arch = "x86_64")]
fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 processor has the instruction, and it only reads.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // The quickest of several readings was not interrupted.
    let reading = || {
        let tries = (0..16).map(|_| (ticks(), std::time::Instant::now(), ticks()));
        tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("there are 16")
    };
    let (first, start, _) = reading();
    std::thread::sleep(Duration::from_millis(10));
    let (last, end, _) = reading();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}

/// Zero leaves it to the guest to find out.
#[cfg(not(target_arch = "x86_64"))]
fn tsc_khz() -> u128 {
    0
}

impl Options {
    /// The IDs of the root ports that take lent devices.
    pub(super) fn ports(&self) -> Vec<String> {
        (0..self.slots).map(|slot| format!("dxpu{slot}")).collect()
    }

    fn check(&self) -> Result<()> {
        if self.memory < 256 << 20 {
            return Err(Usage("--memory must be at least 256MiB".into()).into());
        }
        match &self.share {
            Some(share) if !share.is_dir() => {
                Err(Usage(format!("--share: {} is not a folder", share.display())).into())
            }
            _ => Ok(()),
        }
    }

    fn uses_kvm(&self) -> bool {
        self.accel.map_or_else(has_kvm, |accel| accel == Accel::Kvm)
    }

    fn hardware(&self, qemu: &mut Command) {
        // Emulated vector instructions wider than SSE are slower than what they replace.
        let emulated = "Westmere,+rdrand,vendor=GenuineIntel,phys-bits=44";
        let (accel, cpu) = if self.uses_kvm() { ("kvm", "host") } else { ("tcg", emulated) };
        qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-accel", accel, "-cpu", cpu]);
        qemu.args([
            "-machine",
            "q35,kernel-irqchip=split,memory-backend=ram,sata=off,smbus=off,i8042=off",
        ]);
        qemu.args(["-smp", &self.cpus.to_string()]);
        // The host proxy does a device's DMA through this shared file.
        let memory = format!("memory-backend-memfd,id=ram,size={}M,share=on", self.memory >> 20);
        qemu.args(["-object", &memory]);
        qemu.args(match self.iommu {
            Iommu::Strict => &["-device", "intel-iommu,intremap=on,caching-mode=on,aw-bits=39"][..],
            // With a bypass, a new device would first get all of the memory.
            Iommu::Virtio => &["-device", "virtio-iommu-pci,aw-bits=39,boot-bypass=off"],
            Iommu::Off => &[],
        });
        for (slot, port) in self.ports().iter().enumerate() {
            // Twice the largest BAR leaves room for a device's others. I/O space is scarce.
            let io = if slot < 8 { "4K" } else { "0" };
            let windows = format!("pref64-reserve=256G,mem-reserve=64M,io-reserve={io}");
            qemu.args([
                "-device",
                &format!("pcie-root-port,id={port},chassis={},{windows}", 100 + slot),
            ]);
        }
        if self.network || self.forward.is_some() {
            let forwards = self
                .forward
                .clone()
                .into_iter()
                .flatten()
                .map(|port| format!(",hostfwd=udp:127.0.0.1:{port}-:{port}"));
            qemu.args([
                "-netdev",
                &format!("user,id=net,ipv6=off{}", forwards.collect::<String>()),
            ]);
            qemu.args(["-device", "virtio-net-pci,netdev=net,romfile="]);
        }
    }

    fn command_line(&self) -> String {
        let iommu = if self.iommu == Iommu::Off { "" } else { "intel_iommu=on iommu.strict=1" };
        let mut line = format!("console=ttyS0 quiet panic=-1 no_timer_check tsc=reliable {iommu}");
        if !self.uses_kvm() {
            // On a busy machine the kernel's own calibration can be out by a factor of two. An
            // emulator does not speculate, and page-table isolation empties its TLB at each call.
            line += &format!(" tsc_early_khz={} mitigations=off", tsc_khz());
        }
        format!("{line} {}", self.append)
    }
}

impl Machine {
    /// Boots the guest `name`, whose sockets and logs go in `folder`, and waits until it is up.
    pub(super) fn boot(name: &str, folder: &Path, options: &Options) -> Result<Self> {
        options.check()?;
        let own_kernel =
            options.kernel.as_ref().map(|image| Kernel::open(image, options.modules.as_deref()));
        let own_kernel = own_kernel.transpose()?;
        let root = dxpu_provision::guest().fetch()?;
        let kernel = match own_kernel {
            Some(kernel) => kernel,
            None => {
                let release = root.kernel_release().context("the cache has no kernel")?;
                Kernel::open(&root.path(format!("boot/vmlinuz-{release}")), None)?
            }
        };
        let archive = folder.join("initramfs");
        initramfs::write(&archive, name, &root.path("usr/bin/busybox"), &kernel)?;

        let mut qemu = dxpu_provision::qemu()?;
        options.hardware(&mut qemu);
        qemu.arg("-kernel").arg(&kernel.image).arg("-initrd").arg(&archive);
        qemu.args(["-append", &options.command_line()]);
        let shares = [
            ("debian", Some(root.path("usr")), "on"),
            ("modules", kernel.modules, "on"),
            ("share", options.share.clone(), "off"),
        ];
        for (tag, path, readonly) in shares {
            let Some(path) = path.as_deref().map(quoted) else { continue };
            let how = "security_model=none,multidevs=remap";
            qemu.args([
                "-virtfs",
                &format!("local,path={path},mount_tag={tag},readonly={readonly},{how}"),
            ]);
        }
        qemu.args([
            "-qmp",
            &format!("unix:{},server=on,wait=off", quoted(&folder.join(layout::QMP))),
        ]);

        let log = folder.join(layout::CONSOLE);
        let console = if std::io::stdin().is_terminal() {
            "stdio,signal=off"
        } else {
            qemu.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
            "null"
        };
        qemu.args(["-chardev", &format!("{console},id=console,logfile={}", quoted(&log))]);
        qemu.args(["-serial", "chardev:console"]);

        let (port, theirs) = UnixStream::pair()?;
        qemu.args(["-chardev", &format!("socket,id=agent,fd={}", theirs.as_raw_fd())]);
        qemu.args(["-device", "virtio-serial-pci,max_ports=2"]);
        qemu.args(["-device", &format!("virtserialport,chardev=agent,name={}", exec::PORT)]);
        qemu.args(&options.qemu);
        let listener = UnixListener::bind(folder.join(layout::EXEC))
            .with_context(|| format!("cannot make a socket in {}", folder.display()))?;
        // SAFETY: the closure makes only system calls, which are safe between fork and exec.
        unsafe {
            qemu.pre_exec(move || {
                fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;
                SigSet::empty().thread_set_mask()?;
                Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)
            });
        }
        let machine = if options.track_writes {
            Watched::spawn(&mut qemu).map(|(child, watched)| Self { child, watched: Some(watched) })
        } else {
            qemu.spawn().map(|child| Self { child, watched: None })
        };
        let machine = machine.context("cannot start QEMU")?;
        drop(qemu);

        port.set_read_timeout(Some(BOOT_LIMIT))?;
        let booted = exec::relay(port, listener);
        std::fs::remove_file(&archive)?;
        booted.map_err(|_| {
            let console =
                String::from_utf8_lossy(&std::fs::read(&log).unwrap_or_default()).into_owned();
            let lines: Vec<&str> = console.lines().collect();
            let last = lines[lines.len().saturating_sub(12)..].join("\n");
            anyhow!("the guest did not come up\n{last}")
        })?;
        Ok(machine)
    }

    /// QEMU's process.
    pub(super) fn pid(&self) -> u32 {
        self.child.id()
    }

    fn has_ended(&self, flags: WaitPidFlag) -> bool {
        let qemu = Id::Pid(Pid::from_raw(self.child.id() as i32));
        !matches!(
            waitid(qemu, flags | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT),
            Ok(WaitStatus::StillAlive) | Err(Errno::EINTR)
        )
    }

    pub(super) fn is_running(&self) -> bool {
        !self.has_ended(WaitPidFlag::WNOHANG)
    }

    /// Waits until QEMU has ended, and keeps its process ID from being used again.
    pub(super) fn wait_unreaped(&self) {
        while !self.has_ended(WaitPidFlag::empty()) {}
    }

    /// Waits until the guest powers off.
    pub(super) fn wait(&mut self) -> Result<()> {
        let status = self.child.wait()?;
        anyhow::ensure!(status.success(), "QEMU ended with {status}");
        Ok(())
    }
}

/// Ends our child `qemu`: by the signal on which it puts the terminal back, or by force if it hangs.
pub(super) fn end(qemu: u32) {
    let qemu = Pid::from_raw(qemu as i32);
    let _ = kill(qemu, Signal::SIGTERM);
    std::thread::spawn(move || {
        std::thread::sleep(END_LIMIT);
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::WNOHANG;
        if waitid(Id::Pid(qemu), flags) == Ok(WaitStatus::StillAlive) {
            let _ = kill(qemu, Signal::SIGKILL);
        }
    });
}

impl Drop for Machine {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            end(self.child.id());
            let _ = self.child.wait();
        }
    }
}
