//! One DPDK device, and its buffers.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::AddressFamily;
use uxdp_core::{HEADROOM, MAX_LINEAR};
use uxdp_dpdk_sys as sys;

use crate::PortError;

const RING_SIZE: u16 = 1024;
/// A virtual device does not wake its worker as fast as frames can come.
pub const SOCKET_RING_SIZE: u16 = 4096;
const BUFFERS_PER_QUEUE: u32 = 8192;
const POOL_CACHE: u32 = 512;
/// DPDK leaves only 128 bytes of headroom. The private area just before them makes up the rest.
const EXTRA_HEADROOM: u16 = 128;
/// Drivers whose queues are chosen by their arguments, and have traffic whether or not they are polled.
const FIXED_QUEUES: [&str; 3] = ["net_af_xdp", "net_af_packet", "net_pcap"];

/// Frees a pool, which must outlive every device that may hold one of its buffers.
pub struct Pool(*mut sys::Mempool);

// SAFETY: DPDK's pools may be used from any thread.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    pub fn as_ptr(&self) -> *mut sys::Mempool {
        self.0
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the devices have been closed.
        unsafe { sys::rte_mempool_free(self.0) };
    }
}

/// A device, which is closed when dropped.
pub struct Started {
    pub id: u16,
    pub name: String,
    pub driver: String,
    /// The kernel's interface behind it, or zero.
    pub if_index: u32,
    pub mac: [u8; 6],
    pub queues: u16,
    pub ring_size: u16,
    /// Bytes before each buffer that a frame's head may move into.
    pub extra_headroom: u16,
    /// The size of a buffer, with DPDK's headroom.
    room: u16,
    /// Each queue's socket, if it serves a kernel interface.
    pub sockets: Vec<OwnedFd>,
}

/// Copies of this process's sockets of a family, by inode. DPDK has no call that gives away its own.
fn sockets(family: AddressFamily) -> BTreeMap<u64, OwnedFd> {
    let copy = |entry: std::fs::DirEntry| {
        // SAFETY: it is only copied at once, which fails cleanly if another thread has closed it.
        let fd = unsafe { BorrowedFd::borrow_raw(entry.file_name().to_str()?.parse().ok()?) };
        let is_wanted = rustix::net::sockopt::socket_domain(fd) == Ok(family);
        let fd = is_wanted.then(|| fd.try_clone_to_owned())?.ok()?;
        Some((rustix::fs::fstat(&fd).ok()?.st_ino, fd))
    };
    std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().filter_map(copy).collect()
}

impl Started {
    pub fn new(id: u16) -> Result<Self, PortError> {
        let mut info =
            sys::Info { driver: c"".as_ptr(), if_index: 0, max_queues: 1, mac: [0; 6], name: [0; 64] };
        // SAFETY: the port exists, and the driver's name is a static string.
        let (error, driver) = unsafe { (sys::uxdp_dpdk_info(id, &mut info), CStr::from_ptr(info.driver)) };
        let device = Self {
            id,
            name: CStr::from_bytes_until_nul(&info.name).unwrap_or_default().to_string_lossy().into(),
            driver: driver.to_string_lossy().into(),
            if_index: info.if_index,
            mac: info.mac,
            queues: info.max_queues.max(1),
            ring_size: RING_SIZE,
            extra_headroom: EXTRA_HEADROOM,
            room: (HEADROOM + MAX_LINEAR).next_multiple_of(64) as u16,
            sockets: Vec::new(),
        };
        device.check("query", error).map(|()| device)
    }

    pub fn is_af_xdp(&self) -> bool {
        self.driver == "net_af_xdp"
    }

    fn check(&self, action: &str, errno: i32) -> Result<(), PortError> {
        match errno {
            0 => Ok(()),
            _ => Err(PortError::Dpdk(format!(
                "cannot {action} {self}: {}",
                std::io::Error::from_raw_os_error(errno.abs())
            ))),
        }
    }

    /// Fits the buffers to a packet socket's ring, and finds that socket.
    pub fn use_packet_socket(&mut self, slot_size: u16) {
        let is_own = |socket: &OwnedFd| {
            let address = rustix::net::getsockname(socket).ok().filter(|address| address.addr_len() >= 8);
            // SAFETY: the kernel wrote at least this much of a `struct sockaddr_ll`, whose second word is the interface.
            address.is_some_and(
                |address| unsafe { address.as_ptr().cast::<u32>().add(1).read() } == self.if_index,
            )
        };
        // The newest, for another namespace may have an interface with the same index.
        self.sockets = sockets(AddressFamily::PACKET).into_values().rfind(is_own).into_iter().collect();
        (self.ring_size, self.room) = (SOCKET_RING_SIZE, slot_size + HEADROOM.next_multiple_of(64) as u16);
    }

    /// Starts it, promiscuous, and adds its pool to `pools`. An `mtu` of zero leaves the default.
    pub fn start(&mut self, workers: usize, mtu: u32, pools: &mut Vec<Pool>) -> Result<(), PortError> {
        if self.is_af_xdp() {
            // It brings the kernel's headroom, and needs a buffer to fit a page.
            (self.extra_headroom, self.ring_size, self.room) = (0, SOCKET_RING_SIZE, 3840);
        }
        if !FIXED_QUEUES.contains(&self.driver.as_str()) {
            self.queues = self.queues.min(workers as u16);
        }
        let (id, node) = (self.id, sys::rte_eth_dev_socket_id(self.id));
        let (name, count) = (
            CString::new(format!("uxdp{id}")).unwrap_or_default(),
            BUFFERS_PER_QUEUE * (u32::from(self.queues) + 1) - 1,
        );
        // SAFETY: the name is a C string.
        let pool = unsafe {
            sys::rte_pktmbuf_pool_create(
                name.as_ptr(),
                count,
                POOL_CACHE,
                self.extra_headroom,
                self.room,
                node,
            )
        };
        if pool.is_null() {
            return self.check(
                "get memory (add huge pages, or raise EAL's -m) for the buffers of",
                sys::uxdp_dpdk_errno().max(1),
            );
        }
        pools.push(Pool(pool));
        // SAFETY: the port exists.
        self.check("configure", unsafe { sys::uxdp_dpdk_configure(id, self.queues, mtu) })?;
        for queue in 0..self.queues {
            let before = sockets(AddressFamily::XDP);
            // SAFETY: the port is configured, and the pool outlives it.
            self.check("set up a queue of", unsafe {
                sys::uxdp_dpdk_set_up_queue(id, queue, self.ring_size, pool)
            })?;
            self.sockets.extend(
                sockets(AddressFamily::XDP)
                    .into_iter()
                    .filter(|(inode, _)| !before.contains_key(inode))
                    .map(|(_, fd)| fd),
            );
        }
        // SAFETY: every queue is set up.
        self.check("start", unsafe { sys::rte_eth_dev_start(id) })?;
        // The kernel's interfaces stay as their owner set them.
        if !self.is_af_xdp() {
            // SAFETY: the port exists.
            unsafe { sys::rte_eth_promiscuous_enable(id) };
        }
        Ok(())
    }
}

impl std::fmt::Display for Started {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "DPDK port {}", self.id)
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.sockets.clear();
        // SAFETY: no queue is left to use the port.
        unsafe {
            sys::rte_eth_dev_stop(self.id);
            sys::rte_eth_dev_close(self.id);
        }
    }
}
