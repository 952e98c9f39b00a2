//! What workers did between two of their reports.

use indexmap::IndexMap;
use uxdp_io::Activity;

use crate::{Counts, SideExit, Status, WorkerStatus};

/// The counts of an interval, for all workers or for one.
#[derive(Clone, Default)]
pub struct Change {
    /// By how much each count rose.
    pub counts: Counts,
    /// Each worker's CPU and part.
    pub workers: Vec<(u32, Change)>,
    /// The side exits that were taken, the most taken first.
    pub side_exits: Vec<SideExit>,
}

impl Counts {
    fn since(&self, earlier: &Self) -> Self {
        let rise = |count: fn(&Self) -> u64| count(self).saturating_sub(count(earlier));
        let rises = |group: fn(&Self) -> &IndexMap<String, u64>| {
            let earlier = |name| group(earlier).get(name).copied().unwrap_or(0);
            group(self).iter().map(|(name, now)| (name.clone(), now.saturating_sub(earlier(name)))).collect()
        };
        let time = |activity: &Activity| {
            (activity.name().into(), (self.time(*activity) - earlier.time(*activity)).max(0.0))
        };
        Self {
            packets: rise(|counts| counts.packets),
            hot_packets: rise(|counts| counts.hot_packets),
            sent: rise(|counts| counts.sent),
            passed: rise(|counts| counts.passed),
            copies: rise(|counts| counts.copies),
            from_host: rise(|counts| counts.from_host),
            delivered: rise(|counts| counts.delivered),
            from_application: rise(|counts| counts.from_application),
            seconds: (self.seconds - earlier.seconds).max(0.0),
            actions: rises(|counts| &counts.actions),
            drops: rises(|counts| &counts.drops),
            time: Activity::ALL.iter().map(time).collect(),
            jitter: (&self.jitter.times().since(&earlier.jitter.times())).into(),
        }
    }
}

impl Change {
    /// From one report to a later one.
    pub fn new(before: &Status, after: &Status) -> Self {
        let unborn = Counts { seconds: before.counts.seconds, ..Counts::default() };
        let worker = |WorkerStatus { counts, cpu }: &WorkerStatus| {
            let earlier = before.workers.iter().find(|earlier| earlier.cpu == *cpu);
            (
                *cpu,
                Self {
                    counts: counts.since(earlier.map_or(&unborn, |earlier| &earlier.counts)),
                    ..Self::default()
                },
            )
        };
        // A count that has fallen is that of a new hot path.
        let rise = |exit: &SideExit| {
            let same = before
                .side_exits
                .iter()
                .find(|old| (&old.program, &old.place) == (&exit.program, &exit.place));
            let packets = same.and_then(|old| exit.packets.checked_sub(old.packets)).unwrap_or(exit.packets);
            (packets > 0).then(|| SideExit { packets, ..exit.clone() })
        };
        let mut side_exits: Vec<_> = after.side_exits.iter().filter_map(rise).collect();
        side_exits.sort_by_key(|exit| std::cmp::Reverse(exit.packets));
        Self {
            side_exits,
            counts: after.counts.since(&before.counts),
            workers: after.workers.iter().map(worker).collect(),
        }
    }

    /// One of its counts, for each second.
    pub fn rate(&self, count: u64) -> f64 {
        count as f64 / self.counts.seconds.max(f64::MIN_POSITIVE)
    }

    /// Packets a second.
    pub fn packet_rate(&self) -> f64 {
        self.rate(self.counts.packets)
    }

    /// The name and rate of each count in one of its groups.
    pub fn rates<'a>(&self, group: &'a IndexMap<String, u64>) -> Vec<(&'a str, f64)> {
        group.iter().map(|(name, count)| (name.as_str(), self.rate(*count))).collect()
    }

    /// The seconds spent polling or asleep.
    pub fn idle(&self) -> f64 {
        self.counts.time(Activity::Polling) + self.counts.time(Activity::Asleep)
    }

    /// The share of the time that went to frames.
    pub fn load(&self) -> f64 {
        let busy = self.counts.time(Activity::Busy);
        busy / (busy + self.idle()).max(f64::MIN_POSITIVE)
    }

    /// The load of the busiest worker, which is the first to lose frames.
    pub fn peak_load(&self) -> f64 {
        self.workers.iter().map(|(_, worker)| worker.load()).fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_happened_in_between_counts() {
        let counts = |seconds: f64, busy: f64| Counts {
            seconds,
            packets: 100 * seconds as u64,
            time: [("busy".into(), busy), ("polling".into(), seconds - busy)].into(),
            ..Counts::default()
        };
        let worker = |cpu, seconds, busy| WorkerStatus { cpu, counts: counts(seconds, busy) };
        let status = |counts, workers| Status { counts, workers, ..Status::default() };
        let later = Counts { drops: [("device".into(), 8)].into(), ..counts(14.0, 0.0) };
        let change = Change::new(
            &status(counts(10.0, 0.0), vec![worker(1, 10.0, 9.0)]),
            &status(later, vec![worker(0, 14.0, 7.0), worker(1, 14.0, 10.0)]),
        );
        let [(0, new), (1, old)] = &change.workers[..] else { panic!() };
        assert_eq!((old.load(), old.packet_rate(), new.counts.seconds), (0.25, 100.0, 4.0));
        assert_eq!((change.peak_load(), change.rates(&change.counts.drops)), (0.5, vec![("device", 2.0)]));
    }
}
