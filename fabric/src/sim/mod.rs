//! Made-up nodes and launches. Nothing here starts a process or opens a socket.

mod injects;
mod inventory;
mod launch;
mod scenario;

pub use injects::{Injects, is_inject};
pub use inventory::Inventory;
pub use scenario::{Scenario, nccl};
#[cfg(test)]
pub(crate) use {inventory::node, launch::evidence};
