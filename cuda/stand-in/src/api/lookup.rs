//! Finding our own functions by name, and finding out who is calling.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use dxpu_cuda_wire::{Result, Status};

use super::device::API_VERSION;
use crate::ffi::{Family, Out, PER_THREAD, Text, say};

/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD_STREAM: u64 = 2;

/// The API version from which `cuGetProcAddress` gives each revision of a function, where that is
/// later than `cuGetProcAddress` itself. For the rest it gives the last revision.
const REVISIONS: &[(&str, &[(i32, &str)])] = &[
    ("cuCtxCreate", &[(0, "_v2"), (11040, "_v3"), (12050, "_v4")]),
    ("cuCtxGetDevice cuCtxSynchronize cuMemcpyBatchAsync cuMemcpy3DBatchAsync", &[(13000, "_v2")]),
    (
        "cuGetProcAddress cuGraphAddKernelNode cuGraphExecKernelNodeSetParams cuGraphExecUpdate \
         cuGraphKernelNodeGetParams cuGraphKernelNodeSetParams",
        &[(12000, "_v2")],
    ),
    (
        "cuGraphAddDependencies cuGraphAddNode cuGraphGetEdges cuGraphNodeGetDependencies \
         cuGraphNodeGetDependentNodes cuGraphRemoveDependencies cuStreamUpdateCaptureDependencies",
        &[(12030, "_v2")],
    ),
    ("cuMemAdvise cuMemPrefetchAsync", &[(12020, "_v2")]),
    ("cuStreamGetCaptureInfo", &[(11030, "_v2"), (12030, "_v3")]),
    ("cuStreamGetCtx", &[(12050, "_v2")]),
];

/// NVIDIA's compilers, which use the driver if there is one and get by without it.
const COMPILERS: [&str; 4] = ["libnvrtc", "libnvJitLink", "libnvfatbin", "libnvvm"];

fn own_symbol(name: &str) -> Option<u64> {
    let name = CString::new(name).ok()?;
    // SAFETY: both are C strings, and this library is loaded and is never unloaded.
    let symbol = unsafe {
        let own = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if own.is_null() { own } else { libc::dlsym(own, name.as_ptr()) }
    };
    (!symbol.is_null()).then_some(symbol as u64)
}

fn find(name: &str, version: i32, per_thread: bool) -> Option<u64> {
    let listed =
        REVISIONS.iter().find(|(names, _)| names.split_whitespace().any(|listed| listed == name));
    let revisions = match listed {
        Some((_, revisions)) => {
            vec![revisions.iter().rfind(|(from, _)| *from <= version).map_or("", |found| found.1)]
        }
        None => vec!["_v3", "_v2", ""],
    };
    let streams: &[_] = if per_thread { &["_ptsz", "_ptds", ""] } else { &[""] };
    let mut names = revisions
        .iter()
        .flat_map(|revision| streams.iter().map(move |stream| format!("{name}{revision}{stream}")));
    names
        .find_map(|name| own_symbol(&name))
        .filter(|_| name.starts_with("cu") && Family::of(name) == Family::Driver)
}

/// The start of glibc's `link_map`.
#[repr(C)]
struct LinkMap {
    base: u64,
    name: *const c_char,
    dynamic: *const [u64; 2],
}

unsafe extern "C" {
    fn dladdr1(
        address: *const c_void,
        info: *mut libc::Dl_info,
        extra: *mut *const LinkMap,
        flags: c_int,
    ) -> c_int;
}

