//! The way out through interfaces that have no port: a packet socket, which takes nothing from them.
//!
//! As with a redirect in the kernel, a frame goes straight to the driver, past the interface's qdisc and tc filters.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use uxdp_core::{BURST, Packet};

use crate::{Counters, DropReason};

const PACKET_QDISC_BYPASS: i32 = 20;
/// Enough for the transmit rings of several NICs.
const SEND_BUFFER: usize = 16 << 20;

/// The interfaces without a port that frames may be redirected to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Reach {
    /// None.
    #[default]
    PortsOnly,
    /// Those with these indices.
    Listed(Vec<u32>),
    /// All of the network namespace, as in the kernel.
    Namespace,
}

/// One worker's packet socket, and the frames that it is about to send.
pub struct EgressSocket {
    socket: OwnedFd,
    reach: Reach,
    bytes: Vec<u8>,
    /// Each frame's interface, and its place in `bytes`.
    frames: Vec<(u32, std::ops::Range<usize>)>,
}

impl EgressSocket {
    /// One in the calling thread's network namespace, unless it would reach nothing.
    pub fn open(reach: &Reach) -> io::Result<Option<Self>> {
        if *reach == Reach::PortsOnly {
            return Ok(None);
        }
        // Without a protocol it receives nothing.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (socket, on) =
            (rustix::net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?, 1i32);
        // The default size works too.
        _ = sockopt::set_socket_send_buffer_size_force(&socket, SEND_BUFFER);
        // SAFETY: the option is an integer.
        if unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_PACKET,
                PACKET_QDISC_BYPASS,
                (&raw const on).cast(),
                4,
            )
        } < 0
        {
            return Err(io::Error::last_os_error());
        }
        Ok(Some(Self { socket, reach: reach.clone(), bytes: Vec::new(), frames: Vec::new() }))
    }

    /// Queues a copy of a frame, and tells if its interface is in reach.
    pub fn send(&mut self, ifindex: u32, packet: &Packet<'_>, counters: &Counters) -> bool {
        if matches!(&self.reach, Reach::Listed(listed) if !listed.contains(&ifindex)) {
            return false;
        } else if self.frames.len() == BURST {
            self.flush(counters);
        }
        let start = self.bytes.len();
        packet.buffers().for_each(|bytes| self.bytes.extend(bytes));
        self.frames.push((ifindex, start..self.bytes.len()));
        true
    }

    /// Transmits what is queued, and counts each frame as sent or lost.
    pub fn flush(&mut self, counters: &Counters) {
        let count = self.frames.len();
        // SAFETY: zeros are valid for these structures.
        let (mut messages, mut parts): ([libc::mmsghdr; BURST], [(libc::sockaddr_ll, libc::iovec); BURST]) =
            unsafe { std::mem::zeroed() };
        for (((ifindex, range), (address, part)), message) in
            self.frames.drain(..).zip(&mut parts).zip(&mut messages)
        {
            (address.sll_family, address.sll_ifindex) = (libc::AF_PACKET as u16, ifindex as i32);
            *part = libc::iovec {
                iov_base: self.bytes[range.clone()].as_ptr().cast_mut().cast(),
                iov_len: range.len(),
            };
            let header = &mut message.msg_hdr;
            (header.msg_namelen, header.msg_name) =
                (size_of_val(address) as u32, std::ptr::from_mut(address).cast());
            (header.msg_iov, header.msg_iovlen) = (part, 1);
        }
        let mut rest = &mut messages[..count];
        while !rest.is_empty() {
            // SAFETY: each message describes a live address and frame, which the kernel only reads.
            let sent =
                unsafe { libc::sendmmsg(self.socket.as_raw_fd(), rest.as_mut_ptr(), rest.len() as u32, 0) };
            match sent {
                1.. => counters.add_sent(sent as u64),
                _ => counters.add_drops(reason_for(io::Error::last_os_error()), 1),
            }
            rest = &mut rest[sent.max(1) as usize..];
        }
        self.bytes.clear();
    }

    /// Whether it has nothing to flush.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }
}

fn reason_for(error: io::Error) -> DropReason {
    match error.raw_os_error() {
        Some(libc::ENXIO | libc::ENODEV) => DropReason::NoTarget,
        Some(libc::EMSGSIZE) => DropReason::TxTooLarge,
        Some(libc::EAGAIN | libc::ENOBUFS) => DropReason::TxRingFull,
        _ => DropReason::TxFailed,
    }
}
