//! The host MPI's alltoall, by its `PMPI_` name so that no preloaded library stands in for it.

use std::ffi::c_int;
use std::ops::Range;

use mpi::ffi::{self, RSMPI_COMM_WORLD, RSMPI_UINT8_T};

use crate::failure::Failure;
use crate::pattern::{Pattern, Shape};

/// The arguments of a call, made ahead so that making them is not timed.
pub(crate) struct HostCall<'a> {
    shape: &'a Shape,
    send: Blocks,
    receive: Blocks,
}

struct Blocks {
    counts: Vec<c_int>,
    displacements: Vec<c_int>,
}

impl Blocks {
    fn new(blocks: &[Range<usize>], pattern: Pattern) -> Self {
        let int = |bytes: usize| bytes.try_into().expect("the largest shape's counts were checked");
        let placed = if pattern == Pattern::Alltoall { &[] } else { blocks };
        Self {
            counts: blocks.iter().map(|block| int(block.len())).collect(),
            displacements: placed.iter().map(|block| int(block.start)).collect(),
        }
    }
}

impl<'a> HostCall<'a> {
    /// `shape` must have one block for each rank of the world.
    pub(crate) fn new(shape: &'a Shape) -> Self {
        let blocks = |blocks| Blocks::new(blocks, shape.pattern);
        Self { shape, send: blocks(&shape.send), receive: blocks(&shape.receive) }
    }

    pub(crate) fn call(&self, send: &[u8], receive: &mut [u8]) -> Result<(), Failure> {
        assert!(
            send.len() == self.shape.send_bytes() && receive.len() == self.shape.receive_bytes()
        );
        let (send, receive) = (send.as_ptr().cast(), receive.as_mut_ptr().cast());
        // SAFETY: MPI is running, there is a block for each rank, and the buffers hold them all.
        let code = unsafe {
            let (byte, world) = (RSMPI_UINT8_T, RSMPI_COMM_WORLD);
            if self.shape.pattern == Pattern::Alltoall {
                let count = self.send.counts[0];
                ffi::PMPI_Alltoall(send, count, byte, receive, count, byte, world)
            } else {
                ffi::PMPI_Alltoallv(
                    send,
                    self.send.counts.as_ptr(),
                    self.send.displacements.as_ptr(),
                    byte,
                    receive,
                    self.receive.counts.as_ptr(),
                    self.receive.displacements.as_ptr(),
                    byte,
                    world,
                )
            }
        };
        if code == ffi::MPI_SUCCESS as c_int { Ok(()) } else { Err(Failure::Host(code)) }
    }
}
