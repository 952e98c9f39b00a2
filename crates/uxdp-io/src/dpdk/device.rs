//! One DPDK device: what it can do, and how it is started.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::AddressFamily;
use rustix::net::xdp::XdpOptionsFlags;
use uxdp_core::{BURST, HEADROOM, MAX_LINEAR};
use uxdp_dpdk_sys as sys;

use super::mbuf::Batch;
use super::monitor::Limits;
use super::registry::{self, Pool};
use crate::PortError;
use crate::kernel::take_packet_drops;
use crate::link::FRAMING;

const RING_SIZE: u16 = 1024;
/// A virtual device does not wake its worker as fast as frames can come.
pub const SOCKET_RING_SIZE: u16 = 4096;
const BUFFERS_PER_QUEUE: u32 = 8192;
const DEFAULT_MTU: u32 = 1500;
/// What a program that takes fragments is given on a device of DPDK's own.
const JUMBO_MTU: u32 = 9000;
/// DPDK leaves only 128 bytes of headroom. The private area just before them makes up the rest.
const EXTRA_HEADROOM: u16 = 128;
/// Drivers whose queues are chosen by their arguments, and have traffic whether or not they are polled.
const FIXED_QUEUES: [&str; 3] = ["net_af_xdp", "net_af_packet", "net_pcap"];

/// Drivers whose frames go to a hypervisor, which takes any length.
const PARAVIRTUAL: [&str; 2] = ["net_virtio", "net_vmxnet3"];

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
    /// Whether it finishes the checksums of UDP datagrams.
    pub offloads_checksums: bool,
    mtu: u32,
    info: sys::Info,
}

