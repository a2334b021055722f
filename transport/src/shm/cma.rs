//! Cross-memory attach: reading memory that a peer has not shared, where ptrace policy allows.
//!
//! Nothing here changes that policy. Under Yama's `ptrace_scope` 1 a process can be read only if
//! it has asked for that itself, as some MPIs do.

use std::io;
use std::ptr;
use std::sync::OnceLock;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{self, DumpableBehavior, Pid};

use crate::{Error, Result, os};

/// A process, by the number that it had in this one's pid namespace.
#[derive(Clone, Copy, Debug)]
pub struct Process(pub(super) Pid);

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// Another read may work.
    #[error("the kernel cannot pin that memory")]
    Memory,
    /// Policy forbids it, or the process has ended.
    #[error("{0}")]
    Process(io::Error),
}

/// A random word at an address of one process. Finding it there proves who is being read.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Stamp {
    address: u64,
    value: u64,
}

impl Stamp {
    /// This process's, unless there was no page for it.
    pub fn own() -> Option<Self> {
        static OWN: OnceLock<Option<Stamp>> = OnceLock::new();
        *OWN.get_or_init(Self::new)
    }

    fn new() -> Option<Self> {
        let (value, len) = (os::random().ok()? as u64, rustix::param::page_size());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, and the page is never unmapped.
        unsafe {
            let page = mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE).ok()?;
            // A descendant might otherwise inherit both the word and, one day, the pid.
            mm::madvise(page, len, Advice::LinuxDontFork).ok()?;
            page.cast::<u64>().write(value);
            Some(Self { address: page.expose_provenance() as u64, value })
        }
    }
}

impl Process {
    /// The most bytes in one read. The kernel stops short of 2 GiB.
    pub const LONGEST_READ: usize = 1 << 30;

    /// Copies `len` bytes from the process's address `from`, if it still bears `stamp`.
    ///
    /// # Safety
    /// `to` must have room for them. After a refusal it may hold anything.
    pub unsafe fn read(
        self,
        stamp: Stamp,
        from: u64,
        to: *mut u8,
        len: usize,
    ) -> std::result::Result<(), Refusal> {
        assert!(len <= Self::LONGEST_READ, "a read is over the limit");
        const WORD: usize = size_of::<u64>();
        let piece = |start: *mut u8, iov_len| libc::iovec { iov_base: start.cast(), iov_len };
        let theirs = |address: u64, len| piece(ptr::without_provenance_mut(address as usize), len);
        // One system call sees one address space, so a reused pid cannot come between the two.
        let mut found = !stamp.value;
        let local = [piece((&raw mut found).cast(), WORD), piece(to, len)];
        let remote = [theirs(stamp.address, WORD), theirs(from, len)];
        // SAFETY: `found` and `to` have room for their pieces, and the kernel checks the remote ones.
        let count = unsafe {
            libc::process_vm_readv(self.0.as_raw_pid(), local.as_ptr(), 2, remote.as_ptr(), 2, 0)
        };
        match usize::try_from(count) {
            Err(_) => Err(Refusal::Process(io::Error::last_os_error())),
            Ok(_) if found != stamp.value => {
                Err(Refusal::Process(io::Error::other("another process has its pid")))
            }
            Ok(count) if count < WORD + len => Err(Refusal::Memory),
            Ok(_) => Ok(()),
        }
    }
}

/// Whether this thread is under a seccomp filter. Nothing tells what that does to a system call.
pub fn is_filtered() -> bool {
    // A kernel without seccomp does not know the question.
    !matches!(
        rustix::thread::secure_computing_mode(),
        Ok(rustix::thread::SecureComputingMode::Disabled) | Err(rustix::io::Errno::INVAL)
    )
}

/// Whether a process like this one may read another. Only an attempt on the other is sure.
pub fn attach_policy() -> Result<()> {
    let refused = |why: String| Err(Error::Unavailable(why));
    if is_filtered() {
        return refused("under a seccomp filter, only SIDESTEP_CMA=on tries it".into());
    }
    let Some(stamp) = Stamp::own() else { return refused("cannot map a page".into()) };
    // SAFETY: no byte goes to the null pointer.
    if let Err(cause) = unsafe { Process(process::getpid()).read(stamp, 0, ptr::null_mut(), 0) } {
        return refused(format!("the kernel or a sandbox refuses process_vm_readv: {cause}"));
    }
    let rights = rustix::thread::capabilities(None);
    let may_trace =
        rights.is_ok_and(|it| it.effective.contains(rustix::thread::CapabilitySet::SYS_PTRACE));
    if !may_trace && process::dumpable_behavior().is_ok_and(|it| it != DumpableBehavior::Dumpable) {
        return refused("this process is not dumpable".into());
    }
    let scope =
        sidestep_util::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    yama_objection(scope.trim(), may_trace).map_or(Ok(()), refused)
}

fn yama_objection(scope: &str, may_trace: bool) -> Option<String> {
    let unless = match scope {
        "" | "0" => return None,
        "1" | "2" if may_trace => return None,
        "1" => ", so only ranks whose MPI lifts that can be read",
        _ => "",
    };
    Some(format!("kernel.yama.ptrace_scope is {scope}{unless}"))
}

#[cfg(test)]
mod tests {
    use rustix::mm::MprotectFlags;
    use rustix::process::{Signal, WaitOptions};

    use super::*;

    fn read(process: Pid, stamp: Stamp, from: *const u8, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        // SAFETY: there is room.
        unsafe { Process(process).read(stamp, from.addr() as u64, bytes.as_mut_ptr(), len) }
            .map(|()| bytes)
            .map_err(|refusal| Error::Unavailable(format!("{refusal:?}")))
    }

    #[test]
    fn only_the_stamped_process_is_read() {
        let (stamp, text) = (Stamp::own().unwrap(), b"bytes");
        assert_eq!(read(process::getpid(), stamp, text.as_ptr(), 5).unwrap(), text);
        let other = Stamp { value: stamp.value ^ 1, ..stamp };
        let error = read(process::getpid(), other, text.as_ptr(), 5).unwrap_err();
        assert!(error.to_string().contains("another process has its pid"), "{error}");

        // SAFETY: the child only sleeps.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            loop {
                // SAFETY: it takes no arguments.
                unsafe { libc::pause() };
            }
        };
        let from_child = read(child, stamp, text.as_ptr(), 5);
        process::kill_process(child, Signal::KILL).unwrap();
        process::waitpid(Some(child), WaitOptions::empty()).unwrap();
        assert!(from_child.unwrap_err().to_string().starts_with("Process"));
    }

    #[test]
    fn a_read_that_stops_short_is_refused() {
        let page = rustix::param::page_size();
        // SAFETY: the mapping is new, and only the kernel reads it.
        let start = unsafe {
            let start =
                mm::mmap_anonymous(ptr::null_mut(), 2 * page, ProtFlags::READ, MapFlags::PRIVATE);
            mm::mprotect(start.unwrap().byte_add(page), page, MprotectFlags::empty()).unwrap();
            start.unwrap().cast()
        };
        let read = |len| read(process::getpid(), Stamp::own().unwrap(), start, len);
        assert!(read(page).is_ok());
        assert_eq!(read(page + 1).unwrap_err().to_string(), "Memory");
    }

    #[test]
    fn yama_is_read_as_its_manual_says() {
        let allows =
            |may_trace| ["", "0", "1", "2", "3"].map(|it| yama_objection(it, may_trace).is_none());
        assert_eq!(allows(false), [true, true, false, false, false]);
        assert_eq!(allows(true), [true, true, true, true, false]);
    }
}
