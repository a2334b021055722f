//! Events, and each of their sinks.

mod delivery;
mod export;
mod for_nccl;
pub(crate) mod hosting;
mod receiver;
pub(crate) mod skewed;
mod timeline;
mod tls;

use sidestep_tests::Trial;

pub(crate) fn tests() -> Vec<Trial> {
    let sinks = [hosting::tests, export::tests, for_nccl::tests, timeline::tests];
    sinks.into_iter().chain([delivery::tests, tls::tests]).flat_map(|tests| tests()).collect()
}
