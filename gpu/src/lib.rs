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
mod device;
mod driver;
mod error;
mod partition;
mod share;
mod stream;

pub use context::Current;
pub use device::Device;
pub use error::{Error, Result};
pub use partition::{Partition, Role};
pub use share::{Granularity, Share, ShareOptions, Split};
pub use stream::{Event, Stream};
