//! One AF_XDP socket: its buffers and its four rings.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memmap2::{MmapMut, MmapOptions, MmapRaw};
use rustix::io::Errno;
use rustix::net::xdp::*;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::ring::Ring;
use crate::kernel::Interface;
use crate::{Polling, PortError};

/// A buffer. The kernel puts a frame 256 bytes into it.
pub const CHUNK: u64 = 4096;
/// The receive buffers of an interface, shared out among its queues down to [`MIN_BUFFERS`] each.
const BUFFERS: u32 = 16384;
const MIN_BUFFERS: u32 = 4096;
/// Further buffers, for copies of the frames that are redirected to a queue.
pub const SEND_BUFFERS: u32 = 1024;
/// A queue that was just closed stays busy for a moment.
const BIND_PATIENCE: Duration = Duration::from_secs(2);

/// A ring, with its mapping.
pub struct Mapped<T> {
    pub ring: Ring<T>,
    memory: MmapRaw,
    flags: u64,
}

impl<T: Copy> Mapped<T> {
    fn new(socket: &OwnedFd, page: u64, offsets: XdpRingOffset, size: u32) -> std::io::Result<Self> {
        let len = offsets.desc as usize + size as usize * size_of::<T>();
        let memory = MmapOptions::new().offset(page).len(len).populate().map_raw(socket.as_raw_fd())?;
        let at = |offset| memory.as_mut_ptr().wrapping_add(offset as usize);
        // SAFETY: the kernel gave these offsets, and is the other side. The mapping lives with the ring.
        let ring = unsafe {
            Ring::new(at(offsets.producer).cast(), at(offsets.consumer).cast(), at(offsets.desc).cast(), size)
        };
        Ok(Self { ring, memory, flags: offsets.flags.ok_or(std::io::ErrorKind::Unsupported)? })
    }

    pub fn needs_wakeup(&self) -> bool {
        // SAFETY: the kernel gave the offset of this word.
        unsafe { AtomicU32::from_ptr(self.memory.as_mut_ptr().add(self.flags as usize).cast()) }.load(Relaxed)
            & 1
            != 0
    }
}

pub struct Socket {
    fd: OwnedFd,
    pub fill: Mapped<u64>,
    pub receive: Mapped<XdpDesc>,
    pub transmit: Mapped<XdpDesc>,
    pub completion: Mapped<u64>,
    pub buffers: MmapRaw,
    /// How many of the buffers are for receiving. The fill ring can hold them all.
    pub receive_buffers: u32,
    /// Whether a frame may have several descriptors.
    pub has_fragments: bool,
    /// Whether the driver leaves it to this socket's calls to poll the device.
    pub drives_device: bool,
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Has the memory come from this node, while the node has any.
fn prefer_node(memory: &MmapRaw, node: u32) {
    const PREFERRED: libc::c_long = 1;
    let mask: [u64; 16] = std::array::from_fn(|word| u64::from(word == node as usize / 64) << (node % 64));
    // SAFETY: the range is mapped, the mask has the bits that are stated, and no contents change.
    unsafe {
        libc::syscall(libc::SYS_mbind, memory.as_ptr(), memory.len(), PREFERRED, &mask, 1024usize, 0usize)
    };
}

impl Socket {
    pub fn bind(
        interface: &Interface,
        queue: u32,
        node: Option<u32>,
        polling: Polling,
    ) -> Result<Self, PortError> {
        let deadline = Instant::now() + BIND_PATIENCE;
        let action = || format!("open an AF_XDP socket on queue {queue} of {interface}");
        let mut socket = Self::new(interface, node).map_err(|error| match error.raw_os_error() {
            Some(libc::ENOBUFS) => {
                PortError::because(action(), "its buffers exceed the locked-memory limit; raise `ulimit -l`")
            }
            _ => PortError::system(action(), error),
        })?;
        loop {
            // With no mode given, the kernel tries zero-copy and falls back to copying.
            let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
            flags.set(SocketAddrXdpFlags::XDP_USE_SG, socket.has_fragments);
            match rustix::net::bind(&socket.fd, &SocketAddrXdp::new(flags, interface.index, queue)) {
                Ok(()) => break,
                Err(Errno::INVAL) if socket.has_fragments => {
                    log::warn!(
                        "{interface}: jumbo frames will be lost, because AF_XDP has them only since Linux 6.6"
                    );
                    socket.has_fragments = false;
                }
                Err(Errno::BUSY) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
                Err(Errno::BUSY) => {
                    return Err(PortError::because(action(), "another socket has the queue; stop its owner"));
                }
                Err(errno) => return Err(PortError::system(action(), errno)),
            }
        }
        socket.drives_device = polling == Polling::Busy && socket.prefer_busy_polling();
        Ok(socket)
    }

    fn new(interface: &Interface, node: Option<u32>) -> std::io::Result<Self> {
        let fd = rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        let count = (BUFFERS / interface.queues.next_power_of_two()).max(MIN_BUFFERS);
        let buffers = MmapRaw::from(MmapMut::map_anon((count + SEND_BUFFERS) as usize * CHUNK as usize)?);
        let _if_available = buffers.advise(memmap2::Advice::HugePage);
        node.inspect(|node| prefer_node(&buffers, *node));
        let (addr, len) = (buffers.as_ptr() as u64, buffers.len() as u64);
        sockopt::set_xdp_umem_reg(
            &fd,
            XdpUmemReg {
                addr,
                len,
                chunk_size: CHUNK as u32,
                headroom: 0,
                flags: XdpUmemRegFlags::empty(),
                tx_metadata_len: 0,
            },
        )?;
        sockopt::set_xdp_umem_fill_ring_size(&fd, count)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, count)?;
        sockopt::set_xdp_rx_ring_size(&fd, count)?;
        sockopt::set_xdp_tx_ring_size(&fd, count / 2)?;
        let offsets = sockopt::xdp_mmap_offsets(&fd)?;
        let mut fill = Mapped::new(&fd, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, count)?;
        fill.ring.push(&(0..count.into()).map(|index: u64| index * CHUNK).collect::<Vec<_>>());
        Ok(Self {
            fill,
            receive: Mapped::new(&fd, XDP_PGOFF_RX_RING, offsets.rx, count)?,
            transmit: Mapped::new(&fd, XDP_PGOFF_TX_RING, offsets.tx, count / 2)?,
            completion: Mapped::new(&fd, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, count)?,
            fd,
            buffers,
            receive_buffers: count,
            has_fragments: interface.is_jumbo(),
            drives_device: false,
        })
    }

    fn prefer_busy_polling(&self) -> bool {
        const SO_PREFER_BUSY_POLL: i32 = 69;
        const SO_BUSY_POLL_BUDGET: i32 = 70;
        let options = [
            (SO_PREFER_BUSY_POLL, 1),
            (libc::SO_BUSY_POLL, 20),
            (SO_BUSY_POLL_BUDGET, uxdp_core::BURST as i32),
        ];
        options.iter().all(|(option, value)| {
            // SAFETY: each of these options is an integer.
            unsafe {
                libc::setsockopt(
                    self.fd.as_raw_fd(),
                    libc::SOL_SOCKET,
                    *option,
                    std::ptr::from_ref(value).cast(),
                    4,
                ) == 0
            }
        })
    }

    pub fn is_zero_copy(&self) -> bool {
        sockopt::xdp_options(&self.fd)
            .is_ok_and(|options| options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
    }
}
