//! Runs the production set-up, engine and flow control of every rank on a simulated network.
//!
//! `cluster` steps the ranks and holds them to the protocol's promises in every run. `scenario`
//! times calls on it, `sweep` times one algorithm at many sizes, and `tests` tries random calls.

mod audit;
mod buffers;
mod call;
mod cluster;
mod context;
mod scenario;
mod sweep;
#[cfg(test)]
mod tests;

pub use audit::Violation;
#[cfg(test)]
pub(crate) use context::context;
pub use scenario::{Aftermath, Measurement, Scenario, measure};
pub use sweep::{Cost, Sweep, automatic_choice};
