//! The C functions. Where the driver and the runtime have the same function under two names, one
//! body serves both, since they also share handles and error numbers.

mod absent;
mod blas;
pub(crate) mod context;
mod copy;
mod device;
pub(crate) mod dnn;
pub(crate) mod errors;
mod event;
mod graph;
mod graph_nodes;
mod graph_params;
mod jit;
mod launch;
mod linked;
mod lookup;
pub(crate) mod maths;
mod memory;
mod memset;
mod module;
mod nvml;
mod pools;
mod properties;
mod registry;
pub(crate) mod strays;
pub(crate) mod stream;
mod transfer;
