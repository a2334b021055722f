//! What a layer above the engine needs to hold its own talks with the peers.

use std::sync::Arc;

use sidestep_transport::{self as transport, Key, LinkId};

use super::failure::Cause;
use super::{Engine, index_of};
use crate::args::CollArgs;
use crate::memory::Interface;
use crate::protocol::pair::Sent;
use crate::{Member, Result};

/// Tells whether a peer lives, on any thread.
#[derive(Clone)]
pub(crate) struct Lifeline {
    interface: Arc<Interface>,
    link: LinkId,
}

impl Lifeline {
    pub(crate) fn check(&self) -> transport::Result<()> {
        self.interface.with(|interface| interface.check(self.link))
    }
}

impl Engine {
    /// A call whose bytes are not counted as payload, and that has no events.
    pub(crate) fn run_uncounted(
        &mut self,
        args: CollArgs<'_>,
        drive_host: &mut dyn FnMut(),
    ) -> Result<()> {
        let mut counted = [Sent::default(); transport::Kind::ALL.len()];
        counted.iter_mut().zip(&self.traffic).for_each(|(sent, traffic)| *sent = traffic.sent);
        let observer = std::mem::take(&mut self.observer);
        let outcome = self.run(args, drive_host);
        self.observer = observer;
        self.traffic.iter_mut().zip(counted).for_each(|(traffic, sent)| traffic.sent = sent);
        outcome
    }

    /// Fails the team, on every rank with this cause, unless a block's two lengths agree.
    pub(crate) fn compare(
        &mut self,
        sender: (usize, u64),
        receiver: (usize, u64),
        takes_less: bool,
    ) -> Result<()> {
        Cause::compare(sender, receiver, takes_less).map_err(|cause| {
            self.fail(cause);
            self.leave();
            self.error()
        })
    }

    /// Gives the team's error, if it has failed.
    pub(crate) fn check(&self) -> Result<()> {
        if self.health.has_failed() { Err(self.error()) } else { Ok(()) }
    }

    pub(crate) fn has_network(&self) -> bool {
        self.has_network
    }

    pub(crate) fn member(&self, rank: usize) -> &Member {
        &self.members[rank]
    }

    /// Where `len` bytes of a peer's heap are in this process, if it shares memory with this rank.
    pub(crate) fn map(
        &self,
        peer: usize,
        key: &Key,
        (address, len): (u64, usize),
    ) -> Option<(*mut u8, Lifeline)> {
        let endpoint = &self.wiring.endpoints[index_of(peer, self.rank())];
        let link = endpoint.is_mapped.then(|| endpoint.wire().link)?;
        let interface = self.wiring.rails[endpoint.rail].interface.clone();
        let import = interface.with(|interface| interface.import(link, key)).ok()?;
        interface.unimport(import.id);
        Some((import.mapping?.translate(address, len)?, Lifeline { interface, link }))
    }
}
