//! One AF_XDP socket: its buffers and its four rings.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memmap2::{MmapMut, MmapOptions, MmapRaw};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::xdp::*;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use super::ring::Ring;
use crate::kernel::{Buffers, CHUNK};

/// A queue that was just closed stays busy for a moment.
const BIND_TIMEOUT: Duration = Duration::from_secs(2);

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
    pub memory: MmapRaw,
    /// The buffers for receiving come first in the memory.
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

/// Has the memory come from this node, while the node has any.
fn prefer_node(memory: &MmapRaw, node: u32) {
    const PREFERRED: libc::c_long = 1;
    let mask: [u64; 16] = std::array::from_fn(|word| u64::from(word == node as usize / 64) << (node % 64));
    // SAFETY: the range is mapped, the mask has the bits that are stated, and no contents change.
    unsafe {
        libc::syscall(libc::SYS_mbind, memory.as_ptr(), memory.len(), PREFERRED, &mask, 1024usize, 0usize)
    };
}

/// What a socket is to be bound with.
#[derive(Clone, Copy)]
pub struct Mode {
    pub is_zero_copy: bool,
    /// The most descriptors of a frame.
    pub parts: usize,
}

impl Socket {
    /// A socket with its buffers in the fill ring, which is not yet bound.
    pub fn new(buffers: Buffers, node: Option<u32>) -> std::io::Result<Self> {
        let fd = rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        let memory = MmapRaw::from(MmapMut::map_anon(buffers.bytes() as usize)?);
        // Small pages work too.
        _ = memory.advise(memmap2::Advice::HugePage);
        if let Some(node) = node {
            prefer_node(&memory, node);
        }
        let (addr, len, flags) = (memory.as_ptr() as u64, memory.len() as u64, XdpUmemRegFlags::empty());
        let umem = XdpUmemReg { addr, len, chunk_size: CHUNK as u32, headroom: 0, flags, tx_metadata_len: 0 };
        sockopt::set_xdp_umem_reg(&fd, umem)?;
        // The fill and completion rings can hold every buffer that may be in them.
        let fill_size = buffers.receive.next_power_of_two();
        let completion_size = (buffers.receive + buffers.send).next_power_of_two();
        let transmit_size = (buffers.ring / 2).max(buffers.send);
        sockopt::set_xdp_umem_fill_ring_size(&fd, fill_size)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, completion_size)?;
        sockopt::set_xdp_rx_ring_size(&fd, buffers.ring)?;
        sockopt::set_xdp_tx_ring_size(&fd, transmit_size)?;
        let offsets = sockopt::xdp_mmap_offsets(&fd)?;
        let mut fill = Mapped::new(&fd, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, fill_size)?;
        fill.ring.push(&(0..buffers.receive.into()).map(|index: u64| index * CHUNK).collect::<Vec<_>>());
        Ok(Self {
            fill,
            receive: Mapped::new(&fd, XDP_PGOFF_RX_RING, offsets.rx, buffers.ring)?,
            transmit: Mapped::new(&fd, XDP_PGOFF_TX_RING, offsets.tx, transmit_size)?,
            completion: Mapped::new(&fd, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, completion_size)?,
            fd,
            memory,
            buffers,
            mode: Mode { is_zero_copy: false, parts: 1 },
            drives_device: false,
        })
    }

    /// Binds it in exactly this mode. Left to choose, the kernel would fall back to copying without
    /// a word, or take zero-copy behind generic XDP, where some drivers then never transmit.
    pub fn bind(&mut self, interface: u32, queue: u32, mode: Mode) -> Result<(), Errno> {
        let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
        flags |=
            if mode.is_zero_copy { SocketAddrXdpFlags::XDP_ZEROCOPY } else { SocketAddrXdpFlags::XDP_COPY };
        flags.set(SocketAddrXdpFlags::XDP_USE_SG, mode.parts > 1);
        let deadline = Instant::now() + BIND_TIMEOUT;
        loop {
            match rustix::net::bind(&self.fd, &SocketAddrXdp::new(flags, interface, queue)) {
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
        self.drives_device = options.iter().all(|(option, value)| {
            let value = std::ptr::from_ref(value).cast();
            // SAFETY: each of these options is an integer.
            unsafe { libc::setsockopt(self.fd.as_raw_fd(), libc::SOL_SOCKET, *option, value, 4) == 0 }
        });
    }

    /// Has the kernel send what is in the transmit ring, and returns how many frames the device refused.
    pub fn kick(&self) -> u64 {
        let (transmit, mut refused) = (&self.transmit, 0);
        let progress = || (transmit.ring.len(), self.completion.ring.len());
        // In copy mode a call sends only a few.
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
