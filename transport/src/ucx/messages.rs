//! Signals as active messages, and puts and gets too where the network is not to write to memory.
//!
//! UCP can emulate puts and gets itself, but it aborts the target's process when it cannot answer a
//! sender that has died. These also need no acknowledgement unless one is asked for, and carry a
//! put, its signal and the request for a round trip in one message.
//!
//! Anyone who reaches the worker can send it a message. One without a slot's password is dropped,
//! and a peer that names memory for which it has no rkey loses its link.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::rc::Rc;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use sidestep_ucx_sys::*;

use super::regions::{NO_RKEY, Regions, Rkey, Span};
use super::worker::Worker;
use crate::{Access, Result};

pub(super) const HANDLER_ID: u32 = 0;

/// The most data in a message. It fits a TCP segment of 64 KiB, so UCX has nothing to reassemble.
pub(super) const LARGEST_DATA: usize = 63 << 10;

/// In the machine's own byte order, as signals are. Its layout is part of `checksum::FORMAT`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Header {
    /// The number that the receiver gave the sender in its invitation.
    pub(super) slot: u32,
    pub(super) flags: u16,
    /// How many bytes at `address` the answer should carry.
    pub(super) wanted: u16,
    /// The rkey that came with the slot.
    pub(super) password: Rkey,
    /// Where the data goes, or where the wanted bytes are.
    pub(super) place: Place,
    /// A word to set afterwards, unless its address is 0.
    pub(super) signal: Place,
    pub(super) signal_value: u64,
}

/// An address in the receiver, and the rkey of the region that holds it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Place {
    pub(super) rkey: Rkey,
    pub(super) address: u64,
}

const _: () = assert!(LARGEST_DATA <= u16::MAX as usize);

impl Header {
    pub(super) const WANTS_ANSWER: u16 = 1;
    /// Answers go in the order of the questions, so they need no address.
    pub(super) const IS_ANSWER: u16 = 2;
}

/// What the handler shares with one link. The handler sends nothing: it leaves that to the link.
#[derive(Default)]
pub(super) struct Inbox {
    closed: bool,
    /// Whether it closed because the peer named memory that is not registered for it.
    pub(super) has_access_error: bool,
    /// The answers that the peer awaits, each with the region that it comes from.
    pub(super) owed: VecDeque<(Rkey, Span)>,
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

    /// Does all that the message asks, or nothing.
    fn receive(&mut self, header: Header, data: &[u8], regions: &Regions) -> Option<()> {
        let find = |at: Place, len, access| regions.find(at.rkey, at.address, len, access);
        let is_answer = header.flags & Header::IS_ANSWER != 0;
        let place = if is_answer {
            self.awaited.get(self.answered).map(|it| it.1).filter(|it| it.len == data.len())?
        } else {
            find(header.place, data.len(), Access::ReadWrite)?
        };
        let wanted = find(header.place, header.wanted.into(), Access::Read)?;
        let word = match header.signal.address {
            0 => None,
            _ => Some(find(header.signal, 8, Access::ReadWrite)?.start.cast::<u64>()),
        };
        word.is_none_or(|word| word.is_aligned()).then_some(())?;

        // SAFETY: the place is as long as the data, and is registered or an unfinished get's.
        unsafe { place.start.copy_from(data.as_ptr(), data.len()) };
        self.answered += usize::from(is_answer);
        if header.flags & Header::WANTS_ANSWER != 0 {
            let rkey = if wanted.len > 0 { header.place.rkey } else { NO_RKEY };
            self.owed.push_back((rkey, wanted));
        }
        if let Some(word) = word {
            // SAFETY: the word is registered for writing, and aligned.
            unsafe { AtomicU64::from_ptr(word) }.store(header.signal_value, Ordering::Release);
        }
        Some(())
    }
}

#[derive(Clone)]
pub(super) struct Slot {
    pub(super) password: Rkey,
    pub(super) link: usize,
    pub(super) inbox: Rc<RefCell<Inbox>>,
}

#[derive(Default)]
struct Slots {
    taken: Vec<Option<Slot>>,
    regions: Regions,
    pending: Vec<usize>,
}

/// Hands each message to its link. It must outlive the worker's last progress.
pub(super) struct Dispatcher(Rc<RefCell<Slots>>);

impl Dispatcher {
    pub(super) fn attach(worker: &mut Worker) -> Result<Self> {
        let slots = Rc::default();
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
            arg: Rc::<RefCell<Slots>>::as_ptr(&slots).cast_mut().cast(),
        };
        let library = worker.library;
        // SAFETY: the worker is live, and the mask names the fields that are set.
        let status =
            unsafe { (library.api.ucp_worker_set_am_recv_handler)(worker.handle, &params) };
        library.ensure(status, "set UCX's message handler").map(|()| Self(slots))
    }

    pub(super) fn add_link(&self, number: usize, slot: Slot) {
        let taken = &mut self.0.borrow_mut().taken;
        taken.resize(taken.len().max(number + 1), None);
        taken[number] = Some(slot);
    }

    pub(super) fn regions(&self) -> RefMut<'_, Regions> {
        RefMut::map(self.0.borrow_mut(), |slots| &mut slots.regions)
    }

    /// A link that has come to owe an answer, or must be closed.
    pub(super) fn next_pending(&self) -> Option<usize> {
        self.0.borrow_mut().pending.pop()
    }
}

/// UCX calls it only from `ucp_worker_progress`, during which no cell is borrowed.
unsafe extern "C" fn handle(
    slots: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    params: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: UCX's parameters last for the call.
    let attributes = unsafe { (*params).recv_attr };
    // We never send by rendezvous, where `data` is UCX's descriptor and not `len` bytes long.
    let is_rendezvous = attributes & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
    if header_len != size_of::<Header>() || is_rendezvous {
        return UCS_OK;
    }
    // SAFETY: `slots` is the pointer that `attach` gave, and any bytes make a header.
    let (slots, header) =
        unsafe { (&*slots.cast::<RefCell<Slots>>(), header.cast::<Header>().read_unaligned()) };
    let Slots { taken, regions, pending } = &mut *slots.borrow_mut();
    let slot = taken.get(header.slot as usize).and_then(Option::as_ref);
    let Some(Slot { link, inbox, .. }) = slot.filter(|slot| slot.password == header.password)
    else {
        return UCS_OK;
    };
    let mut inbox = inbox.borrow_mut();
    if !inbox.closed {
        // SAFETY: the message is eager and whole, so its data is here for the call.
        let data = if len > 0 { unsafe { slice::from_raw_parts(data.cast(), len) } } else { &[] };
        if inbox.receive(header, data, regions).is_none() {
            inbox.close();
            inbox.has_access_error = true;
        }
        if (inbox.has_access_error || !inbox.owed.is_empty()) && pending.last() != Some(link) {
            pending.push(*link);
        }
    }
    UCS_OK
}
