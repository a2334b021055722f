//! What runs in the place of each rank: `sidestep fabric rank ROLE PHASE ATTEMPT`.
//!
//! A launcher ends a rank by signalling its process group, which misses whatever left the group.
//! So the launcher's child is only a *guard*. Its child, the *supervisor*, leaves the group,
//! outlives even a SIGKILL to it, and clears up. That one's child is the program or the *checker*.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io, thread};

use rustix::process::{getpgrp, setpgid};
use signal_hook::consts::{SIGTERM, SIGUSR1, SIGUSR2};

use super::abort::{Abort, Cause};
use super::job::Job;
use super::phase::{GRACE, Phase, ROLES, Role, SLACK, own_command};
use super::reaper::{Reaper, exit_code};
use super::store::{Attempt, JOB, JOINED, RANK_REPORTS, check_file, mark};
use crate::honesty::{NodeCheck, Probe, RankCheck, program};
use crate::names::Here;
use crate::{Level, scan, sim};

/// One rank's part in the fixed allreduce.
#[derive(Debug)]
pub struct Probing<'a> {
    /// Where rank 0 listens, as `host:port`.
    pub address: &'a str,
    /// Shared by this launch's ranks only.
    pub secret: &'a str,
    pub rank: usize,
    pub size: usize,
    /// How long to wait for them.
    pub timeout: Duration,
    /// The length of each rank's vector.
    pub bytes: usize,
    /// Decides the data.
    pub seed: u64,
    /// Whether to take digests of the blocks.
    pub wants_pairs: bool,
}

