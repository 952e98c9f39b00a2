//! A socket as a port.
//!
//! Each buffer is in exactly one place: one of the four rings, the lent burst, or a list here.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::xdp::{XdpDesc, XdpDescOptions};
use rustix::net::{RecvFlags, SendFlags};
use uxdp_core::{
    Action, BURST, Burst, Fragment, Fragments, Frame, MAX_FRAGMENTS, MAX_LINEAR, MIN_FRAME, Packet, Tally,
};

use super::socket::{CHUNK, SEND_BUFFERS, Socket};
use crate::kernel::{SocketLosses, Takeover, finish_checksums};
use crate::{Counters, DropReason, Port, PortError};

const CONTINUES: XdpDescOptions = XdpDescOptions::XDP_PKT_CONTD;

fn buffer_of(address: u64) -> u64 {
    address & !(CHUNK - 1)
}

pub struct Queue {
    /// First, so that the interface is released before the socket closes.
    takeover: Arc<Takeover>,
    socket: Socket,
    queue: u32,
    frames: Box<[Frame; BURST]>,
    /// A list for each frame, if the program takes fragments and the link has any.
    fragments: Vec<Fragments>,
    lent: usize,
    /// The descriptors of a frame whose last has not been read yet.
    partial: Vec<XdpDesc>,
    /// The buffers of the lent fragments, which the program may cut off.
    held: Vec<u64>,
    /// For the transmit ring, which has room for them.
    outgoing: Vec<XdpDesc>,
    /// For the fill ring.
    free: Vec<u64>,
    /// The idle send buffers.
    spare: Vec<u64>,
    losses: SocketLosses,
}

impl Queue {
    pub fn new(takeover: Arc<Takeover>, socket: Socket, queue: u32, fragments: bool) -> Self {
        let (first, lists) =
            (socket.receive_buffers, if fragments && socket.has_fragments { BURST } else { 0 });
        Self {
            takeover,
            socket,
            queue,
            frames: Box::new([Frame::EMPTY; BURST]),
            fragments: (0..lists).map(|_| Fragments::EMPTY).collect(),
            lent: 0,
            partial: Vec::new(),
            held: Vec::new(),
            outgoing: Vec::with_capacity(BURST),
            free: Vec::with_capacity(first as usize),
            spare: (first..first + SEND_BUFFERS).map(|index| u64::from(index) * CHUNK).collect(),
            losses: SocketLosses::default(),
        }
    }

    /// Turns descriptors into frames. Returns whether there were any.
    fn take_descriptors(&mut self, counters: &Counters) -> bool {
        let (memory, mut any) = (self.socket.buffers.as_mut_ptr(), false);
        let describe = |XdpDesc { addr, len, .. }| Fragment {
            data: memory.wrapping_add(addr as usize),
            len,
            room: (buffer_of(addr) + CHUNK - addr) as u32,
        };
        self.socket.receive.ring.pop(BURST - self.lent, |mut first| {
            any = true;
            let list = if first.options.contains(CONTINUES) {
                return self.partial.push(first);
            } else if self.partial.is_empty() {
                std::ptr::null_mut()
            } else {
                self.partial.push(first);
                let Some(list) =
                    self.fragments.get_mut(self.lent).filter(|_| self.partial.len() <= 1 + MAX_FRAGMENTS)
                else {
                    counters.add_drops(DropReason::TooLarge, 1);
                    return self.free.extend(self.partial.drain(..).map(|part| buffer_of(part.addr)));
                };
                first = self.partial.remove(0);
                self.held.extend(self.partial.iter().map(|part| buffer_of(part.addr)));
                list.count = list
                    .list
                    .iter_mut()
                    .zip(self.partial.drain(..))
                    .map(|(slot, part)| *slot = describe(part))
                    .count();
                list
            };
            let Fragment { data, len, room } = describe(first);
            if (len as usize) < MIN_FRAME {
                counters.add_drops(DropReason::TooShort, 1);
                return self.free.push(buffer_of(first.addr));
            }
            let frame = &mut self.frames[self.lent];
            frame.describe(data, len as usize, room.min(MAX_LINEAR as u32).max(len) as usize);
            frame.prefetch();
            (frame.fragments, frame.token) = (list, buffer_of(first.addr));
            self.lent += 1;
        });
        any
    }

    /// Whether a frame of `size` bytes in `parts` descriptors can be sent. If not, it is counted as lost.
    #[inline]
    fn has_room(&self, size: usize, parts: usize, spare_needed: usize, counters: &Counters) -> bool {
        let verdict = self.takeover.admits(size).and(match parts {
            2.. if !self.socket.has_fragments => Err(DropReason::TxTooLarge),
            _ if self.outgoing.len() + parts > self.socket.transmit.ring.room() => {
                Err(DropReason::TxRingFull)
            }
            _ if spare_needed > self.spare.len() => Err(DropReason::TxNoBuffer),
            _ => Ok(()),
        });
        verdict
            .inspect(|()| counters.add_sent(1))
            .inspect_err(|reason| counters.add_drops(*reason, 1))
            .is_ok()
    }

    /// Marks the last outgoing descriptor as its frame's last.
    fn end_frame(&mut self) {
        self.outgoing.last_mut().into_iter().for_each(|last| last.options = XdpDescOptions::empty());
    }

