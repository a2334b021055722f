//! Small calls among the threads of one GPU: the ranks hand their blocks in, and rank 0 copies all.
//!
//! The driver serves one thread at a time, and slowly when they contend. One thread that makes
//! every rank's driver calls takes a sixth of the time that the ranks would take to push.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use sidestep_gpu::raw::{Queue, Rows, new_event};
use sidestep_gpu::{Device, Event, Stream};

use super::control::Talk;
use super::gpu::Pair;
use crate::Result;
use crate::args::Block;

/// A rank that sends more is worth a kernel on its own SMs.
const MOST_BYTES: usize = 256 << 10;
const MOST_RANKS: usize = 16;

static DESKS: Mutex<Vec<Weak<Desk>>> = Mutex::new(Vec::new());

pub(super) struct Desk {
    name: u64,
    trays: Vec<Mutex<Tray>>,
    ready: Event,
    /// The end of the last call.
    done: Event,
    is_done: AtomicBool,
    /// Held to ask the driver about `done`.
    asking: Mutex<()>,
}

#[derive(Default)]
struct Tray {
    stream: Option<Stream>,
    /// The address and length of the blocks to and from each rank.
    blocks: Vec<[(u64, u64); 2]>,
}

impl Desk {
    pub(super) fn fresh_name() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }

    /// The desk that all ranks with this name share, unless they are too many.
    pub(super) fn join(name: u64, device: &Device, size: usize) -> Result<Option<Arc<Self>>> {
        let mut desks = lock(&DESKS);
        desks.retain(|desk| desk.strong_count() > 0);
        let known = desks.iter().filter_map(Weak::upgrade).find(|desk| desk.name == name);
        if known.is_some() || size > MOST_RANKS {
            return Ok(known);
        }
        let trays = (0..size).map(|_| Mutex::default()).collect();
        let (ready, done) = (new_event(device)?, new_event(device)?);
        let (is_done, asking) = Default::default();
        let desk = Arc::new(Self { name, trays, ready, done, is_done, asking });
        desks.push(Arc::downgrade(&desk));
        Ok(Some(desk))
    }

    /// Says whether the desk can serve this rank.
    pub(super) fn hand_in(&self, rank: usize, queue: &Queue<'_>, pairs: &[Pair]) -> bool {
        let bytes = pairs.iter().fold(0usize, |sum, pair| sum.saturating_add(pair.longest()));
        if bytes > MOST_BYTES || !queue.is_shareable() || pairs.iter().any(Pair::has_host_block) {
            return false;
        }
        let run = |block: &Block| Some((block.as_contiguous()?.addr() as u64, block.len() as u64));
        let runs = |pair: &Pair| Some([run(&pair.send.block)?, run(&pair.recv.block)?]);
        let mut tray = lock(&self.trays[rank]);
        tray.stream = Some(queue.stream().clone());
        tray.blocks.clear();
        tray.blocks.extend(pairs.iter().map_while(runs));
        tray.blocks.len() == pairs.len()
    }

    /// Whether the last call has ended. One thread asks for all, as the driver is slow when they
    /// contend.
    pub(super) fn has_ended(&self) -> Result<bool> {
        let is_done = || self.is_done.load(Ordering::Acquire);
        if !is_done()
            && let Ok(_turn) = self.asking.try_lock()
            && !is_done()
            && self.done.is_done()?
        {
            self.is_done.store(true, Ordering::Release);
        }
        Ok(is_done())
    }

    /// Lets go of the rank's stream.
    pub(super) fn clear(&self, rank: usize) {
        lock(&self.trays[rank]).stream = None;
    }

    /// Enqueues the call on every rank's stream. Collective, once all have handed in.
    ///
    /// # Safety
    /// The blocks must be valid until the streams have passed the call.
    pub(super) unsafe fn serve(
        &self,
        talk: &mut Talk<'_>,
        queue: &Queue<'_>,
        copies: &mut Vec<Rows>,
    ) -> Result<()> {
        if talk.rank() == 0 {
            // A rank that fails clears its tray before it returns, so the locks keep it here.
            let trays: [_; MOST_RANKS] = std::array::from_fn(|rank| self.trays.get(rank).map(lock));
            let trays = || trays.iter().flatten().enumerate();
            let streams = || trays().filter_map(|(_, tray)| tray.stream.as_ref());
            copies.clear();
            for (sender, source) in trays() {
                for (receiver, target) in trays() {
                    let ((from, sent), (to, expected)) =
                        (source.blocks[receiver][0], target.blocks[sender][1]);
                    // The pair's own ranks refuse a short block, where that is an error.
                    talk.compare((sender, sent), (receiver, expected), true)?;
                    copies.push(Rows::run(from, to, sent));
                }
            }
            // Otherwise some rank has failed, which the meeting brings out.
            if streams().count() == self.trays.len() {
                let others = || streams().filter(|&stream| stream != queue.stream());
                for stream in others() {
                    queue.record(stream, &self.ready)?;
                    queue.hold(queue.stream(), &self.ready)?;
                }
                // SAFETY: the promise of each rank's caller.
                unsafe { queue.copy(copies) }?;
                self.is_done.store(false, Ordering::Release);
                queue.record(queue.stream(), &self.done)?;
                others().try_for_each(|stream| queue.hold(stream, &self.done))?;
            }
        }
        talk.meet()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
