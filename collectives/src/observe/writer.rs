//! Writes a rank's report when told to, and from time to time on a thread of its own.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use sidestep_util::{ForkCheck, lock, spawn_unshared, warn};

use super::file::ReportFile;
use super::format::{Report, State};

/// The pause doubles from this, so that a job that dies early also leaves a recent report.
const FIRST_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Writer {
    shared: Arc<Shared>,
    thread: Mutex<Option<(Sender<()>, JoinHandle<()>)>>,
    /// A write that a call has stopped waiting for.
    overdue: Mutex<Option<JoinHandle<()>>>,
    /// A forked child has neither the thread nor a claim to the file.
    fork: ForkCheck,
}

struct Shared {
    report: Box<dyn Fn() -> Report + Send + Sync>,
    /// With whether the last write failed.
    file: Mutex<(ReportFile, bool)>,
}

impl Writer {
    /// Writes the first report at once.
    pub(super) fn start(
        directory: PathBuf,
        interval: Option<Duration>,
        report: impl Fn() -> Report + Send + Sync + 'static,
    ) -> Self {
        // The program may change its directory later.
        let directory = std::path::absolute(&directory).unwrap_or(directory);
        let file = Mutex::new((ReportFile::new(directory), false));
        let shared = Arc::new(Shared { report: Box::new(report), file });
        shared.write();

        let ((stop, stopped), theirs) = (mpsc::channel(), shared.clone());
        let keep_writing = move |interval| {
            let mut pause = FIRST_PAUSE.min(interval);
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                theirs.write_if(|report| report.state == State::Running);
                pause = (2 * pause).min(interval);
            }
        };
        let thread = interval
            .map(|it| spawn_unshared("sidestep-report", move || keep_writing(it)))
            .transpose()
            .unwrap_or_else(|cause| {
                warn(format_args!(
                    "no thread writes the report periodically (see `ulimit -u`): {cause}"
                ));
                None
            });
        let thread = Mutex::new(thread.map(|thread| (stop, thread)));
        Self { shared, thread, overdue: Mutex::default(), fork: ForkCheck::new() }
    }

    pub(super) fn write(&self) {
        if !self.fork.is_child() {
            self.shared.write();
        }
    }

    /// For a call that is stuck or failing, which a file system that hangs must not hold.
    pub(super) fn write_within(&self, timeout: Duration) {
        if self.fork.is_child() {
            return;
        }
        let mut overdue = lock(&self.overdue);
        if overdue.as_ref().is_some_and(|write| !write.is_finished()) {
            return;
        }
        let ((done, outcome), shared) = (mpsc::channel::<()>(), self.shared.clone());
        let write = move || {
            shared.write();
            drop(done);
        };
        let Ok(write) = spawn_unshared("sidestep-report", write) else {
            return self.shared.write();
        };
        if outcome.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            warn(format_args!(
                "the report (SIDESTEP_REPORT) was not written within {timeout:?}, and the call \
                 goes on without it"
            ));
            *overdue = Some(write);
        }
    }

    /// Ends the periodic writes.
    pub(super) fn stop(&self) {
        let Some((stop, thread)) = lock(&self.thread).take() else { return };
        if self.fork.is_child() {
            return std::mem::forget((stop, thread));
        }
        drop(stop);
        let _ = thread.join();
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn write(&self) {
        self.write_if(|_| true);
    }

    fn write_if(&self, is_due: fn(&Report) -> bool) {
        // The report is taken under the lock, so that an older one never replaces a newer one.
        let (file, has_failed) = &mut *lock(&self.file);
        let (report, before) = ((self.report)(), file.folder.clone());
        if !is_due(&report) {
            return;
        }
        let outcome = file.write(&report);
        if let (Err(error), false) = (&outcome, *has_failed) {
            warn(error);
        }
        *has_failed = outcome.is_err();
        if let Some(folder) = file.folder.as_ref().filter(|_| report.identity.rank == 0)
            && before.as_ref().unwrap_or(&file.directory) != folder
        {
            let directory = &file.directory;
            warn(format_args!("{directory:?} holds another job's reports; these go to {folder:?}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering};

    use super::*;

    #[test]
    fn a_write_that_hangs_holds_no_call_and_lands_later() {
        let (folder, gate) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(())));
        let (theirs, writes) = (gate.clone(), AtomicU64::new(0));
        let writer = Writer::start(folder.path().into(), None, move || {
            let _passed = lock(&theirs);
            Report { calls_taken: writes.fetch_add(1, Ordering::Relaxed) + 1, ..Report::default() }
        });
        let closed = lock(&gate);
        writer.write_within(Duration::from_millis(1));
        writer.write_within(Duration::from_secs(3600));
        drop(closed);
        lock(&writer.overdue).take().unwrap().join().unwrap();

        writer.write_within(Duration::from_secs(3600));
        let text = std::fs::read_to_string(folder.path().join("rank-0.json")).unwrap();
        assert!(text.contains("\"calls_taken\": 3,"), "{text}");
    }
}
