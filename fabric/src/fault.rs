//! Why a job was refused, or failed.

use std::fmt;

use sidestep_util::words;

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
    let quoted: Vec<_> = items.into_iter().map(|item| format!("{item:?}")).collect();
    words::some_of(quoted.iter())
}
