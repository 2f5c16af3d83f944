//! What the stand-ins for the maths libraries share.

use std::sync::OnceLock;

use dxpu_cuda_wire::{Library, Result, Status};

use super::linked::is_linked;
use crate::ffi::say;
use crate::session::session;

/// Each of `Library::MATHS`: its name, and the major version whose API is here.
const LIBRARIES: [(&str, u64); 3] = [("cuBLAS", 13), ("cuBLASLt", 13), ("cuDNN", 9)];
/// How the name of each one's file starts.
const FILES: [&str; 3] = ["libcublas.so", "libcublasLt.so", "libcudnn.so"];

fn dotted(version: u64) -> String {
    format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)
}

/// Has the box load the libraries that the program is linked with, as its own loader would have, so
/// that one that is missing or of another version is named at the start.
pub(crate) fn open_linked() {
    for (library, file) in Library::MATHS.into_iter().zip(FILES) {
        if is_linked(file) {
            let _ = open(library);
        }
    }
}

/// Has the box load a library, the first time. Returns its version, and that of its runtime.
pub(super) fn open(library: Library) -> Result<[u64; 2]> {
    static OPENED: [OnceLock<Result<[u64; 2]>>; 3] = [const { OnceLock::new() }; 3];
    let index = Library::MATHS.iter().position(|&maths| maths == library).expect("a maths library");
    let session = session()?;
    *OPENED[index].get_or_init(|| {
        let ((name, major), reply) = (LIBRARIES[index], exchange!(None, OpenLibrary(index)));
        if reply.result == Err(Status::FILE_NOT_FOUND) {
            let why = String::from_utf8_lossy(&reply.bytes);
            say(format!(
                "the box has no {name} ({why}); name its folder with `dxpu box --cuda-libraries`, \
                 or for a private pool in DXPU_CUDA_LIBRARY_PATH"
            ));
        }
        let versions: [u64; 2] =
            bytemuck::try_pod_read_unaligned(&reply.into_result()?).map_err(|_| Status::UNKNOWN)?;
        let (found, wanted) = (versions[0], session.settings.versions[index]);
        if wanted != 0 && wanted != found {
            say(format!(
                "the program came with {name} {}, but the box runs {}",
                dotted(wanted),
                dotted(found)
            ));
        } else if wanted == 0 && found / 10000 != major {
            say(format!(
                "the program may expect {name} {major}, but the box runs {}",
                dotted(found)
            ));
        }
        Ok(versions)
    })
}

/// Exports each row of a table of calls as it stands.
macro_rules! forward {
    ($table:ident in $library:ident: $(
        $opcode:literal $mode:ident $name:ident($($param:ident: $kind:ident $(($($detail:tt)*))?),* $(,)?);
    )*) => {$(
        export!(
            fn $name($($param: forward!(@type $kind)),*) {
                $crate::api::maths::open(dxpu_cuda_wire::Library::$library)?;
                call!($name($($param),*))
            }
        );
    )*};
    (@type Real) => { f64 };
    (@type $other:ident) => { u64 };
}
pub(super) use forward;

/// Exports a library's version and its runtime's, which are 0 if the box cannot load it.
macro_rules! versions {
    ($($name:ident: $library:ident[$index:literal];)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> u64 {
            open(Library::$library).map_or(0, |versions| versions[$index])
        }
    )*};
}

versions! {
    cublasGetCudartVersion: Cublas[1];
    cublasLtGetVersion: CublasLt[0];
    cublasLtGetCudartVersion: CublasLt[1];
    cudnnGetVersion: Cudnn[0];
    cudnnGetCudartVersion: Cudnn[1];
}
