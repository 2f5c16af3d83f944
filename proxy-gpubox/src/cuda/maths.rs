//! cuBLAS, cuBLASLt and cuDNN: loading them, and the calls that a row cannot describe alone.

use std::cmp::Reverse;
use std::collections::HashMap;

use dxpu_cuda_wire::calls::{
    self, DNN_TYPE_DESCRIPTOR, DNN_TYPE_HANDLE, count_labels, size_of_attribute,
};
use dxpu_cuda_wire::{Handles, Kind, Library, Mode, Param, Result, Status};

use super::Error;
use super::driver::{Shared, cu};
use super::gauges::Gauges;
use super::session::{Request, Session};

/// `CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS` and `CUDNN_TYPE_VOID_PTR`.
const DATA_POINTERS: u32 = 1001;
const POINTER: u32 = 6;
/// `CUDNN_ATTR_VARIANT_PACK_WORKSPACE`.
const WORKSPACE: u64 = 1003;
/// `CUBLASLT_MATMUL_DESC_POINTER_MODE` and `CUBLASLT_MATMUL_DESC_EMULATION_DESCRIPTOR`.
const POINTER_MODE: u32 = 2;
const EMULATION: u64 = 38;
/// The most elements of an attribute that the host may ask for. A serialised plan is the longest.
const MAX_ELEMENTS: u64 = 64 << 20;

#[derive(Default)]
pub(super) struct Maths {
    loaded: HashMap<Library, Shared>,
    /// The stream of each cuBLAS and cuDNN handle, all real.
    streams: HashMap<u64, u64>,
    /// The values that each real variant pack passes by value, and so points to.
    values: HashMap<u64, Vec<u64>>,
    gauges: Option<Gauges>,
}

impl Maths {
    pub(super) fn library(&self, library: Library) -> Result<&Shared> {
        self.loaded.get(&library).ok_or(Status::NOT_INITIALIZED)
    }

    fn open(&mut self, library: Library) -> std::result::Result<[u64; 2], Error> {
        let (names, versions): (&[_], _) = match library {
            Library::Cublas => {
                (&["libcublas.so.13", "libcublas.so.12"], ["", "cublasGetCudartVersion"])
            }
            Library::CublasLt => (
                &["libcublasLt.so.13", "libcublasLt.so.12"],
                ["cublasLtGetVersion", "cublasLtGetCudartVersion"],
            ),
            _ => (&["libcudnn.so.9"], ["cudnnGetVersion", "cudnnGetCudartVersion"]),
        };
        let shared = Shared::open(names[0]).or_else(|error| {
            names.get(1).and_then(|older| Shared::open(older).ok()).ok_or(error)
        })?;
        // SAFETY: these functions take no arguments.
        let mut found = versions.map(|name| unsafe { shared.invoke(name, &[], &[]) }.unwrap_or(0));
        if library == Library::Cublas {
            for property in 0..3 {
                let mut part = 0u32;
                cu!(shared, cublasGetProperty(property, &raw mut part))?;
                found[0] = found[0] * 100 + u64::from(part);
            }
        }
        self.loaded.insert(library, shared);
        Ok(found)
    }

    /// Frees the host memory behind the handles that a program left open.
    pub(super) fn forget(&mut self, handles: &Handles) {
        let mut rows: Vec<_> = calls::all().collect();
        // Descriptors go before the handles that they were made with, whose rows come first.
        rows.sort_by_key(|row| Reverse(row.opcode));
        for row in rows {
            if let (&[Param::Free(kind)], Ok(library)) = (row.params, self.library(row.library)) {
                for real in handles.all(kind) {
                    // SAFETY: a live handle of the kind that the function takes.
                    let _ = unsafe { library.call(row.name, &[], &[real]) };
                }
            }
        }
        self.streams.clear();
        self.values.clear();
    }
}

fn holds_handles(attribute_type: u64) -> bool {
    matches!(attribute_type as u32, DNN_TYPE_HANDLE | DNN_TYPE_DESCRIPTOR)
}

/// Refuses an attribute that holds an address in the host program, which the library would follow.
/// A null one is harmless, as is an empty C++ vector, which starts with one.
fn check_attribute(request: &Request<'_>) -> Result {
    let (value, is_hosts) = match *request.frame.arguments() {
        [_, _, kind, _, _] if holds_handles(kind) => return Err(Status::INVALID_VALUE),
        [_, name, kind, _, _] => (4, kind == u64::from(POINTER) && name != WORKSPACE),
        _ => (2, request.frame.arguments()[1] == EMULATION),
    };
    let is_set = request.frame.bytes(value).iter().any(|&byte| byte != 0);
    if is_hosts && is_set { Err(Status::NOT_SUPPORTED) } else { Ok(()) }
}

