//! Hosts an NCCL profiler plugin: one for the process, with a context for each communicator.

mod events;
mod logger;
mod plugin;

use std::sync::{LazyLock, Mutex, Once};

pub(crate) use self::events::{Parent, ProxyOp, channels_for};
use self::plugin::Plugin;
use crate::abi::Handle;
use crate::event::Identity;
use crate::variables::Variables;
use crate::{lock, warn, warn_once};

static PLUGIN: LazyLock<Option<Plugin>> = LazyLock::new(|| {
    // SAFETY: this runs once.
    let loaded = unsafe { Plugin::load(&Variables::of_process()) };
    loaded.inspect_err(|cause| warn(format_args!("{cause}; going on without it"))).ok()?
});

/// Also keeps `init` and `finalize` apart, which plugins need.
static CONTEXTS: Mutex<Contexts> = Mutex::new(Contexts { open: 0, last: None, is_over: false });

struct Contexts {
    open: usize,
    /// The last context to close, which is finalized only when another has opened or the process
    /// ends. CoMMA aborts on an `init` that follows its last `finalize`.
    last: Option<Opaque>,
    is_over: bool,
}

/// A plugin's context or event.
#[derive(Clone, Copy)]
struct Opaque(Handle);

// SAFETY: NCCL, too, passes a plugin's handles between threads.
unsafe impl Send for Opaque {}
// SAFETY: as above.
unsafe impl Sync for Opaque {}

/// One communicator in the plugin.
pub(crate) struct Session {
    plugin: &'static Plugin,
    context: Opaque,
    rank: i32,
    process: i32,
}

impl Session {
    pub(crate) fn open(identity: &Identity) -> Option<Self> {
        let plugin = PLUGIN.as_ref().filter(|_| !crate::is_forked())?;
        let mut contexts = lock(&CONTEXTS);
        if contexts.is_over {
            return None;
        }
        // SAFETY: the lock is held.
        let context = unsafe { plugin.init(identity) }.inspect_err(|code| {
            static SAID: Once = Once::new();
            let file = &plugin.file;
            warn_once(
                &SAID,
                format_args!(
                    "the profiler plugin {file:?} failed to start, with code {code}; going on \
                     without it (NCCL_DEBUG=INFO shows its messages)"
                ),
            );
        });
        let context = Opaque(context.ok()?);
        contexts.open += 1;
        contexts.finalize_last();
        crate::finish_at_exit();
        let (rank, process) = (identity.rank as i32, std::process::id() as i32);
        Some(Self { plugin, context, rank, process })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if crate::is_forked() {
            return;
        }
        let mut contexts = lock(&CONTEXTS);
        contexts.open -= 1;
        contexts.last = Some(self.context);
        if contexts.open > 0 || contexts.is_over {
            contexts.finalize_last();
        }
    }
}

impl Contexts {
    fn finalize_last(&mut self) {
        if let Some(Opaque(context)) = self.last.take()
            && let Some(plugin) = &*PLUGIN
        {
            // SAFETY: the context's session is gone, and the lock is held.
            unsafe { plugin.finalize(context) };
        }
    }
}

pub(crate) fn finish() {
    // The holder may be the thread that is exiting, from within the plugin or a signal handler.
    let Ok(mut contexts) = CONTEXTS.try_lock() else { return };
    contexts.is_over = true;
    contexts.finalize_last();
}
