//! How any process of a launch stops the whole job.

use serde::{Deserialize, Serialize};

use super::store::Attempt;
use crate::Fault;

const ABORT: &str = "abort.json";

/// Why a job stopped early. The first to be published counts, and tells every node to stop.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Abort {
    pub cause: Cause,
    pub reason: String,
    pub exit_code: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Cause {
    Rank,
    Placement,
    Launcher,
    Timeout,
    Interrupt,
}

impl Abort {
    pub(super) fn new(cause: Cause, reason: impl Into<String>) -> Self {
        Self { cause, reason: reason.into(), exit_code: None }
    }

    pub(super) fn published(attempt: &Attempt) -> Option<Self> {
        attempt.read(ABORT).ok()
    }

    /// Returns the one that counts.
    pub(super) fn publish(self, attempt: &Attempt) -> Self {
        let _ = attempt.publish(ABORT, &self);
        Self::published(attempt).unwrap_or(self)
    }

    pub(super) fn fault(self) -> Fault {
        let code = match self.cause {
            Cause::Rank => "rank_failed",
            Cause::Placement => "placement_mismatch",
            Cause::Launcher => "launch_failed",
            Cause::Timeout => "timeout",
            Cause::Interrupt => "interrupted",
        };
        Fault::new(code, self.reason)
    }
}
