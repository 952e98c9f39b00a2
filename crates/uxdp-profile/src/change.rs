//! What workers did between two of their reports.

use serde_json::Value;
use uxdp::Activity;
use uxdp::inspect::Histogram;

/// Two reports, of all workers or of one.
#[derive(Clone)]
pub struct Change {
    /// The earlier report.
    pub before: Value,
    /// The later one.
    pub after: Value,
}

impl Change {
    fn of(&self, part: impl Fn(&Value) -> &Value) -> f64 {
        let [before, after] = [&self.before, &self.after].map(|report| part(report).as_f64().unwrap_or(0.0));
        (after - before).max(0.0)
    }

    /// The time between them.
    pub fn seconds(&self) -> f64 {
        self.of(|report| &report["seconds"])
    }

    /// By how much a count rose.
    pub fn count(&self, key: &str) -> u64 {
        let [before, after] = [&self.before, &self.after].map(|report| report[key].as_u64().unwrap_or(0));
        after.saturating_sub(before)
    }

    /// The same for each second.
    pub fn rate(&self, key: &str) -> f64 {
        self.count(key) as f64 / self.seconds().max(f64::MIN_POSITIVE)
    }

    /// The name and rate of each count in a group, such as `actions`.
    pub fn rates(&self, group: &str) -> Vec<(&str, f64)> {
        let rate =
            |name: &str| self.of(|report| &report[group][name]) / self.seconds().max(f64::MIN_POSITIVE);
        self.after[group]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, _)| (name.as_str(), rate(name)))
            .collect()
    }

    pub(crate) fn time(&self, activity: Activity) -> f64 {
        self.of(|report| &report["time"][activity.name()])
    }

    /// The seconds spent polling or asleep.
    pub fn idle(&self) -> f64 {
        self.time(Activity::Polling) + self.time(Activity::Asleep)
    }

    /// The share of the time that went to frames.
    pub fn load(&self) -> f64 {
        let busy = self.time(Activity::Busy);
        busy / (busy + self.idle()).max(f64::MIN_POSITIVE)
    }

    /// The load of the busiest worker, which is the first to lose frames.
    pub fn peak_load(&self) -> f64 {
        self.workers().iter().map(Self::load).fold(0.0, f64::max)
    }

    /// The times of the bursts.
    pub fn bursts(&self) -> Histogram {
        Self::histogram(&self.after).since(&Self::histogram(&self.before))
    }

    /// The times of all of a report's bursts.
    pub fn histogram(report: &Value) -> Histogram {
        let buckets = report["jitter"]["histogram"].as_array().into_iter().flatten();
        buckets.filter_map(|bucket| bucket[0].as_u64().zip(bucket[1].as_u64())).collect()
    }

    /// Each worker's part.
    pub fn workers(&self) -> Vec<Self> {
        let [before, after] =
            [&self.before, &self.after].map(|report| report["workers"].as_array().into_iter().flatten());
        let pair = |after: &Value| {
            let new = || serde_json::json!({ "seconds": self.before["seconds"] });
            let before = before.clone().find(|earlier| earlier["cpu"] == after["cpu"]).cloned();
            Self { before: before.unwrap_or_else(new), after: after.clone() }
        };
        after.map(pair).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn only_what_happened_in_between_counts() {
        let worker = |cpu, seconds, busy: f64| json!({"cpu": cpu, "seconds": seconds, "packets": 100 * seconds, "time": {"busy": busy, "polling": seconds as f64 - busy}});
        let change = super::Change {
            before: json!({"seconds": 10, "drops": {}, "workers": [worker(1, 10, 9.0)]}),
            after: json!({"seconds": 14, "drops": {"device": 8}, "workers": [worker(0, 14, 7.0), worker(1, 14, 10.0)]}),
        };
        let [new, old] = &change.workers()[..] else { panic!() };
        assert_eq!((old.load(), old.rate("packets"), new.seconds()), (0.25, 100.0, 4.0));
        assert_eq!((change.peak_load(), change.rates("drops")), (0.5, vec![("device", 2.0)]));
    }
}
