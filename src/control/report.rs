//! The state of running workers, as the JSON that `docs/commands.md` describes.

use std::sync::{Arc, Weak};

use serde_json::{Value, json};

use crate::inspect::Histogram;
use crate::workers::Team;
use crate::{Action, Activity, DropReason, Stats, Workers};

/// Reports on workers for as long as they exist.
#[derive(Clone)]
pub struct Reporter(Weak<Team>);

/// The quantiles of burst times that are reported, and their keys.
pub const QUANTILES: [(f64, &str); 4] =
    [(0.5, "p50_ns"), (0.99, "p99_ns"), (0.999, "p999_ns"), (1.0, "max_ns")];

/// The number of bursts, their quantiles and their buckets.
pub fn jitter_report(times: &Histogram) -> Value {
    let mut report = json!({ "bursts": times.count() });
    QUANTILES.iter().for_each(|(share, key)| report[key] = times.quantile(*share).into());
    report["histogram"] = json!(Vec::from_iter(times.buckets()));
    report
}

fn counts(stats: &Stats) -> Value {
    let mut jitter = jitter_report(stats.bursts().0);
    jitter["seconds"] = stats.bursts().1.as_secs_f64().into();
    let drops = DropReason::ALL.iter().map(|reason| (reason.name(), stats.drops(*reason)));
    json!({
        "packets": stats.packets,
        "sent": stats.sent,
        "passed": stats.passed,
        "copies": stats.copies,
        "from_host": stats.from_host,
        "delivered": stats.delivered,
        "from_application": stats.from_application,
        "seconds": stats.elapsed.as_secs_f64(),
        "actions": Action::ALL.iter().map(|action| (action.name(), stats.count(*action))).collect::<Value>(),
        "drops": drops.filter(|(_, count)| *count > 0).collect::<Value>(),
        "time": Activity::ALL.iter().map(|activity| (activity.name(), stats.time(*activity).as_secs_f64())).collect::<Value>(),
        "jitter": jitter,
    })
}

/// A map's shape and use.
pub fn map_report(name: &str, map: &uxdp_maps::Map) -> Value {
    let def = map.def();
    json!({
        "name": name,
        "type": def.kind.name(),
        "key_size": def.key_size,
        "value_size": def.value_size,
        "max_entries": def.max_entries,
        "entries": map.count(),
        "memory": map.resident(),
        "lost": map.raw().ring().map(|ring| ring.lost()),
    })
}

/// The counts in all, and those of each CPU's worker.
pub fn workers_report(total: &Stats, each: Vec<(u32, Stats)>) -> Value {
    let worker = |(cpu, stats): (u32, Stats)| {
        let mut own = counts(&stats);
        own["cpu"] = cpu.into();
        own
    };
    let mut report = counts(total);
    report["workers"] = each.into_iter().map(worker).collect();
    report
}

pub(super) fn report(team: &Team) -> Value {
    let (mut report, program) = (workers_report(&team.stats(), team.stats_by_cpu()), team.program());
    report["program"] = program.name().into();
    report["maps"] = program.loaded.maps().map(|map| map_report(map.name(), &map.raw)).collect();
    report
}

impl Reporter {
    #[allow(missing_docs)]
    pub fn new(workers: &Workers) -> Self {
        Self(Arc::downgrade(&workers.team))
    }

    /// The counts, for all workers and for each, and the maps.
    pub fn report(&self) -> Value {
        self.0.upgrade().map(|team| report(&team)).unwrap_or_default()
    }
}
