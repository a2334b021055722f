//! A rendezvous with the settings filled in.

use std::fmt::Display;
use std::time::Duration;

use super::address::Address;
use super::wire::Card;
use crate::{Error, Secret};

#[derive(Clone)]
pub(super) struct Plan {
    pub address: Address,
    pub card: Card,
    pub timeout: Duration,
    pub secret: Secret,
}

impl Plan {
    pub(super) fn failure(&self, cause: impl Display) -> Error {
        Error::Bootstrap(format!("at {}, {cause}", self.address))
    }

    pub(super) fn time_out(&self, ranks: Vec<usize>, cause: impl Display) -> Error {
        Error::RanksMissing { ranks, cause: format!("at {}, {cause}", self.address) }
    }
}
