//! Calls that an attribute's delete callback makes while its communicator is being freed.
//!
//! Our own attribute may be gone by then, on some ranks or on all, and one that is set then is never
//! deleted. MPICH's list of them is not even fit to be read. So attributes are left alone until the
//! free returns.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use crate::communicator::Communicator;
use crate::error::contain;
use crate::host::abi::Handle;
use crate::job::Job;
use crate::next::Next;
use crate::{attribute, lock};

/// A communicator that a thread is freeing, and its state once no attribute holds that.
struct Dying {
    key: (libc::pthread_t, Handle),
    state: Option<Arc<Communicator>>,
}

static DYING: Mutex<Vec<Dying>> = Mutex::new(Vec::new());

fn key(comm: Handle) -> (libc::pthread_t, Handle) {
    // SAFETY: no precondition.
    (unsafe { libc::pthread_self() }, comm)
}

/// `MPI_Comm_free` and `MPI_Comm_disconnect`.
///
/// # Safety
/// `words` are their arguments.
pub(crate) unsafe fn communicator(words @ &[comm]: &[usize; 1], next: &Next) -> c_int {
    struct End((libc::pthread_t, Handle));
    impl Drop for End {
        fn drop(&mut self) {
            let mut all = lock(&DYING);
            let dead = all.iter().rposition(|it| it.key == self.0).map(|place| all.remove(place));
            drop(all);
            if let Some(state) = dead.and_then(|it| it.state) {
                attribute::forget_handles();
                // SAFETY: the communicator is gone, so no call is on it.
                contain(|| unsafe { state.retire() });
            }
        }
    }

    let _end = Job::started().filter(|_| comm != 0 && !Job::is_inherited()).map(|job| {
        // SAFETY: the program has passed the address of a handle.
        let key = key(unsafe { job.host.handle_at(comm, 0) });
        lock(&DYING).push(Dying { key, state: None });
        End(key)
    });
    // SAFETY: the argument goes on as it came.
    unsafe { next.call(words) }
}

/// If this thread is freeing `comm`, gives `visit` the place that holds its state until the end.
pub(crate) fn if_dying<T>(
    comm: Handle,
    visit: impl FnOnce(&mut Option<Arc<Communicator>>) -> T,
) -> Option<T> {
    lock(&DYING).iter_mut().find(|it| it.key == key(comm)).map(|it| visit(&mut it.state))
}