/// The file and link map of the code that called this library.
fn caller() -> Option<(&'static CStr, &'static LinkMap)> {
    const RTLD_DL_LINKMAP: c_int = 2;
    let locate = |address: *const c_void| {
        let (mut info, mut map) = (MaybeUninit::uninit(), std::ptr::null());
        // SAFETY: on success both are filled in, and last while the code there is on our stack.
        unsafe {
            (dladdr1(address, info.as_mut_ptr(), &mut map, RTLD_DL_LINKMAP) != 0)
                .then(|| (CStr::from_ptr(info.assume_init().dli_fname), &*map))
        }
    };
    let mut frames = [std::ptr::null_mut(); 32];
    // SAFETY: the array has the room that it is said to.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as c_int) };
    let (_, own) = locate(caller as *const c_void)?;
    frames[..count as usize]
        .iter()
        .filter_map(|&frame| locate(frame))
        .find(|(_, map)| !std::ptr::eq(*map, own))
}

/// The major version of the runtime that the caller was linked with.
pub(super) fn caller_runtime() -> u32 {
    const DT_NEEDED: u64 = 1;
    const DT_STRTAB: u64 = 5;
    let Some((_, map)) = caller().filter(|(_, map)| !map.dynamic.is_null()) else { return 13 };
    // SAFETY: a loaded object's dynamic section ends with a zero tag, and the loader has made the
    // address of its strings absolute.
    let needs_12 = unsafe {
        let entries =
            || (0..).map(|index| *map.dynamic.add(index)).take_while(|[tag, _]| *tag != 0);
        let strings =
            entries().find(|[tag, _]| *tag == DT_STRTAB).map_or(0, |[_, address]| address);
        entries().any(|[tag, at]| {
            tag == DT_NEEDED && CStr::from_ptr((strings + at) as _) == c"libcudart.so.12"
        })
    };
    if needs_12 { 12 } else { 13 }
}

fn caller_name() -> String {
    let path = caller().map(|(path, _)| path.to_string_lossy()).unwrap_or_default();
    path.rsplit('/').next().unwrap_or_default().to_owned()
}

pub(super) fn caller_is_compiler() -> bool {
    let name = caller_name();
    COMPILERS.iter().any(|library| name.starts_with(library))
}

fn refuse_private_table() -> Result {
    let name = caller_name();
    if name.starts_with("libcu") || name.starts_with("libnccl") || name.starts_with("libnv") {
        if !caller_is_compiler() {
            say(format!("{name} needs NVIDIA's own driver, and is not forwarded to a pooled GPU"));
        }
    } else {
        say(format!(
            "{name} has the CUDA runtime linked in statically, which needs NVIDIA's own driver: link it with `nvcc -cudart shared`"
        ));
    }
    Err(Status::NOT_SUPPORTED)
}

export!(
    /// These tables are undocumented. NVIDIA's runtime cannot start without them.
    #[also(cudaGetExportTable)]
    fn cuGetExportTable(table: Out<'_, u64>, _id: u64) {
        table.offer(0);
        refuse_private_table()
    }

    #[also(cudaGetDriverEntryPointByVersion)]
    #[with(_ptsz)]
    fn cuGetProcAddress_v2(
        name: Text<'_>,
        out: Out<'_, u64>,
        version: i32,
        flags: u64,
        why: Out<'_, u32>,
    ) {
        let per_thread = flags == PER_THREAD_STREAM || (flags == 0 && PER_THREAD.get());
        let found = find(&name.text()?.to_string_lossy(), version, per_thread);
        why.offer(found.is_none().into());
        out.set(found.unwrap_or(0))
    }

    fn cuGetProcAddress(name: Text<'_>, out: Out<'_, u64>, version: i32, flags: u64) {
        cuGetProcAddress_v2(name, out, version, flags, Out::NULL)?;
        if out.get()? == 0 { Err(Status::NOT_FOUND) } else { Ok(()) }
    }

    #[with(_ptsz)]
    fn cudaGetDriverEntryPoint(name: Text<'_>, out: Out<'_, u64>, flags: u64, why: Out<'_, u32>) {
        cuGetProcAddress_v2(
            name,
            out,
            if caller_runtime() == 12 { 12080 } else { API_VERSION },
            flags,
            why,
        )
    }
);
