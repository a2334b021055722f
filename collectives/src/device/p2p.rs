//! Pairs whose kernels write straight into each other's GPU memory.
//!
//! In each round a rank signals that it is ready, waits for its peers to be, copies to all of them
//! with one kernel, signals that it is done, and waits for them to be. A block that can land in its
//! place goes whole in the first round. The others go through the receiver's staging, a chunk in
//! each round.

use std::sync::Arc;

use sidestep_gpu::raw::{Import, Queue};

use super::DeviceSide;
use super::chunks::{self, chunk_of, staging_chunk};
use super::control::Talk;
use super::gpu::Pair;
use super::handshake::Landing;
use super::peers::Reach;
use crate::{Counters, Result};

/// Payload bytes that this rank's kernels were given to write to other ranks.
#[derive(Default)]
pub(super) struct Pushed {
    direct: u64,
    staged: u64,
}

impl Pushed {
    pub(super) fn add_direct(&mut self, pairs: &[Pair], rank: usize) {
        let all: usize = pairs.iter().map(|pair| pair.send.block.len()).sum();
        self.direct += (all - pairs[rank].send.block.len()) as u64;
    }

    pub(super) fn counters(&self) -> Counters {
        let mut counters = Counters::default();
        if self.direct + self.staged > 0 {
            counters.bytes_by_transport.insert("cuda", self.direct + self.staged);
            counters.bytes_by_path.extend([("direct", self.direct), ("staged", self.staged)]);
        }
        counters
    }
}

/// One pair that pushes.
struct Target {
    peer: usize,
    ours: Landing,
    /// With its address in this process.
    theirs: Landing,
    _mapping: Option<Arc<Import>>,
}

impl DeviceSide {
    /// Enqueues every round. Collective. The first meeting also finds the team's longest relayed
    /// block, which is returned.
    ///
    /// # Safety
    /// The blocks must be valid until the stream has passed the call.
    pub(super) unsafe fn push(
        &mut self,
        talk: &mut Talk<'_>,
        queue: Option<&Queue<'_>>,
        rounds: u64,
        longest_relayed: usize,
    ) -> Result<usize> {
        let rank = talk.rank();
        let targets = self.targets(rank)?;
        let links = targets.iter().filter_map(|target| self.links.peers[target.peer].as_ref());
        let flags: Vec<_> = links.map(|link| link.flag.address()).collect();
        let own_flag = self.links.own_flag().filter(|_| !flags.is_empty()).map(|it| it.address());
        let signal = |step| match queue.zip(own_flag) {
            // SAFETY: the flags are unpinned only after the last call has ended.
            Some((queue, flag)) => unsafe { queue.signal(flag, step) },
            None => Ok(()),
        };
        // SAFETY: as for `signal`.
        let wait = |step| queue.map_or(Ok(()), |it| unsafe { it.await_signals(&flags, step) });
        // SAFETY: the caller's promise, and the same of the peers that gave the landings.
        let copy = |copies: &[_]| queue.map_or(Ok(()), |queue| unsafe { queue.copy(copies) });

        let mut longest = 0;
        for round in 0..rounds.max(1) as usize {
            let (ready, done) = (self.links.step + 1, self.links.step + 2);
            self.links.step = done;
            for target in &targets {
                self.links.peers[target.peer].iter_mut().for_each(|link| link.awaited = done);
            }
            signal(ready)?;
            let own = [longest_relayed as u64, flags.len() as u64];
            let [most_relayed, most_flags] = talk.most(&mut self.mail, own)?;
            longest = most_relayed as usize;
            wait(ready)?;
            // SAFETY: the caller's promise.
            unsafe { self.plan_pushes(&targets, rank, round) };
            copy(&self.copies)?;
            signal(done)?;
            if most_flags > 0 {
                talk.meet()?;
            }
            wait(done)?;
            // SAFETY: the caller's promise.
            unsafe { self.plan_unstaging(&targets, round) };
            copy(&self.copies)?;
        }
        Ok(longest)
    }

    /// Starts after this rank, so that the ranks do not all write to the same one at once.
    fn targets(&self, rank: usize) -> Result<Vec<Target>> {
        let mut targets = Vec::new();
        for peer in (rank + 1..self.pairs.len()).chain(0..=rank) {
            let Some((ours, mut theirs)) = self.landings(peer) else { continue };
            let mut mapping = None;
            if let (Some(Reach::OtherProcess(importer)), Some(export)) =
                (self.links.reach(peer, rank), &theirs.export)
            {
                let import = mapping.insert(importer.import(export)?);
                theirs.address = import.start + (theirs.address - export.start);
            }
            targets.push(Target { peer, ours, theirs, _mapping: mapping });
        }
        Ok(targets)
    }

    unsafe fn plan_pushes(&mut self, targets: &[Target], rank: usize, round: usize) {
        self.copies.clear();
        for &Target { peer, theirs, .. } in targets {
            let block = &self.pairs[peer].send.block;
            let (chunk, count) = match theirs.is_staged {
                true => (staging_chunk(self.links.most_peers), &mut self.pushed.staged),
                false => (block.len(), &mut self.pushed.direct),
            };
            let range = chunk_of(block.len(), chunk, round);
            *count += if peer == rank { 0 } else { range.len() as u64 };
            // SAFETY: the caller's promise.
            unsafe { chunks::pack(block, range, theirs.address, &mut self.copies) };
        }
    }

    unsafe fn plan_unstaging(&mut self, targets: &[Target], round: usize) {
        self.copies.clear();
        for target in targets.iter().filter(|target| target.ours.is_staged) {
            let block = &self.pairs[target.peer].recv.block;
            let range = chunk_of(block.len(), staging_chunk(self.links.most_peers), round);
            // SAFETY: the caller's promise.
            unsafe { chunks::unpack(block, range, target.ours.address, &mut self.copies) };
        }
    }
}
