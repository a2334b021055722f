//! Sums up the times of many calls.

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub(crate) struct Times {
    pub(crate) median_us: f64,
    pub(crate) p99_us: f64,
}

impl Times {
    /// Percentiles by nearest rank, so each is a time that some call really took.
    pub(crate) fn of(mut nanoseconds: Vec<i64>) -> Self {
        nanoseconds.sort_unstable();
        let percentile = |percent: usize| {
            nanoseconds[(nanoseconds.len() * percent).div_ceil(100) - 1] as f64 / 1e3
        };
        Self { median_us: percentile(50), p99_us: percentile(99) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let of = |calls: i64| Times::of((1..=calls).rev().map(|us| us * 1000).collect());
        assert_eq!(of(1), Times { median_us: 1.0, p99_us: 1.0 });
        assert_eq!(of(9), Times { median_us: 5.0, p99_us: 9.0 });
        assert_eq!(of(200), Times { median_us: 100.0, p99_us: 198.0 });
    }
}
