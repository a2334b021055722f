//! `SIDESTEP_TRACE`.

use serde_json::Value;
use sidestep_tests::*;

use super::skewed::{CALLS, skewed};

pub(super) fn tests() -> Vec<Trial> {
    vec![
        Site::open(4, Route::SHM_AND_UCX).test("telemetry::timeline", timeline),
        Site::open(2, Route::SHM).test("telemetry::timeline_of_a_fatal_error", fatal),
    ]
}

/// The rank that aborts first has written its call, and an earlier job's files are left alone.
fn fatal(site: Site) -> Result {
    let job = site.cases(&["mismatch_under_the_default_handler"])?.env("SIDESTEP_TRACE", ".");
    let outcome =
        job.file("trace-0.json", "old".into()).file("trace-1.json", "old".into()).run()?;
    outcome.require_eq("the earlier file", &*outcome.read("trace-0.json")?, "old")?;
    let mut texts = (0..2).filter_map(|it| outcome.read(&format!("run-2/trace-{it}.json")).ok());
    outcome.require(texts.any(|text| text.contains(r#""failed":true"#)), "no call has failed")
}

/// The last rank's directory cannot be made, which must cost only its own file.
fn timeline(site: Site) -> Result {
    let job = skewed(site)?.env("SIDESTEP_TRACE", "traces").file("file", String::new());
    let outcome = job.rank_env(3, "SIDESTEP_TRACE", "file/traces").run()?;
    outcome.require_none_passed()?;
    outcome.require_messages(1, &["SIDESTEP_TRACE", "file/traces", "Not a directory"])?;
    for (rank, report) in outcome.reports()?.iter().enumerate().take(3) {
        let text = outcome.read(&format!("traces/trace-{rank}.json"))?;
        let events: Vec<Value> = serde_json::from_str(&text)?;
        let named = |name: &'static str| events.iter().filter(move |event| event["name"] == name);
        let total = |name, field: &str| {
            named(name).filter_map(|it| it["args"][field].as_u64()).sum::<u64>()
        };

        let calls = named("ncclAlltoAll").filter_map(|call| call["args"]["sequence"].as_u64());
        outcome.require_eq("calls", calls.collect::<Vec<_>>(), (0..CALLS).collect())?;
        let sent = report.bytes_by_transport.values().sum::<u64>();
        let bytes = ["send", "receive", "segment"].map(|name| total(name, "bytes"));
        outcome.require_eq("bytes", bytes, [sent, sent, 2 * sent])?;
        let skips = total("skipped", "skips") + total("forced send", "skips");
        let forced = named("forced send").count() as u64;
        outcome.require_eq("skips", [skips, forced], [report.skips, report.forced_sends])?;
        outcome.require_eq("budgets", named("budget").count() as u64, CALLS / 2)?;
    }
    Ok(())
}
