//! cuBLAS and cuBLASLt.

use std::ffi::{CStr, c_char};

use dxpu_cuda_wire::{cublas_family_rows, cublas_lt_rows, cublas_rows};

use super::copy::cudaMemcpy2DAsync;
use super::maths::forward;
use super::stream::cuStreamSynchronize;
use crate::ffi::{In, Word};
use crate::session::state;

/// `CUBLASLT_MATMUL_DESC_SCALE_TYPE`.
const SCALE_TYPE: u32 = 1;
/// `cudaMemcpyDefault`.
const EITHER_WAY: u32 = 4;

cublas_rows!(forward);
cublas_family_rows!(forward);
cublas_lt_rows!(forward);

export!(
    fn cublasLtMatmulDescSetAttribute(matmul: u64, key: u32, value: In<'_, u32>, size: u64) {
        call!(cublasLtMatmulDescSetAttribute(matmul, key, value, size))?;
        if key == SCALE_TYPE && size == 4 {
            state()?.handles.set(matmul, value.get()?.word());
        }
        Ok(())
    }

    #[also(cublasGetMatrixAsync)]
    fn cublasSetMatrixAsync(
        rows: u32,
        columns: u32,
        size: u32,
        from: u64,
        from_rows: u32,
        to: u64,
        to_rows: u32,
        stream: u64,
    ) {
        let bytes = |count: u32| u64::from(count) * u64::from(size);
        cudaMemcpy2DAsync(
            to,
            bytes(to_rows),
            from,
            bytes(from_rows),
            bytes(rows),
            columns.into(),
            EITHER_WAY,
            stream,
        )
    }

    #[also(cublasGetMatrix)]
    fn cublasSetMatrix(
        rows: u32,
        columns: u32,
        size: u32,
        from: u64,
        from_rows: u32,
        to: u64,
        to_rows: u32,
    ) {
        cublasSetMatrixAsync(rows, columns, size, from, from_rows, to, to_rows, 0)?;
        cuStreamSynchronize(0)
    }

    #[also(cublasGetVectorAsync)]
    fn cublasSetVectorAsync(
        count: u32,
        size: u32,
        from: u64,
        from_step: u32,
        to: u64,
        to_step: u32,
        stream: u64,
    ) {
        cublasSetMatrixAsync(1, count, size, from, from_step, to, to_step, stream)
    }

    #[also(cublasGetVector)]
    fn cublasSetVector(count: u32, size: u32, from: u64, from_step: u32, to: u64, to_step: u32) {
        cublasSetMatrix(1, count, size, from, from_step, to, to_step)
    }
);

fn status_name(code: u32) -> &'static CStr {
    match code {
        0 => c"CUBLAS_STATUS_SUCCESS",
        1 => c"CUBLAS_STATUS_NOT_INITIALIZED",
        3 => c"CUBLAS_STATUS_ALLOC_FAILED",
        7 => c"CUBLAS_STATUS_INVALID_VALUE",
        8 => c"CUBLAS_STATUS_ARCH_MISMATCH",
        11 => c"CUBLAS_STATUS_MAPPING_ERROR",
        13 => c"CUBLAS_STATUS_EXECUTION_FAILED",
        15 => c"CUBLAS_STATUS_NOT_SUPPORTED",
        _ => c"CUBLAS_STATUS_INTERNAL_ERROR",
    }
}

macro_rules! status_names {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(code: u32) -> *const c_char {
            status_name(code).as_ptr()
        }
    )*};
}

status_names!(cublasGetStatusName cublasGetStatusString cublasLtGetStatusName cublasLtGetStatusString);
