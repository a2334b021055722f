//! Holds what the nodes and ranks really did against what the reports claim.
//!
//! Ranks only gather evidence. The verdict does no I/O, so real and simulated launches are
//! judged by the same code.

pub(crate) mod audit;
mod evidence;
mod nodes;
mod probe;
pub(crate) mod program;
#[cfg(test)]
mod tests;
mod transport;
mod verdict;
mod world;

pub(crate) use evidence::{NodeCheck, RankCheck};
pub use evidence::{Pairs, Probe, Traffic};
pub use probe::ITERATIONS;
pub(crate) use verdict::Verdict;
