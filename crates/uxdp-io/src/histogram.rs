//! Times in buckets that are a sixteenth of an octave wide.

use std::collections::BTreeMap;

const STEP_BITS: u32 = 4;
const STEPS: usize = 1 << STEP_BITS;
/// Times beyond 2³⁶ ns, which is over a minute, share the last bucket.
const RANGE_BITS: u32 = 36;
pub(crate) const BUCKETS: usize = (RANGE_BITS - STEP_BITS + 1) as usize * STEPS;

#[inline]
pub(crate) fn bucket(nanoseconds: u64) -> usize {
    let time = nanoseconds.clamp(1, 1 << RANGE_BITS) - 1;
    let octave = (time | STEPS as u64).ilog2() - STEP_BITS;
    octave as usize * STEPS + (time >> octave) as usize
}

/// The longest time in a bucket.
pub(crate) fn limit(bucket: usize) -> u64 {
    let octave = (bucket / STEPS).saturating_sub(1);
    ((bucket - octave * STEPS + 1) as u64) << octave
}

/// How many times fell in each bucket that has any, by the bucket's limit in nanoseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram(BTreeMap<u64, u64>);

impl FromIterator<(u64, u64)> for Histogram {
    fn from_iter<I: IntoIterator<Item = (u64, u64)>>(buckets: I) -> Self {
        Self(buckets.into_iter().filter(|(_, count)| *count > 0).collect())
    }
}

impl Histogram {
    /// Each limit and its count, in rising order.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().map(|(limit, count)| (*limit, *count))
    }

    /// The number of times up to this one, which is exact for a power of two.
    pub fn count_within(&self, nanoseconds: u64) -> u64 {
        self.0.range(..=nanoseconds).map(|(_, count)| count).sum()
    }

    /// The number of times.
    pub fn count(&self) -> u64 {
        self.count_within(u64::MAX)
    }

    /// The least limit within which this share of the times lie.
    pub fn quantile(&self, share: f64) -> Option<u64> {
        let mut left = (share.clamp(0.0, 1.0) * self.count() as f64).ceil() as u64;
        let is_reached = |(_, count): &(u64, u64)| {
            left = left.saturating_sub(*count);
            left == 0
        };
        self.buckets().find(is_reached).map(|(limit, _)| limit)
    }

    /// What has been added since it was `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let added =
            |(limit, count): (u64, u64)| (limit, count.saturating_sub(*earlier.0.get(&limit).unwrap_or(&0)));
        self.buckets().map(added).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_lies_just_within_its_limit() {
        for time in
            (1..5000).chain((12..RANGE_BITS).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]))
        {
            let own = bucket(time);
            assert!(time <= limit(own) && limit(own) <= time + time / 16, "{time}");
            assert!(own == 0 || limit(own - 1) < time, "{time}");
        }
        assert_eq!([bucket(0), bucket(u64::MAX)], [0, BUCKETS - 1]);
    }

    #[test]
    fn quantiles_are_of_the_times_in_order() {
        let times = Histogram::from_iter([(100, 500), (200, 490), (300, 9), (4000, 1), (5000, 0)]);
        assert_eq!(
            [0.0, 0.5, 0.99, 0.999, 1.0].map(|share| times.quantile(share).unwrap()),
            [100, 100, 200, 300, 4000]
        );
        let later = times.since(&Histogram::from_iter([(100, 500), (200, 489)]));
        assert_eq!((later.count(), later.quantile(0.5)), (11, Some(300)));
        assert_eq!(Histogram::default().quantile(0.5), None);
    }
}
