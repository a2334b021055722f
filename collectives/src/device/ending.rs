//! How calls end: awaited, failed, or with their team.

use sidestep_gpu::Stream;
use sidestep_gpu::raw::RelaxedCapture;

use super::DeviceSide;
use super::control::Talk;
use super::peers::Links;
use super::proxy::Relay;
use crate::{Error, Result};

impl DeviceSide {
    /// Waits for the last call to end, and says whether it failed after it was enqueued.
    pub(crate) fn finish(&mut self, talk: &mut Talk<'_>) -> Result<()> {
        talk.check()?;
        // After a reset, calls on host memory go on.
        let gpu = self.gpu.as_ref().filter(|gpu| gpu.device.is_intact());
        let _mode = gpu.map(|_| RelaxedCapture::new());
        let has_ended = || match (gpu, &self.links.desk) {
            _ if !self.relay.as_ref().is_none_or(Relay::is_idle) => Ok(false),
            (Some(_), Some(desk)) if self.was_small => desk.has_ended(),
            (Some(gpu), _) => Ok(gpu.last_call.is_done()?),
            (None, _) => Ok(true),
        };
        let outcome = talk.wait_until(has_ended).and_then(|()| {
            self.links.check(talk)?;
            self.relay.as_ref().map_or(Ok(()), Relay::check)
        });
        outcome.map(|()| self.links.tidy()).map_err(|error| self.abandon(talk, None, error))
    }

    /// Fails the team, and returns once neither this rank nor a peer works on the call.
    #[cold]
    pub(crate) fn abandon(
        &mut self,
        talk: &mut Talk<'_>,
        stream: Option<&Stream>,
        error: Error,
    ) -> Error {
        // Waiting for a stream would end its capture, and it has been given nothing.
        let stream =
            stream.filter(|_| !matches!(error, Error::Gpu(sidestep_gpu::Error::Capturing)));
        let error = talk.refuse(error);
        self.wind_down(stream);
        self.links.give_up();
        let _ = talk.wait_until(|| Ok(self.links.have_stopped()));
        error
    }

    /// Sees out all that has been enqueued. Each wait in it has its signal coming, or a watcher.
    /// Says whether that work ended well.
    fn wind_down(&mut self, stream: Option<&Stream>) -> bool {
        self.relay.iter_mut().for_each(Relay::close);
        let gpu = self.gpu.as_ref().filter(|gpu| gpu.device.is_intact());
        let _mode = gpu.map(|_| RelaxedCapture::new());
        let is_well = gpu.is_some_and(|gpu| {
            gpu.last_call.synchronize().is_ok() & stream.is_none_or(|it| it.synchronize().is_ok())
        });
        self.relay.iter_mut().for_each(Relay::join);
        is_well
    }
}

impl Drop for DeviceSide {
    fn drop(&mut self) {
        if self.context.is_inherited() {
            // The threads, the flags and the GPU are the parent's.
            let links = std::mem::replace(&mut self.links, Links::new(0));
            return std::mem::forget((
                links,
                self.relay.take(),
                self.stand_in.take(),
                self.observer.take(),
                self.gpu.take(),
            ));
        }
        if !self.wind_down(None) {
            self.links.give_up();
        }
        self.context.recorder().count(&self.pushed.counters());
    }
}
