//! Which bytes make up a value, and in which order.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use super::strip::step;

/// An ordered set of bytes relative to a base address.
///
/// It takes the room of its description, not of its runs, and any range of it can be reached
/// without walking what comes before.
#[derive(Clone, Debug)]
pub struct Layout {
    pub(super) offset: isize,
    pub(super) size: usize,
    pub(super) shape: Shape,
}

#[derive(Clone, Debug)]
pub(super) enum Shape {
    Run,
    Repeat {
        count: usize,
        stride: isize,
        item: Arc<Layout>,
    },
    /// Runs, by their offsets. An indexed type may have millions.
    List(Arc<[Part<isize>]>),
    Sequence(Arc<[Part<Layout>]>),
}

#[derive(Debug)]
pub(super) struct Part<T> {
    /// The bytes in this part and those before it.
    pub end: usize,
    pub what: T,
}

impl<T> Part<T> {
    /// The index of the part that holds `position`, and the position of its first byte.
    pub(super) fn find(parts: &[Self], position: usize) -> (usize, usize) {
        if position == 0 {
            return (0, 0);
        }
        let index = parts.partition_point(|part| part.end <= position);
        (index, index.checked_sub(1).map_or(0, |before| parts[before].end))
    }
}

impl Layout {
    /// `len` adjacent bytes at the base.
    pub fn bytes(len: usize) -> Self {
        Self { offset: 0, size: len, shape: Shape::Run }
    }

    /// The same bytes, `offset` further on.
    pub fn at(mut self, offset: isize) -> Self {
        self.offset = self.offset.wrapping_add(offset);
        self
    }

    /// `count` copies, each `stride` bytes after the one before.
    pub fn repeat(self, count: usize, stride: isize) -> Self {
        let (offset, size) = (self.offset, self.size.saturating_mul(count));
        let shape = match self.shape {
            _ if size == 0 => Shape::Run,
            shape if count == 1 => shape,
            Shape::Run if stride == self.size as isize => Shape::Run,
            Shape::Repeat { count: inner, stride: pitch, item }
                if stride == step(0, inner, pitch) =>
            {
                Shape::Repeat { count: count.saturating_mul(inner), stride: pitch, item }
            }
            _ => Shape::Repeat { count, stride, item: Arc::new(Self { offset: 0, ..self }) },
        };
        Self { offset, size, shape }
    }

    /// The bytes of each part in turn.
    pub fn concat(layouts: impl IntoIterator<Item = Self>) -> Self {
        let (mut parts, mut runs) = (Vec::<Part<Self>>::new(), RunList::default());
        let mut append = |what: Self| {
            let end = parts.last().map_or(0, |last| last.end).saturating_add(what.size);
            parts.extend((what.size > 0).then_some(Part { end, what }));
        };
        for layout in layouts.into_iter().filter(|layout| layout.size > 0) {
            match layout.run_offset() {
                Some(offset) => runs.push(offset, layout.size),
                None => [take(&mut runs).into_layout(), layout].into_iter().for_each(&mut append),
            }
        }
        append(runs.into_layout());
        match parts[..] {
            [_, .., Part { end: size, .. }] => {
                Self { offset: 0, size, shape: Shape::Sequence(parts.into()) }
            }
            _ => parts.pop().map_or(Self::bytes(0), |only| only.what),
        }
    }

    /// How many bytes it holds.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The offsets from its lowest byte to past its highest.
    pub fn bounds(&self) -> Range<isize> {
        let hull = |a: Range<isize>, b: Range<isize>| a.start.min(b.start)..a.end.max(b.end);
        let moved = |it: Range<isize>, by| it.start.wrapping_add(by)..it.end.wrapping_add(by);
        let own = match &self.shape {
            Shape::Run => Some(0..self.size as isize),
            Shape::Repeat { count, stride, item } => {
                let first = item.bounds();
                Some(hull(first.clone(), moved(first, step(0, count - 1, *stride))))
            }
            Shape::List(runs) => {
                let starts = std::iter::once(0).chain(runs.iter().map(|run| run.end));
                let lens = runs.iter().zip(starts).map(|(run, start)| (run.end - start) as isize);
                runs.iter().zip(lens).map(|(run, len)| moved(0..len, run.what)).reduce(hull)
            }
            Shape::Sequence(parts) => parts.iter().map(|part| part.what.bounds()).reduce(hull),
        };
        moved(own.unwrap_or(0..0), self.offset)
    }

    /// Where the bytes start, if they are one ascending run.
    #[inline]
    pub(super) fn run_offset(&self) -> Option<isize> {
        matches!(self.shape, Shape::Run).then_some(self.offset)
    }
}

/// Runs that follow each other in a layout that is being made.
#[derive(Default)]
struct RunList {
    runs: Vec<Part<isize>>,
    /// The offset just past the last run.
    frontier: isize,
}

impl RunList {
    fn push(&mut self, offset: isize, len: usize) {
        let end = self.runs.last().map_or(0, |last| last.end).saturating_add(len);
        match self.runs.last_mut() {
            Some(last) if offset == self.frontier => last.end = end,
            _ => self.runs.push(Part { end, what: offset }),
        }
        self.frontier = offset.wrapping_add_unsigned(len);
    }

    /// Programs often list the blocks of what is really a vector.
    fn into_layout(self) -> Layout {
        let (len, offset, size, stride) = match &self.runs[..] {
            [] => return Layout::bytes(0),
            [only] => return Layout::bytes(only.end).at(only.what),
            all @ [first, second, ..] => (
                first.end,
                first.what,
                all[all.len() - 1].end,
                second.what.wrapping_sub(first.what),
            ),
        };
        let is_regular = self.runs.windows(2).all(|pair| {
            pair[1].end - pair[0].end == len && pair[1].what.wrapping_sub(pair[0].what) == stride
        });
        if is_regular {
            return Layout::bytes(len).repeat(self.runs.len(), stride).at(offset);
        }
        Layout { offset: 0, size, shape: Shape::List(self.runs.into()) }
    }
}
