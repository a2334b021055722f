//! Runs a command under a time limit, and leaves none of its processes behind.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::Result;

/// Launchers put ranks in sessions of their own, and orphans lose their ancestry. So a job's
/// processes are known by this inherited variable, whose value is the job's unique folder.
const MARK: &str = "TEST_JOB_FOLDER";

const POLL: Duration = Duration::from_millis(5);

/// When a command is given up on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Limit {
    /// After this long in all.
    Total(Duration),
    /// After this long without a write to standard output. Time spent stopped does not count.
    Silence(Duration),
}

pub(crate) struct Finished {
    /// `None` if time ran out.
    pub(crate) status: Option<ExitStatus>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// The standard output of a short command, which must succeed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|cause| cannot_run(command, cause))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    if !output.status.success() {
        return Err(format!("{command:?}: {}\n{stdout}{stderr}", output.status).into());
    }
    Ok(stdout.into())
}

fn cannot_run(command: &Command, cause: std::io::Error) -> String {
    format!("cannot run {:?}: {cause}; try scripts/setup test", command.get_program())
}

pub(crate) fn run(mut command: Command, folder: &Path, limit: Limit) -> Result<Finished> {
    // Files, unlike pipes, need no reader and cannot be held open by a stray rank.
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| folder.join(name));
    command.current_dir(folder).env(MARK, folder).stdin(Stdio::null());
    command.stdout(File::create(&stdout)?).stderr(File::create(&stderr)?);
    let mut child = command.spawn().map_err(|cause| cannot_run(&command, cause))?;

    let status = match limit {
        Limit::Total(time) => wait_for(&mut child, time)?,
        Limit::Silence(patience) => wait_while_it_writes(&mut child, folder, &stdout, patience)?,
    };
    // Read first: what a launcher prints as it is being killed would only mislead.
    let [stdout, stderr] = [stdout, stderr].map(fs::read);
    kill_marked(folder);
    child.kill()?;
    child.wait()?;
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    Ok(Finished { status, stdout: text(stdout?), stderr: text(stderr?) })
}

fn wait_for(child: &mut Child, time: Duration) -> Result<Option<ExitStatus>> {
    let deadline = Instant::now() + time;
    let mut status = None;
    while status.is_none() && Instant::now() < deadline {
        sleep(POLL);
        status = child.try_wait()?;
    }
    Ok(status)
}

/// Counts steps and reads no clock, so a stop of this process costs one step, however long it is.
fn wait_while_it_writes(
    child: &mut Child,
    folder: &Path,
    stdout: &Path,
    patience: Duration,
) -> Result<Option<ExitStatus>> {
    const STEP: Duration = Duration::from_millis(500);
    let (mut written, mut silence) = (0, Duration::ZERO);
    while silence < patience {
        if let Some(status) = wait_for(child, STEP)? {
            return Ok(Some(status));
        }
        let now_written = fs::metadata(stdout)?.len();
        let is_excused = now_written > written || marked(folder).into_iter().any(is_stopped);
        silence = if is_excused { Duration::ZERO } else { silence + STEP };
        written = now_written;
    }
    Ok(None)
}

fn is_stopped(pid: Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero()));
    status.is_ok_and(|status| status.contains("State:\tT"))
}

/// Repeats, since a process may fork between being found and being killed.
fn kill_marked(folder: &Path) {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        let marked = marked(folder);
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

fn marked(folder: &Path) -> Vec<Pid> {
    let assignment = [MARK.as_bytes(), b"=", folder.as_os_str().as_bytes()].concat();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let matching = entries.filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let environment = fs::read(entry.path().join("environ")).ok()?;
        environment.split(|&byte| byte == 0).any(|entry| entry == assignment).then_some(pid)
    });
    matching.collect()
}
