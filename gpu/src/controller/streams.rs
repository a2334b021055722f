//! What the controller needs of a GPU, so that tests can stand in for one.

use super::error::{ControllerError, Result};
use super::log::Mark;

use crate::{Current, Event, Partition, Role, Stream};

/// A stream for each role, at one SM count.
pub(super) trait Streams {
    type Mark: Mark;
    /// Keeps a context current.
    type Guard;

    /// The SMs granted to `role`, or `None` for an ordinary stream.
    fn sm_count(&self, role: Role) -> Option<u32>;
    /// False once a reset of the device has destroyed the streams.
    fn is_intact(&self) -> bool;
    fn enter(&self, role: Role) -> Result<Self::Guard>;
    fn mark(&self, role: Role) -> Result<Self::Mark>;
    fn wait(&self, role: Role, mark: &Self::Mark) -> Result<()>;
    fn synchronize(&self, role: Role) -> Result<()>;
}

#[derive(Debug)]
pub(super) struct Bundle {
    pub(super) traced: Partition,
    /// The same partition, unless compute is kept apart.
    pub(super) compute: Partition,
}

impl Bundle {
    fn partition(&self, role: Role) -> &Partition {
        if role == Role::Compute { &self.compute } else { &self.traced }
    }

    pub(super) fn stream(&self, role: Role) -> &Stream {
        self.partition(role).stream(role)
    }

    /// Querying a captured event, or waiting for a capturing stream, would spoil the capture.
    fn live_stream(&self, role: Role) -> Result<&Stream> {
        let stream = self.stream(role);
        let _current = stream.device().enter()?;
        if stream.is_capturing()? { Err(ControllerError::Capturing) } else { Ok(stream) }
    }
}

impl Streams for Bundle {
    type Mark = Event;
    type Guard = Current;

    fn sm_count(&self, role: Role) -> Option<u32> {
        let partition = self.partition(role);
        partition.is_green().then(|| partition.sm_count())
    }

    fn is_intact(&self) -> bool {
        self.stream(Role::Send).device().is_intact()
    }

    fn enter(&self, role: Role) -> Result<Current> {
        Ok(self.partition(role).enter()?)
    }

    fn mark(&self, role: Role) -> Result<Event> {
        Ok(self.live_stream(role)?.record()?)
    }

    fn wait(&self, role: Role, mark: &Event) -> Result<()> {
        Ok(self.live_stream(role)?.wait(mark)?)
    }

    fn synchronize(&self, role: Role) -> Result<()> {
        Ok(self.live_stream(role)?.synchronize()?)
    }
}
