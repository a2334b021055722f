//! What ranks write down for the launcher to judge.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Digest, Report};

/// What one rank found before the program started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankCheck {
    pub host: String,
    /// Whether it has one of the planned node's names. A rank that is known to be on another node
    /// ends the job instead.
    pub is_recognised: bool,
    /// From the first rank of each node.
    pub node: Option<NodeCheck>,
    /// From level 1.
    pub probe: Option<Result<Probe, String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NodeCheck {
    pub program: Result<Digest, String>,
    /// The node as it is now: only its ports, unless `is_rescan`.
    pub found: Option<Report>,
    pub is_rescan: bool,
}

/// One rank's part in the fixed allreduce.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    /// What went to each rank in each exchange.
    pub block_bytes: usize,
    /// How long each exchange took.
    pub seconds: Vec<f64>,
    pub is_correct: bool,
    pub traffic: Traffic,
    /// From level 2.
    pub pairs: Option<Pairs>,
}

/// What one rank's digests of its blocks come to. Its size does not grow with the job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pairs {
    /// Covers all that this rank sent and received.
    pub(crate) progress: Digest,
    /// Senders whose digests differ from those of what came from them.
    pub(crate) disagrees_with: Vec<usize>,
    /// A term for each block sent and each block received. Over all ranks they cancel in pairs,
    /// which the launcher checks without relying on the fabric.
    pub(crate) balance: Digest,
}

impl Pairs {
    /// Each list has a digest for each peer: of what `rank` sent to it, of what came from it, and
    /// of what it says that it sent.
    pub fn new(rank: usize, sent: &[Digest], received: &[Digest], claimed: &[Digest]) -> Self {
        let mut balance = Digest::default();
        for (peer, (sent, received)) in sent.iter().zip(received).enumerate() {
            balance.toggle(Digest::of_sorted(&(rank, peer, sent)));
            balance.toggle(Digest::of_sorted(&(peer, rank, received)));
        }
        let differing = (0..received.len()).filter(|&peer| received[peer] != claimed[peer]);
        let progress = Digest::of_sorted(&(rank, sent, received));
        Self { progress, disagrees_with: differing.take(16).collect(), balance }
    }
}

/// The fields of a rank's report that say what carried its bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    pub(crate) rank: usize,
    /// Outside MPI it is that of the rank's first team, which may be a part of the job.
    pub(crate) size: usize,
    pub(crate) mpi: bool,
    /// By transport. They are known before any byte is counted.
    pub(crate) devices: BTreeMap<String, String>,
    pub(crate) bytes_by_transport: BTreeMap<String, u64>,
    /// Those of UCX's bytes that did not go over RDMA. A report that lacks it proves nothing.
    pub(crate) bytes_over_tcp: Option<u64>,
    pub(crate) calls_taken: u64,
    pub(crate) passed_reasons: BTreeMap<String, u64>,
    /// Unless it is `finished`, the counts may be short.
    pub(crate) state: Option<String>,
}

impl Traffic {
    pub fn transports(&self) -> impl Iterator<Item = &str> {
        self.bytes_by_transport.iter().filter(|(_, bytes)| **bytes > 0).map(|(name, _)| &**name)
    }

    /// The bytes that are not known to have avoided TCP.
    pub fn tcp_bytes(&self) -> u64 {
        self.bytes_over_tcp.or(self.bytes_by_transport.get("ucx").copied()).unwrap_or(0)
    }
}
