//! Random datatypes, flattened, against their type maps written out byte by byte.

use std::ffi::c_int;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sidestep::raw::Layout;

use super::flatten::{Contents, flatten};
use crate::host::abi::{Combiner, Integers};

/// A constructor's argument, by the array that it goes to.
#[derive(Clone, Copy, Debug)]
enum Argument {
    Integer(c_int),
    Count(isize),
    Address(isize),
}
use Argument::{Address, Count, Integer};

#[derive(Clone, Debug)]
struct Type {
    layout: Layout,
    extent: isize,
    /// The offset of each byte, in order.
    map: Vec<isize>,
}

/// A call of a constructor, and the (datatype, displacement) pairs that the standard says it makes.
#[derive(Clone, Debug)]
struct Made {
    combiner: Combiner,
    arguments: Vec<Argument>,
    entries: Vec<(usize, isize)>,
}

fn mpich() -> Integers {
    Integers::new(|_, [_, mpich, _]| mpich)
}

fn contents(arguments: &[Argument], parts: &[Type], large: bool) -> Contents {
    let datatypes = parts.iter().map(|part| (part.layout.clone(), part.extent)).collect();
    let mut contents = Contents { datatypes, ..Contents::default() };
    for &argument in arguments {
        match argument {
            Integer(value) => contents.integers.push(value),
            Count(value) | Address(value) if large => contents.large_counts.push(value as i64),
            Count(value) => contents.integers.push(value as c_int),
            Address(value) => contents.addresses.push(value),
        }
    }
    contents
}

fn block(
    part: usize,
    len: isize,
    at: isize,
    extent: isize,
) -> impl Iterator<Item = (usize, isize)> {
    (0..len).map(move |index| (part, at + index * extent))
}

fn vectors(extent: isize) -> impl Strategy<Value = Made> {
    (0..4isize, 0..4isize, -9..9isize, 0..3).prop_map(move |(count, len, stride, kind)| {
        let (combiner, arguments, len, step) = match kind {
            0 => (Combiner::Contiguous, vec![Count(count)], 1, extent),
            1 => (
                Combiner::Vector,
                vec![Count(count), Count(len), Count(stride)],
                len,
                stride * extent,
            ),
            _ => (Combiner::Hvector, vec![Count(count), Count(len), Address(stride)], len, stride),
        };
        let entries = (0..count).flat_map(|i| block(0, len, i * step, extent)).collect();
        Made { combiner, arguments, entries }
    })
}

fn lists(extents: Vec<isize>) -> impl Strategy<Value = Made> {
    use Combiner::{Hindexed, HindexedBlock, Indexed, IndexedBlock, Struct};
    let combiners =
        prop::sample::select(vec![Indexed, Hindexed, IndexedBlock, HindexedBlock, Struct]);
    (combiners, vec((0..4isize, -20..20isize), extents.len())).prop_map(
        move |(combiner, blocks)| {
            let one_len = matches!(combiner, IndexedBlock | HindexedBlock);
            let in_elements = matches!(combiner, Indexed | IndexedBlock);
            let mut arguments = vec![Count(blocks.len() as isize)];
            let lens = if one_len { &blocks[..1] } else { &blocks };
            arguments.extend(lens.iter().map(|&(len, _)| Count(len)));
            arguments.extend(
                blocks.iter().map(|&(_, at)| if in_elements { Count(at) } else { Address(at) }),
            );
            let entries = blocks.iter().enumerate().flat_map(|(index, &(len, at))| {
                let part = if combiner == Struct { index } else { 0 };
                let len = if one_len { blocks[0].0 } else { len };
                block(part, len, if in_elements { at * extents[0] } else { at }, extents[part])
            });
            Made { combiner, arguments, entries: entries.collect() }
        },
    )
}

/// Walks the whole array in memory order, and keeps each element whose indices are all owned.
fn elements(owned: &[Vec<bool>], order_c: bool, extent: isize) -> Vec<(usize, isize)> {
    let mut axes: Vec<_> = owned.iter().collect();
    if order_c {
        axes.reverse();
    }
    let is_owned = |mut element: usize| {
        axes.iter().all(|axis| {
            let index = element % axis.len();
            element /= axis.len();
            axis[index]
        })
    };
    let total = owned.iter().map(Vec::len).product();
    (0..total).filter(|&element| is_owned(element)).map(|e| (0, e as isize * extent)).collect()
}

fn order(order_c: bool) -> Argument {
    Integer(if order_c { mpich().order_c } else { mpich().order_fortran })
}

fn subarrays(extent: isize) -> impl Strategy<Value = Made> {
    (vec((0..3isize, 1..4isize, 0..3isize), 1..4), any::<bool>()).prop_map(
        move |(axes, order_c)| {
            let mut arguments = vec![Integer(axes.len() as c_int)];
            arguments.extend(axes.iter().map(|(before, len, after)| Count(before + len + after)));
            arguments.extend(axes.iter().map(|axis| Count(axis.1)));
            arguments.extend(axes.iter().map(|axis| Count(axis.0)));
            arguments.push(order(order_c));
            let owned = axes.iter().map(|&(before, len, after)| {
                (0..before + len + after).map(|i| (before..before + len).contains(&i)).collect()
            });
            let entries = elements(&owned.collect::<Vec<_>>(), order_c, extent);
            Made { combiner: Combiner::Subarray, arguments, entries }
        },
    )
}

