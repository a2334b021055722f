//! What this process inherited and Rust's runtime replaced, which the program must inherit too.

use std::ffi::c_int;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

#[derive(Clone, Copy)]
struct Inherited {
    on_sigpipe: libc::sighandler_t,
    /// The runtime opens `/dev/null` in place of these.
    is_closed: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_THE_RUNTIME: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: neither call touches memory, and the runtime ignores SIGPIPE next anyway.
        INHERITED.get_or_init(|| unsafe {
            Inherited {
                on_sigpipe: libc::signal(libc::SIGPIPE, libc::SIG_IGN),
                is_closed: [0, 1, 2].map(|stream| libc::fcntl(stream, libc::F_GETFD) < 0),
            }
        });
    }
    note
};

pub(super) fn restore(command: &mut Command) {
    let Some(&Inherited { on_sigpipe, is_closed }) = INHERITED.get() else { return };
    // SAFETY: both calls are async-signal-safe. `exec` resets handlers, so the inherited
    // disposition is SIG_DFL or SIG_IGN, and no function.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGPIPE, on_sigpipe);
            for stream in (0..3).filter(|&stream| is_closed[stream]) {
                libc::fcntl(stream as c_int, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(())
        });
    }
}
