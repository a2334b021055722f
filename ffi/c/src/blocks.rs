//! Checks a call's counts and offsets, and turns them into addresses.

use std::ffi::c_void;
use std::ops::Range;
use std::{ptr, slice};

use sidestep::Result;
use sidestep::raw::{self, Block, CollArgs, Form, Placement};

use crate::alltoall::{SIDESTEP_IN_PLACE, sidestep_alltoall_args_t};
use crate::status::invalid;

/// The addresses of one call's blocks, by peer. An empty block is `0..0`.
#[derive(Default)]
pub(crate) struct Blocks {
    pub send: Vec<Range<usize>>,
    pub recv: Vec<Range<usize>>,
    is_in_place: bool,
    has_counts: bool,
    lists: (Vec<Block>, Vec<Block>),
    sorted: Vec<Range<usize>>,
}

/// One buffer, as the arguments give it.
struct Side {
    name: &'static str,
    base: *const c_void,
    counts: *const usize,
    offsets: *const usize,
}

impl Blocks {
    /// # Safety
    /// Each array in `args` is null or has `size` entries.
    #[inline]
    pub(crate) unsafe fn read(
        &mut self,
        args: &sidestep_alltoall_args_t,
        size: usize,
    ) -> Result<()> {
        let (counts, offsets) = (args.send_counts, args.send_offsets);
        let send = Side { name: "send", base: args.send, counts, offsets };
        let (counts, offsets) = (args.recv_counts, args.recv_offsets);
        let recv = Side { name: "recv", base: args.recv, counts, offsets };
        self.is_in_place = args.flags & SIDESTEP_IN_PLACE != 0;
        self.has_counts = !recv.counts.is_null();
        if args.element_size == 0 {
            return invalid("`element_size` is 0");
        } else if self.is_in_place && !send.repeats(&recv) {
            return invalid("in place, each `send` field is null or equal to its `recv` field");
        } else if !self.is_in_place && send.counts.is_null() != recv.counts.is_null() {
            return invalid("`send_counts` and `recv_counts` are both given, or neither");
        } else if args.count != 0 && !recv.counts.is_null() {
            return invalid("`count` is not 0, though `recv_counts` is given");
        }
        // SAFETY: the caller's promise.
        unsafe {
            recv.place(args, size, &mut self.recv)?;
            if self.is_in_place { &recv } else { &send }.place(args, size, &mut self.send)?;
        }
        self.check_overlap(!recv.offsets.is_null())
    }

    #[inline]
    pub(crate) fn placement(&self) -> Placement {
        if self.is_in_place { Placement::InPlace } else { Placement::Separate }
    }

    #[inline]
    pub(crate) fn form(&self) -> Form {
        if self.has_counts { Form::Listed } else { Form::Even }
    }

    #[inline(always)]
    pub(crate) fn pair(&self, peer: usize) -> (Block, Block) {
        let block = |addresses: &Range<usize>| {
            Block::contiguous(ptr::with_exposed_provenance_mut(addresses.start), addresses.len())
        };
        (block(&self.send[peer]), block(&self.recv[peer]))
    }

    pub(crate) unsafe fn args(&mut self) -> CollArgs<'_> {
        self.lists = (0..self.recv.len()).map(|peer| self.pair(peer)).unzip();
        let [send, recv] = [&self.lists.0, &self.lists.1].map(|list| raw::Blocks::Listed(list));
        // SAFETY: the program lends the blocks, which have been checked against each other.
        unsafe { CollArgs::new(self.form(), self.placement(), send, recv) }
    }

    #[inline]
    fn check_overlap(&mut self, has_offsets: bool) -> Result<()> {
        let may_meet = !self.is_in_place && meet(&hull(&self.send), &hull(&self.recv));
        if !has_offsets && !may_meet {
            return Ok(());
        }
        self.sorted.clear();
        self.sorted.extend(self.recv.iter().filter(|block| !block.is_empty()).cloned());
        self.sorted.sort_unstable_by_key(|block| block.start);
        let rank_of = |block| self.recv.iter().position(|other| other == block).unwrap_or(0);
        if let Some(pair) = self.sorted.windows(2).find(|pair| meet(&pair[0], &pair[1])) {
            let peer = rank_of(&pair[1]);
            return invalid(format!("the block received from rank {peer} overlaps another one"));
        }
        for (to, sent) in self.send.iter().enumerate().filter(|_| may_meet) {
            let first_after = self.sorted.partition_point(|block| block.end <= sent.start);
            if let Some(block) = self.sorted.get(first_after).filter(|block| meet(block, sent)) {
                return invalid(format!(
                    "the block sent to rank {to} overlaps that received from rank {}; to replace \
                     each block, use SIDESTEP_IN_PLACE",
                    rank_of(block)
                ));
            }
        }
        Ok(())
    }
}

impl Side {
    fn repeats(&self, other: &Self) -> bool {
        (self.base.is_null() || self.base == other.base)
            && (self.counts.is_null() || self.counts == other.counts)
            && (self.offsets.is_null() || self.offsets == other.offsets)
    }

    #[inline]
    unsafe fn place(
        &self,
        args: &sidestep_alltoall_args_t,
        size: usize,
        blocks: &mut Vec<Range<usize>>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let [counts, offsets] = [self.counts, self.offsets]
            .map(|array| (!array.is_null()).then(|| unsafe { slice::from_raw_parts(array, size) }));
        blocks.clear();
        let mut next = 0usize;
        for peer in 0..size {
            let count = counts.map_or(args.count, |counts| counts[peer]);
            let offset = offsets.map_or(next, |offsets| offsets[peer]);
            blocks.push(span(self.name, self.base, offset, count, args.element_size)?);
            next = offset.saturating_add(count);
        }
        Ok(())
    }
}

/// The addresses of `count` elements, from element `offset` of `base` on.
#[inline(always)]
pub(crate) fn span(
    name: &str,
    base: *const c_void,
    offset: usize,
    count: usize,
    element_size: usize,
) -> Result<Range<usize>> {
    if count == 0 {
        return Ok(0..0);
    }
    let address = |element: usize| {
        let bytes = element.saturating_mul(element_size);
        base.expose_provenance().checked_add(bytes).filter(|_| bytes <= isize::MAX as usize)
    };
    match address(offset).zip(address(offset.saturating_add(count))) {
        _ if base.is_null() => invalid(format!("`{name}` is null")),
        Some((start, end)) => Ok(start..end),
        None => invalid(format!(
            "in `{name}`, {count} elements from element {offset} on lie beyond any memory"
        )),
    }
}

/// From the first byte of any block to the last.
#[inline]
pub(crate) fn hull(blocks: &[Range<usize>]) -> Range<usize> {
    let filled = blocks.iter().filter(|block| !block.is_empty()).cloned();
    filled.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

#[inline]
fn meet(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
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
            // SAFETY: each array has 3 entries.
            prop_assert_eq!(unsafe { Blocks::default().read(&args, 3) }.is_ok(), is_sound);
        }
    }
}
