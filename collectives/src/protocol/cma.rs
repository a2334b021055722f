//! One copy between ordinary buffers on a node: the sender's header says where its block is, and
//! the receiver reads it by cross-memory attach.
//!
//! The receiver may send a CTS for a ring instead, at any point, so no refusal is an error. A read
//! cannot harm the sender either, so a call that fails does not wait for its readers: they look for its
//! close message after each read, as the readers of a seqlock look at its count.

use std::sync::Once;
use std::sync::atomic::{Ordering, fence};

use sidestep_transport::Direction;
use sidestep_transport::shm::{Process, Refusal, Stamp};

use super::call::PairContext;
use super::mailbox::Slot;
use super::message::{Header, Message};
use crate::args::Block;
use crate::select::cma::{Leg, Take};

/// Longer than a plain copy, as each piece costs a system call.
const LONGEST_READ: usize = 1 << 20;
/// What a trial reads of a block. A longer one is then staged from its start.
const SAMPLE: usize = 256 << 10;

/// What takes the place of the payload after a header with [`Header::CMA`].
#[derive(Clone, Copy)]
#[repr(C)]
struct CmaAddress {
    address: u64,
    stamp: Stamp,
}

impl Message for CmaAddress {}

/// Puts the address of `send` after the header that is about to go, if the peer could read it.
pub(super) fn advertise(cx: &PairContext<'_>, send: &Block) -> bool {
    let is_allowed = cx.endpoint.is_mapped && !cx.staging.trial.is_off;
    let Some(start) = send.as_contiguous().filter(|_| is_allowed) else { return false };
    let Some(stamp) = Stamp::own() else { return false };
    let address = CmaAddress { address: start.expose_provenance() as u64, stamp };
    cx.endpoint.outgoing.write_after::<Header, _>(cx.endpoint.next_header_slot(), address);
    true
}

/// Keeps the program's next writes to an advertised block behind this rank's close message.
pub(super) fn revoke() {
    fence(Ordering::Release);
}

/// What this rank knows of one peer's ordinary memory.
#[derive(Clone, Copy, Default)]
pub(super) enum PeerProcess {
    #[default]
    Unknown,
    At(Process),
    OutOfReach,
}

/// A sender's block that is being read.
pub(super) struct CmaRead {
    process: Process,
    done: usize,
    /// Short of the block's end, if this is only a sample.
    until: usize,
}

/// What came of one read.
pub(super) enum Reading {
    Unfinished,
    Finished,
    /// The whole block must come another way, although reads of so many bytes were begun.
    Declined(usize),
}

impl PeerProcess {
    /// Starts to read the peer's block, unless `recv` is better staged.
    pub(super) fn start(&mut self, cx: &mut PairContext<'_>, recv: &Block) -> Option<CmaRead> {
        // The kernel is slow to scatter, and staging unpacks at no further cost.
        if cx.staging.trial.is_off || recv.as_contiguous().is_none() {
            return None;
        }
        if let Self::Unknown = self {
            match cx
                .rail
                .interface
                .with(|transport| transport.neighbour(cx.endpoint.connection().link))
            {
                Some(process) => *self = Self::At(process),
                None => self.give_up(cx, &"the peer is in another pid namespace"),
            }
        }
        let Self::At(process) = *self else { return None };
        let until = match cx.staging.trial.take(recv) {
            Take::Nothing => return None,
            Take::Sample => recv.len().min(SAMPLE),
            Take::All => recv.len(),
        };
        if !cx.staging.trial.may_attach() {
            *self = Self::OutOfReach;
            return None;
        }
        Some(CmaRead { process, done: 0, until })
    }

    /// Reads the next piece of `recv`, and tells the peer after the last.
    ///
    /// # Safety
    /// `recv` must be valid, and the block for which `read` was made in this epoch.
    pub(super) unsafe fn read(
        &mut self,
        cx: &mut PairContext<'_>,
        recv: &Block,
        read: &mut CmaRead,
    ) -> Reading {
        let CmaRead { process, done: start, until } = *read;
        let Some(to) = recv.as_contiguous() else { return Reading::Declined(0) };
        let slot = cx.endpoint.header_slot(cx.endpoint.epoch);
        let CmaAddress { address, stamp } = cx.endpoint.incoming.read_after::<Header, _>(slot);
        let len = LONGEST_READ.min(until - start);

        let began = cx.staging.trial.start(recv);
        cx.step_began(Direction::Get, len);
        // SAFETY: the piece lies within `recv`.
        let outcome = unsafe { process.read(stamp, address + start as u64, to.add(start), len) };
        cx.step_ended(Direction::Get);
        match &outcome {
            Ok(()) => cx.staging.trial.stop(began, Leg::Attach, len),
            Err(Refusal::Memory) => cx.staging.trial.forfeit(began),
            Err(Refusal::Process(cause)) => self.give_up(cx, cause),
        }
        fence(Ordering::Acquire);
        if outcome.is_err() || cx.endpoint.peer_close().is_some() {
            return Reading::Declined(start + len);
        }

        read.done += len;
        if read.done == recv.len() {
            cx.signal(Slot::READ, cx.endpoint.epoch);
            return Reading::Finished;
        }
        if read.done == until { Reading::Declined(until) } else { Reading::Unfinished }
    }

    #[cold]
    fn give_up(&mut self, cx: &PairContext<'_>, cause: &dyn std::fmt::Display) {
        static NOTICE: Once = Once::new();
        *self = Self::OutOfReach;
        if cx.staging.trial.is_forced {
            NOTICE.call_once(|| {
                sidestep_util::warn(format_args!(
                    "SIDESTEP_CMA is on, but a peer's memory cannot be read, so its blocks are \
                     staged: {cause}"
                ));
            });
        }
    }
}
