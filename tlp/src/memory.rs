//! Memory that a guest, a device or another process may write at any time.
//!
//! No Rust reference ever points into it. Bytes are copied in and out, so a racing writer can
//! garble a copy but nothing else, and what has been checked is always the private copy.

use std::any::Any;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::{fmt, io};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::cache::{LINE, prefetch, stream_line};
pub use crate::cache::{finish_streams, has_chiplets};

/// Borrowed bytes that can only be copied.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Span<'a> {
    #[inline]
    fn from(bytes: &'a T) -> Self {
        let bytes = bytes.as_ref();
        Self { start: bytes.as_ptr(), len: bytes.len(), borrow: PhantomData }
    }
}

impl Span<'_> {
    /// No bytes.
    pub const EMPTY: Self =
        Self { start: NonNull::dangling().as_ptr(), len: 0, borrow: PhantomData };

    /// Its size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first byte, for a system call.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.start
    }

    /// A part of it. Panics outside it.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        Self { start: self.start.wrapping_add(offset), len, borrow: PhantomData }
    }

    /// For a part of a long ascending transfer: asks for as many bytes, a page further on.
    #[inline]
    pub fn expect_more(&self) {
        (0..self.len)
            .step_by(LINE)
            .for_each(|at| prefetch::<false>(self.start.wrapping_add(4096 + at)));
    }

    /// Copies it to `out`, which has the same size.
    #[inline]
    pub fn copy_to(&self, out: &mut [u8]) {
        assert_eq!(self.len, out.len());
        // SAFETY: both are valid for `len` bytes, and an exclusive borrow overlaps nothing.
        unsafe { ptr::copy_nonoverlapping(self.start, out.as_mut_ptr(), self.len) }
    }

    /// Copies it to the end of `out`.
    #[inline]
    pub fn append_to(&self, out: &mut Vec<u8>) {
        out.reserve(self.len);
        // SAFETY: the room was just reserved, and is filled before it is counted.
        unsafe {
            ptr::copy_nonoverlapping(self.start, out.as_mut_ptr().add(out.len()), self.len);
            out.set_len(out.len() + self.len);
        }
    }
}

/// A range of memory, kept alive by its clones. Accesses outside it panic.
#[derive(Clone)]
pub struct Region {
    start: *mut u8,
    len: usize,
    for_device: bool,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the memory belongs to no thread, and is reached only by copies and atomics.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl From<MmapRaw> for Region {
    /// A read-only mapping must never be written through the region.
    fn from(map: MmapRaw) -> Self {
        Self { start: map.as_mut_ptr(), len: map.len(), for_device: false, _owner: Arc::new(map) }
    }
}

impl Region {
    /// Zeroed, page-aligned memory that costs nothing until it is touched.
    pub fn lazy(len: usize) -> io::Result<Self> {
        Ok(Self::map_anonymous(len)?.into())
    }

    /// Like [`Region::lazy`], in huge pages where the system has them: for bulk data.
    pub fn bulk(len: usize) -> io::Result<Self> {
        let map = Self::map_anonymous(len)?;
        // Only advice: a kernel without huge pages refuses it.
        let _ = map.advise(Advice::HugePage);
        Ok(map.into())
    }

    /// No bytes.
    pub fn empty() -> Self {
        Self {
            start: NonNull::dangling().as_ptr(),
            len: 0,
            for_device: false,
            _owner: Arc::new(()),
        }
    }

    fn map_anonymous(len: usize) -> io::Result<MmapRaw> {
        Ok(MmapOptions::new().len(len).no_reserve_swap().map_anon()?.into())
    }

    /// Memory from elsewhere. `owner` is dropped with the last clone.
    ///
    /// # Safety
    /// `len` bytes at `start` must stay valid for as long as `owner` lives, and no Rust reference
    /// may point into them meanwhile.
    pub unsafe fn from_raw(start: *mut u8, len: usize, owner: Arc<dyn Any + Send + Sync>) -> Self {
        Self { start, len, for_device: false, _owner: owner }
    }

    /// Says that a device will read what is written here, and no processor. Whole pages then go
    /// past the caches.
    pub fn for_device(self) -> Self {
        Self { for_device: true, ..self }
    }

    /// Its size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first byte, for a system call or a foreign library.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub(crate) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "access outside a region");
        self.start.wrapping_add(offset)
    }

