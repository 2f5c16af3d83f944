//! The back ends for other people's devices, and the text that names one.

mod own;
mod qemu;
mod vfio;
mod vfio_user;

use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::str::FromStr;

use dxpu_tlp::Function;
use dxpu_vfio::{Address, System};

pub use self::own::lend;
pub use self::vfio::{check_kind, check_locked_memory};
use crate::device::{Device, Slot};
use crate::raw::RawDevice;

/// The most memory that a host may map for a mirrored device, unless its `mirror-limit` says more.
/// Each doorbell compares that much.
pub const MIRROR_LIMIT: u64 = 256 << 20;

/// What follows `dxpu box --device`.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Spec {
    /// `vfio:ADDRESS[,mirror-limit=SIZE]`: a real device.
    Vfio {
        /// Where it is.
        address: Address,
        /// The most memory that a host may map for it.
        mirror_limit: u64,
    },
    /// `qemu:MODEL[,PROPERTY=VALUE]...[,mirror-limit=SIZE] [ARGUMENT]...`: one of QEMU's models.
    Qemu {
        /// What QEMU's `-device` takes.
        device: String,
        /// More of QEMU's command line, such as the `-drive` that it names.
        arguments: Vec<String>,
        /// With a limit, the model gets a mirror, in place of a TLP for each DMA.
        mirror_limit: Option<u64>,
    },
    /// `vfio-user:SOCKET[,mirror-limit=SIZE]`: a vfio-user server.
    VfioUser {
        /// Where it listens.
        socket: PathBuf,
        /// With a limit, the server gets a mirror to map, in place of DMA by message.
        mirror_limit: Option<u64>,
    },
    /// `tlp:IP:PORT`: a simulator or FPGA behind a raw TLP port.
    Tlp(SocketAddr),
    /// The device that this program has given to [`lend`].
    Own,
}

/// Splits `text` at white space that is not in quotes.
fn words(text: &str) -> Result<Vec<String>, String> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    for c in text.chars() {
        match (quote, c) {
            (None, '"' | '\'') => (quote, word) = (Some(c), Some(word.unwrap_or_default())),
            (Some(open), _) if c == open => quote = None,
            (None, _) if c.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    quote.map_or(Ok(words), |quote| Err(format!("a {quote} is not closed")))
}

impl Spec {
    /// Reads `text`, in which `size` reads a size.
    pub fn parse(text: &str, size: impl Fn(&str) -> Result<u64, String>) -> Result<Self, String> {
        let (kind, rest) = text.trim().split_once(':').unwrap_or((text, ""));
        let with_limit = |rest: &str| match rest.rsplit_once(",mirror-limit=") {
            Some((_, limit)) if limit.contains(',') => {
                Err("mirror-limit: put it after the other properties".to_owned())
            }
            Some((name, limit)) => match size(limit) {
                Ok(limit @ dxpu_mirror::PAGE..) => Ok((name.to_owned(), Some(limit))),
                Ok(_) => Err("mirror-limit: the least is one page, 4KiB".to_owned()),
                Err(why) => Err(format!("mirror-limit: {why}")),
            },
            None => Ok((rest.to_owned(), None)),
        };
        match kind {
            "vfio" => {
                let (address, limit) = with_limit(rest)?;
                Ok(Self::Vfio {
                    address: Address::from_str(&address)?,
                    mirror_limit: limit.unwrap_or(MIRROR_LIMIT),
                })
            }
            "vfio-user" if !rest.is_empty() => with_limit(rest).map(|(socket, mirror_limit)| {
                Self::VfioUser { socket: socket.into(), mirror_limit }
            }),
            "qemu" if !rest.trim().is_empty() => {
                let mut arguments = words(rest)?;
                let (device, mirror_limit) = with_limit(&arguments.remove(0))?;
                qemu::check_model(&device, mirror_limit)?;
                Ok(Self::Qemu { device, arguments, mirror_limit })
            }
            "tlp" => rest.parse().map(Self::Tlp).map_err(|_| "expected tlp:IP:PORT".into()),
            _ => {
                Err("expected vfio:0000:3b:00.0, qemu:MODEL, vfio-user:SOCKET or tlp:IP:PORT"
                    .into())
            }
        }
    }

    /// The back end's name.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Vfio { .. } => "vfio",
            Self::Qemu { .. } => "qemu",
            Self::VfioUser { .. } => "vfio-user",
            Self::Tlp(_) => "tlp",
            Self::Own => "own",
        }
    }

    /// What to ask the pool for: QEMU's name, the socket's, or `vendor:device` as lspci has them.
    pub fn model(&self) -> String {
        match self {
            Self::Vfio { address, .. } => {
                let [vendor, device] = ["vendor", "device"]
                    .map(|name| System::default().number(address, name).unwrap_or(0xffff));
                format!("{vendor:04x}:{device:04x}")
            }
            Self::Tlp(address) => format!("tlp {address}"),
            Self::Qemu { device, .. } => device.split(',').next().unwrap_or(device).to_owned(),
            Self::VfioUser { socket, .. } => {
                socket.file_stem().unwrap_or_default().display().to_string()
            }
            Self::Own => self.kind().to_owned(),
        }
    }

    /// Tries the device once, so that a box says at its start what is wrong with it.
    pub fn check(&self) -> io::Result<()> {
        match self {
            // Some servers end when their first client leaves.
            Self::VfioUser { socket, .. } => match socket.metadata() {
                Ok(facts) if facts.file_type().is_socket() => Ok(()),
                Ok(_) => Err(io::Error::other(format!("{} is not a socket", socket.display()))),
                Err(error) => {
                    Err(io::Error::new(error.kind(), format!("{}: {error}", socket.display())))
                }
            },
            // A simulation may be started after its box.
            Self::Tlp(_) => Ok(()),
            _ => self.open(drop).map(drop),
        }
    }

    /// Takes the device into use. A QEMU that this starts ends with the calling thread. `lose`
    /// is told if the device goes.
    pub(crate) fn open(&self, lose: fn(io::Error)) -> io::Result<Box<dyn Function>> {
        let device: Box<dyn Device> = match self {
            Self::Tlp(address) => return Ok(Box::new(RawDevice::open(*address)?)),
            Self::Vfio { address, mirror_limit } => {
                Box::new(vfio::Vfio::open(address, *mirror_limit)?)
            }
            Self::Qemu { device, arguments, mirror_limit } => {
                Box::new(qemu::Qemu::start(device, arguments, *mirror_limit)?)
            }
            Self::VfioUser { socket, mirror_limit } => {
                Box::new(vfio_user::Client::connect(socket, *mirror_limit)?)
            }
            Self::Own => own::open()?,
        };
        Ok(Box::new(Slot::new(device, lose)?))
    }
}

