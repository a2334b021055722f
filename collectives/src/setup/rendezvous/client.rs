//! One rank's side of the rendezvous. Rank 0 is a client of its own server too.

use std::time::Duration;

use bytes::Bytes;
use sidestep_util::units::Exact;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::config::Config;
use super::handshake::authenticate;
use super::link::{Link, LinkError};
use super::wire::Message;
use crate::Result;

const FIRST_BACKOFF: Duration = Duration::from_millis(2);
const LONGEST_BACKOFF: Duration = Duration::from_millis(200);

/// How long a connection may stay silent before this rank connects again.
const BANNER_TIME: Duration = Duration::from_secs(10);

/// How long the server may take to name the missing ranks.
const GRACE: Duration = Duration::from_secs(3);

pub(super) struct Client<'a> {
    config: &'a Config,
    link: Link,
    /// That of the first round, which includes the wait for rank 0.
    first_deadline: Option<Instant>,
}

impl<'a> Client<'a> {
    pub(super) fn new(config: &'a Config, link: Link) -> Self {
        Self { config, link, first_deadline: None }
    }

    /// Retries until rank 0 answers, as it may start last.
    pub(super) async fn connect(config: &'a Config) -> Result<Self> {
        let deadline = Instant::now() + config.timeout;
        let (mut pause, mut cause) = (FIRST_BACKOFF, String::from("no answer"));
        while let Ok(outcome) = timeout_at(deadline, connect_once(config)).await {
            match outcome {
                Ok(link) => return Ok(Self { config, link, first_deadline: Some(deadline) }),
                Err(passing @ (LinkError::Closed | LinkError::Io(_))) => {
                    cause = passing.to_string()
                }
                Err(lasting) => return Err(config.failure(lasting)),
            }
            if timeout_at(deadline, sleep(pause)).await.is_err() {
                break;
            }
            pause = LONGEST_BACKOFF.min(2 * pause);
        }
        let cause = format!("rank 0 did not answer in {}: {cause}", Exact(config.timeout));
        Err(config.time_out(vec![0], cause))
    }

    pub(super) async fn exchange(&mut self, mut outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let config = self.config;
        let deadline =
            self.first_deadline.take().unwrap_or_else(|| Instant::now() + config.timeout);
        if outgoing.iter().all(|payload| *payload == outgoing[0]) {
            outgoing.truncate(1);
        }
        let payloads = Message::Data(outgoing.into_iter().map(Bytes::from).collect());
        let Ok(answer) = timeout_at(deadline + GRACE, self.ask(&payloads, deadline)).await else {
            return Err(config.time_out(vec![0], "rank 0 stopped answering"));
        };
        match answer {
            Ok(Message::Data(payloads)) => Ok(payloads.into_iter().map(Into::into).collect()),
            Ok(Message::Failed { missing, cause }) if missing.is_empty() => {
                Err(config.failure(cause))
            }
            Ok(Message::Failed { missing, cause }) => Err(config.time_out(missing, cause)),
            Ok(_) => Err(config.failure(LinkError::OutOfTurn)),
            Err(LinkError::Wire(cause)) => Err(config.failure(cause)),
            Err(cause) => {
                Err(config.failure(format!("rank 0 left before the team was formed: {cause}")))
            }
        }
    }

    async fn ask(
        &mut self,
        payloads: &Message,
        deadline: Instant,
    ) -> std::result::Result<Message, LinkError> {
        // If the server has closed, its last message may still be there to read.
        if let Err(too_long @ LinkError::Wire(_)) = self.link.send(payloads).await {
            return Err(too_long);
        }
        if let Ok(answer) = timeout_at(deadline, self.link.receive()).await {
            return answer;
        }
        let _ = self.link.send(&Message::TimedOut).await;
        self.link.receive().await
    }
}

async fn connect_once(config: &Config) -> std::result::Result<Link, LinkError> {
    let mut link = Link::new(config.address.connect().await?);
    let banner = timeout(BANNER_TIME, link.expect_banner()).await;
    banner.map_err(|_| std::io::Error::other("something listens there, but says nothing"))??;
    authenticate(&mut link, &config.identity, &config.secret).await?;
    Ok(link.admitted())
}
