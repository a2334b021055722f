//! Starts processes, and leaves none of them or their descendants behind.
//!
//! Orphans are handed to this process, so only its own children ever need a signal. Their ids
//! cannot be reused, as nobody else reaps them.

use std::collections::HashSet;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{self, Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};

/// A process that is stuck in the kernel outlives even SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Reaper {
    /// Gets a byte for each signal.
    signals: UnixStream,
    is_signalled: Arc<AtomicBool>,
    /// Children that came with an `exec`, such as a shell's `tee`.
    inherited: HashSet<Pid>,
    started: HashSet<Pid>,
    /// The first bad status of a process that was started here.
    failure: Option<ExitStatus>,
}

impl Reaper {
    pub(super) fn new() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let (signals, writer) = UnixStream::pair()?;
        let is_signalled = Arc::new(AtomicBool::new(false));
        // Under `nohup`, a hang-up is to change nothing.
        let stops = [SIGTERM, SIGINT].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP));
        for signal in stops.chain([SIGCHLD]) {
            if signal != SIGCHLD {
                signal_hook::flag::register(signal, is_signalled.clone())?;
            }
            signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
        }
        let (started, inherited) = (HashSet::new(), HashSet::new());
        let mut reaper = Self { signals, is_signalled, inherited, started, failure: None };
        reaper.inherited = reaper.children();
        Ok(reaper)
    }

    /// The process gets SIGTERM if this one dies, even of SIGKILL.
    pub(super) fn start(&mut self, command: &mut Command) -> io::Result<()> {
        let parent = process::getpid();
        let follow_parent = move || {
            process::set_parent_process_death_signal(Some(Signal::TERM))?;
            if process::getppid() == Some(parent) {
                Ok(())
            } else {
                Err(io::ErrorKind::Other.into())
            }
        };
        // SAFETY: between fork and exec it makes two system calls, and allocates nothing.
        let child = unsafe { command.pre_exec(follow_parent) }.spawn()?;
        self.started.insert(Pid::from_child(&child));
        Ok(())
    }

    pub(super) fn is_signalled(&self) -> bool {
        self.is_signalled.load(Ordering::Relaxed)
    }

    /// Whether all that was started here has ended.
    pub(super) fn is_idle(&self) -> bool {
        self.started.is_empty()
    }

    pub(super) fn failure(&self) -> Option<ExitStatus> {
        self.failure
    }

    /// Sleeps until a signal comes or the time is over, and then takes note of what has ended.
    pub(super) fn poll(&mut self, longest: Duration) {
        let _ = self.signals.set_read_timeout(Some(longest.max(Duration::from_millis(1))));
        let _ = self.signals.read(&mut [0; 64]);
        self.reap();
    }

    /// Waits until all that was started here has ended, or this process is told to stop.
    pub(super) fn wait(&mut self, longest: Duration) {
        let start = Instant::now();
        while !self.is_idle() && !self.is_signalled() && start.elapsed() < longest {
            self.poll(longest.saturating_sub(start.elapsed()));
        }
    }

    /// Asks every descendant to end, and after `grace` kills it.
    pub(super) fn end(&mut self, grace: Duration) {
        let (start, mut asked) = (Instant::now(), HashSet::new());
        while start.elapsed() < grace + KILL_TIMEOUT {
            let children = self.children();
            if children.is_empty() {
                return;
            }
            for child in children {
                if start.elapsed() > grace {
                    let _ = process::kill_process(child, Signal::KILL);
                } else if asked.insert(child) {
                    let _ = process::kill_process(child, Signal::TERM);
                }
            }
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    let status = ExitStatus::from_raw(status.as_raw());
                    self.inherited.remove(&pid);
                    if self.started.remove(&pid) && !status.success() {
                        self.failure.get_or_insert(status);
                    }
                }
                Err(rustix::io::Errno::CHILD) => return false,
                Ok(None) | Err(_) => return true,
            }
        }
    }

    fn children(&mut self) -> HashSet<Pid> {
        let own = std::process::id().to_string();
        let entries = self.reap().then(|| fs::read_dir("/proc").ok()).flatten();
        let children = entries.into_iter().flatten().flatten().filter_map(|entry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            // It reads "PID (NAME) STATE PARENT ...", and the name may hold any bytes.
            let stat = fs::read(entry.path().join("stat")).ok()?;
            let stat = String::from_utf8_lossy(&stat);
            (stat.rsplit_once(')')?.1.split_whitespace().nth(1)? == own).then_some(pid)
        });
        children.filter(|pid| !self.inherited.contains(pid)).collect()
    }
}

fn is_ignored(signal: i32) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// As a shell reports it.
pub(super) fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
