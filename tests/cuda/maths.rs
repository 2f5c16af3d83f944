//! cuBLAS, cuBLASLt, cuDNN and NVML.

use std::fs;

use tempfile::TempDir;

use crate::{remarks, run, stats, waits};

/// How often each of these calls waited in these cases of maths.c.
#[track_caller]
fn waits_in<const N: usize>(cases: &str, calls: [&str; N]) -> [u64; N] {
    let stats = stats(&mut run(&format!("--executor cpu --json --stats -- ./maths {cases}")));
    calls.map(|call| waits(&stats, call))
}

#[test]
fn calls_reach_the_boxs_libraries_and_steady_ones_do_not_wait() {
    let calls = ["cublasSaxpy", "cublasLtMatrix", "cudnnBackendCreate", "cudnnBackendExecute"];
    assert_eq!(waits_in("blas heuristics dnn labels gauges", calls), [0, 0, 2, 1]);
}

#[test]
fn a_recurrent_network_asks_each_question_once() {
    let calls = ["cudnnGetRNNWeightParams", "cudnnGetTensorNd", "cudnnGetRNNTempSpaceSizes"];
    let stats = stats(&mut run("--executor cpu --json --stats -- ./maths recurrent"));
    assert_eq!(calls.map(|call| waits(&stats, call)), [2, 2, 2]);
    assert!(stats["commands"].as_u64().unwrap() < 200, "repeats were sent: {stats}");
}

#[test]
fn a_bias_that_moves_but_stays_aligned_needs_no_new_heuristics() {
    assert_eq!(waits_in("biases", ["cublasLtMatmulAlgoGetHeuristic"]), [3]);
}

#[test]
fn host_addresses_never_reach_a_library_or_the_gpu() {
    let said = remarks(&mut run("--executor cpu -- ./maths misplaced"));
    for call in ["cublasSaxpy_v2", "cublasLtMatmul", "cublasLtMatmulDescSetAttribute"] {
        assert!(said.contains(&format!("{call} failed in the box")), "{said}");
    }
}

#[test]
fn another_version_is_named_before_the_library_is_used() {
    let packages = TempDir::new().unwrap();
    fs::create_dir(packages.path().join("nvidia_cudnn_cu13-9.19.0.56.dist-info")).unwrap();
    let said = remarks(run("--executor cpu -- ./maths idle").env("PYTHONPATH", packages.path()));
    assert!(said.contains("came with cuDNN 9.19.0, but the box runs 9.1.0"), "{said}");
}

#[test]
fn the_box_loads_only_the_libraries_that_a_program_links() {
    let unlinked = stats(&mut run("--executor cpu --json --stats -- ./memory properties"));
    assert_eq!(waits(&unlinked, "OpenLibrary"), 0);
    assert_eq!(waits_in("idle", ["OpenLibrary"]), [2]);
}

#[test]
fn a_missing_library_is_named() {
    let (mut command, empty) =
        (run("--executor cpu -- ./maths no_library"), TempDir::new().unwrap());
    // Not a library, so that the box finds none even on a machine that has cuDNN.
    fs::write(empty.path().join("libcudnn.so.9"), "").unwrap();
    let said = remarks(command.env("DXPU_CUDA_LIBRARY_PATH", empty.path()));
    assert!(said.contains("the box has no cuDNN"), "{said}");
}

#[test]
fn a_launcher_that_counts_gpus_leaves_the_gpu_to_its_child() {
    remarks(&mut run("--executor cpu -- ./maths launcher"));
}
