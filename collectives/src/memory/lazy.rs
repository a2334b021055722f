//! What the registry opens on first use, and may give back.

use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use sidestep_transport::Result;

/// A failure is kept as a value is.
pub(super) struct Lazy<T>(RwLock<Option<Result<T>>>);

impl<T> Default for Lazy<T> {
    fn default() -> Self {
        Self(RwLock::new(None))
    }
}

impl<T: Clone> Lazy<T> {
    pub(super) fn get_or_init(&self, open: impl FnOnce() -> Result<T>) -> Result<T> {
        self.get().map_or_else(|| self.write().get_or_insert_with(open).clone(), Ok)
    }

    pub(super) fn get(&self) -> Option<T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()?.ok()
    }

    pub(super) fn write(&self) -> RwLockWriteGuard<'_, Option<Result<T>>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}
