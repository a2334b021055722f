//! `sidestep doctor`.

use std::process::Command;

use serde_json::Value;

use crate::install::{Install, finish};

#[track_caller]
fn findings(command: &mut Command, status: i32) -> Vec<Value> {
    let document = finish(command.env("UCX_NET_DEVICES", "lo")).json(status);
    document["findings"].as_array().unwrap().clone()
}

fn with_status<'a>(findings: &'a [Value], check: &str, status: &str) -> Vec<&'a Value> {
    findings.iter().filter(|found| found["check"] == check && found["status"] == status).collect()
}

#[test]
fn offline_it_tests_shared_memory_and_waits_for_no_rank() {
    let install = Install::new();
    let mut command = install.sidestep("doctor --offline --json");
    let findings = findings(command.envs([("RANK", "1"), ("WORLD_SIZE", "2")]), 0);
    assert_eq!(
        with_status(&findings, "self_test", "ok")[0]["detail"],
        "2 threads got the right sums over shm"
    );
    assert_eq!(with_status(&findings, "across_ranks", "skipped").len(), 1);
    let manual = include_str!("../../../docs/install.md");
    for check in findings.iter().map(|found| found["check"].as_str().unwrap()) {
        assert!(manual.contains(&format!("`{check}`")), "the manual lacks {check}");
    }
}

#[test]
fn the_self_test_leaves_no_report_and_no_trace() {
    let install = Install::new();
    let records = install.path("records");
    let mut command = install.sidestep("doctor --offline --json");
    findings(command.envs([("SIDESTEP_REPORT", &records), ("SIDESTEP_TRACE", &records)]), 0);
    assert!(!records.exists());
}

#[test]
fn each_fault_is_found_and_has_a_fix() {
    let install = Install::bare("bin");
    install.shared_library("mpi/libmpi.so", "int PMPI_Alltoall;");
    let variables = [
        ("LD_LIBRARY_PATH", "mpi"),
        ("SIDESTEP_FLOW", "fast"),
        ("SIDESTEP_SKIPS", "1"),
        ("SIDESTEP_TRANSPORT", "verbs"),
        ("SIDESTEP_DEVICE", "no_such_device"),
    ];
    let findings = findings(install.sidestep("doctor --json").envs(variables), 1);
    for (check, status, count) in [
        ("library", "problem", 1),
        ("mpi", "warning", 1),
        ("settings", "problem", 2),
        ("settings", "warning", 1),
        ("self_test", "problem", 1),
    ] {
        let found = with_status(&findings, check, status);
        assert_eq!(found.len(), count, "{found:?}");
        assert!(found.iter().all(|found| found["fix"].is_string()), "{found:?}");
    }
}
