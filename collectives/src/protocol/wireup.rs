//! A team's endpoints, and the rails under them.

use super::endpoint::Endpoint;
use super::rail::Rail;

/// What set-up makes, and what must outlive the team until every peer has closed or died.
#[derive(Default)]
pub(crate) struct Wireup {
    pub endpoints: Vec<Endpoint>,
    pub rails: Vec<Rail>,
}

impl Wireup {
    /// Whether nothing will touch the mailboxes again.
    pub(crate) fn is_quiet(&mut self) -> bool {
        Rail::drain_all(&mut self.rails) && self.endpoints.iter().all(Endpoint::is_quiet)
    }
}
