//! The MPI library's own corners: datatypes, odd arguments, finalize, GPU memory and strange MPIs.

use std::process::Command;

use sidestep_tests::*;

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = vec![
        Trial::test("library::exports_only_mpi_names", exports_only_mpi_names),
        Trial::test("library::an_unknown_mpi_gets_every_call", an_unknown_mpi_gets_every_call),
    ];
    for mpi in Mpi::ALL {
        let site = Site::new(mpi, 2, Route::AUTO);
        let case = |name: &'static str, taken: u64, passed: &'static [(&str, u64)]| {
            site.test(&format!("library::{name}"), move |site| {
                let runtime = Program::gpu_runtime("libamdhip64.so.6", mpi)?;
                let outcome = edges(site, name)?.args([runtime]).run()?;
                require_calls(&outcome, taken, passed)
            })
        };
        tests.extend([
            Site { ranks: 1, ..site }.test("library::datatypes_agree_with_mpi_pack", pack),
            site.test("library::cached_datatypes_end_with_their_handles", type_cache),
            case("invalid_arguments", 1, &[("invalid_arguments", 6)]),
            case("one_rank_aliases_its_buffers", 3, &[]),
            case("handler_jumps", 3, &[]),
            case("large_counts_by_lookup", 1, &[("nonblocking", 20_001)]),
            case("call_inside_finalize", 2, &[]),
            case("call_at_exit", 2, &[]),
            case("child_frees_and_exits", 2, &[]),
            case("persistent", 1, &[]),
            case("gpu_runtime_before_the_vote", 0, &[("gpu_runtime", 1)]),
            case("gpu_runtime_after_the_vote", 4, &[]),
            site.test("library::gpu_runtime_under_requests", gpu_runtime_under_requests),
            site.test("library::large_counts_passed_on", large_counts_passed_on),
            site.test("library::alloc_mem_hints", alloc_mem_hints),
            site.test("library::fortran_loaded_privately", fortran_loaded_privately),
        ]);
        if mpi == Mpi::Open {
            tests.push(site.test("library::spawn_a_stranger", spawn_a_stranger));
        }
    }
    tests
}

pub(crate) fn edges(site: Site, case: &str) -> Result<Job> {
    let program = Program::c("edges", &["mpi_layer/edges.c"]).build(site.mpi)?;
    Ok(Job::new(site, program).args([case]))
}

/// Requires success, and these counts on rank 0.
pub(crate) fn require_calls(outcome: &Outcome, taken: u64, passed: &[(&str, u64)]) -> Result {
    outcome.require_success()?;
    let report = &outcome.reports()?[0];
    let reasons: Vec<_> = report.passed_reasons.iter().map(|(why, n)| (why.as_str(), *n)).collect();
    outcome.require_eq("calls", (report.calls_taken, &reasons[..]), (taken, passed))
}

fn gpu_runtime_under_requests(site: Site) -> Result {
    let program = Program::c("edges-requests", &["mpi_layer/edges.c"]).args(["-DREQUESTS"]);
    let job = Job::new(site, program.build(site.mpi)?).args(["gpu_runtime_after_the_vote"]);
    require_calls(&job.args([Program::gpu_runtime("libamdhip64.so.6", site.mpi)?]).run()?, 4, &[])
}

fn pack(site: Site) -> Result {
    const ROUNDS: u64 = 5000;
    let program = Program::c("pack", &["mpi_layer/pack.c"]).build(site.mpi)?;
    let outcome = Job::new(site, program).args([ROUNDS.to_string()]).run()?;
    require_calls(&outcome, 2 * ROUNDS, &[])?;
    // MPICH says so if a datatype was leaked.
    outcome.require_only_summary()
}

fn type_cache(site: Site) -> Result {
    let program = Program::c("type_cache", &["mpi_layer/type_cache.c"]).build(site.mpi)?;
    let outcome = Job::new(site, program).run()?;
    // Each is checked twice: 800 reused handles, 800 of duplicates, and 160 in threads. Then
    // four threads race through 2,000 more.
    require_calls(&outcome, 2 * (800 + 800 + 160) + 4 * 2000, &[])?;
    outcome.require_only_summary()
}

fn large_counts_passed_on(site: Site) -> Result {
    let outcome = edges(site, "large_counts_by_lookup")?.env("SIDESTEP_DISABLE", "1").run()?;
    require_calls(&outcome, 0, &[("disabled", 1), ("nonblocking", 20_001)])
}

fn alloc_mem_hints(site: Site) -> Result {
    for (setting, owners) in [("on", "host ours ours ours "), ("", "host host host host ")] {
        let outcome =
            edges(site, "alloc_mem_hints")?.env("SIDESTEP_ALLOC_MEM", setting).run_to_success()?;
        outcome.require_eq("whose memory", outcome.stdout(), owners)?;
    }
    Ok(())
}

/// The library then has an `MPI_IN_PLACE` of its own, at another address than MPI's.
fn fortran_loaded_privately(site: Site) -> Result {
    let library = Program::fortran("libprivate.so", "mpi_layer/private.f90").shared();
    let load = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).exchange_in_place()";
    let job = Job::new(site, "/usr/bin/python3").args(["-c", load]);
    require_calls(&job.args([library.build(site.mpi)?]).run()?, 1, &[])
}

fn spawn_a_stranger(site: Site) -> Result {
    // Open MPI 4 shares memory only within one job.
    let job = edges(site, "spawn_a_stranger")?.env("OMPI_MCA_btl", "self,tcp");
    require_calls(&job.env("OMPI_MCA_btl_tcp_if_include", "lo").run()?, 1, &[("cannot_set_up", 1)])
}

fn exports_only_mpi_names() -> Result {
    let options = ["--dynamic", "--defined-only", "--format=posix"];
    let library = artifact("libsidestep_mpi.so")?;
    let listing = output(Command::new("nm").args(options).arg(library))?.to_lowercase();
    assert!(listing.contains("mpi_alltoallw_f08_ "), "{listing}");
    let is_mpi =
        |line: &str| ["mpi_", "mpix_", "pmpi_", "pmpix_"].iter().any(|it| line.starts_with(it));
    let others = listing.lines().filter(|line| !is_mpi(line)).flat_map(|it| it.split(' ').next());
    assert_eq!(others.collect::<Vec<_>>(), ["__asan_default_options"]);
    Ok(())
}

fn an_unknown_mpi_gets_every_call() -> Result {
    let part = |name| Program::c(name, &["mpi_layer/stranger.c"]).without_mpi();
    let library = part("libstranger.so").args(["-DLIBRARY"]).shared().build(Mpi::Open)?;
    let program = part("stranger").args([library]).build(Mpi::Open)?;
    let output =
        Command::new(program).env("LD_PRELOAD", artifact("libsidestep_mpi.so")?).output()?;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    assert!(output.status.success(), "{stderr}");
    assert_eq!(stdout, "1048576 1\n1 2 3 4 5 6 7 8 1099511627776\n0 0 0 0 0 0 0 0 0\n");
    assert!(
        stderr.lines().count() == 1 && stderr.contains("libstranger.so has neither"),
        "{stderr}"
    );
    Ok(())
}
