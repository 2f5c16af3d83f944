//! The network's flags, on private pools.

use serde_json::Value;

use crate::common::{dxpu, fails, succeeds};

fn bench(flags: &str) -> Value {
    let mut command = dxpu(&["bench", "--json"]);
    let report: Value = serde_json::from_str(&succeeds(command.args(flags.split(' ')))).unwrap();
    assert_eq!(report["verified"], true);
    report
}

#[test]
fn every_byte_is_right_under_a_tenth_of_every_fault() {
    for path in ["shm --encrypt on", "udp --mtu 1500", "eth --cables 2 --encrypt on"] {
        let faults = "--loss 10% --corrupt 10% --duplicate 10% --reorder 10% --timeout 30s";
        let report = bench(&format!("--size 30KB {faults} --transport {path}"));
        assert_eq!(report["encrypted"], path.contains("--encrypt"));
        assert_eq!(report["bare_gb_s"].is_f64(), !path.starts_with("shm"));
        for counter in ["retransmits", "dropped_corrupt"] {
            assert!(report["counters"][counter].as_u64() > Some(0), "{path}: {counter}");
        }
    }
}

#[test]
fn an_outage_holds_a_copy_up_for_as_long_as_it_lasts_unless_there_is_another_cable() {
    let stall = |flags| {
        let report =
            bench(&format!("--clock virtual --size 256KiB --rate 5Gbps --outage 20ms {flags}"));
        report["outage_stall"]["worst_ms"].as_f64().unwrap()
    };
    assert!(stall("--outage-way to-host") >= 20.0);
    assert!(stall("--cables 2 --outage-cable 0") < 10.0);
}

#[test]
fn copies_get_through_beside_a_flood() {
    let flooded = &bench("--flood --size 100KB --timeout 30s")["flooded"];
    for key in ["h2d_gb_s", "d2h_gb_s", "flood_tlps_s"] {
        assert!(flooded[key].as_f64() > Some(0.0), "{flooded}");
    }
}

#[test]
fn flags_that_cannot_work_together_are_refused() {
    for (line, why) in [
        ("bench --cables 2", "needs --transport udp or eth"),
        ("bench --lanes 2 --clock virtual", "needs the wall clock"),
        ("bench --transport udp --outage 1ms --outage-cable 1", "the path has 1"),
        ("box --vlan 5", "needs --transport eth"),
        ("box --transport eth --listen 127.0.0.1", "needs --transport udp"),
        ("box --transport eth --interface nothing9", "no interface nothing9"),
        ("box --cables 2", "needs 2 of --listen"),
        ("box --listen 192.0.2.77", "--listen 192.0.2.77: "),
    ] {
        let error = fails(2, dxpu(&[]).args(line.split(' ')));
        assert!(error.contains(why), "{line}: {error}");
    }
}
