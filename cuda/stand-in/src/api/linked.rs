//! Which libraries the program's code asks for. Being loaded says nothing: `dxpu run` preloads them all.

use std::ffi::{CStr, c_int, c_void};

const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;

/// Whether any loaded object needs a library whose file name starts so.
pub(super) fn is_linked(mut start: &str) -> bool {
    // SAFETY: `needs` takes a pointer to a `&str`.
    unsafe { libc::dl_iterate_phdr(Some(needs), (&raw mut start).cast()) != 0 }
}

unsafe extern "C" fn needs(object: *mut libc::dl_phdr_info, _: usize, start: *mut c_void) -> c_int {
    // SAFETY: the loader describes an object that stays loaded during this call. Its dynamic
    // section ends with a zero tag, and names strings that end with a zero.
    unsafe {
        let (object, start) = (&*object, *start.cast::<&str>());
        let segments = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        let Some(segment) = segments.iter().find(|segment| segment.p_type == libc::PT_DYNAMIC)
        else {
            return 0;
        };
        let dynamic = object.dlpi_addr.wrapping_add(segment.p_vaddr) as *const [u64; 2];
        let entries = || (0..).map(|index| *dynamic.add(index)).take_while(|[tag, _]| *tag != 0);
        let Some([_, strings]) = entries().find(|[tag, _]| *tag == DT_STRTAB) else { return 0 };
        // The loader makes the address absolute only where it can write.
        let base = if segment.p_flags & libc::PF_W == 0 { object.dlpi_addr } else { 0 };
        let name = |at: u64| CStr::from_ptr(base.wrapping_add(strings + at) as _).to_bytes();
        entries().any(|[tag, at]| tag == DT_NEEDED && name(at).starts_with(start.as_bytes())).into()
    }
}
