//! Buffers on a GPU. The host MPI gets them through pinned host memory, as programs do it by hand.

use std::fs::File;

use sidestep::Team;
use sidestep::gpu::raw::Pinned;
use sidestep::gpu::{
    Controller, ControllerOptions, Device, DeviceBuffer, Role, Share, ShareOptions, Stream, Trace,
};

use crate::failure::Failure;
use crate::options::Options;
use crate::pattern::{Pattern, Shape};

pub(crate) struct Gpu {
    /// The host buffers.
    _pins: Vec<Pinned>,
    send: DeviceBuffer,
    receive: DeviceBuffer,
    stream: Stream,
    /// With a trace, it chooses the stream of each of Sidestep's calls.
    controller: Option<Controller>,
    pub(crate) description: Description,
}

#[derive(Clone, serde::Serialize)]
pub(crate) struct Description {
    pub(crate) name: String,
    /// `None` if a trace chooses.
    pub(crate) sms: Option<u32>,
}

impl Gpu {
    /// The ranks take the GPUs in turn.
    ///
    /// # Safety
    /// The host buffers must outlive it.
    pub(crate) unsafe fn open(
        options: &Options,
        rank: usize,
        (send, receive): (&mut [u8], &mut [u8]),
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let trace = options.trace.as_ref().map(Trace::load).transpose()?;
        let device = Device::open(rank % Device::count()?.max(1))?;
        let stream = match options.sms {
            None => device.stream()?,
            Some(sms) => {
                let share = ShareOptions { strict: true, ..ShareOptions::default() };
                Share::new(&device, share)?.communication(sms)?.stream(Role::Send).clone()
            }
        };
        let traced = ControllerOptions { trace, ..ControllerOptions::default() };
        let mut controller =
            traced.trace.is_some().then(|| Controller::new(&device, &traced)).transpose()?;
        if let (Some(controller), Some(path), 0) = (&mut controller, &options.log, rank) {
            let named = |cause| format!("cannot write {}: {cause}", path.display());
            controller.log_operations(File::create(path).map_err(named)?)?;
        }
        let sms = controller.is_none().then(|| stream.sm_count());
        let pin = |bytes: &mut &mut [u8]| {
            // SAFETY: the range is one writable slice, which outlives `Self` and so `_pins`.
            unsafe { Pinned::new(&device, bytes.as_mut_ptr(), bytes.len()) }
        };
        Ok(Self {
            send: DeviceBuffer::new(&device, send.len())?,
            receive: DeviceBuffer::new(&device, receive.len())?,
            _pins: [send, receive]
                .iter_mut()
                .filter(|it| !it.is_empty())
                .map(pin)
                .collect::<Result<_, _>>()?,
            description: Description { name: device.name()?, sms },
            stream,
            controller,
        })
    }

    /// Not timed: puts fresh data on the GPU.
    pub(crate) fn load(&self, send: &[u8]) -> Result<(), Failure> {
        Ok(self.stream.upload(send, self.send.as_slice())?)
    }

    /// Not timed: fetches the result, to check it.
    pub(crate) fn fetch(&self, receive: &mut [u8]) -> Result<(), Failure> {
        Ok(self.stream.download(self.receive.as_slice(), receive)?)
    }

    pub(crate) fn through_host(
        &self,
        (send, receive): (&mut [u8], &mut [u8]),
        call: impl FnOnce(&[u8], &mut [u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.stream.download(self.send.as_slice(), send)?;
        call(send, receive)?;
        Ok(self.stream.upload(receive, self.receive.as_slice())?)
    }

    /// Returns once the result is there.
    pub(crate) fn alltoall(&mut self, team: &mut Team, shape: &Shape) -> Result<(), Failure> {
        let send = self.send.as_slice().slice(0..shape.send_bytes())?;
        let receive = self.receive.as_slice().slice(0..shape.receive_bytes())?;
        let mut call = |stream: &Stream| match shape.pattern {
            Pattern::Alltoall => team.alltoall_on(stream, send, receive),
            _ => team.alltoallv_on(stream, send, &shape.send, receive, &shape.receive),
        };
        match &mut self.controller {
            Some(controller) => {
                controller.run(Role::Send, "alltoall", &[send.len() as u64], call)?
            }
            None => call(&self.stream),
        }?;
        Ok(team.synchronize()?)
    }

    pub(crate) fn close(&mut self) -> Result<(), Failure> {
        Ok(self.controller.as_mut().map_or(Ok(()), Controller::close)?)
    }
}
