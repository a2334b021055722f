//! What a site has told UCX or NCCL about its fabric. It is followed where the ports allow.

use sidestep_util::{log, warn};

use super::port::Port;
use super::query::local_rank;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Site {
    /// Of each kind, the first that some port can meet is followed.
    pub preferences: Vec<Preference>,
    /// A warning for each value that no port could make usable.
    pub ignored: Vec<String>,
}

impl Site {
    /// Tells, once for each node, what is not followed. `unmet` is what the ports ruled out.
    pub(super) fn warn(&self, unmet: &[String]) {
        let unmet =
            unmet.iter().map(|it| format!("verbs ignores {it}, as no working port matches"));
        for warning in self.ignored.iter().cloned().chain(unmet) {
            if local_rank() == 0 { warn(warning) } else { log!(Info, "{warning}") }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Preference {
    /// The variable and its value, for people.
    pub source: String,
    pub wish: Wish,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wish {
    Ports(PortList),
    /// It concerns only RoCE.
    GidIndex(u8),
    /// These two concern only InfiniBand.
    Partition(u16),
    PartitionIndex(u16),
}

/// The ports to use, or those to avoid.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortList {
    /// Each device's name, and its port if only one is meant.
    pub entries: Vec<(String, Option<u8>)>,
    pub excludes: bool,
    /// Whether a name also stands for every name that starts with it.
    pub are_prefixes: bool,
    /// Whether the names may all be those of network interfaces.
    pub may_be_interfaces: bool,
}

impl PortList {
    fn names(&self, port: &Port) -> bool {
        self.entries.iter().any(|(name, number)| {
            let rest = port.device.strip_prefix(name);
            rest.is_some_and(|rest| self.are_prefixes || rest.is_empty())
                && number.is_none_or(|number| number == port.number)
        })
    }

    pub(super) fn allows(&self, port: &Port) -> bool {
        self.names(port) != self.excludes
    }

    /// Whether it says anything about RDMA on a machine with these ports.
    pub(super) fn concerns(&self, ports: &[Port]) -> bool {
        !(self.excludes || self.may_be_interfaces) || ports.iter().any(|port| self.names(port))
    }
}
