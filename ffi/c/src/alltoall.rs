//! The blocking and stream forms of an alltoall.

use sidestep::Result;
use sidestep::gpu::{Device, Stream};
use sidestep::raw::{self, Awareness, Memory};

use crate::args::{SIDESTEP_CUDA, sidestep_alltoall_args_t};
use crate::pointers::{self, natural, required};
use crate::status::{invalid, report_call, sidestep_status_t};
use crate::team::sidestep_team_t;
use crate::team_lock::TeamState;

/// Makes an alltoall, after the team's requests in flight. Collective: every rank makes the same
/// calls in the same order, in any of the blocking, nonblocking and persistent forms.
///
/// On host memory it returns when the result is there. With SIDESTEP_CUDA, which every rank or none
/// must give, it waits for the peers to make the call, enqueues it on the stream, and returns.
///
/// Any error, a bad `args` too, fails the team for good, so that no peer waits for this rank.
/// No peer touches the buffers after that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sidestep_alltoall(
    team: *mut sidestep_team_t,
    args: *const sidestep_alltoall_args_t,
) -> sidestep_status_t {
    // SAFETY: the pointers and arrays are as the header says, and the program lends the buffers
    // until this returns, or on a stream until the work is done.
    report_call(|| unsafe {
        required("team", team.as_ref())?.lock.collective(|state| {
            let args = pointers::read("args", args)?;
            if args.flags & SIDESTEP_CUDA != 0 {
                return enqueue(state, args);
            }
            let (args, _) = state.reader.read(&args, state.team.size())?;
            raw::exchange(&mut state.team, args, raw::help_all_teams)
        })
    })
}

/// # Safety
/// As for [`Reader::read`](crate::args::Reader::read), and `stream` is null or one of the device's.
#[inline(never)]
unsafe fn enqueue(state: &mut TeamState, args: sidestep_alltoall_args_t) -> Result<()> {
    let (_quiet, TeamState { team, reader, device }) = (raw::util::QuietFloats::enter(), state);
    // SAFETY: the arrays have an entry for each of the team's ranks.
    let (coll, interleave) = unsafe { reader.read(&args, team.size()) }?;
    let ordinal = natural("device", args.device)?;
    let device = match device {
        Some(known) if known.ordinal() == ordinal => known,
        other => other.insert(Device::open(ordinal)?),
    };
    // SAFETY: the program's stream outlives its call.
    let stream = unsafe { Stream::borrow_raw(device, args.stream) }?;
    if interleave {
        return invalid("`send` and `recv` overlap; use an in-place call");
    }
    let memory = (Awareness::Shared, Memory::HostOrCuda);
    raw::exchange_any_memory(team, memory, coll.on(&stream), &mut raw::help_all_teams)
}
