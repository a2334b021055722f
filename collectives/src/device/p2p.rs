//! Pairs whose kernels write straight into each other's GPU memory.
//!
//! In each round a rank signals that it is ready, waits for its peers to be, copies to all of them
//! with one kernel, signals that it is done, and waits for them to be. A block that can be written
//! to its place goes whole in the first round. The others go through the receiver's GPU staging, a
//! chunk in each round.

use sidestep_gpu::raw::Queue;

use super::chunks::{Direction, chunk_of, staging_chunk};
use super::control::Control;
use super::handshake::Handshake;
use super::location::Pair;
use super::peers::Peers;
use crate::Result;

/// Enqueues every round. Collective, also for a rank without a `queue`.
///
/// To save an exchange, its barriers also find the team's longest proxied block, which it gives.
pub(super) fn enqueue(
    control: &mut Control<'_>,
    queue: Option<&Queue<'_>>,
    peers: &mut Peers,
    handshake: &Handshake,
) -> Result<usize> {
    let (rank, chunk) = (control.rank(), staging_chunk(peers.most_connected));
    let (pairs, rounds) = (&handshake.pairs, handshake.needs.rounds);
    let (mut targets, mut imports) = (Vec::new(), Vec::new());
    // Starting after this rank, the ranks do not all write to the same one at once.
    for peer in (rank + 1..pairs.len()).chain(0..=rank) {
        let Some((ours, mut theirs)) = handshake.buffers(peer) else { continue };
        let shift = peers.import(peer, theirs.export, &mut imports)?;
        theirs.address = theirs.address.wrapping_add(shift);
        targets.push((peer, ours, theirs));
    }
    let others = || targets.iter().map(|&(peer, ..)| peer).filter(|&peer| peer != rank);
    let signalling = queue.filter(|_| others().next().is_some());
    let copy = |way, round| {
        let mut copies = Vec::new();
        for &(peer, ours, theirs) in &targets {
            let (block, buffer) = match way {
                Direction::Pack => (&pairs[peer].send, theirs),
                Direction::Unpack if ours.is_staged => (&pairs[peer].recv, ours),
                Direction::Unpack => continue,
            };
            let chunk = if buffer.is_staged { chunk } else { block.len() };
            block.rows(way, chunk_of(block.len(), chunk, round), buffer.address, &mut copies);
        }
        // SAFETY: the rows lie in the open call's blocks and in the ranks' staging. The lengths have
        // been compared, and the flags keep a peer in the call until this rank is done.
        queue.map_or(Ok(()), |queue| unsafe { queue.copy(&copies) })
    };

    let mut proxied = handshake.proxied(rank).map(Pair::longest).max().unwrap_or(0);
    for round in 0..rounds.max(1) as usize {
        let [ready, done] = peers.next_steps();
        others().for_each(|peer| peers.expect(peer, done));
        let signal = |step| signalling.map_or(Ok(()), |queue| peers.signal(queue, step));
        let wait = |step| signalling.map_or(Ok(()), |queue| peers.wait(queue, others(), step));
        signal(ready)?;
        let [longest, any_signals] = control.max([proxied as u64, signalling.is_some().into()])?;
        proxied = longest as usize;
        wait(ready)?;
        copy(Direction::Pack, round)?;
        signal(done)?;
        if any_signals > 0 {
            control.barrier()?;
        }
        wait(done)?;
        copy(Direction::Unpack, round)?;
    }
    Ok(proxied)
}
