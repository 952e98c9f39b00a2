//! The state of running workers. As JSON it is what `docs/commands.md` describes, so each field is a released key.

#![allow(missing_docs)]

use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use uxdp_core::{Action, Plain};
use uxdp_dataplane::{InterfaceCounts, Telemetry};
use uxdp_io::{Activity, DropReason, Histogram, Stats};
use uxdp_vm::Executable;

/// The quantiles of burst times that are reported.
pub const QUANTILES: [f64; 4] = [0.5, 0.99, 0.999, 1.0];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Status {
    /// The name and the process are added for a client of the instance's socket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(flatten)]
    pub counts: Counts,
    /// The packets that the kernel has run the program on instead. They are in no other count.
    #[serde(default)]
    pub kernel_packets: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<FallbackStatus>,
    #[serde(default)]
    pub traffic: Vec<InterfaceCounts>,
    pub workers: Vec<WorkerStatus>,
    pub program: String,
    /// The programs that it runs in turn, if it is a chain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub chain: Vec<LinkStatus>,
    pub maps: Vec<MapStatus>,
    /// Where packets have left the present hot paths, the most taken first.
    #[serde(default)]
    pub side_exits: Vec<SideExit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ports: Option<String>,
    /// The rest is only for `uxdp exec`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_runs: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub programs: Option<Vec<ProgramStatus>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interfaces: Option<Vec<InterfaceStatus>>,
}

/// Where the programs run, if the kernel is their fallback.
#[derive(Clone, Serialize, Deserialize)]
pub struct FallbackStatus {
    /// `uxdp` or `kernel`.
    pub owner: String,
    /// Why that is the kernel.
    pub reason: Option<String>,
    /// How old the kernel's copy of a map may be.
    pub lag_seconds: f64,
    /// How old a write to the kernel's copy may be that uxdp has not seen.
    pub outside_lag_seconds: f64,
}

/// What all workers, or one, have done. Names are text, because the instance may be of a later release.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Counts {
    pub packets: u64,
    #[serde(default)]
    pub hot_packets: u64,
    pub sent: u64,
    pub passed: u64,
    pub copies: u64,
    pub from_host: u64,
    pub delivered: u64,
    pub from_application: u64,
    pub seconds: f64,
    pub actions: IndexMap<String, u64>,
    /// Only the reasons that have occurred.
    pub drops: IndexMap<String, u64>,
    /// Seconds, by activity.
    pub time: IndexMap<String, f64>,
    pub jitter: Jitter,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct WorkerStatus {
    #[serde(flatten)]
    pub counts: Counts,
    pub cpu: u32,
}

/// The times of bursts.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Jitter {
    pub bursts: u64,
    pub p50_ns: Option<u64>,
    pub p99_ns: Option<u64>,
    pub p999_ns: Option<u64>,
    pub max_ns: Option<u64>,
    /// Each bucket's limit in nanoseconds, and its count.
    pub histogram: Vec<(u64, u64)>,
    /// Their sum, where it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MapStatus {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub key_size: u32,
    pub value_size: u32,
    pub max_entries: u32,
    pub entries: Option<u32>,
    pub memory: u64,
    pub lost: Option<u64>,
    /// The kernel's id, under `uxdp exec`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SideExit {
    pub program: String,
    pub place: String,
    pub packets: u64,
}

