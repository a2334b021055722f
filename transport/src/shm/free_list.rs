//! Best-fit allocation of address ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Free ranges, merged where they touch.
#[derive(Default)]
pub(super) struct FreeList {
    len_by_start: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
}

impl FreeList {
    /// The start of `len` bytes, cut from the smallest range that has them.
    pub(super) fn take(&mut self, len: usize) -> Option<usize> {
        let &(found, start) = self.by_len.range((len, 0)..).next()?;
        self.remove(start);
        self.insert(start + len..start + found);
        Some(start)
    }

    pub(super) fn give(&mut self, mut range: Range<usize>) {
        if let Some((&start, &len)) = self.len_by_start.range(..range.start).next_back()
            && start + len == range.start
        {
            range.start -= self.remove(start);
        }
        range.end += self.remove(range.end);
        self.insert(range);
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.len_by_start.insert(range.start, range.len());
            self.by_len.insert((range.len(), range.start));
        }
    }

    /// The length of the range that started there, or 0.
    fn remove(&mut self, start: usize) -> usize {
        let len = self.len_by_start.remove(&start).unwrap_or(0);
        self.by_len.remove(&(len, start));
        len
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn ranges_never_overlap_and_merge_again(
            steps in prop::collection::vec((1..40usize, any::<Option<prop::sample::Index>>()), 0..80),
        ) {
            let mut free = FreeList::default();
            free.give(100..600);
            let mut taken: Vec<Range<usize>> = Vec::new();
            for (len, victim) in steps {
                if let Some(start) = free.take(len) {
                    prop_assert!(start >= 100 && start + len <= 600);
                    prop_assert!(taken.iter().all(|r| r.end <= start || start + len <= r.start));
                    taken.push(start..start + len);
                }
                if let Some(victim) = victim.filter(|_| !taken.is_empty()) {
                    free.give(taken.swap_remove(victim.index(taken.len())));
                }
            }
            taken.into_iter().for_each(|range| free.give(range));
            prop_assert_eq!(free.take(500), Some(100));
        }
    }
}
