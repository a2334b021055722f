//! Keeps the registrations of ordinary buffers that recur, for as long as their pages stay the same.
//!
//! A `userfaultfd` reports changes to private anonymous memory, and the kernel confirms each hit.
//! Wherever a change could go unseen, nothing is cached.

mod changes;
mod maps;
mod sightings;
mod store;
#[cfg(test)]
mod tests;
mod userfaultfd;
mod watcher;

pub(crate) use self::store::CACHE;
