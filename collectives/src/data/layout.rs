//! Which bytes make up a value, and in which order.

use std::ops::Range;
use std::sync::Arc;

/// An ordered set of bytes relative to a base address.
///
/// It takes the room of its description, not of its runs, and any range of it can be reached
/// without walking what comes before.
#[derive(Clone, Debug)]
pub struct Layout {
    offset: isize,
    size: usize,
    shape: Shape,
}

#[derive(Clone, Debug)]
enum Shape {
    Run,
    Repeat { count: usize, stride: isize, item: Arc<Layout> },
    Sequence(Arc<[Part]>),
}

#[derive(Debug)]
struct Part {
    /// The bytes in the parts before this one.
    position: usize,
    layout: Layout,
}

/// `count` runs of `len` bytes, `stride` apart: what the innermost copy loop works on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strip {
    pub start: isize,
    pub len: usize,
    pub count: usize,
    pub stride: isize,
}

impl Strip {
    pub(super) fn run(start: isize, len: usize) -> Self {
        Self { start, len, count: 1, stride: 0 }
    }

    pub(crate) fn starts(self) -> impl Iterator<Item = isize> {
        (0..self.count).map(move |index| step(self.start, index, self.stride))
    }
}

// Offsets wrap as addresses do: MPI lets a type hold absolute addresses.
fn step(start: isize, index: usize, stride: isize) -> isize {
    start.wrapping_add((index as isize).wrapping_mul(stride))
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
        let mut parts: Vec<Part> = Vec::new();
        let mut size = 0usize;
        for layout in layouts.into_iter().filter(|layout| layout.size > 0) {
            let position = size;
            size = size.saturating_add(layout.size);
            match parts.last_mut() {
                Some(last) if last.layout.adjoins(&layout) => {
                    last.layout.size = size - last.position;
                }
                _ => parts.push(Part { position, layout }),
            }
        }
        if parts.len() > 1 {
            return Self { offset: 0, size, shape: Shape::Sequence(parts.into()) };
        }
        parts.pop().map_or(Self::bytes(0), |only| only.layout)
    }

    /// How many bytes it holds.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The offset and length of each longest run of adjacent bytes, in order.
    pub fn runs(&self) -> Vec<(isize, usize)> {
        let mut runs: Vec<(isize, usize)> = Vec::new();
        self.walk(0, 0..self.size, &mut |strip| {
            for start in strip.starts() {
                match runs.last_mut() {
                    Some((last, len)) if last.wrapping_add_unsigned(*len) == start => {
                        *len += strip.len;
                    }
                    _ => runs.push((start, strip.len)),
                }
            }
        });
        runs
    }

    /// Where the bytes start, if they are one ascending run.
    #[inline]
    pub(super) fn run_offset(&self) -> Option<isize> {
        matches!(self.shape, Shape::Run).then_some(self.offset)
    }

    fn adjoins(&self, next: &Self) -> bool {
        let end = self.run_offset().map(|start| start.wrapping_add_unsigned(self.size));
        end.is_some() && end == next.run_offset()
    }

    /// Visits the bytes at positions `range`, in order.
    fn walk(&self, base: isize, range: Range<usize>, visit: &mut impl FnMut(Strip)) {
        if range.is_empty() {
            return;
        }
        let base = base.wrapping_add(self.offset);
        match &self.shape {
            Shape::Run => visit(Strip::run(base.wrapping_add_unsigned(range.start), range.len())),
            Shape::Repeat { stride, item, .. } => item.walk_repeated(base, *stride, range, visit),
            Shape::Sequence(parts) => {
                let first = parts.partition_point(|part| part.position <= range.start) - 1;
                for part in parts[first..].iter().take_while(|part| part.position < range.end) {
                    let from = range.start.saturating_sub(part.position);
                    let to = part.layout.size.min(range.end - part.position);
                    part.layout.walk(base, from..to, visit);
                }
            }
        }
    }

    /// Visits positions `range` of an endless row of copies, `stride` apart. Neither is empty.
    pub(super) fn walk_repeated(
        &self,
        base: isize,
        stride: isize,
        range: Range<usize>,
        visit: &mut impl FnMut(Strip),
    ) {
        let place = |index| step(base, index, stride);
        let (mut first, head) = (range.start / self.size, range.start % self.size);
        let (last, tail) = (range.end / self.size, range.end % self.size);
        if first == last {
            return self.walk(place(first), head..tail, visit);
        }
        if head > 0 {
            self.walk(place(first), head..self.size, visit);
            first += 1;
        }
        if let Some(offset) = self.run_offset() {
            let start = place(first).wrapping_add(offset);
            visit(Strip { start, len: self.size, count: last - first, stride });
        } else {
            (first..last).for_each(|index| self.walk(place(index), 0..self.size, visit));
        }
        self.walk(place(last), 0..tail, visit);
    }
}
