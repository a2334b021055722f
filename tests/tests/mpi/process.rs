//! The process belongs to the program: its arithmetic, its stacks, its sanitizers and its libraries.

use std::thread;
use std::time::Duration;

use sidestep_tests::*;

use crate::library::require_calls;

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = vec![Trial::test("process::a_rank_without_the_preload", without_the_preload)];
    for site in Mpi::ALL.map(|mpi| Site::new(mpi, 2, Route::AUTO)) {
        let over_ucx = Site { route: Route::UCX, ..site };
        tests.extend([
            site.test("process::floating_point_state", floating_point_state),
            over_ucx.test("process::floating_point_state", floating_point_state),
            site.test("process::small_stack", small_stack),
            over_ucx.test("process::small_stack", small_stack),
            site.test("process::address_sanitizer", address_sanitizer),
            site.test("process::stubs_beside_the_mpi", stubs_beside_the_mpi),
        ]);
    }
    tests
}

fn floating_point_state(site: Site) -> Result {
    let job =
        site.cases(&["floating_point_state", "reduction_during_set_up"])?.args(["--calls=100"]);
    job.env("SIDESTEP_TRACE", ".").run_all_taken().map(drop)
}

fn small_stack(site: Site) -> Result {
    let job = site
        .cases(&["one_call", "mix", "back_to_back", "deep_datatype"])?
        .args(["--stack=32768", "--calls=30"]);
    job.clone().run_all_taken()?;
    let job = site.cases(&["two_calls"])?.args(["--stack=32768"]);
    job.env("SIDESTEP_COMPARE", "on").run_all_taken()?;
    let job = site.cases(&["mismatch_on_one_rank"])?.args(["--stack=32768"]);
    job.run()?.require_success()
}

/// Under the command, by a plain preload, and with defaults of the program's own.
fn address_sanitizer(site: Site) -> Result {
    let program = |name| Program::c(name, &["simple.c", "support"]).args(["-fsanitize=address"]);
    // Both hosts leak.
    let job = |program| Job::new(site, program).env("ASAN_OPTIONS", "detect_leaks=0");
    let plain = job(program("sanitized").build(site.mpi)?);
    let own = program("sanitized-own").args(["-DSANITIZER_OPTIONS"]).build(site.mpi)?;
    let preloaded = plain.clone().env("LD_PRELOAD", artifact("libsidestep_mpi.so")?);
    let mut jobs = [plain, preloaded.loading(Loading::AsIs), job(own)].into_iter();
    jobs.try_for_each(|job| job.run_all_taken().map(drop))
}

fn stubs_beside_the_mpi(site: Site) -> Result {
    let part = |name, kind| Program::c(name, &["mpi_layer/private.c"]).args([kind]);
    let stub = part("libstub.so", "-DSTUB").without_mpi().shared().build(site.mpi)?;
    let serial = part("libserial.so", "-DSERIAL").without_mpi().shared().args([stub]);
    let (serial, real) =
        (serial.build(site.mpi)?, part("libreal.so", "-DREAL").shared().build(site.mpi)?);
    let program = part("private", "-DPROGRAM").without_mpi().build(site.mpi)?;
    for steps in [
        "nothing SERIAL serial REAL serial start exchange serial exchange stop serial",
        "SERIAL REAL start exchange serial exchange stop",
        "REAL SERIAL start exchange serial exchange stop",
    ] {
        let steps = steps.split(' ').map(|step| match step {
            "SERIAL" => serial.as_os_str(),
            "REAL" => real.as_os_str(),
            function => function.as_ref(),
        });
        require_calls(&Job::new(site, &program).args(steps).run()?, 2, &[])?;
    }
    Ok(())
}

/// Both MPIs at once, as the warning takes 20 s. The time-out then ends the job.
fn without_the_preload() -> Result {
    let run = |mpi| {
        let job = Site::new(mpi, 2, Route::AUTO).cases(&["two_calls"])?.loading(Loading::AsIs);
        let job = job.rank_env(0, "LD_PRELOAD", artifact("libsidestep_mpi.so")?);
        let outcome =
            job.env("SIDESTEP_TIMEOUT", "21").time_limit(Duration::from_secs(90)).run()?;
        outcome.require_messages(1, &["warning: rank 0", "lacks the preload"])
    };
    thread::scope(|scope| {
        let jobs = Mpi::ALL.map(|mpi| scope.spawn(move || run(mpi)));
        jobs.into_iter().try_for_each(|job| job.join().expect("a job does not panic"))
    })
}
