//! OpenTelemetry's base-2 exponential histogram, for whole numbers.
//!
//! The SDK has one, but can never forget a series, which is why CoMMA's K bounds nothing.

use opentelemetry_proto::tonic::metrics::v1::ExponentialHistogramDataPoint;
use opentelemetry_proto::tonic::metrics::v1::exponential_histogram_data_point::Buckets;

pub(super) const MOST_SCALE: u32 = 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The most buckets. With two, any numbers fit at some scale.
    pub size: u32,
    pub scale: u32,
}

#[derive(Default)]
pub(super) struct Histogram {
    most_buckets: i32,
    /// How far the scale is below [`MOST_SCALE`].
    shift: u32,
    /// The index of the first bucket. Bucket `i` is above `base^i`, and up to `base^(i + 1)`.
    offset: i32,
    buckets: Vec<u64>,
    zeros: u64,
    count: u64,
    sum: u128,
    least: u64,
    most: u64,
}

impl Histogram {
    pub(super) fn new(limits: Limits) -> Self {
        let (most_buckets, shift) = (limits.size as i32, MOST_SCALE - limits.scale);
        Self { most_buckets, shift, least: u64::MAX, ..Self::default() }
    }

    #[inline]
    pub(super) fn record(&mut self, value: u64) {
        self.count += 1;
        self.sum += u128::from(value);
        (self.least, self.most) = (self.least.min(value), self.most.max(value));
        if value == 0 {
            self.zeros += 1;
            return;
        }
        let finest = finest_index(value);
        if self.buckets.get(((finest >> self.shift) - self.offset) as usize).is_none() {
            self.make_room(finest);
        }
        self.buckets[((finest >> self.shift) - self.offset) as usize] += 1;
    }

    #[cold]
    fn make_room(&mut self, finest: i32) {
        let index = finest >> self.shift;
        if self.buckets.is_empty() {
            self.offset = index;
        }
        let last = self.offset + self.buckets.len() as i32 - 1;
        let (low, high) = (index.min(self.offset), index.max(last));
        let mut halvings = 0;
        while (high >> halvings) - (low >> halvings) >= self.most_buckets {
            halvings += 1;
        }
        let offset = low >> halvings;
        let mut buckets = vec![0; ((high >> halvings) - offset + 1) as usize];
        for (index, count) in (self.offset..).zip(&self.buckets) {
            buckets[((index >> halvings) - offset) as usize] += count;
        }
        (self.buckets, self.offset, self.shift) = (buckets, offset, self.shift + halvings);
    }

    /// The point without its attributes and times, if there are any samples.
    pub(super) fn point(&self) -> Option<ExponentialHistogramDataPoint> {
        (self.count > 0).then(|| ExponentialHistogramDataPoint {
            count: self.count,
            sum: Some(self.sum as f64),
            scale: MOST_SCALE as i32 - self.shift as i32,
            zero_count: self.zeros,
            positive: Some(Buckets { offset: self.offset, bucket_counts: self.buckets.clone() }),
            min: Some(self.least as f64),
            max: Some(self.most as f64),
            ..Default::default()
        })
    }
}

/// The bucket at the greatest scale. Powers of two, which end a bucket, are placed exactly.
#[inline]
fn finest_index(value: u64) -> i32 {
    let octave = (value.ilog2() as i32) << MOST_SCALE;
    if value.is_power_of_two() {
        return octave - 1;
    }
    let fraction = ((value as f64).log2() * f64::from(1 << MOST_SCALE)) as i32 - octave;
    octave + fraction.clamp(0, (1 << MOST_SCALE) - 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn point_of(size: u32, scale: u32, values: &[u64]) -> ExponentialHistogramDataPoint {
        let mut histogram = Histogram::new(Limits { size, scale });
        values.iter().for_each(|&value| histogram.record(value));
        histogram.point().unwrap()
    }

    #[test]
    fn a_power_of_two_ends_its_bucket() {
        let point = point_of(160, 0, &[0, 1, 2, 3, 4, 5, 8, 9]);
        assert_eq!(
            point.positive,
            Some(Buckets { offset: -1, bucket_counts: vec![1, 1, 2, 2, 1] })
        );
        assert_eq!((point.zero_count, point.count, point.sum), (1, 8, Some(32.0)));
        assert_eq!(point_of(2, 20, &[1, u64::MAX]).scale, -6);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]

        #[test]
        fn buckets_hold_their_values_at_the_finest_scale_that_fits(
            values in prop::collection::vec((1..1u64 << 36, 0..36u32), 1..40),
            size in 2..200u32,
            most_scale in 0..=MOST_SCALE,
        ) {
            let values: Vec<_> = values.iter().map(|&(value, by)| (value >> by).max(1)).collect();
            let point = point_of(size, most_scale, &values);
            let indices = |scale: i32| {
                let index = |&value: &u64| ((value as f64).log2() * 2f64.powi(scale)).ceil() as i32 - 1;
                let all: Vec<_> = values.iter().map(index).collect();
                (*all.iter().min().unwrap()..=*all.iter().max().unwrap(), all)
            };
            let (range, all) = indices(point.scale);
            let count = |bucket| all.iter().filter(|&&index| index == bucket).count() as u64;
            let expected = Buckets { offset: *range.start(), bucket_counts: range.map(count).collect() };
            prop_assert!(expected.bucket_counts.len() <= size as usize);
            prop_assert_eq!(point.positive, Some(expected));
            let is_finest = indices(point.scale + 1).0.count() > size as usize;
            prop_assert!(point.scale == most_scale as i32 || is_finest);
        }
    }
}
