//! How a test fails.

use libtest_mimic::Failed;

/// What a test and each of its steps return.
pub type Result<T = ()> = std::result::Result<T, Failed>;