    /// A part of it, or `None` if that is not inside.
    pub fn part(&self, offset: u64, len: u64) -> Option<Self> {
        (offset.checked_add(len)? <= self.len as u64).then(|| Self {
            start: self.start.wrapping_add(offset as usize),
            len: len as usize,
            for_device: self.for_device,
            _owner: Arc::clone(&self._owner),
        })
    }

    /// Borrows `len` bytes at `offset`.
    #[inline]
    pub fn span(&self, offset: usize, len: usize) -> Span<'_> {
        Span { start: self.at(offset, len), len, borrow: PhantomData }
    }

    /// Copies from `offset` to `out`.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        self.span(offset, out.len()).copy_to(out);
    }

    /// Copies `bytes`, which may be a part of this region, to `offset`.
    #[inline]
    pub fn write<'a>(&self, offset: usize, bytes: impl Into<Span<'a>>) {
        let bytes = bytes.into();
        // SAFETY: `at` checked the target, and a span is valid for its length.
        unsafe { ptr::copy(bytes.start, self.at(offset, bytes.len), bytes.len) }
    }

    /// Like [`Region::write`], for a part of a long ascending transfer. It asks for the next page
    /// meanwhile, since the processor's own prefetching stops at each page's end.
    #[inline]
    pub fn write_onward(&self, offset: usize, bytes: &[u8]) {
        let is_page = bytes.len() == 4096 && self.at(offset, 0).addr().is_multiple_of(LINE);
        if is_page && (self.for_device || has_chiplets()) {
            // Whoever polls the last line must find all that is before it.
            let (most, last) = bytes.split_at(bytes.len() - LINE);
            self.stream(offset, most.into());
            finish_streams();
            return self.write(offset + most.len(), last);
        }
        let (mut to, (lines, rest)) = (self.at(offset, bytes.len()), bytes.as_chunks::<64>());
        for line in lines {
            prefetch::<true>(to.wrapping_add(4096));
            // SAFETY: `at` checked the target.
            unsafe {
                to.cast::<[u8; 64]>().write(*line);
                to = to.add(64);
            }
        }
        if !rest.is_empty() {
            self.write(offset + bytes.len() - rest.len(), rest);
        }
    }

    /// Like [`Region::write`], but past the caches, and in whole cache lines: the last is filled up
    /// with zeros. Other processors may see later writes first, until [`finish_streams`].
    #[inline]
    pub fn stream(&self, offset: usize, bytes: Span<'_>) {
        let (to, whole) =
            (self.at(offset, bytes.len.next_multiple_of(LINE)), bytes.len / LINE * LINE);
        assert!(to.addr().is_multiple_of(LINE));
        for at in (0..whole).step_by(LINE) {
            // SAFETY: both ranges were checked, and so was the alignment.
            unsafe { stream_line(bytes.start.add(at), to.add(at)) }
        }
        if whole < bytes.len {
            let mut last = [0; LINE];
            bytes.slice(whole, bytes.len - whole).copy_to(&mut last[..bytes.len - whole]);
            // SAFETY: as above.
            unsafe { stream_line(last.as_ptr(), to.add(whole)) }
        }
    }

    /// Asks for bytes that will soon be written, so that the write need not wait for them.
    #[inline]
    pub fn expect_write(&self, offset: usize, len: usize) {
        (0..len)
            .step_by(LINE)
            .for_each(|at| prefetch::<true>(self.start.wrapping_add(offset + at)));
    }

    /// Sets `len` bytes at `offset` to `byte`.
    pub fn fill(&self, offset: usize, len: usize, byte: u8) {
        // SAFETY: `at` checked the target.
        unsafe { ptr::write_bytes(self.at(offset, len), byte, len) }
    }

    /// The aligned 32-bit word at `offset`.
    #[inline]
    pub fn atomic_u32(&self, offset: usize) -> &AtomicU32 {
        let word = self.at(offset, 4).cast::<u32>();
        assert!(word.is_aligned());
        // SAFETY: in bounds and aligned, and an atomic may be changed by anybody.
        unsafe { AtomicU32::from_ptr(word) }
    }

    /// The aligned 64-bit word at `offset`.
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> &AtomicU64 {
        let word = self.at(offset, 8).cast::<u64>();
        assert!(word.is_aligned());
        // SAFETY: in bounds and aligned, and an atomic may be changed by anybody.
        unsafe { AtomicU64::from_ptr(word) }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({:p}, {} bytes)", self.start, self.len)
    }
}
