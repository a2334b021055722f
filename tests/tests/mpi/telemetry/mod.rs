//! Events, and each of their sinks.

mod delivery;
mod export;
mod for_nccl;
mod hosting;
mod receiver;
mod skewed;
mod timeline;
mod tls;

use sidestep_tests::Trial;

pub(crate) fn tests() -> Vec<Trial> {
    [
        hosting::tests(),
        export::tests(),
        for_nccl::tests(),
        timeline::tests(),
        delivery::tests(),
        tls::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
