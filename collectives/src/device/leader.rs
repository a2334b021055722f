//! Calls among the processes of one GPU: rank 0 maps every rank's buffers, and copies for all.
//!
//! Such processes' kernels take turns anyway, and each turn costs 140 µs on an H100. Signals and
//! waits need no turn. So the others only signal that they are ready, and wait for the leader.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sidestep_gpu::raw::{Export, Import, MemoryKind, Queue, Rows};

use super::DeviceSide;
use super::control::Talk;
use super::gpu::{Located, Pair};
use super::peers::Reach;
use crate::{Error, Result};

const LEADER: usize = 0;

/// Where a rank's blocks are.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    send: Side,
    recv: Side,
}

#[derive(Serialize, Deserialize)]
struct Side {
    /// The allocation around the blocks, unless all are empty.
    export: Option<Export>,
    /// The address and length of the block for each rank.
    blocks: Vec<(u64, u64)>,
}

impl Manifest {
    /// `None` unless each side's blocks are contiguous, and in one allocation that can be exported.
    pub(super) fn of(pairs: &[Pair]) -> Option<Self> {
        let send = Side::of(pairs.iter().map(|pair| &pair.send))?;
        Some(Self { send, recv: Side::of(pairs.iter().map(|pair| &pair.recv))? })
    }
}

impl Side {
    fn of<'a>(all: impl Iterator<Item = &'a Located>) -> Option<Self> {
        let (mut around, mut blocks) = (None, Vec::new());
        for Located { block, home } in all {
            if block.len() == 0 {
                blocks.push((0, 0));
                continue;
            }
            let allocation = home.allocation().filter(|it| it.kind == MemoryKind::Exportable)?;
            if *around.get_or_insert(allocation) != allocation {
                return None;
            }
            blocks.push((block.as_contiguous()?.addr() as u64, block.len() as u64));
        }
        Some(Self { export: around.as_ref().map(Export::of).transpose().ok()?, blocks })
    }

    /// Turns the addresses into this process's. They hold while the result lives.
    fn map(&mut self, reach: Option<&Reach>) -> Result<Option<Arc<Import>>> {
        let (Some(Reach::OtherProcess(importer)), Some(export)) = (reach, &self.export) else {
            return Ok(None);
        };
        let import = importer.import(export)?;
        for (address, _) in self.blocks.iter_mut().filter(|(_, len)| *len > 0) {
            *address = import.start + (*address - export.start);
        }
        Ok(Some(import))
    }
}

impl DeviceSide {
    /// Enqueues the call. Collective, if every rank has a manifest.
    ///
    /// # Safety
    /// The blocks must be valid until the stream has passed the call.
    pub(super) unsafe fn lead_or_follow(
        &mut self,
        talk: &mut Talk<'_>,
        queue: &Queue<'_>,
    ) -> Result<()> {
        let (ready, done) = (self.links.step + 1, self.links.step + 2);
        self.links.step = done;
        // The leader also copies for a rank that died before it was ready, so all must notice that.
        for (peer, link) in self.links.peers.iter_mut().enumerate() {
            link.iter_mut().for_each(|it| it.awaited = if peer == LEADER { done } else { ready });
        }
        let own_flag = self.links.own_flag().expect("a linked rank has a flag").address();
        let flags: Vec<_> = self.links.peers.iter().flatten().map(|it| it.flag.address()).collect();
        let mut letters = vec![Vec::new(); talk.size()];
        let manifest = self.manifest.as_ref().expect("this rank has offered a manifest");
        letters[LEADER] = postcard::to_allocvec(manifest).expect("plain data encodes");
        self.pushed.add_direct(&self.pairs, talk.rank());

        // SAFETY: the promise of each rank's caller, whose stream waits for the leader's. The flags
        // are unpinned only after the last call has ended.
        unsafe {
            if talk.rank() != LEADER {
                queue.signal(own_flag, ready)?;
                talk.exchange_bytes(letters)?;
                talk.meet()?;
                return Ok(queue.await_signals(&flags[LEADER..=LEADER], done)?);
            }
            let letters = talk.exchange_bytes(letters)?;
            let _mappings = self.plan_for_all(talk, &letters)?;
            queue.await_signals(&flags, ready)?;
            queue.copy(&self.copies)?;
            queue.signal(own_flag, done)?;
        }
        talk.meet()
    }

    /// Each pair has compared its lengths.
    fn plan_for_all(&mut self, talk: &Talk<'_>, letters: &[Vec<u8>]) -> Result<Vec<Arc<Import>>> {
        let (mut manifests, mut mappings) = (Vec::new(), Vec::new());
        for (rank, letter) in letters.iter().enumerate() {
            let mut manifest: Manifest = postcard::from_bytes(letter)
                .map_err(|_| Error::PeerFailed { peer: talk.member(rank) })?;
            for side in [&mut manifest.send, &mut manifest.recv] {
                mappings.extend(side.map(self.links.reach(rank, LEADER))?);
            }
            manifests.push(manifest);
        }
        self.copies.clear();
        for (sender, source) in manifests.iter().enumerate() {
            for (&(from, len), target) in source.send.blocks.iter().zip(&manifests) {
                self.copies.push(Rows::run(from, target.recv.blocks[sender].0, len));
            }
        }
        Ok(mappings)
    }
}
