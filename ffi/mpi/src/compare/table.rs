//! The two times by form and size, and how they are printed.

use std::fmt::{self, Display};

use sidestep::raw::util::units::{Bytes, Seconds};

use crate::call::Form;

const FORMS: [Form; 3] = [Form::Plain, Form::V, Form::W];
/// Empty blocks, and those up to each power of two.
const SIZES: usize = 65;
const ROWS: usize = FORMS.len() * SIZES;

/// Where each figure is. A row has its calls, Sidestep's nanoseconds and the host's.
const SETUP: usize = 3 * ROWS;
const DIFFERENCES: usize = SETUP + 1;
const LEFT_OUT: usize = DIFFERENCES + 1;

/// Calls of one form, whose longest blocks round up to the same power of two.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Row(usize);

impl Row {
    pub(super) fn new(form: Form, longest: usize) -> Self {
        let size = if longest == 0 { 0 } else { longest.next_power_of_two().ilog2() as usize + 1 };
        Self(form as usize * SIZES + size)
    }

    fn size(self) -> String {
        Bytes((self.0 % SIZES).checked_sub(1).map_or(0, |power| 1 << power)).to_string()
    }
}

/// Why only Sidestep made a call.
#[derive(Clone, Copy)]
pub(super) enum LeftOut {
    NoMemory,
    Aliased,
    Opaque,
    HostFault,
    Gpu,
}

impl LeftOut {
    pub(super) const ALL: [Self; 5] =
        [Self::NoMemory, Self::Aliased, Self::Opaque, Self::HostFault, Self::Gpu];

    fn words(self) -> &'static str {
        match self {
            Self::NoMemory => "no memory for a copy of the receive buffer",
            Self::Aliased => "the same buffer on both sides",
            Self::Opaque => "a datatype that only the host MPI can pack",
            Self::HostFault => "alltoallw on one rank, where Open MPI 4 misplaces blocks",
            Self::Gpu => "GPU buffers",
        }
    }
}

/// Only sums, so that one reduction adds up the ranks' tables.
pub(super) struct Table(pub(super) [i64; LEFT_OUT + LeftOut::ALL.len()]);

impl Table {
    pub(super) const EMPTY: Self = Self([0; LEFT_OUT + LeftOut::ALL.len()]);

    pub(super) fn add(&mut self, Row(row): Row, [sidestep, host]: [i64; 2]) {
        self.0[3 * row..].iter_mut().zip([1, sidestep, host]).for_each(|(sum, more)| *sum += more);
    }

    pub(super) fn add_setup(&mut self, nanos: i64) {
        self.0[SETUP] += nanos;
    }

    /// Returns how many there now are.
    pub(super) fn add_difference(&mut self) -> i64 {
        self.0[DIFFERENCES] += 1;
        self.0[DIFFERENCES]
    }

    pub(super) fn leave_out(&mut self, why: LeftOut) {
        self.0[LEFT_OUT + why as usize] += 1;
    }

    fn rows(&self) -> impl Iterator<Item = (Row, [f64; 3])> {
        let rows = self.0[..SETUP].as_chunks::<3>().0.iter().enumerate();
        rows.filter(|(_, it)| it[0] > 0).map(|(row, sums)| (Row(row), sums.map(|it| it as f64)))
    }

    fn write_times(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "sidestep: both ways compared; mean time of a call on its slowest rank")?;
        writeln!(f, "  call       block up to      calls  Sidestep (us)  host MPI (us)  speed-up")?;
        for (row, [calls, sidestep, host]) in self.rows() {
            let (name, size) = (FORMS[row.0 / SIZES].name(), row.size());
            let [ours, theirs] = [sidestep, host].map(|nanos| nanos / calls / 1e3);
            let ratio = host / sidestep;
            writeln!(f, "  {name:<9}{size:>13}{calls:>11}{ours:>15.2}{theirs:>15.2}{ratio:>10.2}")?;
        }
        let total = |column: usize| self.rows().map(|(_, sums)| sums[column]).sum::<f64>() / 1e9;
        let (sidestep, host, setup) = (total(1), total(2), self.0[SETUP] as f64 / 1e9);
        let [ours, theirs, once] = [sidestep, host, setup].map(Seconds);
        writeln!(
            f,
            "  In all: Sidestep {ours}, host MPI {theirs}, speed-up {:.2}",
            host / sidestep
        )?;
        writeln!(
            f,
            "  With Sidestep's set-up of {once}: speed-up {:.2}",
            host / (sidestep + setup)
        )?;
        match self.0[DIFFERENCES] {
            0 => write!(f, "  The bytes agreed in every call"),
            n => write!(f, "  RESULTS DIFFER in {n} of the blocks; the program got Sidestep's"),
        }
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rows().next() {
            Some(_) => self.write_times(f)?,
            None => write!(f, "sidestep: no call was compared")?,
        }
        let mut left_out = LeftOut::ALL.iter().zip(&self.0[LEFT_OUT..]).filter(|(_, n)| **n > 0);
        left_out.try_for_each(|(why, n)| write!(f, "\n  Calls left out for {}: {n}", why.words()))
    }
}
