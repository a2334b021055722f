//! What Sidestep's own front ends build on. None of it is stable.

use std::ptr::NonNull;

pub use sidestep_telemetry::{finish as finish_telemetry, flush as flush_telemetry};
use sidestep_transport::Kind;
pub use sidestep_util as util;

pub use super::gpu::{Awareness, exchange_any_memory, with_host_blocks};
pub use crate::args::Reason;
pub use crate::args::{Block, Blocks, CollArgs, Element, Form, Layout, Placement, Spans, Stores};
pub use crate::device::Memory;
pub use crate::engine::{Persistent, Ticket, help_all_teams};
pub use crate::memory::Registered;
pub use crate::settings::{
    Choice, Environment, Origin, Rule, Setting, SettingsFile, Shape, UnknownVariable,
};
use crate::setup::{self, Fallback};
pub use crate::setup::{Bootstrap, Vote, missing_transports};
use crate::{Context, Result, Team};

/// A rank's report: keeping it, and its format.
pub mod report {
    pub use crate::observe::{
        Awaited, Communicator, FORMAT, Identity, Peer, Place, Places, Recorder, Report, Size,
        State, Waiting, await_joiners,
    };

    /// The books of `context`.
    pub fn recorder(context: &crate::Context) -> &Recorder {
        context.recorder()
    }

    /// Gives the team the name that reports and messages use.
    pub fn name(team: &mut crate::Team, name: &str) {
        team.engine.own().set_name(name);
    }
}

/// The production engine on a simulated network.
pub mod sim {
    pub use crate::sim::{
        Aftermath, Cost, Measurement, Scenario, Sweep, Violation, automatic_choice, measure,
    };
}

/// Opens shared memory ahead of the first team, which reports any failure. It involves no peer.
pub fn prepare(context: &Context) {
    let has_room = || sidestep_transport::shm::check_room(1, true).is_ok();
    if context.settings().transports().allows(Kind::Shm) && has_room() {
        let _ = context.interface(Kind::Shm);
    }
}

/// Forms a team under a host MPI. Collective: every rank gets the same kind of outcome.
///
/// # Errors
/// [`Error::Declined`](crate::Error::Declined) means that every rank leaves its calls to the host.
pub fn join(
    context: &Context,
    bootstrap: &mut dyn Bootstrap,
    world_rank: usize,
    vote: Vote,
) -> Result<Team> {
    setup::join(context, bootstrap, world_rank, vote, Fallback::HostMpi).map(Team::new)
}

/// For ranks that leave a communicator's calls to the host MPI: from now on the context keeps
/// nothing while it has no team.
pub fn step_aside(context: &Context) {
    let _sheds_at_its_end = context.forming();
    context.step_aside(None);
}

/// Forms a team that has no host MPI to fall back on. Collective.
///
/// # Errors
/// If shared settings differ, some pair of ranks cannot connect, or the bootstrap fails.
pub fn join_without_host(context: &Context, bootstrap: &mut dyn Bootstrap) -> Result<Team> {
    let rank = bootstrap.rank();
    setup::join(context, bootstrap, rank, Vote::Join, Fallback::None).map(Team::new)
}

/// One blocking call on host memory. `idle` is called now and then after a short spin.
#[inline(always)]
pub fn exchange(team: &mut Team, args: CollArgs<'_>, mut idle: impl FnMut()) -> Result<()> {
    team.engine.own().run(args, &mut idle)
}

/// Whether the settings leave a plain alltoall of such blocks to the host MPI. If so, the caller
/// must make it there: the team counts it as made, and peers that have chosen otherwise will fail.
#[inline(always)]
pub fn leaves_to_host(team: &mut Team, block_len: usize) -> bool {
    team.engine.own().leaves_to_host(block_len)
}

/// Whether peers may have left the plain alltoall that has just failed to the host MPI.
pub fn may_be_split(team: &Team) -> bool {
    team.engine.peek(|engine| engine.may_be_split())
}

/// Whether the ranks must [`join`] again before such a call, as it needs links that the team lacks.
/// The new team connects them all, so that a failure still leaves the calls to the host MPI.
#[inline(always)]
pub fn must_rejoin(team: &mut Team, form: Form, block_len: impl Fn() -> usize) -> bool {
    let engine = team.engine.own();
    let must_rejoin = engine.must_rejoin(form, block_len);
    if must_rejoin {
        engine.context().needs_all_links().store(true, std::sync::atomic::Ordering::Relaxed);
    }
    must_rejoin
}

/// The team's ranks and nodes.
pub fn shape(team: &Team) -> (usize, usize) {
    (team.size(), team.engine.peek(|engine| engine.nodes().count()))
}

/// Starts a call on host memory, or queues it behind those in flight.
#[inline]
pub fn start(team: &mut Team, args: CollArgs<'_>) -> Ticket {
    team.engine.start(args, &[], team.drive_host)
}

/// Keeps `args` for many calls. The team's networks register their memory once.
///
/// # Safety
/// The blocks must stay mapped until the result is dropped, and no other team may start it.
pub unsafe fn persist(team: &Team, args: CollArgs<'_>) -> Persistent {
    // SAFETY: both functions have one contract.
    unsafe { team.engine.persist(args) }
}

/// Like [`start`].
#[inline]
pub fn start_persistent(team: &mut Team, call: &Persistent) -> Ticket {
    team.engine.start_persistent(call, team.drive_host)
}

/// Fails the team instead of making a call, so that its peers get an error and do not wait.
/// Returns the error that the team now has.
pub fn refuse(team: &mut Team, error: crate::Error) -> crate::Error {
    team.engine.refuse(error)
}

/// Whether this rank reaches some peer over a network.
pub fn has_network(team: &Team) -> bool {
    team.engine.has_network()
}

/// Zeroed, page-aligned memory that peers reach directly.
pub fn allocate(context: &Context, len: usize) -> Result<NonNull<u8>> {
    Ok(context.allocate(len)?)
}

/// Frees what [`allocate`] gave, and says whether `start` was that.
///
/// # Safety
/// Nothing may use the allocation any more.
pub unsafe fn release(context: &Context, start: *mut u8) -> bool {
    // SAFETY: the caller's promise.
    unsafe { context.release(start) }
}

/// Closes the transports, unless a team is still alive. Allocations stay valid.
pub fn close(context: &Context) {
    context.close();
}

/// Opens each transport, and describes it or says why there is none.
pub fn probe(context: &Context) -> Vec<(Kind, sidestep_transport::Result<String>)> {
    let describe = |kind| Ok(context.interface(kind)?.with(|transport| transport.describe()));
    Kind::ALL.map(|kind| (kind, describe(kind))).into()
}
