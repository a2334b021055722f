//! Passing a call on: to the next PMPI tool in line, or else to the host MPI.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int};
use std::mem::transmute;
use std::sync::{Mutex, OnceLock};

use crate::call::{Form, MAX_WORDS};
use crate::error::say;
use crate::host::Host;
use crate::host::abi::SUCCESS;
use crate::loader::{self, Address};
use crate::lock;

/// The definition that one of our entry points hides.
pub(crate) struct Next {
    name: &'static str,
    target: OnceLock<Option<Target>>,
}

#[derive(Clone, Copy)]
enum Target {
    Same(Address),
    /// The `int` form of a large-count function that the host lacks. Programs that test for such
    /// a function through a weak symbol, as mpi4py does, find ours and call it.
    Narrow(Address),
}

impl Next {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self { name, target: OnceLock::new() }
    }

    /// Passes on a call, with its arguments untouched.
    ///
    /// # Safety
    /// `words` are the arguments of the function that this is named after.
    pub(crate) unsafe fn call(&self, words: &[usize]) -> c_int {
        match self.target() {
            // SAFETY: the caller's promise.
            Some(Target::Same(function)) => unsafe { invoke(function, words) },
            _ => self.refuse("is not in this program's MPI library"),
        }
    }

    /// Passes on an alltoall of any kind.
    ///
    /// # Safety
    /// As for [`Self::call`], and the function has this form.
    pub(crate) unsafe fn call_alltoall(&self, form: Form, words: &[usize]) -> c_int {
        // SAFETY: the caller's promise.
        unsafe {
            match self.target() {
                Some(Target::Narrow(function)) => self.call_narrowed(function, form, words),
                _ => self.call(words),
            }
        }
    }

    fn target(&self) -> Option<Target> {
        *self.target.get_or_init(|| {
            let find = |name: &str| {
                // Open MPI 4 has the persistent collectives only as an extension.
                let spellings = [name.to_owned(), name.replacen("MPI_", "MPIX_", 1)];
                let mut names = spellings.into_iter().filter_map(|name| CString::new(name).ok());
                names.find_map(|name| loader::next(&name as &CStr))
            };
            let narrow = || find(self.name.strip_suffix("_c")?).map(Target::Narrow);
            find(self.name).map(Target::Same).or_else(narrow)
        })
    }

    unsafe fn call_narrowed(&self, function: Address, form: Form, wide: &[usize]) -> c_int {
        const TOO_LARGE: &str = "is not in this program's MPI library, and a count exceeds an int";
        let Some(host) = Host::get() else { return self.refuse("is not in this MPI library") };
        let mut words = [0; MAX_WORDS];
        words[..wide.len()].copy_from_slice(wide);
        let (side, blocking) = (form.words_per_side(), wide.len() == form.words());
        let sides = if wide[0] == host.family.in_place() { &[side][..] } else { &[0, side] };
        let mut arrays = Vec::new();

        for &first in sides {
            if form == Form::Plain {
                if c_int::try_from(wide[first + 1] as i64).is_err() {
                    return self.refuse(TOO_LARGE);
                }
                continue;
            }
            // SAFETY: the caller's promise.
            let peers = unsafe { peers(host, wide[2 * side]) };
            for index in [first + 1, first + 2].into_iter().filter(|&index| wide[index] != 0) {
                // SAFETY: counts and displacements have one 64-bit entry for each peer.
                let values =
                    unsafe { std::slice::from_raw_parts(wide[index] as *const i64, peers) };
                let Ok(array): Result<Vec<_>, _> = values.iter().map(|&v| v.try_into()).collect()
                else {
                    return self.refuse(TOO_LARGE);
                };
                words[index] = if blocking { array.as_ptr() } else { keep(&array) } as usize;
                arrays.push(array);
            }
        }
        // SAFETY: the words are now those of the `int` form, and `arrays` outlives the call.
        unsafe { invoke(function, &words[..wide.len()]) }
    }

    fn refuse(&self, why: &str) -> c_int {
        say(format_args!("{} {why}", self.name));
        // MPI_ERR_OTHER in the standard ABI.
        Host::get().map_or(16, |host| host.integers.err_other)
    }
}

/// The length of an alltoallv's arrays; 0 if `comm` is invalid, which the host will then say.
unsafe fn peers(host: &Host, comm: usize) -> usize {
    let (comm, functions) = (host.family.handle(comm), &host.functions);
    let (mut inter, mut size) = (0, 0);
    // SAFETY: the host checks the communicator.
    unsafe {
        if comm != host.handles.comm_null
            && (functions.comm_test_inter)(comm, &mut inter) == SUCCESS
        {
            let ask = if inter == 0 { functions.comm_size } else { functions.comm_remote_size };
            ask(comm, &mut size);
        }
    }
    size as usize
}

/// A request may read its arrays until it completes, which we do not see. Equal arrays are kept once.
fn keep(array: &[c_int]) -> *const c_int {
    static KEPT: Mutex<BTreeSet<&'static [c_int]>> = Mutex::new(BTreeSet::new());
    let mut kept = lock(&KEPT);
    let array = kept.get(array).copied().unwrap_or_else(|| array.to_vec().leak());
    kept.insert(array);
    array.as_ptr()
}

/// Calls a function that takes `words`. What a Fortran subroutine returns is meaningless.
unsafe fn invoke(function: Address, words: &[usize]) -> c_int {
    macro_rules! by_length {
        (@word $word:ident) => { usize };
        ($([$($word:ident)*])*) => {
            match *words {
                $([$($word),*] => {
                    type Function = unsafe extern "C-unwind" fn($(by_length!(@word $word)),*) -> c_int;
                    // SAFETY: the caller's promise.
                    unsafe { transmute::<Address, Function>(function)($($word),*) }
                })*
                _ => unreachable!("no entry point takes {} arguments", words.len()),
            }
        };
    }
    by_length! {
        [a] [a b] [a b c] [a b c d]
        [a b c d e f g] [a b c d e f g h] [a b c d e f g h i] [a b c d e f g h i j]
        [a b c d e f g h i j k] [a b c d e f g h i j k l]
    }
}
