//! One simulated rank's transport.

use std::ptr::NonNull;

use slab::Slab;

use super::Network;
use super::hosts::{Flight, Stage, Transfer, loss};
use super::memory::{Handle, Spot};
use super::model::{Recovery, Target};
use crate::{
    Access, Await, Completion, Direction, Error, Export, Import, Key, Limits, Link, LinkId,
    LocalId, Medium, Operation, ProcessId, RemoteId, Result, Token, Transport,
};

/// One rank's transport on a [`Network`]. Dropping it is that rank's death.
pub struct Endpoint {
    network: Network,
    rank: usize,
    imports: Slab<Handle>,
    /// The caller's token for each open operation, and the bytes that it adds to `awaited`.
    open: Slab<(Token, usize)>,
    resends_seen: u64,
}

impl Endpoint {
    pub(super) fn new(network: Network, rank: usize) -> Self {
        Self { network, rank, imports: Slab::new(), open: Slab::new(), resends_seen: 0 }
    }

    fn spot(&self, remote: RemoteId, address: u64) -> Spot {
        Spot { export: self.imports[remote.0], address: address as usize }
    }
}

impl Transport for Endpoint {
    fn limits(&self) -> Limits {
        let hosts = self.network.hosts();
        let model = hosts.fabric.model();
        Limits {
            largest_payload: model.quirks.largest_payload,
            worth_exporting: model.quirks.worth_exporting,
            passive_target: model.target == Target::Adapter,
        }
    }

    fn describe(&self) -> String {
        "a simulated network".into()
    }

    fn adapter(&self) -> String {
        format!("node-{}", self.network.hosts().fabric.model().node_of(self.rank))
    }

    fn invite(&mut self, _peer: ProcessId) -> Result<Vec<u8>> {
        Ok(self.rank.to_le_bytes().into())
    }

    fn connect(&mut self, _peer: ProcessId, invitation: &[u8]) -> Result<Link> {
        let peer = invitation.try_into().ok().map(usize::from_le_bytes);
        let peer = peer.filter(|&peer| peer < self.network.hosts().hosts.len());
        let medium = match self.network.hosts().fabric.model().recovery {
            Recovery::Tcp => Medium::Tcp,
            Recovery::GoBackN | Recovery::Pause => Medium::Fabric,
        };
        Ok(Link { id: LinkId(peer.ok_or(Error::Malformed("invitation"))?), medium })
    }

    unsafe fn export(&mut self, start: NonNull<u8>, len: usize, access: Access) -> Result<Export> {
        let mut hosts = self.network.hosts();
        let limit = hosts.fabric.model().quirks.largest_export;
        if len > limit {
            return Err(Error::Memlock { bytes: len, limit: limit as u64 });
        }
        let start = start.as_ptr().expose_provenance();
        let handle = hosts.hosts[self.rank].memory.export(start..start + len, access)?;
        Ok(Export { id: LocalId(handle.slot as usize), key: handle.to_key() })
    }

    fn unexport(&mut self, local: LocalId) {
        self.network.hosts().hosts[self.rank].memory.unexport(local.0);
    }

    fn import(&mut self, _link: LinkId, key: &Key) -> Result<Import> {
        Ok(Import { id: RemoteId(self.imports.insert(Handle::from_key(key)?)), mapping: None })
    }

    fn unimport(&mut self, remote: RemoteId) {
        self.imports.remove(remote.0);
    }

    unsafe fn post(&mut self, operation: Operation) {
        let mut hosts = self.network.hosts();
        let host = &mut hosts.hosts[self.rank];
        let transfer = operation.payload.map(|payload| {
            let address = payload.local_address.expose_provenance();
            let local = Spot { export: host.memory.handle(payload.local.0), address };
            let remote = self.spot(payload.remote, payload.remote_address);
            let (from, to) = match payload.direction {
                Direction::Put => (local, remote),
                Direction::Get => (remote, local),
            };
            Transfer { direction: payload.direction, from, to, len: payload.len }
        });
        let awaited = transfer.filter(|_| operation.completion == Await::Remote);
        let awaited = awaited.map_or(0, |transfer| transfer.len);
        host.awaited.posted += awaited as u64;
        let signal =
            operation.signal.map(|signal| (self.spot(signal.remote, signal.address), signal.value));
        hosts.post(Flight {
            ends: (self.rank as u32, operation.link.0 as u32),
            token: Token(self.open.insert((operation.token, awaited)) as u64),
            awaits: operation.completion,
            transfer,
            signal,
            stage: Stage::Asking,
        });
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        let mut hosts = self.network.hosts();
        hosts.read(self.rank);
        let host = &mut hosts.hosts[self.rank];
        for Completion { token, result } in host.completed.drain(..) {
            let (token, awaited) = self.open.remove(token.0 as usize);
            host.awaited.completed += awaited as u64;
            completions.push(Completion { token, result });
        }
    }

    fn check(&mut self, link: LinkId) -> Result<()> {
        let is_lost = self.network.hosts().hosts[self.rank].lost.contains(&(link.0 as u32));
        if is_lost { Err(loss()) } else { Ok(()) }
    }

    fn has_seen_loss(&mut self) -> bool {
        let fabric = &self.network.hosts().fabric;
        let resends = fabric.resends[fabric.model().node_of(self.rank)];
        std::mem::replace(&mut self.resends_seen, resends) < resends
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let mut hosts = self.network.hosts();
        hosts.kill(self.rank);
        hosts.hosts[self.rank].memory.unexport_all();
    }
}
