//! Tells a plugin of an alltoall as NCCL would of a collective, with its states in its order.

use std::collections::VecDeque;
use std::ptr::null_mut;

use super::plugin::{Event, Opaque};
use super::session::Session;
use crate::abi::{self, DescriptorV5, Handle, kind, state};
use crate::{Collective, Segment, Side, Transfer};

/// NCCL's own bounds, which plugins take as the sizes of arrays that they do not check.
const CHANNELS: usize = 32;
const OPS_PER_CHANNEL: usize = 32;
const OPEN_STEPS: usize = 8;

/// The bits of the mask that ask for each event: its own, and those of its descendants.
const STEP: i32 = kind::PROXY_STEP | kind::NET_PLUGIN;
const OP: i32 = kind::PROXY_OP | STEP;
const COLL: i32 = kind::COLL | kind::KERNEL_CH | OP;
const GROUP: i32 = kind::GROUP | kind::P2P | COLL;
const COLL_API: i32 = kind::COLL_API | COLL;
const GROUP_API: i32 = kind::GROUP_API | GROUP | COLL_API;

/// A collective whose proxy operations the plugin wants.
#[derive(Clone, Copy)]
pub(crate) struct Parent {
    event: Opaque,
    wants_steps: bool,
}

/// An open proxy operation. It is closed before its session is dropped.
pub(crate) struct ProxyOp {
    event: Event,
    side: Side,
    wants_steps: bool,
    started_steps: i32,
    /// The segments in flight. Those past [`OPEN_STEPS`] have no event until an earlier one ends.
    steps: VecDeque<(Segment, Event)>,
}

impl ProxyOp {
    pub(crate) fn close(self) {
        self.steps.into_iter().for_each(|(_, step)| step.stop());
        self.event.stop();
    }
}

/// The channels that hold so many proxy operations.
pub(crate) fn channels_for(transfers: usize) -> u8 {
    transfers.div_ceil(OPS_PER_CHANNEL).clamp(1, CHANNELS) as u8
}

impl Session {
    pub(crate) fn enqueue(&self, call: &Collective) -> Option<Parent> {
        let (plugin, mask) = (self.plugin, self.plugin.mask());
        let api_mask = if plugin.has_api_events() { mask } else { 0 };
        let (func, datatype) = (c"AlltoAll".as_ptr(), c"ncclInt8".as_ptr());
        // SAFETY: the strings are static, the parents are those that NCCL gives, and all stop here.
        unsafe {
            let group_api = self.start(api_mask & GROUP_API, kind::GROUP_API, null_mut(), |it| {
                it.group_api.group_depth = 1;
            });
            group_api.record(state::GROUP_START_API_STOP, 0);
            let coll_api =
                self.start(api_mask & COLL_API, kind::COLL_API, group_api.handle(), |it| {
                    (it.coll_api.func, it.coll_api.datatype) = (func, datatype);
                    (it.coll_api.count, it.coll_api.stream) = (call.bytes, call.stream);
                });
            let api_parent = coll_api.handle();
            coll_api.stop();
            group_api.record(state::GROUP_END_API_START, 0);

            let group = self.start(mask & GROUP, kind::GROUP, null_mut(), |_| {});
            let parent = if plugin.has_api_events() { api_parent } else { group.handle() };
            let coll = self.start(mask & COLL, kind::COLL, parent, |it| {
                it.coll = abi::Coll {
                    seq_number: call.sequence,
                    func,
                    send_buff: call.buffers[0],
                    recv_buff: call.buffers[1],
                    count: call.bytes,
                    root: 0,
                    datatype,
                    n_channels: channels_for(call.transfers),
                    n_warps: 0,
                    algo: c"Unknown".as_ptr(),
                    proto: c"SIMPLE".as_ptr(),
                    parent_group: group.handle(),
                };
            });
            let parent = Parent { event: Opaque(coll.handle()), wants_steps: mask & STEP != 0 };
            [coll, group, group_api].into_iter().for_each(Event::stop);
            (mask & OP != 0).then_some(parent)
        }
    }

    /// Starts the collective's proxy operation number `index`, if plugins have room for it.
    pub(crate) fn open_op(&self, parent: Parent, index: usize, block: Transfer) -> Option<ProxyOp> {
        let channel = Some(index / OPS_PER_CHANNEL).filter(|&channel| channel < CHANNELS)?;
        let chunk = block.segment.min(block.bytes).clamp(1, i32::MAX as u64);
        // SAFETY: a stopped collective is still a parent.
        let event = unsafe {
            self.start(OP, kind::PROXY_OP, parent.event.0, |it| {
                it.proxy_op = abi::ProxyOp {
                    pid: self.process,
                    channel_id: channel as u8,
                    peer: block.peer as i32,
                    n_steps: block.bytes.div_ceil(chunk).try_into().unwrap_or(i32::MAX),
                    chunk_size: chunk as i32,
                    is_send: (block.side == Side::Send).into(),
                };
            })
        };
        let (side, wants_steps) = (block.side, parent.wants_steps);
        Some(ProxyOp { event, side, wants_steps, started_steps: 0, steps: VecDeque::new() })
    }

    pub(crate) fn post(&self, op: &mut ProxyOp, segment: Segment) {
        let has_room = op.steps.len() < OPEN_STEPS;
        let event = if has_room { self.start_step(op, segment) } else { Event::default() };
        op.steps.push_back((segment, event));
    }

    pub(crate) fn complete(&self, op: &mut ProxyOp) {
        let Some((segment, event)) = op.steps.pop_front() else { return };
        if op.side == Side::Recv {
            event.record(state::RECV_FLUSH_WAIT, segment.bytes);
            event.record(state::RECV_GPU_WAIT, segment.bytes);
        }
        event.stop();
        if let Some(&(waiting, _)) = op.steps.get(OPEN_STEPS - 1) {
            op.steps[OPEN_STEPS - 1].1 = self.start_step(op, waiting);
        }
    }

    fn start_step(&self, op: &mut ProxyOp, segment: Segment) -> Event {
        let (step, parent) = (op.started_steps, op.event.handle());
        op.started_steps = step.saturating_add(1);
        if step == 0 {
            op.event.record(state::IN_PROGRESS, 0);
        }
        // SAFETY: the parent is an open proxy operation, which stops its steps before itself.
        let event = unsafe {
            self.start(op.wants_steps.into(), kind::PROXY_STEP, parent, |it| it.proxy_step = step)
        };
        if op.side == Side::Send {
            event.record(state::SEND_GPU_WAIT, segment.bytes);
            for _ in 0..=segment.skips {
                event.record(state::SEND_PEER_WAIT, segment.bytes);
            }
            event.record(state::SEND_WAIT, segment.bytes);
        } else {
            event.record(state::RECV_WAIT, segment.bytes);
        }
        event
    }

    /// Starts an event, unless `asked` is 0.
    ///
    /// # Safety
    /// `parent` is null or fits the event, and so does the payload. The session outlives the event.
    unsafe fn start(
        &self,
        asked: i32,
        kind: i32,
        parent: Handle,
        fill: impl FnOnce(&mut abi::Payload<Handle>),
    ) -> Event {
        if asked == 0 {
            return Event::default();
        }
        // SAFETY: every field is a number or a pointer.
        let mut descriptor: DescriptorV5 = unsafe { std::mem::zeroed() };
        (descriptor.kind, descriptor.parent, descriptor.rank) = (kind as u64, parent, self.rank);
        fill(&mut descriptor.payload);
        // SAFETY: the context is open while the session lives, and `fill` has completed the descriptor.
        unsafe { self.plugin.start(self.context.0, descriptor) }
    }
}
