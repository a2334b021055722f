//! Knows the machines, places the ranks, and catches a job that falls back to Ethernet.
//!
//! Reports, plans and their digests are Hypercluster's. `docs/fabric.md` is the manual. This crate
//! serves the `sidestep` command, and its Rust interface is not stable.

#![allow(missing_docs)]

mod digest;
mod fault;
pub mod honesty;
mod input;
pub mod launch;
mod names;
mod outcome;
mod plan;
mod report;
pub mod scan;
pub mod sim;
mod spec;
mod topology;

pub use digest::Digest;
pub use fault::Fault;
pub use input::InputError;
pub use outcome::{Outcome, Status};
pub use plan::{Hostfile, Naming, Plan};
pub use report::Report;
pub use spec::Spec;
use spec::{Fabric, Level, Policy, Variables};
