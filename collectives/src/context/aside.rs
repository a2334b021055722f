//! Gives back what a context has opened, once ranks leave their calls to the host MPI.

use std::sync::atomic::Ordering;

use sidestep_transport::Kind;

use super::{Context, Shared, Teams};
use crate::Reason;

/// Keeps a context's transports open while a team forms.
pub(crate) struct Forming(Context);

impl Context {
    pub(crate) fn forming(&self) -> Forming {
        self.0.teams().forming += 1;
        Forming(self.clone())
    }

    /// From now on the context keeps nothing while it has no team. If the ranks got as far as
    /// RDMA, `rdma` is why they went no further.
    pub(crate) fn step_aside(&self, rdma: Option<Reason>) {
        let mut teams = self.0.teams();
        teams.is_aside = true;
        teams.spurned_rdma = rdma.or(teams.spurned_rdma);
    }

    /// Why later teams under a host MPI are not to try RDMA.
    pub(crate) fn rdma_objection(&self) -> Option<Reason> {
        self.0.rdma_objection.get().copied()
    }

    pub(crate) fn object_to_rdma(&self, reason: Reason) {
        self.0.rdma_objection.get_or_init(|| reason);
    }
}

impl Drop for Forming {
    fn drop(&mut self) {
        let mut teams = self.0.0.teams();
        teams.forming -= 1;
        self.0.0.shed(&mut teams);
    }
}

impl Shared {
    pub(super) fn shed(&self, teams: &mut Teams) {
        if !teams.is_aside || teams.forming > 0 {
            return;
        }
        let (spurned_rdma, mut heap) = (teams.spurned_rdma.take(), self.heap.write());
        let is_idle = teams.live == 0 && self.allocations.load(Ordering::Acquire) == 0;
        if is_idle {
            *heap = None;
        }
        drop(heap);
        if is_idle {
            let interfaces =
                self.interfaces.iter().filter_map(|interface| interface.write().take()?.ok());
            interfaces.for_each(|interface| interface.close());
            teams.retired.clear();
            // Peers keep their links by it, and those to the old transports are dead.
            *self.id.write() = None;
        } else if let Some(reason) = spurned_rdma
            && let Some(interface) =
                self.interfaces[Kind::Verbs as usize].get().filter(|it| it.is_unused())
        {
            // The id must stay for the other transports, so this one cannot open again.
            self.rdma_objection.get_or_init(|| reason);
            *self.interfaces[Kind::Verbs as usize].write() = Some(Err(super::closed()));
            interface.close();
        }
    }
}
