//! One AF_XDP socket: its four rings, and its share of a UMEM.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::xdp::*;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use super::ring::{Consumer, Producer, Shared};
use super::umem::Umem;
use crate::kernel::{Buffers, CHUNK};

/// A queue that was just closed stays busy for a moment.
const BIND_TIMEOUT: Duration = Duration::from_secs(2);

/// One side of a ring, with its mapping.
pub struct Mapped<Side> {
    pub ring: Side,
    memory: MmapRaw,
    flags: u64,
}

impl<Side> Mapped<Side> {
    fn new<T>(socket: &OwnedFd, page: u64, offsets: XdpRingOffset, size: u32) -> std::io::Result<Self>
    where
        Side: From<Shared<T>>,
    {
        let len = offsets.desc as usize + size as usize * size_of::<T>();
        let memory = MmapOptions::new().offset(page).len(len).populate().map_raw(socket.as_raw_fd())?;
        let at = |offset| memory.as_mut_ptr().wrapping_add(offset as usize);
        // SAFETY: the kernel gave these offsets, and is the other side. The mapping lives with the ring.
        let ring = unsafe {
            Shared::new(
                at(offsets.producer).cast(),
                at(offsets.consumer).cast(),
                at(offsets.desc).cast(),
                size,
            )
        };
        Ok(Self { ring: ring.into(), memory, flags: offsets.flags.ok_or(std::io::ErrorKind::Unsupported)? })
    }

    pub fn needs_wakeup(&self) -> bool {
        // SAFETY: the kernel gave the offset of this word.
        unsafe { AtomicU32::from_ptr(self.memory.as_mut_ptr().add(self.flags as usize).cast()) }.load(Relaxed)
            & 1
            != 0
    }
}

pub struct Socket {
    pub fd: Arc<OwnedFd>,
    /// It can hold all the buffers for receiving, so it always has room.
    pub fill: Mapped<Producer<u64>>,
    pub receive: Mapped<Consumer<XdpDesc>>,
    pub transmit: Mapped<Producer<XdpDesc>>,
    pub completion: Mapped<Consumer<u64>>,
    pub umem: Arc<Umem>,
    /// The addresses of the idle buffers for sending.
    pub spare: Vec<u64>,
    pub buffers: Buffers,
    pub mode: Mode,
    /// Whether the driver leaves it to this socket's calls to poll the device.
    pub drives_device: bool,
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// What a socket is to be bound with.
#[derive(Clone, Copy)]
pub struct Mode {
    pub is_zero_copy: bool,
    /// The most descriptors of a frame.
    pub parts: usize,
}

fn open() -> std::io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

/// Sets an option that is an integer, and tells if the kernel took it.
fn set_option(socket: &OwnedFd, level: i32, option: i32, value: i32) -> bool {
    // SAFETY: the value has the size given.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), 4) == 0 }
}

impl Socket {
    /// An unbound socket with a new UMEM, which has `more` buffers for other sockets.
    pub fn new(
        buffers: Buffers,
        more: u32,
        node: Option<u32>,
        wants_tx_metadata: bool,
    ) -> std::io::Result<Self> {
        let fd = open()?;
        let umem = Umem::new(&fd, buffers.count() + more, node, wants_tx_metadata)?;
        Self::with_rings(fd, umem.into(), 0, buffers)
    }

    /// An unbound socket on another's UMEM, with the buffers from number `first` on.
    pub fn on(umem: Arc<Umem>, first: u32, buffers: Buffers) -> std::io::Result<Self> {
        Self::with_rings(open()?, umem, first, buffers)
    }

