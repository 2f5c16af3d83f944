//! What a call returns.

use std::fmt;

/// A `CUresult` other than success. The runtime's `cudaError_t` numbers them alike.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Status(pub u32);

/// The outcome of a call.
pub type Result<T = ()> = std::result::Result<T, Status>;

#[expect(missing_docs, reason = "CUDA's own names")]
impl Status {
    pub const INVALID_VALUE: Self = Self(1);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const NOT_INITIALIZED: Self = Self(3);
    pub const DEINITIALIZED: Self = Self(4);
    pub const DEVICE_UNAVAILABLE: Self = Self(46);
    pub const INVALID_FUNCTION: Self = Self(98);
    pub const NO_DEVICE: Self = Self(100);
    pub const INVALID_DEVICE: Self = Self(101);
    pub const INVALID_IMAGE: Self = Self(200);
    pub const INVALID_CONTEXT: Self = Self(201);
    pub const FILE_NOT_FOUND: Self = Self(301);
    pub const OPERATING_SYSTEM: Self = Self(304);
    pub const INVALID_HANDLE: Self = Self(400);
    pub const ILLEGAL_STATE: Self = Self(401);
    pub const NOT_FOUND: Self = Self(500);
    pub const NOT_READY: Self = Self(600);
    pub const ILLEGAL_ADDRESS: Self = Self(700);
    pub const NOT_PERMITTED: Self = Self(800);
    pub const NOT_SUPPORTED: Self = Self(801);
    pub const SYSTEM_DRIVER_MISMATCH: Self = Self(803);
    pub const CAPTURE_UNSUPPORTED: Self = Self(900);
    pub const UNKNOWN: Self = Self(999);
}

/// Marks a status as a maths library's own, which numbers its errors differently.
const LIBRARY: u32 = 1 << 30;

impl Status {
    /// Turns a C return value into a result.
    pub fn check(code: u32) -> Result {
        if code == 0 { Ok(()) } else { Err(Self(code)) }
    }

    /// The C return value of a result.
    pub fn code<T>(result: &Result<T>) -> u32 {
        result.as_ref().err().map_or(0, |status| status.0)
    }

    /// Wraps an error code of a library other than the driver.
    pub fn from_library(code: u32) -> Self {
        Self(code | LIBRARY)
    }

    /// The code given to [`Self::from_library`], if that is where this came from.
    pub fn library_code(self) -> Option<u32> {
        (self.0 & LIBRARY != 0).then_some(self.0 & !LIBRARY)
    }

    /// Whether the context is lost, so that every later call fails the same way.
    pub fn is_sticky(self) -> bool {
        matches!(self.0, 214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.library_code() {
            Some(code) => write!(f, "library status {code}"),
            None => write!(f, "CUDA error {}", self.0),
        }
    }
}

impl std::error::Error for Status {}
