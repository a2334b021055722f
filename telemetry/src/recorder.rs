//! Follows one call at a time: a proxy operation for each block, and a step for each segment.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::communicator::{Communicator, Sinks, Ticket};
use crate::event::{Collective, Function, Mark, Operation, Segment, Shape, Side, Time, Transfer};
use crate::host::{ProxyOp, channels_for};
use crate::process::is_forked;
use crate::queue::{Batch, Queue};

/// Queueing is an atomic operation, which waits for the call's stores to land. So when only
/// metrics are on, calls that end within this many nanoseconds of it go with a later one.
const BATCHING_NANOSECONDS: u64 = 100_000;

pub struct Recorder {
    sinks: Arc<Sinks>,
    call: Option<(Collective, Option<Time>)>,
    /// Two for each rank: see [`place`].
    blocks: Vec<Block>,
    open_blocks: usize,
    /// Metrics need only the steps that are samples, and no account of the blocks.
    follows_blocks: bool,
    last_step: Time,
    last_offer: Time,
    /// Finished operations that the queue has not taken yet, then the open one's marks.
    batch: Batch,
}

#[derive(Default)]
struct Block {
    bytes: u64,
    /// What has not completed. The block is open while there is any.
    left: u64,
    in_flight: VecDeque<(Segment, Option<Time>)>,
    /// Each with the number of its plugin.
    proxy_ops: Vec<(usize, ProxyOp)>,
}

#[inline]
fn place(peer: usize, side: Side) -> usize {
    2 * peer + side as usize
}

impl Recorder {
    pub fn new(communicator: &Communicator) -> Self {
        let sinks = communicator.0.clone();
        let blocks = std::iter::repeat_with(Block::default).take(2 * sinks.size).collect();
        let follows_blocks =
            !sinks.plugins.is_empty() || sinks.queue.as_ref().is_some_and(Queue::wants_timeline);
        let (last_step, last_offer, batch) = Default::default();
        Self {
            sinks,
            call: None,
            blocks,
            open_blocks: 0,
            follows_blocks,
            last_step,
            last_offer,
            batch,
        }
    }

    /// Opens a call and all its blocks. A plugin may free a call whenever none of them is open,
    /// so none can be added later.
    #[inline]
    pub fn begin(&mut self, ticket: Ticket, transfers: impl Iterator<Item = Transfer>) {
        self.call = Some((ticket.call, self.sinks.time_if(Queue::wants_operations)));
        if !self.follows_blocks {
            return;
        }
        for (index, transfer) in transfers.filter(|transfer| transfer.bytes > 0).enumerate() {
            let block = &mut self.blocks[place(transfer.peer, transfer.side)];
            (block.bytes, block.left) = (transfer.bytes, transfer.bytes);
            for (number, parent) in ticket.parents.iter().enumerate() {
                let op =
                    parent.and_then(|it| self.sinks.plugins[number].open_op(it, index, transfer));
                block.proxy_ops.extend(op.map(|op| (number, op)));
            }
            self.open_blocks += 1;
        }
    }

    /// A segment of one of the open call's blocks starts to move.
    pub fn post(&mut self, peer: usize, side: Side, segment: Segment) {
        let is_sample = side == Side::Send || segment.is_round_trip;
        if !is_sample && !self.follows_blocks {
            return;
        }
        let block = &mut self.blocks[place(peer, side)];
        for (number, op) in &mut block.proxy_ops {
            self.sinks.plugins[*number].post(op, segment);
        }
        let start = self.sinks.time_if(|queue| is_sample || queue.wants_timeline());
        block.in_flight.push_back((segment, start));
        if let Some(at) = start.filter(|_| segment.skips > 0 || segment.is_forced) {
            let Segment { skips, is_forced, .. } = segment;
            self.batch.mark(Mark::Held { peer: peer as u32, skips, is_forced, at });
        }
    }

    /// The block's oldest segment in flight, if there is one, is complete.
    pub fn complete(&mut self, peer: usize, side: Side) {
        let block = &mut self.blocks[place(peer, side)];
        let Some((Segment { bytes, is_round_trip, .. }, start)) = block.in_flight.pop_front()
        else {
            return;
        };
        if let Some(start) = start {
            let (peer, end) = (peer as u32, Time::now());
            self.last_step = end;
            self.batch.mark(Mark::Step { peer, side, is_round_trip, bytes, start, end });
        }
        for (number, op) in &mut block.proxy_ops {
            self.sinks.plugins[*number].complete(op);
        }
        // A call may move more than it knew of when it began.
        let was_open = block.left > 0;
        block.left = block.left.saturating_sub(bytes);
        if was_open && block.left == 0 {
            self.close(peer, side);
        }
    }

    /// Flow control now allows so many bytes in flight.
    pub fn note_budget(&mut self, bytes: u64) {
        if let Some(at) = self.sinks.time_if(|_| self.call.is_some()) {
            self.batch.mark(Mark::Budget { bytes, at });
        }
    }

    /// Ends the open call, if there is one, and whatever it has left open.
    pub fn end(&mut self, has_failed: bool) {
        let Some((call, start)) = self.call else { return };
        for peer in 0..if self.open_blocks > 0 { self.sinks.size } else { 0 } {
            for side in [Side::Send, Side::Recv] {
                if self.blocks[place(peer, side)].left > 0 {
                    self.close(peer, side);
                }
            }
        }
        self.call = None;
        if has_failed {
            self.blocks.iter_mut().for_each(|block| block.in_flight.clear());
        }
        let Some(queue) = &self.sinks.queue else { return };
        let operation = start.map(|start| Operation {
            function: Function::ALLTOALL,
            shape: Shape::Collective {
                sequence: call.sequence,
                algorithm: "unknown",
                protocol: "SIMPLE",
                channels: channels_for(call.transfers),
            },
            bytes: call.bytes,
            start,
            end: Time::now(),
            has_failed,
        });
        self.batch.end_operation(operation);
        if operation.is_some() || self.last_step.since(self.last_offer) > BATCHING_NANOSECONDS {
            self.last_offer = self.last_step;
            queue.offer(&mut self.batch);
        }
    }

    #[inline]
    fn close(&mut self, peer: usize, side: Side) {
        let block = &mut self.blocks[place(peer, side)];
        block.left = 0;
        self.open_blocks -= 1;
        block.proxy_ops.drain(..).for_each(|(_, op)| op.close());
        if let Some(end) = self.sinks.time_if(Queue::wants_timeline)
            && let Some((_, Some(start))) = self.call
        {
            let (peer, bytes) = (peer as u32, block.bytes);
            self.batch.mark(Mark::Transfer { peer, side, bytes, start, end });
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if !is_forked() {
            self.end(true);
            self.sinks.queue.iter().for_each(|queue| queue.hand_over(&mut self.batch));
        }
    }
}
