//! Which process this is, and where.

/// Remembers the process that made it. A forked child has none of its parent's threads, and must
/// leave the parent's connections and registrations alone.
#[derive(Clone, Copy, Debug)]
pub struct ForkCheck(u32);

impl ForkCheck {
    #[expect(clippy::new_without_default, reason = "the moment of the call matters")]
    pub fn new() -> Self {
        Self(std::process::id())
    }

    /// Whether this process has inherited it. That takes a system call.
    pub fn is_child(self) -> bool {
        self.0 != std::process::id()
    }
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
