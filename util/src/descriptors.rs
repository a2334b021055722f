//! Descriptors that are never the program's 0, 1 or 2, and never mistaken for its files.

use std::fs::File;
use std::io::{self, Read};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec};

pub(crate) const STDIO: usize = 3;

struct Plugs {
    guards: usize,
    held: [Option<OwnedFd>; STDIO],
}

fn plugs() -> MutexGuard<'static, Plugs> {
    static PLUGS: Mutex<Plugs> = Mutex::new(Plugs { guards: 0, held: [const { None }; STDIO] });
    crate::lock(&PLUGS)
}

pub(crate) fn plug() -> rustix::io::Result<OwnedFd> {
    fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}

/// While one lives, no new descriptor is 0, 1 or 2, whichever thread or library opens it.
///
/// Those that the program has closed are plugged with `O_PATH` descriptors, on which reading,
/// writing and polling fail as they do on a closed one.
#[must_use]
pub struct StdioGuard {
    /// A thread with a table of its own needs none.
    is_counted: bool,
}

impl StdioGuard {
    /// Plugs those that are closed now.
    pub fn hold() -> Self {
        if crate::stderr::is_unshared() {
            return Self { is_counted: false };
        }
        let mut plugs = plugs();
        plugs.guards += 1;
        while let Ok(plug) = plug()
            && let Some(place) = plugs.held.get_mut(plug.as_raw_fd() as usize)
        {
            // If there was a plug of that number, the program has closed it.
            std::mem::forget(place.replace(plug));
        }
        Self { is_counted: true }
    }

    /// Whether any is plugged.
    pub fn is_needed(&self) -> bool {
        plugs().held.iter().any(Option::is_some)
    }
}

impl Drop for StdioGuard {
    fn drop(&mut self) {
        if !self.is_counted {
            return;
        }
        let mut plugs = plugs();
        plugs.guards -= 1;
        if plugs.guards > 0 {
            return;
        }
        for plug in plugs.held.iter_mut().filter_map(Option::take) {
            // The program may have put a file of its own there, with `dup2`.
            if !fs::fcntl_getfl(&plug).is_ok_and(|flags| flags.contains(OFlags::PATH)) {
                let _ = plug.into_raw_fd();
            }
        }
    }
}

/// [`File::open`] under a [`StdioGuard`].
pub fn open(path: impl AsRef<Path>) -> io::Result<File> {
    let _guard = StdioGuard::hold();
    File::open(path)
}

/// [`std::fs::read_to_string`] under a [`StdioGuard`].
pub fn read_to_string(path: impl AsRef<Path>) -> io::Result<String> {
    let mut text = String::new();
    open(path)?.read_to_string(&mut text)?;
    Ok(text)
}

/// Who is at a socket's other end. Rustix's wrapper cannot hold the pid 0 of another pid namespace.
pub fn peer_of(socket: RawFd) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (to, mut len) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the option is a `ucred`, for which `to` has room.
    let status =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &raw mut len) };
    if status == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}

/// A descriptor that stays open while the program runs. The program may close it, as some close
/// all that they do not know, and get its number for a file that must then be left alone.
pub struct CheckedFd<T: AsFd = OwnedFd> {
    file: ManuallyDrop<T>,
    identity: (u64, u64),
}

impl<T: AsFd + From<OwnedFd>> CheckedFd<T> {
    /// Keeps `file`, which was opened under a [`StdioGuard`].
    pub fn new(mut file: T) -> io::Result<Self> {
        // Another thread of the program has closed that one since the guard looked.
        if file.as_fd().as_raw_fd() < STDIO as _ {
            file = fcntl_dupfd_cloexec(&file, STDIO as _)?.into();
        }
        Ok(Self { identity: identity(file.as_fd())?, file: ManuallyDrop::new(file) })
    }
}

impl<T: AsFd> CheckedFd<T> {
    /// The file, unless the program has closed it.
    pub fn get(&self) -> io::Result<&T> {
        let is_ours = identity(self.file.as_fd())? == self.identity;
        if is_ours { Ok(&self.file) } else { Err(Errno::BADF.into()) }
    }
}

impl<T: AsFd> Drop for CheckedFd<T> {
    fn drop(&mut self) {
        if self.get().is_ok() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

fn identity(descriptor: BorrowedFd<'_>) -> io::Result<(u64, u64)> {
    let status = fs::fstat(descriptor)?;
    Ok((status.st_dev, status.st_ino))
}
