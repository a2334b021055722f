//! Every way of copying, against bytes moved one at a time.

use std::ptr;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::layout::Shape;
use super::strip::{Runs, Transfer};
use super::{Block, Element, Layout, PlacedGrid, Stores};

/// A layout, with the offset of each of its bytes worked out the plain way.
type Mapped = (Layout, Vec<isize>);

fn run(len: usize) -> Mapped {
    (Layout::bytes(len), (0..len as isize).collect())
}

fn at((layout, bytes): Mapped, by: isize) -> Mapped {
    (layout.at(by), bytes.iter().map(|byte| byte + by).collect())
}

fn repeat((layout, bytes): Mapped, count: usize, stride: isize) -> Mapped {
    let copies = (0..count as isize).flat_map(|i| bytes.iter().map(move |byte| byte + i * stride));
    (layout.repeat(count, stride), copies.collect())
}

fn concat(parts: Vec<Mapped>) -> Mapped {
    let (layouts, bytes): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
    (Layout::concat(layouts), bytes.concat())
}

/// Any nesting, of few bytes. They may overlap.
fn tangles() -> impl Strategy<Value = Mapped> {
    (0..40usize).prop_map(run).prop_recursive(3, 12, 3, |inner: BoxedStrategy<Mapped>| {
        prop_oneof![
            (inner.clone(), -50..50isize).prop_map(|(item, by)| at(item, by)),
            (inner.clone(), 0..5usize, prop::option::of(-60..60isize)).prop_map(
                |(item, count, stride)| {
                    let stride = stride.unwrap_or(item.1.len() as isize);
                    repeat(item, count, stride)
                }
            ),
            vec(inner, 0..4).prop_map(concat),
        ]
    })
}

/// What programs make: subarrays, columns, and lists of blocks or of vectors. No bytes overlap.
fn arrays() -> impl Strategy<Value = Mapped> {
    let lens = || prop_oneof![1..40usize, (1..40usize).prop_map(|len| 16 * len), 40..700usize];
    let shapes = prop_oneof![(lens(), [1..9usize, 1..40]), (1000..1400usize, [1..9usize, 1..12])];
    let subarrays = (shapes, [0..40isize, 0..40], select(&[1, -1])).prop_map(
        |((len, [rows, planes]), gaps, sign)| {
            let pitch = len as isize + gaps[0];
            let plane = repeat(run(len), rows, sign * pitch);
            repeat(plane, planes, pitch * rows as isize + gaps[1])
        },
    );
    let columns = (1..20usize, 1..90usize, 1..20usize).prop_map(|(len, rows, columns)| {
        repeat(repeat(run(len), rows, (len * columns + 3) as isize), columns, len as isize)
    });
    let lists = vec((lens(), 0..3isize, select(&[1, 1, 1, 3])), 1..20).prop_map(|blocks| {
        let mut end = 0;
        let place = |(len, gap, count): (usize, isize, usize)| {
            let (start, pitch) = (end, len as isize + gap);
            end += pitch * count as isize;
            at(repeat(run(len), count, pitch), start)
        };
        concat(blocks.into_iter().map(place).collect())
    });
    prop_oneof![subarrays, columns, lists]
}

/// Memory that just holds some values of a layout, between margins.
struct Buffer {
    memory: Vec<u8>,
    base: isize,
    count: usize,
    element: Element,
    /// Where in `memory` each byte of the block is.
    places: Vec<usize>,
}

impl Buffer {
    fn new(mapped: Mapped, count: usize, extent: isize, fill: fn(usize) -> u8) -> Self {
        const MARGIN: isize = 80;
        let element = Element::new(mapped.0.clone(), extent);
        let offsets = repeat(mapped, count, extent).1;
        let base = MARGIN - offsets.iter().min().unwrap_or(&0);
        let len = base + offsets.iter().max().unwrap_or(&0) + MARGIN;
        let places = offsets.iter().map(|offset| (base + offset) as usize).collect();
        Self { memory: (0..len as usize).map(fill).collect(), base, count, element, places }
    }

