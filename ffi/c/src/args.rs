//! Checks a call's arguments, and reads them as the blocks of a [`CollArgs`].

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::{ptr, slice};

use sidestep::Result;
use sidestep::raw::{Block, Blocks, CollArgs, Form, Placement, Spans};

use crate::pointers::{Growable, check_flags, span};
use crate::status::invalid;

/// A flag of an alltoall: each block of `recv` is sent, and replaced by the one received.
pub const SIDESTEP_IN_PLACE: u32 = 1;
/// A flag of an alltoall: the buffers are CUDA memory, and the call is enqueued on `stream`.
pub const SIDESTEP_CUDA: u32 = 2;

/// An alltoall, or with counts an alltoallv. Block p of `send` goes to rank p, and block p of `recv`
/// comes from it. No received block may overlap any other block.
///
/// The arrays are in host memory, have an entry for each rank, and are read before the function
/// that is given them returns.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct sidestep_alltoall_args_t {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// May be null in place, or if nothing is sent.
    pub send: *const c_void,
    /// May be null if nothing is received.
    pub recv: *mut c_void,
    /// The bytes in an element, which is the unit of every count and offset. At least 1.
    pub element_size: usize,
    /// The elements in every block. Leave it 0 if counts are given.
    pub count: usize,
    /// The elements in each block of `send`. May be null in place.
    pub send_counts: *const usize,
    /// Where each block of `send` starts. If null, the blocks follow each other in rank order.
    pub send_offsets: *const usize,
    /// The elements in each block of `recv`. Each must be as many bytes as that rank sends.
    pub recv_counts: *const usize,
    /// Where each block of `recv` starts. If null, the blocks follow each other in rank order.
    pub recv_offsets: *const usize,
    /// SIDESTEP_IN_PLACE, SIDESTEP_CUDA, both or 0.
    pub flags: u32,
    /// With SIDESTEP_CUDA: the GPU, as cudaGetDevice() numbers it. A rank uses one in each team.
    pub device: c_int,
    /// With SIDESTEP_CUDA: a cudaStream_t or CUstream. Null is the legacy default stream.
    pub stream: *mut c_void,
}

// SAFETY: numbers and pointers, without gaps.
unsafe impl Growable for sidestep_alltoall_args_t {
    const FIRST_SIZE: usize = 88;
}

/// What a team reuses, so that a warm call allocates nothing.
#[derive(Default)]
pub(crate) struct Reader {
    lists: [Vec<Block>; 2],
    spans: Spans,
}

/// One buffer, as the arguments give it.
#[derive(Clone, Copy)]
struct Side<'a> {
    name: &'static str,
    base: *const c_void,
    counts: Option<&'a [usize]>,
    offsets: Option<&'a [usize]>,
    args: &'a sidestep_alltoall_args_t,
    size: usize,
}

impl Reader {
    /// Also says whether the two buffers interleave.
    ///
    /// # Safety
    /// Each array is null or has `size` entries. The program lends the buffers to every call that
    /// is made with the result.
    #[inline(always)]
    pub(crate) unsafe fn read(
        &mut self,
        args: &sidestep_alltoall_args_t,
        size: usize,
    ) -> Result<(CollArgs<'_>, bool)> {
        args.check_fields()?;
        // SAFETY: it has an entry for each rank.
        let array =
            |it: *const usize| (!it.is_null()).then(|| unsafe { slice::from_raw_parts(it, size) });
        let (counts, offsets) = (array(args.send_counts), array(args.send_offsets));
        let send = Side { name: "send", base: args.send, counts, offsets, args, size };
        let (counts, offsets) = (array(args.recv_counts), array(args.recv_offsets));
        let recv = Side { name: "recv", base: args.recv, counts, offsets, args, size };

        let [send_list, recv_list] = &mut self.lists;
        let (received, recv_span) = recv.blocks(recv_list)?;
        let (placement, (sent, send_span)) = match args.flags & SIDESTEP_IN_PLACE {
            0 => (Placement::Separate, send.blocks(send_list)?),
            _ => (Placement::InPlace, (received, 0..0)),
        };
        let interleave = send_span.start.max(recv_span.start) < send_span.end.min(recv_span.end);
        if (interleave || offsets.is_some())
            && let Some([_, peer]) = self.spans.index(recv.spans())
        {
            return invalid(format!("the block received from rank {peer} overlaps another one"));
        } else if interleave {
            send.check_apart_from(&self.spans)?;
        }
        // On a stream the lengths choose no algorithm.
        let is_even = counts.is_none() && args.flags & SIDESTEP_CUDA == 0;
        let form = if is_even { Form::Even } else { Form::Listed };
        // SAFETY: the blocks lie in the lent buffers, and no received one overlaps another block.
        Ok((unsafe { CollArgs::new(form, placement, sent, received) }, interleave))
    }
}

