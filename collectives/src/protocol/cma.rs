//! One copy between ordinary buffers on a node: the sender's header says where its block is, and
//! the receiver reads it by cross-memory attach.
//!
//! The receiver may grant a ring instead, at any point, so no refusal is an error. A read cannot
//! harm the sender either, so a call that fails does not wait for its readers: they look for its
//! farewell after each read, as the readers of a seqlock look at its count.

use std::sync::Once;
use std::sync::atomic::{Ordering, fence};

use sidestep_transport::Direction;
use sidestep_transport::shm::{Process, Refusal, Stamp};

use super::mailbox::{Header, Message, Slot};
use super::pair::Site;
use crate::CmaMode;
use crate::args::Block;
use crate::select::cma::{Leg, Take};

/// Longer than a plain copy, as each piece costs a system call.
const LONGEST_READ: usize = 1 << 20;
/// What a trial reads of a block. A longer one is then staged from its start.
const SAMPLE: usize = 256 << 10;

/// What takes the place of the payload after a header that [lends](Header::LENDS).
#[derive(Clone, Copy)]
#[repr(C)]
struct Loan {
    address: u64,
    stamp: Stamp,
}

impl Message for Loan {}

/// Writes a loan of `send` for the header that this rank is about to send, if it can be lent.
pub(crate) fn lend(site: &Site<'_>, send: &Block) -> bool {
    let is_allowed = site.endpoint.is_mapped && site.context.settings().cma() != CmaMode::Off;
    let Some(start) = send.as_contiguous().filter(|_| is_allowed) else { return false };
    let Some(stamp) = Stamp::own() else { return false };
    let loan = Loan { address: start.expose_provenance() as u64, stamp };
    site.endpoint.outgoing.write_after::<Header, _>(site.endpoint.next_header_slot(), loan);
    true
}

/// Keeps the program's next writes to a lent block behind the farewell that this rank has said.
pub(crate) fn revoke() {
    fence(Ordering::Release);
}

/// What this rank knows of one peer's ordinary memory.
#[derive(Clone, Copy, Default)]
pub(crate) enum Lender {
    #[default]
    Unknown,
    At(Process),
    OutOfReach,
}

/// A lent block that is being read.
pub(crate) struct Borrowing {
    process: Process,
    read: usize,
    /// Short of the block's end, if this is only a sample.
    until: usize,
}

/// What came of one read.
pub(crate) enum Reading {
    Unfinished,
    Finished,
    /// The whole block must come another way, although reads of so many bytes were begun.
    Declined(usize),
}

impl Lender {
    /// Takes up the peer's loan, unless `recv` is better staged.
    pub(crate) fn borrow(&mut self, site: &mut Site<'_>, recv: &Block) -> Option<Borrowing> {
        let mode = site.context.settings().cma();
        // The kernel is slow to scatter, and staging unpacks at no further cost.
        if mode == CmaMode::Off || recv.as_contiguous().is_none() {
            return None;
        }
        if let Self::Unknown = self {
            match site
                .rail
                .interface
                .with(|interface| interface.neighbour(site.endpoint.wire().link))
            {
                Some(process) => *self = Self::At(process),
                None => self.give_up(site, &"the peer is in another pid namespace"),
            }
        }
        let Self::At(process) = *self else { return None };
        let take = match mode {
            CmaMode::On => Take::All,
            _ => site.supplies.heat.take(recv),
        };
        let until = match take {
            Take::Nothing => return None,
            Take::Sample => recv.len().min(SAMPLE),
            Take::All => recv.len(),
        };
        if mode == CmaMode::Auto && !site.supplies.heat.may_attach() {
            *self = Self::OutOfReach;
            return None;
        }
        Some(Borrowing { process, read: 0, until })
    }

    /// Reads the next piece of `recv`, and tells the peer after the last.
    ///
    /// # Safety
    /// `recv` must be valid, and the block for which `borrowing` was made in this turn.
    pub(crate) unsafe fn read(
        &mut self,
        site: &mut Site<'_>,
        recv: &Block,
        borrowing: &mut Borrowing,
    ) -> Reading {
        let Borrowing { process, read: start, until } = *borrowing;
        let Some(to) = recv.as_contiguous() else { return Reading::Declined(0) };
        let slot = site.endpoint.header_slot(site.endpoint.turn);
        let Loan { address, stamp } = site.endpoint.incoming.read_after::<Header, _>(slot);
        let len = LONGEST_READ.min(until - start);

        let began = site.supplies.heat.start(recv);
        site.step_began(Direction::Get, len);
        // SAFETY: the piece lies within `recv`.
        let outcome = unsafe { process.read(stamp, address + start as u64, to.add(start), len) };
        site.step_ended(Direction::Get);
        match &outcome {
            Ok(()) => site.supplies.heat.stop(began, Leg::Attach, len),
            Err(Refusal::Memory) => site.supplies.heat.forfeit(began),
            Err(Refusal::Process(cause)) => self.give_up(site, cause),
        }
        fence(Ordering::Acquire);
        if outcome.is_err() || site.endpoint.farewell().is_some() {
            return Reading::Declined(start + len);
        }

        borrowing.read += len;
        if borrowing.read == recv.len() {
            site.endpoint.publish(site.rail, Slot::READ, 0, site.endpoint.turn);
            return Reading::Finished;
        }
        if borrowing.read == until { Reading::Declined(until) } else { Reading::Unfinished }
    }

    #[cold]
    fn give_up(&mut self, site: &Site<'_>, cause: &dyn std::fmt::Display) {
        static NOTICE: Once = Once::new();
        *self = Self::OutOfReach;
        if site.context.settings().cma() == CmaMode::On {
            NOTICE.call_once(|| {
                sidestep_util::warn(format_args!(
                    "SIDESTEP_CMA is on, but a peer's memory cannot be read, so its blocks are \
                     staged: {cause}"
                ));
            });
        }
    }
}
