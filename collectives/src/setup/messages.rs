//! What ranks tell each other while they form a team.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Vote;
use crate::protocol::Invite;
use crate::{Error, Reason, Result};

/// Changes whenever these messages or the mailbox do. It is the first byte of every message.
const PROTOCOL: u8 = 4;

/// Who a rank is, and its vote.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub vote: Vote,
    /// The variable and value of each setting that ranks must share.
    pub shared: Vec<(String, String)>,
    pub id: u128,
    /// How many votes its process has held before.
    pub serial: u64,
    pub world_rank: usize,
    pub host: String,
    pub pid: u32,
    /// Equal for ranks under one running kernel.
    pub machine: String,
    pub node: Option<String>,
    /// A bit for each core that it may run on.
    pub cores: Vec<u64>,
    /// The bytes that it may pin, if there is a limit.
    pub memlock: Option<u64>,
    pub rdma_objection: Option<Reason>,
    pub needs_all_links: bool,
    pub obstacle: Option<Obstacle>,
}

/// What ends set-up on every rank, with no other transport tried.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Obstacle {
    /// For a host MPI to take the calls.
    pub reason: Reason,
    pub cause: String,
}

impl Obstacle {
    pub(super) fn new(cause: impl ToString) -> Self {
        Self { reason: Reason::CannotSetUp, cause: cause.to_string() }
    }
}

/// What a rank says to each other when they try a transport.
#[derive(Serialize, Deserialize)]
pub(super) struct Approach {
    /// For the ranks of its machine: the adapter that it sends through, if it does.
    pub adapter: Option<String>,
    /// For the ranks that it connects to now: the invitation, or why there is none.
    pub invite: Option<std::result::Result<Invite, String>>,
    pub obstacle: Option<Obstacle>,
}

/// How an attempt with one transport went.
#[derive(Serialize, Deserialize)]
pub(super) struct Verdict {
    /// The sender's side of its link to the reader.
    pub is_linked: bool,
    /// Some peer is still out of the sender's reach. After the last transport, this says why.
    pub unreached: Option<String>,
    pub obstacle: Option<Obstacle>,
    /// The encoded length of its longest invitation.
    pub invite_len: usize,
}

pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(message, vec![PROTOCOL]).expect("plain data encodes into a vector")
}

/// Reads one message from each rank.
pub(super) fn decode_all<T: DeserializeOwned>(messages: &[Vec<u8>]) -> Result<Vec<T>> {
    let decode = |(rank, message): (usize, &Vec<u8>)| {
        let problem = match message.split_first() {
            Some((&PROTOCOL, body)) => match postcard::from_bytes(body) {
                Ok(message) => return Ok(message),
                Err(cause) => format!("sent a malformed message ({cause})"),
            },
            Some((other, _)) => format!(
                "speaks protocol {other}, not {PROTOCOL}; all ranks need the same Sidestep release"
            ),
            None => "sent nothing".into(),
        };
        Err(Error::Bootstrap(format!("rank {rank} {problem}")))
    };
    messages.iter().enumerate().map(decode).collect()
}