impl Session {
    pub(super) fn run_maths(&mut self, request: &mut Request<'_>) -> Result {
        let first = request.frame.arguments().first().copied().unwrap_or(0);
        match request.call.name {
            "OpenLibrary" => return self.open_library(request),
            "ReadGauge" => return self.read_gauge(request),
            "cublasSetStream_v2" | "cudnnSetStream" => {
                self.maths.streams.insert(first, request.stream().unwrap_or(0));
                return self.forward(request);
            }
            "cudnnBackendDestroyDescriptor" => drop(self.maths.values.remove(&first)),
            "cudnnBackendSetAttribute" | "cublasLtMatmulDescSetAttribute" => {
                check_attribute(request)?
            }
            "cudnnCTCLoss" | "cudnnGetCTCLossWorkspaceSize" => self.check_labels(request)?,
            _ if request.call.library == Library::Executor => return self.run_backend(request),
            _ => self.check_scalars(request)?,
        }
        let on_handle = matches!(
            request.call.params.first(),
            Some(Param::Handle(Kind::Blas | Kind::BlasLt | Kind::Dnn))
        );
        let computes = request.call.mode == Mode::Post && request.call.params.len() > 3;
        if self.timing.is_some()
            && on_handle
            && (computes || request.call.name == "cudnnBackendExecute")
        {
            let stream =
                request.stream().or_else(|| self.maths.streams.get(&first).copied()).unwrap_or(0);
            // The host may have ended the stream since it set it.
            if stream <= Handles::LEGACY_STREAM
                || self.handles.all(Kind::Stream).any(|live| live == stream)
            {
                return self.timed_kernel(stream, |session| session.forward(request));
            }
        }
        self.forward(request)
    }

    fn open_library(&mut self, request: &mut Request<'_>) -> Result {
        let [index] = request.arguments();
        match self.maths.open(*Library::MATHS.get(index as usize).ok_or(Status::NOT_SUPPORTED)?) {
            Ok(versions) => request.reply.extend_from_slice(bytemuck::bytes_of(&versions)),
            Err(error) => {
                request.reply.extend_from_slice(error.to_string().as_bytes());
                return Err(Status::FILE_NOT_FOUND);
            }
        }
        Ok(())
    }

    fn read_gauge(&mut self, request: &Request<'_>) -> Result {
        let [ordinal, gauge, which, reading] = request.arguments();
        let gauges = match &mut self.maths.gauges {
            Some(gauges) => gauges,
            none => none.insert(Gauges::open(&self.driver, ordinal)?),
        };
        gauges.read(gauge, which, reading)
    }

    /// cuDNN reads as many lengths as the tensor's batch has, and as many labels as they add up to.
    fn check_labels(&self, request: &Request<'_>) -> Result {
        let &[_, tensor, .., batch, count] = request.frame.arguments() else {
            return Err(Status::INVALID_VALUE);
        };
        let (mut data_type, mut rank, mut sizes, mut strides) = (0u32, 0u32, [0u32; 3], [0u32; 3]);
        cu!(
            self.maths.library(Library::Cudnn)?,
            cudnnGetTensorNdDescriptor(
                tensor,
                3,
                &raw mut data_type,
                &raw mut rank,
                &raw mut sizes,
                &raw mut strides
            )
        )?;
        let labels = count_labels(bytemuck::cast_slice(request.frame.bytes(4)));
        let fits = rank == 3 && u64::from(sizes[1]) == batch && labels == Some(count as u32);
        if fits { Ok(()) } else { Err(Status::INVALID_VALUE) }
    }

