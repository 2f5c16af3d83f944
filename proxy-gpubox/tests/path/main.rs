//! Host proxy, link and box together, on the virtual clock but for lanes.

mod accelerator;
mod ahead;
mod commands;
mod crossbar;
mod errors;
mod host;
mod interrupts;
mod lanes;
mod mirrored;
mod rig;
mod switch;
