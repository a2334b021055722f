//! Calls that do not block: a queue in front of the team's one engine.
//!
//! The engine has one call open at a time, so a team's requests run in the order of their starts.
//! No order of waiting can deadlock: whoever waits for a request drives those ahead of it, and
//! while idle those of every other team in the process.

mod exchange;
mod helping;
mod lender;
mod owned;
mod plan;
mod queue;
mod request;
mod start;
mod thread;
mod ticket;

pub use self::exchange::Exchange;
pub use self::helping::help_all_teams;
pub(crate) use self::lender::Lender;
pub use self::owned::OwnedSlice;
pub use self::plan::Plan;
pub use self::request::Request;
pub use self::ticket::Ticket;
