//! The CUDA commands that dxpu's stand-in libraries send to a box, as commands of the accelerator
//! function.
//!
//! A command is a C call. [`calls`] has a row for each, which says what its parameters are, and
//! both ends work from that row: the host [encodes](Call::encode) the caller's arguments, and the
//! box [decodes](Frame::decode) them, checks them and calls the function of that name.
//!
//! A request is one little-endian 64-bit word a parameter, then the bytes of each array that the
//! call reads, in order. A reply is the bytes of each array that it writes. An array's word is 0,
//! with these exceptions: a `Text`'s is its length, a null `MaybeIn`'s or `MaybeOut`'s is 1, and
//! that of a `Scalar` or `Answer` in device memory is its address. A `Scalar` is padded to 16 bytes.

pub mod calls;
mod decode;
mod encode;
mod handles;
pub mod image;
pub mod layout;
mod queue;
pub mod settings;
mod status;
mod table;
mod wake;

pub use decode::Frame;
pub use encode::Host;
pub use handles::{Handles, Kind};
pub use queue::{Apart, Queue, Record, records};
pub use status::{Result, Status};
pub use table::{Call, Library, MAX_PARAMS, Mode, Param};
pub use wake::{Backoff, Bell};

/// The version of the command set. Adding a row does not change it: a box answers an opcode that
/// it does not know with "not supported".
pub const VERSION: u32 = 2;

/// The longest request or reply, in bytes.
pub const MAX_MESSAGE: usize = 1 << 30;
