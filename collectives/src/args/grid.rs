//! A strided block in a few words, so that a peer which has mapped it can copy straight to or from it.

use std::ops::Range;

use super::layout::{Layout, Shape};
use super::spread::Spread;
use super::strip::{Strip, step};
use super::walk::Visitor;

/// Enough for a subarray of four dimensions.
const AXES: usize = 3;
/// Shorter runs lie among bytes that other ranks are working on. Between cores that share no cache,
/// moving them directly takes up to three times as long as staging.
const SHORTEST_RUN: usize = 1024;

/// Equal runs at ascending addresses, repeated along each axis. The first axis varies fastest.
///
/// Any bits are a value. One from a peer is used only if [`span`](Self::span) accepts it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Grid {
    run: usize,
    axes: [Axis; AXES],
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Axis {
    count: usize,
    stride: usize,
}

impl Grid {
    /// The grid of `count` copies of `layout`, if they make one, and the offset of its first byte.
    pub(super) fn of(mut layout: &Layout, count: usize, extent: isize) -> Option<(Self, isize)> {
        let (mut axes, mut offset) = ([Axis { count: 1, stride: 0 }; AXES], 0isize);
        let (mut used, mut repeat) = (0, (count, extent));
        loop {
            if let (count @ 2.., stride) = repeat {
                *axes.get_mut(used)? = Axis { count, stride: stride.try_into().ok()? };
                used += 1;
            }
            offset = offset.wrapping_add(layout.offset);
            match &layout.shape {
                Shape::Run if layout.size >= SHORTEST_RUN => break,
                Shape::Repeat { count, stride, item } => {
                    (repeat, layout) = ((*count, *stride), item)
                }
                _ => return None,
            }
        }
        axes[..used].reverse();
        Some((Self { run: layout.size, axes }, offset))
    }

    /// The distance from its first byte to past its last, if it holds `len` bytes.
    pub(crate) fn span(&self, len: usize) -> Option<usize> {
        let (mut size, mut span) = (self.run, self.run);
        for Axis { count, stride } in self.axes {
            size = size.checked_mul(count)?;
            span = span.checked_add(stride.checked_mul(count.checked_sub(1)?)?)?;
        }
        (size == len && len > 0).then_some(span)
    }

    /// The grid whose first byte is at `start`.
    pub(crate) fn at(self, start: *mut u8) -> PlacedGrid {
        PlacedGrid { grid: self, start: start.expose_provenance() as isize }
    }
}

/// A [`Grid`] in this process's memory.
#[derive(Clone, Copy)]
pub(crate) struct PlacedGrid {
    grid: Grid,
    start: isize,
}

impl Spread for PlacedGrid {
    fn first_strip(&self, range: &Range<usize>) -> Strip {
        let Grid { run, axes } = self.grid;
        let (mut index, head) = (range.start / run, range.start % run);
        let count = (axes[0].count - index % axes[0].count).min(range.len() / run);
        let mut start = self.start;
        for Axis { count, stride } in axes {
            start = step(start, index % count, stride as isize);
            index /= count;
        }
        if head > 0 || count == 0 {
            return Strip::run(start.wrapping_add_unsigned(head), range.len().min(run - head));
        }
        Strip { start, len: run, count, stride: axes[0].stride as isize }
    }

    fn walk(&self, mut range: Range<usize>, visitor: &mut impl Visitor) {
        while !range.is_empty() {
            let strip = self.first_strip(&range);
            range.start += strip.len * strip.count;
            visitor.strip(strip);
        }
    }
}
