//! Cross-memory attach between real processes, allowed and refused by the kernel.

use sidestep_tests::*;

/// What `attach.c` sends to each peer before it brings about a refusal, and again after.
const HALF: u64 = 8 * ((40 << 10) + 1 + (1 << 20) + 77);

pub(crate) fn tests() -> Vec<Trial> {
    let open = Site::open(3, Route::SHM);
    let mpich = Site::new(Mpi::Mpich, 2, Route::SHM);
    let mut tests = Vec::new();
    for site in [open, mpich] {
        tests.push(site.test("attach::on_takes_one_copy", on_takes_one_copy));
        tests.push(site.test("attach::auto_survives_a_filter_that_kills", auto_survives_a_killer));
    }
    tests.extend([
        open.test("attach::on_serves_any_mix", on_serves_any_mix),
        open.test("attach::seccomp_in_mid_job", seccomp_in_mid_job),
        open.test("attach::undumpable_in_mid_job", undumpable_in_mid_job),
        open.test("attach::auto_tries_and_survives_refusal", auto_tries_and_survives_refusal),
        open.test("attach::off_never_asks_the_kernel", off_never_asks_the_kernel),
        open.test("attach::either_side_may_be_off", either_side_may_be_off),
        // Open MPI 4's own shared memory crashes where ranks have equal pids.
        needs::user_namespaces(mpich.test("attach::other_pid_namespaces", other_pid_namespaces)),
    ]);
    tests.into_iter().map(needs::cross_memory_attach).collect()
}

fn job(site: Site, mode: &str, refusal: &str) -> Result<Job> {
    let program = Program::c("attach", &["attach.c", "support"]).build(site.mpi)?;
    Ok(Job::new(site, program).env("SIDESTEP_CMA", mode).args([refusal]))
}

/// Requires that each rank has had so many halves read by its peers, and has staged the rest.
fn require_attached(job: Job, halves: &[u64]) -> Result<Outcome> {
    let outcome = job.run()?;
    let reports = outcome.require_all_taken()?;
    let found = reports.iter().map(|it| [it.bytes_attached, it.bytes_on_path("direct")]);
    let expected = halves.iter().map(|halves| [halves * HALF; 2]);
    outcome.require_eq("attached and direct", Vec::from_iter(found), expected.collect())?;
    Ok(outcome)
}

fn on_takes_one_copy(site: Site) -> Result {
    let halves = vec![2 * (site.ranks as u64 - 1); site.ranks];
    require_attached(job(site, "on", "none")?, &halves)?.require_only_summary()
}

fn on_serves_any_mix(site: Site) -> Result {
    let cases = ["receive_straight_after_returning", "read_only_send_buffer", "mix"];
    let job = suites::seeded(site, &cases)?.args(["--calls=100"]).env("SIDESTEP_CMA", "on");
    let outcome = job.run()?;
    let attached = outcome.require_all_taken()?.iter().all(|report| report.bytes_attached > 0);
    outcome.require(attached, "some rank's blocks were never attached")
}

fn seccomp_in_mid_job(site: Site) -> Result {
    let outcome = require_attached(job(site, "on", "seccomp")?, &[4, 3, 3])?;
    outcome.require_messages(1, &["SIDESTEP_CMA is on", "staged", "Operation not permitted"])
}

fn undumpable_in_mid_job(site: Site) -> Result {
    require_attached(job(site, "on", "undumpable")?, &[2, 4, 4]).map(drop)
}

/// Which way wins is the machine's affair, but every trial reads some blocks.
fn auto_tries_and_survives_refusal(site: Site) -> Result {
    let outcome = job(site, "auto", "seccomp")?.run()?;
    let attached: u64 = outcome.require_all_taken()?.iter().map(|it| it.bytes_attached).sum();
    outcome.require(attached > 0, "no block was attached")?;
    outcome.require_only_summary()
}

fn auto_survives_a_killer(site: Site) -> Result {
    require_attached(job(site, "auto", "fatal")?, &vec![0; site.ranks])?;
    job(site, "auto", "later_fatal")?.run_all_taken().map(drop)
}

fn off_never_asks_the_kernel(site: Site) -> Result {
    require_attached(job(site, "off", "fatal")?, &[0; 3]).map(drop)
}

fn either_side_may_be_off(site: Site) -> Result {
    let job = job(site, "on", "none")?.rank_env(0, "SIDESTEP_CMA", "off");
    require_attached(job, &[0, 2, 2]).map(drop)
}

/// Every rank is pid 1, so one that believed a peer's own number would read itself.
fn other_pid_namespaces(site: Site) -> Result {
    let unshare = ["unshare", "--map-current-user", "--pid", "--fork"];
    // The host MPI's own shared memory goes through /proc.
    let job = job(site, "on", "none")?.env("UCX_TLS", "tcp,self").around_rank(unshare);
    require_attached(job, &[0; 2])?.require_messages(2, &["another pid namespace"])
}
