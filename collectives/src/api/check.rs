//! Checks the slices and ranges of a safe call, and describes them as [`CollArgs`].

use std::ops::Range;

use crate::args::{Block, Blocks, CollArgs, Form, Placement, Spans};
use crate::{Error, Result};

/// A buffer of `len` values.
#[derive(Clone, Copy)]
pub(super) struct Slice {
    start: *mut u8,
    len: usize,
    value_size: usize,
}

impl Slice {
    #[inline(always)]
    pub(super) fn new<T>(start: *const T, len: usize) -> Self {
        Self { start: start.cast_mut().cast(), len, value_size: size_of::<T>() }
    }
}

/// A buffer, and each rank's range of it.
pub(super) type Ranges<'a> = (Slice, &'a [Range<usize>]);

/// Keeps its lists between calls, so that a warm call allocates nothing.
pub(super) struct Checker {
    ranks: usize,
    lists: [Vec<Block>; 2],
    spans: Spans,
}

impl Checker {
    pub(super) fn new(ranks: usize) -> Self {
        Self { ranks, lists: Default::default(), spans: Spans::default() }
    }

    /// Cuts each slice into one equal block per rank. Without `send`, the call is in place.
    ///
    /// # Safety
    /// The slices must be the call's own, for as long as [`CollArgs::new`] says.
    #[inline(always)]
    pub(super) unsafe fn even(
        &self,
        send: Option<Slice>,
        recv: Slice,
    ) -> Result<CollArgs<'static>> {
        let (placement, send, recv) = match send {
            Some(send) => (Placement::Separate, self.cut("send", send)?, self.cut("recv", recv)?),
            None => self.cut("data", recv).map(|data| (Placement::InPlace, data, data))?,
        };
        // SAFETY: the blocks lie side by side in the slices.
        Ok(unsafe { CollArgs::new(Form::Even, placement, send, recv) })
    }

    /// Takes each rank's blocks from the ranges. Without `send`, the call is in place.
    ///
    /// # Safety
    /// As for [`even`](Self::even).
    #[inline(always)]
    pub(super) unsafe fn listed(
        &mut self,
        send: Option<Ranges<'_>>,
        recv: Ranges<'_>,
    ) -> Result<CollArgs<'_>> {
        let (ranks, [sent, received]) = (self.ranks, &mut self.lists);
        let name = if send.is_some() { "recv_blocks" } else { "blocks" };
        let send = send.map(|send| list("send_blocks", send, ranks, sent)).transpose()?;
        let (ranges, recv) = (recv.1, list(name, recv, ranks, received)?);
        let is_in_order = ranges.windows(2).all(|pair| pair[0].end <= pair[1].start);
        if !is_in_order && let Some(ranks) = self.spans.index(ranges.iter().cloned()) {
            let [one, other] = ranks.map(|rank| &ranges[rank]);
            return invalid(format!("in `{name}`, {one:?} overlaps {other:?}"));
        }
        let placement = if send.is_some() { Placement::Separate } else { Placement::InPlace };
        // SAFETY: the blocks lie in the slices, and those received are disjoint.
        Ok(unsafe { CollArgs::new(Form::Listed, placement, send.unwrap_or(recv), recv) })
    }

    #[inline(always)]
    fn cut(&self, name: &str, Slice { start, len, value_size }: Slice) -> Result<Blocks<'static>> {
        let ranks = self.ranks;
        if !len.is_multiple_of(ranks) {
            return invalid(format!(
                "`{name}` has {len} values, which {ranks} ranks cannot share equally"
            ));
        }
        Ok(Blocks::dense(start, len / ranks * value_size))
    }
}

#[inline(always)]
fn list<'a>(
    name: &str,
    (Slice { start, len, value_size }, ranges): Ranges<'_>,
    ranks: usize,
    blocks: &'a mut Vec<Block>,
) -> Result<Blocks<'a>> {
    if ranges.len() != ranks {
        return invalid(format!("`{name}` has {} blocks, for {ranks} ranks", ranges.len()));
    }
    blocks.resize(ranks, Block::EMPTY);
    for (rank, (range, block)) in ranges.iter().zip(&mut *blocks).enumerate() {
        if range.start > range.end || range.end > len {
            return invalid(format!(
                "`{name}[{rank}]` is {range:?}, which is not within {len} values"
            ));
        }
        let first = start.wrapping_add(range.start * value_size);
        *block = Block::contiguous(first, range.len() * value_size);
    }
    Ok(Blocks::Listed(blocks))
}

#[cold]
pub(super) fn invalid<T>(problem: String) -> Result<T> {
    Err(Error::InvalidArgument(problem))
}
