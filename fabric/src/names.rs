//! What a node is called, and whether a process is on it.

use std::env;

use serde::{Deserialize, Serialize};

/// The machine that a process is on.
#[derive(Clone, Debug)]
pub(crate) struct Here {
    pub host: String,
    /// Its `NodeName`, which need not be a name on the network.
    pub slurm: Option<String>,
}

impl Here {
    pub(crate) fn find() -> Self {
        // Hydra gives every rank the variables of the node that `mpiexec` runs on.
        let is_own = env::var_os("MPI_LOCALRANKID").is_none();
        let slurm = env::var("SLURMD_NODENAME").ok().filter(|name| is_own && !name.is_empty());
        Self { host: sidestep_util::hostname(), slurm }
    }
}

/// The names in a node's report. One of format 1 has only the id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Names {
    pub id: String,
    pub host: Option<String>,
    pub slurm: Option<String>,
}

impl Names {
    /// The name to connect to.
    pub(crate) fn on_network(&self) -> &str {
        let is_slurms = self.slurm.as_ref() == Some(&self.id);
        self.host.as_ref().filter(|_| is_slurms).unwrap_or(&self.id)
    }

    pub(crate) fn in_slurm(&self) -> &str {
        self.slurm.as_ref().unwrap_or(&self.id)
    }

    /// The host's name decides, as a process may have inherited Slurm's from another node.
    pub(crate) fn include(&self, here: &Here) -> bool {
        self.host.iter().chain([&self.id]).any(|name| is_same_host(name, &here.host))
            || self.host.is_none() && here.slurm.as_ref() == Some(&self.id)
    }

    /// Whether `here` is known to be another node. `all` are the nodes that have reports.
    pub(crate) fn exclude(&self, here: &Here, all: &[Self]) -> bool {
        let mut candidates = all.iter().filter(|node| node.include(here));
        if self.include(here) {
            // Several of Slurm's nodes may share a host name.
            let is_named = |node: &Self| node.slurm.is_some() && node.slurm == here.slurm;
            return self.slurm.is_some() && !is_named(self) && candidates.any(is_named);
        }
        // An id alone may be an address or an alias, which says nothing of the host's name.
        self.host.is_some() || candidates.next().is_some()
    }
}

/// Whether a name needs no quoting in a hostfile, a path or a list.
pub(crate) fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// With or without its domain.
fn is_same_host(one: &str, other: &str) -> bool {
    let is_short_for = |short: &str, full: &str| {
        full.split('.').next().is_some_and(|first| first.eq_ignore_ascii_case(short))
    };
    one.eq_ignore_ascii_case(other) || is_short_for(one, other) || is_short_for(other, one)
}

#[test]
fn a_node_is_known_by_any_of_its_names() {
    let given = |name: &str| (!name.is_empty()).then(|| name.to_owned());
    let names = |[id, host, slurm]: [&str; 3]| Names {
        id: id.into(),
        host: given(host),
        slurm: given(slurm),
    };
    let all = [["b", "", ""], ["n2", "", ""], ["c", "c", "n4"]].map(names);
    for (node, [host, slurm], is_there) in [
        (["a", "a", "n1"], ["a", ""], Some(true)),
        (["a", "a", "n1"], ["a", "n4"], Some(true)),
        (["a", "a", "n1"], ["d", "n1"], Some(false)),
        (["twin", "c", "n5"], ["c", "n4"], Some(false)),
        (["10.0.0.1", "a.site", ""], ["A", "n1"], Some(true)),
        (["10.0.0.1", "a.site", ""], ["a.other", ""], Some(false)),
        (["a", "a", ""], ["a1", ""], Some(false)),
        (["n1", "", ""], ["a", "n1"], Some(true)),
        (["n1", "", ""], ["a", "n2"], Some(false)),
        (["a", "", ""], ["b", ""], Some(false)),
        (["10.0.0.1", "", ""], ["a", ""], None),
    ] {
        let (node, here) = (names(node), Here { host: host.into(), slurm: given(slurm) });
        let found = node.exclude(&here, &all).then_some(false);
        assert_eq!(found.or(node.include(&here).then_some(true)), is_there, "{node:?} {here:?}");
    }
    assert_eq!(names(["n1", "a", "n1"]).on_network(), "a");
    assert_eq!(names(["a-ib", "a", "n1"]).on_network(), "a-ib");
}
