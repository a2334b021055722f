//! Rank 0 of a team with one rank to a node, whose peers are its own reflection.
//!
//! Every rank of such a team does the same, shifted by its number. So what rank 0 gets from rank
//! `size - p` is what it sends to rank `p`, and a link that loops back can deliver just that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sidestep_transport::shm::Heap;
use sidestep_transport::sim::{Model, Network};

use crate::args::{Blocks, CollArgs};
use crate::args::{Form, Placement};
use crate::engine::EngineHandle;
use crate::select::{Ballot, Candidate};
use crate::setup::messages::{decode_all, encode};
use crate::setup::{Bootstrap, join};
use crate::{Result, Settings};

struct Mirror {
    size: usize,
    has_voted: bool,
}

impl Bootstrap for Mirror {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(&mut self, mut outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        if std::mem::replace(&mut self.has_voted, true) {
            outgoing[1..].reverse();
            return Ok(outgoing);
        }
        let mut ballot: Ballot = decode_all(&outgoing[..1])?.remove(0);
        for (rank, message) in outgoing.iter_mut().enumerate() {
            (ballot.id, ballot.candidate.world_rank) = (Ok(rank as u128), rank);
            (ballot.host.name, ballot.host.machine) =
                (format!("node-{rank}"), Ok(format!("{rank:036}")));
            *message = encode(&ballot);
        }
        Ok(outgoing)
    }
}

pub(super) struct Rank {
    engine: EngineHandle,
    /// It is never started, so operations complete at once.
    pub network: Network,
}

impl Rank {
    pub(super) fn join(size: usize, settings: &Settings) -> Self {
        let network = Network::new(Model { ranks: 1, ..Model::default() }, 1);
        let context = crate::sim::context(settings, &network, 0, &Arc::new(Heap::new().unwrap()));
        let mirror = &mut Mirror { size, has_voted: false };
        Self {
            engine: EngineHandle::new(join(&context, mirror, Candidate::default(), false).unwrap()),
            network,
        }
    }

    /// Makes a call with the start of `memory`, checks its bytes, and says how long it took.
    pub(super) fn call(&mut self, form: Form, len: usize, memory: &mut [u8]) -> Duration {
        let size = self.engine.size;
        let (send, recv) = memory[..2 * size * len].split_at_mut(size * len);
        for (peer, block) in send.chunks_mut(len).enumerate() {
            block.fill(peer as u8 | 1);
            block[..8].copy_from_slice(&(peer as u64).to_le_bytes());
        }
        recv.fill(0);
        let starts = [send.as_mut_ptr(), recv.as_mut_ptr()];
        let [sent, received] = starts.map(|start| Blocks::dense(start, len));
        let began = Instant::now();
        // SAFETY: the blocks lie in `memory`, which is borrowed until the call returns.
        let args = unsafe { CollArgs::new(form, Placement::Separate, sent, received) };
        self.engine.run(args, &mut || {}).unwrap();
        let took = began.elapsed();
        for (peer, block) in recv.chunks(len).enumerate() {
            assert!(*block == send[(size - peer) % size * len..][..len], "from rank {peer}");
        }
        self.network.look(0, &mut Vec::new(), &mut Vec::new());
        took
    }
}
