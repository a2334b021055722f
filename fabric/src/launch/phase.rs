//! The phases of a launch, their time limits, and the processes that each starts for a rank.

use std::process::Command;
use std::time::Duration;
use std::{env, io};

use super::store::Attempt;
use crate::Spec;

/// How long a program has between SIGTERM and SIGKILL.
pub(super) const GRACE: Duration = Duration::from_secs(2);
/// How much longer than the time-out other processes wait for the leading one to end the job.
pub(super) const SLACK: Duration = Duration::from_secs(30);
const LEAST_FOR_CHECKS: Duration = Duration::from_secs(60);
const FOR_EVER: Duration = Duration::from_secs(1 << 32);

/// The launcher is started twice, so that no rank runs the program unless every node has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Check,
    Run,
}

impl Phase {
    pub(super) const ALL: [Self; 2] = [Self::Check, Self::Run];

    pub(super) fn name(self) -> &'static str {
        if self == Self::Check { "check" } else { "run" }
    }

    /// A short program may still have nodes that are slow to reach.
    pub(super) fn limit(self, spec: &Spec) -> Duration {
        match self {
            Self::Check => spec.join_timeout().max(LEAST_FOR_CHECKS),
            Self::Run => spec.timeout.unwrap_or(FOR_EVER),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Guard,
    Supervisor,
    Checker,
}

pub(super) const ROLES: [(&str, Role); 3] =
    [("guard", Role::Guard), ("supervisor", Role::Supervisor), ("checker", Role::Checker)];

pub(super) fn own_command(role: Role, phase: Phase, attempt: &Attempt) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["fabric", "rank", ROLES[role as usize].0, phase.name()]).arg(&attempt.0);
    Ok(command)
}
