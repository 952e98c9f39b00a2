//! One AF_XDP socket, with buffers of its own.
//!
//! Each buffer is in exactly one place: the fill ring, the receive ring, the lent burst, the
//! transmit ring or the completion ring. The fill ring can hold them all.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memmap2::{MmapMut, MmapOptions, MmapRaw};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::xdp::*;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use uxdp_core::{Action, BURST, Burst, Frame, MAX_LINEAR, MIN_FRAME, Plain, Tally};

use super::ring::Ring;
use crate::interface::Interface;
use crate::{Counters, DropReason, Port, PortError};

/// A buffer. The kernel puts a frame 256 bytes into it.
const CHUNK: u64 = 4096;
/// The buffers of an interface, shared out among its queues down to [`MIN_BUFFERS`] each.
const BUFFERS: u32 = 16384;
const MIN_BUFFERS: u32 = 4096;
/// A queue that was just closed stays busy for a moment.
const BIND_PATIENCE: Duration = Duration::from_secs(2);

/// A ring, with its mapping.
struct Mapped<T> {
    ring: Ring<T>,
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

    fn needs_wakeup(&self) -> bool {
        // SAFETY: the kernel gave the offset of this word.
        unsafe { AtomicU32::from_ptr(self.memory.as_mut_ptr().add(self.flags as usize).cast()) }.load(Relaxed)
            & 1
            != 0
    }
}

pub struct Socket {
    /// Keeps the steering program attached. First, so that it detaches before the socket closes.
    pub link: Option<Arc<OwnedFd>>,
    fd: OwnedFd,
    fill: Mapped<u64>,
    receive: Mapped<XdpDesc>,
    transmit: Mapped<XdpDesc>,
    completion: Mapped<u64>,
    buffers: MmapRaw,
    frames: Box<[Frame; BURST]>,
    lent: usize,
    /// Scratch lists of what to send and what to put back.
    outgoing: Vec<XdpDesc>,
    free: Vec<u64>,
    origin: (u32, u32),
    name: String,
    /// The kernel's counts of drops, as far as they are accounted for.
    losses: [u64; 4],
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Socket {
    pub fn bind(interface: &Interface, queue: u32) -> Result<Self, PortError> {
        let deadline = Instant::now() + BIND_PATIENCE;
        let action = || format!("open an AF_XDP socket on queue {queue} of {}", Plain(&interface.name));
        let socket = Self::new(interface, queue).map_err(|error| match error.raw_os_error() {
            Some(libc::ENOBUFS) => PortError::system(
                action(),
                std::io::Error::other("its buffers exceed the locked-memory limit; raise `ulimit -l`"),
            ),
            _ => PortError::system(action(), error),
        })?;
        // With no mode given, the kernel tries zero-copy and falls back to copying.
        let address = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP, interface.index, queue);
        loop {
            match rustix::net::bind(&socket.fd, &address) {
                Ok(()) => return Ok(socket),
                Err(Errno::BUSY) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
                Err(Errno::BUSY) => {
                    return Err(PortError::system(
                        action(),
                        std::io::Error::other("another socket has the queue; stop its owner"),
                    ));
                }
                Err(errno) => return Err(PortError::system(action(), errno)),
            }
        }
    }

    fn new(interface: &Interface, queue: u32) -> std::io::Result<Self> {
        let fd = rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        let count = (BUFFERS / interface.queues.next_power_of_two()).max(MIN_BUFFERS);
        let buffers = MmapRaw::from(MmapMut::map_anon(count as usize * CHUNK as usize)?);
        let _if_available = buffers.advise(memmap2::Advice::HugePage);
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
            link: None,
            fill,
            receive: Mapped::new(&fd, XDP_PGOFF_RX_RING, offsets.rx, count)?,
            transmit: Mapped::new(&fd, XDP_PGOFF_TX_RING, offsets.tx, count / 2)?,
            completion: Mapped::new(&fd, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, count)?,
            fd,
            buffers,
            frames: Box::new([Frame::EMPTY; BURST]),
            lent: 0,
            outgoing: Vec::with_capacity(BURST),
            free: Vec::with_capacity(count as usize),
            origin: (interface.index, queue),
            name: Plain(&interface.name).to_string(),
            losses: [0; 4],
        })
    }

    pub fn is_zero_copy(&self) -> bool {
        sockopt::xdp_options(&self.fd)
            .is_ok_and(|options| options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
    }

    fn gone(&self) -> PortError {
        PortError::system(
            format!("go on with {}", self.name),
            std::io::Error::other("the interface was removed"),
        )
    }

    /// Has the kernel send what is in the transmit ring. In copy mode a call sends only a few.
    fn kick(&mut self, counters: &Counters) -> Result<(), PortError> {
        while self.transmit.ring.len() > 0 && self.transmit.needs_wakeup() {
            let waiting = self.transmit.ring.len();
            match rustix::net::send(&self.fd, &[], SendFlags::DONTWAIT) {
                Err(Errno::BUSY) if self.transmit.ring.len() < waiting => counters.add_refused(1),
                Err(Errno::NXIO) => return Err(self.gone()),
                _ if self.transmit.ring.len() == waiting => break,
                _ => {}
            }
        }
        Ok(())
    }

    /// Gives the kernel back every buffer that is done with.
    fn refill(&mut self) {
        self.completion.ring.pop(usize::MAX, |address| self.free.push(address & !(CHUNK - 1)));
        if !self.free.is_empty() {
            self.fill.ring.push(&self.free);
            self.free.clear();
        }
    }
}

