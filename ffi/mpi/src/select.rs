//! Asks the library who serves a communicator, and each call on it.

use sidestep::raw::{self, Awareness, CollArgs, Form, Reason, Vote};
use sidestep::{Context, Error, Team};

use crate::bootstrap::HostComm;

pub(crate) struct Candidate {
    pub(crate) world_rank: usize,
    pub(crate) bad_setting: Option<String>,
    pub(crate) has_cuda: bool,
    pub(crate) has_other_gpu_runtime: bool,
    pub(crate) host_is_cuda_aware: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Selection {
    Sidestep,
    Host,
    Rejoin,
}

/// Across nodes a CUDA-aware host may have GPUDirect, so under `auto` it keeps the communicator.
pub(crate) fn join(
    context: &Context,
    comm: &mut HostComm,
    facts: Candidate,
) -> Result<(Team, Awareness), Error> {
    let is_auto = context.settings().transports().is_auto();
    let vote = match facts.bad_setting {
        _ if context.settings().disable() => Vote::Decline(Reason::Disabled),
        Some(error) => Vote::Fail(error),
        None if is_auto && facts.has_other_gpu_runtime => Vote::Decline(Reason::GpuRuntime),
        None => Vote::Join,
    };
    let team = raw::join(context, comm, facts.world_rank, vote)?;
    let ours = [facts.has_cuda, is_auto && facts.host_is_cuda_aware, raw::has_network(&team)];
    match comm.max(ours.map(i64::from)).map_err(|it| Error::Bootstrap(it.to_string()))? {
        [_, 1, 1] => {
            raw::step_aside(context);
            Err(Error::Declined(Reason::GpuRuntime))
        }
        [1, ..] => Ok((team, Awareness::Shared)),
        _ => Ok((team, Awareness::Alone)),
    }
}

#[inline(always)]
pub(crate) fn must_rejoin(team: &mut Team, awareness: Awareness, args: &CollArgs) -> bool {
    let form = if awareness == Awareness::Alone { args.form() } else { Form::Listed };
    raw::must_rejoin(team, form, || args.pair(0).0.len())
}

/// Where the ranks expect CUDA memory, the host's times on host memory say nothing.
#[inline(always)]
pub(crate) fn select(team: &mut Team, awareness: Awareness, args: &CollArgs) -> Selection {
    if must_rejoin(team, awareness, args) {
        return Selection::Rejoin;
    } else if args.form() == Form::Even && awareness == Awareness::Alone {
        let (send, recv) = args.pair(0);
        if send.len() == recv.len() && raw::leaves_to_host(team, send.len()) {
            return Selection::Host;
        }
    }
    Selection::Sidestep
}
