//! One extent of a heap's file, and the key that describes it.

use bytes::Buf;

use crate::{Error, Key, Result};

/// A part of a heap's file, and where its owner has it. Neither ever changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Extent {
    pub owner_address: u64,
    pub file_offset: u64,
    pub len: usize,
}

impl Extent {
    pub(super) fn to_key(self) -> Key {
        let words = [self.owner_address, self.file_offset, self.len as u64].map(u64::to_le_bytes);
        Key::new(words.as_flattened()).expect("three words fit a key")
    }

    pub(super) fn from_key(key: &Key) -> Result<Self> {
        let mut bytes = key.as_bytes();
        if bytes.len() != 3 * size_of::<u64>() {
            return Err(Error::Malformed("shared-memory key"));
        }
        Ok(Self {
            owner_address: bytes.get_u64_le(),
            file_offset: bytes.get_u64_le(),
            len: bytes.get_u64_le() as usize,
        })
    }
}
