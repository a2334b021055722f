//! Levels 1 and 2: judges the fixed allreduce.

use super::verdict::Metrics;
use super::{Probe, RankCheck, Verdict};
use crate::fault::name_some;
use crate::plan::Transport;
use crate::{Digest, Level, Plan};

pub const ITERATIONS: usize = 8;
/// Above this much of what the links can carry, the bytes took some other way.
const MOST_OVER_CLAIM: f64 = 1.15;

impl Verdict {
    pub(super) fn on_probe(&mut self, plan: &Plan<'_>, checks: &[RankCheck]) {
        let mut probes = Vec::with_capacity(checks.len());
        for (rank, check) in checks.iter().enumerate() {
            match &check.probe {
                Some(Ok(probe)) => probes.push(probe),
                Some(Err(cause)) => {
                    return self.fail("probe_failed", format!("on rank {rank}: {cause}"));
                }
                None => return self.fail("evidence_missing", format!("rank {rank} did not probe")),
            }
        }
        self.on_traffic(plan, "the probe", probes.iter().map(|probe| &probe.traffic));
        if let Some(rank) = probes.iter().position(|probe| !probe.is_correct) {
            self.fail("allreduce_wrong_result", format!("rank {rank} got wrong sums"));
        }
        if plan.spec().honesty_level >= Level::L2 {
            self.on_pairs(&probes);
        }
        self.on_speed(plan, &probes);
    }

    fn on_speed(&mut self, plan: &Plan<'_>, probes: &[&Probe]) {
        let (spec, world_size) = (plan.spec(), probes.len());
        let slowest = |turn| {
            let times = probes.iter().filter_map(|probe| probe.seconds.get(turn).copied());
            times.fold(1e-9, f64::max)
        };
        let mut seconds: Vec<_> = (0..probes[0].seconds.len().max(1)).map(slowest).collect();
        seconds.sort_by(f64::total_cmp);
        // The blocks that leave the busiest node, or on a single node all that change ranks.
        let leaving = plan.nodes().iter().map(|node| node.ranks * (world_size - node.ranks)).max();
        let blocks = leaving.filter(|&blocks| blocks > 0).unwrap_or(world_size * (world_size - 1));
        let bits = 8.0 * blocks as f64 * probes[0].block_bytes as f64;
        let gbps = bits / seconds[seconds.len() / 2] / 1e9;

        let claim = spec.expected_gbps.map(|gbps| (gbps, gbps)).or_else(|| self.claim(plan));
        let band = claim.map(|(rate, most)| [spec.min_efficiency * rate, MOST_OVER_CLAIM * most]);
        let within_band = band.map(|[low, high]| (low..=high).contains(&gbps));
        if let (Some([low, high]), Some(false)) = (band, within_band) {
            let reason = format!("the probe ran at {gbps:.3} Gb/s, not at {low:.3} to {high:.3}");
            self.fail("allreduce_out_of_band", reason);
        }
        let rounded = |value: f64| (value * 1e6).round() / 1e6;
        self.metrics = Some(Metrics {
            allreduce_gbps: rounded(gbps),
            allreduce_bytes: probes[0].block_bytes * world_size,
            allreduce_iters: ITERATIONS,
            expected_allreduce_gbps: claim.map(|(rate, _)| rate),
            band_gbps: band.map(|band| band.map(rounded)),
            within_band,
            efficiency: claim.map(|(rate, _)| rounded((gbps / rate).min(1.0))),
            wall_time_s: rounded(seconds.iter().sum()),
            world_size,
        });
    }

    /// The rate of the slowest node's best port, and the most that any node's ports carry
    /// together. Reports claim no rate for Ethernet, nor within a node.
    fn claim(&self, plan: &Plan<'_>) -> Option<(f64, f64)> {
        let reports = plan.nodes().iter().map(|node| node.report);
        let rate = reports.clone().map(|report| report.working_rate()).reduce(f64::min)?;
        let sums = reports.map(|report| report.working_ports().map(|port| port.rate_gbps).sum());
        let is_on_rdma = plan.transport == Transport::Ib && self.actual_transport != Some("tcp");
        (is_on_rdma && plan.nodes().len() > 1).then(|| (rate, sums.fold(0.0, f64::max)))
    }

    fn on_pairs(&mut self, probes: &[&Probe]) {
        const CODE: &str = "l2_rank_digest_mismatch";
        let mut balance = Digest::default();
        for (rank, probe) in probes.iter().enumerate() {
            let Some(pairs) = &probe.pairs else {
                return self
                    .fail("l2_rank_digest_length_mismatch", format!("rank {rank} gave none"));
            };
            if !pairs.disagrees_with.is_empty() {
                let senders = name_some(&pairs.disagrees_with);
                self.fail(
                    CODE,
                    format!("rank {rank} received other data than rank {senders} sent"),
                );
            }
            balance.toggle(pairs.balance);
            self.rank_progress_digests.push(pairs.progress);
        }
        if balance != Digest::default() {
            self.fail(CODE, "what the ranks received is not what they sent");
        }
    }
}
