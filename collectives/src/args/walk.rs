//! Going through a layout, a strip at a time.

use std::ops::Range;

use super::layout::{Layout, Part, Shape};
use super::strip::{Strip, step};

/// `count` whole copies of an item that is more than one run.
#[derive(Clone, Copy)]
pub(super) struct Copies<'a> {
    pub item: &'a Layout,
    pub start: isize,
    pub count: usize,
    pub stride: isize,
}

impl Copies<'_> {
    pub(super) fn walk(self, visitor: &mut impl Visitor) {
        for index in 0..self.count {
            self.item.walk(step(self.start, index, self.stride), 0..self.item.size, visitor);
        }
    }
}

/// What is shown a layout's bytes, in order.
pub(super) trait Visitor: Sized {
    fn strip(&mut self, strip: Strip);

    fn copies(&mut self, copies: Copies<'_>) {
        copies.walk(self);
    }
}

impl<F: FnMut(Strip)> Visitor for F {
    #[inline(always)]
    fn strip(&mut self, strip: Strip) {
        self(strip);
    }
}

impl Layout {
    /// The offset and length of each longest run of adjacent bytes, in order.
    pub fn runs(&self) -> Vec<(isize, usize)> {
        let mut runs: Vec<(isize, usize)> = Vec::new();
        self.walk(0, 0..self.size, &mut |strip: Strip| {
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

    /// Visits the bytes at positions `range`.
    pub(super) fn walk(&self, base: isize, range: Range<usize>, visitor: &mut impl Visitor) {
        if range.is_empty() {
            return;
        }
        let base = base.wrapping_add(self.offset);
        match &self.shape {
            Shape::Run => {
                visitor.strip(Strip::run(base.wrapping_add_unsigned(range.start), range.len()));
            }
            Shape::Repeat { stride, item, .. } => item.walk_repeated(base, *stride, range, visitor),
            Shape::List(runs) => {
                for (&offset, within) in parts_in(runs, range) {
                    let start = base.wrapping_add(offset).wrapping_add_unsigned(within.start);
                    visitor.strip(Strip::run(start, within.end - within.start));
                }
            }
            Shape::Sequence(parts) => {
                parts_in(parts, range).for_each(|(part, within)| part.walk(base, within, visitor));
            }
        }
    }

    /// Visits positions `range` of an endless row of copies, `stride` apart. Neither is empty.
    pub(super) fn walk_repeated(
        &self,
        base: isize,
        stride: isize,
        range: Range<usize>,
        visitor: &mut impl Visitor,
    ) {
        let place = |index| step(base, index, stride);
        let (mut first, head) = (range.start / self.size, range.start % self.size);
        let (last, tail) = (range.end / self.size, range.end % self.size);
        if first == last {
            return self.walk(place(first), head..tail, visitor);
        }
        if head > 0 {
            self.walk(place(first), head..self.size, visitor);
            first += 1;
        }
        let (start, count) = (place(first), last - first);
        match self.run_offset() {
            _ if count == 0 => {}
            Some(offset) => {
                let start = start.wrapping_add(offset);
                visitor.strip(Strip { start, len: self.size, count, stride });
            }
            None => visitor.copies(Copies { item: self, start, count, stride }),
        }
        self.walk(place(last), 0..tail, visitor);
    }

    /// The first strip of positions `range` of an endless row of copies. Neither is empty.
    pub(super) fn first_strip(&self, base: isize, stride: isize, range: Range<usize>) -> Strip {
        let (index, head) = (range.start / self.size, range.start % self.size);
        let base = step(base, index, stride).wrapping_add(self.offset);
        let len = range.len().min(self.size - head);
        match &self.shape {
            Shape::Run if len == self.size => {
                Strip { start: base, len, count: range.len() / len, stride }
            }
            Shape::Run => Strip::run(base.wrapping_add_unsigned(head), len),
            Shape::Repeat { stride, item, .. } => item.first_strip(base, *stride, head..head + len),
            Shape::List(runs) => {
                let (&offset, within) = first_part(runs, head..head + len);
                let start = base.wrapping_add(offset).wrapping_add_unsigned(within.start);
                Strip::run(start, within.len())
            }
            Shape::Sequence(parts) => {
                let (part, within) = first_part(parts, head..head + len);
                part.first_strip(base, 0, within)
            }
        }
    }
}

/// The parts that `range` touches, each with the positions in it that it touches.
#[inline(always)]
fn parts_in<T>(parts: &[Part<T>], range: Range<usize>) -> impl Iterator<Item = (&T, Range<usize>)> {
    let (first, mut position) = Part::find(parts, range.start);
    parts[first..].iter().map_while(move |part| {
        let start = std::mem::replace(&mut position, part.end);
        (start < range.end).then(|| {
            (&part.what, range.start.saturating_sub(start)..part.end.min(range.end) - start)
        })
    })
}

fn first_part<T>(parts: &[Part<T>], range: Range<usize>) -> (&T, Range<usize>) {
    parts_in(parts, range).next().expect("the range is not empty, and lies within the parts")
}
