//! Green-context partitions of a GPU, and their streams.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use sidestep::gpu::{Device, Granularity, Partition, Role, Share, ShareOptions};

use crate::pointers::{self, Growable, check_flags, cleared, into_handle, natural, required};
use crate::status::{destroy, invalid, report, sidestep_status_t};

/// A flag of a partition: hand out SMs in the finest steps, which rules out large clusters.
pub const SIDESTEP_PARTITION_FINE: u32 = 1;
/// A flag of a partition: without green contexts, fail instead of using ordinary streams.
pub const SIDESTEP_PARTITION_STRICT: u32 = 2;

/// A partition's stream for the program's own kernels.
pub const SIDESTEP_STREAM_COMPUTE: c_int = 0;
/// A partition's stream for incoming data.
pub const SIDESTEP_STREAM_RECV: c_int = 1;
/// A partition's stream for outgoing data, and collectives.
pub const SIDESTEP_STREAM_SEND: c_int = 2;
/// A partition's stream for data-parallel traffic, such as gradients.
pub const SIDESTEP_STREAM_DP: c_int = 3;

/// Some of a GPU's streaming multiprocessors (SMs), with four streams that share them.
pub struct sidestep_partition_t(Partition);

/// For sidestep_partition_create().
#[repr(C)]
#[derive(Clone, Copy)]
pub struct sidestep_partition_params_t {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// The GPU, as cudaGetDevice() numbers it.
    pub device: c_int,
    /// The SMs for communication. It is rounded up to the driver's step.
    pub sm_count: c_int,
    /// Into how many equal shares the GPU is cut first. 0 means 1.
    pub shares: c_int,
    /// Which of them to partition, from 0.
    pub share_index: c_int,
    /// The CUDA priority of every stream. Lower is more urgent.
    pub priority: c_int,
    /// SIDESTEP_PARTITION_FINE, SIDESTEP_PARTITION_STRICT, both or 0.
    pub flags: u32,
}

// SAFETY: numbers, without gaps.
unsafe impl Growable for sidestep_partition_params_t {
    const FIRST_SIZE: usize = 32;
}

/// Cuts a GPU into a partition for communication and, unless `compute` is null, one of the other
/// SMs. Not collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sidestep_partition_create(
    params: *const sidestep_partition_params_t,
    communication: Option<&mut MaybeUninit<*mut sidestep_partition_t>>,
    compute: Option<&mut MaybeUninit<*mut sidestep_partition_t>>,
) -> sidestep_status_t {
    report(|| {
        let compute = cleared("compute", compute).ok();
        let communication = cleared("communication", communication)?;
        // SAFETY: it is null, or points to such a struct.
        let params = unsafe { pointers::read("params", params) }?;
        check_flags(params.flags, SIDESTEP_PARTITION_FINE | SIDESTEP_PARTITION_STRICT)?;
        let is_fine = params.flags & SIDESTEP_PARTITION_FINE != 0;
        let options = ShareOptions {
            shares: natural("shares", params.shares)?.max(1),
            index: natural("share_index", params.share_index)?,
            granularity: if is_fine { Granularity::Fine } else { Granularity::Clusters },
            priority: params.priority,
            strict: params.flags & SIDESTEP_PARTITION_STRICT != 0,
        };
        let sms = natural("sm_count", params.sm_count)? as u32;
        let share = Share::new(&Device::open(natural("device", params.device)?)?, options)?;
        let front = share.communication(sms)?;
        if let Some(compute) = compute {
            *compute = into_handle(sidestep_partition_t(share.compute(sms)?));
        }
        *communication = into_handle(sidestep_partition_t(front));
        Ok(())
    })
}

/// Waits for the work in its streams, and destroys them. Null does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn sidestep_partition_destroy(
    partition: Option<Box<sidestep_partition_t>>,
) -> sidestep_status_t {
    destroy(partition)
}

/// The SMs that the driver granted, or all of the GPU's if the streams are ordinary ones.
#[unsafe(no_mangle)]
pub extern "C" fn sidestep_partition_sm_count(
    partition: Option<&sidestep_partition_t>,
    sm_count: Option<&mut MaybeUninit<c_int>>,
) -> sidestep_status_t {
    report(|| {
        let granted = required("partition", partition)?.0.sm_count();
        required("sm_count", sm_count)?.write(granted as c_int);
        Ok(())
    })
}

/// The cudaStream_t, or CUstream, for one of the SIDESTEP_STREAM_ roles. The partition owns it.
#[unsafe(no_mangle)]
pub extern "C" fn sidestep_partition_stream(
    partition: Option<&sidestep_partition_t>,
    role: c_int,
    stream: Option<&mut MaybeUninit<*mut c_void>>,
) -> sidestep_status_t {
    report(|| {
        let stream = cleared("stream", stream)?;
        let role = match role {
            SIDESTEP_STREAM_COMPUTE => Role::Compute,
            SIDESTEP_STREAM_RECV => Role::Recv,
            SIDESTEP_STREAM_SEND => Role::Send,
            SIDESTEP_STREAM_DP => Role::Dp,
            _ => return invalid(format!("`role` is {role}, not one of SIDESTEP_STREAM_")),
        };
        *stream = required("partition", partition)?.0.stream(role).as_raw();
        Ok(())
    })
}
