//! Nonblocking and persistent alltoalls, and the calls that are only counted.

use std::collections::BTreeMap;
use std::process::Command;

use sidestep_tests::*;

use crate::fortran::{self, BINDINGS};

const OWN: &[&str] = &[
    "across_a_barrier",
    "starting_never_waits",
    "started_in_any_order",
    "freed_before_the_wait",
    "after_every_constructor",
    "mixed_arrays",
    "looks_at_a_constant_array",
    "repeats",
    "mix",
    "roomy_mix",
    "mix_on_subcommunicators",
    "left_at_the_end",
];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = Vec::new();
    for site in [Site::open(3, Route::AUTO), Site::new(Mpi::Mpich, 2, Route::AUTO)] {
        tests.extend([
            site.test("requests::taken", taken),
            site.test("requests::errors", errors),
            site.test("requests::left_to_the_host", left_to_the_host),
            site.test("requests::one_rank_objects", one_rank_objects),
            Site { ranks: 3, ..site }.test("requests::from_fortran", from_fortran),
        ]);
    }
    tests.extend([
        Site::open(3, Route::SHM_AND_UCX).test("requests::taken", taken),
        Site::open(4, Route::SHM_AND_VERBS).test("requests::connect_on_demand", |site| {
            cases(site, &["mix"])?
                .env("SIDESTEP_PRECONNECT", "0")
                .on_standin("")
                .run_all_taken()
                .map(drop)
        }),
        Site::open(2, Route::AUTO).test("requests::by_default_on_one_node", by_default),
        Site::new(Mpi::Mpich, 2, Route::AUTO).test("requests::sessions", sessions),
        needs::lab(Trial::test("requests::the_lab_times_overlap", overlap)),
    ]);
    tests
}

fn cases(site: Site, names: &[&str]) -> Result<Job> {
    Ok(site.cases_of(&Program::requests(), names)?.args(["--calls=60", "--max-block=700000"]))
}

fn require_reasons(outcome: &Outcome, reports: &[Report], reasons: &[(&str, u64)]) -> Result {
    let expected = BTreeMap::from_iter(reasons.iter().map(|&(name, calls)| (name.into(), calls)));
    reports.iter().try_for_each(|it| outcome.require_eq("reasons", &it.passed_reasons, &expected))
}

fn taken(site: Site) -> Result {
    cases(site, OWN)?.run_all_taken()?.require_only_summary()
}

fn errors(site: Site) -> Result {
    let outcome = cases(site, &["mismatched_requests", "misused_request"])?.run_to_success()?;
    outcome.require_messages(8 * site.ranks, &["rank 0", "8 bytes", "4 bytes"])?;
    outcome.require_messages(2, &["a request that is"])
}

fn left_to_the_host(site: Site) -> Result {
    let names = ["after_a_nonblocking_duplicate", "many_persistent", "neighborhood"];
    let outcome = cases(site, &names)?.run()?;
    let reasons = [("nonblocking", 1), ("persistent", 6), ("neighborhood", 3)];
    require_reasons(&outcome, &outcome.require_all_taken()?, &reasons)
}

fn one_rank_objects(site: Site) -> Result {
    let profiler = Program::c("libprofiler.so", &["profiler.c"]).shared().build(site.mpi)?;
    let job = cases(site, &["hosts_nonblocking"])?;
    let without_thread = job.clone().rank_env(1, "SIDESTEP_PROGRESS_THREAD", "off");
    [without_thread, job.rank_env(1, "LD_PRELOAD", profiler)].into_iter().try_for_each(|job| {
        let outcome = job.run()?;
        require_reasons(&outcome, &outcome.require_all_taken()?, &[("nonblocking", 3)])
    })
}

fn by_default(site: Site) -> Result {
    let job = |name| cases(site, &[name]).map(|job| job.env("SIDESTEP_RACE", "on"));
    job("across_a_barrier")?.run_all_taken()?;
    let outcome =
        job("hosts_nonblocking")?.rank_env(1, "SIDESTEP_NODE", "other").run_to_success()?;
    let passed = |report: &Report| report.passed_reasons.get("nonblocking").copied();
    outcome.require_eq(
        "passed",
        Vec::from_iter(outcome.reports()?.iter().map(passed)),
        vec![Some(3); 2],
    )
}

/// Each rank has another binding.
fn from_fortran(site: Site) -> Result {
    let mut job = Job::new(site, "");
    let version = output(Command::new("mpirun.openmpi").arg("--version"))?;
    let has_standard_names = site.mpi != Mpi::Open || !version.contains(") 4.");
    for (rank, binding) in BINDINGS.into_iter().enumerate() {
        let program = fortran::named(&format!("{binding}-requests"), binding).args(["-DREQUESTS"]);
        let program = program.args((!has_standard_names).then_some("-DMPIX"));
        job = job.rank_program(rank, program.build(site.mpi)?);
    }
    job.run_all_taken()?.require_only_summary()
}

/// The lab checks the bytes, and that every call was taken.
fn overlap() -> Result {
    let options = "clean --overlap --ranks 2 --block 96k --calls 1 --contenders rtt --library";
    let mut lab = Command::new(repository().join("scripts/lab"));
    let table = output(lab.args(options.split(' ')).arg(artifact("libsidestep_mpi.so")?))?;
    assert!(table.lines().count() == 2 && table.trim_end().ends_with('%'), "{table}");
    Ok(())
}

fn sessions(site: Site) -> Result {
    let job = Job::new(site, Program::c("sessions", &["sessions.c"]).build(site.mpi)?);
    let outcome = job.clone().run_to_success()?;
    require_reasons(&outcome, &outcome.reports()?, &[("sessions", 2)])?;
    outcome.require_only_summary()?;
    outcome.require_messages(1, &["0 alltoall calls", "2 passed to the host MPI (sessions: 2)"])?;

    let outcome = job.args(["init"]).run_to_success()?;
    require_reasons(&outcome, &outcome.reports()?, &[("sessions", 2), ("persistent", 1)])?;
    outcome.require_only_summary()?;
    outcome.require_messages(1, &["1 alltoall call taken"])
}
