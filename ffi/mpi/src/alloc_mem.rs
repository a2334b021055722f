//! `MPI_Alloc_mem` from memory that peers reach directly.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use sidestep::raw;

use crate::error::contain;
use crate::host::abi::{Family, Handle, SUCCESS};
use crate::host::{Host, pmpi};
use crate::loader;
use crate::next::Next;
use crate::run::Run;

/// Smaller buffers travel as fast from anywhere, and some codes allocate them by the million.
const SMALLEST: isize = 32 << 10;

/// `MPI_Alloc_mem`.
///
/// # Safety
/// `words` are its arguments.
pub(crate) unsafe fn from_c(words @ &[size, info, base]: &[usize; 3], next: &Next) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let served = Run::started()
            .and_then(|run| allocate(run, size as isize, run.host.family.handle(info), base));
        served.map_or_else(|| next.call(words), |()| SUCCESS)
    }
}

/// The Fortran bindings that go straight to `PMPI_Alloc_mem`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Module {
    /// `mpif.h` and `use mpi`, which do so only in Open MPI.
    Classic,
    /// `use mpi_f08`, which does so in MPICH too.
    F08,
}

/// `MPI_Alloc_mem` from Fortran.
///
/// # Safety
/// `words` are its arguments.
pub(crate) unsafe fn from_fortran(
    module: Module,
    words @ &[size, info, base, ierror]: &[usize; 4],
    next: &Next,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let served = Run::started().and_then(|run| {
            let info = *(info as *const c_int);
            let info = match run.host.family {
                Family::OpenMpi => run.fortran.as_ref()?.info(info),
                Family::Mpich if module == Module::F08 => Family::Mpich.handle(info as usize),
                Family::Mpich => return None,
            };
            allocate(run, *(size as *const isize), info, base)
        });
        if served.is_none() {
            next.call(words);
        } else if let Some(ierror) = (ierror as *mut c_int).as_mut() {
            *ierror = SUCCESS;
        }
    }
}

/// `MPI_Free_mem` and `PMPI_Free_mem`. Every Fortran binding ends in one of them.
///
/// # Safety
/// `words` are its arguments.
pub(crate) unsafe fn free(words @ &[base]: &[usize; 1], next: &Next) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let release = |run: &Run| contain(|| raw::release(&run.context, base as *mut u8));
        match Run::started().and_then(release) {
            Some(true) => SUCCESS,
            _ => next.call(words),
        }
    }
}

/// Stores the new memory's address at `base`, or gives `None` to leave the call to the host.
unsafe fn allocate(run: &Run, size: isize, info: Handle, base: usize) -> Option<()> {
    let settings = run.context.settings();
    let wanted = settings.alloc_mem() && !settings.disable() && run.bad_setting.is_none();
    if size < SMALLEST || base == 0 || !wanted || run.is_finished() {
        return None;
    }
    contain(|| {
        // SAFETY: the caller passes what the program gave as the info.
        if Run::is_inherited() || !sees_every_free() || !unsafe { a_page_satisfies(run.host, info) }
        {
            return None;
        }
        let memory = raw::allocate(&run.context, size as usize).ok()?;
        // SAFETY: the program passed the address of a pointer.
        unsafe { (base as *mut *mut u8).write_unaligned(memory.as_ptr()) };
        Some(())
    })?
}

/// The host's own `PMPI_Free_mem` must never get our memory, as it could if it were linked first.
fn sees_every_free() -> bool {
    static SEES: OnceLock<bool> = OnceLock::new();
    *SEES.get_or_init(|| loader::ahead_of_us(c"PMPI_Free_mem").is_none())
}

/// Whether `info` asks for nothing but an alignment that a page has. Other hints are the host's.
unsafe fn a_page_satisfies(host: &Host, info: Handle) -> bool {
    if info == host.handles.info_null {
        return true;
    }
    let (mut keys, mut found, mut value) = (0, 0, [0u8; 32]);
    let (key, room) = (c"mpi_minimum_memory_alignment".as_ptr(), value.len() as c_int - 1);
    // SAFETY: the host checks the handle, and `value` has room for the NUL too.
    let (read, page) = unsafe {
        let read = info != Handle(0)
            && pmpi!(host, info_get_nkeys(info, &mut keys)).is_ok()
            && pmpi!(host, info_get(info, key, room, value.as_mut_ptr().cast(), &mut found))
                .is_ok();
        (read, libc::sysconf(libc::_SC_PAGESIZE) as usize)
    };
    let alignment = || CStr::from_bytes_until_nul(&value).ok()?.to_str().ok()?.trim().parse().ok();
    let divides_page = |alignment: usize| alignment.is_power_of_two() && alignment <= page;
    read && (keys == 0 || keys == 1 && found != 0 && alignment().is_some_and(divides_page))
}
