//! What can be watched from outside, and outlives any one data plane.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use uxdp_io::{Counters, Stats};
use uxdp_maps::lock;

use crate::capture::Capture;

/// The counters of all the workers that an instance has had, and the subscribers to their packets.
#[derive(Default)]
pub struct Telemetry {
    counters: Mutex<Vec<(u32, Arc<Counters>)>>,
    /// Where `uxdp dump` subscribes.
    pub capture: Capture,
}

impl Telemetry {
    /// Counters for a CPU, which nobody else adds to while the caller has them.
    pub fn lend(&self, cpu: u32) -> Arc<Counters> {
        let mut all = lock(&self.counters);
        let free = all.iter().position(|(own, counters)| *own == cpu && Arc::strong_count(counters) == 1);
        let place = free.unwrap_or_else(|| {
            let after_same_cpu =
                all.iter().rposition(|(own, _)| *own == cpu).map_or(all.len(), |last| last + 1);
            all.insert(after_same_cpu, (cpu, Arc::default()));
            after_same_cpu
        });
        all[place].1.clone()
    }

    /// The counts in all.
    pub fn stats(&self, elapsed: Duration) -> Stats {
        sum(&lock(&self.counters), elapsed)
    }

    /// Each CPU's counts, in the order in which they were first lent.
    pub fn stats_by_cpu(&self, elapsed: Duration) -> Vec<(u32, Stats)> {
        let all = lock(&self.counters);
        all.chunk_by(|one, next| one.0 == next.0).map(|same| (same[0].0, sum(same, elapsed))).collect()
    }
}

fn sum(counters: &[(u32, Arc<Counters>)], elapsed: Duration) -> Stats {
    Stats::sum(counters.iter().map(|(_, own)| &**own), elapsed)
}