impl SideExit {
    pub fn all(executables: &[Arc<Executable>]) -> Vec<Self> {
        let mut all = Vec::new();
        for executable in executables {
            let exit = |(place, packets)| Self { program: executable.program().name.clone(), place, packets };
            all.extend(executable.side_exits().into_iter().map(exit));
        }
        all.sort_by_key(|exit| std::cmp::Reverse(exit.packets));
        all
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ProgramStatus {
    pub id: u32,
    pub name: String,
    /// `uxdp` or `kernel`.
    #[serde(default)]
    pub runs_in: String,
    /// Why that is the kernel.
    pub reason: Option<String>,
}

impl ProgramStatus {
    pub fn new(id: u32, name: &str, reason: Option<&str>) -> Self {
        let runs_in = if reason.is_some() { "kernel" } else { "uxdp" };
        Self { id, name: name.into(), runs_in: runs_in.into(), reason: reason.map(String::from) }
    }
}

/// One program of a chain.
#[derive(Clone, Serialize, Deserialize)]
pub struct LinkStatus {
    pub program: String,
    pub packets: u64,
    pub actions: IndexMap<String, u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct InterfaceStatus {
    pub name: String,
    pub program: String,
    /// Why it is not served.
    pub error: Option<String>,
}

impl Status {
    /// The counts of workers that have run for `elapsed`, and nothing else yet.
    pub fn new(telemetry: &Telemetry, elapsed: Duration) -> Self {
        let worker = |(cpu, stats)| WorkerStatus { counts: Counts::from(&stats), cpu };
        let workers = telemetry.stats_by_cpu(elapsed).into_iter().map(worker).collect();
        let counts = Counts::from(&telemetry.stats(elapsed));
        Self { counts, workers, traffic: telemetry.traffic(), ..Self::default() }
    }

    /// Adds these counts of another process to this one's, before its workers start.
    pub fn add_to(&self, telemetry: &Telemetry) {
        self.traffic.iter().for_each(|counts| telemetry.inherit_traffic(counts));
        for WorkerStatus { counts, cpu } in &self.workers {
            let counters = telemetry.lend(*cpu);
            let named = |all: &IndexMap<String, u64>, name| all.get(name).copied().unwrap_or(0);
            Action::ALL
                .iter()
                .for_each(|action| counters.add_action(*action, named(&counts.actions, action.name())));
            DropReason::ALL
                .iter()
                .for_each(|reason| counters.add_drops(*reason, named(&counts.drops, reason.name())));
            counters.add_hot(counts.hot_packets as usize);
            counters.add_sent(counts.sent);
            counters.add_passed(counts.passed);
            counters.add_copies(counts.copies);
            counters.add_from_host(counts.from_host);
            counters.add_application(counts.delivered, counts.from_application);
        }
    }

    /// Why the instance does not serve its ports, or has none, if that is so.
    pub fn ailment(&self) -> Option<String> {
        let failed = |each: &InterfaceStatus| {
            Some(format!("{} is not served: {}", Plain(&each.name), Plain(each.error.as_ref()?)))
        };
        let in_kernel = |fallback: &FallbackStatus| {
            Some(format!("the kernel runs the programs: {}", Plain(fallback.reason.as_ref()?)))
        };
        let has_ports = self.interfaces.as_ref().map_or(!self.workers.is_empty(), |all| !all.is_empty());
        (self.interfaces.iter().flatten().find_map(failed))
            .or_else(|| (!has_ports).then(|| "no port is served".into()))
            .or_else(|| self.fallback.as_ref().and_then(in_kernel))
    }
}

impl Counts {
    pub fn time(&self, activity: Activity) -> f64 {
        self.time.get(activity.name()).copied().unwrap_or(0.0)
    }
}

impl From<&Stats> for Counts {
    fn from(stats: &Stats) -> Self {
        let drops = DropReason::ALL.iter().map(|reason| (reason.name().into(), stats.drops(*reason)));
        Self {
            packets: stats.packets,
            hot_packets: stats.hot_packets,
            sent: stats.sent,
            passed: stats.passed,
            copies: stats.copies,
            from_host: stats.from_host,
            delivered: stats.delivered,
            from_application: stats.from_application,
            seconds: stats.elapsed.as_secs_f64(),
            actions: Action::ALL.iter().map(|action| (action.name().into(), stats.count(*action))).collect(),
            drops: drops.filter(|(_, count)| *count > 0).collect(),
            time: Activity::ALL
                .iter()
                .map(|each| (each.name().into(), stats.time(*each).as_secs_f64()))
                .collect(),
            jitter: Jitter { seconds: Some(stats.bursts().1.as_secs_f64()), ..stats.bursts().0.into() },
        }
    }
}

impl Jitter {
    pub fn times(&self) -> Histogram {
        self.histogram.iter().copied().collect()
    }
}

impl From<&Histogram> for Jitter {
    fn from(times: &Histogram) -> Self {
        let [p50_ns, p99_ns, p999_ns, max_ns] = QUANTILES.map(|share| times.quantile(share));
        Self {
            bursts: times.count(),
            p50_ns,
            p99_ns,
            p999_ns,
            max_ns,
            histogram: times.buckets().collect(),
            seconds: None,
        }
    }
}

impl MapStatus {
    pub fn new(name: &str, map: &uxdp_maps::Map) -> Self {
        let uxdp_maps::MapDef { kind, key_size, value_size, max_entries, .. } = *map.def();
        let (name, kind, lost) = (name.into(), kind.name().into(), map.raw().ring().map(|ring| ring.lost()));
        Self {
            name,
            kind,
            key_size,
            value_size,
            max_entries,
            entries: map.count(),
            memory: map.resident(),
            lost,
            id: None,
        }
    }
}
