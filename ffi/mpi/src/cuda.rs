//! Calls in which a block may be in CUDA memory.

use std::ffi::c_int;

use sidestep::raw::util::QuietFloats;
use sidestep::raw::{self, Awareness, Memory, Reason};
use sidestep::{Error, Team};

use crate::args::Args;
use crate::bootstrap::HostComm;
use crate::error::Unserved;
use crate::gpu::Loaded;
use crate::host::Host;
use crate::job::Job;
use crate::loader;
use crate::staging::Staging;

/// Cray MPICH, MVAPICH 2, MVAPICH 3 and Intel MPI take GPU buffers when these are set.
const GPU_SWITCHES: [&str; 4] =
    ["MPICH_GPU_SUPPORT_ENABLED", "MV2_USE_CUDA", "MVP_ENABLE_GPU", "I_MPI_OFFLOAD"];

/// Settles how a new team treats CUDA memory. Collective.
///
/// Across nodes a CUDA-aware host may have GPUDirect, so under `auto` it keeps the communicator.
pub(crate) fn agree(job: &Job, ranks: &HostComm, team: &Team) -> Result<Awareness, Error> {
    let has_cuda = job.gpu.loaded().cuda;
    let host_is_better =
        has_cuda && job.context.settings().transports().is_auto() && is_cuda_aware(job.host);
    match ranks.any([has_cuda, host_is_better, raw::has_network(team)])? {
        [_, true, true] => {
            raw::step_aside(&job.context);
            Err(Error::Declined(Reason::GpuRuntime))
        }
        [true, ..] => Ok(Awareness::Shared),
        [false, ..] => Ok(Awareness::Alone),
    }
}

/// Whether the host MPI can be given GPU blocks. Another runtime's need a host that can.
pub(crate) fn host_reaches_gpu(job: &Job) -> bool {
    job.gpu.loaded().other || is_cuda_aware(job.host)
}

/// # Safety
/// The plan is that of the call in progress.
pub(crate) unsafe fn has_gpu_block(job: &Job, plan: &mut Args) -> bool {
    if job.gpu.loaded() == Loaded::default() {
        return false;
    }
    let (sends, receives) = plan.pieces_mut();
    // SAFETY: the plan keeps its datatypes alive.
    sends.iter().chain(&*receives).any(|piece| unsafe { piece.is_on_gpu() })
}

fn is_cuda_aware(host: &Host) -> bool {
    let is_on =
        |name| std::env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0");
    let name = c"MPIX_Query_cuda_support";
    let query = loader::global(name).or_else(|| host.library.symbol(name));
    GPU_SWITCHES.into_iter().any(is_on)
        || query.is_some_and(|query| {
            // SAFETY: Open MPI and MPICH both declare it so.
            unsafe {
                std::mem::transmute::<usize, unsafe extern "C" fn() -> c_int>(query.get())() != 0
            }
        })
}

/// Serves a call whose blocks may be anywhere, and may need stand-ins.
///
/// # Safety
/// The plan is that of the call in progress.
#[inline(never)]
pub(crate) unsafe fn exchange(
    job: &Job,
    team: &mut Team,
    awareness: Awareness,
    plan: &mut Args,
    idle: &mut dyn FnMut(),
) -> Result<(), Unserved> {
    let _quiet = QuietFloats::enter();
    let loaded = job.gpu.loaded();
    let memory = if loaded.cuda { Memory::HostOrCuda } else { Memory::Host };
    // SAFETY: the caller's promise; `staging` owns what it puts in the plan.
    unsafe {
        let staging = Staging::begin(job, plan, loaded)?;
        raw::exchange_any_memory(team, (awareness, memory), plan.args(), idle)?;
        staging.finish(job)
    }
}
