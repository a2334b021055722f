//! Right answers over RDMA, with the reports showing which way the bytes went.

use sidestep_tests::*;

use crate::guest::{VERBS, site};

const UCX: Route = Route::UCX_RDMA;

const VERBS_GET: Route = Route {
    name: "verbs_get",
    ..Route::only("verbs", &[("SIDESTEP_TRANSPORT", "verbs"), ("SIDESTEP_ALGORITHM", "get")])
};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = Vec::new();
    for (ranks, route) in
        [(4, UCX), (4, VERBS), (4, Route::SHM_AND_VERBS), (2, UCX), (2, VERBS), (2, VERBS_GET)]
    {
        tests.push(site(ranks, route).test("correctness::cases", suites::correctness));
    }
    for (ranks, route) in [(4, VERBS_GET), (2, VERBS), (2, UCX)] {
        tests.push(site(ranks, route).test("correctness::registered", registered_buffers));
    }
    for (algorithm, route) in [("bruck", VERBS), ("node", Route::SHM_AND_VERBS)] {
        let name = format!("correctness::{algorithm}_on_demand");
        tests.push(site(4, route).test(&name, move |site| relayed(site, algorithm)));
    }
    tests
}

/// The plain calls use only the links of set-up. On one node, a v or w call then makes the others.
fn relayed(site: Site, algorithm: &str) -> Result {
    suites::relayed(site, &["plain_mix", "mix"], |job| {
        job.args(["--calls=12"])
            .env("SIDESTEP_ALGORITHM", algorithm)
            .env("SIDESTEP_PRECONNECT", "0")
    })
}

/// Blocks so large that the program's own memory is registered: the only way that it could go
/// stale when it is mapped again, or be torn from the adapter by a fork.
fn registered_buffers(site: Site) -> Result {
    let cases = ["remapped_at_the_same_address", "fork_between_calls", "read_only_send_buffer"];
    let outcome = site.cases(&cases)?.args(["--max-block=1048576"]).run()?;
    for report in outcome.require_all_taken()? {
        let is_mostly_direct = report.bytes_on_path("direct") > 10 * report.bytes_on_path("staged");
        outcome.require(is_mostly_direct, format!("too little went direct: {report:?}"))?;
    }
    outcome.require_only_summary()
}
