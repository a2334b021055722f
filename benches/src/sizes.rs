//! The sizes of a sweep, as people type them.

use std::iter;
use std::str::FromStr;

use sidestep_util::units;

/// Far beyond any memory, yet small enough that sums over ranks cannot overflow.
const LARGEST: u64 = 1 << 40;

/// At least one, ascending, and each once.
#[derive(Clone, Debug, Hash, PartialEq)]
pub(crate) struct Sizes(Vec<usize>);

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum SizesError {
    #[error("expected sizes such as 8,4K,1M or a range such as 8-4M")]
    Empty,
    #[error("{0:?} is not a whole number of bytes such as 512, 64K or 1.5MiB")]
    NotASize(String),
    #[error("{0:?} is not between 1 byte and 1 TiB")]
    OutOfRange(String),
    #[error("the range {0:?} must start with its smaller end")]
    Backwards(String),
}

impl Sizes {
    pub(crate) fn of(mut sizes: Vec<usize>) -> Self {
        sizes.sort_unstable();
        sizes.dedup();
        Self(sizes)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().copied()
    }

    pub(crate) fn largest(&self) -> usize {
        self.0[self.0.len() - 1]
    }
}

impl FromStr for Sizes {
    type Err = SizesError;

    fn from_str(text: &str) -> Result<Self, SizesError> {
        let mut sizes = Vec::new();
        for item in text.split(',').flat_map(items) {
            let ends = ["..=", "..", "-", ":"].iter().find_map(|between| item.split_once(between));
            let (first, last) = ends
                .filter(|(first, last)| !first.is_empty() && !last.is_empty())
                .unwrap_or((&item, &item));
            let (first, last) = (size(first)?, size(last)?);
            if first > last {
                return Err(SizesError::Backwards(item));
            }
            let doubling = iter::successors(Some(first), |size| size.checked_mul(2));
            sizes.extend(doubling.take_while(|&size| size < last).chain([last]));
        }
        if sizes.is_empty() { Err(SizesError::Empty) } else { Ok(Self::of(sizes)) }
    }
}

/// Splits at the spaces between sizes, but not at those in `64 KiB` or `8 - 64`.
fn items(text: &str) -> Vec<String> {
    let mut items: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        let is_number = word.starts_with(|c: char| c.is_ascii_digit());
        match items.last_mut() {
            Some(item) if !is_number || item.ends_with(['-', '.', ':', '=']) => item.push_str(word),
            _ => items.push(word.into()),
        }
    }
    items
}

fn size(text: &str) -> Result<usize, SizesError> {
    match units::size(text) {
        Some(bytes @ 1..=LARGEST) => Ok(bytes as usize),
        Some(_) => Err(SizesError::OutOfRange(text.into())),
        None => Err(SizesError::NotASize(text.into())),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (spellings, sizes) in [
            (&["64k", "64K", "64 KiB", "64kb", " 65536 B\r"][..], &[65536][..]),
            (&["8-32", "8..32", "8..=32", "8:32", "8 - 32", "8 B .. 32 B"], &[8, 16, 32]),
            (&["1K,8", "8, 1k,", "8 1 KiB", "8,8,1024"], &[8, 1024]),
            (&["1M-4M", "1M:4M", "1M..4M"], &[1 << 20, 2 << 20, 4 << 20]),
            (&["8,4K,1.5M", "8,4KB,1.5MiB"], &[8, 4096, 3 << 19]),
            (&["3-13,1.5k"], &[3, 6, 12, 13, 1536]),
        ] {
            for spelling in spellings {
                assert_eq!(spelling.parse(), Ok(Sizes(sizes.into())), "{spelling:?}");
            }
        }
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        for text in ["", ",", "0", "-8", "8-", "64-8", "1.5", "8x", "K", "1e3", "2T", "1-2-4", "é"]
        {
            assert!(text.parse::<Sizes>().is_err(), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_size_in_the_table_reads_back(count in 1..1024usize, shift in 0..30) {
            let size = count << shift;
            prop_assert_eq!(units::Bytes(size as u64).exact().parse(), Ok(Sizes(vec![size])));
        }

        #[test]
        fn any_text_gives_an_error_or_a_usable_sweep(text in "[0-9]{1,3}[-0-9kKMiBé.,: ]{0,5}") {
            if let Ok(Sizes(sizes)) = text.parse() {
                prop_assert!(sizes[0] > 0 && sizes.is_sorted_by(|a, b| a < b));
            }
        }
    }
}
