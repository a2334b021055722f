//! Runs the benchmark under `mpirun`, which must belong to the `mpicc` that it was built with.

mod tune;
mod without_mpi;

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

const BENCH: &str = env!("CARGO_BIN_EXE_sidestep-bench");

fn mpirun(ranks: usize) -> Command {
    let mut command = Command::new("timeout");
    command.args(["120", "mpirun", "-np", &ranks.to_string()]);
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("SIDESTEP_") {
            command.env_remove(name);
        }
    }
    command.envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
        ("OMPI_MCA_mpi_yield_when_idle", "1"),
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "^tcp,openib,ofi,uct"),
    ]);
    command
}

fn bench(ranks: usize, arguments: &str) -> Command {
    let mut command = mpirun(ranks);
    command.arg(BENCH).args(arguments.split_whitespace());
    command
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn results(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command)).unwrap()
}

#[track_caller]
fn assert_refused_once(command: &mut Command, reason: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), stderr.matches(reason).count()), (Some(2), 1), "{stderr}");
    assert!(output.stdout.is_empty());
}

/// Builds a library of C to preload, and runs the benchmark with it.
fn preloading(directory: &Path, source: &str) -> Command {
    let (input, library) = (directory.join("preload.c"), directory.join("preload.so"));
    fs::write(&input, source).unwrap();
    succeed(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &input]));
    let mut command = mpirun(2);
    command.arg("env").arg(format!("LD_PRELOAD={}", library.display())).arg(BENCH);
    command
}

fn with_preload(directory: &Path, source: &str) -> Command {
    let mut command = preloading(directory, source);
    command.args(["--pattern", "uniform", "--sizes", "64", "--calls", "1"]);
    command
}

#[test]
fn every_pattern_runs_on_both_kinds_of_buffer() {
    for (ranks, pattern, buffers) in [
        (2, "alltoall", "malloc"),
        (3, "alltoall", "shared"),
        (2, "uniform", "shared"),
        (3, "skewed", "malloc"),
        (3, "sparse", "malloc"),
    ] {
        let arguments = format!(
            "--json --sizes 256K, 1,1001 --calls 7 --pattern {pattern} --buffers {buffers}"
        );
        let document = results(&mut bench(ranks, &arguments));
        let found = ["format", "ranks", "pattern", "buffers"].map(|field| &document[field]);
        assert_eq!(json!(found), json!([1, ranks, pattern, buffers]));
        assert!(document["counters"]["bytes_by_transport"]["shm"].as_u64().unwrap() > 7 * 100_000);

        let rows = document["results"].as_array().unwrap();
        assert_eq!(rows.iter().map(|row| &row["bytes"]).collect::<Vec<_>>(), [1, 1001, 256 << 10]);
        for row in rows {
            let time = |side: &str, name: &str| row[side][name].as_f64().unwrap();
            let [host, sidestep] = ["host", "sidestep"].map(|side| time(side, "median_us"));
            assert!(0.0 < sidestep && sidestep <= time("sidestep", "p99_us"));
            assert!((row["speedup"].as_f64().unwrap() * sidestep / host - 1.0).abs() < 1e-9);
            assert_eq!(row["calls"], 7);
        }
    }
}

#[test]
fn the_manual_names_every_field() {
    let document = results(&mut bench(2, "--json --sizes 8 --calls 1"));
    assert_eq!(document["timing"], "shared_clock");
    let manual = include_str!("../../docs/performance.md");
    for object in [&document, &document["results"][0], &document["results"][0]["host"]] {
        for field in object.as_object().unwrap().keys() {
            assert!(manual.contains(&format!("`{field}`")), "docs/performance.md lacks {field}");
        }
    }
}

#[test]
fn the_table_has_one_line_for_each_size() {
    let table = succeed(&mut bench(2, "--sizes 512-1k"));
    for text in ["speed-up", " 512 B ", " 1 KiB ", "used shm"] {
        assert_eq!(table.matches(text).count(), 1, "{table}");
    }
}

#[test]
fn a_sweep_that_is_all_left_to_the_host_says_so() {
    let table = succeed(bench(2, "--sizes 8 --calls 1").env("SIDESTEP_BY_SIZE", "1- host"));
    assert!(table.ends_with("left every call to the host MPI.\n"), "{table}");
}

