//! The tests can be trusted: their model is right, and they notice what they are meant to.

use std::fs;
use std::time::Duration;

use sidestep_tests::*;

pub(crate) fn tests() -> Vec<Trial> {
    let mpich = Site::new(Mpi::Mpich, 2, Route::AUTO);
    let open = Site::open(2, Route::AUTO);
    vec![
        mpich.test("harness::model_agrees_with_a_plain_mpi", model_agrees_with_a_plain_mpi),
        open.test("harness::stray_write_is_noticed", stray_write_is_noticed),
        open.test("harness::time_limit_ends_every_rank", time_limit_ends_every_rank),
    ]
}

fn model_agrees_with_a_plain_mpi(site: Site) -> Result {
    let job = site.cases(&["mix"])?.args(["--max-block=4096"]);
    let outcome = job.loading(Loading::AsIs).run_to_success()?;
    outcome.require(outcome.require_all_taken().is_err(), "Sidestep's absence went unnoticed")
}

fn stray_write_is_noticed(site: Site) -> Result {
    let library = Program::c("libstray_write.so", &["stray_write.c"]).shared().build(site.mpi)?;
    let outcome =
        site.cases(&["sizes"])?.env("LD_PRELOAD", library).loading(Loading::AsIs).run()?;
    let noticed = !outcome.succeeded() && outcome.stderr().contains("was overwritten");
    outcome.require(noticed, "a write past the buffer went unnoticed")
}

fn time_limit_ends_every_rank(site: Site) -> Result {
    let folder = tempfile::tempdir()?;
    let script = r#"touch "$0/$$"; exec sleep 600"#;
    let job = Job::new(site, "sh").args(["-c", script]).args([folder.path()]);
    // A busy machine may need longer to start the ranks.
    for seconds in [1, 10, 60] {
        if job.clone().time_limit(Duration::from_secs(seconds)).run().is_ok() {
            return Err("running out of time was not a failure".into());
        }
        let pids = fs::read_dir(&folder)?.collect::<std::io::Result<Vec<_>>>()?;
        for pid in pids.iter().map(fs::DirEntry::file_name) {
            // A zombie has no command line.
            if fs::read(format!("/proc/{}/cmdline", pid.display())).is_ok_and(|c| !c.is_empty()) {
                return Err(format!("process {} outlived its job", pid.display()).into());
            }
        }
        if pids.len() >= site.ranks {
            return Ok(());
        }
    }
    Err("the ranks never started".into())
}
