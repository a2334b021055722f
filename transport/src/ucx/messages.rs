//! Puts and gets as active messages, for networks that cannot write to memory: TCP and datagrams.
//!
//! UCP can emulate them there itself, but it aborts the target's process when it cannot answer a
//! sender that has died. These also need no acknowledgement unless one is asked for, and carry a
//! put, its signal and the request for a round trip in one message.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use sidestep_ucx_sys::*;

use super::worker::Worker;
use crate::Result;

pub(super) const HANDLER_ID: u32 = 0;

/// The most data in a message. It fits a TCP segment of 64 KiB, so UCX has nothing to reassemble.
pub(super) const LARGEST_DATA: usize = 63 << 10;

/// In the machine's own byte order, as signals are. Its layout is part of `seal::FORMAT`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Header {
    /// The number that the receiver gave the sender in its invitation.
    pub(super) seat: u32,
    pub(super) flags: u16,
    /// How many bytes at `address` the answer should carry.
    pub(super) wanted: u16,
    /// Where the data goes, or where the wanted bytes are.
    pub(super) address: u64,
    /// A word to set afterwards, or 0.
    pub(super) signal_address: u64,
    pub(super) signal_value: u64,
}

const _: () = assert!(LARGEST_DATA <= u16::MAX as usize);

impl Header {
    pub(super) const WANTS_ANSWER: u16 = 1;
    /// Answers go in the order of the questions, so they need no address.
    pub(super) const IS_ANSWER: u16 = 2;
}

/// Bytes of this process.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) start: *mut u8,
    pub(super) len: usize,
}

impl Span {
    pub(super) const EMPTY: Self = Self { start: ptr::dangling_mut(), len: 0 };
}

/// What the handler shares with one link. The handler sends nothing: it leaves that to the link.
#[derive(Default)]
pub(super) struct Inbox {
    closed: bool,
    /// The answers that the peer awaits.
    pub(super) owed: VecDeque<Span>,
    /// For each answer that we await, its operation and the place for its data.
    pub(super) awaited: VecDeque<(usize, Span)>,
    /// How many of those, from the front, have come.
    pub(super) answered: usize,
}

impl Inbox {
    /// From now on, messages are dropped.
    pub(super) fn close(&mut self) {
        self.closed = true;
        self.owed.clear();
    }

    /// # Safety
    /// The header's addresses must be in exported memory, and `data` must be readable.
    unsafe fn receive(&mut self, header: Header, data: Span) {
        let address = ptr::with_exposed_provenance_mut::<u8>(header.address as usize);
        if header.flags & Header::IS_ANSWER != 0 {
            if let Some((_, place)) = self.awaited.get(self.answered) {
                // SAFETY: an unfinished get owns the place.
                unsafe { place.start.copy_from(data.start, data.len.min(place.len)) };
                self.answered += 1;
            }
        } else if data.len > 0 {
            // SAFETY: the caller vouches for both.
            unsafe { address.copy_from(data.start, data.len) };
        }
        if header.flags & Header::WANTS_ANSWER != 0 {
            let len = header.wanted.into();
            self.owed.push_back(if len > 0 { Span { start: address, len } } else { Span::EMPTY });
        }
        if header.signal_address != 0 {
            let word = ptr::with_exposed_provenance_mut(header.signal_address as usize);
            // SAFETY: a signal's word is exported and aligned.
            unsafe { AtomicU64::from_ptr(word) }.store(header.signal_value, Ordering::Release);
        }
    }
}

#[derive(Default)]
struct Seats {
    /// By seat: the link's number and its inbox.
    taken: Vec<Option<(usize, Rc<RefCell<Inbox>>)>>,
    owing: Vec<usize>,
}

/// Hands each message to its link. It must outlive the worker's last progress.
pub(super) struct Switchboard(Rc<RefCell<Seats>>);

impl Switchboard {
    pub(super) fn attach(worker: &mut Worker) -> Result<Self> {
        let seats = Rc::default();
        let params = ucp_am_handler_param {
            field_mask: u64::from(
                UCP_AM_HANDLER_PARAM_FIELD_ID
                    | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                    | UCP_AM_HANDLER_PARAM_FIELD_CB
                    | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            ),
            id: HANDLER_ID,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(handle),
            arg: Rc::<RefCell<Seats>>::as_ptr(&seats).cast_mut().cast(),
        };
        let library = worker.library;
        // SAFETY: the worker is live, and the mask names the fields that are set.
        let status = unsafe { library.api.ucp_worker_set_am_recv_handler(worker.handle, &params) };
        library.ensure(status, "set UCX's message handler").map(|()| Self(seats))
    }

    pub(super) fn seat(&self, seat: usize, link: usize, inbox: Rc<RefCell<Inbox>>) {
        let taken = &mut self.0.borrow_mut().taken;
        taken.resize(taken.len().max(seat + 1), None);
        taken[seat] = Some((link, inbox));
    }

    /// A link that has come to owe an answer.
    pub(super) fn next_owing(&self) -> Option<usize> {
        self.0.borrow_mut().owing.pop()
    }
}

/// UCX calls it only from `ucp_worker_progress`, during which no cell is borrowed.
unsafe extern "C" fn handle(
    seats: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    _: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    if header_len != size_of::<Header>() {
        return UCS_OK;
    }
    // SAFETY: `seats` is the pointer that `attach` gave, and any bytes make a header.
    let (seats, header) =
        unsafe { (&*seats.cast::<RefCell<Seats>>(), header.cast::<Header>().read_unaligned()) };
    let Seats { taken, owing } = &mut *seats.borrow_mut();
    let Some(Some((link, inbox))) = taken.get(header.seat as usize) else { return UCS_OK };
    let mut inbox = inbox.borrow_mut();
    if !inbox.closed {
        let data = if len > 0 { Span { start: data.cast(), len } } else { Span::EMPTY };
        // SAFETY: messages are sent eagerly, so the data is here; `post` binds the peer to exports.
        unsafe { inbox.receive(header, data) };
        if !inbox.owed.is_empty() && owing.last() != Some(link) {
            owing.push(*link);
        }
    }
    UCS_OK
}
