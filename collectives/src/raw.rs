//! What Sidestep's own front ends build on. None of it is stable.

pub use crate::data::{Block, Element, Layout, Stores};
pub use crate::report::{Report, ReportError};
pub use crate::settings::{Environment, Setting, UnknownVariable};
