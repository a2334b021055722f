//! What others have left in a job's directories.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::process::Command;

use rustix::fs::{CWD, Mode, mkfifoat};
use serde_json::Value;
use sidestep_tests::*;

use crate::telemetry::hosting::checker;
use crate::telemetry::skewed::skewed;

pub(super) fn tests() -> Vec<Trial> {
    let for_mpi = |mpi| {
        let site = Site::new(mpi, 2, Route::SHM);
        [
            site.test("strangers::no_plugin_loads_unnamed", unnamed_plugin),
            site.test("strangers::files_pass_over_links_and_pipes", shared_directory),
        ]
    };
    let sinfo = Trial::test("strangers::no_sinfo_runs_from_the_working_directory", local_sinfo);
    [Mpi::Open, Mpi::Mpich].into_iter().flat_map(for_mpi).chain([sinfo]).collect()
}

fn unnamed_plugin(site: Site) -> Result {
    let folder = tempfile::tempdir()?;
    fs::copy(checker(5)?, folder.path().join("libnccl-profiler.so"))?;
    let job = skewed(site)?.around_rank(["env".as_ref(), "-C".as_ref(), folder.path()]);
    let job = job.env("LD_LIBRARY_PATH", "/absent:");
    let events = folder.path().join("events.jsonl");
    job.clone().run_to_success()?;
    assert!(!events.exists(), "it ran");
    let named = job.env("NCCL_PROFILER_PLUGIN", "libnccl-profiler.so");
    for path in ["/absent:", "/absent;"] {
        named.clone().env("LD_LIBRARY_PATH", path).run_to_success()?;
        assert!(!events.exists(), "it ran from the working directory under {path}");
    }
    named.env("LD_LIBRARY_PATH", format!("{}:", folder.path().display())).run_to_success()?;
    assert!(events.exists(), "it is no plugin");
    Ok(())
}

fn local_sinfo() -> Result {
    let folder = tempfile::tempdir()?;
    let [sinfo, mark] = ["sinfo", "ran"].map(|name| folder.path().join(name));
    fs::write(&sinfo, "#!/bin/sh\n: >ran\n")?;
    fs::set_permissions(sinfo, Permissions::from_mode(0o700))?;
    for (path, is_run) in [("/absent:".as_ref(), false), (folder.path(), true)] {
        let mut rank = Command::new(artifact("sidestep-bench")?);
        rank.env_clear().env("PATH", path).current_dir(&folder);
        rank.envs([("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "1")]);
        rank.envs([("SLURM_STEP_NODELIST", "localhost"), ("SLURMD_NODENAME", "an-alias")]);
        let output = rank.args(["--no-mpi", "--sizes", "8", "--calls", "2"]).output()?;
        assert_eq!(mark.exists(), is_run, "{output:?}");
    }
    Ok(())
}

/// Two jobs each get a folder of their own, and a name by which their files can be sorted out.
fn shared_directory(site: Site) -> Result {
    let (shared, elsewhere) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let path = |name: &str| shared.path().join(name);
    for kind in ["rank", "trace"] {
        mkfifoat(CWD, path(&format!("{kind}-0.json")), Mode::RWXU)?;
        symlink(elsewhere.path().join(kind), path(&format!("{kind}-1.json")))?;
    }
    symlink(&elsewhere, path("run-2"))?;
    fs::write(path("run-3"), "")?;
    // Only root can make another user's folder.
    let is_foreign =
        fs::create_dir(path("run-4")).and(chown(path("run-4"), Some(65534), None)).is_ok();
    let job =
        skewed(site)?.env("SIDESTEP_REPORT", shared.path()).env("SIDESTEP_TRACE", shared.path());
    let mut names = BTreeSet::new();
    for run in [4, 5].map(|run| run + usize::from(is_foreign)) {
        job.clone().run_to_success()?;
        let folder = path(&format!("run-{run}"));
        assert_eq!(folder.read_dir()?.count(), 4);
        let [first, second] = [0, 1].map(|rank| fs::read(folder.join(format!("rank-{rank}.json"))));
        let [first, second]: [Value; 2] =
            [serde_json::from_slice(&first?)?, serde_json::from_slice(&second?)?];
        assert!(first["job"] == second["job"] && names.insert(first["job"].to_string()), "{first}");
    }
    assert_eq!(elsewhere.path().read_dir()?.count(), 0);
    Ok(())
}
