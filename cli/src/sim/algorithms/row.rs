//! What is timed, and the times at one block size.

use sidestep::Algorithm;
use sidestep::sim::Cost;
use sidestep_transport::flow::Nanos;

/// The direct ones come first, as they show when relaying has become hopeless.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(super) enum Contender {
    Direct,
    Put,
    Get,
    Bruck,
    Node,
}

impl Contender {
    pub(super) fn name(self) -> &'static str {
        ["direct", "put", "get", "bruck", "node"][self as usize]
    }

    pub(super) fn algorithm(self) -> Algorithm {
        use Algorithm::{Bruck, Direct, Get, Node, Put};
        [Direct, Put, Get, Bruck, Node][self as usize]
    }

    pub(super) fn relays(self) -> bool {
        matches!(self, Self::Bruck | Self::Node)
    }
}

/// One block size.
pub(super) struct Row {
    pub block: usize,
    pub automatic: Algorithm,
    /// Those that were run.
    pub costs: Vec<(Contender, Cost)>,
}

impl Row {
    fn best(&self) -> Option<Nanos> {
        self.costs.iter().map(|(_, cost)| cost.time).min()
    }

    pub(super) fn automatic_over_best(&self) -> Option<f64> {
        let (_, chosen) = self.costs.iter().find(|(it, _)| it.algorithm() == self.automatic)?;
        Some(chosen.time.0.max(1) as f64 / self.best()?.0.max(1) as f64)
    }
}
