//! What can be watched from outside, and outlives any one data plane.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uxdp_core::Burst;
use uxdp_io::{Counters, Stats};
use uxdp_maps::lock;

use crate::capture::Capture;

/// What one port has received. Only its worker adds to it.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Traffic([AtomicU64; 2]);

impl Traffic {
    fn add(&self, amounts: [u64; 2]) {
        self.0
            .iter()
            .zip(amounts)
            .for_each(|(count, amount)| count.store(count.load(Relaxed) + amount, Relaxed));
    }

    #[inline]
    pub fn add_burst(&self, burst: &mut Burst) {
        self.add(
            [burst.len(), burst.packets().map(|packet| packet.size()).sum()].map(|amount| amount as u64),
        );
    }
}

/// What the workers have received from one interface.
#[derive(Clone, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct InterfaceCounts {
    pub interface: String,
    pub packets: u64,
    pub bytes: u64,
}

/// The counters of all the workers that an instance has had, and the subscribers to their packets.
#[derive(Default)]
pub struct Telemetry {
    counters: Mutex<Vec<(u32, Arc<Counters>)>>,
    /// By the interface's name.
    traffic: Mutex<BTreeMap<String, Vec<Arc<Traffic>>>>,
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

    /// Counters for a port on the interface with this index, in the calling thread's namespace.
    pub(crate) fn lend_traffic(&self, ifindex: u32) -> Arc<Traffic> {
        let socket = std::os::unix::net::UnixDatagram::unbound();
        let name = socket.ok().and_then(|socket| rustix::net::netdevice::index_to_name(socket, ifindex).ok());
        self.traffic_of(name.unwrap_or_else(|| ifindex.to_string()))
    }

    fn traffic_of(&self, interface: String) -> Arc<Traffic> {
        let mut all = lock(&self.traffic);
        let own = all.entry(interface).or_default();
        let free = own.iter().find(|traffic| Arc::strong_count(traffic) == 1).cloned();
        free.unwrap_or_else(|| own.push_mut(Arc::default()).clone())
    }

    /// Adds what another process has counted.
    pub fn inherit_traffic(&self, counts: &InterfaceCounts) {
        self.traffic_of(counts.interface.clone()).add([counts.packets, counts.bytes]);
    }

    /// Each interface's counts.
    pub fn traffic(&self) -> Vec<InterfaceCounts> {
        let sum = |(interface, ports): (&String, &Vec<Arc<Traffic>>)| {
            let [packets, bytes] = [0, 1].map(|at| ports.iter().map(|port| port.0[at].load(Relaxed)).sum());
            InterfaceCounts { interface: interface.clone(), packets, bytes }
        };
        lock(&self.traffic).iter().map(sum).collect()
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
