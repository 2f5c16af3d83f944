//! Unmodified Linux guests as hosts. `cargo xtask test vm` runs these.

mod accelerator;
#[path = "../common/mod.rs"]
mod common;
mod devices;
mod drivers;
mod edu;
mod figures;
mod floors;
mod lab;
mod models;
mod real;
