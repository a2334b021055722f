//! `MPI_Alloc_mem` from memory that peers reach directly.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::sync::{Mutex, OnceLock};

use sidestep::raw;
use sidestep::raw::util::lock;

use crate::error::contain;
use crate::host::abi::{Handle, SUCCESS};
use crate::host::{Host, pmpi};
use crate::job::Job;
use crate::loader;

/// Smaller buffers travel as fast from anywhere, and some codes allocate them by the million.
const SMALLEST: isize = 32 << 10;
/// Allocations start on a page, and no page is smaller than this.
const SMALLEST_PAGE: usize = 4096;

/// From the address that the program got to its allocation's start, where alignment parted them.
static PADDED: OnceLock<Mutex<BTreeMap<usize, usize>>> = OnceLock::new();

/// `MPI_Alloc_mem` and `PMPI_Alloc_mem`. `None` leaves the call to the host.
///
/// # Safety
/// The words are the program's arguments.
pub(crate) unsafe fn allocate([size, info, base]: [usize; 3]) -> Option<c_int> {
    let job = Job::started()?;
    let settings = job.context.settings();
    let wanted = settings.alloc_mem() && !settings.disable() && job.bad_setting.is_none();
    if (size as isize) < SMALLEST || base == 0 || !wanted || job.is_finished() {
        return None;
    }
    contain(|| {
        if Job::is_inherited() || !sees_every_free() {
            return None;
        }
        // SAFETY: `info` is the program's argument.
        let alignment = unsafe { alignment(job.host, job.host.family.handle(info)) }?;
        // Pages that are never touched cost nothing.
        let padding = alignment.saturating_sub(SMALLEST_PAGE);
        let start = raw::allocate(&job.context, size.checked_add(padding)?).ok()?.as_ptr() as usize;
        let aligned = start.next_multiple_of(alignment);
        if aligned != start {
            lock(PADDED.get_or_init(Mutex::default)).insert(aligned, start);
        }
        // SAFETY: the program passed the address of a pointer.
        unsafe { (base as *mut usize).write_unaligned(aligned) };
        Some(SUCCESS)
    })?
}

/// `MPI_Free_mem` and `PMPI_Free_mem`, in which every Fortran binding ends. `None` if the memory is
/// not ours.
///
/// # Safety
/// The word is the program's argument.
pub(crate) unsafe fn free([base]: [usize; 1]) -> Option<c_int> {
    let job = Job::started().filter(|job| job.context.settings().alloc_mem())?;
    contain(|| {
        let padded =
            PADDED.get().filter(|_| base.is_multiple_of(SMALLEST_PAGE) && !Job::is_inherited());
        let start = padded.and_then(|padded| lock(padded).remove(&base)).unwrap_or(base);
        // SAFETY: a program that frees memory has finished with it.
        unsafe { raw::release(&job.context, start as *mut u8) }.then_some(SUCCESS)
    })?
}

/// The host's own `PMPI_Free_mem` must never get our memory, as it could if it were linked first.
fn sees_every_free() -> bool {
    static SEES: OnceLock<bool> = OnceLock::new();
    *SEES.get_or_init(|| !loader::is_ahead_of_us(c"PMPI_Free_mem"))
}

/// The alignment that `info` asks for; `None` if it has other hints, which are the host's.
///
/// # Safety
/// The program has passed `info` to `MPI_Alloc_mem`.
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
