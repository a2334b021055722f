//! Runs the rendezvous on a thread of its own, for as long as a team takes to form.
//!
//! So the caller may be inside a tokio runtime or not, and the hub goes on answering while rank 0
//! opens its transports.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use tokio::runtime;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::config::Plan;
use super::guest::Guest;
use super::hub::Hub;
use crate::Result;
use crate::engine::help_all_teams;
use crate::setup::Bootstrap;

/// A peer may come only once this process has done its part in an older team's request.
const HELP_INTERVAL: Duration = Duration::from_millis(1);

type Letters = Vec<Vec<u8>>;

struct Session<'a> {
    plan: &'a Plan,
    requests: UnboundedSender<Letters>,
    answers: mpsc::Receiver<Result<Letters>>,
}

impl Bootstrap for Session<'_> {
    fn rank(&self) -> usize {
        self.plan.card.rank
    }

    fn size(&self) -> usize {
        self.plan.card.size
    }

    fn exchange(&mut self, outgoing: Letters) -> Result<Letters> {
        // A thread that has ended has left its error among the answers.
        let _ = self.requests.send(outgoing);
        loop {
            match self.answers.recv_timeout(HELP_INTERVAL) {
                Ok(answer) => return answer,
                Err(RecvTimeoutError::Timeout) => help_all_teams(),
                Err(_) => return Err(self.plan.failure("the rendezvous is over")),
            }
        }
    }
}

/// Lends `work` the way to the other ranks. No socket outlasts the call.
pub(super) fn run<T>(plan: &Plan, work: impl FnOnce(&mut dyn Bootstrap) -> Result<T>) -> Result<T> {
    let _guard = sidestep_util::StdioGuard::hold();
    let (requests, inbox) = unbounded_channel();
    let (outbox, answers) = mpsc::channel();
    let talk = move || {
        let outcome = match runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let outcome = runtime.block_on(take_part(plan, inbox, &outbox));
                // A name lookup cannot be cancelled, and is not worth waiting for.
                runtime.shutdown_background();
                outcome
            }
            Err(cause) => Err(plan.failure(cause)),
        };
        let _ = outcome.map_err(|error| outbox.send(Err(error)));
    };
    thread::scope(|scope| {
        let shelter = sidestep_util::Shelter::enter();
        let thread = thread::Builder::new().name("sidestep-meet".into()).spawn_scoped(scope, talk);
        drop(shelter);
        thread.map_err(|cause| plan.failure(format!("cannot start a thread: {cause}")))?;
        work(&mut Session { plan, requests, answers })
    })
}

async fn take_part(
    plan: &Plan,
    inbox: UnboundedReceiver<Letters>,
    outbox: &mpsc::Sender<Result<Letters>>,
) -> Result<()> {
    if plan.card.rank != 0 {
        return relay(Guest::arrive(plan).await?, inbox, outbox).await;
    }
    let (hub, link) = Hub::open(plan).await?;
    tokio::join!(relay(Guest::new(plan, link), inbox, outbox), hub.serve()).0
}

async fn relay(
    mut guest: Guest<'_>,
    mut inbox: UnboundedReceiver<Letters>,
    outbox: &mpsc::Sender<Result<Letters>>,
) -> Result<()> {
    while let Some(outgoing) = inbox.recv().await {
        let _ = outbox.send(Ok(guest.exchange(outgoing).await?));
    }
    Ok(())
}

/// The only rank of a team, which needs no address.
pub(super) struct Alone;

impl Bootstrap for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn exchange(&mut self, outgoing: Letters) -> Result<Letters> {
        Ok(outgoing)
    }
}
