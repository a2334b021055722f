//! Cuts blocks into chunks, and chunks into the rows that the copy kernel takes. No GPU is needed.

use std::ops::Range;

use sidestep_gpu::raw::Rows;

use crate::args::{Block, Strip};

/// The GPU memory in which a rank receives what cannot land in its place.
pub(super) const STAGING: usize = 128 << 20;
/// The host memory for one direction of one relayed round.
pub(super) const RELAY_SLOT: usize = 16 << 20;
/// A long block goes in this many rounds at least, so that the copies overlap the network.
const RELAY_DEPTH: usize = 8;
const LEAST_RELAY_CHUNK: usize = 1 << 20;

/// The room for each block in a round, where a rank has at most `peers` others that push to it.
pub(super) fn staging_chunk(peers: usize) -> usize {
    aligned(STAGING / (peers + 1))
}

/// The room for each block in a relayed round.
pub(super) fn relay_chunk(ranks: usize, longest: usize) -> usize {
    aligned((RELAY_SLOT / ranks).min((longest / RELAY_DEPTH).max(LEAST_RELAY_CHUNK)))
}

fn aligned(len: usize) -> usize {
    if len < 256 { len } else { len / 256 * 256 }
}

/// The positions of a block that go in `round`.
pub(super) fn chunk_of(len: usize, chunk: usize, round: usize) -> Range<usize> {
    let at = |round: usize| round.saturating_mul(chunk).min(len);
    at(round)..at(round + 1)
}

/// Appends the copies that gather the block's positions `range` to the address `packed`.
///
/// # Safety
/// The block's element is alive, and `range` lies within the block.
pub(super) unsafe fn pack(block: &Block, range: Range<usize>, packed: u64, out: &mut Vec<Rows>) {
    let to = |position: usize| packed + (position - range.start) as u64;
    // SAFETY: the caller's promise, and every part lies within `range`.
    let each_strip = |part: Range<usize>, visit: &mut dyn FnMut(Strip, u64)| unsafe {
        let mut position = part.start;
        block.strips(part, |strip| {
            visit(strip, to(position));
            position += strip.len * strip.count;
        });
    };
    // SAFETY: the caller's promise.
    let element = unsafe { block.element() }.filter(|element| element.size() > 0);
    let whole = element.map(|it| (it, range.start.div_ceil(it.size())..range.end / it.size()));
    let Some((element, whole)) = whole.filter(|(_, whole)| whole.len() > 1) else {
        return each_strip(range.clone(), &mut |strip, to| out.push(rows_of(strip, to)));
    };

    let (size, extent, count) = (element.size(), element.extent() as u64, whole.len());
    for edge in [range.start..whole.start * size, whole.end * size..range.end] {
        each_strip(edge, &mut |strip, to| out.push(rows_of(strip, to)));
    }
    // A strip of the whole elements is a grid, which takes as many copies as its shorter side.
    each_strip(whole.start * size..(whole.start + 1) * size, &mut |strip, to| {
        let first = rows_of(strip, to);
        if strip.count > count {
            out.extend((0..count as u64).map(|index| Rows {
                from: first.from.wrapping_add(index.wrapping_mul(extent)),
                to: to + index * size as u64,
                ..first
            }));
        } else {
            out.extend(strip.starts().zip((to..).step_by(strip.len)).map(|(from, to)| Rows {
                rows: count as u64,
                from_stride: extent,
                to_stride: size as u64,
                ..Rows::run(from as u64, to, first.len)
            }));
        }
    });
}

/// Appends the copies that scatter the bytes at `packed` to the block's positions `range`.
///
/// # Safety
/// As for [`pack`].
pub(super) unsafe fn unpack(block: &Block, range: Range<usize>, packed: u64, out: &mut Vec<Rows>) {
    let first = out.len();
    // SAFETY: the caller's promise.
    unsafe { pack(block, range, packed, out) };
    for rows in &mut out[first..] {
        std::mem::swap(&mut rows.from, &mut rows.to);
        std::mem::swap(&mut rows.from_stride, &mut rows.to_stride);
    }
}

