//! Where a block's bytes lie, and how they are copied.

mod block;
mod copy;
mod error;
mod grid;
mod layout;
mod packer;
mod spread;
#[cfg(test)]
mod tests;
mod walk;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use block::{Block, Element};
pub use copy::Stores;
pub(crate) use copy::{prefetch, prefetch_for_write};
pub use error::{Error, Member, Reason, ResourceError, Result};
pub(crate) use grid::{Grid, PlacedGrid};
pub use layout::Layout;
pub(crate) use walk::Strip;
