//! How a call fails: noticing, telling the peers why, and taking the call's memory back.

use std::collections::{BTreeMap, BTreeSet};

use sidestep_transport as transport;
use sidestep_transport::flow::Nanos;

use super::{Engine, Progress};
use crate::protocol::endpoint::Endpoint;
use crate::protocol::mailbox::Farewell;
use crate::{Error, Result};

/// How long a lost peer's last bytes may still be on their way up from the kernel.
const LAST_WORDS: Nanos = Nanos::millis(100);
/// How long farewells may take to leave. Only a broken link takes more than a few round trips.
const FAREWELL_PATIENCE: Nanos = Nanos::millis(1000);

/// Why a team ended, in a form that a farewell can carry to the other ranks.
#[derive(Clone)]
pub(crate) enum Cause {
    Left {
        rank: usize,
    },
    Mismatch {
        sender: usize,
        receiver: usize,
        sent: u64,
        expected: u64,
    },
    /// Two ranks with equal lengths have chosen different algorithms, so their calls differ in form.
    Diverged {
        ranks: [usize; 2],
    },
    /// `how` is known only to the rank that saw it.
    Lost {
        rank: usize,
        witness: Option<usize>,
        how: Option<Box<transport::Error>>,
    },
    Failed {
        rank: usize,
    },
    /// `rank` gave up waiting. Only it has the `account`, and more than the first of the `awaited`.
    TimedOut {
        rank: usize,
        awaited: Box<[usize]>,
        account: Option<Box<str>>,
    },
    /// This rank's own error. To the others it is `Failed`.
    Own(Box<Error>),
}

impl From<transport::Error> for Cause {
    fn from(cause: transport::Error) -> Self {
        Error::from(cause).into()
    }
}

impl From<Error> for Cause {
    fn from(error: Error) -> Self {
        Self::Own(Box::new(error))
    }
}

impl Cause {
    #[inline]
    pub(crate) fn compare(
        (sender, sent): (usize, u64),
        (receiver, expected): (usize, u64),
        takes_less: bool,
    ) -> std::result::Result<(), Self> {
        if sent == expected || takes_less && sent < expected {
            Ok(())
        } else {
            Err(Self::Mismatch { sender, receiver, sent, expected })
        }
    }

    /// A peer that said why it was going is believed over the transport.
    pub(crate) fn lost(endpoint: &Endpoint, how: transport::Error) -> Self {
        match endpoint.farewell() {
            Some(farewell) => Self::decode(farewell, endpoint.peer),
            None => Self::Lost { rank: endpoint.peer, witness: None, how: Some(Box::new(how)) },
        }
    }

    fn encode(&self, own_rank: usize) -> [u64; 5] {
        match *self {
            Self::Left { rank } => [1, rank as u64, 0, 0, 0],
            Self::Mismatch { sender, receiver, sent, expected } => {
                [2, sender as u64, receiver as u64, sent, expected]
            }
            Self::Lost { rank, witness, .. } => {
                [3, rank as u64, witness.unwrap_or(own_rank) as u64, 0, 0]
            }
            Self::Failed { rank } => [4, rank as u64, 0, 0, 0],
            Self::TimedOut { rank, ref awaited, .. } => [5, rank as u64, awaited[0] as u64, 0, 0],
            Self::Diverged { ranks } => [6, ranks[0] as u64, ranks[1] as u64, 0, 0],
            Self::Own(_) => [4, own_rank as u64, 0, 0, 0],
        }
    }

    fn decode(farewell: Farewell, from: usize) -> Self {
        let [kind, rank, other, sent, expected] = farewell.cause;
        let (rank, other) = (rank as usize, other as usize);
        match kind {
            1 => Self::Left { rank },
            2 => Self::Mismatch { sender: rank, receiver: other, sent, expected },
            3 => Self::Lost { rank, witness: Some(other), how: None },
            4 => Self::Failed { rank },
            5 => Self::TimedOut { rank, awaited: [other].into(), account: None },
            6 => Self::Diverged { ranks: [rank, other] },
            _ => Self::Failed { rank: from },
        }
    }
}

