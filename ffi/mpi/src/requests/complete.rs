//! The functions that take requests: waits, tests, starts and the free.
//!
//! In an array, ours are replaced by null requests while the host deals with the rest. So the host
//! also checks the arguments, and writes the empty statuses.
//!
//! Each function takes the words of the program's open call, and `forward` passes that on.

use std::ffi::c_int;
use std::sync::Arc;

use super::exchange::Exchange;
use super::member::Member;
use super::table;
use crate::error::{Failure, contain};
use crate::host::abi::{Handle, SUCCESS};
use crate::job::Job;

/// A wait on both sides' requests polls, and yields its core after so many looks.
const LOOKS_PER_YIELD: u32 = 16;

type Forward<'a> = &'a dyn Fn() -> c_int;
/// An error class, and whose handler is to hear of it.
pub(super) type Error = (c_int, Arc<Member>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Wait,
    Test,
}

/// One of the call's requests that is ours.
struct Own<'a> {
    index: usize,
    /// It is null once the request has been freed.
    handle: Handle,
    exchange: Option<&'a mut Exchange>,
}

/// Those of an array, which has null requests in their places until this is dropped.
struct Hidden<'a> {
    job: &'static Job,
    array: usize,
    own: Vec<Own<'a>>,
    looks: u32,
}

impl Own<'_> {
    /// # Safety
    /// It is the request of the program's open call.
    #[inline]
    unsafe fn find(handle: Handle) -> Option<Self> {
        let mut own = None;
        // SAFETY: the call has the request.
        unsafe {
            table::find([handle].into_iter(), |index, handle, it| {
                own = Some(Own { index, handle, exchange: Some(it) });
            });
        }
        own
    }

    fn exchange(&mut self) -> &mut Exchange {
        self.exchange.as_mut().expect("the request has not been freed")
    }

    /// Whether it was active, and is over.
    fn has_ended(&mut self, job: &Job) -> bool {
        self.exchange().advance(job, false) && self.exchange().is_active()
    }

    /// Completes a request that is not running.
    #[inline]
    fn conclude(&mut self, job: &Job) -> Result<(), Error> {
        let exchange = self.exchange();
        let code = exchange.outcome().filter(|&code| code != SUCCESS);
        let outcome = code.map_or(Ok(()), |code| Err((code, exchange.member.clone())));
        match exchange.is_persistent() {
            true => exchange.deactivate(),
            false => self.free(job),
        }
        outcome
    }

    fn free(&mut self, job: &Job) {
        self.exchange = None;
        let handle = std::mem::replace(&mut self.handle, job.host.handles.request_null);
        // SAFETY: the reference to the exchange has gone.
        contain(|| unsafe { table::remove(job, handle) });
    }
}

impl Hidden<'_> {
    /// `None` if no request is ours.
    ///
    /// # Safety
    /// The words start with the count and the array of the program's open call.
    unsafe fn new(words: &[usize]) -> Option<Self> {
        let (job, array, mut own) = (Job::started()?, words[1], Vec::new());
        let (host, count) =
            (job.host, usize::try_from(words[0] as c_int).ok().filter(|_| array != 0)?);
        // SAFETY: the array has that many requests, and is the call's to write.
        unsafe {
            let handles = (0..count).map(|index| host.handle_at(array, index));
            table::find(handles, |index, handle, it| {
                own.push(Own { index, handle, exchange: Some(it) })
            });
            own.iter()
                .for_each(|it| host.set_handle_at(array, it.index, host.handles.request_null));
        }
        (!own.is_empty()).then(|| Self { job, array, own, looks: 0 })
    }

    fn has_active(&mut self) -> bool {
        self.own.iter_mut().any(|it| it.exchange().is_active())
    }

    /// Says whether none is running any more.
    fn advance(&mut self, waits: bool) -> bool {
        let mut running = self.own.iter_mut().map(|it| !it.exchange().advance(self.job, waits));
        running.by_ref().filter(|&is_running| is_running).count() == 0
    }

    fn pause(&mut self) {
        self.looks = self.looks.wrapping_add(1);
        if self.looks.is_multiple_of(LOOKS_PER_YIELD) {
            std::thread::yield_now();
        }
    }
}

impl Drop for Hidden<'_> {
    fn drop(&mut self) {
        // SAFETY: the entries are those that `new` has hidden.
        self.own
            .iter()
            .for_each(|it| unsafe { self.job.host.set_handle_at(self.array, it.index, it.handle) });
    }
}

