//! Writes a rank's report when told to, and from time to time on a thread of its own.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use sidestep_util::spawn_unshared;

use super::file::ReportFile;
use super::format::{Report, State};
use super::{lock, warn};

/// The pause doubles from this, so that a job that dies early also leaves a recent report.
const FIRST_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Writer {
    desk: Arc<Desk>,
    thread: Mutex<Option<(Sender<()>, JoinHandle<()>)>>,
    /// A write that a call has stopped waiting for.
    overdue: Mutex<Option<JoinHandle<()>>>,
    process: u32,
}

struct Desk {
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
        let desk = Arc::new(Desk { report: Box::new(report), file });
        desk.write();

        let ((stop, stopped), theirs) = (mpsc::channel(), desk.clone());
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
        Self { desk, thread, overdue: Mutex::default(), process: std::process::id() }
    }

    pub(super) fn write(&self) {
        if !self.is_inherited() {
            self.desk.write();
        }
    }

    /// For a call that is stuck or failing, which a file system that hangs must not hold.
    pub(super) fn write_within(&self, patience: Duration) {
        if self.is_inherited() {
            return;
        }
        let mut overdue = lock(&self.overdue);
        if overdue.as_ref().is_some_and(|write| !write.is_finished()) {
            return;
        }
        let ((done, outcome), desk) = (mpsc::channel::<()>(), self.desk.clone());
        let write = move || {
            desk.write();
            drop(done);
        };
        let Ok(write) = spawn_unshared("sidestep-report", write) else {
            return self.desk.write();
        };
        if outcome.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            warn(format_args!(
                "the report (SIDESTEP_REPORT) was not written within {patience:?}, and the call \
                 goes on without it"
            ));
            *overdue = Some(write);
        }
    }

    /// Ends the periodic writes.
    pub(super) fn stop(&self) {
        let Some((stop, thread)) = lock(&self.thread).take() else { return };
        if self.is_inherited() {
            return std::mem::forget((stop, thread));
        }
        drop(stop);
        let _ = thread.join();
    }

    /// A forked child has neither the thread nor a claim to the file.
    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Desk {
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
