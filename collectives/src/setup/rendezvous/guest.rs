//! One rank's side of the meeting. Rank 0 is a guest of its own hub too.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::config::Plan;
use super::handshake::apply;
use super::link::{Link, LinkError};
use super::wire::Message;
use crate::Result;
use crate::settings::Spelt;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// How long a connection may stay silent before this rank calls again.
const BANNER_TIME: Duration = Duration::from_secs(10);

/// How long the hub may take to name the missing ranks.
const GRACE: Duration = Duration::from_secs(3);

pub(super) struct Guest<'a> {
    plan: &'a Plan,
    link: Link,
    /// That of the first round, which includes the wait for rank 0.
    first_deadline: Option<Instant>,
}

impl<'a> Guest<'a> {
    pub(super) fn new(plan: &'a Plan, link: Link) -> Self {
        Self { plan, link, first_deadline: None }
    }

    /// Calls until rank 0 answers, as it may start last.
    pub(super) async fn arrive(plan: &'a Plan) -> Result<Self> {
        let deadline = Instant::now() + plan.timeout;
        let (mut pause, mut cause) = (FIRST_PAUSE, String::from("no answer"));
        while let Ok(outcome) = timeout_at(deadline, call(plan)).await {
            match outcome {
                Ok(Ok(link)) => return Ok(Self { plan, link, first_deadline: Some(deadline) }),
                Ok(Err(refusal)) => return Err(plan.failure(refusal)),
                Err(passing @ (LinkError::Closed | LinkError::Io(_))) => {
                    cause = passing.to_string()
                }
                Err(lasting) => return Err(plan.failure(lasting)),
            }
            if timeout_at(deadline, sleep(pause)).await.is_err() {
                break;
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        let cause = format!("rank 0 did not answer in {}: {cause}", Spelt(plan.timeout));
        Err(plan.time_out(vec![0], cause))
    }

    pub(super) async fn exchange(&mut self, mut outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let plan = self.plan;
        let deadline = self.first_deadline.take().unwrap_or_else(|| Instant::now() + plan.timeout);
        if outgoing.iter().all(|letter| *letter == outgoing[0]) {
            outgoing.truncate(1);
        }
        let letters = Message::Letters(outgoing.into_iter().map(Bytes::from).collect());
        let Ok(answer) = timeout_at(deadline + GRACE, self.ask(&letters, deadline)).await else {
            return Err(plan.time_out(vec![0], "rank 0 stopped answering"));
        };
        match answer {
            Ok(Message::Letters(letters)) => Ok(letters.into_iter().map(Into::into).collect()),
            Ok(Message::Failed { missing, cause }) if missing.is_empty() => {
                Err(plan.failure(cause))
            }
            Ok(Message::Failed { missing, cause }) => Err(plan.time_out(missing, cause)),
            Ok(_) => Err(plan.failure(LinkError::OutOfTurn)),
            Err(LinkError::Wire(cause)) => Err(plan.failure(cause)),
            Err(cause) => {
                Err(plan.failure(format!("rank 0 left before the team was formed: {cause}")))
            }
        }
    }

    async fn ask(
        &mut self,
        letters: &Message,
        deadline: Instant,
    ) -> std::result::Result<Message, LinkError> {
        // If the hub has closed, its last word may still be there to read.
        if let Err(too_long @ LinkError::Wire(_)) = self.link.send(letters).await {
            return Err(too_long);
        }
        if let Ok(answer) = timeout_at(deadline, self.link.receive()).await {
            return answer;
        }
        let _ = self.link.send(&Message::Impatient).await;
        self.link.receive().await
    }
}

/// The inner error says why this rank may not join.
async fn call(plan: &Plan) -> std::result::Result<std::result::Result<Link, String>, LinkError> {
    let mut link = Link::new(plan.address.connect().await?);
    let banner = timeout(BANNER_TIME, link.expect_banner()).await;
    banner.map_err(|_| std::io::Error::other("something listens there, but says nothing"))??;
    Ok(apply(&mut link, &plan.card, &plan.secret).await?.map(|()| link.admitted()))
}