#[derive(Default)]
pub(crate) struct Health {
    failure: Option<Cause>,
    has_said_farewell: bool,
    /// The windows that peers still hold have been leaked, so nobody need be waited for.
    has_forsaken_windows: bool,
    /// Peers whose links are lost, by their place among the endpoints, and since when.
    lost: BTreeMap<usize, Nanos>,
}

impl Health {
    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }
}

impl Engine {
    /// Fails the team instead of entering a call, so that the peers do not wait for this rank.
    pub(crate) fn refuse(&mut self, error: Error) -> Error {
        self.fail(error.into());
        self.leave();
        self.error()
    }

    /// Asks after every peer that the call still needs. Call it now and then, when idle.
    pub(crate) fn check_peers(&mut self) {
        let now = self.context.now();
        let mut needed = vec![false; self.pairs.len()];
        self.pending.iter().for_each(|&index| needed[index] = true);
        for (_, posted) in self.wiring.rails.iter().flat_map(|rail| &rail.in_flight) {
            needed[super::index_of(posted.peer, self.call.rank)] = true;
        }
        let needed: Vec<_> = (0..needed.len()).filter(|&index| needed[index]).collect();
        for &index in &needed {
            if let Some(cause) = self.check_peer(index, now) {
                self.fail(cause);
            }
        }
        // Ranks that have chosen different plans may wait for each other in a circle, in which
        // nobody needs the ones that saw the difference.
        if let Some(cause) = self.wiring.endpoints.iter().find_map(|peer| self.gave_up(peer)) {
            self.fail(cause);
        }
        self.check_stall(&needed, now);
    }

    fn check_peer(&mut self, index: usize, now: Nanos) -> Option<Cause> {
        let endpoint = &self.wiring.endpoints[index];
        let link =
            endpoint.check().map_err(|how| (how, *self.health.lost.entry(index).or_insert(now)));
        if self.pairs[index].is_done() {
            return None;
        }
        match (endpoint.farewell(), link) {
            (Some(_), _) => self.gave_up(endpoint),
            // The call has been idle since the loss, so what the peer left behind was not enough.
            (None, Err((how, since))) if now - since >= LAST_WORDS => {
                Some(Cause::lost(endpoint, how))
            }
            _ => self.stood_aside(index),
        }
    }

    /// Why a peer has gone without finishing the open call. One that has finished it owes nothing.
    fn gave_up(&self, endpoint: &Endpoint) -> Option<Cause> {
        let last = endpoint.farewell().filter(|last| last.finished < self.call.number)?;
        Some(Cause::decode(last, endpoint.peer))
    }

    #[cold]
    pub(crate) fn fail(&mut self, cause: Cause) {
        if !self.health.has_failed() {
            let _quiet = sidestep_util::QuietFloats::enter();
            self.health.failure = Some(cause);
            self.stall.restart();
            self.measure_end();
            // Before any peer hears of it, and perhaps has the job killed.
            self.context.recorder().fail(&self.error());
        }
    }

    /// Says farewell, once. Nothing that touches a peer's windows may be in flight.
    pub(crate) fn leave(&mut self) {
        if !std::mem::replace(&mut self.health.has_said_farewell, true) {
            let _quiet = sidestep_util::QuietFloats::enter();
            let rank = self.call.rank;
            let cause = self.health.failure.as_ref().unwrap_or(&Cause::Left { rank }).encode(rank);
            self.wiring.say_farewell(Farewell { finished: self.finished, cause });
            self.see_messages_off();
        }
    }

    /// What an adapter has no room for moves only when it is polled, and this rank may never call
    /// again. A simulated network moves only between steps, so waiting for it would never end.
    pub(crate) fn see_messages_off(&mut self) {
        if !self.has_network || self.context.simulated_host().is_some() {
            return;
        }
        let deadline = self.context.now() + FAREWELL_PATIENCE;
        while !self.wiring.drain() && self.context.now() < deadline {
            std::thread::yield_now();
        }
    }

