//! The connections to peers: making them, feeding them, and learning that one is lost.

use std::collections::HashMap;
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use super::adapter::Adapter;
use super::address::{Address, NUMBER_MASK};
use super::close_flags::CloseFlags;
use super::queue_pair::QueuePair;
use super::queues::Queues;
use super::request::{Request, Word};
use super::{Options, sys};
use crate::{Completion, Error, LinkId, ProcessId, Result, os};

/// The least time between two probes of a link, and between two looks at the device's events.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// Closing waits this long for the next completion, which allows two retransmissions.
const COMPLETION_TIMEOUT: Duration = Duration::from_millis(2500);
/// A close flag only saves the peer time, so it is not worth a retransmission.
const FLAG_TIMEOUT: Duration = Duration::from_millis(200);
const CLOSE_LIMIT: Duration = Duration::from_secs(10);
const POLL_BATCH: usize = 32;

const ADVICE: &str =
    "every rank needs a port on one fabric, which SIDESTEP_DEVICE and SIDESTEP_GID_INDEX choose";

pub(super) struct Links {
    pub adapter: Adapter,
    options: Options,
    by_peer: HashMap<ProcessId, LinkId>,
    links: Vec<Link>,
    queues: Queues,
    close_flags: CloseFlags,
    /// Completions that the caller has not collected.
    pub completed: Vec<Completion>,
    events_read: Instant,
}

struct Link {
    /// Or, once the link is lost, why.
    queue_pair: Result<QueuePair>,
    own: Address,
    /// Known once connected.
    peer: Option<Address>,
    has_answered: bool,
    probed: Option<Instant>,
}

impl Links {
    pub(super) fn new(adapter: Adapter, options: Options) -> Self {
        Self {
            queues: Queues::new(adapter.domain.capacity),
            adapter,
            options,
            by_peer: HashMap::new(),
            links: Vec::new(),
            close_flags: CloseFlags::default(),
            completed: Vec::new(),
            events_read: Instant::now(),
        }
    }

    pub(super) fn invite(&mut self, peer: ProcessId) -> Result<Vec<u8>> {
        let id = self.link_to(peer)?;
        Ok(self.links[id.0].own.encode())
    }

    fn link_to(&mut self, peer: ProcessId) -> Result<LinkId> {
        if let Some(&id) = self.by_peer.get(&peer) {
            return Ok(id);
        }
        let Adapter { domain, size, address, .. } = &self.adapter;
        let size = size.after(self.links.len());
        let queue_pair = QueuePair::new(domain, size)?;
        let own = Address {
            queue_pair: queue_pair.number(),
            // Random, so that stray packets for an earlier owner of the number are not taken.
            sequence: os::random()? as u32 & NUMBER_MASK,
            close_flag: self.close_flags.reserve(domain, LinkId(self.links.len()))?,
            ..address.clone()
        };
        let queue_pair = Ok(queue_pair);
        self.links.push(Link { queue_pair, own, peer: None, has_answered: false, probed: None });
        let id = self.queues.add_link(size.depth);
        self.by_peer.insert(peer, id);
        Ok(id)
    }

    pub(super) fn connect(&mut self, peer: ProcessId, invitation: &[u8]) -> Result<LinkId> {
        let peer_address =
            Address::decode(invitation).ok_or(Error::Malformed("verbs invitation"))?;
        let id = self.link_to(peer)?;
        let link = &mut self.links[id.0];
        if link.peer.is_none() {
            let refuse = |cause: &dyn Display| {
                let own = &link.own;
                Error::Unreachable(format!(
                    "cannot connect {own} to {peer_address}: {cause}; {ADVICE}"
                ))
            };
            let route = link.own.route_to(&peer_address).map_err(|cause| refuse(&cause))?;
            let queue_pair = link.queue_pair.as_ref().map_err(Error::clone)?;
            queue_pair
                .connect(&self.adapter.choice, &self.options, &route)
                .map_err(|cause| refuse(&cause))?;
            link.peer = Some(peer_address);
        }
        Ok(id)
    }

    /// # Safety
    /// The payload's local range must stay valid and registered until the request completes.
    #[inline]
    pub(super) unsafe fn submit(&mut self, id: LinkId, request: Request) {
        match &self.links[id.0].queue_pair {
            Ok(_) => {
                self.queues.push(id, request);
                self.post_what_fits();
            }
            Err(loss) => {
                let failure = |token| Completion { token, result: Err(loss.clone()) };
                self.completed.extend(request.token.map(failure));
            }
        }
    }

    fn post_what_fits(&mut self) {
        while let Some((id, request)) = self.queues.next() {
            let Ok(queue_pair) = &self.links[id.0].queue_pair else { continue };
            // SAFETY: `queues` found room, and a submitted range stays registered until it completes.
            match unsafe { queue_pair.post(id.0 as u64, &request) } {
                Ok(()) if request.completes_when_posted => {
                    let token = self.queues.take_newest_token(id);
                    self.completed.extend(token.map(|token| Completion { token, result: Ok(()) }));
                }
                Ok(()) => {}
                Err(cause) => self.lose(id, format_args!("the adapter refused a request: {cause}")),
            }
        }
    }

