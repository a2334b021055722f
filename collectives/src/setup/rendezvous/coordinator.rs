//! What the server decides: who may join, who gets which payloads, and who is to blame. No I/O.

use std::net::IpAddr;

use bytes::Bytes;

use super::key;
use super::wire::{Identity, Message};

/// A message names no more runs of ranks than this.
const MOST_RUNS: usize = 20;

#[derive(Clone, Default)]
struct Member {
    has_joined: bool,
    /// Rank 0 has none.
    origin: Option<IpAddr>,
    /// What it has posted in this round.
    payloads: Option<Vec<Bytes>>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    Wait,
    /// The round is over. Each rank gets its own row.
    Deliver(Vec<Vec<Bytes>>),
    /// The rendezvous is over. Every rank gets this.
    End(Message),
}

pub(super) struct Coordinator {
    host: Identity,
    members: Vec<Member>,
    joined: usize,
    posted: usize,
    /// It may explain a missing rank.
    last_trouble: Option<String>,
}

impl Coordinator {
    /// Rank 0 is a member from the start.
    pub(super) fn new(host: &Identity) -> Self {
        let mut members = vec![Member::default(); host.size];
        members[0].has_joined = true;
        Self { host: host.clone(), members, joined: 1, posted: 0, last_trouble: None }
    }

    pub(super) fn absent(&self) -> usize {
        self.members.len() - self.joined
    }

    pub(super) fn note(&mut self, trouble: String) {
        self.last_trouble = Some(trouble);
    }

    /// Admits a rank, or says why not. A stranger learns nothing about the job.
    pub(super) fn admit(
        &mut self,
        identity: &Identity,
        origin: IpAddr,
        knows_secret: bool,
    ) -> Result<(), String> {
        let (rank, size) = (identity.rank, self.members.len());
        let objection = if !knows_secret {
            format!(
                "its secret is not rank 0's. Unless all ranks have one user and one ~/{}, set \
                 SIDESTEP_RENDEZVOUS_SECRET to the same random text on each",
                key::FILE_NAME
            )
        } else if identity.job != self.host.job {
            format!("it belongs to the job `{}`, and rank 0 to `{}`", identity.job, self.host.job)
        } else if identity.size != size || rank >= size {
            format!("it is one of {} ranks, and rank 0 one of {size}", identity.size)
        } else if identity.has_met != self.host.has_met {
            "it was not in rank 0's last team there. A team of other processes needs another \
             SIDESTEP_RENDEZVOUS_JOB"
                .into()
        } else if self.members[rank].has_joined {
            format!("{} is there already", self.name(rank))
        } else {
            self.members[rank] = Member { has_joined: true, origin: Some(origin), payloads: None };
            self.joined += 1;
            return Ok(());
        };
        let refusal = format!("rank {rank} from {origin} was turned away, as {objection}");
        self.note(refusal.clone());
        Err(refusal)
    }

    pub(super) fn on_message(&mut self, rank: usize, message: Message) -> Decision {
        let (size, has_posted) = (self.members.len(), self.members[rank].payloads.is_some());
        match message {
            Message::Data(payloads) if !has_posted && [1, size].contains(&payloads.len()) => {
                self.members[rank].payloads = Some(payloads);
                self.posted += 1;
                if self.posted == size { self.deliver() } else { Decision::Wait }
            }
            Message::TimedOut if has_posted => self.time_out(),
            // The payloads that it waits for are on their way.
            Message::TimedOut => Decision::Wait,
            _ => self.on_loss(rank, "it sent a message out of turn"),
        }
    }

    /// This is also how a good rendezvous ends: ranks that have their team read no further.
    pub(super) fn on_loss(&self, rank: usize, cause: &str) -> Decision {
        let cause = format!("{} left before the team was formed: {cause}", self.name(rank));
        Decision::End(Message::Failed { missing: Vec::new(), cause })
    }

    fn deliver(&mut self) -> Decision {
        self.posted = 0;
        let posts: Vec<_> =
            self.members.iter_mut().filter_map(|member| member.payloads.take()).collect();
        let row = |to: usize| posts.iter().map(|post| post[to % post.len()].clone()).collect();
        Decision::Deliver((0..posts.len()).map(row).collect())
    }

    fn time_out(&self) -> Decision {
        let is_full = self.absent() == 0;
        let is_missing =
            |member: &Member| if is_full { member.payloads.is_none() } else { !member.has_joined };
        let missing: Vec<_> =
            (0..self.members.len()).filter(|&rank| is_missing(&self.members[rank])).collect();
        let who = format!("{} of {}", name_all(&missing), self.members.len());
        let cause = match &self.last_trouble {
            _ if is_full => format!("{who} arrived, and then stopped answering"),
            Some(trouble) => format!("{who} did not arrive; {trouble}"),
            None => format!("{who} did not arrive"),
        };
        Decision::End(Message::Failed { missing, cause })
    }

    fn name(&self, rank: usize) -> String {
        match self.members[rank].origin {
            Some(origin) => format!("rank {rank} from {origin}"),
            None => format!("rank {rank}"),
        }
    }
}

/// Such as "ranks 2, 8-15". They are in order.
pub(super) fn name_all(ranks: &[usize]) -> String {
    let mut runs = ranks.chunk_by(|rank, next| rank + 1 == *next);
    let spell = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let named: Vec<_> = runs.by_ref().take(MOST_RUNS).map(spell).collect();
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    match runs.flatten().count() {
        0 => format!("{noun} {}", named.join(", ")),
        more => format!("{noun} {} and {more} more", named.join(", ")),
    }
}
