//! The protocol between two ranks.

pub(crate) mod cma;
mod eager;
pub(crate) mod endpoint;
pub(crate) mod mailbox;
pub(crate) mod pacer;
pub(crate) mod pair;
pub(crate) mod rail;
pub(crate) mod ring;
pub(crate) mod staging;
pub(crate) mod transfer;
pub(crate) mod wiring;

pub(crate) use self::endpoint::{EagerLimits, Endpoint, Invite, Stage};
pub(crate) use self::mailbox::Area;
pub(crate) use self::rail::Rail;
pub(crate) use self::wiring::Wiring;
