//! dxpu's host proxy: a virtual PCIe switch whose downstream ports are paths to boxes, a root
//! complex above it, and the front ends through which programs and virtual machines use both.

mod access;
mod crossbar;
#[cfg(feature = "daemon")]
pub mod daemon;
mod error;
pub mod local;
mod mirrored;
mod peers;
mod proxy;
#[cfg(feature = "daemon")]
pub mod raw;
mod root;
pub mod switch;
#[cfg(feature = "daemon")]
pub mod vm;

pub use crossbar::Crossbar;
pub use dxpu_mirror::{Ledger, Watched};
pub use error::Error;
pub use proxy::{HostProxy, Path};
pub use root::{Device, Event, Window};
