//! How real sites load Sidestep, and what they load it beside.

use std::process::Command;

use sidestep_tests::*;

use crate::fortran;

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = vec![Trial::test("deployment::no_hard_dependencies", no_hard_dependencies)];
    for site in Mpi::ALL.map(|mpi| Site::new(mpi, 2, Route::AUTO)) {
        tests.extend([
            site.test("deployment::linked_from_c", linked_from_c),
            site.test("deployment::linked_from_mpi_f08", linked_from_mpi_f08),
            site.test("deployment::linked_with_alltoall_in_a_library", alltoall_in_a_library),
        ]);
    }
    let site = Site::open(3, Route::AUTO);
    tests.extend([
        site.test("deployment::summary_without_calls", summary_without_calls),
        needs::user_namespaces(site.test("deployment::user_namespaces", user_namespaces)),
    ]);
    tests
}

/// One build must start on a machine that has none of these.
fn no_hard_dependencies() -> Result {
    let mut files = vec![artifact("sidestep")?.to_owned()];
    for entry in build_folder()?.read_dir()? {
        files.extend(Some(entry?.path()).filter(|path| path.extension() == Some("so".as_ref())));
    }
    if !files.iter().any(|file| file.ends_with("libsidestep_mpi.so")) {
        return Err(format!("the MPI library is not among {files:?}").into());
    }
    for file in files {
        let table = output(Command::new("readelf").arg("--dynamic").arg(&file))?;
        let needed: Vec<_> = table.lines().filter(|line| line.contains("(NEEDED)")).collect();
        let needs = |prefix| needed.iter().any(|line| line.contains(&format!("[{prefix}")));
        let optional = ["libmpi", "libopen-", "libuc", "libibverbs", "librdmacm", "libcuda"];
        if !needs("libc.") || optional.into_iter().any(needs) {
            return Err(format!("{} needs {needed:#?}", file.display()).into());
        }
    }
    Ok(())
}

fn run_linked(site: Site, program: Program) -> Result {
    let program = program.linked_with_sidestep()?.build(site.mpi)?;
    let outcome = Job::new(site, program).loading(Loading::AsIs).run_all_taken()?;
    outcome.require_eq("stderr", outcome.stderr(), "")
}

fn linked_from_c(site: Site) -> Result {
    run_linked(site, Program::c("simple", &["simple.c", "support"]))
}

fn linked_from_mpi_f08(site: Site) -> Result {
    run_linked(site, fortran::program("mpi_f08"))
}

/// The executable names no alltoall, so `--as-needed` would drop Sidestep.
fn alltoall_in_a_library(site: Site) -> Result {
    let library = Program::c("libsupport.so", &["support"]).shared().build(site.mpi)?;
    let program = Program::c("thin", &["simple.c"]).args(["-Wl,--as-needed"]).args([library]);
    run_linked(site, program)
}

fn summary_without_calls(site: Site) -> Result {
    let outcome = site.cases(&[])?.run_to_success()?;
    outcome.require_only_summary()?;
    outcome.require_messages(1, &["0 taken"])?;
    outcome.reports()?.iter().try_for_each(|r| outcome.require_eq("calls_taken", r.calls_taken, 0))
}

/// As under Apptainer, where a rank can neither trace its peers nor open their `/proc/PID/fd`.
fn user_namespaces(site: Site) -> Result {
    let job = site.cases(&["alloc_mem_on_any_side", "mix"])?.args(["--calls=50"]);
    job.around_rank(["unshare", "--map-current-user"]).run_all_taken()?.require_only_summary()
}
