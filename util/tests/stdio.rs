//! One test, as it takes over the process's stdin and its SIGPIPE.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;

use sidestep_util::{CheckedFd, StdioGuard, open, without_write_signals};

#[test]
fn the_programs_descriptors_stay_its_own() {
    // SAFETY: nothing in this process reads stdin, or uses a number that is replaced below.
    let (is_open, close, replace) = unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        (
            |number| libc::fcntl(number, libc::F_GETFD) >= 0,
            |number| libc::close(number),
            |number, file: &File| libc::dup2(file.as_raw_fd(), number),
        )
    };
    let theirs = File::open("/dev/zero").unwrap();
    close(0);
    assert!(open("/dev/null").unwrap().as_raw_fd() > 2 && !is_open(0));

    let (first, second) = (StdioGuard::hold(), StdioGuard::hold());
    drop(first);
    assert!(File::open("/dev/null").unwrap().as_raw_fd() > 2);
    replace(0, &theirs);
    drop(second);
    assert!(is_open(0));

    close(0);
    let kept = CheckedFd::new(File::open("/dev/null").unwrap()).unwrap();
    let number = kept.get().unwrap().as_raw_fd();
    assert!(number > 2 && !is_open(0));
    replace(number, &theirs);
    assert!(kept.get().is_err());
    drop(kept);
    assert!(is_open(number));

    let (_, mut unread) = std::io::pipe().unwrap();
    let outcome = without_write_signals(|| unread.write_all(b"text"));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::BrokenPipe);
}
