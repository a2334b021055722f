//! Breaks an operation into the steps that keep the contract on a given route.

use std::mem;

use super::endpoint::{Target, Transfer};
use super::lanes::Puts;
use super::messages::{Header, LARGEST_DATA, Place};
use super::regions::Span;
use crate::{Await, Direction};

/// A put of up to this many bytes may go inside a message. It is also the most that UCX sends as a
/// "short" put, for which it picks a lane of its own.
const SHORT: usize = 2 << 10;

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
            _ => matches!(self, Self::Message(..)),
        }
    }
}

pub(super) struct Planner {
    puts: Puts,
    /// Whether something has been put that a message might overtake.
    may_be_overtaken: bool,
}

impl Planner {
    pub(super) fn new(puts: Puts) -> Self {
        Self { puts, may_be_overtaken: false }
    }

    pub(super) fn plan(&mut self, work: Work, mut push: impl FnMut(Step)) {
        let transfer = work.transfer.filter(|transfer| transfer.len > 0);
        let is_put = transfer.is_some() && !work.is_get();
        let is_copied = match (self.puts, transfer.filter(|_| is_put)) {
            (Puts::Messages, _) | (Puts::MessagesOverDc, Some(_)) => true,
            (_, None) => false,
            (Puts::Scattered, Some(put)) => put.len <= SHORT,
            // It saves a packet. A round trip is left to the adapter, which answers sooner.
            (_, Some(put)) => {
                put.len <= SHORT && work.signal.is_some() && work.completion == Await::Local
            }
        };
        if !is_copied {
            transfer.into_iter().map(Step::Transfer).for_each(&mut push);
            self.may_be_overtaken |= is_put && self.puts == Puts::Scattered;
        }
        if work.signal.is_some() && mem::take(&mut self.may_be_overtaken) {
            // A flush ends when the peer's adapter has the bytes. A read through that adapter then
            // pushes them to memory, before another adapter can deliver the signal.
            [Step::Flush, Step::Barrier, Step::Probe, Step::Barrier]
                .into_iter()
                .for_each(&mut push);
        } else if !is_copied && work.completion == Await::Remote && !work.is_get() {
            push(if is_put { self.confirmation() } else { Step::Probe });
        }
        // The signal goes last: a peer that has seen it may leave, and answers nothing more.
        if is_copied {
            as_messages(work, push);
        } else if work.signal.is_some() {
            as_messages(Work { transfer: None, completion: Await::Local, ..work }, push);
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

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;

    const LONG: usize = SHORT + 1;

    fn work(direction: Direction, len: usize, signals: bool, completion: Await) -> Work {
        let target = Target::new(None, Place { rkey: 1, address: 8 });
        let (local, region) = (ptr::dangling_mut(), ptr::null_mut());
        let transfer = Some(Transfer { direction, local, region, len, target });
        Work { transfer, signal: signals.then_some((target, 1)), completion }
    }

    fn put(len: usize) -> Work {
        work(Direction::Put, len, false, Await::Local)
    }

    fn signalled(len: usize, completion: Await) -> Work {
        work(Direction::Put, len, true, completion)
    }

    fn steps(puts: Puts, works: &[Work]) -> String {
        let (mut planner, mut names) = (Planner::new(puts), Vec::new());
        let name = |step| match step {
            Step::Transfer(Transfer { direction: Direction::Put, .. }) => "write",
            Step::Transfer(_) => "read",
            Step::Message(header, data) => match (data.len > 0, header.signal.address != 0) {
                (true, true) => "data+signal",
                (true, false) => "data",
                (false, true) => "signal",
                (false, false) => "question",
            },
            Step::Probe | Step::Check => "probe",
            Step::Flush => "flush",
            Step::Answer(_) => "answer",
            Step::Barrier | Step::Nothing => "|",
        };
        works.iter().for_each(|&work| planner.plan(work, |step| names.push(name(step))));
        names.join(" ")
    }

    #[test]
    fn on_one_lane_a_signal_is_a_message_right_behind_its_put() {
        let steps = |work| steps(Puts::OneLane, &[work]);
        assert_eq!(steps(signalled(LONG, Await::Local)), "write signal");
        assert_eq!(steps(signalled(SHORT, Await::Local)), "data+signal");
        assert_eq!(steps(signalled(SHORT, Await::Remote)), "write flush signal");
        assert_eq!(steps(Work::ROUND_TRIP), "probe");
    }

    #[test]
    fn a_signal_waits_once_for_puts_that_it_could_overtake() {
        let steps = |works: &[Work]| steps(Puts::Scattered, works);
        let (bare, short) = (signalled(0, Await::Local), signalled(SHORT, Await::Local));
        assert_eq!(steps(&[signalled(LONG, Await::Remote)]), "write flush | probe | signal");
        assert_eq!(steps(&[put(LONG), short, bare]), "write flush | probe | data+signal signal");
        let flushed = work(Direction::Put, LONG, false, Await::Remote);
        assert_eq!(steps(&[flushed, bare]), "write flush flush | probe | signal");
        assert_eq!(steps(&[put(SHORT), bare]), "data signal");
    }

    #[test]
    fn dc_reads_but_never_writes() {
        let steps = |work| steps(Puts::MessagesOverDc, &[work]);
        assert_eq!(steps(put(LONG)), "data");
        assert_eq!(steps(signalled(LARGEST_DATA + 1, Await::Remote)), "data answer data+signal");
        assert_eq!(steps(work(Direction::Get, LONG, false, Await::Local)), "read");
        assert_eq!(steps(Work::ROUND_TRIP), "probe");
    }
}
