//! RDMA over InfiniBand or RoCE, through rdma-core's libibverbs.
//!
//! Each peer gets one reliable-connected queue pair, and all share one completion queue. A put is
//! a WRITE and a get is a READ. A signal is a second WRITE chained to the first, which the
//! connection delivers in order.

mod adapter;
mod address;
mod choice;
mod close_flags;
mod device;
mod domain;
pub mod inventory;
mod links;
mod port;
mod query;
mod queue_pair;
mod queues;
mod request;
mod sys;

use std::ptr::NonNull;

use slab::Slab;

use self::adapter::Adapter;
pub use self::choice::Options;
use self::domain::Region;
use self::links::Links;
use self::request::{RemoteAddress, Request, Transfer, Word};
use crate::losses::LossMeter;
use crate::{
    Access, Await, Completion, Direction, Error, Import, Key, Limits, Link, LinkId, LocalId,
    Medium, MemoryHandle, Operation, Payload, ProcessId, RemoteId, Result, Transport,
};

/// Registering and deregistering take system calls and firmware commands: on the order of the time
/// in which a core copies this many bytes.
const ZERO_COPY_THRESHOLD: usize = 512 << 10;

pub struct Verbs {
    // Dropped first, so that what is still under way finds its memory registered.
    links: Links,
    regions: Slab<Region>,
    /// The remote key of each import.
    imports: Slab<u32>,
    losses: LossMeter,
}

impl Verbs {
    /// Loads libibverbs, then chooses a port and opens it.
    pub fn open(options: &Options) -> Result<Self> {
        let links = Links::new(Adapter::open(options)?, options.clone());
        let port = &links.adapter.choice.port;
        let losses = LossMeter::rdma(&port.device, port.number);
        Ok(Self { links, regions: Slab::new(), imports: Slab::new(), losses })
    }

    fn place(&self, remote: RemoteId, address: u64) -> RemoteAddress {
        RemoteAddress { address, key: self.imports[remote.0] }
    }

    fn transfer(&self, payload: Payload) -> Transfer {
        let Adapter { size, address, .. } = &self.links.adapter;
        assert!(payload.len <= address.largest_payload as usize, "a payload is over the limit");
        let is_inline = payload.direction == Direction::Put && payload.len <= size.inline;
        Transfer {
            direction: payload.direction,
            local_address: payload.local_address.expose_provenance() as u64,
            local_key: (!is_inline).then(|| self.regions[payload.local.0].local_key),
            remote: self.place(payload.remote, payload.remote_address),
            len: payload.len as u32,
        }
    }
}

impl Transport for Verbs {
    fn limits(&self) -> Limits {
        Limits {
            largest_payload: self.links.adapter.address.largest_payload as usize,
            zero_copy_threshold: ZERO_COPY_THRESHOLD,
            passive_target: true,
        }
    }

    fn describe(&self) -> String {
        let Adapter { address, size, .. } = &self.links.adapter;
        let mtu = 128 << address.mtu;
        format!("libibverbs on {address}, MTU {mtu}, {} bytes inline", size.inline)
    }

    fn adapter(&self) -> String {
        let port = &self.links.adapter.choice.port;
        format!("{}:{}", port.device, port.number)
    }

    fn invite(&mut self, peer: ProcessId) -> Result<Vec<u8>> {
        self.links.invite(peer)
    }

    fn connect(&mut self, peer: ProcessId, invitation: &[u8]) -> Result<Link> {
        Ok(Link { id: self.links.connect(peer, invitation)?, medium: Medium::Fabric })
    }

    fn lose_if_unanswered(&mut self, link: LinkId) {
        self.links.lose_if_unanswered(link);
    }

    unsafe fn register(
        &mut self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<MemoryHandle> {
        // SAFETY: registered memory is open to peers until `deregister`, which drops the region.
        let region = unsafe { Region::new(&self.links.adapter.domain, start, len, access) }?;
        let key = Key::new(&region.remote_key.to_be_bytes()).expect("four bytes fit in a key");
        Ok(MemoryHandle { id: LocalId(self.regions.insert(region)), key })
    }

    fn deregister(&mut self, local: LocalId) {
        self.regions.try_remove(local.0);
    }

    fn import(&mut self, _: LinkId, key: &Key) -> Result<Import> {
        let key = key.as_bytes().try_into().map_err(|_| Error::Malformed("verbs key"))?;
        Ok(Import { id: RemoteId(self.imports.insert(u32::from_be_bytes(key))), mapping: None })
    }

    fn unimport(&mut self, remote: RemoteId) {
        self.imports.try_remove(remote.0);
    }

    unsafe fn post(&mut self, operation: Operation) {
        let Operation { link, payload, signal, completion, token } = operation;
        let payload =
            payload.filter(|payload| payload.len > 0).map(|payload| self.transfer(payload));
        let signal =
            signal.map(|s| Word { remote: self.place(s.remote, s.address), value: s.value });
        let completes_when_posted =
            completion == Await::Local && payload.is_none_or(|payload| payload.is_inline());
        let request = Request { payload, signal, token: Some(token), completes_when_posted };
        // SAFETY: a posted range's registration lasts until the completion.
        unsafe { self.links.submit(link, request) }
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        self.links.advance();
        completions.append(&mut self.links.completed);
    }

    fn check(&mut self, link: LinkId) -> Result<()> {
        self.links.check(link)
    }

    fn has_seen_loss(&mut self) -> bool {
        self.losses.has_risen()
    }
}
