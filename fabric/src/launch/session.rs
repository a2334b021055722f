//! Runs the phases of a launch, and keeps the nodes of a torchrun-style launch in step.
//!
//! Node 0 leads. It marks in the attempt's folder when a phase starts, and the others mark when
//! they have joined and when their ranks have ended.

use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use super::abort::{Abort, Cause};
use super::heartbeat::Heartbeat;
use super::job::{Job, Options};
use super::phase::{GRACE, Phase, SLACK};
use super::reaper::{Reaper, exit_code};
use super::store::{Attempt, JOB, JOINED, RESULT, mark};
use crate::fault::name_some;
use crate::{Digest, Fault, Outcome, Plan};

pub(super) struct Session<'a> {
    pub plan: &'a Plan<'a>,
    pub options: &'a Options,
    pub attempt: &'a Attempt,
    pub reaper: Reaper,
    pub node_rank: usize,
    pub heartbeat: Heartbeat,
}

fn start_mark(phase: Phase) -> String {
    format!("nodes/start-{}", phase.name())
}

/// Quick at first, and then easy on a shared file system.
fn pause(start: Instant) -> Duration {
    (start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_secs(1))
}

impl Session<'_> {
    /// Waits for the other nodes to join.
    pub(super) fn gather(&mut self) -> Result<(), Abort> {
        let late = |session: &Self| {
            let nodes = name_some(session.unmarked(JOINED));
            format!("node {nodes} did not join; each needs the same spec, and the same --store")
        };
        self.wait(self.plan.spec().join_timeout(), late, |session| session.all_marked(JOINED))
    }

    /// Runs a phase on every node.
    pub(super) fn lead(&mut self, phase: Phase) -> Result<(), Abort> {
        self.publish(&start_mark(phase))?;
        let ran = self.run(phase, Duration::ZERO);
        // The result says that the job is over, so the other nodes must have cleared up.
        let start = Instant::now();
        while !self.all_marked(phase.name()) && start.elapsed() < 4 * GRACE {
            self.reaper.poll(pause(start));
        }
        ran
    }

    fn run(&mut self, phase: Phase, slack: Duration) -> Result<(), Abort> {
        let timeout = phase.limit(self.plan.spec());
        let what = if phase == Phase::Check { "the checks" } else { "the program" };
        let ran = self.start(phase).and_then(|()| {
            let late = |_: &Self| format!("{what} had not ended after {timeout:?} (timeout_s)");
            self.wait(timeout + slack, late, |session| {
                session.reaper.is_idle() && session.all_marked(phase.name())
            })
        });
        let has_failed = ran.as_ref().is_err_and(|abort| abort.cause == Cause::Rank);
        if has_failed && self.options.launcher.family().is_some() {
            // Most launchers now end the job by themselves, and pass on the ranks' last words.
            self.reaper.wait(GRACE);
        }
        self.reaper.end(3 * GRACE);
        ran
    }

    fn start(&mut self, phase: Phase) -> Result<(), Abort> {
        let Self { plan, options, attempt, reaper, node_rank, .. } = self;
        let mut start = || {
            for mut command in options.launcher.commands(plan, *node_rank, phase, attempt)? {
                // Out of the terminal's group, so that Ctrl-C reaches it once, and through us.
                command.process_group(0);
                // Reading the terminal from there would stop the launcher.
                if phase == Phase::Check || io::stdin().is_terminal() {
                    command.stdin(Stdio::null());
                }
                if options.keeps_stdout_free {
                    command.stdout(io::stderr());
                }
                reaper.start(&mut command)?;
            }
            Ok(())
        };
        start().map_err(|cause: io::Error| {
            self.end(Cause::Launcher, format!("cannot start the ranks: {cause}"))
        })
    }

    fn wait(
        &mut self,
        limit: Duration,
        late: impl Fn(&Self) -> String,
        is_done: impl Fn(&Self) -> bool,
    ) -> Result<(), Abort> {
        let start = Instant::now();
        loop {
            // Asked first, since whoever fails says so before it is done.
            let is_done = is_done(self);
            if let Some(abort) = Abort::published(self.attempt) {
                return Err(abort);
            } else if self.reaper.is_signalled() {
                return Err(self.end(Cause::Interrupt, "a signal stopped the launch".into()));
            } else if let Some(status) = self.reaper.failure() {
                let reason = format!("the launcher ended with {status}; see its output");
                let abort = Abort::new(Cause::Launcher, reason);
                return Err(
                    Abort { exit_code: Some(exit_code(status)), ..abort }.publish(self.attempt)
                );
            } else if is_done {
                return Ok(());
            } else if start.elapsed() >= limit {
                return Err(self.end(Cause::Timeout, late(self)));
            } else if let Some(node) = self.silent_node() {
                return Err(self.end(Cause::Launcher, format!("node {node} has gone silent")));
            }
            self.reaper.poll(pause(start).min(limit.saturating_sub(start.elapsed())));
        }
    }

    /// Node 0 watches the others, and they watch it.
    fn silent_node(&mut self) -> Option<usize> {
        let nodes = self.plan.nodes().len();
        if self.options.launcher.family().is_some()
            || nodes == 1
            || self.plan.spec().timeout.is_some()
        {
            return None;
        }
        let others = if self.node_rank == 0 { 1..nodes } else { 0..1 };
        self.heartbeat.tick(self.attempt, self.node_rank, others)
    }

    fn end(&self, cause: Cause, reason: String) -> Abort {
        Abort::new(cause, reason).publish(self.attempt)
    }

    fn publish(&self, mark: &str) -> Result<(), Abort> {
        let failed =
            |cause| self.end(Cause::Launcher, format!("cannot write to the store: {cause}"));
        self.attempt.publish(mark, &()).map_err(failed)
    }

    /// The nodes that this one waits for, and that have not left this mark.
    fn unmarked(&self, what: &str) -> impl Iterator<Item = usize> {
        let leads = self.node_rank == 0 && self.options.launcher.family().is_none();
        let others = if leads { 1..self.plan.nodes().len() } else { 0..0 };
        others.filter(move |&node_rank| !self.attempt.has(&mark(what, node_rank)))
    }

    fn all_marked(&self, what: &str) -> bool {
        self.unmarked(what).next().is_none()
    }

    fn follow(&mut self) -> Result<(), Abort> {
        let limit = Phase::Check.limit(self.plan.spec()) + SLACK;
        for phase in Phase::ALL {
            let is_decided = |session: &Self| {
                session.attempt.has(&start_mark(phase)) || session.attempt.has(RESULT)
            };
            self.wait(limit, |_| "node 0 has gone silent".into(), is_decided)?;
            if self.attempt.has(RESULT) {
                break;
            }
            let ran = self.run(phase, SLACK);
            ran.and(self.publish(&mark(phase.name(), self.node_rank)))?;
        }
        Ok(())
    }
}

