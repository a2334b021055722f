//! `MPI_Alloc_mem` from memory that peers reach directly.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::sync::{Mutex, OnceLock};

use sidestep::raw;

use crate::error::contain;
use crate::host::abi::{Handle, SUCCESS};
use crate::host::{Host, pmpi};
use crate::job::Job;
use crate::next::{Next, Owner};
use crate::{loader, lock, wrappers};

/// Smaller buffers travel as fast from anywhere, and some codes allocate them by the million.
const SMALLEST: isize = 32 << 10;
/// Allocations start on a page, and no page is smaller than this.
const SMALLEST_PAGE: usize = 4096;

/// From the address that the program got to its allocation's start, where alignment parted them.
static PADDED: OnceLock<Mutex<BTreeMap<usize, usize>>> = OnceLock::new();

/// `MPI_Alloc_mem`.
///
/// # Safety
/// `words` are its arguments.
pub(crate) unsafe fn from_program(words: &[usize; 3], next: &Next) -> c_int {
    // SAFETY: the arguments go on as they came.
    unsafe {
        match next.owner {
            Owner::Wrapper => wrappers::hand_down(words, next).0,
            _ => serve(words, next),
        }
    }
}

/// `PMPI_Alloc_mem`. A host may call that itself, and free the memory in some way of its own.
///
/// # Safety
/// `words` are its arguments.
pub(crate) unsafe fn from_wrapper(words: &[usize; 3], next: &Next) -> c_int {
    // SAFETY: the arguments go on as they came.
    unsafe {
        match wrappers::claim() {
            Some(_claim) => serve(words, next),
            None => next.call(words),
        }
    }
}

unsafe fn serve(words @ &[size, info, base]: &[usize; 3], next: &Next) -> c_int {
    // SAFETY: these are the program's own arguments.
    unsafe {
        let served = Job::started()
            .and_then(|job| allocate(job, size as isize, job.host.family.handle(info), base));
        served.map_or_else(|| next.call(words), |()| SUCCESS)
    }
}

/// `MPI_Free_mem` and `PMPI_Free_mem`. Every Fortran binding ends in one of them.
///
/// # Safety
/// `words` are its arguments.
pub(crate) unsafe fn free(words @ &[base]: &[usize; 1], next: &Next) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let job = Job::started().filter(|job| job.context.settings().alloc_mem());
        match job.and_then(|job| contain(|| release(job, base))) {
            Some(true) => SUCCESS,
            _ => next.call(words),
        }
    }
}

/// Stores the new memory's address at `base`, or gives `None` to leave the call to the host.
unsafe fn allocate(job: &Job, size: isize, info: Handle, base: usize) -> Option<()> {
    let settings = job.context.settings();
    let wanted = settings.alloc_mem() && !settings.disable() && job.bad_setting.is_none();
    if size < SMALLEST || base == 0 || !wanted || job.is_finished() {
        return None;
    }
    contain(|| {
        if Job::is_inherited() || !sees_every_free() {
            return None;
        }
        // SAFETY: the caller passes what the program gave as the info.
        let alignment = unsafe { alignment(job.host, info) }?;
        // Pages that are never touched cost nothing.
        let padding = alignment.saturating_sub(SMALLEST_PAGE);
        let start = raw::allocate(&job.context, (size as usize).checked_add(padding)?).ok()?;
        let start = start.as_ptr() as usize;
        let aligned = start.next_multiple_of(alignment);
        if aligned != start {
            lock(PADDED.get_or_init(Mutex::default)).insert(aligned, start);
        }
        // SAFETY: the program passed the address of a pointer.
        unsafe { (base as *mut usize).write_unaligned(aligned) };
        Some(())
    })?
}

/// Frees `base` if it is ours, and says whether it was.
unsafe fn release(job: &Job, base: usize) -> bool {
    let padded =
        PADDED.get().filter(|_| base.is_multiple_of(SMALLEST_PAGE) && !Job::is_inherited());
    let start = padded.and_then(|padded| lock(padded).remove(&base)).unwrap_or(base);
    // SAFETY: the program has finished with the memory.
    unsafe { raw::release(&job.context, start as *mut u8) }
}

/// The host's own `PMPI_Free_mem` must never get our memory, as it could if it were linked first.
fn sees_every_free() -> bool {
    static SEES: OnceLock<bool> = OnceLock::new();
    *SEES.get_or_init(|| !loader::is_ahead_of_us(c"PMPI_Free_mem"))
}

/// The alignment that `info` asks for; `None` if it has other hints, which are the host's.
unsafe fn alignment(host: &Host, info: Handle) -> Option<usize> {
    let (mut keys, mut found, mut value) = (0, 0, [0u8; 32]);
    let (key, room) = (c"mpi_minimum_memory_alignment".as_ptr(), value.len() as c_int - 1);
    if info == Handle(0) {
        return None;
    } else if info != host.handles.info_null {
        // SAFETY: the host checks the handle, and `value` has room for the NUL too.
        unsafe {
            pmpi!(host, info_get_nkeys(info, &mut keys)).ok()?;
            pmpi!(host, info_get(info, key, room, value.as_mut_ptr().cast(), &mut found)).ok()?;
        }
    }
    match (keys, found != 0) {
        (0, _) => Some(1),
        (1, true) => {
            let text = CStr::from_bytes_until_nul(&value).ok()?.to_str().ok()?;
            text.trim().parse().ok().filter(|alignment: &usize| alignment.is_power_of_two())
        }
        _ => None,
    }
}
