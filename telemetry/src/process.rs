//! What all sinks need to know of this process.

use std::fmt::Display;
use std::sync::{Once, OnceLock};

use sidestep_util::{ForkCheck, warn};

/// The process that first opened a sink.
pub(crate) static OWNER: OnceLock<ForkCheck> = OnceLock::new();

/// Whether the threads and the plugin's state are a parent's.
pub(crate) fn is_forked() -> bool {
    OWNER.get().is_some_and(|owner| owner.is_child())
}

pub(crate) fn warn_once(once: &Once, message: impl Display) {
    once.call_once(|| warn(message));
}
