//! The safe calls.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;

use crate::args::Block;
use crate::device::DeviceSide;
use crate::engine::{Engine, Form, Placement};
use crate::engine::{Lender, help_all_teams};
use crate::{Buffer, Context, Counters, Error, Result, Settings, setup};

/// The most ranks in a team of threads. Each costs two descriptors and a sleeping thread.
const MOST_THREADS: usize = 256;

/// One rank's handle on a group of ranks that exchange data.
///
/// Every rank makes the same calls in the same order. A call waits for late peers, without limit
/// unless [`Settings::timeout`] sets one. It fails if a peer dies, drops its handle or fails
/// itself. After an error, no peer touches the call's buffers any more, and every later call
/// returns that error. A rank whose arguments are wrong fails the team too, so that the others do
/// not wait for it.
///
/// Dropping a team does not wait for the other ranks, unless a [`Request`](crate::Request) is in
/// flight. That fails, and the peers that have entered its call are first asked to stop.
pub struct Team {
    /// Made by the first call on GPU memory. Declared first, as its work ends before the farewell.
    pub(crate) device: Option<Box<DeviceSide>>,
    pub(crate) engine: Lender,
    /// Called while waiting, to keep other teams' requests and a host MPI's traffic moving.
    pub(crate) drive_host: fn(),
    /// Scratch for the overlap check, kept so that a warm call allocates nothing.
    sorted_blocks: Vec<Range<usize>>,
}

impl Team {
    /// The `size` ranks of a team within this process, in rank order: give each to a thread.
    ///
    /// # Errors
    /// If `size` is 0 or above 256, or a transport cannot be had.
    pub fn threads(size: usize, settings: Settings) -> Result<Vec<Self>> {
        if !(1..=MOST_THREADS).contains(&size) {
            let problem = format!("a team has 1 to {MOST_THREADS} threads, not {size}");
            return Err(Error::InvalidArgument(problem));
        }
        let contexts: Vec<_> = (0..size).map(|_| Context::new(settings.clone())).collect();
        let engines = setup::join_all(&contexts, std::thread::yield_now)?;
        Ok(engines.into_iter().map(|engine| Self::new(Box::new(engine))).collect())
    }

    /// This rank's handle on a team of the communicator's ranks. Collective.
    ///
    /// While a call waits it drives MPI, if the calling thread may call MPI at all.
    ///
    /// # Errors
    /// On every rank, if shared settings differ or some pair of ranks cannot connect.
    #[cfg(feature = "mpi")]
    pub fn from_mpi(comm: &impl mpi::traits::Communicator, context: &Context) -> Result<Self> {
        let engine = setup::mpi::join(comm, context)?;
        let drive_host = || {
            setup::mpi::drive();
            help_all_teams();
        };
        Ok(Self { drive_host, ..Self::new(engine) })
    }

    pub(crate) fn new(engine: Box<Engine>) -> Self {
        let engine = Lender::new(engine);
        Self { device: None, engine, drive_host: help_all_teams, sorted_blocks: Vec::new() }
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.engine.rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.engine.size()
    }

