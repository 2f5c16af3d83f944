//! How long a module's image is, since the driver's API passes only its start; and a link's inputs.

use crate::{MAX_MESSAGE, Result, Status};

const FATBIN: u64 = 0xba55_ed50;
const ELF: u64 = 0x464c_457f;
const SHT_NOBITS: u64 = 8;

/// The length of a fat binary or cubin, or `None` for anything else, which is taken for PTX text.
///
/// `read(offset, size)` gives the little-endian number of that many bytes there.
pub fn binary_length(read: impl Fn(u64, usize) -> Result<u64>) -> Result<Option<usize>> {
    // A byte at a time, since a text may be shorter than a magic number.
    let starts_with = |magic: u64| (0..4).all(|at| read(at, 1) == Ok(magic >> (8 * at) & 0xff));
    let bounded =
        |end: u64| if end <= MAX_MESSAGE as u64 { Ok(end) } else { Err(Status::INVALID_IMAGE) };
    let end = if starts_with(FATBIN) {
        read(6, 2)?.saturating_add(read(8, 8)?).max(16)
    } else if starts_with(ELF) {
        let (segments, sections) = (bounded(read(32, 8)?)?, bounded(read(40, 8)?)?);
        let (section_size, section_count) = (read(58, 2)?, read(60, 2)?);
        let mut end =
            (segments + read(54, 2)? * read(56, 2)?).max(sections + section_size * section_count);
        for section in (0..section_count).map(|index| sections + index * section_size) {
            // NVIDIA's own section types hold shared and global memory that is not in the file.
            if !matches!(
                read(section + 4, 4)?,
                SHT_NOBITS | 0x7000_0007 | 0x7000_0009 | 0x7000_000a
            ) {
                end = end.max(read(section + 24, 8)?.saturating_add(read(section + 32, 8)?));
            }
        }
        end.max(64)
    } else {
        return Ok(None);
    };
    Ok(Some(bounded(end)? as usize))
}

/// Checks that the driver will not read past the end of `image`.
pub fn check(image: &[u8]) -> Result {
    let read = |offset: u64, size: usize| {
        let bytes = image.get(offset as usize..).and_then(|rest| rest.get(..size));
        let bytes = bytes.ok_or(Status::INVALID_IMAGE)?;
        Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    };
    match binary_length(read)? {
        Some(length) if length <= image.len() => Ok(()),
        None if image.last() == Some(&0) => Ok(()),
        _ => Err(Status::INVALID_IMAGE),
    }
}

/// Whether the image's kernels may call `printf` or `assert`. `true` where that cannot be seen.
pub fn may_print(image: &[u8]) -> bool {
    let calls = |name: &str| memchr::memmem::find(image, name.as_bytes()).is_some();
    let is_fatbin = image.starts_with(&(FATBIN as u32).to_le_bytes());
    is_fatbin && shows_its_code(image) != Some(true) || calls("vprintf") || calls("__assertfail")
}

/// Whether a fat binary's cubins, or if it has none all of its entries, are uncompressed.
fn shows_its_code(fatbin: &[u8]) -> Option<bool> {
    const PTX: u16 = 1;
    const CUBIN: u16 = 2;
    let mut rest =
        fatbin.get(usize::from(u16::from_le_bytes(*fatbin.get(6..)?.first_chunk()?))..)?;
    let (mut cubins, mut all) = (None, true);
    while !rest.is_empty() {
        let [start, payload, .., expanded]: [u64; 8] =
            bytemuck::pod_read_unaligned(rest.get(..64)?);
        let (kind, header, is_plain) = (start as u16, (start >> 32).max(64), expanded == 0);
        match kind {
            CUBIN => cubins = Some(cubins.unwrap_or(true) && is_plain),
            _ => all &= kind == PTX && is_plain,
        }
        rest = rest.get(usize::try_from(header.checked_add(payload)?).ok()?..)?;
    }
    Some(cubins.unwrap_or(all))
}

/// Appends an input: its `CUjitInputType` and its length as 64-bit words, then its bytes, then 1 to
/// 8 zeros, which end a text and align the next.
pub fn add_link_input(inputs: &mut Vec<u8>, kind: u32, bytes: &[u8]) {
    inputs.extend([u64::from(kind), bytes.len() as u64].map(u64::to_le_bytes).as_flattened());
    inputs.extend_from_slice(bytes);
    inputs.resize((inputs.len() + 1).next_multiple_of(8), 0);
}

