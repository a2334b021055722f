//! Tries one transport on the peers that have no channel yet.

use sidestep_transport::{self as transport, Key, Kind, Medium};

use super::messages::Invite;
use super::vote::Roster;
use crate::Context;
use crate::context::Region;
use crate::engine::{Area, Channel, Route};

/// A link's state, or why there is none.
pub(super) type Outcome<T> = Result<T, String>;

pub(super) struct Attempt {
    pub kind: Kind,
    /// In rank order, which is also the order of their areas. Each of them tries this rank too.
    peers: Vec<usize>,
    /// Beside `peers`, once the invites have come. Declared first, as they point into the route.
    channels: Vec<Outcome<(Channel, Medium)>>,
    route: Outcome<Route>,
}

impl Attempt {
    pub(super) fn new(context: &Context, roster: &Roster, kind: Kind, peers: Vec<usize>) -> Self {
        let route = if peers.is_empty() {
            Err("not needed".into())
        } else {
            new_route(context, roster, kind, peers.len()).map_err(|cause| cause.to_string())
        };
        Self { kind, peers, channels: Vec::new(), route }
    }

    /// What `peer` is told, if it is one of those tried.
    pub(super) fn invite(&self, roster: &Roster, peer: usize) -> Option<Outcome<Invite>> {
        let index = self.peers.binary_search(&peer).ok()?;
        Some(self.route.as_ref().map_err(Clone::clone).and_then(|route| {
            let invitation = route.port.with(|port| port.invite(roster.ids[peer]));
            let area = route.mailbox.at(index * Area::len(route.eager_limit));
            Ok(Invite {
                invitation: invitation.map_err(|cause| cause.to_string())?,
                adapter: route.port.adapter.clone(),
                mailbox_key: route.mailbox.export().key.as_bytes().into(),
                area_address: area.expose_provenance() as u64,
            })
        }))
    }

    /// Connects by the peers' invites. The route would be the team's number `route_index`.
    pub(super) fn connect(
        &mut self,
        roster: &Roster,
        route_index: usize,
        invites: &[Option<Outcome<Invite>>],
    ) {
        for (index, &peer) in self.peers.iter().enumerate() {
            let channel = match (&mut self.route, &invites[peer]) {
                (Err(cause), _) => Err(cause.clone()),
                (_, None) => Err("it did not try".into()),
                (_, Some(Err(cause))) => Err(format!("on its side, {cause}")),
                (Ok(route), Some(Ok(invite))) => {
                    let is_sharer = roster.on_machine[peer] && invite.adapter == route.port.adapter;
                    route.adapter_sharers += u32::from(is_sharer);
                    let places = (route_index, index, self.peers.len());
                    let opened = open(roster, peer, route, places, invite);
                    route.uses_tcp |= matches!(opened, Ok((_, Medium::Tcp)));
                    opened.map_err(|cause| cause.to_string())
                }
            };
            self.channels.push(channel);
        }
    }

    /// Sends an empty put down every link.
    pub(super) fn knock(&mut self) {
        if let Ok(route) = &mut self.route {
            self.channels.iter().flatten().for_each(|(channel, _)| route.knock(channel));
        }
    }

    /// Whether every knock has been answered or has failed.
    pub(super) fn has_knocked(&mut self) -> bool {
        let Ok(route) = &mut self.route else { return true };
        route.drain(|peer, result| {
            if let (Err(cause), Ok(index)) = (result, self.peers.binary_search(&peer)) {
                self.channels[index] = Err(cause.to_string());
            }
        })
    }

    /// This rank's side of the link to `peer`, if that was tried.
    pub(super) fn outcome(&self, peer: usize) -> Option<Result<Medium, &str>> {
        let channel = self.channels.get(self.peers.binary_search(&peer).ok()?)?;
        Some(channel.as_ref().map(|(_, medium)| *medium).map_err(String::as_str))
    }

    /// The route, and the channels that the other side has too, unless there are none.
    pub(super) fn conclude(
        self,
        is_linked: impl Fn(usize) -> bool,
    ) -> Option<(Route, Vec<Channel>)> {
        let channels = self.channels.into_iter().flatten().map(|(channel, _)| channel);
        let channels: Vec<_> = channels.filter(|channel| is_linked(channel.peer)).collect();
        self.route.ok().filter(|_| !channels.is_empty()).map(|route| (route, channels))
    }
}

fn new_route(
    context: &Context,
    roster: &Roster,
    kind: Kind,
    peers: usize,
) -> transport::Result<Route> {
    let port = context.port(kind)?;
    // Both sides of a pair must work out the same limit. It shrinks as the peers grow, to bound
    // the mailbox and, on a network, the bytes that go out ahead of flow control.
    let (eager_limit, areas) = if port.is_mapped() {
        (eager_limit(512 << 10, peers, 32 << 10), peers)
    } else {
        // A mailbox is about four times this, and so pins a sixteenth of what it may.
        let memlock = roster.least_memlock.filter(|_| kind == Kind::Verbs);
        let in_all = (memlock.unwrap_or(u64::MAX) / 64).min(64 << 10) as usize;
        (eager_limit(in_all, roster.members.len() - 1, 16 << 10), 2 * peers)
    };
    let mailbox = Region::new(context.heap()?, port, areas * Area::len(eager_limit))?;
    Ok(Route::new(port.clone(), mailbox, eager_limit))
}

fn eager_limit(in_all: usize, peers: usize, most: usize) -> usize {
    1 << (in_all / peers).clamp(256, most).ilog2()
}

fn open(
    roster: &Roster,
    peer: usize,
    route: &Route,
    (route_index, index, peers): (usize, usize, usize),
    invite: &Invite,
) -> transport::Result<(Channel, Medium)> {
    let key = Key::new(&invite.mailbox_key).ok_or(transport::Error::Malformed("mailbox key"))?;
    let link = route.port.with(|port| port.connect(roster.ids[peer], &invite.invitation))?;
    let remote = (&key, invite.area_address);
    Ok((Channel::open(peer, (route_index, route), (index, peers), link.id, remote)?, link.medium))
}
