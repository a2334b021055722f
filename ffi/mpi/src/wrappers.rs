//! Profilers and Fortran bindings, which take a call by one name and make it by a `PMPI_` one.
//!
//! They get each call before Sidestep serves it, so that they see what they always did.

use std::cell::Cell;
use std::ffi::{CString, c_int};
use std::sync::LazyLock;

use crate::call::Form;
use crate::loader;

/// Where this thread's call is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// No wrapper has one, or Sidestep has claimed it.
    Elsewhere,
    HandedDown,
    CameBack,
}

thread_local! {
    static STAGE: Cell<Stage> = const { Cell::new(Stage::Elsewhere) };
}

/// Sets the stage when it is dropped, as by an exception from an error handler.
pub(crate) struct Restore(Stage);

impl Drop for Restore {
    fn drop(&mut self) {
        STAGE.set(self.0);
    }
}

/// Gives the program's call to a wrapper. Also says whether the wrapper's own came back to us.
#[inline(never)]
pub(crate) fn hand_down(forward: impl FnOnce() -> c_int) -> (c_int, bool) {
    let _restore = Restore(STAGE.replace(Stage::HandedDown));
    (forward(), STAGE.get() == Stage::CameBack)
}

/// Claims a `PMPI_` call as the program's, if it is a wrapper's answer to [`hand_down`].
#[inline]
pub(crate) fn claim() -> Option<Restore> {
    (STAGE.replace(Stage::Elsewhere) != Stage::Elsewhere).then(|| Restore(Stage::CameBack))
}

/// Whether a profiler gets this form before we do. Its `PMPI_` calls are then all that we see of
/// the program's, and must be served as the ranks without it serve theirs.
#[inline]
pub(crate) fn is_one_ahead(form: Form) -> bool {
    static AHEAD: LazyLock<[bool; 3]> = LazyLock::new(|| {
        ["", "v", "w"].map(|v| {
            let (c, lower) = (format!("MPI_Alltoall{v}"), format!("mpi_alltoall{v}"));
            let others = ["_", "__", "_f08_"].map(|suffix| format!("{lower}{suffix}"));
            let names = [format!("{c}_c"), c.to_uppercase(), c, lower].into_iter().chain(others);
            names.flat_map(CString::new).any(|name| loader::is_ahead_of_us(&name))
        })
    });
    AHEAD[form as usize]
}
