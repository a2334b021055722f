//! Every symbol that the library exports.
//!
//! Arguments are taken as plain words, because their types differ between MPIs. An exception that
//! a C++ error handler throws may pass through; a panic may not, and is stopped further in.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use crate::call::{Binding, Call, Form};
use crate::error::Fallback;
use crate::next::Owner;
use crate::resolve::Export;
use crate::{alloc_mem, alltoall, datatype, freeing, job, wrappers};

/// Exports one function. `$serve` sees the arguments as `$words`, and what it hides as `$next`.
/// Fortran ignores the result.
macro_rules! export {
    ($name:expr, [$($word:ident)*], |$words:ident, $next:ident| $serve:expr) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            unsafe extern "C-unwind" fn entry($($word: usize),*) -> c_int {
                static EXPORT: Export = Export::new($name);
                let (mut found, $words) = (MaybeUninit::uninit(), &[$($word),*]);
                let $next = match EXPORT.for_all() {
                    Some(next) => next,
                    None => found.write(EXPORT.for_this_call()),
                };
                // SAFETY: the program has called the MPI function of this name.
                unsafe { if $next.owner == Owner::Stranger { $next.call($words) } else { $serve } }
            }
        };
    };
}

/// Exports a C function under both of its names. The second is how Fortran and profilers arrive.
macro_rules! export_both {
    ($name:literal, $($rest:tt)*) => {
        export!($name, $($rest)*);
        export!(concat!("P", $name), $($rest)*);
    };
}

/// Exports a subroutine of `mpif.h` and `use mpi` under each name that compilers give it.
macro_rules! export_classic {
    ($lower:expr, $upper:expr, $($rest:tt)*) => {
        export!($lower, $($rest)*);
        export!(concat!($lower, "_"), $($rest)*);
        export!(concat!($lower, "__"), $($rest)*);
        export!($upper, $($rest)*);
    };
}

/// Exports a subroutine of all three Fortran bindings.
macro_rules! export_fortran {
    ($lower:expr, $upper:expr, $($rest:tt)*) => {
        export_classic!($lower, $upper, $($rest)*);
        export!(concat!($lower, "_f08_"), $($rest)*);
    };
}

/// Exports every spelling of one of the three alltoalls.
macro_rules! export_alltoall {
    ($form:expr, $v:literal, $upper_v:literal, [$($word:ident)*]) => {
        export_alltoall!(@blocking $form, Binding::C, concat!("MPI_Alltoall", $v), [$($word)*]);
        export_alltoall!(@blocking $form, Binding::LargeCount, concat!("MPI_Alltoall", $v, "_c"),
            [$($word)*]);
        export_fortran!(concat!("mpi_alltoall", $v), concat!("MPI_ALLTOALL", $upper_v),
            [$($word)* ierror], |words, next| wrappers::hand_down(words, next).0);

        export_alltoall!(@later Fallback::Nonblocking, [$($word)* request],
            [concat!("MPI_Ialltoall", $v), concat!("MPI_Ialltoall", $v, "_c")],
            [concat!("mpi_ialltoall", $v), concat!("MPI_IALLTOALL", $upper_v)]);
        export_alltoall!(@later Fallback::Persistent, [$($word)* info request],
            [concat!("MPI_Alltoall", $v, "_init"), concat!("MPI_Alltoall", $v, "_init_c")],
            [concat!("mpi_alltoall", $v, "_init"), concat!("MPI_ALLTOALL", $upper_v, "_INIT")]);
        export_alltoall!(@later Fallback::Persistent, [$($word)* info request],
            [concat!("MPIX_Alltoall", $v, "_init")],
            [concat!("mpix_alltoall", $v, "_init"), concat!("MPIX_ALLTOALL", $upper_v, "_INIT")]);
    };
    (@blocking $form:expr, $binding:expr, $name:expr, $words:tt) => {
        export!($name, $words, |words, next| {
            alltoall::from_program(|| Call { form: $form, binding: $binding, words }, next)
        });
        export!(concat!("P", $name), $words, |words, next| {
            alltoall::from_wrapper(|| Call { form: $form, binding: $binding, words }, next)
        });
    };
    (@later $why:expr, $words:tt, [$($c:expr),*], [$lower:expr, $upper:expr]) => {
        $(export!($c, $words, |words, next| alltoall::counted($why, || next.call(words)));)*
        export_alltoall!(@later_fortran $why, $words, $lower, $upper);
    };
    (@later_fortran $why:expr, [$($word:ident)*], $lower:expr, $upper:expr) => {
        export_fortran!($lower, $upper, [$($word)* ierror],
            |words, next| alltoall::counted($why, || next.call(words)));
    };
}

export_alltoall!(Form::Plain, "", "", [send send_count send_type receive count datatype comm]);
export_alltoall!(Form::V, "v", "V",
    [send send_counts send_places send_type receive counts places datatype comm]);
export_alltoall!(Form::W, "w", "W",
    [send send_counts send_places send_types receive counts places datatypes comm]);

export_both!("MPI_Init", [argc argv], |words, next| job::init(words, next));
export_both!("MPI_Init_thread", [argc argv required provided], |words, next| job::init(words, next));
export_both!("MPI_Comm_free", [comm], |words, next| freeing::communicator(words, next));
export_both!("MPI_Comm_disconnect", [comm], |words, next| freeing::communicator(words, next));
export_both!("MPI_Free_mem", [base], |words, next| alloc_mem::free(words, next));

export_both!("MPI_Type_create_keyval", [copy delete key extra],
    |words, next| datatype::note_key(|| next.call(words)));
export_fortran!("mpi_type_create_keyval", "MPI_TYPE_CREATE_KEYVAL", [copy delete key extra ierror],
    |words, next| datatype::note_key(|| next.call(words)));

export!("MPI_Alloc_mem", [size info base], |words, next| alloc_mem::from_program(words, next));
export!("PMPI_Alloc_mem", [size info base], |words, next| alloc_mem::from_wrapper(words, next));
export_fortran!("mpi_alloc_mem", "MPI_ALLOC_MEM", [size info base ierror],
    |words, next| wrappers::hand_down(words, next).0);
export_classic!("mpi_alloc_mem_cptr", "MPI_ALLOC_MEM_CPTR", [size info base ierror],
    |words, next| wrappers::hand_down(words, next).0);

/// AddressSanitizer's runtime wants to be the first library, so that it gets every `malloc`. It
/// does, as this library defines nothing of libc's.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