/// Runs the allreduce. This crate does not depend on the collectives.
pub type Prober = fn(&Probing<'_>) -> Result<Probe, String>;

/// Plays a role, and returns the status to exit with.
pub fn rank(role: &str, phase: &str, attempt: &Path, prober: Prober) -> io::Result<u8> {
    let role = ROLES.into_iter().find(|(name, _)| *name == role).map(|(_, role)| role);
    let phase = Phase::ALL.into_iter().find(|known| known.name() == phase);
    let (Some(role), Some(phase)) = (role, phase) else {
        return Err(io::Error::other("this command is for `sidestep fabric launch` to run"));
    };
    let rank = Rank::open(Attempt(attempt.into()))?;
    if role == Role::Checker {
        return rank.check(prober).map(|()| 0);
    }
    // Batch systems send these to warn a program, which gets them too.
    for signal in [SIGUSR1, SIGUSR2] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let mut reaper = Reaper::new()?;
    if role == Role::Supervisor {
        rank.supervise(&mut reaper, phase)?;
        reaper.end(GRACE);
    } else {
        reaper.start(&mut own_command(Role::Supervisor, phase, &rank.attempt)?)?;
        reaper.wait(rank.job.limits[phase as usize] + 2 * SLACK);
        reaper.end(2 * GRACE);
    }
    Ok(reaper.failure().map_or(0, exit_code))
}

struct Rank {
    attempt: Attempt,
    job: Job,
    number: usize,
    node: usize,
    local: usize,
}

impl Rank {
    fn open(attempt: Attempt) -> io::Result<Self> {
        let host = sidestep_util::hostname();
        let job: Job = attempt.read(JOB).map_err(|cause| {
            let folder = &attempt.0;
            io::Error::other(format!("{host} cannot read the job in {folder:?}: {cause}; give a --store that all nodes share"))
        })?;
        if job.version != env!("CARGO_PKG_VERSION") {
            return Err(io::Error::other(format!("{host} does not have Sidestep {}", job.version)));
        }
        let number = env::var(&job.rank_variable).ok().and_then(|text| text.parse().ok());
        let place = number.and_then(|number| Some((number, job.locate(number)?)));
        let (number, (node, local)) = place.ok_or_else(|| {
            io::Error::other(format!(
                "the launcher gave no rank of the plan in {}",
                job.rank_variable
            ))
        })?;
        Ok(Self { attempt, job, number, node, local })
    }

    fn supervise(&self, reaper: &mut Reaper, phase: Phase) -> io::Result<()> {
        let (names, here) = (&self.job.nodes[self.node].names, Here::find());
        // Not left to the verdict, as the probe would first wait for rank 0 on the wrong node.
        if names.exclude(&here, &self.job.all_names) {
            let within = here.slurm.map_or(String::new(), |name| format!(" (Slurm's {name:?})"));
            let reason = format!(
                "rank {} is planned for {:?}, and started on {:?}{within}; if that is the same \
                 node, scan it again",
                self.number, names.id, here.host
            );
            return Err(self.abort_job(Cause::Placement, reason));
        }
        let who = format!("rank {} on {:?}", self.number, names.id);
        let mut command = self.command(phase)?;
        command.process_group(getpgrp().as_raw_nonzero().get());
        setpgid(None, None)?;
        if let Err(cause) = reaper.start(&mut command) {
            let reason = format!("{who} cannot start in {:?}: {cause}", self.job.directory);
            return Err(self.abort_job(Cause::Rank, reason));
        }
        // The launch ends the job at its time-out. This is for a node that is cut off from it.
        reaper.wait(self.job.limits[phase as usize] + SLACK);
        let failure = reaper.failure();
        if failure.is_none() && reaper.is_idle() && !reaper.is_signalled() {
            return Ok(());
        }
        if failure.is_none_or(|status| status.signal() == Some(SIGTERM)) {
            // Most likely another rank failed, and is about to say so.
            thread::sleep(Duration::from_millis(200));
        }
        let when = if phase == Phase::Check { " during the checks" } else { "" };
        let how = failure.map_or("was stopped".into(), |status| format!("ended with {status}"));
        let abort = Abort::new(Cause::Rank, format!("{who} {how}{when}"));
        Abort { exit_code: failure.map(exit_code), ..abort }.publish(&self.attempt);
        Ok(())
    }

    fn abort_job(&self, cause: Cause, reason: String) -> io::Error {
        io::Error::other(Abort::new(cause, reason).publish(&self.attempt).reason)
    }

    fn command(&self, phase: Phase) -> io::Result<Command> {
        let (job, node) = (&self.job, &self.job.nodes[self.node]);
        let mut command = match phase {
            Phase::Check => own_command(Role::Checker, phase, &self.attempt)?,
            Phase::Run => Command::new(env::current_exe()?),
        };
        for (name, _) in env::vars_os().filter(|(name, _)| sim::is_inject(&name.to_string_lossy()))
        {
            command.env_remove(name);
        }
        command.envs(job.forwarded.iter().filter(|(name, _)| env::var_os(name).is_none()));
        command.envs(&job.planned).envs(&node.planned).envs(&job.asked);
        let numbers = [
            ("RANK", self.number),
            ("WORLD_SIZE", job.world_size()),
            ("LOCAL_RANK", self.local),
            ("LOCAL_WORLD_SIZE", node.ranks),
            ("GROUP_RANK", self.node),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        // Ranks of different nodes then never share memory, even where containers would let them.
        command.env("SIDESTEP_NODE", format!("node-{}", self.node)).current_dir(&job.directory);
        if phase == Phase::Run {
            command.env("SIDESTEP_REPORT", self.attempt.0.join(RANK_REPORTS));
            command.args(["run", "--"]).arg(&job.program).args(self.arguments()?);
        }
        Ok(command)
    }

    /// As under torchrun, a node that has a launch of its own has its own arguments.
    fn arguments(&self) -> io::Result<Vec<String>> {
        match self.attempt.read(&mark(JOINED, self.node)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(self.job.arguments.clone()),
            own => own,
        }
    }

    /// What goes wrong here is evidence and no failure, or other ranks would be killed before
    /// they had written theirs.
    fn check(&self, prober: Prober) -> io::Result<()> {
        let (job, node) = (&self.job, &self.job.nodes[self.node]);
        let inspect = || NodeCheck {
            program: program::digest_of(&job.program),
            found: if node.needs_rescan {
                Some(scan::scan(&node.names.id).report)
            } else {
                node.needs_ports.then(|| scan::rdma_only(&node.names.id).report)
            },
            is_rescan: node.needs_rescan,
        };
        let probing = Probing {
            address: &job.probe_address,
            secret: &job.secret,
            rank: self.number,
            size: job.world_size(),
            // Short of the launch's own, so that the result can name the ranks that never came.
            timeout: job.limits[Phase::Check as usize].mul_f64(0.8),
            bytes: job.probe_bytes,
            seed: job.seed,
            wants_pairs: job.level >= Level::L2,
        };
        let here = Here::find();
        let check = RankCheck {
            is_recognised: node.names.include(&here),
            host: here.host,
            node: (self.local == 0).then(inspect),
            probe: (job.level >= Level::L1).then(|| prober(&probing)),
        };
        self.attempt.publish(&check_file(self.number), &check)
    }
}
