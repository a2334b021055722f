//! What the launch tells its ranks.
//!
//! All that comes from a spec or a report travels in this file, and none of it on a command line.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, io};

use serde::{Deserialize, Serialize};

use super::launcher::Launcher;
use super::phase::Phase;
use super::store::Store;
use crate::honesty::audit;
use crate::names::Names;
use crate::plan::Transport;
use crate::{Digest, Level, Plan, Report, Variables};

#[derive(Debug)]
pub struct Options {
    pub launcher: Launcher,
    pub store: Store,
    /// The file of the digests of the programs that may run.
    pub allowlist: PathBuf,
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// Sends the job's standard output to standard error.
    pub keeps_stdout_free: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Job {
    pub version: String,
    pub graph_digest: Digest,
    pub image_digest: Digest,
    /// Where the launcher puts a process's rank.
    pub rank_variable: String,
    pub directory: PathBuf,
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// By phase.
    pub limits: [Duration; 2],
    pub level: Level,
    pub seed: u64,
    pub probe_bytes: usize,
    pub probe_address: String,
    /// Keeps other jobs out of the probe.
    pub secret: String,
    /// The launching shell's variables, for ranks that did not inherit them.
    pub forwarded: Variables,
    pub planned: Variables,
    /// The spec's `env`, which goes over all others.
    pub asked: Variables,
    pub nodes: Vec<Node>,
    /// Of every node that has a report, in the plan or not.
    pub all_names: Vec<Names>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Node {
    pub names: Names,
    pub ranks: usize,
    pub planned: Variables,
    pub needs_ports: bool,
    pub needs_rescan: bool,
}

impl Job {
    pub(super) fn new(
        plan: &Plan<'_>,
        options: &Options,
        image_digest: Digest,
    ) -> io::Result<Self> {
        let spec = plan.spec();
        let mut random = [0; 32];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let entropy = u32::from_le_bytes(Digest::of_bytes(random).0.as_chunks().0[0]);
        let seed = spec.seed.unwrap_or(entropy.into());

        let endpoint = match &options.launcher {
            Launcher::Torchrun { endpoint, .. } => endpoint.as_ref(),
            Launcher::External { .. } => None,
        };
        // Hypercluster's defaults, loopback and `lo`, would keep the nodes apart.
        let is_spread_out = plan.nodes().len() > 1;
        let first = plan.nodes()[0].report.names();
        let first = if is_spread_out { first.on_network() } else { "127.0.0.1" };
        let host = endpoint.map(|(host, _)| host).or(spec.master_addr.as_ref());
        let host = host.map_or(first, String::as_str);
        let port = endpoint.and_then(|(_, port)| *port).or(spec.master_port);
        let mut planned = plan.environment.nccl_env.clone();
        planned.extend(plan.environment.sidestep_env.clone());
        planned.insert("MASTER_ADDR".into(), host.into());
        planned.extend(port.map(|port| ("MASTER_PORT".into(), port.to_string())));
        if is_spread_out && spec.socket_ifname.is_none() {
            planned.remove("NCCL_SOCKET_IFNAME");
        }
        // Below the ports that the kernel hands out, and unlikely to be another launch's.
        let port = port.unwrap_or(10_000 + (entropy % 10_000) as u16);

        let sample = (spec.honesty_level >= Level::L4).then(|| audit::sample(plan, seed));
        let nodes = plan.nodes().iter().map(|node| {
            let id = &*node.report.node_id;
            Node {
                names: node.report.names(),
                ranks: node.ranks,
                planned: plan.environment.node_env.get(id).cloned().unwrap_or_default(),
                needs_ports: plan.transport == Transport::Ib,
                needs_rescan: sample.as_ref().is_some_and(|sample| sample.contains(id)),
            }
        });
        Ok(Self {
            version: env!("CARGO_PKG_VERSION").into(),
            graph_digest: plan.graph_digest,
            image_digest,
            rank_variable: options.launcher.rank_variable().into(),
            directory: env::current_dir()?,
            program: std::path::absolute(&options.program)?,
            arguments: options.arguments.clone(),
            limits: Phase::ALL.map(|phase| phase.limit(spec)),
            level: spec.honesty_level,
            seed,
            probe_bytes: spec.probe_bytes,
            probe_address: sidestep_util::address::join(host, port),
            secret: Digest(random).hex(),
            forwarded: forwarded(),
            planned,
            asked: spec.env.clone(),
            nodes: nodes.collect(),
            all_names: spec.node_reports.iter().map(Report::names).collect(),
        })
    }

    /// The shell's variables that the ranks will see with another value.
    pub(super) fn overridden(&self) -> impl Iterator<Item = &str> {
        let differs = |name: &String, value| {
            let mut plans = self.nodes.iter().map(|node| &node.planned).chain([&self.planned]);
            ["SIDESTEP_REPORT", "SIDESTEP_NODE"].contains(&&**name)
                || plans.any(|planned| planned.get(name).is_some_and(|own| own != value))
        };
        let kept = self.forwarded.iter().filter(|(name, _)| !self.asked.contains_key(*name));
        kept.filter(move |(name, value)| differs(name, *value)).map(|(name, _)| &**name)
    }

    /// The index of a rank's node, and its rank there.
    pub(super) fn locate(&self, mut rank: usize) -> Option<(usize, usize)> {
        for (index, node) in self.nodes.iter().enumerate() {
            match rank.checked_sub(node.ranks) {
                Some(beyond) => rank = beyond,
                None => return Some((index, rank)),
            }
        }
        None
    }

    pub(super) fn world_size(&self) -> usize {
        self.nodes.iter().map(|node| node.ranks).sum()
    }
}

fn forwarded() -> Variables {
    let is_wanted = |name: &str| {
        ["SIDESTEP_", "NCCL_", "UCX_", "OTEL_"].iter().any(|prefix| name.starts_with(prefix))
            && !crate::sim::is_inject(name)
    };
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    env::vars_os().filter_map(text).filter(|(name, _)| is_wanted(name)).collect()
}
