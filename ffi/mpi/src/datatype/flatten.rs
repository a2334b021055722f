//! From a constructor's arguments to a layout. Nothing here calls MPI.

use std::ffi::c_int;
use std::vec::IntoIter;

use sidestep::raw::Layout;

use crate::host::abi::{Combiner, Integers};

/// What `MPI_Type_get_contents` gives, with each datatype already a layout and an extent.
#[derive(Clone, Debug, Default)]
pub(super) struct Contents {
    pub(super) integers: Vec<c_int>,
    pub(super) addresses: Vec<isize>,
    pub(super) large_counts: Vec<i64>,
    pub(super) datatypes: Vec<(Layout, isize)>,
}

/// The layout of a derived datatype, or `None` if the contents do not fit the constructor.
pub(super) fn flatten(combiner: Combiner, contents: Contents, mpi: &Integers) -> Option<Layout> {
    let Contents { integers, addresses, large_counts, datatypes } = contents;
    let mut arguments = Arguments {
        integers: integers.into_iter(),
        addresses: addresses.into_iter(),
        large_counts: (!large_counts.is_empty()).then(|| large_counts.into_iter()),
    };
    let (item, extent) = datatypes.first()?.clone();
    let block = |len| item.clone().repeat(len, extent);
    let displacement = |arguments: &mut Arguments| match combiner {
        Combiner::Vector | Combiner::Indexed | Combiner::IndexedBlock => {
            Some(arguments.signed_count()?.wrapping_mul(extent))
        }
        _ => arguments.address(),
    };

    Some(match combiner {
        Combiner::Predefined => return None,
        Combiner::Dup | Combiner::Resized => item,
        Combiner::Contiguous => block(arguments.count()?),
        Combiner::Vector | Combiner::Hvector => {
            let (count, len) = (arguments.count()?, arguments.count()?);
            block(len).repeat(count, displacement(&mut arguments)?)
        }
        Combiner::Indexed | Combiner::Hindexed => {
            let count = arguments.count()?;
            let lens = arguments.several(count, Arguments::count)?;
            let places = arguments.several(count, displacement)?;
            Layout::concat(lens.into_iter().zip(places).map(|(len, at)| block(len).at(at)))
        }
        Combiner::IndexedBlock | Combiner::HindexedBlock => {
            let (count, block) = (arguments.count()?, block(arguments.count()?));
            let places = arguments.several(count, displacement)?;
            Layout::concat(places.into_iter().map(|at| block.clone().at(at)))
        }
        Combiner::Struct => {
            let count = arguments.count()?;
            let lens = arguments.several(count, Arguments::count)?;
            let places = arguments.several(count, Arguments::address)?;
            let members = datatypes.into_iter().zip(lens).zip(places);
            Layout::concat(
                members.map(|(((item, extent), len), at)| item.repeat(len, extent).at(at)),
            )
        }
        Combiner::Subarray => array(subarray(&mut arguments, mpi)?, item, extent),
        Combiner::Darray => array(darray(&mut arguments, mpi)?, item, extent),
    })
}

/// A large-count constructor moves its counts and addresses, in order, to an array of their own.
struct Arguments {
    integers: IntoIter<c_int>,
    addresses: IntoIter<isize>,
    large_counts: Option<IntoIter<i64>>,
}

impl Arguments {
    fn integer(&mut self) -> Option<c_int> {
        self.integers.next()
    }

    fn natural(&mut self) -> Option<usize> {
        self.integer()?.try_into().ok()
    }

    fn signed_count(&mut self) -> Option<isize> {
        match &mut self.large_counts {
            Some(large) => large.next().map(|count| count as isize),
            None => self.integer().map(|count| count as isize),
        }
    }

    fn count(&mut self) -> Option<usize> {
        self.signed_count()?.try_into().ok()
    }

    fn address(&mut self) -> Option<isize> {
        if self.large_counts.is_some() { self.signed_count() } else { self.addresses.next() }
    }

    fn several<T>(&mut self, len: usize, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..len).map(|_| read(self)).collect()
    }
}

/// The indices taken along one axis of `size`: `len` from `first`, and again after each `period`.
struct Axis {
    size: usize,
    first: usize,
    len: usize,
    period: usize,
}

impl Axis {
    fn select(&self, item: Layout, stride: isize) -> Layout {
        let offset = |index: usize| stride.wrapping_mul(index as isize);
        let rest = self.size.saturating_sub(self.first);
        let (periods, last) = (rest / self.period, (rest % self.period).min(self.len));
        let whole = item.clone().repeat(self.len, stride).repeat(periods, offset(self.period));
        let last = item.repeat(last, stride).at(offset(periods * self.period));
        Layout::concat([whole, last]).at(offset(self.first))
    }
}

/// `axes` start with the one that varies fastest.
fn array(axes: Vec<Axis>, mut item: Layout, mut stride: isize) -> Layout {
    for axis in axes {
        item = axis.select(item, stride);
        stride = stride.wrapping_mul(axis.size as isize);
    }
    item
}

fn fastest_first(mut axes: Vec<Axis>, order: c_int, mpi: &Integers) -> Option<Vec<Axis>> {
    if order == mpi.order_c {
        axes.reverse();
    }
    // Under the standard ABI, Open MPI 6 answers with the constants of its own.
    let is_known = order == mpi.order_c || order == mpi.order_fortran;
    (is_known && axes.iter().all(|axis| axis.period > 0)).then_some(axes)
}

fn subarray(arguments: &mut Arguments, mpi: &Integers) -> Option<Vec<Axis>> {
    let rank = arguments.natural()?;
    let sizes = arguments.several(rank, Arguments::count)?;
    let lens = arguments.several(rank, Arguments::count)?;
    let starts = arguments.several(rank, Arguments::count)?;
    let axes = (0..rank).map(|i| Axis {
        size: sizes[i],
        first: starts[i],
        len: lens[i],
        period: sizes[i],
    });
    fastest_first(axes.collect(), arguments.integer()?, mpi)
}

fn darray(arguments: &mut Arguments, mpi: &Integers) -> Option<Vec<Axis>> {
    let (mut processes, process) = (arguments.natural()?, arguments.natural()?);
    let rank = arguments.natural()?;
    let sizes = arguments.several(rank, Arguments::count)?;
    let distributions = arguments.several(rank, Arguments::integer)?;
    let lens = arguments.several(rank, Arguments::integer)?;
    let grid = arguments.several(rank, Arguments::natural)?;

    let (order, mut axes) = (arguments.integer()?, Vec::new());
    for (i, size) in sizes.into_iter().enumerate() {
        // The process grid is in row-major order, whatever the array's order.
        processes = processes.checked_div(grid[i])?;
        let coordinate = process.checked_div(processes)? % grid[i];
        let default_len = match distributions[i] {
            block if block == mpi.distribute_block => size.div_ceil(grid[i]),
            cyclic if cyclic == mpi.distribute_cyclic => 1,
            // Open MPI and MPICH both split an undistributed axis too, but only in C order.
            _ if order == mpi.order_c => {
                let len = size.div_ceil(grid[i]);
                axes.push(Axis { size, first: coordinate * len, len, period: grid[i] * len });
                continue;
            }
            _ => {
                axes.push(Axis { size, first: 0, len: size, period: size });
                continue;
            }
        };
        let given = lens[i] != mpi.distribute_default;
        let len = if given { lens[i].try_into().ok()? } else { default_len };
        axes.push(Axis { size, first: coordinate * len, len, period: grid[i] * len });
    }
    fastest_first(axes, order, mpi)
}
