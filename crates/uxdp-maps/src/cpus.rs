use std::sync::LazyLock;

/// The number of slots in a per-CPU map: the kernel's count of possible CPUs.
pub fn possible_cpus() -> u32 {
    static COUNT: LazyLock<u32> = LazyLock::new(|| {
        let listed = std::fs::read_to_string("/sys/devices/system/cpu/possible").ok();
        let highest = listed.and_then(|list| list.trim().rsplit(['-', ',']).next()?.parse::<u32>().ok());
        // SAFETY: sysconf has no preconditions.
        let configured = || unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as u32;
        highest.map_or_else(configured, |cpu| cpu + 1)
    });
    *COUNT
}

/// Starts fetching the cache line at an address, which need not be valid.
#[inline]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch never faults.
    unsafe { std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast()) };
}

/// The NUMA node that a CPU is on.
pub fn numa_node(cpu: u32) -> u32 {
    let entries =
        std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).into_iter().flatten().flatten();
    { entries }.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()).unwrap_or(0)
}
