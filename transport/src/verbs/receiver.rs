//! The receiving end of every link: it sets the words that peers signal, and posts receives again.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{self, NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;
use rustix::mm::ProtFlags;

use super::device::{Event, status};
use super::domain::{Domain, POLL_BATCH, Region};
use super::signal::{CLOSING, Notice, Table, Word};
use super::sys;
use crate::mapped::Mapped;
use crate::{Error, Result};

/// Nothing that it does for a completion or an event allocates.
pub(super) struct Receiver {
    domain: Arc<Domain>,
    /// A [`Word`] for each receive, in pages of their own, since before Linux 5.12 a forked child
    /// lacks every page that is pinned.
    buffers: (Region, Mapped),
    /// By the number of this end's queue pair.
    senders: FxHashMap<u32, Sender>,
    /// The addresses of each writable registration, by its serial number.
    writable: FxHashMap<u64, Range<u64>>,
    /// Whether the adapter will raise an event when half of the receives are gone.
    is_armed: bool,
    /// Why no link can be relied on any more.
    pub failure: Option<&'static str>,
}

struct Sender {
    table: Table,
    /// Why nothing more is taken from it.
    end: Option<&'static str>,
    /// Its queue pair has failed, and holds no receive.
    is_drained: bool,
}

impl Receiver {
    pub(super) fn new(domain: &Arc<Domain>) -> Result<Self> {
        let len = domain.receives * size_of::<Word>();
        let pages = Mapped::private(len, ProtFlags::READ | ProtFlags::WRITE)
            .map_err(Error::during("map receive buffers"))?;
        let start = NonNull::new(pages.as_ptr()).expect("the kernel maps nothing at address 0");
        // SAFETY: a buffer is read only between its completion and its next post, and the pair
        // drops the region first.
        let region = unsafe { Region::with(domain, start, len, sys::IBV_ACCESS_LOCAL_WRITE) }?;
        let receiver = Self {
            domain: domain.clone(),
            buffers: (region, pages),
            senders: FxHashMap::default(),
            writable: FxHashMap::default(),
            is_armed: false,
            failure: None,
        };
        (0..domain.receives as u64)
            .try_for_each(|index| receiver.post(index))
            .map_err(Error::during("post an RDMA receive"))?;
        Ok(receiver)
    }

    pub(super) fn add(&mut self, queue_pair: u32) {
        let sender = Sender { table: Table::reserved(), end: None, is_drained: false };
        self.senders.insert(queue_pair, sender);
    }

    /// Sets the last signals of a queue pair that has been destroyed, whose number may come again.
    pub(super) fn remove(&mut self, queue_pair: u32) {
        self.poll();
        self.senders.remove(&queue_pair);
    }

    /// Why the peer's signals have ended, as of the last poll.
    pub(super) fn end_of(&self, queue_pair: u32) -> Option<&'static str> {
        self.senders.get(&queue_pair)?.end
    }

    pub(super) fn is_drained(&self, queue_pair: u32) -> bool {
        self.senders.get(&queue_pair).is_none_or(|sender| sender.is_drained)
    }

    /// # Safety
    /// Peers may set any aligned word of the range, until [`forbid`](Self::forbid).
    pub(super) unsafe fn allow(&mut self, region: u64, start: NonNull<u8>, len: usize) {
        let start = start.as_ptr().expose_provenance() as u64;
        self.writable.insert(region, start..start + len as u64);
    }

    pub(super) fn forbid(&mut self, region: u64) {
        self.writable.remove(&region);
    }

    /// Sets every signal that has arrived.
    pub(super) fn poll(&mut self) {
        let mut room = [MaybeUninit::uninit(); POLL_BATCH];
        loop {
            let Some(entries) = self.domain.poll(self.domain.receive_cq, &mut room) else {
                return self.failure = Some("the completion queue failed");
            };
            for entry in entries {
                // A failed receive has broken its queue pair, which the next send finds out.
                if entry.status == sys::IBV_WC_SUCCESS {
                    self.take(entry);
                }
                if self.post(entry.wr_id).is_err() {
                    self.failure = Some("the adapter refused a receive");
                }
            }
            if entries.len() < POLL_BATCH {
                return;
            }
        }
    }

    #[inline]
    fn take(&mut self, entry: &sys::ibv_wc) {
        let notice = if entry.wc_flags & sys::IBV_WC_WITH_IMM != 0 {
            Some(Notice::Immediate(u32::from_be(entry.imm_data)))
        } else {
            // SAFETY: the receive is complete, so the adapter has done with its buffer.
            let word = unsafe { self.buffer(entry.wr_id).read() };
            (entry.byte_len as usize == size_of::<Word>()).then_some(Notice::Send(word))
        };
        let Some(sender @ Sender { end: None, .. }) = self.senders.get_mut(&entry.qp_num) else {
            return;
        };
        if let Some(Notice::Immediate(CLOSING)) = notice {
            return sender.end = Some("the peer has closed it");
        }
        let Some(Word { region, address, value }) = notice.and_then(|it| sender.table.decode(it))
        else {
            return sender.end = Some("the peer sent a malformed signal");
        };
        // The signal may have waited here since before its registration ended, so that is no fault.
        let Some(range) = self.writable.get(&region) else { return };
        if !range.contains(&address) || range.end - address < 8 || !address.is_multiple_of(8) {
            return sender.end = Some("the peer signalled a word outside its registration");
        }
        // SAFETY: the word is aligned, and lies in a range that is allowed now.
        unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(address as usize)) }
            .store(value, Ordering::Release);
    }

    fn buffer(&self, index: u64) -> *mut Word {
        self.buffers.1.as_ptr::<Word>().wrapping_add(index as usize)
    }

    #[inline]
    fn post(&self, index: u64) -> io::Result<()> {
        let mut piece = sys::ibv_sge {
            addr: self.buffer(index).addr() as u64,
            length: size_of::<Word>() as u32,
            lkey: self.buffers.0.local_key,
        };
        let mut work = sys::ibv_recv_wr { wr_id: index, _next: 0, sg_list: &mut piece, num_sge: 1 };
        let post = self.domain.operations().post_srq_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue has a place for each buffer, and the buffers outlive the queue pairs.
        status(unsafe { post(self.domain.srq, &mut work, &mut null_mut()) })
    }

    /// Takes the device's events, then polls. Says whether an event will come if receives run low.
    pub(super) fn handle_events(&mut self) -> bool {
        while let Some(event) = self.domain.device.next_event() {
            match event {
                Event::Fatal => self.failure = Some("the adapter has failed or been removed"),
                Event::FewReceives => self.is_armed = false,
                Event::Drained(queue_pair) => self
                    .senders
                    .get_mut(&queue_pair)
                    .into_iter()
                    .for_each(|it| it.is_drained = true),
                Event::Other => {}
            }
        }
        // Before the poll: a queue that emptied in between would never cross its limit.
        self.is_armed = self.is_armed || self.domain.arm_receive_limit();
        self.poll();
        self.is_armed
    }
}
