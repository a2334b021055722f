//! Cuts blocks into chunks, and chunks into the rows that the copy kernel takes. No GPU is needed.

use std::ops::Range;

use sidestep_gpu::raw::Rows;

use crate::args::{Block, Strip};

/// The GPU memory in which a rank receives what peers cannot write to its place.
pub(super) const GPU_STAGING: usize = 128 << 20;
/// The host memory for one direction of one round of the proxy.
pub(super) const PROXY_SLOT: usize = 16 << 20;
/// A long block goes in this many rounds at least, so that the copies overlap the network.
const PROXY_DEPTH: usize = 8;
const LEAST_PROXY_CHUNK: usize = 1 << 20;

/// The room for each block in a round, where a rank has at most `peers` others that write to it.
pub(super) fn staging_chunk(peers: usize) -> usize {
    aligned(GPU_STAGING / (peers + 1))
}

/// The room for each block in a round of the proxy.
pub(super) fn proxy_chunk(ranks: usize, longest: usize) -> usize {
    aligned((PROXY_SLOT / ranks).min((longest / PROXY_DEPTH).max(LEAST_PROXY_CHUNK)))
}

fn aligned(len: usize) -> usize {
    if len < 256 { len } else { len / 256 * 256 }
}

/// The positions of a block that go in `round`.
pub(super) fn chunk_of(len: usize, chunk: usize, round: usize) -> Range<usize> {
    let at = |round: usize| round.saturating_mul(chunk).min(len);
    at(round)..at(round + 1)
}

/// Which way bytes go between a block and their packed form.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Pack,
    Unpack,
}

/// Appends the copies between the block's positions `range` and the adjacent bytes at `packed`.
///
/// # Safety
/// The block's element is alive, and `range` lies within the block.
pub(super) unsafe fn rows(
    block: &Block,
    way: Direction,
    range: Range<usize>,
    packed: u64,
    out: &mut Vec<Rows>,
) {
    let mut push = |rows @ Rows { from, to, from_stride, to_stride, .. }| {
        let reversed =
            Rows { from: to, to: from, from_stride: to_stride, to_stride: from_stride, ..rows };
        out.push(if way == Direction::Pack { rows } else { reversed });
    };
    let to = |position: usize| packed + (position - range.start) as u64;
    // SAFETY: the element is alive, and every part lies within `range`.
    let each_strip = |part: Range<usize>, visit: &mut dyn FnMut(Strip, u64)| unsafe {
        let mut position = part.start;
        block.strips(part, |strip| {
            visit(strip, to(position));
            position += strip.len * strip.count;
        });
    };
    // SAFETY: the element is alive.
    let element = unsafe { block.element() }.filter(|element| element.size() > 0);
    let whole = element.map(|it| (it, range.start.div_ceil(it.size())..range.end / it.size()));
    let Some((element, whole)) = whole.filter(|(_, whole)| whole.len() > 1) else {
        return each_strip(range.clone(), &mut |strip, to| push(rows_of(strip, to)));
    };

    let (size, extent, count) = (element.size(), element.extent() as u64, whole.len());
    for edge in [range.start..whole.start * size, whole.end * size..range.end] {
        each_strip(edge, &mut |strip, to| push(rows_of(strip, to)));
    }
    // A strip of the whole elements is a grid, which takes as many copies as its shorter side.
    each_strip(whole.start * size..(whole.start + 1) * size, &mut |strip, to| {
        let first = rows_of(strip, to);
        if strip.count > count {
            for index in 0..count as u64 {
                let from = first.from.wrapping_add(index.wrapping_mul(extent));
                push(Rows { from, to: to + index * size as u64, ..first });
            }
        } else {
            let column =
                Rows { rows: count as u64, from_stride: extent, to_stride: size as u64, ..first };
            for (from, to) in strip.starts().zip((to..).step_by(strip.len)) {
                push(Rows { from: from as u64, to, ..column });
            }
        }
    });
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

    fn copies(block: &Block, way: Direction, range: Range<usize>) -> Vec<Rows> {
        let mut copies = Vec::new();
        // SAFETY: each test's element outlives its block.
        unsafe { rows(block, way, range, PACKED, &mut copies) };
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

                let mut packed = bytes_of(&copies(&block, Direction::Pack, range.clone()));
                packed.sort_by_key(|&(_, to)| to);
                prop_assert_eq!(&packed, &expected);

                let unpacks = copies(&block, Direction::Unpack, range);
                let mut unpacked: Vec<_> = bytes_of(&unpacks).iter().map(|&(a, b)| (b, a)).collect();
                unpacked.sort_by_key(|&(_, from)| from);
                prop_assert_eq!(&unpacked, &expected);
            }
        }

        #[test]
        fn every_rank_has_room(ranks in 1..100_000usize, longest in 1..1usize << 40) {
            prop_assert!((1..=PROXY_SLOT / ranks).contains(&proxy_chunk(ranks, longest)));
            prop_assert!((1..=GPU_STAGING / ranks).contains(&staging_chunk(ranks - 1)));
        }
    }

    #[test]
    fn many_structs_take_one_copy_for_each_field() {
        let element = Element::new(Layout::concat([Layout::bytes(4), Layout::bytes(8).at(8)]), 24);
        let block = Block::of(BASE as *mut u8, 1 << 30, &element);
        assert_eq!(copies(&block, Direction::Pack, 0..block.len()).len(), 2);
    }

    #[test]
    fn a_block_above_4_gib_is_one_copy() {
        let block = Block::contiguous(BASE as *mut u8, 5 << 30);
        let copies: Vec<_> = copies(&block, Direction::Pack, 0..5 << 30)
            .iter()
            .map(|it| (it.len, it.rows))
            .collect();
        assert_eq!(copies, [(5 << 30, 1)]);
    }
}
