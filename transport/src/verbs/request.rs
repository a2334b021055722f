//! An operation in the adapter's terms: keys in place of names.

use bytes::{Buf, BufMut};

use crate::{Direction, Token};

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct RemoteAddress {
    pub address: u64,
    pub key: u32,
}

impl RemoteAddress {
    pub(super) fn encode(self, out: &mut impl BufMut) {
        out.put_u64(self.address);
        out.put_u32(self.key);
    }

    pub(super) fn decode(bytes: &mut impl Buf) -> Option<Self> {
        Some(Self { address: bytes.try_get_u64().ok()?, key: bytes.try_get_u32().ok()? })
    }
}

/// One WRITE or READ of at least a byte.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transfer {
    pub direction: Direction,
    pub local_address: u64,
    /// None for bytes that are copied into the work request as it is posted.
    pub local_key: Option<u32>,
    pub remote: RemoteAddress,
    pub len: u32,
}

impl Transfer {
    pub(super) fn is_inline(&self) -> bool {
        self.local_key.is_none()
    }
}

/// A value to write into a peer's word.
#[derive(Clone, Copy, Debug)]
pub(super) struct Word {
    pub remote: RemoteAddress,
    pub value: u64,
}

impl Word {
    /// The transfer points into this word, which must not move before it is posted.
    pub(super) fn as_transfer(&self) -> Transfer {
        Transfer {
            direction: Direction::Put,
            local_address: (&raw const self.value).expose_provenance() as u64,
            local_key: None,
            remote: self.remote,
            len: size_of::<u64>() as u32,
        }
    }
}

/// What is posted as one chain. The default is a probe: a WRITE of no bytes, for no caller.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Request {
    pub payload: Option<Transfer>,
    pub signal: Option<Word>,
    pub token: Option<Token>,
    /// The caller needs only its source back, and the adapter takes a copy of that.
    pub completes_when_posted: bool,
}

impl Request {
    /// How many work requests it takes.
    pub(super) fn cost(&self) -> usize {
        if self.payload.is_some() && self.signal.is_some() { 2 } else { 1 }
    }
}
