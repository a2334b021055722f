//! Each plugin's contexts, from `init` to `finalize`.

use std::sync::{Mutex, Once, OnceLock};

use sidestep_util::lock;

use super::plugin::{Opaque, Plugin};

use crate::event::Identity;
use crate::process::{is_forked, warn_once};
use crate::variables::Variables;

static HOSTED: OnceLock<Vec<Hosted>> = OnceLock::new();

struct Hosted {
    plugin: Plugin,
    /// Also keeps `init` and `finalize` apart, which plugins need.
    contexts: Mutex<Contexts>,
    has_failed: Once,
}

#[derive(Default)]
struct Contexts {
    open: usize,
    /// The last context to close, which is finalized only when another has opened or the process
    /// ends. CoMMA aborts on an `init` that follows its last `finalize`.
    last: Option<Opaque>,
    is_over: bool,
}

/// One communicator in one plugin.
pub(crate) struct Session {
    pub(super) plugin: &'static Plugin,
    contexts: &'static Mutex<Contexts>,
    pub(super) context: Opaque,
    pub(super) rank: i32,
    pub(super) process: i32,
}

impl Session {
    /// One for each plugin that takes the communicator.
    pub(crate) fn open_all(identity: &Identity) -> Vec<Self> {
        if is_forked() {
            return Vec::new();
        }
        let hosted = HOSTED.get_or_init(|| {
            let plugins = Plugin::load_all(&Variables::of_process()).into_iter();
            let host =
                |plugin| Hosted { plugin, contexts: Mutex::default(), has_failed: Once::new() };
            plugins.map(host).collect()
        });
        hosted.iter().filter_map(|hosted| Self::open(hosted, identity)).collect()
    }

    fn open(hosted: &'static Hosted, identity: &Identity) -> Option<Self> {
        let (plugin, mut contexts) = (&hosted.plugin, lock(&hosted.contexts));
        if contexts.is_over {
            return None;
        }
        // SAFETY: the lock is held.
        let context = unsafe { plugin.init(identity) }.inspect_err(|code| {
            let file = &plugin.file;
            warn_once(
                &hosted.has_failed,
                format_args!(
                    "the profiler plugin {file:?} failed to start, with code {code}; going on \
                     without it (NCCL_DEBUG=INFO shows its messages)"
                ),
            );
        });
        let context = Opaque(context.ok()?);
        contexts.open += 1;
        contexts.finalize_last(plugin);

        let (rank, process) = (identity.rank as i32, std::process::id() as i32);
        Some(Self { plugin, contexts: &hosted.contexts, context, rank, process })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if is_forked() {
            return;
        }
        let mut contexts = lock(self.contexts);
        contexts.open -= 1;
        contexts.last = Some(self.context);
        if contexts.open > 0 || contexts.is_over {
            contexts.finalize_last(self.plugin);
        }
    }
}

impl Contexts {
    fn finalize_last(&mut self, plugin: &Plugin) {
        if let Some(Opaque(context)) = self.last.take() {
            // SAFETY: the context's session is gone, and the lock is held.
            unsafe { plugin.finalize(context) };
        }
    }
}

pub(crate) fn finish() {
    for Hosted { plugin, contexts, .. } in HOSTED.get().into_iter().flatten() {
        // The holder may be the thread that is exiting, from within the plugin or a signal handler.
        if let Ok(mut contexts) = contexts.try_lock() {
            contexts.is_over = true;
            contexts.finalize_last(plugin);
        }
    }
}
