//! Finds a plugin by NCCL's rules, and calls it in whichever version it speaks.

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicI32, Ordering};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::logger;
use crate::abi::{self, Code, DescriptorV5, Handle, InitV4, InitV5, Logger, Table};
use crate::event::Identity;
use crate::variables::Variables;

const DEFAULT: &str = "libnccl-profiler.so";

/// Plugins keep its address, and may write to it at any time.
static MASK: AtomicI32 = AtomicI32::new(0);

enum Init {
    V4(InitV4),
    V5(InitV5),
}

/// A plugin that stays loaded for the life of the process.
pub(super) struct Plugin {
    /// As the user named it.
    pub file: String,
    init: Init,
    start: unsafe extern "C" fn(Handle, *mut Handle, *mut DescriptorV5) -> Code,
    stop: unsafe extern "C" fn(Handle) -> Code,
    record: unsafe extern "C" fn(Handle, c_int, *mut u64) -> Code,
    finalize: unsafe extern "C" fn(Handle) -> Code,
    logger: Logger,
}

impl Plugin {
    /// The error is the warning to give.
    ///
    /// # Safety
    /// Called once.
    pub(super) unsafe fn load(variables: &Variables) -> Result<Option<Self>, String> {
        let asked = variables.text("NCCL_PROFILER_PLUGIN");
        let file = asked.as_deref().unwrap_or(DEFAULT);
        if file.eq_ignore_ascii_case("none") {
            return Ok(None);
        }
        let library = match open(file) {
            Ok(library) => std::mem::ManuallyDrop::new(library),
            Err(cause) if asked.is_none() && is_absent(&cause) => return Ok(None),
            Err(cause) => return Err(format!("cannot load the profiler plugin {file:?}: {cause}")),
        };
        // SAFETY: the caller's promise, and these are the types of NCCL's symbols. A descriptor of
        // version 5 starts with one of version 4, as its type is zero past the first byte.
        unsafe {
            let logger = logger::prepare(variables);
            if let Ok(table) = library.get::<*const _>(b"ncclProfiler_v5\0") {
                Self::new(file, &**table, Init::V5, logger)
            } else if let Ok(table) = library.get::<*const _>(b"ncclProfiler_v4\0") {
                Self::new(file, &**table, Init::V4, logger)
            } else {
                Err(format!(
                    "the profiler plugin {file:?} exports neither ncclProfiler_v4 nor ncclProfiler_v5"
                ))
            }
        }
    }

    unsafe fn new<I: Copy>(
        file: &str,
        table: &Table<I, DescriptorV5>,
        version: fn(I) -> Init,
        logger: Logger,
    ) -> Result<Option<Self>, String> {
        // SAFETY: a table's name is a string.
        if !table.name.is_null() && unsafe { CStr::from_ptr(table.name) } == abi::OWN_NAME {
            // It is there for NCCL. Its sinks are built in here, and would count everything twice.
            return Ok(None);
        }
        let complete = || {
            Some(Self {
                file: file.into(),
                init: version(table.init?),
                start: table.start_event?,
                stop: table.stop_event?,
                record: table.record_event_state?,
                finalize: table.finalize?,
                logger,
            })
        };
        complete().map(Some).ok_or_else(|| format!("the profiler plugin {file:?} lacks a function"))
    }

    pub(super) fn has_api_events(&self) -> bool {
        matches!(self.init, Init::V5(_))
    }

    pub(super) fn mask(&self) -> i32 {
        MASK.load(Ordering::Relaxed)
    }

    /// # Safety
    /// No other `init` or `finalize` is under way.
    pub(super) unsafe fn init(&self, identity: &Identity) -> Result<Handle, Code> {
        let mut context = std::ptr::null_mut();
        let (out, mask, name) = (&raw mut context, MASK.as_ptr(), c"sidestep".as_ptr());
        let [nodes, size, rank] =
            [identity.nodes, identity.size, identity.rank].map(|n| n as c_int);
        let (hash, logger) = (identity.hash, Some(self.logger));
        // SAFETY: the mask and the name last for ever.
        let code = unsafe {
            match self.init {
                Init::V4(init) => init(out, mask, name, hash, nodes, size, rank, logger),
                Init::V5(init) => init(out, hash, mask, name, nodes, size, rank, logger),
            }
        };
        if code == abi::SUCCESS { Ok(context) } else { Err(code) }
    }

    /// # Safety
    /// The context is open, and no other `init` or `finalize` is under way.
    pub(super) unsafe fn finalize(&self, context: Handle) {
        if !context.is_null() {
            // SAFETY: the caller's promise.
            unsafe { (self.finalize)(context) };
        }
    }

    /// # Safety
    /// The context is open, and the descriptor's parent and strings are as NCCL promises.
    pub(super) unsafe fn start(&self, context: Handle, mut descriptor: DescriptorV5) -> Handle {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the caller's promise.
        unsafe { (self.start)(context, &raw mut handle, &raw mut descriptor) };
        handle
    }

    /// # Safety
    /// The event is open, or null.
    pub(super) unsafe fn record(&self, event: Handle, state: i32, mut argument: u64) {
        if !event.is_null() {
            // SAFETY: the caller's promise.
            unsafe { (self.record)(event, state, &raw mut argument) };
        }
    }

    /// # Safety
    /// The event is open, or null.
    pub(super) unsafe fn stop(&self, event: Handle) {
        if !event.is_null() {
            // SAFETY: the caller's promise.
            unsafe { (self.stop)(event) };
        }
    }
}

fn open(name: &str) -> Result<Library, String> {
    if name.eq_ignore_ascii_case("STATIC_PLUGIN") {
        return Ok(Library::this());
    }
    let mut causes = Vec::new();
    for file in candidates(name) {
        // SAFETY: running a plugin's code is what the user has asked for.
        match unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) } {
            Ok(library) => return Ok(library),
            Err(cause) => causes.push(cause.to_string()),
        }
    }
    Err(causes.join("; "))
}

fn candidates(name: &str) -> Vec<String> {
    let is_file = name.contains('/') || name.starts_with("lib") && name.ends_with(".so");
    let suffixed = (!is_file).then(|| format!("libnccl-profiler-{name}.so"));
    std::iter::once(name.to_owned()).chain(suffixed).collect()
}

/// The loader names a library that it has found by its path, and a missing dependency by that's name.
fn is_absent(cause: &str) -> bool {
    cause.contains(DEFAULT) && !cause.contains('/')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_name_is_tried_as_a_suffix() {
        assert_eq!(candidates("example"), ["example", "libnccl-profiler-example.so"]);
        assert_eq!(candidates("x.so"), ["x.so", "libnccl-profiler-x.so.so"]);
        assert_eq!(candidates("libx.so"), ["libx.so"]);
        assert_eq!(candidates("./x"), ["./x"]);
    }
}
