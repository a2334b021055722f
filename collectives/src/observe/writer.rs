//! Writes a rank's report when told to, and from time to time on a thread of its own.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use sidestep_util::{ForkCheck, lock, spawn_unshared, warn};

use super::file::ReportFile;
use super::format::{Report, State};

/// The pause doubles from this, so that a job that dies early also leaves a recent report.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// How long a failing call waits for the file system.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Writer {
    shared: Arc<Shared>,
    thread: Mutex<Option<(Sender<()>, JoinHandle<()>)>>,
    /// The oldest write on a thread of its own that may not have ended, and when it is overdue.
    oldest: Mutex<Option<(JoinHandle<()>, Instant)>>,
    /// A forked child has neither the thread nor a claim to the file.
    fork: ForkCheck,
}

struct Shared {
    report: Box<dyn Fn() -> Report + Send + Sync>,
    /// With whether the last write failed.
    file: Mutex<(ReportFile, bool)>,
}

/// A report that a thread of its own is writing.
pub(crate) struct PendingWrite {
    /// Its sender goes with the thread.
    end: Receiver<()>,
    deadline: Instant,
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
        Self { shared, thread, oldest: Mutex::default(), fork: ForkCheck::new() }
    }

    pub(super) fn write(&self) {
        if !self.fork.is_child() {
            self.shared.write();
        }
    }

    /// For a call that is stuck or failing, which a file system that hangs must not hold.
    pub(super) fn start_write(&self) -> Option<PendingWrite> {
        let mut oldest = (!self.fork.is_child()).then(|| lock(&self.oldest))?;
        oldest.take_if(|(thread, _)| thread.is_finished());
        if oldest.as_ref().is_some_and(|(_, deadline)| *deadline <= Instant::now()) {
            return None;
        }
        let ((running, end), shared) = (mpsc::channel(), self.shared.clone());
        let write = move || {
            shared.write();
            drop(running);
        };
        let thread = spawn_unshared("sidestep-report", write).inspect_err(|_| self.shared.write());
        let deadline = oldest.get_or_insert((thread.ok()?, Instant::now() + PATIENCE)).1;
        Some(PendingWrite { end, deadline })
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

impl PendingWrite {
    /// Waits for at most `most`, and gives itself back if it is still worth waiting for.
    pub(crate) fn wait(self, most: Duration) -> Option<Self> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        self.end
            .recv_timeout(most.min(left))
            .err()
            .filter(|it| *it == RecvTimeoutError::Timeout)?;
        if most < left {
            return Some(self);
        }
        warn(format_args!(
            "the report (SIDESTEP_REPORT) was not written within {PATIENCE:?}, and the call goes \
             on without it"
        ));
        None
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
        let write = writer.start_write().unwrap().wait(Duration::ZERO).expect("it is in time");
        assert!(PendingWrite { deadline: Instant::now(), ..write }.wait(Duration::MAX).is_none());
        lock(&writer.oldest).as_mut().unwrap().1 = Instant::now();
        assert!(writer.start_write().is_none());
        drop(closed);
        lock(&writer.oldest).take().unwrap().0.join().unwrap();

        writer.start_write().unwrap().wait(Duration::MAX);
        let text = std::fs::read_to_string(folder.path().join("rank-0.json")).unwrap();
        assert!(text.contains("\"calls_taken\": 3,"), "{text}");
    }
}