/// Says why one box cannot lend all of `specs`.
pub fn check_together(specs: &[Spec]) -> io::Result<()> {
    let mut groups = std::collections::HashMap::new();
    for spec in specs {
        if let Spec::Vfio { address, .. } = spec
            && let Some(group) = System::default().group(address)
            && let Some(other) = groups.insert(group, address)
        {
            return Err(io::Error::other(format!(
                "{other} and {address} are in one IOMMU group, which cannot keep two tenants apart: lend one of them"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_read_as_typed_and_mistakes_are_named() {
        let parse =
            |text| Spec::parse(text, |size| size.parse().map_err(|_| "not a size".to_owned()));
        let address = "0000:3b:00.0".parse().unwrap();
        assert_eq!(
            parse("vfio:3B:00.0,mirror-limit=8192"),
            Ok(Spec::Vfio { address, mirror_limit: 8192 })
        );
        let arguments = vec!["-drive".into(), "id=d,file=my disk.img".into()];
        let qemu = parse("qemu:nvme,drive=d,mirror-limit=8192 \n -drive id=d,file='my disk.img' ")
            .unwrap();
        assert_eq!(
            qemu,
            Spec::Qemu { device: "nvme,drive=d".into(), arguments, mirror_limit: Some(8192) }
        );
        assert_eq!(qemu.model(), "nvme");
        for (text, cause) in [
            ("vfio:3b", "not a PCI address"),
            ("vfio:3b:00.0,mirror-limit=x", "mirror-limit: not a size"),
            ("vfio-user:x,mirror-limit=0", "one page"),
            ("qemu:edu 'x", "not closed"),
            ("qemu:edu,addr=5", "addr="),
            ("qemu:ich9-ahci,id=a", "command list"),
            ("qemu:edu,mirror-limit=99999999999", "at most 16GiB"),
            ("qemu:edu,mirror-limit=8192,id=a", "after the other properties"),
            ("qemu: ", "expected"),
            ("vfio-user", "expected"),
            ("tlp:7501", "expected tlp:IP:PORT"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
