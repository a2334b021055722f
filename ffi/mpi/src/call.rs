//! The arguments of an alltoall, in any spelling.

use std::ffi::c_int;

use crate::host::abi::Handle;
use crate::job::Job;

/// The most arguments that any entry point takes.
pub(crate) const MAX_WORDS: usize = 12;

/// Which of the three functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// Buffer, count and datatype.
    Plain,
    /// Buffer, counts, displacements in elements, and datatype.
    V,
    /// Buffer, counts, displacements in bytes, and datatypes.
    W,
}

impl Form {
    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::Plain => "alltoall",
            Self::V => "alltoallv",
            Self::W => "alltoallw",
        }
    }

    pub(crate) const fn words_per_side(self) -> usize {
        if matches!(self, Self::Plain) { 3 } else { 4 }
    }

    /// The arguments up to and including the communicator.
    pub(crate) const fn words(self) -> usize {
        2 * self.words_per_side() + 1
    }
}

/// How the arguments are passed.
#[derive(Clone, Copy)]
pub(crate) enum Binding {
    C,
    /// The `_c` functions: counts and displacements have 64 bits.
    LargeCount,
}

/// The arguments of one call from C. Fortran's come through the host's own binding.
pub(crate) struct Call<'a> {
    pub(crate) form: Form,
    pub(crate) binding: Binding,
    pub(crate) words: &'a [usize],
}

impl Call<'_> {
    /// The send and receive buffers.
    #[inline(always)]
    pub(crate) fn buffers(&self) -> [usize; 2] {
        [self.words[0], self.words[self.form.words_per_side()]]
    }

    /// Whether the send buffer is `MPI_IN_PLACE`. A call with aliased buffers does not say so.
    pub(crate) fn says_in_place(&self, job: &Job) -> bool {
        self.buffers()[0] == job.host.family.in_place()
    }

    #[inline(always)]
    pub(crate) fn comm(&self, job: &Job) -> Handle {
        job.host.family.handle(self.words[self.form.words() - 1])
    }
}

impl Binding {
    #[inline(always)]
    pub(crate) fn number(self, word: usize) -> i64 {
        match self {
            Self::C => (word as c_int).into(),
            Self::LargeCount => word as i64,
        }
    }

    /// # Safety
    /// `array` is one of a call's arrays of numbers, and `index` a rank.
    #[inline(always)]
    pub(crate) unsafe fn number_at(self, array: usize, index: usize) -> i64 {
        // SAFETY: the array has an entry of this width for each rank.
        unsafe {
            match self {
                Self::C => (*(array as *const c_int).add(index)).into(),
                Self::LargeCount => *(array as *const i64).add(index),
            }
        }
    }
}