/// # Safety
/// The array has that status, unless it is ignored.
#[inline]
unsafe fn set_empty(job: &Job, statuses: usize, place: usize) {
    if let Some(status) = job.host.status_at(statuses, place) {
        let mut null = job.host.handles.request_null;
        // SAFETY: a wait on a null request only fills the status.
        unsafe { (job.host.functions.wait)(&mut null, status) };
    }
}

/// Ends a call that has filled `count` statuses, and to which the host's answer was `code`. Each of
/// the `errors` comes with the place of its status.
///
/// # Safety
/// There are that many statuses, unless they are ignored.
pub(super) unsafe fn finish(
    job: &Job,
    (statuses, count): (usize, usize),
    code: c_int,
    errors: Vec<(usize, Error)>,
) -> c_int {
    let Some((_, (first, member))) = errors.first() else { return code };
    let integers = &job.host.integers;
    // The field is set only when some request has failed.
    let unset = (0..count).filter(|_| code == SUCCESS).map(|place| (place, SUCCESS));
    for (place, code) in unset.chain(errors.iter().map(|(place, error)| (*place, error.0))) {
        if let Some(status) = job.host.status_at(statuses, place) {
            // SAFETY: the status has that field.
            unsafe { *status.byte_add(integers.status_error as usize).cast() = code };
        }
    }
    member.raise(*first);
    integers.err_in_status
}

fn raise(outcome: Result<(), Error>) -> c_int {
    outcome.map_or_else(|(code, member)| member.raise(code), |()| SUCCESS)
}

/// # Safety
/// The words are those of `MPI_Wait` or `MPI_Test`, as `mode` says; and likewise below.
#[inline(never)]
pub(crate) unsafe fn one(words: &[usize], mode: Mode, forward: Forward) -> c_int {
    let (request, flag, status) = (words[0], words[1] as *mut c_int, words[words.len() - 1]);
    let is_sound = request != 0 && (mode == Mode::Wait || !flag.is_null());
    let Some(job @ Job { host, .. }) = Job::started().filter(|_| is_sound) else {
        return forward();
    };
    // SAFETY: the arguments are not null, and so have room.
    unsafe {
        let Some(mut own) = Own::find(host.handle_at(request, 0)) else { return forward() };
        let is_over = own.exchange().advance(job, mode == Mode::Wait);
        if mode == Mode::Test {
            *flag = is_over.into();
        }
        if !is_over {
            return SUCCESS;
        }
        set_empty(job, status, 0);
        let outcome = own.conclude(job);
        host.set_handle_at(request, 0, own.handle);
        raise(outcome)
    }
}

#[inline(never)]
pub(crate) unsafe fn all(words: &[usize], mode: Mode, forward: Forward) -> c_int {
    let (count, flag, statuses) =
        (words[0] as c_int, words[2] as *mut c_int, words[words.len() - 1]);
    // SAFETY: the arguments are the call's, and the flag is used only if it is not null.
    unsafe {
        let Some(mut hidden) = Hidden::new(words) else { return forward() };
        let (job, mut hosts_code) = (hidden.job, None);
        if mode == Mode::Wait {
            // Some of the host's requests advance only while they are tested.
            while !hidden.advance(hosts_code.is_some()) {
                let mut are_over = 0;
                let code =
                    (job.host.functions.testall)(count, hidden.array, &mut are_over, statuses);
                hosts_code = (are_over != 0 || code != SUCCESS).then_some(code);
                hidden.pause();
            }
        } else if !flag.is_null() && !hidden.advance(false) {
            *flag = 0;
            return SUCCESS;
        }
        let code = hosts_code.unwrap_or_else(forward);
        if mode == Mode::Test && flag.as_ref().is_none_or(|&flag| flag == 0) {
            return code;
        }
        let conclude = |it: &mut Own| Some((it.index, it.conclude(job).err()?));
        let errors = hidden.own.iter_mut().filter_map(conclude).collect();
        drop(hidden);
        finish(job, (statuses, count as usize), code, errors)
    }
}

