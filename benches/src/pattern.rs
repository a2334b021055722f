//! Who sends how much to whom.

use std::ops::Range;

use sidestep_util::units::Bytes;

use crate::failure::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Hash, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pattern {
    /// MPI_Alltoall
    Alltoall,
    /// MPI_Alltoallv with equal blocks
    Uniform,
    /// MPI_Alltoallv where rank r receives in proportion to 1/(r+1); the size is the mean
    Skewed,
    /// MPI_Alltoallv to every fourth rank, starting with the next
    Sparse,
}

/// One rank's blocks, by peer, packed one after another.
pub(crate) struct Shape {
    pub(crate) pattern: Pattern,
    pub(crate) send: Vec<Range<usize>>,
    pub(crate) receive: Vec<Range<usize>>,
}

impl Pattern {
    pub(crate) fn shape(self, rank: usize, ranks: usize, bytes: usize) -> Shape {
        let total_weight: f64 = (1..=ranks).map(|place| 1.0 / place as f64).sum();
        let block = |from: usize, to: usize| match self {
            Self::Alltoall | Self::Uniform => bytes,
            Self::Skewed => {
                ((bytes * ranks) as f64 / total_weight / (to + 1) as f64).round() as usize
            }
            Self::Sparse if (to + ranks - from) % ranks % 4 == 1 => bytes,
            Self::Sparse => 0,
        };
        Shape {
            pattern: self,
            send: packed((0..ranks).map(|peer| block(rank, peer))),
            receive: packed((0..ranks).map(|peer| block(peer, rank))),
        }
    }
}

fn packed(lengths: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let place = |end: &mut usize, length| {
        let start = *end;
        *end = start.saturating_add(length);
        Some(start..*end)
    };
    lengths.scan(0, place).collect()
}

impl Shape {
    pub(crate) fn send_bytes(&self) -> usize {
        self.send.last().map_or(0, |block| block.end)
    }

    pub(crate) fn receive_bytes(&self) -> usize {
        self.receive.last().map_or(0, |block| block.end)
    }

    /// Whether every count and displacement that the host MPI needs fits in an `int`.
    pub(crate) fn check_counts(&self) -> Result<(), Refusal> {
        let largest = |block: &Range<usize>| match self.pattern {
            Pattern::Alltoall => block.len(),
            _ => block.len().max(block.start),
        };
        match self.send.iter().chain(&self.receive).map(largest).max() {
            Some(count) if i32::try_from(count).is_err() => {
                Err(Refusal::Counts(Bytes(count as u64)))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    fn lengths(blocks: &[Range<usize>]) -> Vec<usize> {
        blocks.iter().map(Range::len).collect()
    }

    #[test]
    fn every_rank_expects_what_its_peers_send() {
        for pattern in Pattern::value_variants() {
            for (ranks, bytes) in [(2, 1), (3, 1000), (8, 7), (13, 65536)] {
                let shapes: Vec<_> = (0..ranks).map(|r| pattern.shape(r, ranks, bytes)).collect();
                for (to, shape) in shapes.iter().enumerate() {
                    let sent: Vec<_> = shapes.iter().map(|from| from.send[to].len()).collect();
                    assert_eq!(lengths(&shape.receive), sent);
                }
            }
        }
    }

    #[test]
    fn the_patterns_are_as_described() {
        assert_eq!(lengths(&Pattern::Skewed.shape(1, 3, 1100).send), [1800, 900, 600]);
        assert_eq!(lengths(&Pattern::Sparse.shape(5, 8, 9).send), [0, 0, 9, 0, 0, 0, 9, 0]);
    }

    #[test]
    fn only_alltoallv_needs_its_displacements_to_fit_an_int() {
        assert!(Pattern::Alltoall.shape(0, 3, 1 << 30).check_counts().is_ok());
        assert!(Pattern::Uniform.shape(0, 3, 1 << 30).check_counts().is_err());
        assert!(Pattern::Alltoall.shape(0, 2, 1 << 31).check_counts().is_err());
    }
}
