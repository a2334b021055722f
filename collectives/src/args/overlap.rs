//! Finds the blocks of a call that share bytes.

use std::ops::Range;

/// The spans of one side's blocks, in order of address. Reuse it, and a warm call allocates nothing.
#[derive(Default)]
pub struct Spans {
    /// Each ends where the furthest so far does, and has the rank of that one.
    sorted: Vec<(Range<usize>, usize)>,
}

impl Spans {
    /// Takes each rank's span, and gives two ranks whose spans overlap, if any do.
    #[inline]
    pub fn index(&mut self, spans: impl Iterator<Item = Range<usize>>) -> Option<[usize; 2]> {
        self.sorted.clear();
        self.sorted.extend(spans.zip(0..).filter(|(span, _)| !span.is_empty()));
        self.sorted.sort_unstable_by_key(|(span, _)| span.start);
        let (mut overlap, mut furthest) = (None, (0, 0));
        for (span, rank) in &mut self.sorted {
            if span.start < furthest.0 {
                overlap = overlap.or(Some([furthest.1, *rank]));
            }
            furthest = furthest.max((span.end, *rank));
            (span.end, *rank) = furthest;
        }
        overlap
    }

    /// A rank whose span overlaps `other`, if any does.
    pub fn find(&self, other: &Range<usize>) -> Option<usize> {
        let before = self.sorted.partition_point(|(span, _)| span.start < other.end);
        let (span, rank) = self.sorted[..before].last()?;
        (!other.is_empty() && other.start < span.end).then_some(*rank)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_names_an_overlap_if_and_only_if_there_is_one(spans in vec((0..30usize, 0..8usize), 1..7)) {
            let spans: Vec<_> = spans.into_iter().map(|(start, len)| start..start + len).collect();
            let (other, spans) = spans.split_first().unwrap();
            let meet = |a: &Range<usize>, b: &Range<usize>| a.clone().any(|at| b.contains(&at));
            let mut index = Spans::default();
            match index.index(spans.iter().cloned()) {
                Some([a, b]) => prop_assert!(a != b && meet(&spans[a], &spans[b])),
                None => prop_assert!((0..spans.len()).all(|a| (0..a).all(|b| !meet(&spans[a], &spans[b])))),
            }
            match index.find(other) {
                Some(rank) => prop_assert!(meet(&spans[rank], other)),
                None => prop_assert!(!spans.iter().any(|span| meet(span, other))),
            }
        }
    }
}
