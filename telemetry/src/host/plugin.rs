//! Finds the plugins that the user names, and calls each in whichever version it speaks.

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicI32, Ordering};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use sidestep_util::search;

use super::logger;
use crate::abi::{self, Code, DescriptorV5, Handle, InitV4, InitV5, Logger, Table};
use crate::event::Identity;
use crate::variables::Variables;

/// A plugin's context or event.
#[derive(Clone, Copy)]
pub(super) struct Opaque(pub Handle);

// SAFETY: NCCL, too, passes a plugin's handles between threads.
unsafe impl Send for Opaque {}
// SAFETY: only the plugin follows the pointer, and NCCL's threads share its contexts too.
unsafe impl Sync for Opaque {}

enum Init {
    V4(InitV4),
    V5(InitV5),
}

/// A plugin that stays loaded for the life of the process.
pub(super) struct Plugin {
    /// As the user named it.
    pub file: String,
    /// Its table's address, which is the same under any name.
    table: usize,
    /// The plugin keeps this address, and may write to it at any time.
    mask: AtomicI32,
    init: Init,
    start: unsafe extern "C" fn(Handle, *mut Handle, *mut DescriptorV5) -> Code,
    stop: unsafe extern "C" fn(Handle) -> Code,
    record: unsafe extern "C" fn(Handle, c_int, *mut u64) -> Code,
    finalize: unsafe extern "C" fn(Handle) -> Code,
    logger: Logger,
}

impl Plugin {
    /// Those of `NCCL_PROFILER_PLUGIN`. NCCL's default name is not tried, as a program that has
    /// nothing to do with NCCL would run whatever lies on its library path under that name.
    pub(super) fn load_all(variables: &Variables) -> Vec<Self> {
        let list = variables.text("NCCL_PROFILER_PLUGIN").unwrap_or_default();

        let (logger, mut all) = (logger::prepare(variables), Vec::<Self>::new());
        let is_name = |name: &&str| !name.is_empty() && !name.eq_ignore_ascii_case("none");
        for file in list.split(',').map(str::trim).filter(is_name) {
            match Self::load(file, logger) {
                Ok(Some(new)) if all.iter().all(|it| it.table != new.table) => all.push(new),
                Ok(_) => {}
                Err(cause) => sidestep_util::warn(format_args!("{cause}; going on without it")),
            }
        }
        all
    }

    fn load(file: &str, logger: Logger) -> Result<Option<Self>, String> {
        let unloadable = |cause| format!("cannot load the profiler plugin {file:?}: {cause}");
        let library = std::mem::ManuallyDrop::new(open(file).map_err(unloadable)?);
        // SAFETY: these are the types of NCCL's symbols. A descriptor of version 5 starts with one
        // of version 4, as its type is zero past the first byte.
        unsafe {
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

    /// # Safety
    /// The table's name is null or a C string, and its functions are NCCL's of that `version`.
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
                table: std::ptr::from_ref(table).addr(),
                mask: AtomicI32::new(0),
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
        self.mask.load(Ordering::Relaxed)
    }

    /// # Safety
    /// No other `init` or `finalize` is under way.
    pub(super) unsafe fn init(&'static self, identity: &Identity) -> Result<Handle, Code> {
        let mut context = std::ptr::null_mut();
        let (out, mask, name) = (&raw mut context, self.mask.as_ptr(), c"sidestep".as_ptr());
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
            // SAFETY: `init` gave the context, which is open, and no `init` or `finalize` overlaps.
            unsafe { (self.finalize)(context) };
        }
    }

    /// # Safety
    /// The context stays open for as long as the event, and the descriptor's parent and strings are
    /// as NCCL promises.
    pub(super) unsafe fn start(
        &'static self,
        context: Handle,
        mut descriptor: DescriptorV5,
    ) -> Event {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the context is open, the descriptor is whole, and `handle` is the output.
        unsafe { (self.start)(context, &raw mut handle, &raw mut descriptor) };
        Event((!handle.is_null()).then_some((self, Opaque(handle))))
    }
}

/// An open event, or none if the plugin did not ask for it or declined it.
#[derive(Default)]
pub(super) struct Event(Option<(&'static Plugin, Opaque)>);

impl Event {
    /// Its name as a parent.
    pub(super) fn handle(&self) -> Handle {
        self.0.map_or(std::ptr::null_mut(), |(_, Opaque(handle))| handle)
    }

    pub(super) fn record(&self, state: i32, mut argument: u64) {
        if let Some((plugin, Opaque(handle))) = self.0 {
            // SAFETY: this plugin started the event, and only `stop`, which consumes it, ends it.
            unsafe { (plugin.record)(handle, state, &raw mut argument) };
        }
    }

    pub(super) fn stop(self) {
        if let Some((plugin, Opaque(handle))) = self.0 {
            // SAFETY: this plugin started the event, which is consumed here.
            unsafe { (plugin.stop)(handle) };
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
        let opened = unsafe {
            let path = if file.contains('/') { file.into() } else { search::library(&file) };
            Library::open(Some(path), RTLD_NOW | RTLD_LOCAL)
        };
        match opened {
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
