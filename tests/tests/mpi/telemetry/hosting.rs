//! A plugin of our own, which holds Sidestep to NCCL's rules.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use sidestep_tests::*;

use super::for_nccl;
use super::skewed::{CALLS, skewed};

const PLUGIN: &str = "NCCL_PROFILER_PLUGIN";

/// What the plugin saw of one rank in one communicator.
#[derive(Debug, Deserialize)]
struct Seen {
    hash: u64,
    rank: usize,
    size: usize,
    calls: u64,
    ops: u64,
    steps: u64,
    skips: u64,
    sent: u64,
    received: u64,
}

pub(super) fn tests() -> Vec<Trial> {
    vec![
        Site::open(3, Route::SHM)
            .test("telemetry::plugin_v5_sees_every_byte", |site| every_byte(site, 5)),
        Site::new(Mpi::Mpich, 2, Route::SHM)
            .test("telemetry::plugin_v4_sees_every_byte", |site| every_byte(site, 4)),
        Site::open(4, Route::SHM_AND_UCX)
            .test("telemetry::plugin_sees_segments_and_skips", segments),
        Site::open(3, Route::SHM).test("telemetry::plugin_gets_what_it_asks_for", masks),
        Site::open(2, Route::SHM).test("telemetry::plugins_of_a_list_are_all_served", listed),
        Site::open(3, Route::SHM).test("telemetry::plugin_outlives_a_failed_call", failed_call),
        Site::open(1, Route::SHM).test("telemetry::plugin_may_end_the_process", exits),
        Site::open(4, Route::SHM).test("telemetry::bad_plugins_get_one_warning", bad_plugins),
    ]
}

/// It calls no MPI, so one build serves both.
pub(crate) fn checker(version: u8) -> Result<PathBuf> {
    let program = Program::c(&format!("libnccl-profiler-v{version}.so"), &["telemetry/checker.c"]);
    program
        .args([format!("-DVERSION={version}"), "-Wl,--as-needed".into()])
        .shared()
        .build(Mpi::Open)
}

fn seen(outcome: &Outcome) -> Result<Vec<Seen>> {
    let lines = outcome.read("events.jsonl")?;
    let mut all: Vec<Seen> =
        lines.lines().map(serde_json::from_str).collect::<serde_json::Result<_>>()?;
    all.sort_by_key(|seen| seen.rank);
    Ok(all)
}

/// The plugin's totals must be those of the reports, and a hash name one whole communicator.
fn require_all_seen(outcome: &Outcome) -> Result {
    outcome.require_success()?;
    let (seen, reports) = (seen(outcome)?, outcome.reports()?);
    let total = |of: fn(&Seen) -> u64| seen.iter().map(of).sum::<u64>();
    let bytes = reports.iter().flat_map(|report| report.bytes_by_transport.values()).sum();
    // A plain call of no bytes has no events. Only programs that keep a ledger make any.
    let ledgers: Vec<serde_json::Value> = outcome.per_rank("ledger").unwrap_or_default();
    let empty: u64 = ledgers.iter().flat_map(|it| it["empty"].as_u64()).sum();
    let taken: u64 = reports.iter().map(|it| it.calls_taken).sum();
    outcome.require_eq("calls", total(|it| it.calls), taken - empty)?;
    outcome.require_eq("bytes", (total(|it| it.sent), total(|it| it.received)), (bytes, bytes))?;
    let mut communicators = BTreeMap::<_, Vec<_>>::new();
    seen.iter().for_each(|it| communicators.entry((it.hash, it.size)).or_default().push(it.rank));
    communicators
        .into_iter()
        .try_for_each(|((_, size), ranks)| outcome.require_eq("ranks", ranks, (0..size).collect()))
}

fn every_byte(site: Site, version: u8) -> Result {
    let job = site.cases(suites::CORRECTNESS)?.args(["--calls=40", "--max-block=1048576"]);
    // By its short name, as NCCL would find it.
    let plugin = checker(version)?;
    let job = job.env("LD_LIBRARY_PATH", plugin.parent().ok_or("no folder")?);
    let outcome = job.env(PLUGIN, format!("v{version}")).run_all_taken()?;
    outcome.require_only_summary()?;
    require_all_seen(&outcome)
}

