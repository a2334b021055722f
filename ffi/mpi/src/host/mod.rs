//! The MPI that the program brought.

pub(crate) mod abi;
pub(crate) mod errors_return;
mod functions;

use std::ffi::{CStr, c_int};
use std::sync::{Once, OnceLock};

use abi::{Family, Handle, Handles, Integers, SUCCESS, Status};
pub(crate) use functions::{Delete, Functions};
use sidestep::raw::util::warn;

use crate::loader::{self, Address, Loaded};

static HOST: OnceLock<Host> = OnceLock::new();

/// Calls one of the host's [`Functions`], and gives a `Result` that names it.
macro_rules! pmpi {
    ($host:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::error::HostError::check(
            stringify!($function),
            ($host.functions.$function)($($argument),*),
        )
    };
}
pub(crate) use pmpi;

/// An MPI of a known family.
pub(crate) struct Host {
    pub(crate) family: Family,
    /// Under the standard ABI too, each maker has its own quirks.
    pub(crate) is_open_mpi: bool,
    pub(crate) is_open_mpi_6: bool,
    pub(crate) handles: Handles,
    pub(crate) integers: Integers,
    pub(crate) functions: Functions,
    pub(crate) library: Loaded,
}

/// Who defines a function that one of ours hides.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    Host,
    /// A layer above the host MPI: a profiler, or a Fortran binding.
    Wrapper,
    /// A stub, or an MPI that Sidestep does not serve. Its calls are none of our business.
    Foreign,
}

