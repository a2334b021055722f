//! Prints a plugin's messages as `NCCL_DEBUG` asks.

use std::ffi::{CStr, c_char, c_int};
use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering};

use crate::abi::Logger;
use crate::variables::Variables;

const LEVELS: [&str; 6] = ["none", "version", "warn", "info", "abort", "trace"];

static LEVEL: AtomicI32 = AtomicI32::new(0);

unsafe extern "C" {
    fn sidestep_set_plugin_printer(printer: unsafe extern "C" fn(c_int, *const c_char));
    fn sidestep_plugin_logger(_: c_int, _: u64, _: *const c_char, _: c_int, _: *const c_char, ...);
}

pub(super) fn prepare(variables: &Variables) -> Logger {
    let asked = variables.text("NCCL_DEBUG").unwrap_or_default();
    let level = LEVELS.iter().position(|level| level.eq_ignore_ascii_case(&asked));
    LEVEL.store(level.unwrap_or(0) as c_int, Ordering::Relaxed);
    static SET: Once = Once::new();
    // SAFETY: only the logger reads the printer, and nobody gets the logger before this has run.
    SET.call_once(|| unsafe { sidestep_set_plugin_printer(print) });
    sidestep_plugin_logger
}

unsafe extern "C" fn print(level: c_int, text: *const c_char) {
    if (1..=LEVEL.load(Ordering::Relaxed)).contains(&level) {
        // SAFETY: the logger passes what `vsnprintf` wrote.
        let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
        sidestep_util::warn(format_args!("profiler plugin: {}", text.trim_end()));
    }
}
