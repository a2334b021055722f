//! The variables that a plan sets for NCCL and for Sidestep.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::json;

use crate::{Fabric, Report, Spec, Variables};

pub(super) const VERSION: &str = "nccl_env.v1";

/// What a fabric mode comes to on the nodes in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Transport {
    Ib,
    Eth,
    AutoEth,
    Nvlink,
}

impl Transport {
    pub(super) fn resolve(fabric: Fabric, nodes: &[&Report]) -> Self {
        match fabric {
            Fabric::Auto if !nodes.iter().all(|node| node.has_ib()) => Self::AutoEth,
            Fabric::Auto | Fabric::Ib => Self::Ib,
            Fabric::Eth => Self::Eth,
            Fabric::NvlinkOnly => Self::Nvlink,
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Environment<'a> {
    pub nccl_env: Variables,
    pub sidestep_env: Variables,
    /// For each node that needs them, variables that go over the two above.
    pub node_env: BTreeMap<&'a str, Variables>,
}

impl<'a> Environment<'a> {
    pub(super) fn set(&mut self, spec: &Spec, transport: Transport, nodes: &[&'a Report]) {
        self.nccl_env = variables([
            ("MASTER_ADDR", spec.master_addr.as_deref().unwrap_or("127.0.0.1")),
            ("MASTER_PORT", &spec.master_port.unwrap_or(29_500).to_string()),
            ("NCCL_SOCKET_IFNAME", spec.socket_ifname.as_deref().unwrap_or("lo")),
            ("NCCL_NET", if transport == Transport::Ib { "IB" } else { "Socket" }),
            ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
            ("HYPER_BACKEND", &spec.backend),
            ("HYPER_FABRIC_MODE", json!(spec.fabric).as_str().expect("it is a name")),
            ("HYPER_NCCL_ENV_VERSION", VERSION),
            ("HYPER_RESOLVED_TRANSPORT", json!(transport).as_str().expect("it is a name")),
        ]);
        // A transport that is named must be had, so that under `ib` there is no falling back.
        let transports = match spec.fabric {
            Fabric::Auto => "auto",
            Fabric::Ib => "shm,verbs",
            Fabric::Eth if nodes.len() > 1 => "shm,ucx",
            Fabric::Eth | Fabric::NvlinkOnly => "shm",
        };
        self.sidestep_env = variables([("SIDESTEP_TRANSPORT", transports)]);
        match transport {
            Transport::Ib => self.name_devices(nodes),
            Transport::Nvlink => self.nccl_env.extend(variables([("NCCL_P2P_LEVEL", "NVL")])),
            Transport::AutoEth | Transport::Eth => {}
        }
    }

    /// What the nodes agree on holds for the job, and the rest for each node.
    fn name_devices(&mut self, nodes: &[&'a Report]) {
        for (name, value) in device_variables(nodes) {
            let all =
                if name.starts_with("NCCL") { &mut self.nccl_env } else { &mut self.sidestep_env };
            all.insert(name, value);
        }
        for node in nodes {
            let mut own = device_variables(&[node]);
            own.retain(|name, value| {
                self.nccl_env.get(name).or(self.sidestep_env.get(name)) != Some(value)
            });
            if !own.is_empty() {
                self.node_env.insert(&node.node_id, own);
            }
        }
    }
}

fn device_variables(nodes: &[&Report]) -> Variables {
    let mut found = variables([("NCCL_IB_HCA", &*adapter_list(nodes))]);
    let ports = nodes.iter().flat_map(|node| node.working_ports());
    if let Some(Some(index)) = common(ports.clone().map(|port| port.gid_index)) {
        let index = index.to_string();
        found.extend(variables([("NCCL_IB_GID_INDEX", &*index), ("SIDESTEP_GID_INDEX", &index)]));
    }
    // Given several ports, Sidestep spreads the ranks over them by itself.
    if let Some((name, port)) = common(ports.map(|port| (&port.name, port.port))) {
        found.insert("SIDESTEP_DEVICE".into(), format!("{name}:{port}"));
    }
    found
}

/// The devices that work wherever they are, or if that leaves a node none, those that work anywhere.
fn adapter_list(nodes: &[&Report]) -> String {
    fn working(node: &Report) -> impl Iterator<Item = &str> {
        node.working_ports().map(|port| &*port.name)
    }
    let mut broken = BTreeSet::new();
    for node in nodes {
        let names = node.ib_devices.iter().map(|port| &*port.name);
        broken.extend(names.filter(|name| !working(node).any(|works| works == *name)));
    }
    let each_keeps_one = nodes.iter().all(|node| working(node).any(|name| !broken.contains(name)));
    let mut listed = BTreeSet::new();
    let names = nodes.iter().flat_map(|node| working(node));
    let names =
        names.filter(|name| !(each_keeps_one && broken.contains(name)) && listed.insert(*name));
    let list = names.collect::<Vec<_>>().join(",");
    // NCCL takes each name as a prefix, unless told otherwise: mlx5_1 would bring in mlx5_10.
    let is_caught = |name: &&str| (1..name.len()).any(|len| listed.contains(&name[..len]));
    if broken.iter().any(is_caught) { format!("={list}") } else { list }
}

fn common<T: PartialEq>(mut items: impl Iterator<Item = T>) -> Option<T> {
    let first = items.next()?;
    items.all(|item| item == first).then_some(first)
}

fn variables<const N: usize>(pairs: [(&str, &str); N]) -> Variables {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}