    /// `len` zeroed values in memory that peers reach directly. Not collective.
    ///
    /// # Errors
    /// If the memory cannot be had.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::zeroed(self.engine.context(), len)
    }

    /// What this rank has sent in this team.
    pub fn counters(&self) -> Counters {
        let mut counters = self.engine.peek(Engine::counters);
        self.device.iter().for_each(|device| device.add_counters(&mut counters));
        counters
    }

    /// Cuts both slices into one equal block per rank. Block `p` of `send` goes to rank `p`, and
    /// block `p` of `recv` comes from it.
    ///
    /// # Errors
    /// If a slice does not divide by the team's size, and as [`Team`] says.
    pub fn alltoall<T: Pod>(&mut self, send: &[T], recv: &mut [T]) -> Result<()> {
        let send_len = self.block_len("send", send.len())?;
        let recv_len = self.block_len("recv", recv.len())?;
        let (send, recv) = (send.as_ptr().cast_mut(), recv.as_mut_ptr());
        // SAFETY: the blocks lie in the borrowed slices, and those of `recv` are disjoint.
        unsafe {
            self.run(Form::Even, Placement::Separate, |peer| {
                (block(send, &nth(peer, send_len)), block(recv, &nth(peer, recv_len)))
            })
        }
    }

    /// Like [`alltoall`](Self::alltoall), but each block is replaced by the one received.
    ///
    /// # Errors
    /// As for [`alltoall`](Self::alltoall).
    pub fn alltoall_in_place<T: Pod>(&mut self, data: &mut [T]) -> Result<()> {
        let len = self.block_len("data", data.len())?;
        let data = data.as_mut_ptr();
        // SAFETY: the blocks lie in the borrowed slice, and are disjoint.
        unsafe {
            self.run(Form::Even, Placement::InPlace, |peer| {
                [block(data, &nth(peer, len)); 2].into()
            })
        }
    }

    /// Sends `send[send_blocks[p]]` to each rank `p`, and receives `recv[recv_blocks[p]]` from it.
    ///
    /// # Errors
    /// If there is not one block per rank, a block is out of bounds or two receive blocks overlap;
    /// if a block is not as long as its receiver expects; and as [`Team`] says.
    pub fn alltoallv<T: Pod>(
        &mut self,
        send: &[T],
        send_blocks: &[Range<usize>],
        recv: &mut [T],
        recv_blocks: &[Range<usize>],
    ) -> Result<()> {
        self.check_bounds("send_blocks", send_blocks, send.len())?;
        self.check_bounds("recv_blocks", recv_blocks, recv.len())?;
        self.check_disjoint("recv_blocks", recv_blocks)?;
        let (send, recv) = (send.as_ptr().cast_mut(), recv.as_mut_ptr());
        // SAFETY: the blocks lie in the borrowed slices, and those of `recv` are disjoint.
        unsafe {
            self.run(Form::Listed, Placement::Separate, |peer| {
                (block(send, &send_blocks[peer]), block(recv, &recv_blocks[peer]))
            })
        }
    }

    /// Like [`alltoallv`](Self::alltoallv), but each block is replaced by the one received.
    ///
    /// # Errors
    /// As for [`alltoallv`](Self::alltoallv).
    pub fn alltoallv_in_place<T: Pod>(
        &mut self,
        data: &mut [T],
        blocks: &[Range<usize>],
    ) -> Result<()> {
        self.check_bounds("blocks", blocks, data.len())?;
        self.check_disjoint("blocks", blocks)?;
        let data = data.as_mut_ptr();
        // SAFETY: the blocks lie in the borrowed slice, and are disjoint.
        unsafe {
            self.run(Form::Listed, Placement::InPlace, |peer| {
                [block(data, &blocks[peer]); 2].into()
            })
        }
    }

    unsafe fn run(
        &mut self,
        form: Form,
        placement: Placement,
        blocks: impl FnMut(usize) -> (Block, Block),
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.engine.own().run(form, placement, blocks, &mut self.drive_host) }
    }

    pub(crate) fn refuse<T>(&mut self, problem: String) -> Result<T> {
        Err(self.engine.refuse(Error::InvalidArgument(problem)))
    }

    pub(crate) fn block_len(&mut self, name: &str, len: usize) -> Result<usize> {
        let size = self.size();
        if !len.is_multiple_of(size) {
            return self.refuse(format!(
                "`{name}` has {len} values, which {size} ranks cannot share equally"
            ));
        }
        Ok(len / size)
    }

    pub(crate) fn check_bounds(
        &mut self,
        name: &str,
        blocks: &[Range<usize>],
        len: usize,
    ) -> Result<()> {
        let (count, size) = (blocks.len(), self.size());
        if count != size {
            return self.refuse(format!("`{name}` has {count} blocks, for {size} ranks"));
        }
        match blocks.iter().position(|block| block.start > block.end || block.end > len) {
            Some(peer) => self.refuse(format!(
                "`{name}[{peer}]` is {:?}, which is not within {len} values",
                blocks[peer]
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn check_disjoint(&mut self, name: &str, blocks: &[Range<usize>]) -> Result<()> {
        self.sorted_blocks.clear();
        self.sorted_blocks.extend(blocks.iter().filter(|block| !block.is_empty()).cloned());
        self.sorted_blocks.sort_unstable_by_key(|block| block.start);
        match self.sorted_blocks.windows(2).find(|pair| pair[0].end > pair[1].start) {
            Some(pair) => self.refuse(format!("in `{name}`, {:?} overlaps {:?}", pair[0], pair[1])),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

pub(crate) fn nth(peer: usize, len: usize) -> Range<usize> {
    peer * len..(peer + 1) * len
}

pub(crate) fn block<T>(values: *mut T, range: &Range<usize>) -> Block {
    Block::contiguous(values.wrapping_add(range.start).cast(), range.len() * size_of::<T>())
}