fn segments(site: Site) -> Result {
    // Without flow control, more than NCCL's eight steps are in flight.
    for (variable, value) in
        [("SIDESTEP_FLOW", "rtt"), ("SIDESTEP_FLOW", "off"), ("SIDESTEP_ALGORITHM", "get")]
    {
        let outcome = skewed(site)?.env(PLUGIN, checker(5)?).env(variable, value).run()?;
        require_all_seen(&outcome)?;
        // NCCL has no state in which a read could show that it was held back.
        let skips = outcome.reports()?.iter().filter(|_| value != "get").map(|it| it.skips).sum();
        let seen: u64 = seen(&outcome)?.iter().map(|it| it.skips).sum();
        outcome.require_eq("skips", seen, skips)?;
    }
    Ok(())
}

fn masks(site: Site) -> Result {
    let job = skewed(site)?.env(PLUGIN, checker(5)?).rank_env(0, "NCCL_DEBUG", "info");
    let masks = ["0", "2", "8"].into_iter().enumerate();
    let outcome = masks
        .fold(job, |job, (rank, mask)| job.rank_env(rank, "CHECKER_MASK", mask))
        .run_to_success()?;
    let counts = seen(&outcome)?.iter().map(|it| (it.calls, it.ops, it.steps)).collect();
    outcome.require_eq("events", counts, vec![(0, 0, 0), (CALLS, 0, 0), (CALLS, 4 * CALLS, 0)])?;
    let logged = outcome.stderr().matches("plugin: sidestep has 3 ranks, 2.5 formatted\n").count();
    outcome.require_eq("messages of the plugin", logged, 1)
}

/// One is absent, one is named twice, one is Sidestep's own, and they ask for different events.
fn listed(site: Site) -> Result {
    let [v4, v5, own] = [checker(4)?, checker(5)?, for_nccl::plugin()?];
    let list = format!("absent, {} ,,v5,{},{},", v4.display(), own.display(), v5.display());
    let job = skewed(site)?.env("LD_LIBRARY_PATH", v5.parent().ok_or("no folder")?);
    let outcome = job.env(PLUGIN, list).env("CHECKER_MASK_V4", "2").run_to_success()?;
    outcome.require_messages(2, &["cannot load", "\"absent\""])?;
    let mut counts: Vec<_> = seen(&outcome)?.iter().map(|it| (it.calls, it.ops)).collect();
    counts.sort();
    outcome.require_eq("events", counts, [[(CALLS, 0); 2], [(CALLS, 2 * CALLS); 2]].concat())
}

/// The plugin's `finalize` requires that no event is open.
fn failed_call(site: Site) -> Result {
    let outcome = site.cases(&["mismatched_counts"])?.env(PLUGIN, checker(5)?).run_to_success()?;
    outcome.require(seen(&outcome)?.iter().any(|seen| seen.ops > 0), "no call was seen")
}

/// Sidestep's exit handler then runs within a call to the plugin, and must not wait for that call.
fn exits(site: Site) -> Result {
    let outcome = skewed(site)?.env(PLUGIN, checker(5)?).env("CHECKER_EXIT", "1").run()?;
    outcome.require(!outcome.succeeded(), "the plugin did not exit")?;
    outcome.require_eq("finalizes", seen(&outcome)?.len(), 1)
}

fn bad_plugins(site: Site) -> Result {
    let job = skewed(site)?.rank_env(0, PLUGIN, "absent").rank_env(1, PLUGIN, "libm.so.6");
    let job = job.rank_env(2, PLUGIN, checker(4)?).env("CHECKER_FAIL", "1");
    let outcome = job.rank_env(3, PLUGIN, "NONE").env("SIDESTEP_SUMMARY", "off").run()?;
    outcome.require_none_passed()?;
    outcome.require_messages(1, &["cannot load", "libnccl-profiler-absent.so"])?;
    outcome.require_messages(1, &["libm.so.6", "neither ncclProfiler_v4 nor"])?;
    outcome.require_messages(1, &["libnccl-profiler-v4.so", "failed to start, with code 2"])?;
    outcome.require_eq("warnings", outcome.stderr().lines().count(), 3)
}
