//! Opens a round: its pairs get their blocks, the rails their memory, and the headers go out.

use sidestep_transport::Direction;

use super::failure::Cause;
use super::own::Own;
use super::{Engine, Placement, Traffic};
use crate::Error;
use crate::args::{Block, Stores};
use crate::protocol::mailbox::{Header, Scheme};
use crate::protocol::wiring::index_of;
use crate::select::Way;

impl Engine {
    /// # Safety
    /// As for [`start`](Self::start), here and below.
    #[inline(never)]
    pub(crate) unsafe fn enter(
        &mut self,
        way: Way,
        blocks: impl FnMut(usize) -> (Block, Block),
    ) -> Result<(), Cause> {
        let _quiet = sidestep_util::QuietFloats::enter();
        // SAFETY: the caller's promise.
        unsafe {
            match way {
                Way::Direct(direction) if !self.must_connect(way) => {
                    self.enter_direct(direction, blocks)
                }
                _ => self.enter_rounds(way, blocks),
            }
        }
    }

    /// Direct exchange is one round, in which every pair moves the user's own blocks.
    pub(crate) unsafe fn enter_direct(
        &mut self,
        direction: Option<Direction>,
        mut blocks: impl FnMut(usize) -> (Block, Block),
    ) -> Result<(), Cause> {
        let (rank, size) = (self.call.rank, self.size());
        (self.call.scheme, self.call.direction) = (Scheme::Direct, direction);
        self.own = Own::new(&self.call, blocks(rank))?;
        let mut received = self.own.left();

        // In place, ranks whose numbers have the same sum come at the same turn on both sides.
        let mut peer = match self.call.placement {
            Placement::Separate => rank,
            Placement::InPlace => size - rank,
        };
        for _ in 0..size {
            peer = if peer >= size { 0 } else { peer };
            if peer != rank {
                let (send, recv) = blocks(peer);
                self.enlist(index_of(peer, rank), (send, recv), (send.len(), recv.len()))?;
                received = received.saturating_add(recv.len());
            }
            peer += 1;
        }
        self.call.stores = Stores::for_total(received, self.oversubscription.cached_bytes());
        // SAFETY: the caller's promise.
        unsafe {
            self.supply();
            self.observe_start(&mut blocks);
            self.send_headers();
        }
        Ok(())
    }

    /// Adds a pair to the round. `stated` are the lengths of the user's blocks for that peer.
    #[inline]
    pub(crate) fn enlist(
        &mut self,
        index: usize,
        (send, recv): (Block, Block),
        stated: (usize, usize),
    ) -> Result<(), Cause> {
        let longer = stated.0.max(stated.1);
        if longer as u64 > Header::MAX_LEN {
            let problem = format!("a block of {longer} bytes is longer than any memory");
            return Err(Error::InvalidArgument(problem).into());
        }
        let (pair, endpoint) = (&mut self.pairs[index], &mut self.wiring.endpoints[index]);
        (pair.send, pair.recv, pair.stated) = (send, recv, stated);
        self.pending.push_back(index);
        endpoint.eager_limit = match self.call.scheme {
            Scheme::Direct => endpoint.limits.direct,
            _ => endpoint.limits.relayed,
        };
        let supplies = &mut self.traffic[endpoint.rail].supplies;
        if send.len() > endpoint.eager_limit {
            supplies.outgoing.add(&send);
        }
        if recv.len() > endpoint.eager_limit {
            supplies.incoming.add(&recv);
            if self.call.placement == Placement::InPlace {
                supplies.swap_order.push_back(index);
            }
        }
        Ok(())
    }

    /// Gets each rail what the enlisted pairs need.
    pub(crate) unsafe fn supply(&mut self) {
        for (rail, traffic) in self.wiring.rails.iter().zip(&mut self.traffic) {
            let Traffic { supplies, pacer, .. } = traffic;
            pacer.announcement = None;
            if supplies.is_needed() {
                supplies.stage(rail, self.oversubscription);
                if !rail.interface.is_mapped() {
                    pacer.begin(supplies.outgoing.blocks);
                    if self.call.placement == Placement::Separate {
                        // SAFETY: the caller's promise.
                        unsafe { supplies.export(&self.context, rail, &self.registrations) };
                    }
                }
            }
        }
    }

    pub(crate) unsafe fn send_headers(&mut self) {
        for nth in 0..self.pending.len() {
            let (pair, mut site) = self.site(self.pending[nth]);
            // SAFETY: the caller's promise.
            unsafe { pair.enter(&mut site) };
        }
    }
}