// SAFETY: the pointers in `info` are to DPDK's own memory, which any thread may use.
unsafe impl Send for Started {}
// SAFETY: nothing is written through those pointers.
unsafe impl Sync for Started {}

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
        let mut info = sys::Info::EMPTY;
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
            offloads_checksums: false,
            mtu: DEFAULT_MTU,
            info,
        };
        device.check("query", error).map(|()| device)
    }

    pub fn is_af_xdp(&self) -> bool {
        self.driver == "net_af_xdp"
    }

    pub fn is_af_packet(&self) -> bool {
        self.driver == "net_af_packet"
    }

    pub fn is_zero_copy(&self) -> bool {
        let options = |socket| rustix::net::sockopt::xdp_options(socket);
        self.sockets.iter().all(|socket| {
            options(socket).is_ok_and(|set| set.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
        })
    }

    /// Whether it is a PCI device, and so is named by its address.
    pub fn is_hardware(&self) -> bool {
        self.name.contains(':')
    }

    /// The shortest frame that it sends. Intel's NICs take a shorter one for an attack, and stop the queue.
    pub fn shortest_frame(&self) -> usize {
        if self.is_hardware() && !PARAVIRTUAL.contains(&self.driver.as_str()) { 17 } else { 0 }
    }

    /// What it can send. A virtual device has no MTU, unless one `is_given`.
    pub fn limits(&self, is_given: bool) -> Limits {
        let is_hardware = self.is_hardware();
        // Without chains, a fast transmit path would send only a frame's first buffer.
        let buffers = if self.has_chains() { u32::MAX } else { MAX_LINEAR as u32 };
        Limits {
            mtu: if is_hardware || is_given { self.mtu } else { u32::MAX },
            largest_frame: if is_hardware { self.info.max_frame.min(buffers) } else { u32::MAX },
            needs_link: is_hardware,
            has_late_errors: is_hardware || self.is_af_packet(),
        }
    }

    fn has_chains(&self) -> bool {
        self.mtu > DEFAULT_MTU && self.info.can_scatter
    }

    /// Takes the MTU that was asked for, or for a program with `fragments` as large a one as the device has.
    pub fn choose_mtu(&mut self, wanted: Option<u32>, fragments: bool) -> Result<(), PortError> {
        let one_buffer = MAX_LINEAR as u32 - FRAMING;
        let most = u32::from(self.info.max_mtu).min(self.info.max_frame.saturating_sub(FRAMING));
        let most = if self.info.can_scatter || !self.is_hardware() { most } else { most.min(one_buffer) };
        let (least, action) = (u32::from(self.info.min_mtu), format!("set the MTU of {self}"));
        self.mtu = match wanted {
            Some(mtu) if !(least..=most).contains(&mtu) => {
                return Err(PortError::because(action, format!("{} takes {least} to {most}", self.driver)));
            }
            Some(mtu) if mtu > one_buffer && !fragments => {
                return Err(PortError::because(
                    action,
                    format!("above {one_buffer} the program must be in an `xdp.frags` section"),
                ));
            }
            Some(mtu) => mtu,
            None if fragments && self.info.can_scatter => JUMBO_MTU.min(most).max(DEFAULT_MTU),
            None => DEFAULT_MTU,
        };
        Ok(())
    }

    /// Has it finish UDP checksums, if it can. Many drivers then use a slower transmit path, so only sockets ask for it.
    pub fn offload_checksums(&mut self) {
        self.offloads_checksums = self.info.can_checksum;
    }

    fn error(&self, action: &str, errno: i32) -> PortError {
        PortError::Dpdk(format!("cannot {action} {self}: {}", std::io::Error::from_raw_os_error(errno.abs())))
    }

    fn check(&self, action: &str, errno: i32) -> Result<(), PortError> {
        if errno == 0 { Ok(()) } else { Err(self.error(action, errno)) }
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

    /// How many queues it gets for this many workers.
    fn queues_for(&self, workers: usize) -> u16 {
        let most = self.queues.min(workers as u16);
        match self.driver.as_str() {
            driver if FIXED_QUEUES.contains(&driver) => self.queues,
            "net_vmxnet3" => 1 << most.ilog2(),
            // A hypervisor spreads the flows of a virtio device. A NIC without RSS uses only its first queue.
            driver if self.is_hardware() && !self.info.has_rss && driver != "net_virtio" => 1,
            _ => most,
        }
    }

    /// Chooses its queues, and makes the buffers for them.
    pub fn make_pool(&mut self, workers: usize) -> Result<Pool, PortError> {
        if self.is_af_xdp() {
            // It brings the kernel's headroom, and needs a buffer to fit a page.
            (self.extra_headroom, self.ring_size, self.room) = (0, SOCKET_RING_SIZE, 3840);
        }
        let mut per_queue = BUFFERS_PER_QUEUE;
        // DPDK never tells a vmxnet3 device that a frame may take several buffers, and QEMU's then drops it.
        if self.driver == "net_vmxnet3" && self.mtu + FRAMING > MAX_LINEAR as u32 {
            self.room = (HEADROOM as u32 + self.mtu + FRAMING).next_multiple_of(64) as u16;
            per_queue /= 2;
        }
        self.queues = self.queues_for(workers);
        let count = per_queue * (u32::from(self.queues) + 1) - 1;
        Pool::new(count, self.extra_headroom, self.room, sys::rte_eth_dev_socket_id(self.id)).map_err(
            |errno| self.error("get memory (add huge pages, or raise EAL's -m) for the buffers of", errno),
        )
    }

    /// Starts it, promiscuous. The pool must outlive it.
    pub fn start(&mut self, pool: &Pool) -> Result<(), PortError> {
        let (id, pool) = (self.id, pool.as_ptr());
        // SAFETY: the port exists.
        self.check("configure", unsafe {
            sys::uxdp_dpdk_configure(id, self.queues, self.mtu, self.has_chains(), self.offloads_checksums)
        })?;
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
            self.receive_all();
        }
        if self.is_af_packet() {
            self.discard_early_frames();
        }
        Ok(())
    }

    /// `net_af_packet` maps a socket's ring before it binds the socket. In between, the ring takes frames of
    /// every interface in the namespace, which a program must neither see nor send on.
    fn discard_early_frames(&self) {
        let mut batch = Batch::new();
        for queue in 0..self.queues {
            // The bound is for a flood on its own interface.
            for _ in 0..usize::from(u16::MAX) / BURST {
                // SAFETY: no worker has the queue yet, and the batch is empty.
                batch.len =
                    unsafe { sys::uxdp_dpdk_receive(self.id, queue, batch.as_mut_ptr(), BURST as u16) }
                        .into();
                if batch.free() < BURST as u64 {
                    break;
                }
            }
        }
        // Nor are they this port's losses if the ring had no room for them.
        self.sockets.iter().for_each(|socket| _ = take_packet_drops(socket));
    }

    fn receive_all(&self) {
        // SAFETY: the port exists.
        let refuses_unicast = unsafe { sys::rte_eth_promiscuous_enable(self.id) } != 0;
        if self.is_hardware() {
            // Nothing tells the NIC of the host's multicast groups, and IPv6 cannot do without them.
            // A VF may also claim to be promiscuous when its PF has ignored the request.
            // SAFETY: the port exists.
            match (refuses_unicast, unsafe { sys::rte_eth_allmulticast_enable(self.id) } != 0) {
                (false, _) => {}
                (true, false) => log::info!(
                    "{self}: it refuses promiscuous mode, so it gets only its own and multicast frames"
                ),
                (true, true) => log::warn!(
                    "{self}: it refuses promiscuous and all-multicast mode, so IPv6 will not work; for a VF, run `ip link set PF vf N trust on`"
                ),
            }
        }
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
        registry::release(self.id, self.info.device);
    }
}
