//! Runs a command under a time limit, and leaves none of its processes behind.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::Result;

/// Launchers put ranks in sessions of their own, and orphans lose their ancestry. So a job's
/// processes are known by this inherited variable, whose value is the job's unique folder.
const MARK: &str = "TEST_JOB_FOLDER";

const POLL: Duration = Duration::from_millis(5);

pub(crate) struct Finished {
    /// `None` if time ran out.
    pub(crate) status: Option<ExitStatus>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

pub(crate) fn run(mut command: Command, folder: &Path, limit: Duration) -> Result<Finished> {
    // Files, unlike pipes, need no reader and cannot be held open by a stray rank.
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| folder.join(name));
    command.current_dir(folder).env(MARK, folder).stdin(Stdio::null());
    command.stdout(File::create(&stdout)?).stderr(File::create(&stderr)?);
    let mut child = command.spawn().map_err(|cause| {
        format!("cannot run {:?}: {cause}; try scripts/setup test", command.get_program())
    })?;

    let deadline = Instant::now() + limit;
    let mut status = None;
    while status.is_none() && Instant::now() < deadline {
        sleep(POLL);
        status = child.try_wait()?;
    }
    // Read first: what a launcher prints as it is being killed would only mislead.
    let [stdout, stderr] = [stdout, stderr].map(fs::read);
    kill_marked(folder);
    child.kill()?;
    child.wait()?;
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    Ok(Finished { status, stdout: text(stdout?), stderr: text(stderr?) })
}

/// Repeats, since a process may fork between being found and being killed.
fn kill_marked(folder: &Path) {
    let mark = [MARK.as_bytes(), b"=", folder.as_os_str().as_bytes()].concat();
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        let marked = processes_with(&mark);
        if marked.is_empty() || Instant::now() > deadline {
            return;
        }
        for pid in marked {
            // It may have ended by itself.
            let _ = kill_process(pid, Signal::KILL);
        }
        sleep(POLL);
    }
}

fn processes_with(assignment: &[u8]) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let matching = entries.filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let environment = fs::read(entry.path().join("environ")).ok()?;
        environment.split(|&byte| byte == 0).any(|entry| entry == assignment).then_some(pid)
    });
    matching.collect()
}