/// Each input's type and bytes. A zero follows the bytes.
pub fn link_inputs(mut rest: &[u8]) -> Result<Vec<(u64, &[u8])>> {
    let mut inputs = Vec::new();
    while !rest.is_empty() {
        let head = rest.split_off(..16).ok_or(Status::INVALID_VALUE)?;
        let [kind, length]: [u64; 2] = bytemuck::pod_read_unaligned(head);
        let padded = (length as usize | 7).checked_add(1).and_then(|end| rest.split_off(..end));
        let padded = padded.filter(|padded| padded[length as usize] == 0);
        inputs.push((kind, &padded.ok_or(Status::INVALID_VALUE)?[..length as usize]));
    }
    Ok(inputs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_cut_short_is_refused() {
        let mut fatbin = vec![0x50, 0xed, 0x55, 0xba, 1, 0, 16, 0, 8, 0, 0, 0, 0, 0, 0, 0];
        fatbin.extend([0xff; 8]);
        // One section, whose 16 bytes follow the section table.
        let mut cubin = vec![0; 144];
        cubin[..4].copy_from_slice(b"\x7fELF");
        for (at, value) in [(40, 64), (58, 64), (60, 1), (68, 1), (88, 128), (96, 16)] {
            cubin[at] = value;
        }
        for image in [&fatbin[..], &cubin, b".version 8.0\0"] {
            assert_eq!(check(image), Ok(()));
            assert_eq!(check(&image[..image.len() - 1]), Err(Status::INVALID_IMAGE));
        }
    }

    #[test]
    fn a_links_inputs_come_back_whole_or_not_at_all() {
        let mut inputs = Vec::new();
        add_link_input(&mut inputs, 1, b"12345678");
        add_link_input(&mut inputs, 0, b"");
        assert_eq!(link_inputs(&inputs).unwrap(), [(1, &b"12345678"[..]), (0, b"")]);
        for length in (1..inputs.len()).filter(|&length| length != 32) {
            assert_eq!(link_inputs(&inputs[..length]), Err(Status::INVALID_VALUE), "{length}");
        }
        inputs[8..16].fill(0xff);
        assert_eq!(link_inputs(&inputs), Err(Status::INVALID_VALUE));
    }

    #[test]
    fn an_image_may_print_unless_its_code_shows_that_it_does_not() {
        // Each entry's kind, size when expanded, and payload, laid out as nvcc 13.0 does.
        let fatbin = |entries: &[(u64, u64, &[u8; 8])]| {
            let mut image = vec![0x50, 0xed, 0x55, 0xba, 1, 0, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0];
            for &(kind, expanded, payload) in entries {
                let header = [kind | 0x101 << 16 | 64 << 32, 8, 0, 0, 0, 0x11, 0, expanded];
                image.extend(header.map(u64::to_le_bytes).as_flattened().iter().chain(payload));
            }
            image
        };
        let (quiet, loud) = (b"add.u32\0", b"vprintf\0");
        for (image, prints) in [
            (quiet.to_vec(), false),
            (loud.to_vec(), true),
            (b"call __assertfail\0".to_vec(), true),
            (fatbin(&[(2, 0, quiet), (1, 866, quiet)]), false),
            (fatbin(&[(2, 0, loud), (1, 866, quiet)]), true),
            (fatbin(&[(2, 0, quiet), (2, 4464, quiet)]), true),
            (fatbin(&[(1, 0, quiet)]), false),
            (fatbin(&[(1, 866, quiet)]), true),
            (fatbin(&[(2, 0, quiet)])[..80].to_vec(), true),
        ] {
            assert_eq!(may_print(&image), prints, "{image:x?}");
        }
    }

    #[test]
    fn no_header_panics() {
        let mut random = fastrand::Rng::with_seed(2);
        for magic in [FATBIN, ELF].repeat(2000) {
            let mut image = (magic as u32).to_le_bytes().to_vec();
            image
                .extend((0..random.usize(..200)).map(|_| [0, 0, 0, 1, 64, 255][random.usize(..6)]));
            assert!(matches!(check(&image), Ok(()) | Err(Status::INVALID_IMAGE)));
            may_print(&image);
        }
    }
}
