//! Threads with a descriptor table of their own. Whatever opens a file in the program's table, at
//! a time that the program does not choose, can get between its `close(1)` and its `open`.

use std::cell::RefCell;
use std::io;
use std::mem::{self, ManuallyDrop};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use crate::BareThread;
use crate::descriptors::{STDIO, plug};

thread_local! {
    /// It has no destructor, which the program's threads would have to register.
    static RELAY: RefCell<ManuallyDrop<Option<Arc<Relay>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

/// Takes messages to a thread that has the program's stderr. A copy of that would miss a
/// redirection, and keep a pipe open that the program has closed.
#[derive(Default)]
struct Relay {
    /// What is yet to be printed, and whether no more will come.
    state: Mutex<(String, bool)>,
    changed: Condvar,
}

impl Relay {
    fn when(&self, is_due: fn(&(String, bool)) -> bool) -> MutexGuard<'_, (String, bool)> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.changed.wait_while(state, |it| !is_due(it)).unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        while let (text, false) = &mut *self.when(|(text, is_over)| !text.is_empty() || *is_over) {
            crate::print(text);
            text.clear();
            self.changed.notify_all();
        }
    }
}

struct Serving {
    relay: Arc<Relay>,
    _thread: BareThread,
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.relay.when(|_| true).1 = true;
        self.relay.changed.notify_all();
    }
}

/// Like [`spawn`](crate::spawn), for `work` that shares no descriptor with any other thread. Where
/// the kernel refuses it a table, it uses the program's.
pub fn spawn_unshared(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let relay = Arc::<Relay>::default();
    let served = relay.clone();
    let _thread = BareThread::spawn(c"sidestep-stderr", move || served.serve())?;
    let serving = Serving { relay, _thread };
    crate::spawn(name, move || {
        let serving = serving;
        // SAFETY: the relay's thread shares the table, so this closes only copies. Record locks
        // belong to a table, so the program keeps its own.
        let status =
            unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        if status == 0 {
            // What a library writes to stderr must not land in a file of ours.
            (0..STDIO).for_each(|_| mem::forget(plug()));
            RELAY.set(ManuallyDrop::new(Some(serving.relay.clone())));
        }
        work();
        RELAY.with_borrow_mut(|relay| relay.take());
    })
}

fn relay() -> Option<Arc<Relay>> {
    RELAY.with_borrow(|relay| Option::clone(relay))
}

/// Whether this thread has a table of its own.
pub(crate) fn is_apart() -> bool {
    relay().is_some()
}

/// Has `text` printed if this thread cannot, and says whether that is so.
pub(crate) fn pass_on(text: &str) -> bool {
    let Some(relay) = relay() else { return false };
    relay.when(|_| true).0.push_str(text);
    relay.changed.notify_all();
    drop(relay.when(|(text, _)| text.is_empty()));
    true
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::sync::mpsc;

    use rustix::fs::{FlockOperation, MemfdFlags, fcntl_lock, memfd_create};

    use super::*;

    #[test]
    fn a_thread_holds_none_of_the_programs_files_and_drops_none_of_its_locks() {
        let file = memfd_create("locked", MemfdFlags::CLOEXEC).unwrap();
        fcntl_lock(&file, FlockOperation::LockExclusive).unwrap();
        let (path, (tell, told)) =
            (format!("/proc/thread-self/fdinfo/{}", file.as_raw_fd()), mpsc::channel());
        let theirs = path.clone();
        let work = move || tell.send(std::fs::exists(theirs).unwrap()).unwrap();
        spawn_unshared("test", work).unwrap().join().unwrap();
        assert!(!told.recv().unwrap());
        assert!(std::fs::read_to_string(path).unwrap().contains("POSIX"));
    }
}