fn rows_of(Strip { start, len, count, stride }: Strip, to: u64) -> Rows {
    let (len, rows) = (len as u64, count as u64);
    Rows { from: start as u64, to, len, rows, from_stride: stride as u64, to_stride: len }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::args::{Element, Layout};

    const BASE: usize = 1 << 40;
    const PACKED: u64 = 1 << 50;

    fn layouts() -> impl Strategy<Value = Layout> {
        (0..20usize).prop_map(Layout::bytes).prop_recursive(3, 12, 3, |inner| {
            prop_oneof![
                (inner.clone(), -50..50isize).prop_map(|(layout, by)| layout.at(by)),
                (inner.clone(), 0..7usize, -60..60isize)
                    .prop_map(|(layout, count, stride)| layout.repeat(count, stride)),
                prop::collection::vec(inner, 0..4).prop_map(Layout::concat),
            ]
        })
    }

    /// The source and target of every byte.
    fn bytes_of(copies: &[Rows]) -> Vec<(u64, u64)> {
        let row = |copy: Rows, row: u64| {
            let from = copy.from.wrapping_add(row.wrapping_mul(copy.from_stride));
            let to = copy.to.wrapping_add(row.wrapping_mul(copy.to_stride));
            (0..copy.len).map(move |byte| (from + byte, to + byte))
        };
        copies.iter().flat_map(|&copy| (0..copy.rows).flat_map(move |at| row(copy, at))).collect()
    }

    fn packs(block: &Block, range: Range<usize>) -> Vec<Rows> {
        let mut copies = Vec::new();
        // SAFETY: each test's element outlives its block.
        unsafe { pack(block, range, PACKED, &mut copies) };
        copies
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..Default::default() })]

        #[test]
        fn every_chunk_moves_exactly_its_bytes(
            layout in layouts(),
            count in 0..6usize,
            extent in -80..200isize,
            chunk in 1..400usize,
        ) {
            let runs = layout.clone().repeat(count, extent).at(BASE as isize).runs();
            let places: Vec<_> =
                runs.iter().flat_map(|&(start, len)| (start as u64..).take(len)).collect();
            let element = Element::new(layout, extent);
            let block = Block::of(BASE as *mut u8, count, &element);
            for round in 0..=block.len().div_ceil(chunk) {
                let range = chunk_of(block.len(), chunk, round);
                let expected: Vec<_> = places[range.clone()].iter().copied().zip(PACKED..).collect();

                let mut packed = bytes_of(&packs(&block, range.clone()));
                packed.sort_by_key(|&(_, to)| to);
                prop_assert_eq!(&packed, &expected);

                let mut copies = Vec::new();
                // SAFETY: the element is alive.
                unsafe { unpack(&block, range, PACKED, &mut copies) };
                let mut unpacked: Vec<_> = bytes_of(&copies).iter().map(|&(a, b)| (b, a)).collect();
                unpacked.sort_by_key(|&(_, from)| from);
                prop_assert_eq!(&unpacked, &expected);
            }
        }

        #[test]
        fn every_rank_has_room(ranks in 1..100_000usize, longest in 1..1usize << 40) {
            prop_assert!((1..=RELAY_SLOT / ranks).contains(&relay_chunk(ranks, longest)));
            prop_assert!((1..=STAGING / ranks).contains(&staging_chunk(ranks - 1)));
        }
    }

    #[test]
    fn many_structs_take_one_copy_for_each_field() {
        let element = Element::new(Layout::concat([Layout::bytes(4), Layout::bytes(8).at(8)]), 24);
        let block = Block::of(BASE as *mut u8, 1 << 30, &element);
        assert_eq!(packs(&block, 0..block.len()).len(), 2);
    }

    #[test]
    fn a_block_above_4_gib_is_one_copy() {
        let block = Block::contiguous(BASE as *mut u8, 5 << 30);
        let copies: Vec<_> = packs(&block, 0..5 << 30).iter().map(|it| (it.len, it.rows)).collect();
        assert_eq!(copies, [(5 << 30, 1)]);
    }
}
