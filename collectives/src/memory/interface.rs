//! One open transport, shared by every team of a context.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crossbeam_queue::ArrayQueue;
use sidestep_transport::flow::Path;
use sidestep_transport::{
    Access, Completion, Kind, Limits, LocalId, MemoryHandle, Operation, RemoteId, Result, Token,
    Transport,
};
use slab::Slab;

use super::Region;

/// Staging areas kept for reuse. Threads beyond this many allocate theirs per call.
const SPARE_STAGING: usize = 8;

/// Names the place where one team's completions wait.
#[derive(Clone, Copy)]
pub(crate) struct InboxId(usize);

impl InboxId {
    pub(crate) fn token(self, operation: usize) -> Token {
        Token((self.0 as u64) << 32 | operation as u64)
    }

    pub(crate) fn operation(token: Token) -> usize {
        token.0 as u32 as usize
    }

    fn of(token: Token) -> usize {
        (token.0 >> 32) as usize
    }
}

pub(crate) struct Interface {
    pub kind: Kind,
    pub limits: Limits,
    pub adapter: String,
    is_mapped: bool,
    /// Lock-free, as shared-memory calls take from it.
    pub spare_staging: ArrayQueue<Region>,
    state: Mutex<State>,
}

struct State {
    /// `None` once closed.
    transport: Option<Box<dyn Transport>>,
    inboxes: Slab<Vec<Completion>>,
    polled: Vec<Completion>,
    /// Exports of the library's own allocations, by start. Freeing one ends its export.
    allocations: HashMap<usize, MemoryHandle>,
    path: Path,
}

impl State {
    fn transport(&mut self) -> &mut dyn Transport {
        self.transport.as_deref_mut().expect("a context closes only after its teams")
    }
}

impl Interface {
    pub(crate) fn new(kind: Kind, transport: Box<dyn Transport>) -> Self {
        Self {
            kind,
            limits: transport.limits(),
            adapter: transport.adapter(),
            is_mapped: kind == Kind::Shm,
            spare_staging: ArrayQueue::new(SPARE_STAGING),
            state: Mutex::new(State {
                transport: Some(transport),
                inboxes: Slab::new(),
                polled: Vec::new(),
                allocations: HashMap::new(),
                path: Path::default(),
            }),
        }
    }

    /// The same interface, reached by posting even if it is shared memory, as a simulation must time it.
    pub(crate) fn unmapped(self) -> Self {
        Self { is_mapped: false, ..self }
    }

    /// Whether its peers' memory is reached by loads and stores, not by posting.
    pub(crate) fn is_mapped(&self) -> bool {
        self.is_mapped
    }

    pub(crate) fn with<T>(&self, call: impl FnOnce(&mut dyn Transport) -> T) -> T {
        call(self.state().transport())
    }

    pub(crate) fn deregister(&self, local: LocalId) {
        if let Some(transport) = &mut self.state().transport {
            transport.deregister(local);
        }
    }

    pub(crate) fn unimport(&self, remote: RemoteId) {
        if let Some(transport) = &mut self.state().transport {
            transport.unimport(remote);
        }
    }

    /// The export of a whole allocation, made on first use.
    ///
    /// # Safety
    /// [`forget_allocation`](Self::forget_allocation) must come before the memory is freed.
    pub(crate) unsafe fn export_allocation(
        &self,
        start: NonNull<u8>,
        len: usize,
    ) -> Result<MemoryHandle> {
        let mut state = self.state();
        if let Some(export) = state.allocations.get(&start.addr().get()) {
            return Ok(*export);
        }
        // SAFETY: the caller's promise.
        let export = unsafe { state.transport().register(start, len, Access::ReadWrite) }?;
        state.allocations.insert(start.addr().get(), export);
        Ok(export)
    }

    pub(crate) fn forget_allocation(&self, start: usize) {
        let export = self.state().allocations.remove(&start);
        if let Some(export) = export {
            self.deregister(export.id);
        }
    }

    /// Whether no team has a rail on it, not even a retired one.
    pub(crate) fn is_unused(&self) -> bool {
        self.state().inboxes.is_empty()
    }

    pub(crate) fn open_inbox(&self) -> InboxId {
        InboxId(self.state().inboxes.insert(Vec::new()))
    }

    /// None of the inbox's operations may be in flight, unless the interface is closed.
    pub(crate) fn close_inbox(&self, inbox: InboxId) {
        self.state().inboxes.remove(inbox.0);
    }

    /// # Safety
    /// As for [`Transport::post`]. The token comes from an open inbox.
    pub(crate) unsafe fn post(&self, operation: Operation) {
        // SAFETY: the caller's promise.
        unsafe { self.state().transport().post(operation) }
    }

    /// Advances the transport for every team, and appends the completions of one.
    pub(crate) fn poll(&self, inbox: InboxId, completions: &mut Vec<Completion>) {
        let State { transport, inboxes, polled, .. } = &mut *self.state();
        if let Some(transport) = transport {
            transport.poll(polled);
        }
        for completion in polled.drain(..) {
            inboxes[InboxId::of(completion.token)].push(completion);
        }
        completions.append(&mut inboxes[inbox.0]);
    }

    /// What the last team to finish a call had learnt about the network.
    pub(crate) fn path(&self) -> Path {
        self.state().path
    }

    pub(crate) fn remember(&self, path: Path) {
        self.state().path = path;
    }

    /// Afterwards no peer can write through this interface, so exported memory may be freed.
    pub(crate) fn close(&self) {
        let transport = self.state().transport.take();
        drop(transport);
        while self.spare_staging.pop().is_some() {}
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
