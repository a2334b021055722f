//! Right answers over RDMA, with the reports showing which way the bytes went.

use sidestep_tests::{Result, Route, Site, Trial, suites};

use crate::guest::{VERBS, site};

const UCX: Route = Route::only(
    "ucx",
    &[
        ("SIDESTEP_TRANSPORT", "ucx"),
        ("UCX_TLS", "rc_verbs,ud_verbs,self"),
        ("UCX_UD_VERBS_ETH_DGID_CHECK", "n"),
    ],
);

/// No transport is named, and the ranks are on nodes of two.
const AUTO_ON_TWO_NODES: Route = Route {
    name: "auto_shm_and_verbs",
    variables: &[],
    ranks_per_node: Some(2),
    near: "shm",
    far: "verbs",
};

const VERBS_GET: Route = Route {
    name: "verbs_get",
    ..Route::only("verbs", &[("SIDESTEP_TRANSPORT", "verbs"), ("SIDESTEP_ALGORITHM", "get")])
};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = Vec::new();
    for (ranks, route) in
        [(4, UCX), (4, VERBS), (4, AUTO_ON_TWO_NODES), (2, UCX), (2, VERBS), (2, VERBS_GET)]
    {
        tests.push(site(ranks, route).test("correctness::cases", suites::correctness));
    }
    for (ranks, route) in [(4, VERBS_GET), (2, VERBS), (2, UCX)] {
        tests.push(site(ranks, route).test("correctness::registered", registered_buffers));
    }
    tests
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
