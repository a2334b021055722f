//! Keeps the registrations of ordinary buffers that recur, for as long as their pages stay the same.
//!
//! A `userfaultfd` reports changes to private anonymous memory, and the kernel confirms each hit.
//! Nothing is cached in other memory, or on kernels whose guard pages replace it unseen.
//!
//! Two sequences still go unseen, if no call uses the buffer in their midst:
//! - `shmat` with `SHM_REMAP` over it, `shmdt`, and growing a watched mapping into the hole.
//! - Another `userfaultfd` unregistering it and registering it, until the reaper finds that one.

mod changes;
mod maps;
mod sightings;
mod store;
#[cfg(test)]
mod tests;
mod userfaultfd;
mod watcher;

pub(crate) use self::store::CACHE;