#[test]
fn the_sweep_is_drawn() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("my sweep.svg");
    for (arguments, texts) in [
        ("--sizes 8,1K,64K", ["Host MPI", "Speed-up", "1 KiB"]),
        ("--sizes 1000 --compare overlap", ["Blocking", "Computation alone", "1000 B"]),
    ] {
        results(bench(2, arguments).args(["--json", "--calls", "1", "--svg"]).arg(&path));
        let drawing = fs::read_to_string(&path).unwrap();
        assert!(texts.iter().all(|text| drawing.contains(text)), "{drawing}");
    }

    assert_refused_once(bench(2, "--svg").arg(directory.path()), "not a regular file");
    assert_refused_once(bench(2, "--svg").arg(directory.path().join("no/x.svg")), "cannot write");
    let before = fs::read(&path).unwrap();
    assert_refused_once(bench(2, "--sizes 1T --svg").arg(&path), "the buffers need");
    assert_eq!(fs::read(&path).unwrap(), before);
}

#[test]
fn ranks_on_one_core_are_noticed() {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let cores = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let core = cores.trim().split([',', '-']).next().unwrap();
    let mut command = mpirun(2);
    command.args(["taskset", "-c", core, BENCH, "--json", "--sizes", "8", "--calls", "2"]);
    assert_eq!(results(&mut command)["oversubscribed"], true);
}

#[test]
#[ignore = "needs user and time namespaces"]
fn ranks_with_different_clocks_are_timed_from_a_barrier() {
    let arguments = "--json --sizes 8 --calls 3";
    let shifted = ": -np 1 unshare --user --map-current-user --time --monotonic 1000";
    let mut command = bench(1, arguments);
    let document = results(command.args(shifted.split(' ')).arg(BENCH).args(arguments.split(' ')));
    assert_eq!(document["timing"], "barrier");
    assert!(document["results"][0]["host"]["p99_us"].as_f64().unwrap() < 999e6);
}

#[test]
fn help_and_refusals_are_printed_once() {
    assert_eq!(succeed(&mut bench(3, "--help")).matches("Usage:").count(), 1);
    assert_refused_once(&mut bench(3, "--sizes 4X"), "is not a whole number of bytes");
    assert_refused_once(&mut bench(2, "--packets"), "soft-RoCE");
    assert_refused_once(&mut bench(3, "--sizes 8-1T"), "the buffers need 18 TiB");
    assert_refused_once(bench(3, "").env("SIDESTEP_FLOW", "fast"), "SIDESTEP_FLOW=\"fast\"");
    assert_refused_once(&mut bench(1, ""), "at least 2 ranks");
    assert_refused_once(bench(1, "--sizes 8 : -np 1").arg(BENCH), "different options");
}

#[test]
fn a_preloaded_alltoall_does_not_stand_in_for_the_host() {
    let directory = tempfile::tempdir().unwrap();
    let source = "int MPI_Alltoallv(void) { return 1; }";
    assert!(succeed(&mut with_preload(directory.path(), source)).contains("intact"));
}

#[test]
fn wrong_data_ends_the_run() {
    let directory = tempfile::tempdir().unwrap();
    let source = "int PMPI_Alltoallv(void) { return 0; }";
    let output = with_preload(directory.path(), source).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && stderr.contains("the host MPI delivered wrong data"),
        "{stderr}"
    );
    assert!(!String::from_utf8_lossy(&output.stdout).contains("intact"));
}

#[test]
fn requests_are_compared_with_the_blocking_call() {
    let mut command = bench(2, "--compare overlap --pattern skewed --sizes 100K --calls 2 --json");
    let document = results(command.env("SIDESTEP_PROGRESS_THREAD", "on"));
    assert_eq!(
        (&document["compare"], &document["progress_thread"]),
        (&json!("overlap"), &json!(true))
    );
    let row = &document["results"][0];
    let [alone, compute, both] =
        ["blocking", "compute", "persistent"].map(|form| row[form]["median_us"].as_f64().unwrap());
    assert!((row["hidden"].as_f64().unwrap() - (alone + compute - both) / alone).abs() < 1e-6);

    let table = succeed(&mut bench(2, "--compare persistent --buffers shared --sizes 8 --calls 2"));
    assert!(table.contains("persistent  speed-up") && table.ends_with("intact.\n"), "{table}");
}
