//! The one pair of buffers that both sides use.

use std::collections::TryReserveError;
use std::error::Error;
use std::ops::DerefMut;

use sidestep::Team;
use sidestep_util::units::Bytes;

use crate::failure::Refusal;
use crate::pattern::Shape;

/// glibc maps a block this large by itself, whatever was freed before. So in every run a buffer has
/// its own pages and starts 16 bytes into the first, where copies can be far slower than at its start.
const ALWAYS_MAPPED: usize = 32 << 20;

#[derive(Clone, Copy, Debug, Hash, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Memory {
    /// Ordinary memory, as most programs have
    Malloc,
    /// Memory that peers reach directly, as from MPI_Alloc_mem with SIDESTEP_ALLOC_MEM=on
    Shared,
}

pub(crate) struct Buffers {
    send: Storage,
    receive: Storage,
}

type Storage = Box<dyn DerefMut<Target = [u8]>>;

impl Buffers {
    pub(crate) fn allocate(memory: Memory, team: &Team, largest: &Shape) -> Result<Self, Refusal> {
        let allocate = |length: usize| {
            allocate(memory, team, length)
                .map_err(|cause| Refusal::Allocation(Bytes(length as u64), cause))
        };
        Ok(Self {
            send: allocate(largest.send_bytes())?,
            receive: allocate(largest.receive_bytes())?,
        })
    }

    /// The send buffer and the receive buffer, cut to `shape`.
    pub(crate) fn cut(&mut self, shape: &Shape) -> (&mut [u8], &mut [u8]) {
        (&mut self.send[..shape.send_bytes()], &mut self.receive[..shape.receive_bytes()])
    }
}

fn allocate(memory: Memory, team: &Team, length: usize) -> Result<Storage, Box<dyn Error>> {
    Ok(match memory {
        Memory::Shared => Box::new(team.alloc::<u8>(length)?),
        Memory::Malloc => Box::new(malloc(length)?),
    })
}

fn malloc(length: usize) -> Result<Vec<u8>, TryReserveError> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length.max(ALWAYS_MAPPED))?;
    bytes.resize(length, 0);
    Ok(bytes)
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    #[test]
    fn ordinary_buffers_start_where_a_programs_large_ones_do() {
        for length in [1, 1 << 20, 1 << 20] {
            let bytes = super::malloc(length).unwrap();
            assert_eq!(bytes.as_ptr().addr() % rustix::param::page_size(), 16);
        }
    }
}
