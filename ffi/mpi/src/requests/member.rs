//! What requests keep of their communicator, which the program may free before them.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::{FxBuildHasher, FxHashMap};
use sidestep::raw::util::{lock, warn};

use super::agreement::{self, Served};
use super::channel::{Channel, OF_COMMUNICATORS};
use crate::attribute::forget_handles;
use crate::bootstrap::HostComm;
use crate::error::{Failure, HostError, contain};
use crate::host::abi::{Handle, SUCCESS};
use crate::host::pmpi;
use crate::job::Job;

/// So many live communicators of one group get a channel. Libraries duplicate theirs by the thousand.
const MOST_OF_A_GROUP: usize = 16;

/// Its lock is never held across a call into MPI, or while a member is dropped.
static MEMBERS: Mutex<FxHashMap<Handle, Arc<Member>>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

pub(super) struct Member {
    job: &'static Job,
    pub(super) comm: HostComm,
    pub(super) group: u64,
    /// For its nonblocking calls.
    pub(super) channel: Option<Channel>,
    /// The error handler that the communicator had when it was freed.
    last_handler: OnceLock<Handle>,
}

/// Comes after the host's `MPI_Init`. Collective.
pub(crate) fn start(job: &'static Job) -> Result<(), Failure> {
    if agreement::agree(job)? {
        // SAFETY: the world is live, and all its ranks are here.
        unsafe { give_channel(job, job.host.handles.comm_world) };
    }
    Ok(())
}

/// Comes after a constructor, and gives its `code`.
///
/// # Safety
/// `new` is that call's last argument.
#[inline]
pub(crate) unsafe fn note_new(code: c_int, new: usize) -> c_int {
    if agreement::served() == Served::All
        && code == SUCCESS
        && let Some(job) = Job::started().filter(|job| !job.is_finished())
    {
        // SAFETY: the host has just written the handle, and all its ranks are in the constructor.
        contain(|| unsafe { give_channel(job, job.host.handle_at(new, 0)) });
    }
    code
}

/// # Safety
/// `handle` is null, or this is a collective call on it.
unsafe fn give_channel(job: &'static Job, handle: Handle) {
    let give = || {
        // SAFETY: the call is on that communicator.
        let Some(mut new) = (unsafe { Member::new(job, handle) })? else { return Ok(()) };
        let is_kin = |it: &&Arc<Member>| it.group == new.group && it.channel.is_some();
        let is_one_too_many = lock(&MEMBERS).values().filter(is_kin).count() >= MOST_OF_A_GROUP;
        new.channel =
            Channel::open(job, (new.comm, new.group), &OF_COMMUNICATORS, is_one_too_many)?;
        if new.channel.is_some() {
            new.enrol()?;
        }
        Ok::<_, Failure>(())
    };
    if agreement::served() == Served::All && handle != job.host.handles.comm_null {
        give().unwrap_or_else(warn);
    }
}

impl Member {
    /// `None` for a communicator whose requests all its ranks know to be the host's.
    ///
    /// # Safety
    /// `handle` is a live communicator.
    pub(super) unsafe fn new(job: &'static Job, handle: Handle) -> Result<Option<Self>, HostError> {
        // SAFETY: its collectives are used only in its constructor, and in `_init` calls on it.
        let comm = unsafe { HostComm::new(job.host, handle) }?;
        let is_sized = (2..=agreement::most_ranks()).contains(&comm.size);
        let group = if !is_sized || comm.is_inter()? { None } else { comm.group()? };
        Ok(group.map(|group| Self {
            job,
            comm,
            group,
            channel: None,
            last_handler: OnceLock::new(),
        }))
    }

    #[inline]
    pub(super) fn find(handle: Handle) -> Option<Arc<Self>> {
        lock(&MEMBERS).get(&handle).cloned()
    }

    /// Has it known for as long as the communicator lives.
    pub(super) fn enrol(self) -> Result<Arc<Self>, HostError> {
        let (job, handle, member) = (self.job, self.comm.handle(), Arc::new(self));
        if member.channel.is_none() && job.host.is_calling_back() {
            // This may be its delete callback, in which it can take no attribute.
            member.keep_handler();
        } else {
            // SAFETY: the communicator is live.
            unsafe { job.member_key.set(handle, 0) }?;
            lock(&MEMBERS).insert(handle, member.clone());
        }
        Ok(member)
    }

    fn keep_handler(&self) {
        let (host, mut handler) = (self.job.host, 0);
        // SAFETY: the communicator has yet to go.
        if unsafe { pmpi!(host, comm_get_errhandler(self.comm.handle(), &mut handler)) }.is_ok() {
            self.last_handler.get_or_init(|| host.family.handle(handler));
        }
    }

    /// Calls the communicator's error handler, which need not return, and gives `code`.
    #[cold]
    pub(super) fn raise(&self, code: c_int) -> c_int {
        let (host, mut heir) = (self.job.host, 0);
        // SAFETY: the communicator is live until it has left its handler here. The heir is ours.
        unsafe {
            let Some(&handler) = self.last_handler.get() else {
                return host.raise(self.comm.handle(), code);
            };
            if pmpi!(host, comm_split(self.job.private, 0, 0, &mut heir)).is_ok() {
                let mut heir = host.family.handle(heir);
                (host.functions.comm_set_errhandler)(heir, handler);
                host.raise(heir, code);
                (host.functions.comm_free)(&mut heir);
            }
        }
        code
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Some(handler) = self.last_handler.get_mut() {
            // SAFETY: the reference is ours, and members go only within the program's MPI calls.
            unsafe { (self.job.host.functions.errhandler_free)(handler) };
        }
    }
}

/// The delete callback of a member's attribute.
pub(crate) extern "C" fn on_free(comm: usize, _key: c_int, _value: usize, _extra: usize) -> c_int {
    contain(|| {
        let job = Job::started().filter(|_| !Job::is_inherited())?;
        let member = lock(&MEMBERS).remove(&job.host.family.handle(comm))?;
        forget_handles();
        Arc::try_unwrap(member).inspect_err(|member| member.keep_handler()).ok()
    });
    SUCCESS
}

pub(crate) fn retire_all() {
    let members = std::mem::take(&mut *lock(&MEMBERS));
    drop(members);
}
