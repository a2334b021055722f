//! Why a job was refused, or failed.

use std::fmt;

const NAMED_AT_MOST: usize = 10;

/// A code and a reason.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code}: {reason}")]
pub struct Fault {
    /// For programs, such as `missing_ib`.
    pub code: &'static str,
    /// For people.
    pub reason: String,
}

impl Fault {
    pub(crate) fn new(code: &'static str, reason: impl Into<String>) -> Self {
        Self { code, reason: reason.into() }
    }
}

/// A list for a message, which stays short however large the job is.
pub(crate) fn name_some(items: impl IntoIterator<Item: fmt::Debug>) -> String {
    let mut items = items.into_iter();
    let named: Vec<_> =
        items.by_ref().take(NAMED_AT_MOST).map(|item| format!("{item:?}")).collect();
    match items.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}
