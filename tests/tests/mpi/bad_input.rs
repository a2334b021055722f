//! Each fault ends in Sidestep's own error, which names the cause. None hangs.

use sidestep_tests::suites::require_refusal;
use sidestep_tests::*;

const BAD_FLOW: &[&str] = &["SIDESTEP_FLOW", "fastest", "rtt", "tokens", "off"];

pub(crate) fn tests() -> Vec<Trial> {
    let mpich = |route| Site::new(Mpi::Mpich, 2, route);
    let mut tests = Vec::new();
    for site in [
        Site::open(3, Route::SHM),
        Site::open(3, Route::UCX),
        Site::open(2, Route::UCX_TCP),
        mpich(Route::SHM),
    ] {
        tests.push(site.test("bad_input::mismatched_counts", suites::mismatched_counts));
    }
    for site in [Site::open(3, Route::AUTO), mpich(Route::AUTO)] {
        tests.extend([
            site.test("bad_input::errors_are_fatal_by_default", errors_are_fatal_by_default),
            site.test("bad_input::bad_setting_on_one_rank", bad_setting_on_one_rank),
            site.test("bad_input::run_refuses_on_one_rank", run_refuses_on_one_rank),
        ]);
    }
    let site = Site::open(3, Route::AUTO);
    tests.extend([
        site.test("bad_input::misspelt_setting", misspelt_setting),
        site.test("bad_input::flows_differ", flows_differ),
        site.test("bad_input::transports_differ", transports_differ),
        site.test("bad_input::shm_between_nodes", shm_between_nodes),
        site.test("bad_input::ucx_cannot_start", ucx_cannot_start),
        needs::no_rdma_device(site.test("bad_input::verbs_without_device", verbs_without_device)),
    ]);

    let deaths = [
        ("peer_killed_between_calls", 8, Site::open(3, Route::SHM)),
        ("peer_killed_between_calls", 8, Site::open(3, Route::UCX)),
        ("peer_killed_between_calls", 1 << 20, Site::open(3, Route::UCX_TCP)),
        ("peer_killed_between_calls", 1 << 20, mpich(Route::SHM)),
        ("peer_killed_in_a_call", 4 << 20, Site::open(3, Route::SHM)),
        ("peer_killed_in_a_call", 4 << 20, Site::open(3, Route::UCX_TCP)),
        ("peer_killed_in_a_call", 4 << 20, Site::open(4, Route::SHM_AND_UCX)),
        ("peer_killed_in_a_call_in_alloc_mem", 4 << 20, Site::open(3, Route::SHM)),
        ("peer_killed_in_a_call_in_alloc_mem", 4 << 20, Site::open(3, Route::UCX)),
    ];
    tests.extend(deaths.map(|(case, block, site)| {
        site.test(&format!("bad_input::{case}"), move |site| suites::killed_peer(site, case, block))
    }));
    tests
}

fn errors_are_fatal_by_default(site: Site) -> Result {
    let outcome = site.cases(&["mismatch_under_the_default_handler"])?.run()?;
    outcome.require_no_failed_check()?;
    outcome.require(!outcome.succeeded(), "the job succeeded")?;
    outcome.require_messages(1, &["sends", "8 bytes", "4 bytes"])
}

fn bad_setting_on_one_rank(site: Site) -> Result {
    let library = artifact("libsidestep_mpi.so")?;
    let preloaded = |job: Job| job.loading(Loading::AsIs).env("LD_PRELOAD", library);
    require_refusal(site, |job| preloaded(job).rank_env(1, "SIDESTEP_FLOW", "fastest"), BAD_FLOW)
}

/// `sidestep run` refuses before MPI starts, and the other ranks must not wait for that one.
fn require_early_end(job: Job, words: &[&str]) -> Result {
    let outcome = job.run()?;
    outcome.require(!outcome.succeeded(), "the job succeeded")?;
    outcome.require_messages(1, words)
}

fn run_refuses_on_one_rank(site: Site) -> Result {
    let job = site.cases(&["one_call"])?;
    require_early_end(job.clone().rank_env(1, "SIDESTEP_FLOW", "fastest"), BAD_FLOW)?;
    require_early_end(job.rank_program(1, "./nonesuch".into()), &["nonesuch"])
}

fn misspelt_setting(site: Site) -> Result {
    let outcome = site.cases(&["one_call"])?.env("SIDESTEP_TRANSPROT", "ucx").run_all_taken()?;
    outcome.require_messages(1, &["SIDESTEP_TRANSPROT", "SIDESTEP_TRANSPORT"])
}

fn flows_differ(site: Site) -> Result {
    let words = ["SIDESTEP_FLOW", "rtt", "tokens"];
    require_refusal(site, |job| job.rank_env(2, "SIDESTEP_FLOW", "tokens"), &words)
}

fn transports_differ(site: Site) -> Result {
    let differ =
        |job: Job| job.env("SIDESTEP_TRANSPORT", "shm").rank_env(0, "SIDESTEP_TRANSPORT", "ucx");
    require_refusal(site, differ, &["SIDESTEP_TRANSPORT", "shm", "ucx"])
}

fn shm_between_nodes(site: Site) -> Result {
    let apart = |job: Job| job.env("SIDESTEP_TRANSPORT", "shm").rank_env(2, "SIDESTEP_NODE", "far");
    require_refusal(site, apart, &["shm", "rank 2"])
}

fn ucx_cannot_start(site: Site) -> Result {
    let broken = |job: Job| job.env("SIDESTEP_TRANSPORT", "ucx").rank_env(1, "UCX_TLS", "nonesuch");
    require_refusal(site, broken, &["ucx", "rank 1"])
}

fn verbs_without_device(site: Site) -> Result {
    require_refusal(site, |job| job.env("SIDESTEP_TRANSPORT", "verbs"), &["verbs"])
}
