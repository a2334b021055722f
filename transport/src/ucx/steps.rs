//! Breaks an operation into the steps that keep the contract on a given route.

use super::endpoint::{Target, Transfer};
use super::lanes::Puts;
use super::messages::{Header, LARGEST_DATA, Place};
use super::regions::Span;
use crate::{Await, Direction};

/// An [`Operation`](crate::Operation) with its names looked up.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub(super) transfer: Option<Transfer>,
    pub(super) signal: Option<(Target, u64)>,
    pub(super) completion: Await,
}

impl Work {
    pub(super) const ROUND_TRIP: Self =
        Self { transfer: None, signal: None, completion: Await::Remote };

    fn is_get(&self) -> bool {
        self.transfer.is_some_and(|transfer| transfer.direction == Direction::Get)
    }
}

/// A link starts its steps in order, and they end in any order.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Transfer(Transfer),
    /// A put behind a fence.
    Signal(Target, u64),
    /// A get of one word from the peer's mailbox, since the user's memory may be gone by then.
    Probe,
    /// A probe that waits for nothing.
    Check,
    Flush,
    Message(Header, Span),
    /// Ends when the next message is answered.
    Answer(Span),
    /// Holds back the later steps until the earlier ones have ended.
    Barrier,
    /// Stands in for an operation that has no other step.
    Nothing,
}

impl Step {
    /// Whether it ends without news from the peer's worker.
    pub(super) fn only_sends(&self) -> bool {
        match self {
            Self::Transfer(transfer) => transfer.direction == Direction::Put,
            _ => matches!(self, Self::Signal(..) | Self::Message(..)),
        }
    }
}

pub(super) struct Planner {
    puts: Puts,
    /// Whether something has been put since the last confirmation.
    unconfirmed: bool,
}

impl Planner {
    pub(super) fn new(puts: Puts) -> Self {
        Self { puts, unconfirmed: false }
    }

    pub(super) fn plan(&mut self, work: Work, push: impl FnMut(Step)) {
        match self.puts {
            Puts::Messages => as_messages(work, push),
            _ => self.plan_rma(work).into_iter().flatten().for_each(push),
        }
    }

    /// Steps that end when every earlier put has arrived.
    pub(super) fn confirm(&mut self, mut push: impl FnMut(Step)) {
        match self.puts {
            Puts::Messages => as_messages(Work::ROUND_TRIP, push),
            _ => push(self.confirmation()),
        }
    }

    fn confirmation(&self) -> Step {
        // A flush of emulated puts also waits for later ones, which would spoil its timing.
        if self.puts == Puts::Emulated { Step::Probe } else { Step::Flush }
    }

    fn plan_rma(&mut self, work: Work) -> [Option<Step>; 5] {
        let transfer = work.transfer.filter(|transfer| transfer.len > 0);
        let awaits_arrival = work.completion == Await::Remote && !work.is_get();
        let signal_waits = work.signal.is_some() && !self.puts.fence_orders();
        self.unconfirmed |= transfer.is_some() && !work.is_get();
        let confirms = (awaits_arrival && transfer.is_some()) || (signal_waits && self.unconfirmed);
        self.unconfirmed = (self.unconfirmed && !confirms) || work.signal.is_some();
        // The signal goes last: a peer that has seen it may leave, and answers nothing more.
        [
            transfer.map(Step::Transfer),
            confirms.then_some(self.confirmation()),
            (awaits_arrival && transfer.is_none()).then_some(Step::Probe),
            signal_waits.then_some(Step::Barrier),
            work.signal.map(|(target, value)| Step::Signal(target, value)),
        ]
    }
}

fn as_messages(work: Work, mut push: impl FnMut(Step)) {
    let (local, start, len) = (work.transfer)
        .map_or((Span::EMPTY.start, Place::default(), 0), |it| (it.local, it.target.place, it.len));
    for offset in (0..len.max(1)).step_by(LARGEST_DATA) {
        let piece = Span { start: local.wrapping_add(offset), len: LARGEST_DATA.min(len - offset) };
        let is_last = offset + piece.len == len;
        let place = Place { address: start.address.wrapping_add(offset as u64), ..start };
        let mut header = Header { place, ..Header::default() };
        if let Some((target, value)) = work.signal.filter(|_| is_last) {
            (header.signal, header.signal_value) = (target.place, value);
        }
        let (sent, wanted) =
            if work.is_get() { (Span::EMPTY, piece) } else { (piece, Span::EMPTY) };
        if work.is_get() || (is_last && work.completion == Await::Remote) {
            (header.flags, header.wanted) = (Header::WANTS_ANSWER, wanted.len as u16);
            push(Step::Answer(wanted));
        }
        push(Step::Message(header, sent));
    }
}
