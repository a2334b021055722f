//! The nonblocking and persistent calls.

use sidestep::Result;
use sidestep::raw::{self, Persistent, Ticket};

use crate::alltoall::{SIDESTEP_CUDA, sidestep_alltoall_args_t, with_team};
use crate::pointers::{borrow, borrow_mut, cleared, from_handle, into_handle};
use crate::status::sidestep_status_t::{SIDESTEP_IN_PROGRESS, SIDESTEP_OK};
use crate::status::{invalid, report, sidestep_status_t};
use crate::team::sidestep_team_t;
use crate::team_lock::{TeamLock, TeamState};

/// A nonblocking or persistent alltoall on host memory.
///
/// A team's requests run in the order in which they were started, and may be waited for in any
/// order, on any thread. They advance while a thread of this process tests or waits in any team, and
/// with SIDESTEP_PROGRESS_THREAD=on all the time. Their buffers belong to them until they are over.
pub struct sidestep_request_t {
    ticket: Ticket,
    /// Whether it has been started, and the caller has not been told of its end.
    is_active: bool,
    plan: Option<(Persistent, TeamLock)>,
}

/// Starts sidestep_alltoall() and returns. Free the request when it is over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sidestep_alltoall_start(
    team: *mut sidestep_team_t,
    args: *const sidestep_alltoall_args_t,
    request: *mut *mut sidestep_request_t,
) -> sidestep_status_t {
    // SAFETY: the caller's promise, which for the buffers lasts until the request is over.
    report(|| unsafe {
        let place = cleared("request", request);
        with_team(team, |rank| {
            let (place, ()) = (place?, describe(rank, args)?);
            let ticket = raw::start(&mut rank.team, rank.blocks.args());
            *place = into_handle(sidestep_request_t { ticket, is_active: true, plan: None });
            Ok(())
        })
    })
}

/// Makes a persistent request, for sidestep_request_start(). Not collective, but an error fails the
/// team. The arguments are checked once, and a network registers the buffers once, so they must
/// stay mapped until the request is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sidestep_alltoall_init(
    team: *mut sidestep_team_t,
    args: *const sidestep_alltoall_args_t,
    request: *mut *mut sidestep_request_t,
) -> sidestep_status_t {
    // SAFETY: the caller's promise, which for the buffers lasts until the request is freed.
    report(|| unsafe {
        let place = cleared("request", request);
        let lock = borrow("team", team)?.lock.clone();
        with_team(team, |rank| {
            let (place, ()) = (place?, describe(rank, args)?);
            let exchange = raw::persist(&rank.team, rank.blocks.args());
            let plan = Some((exchange, lock));
            *place =
                into_handle(sidestep_request_t { ticket: Ticket::DONE, is_active: false, plan });
            Ok(())
        })
    })
}

/// Starts a persistent request's alltoall, which is a call on its team. Testing or waiting must
/// have shown that its last one is over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sidestep_request_start(
    request: *mut sidestep_request_t,
) -> sidestep_status_t {
    report(|| {
        // SAFETY: the caller's promise.
        let request = unsafe { borrow_mut("request", request) }?;
        let Some((exchange, lock)) = &request.plan else {
            return invalid("only a request from sidestep_alltoall_init() can be started");
        };
        if request.is_active {
            return invalid("the request has been started; test it or wait for it first");
        }
        request.ticket = lock.with(|rank| Ok(raw::start_persistent(&mut rank.team, exchange)))?;
        request.is_active = true;
        Ok(())
    })
}

/// Does what can be done without waiting. Returns SIDESTEP_IN_PROGRESS, or else the outcome of the
/// request's last alltoall, which is SIDESTEP_OK if there has been none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sidestep_request_test(
    request: *mut sidestep_request_t,
) -> sidestep_status_t {
    let mut is_over = true;
    let status = report(|| {
        // SAFETY: the caller's promise.
        let request = unsafe { borrow_mut("request", request) }?;
        let outcome = request.ticket.test();
        is_over = outcome.is_some();
        request.is_active = !is_over;
        outcome.unwrap_or(Ok(()))
    });
    if status == SIDESTEP_OK && !is_over { SIDESTEP_IN_PROGRESS } else { status }
}

/// Waits for the outcome of the request's last alltoall.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sidestep_request_wait(
    request: *mut sidestep_request_t,
) -> sidestep_status_t {
    report(|| {
        // SAFETY: the caller's promise.
        let request = unsafe { borrow_mut("request", request) }?;
        let outcome = request.ticket.wait();
        request.is_active = false;
        outcome
    })
}

/// Frees a request. If it is not known to be over, this first waits and returns the outcome.
/// Null does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sidestep_request_free(
    request: *mut sidestep_request_t,
) -> sidestep_status_t {
    report(|| {
        // SAFETY: the caller's promise.
        let active = unsafe { from_handle(request) }.filter(|request| request.is_active);
        active.map_or(Ok(()), |mut request| request.ticket.see_out())
    })
}

unsafe fn describe(rank: &mut TeamState, args: *const sidestep_alltoall_args_t) -> Result<()> {
    // SAFETY: the caller's promise.
    if unsafe { rank.read(args) }?.flags & SIDESTEP_CUDA != 0 {
        return invalid(
            "a request is for host memory; with SIDESTEP_CUDA, sidestep_alltoall() only enqueues",
        );
    }
    Ok(())
}
