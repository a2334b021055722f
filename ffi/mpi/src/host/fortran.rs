//! Open MPI's Fortran bindings, which call `PMPI_` functions and so have to be taken whole.
//!
//! The MPICH family's bindings call the C functions, and need nothing here.

use std::collections::BTreeSet;
use std::ffi::{CString, c_int};

use super::abi::{Family, Handle};
use super::{Host, pmpi, variable};
use crate::loader::{self, Address};

type Convert = unsafe extern "C" fn(c_int) -> Handle;

/// Turns Fortran's arguments into C's.
pub(crate) struct Fortran {
    comm: Convert,
    datatype: Convert,
    info: Convert,
    in_place: Sentinel,
    bottom: Sentinel,
}

impl Fortran {
    /// `None` unless the host is Open MPI, running, and its `INTEGER` is an `int`.
    pub(crate) fn new(host: &Host) -> Option<Self> {
        if host.family != Family::OpenMpi || !host.is_running() {
            return None;
        }
        let integer = Handle(variable(&host.library, c"ompi_mpi_integer")?.get());
        let mut size = 0;
        // SAFETY: `integer` is a predefined datatype.
        unsafe { pmpi!(host, type_size(integer, &mut size)) }.ok()?;
        (size as usize == size_of::<c_int>()).then_some(Self {
            comm: host.functions.comm_f2c?,
            datatype: host.functions.type_f2c?,
            info: host.functions.info_f2c?,
            in_place: Sentinel::new("mpi_fortran_in_place"),
            bottom: Sentinel::new("mpi_fortran_bottom"),
        })
    }

    /// The address that C would pass for this buffer.
    #[inline]
    pub(crate) fn buffer(&self, address: usize) -> usize {
        if self.in_place.is_at(address) {
            Family::OpenMpi.in_place()
        } else if self.bottom.is_at(address) {
            0
        } else {
            address
        }
    }

    pub(crate) fn comm(&self, handle: c_int) -> Handle {
        // SAFETY: Open MPI answers any number, with null if it names nothing.
        unsafe { (self.comm)(handle) }
    }

    pub(crate) fn datatype(&self, handle: c_int) -> Handle {
        // SAFETY: as for `comm`.
        unsafe { (self.datatype)(handle) }
    }

    pub(crate) fn info(&self, handle: c_int) -> Handle {
        // SAFETY: as for `comm`.
        unsafe { (self.info)(handle) }
    }
}

/// A common block whose address has a meaning. A privately loaded Fortran library uses a copy of
/// its own, so every copy in the process counts.
struct Sentinel(Vec<Address>);

impl Sentinel {
    fn new(name: &str) -> Self {
        let names = [format!("{name}_"), format!("{name}__"), name.into(), name.to_uppercase()];
        let names = names.into_iter().filter_map(|name| CString::new(name).ok());
        let copies: BTreeSet<_> = names.flat_map(|name| loader::everywhere(&name)).collect();
        Self(copies.into_iter().collect())
    }

    #[inline]
    fn is_at(&self, address: usize) -> bool {
        self.0.iter().any(|copy| copy.get() == address)
    }
}
