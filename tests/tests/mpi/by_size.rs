//! Sizes that the rules leave to the host MPI: on all ranks alike, or else an error.

use std::collections::BTreeMap;

use sidestep_tests::*;

use crate::library::{edges, require_calls};

const RULES: &str = "SIDESTEP_BY_SIZE";
const CUDA: &str = "libcudart.so.12";

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = Vec::new();
    for site in [Site::open(3, Route::AUTO), Site::new(Mpi::Mpich, 2, Route::AUTO)] {
        tests.extend([
            site.test("by_size::from_a_file", from_a_file),
            site.test("by_size::cuda_after_the_vote", cuda_after_the_vote),
            Site { ranks: 2, ..site }.test("by_size::errors_return", errors_return),
            site.test("by_size::errors_return_on_one_rank", errors_return_on_one_rank),
            Site { ranks: 2, ..site }.test("by_size::aliased_buffers", aliased_buffers),
        ]);
    }
    let site = Site::open(3, Route::AUTO);
    tests.push(site.test("by_size::cuda_before_the_vote", cuda_before_the_vote));
    let site = Site::open(2, Route::UCX);
    tests.push(site.test("by_size::errors_return", errors_return));
    tests
}

fn around_64_bytes(site: Site) -> Result<Job> {
    Ok(site.cases(&["around_64_bytes"])?.env(RULES, "64 host"))
}

fn require_four_passed(outcome: &Outcome) -> Result {
    outcome.require_success()?;
    let expected = (8, &BTreeMap::from([("by_size".into(), 4)]));
    let reports = outcome.reports()?;
    reports.iter().try_for_each(|it| {
        outcome.require_eq("calls", (it.calls_taken, &it.passed_reasons), expected)
    })
}

fn from_a_file(site: Site) -> Result {
    let file = format!(
        "by_size = {} ranks on 1 node: 64 host, 65 bruck\r\nby_size = 9 ranks on 1 node: 1- host",
        site.ranks
    );
    let job = site.cases(&["around_64_bytes"])?.file("tuned.conf", file);
    require_four_passed(&job.env("SIDESTEP_CONFIG", "tuned.conf").run()?)
}

/// Only rank 1 knows of its GPU blocks. The faulty host would spoil any that it was handed.
fn cuda_after_the_vote(site: Site) -> Result {
    let tools = Program::c("libopaque.so", &["opaque_memory.c", "faulty_host.c"]).shared();
    let library = artifact("libsidestep_mpi.so")?;
    let preload = std::env::join_paths([library, &tools.build(site.mpi)?])?;
    let job = around_64_bytes(site)?.loading(Loading::AsIs).env("LD_PRELOAD", library);
    let job = job.rank_env(1, "LD_PRELOAD", preload).rank_env(
        1,
        "LOAD_LATE",
        Program::gpu_runtime(CUDA, site.mpi)?,
    );
    require_four_passed(&job.run()?)
}

fn cuda_before_the_vote(site: Site) -> Result {
    around_64_bytes(site)?
        .rank_env(1, "LD_PRELOAD", Program::gpu_runtime(CUDA, site.mpi)?)
        .run_all_taken()
        .map(drop)
}

fn aliased_buffers(site: Site) -> Result {
    let job = edges(site, "one_rank_aliases_its_buffers")?.env(RULES, "1- host");
    require_calls(&job.run()?, 0, &[("by_size", 3)])
}

fn errors_return_on_one_rank(site: Site) -> Result {
    site.cases(&["mismatch_on_one_rank"])?.env(RULES, "8 host").run()?.require_success()
}

/// First rank 0 alone goes to the host, and then it alone stays.
fn errors_return(site: Site) -> Result {
    for rules in ["8 host", "4 host"] {
        let outcome = site
            .cases(&["lengths_differ", "all_send_too_much"])?
            .env(RULES, rules)
            .run_to_success()?;
        outcome.require_messages(2, &[" 8 bytes", " 4 bytes"])?;
    }
    Ok(())
}