impl Host {
    /// The first MPI of a known family that a call has reached.
    pub(crate) fn get() -> Option<&'static Self> {
        HOST.get()
    }

    /// What `object` is to us, now that a call has reached a definition in it.
    pub(crate) fn owner_of(object: &Loaded, is_global: bool) -> Owner {
        // A stub has no profiling interface. A preloaded tool need not be linked with its MPI.
        let name = c"PMPI_Comm_rank";
        let behind =
            object.symbol(name).or_else(|| loader::next_global(name).filter(|_| is_global));
        let Some(library) = behind.and_then(|it| Loaded::around(it.get())) else {
            return Owner::Foreign;
        };
        let (span, name) = (library.span.clone(), library.name());
        let host =
            HOST.get().or_else(|| Self::recognise(library).map(|it| HOST.get_or_init(|| it)));
        match host {
            Some(host) if host.library.span == object.span => Owner::Host,
            Some(host) if host.library.span == span => Owner::Wrapper,
            Some(_) => Owner::Foreign,
            None => {
                static SAID: Once = Once::new();
                SAID.call_once(|| {
                    warn(format_args!(
                        "{name} has neither Open MPI's nor MPICH's binary interface, nor the \
                         standard one, so every call is passed to it"
                    ));
                });
                Owner::Foreign
            }
        }
    }

    fn recognise(library: Loaded) -> Option<Self> {
        let family = family_of(&library)?;
        let handles = Handles::new(|_, object, [mpich, standard]| match family {
            Family::OpenMpi => variable(&library, object).map(|address| Handle(address.get())),
            Family::Mpich => Some(family.handle(mpich as usize)),
            Family::Standard => Some(Handle(standard as usize)),
        })?;
        library.pin();
        Some(Self {
            family,
            is_open_mpi: family != Family::Mpich
                && library.symbol(c"ompi_mpi_comm_world").is_some(),
            is_open_mpi_6: family == Family::OpenMpi
                && library.own_symbol(c"ompi_mpi_comm_world").is_none(),
            handles,
            integers: Integers::new(|_, values| family.pick(values)),
            // SAFETY: the library's family is known.
            functions: unsafe { Functions::new(|name| library.symbol(name)) }?,
            library,
        })
    }

    /// Whether `MPI_Init` has been called, and `MPI_Finalize` has not.
    pub(crate) fn is_running(&self) -> bool {
        let (mut initialized, mut finalized) = (0, 0);
        // SAFETY: both may be called at any time.
        unsafe {
            (self.functions.initialized)(&mut initialized);
            (self.functions.finalized)(&mut finalized);
        }
        initialized != 0 && finalized == 0
    }

    /// Whether the host is calling the program, which is calling us.
    pub(crate) fn is_calling_back(&self) -> bool {
        loader::callers().any(|caller| self.library.span.contains(&caller))
    }

    /// Calls the error handler of `comm`, which need not return, and gives `code`.
    ///
    /// # Safety
    /// `comm` is a live communicator.
    pub(crate) unsafe fn raise(&self, comm: Handle, code: c_int) -> c_int {
        // SAFETY: the handle is live.
        unsafe { (self.functions.comm_call_errhandler)(comm, code) };
        code
    }

    /// Has the host raise its error if `comm` is no communicator.
    ///
    /// # Safety
    /// The program has passed `comm` to an MPI call, where the host would have read it likewise.
    pub(crate) unsafe fn check(&self, comm: Handle) -> c_int {
        // SAFETY: the flag has room.
        unsafe { (self.functions.comm_test_inter)(comm, &mut 0) }
    }

    /// The lengths of an alltoallv's send and receive arrays, or of a neighbourhood one's. They are
    /// 0 if `comm` is invalid, which the host will say.
    ///
    /// # Safety
    /// As for [`check`](Self::check).
    pub(crate) unsafe fn peers(&self, comm: Handle, are_neighbors: bool) -> [usize; 2] {
        let (f, [mut kind, mut rank, mut to, mut from]) = (&self.functions, [0; 4]);
        // SAFETY: the host checks the communicator, and each answer has room.
        unsafe {
            if comm == self.handles.comm_null || (f.comm_test_inter)(comm, &mut kind) != SUCCESS {
                return [0; 2];
            } else if !are_neighbors {
                (if kind == 0 { f.comm_size } else { f.comm_remote_size })(comm, &mut to);
                return [to as usize; 2];
            }
            (f.topo_test)(comm, &mut kind);
            if kind == self.integers.cart {
                (f.cartdim_get)(comm, &mut to);
                return [2 * to as usize; 2];
            } else if kind == self.integers.graph {
                (f.comm_rank)(comm, &mut rank);
                (f.graph_neighbors_count)(comm, rank, &mut to);
                from = to;
            } else if kind == self.integers.dist_graph {
                (f.dist_graph_neighbors_count)(comm, &mut from, &mut to, &mut 0);
            }
        }
        [to as usize, from as usize]
    }

    /// Entry `place` of an array of statuses, unless the program ignores them.
    #[inline]
    pub(crate) fn status_at(&self, statuses: usize, place: usize) -> Option<*mut Status> {
        let is_wanted = statuses != 0 && statuses != self.integers.status_ignore as usize;
        is_wanted.then(|| (statuses + place * self.integers.status_size as usize) as *mut Status)
    }

    /// Entry `index` of a C array of handles.
    ///
    /// # Safety
    /// The array has that entry.
    #[inline]
    pub(crate) unsafe fn handle_at(&self, array: usize, index: usize) -> Handle {
        let entry = array + index * self.family.handle_size();
        // SAFETY: `entry` is within the array, whose entries have this family's width.
        self.family.handle(unsafe {
            match self.family {
                Family::Mpich => *(entry as *const c_int) as usize,
                _ => *(entry as *const usize),
            }
        })
    }

    /// # Safety
    /// The array has that entry, and may be written.
    #[inline]
    pub(crate) unsafe fn set_handle_at(&self, array: usize, index: usize, handle: Handle) {
        let entry = array + index * self.family.handle_size();
        // SAFETY: as in `handle_at`.
        unsafe {
            match self.family {
                Family::Mpich => *(entry as *mut c_int) = handle.0 as c_int,
                _ => *(entry as *mut usize) = handle.0,
            }
        }
    }
}

fn family_of(library: &Loaded) -> Option<Family> {
    type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    let mut major = -1;
    if let Some(version) = library.own_symbol(c"PMPI_Abi_get_version") {
        // SAFETY: that is the standard's signature, and it may be called at any time.
        unsafe { std::mem::transmute::<Address, Version>(version)(&mut major, &mut 0) };
    }
    // The makers' own interfaces answer -1. Drafts of the standard one had other constants.
    if major >= 0 || library.name().contains("libmpi_abi.") {
        return (major == 1).then_some(Family::Standard);
    }
    // Open MPI 6 keeps its objects in a second library. A translator only links with an MPI.
    let home = library.symbol(c"ompi_mpi_comm_world").and_then(|it| Loaded::around(it.get()));
    if home.is_some_and(|it| it.span == library.span || it.name().contains("libopen_mpi.")) {
        return Some(Family::OpenMpi);
    }
    // MPI_DUP_FN, which the MPICH ABI fixes.
    library.own_symbol(c"MPIR_Dup_fn").map(|_| Family::Mpich)
}

/// A program's copy of a library's variable is the one in use, if there is one.
fn variable(library: &Loaded, name: &CStr) -> Option<Address> {
    loader::global(name).or_else(|| library.symbol(name))
}
