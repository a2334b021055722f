//! What the checks have found. Each kind of check adds its method in a file of its own.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{Digest, Fault};

/// What the evidence shows so far. Any fault closes the gate.
#[derive(Debug, Default)]
pub(crate) struct Verdict {
    pub faults: Vec<Fault>,
    pub warnings: Vec<String>,
    pub metrics: Option<Metrics>,
    pub rank_progress_digests: Vec<Digest>,
    pub rescanned_nodes: Vec<String>,
    /// The program's bytes, over all ranks.
    pub bytes_by_transport: BTreeMap<String, u64>,
    pub actual_transport: Option<&'static str>,
}

/// The probe's figures.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Metrics {
    pub allreduce_gbps: f64,
    pub allreduce_bytes: usize,
    pub allreduce_iters: usize,
    pub expected_allreduce_gbps: Option<f64>,
    pub band_gbps: Option<[f64; 2]>,
    pub within_band: Option<bool>,
    pub efficiency: Option<f64>,
    pub wall_time_s: f64,
    pub world_size: usize,
}

impl Verdict {
    /// Keeps the first fault of each kind, as a large job could have thousands.
    pub(crate) fn fail(&mut self, code: &'static str, reason: impl Into<String>) {
        if self.faults.iter().all(|fault| fault.code != code) {
            self.faults.push(Fault::new(code, reason));
        }
    }
}
