//! How a test fails.

use libtest_mimic::Failed;

pub type Result<T = ()> = std::result::Result<T, Failed>;
