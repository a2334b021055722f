//! A call in which nothing moves: saying whom it waits for, and giving up on them.

use std::time::Duration;

use sidestep_transport::flow::Nanos;
use sidestep_util::warn;

use super::Engine;
use super::failure::Cause;
use crate::Member;
use crate::observe::{Awaited, Due, Waiting, Watchdog};

/// What a peer that is in the call gets at least to answer a farewell, on a busy machine too.
const LEAST_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Stall {
    /// The team's name in messages.
    name: String,
    /// The call in which nothing has moved since the watchdog began, or 0.
    call: u64,
    watchdog: Watchdog,
    /// Whether the report shows a wait.
    is_noted: bool,
}

impl Stall {
    #[inline]
    pub(crate) fn restart(&mut self) {
        self.call = 0;
    }
}

impl Engine {
    pub(crate) fn set_name(&mut self, name: &str) {
        name.clone_into(&mut self.stall.name);
        self.meter.stats().inspect(|stats| stats.set_name(name));
    }

    /// The open call has moved, or ended well.
    #[inline]
    pub(crate) fn note_movement(&mut self) {
        self.stall.restart();
        if self.stall.is_noted {
            self.note(None);
        }
    }

    /// `needed` are the peers that the open call is not through with.
    pub(crate) fn check_stall(&mut self, needed: &[usize], now: Nanos) {
        if std::mem::replace(&mut self.stall.call, self.call.number) != self.call.number {
            self.stall.watchdog = Watchdog::default();
        }
        let due = self.stall.watchdog.check(now, self.context.settings());
        let has_failed = self.health.has_failed();
        let awaited = if has_failed { &self.holders() } else { needed };
        if due == Due::Nothing || awaited.is_empty() {
            return;
        }
        // In a later round, a peer may be in the call and wait for others itself.
        let is_entry = self.rounds.relay.as_ref().is_none_or(|relay| relay.is_in_first_round());
        let (absent, unfinished): (Vec<_>, _) =
            awaited.iter().partition(|&&index| is_entry && self.pairs[index].awaits_header());
        let waiting = self.waiting(&absent, &unfinished);
        let account = format!("{} {waiting}", self.members[self.call.rank]);
        self.note(Some(waiting));
        match due {
            Due::Nothing | Due::Note => {}
            Due::Warning => {
                self.context.recorder().write_in_call();
                warn(account);
            }
            Due::TimeOut if !has_failed => {
                let indices = if absent.is_empty() { unfinished } else { absent };
                let awaited = indices.iter().map(|&it| self.wiring.endpoints[it].peer).collect();
                self.fail(Cause::TimedOut {
                    rank: self.call.rank,
                    awaited,
                    account: Some(account.into()),
                });
            }
            Due::TimeOut if self.stall.watchdog.waited < LEAST_GRACE || self.forsake_windows() => {}
            Due::TimeOut => {
                let last_words = format!(
                    "{}; the process aborts, because the call's buffers cannot be taken back: \
                     {account}",
                    self.error()
                );
                self.context.recorder().fail(&last_words);
                warn(last_words);
                std::process::abort();
            }
        }
    }

    fn waiting(&self, absent: &[usize], unfinished: &[usize]) -> Waiting {
        let awaited = |&index: &usize| {
            let Member { world_rank, host, pid, .. } =
                &self.members[self.wiring.endpoints[index].peer];
            Awaited { rank: *world_rank, host: host.to_string(), pid: *pid }
        };
        Waiting {
            communicator: self.stall.name.clone(),
            size: self.size(),
            call: self.programs_call(),
            seconds: self.stall.watchdog.waited.as_secs_f64(),
            absent: absent.iter().map(awaited).collect(),
            unfinished: unfinished.iter().map(awaited).collect(),
        }
    }

    #[cold]
    fn note(&mut self, waiting: Option<Waiting>) {
        self.stall.is_noted = waiting.is_some();
        self.meter.stats().inspect(|stats| stats.set_waiting(waiting));
        self.publish_counters();
    }
}
