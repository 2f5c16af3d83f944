//! cuBLAS and cuBLASLt. Rows inside a macro need no code of their own at either end: the host's
//! library replays them to define its exports.

use crate::calls;

/// Whether a `cublasLtMatmulDescAttributes_t` holds a device address: a bias, a scale and the like.
pub const fn is_matmul_address(attribute: u64) -> bool {
    matches!(attribute, 8 | 11 | 17..=21 | 23 | 24 | 36)
}

/// The bytes in a `cudaDataType` that can be a scalar's.
const fn size_of_type(data_type: u128) -> u128 {
    match data_type {
        2 | 14 => 2,
        1 | 4 | 11 => 8,
        5 => 16,
        _ => 4,
    }
}

/// The bytes in `cublasGemmEx`'s alpha and beta, by `cublasComputeType_t` and the type of C. Older
/// programs give a `cudaDataType` for the first.
const fn size_of_factor(compute: u128, c_type: u128) -> u128 {
    let real = match compute {
        2 | 64 | 65 => 2,
        1 | 5 | 70 | 71 | 79 => 8,
        _ => 4,
    };
    if matches!(c_type, 4 | 5) { 2 * real } else { real }
}

/// Hands cuBLAS's rows to a macro.
#[macro_export]
macro_rules! cublas_rows { ($then:ident) => { $then! { CUBLAS in Cublas:
    0x300 Wait cublasCreate_v2(blas: New(Blas));
    0x301 Post cublasDestroy_v2(blas: Free(Blas));
    0x302 Post cublasSetStream_v2(blas: Handle(Blas), stream: Handle(Stream));
    0x303 Post cublasSetWorkspace_v2(blas: Handle(Blas), workspace: Long, size: Long);
    0x304 Set cublasSetMathMode(blas: Handle(Blas), mode: Int);
    0x305 Get cublasGetMathMode(blas: Handle(Blas), mode: Out(4));
    0x306 Set cublasSetPointerMode_v2(blas: Handle(Blas), mode: Int);
    0x307 Get cublasGetPointerMode_v2(blas: Handle(Blas), mode: Out(4));
    0x308 Set cublasSetAtomicsMode(blas: Handle(Blas), mode: Int);
    0x309 Get cublasGetVersion_v2(blas: Handle(Blas), version: Out(4));
    0x30a Get cublasGetProperty(property: Int, value: Out(4));

    0x310 Post cublasGemmEx(
        blas: Handle(Blas), ta: Int, tb: Int, m: Int, n: Int, k: Int,
        alpha: Scalar(size_of_factor(compute, c_type)), a: Long, a_type: Int, lda: Int,
        b: Long, b_type: Int, ldb: Int,
        beta: Scalar(size_of_factor(compute, c_type)), c: Long, c_type: Int, ldc: Int,
        compute: Int, algorithm: Int,
    );
    0x311 Post cublasGemmStridedBatchedEx(
        blas: Handle(Blas), ta: Int, tb: Int, m: Int, n: Int, k: Int,
        alpha: Scalar(size_of_factor(compute, c_type)), a: Long, a_type: Int, lda: Int, sa: Long,
        b: Long, b_type: Int, ldb: Int, sb: Long,
        beta: Scalar(size_of_factor(compute, c_type)), c: Long, c_type: Int, ldc: Int, sc: Long,
        batch: Int, compute: Int, algorithm: Int,
    );
    0x312 Post cublasGemmBatchedEx(
        blas: Handle(Blas), ta: Int, tb: Int, m: Int, n: Int, k: Int,
        alpha: Scalar(size_of_factor(compute, c_type)), a: Long, a_type: Int, lda: Int,
        b: Long, b_type: Int, ldb: Int,
        beta: Scalar(size_of_factor(compute, c_type)), c: Long, c_type: Int, ldc: Int,
        batch: Int, compute: Int, algorithm: Int,
    );
    0x313 Post cublasSgemmEx(
        blas: Handle(Blas), ta: Int, tb: Int, m: Int, n: Int, k: Int,
        alpha: Scalar(4), a: Long, a_type: Int, lda: Int, b: Long, b_type: Int, ldb: Int,
        beta: Scalar(4), c: Long, c_type: Int, ldc: Int,
    );
    0x314 Post cublasDotEx(
        blas: Handle(Blas), n: Int, x: Long, x_type: Int, incx: Int, y: Long, y_type: Int,
        incy: Int, result: Answer(size_of_type(result_type)), result_type: Int, compute: Int,
    );
}}}
cublas_rows!(calls);

/// Hands cuBLASLt's rows to a macro.
#[macro_export]
macro_rules! cublas_lt_rows { ($then:ident) => { $then! { CUBLAS_LT in CublasLt:
    0x400 Wait cublasLtCreate(lt: New(BlasLt));
    0x401 Post cublasLtDestroy(lt: Free(BlasLt));
    0x402 Post cublasLtMatmulDescCreate(matmul: New(Matmul), compute: Int, scale: Element);
    0x403 Post cublasLtMatmulDescDestroy(matmul: Free(Matmul));
    0x404 Post cublasLtMatrixLayoutCreate(
        layout: New(Layout), data_type: Int, rows: Long, columns: Long, ld: Long,
    );
    0x405 Post cublasLtMatrixLayoutDestroy(layout: Free(Layout));
    0x406 Describe cublasLtMatrixLayoutSetAttribute(
        layout: Handle(Layout), key: Key, value: In(size), size: Long,
    );
    0x407 Post cublasLtMatmulPreferenceCreate(preference: New(Preference));
    0x408 Post cublasLtMatmulPreferenceDestroy(preference: Free(Preference));
    0x409 Describe cublasLtMatmulPreferenceSetAttribute(
        preference: Handle(Preference), key: Key, value: In(size), size: Long,
    );
    0x40a Get cublasLtMatmulAlgoGetHeuristic(
        lt: Handle(BlasLt), matmul: Handle(Matmul), a: Handle(Layout), b: Handle(Layout),
        c: Handle(Layout), d: Handle(Layout), preference: Handle(Preference), wanted: Int,
        results: Out(wanted * 96), found: Out(4),
    );
    0x40b Post cublasLtMatmul(
        lt: Handle(BlasLt), matmul: Handle(Matmul), alpha: Scalar(size_of_type(matmul)),
        a: Long, a_layout: Handle(Layout), b: Long, b_layout: Handle(Layout),
        beta: Scalar(size_of_type(matmul)), c: Long, c_layout: Handle(Layout),
        d: Long, d_layout: Handle(Layout), algorithm: MaybeIn(64), workspace: Long, size: Long,
        stream: Handle(Stream),
    );
}}}
cublas_lt_rows!(calls);

calls! { CUBLAS_BY_HAND in CublasLt:
    0x420 Describe cublasLtMatmulDescSetAttribute(
        matmul: Handle(Matmul), key: Key, value: In(size), size: Long,
    );
}
