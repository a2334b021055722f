//! One-sided alltoall.

mod counters;
mod report;
mod settings;

pub use counters::Counters;
pub use settings::{
    Algorithm, Device, FlowMode, SettingError, Settings, SettingsBuilder, Transports,
};

/// For this workspace's own crates; not stable.
#[doc(hidden)]
pub mod raw {
    pub use crate::report::{Report, ReportError};
    pub use crate::settings::{Environment, Setting, UnknownVariable};
}
