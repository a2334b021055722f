//! Decides who serves a call, and how: `vote` once for each team, and `algorithm` for each call,
//! both from facts that all ranks share. `cma` and `stores` are timed trials that a rank holds alone.

mod algorithm;
pub(crate) mod cma;
mod oversubscription;
mod roster;
mod stores;
mod transports;
mod vote;

pub use self::algorithm::Selection;
pub(crate) use self::algorithm::{Selector, Way};
pub(crate) use self::oversubscription::Oversubscription;
pub(crate) use self::roster::Roster;
pub(crate) use self::stores::StoreTrial;
pub use self::transports::{Fallback, transports_to_try};
pub use self::vote::Candidate;
pub(crate) use self::vote::{Ballot, History, Host, Obstacle, admit};
