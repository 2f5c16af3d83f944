//! A QEMU with one device model and no guest.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

use super::ram::{self, Ram};

/// The model's device number on bus 0, and the catcher's.
pub(super) const MODEL: u64 = 3;
pub(super) const CATCHER: u64 = 4;
const HALT: u8 = 0xf4;
const GRACE: Duration = Duration::from_secs(3);

pub(super) struct Process {
    child: Child,
    /// What QEMU printed. The file has no name, so nothing is left behind whoever is killed.
    log: File,
    /// How much of that has been searched.
    searched: u64,
}

/// The `-device` option for the model. Left to itself, virtio goes round the IOMMU.
fn placed(device: &str) -> String {
    let more = match device.split(',').next().filter(|model| model.starts_with("virtio-")) {
        Some(model) if model.ends_with("-transitional") => ",iommu_platform=on",
        Some(_) => ",iommu_platform=on,disable-legacy=on",
        None => "",
    };
    format!("{device},addr={MODEL}{more}")
}

impl Process {
    /// Starts QEMU, and returns it with its qtest socket and the catcher's.
    pub(super) fn start(
        device: &str,
        arguments: &[String],
        mirror: Option<&Ram>,
    ) -> io::Result<(Self, UnixStream, UnixStream)> {
        let mut qemu = dxpu_provision::qemu().map_err(io::Error::other)?;
        let folder = tempfile::Builder::new().prefix("dxpu-qemu").tempdir()?;
        let (socket, log) = (folder.path().join("dma"), tempfile::tempfile()?);
        let listener = UnixListener::bind(&socket)?;
        // The processor halts at once, but the machine's timers run.
        let mut firmware = tempfile::tempfile()?;
        io::Write::write_all(&mut firmware, &[HALT; 64 << 10])?;
        let (qtest, theirs) = UnixStream::pair()?;
        let catcher = serde_json::json!({
            "driver": "vfio-user-pci", "addr": CATCHER.to_string(), "rombar": 0, "x-msg-timeout": 60_000,
            "socket": {"type": "unix", "path": socket},
        });
        qemu.args([
            "-nodefaults",
            "-display",
            "none",
            "-accel",
            "tcg,tb-size=1",
            "-cpu",
            "qemu64,phys-bits=40",
        ]);
        let memory = mirror.map(|ram| ram.file.try_clone()).transpose()?;
        if let Some(file) = &memory {
            let (size, fd) = (file.metadata()?.len(), file.as_raw_fd());
            qemu.args(["-object", &format!("memory-backend-file,id=dxpu-ram,size={size},share=on,mem-path=/proc/self/fd/{fd}")]);
            qemu.args([
                "-machine",
                &format!("memory-backend=dxpu-ram,max-ram-below-4g={}", ram::LOW),
            ]);
        } else {
            qemu.args(["-m", &format!("{}M", ram::LOW >> 20)]);
        }
        qemu.args(["-machine", "q35,sata=off,smbus=off,i8042=off,pit=off,hpet=off"]);
        qemu.args(["-bios", &format!("/proc/self/fd/{}", firmware.as_raw_fd())]);
        qemu.args(["-chardev", &format!("socket,id=qtest,fd={}", theirs.as_raw_fd())]);
        qemu.args(["-qtest", "chardev:qtest", "-qtest-log", "/dev/null"]);
        qemu.args(["-device", "intel-iommu,intremap=off,caching-mode=on,aw-bits=48"]);
        qemu.args(["-d", "invalid_mem"]);
        // A model that maps a buffer gets a copy of it, and by default only one of 4 KiB.
        qemu.args(["-global", "pci-device.x-max-bounce-buffer-size=256M"]);
        qemu.args(["-device", &placed(device), "-device", &catcher.to_string()]);
        qemu.args(arguments)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            .process_group(0);
        // SAFETY: the closure makes only system calls, which are safe between fork and exec.
        unsafe {
            qemu.pre_exec(move || {
                let memory = memory.as_ref().map(File::as_fd);
                for inherited in [theirs.as_fd(), firmware.as_fd()].into_iter().chain(memory) {
                    fcntl(inherited, FcntlArg::F_SETFD(FdFlag::empty()))?;
                }
                SigSet::empty().thread_set_mask()?;
                Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)
            });
        }
        let mut process = Self { child: qemu.spawn()?, log, searched: 0 };
        drop(qemu);
        // If QEMU refuses its command line, the qtest socket closes.
        let mut either =
            [listener.as_fd(), qtest.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut either, 60_000u16)?;
        if either[0].any() != Some(true) {
            return Err(process.explain(io::Error::other("QEMU did not start")));
        }
        Ok((process, qtest, listener.accept()?.0))
    }

    /// Fails once QEMU has kept a DMA from the catcher. Some models may reach nothing but RAM.
    pub(super) fn check_dma(&mut self) -> io::Result<()> {
        let mut said = vec![0; (self.log.metadata()?.len() - self.searched) as usize];
        self.log.read_exact_at(&mut said, self.searched)?;
        self.searched += said.len() as u64;
        if String::from_utf8_lossy(&said).contains("access to non-RAM device") {
            return Err(io::Error::other(
                "QEMU lets this model's DMA reach only RAM: try it with ,mirror-limit=256MiB",
            ));
        }
        Ok(())
    }

    /// Ends QEMU, and adds its last words to `error`.
    pub(super) fn explain(&mut self, error: io::Error) -> io::Error {
        self.end();
        let said = fs::read(format!("/proc/self/fd/{}", self.log.as_raw_fd())).unwrap_or_default();
        let said = String::from_utf8_lossy(&said[said.len().saturating_sub(1000)..]);
        io::Error::other(format!("{error}: {}", said.trim()))
    }

    /// Lets QEMU write its disks out first.
    fn end(&mut self) {
        let start = Instant::now();
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill(Pid::from_raw(self.child.id() as i32), Signal::SIGTERM);
        }
        while matches!(self.child.try_wait(), Ok(None)) {
            if start.elapsed() > GRACE {
                let _ = self.child.kill();
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}
