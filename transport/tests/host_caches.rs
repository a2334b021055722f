//! A host MPI caches registrations by address, and drops one only when its hooks in libc see the
//! pages go. If they went unseen, it would go on sending from pages that the program no longer has.
//!
//! This has a process of its own, as UCX's real hooks cannot be taken out again.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use libloading::Library;
use sidestep_transport::shm::Heap;

const UCM_EVENT_VM_UNMAPPED: c_int = 1 << 17;
const LEN: usize = 1 << 20;

/// The `vm_unmapped` member of `ucm_event_t`.
#[repr(C)]
struct Unmapped {
    start: usize,
    len: usize,
}

type Handler = extern "C" fn(c_int, &Unmapped, *mut c_void);
type SetHandler = unsafe extern "C" fn(c_int, c_int, Handler, *mut c_void) -> i8;

static WATCHED: AtomicUsize = AtomicUsize::new(0);
static HAS_GONE: AtomicBool = AtomicBool::new(false);

extern "C" fn on_unmapped(_: c_int, event: &Unmapped, _: *mut c_void) {
    let watched = WATCHED.load(Ordering::SeqCst);
    if event.start <= watched && watched + LEN <= event.start + event.len {
        HAS_GONE.store(true, Ordering::SeqCst);
    }
}

fn is_seen(start: *mut u8, free: impl FnOnce()) -> bool {
    WATCHED.store(start.addr(), Ordering::SeqCst);
    HAS_GONE.store(false, Ordering::SeqCst);
    free();
    HAS_GONE.load(Ordering::SeqCst)
}

#[test]
fn ucx_sees_freed_pages_go() {
    // SAFETY: the type is that of `ucm/api/ucm.h`, and the library stays loaded.
    let status = unsafe {
        let ucs = Box::leak(Box::new(Library::new("libucs.so.0").expect("UCX is installed")));
        let set_handler = ucs.get::<SetHandler>(b"ucm_set_event_handler").unwrap();
        set_handler(UCM_EVENT_VM_UNMAPPED, 0, on_unmapped, std::ptr::null_mut())
    };
    assert_eq!(status, 0);

    let heap = Heap::new().unwrap();
    let [first, second] = [LEN; 2].map(|len| heap.allocate(len).unwrap().as_ptr());
    // SAFETY: nothing uses the allocation.
    let release_is_seen = is_seen(first, || assert!(unsafe { heap.release(first) }));
    let drop_is_seen = is_seen(second, || drop(heap));
    assert_eq!((release_is_seen, drop_is_seen), (true, true));
}
