//! Adds a tag to a team.

use super::connect;
use super::op::Op;
use super::team::Engine;
use crate::protocol::{Endpoint, Stage, Tag};
use crate::schedule::Reach;
use crate::{Error, Result};

impl Engine {
    /// Begins to add a tag, with a mailbox of its own, once the default tag has all the links that it can have.
    /// Every rank sends each its invitation, and has [`accept_tag`](Self::accept_tag) take those that come.
    pub(crate) fn invite_to_tag(&mut self) -> Result<(Tag, Vec<Vec<u8>>)> {
        let Self { team, ops, .. } = self;
        if ops.len() == Tag::LIMIT {
            return Err(Error::InvalidArgument(format!("a team has at most {} tags", Tag::LIMIT)));
        }
        let (tag, mut endpoints) = (Tag(ops.len() as u8), Vec::new());
        for rail in team.rails.iter().enumerate() {
            let peers = ops[0].round.endpoints.iter().filter(|it| it.rail == rail.0);
            endpoints.extend(Endpoint::create(
                (team.rank(), tag),
                rail,
                peers.map(|it| (it.peer, it.limits)),
            )?);
        }
        endpoints.sort_by_key(|endpoint| endpoint.peer);
        let mut invites = vec![Vec::new(); team.size()];
        let is_due = |index: usize| {
            team.roster.reach == Reach::All || ops[0].round.endpoints[index].stage == Stage::Open
        };
        let linked = endpoints.iter_mut().filter(|it| is_due(it.index));
        connect::invite(team, linked, |peer, invite| {
            postcard::to_allocvec(invite).map(|it| invites[peer] = it).map_err(|it| it.to_string())
        })?;
        ops.push(Op::new(team, tag, endpoints, None));
        Ok((tag, invites))
    }

    pub(crate) fn accept_tag(&mut self, tag: Tag, invites: &[Vec<u8>]) -> Result<()> {
        let endpoints = &mut self.ops[tag.index()].round.endpoints;
        connect::accept(&mut self.team, endpoints, |peer| &invites[peer])
    }

    /// Every rank is known to have accepted the tag.
    pub(crate) fn open_tag(&mut self, tag: Tag) {
        connect::open(&mut self.ops[tag.index()].round.endpoints);
    }
}