    /// Each factor and result must be where the library's pointer mode says. Else the library would
    /// read a device address as the box's own, or the GPU would use the frame after it has been reused.
    fn check_scalars(&self, request: &Request<'_>) -> Result {
        let scalars =
            || request.fields().filter(|(param, _)| matches!(param, Param::Scalar | Param::Answer));
        if scalars().next().is_none() {
            return Ok(());
        }
        let (library, arguments) =
            (self.maths.library(request.call.library)?, request.frame.arguments());
        let (mut mode, mut written) = (0u32, 0u64);
        match request.call.library {
            Library::Cublas => cu!(library, cublasGetPointerMode_v2(arguments[0], &raw mut mode))?,
            Library::CublasLt => cu!(
                library,
                cublasLtMatmulDescGetAttribute(
                    arguments[1],
                    POINTER_MODE,
                    &raw mut mode,
                    4,
                    &raw mut written
                )
            )?,
            _ => {}
        }
        let fits = |(index, (_, word)): (usize, (Param, u64))| match (mode, index) {
            // cuBLASLt's beta is unused in mode 3, and the host's in mode 4.
            (3, 1) => true,
            (0, _) | (4, 1) => word == 0,
            _ => word != 0,
        };
        if scalars().enumerate().all(fits) { Ok(()) } else { Err(Status::INVALID_VALUE) }
    }

    fn run_backend(&mut self, request: &mut Request<'_>) -> Result {
        let cudnn = self.maths.loaded.get(&Library::Cudnn).ok_or(Status::NOT_INITIALIZED)?;
        match (request.call.name, request.frame.arguments()) {
            ("DnnSetHandle", &[descriptor, name, dnn]) => {
                cu!(
                    cudnn,
                    cudnnBackendSetAttribute(descriptor, name, DNN_TYPE_HANDLE, 1, &raw const dnn)
                )
            }
            ("DnnSetDescriptors", &[descriptor, name, count, values]) => {
                cu!(
                    cudnn,
                    cudnnBackendSetAttribute(descriptor, name, DNN_TYPE_DESCRIPTOR, count, values)
                )
            }
            ("DnnSetPointers", &[pack, count, _, again]) => {
                let entries: &[[u64; 2]] = bytemuck::cast_slice(request.frame.bytes(2));
                let values = entries.iter().map(|&[_, word]| word);
                if again != 0 {
                    let cells = self.maths.values.get_mut(&pack);
                    let cells = cells.filter(|cells| cells.len() == entries.len());
                    let cells = cells.ok_or(Status::INVALID_VALUE)?;
                    cells.iter_mut().zip(values).for_each(|(cell, value)| *cell = value);
                    return Ok(());
                }
                let cells: Vec<u64> = values.collect();
                let point = |(&[by_value, word], cell): (&[u64; 2], &u64)| {
                    if by_value == 0 { word } else { &raw const *cell as u64 }
                };
                let pointers: Vec<u64> = entries.iter().zip(&cells).map(point).collect();
                cu!(
                    cudnn,
                    cudnnBackendSetAttribute(
                        pack,
                        DATA_POINTERS,
                        POINTER,
                        count,
                        pointers.as_ptr()
                    )
                )?;
                // Only now: a pack that refuses new pointers keeps its old ones.
                self.maths.values.insert(pack, cells);
                Ok(())
            }
            ("DnnGetValues", &[descriptor, name, kind, room]) => {
                if holds_handles(kind) || room > MAX_ELEMENTS {
                    return Err(Status::NOT_SUPPORTED);
                }
                let (size, mut count) = (size_of_attribute(kind.into()) as usize, room);
                let mut values = vec![0u128; (room as usize * size).div_ceil(16) + 4];
                let array = if room == 0 { 0 } else { values.as_mut_ptr() as u64 };
                cu!(
                    cudnn,
                    cudnnBackendGetAttribute(descriptor, name, kind, room, &raw mut count, array)
                )?;
                request.reply.extend_from_slice(&count.to_le_bytes());
                request.reply.extend_from_slice(
                    &bytemuck::cast_slice(&values)[..count.min(room) as usize * size],
                );
                Ok(())
            }
            ("DnnGetDescriptors", &[descriptor, name, room, count, values]) => {
                let before = request.frame.bytes(4).to_vec();
                cu!(
                    cudnn,
                    cudnnBackendGetAttribute(
                        descriptor,
                        name,
                        DNN_TYPE_DESCRIPTOR,
                        room,
                        count,
                        values
                    )
                )?;
                // It fills the host's descriptors. One of its own would have no shadow.
                if request.frame.bytes(4) == before { Ok(()) } else { Err(Status::NOT_SUPPORTED) }
            }
            ("DnnLastError", &[text, size]) => {
                // SAFETY: the frame has `size` bytes at `text`.
                unsafe { cudnn.invoke("cudnnGetLastErrorString", &[], &[text, size]) }.map(drop)
            }
            _ => Err(Status::NOT_SUPPORTED),
        }
    }
}
