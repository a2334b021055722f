//! Decides who serves a call, and how.

mod algorithm;
pub(crate) mod cma;
mod oversubscription;
mod roster;
pub(crate) mod stores;

pub(crate) use self::algorithm::{Selector, Way};
pub(crate) use self::oversubscription::Oversubscription;
pub(crate) use self::roster::Roster;
