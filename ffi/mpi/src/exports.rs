//! Every symbol that the library exports.
//!
//! Arguments are taken as plain words, because their types differ between MPIs. An exception that
//! a C++ error handler throws may pass through; a panic may not, and is stopped further in.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use crate::call::{Binding, Call, Form};
use crate::error::Fallback;
use crate::host::Owner;
use crate::requests::complete::{self, Mode};
use crate::requests::start::{self, Kind};
use crate::requests::{look, member, table};
use crate::resolve::Export;
use crate::{alloc_mem, alltoall, communicator, datatype, init, sessions, wrappers};

/// Exports one function. `$serve` may name three things: a closure that passes the call on to the
/// definition that ours hides, the arguments, and that definition. Fortran ignores the result.
macro_rules! export {
    ($name:expr, [$($word:ident)*], |$forward:ident $(, $words:ident $(, $next:ident)?)?| $serve:expr) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            unsafe extern "C-unwind" fn entry($($word: usize),*) -> c_int {
                static EXPORT: Export = Export::new($name);
                let (mut found, words) = (MaybeUninit::uninit(), &[$($word),*]);
                let next = match EXPORT.for_all() {
                    Some(next) => next,
                    None => found.write(EXPORT.for_this_call()),
                };
                // SAFETY: the program has called the function of this name with these arguments.
                let $forward = move || unsafe { next.call(words) };
                $(let $words = words; $(let $next = next;)?)?
                if next.owner == Owner::Foreign { $forward() } else { $serve }
            }
        };
    };
}

