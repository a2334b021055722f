//! Why a team ends. The last thing that a rank writes to each peer is a [`Close`] that says so.

use sidestep_transport as transport;

use super::message::Close;
use crate::{Error, Member};

/// Why a team ended, in a form that a close message can carry to the other ranks.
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
    ) -> Result<(), Self> {
        if sent == expected || takes_less && sent < expected {
            Ok(())
        } else {
            Err(Self::Mismatch { sender, receiver, sent, expected })
        }
    }

    pub(crate) fn encode(&self, own_rank: usize) -> [u64; 5] {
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

    pub(crate) fn decode(close: Close, from: usize) -> Self {
        let [kind, rank, other, sent, expected] = close.cause;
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

    /// The error as `own_rank` of `members` reports it.
    pub(crate) fn error(&self, members: &[Member], own_rank: usize) -> Error {
        let member = |rank: usize| members[rank.min(members.len() - 1)].clone();
        match self.clone() {
            Self::Own(error) => *error,
            Self::Left { rank } => Error::PeerLeft { peer: member(rank) },
            Self::Failed { rank } => Error::PeerFailed { peer: member(rank) },
            Self::TimedOut { rank, awaited, account } => {
                let peers: Vec<_> = awaited.iter().map(|&peer| member(peer)).collect();
                let told = || format!("{} gave up waiting for {}", member(rank), peers[0]);
                Error::TimedOut { account: account.map_or_else(told, Into::into), peers }
            }
            Self::Mismatch { sender, receiver, sent, expected } => {
                Error::LengthMismatch { sender, receiver, sent, expected }
            }
            Self::Diverged { ranks: [one, other] } => Error::InvalidArgument(format!(
                "ranks {} and {} made different calls: one a plain alltoall, the other an \
                 alltoallv or alltoallw",
                one.min(other),
                one.max(other),
            )),
            Self::Lost { rank, witness: Some(witness), .. } if rank == own_rank => {
                let cause = "it has lost its link to this rank".into();
                Error::PeerLost { peer: member(witness), cause }
            }
            Self::Lost { rank, witness, how } => {
                let cause = match how {
                    Some(how) => how.to_string(),
                    None => format!("rank {} has lost it", witness.unwrap_or(own_rank)),
                };
                Error::PeerLost { peer: member(rank), cause }
            }
        }
    }
}