    /// Queues a lent frame where it lies, and tells if it could.
    #[inline]
    fn send_back(&mut self, packet: &Packet<'_>, counters: &Counters) -> bool {
        if !self.has_room(packet.size(), packet.buffers().count(), 0, counters) {
            return false;
        }
        for bytes in packet.buffers() {
            let addr = bytes.as_ptr() as u64 - self.socket.buffers.as_ptr() as u64;
            self.held.retain(|buffer| *buffer != buffer_of(addr));
            self.outgoing.push(XdpDesc { addr, len: bytes.len() as u32, options: CONTINUES });
        }
        self.end_frame();
        true
    }

    /// Has the kernel send what is in the transmit ring. In copy mode a call sends only a few.
    fn kick(&mut self, counters: &Counters) {
        let ring = &self.socket.transmit;
        while ring.ring.len() > 0 && (ring.needs_wakeup() || self.socket.drives_device) {
            let waiting = ring.ring.len();
            match rustix::net::send(&self.socket, &[], SendFlags::DONTWAIT) {
                _ if ring.ring.len() == waiting => break,
                Err(Errno::BUSY) => counters.add_refused(1),
                _ => {}
            }
        }
    }

    /// Puts back every buffer that is done with.
    fn recycle(&mut self) {
        let send_buffers = u64::from(self.socket.receive_buffers) * CHUNK;
        self.socket.completion.ring.pop(usize::MAX, |address| {
            if address < send_buffers { &mut self.free } else { &mut self.spare }.push(buffer_of(address));
        });
        if !self.free.is_empty() {
            self.socket.fill.ring.push(&self.free);
            self.free.clear();
        }
    }
}

impl Port for Queue {
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError> {
        self.lent = 0;
        while self.take_descriptors(counters) && self.lent == 0 {
            self.recycle();
        }
        if self.lent == 0 {
            self.flush(counters)?;
            if self.socket.fill.needs_wakeup() || self.socket.drives_device {
                let _only_a_nudge = rustix::net::recv(&self.socket, &mut [0; 0], RecvFlags::DONTWAIT);
            }
        }
        // SAFETY: the kernel has handed over these buffers, with the headroom that it always leaves.
        let burst = unsafe { Burst::from_frames(&mut self.frames[..self.lent]) };
        if self.takeover.interface.is_virtual {
            finish_checksums(burst);
        }
        Ok(Some(burst))
    }

    fn complete(&mut self, _: Tally, counters: &Counters) -> Result<(), PortError> {
        for index in 0..std::mem::take(&mut self.lent) {
            let mut frame = std::mem::replace(&mut self.frames[index], Frame::EMPTY);
            // SAFETY: the frame was lent, and its buffers are not given up before this ends.
            let (buffer, packet) = (frame.token, unsafe { Packet::from_frame(&mut frame) });
            match packet.action() {
                Action::Tx if self.send_back(&packet, counters) => continue,
                Action::Pass => self.pass(&packet, counters),
                _ => {}
            }
            self.free.push(buffer);
        }
        self.free.append(&mut self.held);
        self.flush(counters)
    }

    fn origin(&self) -> Option<(u32, u32)> {
        Some((self.takeover.interface.index, self.queue))
    }

    fn has_fragments(&self) -> bool {
        !self.fragments.is_empty()
    }

    fn numa_node(&self) -> Option<u32> {
        self.takeover.interface.numa_node()
    }

    fn send(&mut self, packet: &Packet<'_>, counters: &Counters) {
        let parts = || packet.buffers().flat_map(|bytes| bytes.chunks(CHUNK as usize));
        let count = parts().count();
        if self.has_room(packet.size(), count, count, counters) {
            for (bytes, addr) in parts().zip(self.spare.drain(self.spare.len() - count..)) {
                // SAFETY: the buffer is idle, and as large as a part can be.
                unsafe {
                    self.socket.buffers.as_mut_ptr().add(addr as usize).copy_from(bytes.as_ptr(), bytes.len())
                };
                self.outgoing.push(XdpDesc { addr, len: bytes.len() as u32, options: CONTINUES });
            }
            self.end_frame();
        }
    }

    fn room(&self) -> usize {
        self.spare.len().min(self.socket.transmit.ring.room().saturating_sub(self.outgoing.len()))
    }

    fn flush(&mut self, counters: &Counters) -> Result<(), PortError> {
        if !self.outgoing.is_empty() {
            self.socket.transmit.ring.push(&self.outgoing);
            self.outgoing.clear();
        }
        self.kick(counters);
        self.recycle();
        Ok(())
    }

    fn pass(&mut self, packet: &Packet<'_>, counters: &Counters) {
        self.takeover.pass(packet, counters);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // Nothing wakes a worker when the kernel can take more, so it must not sleep long.
        (self.socket.transmit.ring.len() == 0).then(|| self.socket.as_fd())
    }

    fn tend(&mut self, counters: &Counters) -> Result<(), PortError> {
        self.losses.update(&self.socket, counters);
        self.takeover.check()
    }

    fn fail(&mut self) {
        self.takeover.fail();
    }

    fn close_intake(&mut self) -> usize {
        self.takeover.release();
        self.socket.receive_buffers as usize
    }
}
