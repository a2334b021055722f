//! A plan, in the files that launchers read.

use super::Plan;
use crate::Fault;

/// Whose format a hostfile has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hostfile {
    /// `node slots=N`
    OpenMpi,
    /// `node:N`
    Mpich,
    /// One line for each rank, for `SLURM_HOSTFILE` with `--distribution=arbitrary`.
    Slurm,
}

impl Plan<'_> {
    /// The file's text. It fails for a node whose id a launcher could take for anything but a host.
    pub fn hostfile(&self, format: Hostfile) -> Result<String, Fault> {
        let lines = self.nodes().iter().map(|node| {
            let (host, ranks) = (host_name(&node.report.node_id)?, node.ranks);
            Ok(match format {
                Hostfile::OpenMpi => format!("{host} slots={ranks}\n"),
                Hostfile::Mpich => format!("{host}:{ranks}\n"),
                Hostfile::Slurm => format!("{host}\n").repeat(ranks),
            })
        });
        lines.collect()
    }
}

/// Launchers hand these names to `ssh` and to remote shells, and no hostfile has a way to quote.
fn host_name(id: &str) -> Result<&str, Fault> {
    let is_plain = id.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if is_plain && id.len() <= 253 && id.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return Ok(id);
    }
    let reason =
        format!("{id:?} is not a host name or IPv4 address; scan it with another --node-id");
    Err(Fault::new("invalid_node_id", reason))
}
