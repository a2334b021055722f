//! Runs the production set-up, engine and flow control of every rank on a simulated network.
//!
//! `cluster` steps the ranks and holds them to the protocol's promises in every run. `scenario`
//! times calls on it, and `tests` tries random ones.

mod audit;
mod buffers;
mod call;
mod cluster;
mod scenario;
#[cfg(test)]
mod tests;

pub use audit::Violation;
pub use scenario::{Aftermath, Measurement, Scenario, measure};