    fn with_rings(fd: OwnedFd, umem: Arc<Umem>, first: u32, buffers: Buffers) -> std::io::Result<Self> {
        const MAX_TX_SKB_BUDGET: i32 = 9;
        // The fill and completion rings can hold every buffer that may be in them.
        let fill_size = buffers.receive.next_power_of_two();
        let completion_size = buffers.count().next_power_of_two();
        let transmit_size = (buffers.ring / 2).max(buffers.send);
        sockopt::set_xdp_umem_fill_ring_size(&fd, fill_size)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, completion_size)?;
        sockopt::set_xdp_rx_ring_size(&fd, buffers.ring)?;
        sockopt::set_xdp_tx_ring_size(&fd, transmit_size)?;
        // In copy mode a call then sends a whole burst. Before Linux 6.17 it sends 32 frames.
        set_option(&fd, libc::SOL_XDP, MAX_TX_SKB_BUDGET, 2 * uxdp_core::BURST as i32);
        let offsets = sockopt::xdp_mmap_offsets(&fd)?;
        let mut fill = Mapped::<Producer<u64>>::new(&fd, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, fill_size)?;
        let mut addresses = (first..first + buffers.count()).map(|index| u64::from(index) * CHUNK);
        addresses.by_ref().take(buffers.receive as usize).for_each(|address| fill.ring.push(address));
        fill.ring.submit();
        Ok(Self {
            fill,
            receive: Mapped::new(&fd, XDP_PGOFF_RX_RING, offsets.rx, buffers.ring)?,
            transmit: Mapped::new(&fd, XDP_PGOFF_TX_RING, offsets.tx, transmit_size)?,
            completion: Mapped::new(&fd, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, completion_size)?,
            fd: fd.into(),
            umem,
            spare: addresses.collect(),
            buffers,
            mode: Mode { is_zero_copy: false, parts: 1 },
            drives_device: false,
        })
    }

    /// Binds it in exactly this mode. Left to choose, the kernel would fall back to copying without
    /// a word, or take zero-copy behind generic XDP, where some drivers then never transmit.
    /// A socket on another's UMEM names that `owner`, and must have its mode.
    pub fn bind(
        &mut self,
        interface: u32,
        queue: u32,
        mode: Mode,
        owner: Option<&OwnedFd>,
    ) -> Result<(), Errno> {
        let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
        flags |=
            if mode.is_zero_copy { SocketAddrXdpFlags::XDP_ZEROCOPY } else { SocketAddrXdpFlags::XDP_COPY };
        flags.set(SocketAddrXdpFlags::XDP_USE_SG, mode.parts > 1);
        let bind = || match owner.map(AsFd::as_fd) {
            None => rustix::net::bind(&self.fd, &SocketAddrXdp::new(flags, interface, queue)),
            Some(shared_umem_fd) => {
                let addr = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_SHARED_UMEM, interface, queue);
                rustix::net::bind(&self.fd, &SocketAddrXdpWithSharedUmem { addr, shared_umem_fd })
            }
        };
        let deadline = Instant::now() + BIND_TIMEOUT;
        loop {
            match bind() {
                Err(Errno::BUSY) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
                outcome => return outcome.map(|()| self.mode = mode),
            }
        }
    }

    /// Asks the driver to leave the polling of its queue to this socket's calls.
    pub fn prefer_busy_polling(&mut self) {
        const SO_PREFER_BUSY_POLL: i32 = 69;
        const SO_BUSY_POLL_BUDGET: i32 = 70;
        let options = [
            (SO_PREFER_BUSY_POLL, 1),
            (libc::SO_BUSY_POLL, 20),
            (SO_BUSY_POLL_BUDGET, uxdp_core::BURST as i32),
        ];
        self.drives_device =
            options.iter().all(|(option, value)| set_option(&self.fd, libc::SOL_SOCKET, *option, *value));
    }

    /// Has the kernel send what is in the transmit ring, and returns how many frames the device refused.
    pub fn kick(&self) -> u64 {
        let (transmit, mut refused) = (&self.transmit, 0);
        let progress = || (transmit.ring.len(), self.completion.ring.len());
        // In copy mode a call may send only some.
        while transmit.ring.len() > 0 && (transmit.needs_wakeup() || self.drives_device) {
            let before = progress();
            match rustix::net::send(self, &[], SendFlags::DONTWAIT) {
                Err(Errno::BUSY) if !self.mode.is_zero_copy => refused += 1,
                _ if progress() == before => break,
                _ => {}
            }
        }
        // With busy polling, `send` runs only the receive queue's NAPI. A driver that transmits in another needs this.
        if self.drives_device && self.mode.is_zero_copy && transmit.ring.len() > 0 {
            self.wake_driver();
        }
        refused
    }

    /// Has a zero-copy driver look at the rings, whatever it was told of busy polling.
    pub fn wake_driver(&self) {
        // Only the side effect is wanted.
        _ = poll(&mut [PollFd::new(self, PollFlags::OUT)], Some(&Timespec::default()));
    }
}
