//! The arguments of an alltoall, in any spelling.

use std::ffi::c_int;

use crate::host::abi::{Family, Handle};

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
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    form: Form,
    binding: Binding,
    words: &'a [usize],
}

impl<'a> Call<'a> {
    /// # Safety
    /// For `'a`, this thread is in the program's call of that form, and `words` are its arguments.
    /// MPI has the program lend us its buffers, arrays and communicator for so long.
    #[inline(always)]
    pub(crate) unsafe fn new(form: Form, binding: Binding, words: &'a [usize]) -> Self {
        Self { form, binding, words }
    }

    #[inline(always)]
    pub(crate) fn form(&self) -> Form {
        self.form
    }

    #[inline(always)]
    pub(crate) fn binding(&self) -> Binding {
        self.binding
    }

    /// The arguments from that side's buffer on.
    #[inline(always)]
    pub(crate) fn side(&self, side: Side) -> &'a [usize] {
        &self.words[side as usize * self.form.words_per_side()..]
    }

    #[inline(always)]
    pub(crate) fn buffers(&self) -> [usize; 2] {
        [self.side(Side::Send)[0], self.side(Side::Recv)[0]]
    }

    /// Whether the send buffer is `MPI_IN_PLACE`. A call with aliased buffers does not say so.
    #[inline(always)]
    pub(crate) fn says_in_place(&self, family: Family) -> bool {
        self.words[0] == family.in_place()
    }

    #[inline(always)]
    pub(crate) fn comm(&self, family: Family) -> Handle {
        family.handle(self.words[self.form.words() - 1])
    }

    /// Where a nonblocking or persistent call's request goes.
    pub(crate) fn last_word(&self) -> usize {
        self.words[self.words.len() - 1]
    }

    /// The arguments, if they start as those of `MPI_Alltoall` do.
    #[inline(always)]
    pub(crate) fn as_plain(&self) -> Option<[usize; 7]> {
        let is_plain = self.form == Form::Plain && matches!(self.binding, Binding::C);
        self.words.first_chunk().copied().filter(|_| is_plain)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Send,
    Recv,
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
