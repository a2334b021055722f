//! A GPU, cut into partitions of its streaming multiprocessors (SMs).
//!
//! The CUDA driver is loaded on first use. Where there is none, that is an [`Error`].
//!
//! ```no_run
//! use sidestep_gpu::{Device, Role, Share, ShareOptions};
//!
//! let device = Device::open(0)?;
//! let split = Share::new(&device, ShareOptions::default())?.split(16)?;
//! println!("{} SMs communicate", split.communication.sm_count());
//! let stream = split.compute.stream(Role::Compute);
//! # Ok::<(), sidestep_gpu::Error>(())
//! ```

mod context;
mod controller;
mod copy;
mod device;
mod driver;
mod error;
mod kernel;

mod memory;
mod module;
mod partition;
#[doc(hidden)]
pub mod raw;
mod share;
mod stream;
mod trace;

pub use context::Current;
pub use controller::{
    Controller, ControllerError, ControllerOptions, Placement, Scope, SwitchSync,
};
pub use device::Device;
pub use error::{Error, Result};
pub use kernel::Kernel;
pub use memory::{DeviceBuffer, DeviceSlice};
pub use partition::{Partition, Role};
pub use share::{Granularity, Share, ShareOptions, Split};
pub use stream::{Event, Stream};
pub use trace::{Clock, TimeUnit, Trace, TraceError, TraceProblem, TraceRow};
