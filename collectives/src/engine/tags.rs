//! Adds a tag to a team.

use super::connect;
use super::op::Op;
use super::team::Engine;
use crate::protocol::{Endpoint, Tag};
use crate::{Error, Result};

impl Engine {
    /// Begins to add a tag, with a mailbox of its own. Every rank sends each its invitation, has
    /// [`accept_tag`](Self::accept_tag) take those that come, and meets the others before
    /// [`open_tag`](Self::open_tag).
    pub(crate) fn invite_to_tag(&mut self) -> Result<(Tag, Vec<Vec<u8>>)> {
        let Self { group, ops, .. } = self;
        if ops.len() == Tag::LIMIT {
            return Err(Error::InvalidArgument(format!("a team has at most {} tags", Tag::LIMIT)));
        }
        let (tag, mut endpoints) = (Tag(ops.len() as u8), Vec::new());
        for rail in group.rails.iter().enumerate() {
            let peers = ops[0].round.endpoints.iter().filter(|it| it.rail == rail.0);
            endpoints.extend(Endpoint::create(
                (group.rank(), tag),
                rail,
                peers.map(|it| (it.peer, it.limits)),
            )?);
        }
        endpoints.sort_by_key(|endpoint| endpoint.peer);
        let mut letters = vec![Vec::new(); group.size()];
        connect::invite(group, &mut endpoints, |peer, invite| {
            postcard::to_allocvec(invite).map(|it| letters[peer] = it).map_err(|it| it.to_string())
        })?;
        ops.push(Op::new(group, tag, endpoints));
        Ok((tag, letters))
    }

    pub(crate) fn accept_tag(&mut self, tag: Tag, letters: &[Vec<u8>]) -> Result<()> {
        connect::accept(&mut self.group, &mut self.ops[tag.index()].round.endpoints, |it| {
            &letters[it]
        })
    }

    pub(crate) fn open_tag(&mut self, tag: Tag) {
        connect::open(&mut self.ops[tag.index()].round.endpoints);
    }
}
