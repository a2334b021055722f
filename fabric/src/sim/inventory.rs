//! Hypercluster's made-up nodes.

use serde::Serialize;

use crate::report::Port;
use crate::{Report, topology};

pub(super) const FORMAT: u32 = 1;

/// What `sidestep sim seed` prints. A spec's `node_reports` can name it.
#[derive(Debug, Serialize)]
pub struct Inventory {
    format: u32,
    simulated: bool,
    seed: u64,
    node_count: usize,
    pub(super) node_reports: Vec<Report>,
}

impl Inventory {
    /// Hypercluster's nodes: GPUs joined by NVLink, and one adapter of 200 Gb/s.
    pub fn new(seed: u64, node_count: usize, gpus_per_node: usize) -> Self {
        let node_reports = (0..node_count).map(|index| node(index, seed, gpus_per_node)).collect();
        Self { format: FORMAT, simulated: true, seed, node_count, node_reports }
    }
}

pub(crate) fn node(index: usize, seed: u64, gpus: usize) -> Report {
    let port = Port {
        name: "mlx5_0".into(),
        port: 1,
        rate_gbps: 200.0,
        state: "Active".into(),
        guid: Some(format!("0x{index:04x}0000sim")),
        lid: Some(100 + 10 * index as i64),
        ..Port::default()
    };
    let report = Report {
        node_id: format!("sim-node-{index}"),
        collected_at: format!("2026-07-01T{:02}:{:02}:00Z", index % 24, seed % 60),
        ib_devices: vec![port],
        gpu_count: gpus,
        gpu_gpu_topo_matrix: topology::write(gpus, |_, _| "NV12"),
        numa_map: (0..gpus).map(|gpu| (format!("gpu{gpu}"), gpu as i32 % 2)).collect(),
        nccl_version: Some("sim-2.21.5".into()),
        eth_ifaces: vec!["eth0".into(), "lo".into()],
        ..Report::default()
    };
    report.sealed()
}
