//! The time by which a context paces, measures and gives up.

use std::sync::Arc;
use std::time::Instant;

use sidestep_transport::flow::Nanos;

#[derive(Clone)]
pub(crate) struct Clock(Arc<dyn Fn() -> Nanos + Send + Sync>);

impl Clock {
    pub(crate) fn new(now: impl Fn() -> Nanos + Send + Sync + 'static) -> Self {
        Self(Arc::new(now))
    }

    pub(crate) fn monotonic() -> Self {
        let start = Instant::now();
        Self::new(move || Nanos(start.elapsed().as_nanos() as u64))
    }

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        self.0()
    }
}
