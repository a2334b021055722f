//! The debug log. Events go to stderr up to the level of `SIDESTEP_LOG`, and to a Rust program's
//! own logger. Sidestep installs none, since a process can have only one.

use std::fmt::Arguments;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

pub use ::log::{Level, LevelFilter};

use crate::stderr::is_unshared;
use crate::{hostname, print};

static STDERR_LEVEL: AtomicUsize = AtomicUsize::new(LevelFilter::Off as usize);

/// Logs an event, as in `log!(Info, "opened {name}")`. If nobody listens, nothing is evaluated.
#[macro_export]
macro_rules! log {
    ($level:ident, $($message:tt)+) => {
        if $crate::log::is_enabled($crate::log::Level::$level) {
            $crate::log::emit($crate::log::Level::$level, module_path!(), format_args!($($message)+));
        }
    };
}

/// Sets how much of this process's log goes to stderr.
pub fn set_level(level: LevelFilter) {
    STDERR_LEVEL.store(level as usize, Ordering::Relaxed);
}

#[inline]
pub fn is_enabled(level: Level) -> bool {
    is_printed(level) || level <= ::log::max_level()
}

#[inline]
fn is_printed(level: Level) -> bool {
    level as usize <= STDERR_LEVEL.load(Ordering::Relaxed)
}

#[cold]
pub fn emit(level: Level, module: &str, message: Arguments<'_>) {
    // The program's logger would not find its files in another descriptor table.
    if !is_unshared() {
        ::log::log!(target: module, level, "{message}");
    }
    if is_printed(level) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (seconds, micros, pid) = (now.as_secs(), now.subsec_micros(), std::process::id());
        let (host, message) = (hostname(), message.to_string().replace(char::is_control, " "));
        print(&format!("[{seconds}.{micros:06}] [{host}:{pid}] sidestep {level:5} {message}\n"));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    struct Logger(Mutex<Vec<String>>);

    impl ::log::Log for Logger {
        fn enabled(&self, _: &::log::Metadata<'_>) -> bool {
            true
        }

        fn log(&self, event: &::log::Record<'_>) {
            self.0.lock().unwrap().push(format!("{}: {}", event.target(), event.args()));
        }

        fn flush(&self) {}
    }

    #[test]
    fn a_program_keeps_its_logger_which_gets_events_where_its_files_are_open() {
        static LOGGER: Logger = Logger(Mutex::new(Vec::new()));
        let unheard = || -> u8 { panic!("a message was made for nobody") };
        log!(Error, "{}", unheard());
        set_level(LevelFilter::Error);
        ::log::set_logger(&LOGGER).unwrap();
        ::log::set_max_level(LevelFilter::Info);
        log!(Info, "heard");
        log!(Debug, "{}", unheard());
        crate::spawn_unshared("test", || log!(Info, "elsewhere")).unwrap().join().unwrap();
        assert_eq!(*LOGGER.0.lock().unwrap(), ["sidestep_util::log::tests: heard"]);
    }
}