    /// Empties the completion queue, and posts what that made room for.
    pub(super) fn advance(&mut self) {
        let mut room = [MaybeUninit::uninit(); POLL_BATCH];
        loop {
            let Some(entries) = self.adapter.domain.poll(&mut room) else {
                return self.lose_all("the completion queue failed");
            };
            let mut has_lost = false;
            for entry in entries {
                let id = LinkId(entry.wr_id as usize);
                if entry.status == sys::IBV_WC_SUCCESS {
                    self.links[id.0].has_answered = true;
                    let token = self.queues.complete(id);
                    self.completed.extend(token.map(|token| Completion { token, result: Ok(()) }));
                } else if self.links[id.0].queue_pair.is_ok() {
                    self.lose(id, self.explain(id, entry));
                    has_lost = true;
                }
            }
            // Losing a link may add its flushed requests to the queue.
            if entries.len() < POLL_BATCH && !has_lost {
                break;
            }
        }
        self.queues.note_drained();
        self.post_what_fits();
    }

    #[cold]
    fn explain(&self, id: LinkId, entry: &sys::ibv_wc) -> String {
        let device = &self.adapter.domain.device;
        let port = device.port(self.adapter.choice.port.number);
        if self.close_flags.has_closed(id) {
            "the peer has closed it".into()
        } else if port.is_ok_and(|port| port.state != sys::IBV_PORT_ACTIVE) {
            "this process's own port is down".into()
        } else if entry.status != sys::IBV_WC_RETRY_EXC_ERR {
            format!("{} (vendor code {:#x})", device.explain(entry.status), entry.vendor_err)
        } else if self.links[id.0].has_answered {
            "the peer stopped answering; it has died, or the path to it is down".into()
        } else {
            format!("the peer never answered; unless it has died, note that {ADVICE}")
        }
    }

    /// Cuts the peer off, and only then fails what was under way.
    #[cold]
    fn lose(&mut self, id: LinkId, cause: impl Display) {
        let link = &mut self.links[id.0];
        if link.queue_pair.is_err() {
            return;
        }
        let peer = link.peer.as_ref().map_or("a peer".into(), Address::to_string);
        let loss =
            Error::Lost(format!("the connection from {} to {peer} is lost: {cause}", link.own));
        link.queue_pair = Err(loss.clone());
        let failure = |token| Completion { token, result: Err(loss.clone()) };
        self.completed.extend(self.queues.abandon(id).map(failure));
    }

    pub(super) fn lose_if_unanswered(&mut self, id: LinkId) {
        if !self.links[id.0].has_answered {
            self.lose(id, format_args!("the peer has not answered; {ADVICE}"));
        }
    }

    #[cold]
    fn lose_all(&mut self, cause: &str) {
        self.ids().for_each(|id| self.lose(id, cause));
    }

    fn ids(&self) -> impl Iterator<Item = LinkId> + use<> {
        (0..self.links.len()).map(LinkId)
    }

    pub(super) fn check(&mut self, id: LinkId) -> Result<()> {
        let now = Instant::now();
        if now - self.events_read >= PROBE_INTERVAL {
            self.events_read = now;
            if self.adapter.domain.device.has_failed() {
                self.lose_all("the adapter has failed or been removed");
            }
        }
        // A request that is under way is a probe already.
        if self.queues.unfinished(id) == 0 {
            let probed = &mut self.links[id.0].probed;
            if self.close_flags.has_closed(id) {
                self.lose(id, "the peer has closed it");
            } else if probed.is_none_or(|then| now - then >= PROBE_INTERVAL) {
                *probed = Some(now);
                // SAFETY: a probe has no payload.
                unsafe { self.submit(id, Request::default()) };
            }
        }
        self.links[id.0].queue_pair.as_ref().map(|_| ()).map_err(Error::clone)
    }

    /// Tells every peer that this end is closing, and gives what was posted time to arrive.
    fn disconnect(&mut self) {
        for id in self.ids() {
            if let Some(peer) = &self.links[id.0].peer
                && !self.close_flags.has_closed(id)
            {
                let signal = Some(Word { remote: peer.close_flag, value: 1 });
                // SAFETY: it has no payload.
                unsafe { self.submit(id, Request { signal, ..Default::default() }) };
            }
        }
        let start = Instant::now();
        let (mut progressed, mut before) = (start, usize::MAX);
        loop {
            self.advance();
            let open = self.ids().filter(|&id| !self.close_flags.has_closed(id));
            let counts = open.map(|id| self.queues.unfinished(id));
            let (total, most) = counts.fold((0, 0), |(total, most), n| (total + n, n.max(most)));
            if total < before {
                (progressed, before) = (Instant::now(), total);
            }
            let timeout = if most > 1 { COMPLETION_TIMEOUT } else { FLAG_TIMEOUT };
            if total == 0 || progressed.elapsed() > timeout || start.elapsed() > CLOSE_LIMIT {
                return;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        if self.adapter.domain.device.is_ours() {
            self.disconnect();
        }
    }
}
