//! DPDK: its environment, its devices and their queues.

mod eal;
mod queue;

use std::ffi::{CStr, CString};
use std::sync::Arc;

use uxdp_core::{HEADROOM, MAX_LINEAR};
use uxdp_dpdk_sys as sys;

use crate::interface::Interface;
use crate::{Device, Needs, Port, PortError};
use queue::Queue;

const RING_SIZE: u16 = 1024;
const BUFFERS_PER_QUEUE: u32 = 8192;
const POOL_CACHE: u32 = 512;
/// DPDK leaves only 128 bytes of headroom. The private area just before them makes up the rest.
const EXTRA_HEADROOM: u16 = 128;

/// Every port that DPDK finds, with a queue for each worker where the device has them.
///
/// DPDK starts once in a process, so the first arguments are the ones that count.
#[derive(Clone, Debug, Default)]
pub struct Dpdk {
    args: Vec<String>,
    interfaces: Vec<String>,
}

impl Dpdk {
    /// DPDK with default arguments. Without huge pages it serves only virtual devices.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds arguments for DPDK's EAL, such as `-a 0000:3b:00.0` or `--vdev net_null0`.
    pub fn eal_args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Adds a kernel interface, through DPDK's `net_af_xdp` driver.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.interfaces.push(name.into());
        self
    }
}

impl Device for Dpdk {
    fn open(mut self: Box<Self>, needs: Needs) -> Result<Vec<Box<dyn Port>>, PortError> {
        for (index, name) in self.interfaces.iter().enumerate() {
            let Interface { name, queues, paired, .. } = Interface::find(name)?;
            // The driver counts only paired queues, so any others need a device each.
            let count = if paired { queues } else { 1 };
            let device = |first| {
                format!(
                    "--vdev=net_af_xdp_uxdp{index}_{first},iface={name},start_queue={first},queue_count={count},busy_budget=0"
                )
            };
            self.args.extend((0..queues).step_by(count as usize).map(device));
        }
        eal::start(&self.args)?;
        let next = |from| u16::try_from(sys::uxdp_dpdk_next_port(from)).ok();
        let mut ports: Vec<Box<dyn Port>> = Vec::new();
        for id in std::iter::successors(next(0), |id| next(id + 1)) {
            let device = Arc::new(Started::new(id, needs)?);
            let earlier = ports.iter().filter(|port| port.origin().0 == device.ifindex).count() as u32;
            ports.extend(
                (0..device.queues)
                    .map(|queue| Box::new(Queue::new(device.clone(), queue, earlier)) as Box<dyn Port>),
            );
        }
        if ports.is_empty() { Err(eal::no_ports()) } else { Ok(ports) }
    }
}

/// A running device, which stops when its last queue is dropped.
struct Started {
    id: u16,
    queues: u16,
    ifindex: u32,
    /// Bytes before each buffer that a frame's head may move into.
    extra_headroom: u16,
    pool: *mut sys::Mempool,
}

// SAFETY: DPDK's pools may be used from any thread.
unsafe impl Send for Started {}
// SAFETY: as above.
unsafe impl Sync for Started {}

impl Started {
    fn new(id: u16, needs: Needs) -> Result<Self, PortError> {
        let failed = |action: &str, errno: i32| {
            PortError::Dpdk(format!(
                "cannot {action} DPDK port {id}: {}",
                std::io::Error::from_raw_os_error(errno.abs())
            ))
        };
        let mut info = sys::Info { driver: c"".as_ptr(), if_index: 0, max_queues: 1 };
        // SAFETY: the port exists, and the driver's name is a static string.
        let (error, driver) =
            unsafe { (sys::uxdp_dpdk_info(id, &mut info), CStr::from_ptr(info.driver).to_string_lossy()) };
        if error != 0 {
            return Err(failed("query", error));
        }
        // AF_XDP brings the kernel's headroom, needs a buffer to fit a page, and cannot leave out a queue.
        let is_af_xdp = driver == "net_af_xdp";
        let (extra_headroom, room) = if is_af_xdp {
            (0, 3840)
        } else {
            (EXTRA_HEADROOM, (HEADROOM + MAX_LINEAR).next_multiple_of(64) as u16)
        };
        let queues =
            if is_af_xdp { info.max_queues } else { info.max_queues.min(needs.workers as u16) }.max(1);
        let (name, count) = (
            CString::new(format!("uxdp{id}")).unwrap_or_default(),
            BUFFERS_PER_QUEUE * (u32::from(queues) + 1) - 1,
        );
        // SAFETY: the name is a C string.
        let pool = unsafe {
            sys::rte_pktmbuf_pool_create(
                name.as_ptr(),
                count,
                POOL_CACHE,
                extra_headroom,
                room,
                sys::rte_eth_dev_socket_id(id),
            )
        };
        if pool.is_null() {
            return Err(failed(
                "get memory (add huge pages, or raise EAL's -m) for the buffers of",
                sys::uxdp_dpdk_errno(),
            ));
        }
        let ifindex = if info.if_index == 0 { u32::from(id) + 1 } else { info.if_index };
        let device = Self { id, queues, ifindex, extra_headroom, pool };
        // SAFETY: the port exists, and the pool outlives it.
        match unsafe {
            sys::uxdp_dpdk_start(id, queues, if is_af_xdp { 4 * RING_SIZE } else { RING_SIZE }, pool)
        } {
            0 => log::info!(
                "DPDK port {id}: {driver} with {queues} queue{}",
                if queues == 1 { "" } else { "s" }
            ),
            error => return Err(failed("start", error)),
        }
        Ok(device)
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        // SAFETY: no queue is left to use the port or the pool.
        unsafe {
            sys::rte_eth_dev_stop(self.id);
            sys::rte_eth_dev_close(self.id);
            sys::rte_mempool_free(self.pool);
        }
    }
}
