//! The memory that one call uses on one rail: staging from the pool, and exports of user buffers.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use sidestep_transport::shm::Heap;
use sidestep_transport::{self as transport, Access, Key, MemoryHandle};

use super::rail::Rail;
use super::ring::{Lane, Lanes};
use crate::Context;
use crate::args::Block;
use crate::engine::Oversubscription;
use crate::memory::{Interface, Region, Registration};
use crate::select::cma::Heat;

/// The staging of one call on one rail. On a network a third of it bounces outgoing segments.
const STAGING: usize = 3 << 20;
/// Under a locked-memory limit, staging shrinks down to this.
const LEAST_STAGING: usize = 4 << 10;
const MOST_BOUNCES: usize = 16;
/// Scarce staging is cut into fewer bounce buffers, down to two, before they get shorter than this.
const SHORT_BOUNCE: usize = 4 << 10;
const LINE: usize = 64;

/// The blocks beyond the eager limit that go one way on a rail.
#[derive(Clone, Copy, Default)]
pub(crate) struct Demand {
    pub blocks: usize,
    longest: usize,
    has_strided: bool,
    /// The bytes in the contiguous blocks, and the addresses from the first to past the last.
    contiguous: usize,
    span: Option<(*mut u8, *mut u8)>,
}

impl Demand {
    pub(crate) fn add(&mut self, block: &Block) {
        self.blocks += 1;
        self.longest = self.longest.max(block.len());
        self.has_strided |= block.as_contiguous().is_none();
        if let Some(start) = block.as_contiguous() {
            let end = start.wrapping_add(block.len());
            let (low, high) = self.span.unwrap_or((start, end));
            self.span = Some((low.min(start), high.max(end)));
            self.contiguous = self.contiguous.saturating_add(block.len());
        }
    }
}

/// An export that covers every contiguous block of a [`Demand`].
struct Cover {
    export: MemoryHandle,
    owner: Owner,
}

/// What ends an export.
enum Owner {
    Call,
    Allocation,
    Registration { _kept: Arc<Registration> },
}

#[derive(Default)]
pub(crate) struct Supplies {
    pub outgoing: Demand,
    pub incoming: Demand,
    /// In place: the peers whose blocks are yet to be received, in the order that all ranks share.
    pub swap_order: VecDeque<usize>,
    pub heat: Heat,
    staging: Option<Region>,
    /// Where the last call's rings ended.
    rings_end: usize,
    free_lanes: Vec<Lane>,
    free_bounces: Vec<usize>,
    bounce_len: usize,
    send_cover: Option<Cover>,
    recv_cover: Option<Cover>,
}

// SAFETY: the pointers only name user memory.
unsafe impl Send for Supplies {}

impl Supplies {
    pub(crate) fn new(ranks_per_core: u32) -> Self {
        Self { heat: Heat::new(ranks_per_core), ..Self::default() }
    }

    #[inline]
    pub(crate) fn is_needed(&self) -> bool {
        self.outgoing.blocks + self.incoming.blocks > 0
    }

    /// Takes a whole staging area, so that no call ever waits for another call's memory. Where a
    /// limit leaves none, blocks go through the [header slots](Lane::in_slot).
    pub(crate) fn stage(&mut self, rail: &Rail, oversubscription: Oversubscription) {
        let interface = &rail.interface;
        let Some(staging) = interface.spare_staging.pop().or_else(|| new_staging(rail).ok()) else {
            return;
        };
        let mut room = staging.len();
        if interface.is_mapped() {
            room = oversubscription.mapped_staging().min(room / 2);
        } else {
            let bounces = (room / 3 / SHORT_BOUNCE).clamp(2, MOST_BOUNCES);
            self.bounce_len = (room / 3 / bounces / LINE) * LINE;
            room -= bounces * self.bounce_len;
            self.free_bounces.extend((0..bounces).map(|index| room + index * self.bounce_len));
        }
        self.staging = Some(staging);

        let Demand { blocks, longest, .. } = self.incoming;
        let lanes = if interface.is_mapped() {
            // An in-place call keeps one lane in reserve.
            let wanted = blocks + self.swap_order.len().min(1);
            // Packing reads each line of the ring before it writes it, so it wants them cached.
            let is_packed = self.outgoing.has_strided || self.incoming.has_strided;
            let after =
                if oversubscription.moves_rings() && !is_packed { self.rings_end } else { 0 };
            Lanes::for_node(room, wanted, longest, oversubscription).placed_after(after, 2 * room)
        } else {
            Lanes::for_network(room, blocks + 1, longest)
        };
        self.rings_end = lanes.end();
        self.free_lanes.extend(lanes.all().rev());
    }

    pub(crate) fn has_staging(&self) -> bool {
        self.staging.is_some()
    }

