//! Calls of several rounds: those whose blocks are relayed, and those that must connect first.

use std::collections::BTreeMap;
use std::ops::Range;

use super::connect::Connecting;
use super::round::{Options, Round};
use super::shuffle::{Shuffle, Step};
use super::state::TeamState;
use crate::args::{Block, CollArgs, Placement, StoredArgs, Stores};
use crate::protocol::message::Scheme;
use crate::protocol::{Cause, LONGEST_COPY, index_of};
use crate::schedule::{Relaying, Transfer};
use crate::select::Way;

#[derive(Default)]
pub(super) struct Relay {
    pub shuffle: Shuffle,
    /// While the ranks have connected only to their partners: the room for an invitation.
    pub invite_len: Option<usize>,
    connecting: Option<Box<(Connecting, Deferred)>>,
}

/// A call that waits for its links.
pub(super) struct Deferred {
    pub args: StoredArgs,
    pub way: Way,
    pub options: Options,
}

impl Relay {
    /// # Safety
    /// `args` must be those of a plain alltoall whose two sides are equally long.
    #[inline(never)]
    pub(super) unsafe fn enter(
        &mut self,
        (team, round): (&mut TeamState, &mut Round),
        relaying: Relaying,
        args: &CollArgs<'_>,
    ) -> Result<(), Cause> {
        let (len, pairs) = (args.pair(0).0.len(), (0..team.size()).map(|rank| args.pair(rank)));
        round.call.scheme = Scheme::of(relaying);
        // SAFETY: the blocks of `CollArgs` are valid until the call ends, and all have `len` bytes.
        let schedule = unsafe { self.shuffle.begin(team, relaying, len, pairs) }?;
        team.calls_relayed += 1;
        if round.events.communicator().is_some() {
            // A peer's transfer is all that the schedule moves to it, or from it.
            let mut totals = BTreeMap::<_, [usize; 2]>::new();
            for transfer in schedule.rounds.iter().flat_map(|round| &round.transfers) {
                let [sent, received] = totals.entry(transfer.peer).or_default();
                *sent += transfer.send.len() * len;
                *received += transfer.recv.len() * len;
            }
            let lengths = totals.iter().map(|(&peer, &lengths)| (peer, lengths));
            round.events.begin(args.pair(0), (len * team.size(), LONGEST_COPY), lengths);
        }
        Ok(())
    }

    /// Makes the links that set-up has left out, and keeps `call` until then.
    #[cold]
    pub(super) fn connect(
        &mut self,
        team: &TeamState,
        round: &mut Round,
        call: Deferred,
    ) -> Result<(), Cause> {
        let len = self.invite_len.take().expect("some links are missing");
        let connecting = Connecting::new(team, &mut round.endpoints, len)?;
        (round.call.scheme, round.call.is_payload) = (Scheme::Connect, false);
        self.connecting.insert(Box::new((connecting, call))).0.relay(team, &mut self.shuffle)
    }

    /// Goes on once no round is open. Gives the deferred call, once its links are there.
    #[inline(never)]
    pub(super) fn advance(
        &mut self,
        team: &mut TeamState,
        round: &mut Round,
    ) -> Result<Option<Deferred>, Cause> {
        round.end(&team.rails);
        match (self.shuffle.step(), &mut self.connecting) {
            (Step::Copied, _) | (Step::End, None) => {}
            (Step::Round(schedule, nth, len), _) => {
                self.enter_round((team, round), &schedule.rounds[nth].transfers, len)?;
            }
            (Step::End, Some(connecting)) => {
                if connecting.0.advance(team, &mut round.endpoints)? {
                    self.shuffle.scratch = Default::default();
                    return Ok(self.connecting.take().map(|connecting| connecting.1));
                }
                connecting.0.relay(team, &mut self.shuffle)?;
            }
        }
        Ok(None)
    }

    /// `len` is the length of a scratch block.
    fn enter_round(
        &self,
        (team, round): (&mut TeamState, &mut Round),
        transfers: &[Transfer],
        len: usize,
    ) -> Result<(), Cause> {
        // Whatever the user's buffers are, scratch blocks do not overlap.
        let call = &mut round.call;
        (call.placement, call.stores, call.direction) = (Placement::Separate, Stores::Cached, None);
        let block = |it: &Range<usize>| {
            Block::contiguous(self.shuffle.scratch.at(it.start * len), it.len() * len)
        };
        for Transfer { peer, send, recv } in transfers {
            let (sent, received) = match &self.connecting {
                Some(connecting) => connecting.1.args.get().pair(*peer),
                None => self.shuffle.pair(*peer),
            };
            let (index, user_lens) = (index_of(*peer, team.rank()), (sent.len(), received.len()));
            // SAFETY: the schedule's blocks lie in the scratch, which outlasts the round.
            unsafe { round.add_pair(index, (block(send), block(recv)), user_lens) }?;
        }
        round.begin(team, None);
        // Peers that are ahead sent their headers long ago, and will give no other sign.
        round.step_pairs(&mut team.rails, transfers.len()).map(drop)
    }
}
