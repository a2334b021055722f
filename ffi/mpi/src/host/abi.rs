//! What `mpi.h` says in each family of MPIs.
//!
//! `tests/tests/mpi_abi.rs` includes this file and compiles it against the real headers, so it
//! depends on nothing.

use std::ffi::{CStr, c_int};

/// MPIs that share a binary interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    /// Open MPI 4 to 6. Handles are pointers.
    OpenMpi,
    /// MPICH and its descendants. Handles are `int`s.
    Mpich,
    /// MPI 5's standard ABI, of any maker. Handles are pointers, and the predefined ones small numbers.
    Standard,
}

/// Any MPI handle, widened to a word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(crate) struct Handle(pub(crate) usize);

impl Family {
    /// The handle in a register or variable whose upper half an `int` leaves undefined.
    #[inline]
    pub(crate) fn handle(self, word: usize) -> Handle {
        Handle(if self == Self::Mpich { word as c_int as usize } else { word })
    }

    /// The stride of an array of handles.
    pub(crate) fn handle_size(self) -> usize {
        if self == Self::Mpich { size_of::<c_int>() } else { size_of::<usize>() }
    }

    /// Words that hold at least `len` of `handle`, as a C array.
    pub(crate) fn repeated(self, handle: Handle, len: usize) -> Vec<usize> {
        let pair = handle.0 as u32 as usize * 0x1_0000_0001;
        vec![if self == Self::Mpich { pair } else { handle.0 }; len]
    }

    /// `MPI_IN_PLACE`.
    #[inline]
    pub(crate) fn in_place(self) -> usize {
        if self == Self::Mpich { usize::MAX } else { 1 }
    }

    /// The constructor behind a value from `MPI_Type_get_envelope`.
    pub(crate) fn combiner(self, value: c_int) -> Option<Combiner> {
        let row = COMBINERS.iter().find(|row| self.pick(row.2) == value);
        row.map(|row| row.1)
    }

    /// Its own, of values that are in the order of the families.
    pub(crate) fn pick<T: Copy>(self, values: [T; 3]) -> T {
        values[self as usize]
    }
}

/// How a datatype was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Combiner {
    Predefined,
    Dup,
    Resized,
    Contiguous,
    Vector,
    Hvector,
    Indexed,
    Hindexed,
    IndexedBlock,
    HindexedBlock,
    Struct,
    Subarray,
    Darray,
}

/// Stands for a constant that a family lacks.
pub(crate) const REMOVED: c_int = c_int::MIN;

/// Name, meaning and each family's value.
pub(crate) const COMBINERS: [(&str, Combiner, [c_int; 3]); 19] = [
    ("MPI_COMBINER_NAMED", Combiner::Predefined, [0, 1, 101]),
    ("MPI_COMBINER_DUP", Combiner::Dup, [1, 2, 102]),
    ("MPI_COMBINER_CONTIGUOUS", Combiner::Contiguous, [2, 3, 103]),
    ("MPI_COMBINER_VECTOR", Combiner::Vector, [3, 4, 104]),
    ("MPI_COMBINER_HVECTOR_INTEGER", Combiner::Hvector, [4, 5, REMOVED]),
    ("MPI_COMBINER_HVECTOR", Combiner::Hvector, [5, 6, 105]),
    ("MPI_COMBINER_INDEXED", Combiner::Indexed, [6, 7, 106]),
    ("MPI_COMBINER_HINDEXED_INTEGER", Combiner::Hindexed, [7, 8, REMOVED]),
    ("MPI_COMBINER_HINDEXED", Combiner::Hindexed, [8, 9, 107]),
    ("MPI_COMBINER_INDEXED_BLOCK", Combiner::IndexedBlock, [9, 10, 108]),
    ("MPI_COMBINER_STRUCT_INTEGER", Combiner::Struct, [10, 11, REMOVED]),
    ("MPI_COMBINER_STRUCT", Combiner::Struct, [11, 12, 110]),
    ("MPI_COMBINER_SUBARRAY", Combiner::Subarray, [12, 13, 111]),
    ("MPI_COMBINER_DARRAY", Combiner::Darray, [13, 14, 112]),
    ("MPI_COMBINER_F90_REAL", Combiner::Predefined, [14, 15, 113]),
    ("MPI_COMBINER_F90_COMPLEX", Combiner::Predefined, [15, 16, 114]),
    ("MPI_COMBINER_F90_INTEGER", Combiner::Predefined, [16, 17, 115]),
    ("MPI_COMBINER_RESIZED", Combiner::Resized, [17, 18, 116]),
    ("MPI_COMBINER_HINDEXED_BLOCK", Combiner::HindexedBlock, [18, 19, 109]),
];

