//! The one pair of buffers that both sides use.

use sidestep::{Buffer, Team};

use crate::failure::Refusal;
use crate::pattern::Shape;
use crate::sizes::Bytes;

#[derive(Clone, Copy, Debug, Hash, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Memory {
    /// Ordinary memory, as most programs have
    Malloc,
    /// Memory that peers reach directly, as from MPI_Alloc_mem under Sidestep
    Shared,
}

pub(crate) struct Buffers {
    send: Storage,
    receive: Storage,
}

enum Storage {
    /// Used from its first page boundary, so that alignment is the same in every run.
    Malloc {
        bytes: Vec<u8>,
        start: usize,
    },
    Shared(Buffer<u8>),
}

impl Buffers {
    pub(crate) fn allocate(memory: Memory, team: &Team, largest: &Shape) -> Result<Self, Refusal> {
        let allocate = |length: usize| {
            Storage::allocate(memory, team, length)
                .map_err(|cause| Refusal::Allocation(Bytes(length as u64), cause))
        };
        Ok(Self {
            send: allocate(largest.send_bytes())?,
            receive: allocate(largest.receive_bytes())?,
        })
    }

    /// The send buffer and the receive buffer, cut to `shape`.
    pub(crate) fn cut(&mut self, shape: &Shape) -> (&mut [u8], &mut [u8]) {
        (
            &mut self.send.bytes()[..shape.send_bytes()],
            &mut self.receive.bytes()[..shape.receive_bytes()],
        )
    }
}

impl Storage {
    fn allocate(
        memory: Memory,
        team: &Team,
        length: usize,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        Ok(match memory {
            Memory::Shared => Self::Shared(team.alloc(length)?),
            Memory::Malloc => {
                let page = rustix::param::page_size();
                let mut bytes = Vec::new();
                bytes.try_reserve_exact(length + page)?;
                bytes.resize(length + page, 0);
                Self::Malloc { start: bytes.as_ptr().align_offset(page), bytes }
            }
        })
    }

    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Malloc { bytes, start } => &mut bytes[*start..],
            Self::Shared(buffer) => buffer,
        }
    }
}
