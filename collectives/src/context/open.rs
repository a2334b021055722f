//! Opens each kind of transport as the settings ask.

use std::sync::Arc;

use sidestep_transport::shm::{Heap, Shm};
use sidestep_transport::{Error, Kind, Result, Transport};

use crate::Settings;

pub(super) fn open(
    kind: Kind,
    _settings: &Settings,
    heap: &Arc<Heap>,
) -> Result<Box<dyn Transport>> {
    Ok(match kind {
        Kind::Shm => Box::new(Shm::open(heap.clone())?),
        Kind::Verbs => return Err(Error::Unavailable("not built".into())),
        Kind::Ucx => return Err(Error::Unavailable("not built".into())),
    })
}
