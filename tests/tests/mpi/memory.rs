//! What Sidestep costs in memory, and what it leaves behind.

use sidestep_tests::*;

pub(crate) fn tests() -> Vec<Trial> {
    let mpich = Site::new(Mpi::Mpich, 2, Route::SHM);
    let mut tests = Vec::new();
    for route in [Route::SHM, Route::UCX] {
        for ranks in [2, 8] {
            tests.push(needs::memory(3, Site::open(ranks, route).test("memory::bounded", bounded)));
        }
    }
    for site in [Site::open(3, Route::SHM), Site::open(2, Route::UCX), mpich] {
        tests.push(site.test("memory::thousands_of_communicators", thousands_of_communicators));
    }
    for site in [Site::open(2, Route::SHM), mpich] {
        tests.push(site.test("memory::alloc_mem_from_threads", alloc_mem_from_threads));
        tests.push(site.test("memory::warm_call_allocates_nothing", warm_call_allocates_nothing));
    }
    let site = Site::open(4, Route::SHM);
    let private = [
        site.test("memory::nothing_left_after_finalize", nothing_left_after_finalize),
        site.test("memory::nothing_left_after_sigkill", nothing_left_after_sigkill),
    ];
    tests.extend(private.map(needs::private_mounts));
    tests
}

/// Each buffer is 96 MiB, so a copy of one, or at 2 ranks of one block, breaks the bound of 32.
fn bounded(site: Site) -> Result {
    let block = format!("--max-block={}", (96 << 20) / site.ranks);
    site.cases(&["bounded_memory"])?.args([block]).run_all_taken().map(drop)
}

/// More than MPICH has context ids, in case a private communicator leaks.
fn thousands_of_communicators(site: Site) -> Result {
    let job = site.cases(&["communicator_churn"])?.args(["--calls=2100"]);
    // A report that is being written holds a descriptor, which the program would count.
    job.env("SIDESTEP_REPORT_INTERVAL", "off").run_all_taken().map(drop)
}

fn alloc_mem_from_threads(site: Site) -> Result {
    // The allocator is used before any team exists, and must still serve one afterwards.
    let job = site.cases(&["alloc_mem_as_allocator", "one_call_in_alloc_mem"])?;
    let outcome = job.args(["--threads"]).run()?;
    let direct = outcome.require_all_taken()?.iter().all(|r| r.bytes_on_path("direct") > 0);
    outcome.require(direct, "MPI_Alloc_mem no longer came from Sidestep")
}

fn warm_call_allocates_nothing(site: Site) -> Result {
    let program = Program::c("warm_call", &["warm_call.c", "support"]).build(site.mpi)?;
    Job::new(site, program).env("SIDESTEP_ALLOC_MEM", "on").run_all_taken().map(drop)
}

/// Runs with an empty `/dev/shm` of 64 MiB, as in a container, and requires it to end up empty.
fn run_with_private_dev_shm(job: Job) -> Result<Outcome> {
    let script = r#"mount -t tmpfs -o size=64m tmpfs /dev/shm || exit
        "$@"; status=$?; ls -A /dev/shm >dev-shm; exit $status"#;
    let unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"];
    let outcome = job.around_job(unshare).run()?;
    outcome.require_eq("left in /dev/shm", outcome.read("dev-shm")?.as_str(), "")?;
    Ok(outcome)
}

/// The buffers are larger than that `/dev/shm`.
fn nothing_left_after_finalize(site: Site) -> Result {
    let job = site.cases(&["one_call", "one_call_in_alloc_mem", "communicators_never_freed"])?;
    let outcome = run_with_private_dev_shm(job.args(["--max-block=33554432"]))?;
    outcome.require_all_taken()?;
    outcome.require_only_summary()
}

fn nothing_left_after_sigkill(site: Site) -> Result {
    let outcome = run_with_private_dev_shm(site.cases(&["all_killed"])?)?;
    outcome.require_no_failed_check()?;
    let killed = outcome.stdout().contains("about to die") && !outcome.succeeded();
    outcome.require(killed, "the ranks were not killed")
}