    /// Exports the user's buffers to a network, where that pays. What is refused gets staged.
    ///
    /// # Safety
    /// The blocks of both demands must stay mapped until [`give_back`](Self::give_back).
    pub(crate) unsafe fn export(
        &mut self,
        context: &Context,
        rail: &Rail,
        planned: &[Arc<Registration>],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            self.recv_cover = cover(context, rail, planned, &self.incoming, Access::ReadWrite);
            self.send_cover = cover(context, rail, planned, &self.outgoing, Access::Read);
        }
    }

    pub(crate) fn give_back(&mut self, interface: &Interface) {
        for cover in [self.send_cover.take(), self.recv_cover.take()].into_iter().flatten() {
            if matches!(cover.owner, Owner::Call) {
                interface.deregister(cover.export.id);
            }
        }
        if let Some(staging) = self.staging.take() {
            drop(interface.spare_staging.push(staging));
        }
        self.free_lanes.clear();
        self.free_bounces.clear();
        self.swap_order.clear();
        self.heat.finish();
        (self.outgoing, self.incoming) = Default::default();
    }

    /// Leaks the staging, which a peer may yet write to.
    pub(crate) fn forsake(&mut self) {
        std::mem::forget(self.staging.take());
    }

    /// The export that holds an outgoing block, and the block's start.
    pub(crate) fn exported_send(&self, block: &Block) -> Option<(*mut u8, &MemoryHandle)> {
        Some((block.as_contiguous()?, &self.send_cover.as_ref()?.export))
    }

    pub(crate) fn exported_recv(&self, block: &Block) -> Option<(*mut u8, &MemoryHandle)> {
        Some((block.as_contiguous()?, &self.recv_cover.as_ref()?.export))
    }

    /// In place, a lane drains only while the peer has lent one too, so ranks could wait for each
    /// other in a circle. Keeping the last lane for the earliest pair breaks it: the earliest
    /// pair of the whole team is the earliest on both of its sides.
    pub(crate) fn take_lane(&mut self, peer: usize) -> Option<Lane> {
        let is_reserved = self.free_lanes.len() == 1
            && self.swap_order.front().is_some_and(|&earliest| earliest != peer);
        if is_reserved { None } else { self.free_lanes.pop() }
    }

    pub(crate) fn free_lane(&mut self, lane: Lane) {
        if !lane.is_in_slot() {
            self.free_lanes.push(lane);
        }
    }

    /// The offset and length of a buffer for one outgoing segment.
    pub(crate) fn take_bounce(&mut self) -> Option<(usize, usize)> {
        Some((self.free_bounces.pop()?, self.bounce_len))
    }

    pub(crate) fn free_bounce(&mut self, offset: usize) {
        self.free_bounces.push(offset);
    }

    pub(crate) fn staged(&self, offset: usize) -> (*mut u8, &MemoryHandle) {
        let staging = self.staging.as_ref().expect("lanes and bounces come from staging");
        (staging.at(offset), staging.export())
    }
}

/// The start of a block that peers on this machine can map, and the key that they need.
#[inline]
pub(crate) fn in_heap<'a>(heap: &'a Heap, block: &Block) -> Option<(*mut u8, &'a Key)> {
    // SAFETY: a call's blocks are valid until it ends.
    let (start, span) = match unsafe { block.as_grid() } {
        Some((start, grid)) => (start, grid.span(block.len())?),
        None => (block.as_contiguous()?, block.len()),
    };
    Some((start, heap.key(start, span)?))
}

fn new_staging(rail: &Rail) -> transport::Result<Region> {
    let mut len = STAGING;
    loop {
        match Region::new(rail.mailbox.heap(), &rail.interface, len) {
            // Leave most of the limit to mailboxes, other threads and the host MPI.
            Err(transport::Error::Memlock { limit, .. }) if len > LEAST_STAGING => {
                len = (len / 2).min((limit / 4) as usize).max(LEAST_STAGING);
            }
            outcome => return outcome,
        }
    }
}

unsafe fn cover(
    context: &Context,
    Rail { interface, mailbox, .. }: &Rail,
    planned: &[Arc<Registration>],
    demand: &Demand,
    access: Access,
) -> Option<Cover> {
    let (low, high) = demand.span?;
    let len = high.addr().wrapping_sub(low.addr());
    let allocation = mailbox.heap().allocation_around(low, len);
    let find = |among: &[Arc<Registration>]| {
        among.iter().find(|registration| registration.holds(low, len, access)).cloned()
    };
    if allocation.is_none()
        && let Some(registration) = find(planned).or_else(|| find(&context.registrations()))
        && let Some(export) = registration.export(context, interface)
    {
        return Some(Cover { export, owner: Owner::Registration { _kept: registration } });
    }
    let outcome = match allocation {
        // SAFETY: `Context::release` forgets the export before it frees the allocation.
        Some((start, len)) => unsafe { interface.export_allocation(start, len) }
            .map(|export| Cover { export, owner: Owner::Allocation }),
        // Blocks that lie far apart may have anything between them, and it would all be pinned.
        None if demand.contiguous < interface.limits.zero_copy_threshold.max(len / 4) => {
            return None;
        }
        None => {
            let start = NonNull::new(low)?;
            // SAFETY: the blocks stay mapped. A gap that is not makes the export fail.
            interface
                .with(|transport| unsafe { transport.register(start, len, access) })
                .map(|export| Cover { export, owner: Owner::Call })
        }
    };
    outcome.inspect_err(|cause| context.notice_memlock(cause)).ok()
}
