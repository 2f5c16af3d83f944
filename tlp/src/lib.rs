//! PCIe's transaction layer, without I/O: the TLP codec, CRCs, splitting, tags and configuration
//! space. Section numbers refer to the PCI Express Base Specification, non-flit mode.

mod bus;
mod cache;
pub mod config;
pub mod crc;
mod error;
mod header;
mod id;
mod kind;
mod make;
pub mod memory;
pub mod message;
mod packet;
mod port;
mod rules;
mod run;
pub mod split;
mod tags;
mod time;

pub use bus::Bus;
pub use error::Malformed;
pub use header::{Header, Status};
pub use id::{Bdf, Tag};
pub use kind::{Class, Kind, Routing};
pub use packet::{MAX_PAYLOAD, MAX_TLP, Outgoing, Tlp};
pub use port::{Delivery, Function, Lane, Recorder, Sink};
pub use run::Run;
pub use tags::{TagWidth, Tags};
pub use time::Time;
