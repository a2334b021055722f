//! Host memory that stands in for the blocks that Sidestep must not use where they are.
//!
//! Those are in the memory of a GPU that it does not serve, or have a datatype that it cannot decode,
//! or are to be sent from where others are received.

use std::ffi::c_int;
use std::sync::Mutex;

use sidestep::raw::Stores;

use crate::args::{Args, Piece};
use crate::datatype::Datatype;
use crate::error::{Failure, HostError, Unserved};
use crate::gpu::Loaded;
use crate::host::abi::{Family, Handle, Status};
use crate::host::pmpi;
use crate::job::Job;
use crate::{cuda, lock};

/// The stand-ins of one call. Each is the spare capacity of a vector.
#[derive(Default)]
pub(crate) struct Staging {
    sent: Vec<Vec<u8>>,
    received: Vec<(Piece, Vec<u8>)>,
}

#[derive(Clone, Copy)]
enum Direction {
    Pack,
    Unpack,
}

impl Staging {
    /// Fetches what is to be sent, and points `plan` at the stand-ins.
    ///
    /// # Safety
    /// The plan is that of the call in progress.
    pub(crate) unsafe fn begin(job: &Job, plan: &mut Args, gpus: Loaded) -> Result<Self, Unserved> {
        let mut staging = Self::default();
        if !gpus.other && plan.is_direct() {
            return Ok(staging);
        }
        // What a shorter block leaves untouched goes back as it came.
        let keeps_contents = plan.is_in_place() || !plan.is_plain();
        let overlapped = plan.overlapped().to_vec();
        let (sends, receives) = plan.pieces_mut();
        // SAFETY: the plan keeps its datatypes alive, and each stand-in has room for its piece.
        unsafe {
            let is_dense = sends.iter().chain(&*receives).all(|piece| piece.is_dense());
            let needs_it = |piece: &Piece| {
                piece.datatype().is_some_and(|it| it.is_opaque) || gpus.other && piece.is_on_gpu()
            };
            for (peer, piece) in sends.iter_mut().enumerate() {
                let is_needed = needs_it(piece);
                if is_needed || overlapped.binary_search(&peer).is_ok() {
                    match replace(job, piece, true) {
                        Ok((_, bytes)) => staging.sent.push(bytes),
                        // Strided blocks may only interleave, which is legal and must not fail.
                        Err(_) if !is_needed && !is_dense => {}
                        Err(stop) => return Err(stop),
                    }
                }
            }
            for piece in receives.iter_mut().filter(|piece| needs_it(piece)) {
                staging.received.push(replace(job, piece, keeps_contents)?);
            }
        }
        Ok(staging)
    }

    /// Delivers what was received.
    ///
    /// # Safety
    /// The exchange has succeeded.
    pub(crate) unsafe fn finish(mut self, job: &Job) -> Result<(), Unserved> {
        self.received.iter_mut().try_for_each(|(piece, bytes)| {
            // SAFETY: the exchange has filled the stand-in.
            unsafe { copy(job, piece, bytes.as_mut_ptr(), Direction::Unpack) }
        })
    }
}

/// Gives the original piece, and its stand-in.
unsafe fn replace(
    job: &Job,
    piece: &mut Piece,
    is_read: bool,
) -> Result<(Piece, Vec<u8>), Unserved> {
    // SAFETY: the caller's plan keeps its datatypes alive, and the stand-in is as long as the piece.
    unsafe {
        let (size, mut bytes) = (piece.block().len(), Vec::new());
        bytes.try_reserve_exact(size).or(Err(Failure::StagingMemory { size }))?;
        let is_on_gpu = is_on_gpu(job, piece);
        if is_on_gpu && !cuda::host_reaches_gpu(job) {
            return Err(Failure::GpuBlock.into());
        } else if !is_on_gpu && piece.datatype().is_some_and(|it| !it.is_opaque) {
            piece.block().pack(0..size, bytes.as_mut_ptr(), Stores::Cached);
        } else if is_read {
            copy(job, piece, bytes.as_mut_ptr(), Direction::Pack)?;
        }
        let stand_in = Piece { base: bytes.as_mut_ptr() as usize, count: size, datatype: None };
        Ok((std::mem::replace(piece, stand_in), bytes))
    }
}

unsafe fn is_on_gpu(job: &Job, piece: &Piece) -> bool {
    // SAFETY: the caller's plan keeps its datatypes alive.
    job.gpu.loaded() != Loaded::default() && unsafe { piece.is_on_gpu() }
}

/// Has the host MPI pack or unpack.
unsafe fn copy(
    job: &Job,
    piece: &Piece,
    packed: *mut u8,
    direction: Direction,
) -> Result<(), Unserved> {
    // SAFETY: the caller's plan keeps its datatypes alive.
    let Some(Datatype { handle, element, .. }) = (unsafe { piece.datatype() }) else {
        return Ok(());
    };
    let (host, comm, size) = (job.host, job.private, element.size());
    let per_step = c_int::MAX as usize / size;
    if per_step == 0 {
        return Err(Failure::StagedElement { size }.into());
    }
    // SAFETY: both sides of each step describe the same part of the piece.
    unsafe {
        // MPICH 4.0's `MPI_Pack` refuses `MPI_BOTTOM`, and cuts some derived types short.
        let by_message = host.family == Family::Mpich || is_on_gpu(job, piece);
        for first in (0..piece.count).step_by(per_step) {
            let start =
                piece.base.wrapping_add_signed(element.extent().wrapping_mul(first as isize));
            let (start, count) = (start as *mut u8, per_step.min(piece.count - first) as c_int);
            let (bytes, len) = (packed.wrapping_add(first * size), count * size as c_int);
            let (original, stand_in) = ((start, count, *handle), (bytes, len, host.handles.packed));
            match (direction, by_message) {
                (Direction::Pack, false) => {
                    pmpi!(host, pack(start, count, *handle, bytes, len, &mut 0, comm))
                }
                (Direction::Unpack, false) => {
                    pmpi!(host, unpack(bytes, len, &mut 0, start, count, *handle, comm))
                }
                (Direction::Pack, true) => send_to_self(job, original, stand_in),
                (Direction::Unpack, true) => send_to_self(job, stand_in, original),
            }?;
        }
    }
    Ok(())
}

type Message = (*mut u8, c_int, Handle);

/// The one way to copy that every GPU-aware MPI supports.
unsafe fn send_to_self(job: &Job, from: Message, to: Message) -> Result<(), HostError> {
    // Keeps threads' messages apart. Tag 0 belongs to `Progress`.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (_turn, tag, status) = (lock(&ONE_AT_A_TIME), 1, &mut Status::default());
    let comm = job.private;
    // SAFETY: the caller's two messages are valid, and equally long.
    unsafe {
        pmpi!(
            job.host,
            sendrecv(from.0, from.1, from.2, 0, tag, to.0, to.1, to.2, 0, tag, comm, status)
        )
    }
}