impl sidestep_alltoall_args_t {
    #[inline(always)]
    fn check_fields(&self) -> Result<()> {
        check_flags(self.flags, SIDESTEP_IN_PLACE | SIDESTEP_CUDA)?;
        let is_in_place = self.flags & SIDESTEP_IN_PLACE != 0;
        let send_repeats_recv = || {
            (self.send.is_null() || self.send == self.recv)
                && (self.send_counts.is_null() || self.send_counts == self.recv_counts)
                && (self.send_offsets.is_null() || self.send_offsets == self.recv_offsets)
        };
        if self.flags & SIDESTEP_CUDA == 0 && (self.device != 0 || !self.stream.is_null()) {
            invalid("`device` and `stream` need the flag SIDESTEP_CUDA")
        } else if self.element_size == 0 {
            invalid("`element_size` is 0")
        } else if is_in_place && !send_repeats_recv() {
            invalid("in place, each `send` field is null or equal to its `recv` field")
        } else if !is_in_place && self.send_counts.is_null() != self.recv_counts.is_null() {
            invalid("`send_counts` and `recv_counts` are both given, or neither")
        } else if self.count != 0 && !self.recv_counts.is_null() {
            invalid("`count` is not 0, though `recv_counts` is given")
        } else {
            Ok(())
        }
    }
}

impl Side<'_> {
    /// Also gives the addresses from the first byte of any block to past the last.
    #[inline(always)]
    fn blocks(self, list: &mut Vec<Block>) -> Result<(Blocks<'_>, Range<usize>)> {
        let Self {
            name, base, args: &sidestep_alltoall_args_t { count, element_size, .. }, ..
        } = self;
        // If this fails, the loop below finds the block to blame.
        if let (None, None) = (self.counts, self.offsets)
            && let Ok(all) = span(name, base, 0, count.saturating_mul(self.size), element_size)
        {
            let start = ptr::with_exposed_provenance_mut(all.start);
            return Ok((Blocks::dense(start, count * element_size), all));
        }
        let (mut low, mut high) = (usize::MAX, 0);
        list.resize(self.size, Block::EMPTY);
        for (block, (offset, count)) in list.iter_mut().zip(self.elements()) {
            let Range { start, end } = span(name, base, offset, count, element_size)?;
            *block = Block::contiguous(ptr::with_exposed_provenance_mut(start), end - start);
            if count > 0 {
                (low, high) = (low.min(start), high.max(end));
            }
        }
        Ok((Blocks::Listed(list), low..high))
    }

    /// Each rank's offset and count.
    #[inline(always)]
    fn elements(self) -> impl Iterator<Item = (usize, usize)> {
        let mut next = 0usize;
        (0..self.size).map(move |peer| {
            let count = self.counts.map_or(self.args.count, |counts| counts[peer]);
            let offset = self.offsets.map_or(next, |offsets| offsets[peer]);
            next = offset.saturating_add(count);
            (offset, count)
        })
    }

    /// Each rank's addresses, once `blocks` has accepted them. An empty block may be anywhere.
    #[inline(always)]
    fn spans(self) -> impl Iterator<Item = Range<usize>> {
        let (base, size) = (self.base.addr(), self.args.element_size);
        let address = move |element: usize| base.wrapping_add(element.wrapping_mul(size));
        self.elements().map(move |(offset, count)| address(offset)..address(offset + count))
    }

    #[inline(never)]
    fn check_apart_from(self, received: &Spans) -> Result<()> {
        match self.spans().enumerate().find_map(|(to, sent)| Some((to, received.find(&sent)?))) {
            None => Ok(()),
            Some((to, from)) => invalid(format!(
                "the block sent to rank {to} overlaps that received from rank {from}; to replace \
                 each block, use SIDESTEP_IN_PLACE"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_call_is_refused_if_and_only_if_a_received_byte_has_another_use(
            counts in any::<[[u8; 3]; 2]>(),
            offsets in any::<[[u8; 3]; 2]>(),
            has_offsets in any::<[bool; 2]>(),
            distance in 0..12usize,
        ) {
            let counts = counts.map(|side| side.map(|count| usize::from(count % 4)));
            let offsets = offsets.map(|side| side.map(|offset| usize::from(offset % 16)));
            let given = |side: usize| if has_offsets[side] { offsets[side].as_ptr() } else { ptr::null() };
            let args = sidestep_alltoall_args_t {
                send: ptr::without_provenance(4096),
                recv: ptr::without_provenance_mut(4096 + 2 * distance),
                element_size: 2,
                send_counts: counts[0].as_ptr(),
                recv_counts: counts[1].as_ptr(),
                send_offsets: given(0),
                recv_offsets: given(1),
                // SAFETY: zeroes are a value of it.
                ..unsafe { std::mem::zeroed() }
            };
            let mut uses = [[0; 40]; 2];
            for (side, peer) in (0..2).flat_map(|side| (0..3).map(move |peer| (side, peer))) {
                let packed = counts[side][..peer].iter().sum();
                let start = side * distance + if has_offsets[side] { offsets[side][peer] } else { packed };
                uses[side][start..][..counts[side][peer]].iter_mut().for_each(|uses| *uses += 1);
            }
            let is_sound = uses[0].iter().zip(uses[1]).all(|(&sent, received)| received + sent.min(1) <= 1);
            // SAFETY: each array has 3 entries, and no call is made.
            prop_assert_eq!(unsafe { Reader::default().read(&args, 3).is_ok() }, is_sound);
        }
    }
}
