//! Setting up a team over the user's communicator.
//!
//! Only collectives are used, and only inside the user's own collective call, so no receive of
//! the user's can match them and no second communicator is needed.

use std::ffi::c_int;

use sidestep::Error;
use sidestep::raw::Bootstrap;

use crate::error::HostError;
use crate::host::abi::Handle;
use crate::host::{Host, pmpi};

const PREFIX: usize = size_of::<u32>();

/// A communicator whose ranks are all in the same collective call.
pub(crate) struct HostComm<'a> {
    pub(crate) host: &'a Host,
    pub(crate) comm: Handle,
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

impl HostComm<'_> {
    /// The largest of each number over all ranks. No rank returns before all have come.
    pub(crate) fn max<const N: usize>(&self, ours: [i64; N]) -> Result<[i64; N], HostError> {
        let (host, handles, mut most) = (self.host, &self.host.handles, [0; N]);
        let (from, to) = (ours.as_ptr().cast(), most.as_mut_ptr().cast());
        // SAFETY: each buffer holds `N` of `long`.
        unsafe {
            pmpi!(host, allreduce(from, to, N as c_int, handles.long, handles.max, self.comm))
        }?;
        Ok(most)
    }

    /// Whether each fact holds on any rank.
    pub(crate) fn any<const N: usize>(&self, facts: [bool; N]) -> Result<[bool; N], Error> {
        let most = self.max(facts.map(i64::from));
        Ok(most.map_err(|error| Error::Bootstrap(error.to_string()))?.map(|fact| fact != 0))
    }

    fn exchange_padded(&self, outgoing: &[Vec<u8>]) -> Result<Vec<Vec<u8>>, HostError> {
        let (host, comm, handles) = (self.host, self.comm, &self.host.handles);
        let ours = PREFIX + outgoing.iter().map(Vec::len).max().unwrap_or(0);
        let [slot] = self.max([ours as i64])?.map(|slot| slot as c_int);

        let send = pad(outgoing, slot as usize);
        let mut receive = vec![0; send.len()];
        let (from, to) = (send.as_ptr(), receive.as_mut_ptr());
        // SAFETY: each buffer holds one slot for each rank.
        unsafe { pmpi!(host, alltoall(from, slot, handles.byte, to, slot, handles.byte, comm)) }?;
        Ok(unpad(&receive, slot as usize))
    }
}

impl Bootstrap for HostComm<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(&mut self, outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, Error> {
        assert_eq!(outgoing.len(), self.size, "one message for each rank");
        self.exchange_padded(&outgoing).map_err(|error| Error::Bootstrap(error.to_string()))
    }
}

fn pad(messages: &[Vec<u8>], slot: usize) -> Vec<u8> {
    let mut slots = vec![0; messages.len() * slot];
    for (slot, message) in slots.chunks_exact_mut(slot).zip(messages) {
        slot[..PREFIX].copy_from_slice(&(message.len() as u32).to_le_bytes());
        slot[PREFIX..][..message.len()].copy_from_slice(message);
    }
    slots
}

fn unpad(slots: &[u8], slot: usize) -> Vec<Vec<u8>> {
    let slots = slots.chunks_exact(slot).filter_map(<[u8]>::split_first_chunk);
    slots.map(|(len, rest)| rest[..u32::from_le_bytes(*len) as usize].to_vec()).collect()
}

/// Whether every process of `comm` is in `MPI_COMM_WORLD`. Where one is not, each rank sees a
/// stranger, so all agree without a vote, which a process without Sidestep would never join.
///
/// # Safety
/// `comm` is a live intracommunicator of `size` ranks.
pub(crate) unsafe fn is_within_world(
    host: &Host,
    comm: Handle,
    size: c_int,
) -> Result<bool, HostError> {
    if comm == host.handles.comm_world {
        return Ok(true);
    }
    let ranks: Vec<c_int> = (0..size).collect();
    let mut in_world = vec![0; ranks.len()];
    let (mut ours, mut world) = (0, 0);
    // SAFETY: the caller's promise; both arrays hold `size` ranks.
    unsafe {
        pmpi!(host, comm_group(comm, &mut ours))?;
        pmpi!(host, comm_group(host.handles.comm_world, &mut world))?;
        let (mut ours, mut world) = (host.family.handle(ours), host.family.handle(world));
        pmpi!(
            host,
            group_translate_ranks(ours, size, ranks.as_ptr(), world, in_world.as_mut_ptr())
        )?;
        pmpi!(host, group_free(&mut ours))?;
        pmpi!(host, group_free(&mut world))?;
    }
    Ok(!in_world.contains(&host.integers.undefined))
}
