//! Decides which peer gets the next segment, and how long it is.
//!
//! Events and the time go in, a decision comes out: nothing here does I/O or reads a clock.
//! A byte budget, learnt from acknowledgements and losses, bounds what is in flight, and each peer gets a
//! share of it. A peer whose round trips are well above the estimate is skipped for a while.

mod limits;
mod path;
mod peer;
mod scheduler;
#[cfg(test)]
mod tests;
mod time;

pub use path::{Ceiling, Path};
pub use peer::PeerStats;
pub use scheduler::{Flow, Segment, Turn};
pub use time::Nanos;

/// How much of the scheme runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Everything is posted at once.
    Off,
    /// The budget, without skipping.
    Tokens,
    /// The budget, and congested peers are skipped.
    Rtt,
}

/// What the user has chosen.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// How much of the scheme runs.
    pub mode: Mode,
    /// How far above the estimate a round trip is congested.
    pub threshold_percent: u32,
    /// After this many skips in a row a peer is sent to anyway.
    pub max_skips: u32,
    /// Scales the budget.
    pub budget_percent: u32,
    /// The ranks that send through this rank's adapter, itself included.
    pub adapter_sharers: u32,
    /// About what one operation costs, whatever its length, unless posting proves slower.
    pub operation_cost: Nanos,
}

impl Config {
    /// This rank's part of an allowance for the whole adapter. Rates are its own already.
    fn own_part(&self, bytes: f64) -> f64 {
        bytes / f64::from(self.adapter_sharers)
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mode: Mode::Rtt,
            threshold_percent: 25,
            max_skips: 5,
            budget_percent: 100,
            adapter_sharers: 1,
            operation_cost: Nanos(20),
        }
    }
}