impl Port for Socket {
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError> {
        self.lent = 0;
        self.receive.ring.pop(BURST, |XdpDesc { addr, len, .. }| {
            let (start, len) = (addr & !(CHUNK - 1), len as usize);
            if len < MIN_FRAME {
                counters.add_drops(DropReason::TooShort, 1);
                return self.free.push(start);
            }
            let frame = &mut self.frames[self.lent];
            frame.describe(
                self.buffers.as_mut_ptr().wrapping_add(addr as usize),
                len,
                MAX_LINEAR.min((start + CHUNK - addr) as usize).max(len),
            );
            frame.prefetch();
            frame.token = start;
            self.lent += 1;
        });
        if self.lent == 0 {
            self.kick(counters)?;
            self.refill();
            if self.fill.needs_wakeup() {
                let _only_a_nudge = rustix::net::recv(&self.fd, &mut [0; 0], RecvFlags::DONTWAIT);
            }
        }
        // SAFETY: the kernel has handed over these buffers, with the headroom that it always leaves.
        Ok(Some(unsafe { Burst::from_frames(&mut self.frames[..self.lent]) }))
    }

    fn complete(&mut self, tally: Tally, counters: &Counters) -> Result<(), PortError> {
        self.outgoing.clear();
        for frame in &self.frames[..std::mem::take(&mut self.lent)] {
            let addr = frame.data as u64 - self.buffers.as_ptr() as u64;
            match Action::from_code(frame.code) {
                Action::Tx => self.outgoing.push(XdpDesc {
                    addr,
                    len: frame.linear_len() as u32,
                    options: XdpDescOptions::empty(),
                }),
                _ => self.free.push(frame.token),
            }
        }
        let sent = self.transmit.ring.push(&self.outgoing);
        self.free.extend(self.outgoing[sent..].iter().map(|refused| refused.addr & !(CHUNK - 1)));
        counters.add_sent(sent as u64);
        counters.add_drops(DropReason::TxRingFull, (self.outgoing.len() - sent) as u64);
        counters.add_unsupported(tally);
        self.kick(counters)?;
        self.refill();
        Ok(())
    }

    fn origin(&self) -> (u32, u32) {
        self.origin
    }

    fn wait(&mut self, timeout: Duration) {
        let _or_timed_out =
            poll(&mut [PollFd::new(&self.fd, PollFlags::IN)], timeout.try_into().ok().as_ref());
    }

    fn tend(&mut self, counters: &Counters) -> Result<(), PortError> {
        use DropReason::*;
        if let Ok(stats) = sockopt::xdp_statistics(&self.fd) {
            // The kernel counts a frame that finds no buffer as dropped too.
            let starved = stats.rx_fill_ring_empty_descs.unwrap_or(0).min(stats.rx_dropped);
            let totals = [
                stats.rx_ring_full.unwrap_or(0),
                starved,
                stats.rx_dropped - starved,
                stats.tx_invalid_descs,
            ];
            for ((reason, total), known) in
                [RxRingFull, NoBuffer, Device, TxFailed].into_iter().zip(totals).zip(&mut self.losses)
            {
                counters.add_drops(reason, total.wrapping_sub(std::mem::replace(known, total)));
            }
        }
        if sockopt::socket_error(&self.fd) == Ok(Err(Errno::NETDOWN)) { Err(self.gone()) } else { Ok(()) }
    }
}
