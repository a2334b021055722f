//! Asking the host MPI how a datatype was made.

use std::ffi::c_int;

use sidestep::raw::Layout;

use super::flatten::{Contents, flatten};
use crate::error::HostError;
use crate::host::abi::{Combiner, Handle};
use crate::host::{Host, pmpi};

/// Copying recurses as deeply, and may be on a small stack.
const DEEPEST: usize = 16;

/// Questions about one live datatype.
#[derive(Clone, Copy)]
pub(super) struct Decoder {
    host: &'static Host,
    comm: Handle,
    datatype: Handle,
}

/// The constructor, if it is a known one, and the lengths of its arrays of arguments.
struct Envelope {
    combiner: Option<Combiner>,
    integers: i64,
    addresses: i64,
    large_counts: i64,
    datatypes: i64,
}

impl Decoder {
    /// `None` unless the host would communicate with `datatype`.
    ///
    /// # Safety
    /// `comm` is a communicator on which errors return, and `datatype` what the program has passed
    /// as one. Both outlive the decoder.
    pub(super) unsafe fn if_committed(
        host: &'static Host,
        comm: Handle,
        datatype: Handle,
    ) -> Option<Self> {
        let is_committed = datatype != Handle(0)
            && datatype != host.handles.datatype_null
            // SAFETY: with a count of 0 the host only checks its arguments.
            && unsafe { pmpi!(host, pack(&0, 0, datatype, &mut 0, 1, &mut 0, comm)) }.is_ok();
        is_committed.then_some(Self { host, comm, datatype })
    }

    pub(super) fn is_predefined(self) -> Result<bool, HostError> {
        Ok(self.envelope()?.combiner == Some(Combiner::Predefined))
    }

    /// The true lower bound and the true extent.
    pub(super) fn true_extent(self) -> Result<(isize, isize), HostError> {
        let (mut lower, mut extent) = (0, 0);
        // SAFETY: the datatype is live.
        unsafe { pmpi!(self.host, type_get_true_extent(self.datatype, &mut lower, &mut extent)) }?;
        Ok((lower, extent))
    }

    /// Extents are always the host's, since padding, `MPI_LB` and `MPI_UB` are its business.
    pub(super) fn size_and_extent(self) -> Result<(usize, isize), HostError> {
        let (mut size, mut extent) = (0, 0);
        // SAFETY: the datatype is live.
        unsafe {
            pmpi!(self.host, type_size(self.datatype, &mut size))?;
            pmpi!(self.host, type_get_extent(self.datatype, &mut 0, &mut extent))?;
        }
        Ok((size as usize, extent))
    }

    /// The layout of a datatype that is nested `depth` deep, if it can be followed.
    pub(super) fn decode(self, depth: usize) -> Option<Layout> {
        let (size, envelope) = (self.size_and_extent().ok()?.0, self.envelope().ok()?);
        let layout = match envelope.combiner? {
            _ if size == 0 => Layout::bytes(0),
            Combiner::Predefined => self.predefined(size)?,
            _ if depth == DEEPEST => return None,
            combiner => flatten(combiner, self.contents(&envelope, depth)?, &self.host.integers)?,
        };
        (layout.size() == size).then_some(layout)
    }

    /// Pairs such as `MPI_SHORT_INT` have a hole. Packing bytes that hold their own offsets shows
    /// where it is.
    fn predefined(self, size: usize) -> Option<Layout> {
        const ROOM: usize = 256;
        let (Self { host, comm, datatype }, (lower, extent)) = (self, self.true_extent().ok()?);
        if lower != 0 || size.max(extent as usize) > ROOM {
            return None;
        }
        if extent as usize == size {
            return Some(Layout::bytes(size));
        }
        #[repr(align(16))]
        struct Aligned([u8; ROOM]);
        let (offsets, mut packed) = (Aligned(std::array::from_fn(|i| i as u8)), Aligned([0; ROOM]));
        let (from, to) = (offsets.0.as_ptr(), packed.0.as_mut_ptr());
        // SAFETY: one value fits in either array.
        unsafe { pmpi!(host, pack(from, 1, datatype, to, ROOM as c_int, &mut 0, comm)) }.ok()?;
        let bytes = packed.0[..size].iter().map(|&offset| Layout::bytes(1).at(offset.into()));
        Some(Layout::concat(bytes))
    }

    fn envelope(self) -> Result<Envelope, HostError> {
        let (Self { host, datatype, .. }, mut combiner) = (self, 0);
        // SAFETY: the datatype is live, and each number has the width that its form takes.
        let [integers, addresses, large_counts, datatypes] = unsafe {
            // Only the large form answers for a datatype from a large-count constructor.
            if let Some(get) = host.functions.type_get_envelope_c {
                let mut lengths = [0; 4];
                let [integers, addresses, large, datatypes] = &mut lengths;
                let code = get(datatype, integers, addresses, large, datatypes, &mut combiner);
                HostError::check("type_get_envelope_c", code)?;
                lengths
            } else {
                let mut lengths = [0; 4];
                let [integers, addresses, _, datatypes] = &mut lengths;
                let combiner = &mut combiner;
                pmpi!(host, type_get_envelope(datatype, integers, addresses, datatypes, combiner))?;
                lengths.map(i64::from)
            }
        };
        let combiner = host.family.combiner(combiner);
        Ok(Envelope { combiner, integers, addresses, large_counts, datatypes })
    }

    fn contents(self, envelope: &Envelope, depth: usize) -> Option<Contents> {
        let Self { host, datatype, .. } = self;
        let Envelope { integers: i, addresses: a, large_counts: l, datatypes: d, .. } = *envelope;
        let mut contents = Contents {
            integers: vec![0; i as usize],
            addresses: vec![0; a as usize],
            large_counts: vec![0; l as usize],
            datatypes: Vec::new(),
        };
        let mut handles = vec![0; d as usize];
        let (integers, addresses) =
            (contents.integers.as_mut_ptr(), contents.addresses.as_mut_ptr());
        let (large, handles) = (contents.large_counts.as_mut_ptr(), handles.as_mut_ptr());
        // SAFETY: the datatype is live, and the arrays have the envelope's lengths.
        unsafe {
            if let Some(get) = host.functions.type_get_contents_c {
                let code = get(datatype, i, a, l, d, integers, addresses, large, handles);
                HostError::check("type_get_contents_c", code).ok()?;
            } else {
                let [i, a, d] = [i, a, d].map(|length| length as c_int);
                pmpi!(host, type_get_contents(datatype, i, a, d, integers, addresses, handles))
                    .ok()?;
            }
        }
        // SAFETY: the host has stored `d` handles, each live until it is freed below.
        let part = |index| unsafe { host.handle_at(handles as usize, index) };
        let parts = (0..d as usize).map(|index| Self { datatype: part(index), ..self });
        let decode = |part: Self| Some((part.decode(depth + 1)?, part.size_and_extent().ok()?.1));
        // MPICH 4.0 has a way of its own with parts whose extent is negative.
        let decode = |part| decode(part).filter(|(_, extent)| *extent >= 0);
        let decoded: Option<_> = parts.clone().map(decode).collect();
        for mut part in parts {
            if part.envelope().ok()?.combiner.is_some_and(|it| it != Combiner::Predefined) {
                // SAFETY: the derived ones are ours to free, even if one could not be read.
                unsafe { pmpi!(host, type_free(&mut part.datatype)) }.ok()?;
            }
        }
        Some(Contents { datatypes: decoded?, ..contents })
    }
}
