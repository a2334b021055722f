//! Calls of several rounds: those whose blocks are relayed, and those that must connect first.

use std::collections::BTreeMap;
use std::ops::Range;

use super::connect::Connecting;
use super::listed::Listed;
use super::round::{Options, Round, check_len};
use super::shuffle::{Cargo, Shuffle, Step};
use super::state::TeamState;
use crate::args::{Block, CollArgs, Form, Placement, StoredArgs, Stores};
use crate::protocol::message::Scheme;
use crate::protocol::{Cause, LONGEST_COPY, index_of};
use crate::schedule::{Reach, Relaying, Transfer};
use crate::select::Way;

#[derive(Default)]
pub(super) struct Relay {
    pub shuffle: Shuffle,
    pub listed: Option<Listed>,
    /// Those of the last v or w call that was relayed.
    entered: Option<(Form, Placement, Options)>,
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
    pub(super) fn new(team: &TeamState, invite_len: Option<usize>) -> Self {
        Self { listed: Listed::new(team, invite_len.is_some()), invite_len, ..Self::default() }
    }

    /// The first pass of a v or w call, unless it is direct.
    #[inline]
    pub(super) fn plan_listed(
        &mut self,
        (team, round): (&TeamState, &mut Round),
        args: &CollArgs<'_>,
        options: Options,
    ) -> Option<(Relaying, Cargo)> {
        // The library's own calls say nothing of the program's, and may be there to make the links.
        let may_relay =
            args.form() != Form::Even && (!options.is_internal || team.roster.reach != Reach::All);
        let pass =
            self.listed.as_mut().filter(|_| may_relay)?.enter(team, &mut round.call, args)?;
        self.entered = Some((args.form(), args.placement(), options));
        Some(pass)
    }

    /// # Safety
    /// An even cargo must be as long as every block of `args`.
    #[inline(never)]
    pub(super) unsafe fn enter(
        &mut self,
        (team, round): (&mut TeamState, &mut Round),
        (relaying, cargo): (Relaying, Cargo),
        args: &CollArgs<'_>,
    ) -> Result<(), Cause> {
        check_len(args.longest_block())?;
        self.shuffle.load((0..team.size()).map(|rank| args.pair(rank)));
        // SAFETY: the blocks of `CollArgs` are valid until the call ends, and are as the cargo says.
        let schedule = unsafe { self.shuffle.begin(team, relaying, cargo) }?;
        let len;
        (round.call.scheme, len) = match cargo {
            Cargo::Even(len) => (Scheme::of(relaying), len),
            _ => (Scheme::Listed, self.shuffle.place(0..1).len()),
        };
        team.calls_relayed += u64::from(round.call.is_payload);
        if round.events.communicator().is_some() && round.call.is_payload {
            // A peer's transfer is all that the schedule moves to it, or from it, as far as is known.
            let mut totals = BTreeMap::<_, [usize; 2]>::new();
            for transfer in schedule.rounds.iter().flat_map(|round| &round.transfers) {
                let [sent, received] = totals.entry(transfer.peer).or_default();
                *sent += transfer.send.len() * len;
                *received += transfer.recv.len() * len;
            }
            let lengths = totals.iter().map(|(&peer, &lengths)| (peer, lengths));
            let bytes = self.shuffle.blocks.iter().map(|(send, _)| send.len()).sum();
            round.events.begin(args.pair(0), (bytes, LONGEST_COPY), lengths);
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

    /// Goes on once no round is open. Gives a call that is to be entered again: its links are
    /// there, or its blocks have proved too long to relay.
    #[inline(never)]
    pub(super) fn advance(
        &mut self,
        team: &mut TeamState,
        round: &mut Round,
    ) -> Result<Option<Deferred>, Cause> {
        round.end(&team.rails);
        match (self.shuffle.step(), &mut self.connecting) {
            (Step::Copied, _) | (Step::End, None) => {}
            (Step::Round(schedule, nth), _) => {
                self.enter_round((team, round), &schedule.rounds[nth].transfers)?;
            }
            (Step::Labels(schedule), _) => {
                let listed = self.listed.as_mut().expect("it has sent the labels");
                if !listed.advance(team, &mut self.shuffle, &schedule)? {
                    let ((form, placement, options), pairs) = (
                        self.entered.expect("the call is open"),
                        self.shuffle.blocks.iter().copied(),
                    );
                    // SAFETY: these are the arguments of the open call.
                    let args = unsafe { StoredArgs::listed(form, placement, pairs) };
                    return Ok(Some(Deferred { args, way: Way::Direct(None), options }));
                }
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

    fn enter_round(
        &self,
        (team, round): (&mut TeamState, &mut Round),
        transfers: &[Transfer],
    ) -> Result<(), Cause> {
        // Whatever the user's buffers are, scratch blocks do not overlap.
        let call = &mut round.call;
        (call.placement, call.stores, call.direction) = (Placement::Separate, Stores::Cached, None);
        let block = |it: &Range<usize>| {
            let place = self.shuffle.place(it.clone());
            Block::contiguous(self.shuffle.scratch.at(place.start), place.len())
        };
        let pass = self
            .listed
            .as_ref()
            .filter(|_| call.scheme == Scheme::Listed)
            .map(Listed::name_of_pass);
        for Transfer { peer, send, recv } in transfers {
            let (sent, received) = match &self.connecting {
                Some(connecting) => connecting.1.args.get().pair(*peer),
                None => self.shuffle.blocks[*peer],
            };
            let user_lens = pass.map_or((sent.len(), received.len()), |pass| (pass, pass));
            let index = index_of(*peer, team.rank());
            // SAFETY: the schedule's blocks lie in the scratch, which outlasts the round.
            unsafe { round.add_pair(index, (block(send), block(recv)), user_lens) }?;
        }
        round.begin(team, None);
        // Peers that are ahead sent their headers long ago, and will give no other sign.
        round.step_pairs(&mut team.rails, transfers.len()).map(drop)
    }
}
