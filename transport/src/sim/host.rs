//! One simulated rank, and the operations that it has posted.

use std::collections::VecDeque;

use super::connection::MessageId;
use super::event_queue::Picos;
use super::memory::{Location, Memory, Owner};
use super::packet::{Ends, Name, Via};
use crate::{Await, Completion, Direction, Token};

#[derive(Default)]
pub(super) struct Host {
    pub memory: Memory,
    pub processor: Processor,
    /// For each peer.
    pub links: Vec<LinkEnd>,
    pub usage: Usage,
    /// For each [`Via`].
    pub completed: [Vec<Completion>; 2],
    pub awaited: Awaited,
    /// The peers that have written or completed something since the rank last asked.
    pub touched: Vec<usize>,
    /// Dead peers that it knows of.
    pub lost: Vec<u32>,
    pub is_listening: bool,
    pub is_dead: bool,
    pub is_waking: bool,
    /// Messages that wait for its CPU.
    pub unread: VecDeque<MessageId>,
}

/// A rank's code runs in no time. What it costs is added to a backlog, and each operation is
/// issued only when the backlog ahead of it has been worked off.
#[derive(Default)]
pub(super) struct Processor {
    pub busy_until: Picos,
    /// The work that arrivals will cause once the rank looks.
    pub unseen: Picos,
    /// Operations that have been posted, with the time at which each is issued.
    pub backlog: VecDeque<(Picos, Op)>,
}

/// One rank's side of its link to another.
#[derive(Clone, Copy, Default)]
pub(super) struct LinkEnd {
    /// For each [`Via`].
    pub is_connected: [bool; 2],
    pub operations: u32,
}

/// A rank's payload bytes that await [`Await::Remote`](crate::Await::Remote), over the whole run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Awaited {
    pub posted: u64,
    /// Those whose completions it has polled.
    pub completed: u64,
}

/// What a rank has asked of its transports, over the whole run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The connections that it has made through its adapter.
    pub links: u64,
    /// Operations posted to its adapter.
    pub operations: u64,
    /// Operations posted to shared memory.
    pub local_operations: u64,
}

/// An operation, from its posting until nothing of it is under way.
pub(super) struct Op {
    /// The poster and its peer.
    pub ends: Ends,
    pub via: Via,
    pub token: Token,
    pub awaits: Await,
    pub transfer: Option<Transfer>,
    pub signal: Option<(Location, u64)>,
    pub stage: Stage,
}

#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub direction: Direction,
    pub from: Location,
    pub to: Location,
    pub len: usize,
}

pub(super) enum Stage {
    Asking,
    /// It has completed, and the kernel has its bytes, unless they are hollow.
    Buffered(Owner, Box<[u8]>),
    Answering,
}

impl Op {
    pub(super) fn name(&self) -> Name {
        (self.ends, self.via, self.token)
    }

    /// The bytes that it puts into a mailbox, beside its signal. Both ranks copy those.
    pub(super) fn message_len(&self) -> u64 {
        match (self.transfer, self.signal) {
            (Some(put), Some((word, _))) if put.to.region == word.region => put.len as u64,
            _ => 0,
        }
    }

    pub(super) fn is_get(&self) -> bool {
        self.transfer.is_some_and(|transfer| transfer.direction == Direction::Get)
    }
}
