//! An operation in the adapter's terms: keys in place of names.

use super::port::Protocol;
use super::signal::Notice;
use crate::{Direction, Token};

/// Whether a put of `len` bytes goes as a plain WRITE even if it has a signal, which then follows.
///
/// Adaptive routing spreads only plain WRITEs. As in NCCL, that is taken to be worth a second work
/// request above 8 KiB, and only on InfiniBand, where such routing is usual.
pub(super) fn stays_plain(protocol: Protocol, len: usize) -> bool {
    protocol == Protocol::InfiniBand && len > 8 << 10
}

/// One WRITE or READ of at least a byte.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transfer {
    pub direction: Direction,
    pub local_address: u64,
    /// None for bytes that are copied into the work request as it is posted.
    pub local_key: Option<u32>,
    pub remote_address: u64,
    pub remote_key: u32,
    pub len: u32,
    /// See [`stays_plain`].
    pub stays_plain: bool,
}

impl Transfer {
    pub(super) fn is_inline(&self) -> bool {
        self.local_key.is_none()
    }
}

/// What is posted as one chain. The default is a probe: a WRITE of no bytes, for no caller.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Request {
    pub payload: Option<Transfer>,
    pub signal: Option<Notice>,
    pub token: Option<Token>,
    /// The caller needs only its source back, and the adapter takes a copy of that.
    pub completes_when_posted: bool,
}

impl Request {
    /// How many work requests it takes.
    pub(super) fn cost(&self) -> usize {
        match (self.payload, self.signal) {
            (Some(put), Some(Notice::Immediate(_))) if !put.stays_plain => 1,
            (Some(_), Some(_)) => 2,
            _ => 1,
        }
    }
}
