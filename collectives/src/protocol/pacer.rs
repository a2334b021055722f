//! Flow control as the engine holds it: one per rail, and none for shared memory.

use sidestep_transport::Kind;
use sidestep_transport::flow::{Ceiling, Config, Flow, Mode, Nanos, PeerStats, Segment, Turn};

use super::rail::Rail;
use crate::{FlowMode, Settings};

/// A message and its answer through two kernels, against a descriptor for the adapter.
const TCP_OPERATION: Nanos = Nanos::micros(32);
const FABRIC_OPERATION: Nanos = Nanos(20);

pub(crate) struct Pacer {
    pub flow: Flow,
    /// What the headers of this call tell the peers' flow control.
    pub announcement: Option<Ceiling>,
    /// Each call times one empty operation, ahead of its own segments.
    wants_probe: bool,
}

impl Pacer {
    pub(crate) fn new(settings: &Settings, rail: &Rail, peers: usize) -> Self {
        let config = Config {
            mode: match settings.flow() {
                _ if rail.interface.kind == Kind::Shm => Mode::Off,
                FlowMode::Rtt => Mode::Rtt,
                FlowMode::Tokens => Mode::Tokens,
                FlowMode::Off => Mode::Off,
            },
            threshold_percent: settings.rtt_threshold_percent(),
            max_skips: settings.max_skips(),
            budget_percent: settings.percent_bw(),
            adapter_sharers: rail.adapter_sharers,
            operation_cost: if rail.uses_tcp { TCP_OPERATION } else { FABRIC_OPERATION },
        };
        let peers = if rail.interface.is_mapped() { 0 } else { peers };
        Self {
            flow: Flow::new(config, rail.interface.path(), peers),
            announcement: None,
            wants_probe: false,
        }
    }

    pub(crate) fn begin(&mut self, receivers: usize) {
        self.flow.begin(receivers);
        self.announcement = self.flow.announce();
        self.wants_probe = self.flow.is_paced();
    }

    pub(crate) fn take_probe(&mut self) -> bool {
        std::mem::take(&mut self.wants_probe)
    }

    pub(crate) fn is_paced(&self) -> bool {
        self.flow.is_paced()
    }

    pub(crate) fn ready(&mut self, index: usize) {
        self.flow.ready(index);
    }

    pub(crate) fn sent(&mut self, turn: Turn, len: usize, now: Nanos) -> Segment {
        self.flow.sent(turn, len, now)
    }

    pub(crate) fn stats(&self, index: usize) -> PeerStats {
        self.flow.stats(index)
    }
}