macro_rules! handles {
    ($($field:ident: $name:literal, $symbol:literal, $mpich:literal, $standard:literal;)*) => {
        /// The predefined handles.
        #[derive(Debug)]
        pub(crate) struct Handles {
            $(pub(crate) $field: Handle,)*
        }

        impl Handles {
            /// `resolve` gets each handle's name, Open MPI's object, and the other families' values.
            pub(crate) fn new(
                mut resolve: impl FnMut(&'static str, &'static CStr, [u32; 2]) -> Option<Handle>,
            ) -> Option<Self> {
                Some(Self { $($field: resolve($name, $symbol, [$mpich, $standard])?,)* })
            }
        }
    };
}

handles! {
    comm_world: "MPI_COMM_WORLD", c"ompi_mpi_comm_world", 0x4400_0000, 0x101;
    comm_self: "MPI_COMM_SELF", c"ompi_mpi_comm_self", 0x4400_0001, 0x102;
    comm_null: "MPI_COMM_NULL", c"ompi_mpi_comm_null", 0x0400_0000, 0x100;
    datatype_null: "MPI_DATATYPE_NULL", c"ompi_mpi_datatype_null", 0x0c00_0000, 0x200;
    byte: "MPI_BYTE", c"ompi_mpi_byte", 0x4c00_010d, 0x247;
    long: "MPI_LONG", c"ompi_mpi_long", 0x4c00_0807, 0x20a;
    packed: "MPI_PACKED", c"ompi_mpi_packed", 0x4c00_010f, 0x207;
    max: "MPI_MAX", c"ompi_mpi_op_max", 0x5800_0001, 0x23;
    sum: "MPI_SUM", c"ompi_mpi_op_sum", 0x5800_0003, 0x21;
    info_null: "MPI_INFO_NULL", c"ompi_mpi_info_null", 0x1c00_0000, 0x130;
    request_null: "MPI_REQUEST_NULL", c"ompi_request_null", 0x2c00_0000, 0x180;
    errors_are_fatal: "MPI_ERRORS_ARE_FATAL", c"ompi_mpi_errors_are_fatal", 0x5400_0000, 0x141;
    errors_return: "MPI_ERRORS_RETURN", c"ompi_mpi_errors_return", 0x5400_0001, 0x143;
}

macro_rules! integers {
    ($($field:ident: $name:literal, $values:expr;)*) => {
        /// The integer constants.
        #[derive(Debug)]
        pub(crate) struct Integers {
            $(pub(crate) $field: c_int,)*
        }

        impl Integers {
            /// `choose` gets each constant's expression in C, and each family's value.
            pub(crate) fn new(mut choose: impl FnMut(&'static str, [c_int; 3]) -> c_int) -> Self {
                Self { $($field: choose($name, $values),)* }
            }
        }
    };
}

integers! {
    undefined: "MPI_UNDEFINED", [-32766, -32766, -32766];
    proc_null: "MPI_PROC_NULL", [-2, -1, -3];
    err_truncate: "MPI_ERR_TRUNCATE", [15, 14, 15];
    err_other: "MPI_ERR_OTHER", [16, 15, 16];
    err_request: "MPI_ERR_REQUEST", [7, 19, 7];
    err_in_status: "MPI_ERR_IN_STATUS", [18, 17, 19];
    thread_multiple: "MPI_THREAD_MULTIPLE", [3, 3, 4096];
    status_size: "sizeof(MPI_Status)", [24, 20, 32];
    status_error: "offsetof(MPI_Status, MPI_ERROR)", [8, 16, 8];
    status_ignore: "(size_t)MPI_STATUS_IGNORE", [0, 1, 0];
    cart: "MPI_CART", [1, 2, 211];
    graph: "MPI_GRAPH", [2, 1, 212];
    dist_graph: "MPI_DIST_GRAPH", [3, 3, 213];
    order_c: "MPI_ORDER_C", [0, 56, 12];
    order_fortran: "MPI_ORDER_FORTRAN", [1, 57, 15];
    distribute_block: "MPI_DISTRIBUTE_BLOCK", [0, 121, 17];
    distribute_cyclic: "MPI_DISTRIBUTE_CYCLIC", [1, 122, 18];
    distribute_default: "MPI_DISTRIBUTE_DFLT_DARG", [-1, -49767, 19];
}

/// `MPI_SUCCESS`.
pub(crate) const SUCCESS: c_int = 0;

/// Room for an `MPI_Status`.
pub(crate) type Status = [u64; 8];
