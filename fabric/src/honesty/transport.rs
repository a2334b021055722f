//! Which transport the bytes really took.

use std::collections::BTreeMap;

use super::{Traffic, Verdict};
use crate::gate::name_some;
use crate::plan::Transport;
use crate::{Fabric, Plan};

impl Verdict {
    /// Judges the program by the reports that its ranks left, in rank order. Those of
    /// further programs that the ranks ran may follow.
    pub(crate) fn on_rank_reports(&mut self, plan: &Plan<'_>, reports: &[Option<Traffic>]) {
        let found = reports.iter().flatten();
        let mut passed = BTreeMap::<_, u64>::new();
        for report in found.clone() {
            for (transport, bytes) in &report.bytes_by_transport {
                *self.bytes_by_transport.entry(transport.clone()).or_default() += bytes;
            }
            for (reason, calls) in &report.passed_reasons {
                *passed.entry(reason).or_default() += calls;
            }
        }
        self.on_traffic(plan, "the program", found.clone());
        if plan.spec().fabric != Fabric::Ib || plan.nodes().len() == 1 {
            return;
        }
        if found
            .clone()
            .any(|report| report.state.as_ref().is_some_and(|state| state != "finished"))
        {
            let warning = "some ranks ended without a last report, so their last bytes are unknown";
            self.warnings.push(warning.into());
        }
        let silent: Vec<_> = (0..reports.len()).filter(|&rank| reports[rank].is_none()).collect();
        if silent.len() == reports.len() {
            let warning = "the program left no rank reports, so what carried its bytes is unknown";
            self.warnings.push(warning.into());
        } else if !silent.is_empty() {
            let reason = format!("there is no report from rank {}", name_some(silent));
            self.fail("rank_reports_missing", reason);
        } else if !passed.is_empty() {
            let reason =
                format!("calls went to the host MPI, whose transport is unknown: {passed:?}");
            if found.clone().all(|report| report.calls_taken == 0) {
                self.fail("transport_unverified", reason);
            } else {
                self.warnings.push(reason);
            }
        }
    }

    pub(super) fn on_traffic<'a>(
        &mut self,
        plan: &Plan<'_>,
        whose: &str,
        ranks: impl Iterator<Item = &'a Traffic> + Clone,
    ) {
        let tcp_bytes: u64 = ranks.clone().map(Traffic::tcp_bytes).sum();
        let had_only_tcp = ranks.clone().any(|rank| rank.passed_reasons.contains_key("only_tcp"));
        let used = |name| ranks.clone().flat_map(Traffic::transports).any(|used| used == name);
        self.actual_transport = if tcp_bytes > 0 || had_only_tcp {
            Some("tcp")
        } else if used("verbs") || used("ucx") {
            Some("ib")
        } else {
            (used("shm") || used("cuda")).then_some("local")
        };
        if self.actual_transport != Some("tcp") || plan.transport != Transport::Ib {
            return;
        }
        let reason = match tcp_bytes {
            0 => format!("the ranks of {whose} could reach each other only by TCP"),
            _ => format!("{whose} sent {tcp_bytes} bytes over TCP, though the plan is for RDMA"),
        };
        if plan.spec().fabric == Fabric::Ib {
            self.fail("forbidden_eth_fallback", &*reason);
            self.fail("actual_transport_eth_under_ib", reason);
        } else {
            self.warnings.push(reason);
        }
    }
}