    /// Gives the error once this rank touches no peer's memory, and no peer touches the call's.
    ///
    /// Windows go only to peers that have entered the call, so each of them soon finishes, sees
    /// the farewell and answers it, or is lost.
    #[cold]
    pub(crate) fn wind_down(&mut self) -> Result<Progress> {
        if !self.wiring.drain() && !self.health.has_said_farewell {
            return Ok(Progress::Idle);
        }
        self.leave();
        if (0..self.pairs.len()).any(|index| self.holds_a_window(index)) {
            return Ok(Progress::Idle);
        }
        for index in 0..self.pairs.len() {
            let (pair, site) = self.site(index);
            pair.abandon(&site);
        }
        self.observe_end();
        self.give_back_supplies();
        Err(self.error())
    }

    fn holds_a_window(&self, index: usize) -> bool {
        let endpoint = &self.wiring.endpoints[index];
        self.pairs[index].is_exposed(endpoint)
            && endpoint.farewell().is_none()
            && !self.health.lost.contains_key(&index)
            && !self.health.has_forsaken_windows
    }

    /// The peers that a failed call waits for, by their place among the endpoints.
    pub(crate) fn holders(&self) -> Vec<usize> {
        let in_flight = self.wiring.rails.iter().flat_map(|rail| &rail.in_flight);
        let mut holders: BTreeSet<_> = in_flight
            .filter(|_| !self.health.has_said_farewell)
            .map(|(_, posted)| super::index_of(posted.peer, self.call.rank))
            .collect();
        holders.extend((0..self.pairs.len()).filter(|&index| self.holds_a_window(index)));
        holders.into_iter().collect()
    }

    /// Lets a failed call end without the holders, if they hold nothing of the user's: only rings,
    /// or a relay's scratch.
    pub(crate) fn forsake_windows(&mut self) -> bool {
        let is_relayed = self.rounds.relay.is_some();
        let is_ours = |&index: &usize| is_relayed || self.pairs[index].lends_only_a_ring();
        let is_safe = self.health.has_said_farewell && self.holders().iter().all(is_ours);
        if is_safe {
            if is_relayed {
                self.rounds.scratch.leak();
            }
            self.traffic.iter_mut().for_each(|traffic| traffic.supplies.forsake());
            self.health.has_forsaken_windows = true;
        }
        is_safe
    }

    pub(crate) fn error(&self) -> Error {
        let member = |rank: usize| self.members[rank.min(self.size() - 1)].clone();
        match self.health.failure.clone().expect("only a failed team has an error") {
            Cause::Own(error) => *error,
            Cause::Left { rank } => Error::PeerLeft { peer: member(rank) },
            Cause::Failed { rank } => Error::PeerFailed { peer: member(rank) },
            Cause::TimedOut { rank, awaited, account } => {
                let peers: Vec<_> = awaited.iter().map(|&peer| member(peer)).collect();
                let told = || format!("{} gave up waiting for {}", member(rank), peers[0]);
                Error::TimedOut { account: account.map_or_else(told, Into::into), peers }
            }
            Cause::Mismatch { sender, receiver, sent, expected } => {
                Error::LengthMismatch { sender, receiver, sent, expected }
            }
            Cause::Diverged { ranks: [one, other] } => Error::InvalidArgument(format!(
                "ranks {} and {} made different calls: one a plain alltoall, the other an \
                 alltoallv or alltoallw",
                one.min(other),
                one.max(other),
            )),
            Cause::Lost { rank, witness: Some(witness), .. } if rank == self.call.rank => {
                let cause = "it has lost its link to this rank".into();
                Error::PeerLost { peer: member(witness), cause }
            }
            Cause::Lost { rank, witness, how } => {
                let cause = match how {
                    Some(how) => how.to_string(),
                    None => format!("rank {} has lost it", witness.unwrap_or(self.call.rank)),
                };
                Error::PeerLost { peer: member(rank), cause }
            }
        }
    }
}
