//! Interfaces, and the memory that is registered with them.

mod interface;
pub(crate) mod lazy;
pub(crate) mod open;
mod region;
mod registration;

pub(crate) use self::interface::{InboxId, Interface};
pub(crate) use self::region::Region;
pub use self::registration::Registered;
pub(crate) use self::registration::Registration;
