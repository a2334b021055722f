//! Our requests, by their handles.
//!
//! A handle is the host's own: a receive that nothing matches. So it cannot clash with another, and
//! converts to Fortran's. A wait that missed our wrappers would never end, rather than end early. The
//! receive stays open from one request to the next, so a warm call asks the host for nothing.

use std::cell::LazyCell;
use std::ffi::c_int;
use std::hash::BuildHasher;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use rustc_hash::{FxBuildHasher, FxHashMap};
use sidestep::raw::util::lock;

use super::exchange::Exchange;
use crate::error::HostError;
use crate::host::abi::{Handle, Status};
use crate::host::pmpi;
use crate::job::Job;

/// No message on the private communicator has this tag.
const TAG: c_int = 2;
/// MPICH passes every open receive when it matches one of the program's messages.
const MOST_SPARES: usize = 8;

static TABLE: Mutex<Table> =
    Mutex::new(Table { live: FxHashMap::with_hasher(FxBuildHasher), spares: Vec::new() });
/// The [`slot`] of each handle since the table was last empty, which spares most of the host's requests
/// the lock. A thread that has a handle of ours has seen its bit, through whatever gave it the handle.
static MARKS: AtomicU64 = AtomicU64::new(0);
/// By [`slot`], the first live handle there and its exchange, or 0. That spares most of ours the lock.
static FIRSTS: [(AtomicUsize, AtomicPtr<Exchange>); 64] =
    [const { (AtomicUsize::new(0), AtomicPtr::new(ptr::null_mut())) }; 64];

/// Its lock is never held across a call into MPI, or while an exchange is dropped.
struct Table {
    /// Each is a leaked box.
    live: FxHashMap<Handle, NonNull<Exchange>>,
    spares: Vec<Handle>,
}

// SAFETY: an exchange is used only by the thread whose MPI call has its request.
unsafe impl Send for Table {}

#[inline(always)]
pub(crate) fn is_empty() -> bool {
    MARKS.load(Relaxed) == 0
}

#[inline]
fn slot(handle: Handle) -> usize {
    FxBuildHasher.hash_one(handle) as usize % FIRSTS.len()
}

/// A handle for [`insert`].
pub(super) fn new_handle(job: &Job) -> Result<Handle, HostError> {
    let spare = lock(&TABLE).spares.pop();
    spare.map_or_else(|| receive(job, 0), Ok)
}

/// A request of the host's that is complete, and that the table need not know.
#[inline]
pub(super) fn ended_handle(job: &Job) -> Result<Handle, HostError> {
    receive(job, job.host.integers.proc_null)
}

#[inline]
fn receive(job: &Job, from: c_int) -> Result<Handle, HostError> {
    let (host, byte, mut request) = (job.host, job.host.handles.byte, 0);
    // SAFETY: the communicator is live, and an empty message needs no buffer.
    unsafe { pmpi!(host, irecv(ptr::null_mut(), 0, byte, from, TAG, job.private, &mut request)) }?;
    Ok(host.family.handle(request))
}

pub(super) fn insert(handle: Handle, exchange: Exchange) {
    let exchange = NonNull::from(Box::leak(Box::new(exchange)));
    let mut table = lock(&TABLE);
    table.live.insert(handle, exchange);
    MARKS.store(MARKS.load(Relaxed) | 1 << slot(handle), Relaxed);
    let first = &FIRSTS[slot(handle)];
    if first.0.load(Relaxed) == 0 {
        first.1.store(exchange.as_ptr(), Relaxed);
        first.0.store(handle.0, Release);
    }
}

/// Gives `found` each of the `handles` that is ours, with its place among them.
///
/// # Safety
/// They are the requests of this thread's open MPI call, which `'a` does not outlast.
#[inline]
pub(super) unsafe fn find<'a>(
    handles: impl Iterator<Item = Handle>,
    mut found: impl FnMut(usize, Handle, &'a mut Exchange),
) {
    let (marks, table) = (MARKS.load(Relaxed), LazyCell::new(|| lock(&TABLE)));
    for (index, handle) in handles.enumerate().filter(|&(_, it)| marks >> slot(it) & 1 != 0) {
        let first = &FIRSTS[slot(handle)];
        let exchange = match handle.0 != 0 && first.0.load(Acquire) == handle.0 {
            true => NonNull::new(first.1.load(Relaxed)),
            false => table.live.get(&handle).copied(),
        };
        // SAFETY: MPI lets only one call at a time have a request, and has it there once.
        let exchange = exchange.map(|mut it| unsafe { it.as_mut() });
        exchange.into_iter().for_each(|exchange| found(index, handle, exchange));
    }
}

/// Drops the handle's exchange.
///
/// # Safety
/// What [`find`] gave for it is not used again.
pub(super) unsafe fn remove(job: &Job, handle: Handle) {
    let mut table = lock(&TABLE);
    let (exchange, is_kept) = (table.live.remove(&handle), table.spares.len() < MOST_SPARES);
    table.spares.extend(is_kept.then_some(handle));
    let _ = FIRSTS[slot(handle)].0.compare_exchange(handle.0, 0, Relaxed, Relaxed);
    if table.live.is_empty() {
        MARKS.store(0, Relaxed);
    }
    drop(table);
    // SAFETY: the box was leaked by `insert`, and nothing else has it now.
    drop(exchange.map(|it| unsafe { Box::from_raw(it.as_ptr()) }));
    if !is_kept {
        cancel(job, handle);
    }
}

fn cancel(job: &Job, mut handle: Handle) {
    let functions = &job.host.functions;
    // SAFETY: the receive is ours and unmatched, so the wait ends at once.
    unsafe {
        (functions.cancel)(&mut handle);
        (functions.wait)(&mut handle, &mut Status::default());
    }
}

/// Drops the requests that the program has left.
///
/// # Safety
/// MPI is being finalized.
pub(crate) unsafe fn retire_all(job: &Job) {
    let (mut table, functions) = (lock(&TABLE), &job.host.functions);
    let (live, spares) = (std::mem::take(&mut table.live), std::mem::take(&mut table.spares));
    MARKS.store(0, Relaxed);
    drop(table);
    for (mut handle, exchange) in live {
        // SAFETY: no call is open, so nothing else has the box. The program may yet free the handle.
        unsafe {
            // The peers of a call that was never waited for may be waiting for it.
            Box::from_raw(exchange.as_ptr()).advance(job, true);
            (functions.cancel)(&mut handle);
        }
    }
    spares.into_iter().for_each(|handle| cancel(job, handle));
}