#[inline(never)]
pub(crate) unsafe fn any(words: &[usize], mode: Mode, forward: Forward) -> c_int {
    let (count, index, status) =
        (words[0] as c_int, words[2] as *mut c_int, words[words.len() - 1]);
    let mut unseen_flag = 0;
    let flag = if mode == Mode::Wait { &raw mut unseen_flag } else { words[3] as *mut c_int };
    // SAFETY: the arguments are the call's, and the host refuses null ones.
    unsafe {
        let Some(mut hidden) = Hidden::new(words) else { return forward() };
        let job = hidden.job;
        if index.is_null() || flag.is_null() || !hidden.has_active() {
            return forward();
        }
        loop {
            if let Some(own) = hidden.own.iter_mut().find_map(|it| it.has_ended(job).then_some(it))
            {
                (*index, *flag) = (own.index as c_int, 1);
                set_empty(job, status, 0);
                let outcome = own.conclude(job);
                drop(hidden);
                return raise(outcome);
            }
            let code = match mode {
                Mode::Wait => {
                    (job.host.functions.testany)(count, hidden.array, index, flag, status)
                }
                _ => forward(),
            };
            if code != SUCCESS || *index != job.host.integers.undefined {
                return code;
            } else if mode == Mode::Test {
                // The host has set it if none of its own is active.
                *flag = 0;
                return SUCCESS;
            }
            hidden.pause();
        }
    }
}

#[inline(never)]
pub(crate) unsafe fn some(words: &[usize], mode: Mode, forward: Forward) -> c_int {
    let (count, statuses) = (words[0] as c_int, words[4]);
    let [ended, indices] = [words[2], words[3]].map(|it| it as *mut c_int);
    // SAFETY: the arguments are the call's, and both arrays have room for every request.
    unsafe {
        let Some(mut hidden) = Hidden::new(words) else { return forward() };
        let (job, mut errors) = (hidden.job, Vec::new());
        if ended.is_null() || indices.is_null() || !hidden.has_active() {
            return forward();
        }
        loop {
            let code = match mode {
                Mode::Wait => {
                    (job.host.functions.testsome)(count, hidden.array, ended, indices, statuses)
                }
                _ => forward(),
            };
            if code != SUCCESS {
                return code;
            }
            // It is `MPI_UNDEFINED` if none of the host's is active.
            let mut place = usize::try_from(*ended).unwrap_or(0);
            for own in hidden.own.iter_mut().filter_map(|it| it.has_ended(job).then_some(it)) {
                *indices.add(place) = own.index as c_int;
                set_empty(job, statuses, place);
                errors.extend(own.conclude(job).err().map(|error| (place, error)));
                place += 1;
            }
            *ended = place as c_int;
            if place > 0 || mode == Mode::Test {
                drop(hidden);
                return finish(job, (statuses, place), code, errors);
            }
            hidden.pause();
        }
    }
}

/// # Safety
/// The word is the argument of `MPI_Start` or `MPI_Request_free`.
unsafe fn find_at<'a>(request: usize) -> Option<(&'static Job, Own<'a>)> {
    let job = Job::started().filter(|_| request != 0)?;
    // SAFETY: it points to a request.
    Some((job, unsafe { Own::find(job.host.handle_at(request, 0)) }?))
}

#[inline(never)]
pub(crate) unsafe fn start(words: &[usize], forward: Forward) -> c_int {
    // SAFETY: the word is the call's.
    let Some((job, mut own)) = (unsafe { find_at(words[0]) }) else { return forward() };
    match own.exchange().restart(job) {
        SUCCESS => SUCCESS,
        code => own.exchange().member.clone().raise(code),
    }
}

#[inline(never)]
pub(crate) unsafe fn start_all(words: &[usize], forward: Forward) -> c_int {
    // SAFETY: the arguments are the call's, and each entry is a request.
    unsafe {
        let Some(Job { host, .. }) = Hidden::new(words).map(|it| it.job) else { return forward() };
        let entry = |index| words[1] + index * host.family.handle_size();
        let entries = (0..words[0] as c_int as usize).map(entry);
        let mut codes = entries.map(|at| start(&[at], &|| (host.functions.start)(at)));
        codes.find(|&code| code != SUCCESS).unwrap_or(SUCCESS)
    }
}

#[inline(never)]
pub(crate) unsafe fn free(words: &[usize], forward: Forward) -> c_int {
    // SAFETY: the word is the call's.
    let Some((job, mut own)) = (unsafe { find_at(words[0]) }) else { return forward() };
    if !own.exchange().advance(job, false) {
        let code = job.report(Failure::Request("freed a request that is not complete"));
        return own.exchange().member.clone().raise(code);
    }
    own.free(job);
    // SAFETY: it points to a request.
    unsafe { job.host.set_handle_at(words[0], 0, own.handle) };
    SUCCESS
}
