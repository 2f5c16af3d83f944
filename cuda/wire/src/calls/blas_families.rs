//! The cuBLAS functions that come in a version for each type of number.
//!
//! PyTorch's MAGMA links many of them and ignores their status, so refusing one that it calls
//! would give a wrong answer.

use crate::calls;

/// The bytes in a real number of the precision that the first letter after `cublas` stands for.
const fn real(name: &str) -> u128 {
    if matches!(name.as_bytes()[6], b'D' | b'Z') { 8 } else { 4 }
}

/// The bytes in a number of that letter's type, which may be complex.
const fn number(name: &str) -> u128 {
    if matches!(name.as_bytes()[6], b'C' | b'Z') { 2 * real(name) } else { real(name) }
}

/// Makes a row for each name in a family.
#[doc(hidden)]
#[macro_export]
macro_rules! families {
    ($then:ident $table:ident: $($mode:ident [$($opcode:literal $name:ident),* $(,)?] $params:tt;)*) => {
        $then! { $table in Cublas: $($($opcode $mode $name $params;)*)* }
    };
}

/// Hands the families' rows to a macro.
#[macro_export]
macro_rules! cublas_family_rows { ($then:ident) => { $crate::families! { $then CUBLAS_FAMILIES:
    Post [0x320 cublasSgemm_v2, 0x321 cublasDgemm_v2, 0x322 cublasCgemm_v2, 0x323 cublasZgemm_v2](
        blas: Handle(Blas), ta: Int, tb: Int, m: Int, n: Int, k: Int, alpha: Scalar(number(NAME)),
        a: Long, lda: Int, b: Long, ldb: Int, beta: Scalar(number(NAME)), c: Long, ldc: Int,
    );
    Post [
        0x324 cublasSgemmBatched, 0x325 cublasDgemmBatched, 0x326 cublasCgemmBatched,
        0x327 cublasZgemmBatched,
    ](
        blas: Handle(Blas), ta: Int, tb: Int, m: Int, n: Int, k: Int, alpha: Scalar(number(NAME)),
        a: Long, lda: Int, b: Long, ldb: Int, beta: Scalar(number(NAME)), c: Long, ldc: Int,
        batch: Int,
    );
    Post [
        0x328 cublasSgemmStridedBatched, 0x329 cublasDgemmStridedBatched,
        0x32a cublasCgemmStridedBatched, 0x32b cublasZgemmStridedBatched,
    ](
        blas: Handle(Blas), ta: Int, tb: Int, m: Int, n: Int, k: Int, alpha: Scalar(number(NAME)),
        a: Long, lda: Int, sa: Long, b: Long, ldb: Int, sb: Long, beta: Scalar(number(NAME)),
        c: Long, ldc: Int, sc: Long, batch: Int,
    );
    Post [0x32c cublasSgemv_v2, 0x32d cublasDgemv_v2, 0x32e cublasCgemv_v2, 0x32f cublasZgemv_v2](
        blas: Handle(Blas), ta: Int, m: Int, n: Int, alpha: Scalar(number(NAME)), a: Long, lda: Int,
        x: Long, incx: Int, beta: Scalar(number(NAME)), y: Long, incy: Int,
    );
    Post [0x330 cublasStrsm_v2, 0x331 cublasDtrsm_v2, 0x332 cublasCtrsm_v2, 0x333 cublasZtrsm_v2](
        blas: Handle(Blas), side: Int, fill: Int, ta: Int, diag: Int, m: Int, n: Int,
        alpha: Scalar(number(NAME)), a: Long, lda: Int, b: Long, ldb: Int,
    );
    Post [
        0x334 cublasStrsmBatched, 0x335 cublasDtrsmBatched, 0x336 cublasCtrsmBatched,
        0x337 cublasZtrsmBatched,
    ](
        blas: Handle(Blas), side: Int, fill: Int, ta: Int, diag: Int, m: Int, n: Int,
        alpha: Scalar(number(NAME)), a: Long, lda: Int, b: Long, ldb: Int, batch: Int,
    );
    Post [0x338 cublasSaxpy_v2, 0x339 cublasDaxpy_v2, 0x33a cublasCaxpy_v2, 0x33b cublasZaxpy_v2](
        blas: Handle(Blas), n: Int, alpha: Scalar(number(NAME)), x: Long, incx: Int, y: Long,
        incy: Int,
    );
    Post [0x33c cublasSscal_v2, 0x33d cublasDscal_v2, 0x33e cublasCscal_v2, 0x33f cublasZscal_v2](
        blas: Handle(Blas), n: Int, alpha: Scalar(number(NAME)), x: Long, incx: Int,
    );
    Post [
        0x340 cublasSgetrfBatched, 0x341 cublasDgetrfBatched, 0x342 cublasCgetrfBatched,
        0x343 cublasZgetrfBatched,
    ](
        blas: Handle(Blas), n: Int, a: Long, lda: Int, pivots: Long, info: Long, batch: Int,
    );
    Wait [
        0x344 cublasSgetrsBatched, 0x345 cublasDgetrsBatched, 0x346 cublasCgetrsBatched,
        0x347 cublasZgetrsBatched,
    ](
        blas: Handle(Blas), ta: Int, n: Int, nrhs: Int, a: Long, lda: Int, pivots: Long, b: Long,
        ldb: Int, info: Out(4), batch: Int,
    );
    Wait [
        0x348 cublasSgeqrfBatched, 0x349 cublasDgeqrfBatched, 0x34a cublasCgeqrfBatched,
        0x34b cublasZgeqrfBatched,
    ](
        blas: Handle(Blas), m: Int, n: Int, a: Long, lda: Int, tau: Long, info: Out(4), batch: Int,
    );
    Wait [
        0x34c cublasSgelsBatched, 0x34d cublasDgelsBatched, 0x34e cublasCgelsBatched,
        0x34f cublasZgelsBatched,
    ](
        blas: Handle(Blas), ta: Int, m: Int, n: Int, nrhs: Int, a: Long, lda: Int, c: Long,
        ldc: Int, info: Out(4), infos: Long, batch: Int,
    );
    Post [
        0x350 cublasSdot_v2, 0x351 cublasDdot_v2, 0x352 cublasCdotu_v2, 0x353 cublasCdotc_v2,
        0x354 cublasZdotu_v2, 0x355 cublasZdotc_v2,
    ](
        blas: Handle(Blas), n: Int, x: Long, incx: Int, y: Long, incy: Int,
        result: Answer(number(NAME)),
    );
    Post [
        0x356 cublasSasum_v2, 0x357 cublasDasum_v2, 0x358 cublasScasum_v2, 0x359 cublasDzasum_v2,
        0x35a cublasSnrm2_v2, 0x35b cublasDnrm2_v2, 0x35c cublasScnrm2_v2, 0x35d cublasDznrm2_v2,
    ](
        blas: Handle(Blas), n: Int, x: Long, incx: Int, result: Answer(real(NAME)),
    );
    Post [
        0x35e cublasIsamax_v2, 0x35f cublasIdamax_v2, 0x360 cublasIcamax_v2, 0x361 cublasIzamax_v2,
        0x362 cublasIsamin_v2, 0x363 cublasIdamin_v2, 0x364 cublasIcamin_v2, 0x365 cublasIzamin_v2,
    ](
        blas: Handle(Blas), n: Int, x: Long, incx: Int, index: Answer(4),
    );
    Post [
        0x366 cublasScopy_v2, 0x367 cublasDcopy_v2, 0x368 cublasCcopy_v2, 0x369 cublasZcopy_v2,
        0x36a cublasSswap_v2, 0x36b cublasDswap_v2, 0x36c cublasCswap_v2, 0x36d cublasZswap_v2,
    ](
        blas: Handle(Blas), n: Int, x: Long, incx: Int, y: Long, incy: Int,
    );
    Post [0x36e cublasCsscal_v2, 0x36f cublasZdscal_v2](
        blas: Handle(Blas), n: Int, alpha: Scalar(real(NAME)), x: Long, incx: Int,
    );
    Post [0x370 cublasSrot_v2, 0x371 cublasDrot_v2, 0x372 cublasCrot_v2, 0x373 cublasZrot_v2](
        blas: Handle(Blas), n: Int, x: Long, incx: Int, y: Long, incy: Int,
        cosine: Scalar(real(NAME)), sine: Scalar(number(NAME)),
    );
    Post [0x374 cublasCsrot_v2, 0x375 cublasZdrot_v2](
        blas: Handle(Blas), n: Int, x: Long, incx: Int, y: Long, incy: Int,
        cosine: Scalar(real(NAME)), sine: Scalar(real(NAME)),
    );
    Post [
        0x376 cublasSger_v2, 0x377 cublasDger_v2, 0x378 cublasCgeru_v2, 0x379 cublasCgerc_v2,
        0x37a cublasZgeru_v2, 0x37b cublasZgerc_v2,
    ](
        blas: Handle(Blas), m: Int, n: Int, alpha: Scalar(number(NAME)), x: Long, incx: Int,
        y: Long, incy: Int, a: Long, lda: Int,
    );
    Post [
        0x37c cublasSsymv_v2, 0x37d cublasDsymv_v2, 0x37e cublasCsymv_v2, 0x37f cublasZsymv_v2,
        0x380 cublasChemv_v2, 0x381 cublasZhemv_v2,
    ](
        blas: Handle(Blas), fill: Int, n: Int, alpha: Scalar(number(NAME)), a: Long, lda: Int,
        x: Long, incx: Int, beta: Scalar(number(NAME)), y: Long, incy: Int,
    );
    Post [0x382 cublasSsyr_v2, 0x383 cublasDsyr_v2, 0x384 cublasCsyr_v2, 0x385 cublasZsyr_v2](
        blas: Handle(Blas), fill: Int, n: Int, alpha: Scalar(number(NAME)), x: Long, incx: Int,
        a: Long, lda: Int,
    );
    Post [0x386 cublasCher_v2, 0x387 cublasZher_v2](
        blas: Handle(Blas), fill: Int, n: Int, alpha: Scalar(real(NAME)), x: Long, incx: Int,
        a: Long, lda: Int,
    );
    Post [
        0x388 cublasSsyr2_v2, 0x389 cublasDsyr2_v2, 0x38a cublasCsyr2_v2, 0x38b cublasZsyr2_v2,
        0x38c cublasCher2_v2, 0x38d cublasZher2_v2,
    ](
        blas: Handle(Blas), fill: Int, n: Int, alpha: Scalar(number(NAME)), x: Long, incx: Int,
        y: Long, incy: Int, a: Long, lda: Int,
    );
    Post [
        0x38e cublasStrmv_v2, 0x38f cublasDtrmv_v2, 0x390 cublasCtrmv_v2, 0x391 cublasZtrmv_v2,
        0x392 cublasStrsv_v2, 0x393 cublasDtrsv_v2, 0x394 cublasCtrsv_v2, 0x395 cublasZtrsv_v2,
    ](
        blas: Handle(Blas), fill: Int, ta: Int, diag: Int, n: Int, a: Long, lda: Int, x: Long,
        incx: Int,
    );
    Post [
        0x396 cublasSsymm_v2, 0x397 cublasDsymm_v2, 0x398 cublasCsymm_v2, 0x399 cublasZsymm_v2,
        0x39a cublasChemm_v2, 0x39b cublasZhemm_v2,
    ](
        blas: Handle(Blas), side: Int, fill: Int, m: Int, n: Int, alpha: Scalar(number(NAME)),
        a: Long, lda: Int, b: Long, ldb: Int, beta: Scalar(number(NAME)), c: Long, ldc: Int,
    );
    Post [0x39c cublasSsyrk_v2, 0x39d cublasDsyrk_v2, 0x39e cublasCsyrk_v2, 0x39f cublasZsyrk_v2](
        blas: Handle(Blas), fill: Int, ta: Int, n: Int, k: Int, alpha: Scalar(number(NAME)),
        a: Long, lda: Int, beta: Scalar(number(NAME)), c: Long, ldc: Int,
    );
    Post [0x3a0 cublasCherk_v2, 0x3a1 cublasZherk_v2](
        blas: Handle(Blas), fill: Int, ta: Int, n: Int, k: Int, alpha: Scalar(real(NAME)), a: Long,
        lda: Int, beta: Scalar(real(NAME)), c: Long, ldc: Int,
    );
    Post [
        0x3a2 cublasSsyr2k_v2, 0x3a3 cublasDsyr2k_v2, 0x3a4 cublasCsyr2k_v2, 0x3a5 cublasZsyr2k_v2,
    ](
        blas: Handle(Blas), fill: Int, ta: Int, n: Int, k: Int, alpha: Scalar(number(NAME)),
        a: Long, lda: Int, b: Long, ldb: Int, beta: Scalar(number(NAME)), c: Long, ldc: Int,
    );
    Post [0x3a6 cublasCher2k_v2, 0x3a7 cublasZher2k_v2](
        blas: Handle(Blas), fill: Int, ta: Int, n: Int, k: Int, alpha: Scalar(number(NAME)),
        a: Long, lda: Int, b: Long, ldb: Int, beta: Scalar(real(NAME)), c: Long, ldc: Int,
    );
    Post [0x3a8 cublasStrmm_v2, 0x3a9 cublasDtrmm_v2, 0x3aa cublasCtrmm_v2, 0x3ab cublasZtrmm_v2](
        blas: Handle(Blas), side: Int, fill: Int, ta: Int, diag: Int, m: Int, n: Int,
        alpha: Scalar(number(NAME)), a: Long, lda: Int, b: Long, ldb: Int, c: Long, ldc: Int,
    );
}}}
cublas_family_rows!(calls);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn factors_and_results_have_the_sizes_in_cublas_api_h() {
        for (call, expected) in [
            (&cublasSgemm_v2, &[4, 4][..]),
            (&cublasDgemm_v2, &[8, 8]),
            (&cublasCgemm_v2, &[8, 8]),
            (&cublasZgemm_v2, &[16, 16]),
            (&cublasZher2k_v2, &[16, 8]),
            (&cublasCrot_v2, &[4, 8]),
            (&cublasCsscal_v2, &[4]),
            (&cublasScnrm2_v2, &[4]),
            (&cublasDzasum_v2, &[8]),
            (&cublasIzamax_v2, &[4]),
        ] {
            let lengths = call.measure(call.params.iter().map(|&param| (param, 0))).unwrap();
            let lengths: Vec<_> = lengths.into_iter().filter(|&length| length != 0).collect();
            assert_eq!(lengths, expected, "{}", call.name);
        }
    }
}
