//! A port whose frames are read from a proxy device, which `kernel/proxy.rs` explains.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};
use uxdp_core::{Action, BURST, Burst, Frame, MAX_LINEAR, MIN_FRAME, Packet, Tally};

use super::queue::Queue;
use crate::kernel::{CHUNK, PROXY_FRAME, PROXY_QUEUE, Takeover, Tap, passed};
use crate::vlan::{keep_tag, restore_tags};
use crate::{Counters, DropReason, OnExit, Port, PortError, Wiring};

/// Where a frame starts in its buffer, as in the kernel.
const START: usize = 256;
/// A frame is in one piece however large, as behind generic XDP. Only the pages in use take memory.
const ROOM: usize = (PROXY_FRAME as usize).next_multiple_of(CHUNK as usize);
/// One more cache line spreads the frames' first lines over the cache's sets.
const STRIDE: usize = START + ROOM + CHUNK as usize + 64;

pub struct Proxied {
    takeover: Arc<Takeover>,
    /// An AF_XDP socket that only sends.
    sender: Queue,
    /// For the frames that `sender` cannot send as the kernel would.
    packet_socket: OwnedFd,
    memory: MmapRaw,
    /// Those that are lent.
    frames: Vec<Frame>,
}

/// A packet socket that receives nothing, and hands its frames straight to an interface's driver.
pub fn open_packet_socket(interface: u32) -> std::io::Result<OwnedFd> {
    const PACKET_QDISC_BYPASS: i32 = 20;
    let socket =
        rustix::net::socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    rustix::net::sockopt::set_socket_send_buffer_size_force(&socket, 16 << 20)
        .or_else(|_| rustix::net::sockopt::set_socket_send_buffer_size(&socket, 16 << 20))?;
    // A `struct sockaddr_ll` with a family and an interface, and no protocol.
    let (address, on) = ([libc::AF_PACKET as u32, interface, 0, 0, 0], 1i32);
    // SAFETY: the address and the option have the sizes given.
    let failed = unsafe {
        libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), size_of_val(&address) as u32) < 0
            || libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_PACKET,
                PACKET_QDISC_BYPASS,
                (&raw const on).cast(),
                4,
            ) < 0
    };
    if failed { Err(std::io::Error::last_os_error()) } else { Ok(socket) }
}

impl Proxied {
    pub fn new(takeover: Arc<Takeover>, sender: Queue) -> std::io::Result<Self> {
        Ok(Self {
            packet_socket: open_packet_socket(takeover.interface.index)?,
            takeover,
            sender,
            memory: MmapMut::map_anon(BURST * STRIDE)?.into(),
            frames: Vec::with_capacity(BURST),
        })
    }

    fn tap(&self) -> &Tap {
        &self.takeover.proxy.as_ref().expect("a proxied port has a proxy").0.tap
    }

    /// Reads the next frame into the first free buffer, and tells if there was one.
    fn read(&mut self, counters: &Counters) -> bool {
        let start = self.memory.as_mut_ptr().wrapping_add(self.frames.len() * STRIDE + START);
        // SAFETY: this part of the mapping is one buffer, and no frame that is lent uses it.
        let buffer = unsafe { std::slice::from_raw_parts_mut(start, ROOM) };
        let Some(len) = self.tap().read(buffer).map(<[u8]>::len) else { return false };
        let (removed, tag) = self.takeover.members[0].tags.strip(&mut buffer[..len]);
        let len = len - removed;
        if len < MIN_FRAME {
            counters.add_drops(DropReason::TooShort, 1);
            return true;
        }
        let (frame, room) = (self.frames.push_mut(Frame::EMPTY), len.next_multiple_of(CHUNK as usize));
        frame.describe(start.wrapping_add(removed), len, if len > MAX_LINEAR { room } else { MAX_LINEAR });
        // SAFETY: `START` is more than the headroom and the room for a tag.
        unsafe { keep_tag(frame, tag) };
        true
    }
}

impl Port for Proxied {
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError> {
        self.frames.clear();
        while self.frames.len() < BURST && self.read(counters) {}
        if self.frames.is_empty() {
            self.flush(counters)?;
        }
        // SAFETY: each frame has its own buffer, with the headroom and the room that it states.
        Ok(Some(unsafe { Burst::from_frames(&mut self.frames) }))
    }

    fn complete(&mut self, _: Tally, counters: &Counters) -> Result<(), PortError> {
        let mut frames = std::mem::take(&mut self.frames);
        // SAFETY: the frames were lent, and their buffers are not read into again before this ends.
        let burst = unsafe { Burst::from_frames(&mut frames) };
        // SAFETY: `read` has kept a tag beside each frame.
        unsafe { restore_tags(burst, self.takeover.keeps_tags) };
        self.takeover.pass(0, &passed(burst), counters);
        burst
            .packets()
            .filter(|packet| packet.action() == Action::Tx)
            .for_each(|packet| self.send(&packet, counters));
        frames.clear();
        self.frames = frames;
        self.flush(counters)
    }

    fn origin(&self) -> Option<(u32, u32)> {
        self.sender.origin()
    }

    fn numa_node(&self) -> Option<u32> {
        self.sender.numa_node()
    }

    fn send(&mut self, packet: &Packet<'_>, counters: &Counters) {
        // A bond hashes a frame's flow only if the kernel has parsed it, which it does for a packet socket.
        if self.sender.takes(packet) && self.takeover.interface.bond.is_none() {
            return self.sender.send(packet, counters);
        }
        // The frames before this one leave first.
        self.sender.transmit(counters);
        match rustix::net::send(&self.packet_socket, &packet.to_vec(), SendFlags::DONTWAIT) {
            Ok(_) => counters.add_sent(1),
            Err(rustix::io::Errno::MSGSIZE) => self.sender.send(packet, counters),
            Err(rustix::io::Errno::AGAIN) => counters.add_drops(DropReason::TxRingFull, 1),
            Err(_) => counters.add_drops(DropReason::TxFailed, 1),
        }
    }

    fn room(&self) -> usize {
        self.sender.room()
    }

    fn flush(&mut self, counters: &Counters) -> Result<(), PortError> {
        self.sender.flush(counters)
    }

    fn pass(&mut self, packet: &Packet<'_>, counters: &Counters) {
        self.sender.pass(packet, counters);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.sender.descriptor().map(|_| self.tap().as_fd())
    }

    fn tend(&mut self, counters: &Counters) -> Result<(), PortError> {
        self.sender.tend(counters)
    }

    fn close_intake(&mut self) -> usize {
        self.sender.close_intake();
        PROXY_QUEUE as usize
    }

    fn fail(&mut self) {
        self.sender.fail();
    }

    fn leave(&mut self, how: OnExit) {
        self.sender.leave(how);
    }

    fn wiring(&self) -> Option<Wiring> {
        self.sender.wiring()
    }

    fn finish(&mut self, counters: &Counters) {
        let unread = (0..PROXY_QUEUE).take_while(|_| self.tap().read(&mut [0]).is_some()).count();
        counters.add_drops(DropReason::Unserved, unread as u64);
        self.sender.finish(counters);
    }
}
