//! Threads that take next to no address space. glibc reserves 64 MiB for good when a thread first
//! calls `malloc` or `free`, as every thread of the standard library does.

use std::ffi::{CStr, c_void};
use std::sync::Arc;
use std::{io, mem, ptr};

use crate::SpawnGuard;

const STACK: usize = 128 << 10;

/// A thread that starts under a [`SpawnGuard`] and allocates nothing. Dropping it waits for its end.
pub struct BareThread {
    id: libc::pthread_t,
    _work: Arc<dyn Send + Sync>,
}

impl BareThread {
    /// `work` should neither allocate nor free, and a panic in it ends the process.
    pub fn spawn<F: Fn() + Send + Sync + 'static>(name: &CStr, work: F) -> io::Result<Self> {
        extern "C" fn run<F: Fn()>(task: *mut c_void) -> *mut c_void {
            // SAFETY: `_work` keeps it until this thread has been joined.
            let (name, work) = unsafe { &*task.cast::<(std::ffi::CString, F)>() };
            let _ = rustix::thread::set_name(name);
            work();
            ptr::null_mut()
        }
        let (task, _spawning) = (Arc::new((name.to_owned(), work)), SpawnGuard::enter());
        // SAFETY: the attributes are initialised before use, and `run` gets the type that it reads.
        unsafe {
            let (mut id, mut attributes) = mem::zeroed();
            libc::pthread_attr_init(&mut attributes);
            libc::pthread_attr_setstacksize(&mut attributes, STACK + overhead(&attributes));
            let argument = Arc::as_ptr(&task).cast_mut().cast();
            let status = libc::pthread_create(&mut id, &attributes, run::<F>, argument);
            libc::pthread_attr_destroy(&mut attributes);
            match status {
                0 => Ok(Self { id, _work: task }),
                _ => Err(io::Error::from_raw_os_error(status)),
            }
        }
    }
}

impl Drop for BareThread {
    fn drop(&mut self) {
        // SAFETY: the thread is joinable, and only this joins it.
        unsafe { libc::pthread_join(self.id, ptr::null_mut()) };
    }
}

/// What glibc takes from a stack, which includes all of the program's thread-local variables.
fn overhead(attributes: &libc::pthread_attr_t) -> usize {
    type Query = unsafe extern "C" fn(*const libc::pthread_attr_t) -> usize;
    // SAFETY: that is the function's type, and the standard library calls it likewise.
    unsafe {
        let query = libc::dlsym(libc::RTLD_DEFAULT, c"__pthread_get_minstack".as_ptr());
        mem::transmute::<*mut c_void, Option<Query>>(query).map_or(0, |query| query(attributes))
    }
}
