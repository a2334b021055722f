//! Puts the heap's fork handlers first, and lets `fork` fail where they could not do their work.

use std::ffi::{c_int, c_void};

use sidestep_allocator::{fork_with, note_stack, watch_forks};

use crate::malloc::fail;
use crate::next::{Handler, next};

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn start() {
        watch_forks(true);
    }
    start
};

/// What `pthread_atfork` calls. Other libraries start before this one, and their handlers must run
/// before the snapshot is taken, and after the child has it.
#[unsafe(no_mangle)]
unsafe extern "C" fn __register_atfork(
    before: Handler,
    in_parent: Handler,
    in_child: Handler,
    object: *mut c_void,
) -> c_int {
    watch_forks(true);
    // SAFETY: the arguments are the caller's.
    next().map_or(libc::ENOMEM, |it| unsafe {
        (it.__register_atfork)(before, in_parent, in_child, object)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_attr_setstack(
    attributes: *mut c_void,
    stack: *mut c_void,
    len: usize,
) -> c_int {
    note_stack(stack.cast());
    // SAFETY: the arguments are the caller's.
    next().map_or(libc::ENOMEM, |it| unsafe { (it.pthread_attr_setstack)(attributes, stack, len) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fork() -> libc::pid_t {
    let Some(next) = next() else { return fail(-1) };
    // SAFETY: the program has asked for it.
    fork_with(|| unsafe { (next.fork)() }).unwrap_or_else(|refusal| {
        refusal.explain();
        fail(-1)
    })
}
