//! What each simulated rank has exported, and the check that operations stay inside it.

use std::collections::HashMap;
use std::ops::Range;

use slab::Slab;

use crate::{Access, Error, Key, Result};

/// The buffers of a rank's application.
#[derive(Clone, Debug, Default)]
pub struct UserMemory {
    /// Their addresses.
    pub addresses: Range<usize>,
    /// Bytes to and from them are accounted for, but not copied.
    pub is_hollow: bool,
    /// They cannot be exported.
    pub is_refused: bool,
}

/// A breach of the [`Transport`](crate::Transport) contract by its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misuse {
    /// An operation used memory whose export had ended.
    #[error("an operation used memory of rank {0} after its export had ended")]
    Unexported(usize),
    /// An operation reached outside its export, or wrote to one that is only for reading.
    #[error("an operation used memory of rank {0} that its export does not allow")]
    Forbidden(usize),
    /// An operation was posted before both sides had connected.
    #[error("rank {0} posted to rank {1} before both had connected")]
    Unconnected(usize, usize),
}

/// Names one export for good, though its slot is used again.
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

/// An address within an export.
#[derive(Clone, Copy)]
pub(super) struct Spot {
    pub export: Handle,
    pub address: usize,
}

/// Whose bytes an export holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    Library,
    User,
    HollowUser,
}

struct Exported {
    serial: u32,
    addresses: Range<usize>,
    access: Access,
    holder: Holder,
}

#[derive(Default)]
pub(super) struct Memory {
    pub user: UserMemory,
    exports: Slab<Exported>,
    serial: u32,
}

impl Memory {
    pub(super) fn register(&mut self, addresses: Range<usize>, access: Access) -> Result<Handle> {
        let holder = match self.user.addresses.contains(&addresses.start) {
            false => Holder::Library,
            true if self.user.is_refused => {
                return Err(Error::Unavailable("the simulated adapter refuses this memory".into()));
            }
            true if self.user.is_hollow => Holder::HollowUser,
            true => Holder::User,
        };
        self.serial += 1;
        let slot = self.exports.insert(Exported { serial: self.serial, addresses, access, holder });
        Ok(self.handle(slot))
    }

    pub(super) fn deregister(&mut self, slot: usize) {
        self.exports.remove(slot);
    }

    pub(super) fn unexport_all(&mut self) {
        self.exports.clear();
    }

    /// The library's own bytes that are exported, through either transport.
    pub(super) fn library_bytes(&self) -> usize {
        let own = self.exports.iter().filter(|(_, live)| live.holder == Holder::Library);
        let lens: HashMap<_, _> =
            own.map(|(_, live)| (live.addresses.start, live.addresses.len())).collect();
        lens.values().sum()
    }

    /// For an empty slot, a handle that no export has.
    pub(super) fn handle(&self, slot: usize) -> Handle {
        Handle { slot: slot as u32, serial: self.exports.get(slot).map_or(0, |live| live.serial) }
    }

    /// Whose `len` bytes at `spot` are, if `access` to this memory of `rank` is allowed.
    pub(super) fn check(
        &self,
        rank: usize,
        (spot, len): (Spot, usize),
        access: Access,
    ) -> std::result::Result<Holder, Misuse> {
        let live = self.exports.get(spot.export.slot as usize);
        let live = live.filter(|live| live.serial == spot.export.serial);
        let live = live.ok_or(Misuse::Unexported(rank))?;
        let is_inside = live.addresses.start <= spot.address
            && spot.address.saturating_add(len) <= live.addresses.end;
        let is_allowed = access == Access::Read || live.access == Access::ReadWrite;
        if is_inside && is_allowed { Ok(live.holder) } else { Err(Misuse::Forbidden(rank)) }
    }
}
