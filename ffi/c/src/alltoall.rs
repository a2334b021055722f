//! The arguments of an alltoall, and its blocking and stream forms.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use sidestep::Result;
use sidestep::gpu::{Device, DeviceSlice, Stream};
use sidestep::raw::{self, Placement};

use crate::blocks::hull;
use crate::pointers::{self, Growable, borrow, check_flags, natural};
use crate::status::{invalid, report_call, sidestep_status_t};
use crate::team::sidestep_team_t;
use crate::team_lock::TeamState;

/// A flag of an alltoall: each block of `recv` is sent, and replaced by the one received.
pub const SIDESTEP_IN_PLACE: u32 = 1;
/// A flag of an alltoall: the buffers are CUDA memory, and the call is enqueued on `stream`.
pub const SIDESTEP_CUDA: u32 = 2;

/// An alltoall, or with counts an alltoallv. Block p of `send` goes to rank p, and block p of `recv`
/// comes from it. No received block may overlap any other block.
///
/// The arrays are in host memory, have an entry for each rank, and are read before the function
/// that is given them returns.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct sidestep_alltoall_args_t {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// May be null in place, or if nothing is sent.
    pub send: *const c_void,
    /// May be null if nothing is received.
    pub recv: *mut c_void,
    /// The bytes in an element, which is the unit of every count and offset. At least 1.
    pub element_size: usize,
    /// The elements in every block. Leave it 0 if counts are given.
    pub count: usize,
    /// The elements in each block of `send`. May be null in place.
    pub send_counts: *const usize,
    /// Where each block of `send` starts. If null, the blocks follow each other in rank order.
    pub send_offsets: *const usize,
    /// The elements in each block of `recv`. Each must be as many bytes as that rank sends.
    pub recv_counts: *const usize,
    /// Where each block of `recv` starts. If null, the blocks follow each other in rank order.
    pub recv_offsets: *const usize,
    /// SIDESTEP_IN_PLACE, SIDESTEP_CUDA, both or 0.
    pub flags: u32,
    /// With SIDESTEP_CUDA: the GPU, as cudaGetDevice() numbers it. A rank uses one in each team.
    pub device: c_int,
    /// With SIDESTEP_CUDA: a cudaStream_t or CUstream. Null is the legacy default stream.
    pub stream: *mut c_void,
}

// SAFETY: numbers and pointers, without gaps.
unsafe impl Growable for sidestep_alltoall_args_t {
    const FIRST_SIZE: usize = 88;
}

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
    // SAFETY: the caller's promise, and the blocks have been checked against each other.
    report_call(|| unsafe {
        with_team(team, |rank| {
            let args = rank.read(args)?;
            if args.flags & SIDESTEP_CUDA != 0 {
                let _quiet = raw::util::QuietFloats::enter();
                return rank.enqueue(&args);
            }
            let TeamState { team, blocks, .. } = rank;
            raw::exchange(team, blocks.args(), raw::help_all_teams)
        })
    })
}

/// Runs a step of a collective call. If that fails, so does the team.
#[inline(always)]
pub(crate) unsafe fn with_team(
    team: *const sidestep_team_t,
    step: impl FnOnce(&mut TeamState) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let lock = &unsafe { borrow("team", team) }?.lock;
    lock.with(|rank| step(rank).map_err(|error| raw::refuse(&mut rank.team, error)))
}

impl TeamState {
    /// Checks the arguments, and leaves their blocks in `self.blocks`.
    #[inline]
    pub(crate) unsafe fn read(
        &mut self,
        args: *const sidestep_alltoall_args_t,
    ) -> Result<sidestep_alltoall_args_t> {
        // SAFETY: the caller's promise.
        let args = unsafe { pointers::read("args", args) }?;
        check_flags(args.flags, SIDESTEP_IN_PLACE | SIDESTEP_CUDA)?;
        if args.flags & SIDESTEP_CUDA == 0 && (args.device != 0 || !args.stream.is_null()) {
            return invalid("`device` and `stream` need the flag SIDESTEP_CUDA");
        }
        // SAFETY: the caller's promise.
        unsafe { self.blocks.read(&args, self.team.size()) }?;
        Ok(args)
    }

    #[inline(never)]
    unsafe fn enqueue(&mut self, args: &sidestep_alltoall_args_t) -> Result<()> {
        let Self { team, blocks, device } = self;
        let ordinal = natural("device", args.device)?;
        let device = match device {
            Some(known) if known.ordinal() == ordinal => known,
            other => other.insert(Device::open(ordinal)?),
        };
        // SAFETY: the caller's promise.
        let (stream, send, recv) = unsafe {
            let stream = Stream::borrow_raw(device, args.stream)?;
            (stream, slice_around(&mut blocks.send), slice_around(&mut blocks.recv))
        };
        match blocks.placement() {
            Placement::InPlace => team.alltoallv_in_place_on(&stream, recv, &blocks.recv),
            Placement::Separate => {
                team.alltoallv_on(&stream, send, &blocks.send, recv, &blocks.recv)
            }
        }
    }
}

/// Also turns the blocks' addresses into places in that slice.
///
/// # Safety
/// The blocks are GPU memory that outlasts the work on them.
unsafe fn slice_around<'a>(blocks: &mut [Range<usize>]) -> DeviceSlice<'a> {
    let all = hull(blocks);
    for block in blocks.iter_mut().filter(|block| block.start < block.end) {
        *block = block.start - all.start..block.end - all.start;
    }
    // SAFETY: the caller's promise, and only the blocks are used.
    unsafe { DeviceSlice::from_raw(all.start as u64, all.len()) }
}
