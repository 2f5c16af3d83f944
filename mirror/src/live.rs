//! A page that a guest or a device may write while we look.

use std::sync::atomic::AtomicU64;

use dxpu_tlp::memory::Region;

use crate::PAGE;
use crate::pages::WORDS;

pub(crate) struct Live(Region);

impl Live {
    pub(crate) fn new(page: Region) -> Self {
        assert!(page.len() as u64 == PAGE && page.as_ptr().cast::<u64>().is_aligned());
        Self(page)
    }

    pub(crate) fn words(&self) -> &[AtomicU64; WORDS] {
        // SAFETY: size and alignment were checked, and an atomic may be changed by anybody.
        unsafe { &*self.0.as_ptr().cast() }
    }

    pub(crate) fn read(&self, first: usize, out: &mut [[u8; 8]]) {
        self.0.read(8 * first, out.as_flattened_mut());
    }

    pub(crate) fn write(&self, first: usize, words: &[[u8; 8]]) {
        self.0.write(8 * first, words.as_flattened());
    }

    /// Whether the words from `first` on are `expected`. Most of a mirror's time is spent here.
    pub(crate) fn equals(&self, first: usize, expected: &[[u8; 8]]) -> bool {
        let live = self.0.span(8 * first, 8 * expected.len());
        // SAFETY: both are valid for that length, and a racing writer can change only the answer.
        unsafe { libc::memcmp(live.as_ptr().cast(), expected.as_ptr().cast(), live.len()) == 0 }
    }
}
