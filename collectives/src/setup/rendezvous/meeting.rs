//! What the hub decides: who may join, who gets which letters, and who is to blame. No I/O.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use bytes::Bytes;

use super::key;
use super::wire::{Card, Message};

/// A message names no more stretches of ranks than this.
const MOST_STRETCHES: usize = 20;

#[derive(Clone, Default)]
struct Seat {
    is_taken: bool,
    /// Rank 0 has none.
    origin: Option<IpAddr>,
    /// What it has posted in this round.
    letters: Option<Vec<Bytes>>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    Wait,
    /// The round is over. Each rank gets its own row.
    Deliver(Vec<Vec<Bytes>>),
    /// The meeting is over. Every rank gets this.
    End(Message),
}

pub(super) struct Meeting {
    job: String,
    has_met: bool,
    seats: Vec<Seat>,
    seated: usize,
    posted: usize,
    /// It may explain a missing rank.
    last_trouble: Option<String>,
}

impl Meeting {
    /// Rank 0 has its seat from the start.
    pub(super) fn new(host: &Card) -> Self {
        let mut seats = vec![Seat::default(); host.size];
        seats[0].is_taken = true;
        Self {
            job: host.job.clone(),
            has_met: host.has_met,
            seats,
            seated: 1,
            posted: 0,
            last_trouble: None,
        }
    }

    pub(super) fn empty_seats(&self) -> usize {
        self.seats.len() - self.seated
    }

    pub(super) fn note(&mut self, trouble: String) {
        self.last_trouble = Some(trouble);
    }

    /// Gives a seat, or says why not. A stranger learns nothing about the job.
    pub(super) fn admit(
        &mut self,
        card: &Card,
        origin: IpAddr,
        knows_secret: bool,
    ) -> Result<(), String> {
        let (rank, size) = (card.rank, self.seats.len());
        let objection = if !knows_secret {
            format!(
                "its secret is not rank 0's. Unless all ranks have one user and one ~/{}, set \
                 SIDESTEP_RENDEZVOUS_SECRET to the same random text on each",
                key::FILE_NAME
            )
        } else if card.job != self.job {
            format!("it belongs to the job `{}`, and rank 0 to `{}`", card.job, self.job)
        } else if card.size != size || rank >= size {
            format!("it is one of {} ranks, and rank 0 one of {size}", card.size)
        } else if card.has_met != self.has_met {
            "it was not in rank 0's last team there. A team of other processes needs another \
             SIDESTEP_RENDEZVOUS_JOB"
                .into()
        } else if self.seats[rank].is_taken {
            format!("{} is there already", self.name(rank))
        } else {
            self.seats[rank] = Seat { is_taken: true, origin: Some(origin), letters: None };
            self.seated += 1;
            return Ok(());
        };
        let refusal = format!("rank {rank} from {origin} was turned away, as {objection}");
        self.note(refusal.clone());
        Err(refusal)
    }

    pub(super) fn hear(&mut self, rank: usize, message: Message) -> Decision {
        let (size, has_posted) = (self.seats.len(), self.seats[rank].letters.is_some());
        match message {
            Message::Letters(letters) if !has_posted && [1, size].contains(&letters.len()) => {
                self.seats[rank].letters = Some(letters);
                self.posted += 1;
                if self.posted == size { self.deliver() } else { Decision::Wait }
            }
            Message::Impatient if has_posted => self.time_out(),
            // The letters that it waits for are on their way.
            Message::Impatient => Decision::Wait,
            _ => self.lose(rank, "it sent a message out of turn"),
        }
    }

    /// This is also how a good meeting ends: ranks that have their team read no further.
    pub(super) fn lose(&self, rank: usize, cause: &str) -> Decision {
        let cause = format!("{} left before the team was formed: {cause}", self.name(rank));
        Decision::End(Message::Failed { missing: Vec::new(), cause })
    }

    fn deliver(&mut self) -> Decision {
        self.posted = 0;
        let posts: Vec<_> = self.seats.iter_mut().filter_map(|seat| seat.letters.take()).collect();
        let row = |to: usize| posts.iter().map(|post| post[to % post.len()].clone()).collect();
        Decision::Deliver((0..posts.len()).map(row).collect())
    }

    fn time_out(&self) -> Decision {
        let is_full = self.empty_seats() == 0;
        let is_missing =
            |seat: &Seat| if is_full { seat.letters.is_none() } else { !seat.is_taken };
        let missing: Vec<_> =
            (0..self.seats.len()).filter(|&rank| is_missing(&self.seats[rank])).collect();
        let who = format!("{} of {}", name_all(&missing), self.seats.len());
        let cause = match &self.last_trouble {
            _ if is_full => format!("{who} arrived, and then stopped answering"),
            Some(trouble) => format!("{who} did not arrive; {trouble}"),
            None => format!("{who} did not arrive"),
        };
        Decision::End(Message::Failed { missing, cause })
    }

    fn name(&self, rank: usize) -> String {
        match self.seats[rank].origin {
            Some(origin) => format!("rank {rank} from {origin}"),
            None => format!("rank {rank}"),
        }
    }
}

/// Such as "ranks 2, 8-15". They are in order.
pub(super) fn name_all(ranks: &[usize]) -> String {
    let stretches = ranks.chunk_by(|rank, next| rank + 1 == *next);
    let mut stretches = stretches.map(|stretch| stretch[0]..=stretch[stretch.len() - 1]);
    let spell = |stretch: RangeInclusive<usize>| match stretch.into_inner() {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    let named: Vec<_> = stretches.by_ref().take(MOST_STRETCHES).map(spell).collect();
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    match stretches.flatten().count() {
        0 => format!("{noun} {}", named.join(", ")),
        more => format!("{noun} {} and {more} more", named.join(", ")),
    }
}
