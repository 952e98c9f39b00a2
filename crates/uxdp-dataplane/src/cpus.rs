//! Which CPUs threads run on.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use uxdp_core::{Error, Result};

/// Those that the calling thread may run on.
pub fn allowed() -> Vec<u32> {
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).map(|cpu| cpu as u32).collect()
}

/// The first that the calling thread may run on.
pub fn first() -> u32 {
    allowed().first().copied().unwrap_or(0)
}

/// Pins the calling thread.
pub fn pin(cpu: u32) -> Result<()> {
    let mut set = CpuSet::new();
    if (cpu as usize) < CpuSet::MAX_CPU {
        set.set(cpu as usize);
    }
    sched_setaffinity(None, &set)
        .map_err(|_| Error::invalid(format!("cannot run on CPU {cpu}; this process has {:?}", allowed())))
}

/// Runs `task` on a thread that is pinned to `cpu`.
pub fn on_cpu<T: Send>(cpu: u32, task: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(|| pin(cpu).and_then(|()| task())).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// `count` of this process's CPUs, or as many as it has, with those on `nodes` first.
pub fn choose(count: usize, nodes: &[u32]) -> Vec<u32> {
    let mut cpus = allowed();
    cpus.sort_by_cached_key(|cpu| !nodes.contains(&uxdp_maps::numa_node(*cpu)));
    cpus.truncate(count.max(1));
    cpus
}

/// Refuses a list of CPUs that cannot each have a worker.
pub fn check(cpus: &[u32]) -> Result<()> {
    for (index, cpu) in cpus.iter().enumerate() {
        if cpus[..index].contains(cpu) {
            return Err(Error::invalid(format!(
                "CPU {cpu} is given twice; its workers would share their per-CPU values"
            )));
        }
        on_cpu(*cpu, || Ok(()))?;
    }
    Ok(())
}
