//! Makes up the evidence of a launch, and has the real judge read it.

use serde_json::json;

use super::Injects;
use crate::honesty::{ITERATIONS, NodeCheck, Pairs, Probe, RankCheck, Traffic, Verdict, audit};
use crate::{Digest, Fault, Level, Outcome, Plan};

pub(super) fn launch(plan: &Plan<'_>, injects: &Injects) -> Outcome {
    let mut verdict = Verdict::default();
    let abort = if injects.launch_timeout
        || injects.sleep_seconds > plan.spec().join_timeout().as_secs_f64()
    {
        Some(Fault::new("timeout", "an injected time-out"))
    } else if injects.launch_fail {
        Some(Fault::new("sim_launch_fail", "an injected failure"))
    } else {
        plan.refusal()
    };
    if abort.is_none() {
        verdict.on_checks(plan, Digest::default(), &evidence(plan, injects));
    }
    if abort.is_none() && verdict.faults.is_empty() {
        let size = plan.spec().world_size;
        let report = |rank| Ok(Traffic { rank, size, ..traffic(injects.eth_fallback) });
        verdict.on_rank_reports(plan, &Vec::from_iter((0..size).map(report)), true);
    }
    Outcome::new(plan, verdict, abort, json!({"simulated": true, "seed": injects.seed}))
}

/// What the ranks of a sound cluster would find, but for a spoofed inventory.
pub(crate) fn evidence(plan: &Plan<'_>, injects: &Injects) -> Vec<RankCheck> {
    let (level, size) = (plan.spec().honesty_level, plan.spec().world_size);
    let block_bytes = plan.spec().probe_bytes / size;
    let leaving = plan.nodes().iter().map(|node| node.ranks * (size - node.ranks)).max();
    let share_of_rate = 0.9 + (injects.seed % 100) as f64 / 1e4;
    let rate = share_of_rate * 1e9 * plan.nodes()[0].report.working_rate();
    let seconds = 8.0 * (leaving.unwrap_or(0) * block_bytes) as f64 / rate;
    let block = |from: usize, to: usize| Digest::of_sorted(&(injects.seed, from, to));
    let probe = |rank| {
        let sent: Vec<_> = (0..size).map(|peer| block(rank, peer)).collect();
        let received: Vec<_> = (0..size).map(|peer| block(peer, rank)).collect();
        let pairs = (level >= Level::L2).then(|| Pairs::new(rank, &sent, &received, &received));
        let seconds = vec![seconds; 2 * ITERATIONS];
        Probe { block_bytes, seconds, is_correct: true, traffic: traffic(false), pairs }
    };
    let sample = audit::sample(plan, injects.seed);
    let ranks =
        plan.nodes().iter().flat_map(|node| (0..node.ranks).map(|local| (node.report, local)));
    let checks = ranks.enumerate().map(|(rank, (report, local))| {
        let mut found = report.clone();
        found.ib_devices.retain(|_| !injects.inventory_spoof);
        let is_rescan = level >= Level::L4 && sample.contains(&*report.node_id);
        let node = NodeCheck { program: Ok(Digest::default()), found: Some(found), is_rescan };
        RankCheck {
            host: report.node_id.clone(),
            is_recognised: true,
            node: (local == 0).then_some(node),
            probe: (level >= Level::L1).then(|| Ok(probe(rank))),
        }
    });
    checks.collect()
}

fn traffic(is_tcp: bool) -> Traffic {
    const BYTES: u64 = 1 << 20;
    Traffic {
        bytes_by_transport: [(if is_tcp { "ucx" } else { "verbs" }.into(), BYTES)].into(),
        bytes_over_tcp: Some(if is_tcp { BYTES } else { 0 }),
        calls_taken: 1,
        ..Traffic::default()
    }
}