/// Takes part in the launch that node 0 leads, and returns its result.
pub(super) fn follow(
    plan: &Plan<'_>,
    options: &Options,
    mut reaper: Reaper,
    node_rank: usize,
    pinned: Digest,
) -> Result<Outcome, Fault> {
    let (spec, start) = (plan.spec(), Instant::now());
    let join = |attempt: &Attempt| {
        let is_ours =
            |job: Job| (job.graph_digest, job.image_digest) == (plan.graph_digest, pinned);
        !attempt.has(RESULT)
            && attempt.read(JOB).is_ok_and(is_ours)
            && attempt.publish(&mark(JOINED, node_rank), &options.arguments).is_ok()
    };
    let mut joined: Option<Attempt> = None;
    // Until a phase starts, this may be the folder of a launch that was killed.
    let attempt = loop {
        joined = options.store.latest(&spec.job_id).filter(join).or(joined);
        let has_begun =
            |attempt: &mut Attempt| attempt.has(&start_mark(Phase::Check)) || attempt.has(RESULT);
        if let Some(attempt) = joined.take_if(has_begun) {
            break attempt;
        } else if reaper.is_signalled() {
            let abort = Abort::new(Cause::Interrupt, format!("a signal stopped node {node_rank}"));
            return Err(joined.map_or(abort.clone(), |attempt| abort.publish(&attempt)).fault());
        } else if start.elapsed()
            > spec.join_timeout() + if joined.is_some() { SLACK } else { Duration::ZERO }
        {
            let reason =
                format!("node 0 began no launch of this plan and program in {:?}", options.store.0);
            return Err(Fault::new("timeout", reason));
        }
        reaper.poll(pause(start));
    };

    let mut session = Session {
        plan,
        options,
        attempt: &attempt,
        reaper,
        node_rank,
        heartbeat: Heartbeat::default(),
    };
    let mut ran = session.follow();
    if ran.is_ok() {
        // Other nodes may have longer to go.
        let silent = |_: &Session<'_>| "node 0 has gone silent".into();
        ran = session
            .wait(Phase::Run.limit(spec) + SLACK, silent, |session| session.attempt.has(RESULT));
    }
    let start = Instant::now();
    while !attempt.has(RESULT) && start.elapsed() < 8 * GRACE {
        session.reaper.poll(pause(start));
    }
    attempt.result().map_err(|cause| {
        ran.map_or_else(Abort::fault, |()| Fault::new("launch_failed", cause.to_string()))
    })
}
