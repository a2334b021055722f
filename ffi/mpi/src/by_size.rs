//! A plain alltoall that `SIDESTEP_BY_SIZE` leaves to the host MPI.
//!
//! Only this rank knows where its blocks are, so it goes there with its peers wherever they are.

use std::ffi::c_int;
use std::time::Instant;

use sidestep::Team;
use sidestep::raw::util::QuietFloats;
use sidestep::raw::{self, Block, Stores};

use crate::bootstrap::HostComm;
use crate::call::Call;
use crate::communicator::{Workspace, idle};
use crate::cuda;
use crate::error::{Fallback, HostError, Unserved};
use crate::host::pmpi;
use crate::job::Job;

/// Gives the reason to pass the call on or makes it there on a copy: the host may be unable to
/// read GPU blocks, and would refuse or garble aliased ones. Without a copy, it gets what it
/// would have got without Sidestep.
///
/// # Safety
/// The workspace holds the plan of `call`, which is in progress, with blocks of `len` bytes.
#[inline(never)]
pub(crate) unsafe fn leave_to_host(
    job: &Job,
    (ranks, team): (&HostComm, &mut Team),
    call: &Call,
    Workspace { plan, host_buffers, .. }: &mut Workspace,
    len: usize,
) -> Result<(), Unserved> {
    let _quiet = QuietFloats::enter();
    // SAFETY: the caller's promise.
    let is_on_gpu =
        !host_buffers.cover(job, call.buffers()) && unsafe { cuda::has_gpu_block(job, plan) };
    // The host has other algorithms in place, so a copy must be spelt as the peers spell it.
    let says_in_place = call.says_in_place(job);
    let needs_copy =
        if is_on_gpu { !cuda::host_reaches_gpu(job) } else { plan.is_aliased(job, call) };
    let mut packed = Vec::<u8>::new();
    if !needs_copy
        || plan.is_opaque()
        || len > c_int::MAX as usize
        || packed.try_reserve_exact(2 * ranks.size * len).is_err()
    {
        return Err(Fallback::BySize.into());
    }
    let start = Instant::now();
    job.recorder().pass(Fallback::BySize.name());
    let mut outcome = Ok(());
    // SAFETY: the caller's promise, and `exchange` is given blocks in host memory.
    unsafe {
        let args = plan.args();
        let mut exchange = |on_host: raw::CollArgs<'_>| {
            outcome = exchange_packed(
                ranks,
                &|peer| on_host.pair(peer),
                (packed.as_mut_ptr(), len),
                says_in_place,
            );
        };
        if is_on_gpu {
            raw::with_host_blocks(team, args, &mut || idle(job), exchange)?;
        } else {
            exchange(args);
        }
    }
    job.recorder().add_passed_time(start.elapsed());
    Ok(outcome?)
}

/// # Safety
/// The blocks are valid, in host memory, and `len` bytes long. `received` has room for two for each
/// rank.
unsafe fn exchange_packed(
    &HostComm { host, comm, size, .. }: &HostComm,
    blocks: &dyn Fn(usize) -> (Block, Block),
    (received, len): (*mut u8, usize),
    is_in_place: bool,
) -> Result<(), HostError> {
    let count = len as c_int;
    // SAFETY: each half of the room takes a block for each rank.
    unsafe {
        let sent = if is_in_place { received } else { received.add(size * len) };
        (0..size)
            .for_each(|peer| blocks(peer).0.pack(0..len, sent.add(peer * len), Stores::Cached));
        let from = if is_in_place { host.family.in_place() as *mut u8 } else { sent };
        // MPI_PACKED matches whichever datatype the peers name.
        let bytes = host.handles.packed;
        pmpi!(host, alltoall(from, count, bytes, received, count, bytes, comm))?;
        for peer in 0..size {
            blocks(peer).1.unpack(0..len, received.add(peer * len), Stores::Cached);
        }
    }
    Ok(())
}