/// Exports a C function under both of its names. The second is how Fortran and profilers arrive.
macro_rules! export_both {
    ($name:expr, $($rest:tt)*) => {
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

/// Likewise for one that takes buffers, which Open MPI 6 has under further names.
macro_rules! export_fortran_with_buffers {
    ($lower:expr, $upper:expr, $($rest:tt)*) => {
        export_fortran!($lower, $upper, $($rest)*);
        export!(concat!($lower, "_fts_"), $($rest)*);
        export!(concat!($lower, "_f08ts_"), $($rest)*);
        export!(concat!($lower, "_c_f08_"), $($rest)*);
        export!(concat!($lower, "_c_f08ts_"), $($rest)*);
    };
}

/// Exports every spelling of one of the three alltoalls.
macro_rules! export_alltoall {
    ($form:expr, $v:literal, $upper_v:literal, [$($word:ident)*]) => {
        export_alltoall!(@blocking $form, Binding::C, concat!("MPI_Alltoall", $v), [$($word)*]);
        export_alltoall!(@blocking $form, Binding::LargeCount, concat!("MPI_Alltoall", $v, "_c"),
            [$($word)*]);
        export_fortran_with_buffers!(concat!("mpi_alltoall", $v), concat!("MPI_ALLTOALL", $upper_v),
            [$($word)* ierror], |forward| wrappers::hand_down(forward).0);

        export_alltoall!(@request $form, Kind::Nonblocking, [$($word)* request],
            C concat!("MPI_Ialltoall", $v), LargeCount concat!("MPI_Ialltoall", $v, "_c"));
        export_fortran_with_buffers!(concat!("mpi_ialltoall", $v), concat!("MPI_IALLTOALL", $upper_v),
            [$($word)* request ierror], |forward, words| from_fortran!(Nonblocking, words, forward));

        export_alltoall!(@request $form, Kind::Persistent, [$($word)* info request],
            C concat!("MPI_Alltoall", $v, "_init"), C concat!("MPIX_Alltoall", $v, "_init"),
            LargeCount concat!("MPI_Alltoall", $v, "_init_c"));
        export_fortran_with_buffers!(
            concat!("mpi_alltoall", $v, "_init"), concat!("MPI_ALLTOALL", $upper_v, "_INIT"),
            [$($word)* info request ierror], |forward, words| from_fortran!(Persistent, words, forward));
        export_fortran!(
            concat!("mpix_alltoall", $v, "_init"), concat!("MPIX_ALLTOALL", $upper_v, "_INIT"),
            [$($word)* info request ierror], |forward, words| from_fortran!(Persistent, words, forward));

        export_alltoall!(@neighbors [$($word)*],
            concat!("MPI_Neighbor_alltoall", $v), concat!("MPI_Neighbor_alltoall", $v, "_c"));
        export_alltoall!(@neighbors [$($word)* request],
            concat!("MPI_Ineighbor_alltoall", $v), concat!("MPI_Ineighbor_alltoall", $v, "_c"));
        export_alltoall!(@neighbors [$($word)* info request],
            concat!("MPI_Neighbor_alltoall", $v, "_init"),
            concat!("MPI_Neighbor_alltoall", $v, "_init_c"),
            concat!("MPIX_Neighbor_alltoall", $v, "_init"));
    };
    (@blocking $form:expr, $binding:expr, $name:expr, $words:tt) => {
        export!($name, $words, |forward, words, next| {
            // SAFETY: these are the arguments of this call, which outlasts the closure.
            let call = || unsafe { Call::new($form, $binding, words) };
            alltoall::from_program(call, forward, next.owner)
        });
        export!(concat!("P", $name), $words, |forward, words| {
            // SAFETY: these are the arguments of this call, which outlasts the closure.
            alltoall::from_wrapper(|| unsafe { Call::new($form, $binding, words) }, forward)
        });
    };
    (@request $form:expr, $kind:expr, $words:tt, $($binding:ident $name:expr),*) => {$(
        export!($name, $words, |forward, words| {
            // SAFETY: these are the arguments of this call, which start as the blocking one's do.
            unsafe { start::from_program(Call::new($form, Binding::$binding, words), $kind, &forward) }
        });
        export!(concat!("P", $name), $words, |forward, words| {
            // SAFETY: likewise.
            unsafe { start::from_wrapper(Call::new($form, Binding::$binding, words), $kind, &forward) }
        });
    )*};
    (@neighbors $words:tt, $($name:expr),*) => {
        $(export_both!($name, $words, |forward| alltoall::timed(Fallback::Neighborhood, &forward));)*
    };
}

macro_rules! from_fortran {
    ($kind:ident, $words:ident, $forward:ident) => {
        // SAFETY: these are the subroutine's arguments.
        unsafe { start::from_fortran($words, Kind::$kind, &$forward) }
    };
}

/// Exports functions that take requests. They cost one load while none of those is ours.
macro_rules! export_completion {
    ($($name:literal $words:tt $serve:ident $($mode:ident)?;)*) => {$(
        export_both!($name, $words, |forward, words| match table::is_empty() {
            true => forward(),
            // SAFETY: these are the arguments of this call.
            false => unsafe { complete::$serve(words, $(Mode::$mode,)? &forward) },
        });
    )*};
}

/// Likewise for those that only look.
macro_rules! export_looks {
    ($($name:literal $words:tt $about:ident)*) => {$(
        export_both!($name, $words, |forward, words, next| match table::is_empty() {
            true => forward(),
            // SAFETY: these are the arguments of this call.
            false => unsafe { look::look(words, look::About::$about, next) },
        });
    )*};
}

/// Exports the blocking functions that make an intracommunicator, which is their last argument.
macro_rules! export_constructors {
    ($($name:literal $words:tt)*) => {$(
        export_both!($name, $words, |forward, words, next| match next.owner {
            // SAFETY: the host has just answered the program's call.
            Owner::Host => unsafe { member::note_new(forward(), words[words.len() - 1]) },
            _ => forward(),
        });
    )*};
}

export_alltoall!(Form::Plain, "", "", [send send_count send_type receive count datatype comm]);
export_alltoall!(Form::V, "v", "V",
    [send send_counts send_places send_type receive counts places datatype comm]);
export_alltoall!(Form::W, "w", "W",
    [send send_counts send_places send_types receive counts places datatypes comm]);

export_completion! {
    "MPI_Wait" [request status] one Wait;
    "MPI_Test" [request flag status] one Test;
    "MPI_Waitall" [count requests statuses] all Wait;
    "MPI_Testall" [count requests flag statuses] all Test;
    "MPI_Waitany" [count requests index status] any Wait;
    "MPI_Testany" [count requests index flag status] any Test;
    "MPI_Waitsome" [count requests ended indices statuses] some Wait;
    "MPI_Testsome" [count requests ended indices statuses] some Test;
    "MPI_Start" [request] start;
    "MPI_Startall" [count requests] start_all;
    "MPI_Request_free" [request] free;
}

export_looks! {
    "MPI_Request_get_status" [request flag status] One
    "MPI_Request_get_status_all" [count requests flag statuses] All
    "MPI_Request_get_status_any" [count requests index flag status] Any
    "MPI_Request_get_status_some" [count requests ended indices statuses] Some
}

export_constructors! {
    "MPI_Comm_dup" [comm new]
    "MPI_Comm_dup_with_info" [comm info new]
    "MPI_Comm_create" [comm group new]
    "MPI_Comm_create_group" [comm group tag new]
    "MPI_Comm_split" [comm color key new]
    "MPI_Comm_split_type" [comm kind key info new]
    "MPI_Intercomm_merge" [comm high new]
    "MPI_Cart_create" [comm axes lengths periods reorder new]
    "MPI_Cart_sub" [comm kept new]
    "MPI_Graph_create" [comm nodes index edges reorder new]
    "MPI_Dist_graph_create" [comm count sources degrees targets weights info reorder new]
    "MPI_Dist_graph_create_adjacent"
        [comm in_degree sources in_weights out_degree targets out_weights info reorder new]
}

export_both!("MPI_Group_from_session_pset", [session name group],
    |forward| sessions::note_group(forward));
export_both!("MPI_Session_finalize", [session], |forward| sessions::note_end(forward()));

export_both!("MPI_Init", [argc argv], |forward| init::init(forward));
export_both!("MPI_Init_thread", [argc argv required provided], |forward| init::init(forward));
export_both!("MPI_Comm_free", [comm], |forward, words| {
    // SAFETY: the word is the program's argument.
    unsafe { communicator::free(*words, forward) }
});
export_both!("MPI_Comm_disconnect", [comm], |forward, words| {
    // SAFETY: the word is the program's argument.
    unsafe { communicator::free(*words, forward) }
});

export_both!("MPI_Type_create_keyval", [copy delete key extra],
    |forward| datatype::note_key(forward));
export_fortran!("mpi_type_create_keyval", "MPI_TYPE_CREATE_KEYVAL", [copy delete key extra ierror],
    |forward| datatype::note_key(forward));

export!("MPI_Alloc_mem", [size info base], |forward, words, next| match next.owner {
    Owner::Wrapper => wrappers::hand_down(forward).0,
    // SAFETY: the words are the program's arguments.
    _ => unsafe { alloc_mem::allocate(*words) }.unwrap_or_else(forward),
});
// A host may call this itself, and free the memory in some way of its own.
export!("PMPI_Alloc_mem", [size info base], |forward, words| match wrappers::claim() {
    // SAFETY: a wrapper has passed the program's arguments on.
    Some(_claim) => unsafe { alloc_mem::allocate(*words) }.unwrap_or_else(forward),
    None => forward(),
});
export_both!("MPI_Free_mem", [base], |forward, words| {
    // SAFETY: the word is the program's argument.
    unsafe { alloc_mem::free(*words) }.unwrap_or_else(forward)
});
export_fortran!("mpi_alloc_mem", "MPI_ALLOC_MEM", [size info base ierror],
    |forward| wrappers::hand_down(forward).0);
export_classic!("mpi_alloc_mem_cptr", "MPI_ALLOC_MEM_CPTR", [size info base ierror],
    |forward| wrappers::hand_down(forward).0);

/// AddressSanitizer's runtime wants to be the first library, so that it gets every `malloc`. It
/// does, as this library defines nothing of libc's.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
