//! Some of a GPU's SMs, with a stream for each role.

use serde::Serialize;

use crate::context::{Context, Current};
use crate::{Device, Result, Stream};

/// What a stream is for. The streams of one partition share its SMs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The program's own kernels.
    Compute,
    /// Incoming data.
    Recv,
    /// Outgoing data, and collectives.
    Send,
    /// Data-parallel traffic, such as gradients.
    Dp,
}

impl Role {
    /// Every role.
    pub const ALL: [Self; 4] = [Self::Compute, Self::Recv, Self::Send, Self::Dp];
}

/// A context and its streams. Clones share them.
///
/// Its streams and guards keep the context alive, so they may be dropped in any order.
#[derive(Clone, Debug)]
pub struct Partition {
    streams: [Stream; Role::ALL.len()],
    context: Context,
}

impl Partition {
    /// Ordinary streams that may use every SM. A lower `priority` is more urgent.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn ordinary(device: &Device, priority: i32) -> Result<Self> {
        Self::new(Context::primary(device), priority)
    }

    pub(crate) fn new(context: Context, priority: i32) -> Result<Self> {
        let stream = || Stream::new(&context, priority);
        Ok(Self { streams: [stream()?, stream()?, stream()?, stream()?], context })
    }

    /// The SMs that the driver granted, or all of them for ordinary streams.
    pub fn sm_count(&self) -> u32 {
        self.context.sm_count()
    }

    /// Whether it is a green context.
    pub fn is_green(&self) -> bool {
        self.context.green_handle().is_some()
    }

    /// Its stream for `role`.
    pub fn stream(&self, role: Role) -> &Stream {
        &self.streams[role as usize]
    }

    /// Makes its context current on this thread, until the guard is dropped. Only work that names
    /// no stream needs that. A green context may be current on one thread at a time.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn enter(&self) -> Result<Current> {
        self.context.enter()
    }

    /// Makes each of its streams wait for the work that is now in `other`'s stream of that role.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        self.streams.iter().zip(&other.streams).try_for_each(|(ours, theirs)| ours.wait_for(theirs))
    }

    /// Waits for the work in all its streams.
    ///
    /// # Errors
    /// If that work, or the driver, failed.
    pub fn synchronize(&self) -> Result<()> {
        self.streams.iter().try_for_each(Stream::synchronize)
    }
}
