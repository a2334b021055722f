//! What ranks tell each other while they form a team.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::protocol::Invite;
use crate::select::Obstacle;
use crate::{Error, Result};

/// Changes whenever these messages or the mailbox do. It is the first byte of every message.
const PROTOCOL: u8 = 6;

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
