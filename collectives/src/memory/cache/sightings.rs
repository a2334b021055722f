//! Decides when a buffer has recurred often enough to be cached.

use std::collections::VecDeque;
use std::ops::Range;

use super::maps::overlap;

const REMEMBERED: usize = 128;
/// A buffer that is replaced after every call is tried once in about two thousand.
const MOST_DOUBLINGS: u32 = 10;

/// The latest buffers that missed the cache, the newest first.
pub(super) struct Sightings(VecDeque<Sighting>);

struct Sighting {
    addresses: Range<usize>,
    /// What its misses have cost since the last try, in bytes copied.
    spent: usize,
    /// The tries since one paid off.
    tries: u32,
}

impl Sightings {
    pub(super) const fn new() -> Self {
        Self(VecDeque::new())
    }

    /// Notes a miss on `used` bytes, where a registration costs as much as copying `threshold`.
    /// Caching is due once the misses have cost two registrations, and twice that after each try.
    pub(super) fn is_due(
        &mut self,
        addresses: &Range<usize>,
        used: usize,
        threshold: usize,
    ) -> bool {
        let known = self.0.iter().position(|it| overlap(&it.addresses, addresses));
        let (spent, tries) =
            known.and_then(|index| self.0.remove(index)).map_or((0, 0), |it| (it.spent, it.tries));
        let threshold = threshold.max(1);
        let spent = spent + used.min(threshold);
        let is_due = spent / threshold >= 2 << tries.min(MOST_DOUBLINGS);
        let (spent, tries) = if is_due { (0, tries.saturating_add(1)) } else { (spent, tries) };
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front(Sighting { addresses: addresses.clone(), spent, tries });
        is_due
    }

    /// Caching these addresses has paid off.
    pub(super) fn forget(&mut self, addresses: &Range<usize>) {
        self.0.retain(|it| !overlap(&it.addresses, addresses));
    }
}
