//! What each simulated rank has registered, and the check that operations stay inside it.

use std::collections::HashMap;
use std::ops::Range;

use slab::Slab;

use crate::{Access, Error, Key, Result};

/// The buffers of a rank's application.
#[derive(Clone, Debug, Default)]
pub struct UserMemory {
    pub addresses: Range<usize>,
    /// Bytes to and from them are accounted for, but not copied.
    pub is_hollow: bool,
    /// They cannot be registered.
    pub is_refused: bool,
}

/// A breach of the [`Transport`](crate::Transport) contract by its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misuse {
    #[error("an operation used memory of rank {0} after its registration had ended")]
    Deregistered(usize),
    /// It reached outside its registration, or wrote to one that is only for reading.
    #[error("an operation used memory of rank {0} that its registration does not allow")]
    Forbidden(usize),
    #[error("rank {0} posted to rank {1} before both had connected")]
    Unconnected(usize, usize),
}

/// Names one registration for good, though its slot is used again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Handle {
    pub slot: u32,
    serial: u32,
}

impl Handle {
    pub(super) fn to_key(self) -> Key {
        let words = [self.slot, self.serial].map(u32::to_le_bytes);
        Key::new(words.as_flattened()).expect("two words fit a key")
    }

    pub(super) fn from_key(key: &Key) -> Result<Self> {
        match key.as_bytes().as_chunks() {
            (&[slot, serial], []) => {
                Ok(Self { slot: u32::from_le_bytes(slot), serial: u32::from_le_bytes(serial) })
            }
            _ => Err(Error::Malformed("simulated key")),
        }
    }
}

/// An address within a registration.
#[derive(Clone, Copy)]
pub(super) struct Location {
    pub region: Handle,
    pub address: usize,
}

/// Whose bytes a registration holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Library,
    User,
    HollowUser,
}

struct Region {
    serial: u32,
    addresses: Range<usize>,
    access: Access,
    owner: Owner,
}

#[derive(Default)]
pub(super) struct Memory {
    pub user: UserMemory,
    regions: Slab<Region>,
    serial: u32,
}

impl Memory {
    pub(super) fn register(&mut self, addresses: Range<usize>, access: Access) -> Result<Handle> {
        let owner = match self.user.addresses.contains(&addresses.start) {
            false => Owner::Library,
            true if self.user.is_refused => {
                return Err(Error::Unavailable("the simulated adapter refuses this memory".into()));
            }
            true if self.user.is_hollow => Owner::HollowUser,
            true => Owner::User,
        };
        self.serial += 1;
        let slot = self.regions.insert(Region { serial: self.serial, addresses, access, owner });
        Ok(self.handle(slot))
    }

    pub(super) fn deregister(&mut self, slot: usize) {
        self.regions.remove(slot);
    }

    pub(super) fn deregister_all(&mut self) {
        self.regions.clear();
    }

    /// The library's own bytes that are registered, through either transport.
    pub(super) fn library_bytes(&self) -> usize {
        let own = self.regions.iter().filter(|(_, live)| live.owner == Owner::Library);
        let lens: HashMap<_, _> =
            own.map(|(_, live)| (live.addresses.start, live.addresses.len())).collect();
        lens.values().sum()
    }

    /// For an empty slot, a handle that no registration has.
    pub(super) fn handle(&self, slot: usize) -> Handle {
        Handle { slot: slot as u32, serial: self.regions.get(slot).map_or(0, |live| live.serial) }
    }

    /// Whose `len` bytes at `location` are, if `access` to this memory of `rank` is allowed.
    pub(super) fn check(
        &self,
        rank: usize,
        (location, len): (Location, usize),
        access: Access,
    ) -> std::result::Result<Owner, Misuse> {
        let live = self.regions.get(location.region.slot as usize);
        let live = live.filter(|live| live.serial == location.region.serial);
        let live = live.ok_or(Misuse::Deregistered(rank))?;
        let is_inside = live.addresses.start <= location.address
            && location.address.saturating_add(len) <= live.addresses.end;
        let is_allowed = access == Access::Read || live.access == Access::ReadWrite;
        if is_inside && is_allowed { Ok(live.owner) } else { Err(Misuse::Forbidden(rank)) }
    }
}