fn darrays(extent: isize) -> impl Strategy<Value = Made> {
    let axis = (1..8i32, 1..4i32, 0..3i32, 0..3i32, prop::option::of(0..3i32));
    (vec(axis, 1..4), any::<bool>()).prop_map(move |(axes, order_c)| {
        let mpi = mpich();
        let (mut processes, mut process, mut owned) = (1, 0, Vec::new());
        let [mut sizes, mut kinds, mut lens, mut grid] = [const { Vec::new() }; 4];
        for &(size, width, place, kind, extra) in &axes {
            let share = (size + width - 1) / width;
            let (kind, least, extra) = match kind {
                0 => (mpi.distribute_block, share, extra),
                1 => (mpi.distribute_cyclic, 1, extra),
                _ => (mpi.distribute_cyclic + 1, share, None),
            };
            let is_whole = kind > mpi.distribute_cyclic && !order_c;
            let (place, len) = (place % width, least + extra.unwrap_or(0));
            (processes, process) = (processes * width, process * width + place);
            owned.push((0..size).map(|index| is_whole || index / len % width == place).collect());
            sizes.push(Count(size as isize));
            kinds.push(Integer(kind));
            lens.push(Integer(extra.map_or(mpi.distribute_default, |_| len)));
            grid.push(Integer(width));
        }
        let head = [processes, process, axes.len() as c_int].map(Integer).to_vec();
        let arguments = [head, sizes, kinds, lens, grid, vec![order(order_c)]].concat();
        Made { combiner: Combiner::Darray, arguments, entries: elements(&owned, order_c, extent) }
    })
}

fn constructors(parts: &[Type]) -> impl Strategy<Value = Made> + use<> {
    let extent = parts[0].extent;
    let same = |combiner, arguments| Just(Made { combiner, arguments, entries: vec![(0, 0)] });
    prop_oneof![
        1 => same(Combiner::Dup, vec![]),
        1 => same(Combiner::Resized, vec![Address(-8), Address(24)]),
        3 => vectors(extent),
        5 => lists(parts.iter().map(|part| part.extent).collect()),
        3 => subarrays(extent),
        3 => darrays(extent),
    ]
}

/// Any extent may go with any layout, as `MPI_Type_create_resized` allows.
fn types() -> impl Strategy<Value = Type> {
    let basic = (0..5usize).prop_map(|size| Type {
        layout: Layout::bytes(size),
        extent: size as isize,
        map: (0..size as isize).collect(),
    });
    basic.prop_recursive(2, 8, 3, |inner| {
        let made = vec(inner, 1..4).prop_flat_map(|parts| (constructors(&parts), Just(parts)));
        (made, any::<bool>(), prop::option::of(-16..40isize)).prop_map(
            |((made, parts), large, extent)| {
                let contents = contents(&made.arguments, &parts, large);
                let entries = made.entries.iter();
                let map: Vec<_> = entries
                    .flat_map(|&(part, at)| parts[part].map.iter().map(move |byte| at + byte))
                    .collect();
                let layout = flatten(made.combiner, contents, &mpich()).expect("the contents fit");
                Type { layout, extent: extent.unwrap_or(map.len() as isize), map }
            },
        )
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn a_layout_is_its_type_map(datatype in types()) {
        let runs = datatype.layout.runs().into_iter();
        let bytes: Vec<_> = runs.flat_map(|(start, len)| start..start + len as isize).collect();
        if let Some((&low, &high)) = bytes.iter().min().zip(bytes.iter().max()) {
            prop_assert_eq!(datatype.layout.bounds(), low..high + 1);
        }
        prop_assert_eq!(bytes, datatype.map);
    }
}

#[test]
fn a_huge_datatype_stays_small() {
    let byte = Type { layout: Layout::bytes(1), extent: 1, map: vec![0] };
    let contents = contents(&[Count(1 << 40), Count(3), Count(5)], &[byte], true);
    assert_eq!(flatten(Combiner::Vector, contents, &mpich()).unwrap().size(), 3 << 40);
}

#[test]
fn contents_that_do_not_fit_are_refused() {
    let byte = [Type { layout: Layout::bytes(1), extent: 1, map: vec![0] }];
    for arguments in [&[Count(2), Count(1)][..], &[Count(-1), Count(1), Count(1)]] {
        assert!(flatten(Combiner::Vector, contents(arguments, &byte, false), &mpich()).is_none());
    }
}

#[test]
fn an_array_of_unknown_order_is_refused() {
    let byte = [Type { layout: Layout::bytes(1), extent: 1, map: vec![0] }];
    let is_decoded = |order| {
        let arguments = [Integer(1), Count(3), Count(1), Count(1), Integer(order)];
        flatten(Combiner::Subarray, contents(&arguments, &byte, false), &mpich()).is_some()
    };
    assert_eq!([mpich().order_c, mpich().order_fortran, 0].map(is_decoded), [true, true, false]);
}
