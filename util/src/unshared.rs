//! Threads with a descriptor table of their own. Whatever opens a file in the program's table, at
//! a time that the program does not choose, can get between its `close(1)` and its `open`.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::{io, mem};

use crate::BareThread;
use crate::descriptors::{STDIO, plug};
use crate::stderr::{Relay, set_relay};

struct Serving {
    relay: Arc<Relay>,
    _thread: BareThread,
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.relay.close();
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
            set_relay(Some(serving.relay.clone()));
        }
        work();
        set_relay(None);
    })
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
