//! Every symbol that the library exports.
//!
//! Arguments are taken as plain words, because their types differ between MPIs. An exception that
//! a C++ error handler throws may pass through; a panic may not, and is stopped further in.

use std::ffi::c_int;

use crate::alloc_mem::{self, Module};
use crate::call::{Binding, Call, Form};
use crate::error::Pass;
use crate::next::Next;
use crate::{alltoall, run};

/// Exports one function. `$serve` sees the arguments as `$words`, and what it hides as `$next`.
macro_rules! export {
    ($name:expr, [$($word:ident)*] $(-> $result:ty)?, |$words:ident, $next:ident| $serve:expr) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            unsafe extern "C-unwind" fn entry($($word: usize),*) $(-> $result)? {
                static NEXT: Next = Next::new($name);
                let ($words, $next) = (&[$($word),*], &NEXT);
                // SAFETY: the program has called the MPI function of this name.
                unsafe { $serve }
            }
        };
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
        export!(concat!("MPI_Alltoall", $v), [$($word)*] -> c_int,
            |words, next| alltoall::from_c(|| Call { form: $form, binding: Binding::C, words }, next));
        export!(concat!("MPI_Alltoall", $v, "_c"), [$($word)*] -> c_int,
            |words, next| {
                alltoall::from_c(|| Call { form: $form, binding: Binding::LargeCount, words }, next)
            });
        export_fortran!(concat!("mpi_alltoall", $v), concat!("MPI_ALLTOALL", $upper_v),
            [$($word)* ierror], |words, next| alltoall::from_fortran($form, words, next));

        export_alltoall!(@later $form, Pass::Nonblocking, [$($word)* request],
            [concat!("MPI_Ialltoall", $v), concat!("MPI_Ialltoall", $v, "_c")],
            [concat!("mpi_ialltoall", $v), concat!("MPI_IALLTOALL", $upper_v)]);
        export_alltoall!(@later $form, Pass::Persistent, [$($word)* info request],
            [concat!("MPI_Alltoall", $v, "_init"), concat!("MPI_Alltoall", $v, "_init_c")],
            [concat!("mpi_alltoall", $v, "_init"), concat!("MPI_ALLTOALL", $upper_v, "_INIT")]);
        export_alltoall!(@later $form, Pass::Persistent, [$($word)* info request],
            [concat!("MPIX_Alltoall", $v, "_init")],
            [concat!("mpix_alltoall", $v, "_init"), concat!("MPIX_ALLTOALL", $upper_v, "_INIT")]);
    };
    (@later $form:expr, $why:expr, $words:tt, [$($c:expr),*], [$lower:expr, $upper:expr]) => {
        $(export!($c, $words -> c_int,
            |words, next| alltoall::later_from_c($why, $form, words, next));)*
        export_alltoall!(@later_fortran $why, $words, $lower, $upper);
    };
    (@later_fortran $why:expr, [$($word:ident)*], $lower:expr, $upper:expr) => {
        export_fortran!($lower, $upper, [$($word)* ierror],
            |words, next| alltoall::later_from_fortran($why, words, next));
    };
}

export_alltoall!(Form::Plain, "", "", [send send_count send_type receive count datatype comm]);
export_alltoall!(Form::V, "v", "V",
    [send send_counts send_places send_type receive counts places datatype comm]);
export_alltoall!(Form::W, "w", "W",
    [send send_counts send_places send_types receive counts places datatypes comm]);

// The PMPI names are how Open MPI's Fortran, MPICH's `mpi_f08` and any tool ahead of us arrive.
export!("MPI_Init", [argc argv] -> c_int, |words, next| run::init(words, next));
export!("PMPI_Init", [argc argv] -> c_int, |words, next| run::init(words, next));
export!("MPI_Init_thread", [argc argv required provided] -> c_int,
    |words, next| run::init(words, next));
export!("PMPI_Init_thread", [argc argv required provided] -> c_int,
    |words, next| run::init(words, next));
export!("MPI_Free_mem", [base] -> c_int, |words, next| alloc_mem::free(words, next));
export!("PMPI_Free_mem", [base] -> c_int, |words, next| alloc_mem::free(words, next));

// Not PMPI_Alloc_mem: a host may call that itself, and free the memory in some way of its own.
export!("MPI_Alloc_mem", [size info base] -> c_int, |words, next| alloc_mem::from_c(words, next));
export_classic!("mpi_alloc_mem", "MPI_ALLOC_MEM", [size info base ierror],
    |words, next| alloc_mem::from_fortran(Module::Classic, words, next));
export_classic!("mpi_alloc_mem_cptr", "MPI_ALLOC_MEM_CPTR", [size info base ierror],
    |words, next| alloc_mem::from_fortran(Module::Classic, words, next));
export!("mpi_alloc_mem_f08_", [size info base ierror],
    |words, next| alloc_mem::from_fortran(Module::F08, words, next));
