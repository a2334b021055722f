//! What the watching thread has learnt.
//!
//! A thread that unmaps memory sleeps until the watcher has read its event, and may hold any lock
//! meanwhile. So the watcher waits for nobody, and all that it shares is atomic.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::maps::overlap;

/// How many ranges can be followed at once.
pub(super) const SLOTS: usize = 64;

pub(super) struct Changes {
    /// Odd from before an event is read, which lets its thread go on, until it has been noted.
    sequence: AtomicUsize,
    slots: [(AtomicRange, AtomicBool); SLOTS],
    /// Covers all that `madvise` has discarded, and more once they run out.
    discarded: [AtomicRange; 32],
}

struct AtomicRange(AtomicUsize, AtomicUsize);

impl AtomicRange {
    const fn empty() -> Self {
        Self(AtomicUsize::new(usize::MAX), AtomicUsize::new(0))
    }

    fn get(&self) -> Range<usize> {
        self.0.load(SeqCst)..self.1.load(SeqCst)
    }
}

impl Changes {
    pub(super) const fn new() -> Self {
        Self {
            sequence: AtomicUsize::new(0),
            slots: [const { (AtomicRange::empty(), AtomicBool::new(false)) }; SLOTS],
            discarded: [const { AtomicRange::empty() }; 32],
        }
    }

    pub(super) fn noting<T>(&self, read: impl FnOnce() -> T) -> T {
        self.sequence.fetch_add(1, SeqCst);
        let outcome = read();
        self.sequence.fetch_add(1, SeqCst);
        outcome
    }

    /// A number that each event raises, or `None` while one is being noted.
    pub(super) fn version(&self) -> Option<usize> {
        Some(self.sequence.load(SeqCst)).filter(|sequence| sequence % 2 == 0)
    }

    pub(super) fn follow(&self, slot: usize, pages: &Range<usize>) {
        let (range, is_intact) = &self.slots[slot];
        range.0.store(pages.start, SeqCst);
        range.1.store(pages.end, SeqCst);
        is_intact.store(true, SeqCst);
    }

    pub(super) fn is_intact(&self, slot: usize) -> bool {
        self.slots[slot].1.load(SeqCst)
    }

    /// Says whether that is news to some slot.
    pub(super) fn invalidate(&self, pages: &Range<usize>) -> bool {
        let hit = self.slots.iter().filter(|(range, _)| overlap(&range.get(), pages));
        hit.fold(false, |is_news, (_, is_intact)| is_intact.swap(false, SeqCst) | is_news)
    }

    /// `madvise` reports before it discards, and nothing tells when it has. Pages that were pinned
    /// in between would go stale unseen, so these addresses are never cached again.
    pub(super) fn discard(&self, pages: &Range<usize>) {
        let growth = |range: &&AtomicRange| {
            let old = range.get();
            old.end.max(pages.end) - old.start.min(pages.start) - old.len()
        };
        if let Some(nearest) = self.discarded.iter().min_by_key(growth) {
            nearest.0.fetch_min(pages.start, SeqCst);
            nearest.1.fetch_max(pages.end, SeqCst);
        }
    }

    pub(super) fn was_discarded(&self, pages: &Range<usize>) -> bool {
        self.discarded.iter().any(|range| overlap(&range.get(), pages))
    }
}
