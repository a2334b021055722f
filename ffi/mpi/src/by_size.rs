//! A plain alltoall that `SIDESTEP_BY_SIZE` leaves to the host MPI.
//!
//! Only this rank knows where its blocks are, so it goes there with its peers wherever they are.

use std::ffi::c_int;
use std::time::Instant;

use sidestep::Team;
use sidestep::raw::util::QuietFloats;
use sidestep::raw::{self, CollArgs, Stores};

use crate::args::Args;
use crate::bootstrap::HostComm;
use crate::call::Side;
use crate::error::{Fallback, Unserved};
use crate::host::pmpi;
use crate::job::Job;

/// Gives the reason to pass the call on, or makes it there on a copy: the host may be unable to
/// read GPU blocks, and would refuse or garble aliased ones. Without a copy, it gets what it
/// would have got without Sidestep.
#[inline(never)]
pub(crate) fn leave_to_host(
    job: &Job,
    (comm, team): (HostComm, &mut Team),
    args: &Args,
) -> Result<(), Unserved> {
    let (_quiet, host, is_on_gpu) = (QuietFloats::enter(), job.host, args.has_gpu_block());
    let needs_copy =
        if is_on_gpu { !job.gpu.loaded().is_reached_by(host) } else { args.is_aliased() };
    // SAFETY: opaque blocks are passed on, and every send block is packed before any is received.
    let coll = unsafe { args.coll() };
    let (len, mut packed) = (coll.pair(0).0.len(), Vec::<u8>::new());
    if !needs_copy
        || args.is_opaque
        || args.blocks(Side::Send).chain(args.blocks(Side::Recv)).any(|it| it.len() != len)
        || len > c_int::MAX as usize
        || packed.try_reserve_exact(2 * comm.size * len).is_err()
    {
        return Err(Fallback::BySize.into());
    }
    let (start, mut outcome) = (Instant::now(), Ok(()));
    job.recorder().pass(Fallback::BySize.name());
    // The host has other algorithms in place, so a copy must be spelt as the peers spell it.
    let (to, is_in_place) = (packed.as_mut_ptr(), args.call().says_in_place(host.family));
    let sent = if is_in_place { to } else { to.wrapping_add(comm.size * len) };
    let from = if is_in_place { host.family.in_place() as *mut u8 } else { sent };
    // MPI_PACKED matches whichever datatype the peers name.
    let (count, bytes) = (len as c_int, host.handles.packed);
    // SAFETY: it is given blocks in host memory. All have `len` bytes, and each half of `packed` has
    // room for one from each rank.
    let mut exchange = |on_host: CollArgs<'_>| unsafe {
        for peer in 0..comm.size {
            on_host.pair(peer).0.pack(0..len, sent.add(peer * len), Stores::Cached);
        }
        outcome = pmpi!(host, alltoall(from, count, bytes, to, count, bytes, comm.handle()));
        for peer in (0..comm.size).filter(|_| outcome.is_ok()) {
            on_host.pair(peer).1.unpack(0..len, to.add(peer * len), Stores::Cached);
        }
    };
    if is_on_gpu {
        // SAFETY: the host's alltoall blocks.
        unsafe { raw::with_host_blocks(team, coll, &mut || job.idle(), exchange) }?;
    } else {
        exchange(coll);
    }
    job.recorder().add_passed_time(start.elapsed());
    Ok(outcome?)
}
