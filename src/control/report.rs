//! The state of running workers, as the JSON that `docs/commands.md` describes.

use std::sync::{Arc, Weak};

use serde_json::{Value, json};

use crate::maps::Map;
use crate::workers::Team;
use crate::{Action, Activity, DropReason, Stats, Workers};

/// Reports on workers for as long as they exist.
#[derive(Clone)]
pub struct Reporter(Weak<Team>);

fn counts(stats: &Stats) -> Value {
    let drops = DropReason::ALL.iter().map(|reason| (reason.name(), stats.drops(*reason)));
    json!({
        "packets": stats.packets,
        "sent": stats.sent,
        "passed": stats.passed,
        "copies": stats.copies,
        "from_host": stats.from_host,
        "seconds": stats.elapsed.as_secs_f64(),
        "actions": Action::ALL.iter().map(|action| (action.name(), stats.count(*action))).collect::<Value>(),
        "drops": drops.filter(|(_, count)| *count > 0).collect::<Value>(),
        "time": Activity::ALL.iter().map(|activity| (activity.name(), stats.time(*activity).as_secs_f64())).collect::<Value>(),
    })
}

fn map(map: Map) -> Value {
    json!({
        "name": map.name(),
        "type": map.kind().name(),
        "key_size": map.key_size(),
        "value_size": map.value_size(),
        "max_entries": map.max_entries(),
        "entries": map.count(),
        "memory": map.memory(),
        "lost": map.raw.raw().ring().map(|ring| ring.lost()),
    })
}

pub(super) fn report(team: &Team) -> Value {
    let worker = |(cpu, stats): (u32, Stats)| {
        let mut own = counts(&stats);
        own["cpu"] = cpu.into();
        own
    };
    let (mut report, program) = (counts(&team.stats()), team.program());
    report["program"] = program.name().into();
    report["workers"] = team.stats_by_cpu().into_iter().map(worker).collect();
    report["maps"] = program.loaded.maps().map(map).collect();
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
