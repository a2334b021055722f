//! The processes that an interface has links to, or has promised a team that it can link.

use std::collections::HashMap;
use std::sync::Mutex;

use sidestep_transport::ProcessId;
use sidestep_util::lock;

/// Each with the number of its claims. A link outlasts its teams, and so does a claim that was granted.
#[derive(Default)]
pub(crate) struct Peers(Mutex<HashMap<ProcessId, usize>>);

impl Peers {
    /// Says how many there are afterwards. Teams that form meanwhile count them too.
    pub(crate) fn claim(&self, peers: impl Iterator<Item = ProcessId>) -> usize {
        let mut claims = lock(&self.0);
        peers.for_each(|peer| *claims.entry(peer).or_default() += 1);
        claims.len()
    }

    pub(crate) fn withdraw(&self, peers: impl Iterator<Item = ProcessId>) {
        let mut claims = lock(&self.0);
        peers.for_each(|peer| *claims.entry(peer).or_insert(1) -= 1);
        claims.retain(|_, count| *count > 0);
    }
}
