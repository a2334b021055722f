//! What follows from ranks sharing cores, and so caches.

/// Whether the team's ranks on this machine have a core each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Crowding {
    OwnCores,
    /// Spinning would only keep a peer from running.
    SharedCores,
}

impl Crowding {
    /// About how much of what a call receives is still cached when the program reads it.
    pub(super) fn cached_bytes(self) -> usize {
        match self {
            Self::OwnCores => 14 << 20,
            Self::SharedCores => 1 << 20,
        }
    }

    /// The most that a call's rings in shared memory take. More would only leave the cache.
    pub(super) fn mapped_staging(self) -> usize {
        match self {
            Self::OwnCores => 1 << 20,
            Self::SharedCores => 512 << 10,
        }
    }
}
