//! What all of a process's users of DPDK share: who has which port, and what is still to be freed.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use uxdp_dpdk_sys as sys;

/// Addresses are kept as numbers, which any thread may have.
struct Registry {
    claimed: BTreeSet<u16>,
    /// The devices whose ports have been closed. DPDK must forget one before it can be added again.
    closed: BTreeSet<usize>,
    /// The pools that have no user. Some of their buffers may still be in another port's transmit ring.
    unused_pools: Vec<usize>,
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> =
        Mutex::new(Registry { claimed: BTreeSet::new(), closed: BTreeSet::new(), unused_pools: Vec::new() });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Held while devices are added, configured or closed, which DPDK allows to one thread at a time.
pub fn configuration_lock() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that no other device or pool of this process has in its name.
pub fn unique_number() -> u32 {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    COUNT.fetch_add(1, Relaxed)
}

pub fn forget_closed_devices() {
    for device in std::mem::take(&mut registry().closed) {
        // SAFETY: DPDK gave this address, and the device has not been removed since.
        unsafe { sys::uxdp_dpdk_remove_if_unused(device as *mut _) };
    }
}

/// Claims every port that nobody has.
pub fn claim_free_ports() -> Vec<u16> {
    let (next, mut registry) = (|from| u16::try_from(sys::uxdp_dpdk_next_port(from)).ok(), registry());
    std::iter::successors(next(0), |id| next(id + 1)).filter(|id| registry.claimed.insert(*id)).collect()
}

/// Gives up a port that has been closed.
pub fn release(port: u16, device: *mut sys::Device) {
    let mut registry = registry();
    registry.claimed.remove(&port);
    registry.closed.extend((!device.is_null()).then_some(device as usize));
}

/// A pool of buffers. It is freed once no device can hold one of them.
pub struct Pool(*mut sys::Mempool);

// SAFETY: DPDK's pools may be used from any thread.
unsafe impl Send for Pool {}
// SAFETY: they may also be used from several threads at once.
unsafe impl Sync for Pool {}

impl Pool {
    /// Each buffer has a private area of `private` bytes, and then `room` bytes. The error is DPDK's number.
    pub fn new(count: u32, private: u16, room: u16, node: i32) -> Result<Self, i32> {
        const CACHE: u32 = 512;
        let name = CString::new(format!("uxdp{}", unique_number())).unwrap_or_default();
        // SAFETY: the name is a C string.
        let pool = unsafe { sys::rte_pktmbuf_pool_create(name.as_ptr(), count, CACHE, private, room, node) };
        if pool.is_null() { Err(sys::uxdp_dpdk_errno().max(1)) } else { Ok(Self(pool)) }
    }

    pub fn as_ptr(&self) -> *mut sys::Mempool {
        self.0
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let Registry { claimed, unused_pools, .. } = &mut *registry();
        unused_pools.push(self.0 as usize);
        // SAFETY: these pools have not been freed. One is freed when it has all its buffers back, or no port is open.
        unsafe {
            let is_idle = |pool: &mut usize| {
                claimed.is_empty() || sys::rte_mempool_in_use_count(*pool as *const _) == 0
            };
            unused_pools.extract_if(.., is_idle).for_each(|pool| sys::rte_mempool_free(pool as *mut _));
        }
    }
}
