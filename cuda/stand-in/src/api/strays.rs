//! NVIDIA's own libraries, where a program has them although the stand-ins were preloaded.

use std::ffi::{CStr, c_int, c_void};

use dxpu_cuda_wire::{Result, Status};

use super::linked::is_linked;
use crate::ffi::say;

/// Older runtimes have functions of the same names as ours, with other parameters and structures.
pub(crate) fn check_runtime() -> Result {
    if ["libcudart.so.9", "libcudart.so.10", "libcudart.so.11"].into_iter().any(is_linked) {
        say("the program links a CUDA runtime older than 12: build it with CUDA 12 or 13");
        return Err(Status::NOT_SUPPORTED);
    }
    Ok(())
}

/// A program that opens the driver by its full path gets this machine's, and its GPUs.
pub(crate) fn name_local_driver() {
    // SAFETY: `look` uses no data.
    unsafe { libc::dl_iterate_phdr(Some(look), std::ptr::null_mut()) };
}

unsafe extern "C" fn look(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
    // SAFETY: the loader describes an object that stays loaded during this call.
    let path = unsafe { CStr::from_ptr((*object).dlpi_name) }.to_string_lossy();
    if let Some((folder, file)) = path.rsplit_once('/')
        && file.starts_with("libcuda.so")
        && !folder.contains("/dxpu-cuda-")
    {
        // Not through `say`, whose lock a forked child may find taken.
        let line = format!(
            "dxpu: the program loaded {path} by its path, and so bypassed the pooled GPU\n"
        );
        // SAFETY: a live buffer.
        unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
    }
    0
}
