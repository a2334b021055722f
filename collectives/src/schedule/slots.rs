//! How long a payload may travel with its header. The limits shrink as the team grows, to bound
//! the mailbox and, on a network, the bytes that go out ahead of flow control.

use super::nodes::Nodes;
use super::relaying::Partners;

/// A smaller team's slots hold a relayed message as they are.
const MANY_RANKS: usize = 32;

/// For each of `peers` that share memory with a rank.
pub(crate) fn on_node(peers: usize) -> usize {
    share(512 << 10, peers, 32 << 10)
}

/// For any peer on a network, where all slots together may hold `pinned` bytes.
pub(crate) fn on_network(nodes: &Nodes, pinned: usize) -> usize {
    share(pinned.min(64 << 10), nodes.ranks() - 1, 16 << 10)
}

/// Likewise, for what is relayed to one of the `partners`.
pub(crate) fn for_partner(nodes: &Nodes, partners: &Partners, pinned: usize) -> usize {
    let least = on_network(nodes, pinned);
    if nodes.ranks() <= MANY_RANKS {
        return least;
    }
    share(pinned.min(1 << 20), partners.most_remote + nodes.largest(), 16 << 10).max(least)
}

fn share(in_all: usize, peers: usize, most: usize) -> usize {
    1 << (in_all / peers.max(1)).clamp(256, most).ilog2()
}
