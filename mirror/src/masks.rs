//! Byte masks: one for each word, with a bit for each of its bytes that has changed.

use std::ops::Range;

/// For each mask, the bits of its bytes.
pub(crate) static BITS: [u64; 256] = {
    let (mut table, mut mask) = ([0; 256], 1usize);
    while mask < 256 {
        table[mask] = table[mask & (mask - 1)] | 0xff << (8 * mask.trailing_zeros());
        mask += 1;
    }
    table
};

#[inline]
fn of_word(new: [u8; 8], old: [u8; 8]) -> u8 {
    const LOW: u64 = 0x7f7f_7f7f_7f7f_7f7f;
    let word = u64::from_le_bytes(new) ^ u64::from_le_bytes(old);
    ((((word & LOW) + LOW) | word) & !LOW).wrapping_mul(0x0002_0408_1020_4081).to_le_bytes()[7]
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn of_line(new: &[[u8; 8]; 8], old: &[[u8; 8]; 8]) -> [u8; 8] {
    use std::arch::x86_64::{__m128i, _mm_cmpeq_epi8, _mm_movemask_epi8};
    let equal = |quarter: usize| {
        // SAFETY: a line is four vectors, and every x86-64 processor has SSE2.
        unsafe {
            let at =
                |line: &[[u8; 8]; 8]| line.as_ptr().cast::<__m128i>().add(quarter).read_unaligned();
            (_mm_movemask_epi8(_mm_cmpeq_epi8(at(new), at(old))) as u64) << (16 * quarter)
        }
    };
    (!(equal(0) | equal(1) | equal(2) | equal(3))).to_le_bytes()
}

#[cfg(not(target_arch = "x86_64"))]
fn of_line(new: &[[u8; 8]; 8], old: &[[u8; 8]; 8]) -> [u8; 8] {
    std::array::from_fn(|index| of_word(new[index], old[index]))
}

/// Sets the masks of the bytes in which `new` differs from `old`. All three have one length.
pub(crate) fn compare(new: &[[u8; 8]], old: &[[u8; 8]], masks: &mut [u8]) {
    let (new, old, masks) = (new.as_chunks(), old.as_chunks(), masks.as_chunks_mut());
    for ((new, old), masks) in new.0.iter().zip(old.0).zip(masks.0) {
        *masks = of_line(new, old);
    }
    for ((new, old), mask) in new.1.iter().zip(old.1).zip(masks.1) {
        *mask = of_word(*new, *old);
    }
}

/// The ranges of words that have changed, upwards. Eight unchanged words, aligned, end one.
pub(crate) fn runs(masks: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut lines = masks.as_chunks().0.iter().map(|line| u64::from_le_bytes(*line)).enumerate();
    std::iter::from_fn(move || {
        let first = lines.find(|&(_, line)| line != 0)?;
        let last = lines.by_ref().take_while(|&(_, line)| line != 0).last().unwrap_or(first);
        let start = 8 * first.0 + first.1.trailing_zeros() as usize / 8;
        Some(start..8 * (last.0 + 1) - last.1.leading_zeros() as usize / 8)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_name_the_changed_bytes_and_runs_hold_them_all() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (length, odds) = (random.usize(..=64), random.u8(1..));
            let mut byte = || if random.u8(..odds) == 0 { random.u8(..) } else { 0 };
            let [new, old] = [(); 2].map(|()| (0..8 * length).map(|_| byte()).collect::<Vec<_>>());
            let mut masks = [0; 64];
            compare(new.as_chunks().0, old.as_chunks().0, &mut masks[..length]);
            for at in 0..8 * length {
                assert_eq!(masks[at / 8] >> (at % 8) & 1 == 1, new[at] != old[at]);
            }
            let mut left = masks;
            for run in runs(&masks) {
                assert!(left[run.start] != 0 && left[run.end - 1] != 0);
                left[run].fill(0);
            }
            assert_eq!(left, [0; 64]);
        }
    }
}
