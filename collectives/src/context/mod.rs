//! What the teams of one process share.

mod buffer;
mod host;
mod shared;
#[cfg(test)]
mod tests;

pub use self::buffer::{Buffer, Registered};
#[cfg(any(test, feature = "sim"))]
pub(crate) use self::host::Platform;
pub use self::shared::Context;
pub(crate) use self::shared::Forming;
