//! One-sided alltoall.

mod counters;
mod data;
#[doc(hidden)]
pub mod raw;
mod report;
mod settings;

pub use counters::Counters;
pub use settings::{
    Algorithm, Device, FlowMode, SettingError, Settings, SettingsBuilder, Transports,
};