    fn block(&mut self) -> Block {
        Block::of(self.memory.as_mut_ptr().wrapping_offset(self.base), self.count, &self.element)
    }

    /// The block as a peer would see it, whose span must be exact.
    fn grid(&mut self) -> Option<PlacedGrid> {
        // SAFETY: the element is alive.
        let (start, grid) = unsafe { self.block().as_grid() }?;
        let (low, high) = (*self.places.iter().min()?, *self.places.iter().max()?);
        assert_eq!(start.addr(), self.memory.as_ptr().addr() + low);
        assert_eq!(grid.span(self.places.len()), Some(high + 1 - low));
        assert_eq!(grid.span(self.places.len() + 1), None);
        Some(grid.at(start))
    }
}

/// Never 0, and with no short period.
fn pattern(index: usize) -> u8 {
    ((index + index / 251) % 251) as u8 + 1
}

fn stores() -> impl Strategy<Value = Stores> {
    select(&[Stores::Cached, Stores::Streaming])
}

/// Packs a range of `from`, and checks it in `to` both unpacked and copied straight.
fn check_copies(mut from: Buffer, mut to: Buffer, cuts: [Index; 2], stores: Stores) {
    let [a, b] = cuts.map(|cut| cut.index(from.places.len().min(to.places.len()) + 1));
    let range = a.min(b)..a.max(b);
    let bytes: Vec<_> = from.places[range.clone()].iter().map(|&at| from.memory[at]).collect();
    let mut expected = to.memory.clone();
    to.places[range.clone()].iter().zip(&bytes).for_each(|(&at, &byte)| expected[at] = byte);

    let mut packed = vec![0; range.len() + 1];
    // SAFETY: each buffer holds its block, and the range lies within both.
    unsafe {
        from.block().pack(range.clone(), packed.as_mut_ptr(), stores);
        assert!(packed.pop() == Some(0) && packed == bytes, "packed wrongly");
        to.block().unpack(range.clone(), packed.as_ptr(), stores);
        assert!(to.memory == expected, "unpacked wrongly");
        to.memory.fill(0);
        from.block().copy_to(&to.block(), range.clone(), stores);
        assert!(to.memory == expected, "copied wrongly");
        if let Some(grid) = from.grid() {
            to.memory.fill(0);
            to.block().copy_from_grid(&grid, range.clone(), stores);
            assert!(to.memory == expected, "copied wrongly from a grid");
        }
        if let Some(grid) = to.grid() {
            to.memory.fill(0);
            from.block().copy_to_grid(&grid, range, stores);
            assert!(to.memory == expected, "copied wrongly to a grid");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_range_moves_exactly_its_bytes(
        mapped in tangles(),
        count in 0..40usize,
        extent in -80..200isize,
        cuts in any::<[Index; 2]>(),
        stores in stores(),
    ) {
        let from = Buffer::new(mapped.clone(), count, extent, pattern);
        check_copies(from, Buffer::new(mapped, count, extent, |_| 0), cuts, stores);
    }

    #[test]
    fn different_layouts_meet(
        (from, to) in (arrays(), arrays()),
        cuts in any::<[Index; 2]>(),
        stores in stores(),
    ) {
        let buffer = |mapped: Mapped, fill| {
            let span = mapped.1.iter().max().unwrap() - mapped.1.iter().min().unwrap() + 1;
            let count = 20_000usize.div_ceil(mapped.1.len());
            Buffer::new(mapped, count, span, fill)
        };
        check_copies(buffer(from, pattern), buffer(to, |_| 0), cuts, stores);
    }

    #[test]
    fn every_loop_takes_any_length_and_alignment(
        stores in stores(),
        len in prop_oneof![0..140usize, 140..600usize, 1900..2300usize, 4000..4300usize],
        count in 0..12usize,
        starts in [0..70usize, 0..70],
        gaps in [0..70usize, 0..3],
        unit in select(&[1, 16, 64]),
    ) {
        let (len, starts) = (len / unit * unit, starts.map(|start| start / unit * unit));
        let gaps = gaps.map(|gap| if unit == 64 { gap % 2 * unit } else { gap });
        let room = 140 + count * (len + 70);
        let mut source: Vec<u8> = (0..room).map(pattern).collect();
        let mut expected = vec![0; room];
        for index in 0..count {
            let [from, to] = [0, 1].map(|side| starts[side] + index * (len + gaps[side]));
            expected[to..to + len].copy_from_slice(&source[from..from + len]);
        }
        for is_portable in [false, true] {
            let mut copy = vec![0; room];
            let runs = |memory: &mut [u8], side: usize| Runs {
                start: memory[starts[side]..].as_mut_ptr(),
                stride: (len + gaps[side]) as isize,
            };
            let transfer = Transfer { from: runs(&mut source, 0), to: runs(&mut copy, 1), len, count };
            // SAFETY: every run was just indexed.
            unsafe { if is_portable { transfer.perform_portably() } else { transfer.perform(stores) } };
            stores.fence();
            prop_assert!(copy == expected);
        }
    }

    #[test]
    fn long_copies_take_any_alignment(
        stores in stores(),
        (from, to) in (0..70usize, 0..70usize),
        lines_match in any::<bool>(),
        len in prop_oneof![2000..2300usize, 32_700..32_900usize],
    ) {
        let source: Vec<u8> = (0..len + 140).map(pattern).collect();
        let (mut copy, mut expected) = (vec![0; len + 140], vec![0; len + 140]);
        let matching = source[from..].as_ptr().addr().wrapping_sub(copy.as_ptr().addr()) % 64;
        let to = if lines_match { matching } else { to };
        expected[to..to + len].copy_from_slice(&source[from..from + len]);
        // SAFETY: both ranges were just indexed.
        unsafe { stores.copy(source[from..].as_ptr(), copy[to..].as_mut_ptr(), len) };
        prop_assert!(copy == expected);
    }
}

#[test]
fn evenly_spaced_blocks_are_not_listed() {
    let blocks = |len: fn(isize) -> usize| {
        Layout::concat((0..1000).map(|index| Layout::bytes(len(index)).at(5 + 24 * index))).shape
    };
    assert!(matches!(blocks(|_| 8), Shape::Repeat { count: 1000, stride: 24, .. }));
    assert!(matches!(blocks(|index| 8 + index as usize / 999), Shape::List(_)));
}

#[test]
fn a_subarray_of_whole_rows_is_contiguous() {
    let rows = Layout::bytes(8).repeat(16, 8).repeat(4, 128).at(256);
    let block = Block::of(ptr::null_mut(), 1, &Element::new(rows, 4096));
    assert_eq!((block.as_contiguous().map(<*mut u8>::addr), block.len()), (Some(256), 512));
}

#[test]
fn a_permutation_is_not_contiguous() {
    let swapped = Layout::concat([Layout::bytes(4).at(4), Layout::bytes(4)]);
    assert_eq!(swapped.runs(), [(4, 4), (0, 4)]);
    assert!(Block::of(ptr::null_mut(), 1, &Element::new(swapped, 8)).as_contiguous().is_none());
}

#[test]
fn a_grid_has_long_runs_on_few_ascending_axes() {
    let is_grid = |run: usize, strides: &[isize]| {
        let layout = strides.iter().fold(Layout::bytes(run), |item, &by| item.repeat(2, by));
        // SAFETY: the element outlives the expression.
        unsafe { Block::of(ptr::null_mut(), 1, &Element::new(layout, 0)).as_grid() }.is_some()
    };
    assert!(is_grid(1024, &[2000]) && is_grid(1024, &[2000, 5000, 20_000]));
    assert!(!is_grid(1023, &[2000]) && !is_grid(1024, &[-2000]));
    assert!(!is_grid(1024, &[2000, 5000, 20_000, 50_000]));
}
