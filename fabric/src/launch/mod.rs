//! Runs a plan on real machines, and judges what happened.

mod abort;
mod heartbeat;
mod job;
mod launcher;
mod phase;
mod rank;
mod rank_reports;
mod reaper;
mod session;
mod store;

use std::error::Error;
use std::io;
use std::time::Instant;

use abort::{Abort, Cause};
use heartbeat::Heartbeat;
use job::Job;
pub use job::Options;
pub use launcher::Launcher;
use phase::Phase;
pub use rank::{Prober, Probing, rank};
use reaper::Reaper;
use serde_json::json;
use session::Session;
pub use store::Store;
use store::{JOB, RANK_REPORTS, RESULT, check_file};

use crate::fault::name_some;
use crate::honesty::{RankCheck, Verdict, program};
use crate::report::{Source, now};
use crate::{Digest, Fabric, Fault, Outcome, Plan, Report, Spec};

/// Runs the job to its end. The result is `None` on a node that the plan does not use.
///
/// It takes over the process's signals and children, so a process launches only once.
pub fn launch(spec: &Spec, options: &Options) -> Result<Option<Outcome>, Box<dyn Error>> {
    let plan = Plan::new(spec);
    let admission = admit(&plan, options);
    let node_rank = match options.launcher.node_rank(&plan) {
        Ok(node_rank) => node_rank,
        Err(fault) => return Err(plan.refusal().unwrap_or(fault).into()),
    };
    let in_store = |cause| format!("cannot keep the job's files in {:?}: {cause}", options.store.0);
    let reaper = Reaper::new().map_err(in_store)?;
    if node_rank == 0 {
        return Ok(Some(lead(&plan, options, reaper, admission).map_err(in_store)?));
    }
    let pinned = admission?;
    if node_rank >= plan.nodes().len() {
        return Ok(None);
    }
    Ok(Some(session::follow(&plan, options, reaper, node_rank, pinned)?))
}

/// The gate and the policy. Returns the program's digest.
fn admit(plan: &Plan<'_>, options: &Options) -> Result<Digest, Fault> {
    let spec = plan.spec();
    plan.refusal().map_or(Ok(()), Err)?;
    let mut reports = plan.nodes().iter().map(|node| node.report);
    let is_made_up = |report: &&Report| matches!(report.source, Source::Sim | Source::Inject);
    if let Some(report) = reports.find(is_made_up) {
        let reason = format!("the report of {:?} is simulated; scan the node", report.node_id);
        return Err(Fault::new("simulated_report", reason));
    }
    options.launcher.hostfile(plan)?;
    // NCCL leaves no report, but held to `NCCL_NET=IB` it fails rather than falls back.
    let net = spec.env.get("NCCL_NET");
    if spec.fabric == Fabric::Ib && net.is_some_and(|net| net.trim().eq_ignore_ascii_case("socket"))
    {
        return Err(Fault::new("forbidden_eth_fallback", "`env` sets NCCL_NET to Socket"));
    }
    program::pin(&options.program, spec.image_digest, &options.allowlist)
}

fn lead(
    plan: &Plan<'_>,
    options: &Options,
    reaper: Reaper,
    admission: Result<Digest, Fault>,
) -> io::Result<Outcome> {
    let (attempt, number) = options.store.begin(&plan.spec().job_id)?;
    let (started_at, start) = (now(), Instant::now());
    let mut facts = json!({
        "simulated": false,
        "attempt": number,
        "directory": attempt.0.to_string_lossy(),
        "started_at": started_at,
        "image_digest": admission.as_ref().ok(),
        "seed": null,
        "program_started": false,
        "exit_code": null,
    });
    let mut verdict = Verdict::default();
    let abort = match admission {
        Err(refusal) => Some(refusal),
        Ok(pinned) => {
            let job = Job::new(plan, options, pinned)?;
            attempt.publish(JOB, &job)?;
            let overridden = name_some(job.overridden());
            if !overridden.is_empty() {
                verdict.warnings.push(format!("the launch replaced this shell's {overridden}"));
            }
            let (attempt, heartbeat) = (&attempt, Heartbeat::default());
            let mut session = Session { plan, options, attempt, reaper, node_rank: 0, heartbeat };
            let mut ran = check(&mut session, pinned, &mut verdict);
            if ran.is_ok() && verdict.faults.is_empty() {
                facts["program_started"] = true.into();
                ran = run(&mut session, &mut verdict);
                facts["exit_code"] = json!(ran.as_ref().map_or_else(|e| e.exit_code, |()| Some(0)));
            }
            facts["seed"] = job.seed.into();
            let mut abort = ran.err();
            if let Some(misplaced) = abort.take_if(|abort| abort.cause == Cause::Placement) {
                verdict.faults.insert(0, misplaced.fault());
            }
            abort.map(Abort::fault)
        }
    };
    facts["wall_time_s"] = json!(start.elapsed().as_millis() as f64 / 1e3);
    let outcome = Outcome::new(plan, verdict, abort, facts);
    attempt.publish(RESULT, &outcome)?;
    Ok(outcome)
}

fn check(session: &mut Session<'_>, pinned: Digest, verdict: &mut Verdict) -> Result<(), Abort> {
    session.gather()?;
    session.lead(Phase::Check)?;
    let read = |rank| session.attempt.read(&check_file(rank)).map_err(|cause| (rank, cause));
    match (0..session.plan.spec().world_size).map(read).collect::<Result<Vec<RankCheck>, _>>() {
        Ok(checks) => verdict.on_checks(session.plan, pinned, &checks),
        Err((rank, cause)) => verdict.fail("evidence_missing", format!("rank {rank}: {cause}")),
    }
    // From here on it is the program's transport that counts.
    if verdict.faults.is_empty() {
        verdict.actual_transport = None;
    }
    Ok(())
}

/// The reports are read however the program ends: a job that fell back is likely to time out.
fn run(session: &mut Session<'_>, verdict: &mut Verdict) -> Result<(), Abort> {
    let ran = session.lead(Phase::Run);
    let reports = rank_reports::read(&session.attempt.0.join(RANK_REPORTS));
    verdict.on_world(session.plan, &reports, session.options.launcher.family());
    verdict.on_rank_reports(session.plan, &reports, ran.is_ok());
    ran
}
