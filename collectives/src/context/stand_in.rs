//! A context whose machine, clock and network are simulated.

use std::sync::Arc;

use sidestep_transport::shm::Heap;
use sidestep_transport::sim::{Clock, Network, Sharing};
use sidestep_transport::{Kind, ProcessId, Transport};

use super::{Context, Interface};
use crate::{CmaMode, Settings, Transports};

pub(super) struct StandIn {
    pub clock: Clock,
    host: String,
}

impl Context {
    /// The context of `rank` on `network`, which stands in for verbs and for shared memory.
    /// Ranks may share `heap`.
    pub(crate) fn simulated(
        settings: &Settings,
        network: &Network,
        rank: usize,
        heap: &Arc<Heap>,
    ) -> Self {
        let (endpoint, sharing) = (network.endpoint(rank), network.sharing());
        let stand_in = StandIn { clock: network.clock(), host: endpoint.adapter() };
        let settings = Settings {
            transports: match sharing {
                Sharing::None => Transports::VERBS,
                Sharing::Posted | Sharing::Mapped => Transports::SHM | Transports::VERBS,
            },
            // Whether attaching pays is measured by the real clock.
            cma: CmaMode::Off,
            // A simulated rank writes no file, and prints nothing.
            report: None,
            stall_warning: None,
            ..settings.clone()
        };
        let context = Self::with(settings, Some(stand_in));
        let shared = &context.0;
        let verbs = Interface::new(Kind::Verbs, Box::new(endpoint));
        let shm = Interface::new(Kind::Shm, Box::new(network.shared_memory(rank)));
        let shm = if sharing == Sharing::Mapped { shm } else { shm.unmapped() };
        *shared.id.write() = Some(Ok(ProcessId(rank as u128)));
        *shared.heap.write() = Some(Ok(heap.clone()));
        *shared.interfaces[Kind::Verbs as usize].write() = Some(Ok(Arc::new(verbs)));
        *shared.interfaces[Kind::Shm as usize].write() = Some(Ok(Arc::new(shm)));
        // A simulated limit is nothing that the user could raise.
        shared.memlock_notice.call_once(|| {});
        context
    }

    pub(crate) fn simulated_host(&self) -> Option<&str> {
        self.0.stand_in.as_ref().map(|stand_in| &*stand_in.host)
    }
}
