//! The guest's first file system: busybox, this program, and the modules that mount the rest.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dxpu_accel::protocol::DEVICE_ID;
use dxpu_tlp::config::reg::DXPU_VENDOR;

const FOLDER: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;
const LINK: u32 = 0o120_777;

/// What mounting a folder of the host takes, where the kernel has not built it in. No device
/// behind a virtio IOMMU gets its driver before that has.
const EARLY: [&str; 5] = ["virtio_pci", "virtio-iommu", "virtio_console", "9pnet_virtio", "9p"];

/// An archive in the kernel's "newc" format.
struct Cpio<W>(W);

impl<W: Write> Cpio<W> {
    fn add(&mut self, name: &str, mode: u32, data: &[u8]) -> io::Result<()> {
        let name_size = name.len() + 1;
        let fields = [0, mode as usize, 0, 0, 1, 0, data.len(), 0, 0, 0, 0, name_size, 0];
        let header: String = fields.iter().map(|field| format!("{field:08x}")).collect();
        let padding = |length: usize| &[0; 3][..length.wrapping_neg() % 4];
        write!(self.0, "070701{header}{name}\0")?;
        self.0.write_all(padding(110 + name_size))?;
        self.0.write_all(data)?;
        self.0.write_all(padding(data.len()))
    }

    fn copy(&mut self, name: &str, from: &Path) -> Result<()> {
        let data = fs::read(from).with_context(|| format!("cannot read {}", from.display()))?;
        Ok(self.add(name, PROGRAM, &data)?)
    }
}

/// The files of the [`EARLY`] modules in an order that loads, from the text of `modules.dep`.
fn early_modules(dependencies: &str) -> Vec<&str> {
    let mut order = Vec::new();
    for (module, needs) in dependencies.lines().filter_map(|line| line.split_once(':')) {
        let name = module.rsplit('/').next().and_then(|file| file.split('.').next());
        if name.is_some_and(|name| EARLY.contains(&name)) {
            for file in needs.split_whitespace().rev().chain([module]) {
                if !order.contains(&file) {
                    order.push(file);
                }
            }
        }
    }
    order
}

/// A kernel image and, unless all is built in, the folder of its modules.
pub(super) struct Kernel {
    pub(super) image: PathBuf,
    pub(super) release: String,
    pub(super) modules: Option<PathBuf>,
}

impl Kernel {
    /// Opens `image`. Its modules are in `modules`, else beside it as in a package, else installed.
    pub(super) fn open(image: &Path, modules: Option<&Path>) -> Result<Self> {
        let bytes = fs::read(image).with_context(|| format!("cannot read {}", image.display()))?;
        let release = release(&bytes)
            .with_context(|| format!("{} is not an x86 Linux kernel (bzImage)", image.display()))?;
        let has_index = |folder: &Path| folder.join("modules.dep").exists();
        if let Some(folder) = modules {
            ensure!(has_index(folder), "{} has no modules.dep: run depmod", folder.display());
        }
        let package = std::path::absolute(image)?.parent().map(|boot| boot.join(".."));
        let roots = package.into_iter().chain(["/".into()]);
        let mut usual = roots.flat_map(|root| {
            ["usr/lib/modules", "lib/modules"].map(|lib| root.join(lib).join(&release))
        });
        let modules =
            modules.map(Path::to_owned).or_else(|| usual.find(|folder| has_index(folder)));
        Ok(Self { image: image.to_owned(), release, modules })
    }
}

/// The release that a bzImage names in its setup header (the kernel's x86 boot protocol).
fn release(image: &[u8]) -> Option<String> {
    if image.get(0x202..0x206)? != b"HdrS" {
        return None;
    }
    let pointer = u16::from_le_bytes(image.get(0x20e..0x210)?.try_into().ok()?);
    let version = image.get(0x200 + usize::from(pointer)..)?;
    let word = version.split(|&byte| byte == b' ' || byte == 0).next()?;
    String::from_utf8(word.to_vec()).ok().filter(|word| !word.is_empty() && !word.contains('/'))
}

/// Writes the archive for the guest `name` to `path`.
pub(super) fn write(path: &Path, name: &str, busybox: &Path, kernel: &Kernel) -> Result<()> {
    let mut cpio = Cpio(BufWriter::new(File::create(path)?));
    let modules = format!("lib/modules/{}", kernel.release);
    let folders = "bin dev early etc etc/modprobe.d lib lib/modules mnt opt opt/dxpu proc root run sbin share sys tmp usr";
    for folder in folders.split(' ').chain([modules.as_str()]) {
        cpio.add(folder, FOLDER, &[])?;
    }
    for link in ["lib64", "lib/x86_64-linux-gnu", "sbin/modprobe"] {
        cpio.add(link, LINK, format!("/usr/{link}").as_bytes())?;
    }
    cpio.add("init", PROGRAM, include_bytes!("init.sh"))?;
    cpio.add("etc/hostname", PROGRAM, name.as_bytes())?;
    cpio.add("etc/passwd", PROGRAM, b"root:x:0:0::/root:/bin/sh\n")?;
    let accelerator = format!("options vfio-pci ids={DXPU_VENDOR:04x}:{DEVICE_ID:04x}\n");
    cpio.add("etc/modprobe.d/dxpu.conf", PROGRAM, accelerator.as_bytes())?;
    cpio.copy("bin/busybox", busybox)?;
    cpio.copy("opt/dxpu/dxpu", Path::new("/proc/self/exe"))?;
    if let Some(folder) = &kernel.modules {
        let dependencies = fs::read_to_string(folder.join("modules.dep"))?;
        for (number, file) in early_modules(&dependencies).into_iter().enumerate() {
            let base = file.rsplit('/').next().unwrap_or(file);
            cpio.copy(&format!("early/{number:02}-{base}"), &folder.join(file))?;
        }
    }
    cpio.add("TRAILER!!!", 0, &[])?;
    Ok(cpio.0.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_load_after_what_they_need() {
        let dependencies = "kernel/fs/9p/9p.ko.xz: net/9pnet.ko.xz fs/netfs.ko.xz\n\
            kernel/nvme.ko.xz: kernel/nvme-core.ko.xz\n\
            net/9pnet_virtio.ko.xz: net/9pnet.ko.xz fs/netfs.ko.xz\n";
        let order = [
            "fs/netfs.ko.xz",
            "net/9pnet.ko.xz",
            "kernel/fs/9p/9p.ko.xz",
            "net/9pnet_virtio.ko.xz",
        ];
        assert_eq!(early_modules(dependencies), order);
    }

    #[test]
    fn only_a_whole_setup_header_names_a_release() {
        let mut image = vec![0; 0x400];
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x20f] = 1;
        image[0x300..0x30c].copy_from_slice(b"6.12.9 (who)");
        assert_eq!(release(&image).as_deref(), Some("6.12.9"));
        assert!((0..0x301).all(|length| release(&image[..length]).is_none()));
    }
}
