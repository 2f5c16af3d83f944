//! Programs that run to their end.

use serde_json::Value;

use crate::common::{fails, succeeds};
use crate::{remarks, run, stats, waits};

const DXPU: &str = env!("CARGO_BIN_EXE_dxpu");

#[test]
fn memory_streams_events_and_graphs_work_over_shm() {
    let cases = "properties copies rows slices graph threads forks mistakes reset driver";
    let output = succeeds(&mut run(&format!("--executor cpu -- ./memory {cases}")));
    assert_eq!(output, "dxpu CPU executor\n");
}

#[test]
fn they_work_over_udp_with_posted_writes_and_the_older_runtime() {
    let flags = "--executor cpu --transport udp --copy-in writes";
    let said = remarks(&mut run(&format!("{flags} -- ./memory12 properties copies rows")));
    assert!(said.contains("private pool") && said.contains("executor cpu, over udp"), "{said}");
}

#[test]
fn streams_and_threads_wait_for_what_they_must_and_no_more() {
    let cases = "order legacy overtaking bystander host_functions_may_not_call capture recapture";
    for flags in ["--transport shm", "--transport udp --copy-in writes"] {
        succeeds(&mut run(&format!("--executor cpu {flags} -- timeout 120 ./streams {cases}")));
    }
}

#[test]
fn what_is_lacking_is_refused_and_named_once() {
    let said = remarks(&mut run("--executor cpu -- ./memory refusals"));
    for cause in
        ["cudaMallocManaged is not", "cuCtxSetLimit is not", "-cudart shared", "runs no kernels"]
    {
        assert_eq!(said.matches(cause).count(), 1, "{said}");
    }
}

#[test]
fn a_program_is_told_where_it_strays_from_the_pooled_gpu() {
    let said =
        remarks(&mut run("--executor cuda -- ./kernels passes_host_memory opens_the_local_driver"));
    assert!(said.contains("add was given pinned host memory"), "{said}");
    assert_eq!(said.matches("bypassed the pooled GPU").count(), 1, "{said}");
    let said = fails(1, &mut run("--executor cpu -- ./memory11 properties"));
    assert!(said.contains("older than 12"), "{said}");
}

#[test]
fn each_way_of_hiding_latency_can_be_switched_off() {
    for (flag, expected) in [
        ("--pipelining on", [0, 0, 0]),
        ("--pipelining off", [10, 10, 0]),
        ("--shadow-handles off", [10, 0, 0]),
        ("--local-getters off", [0, 0, 10]),
    ] {
        let stats =
            stats(&mut run(&format!("--executor cpu --json --stats {flag} ./memory chatter")));
        assert_eq!(
            ["cuStreamCreate", "cuMemset", "Ping"].map(|call| waits(&stats, call)),
            expected
        );
    }
}

#[test]
fn kernels_get_their_arguments_and_print_in_turn() {
    let output = succeeds(&mut run("--executor cuda -- ./kernels launches reads_a_node"));
    assert_eq!(output, "before\nhi\nbetween\nhi\nafter\nhi\nlast\n");
}

#[test]
fn the_box_links_and_sends_back_its_log() {
    succeeds(&mut run("--executor cuda -- ./kernels links"));
}

#[test]
fn a_wait_for_a_stream_ends_with_its_kernel_or_its_fault() {
    succeeds(&mut run("--executor cuda -- ./kernels quiet_module"));
}

#[test]
fn a_large_module_crosses_once() {
    let cache = tempfile::tempdir().unwrap();
    let loads = [0, 1].map(|_| {
        let mut command = run("--executor cuda --json --stats -- ./kernels large_module");
        let stats = stats(command.env("DXPU_MODULE_CACHE", cache.path()));
        waits(&stats, "Load") - waits(&stats, "LoadKept")
    });
    assert_eq!(loads, [1, 0]);
}

#[test]
fn the_bandwidth_test_verifies_and_a_long_round_trip_limits_it() {
    let mut command = run("--executor cpu --profile paper --rtt 2ms --");
    command.args([DXPU, "bandwidth-test", "--json", "--htod", "--size", "400kB"]);
    let report: Value = serde_json::from_str(&succeeds(&mut command)).unwrap();
    let (measured, limit) = (report["copies"][0]["gb_s"].as_f64().unwrap(), 140.0 * 128.0 / 2e6);
    assert!(measured < 2.0 * limit, "{measured} GB/s");

    let mut command = run("--executor cpu --");
    command.args([DXPU, "bandwidth-test", "--csv", "--dtoh", "--duplex", "--size", "4KiB"]);
    let csv = succeeds(&mut command);
    assert!(csv.starts_with("bandwidthTest-D2H-Pinned, Bandwidth = "), "{csv}");
    assert!(csv.ends_with("Size = 4096 bytes, NumDevsUsed = 1\n"), "{csv}");
}

#[test]
fn the_programs_status_is_kept_and_wrong_calls_are_refused() {
    fails(7, run("--executor cpu -- sh -c").arg("./memory properties && exit 7"));
    assert!(fails(2, &mut run("--rtt 1s -- true")).contains("--rtt"));
    assert!(fails(2, &mut run("--host host0 -- true")).contains("needs a pool"));
    assert!(fails(1, &mut run("--executor cpu -- ./absent")).contains("./absent"));
}
