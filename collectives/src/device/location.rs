//! Finds out which of a call's blocks are in GPU memory.

use std::ops::Range;

use sidestep_gpu::raw::{Allocation, MemoryKind, Rows, is_started};

use super::chunks::{self, Direction};
use crate::args::{Block, CollArgs};
use crate::{Error, Result};

/// Where a rank's blocks may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The process has not loaded CUDA, and the call does not load it either.
    Host,
    /// The driver is asked about each block.
    HostOrCuda,
}

/// A block of the open call's [`CollArgs`], which keep it alive. It is not used after that call.
#[derive(Clone, Copy)]
pub(super) struct Located {
    block: Block,
    /// If there is one, only the GPU touches the block, and otherwise only the CPU.
    pub allocation: Option<Allocation>,
}

impl Located {
    pub(super) fn block(&self) -> Block {
        self.block
    }

    pub(super) fn len(&self) -> usize {
        self.block.len()
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.block.truncate(len);
    }

    /// Its first byte, if the others follow it.
    pub(super) fn address(&self) -> Option<u64> {
        self.block.as_contiguous().map(|start| start.addr() as u64)
    }

    pub(super) fn is_on_host(&self) -> bool {
        self.allocation.is_none() && self.len() > 0
    }

    /// Appends the copies between its positions `range` and the adjacent bytes at `packed`.
    pub(super) fn rows(
        &self,
        way: Direction,
        range: Range<usize>,
        packed: u64,
        out: &mut Vec<Rows>,
    ) {
        assert!(range.end <= self.len(), "a chunk lies within its block");
        // SAFETY: the open call's elements are alive, and the range was just checked.
        unsafe { chunks::rows(&self.block, way, range, packed, out) }
    }
}

/// What goes to one peer, and what comes from it.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub send: Located,
    pub recv: Located,
}

impl Pair {
    pub(super) const EMPTY: Self = {
        let empty = Located { block: Block::EMPTY, allocation: None };
        Self { send: empty, recv: empty }
    };

    pub(super) fn longest(&self) -> usize {
        self.send.len().max(self.recv.len())
    }

    pub(super) fn has_host_block(&self) -> bool {
        self.send.is_on_host() || self.recv.is_on_host()
    }
}

/// Fills `pairs`, by peer. A block is taken to be wholly where its first byte is.
pub(super) fn locate(
    args: &CollArgs<'_>,
    memory: Memory,
    size: usize,
    pairs: &mut Vec<Pair>,
) -> Result<()> {
    let is_on_stream = args.stream().is_some();
    let has_cuda = is_on_stream || memory == Memory::HostOrCuda && is_started();
    let find = |block: Block, recent: &mut Option<Allocation>| {
        if !has_cuda || block.len() == 0 {
            return Ok(Located { block, allocation: None });
        }
        let (mut address, len) = (0, block.len() as u64);
        // SAFETY: `args` keep the element alive, and the block has a first byte.
        unsafe { block.strips(0..1, |strip| address = strip.start as u64) };
        if !recent.is_some_and(|known| known.holds(address, 1)) {
            *recent = Allocation::around(address)?;
        }
        let problem = match recent.filter(|it| is_on_stream || it.kind != MemoryKind::Host) {
            None if is_on_stream => "is not in memory that CUDA has allocated or pinned",
            // Other kinds may be several mappings side by side.
            Some(allocation @ Allocation { kind: MemoryKind::Exportable, .. })
                if block.as_contiguous().is_some() && !allocation.holds(address, len) =>
            {
                "runs past the end of its GPU allocation"
            }
            allocation => return Ok(Located { block, allocation }),
        };
        Err(Error::InvalidArgument(format!("the block of {len} bytes at {address:#x} {problem}")))
    };
    // A side's blocks are mostly in one allocation, so the driver is asked once.
    let (mut sent_from, mut received_in) = (None, None);
    pairs.clear();
    for (send, recv) in (0..size).map(|peer| args.pair(peer)) {
        pairs.push(Pair { send: find(send, &mut sent_from)?, recv: find(recv, &mut received_in)? });
    }
    Ok(())
}
