//! Right answers, on every transport and at many sizes of team.

use std::time::Duration;

use sidestep_tests::*;

pub(crate) fn tests() -> Vec<Trial> {
    let mut sites = Vec::new();
    for route in [Route::SHM, Route::UCX] {
        sites.extend([1, 2, 3, 5, 8].map(|ranks| Site::open(ranks, route)));
        sites.push(Site::new(Mpi::Mpich, 2, route));
    }
    sites.extend([
        Site::open(4, Route::AUTO),
        Site::open(3, Route::UCX_TCP),
        Site::open(5, Route::SHM_AND_UCX),
        Site::new(Mpi::Mpich, 3, Route::AUTO),
        Site::new(Mpi::Mpich, 3, Route::SHM_AND_UCX),
    ]);
    let mut tests: Vec<_> = sites
        .into_iter()
        .map(|site| site.test("correctness::cases", suites::correctness))
        .collect();

    for site in [
        Site::open(3, Route::SHM),
        Site::open(3, Route::SHM_AND_UCX),
        Site::open(2, Route::UCX_TCP),
        Site::new(Mpi::Mpich, 2, Route::SHM),
        Site::new(Mpi::Mpich, 2, Route::UCX),
    ] {
        tests.push(site.test("correctness::threads", threads));
    }
    for site in [Site::open(2, Route::UCX), Site::new(Mpi::Mpich, 2, Route::SHM)] {
        tests.push(needs::memory(10, site.test("correctness::huge_blocks", huge_blocks)));
    }
    tests.push(Site::open(3, Route::SHM_AND_UCX).test("correctness::late", late));
    tests
}

fn threads(site: Site) -> Result {
    let job = suites::seeded(site, &["concurrent_communicators"])?;
    job.args(["--threads", "--max-block=1048576"]).run_all_taken()?.require_only_summary()
}

/// 2 GiB + 100 bytes, then 4 GiB + 100 bytes.
fn huge_blocks(site: Site) -> Result {
    let job = site.cases(&["huge_blocks"])?.time_limit(Duration::from_secs(600));
    job.run_all_taken().map(drop)
}

fn late(site: Site) -> Result {
    site.cases(&["very_late_rank"])?.run_all_taken().map(drop)
}
