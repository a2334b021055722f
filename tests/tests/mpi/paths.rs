//! The settings that choose how bytes travel, and the paths that the reports say they took.

use sidestep_tests::*;

const CASES: &[&str] =
    &["receive_straight_after_returning", "alloc_mem_on_any_side", "read_only_send_buffer", "mix"];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = vec![
        Site::open(2, Route::SHM).test("paths::small_is_eager", small_is_eager),
        Site::open(2, Route::UCX).test("paths::small_is_eager", small_is_eager),
        Site::open(2, Route::SHM).test("paths::large_malloc_is_staged", large_malloc_is_staged),
        Site::open(2, Route::SHM).test("paths::alloc_mem_off_is_staged", alloc_mem_off_is_staged),
    ];
    for site in [Site::open(3, Route::SHM), Site::new(Mpi::Mpich, 2, Route::SHM)] {
        tests.push(site.test("paths::strided_alloc_mem_is_direct", strided_alloc_mem_is_direct));
    }
    for site in
        [Site::open(3, Route::SHM), Site::open(3, Route::UCX), Site::new(Mpi::Mpich, 2, Route::SHM)]
    {
        tests.push(site.test("paths::alloc_mem_is_direct", alloc_mem_is_direct));
    }
    for flow in ["rtt", "tokens", "off"] {
        let name = format!("paths::flow_{flow}");
        tests.push(Site::open(3, Route::UCX_TCP).test(&name, move |site| flow_control(site, flow)));
    }
    for algorithm in ["put", "get"] {
        for site in [Site::open(3, Route::SHM_AND_UCX), Site::open(2, Route::UCX_TCP)] {
            let name = format!("paths::algorithm_{algorithm}");
            let run = move |site| mix_with(site, "SIDESTEP_ALGORITHM", algorithm).map(drop);
            tests.push(site.test(&name, run));
        }
    }
    tests
}

fn require_path(job: Job, path: &str) -> Result {
    let outcome = job.run()?;
    outcome.require_all_taken()?.iter().try_for_each(|report| {
        let all = report.bytes_on_path(path) == report.bytes_by_path.values().sum::<u64>();
        outcome.require(all, format!("expected only {path}: {:?}", report.bytes_by_path))
    })
}

fn small_is_eager(site: Site) -> Result {
    require_path(site.cases(&["one_call"])?.args(["--max-block=64"]), "eager")
}

fn large_malloc_is_staged(site: Site) -> Result {
    require_path(site.cases(&["one_call"])?, "staged")
}

fn alloc_mem_is_direct(site: Site) -> Result {
    require_path(site.cases(&["one_call_in_alloc_mem"])?, "direct")
}

fn strided_alloc_mem_is_direct(site: Site) -> Result {
    require_path(site.cases(&["transpose_in_alloc_mem"])?, "direct")
}

fn alloc_mem_off_is_staged(site: Site) -> Result {
    require_path(site.cases(&["one_call_in_alloc_mem"])?.env("SIDESTEP_ALLOC_MEM", ""), "staged")
}

fn mix_with(site: Site, variable: &str, value: &str) -> Result<(Outcome, Vec<Report>)> {
    let outcome = suites::seeded(site, CASES)?.args(["--calls=100"]).env(variable, value).run()?;
    let reports = outcome.require_all_taken()?;
    outcome.require_only_summary()?;
    Ok((outcome, reports))
}

/// Skips depend on timing, so only their absence can be required.
fn flow_control(site: Site, flow: &str) -> Result {
    let (outcome, reports) = mix_with(site, "SIDESTEP_FLOW", flow)?;
    reports.iter().try_for_each(|report| {
        let as_asked = match flow {
            "rtt" => report.segments > 0 && report.rtt_samples > 0,
            "tokens" => report.segments > 0 && report.skips + report.forced_sends == 0,
            _ => report.skips + report.forced_sends == 0,
        };
        outcome.require(as_asked, format!("not what SIDESTEP_FLOW={flow} means: {report:?}"))
    })
}
