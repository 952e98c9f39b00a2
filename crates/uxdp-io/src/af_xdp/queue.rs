//! A socket as a port.
//!
//! Each buffer is in exactly one place: one of the four rings, the lent burst, or a list here.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::RecvFlags;
use rustix::net::xdp::{XdpDesc, XdpDescOptions};
use uxdp_core::{
    Action, BURST, Burst, Fragment, Fragments, Frame, MAX_FRAGMENTS, MAX_LINEAR, MIN_FRAME, Packet, Tally,
};

use super::open::open_new_queues;
use super::socket::Socket;
use crate::kernel::{CHUNK, Member, SocketLosses, Takeover, finish_checksums, hints};
use crate::link::fits;
use crate::vlan::{Tags, keep_tag, restore_tag};
use crate::{Counters, DropReason, Needs, OnExit, Port, PortError, Wiring};

/// How long the last frames may take to leave.
const FINISH_TIMEOUT: Duration = Duration::from_millis(250);
const CONTINUES: XdpDescOptions = XdpDescOptions::XDP_PKT_CONTD;

fn buffer_of(address: u64) -> u64 {
    address & !(CHUNK - 1)
}

pub struct Queue {
    /// First, so that the interface is released before the socket closes.
    takeover: Arc<Takeover>,
    socket: Socket,
    /// The place of its interface among the takeover's.
    member: usize,
    queue: u32,
    /// False if the interface has no transmit queue of this number.
    pub can_send: bool,
    needs: Needs,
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
    /// For each buffer, whether it is being sent as the last of its frame.
    ends_frame: Vec<bool>,
    /// The frames that have been queued for sending, and are not yet counted.
    in_flight: u64,
    losses: SocketLosses,
}

impl Queue {
    pub fn new(takeover: Arc<Takeover>, member: usize, queue: u32, socket: Socket, needs: Needs) -> Self {
        let (first, end) = (socket.buffers.receive, socket.buffers.receive + socket.buffers.send);
        let lists = if needs.fragments && socket.mode.parts > 1 { BURST } else { 0 };
        Self {
            can_send: queue < takeover.members[member].interface.queues.transmit,
            needs,
            takeover,
            socket,
            member,
            queue,
            frames: Box::new([Frame::EMPTY; BURST]),
            fragments: (0..lists).map(|_| Fragments::EMPTY).collect(),
            lent: 0,
            partial: Vec::new(),
            held: Vec::new(),
            outgoing: Vec::with_capacity(BURST),
            free: Vec::with_capacity(first as usize),
            spare: (first..end).map(|index| u64::from(index) * CHUNK).collect(),
            ends_frame: vec![false; end as usize],
            in_flight: 0,
            losses: SocketLosses::default(),
        }
    }

    fn member(&self) -> &Member {
        &self.takeover.members[self.member]
    }

    /// Turns descriptors into frames. Returns whether there were any.
    fn take_descriptors(&mut self, counters: &Counters) -> bool {
        let (memory, tags, mut any) = (self.socket.memory.as_mut_ptr(), self.member().tags, false);
        let prefix = if self.takeover.has_hints { hints::PREFIX } else { 0 };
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
            // SAFETY: the kernel has handed over this buffer, with a frame of this length.
            let bytes = unsafe { std::slice::from_raw_parts_mut(data, len as usize) };
            let (removed, tag) = tags.strip(bytes.get_mut(prefix..).unwrap_or_default());
            let removed = (prefix + removed).min(len as usize);
            let (len, room) = (len as usize - removed, room as usize - removed);
            if len < MIN_FRAME {
                counters.add_drops(DropReason::TooShort, 1);
                return self.free.push(buffer_of(first.addr));
            }
            let frame = &mut self.frames[self.lent];
            frame.describe(data.wrapping_add(removed), len, room.min(MAX_LINEAR).max(len));
            frame.prefetch();
            (frame.fragments, frame.token) = (list, buffer_of(first.addr));
            if prefix > 0 {
                // SAFETY: the kernel leaves 256 bytes before a frame, which holds the headroom, a tag's room and the hints.
                unsafe { hints::keep(frame, data) };
            }
            if tags != Tags::Absent {
                // SAFETY: the kernel leaves 256 bytes before a frame, which is more than the headroom and a tag's room.
                unsafe { keep_tag(frame, tag) };
            }
            self.lent += 1;
        });
        any
    }

    /// Whether a copy of this frame would fit the descriptors that the socket allows a frame.
    pub fn takes(&self, packet: &Packet<'_>) -> bool {
        packet.size().div_ceil(CHUNK as usize) <= self.socket.mode.parts
    }

    /// Whether a frame of `size` bytes in `parts` descriptors can be sent. If not, it is counted as lost.
    #[inline]
    fn has_room(&self, size: usize, parts: usize, spare_needed: usize, counters: &Counters) -> bool {
        let verdict = fits(size, self.member().link.wire_limit()).and(match parts {
            _ if parts > self.socket.mode.parts => Err(DropReason::TxTooLarge),
            _ if self.outgoing.len() + parts > self.socket.transmit.ring.room() => {
                Err(DropReason::TxRingFull)
            }
            _ if spare_needed > self.spare.len() => Err(DropReason::TxNoBuffer),
            _ => Ok(()),
        });
        if let Err(reason) = verdict {
            counters.add_drops(reason, 1);
        }
        verdict.is_ok()
    }

    /// Marks the last outgoing descriptor as its frame's last.
    fn end_frame(&mut self) {
        if let Some(last) = self.outgoing.last_mut() {
            last.options = XdpDescOptions::empty();
            self.ends_frame[(last.addr / CHUNK) as usize] = true;
            self.in_flight += 1;
        }
    }

    /// Queues a lent frame where it lies, and tells if it could.
    #[inline]
    fn send_back(&mut self, packet: &Packet<'_>, counters: &Counters) -> bool {
        if !self.has_room(packet.size(), packet.buffers().count(), 0, counters) {
            return false;
        }
        for bytes in packet.buffers() {
            let addr = bytes.as_ptr() as u64 - self.socket.memory.as_ptr() as u64;
            self.held.retain(|buffer| *buffer != buffer_of(addr));
            self.outgoing.push(XdpDesc { addr, len: bytes.len() as u32, options: CONTINUES });
        }
        self.end_frame();
        true
    }

    /// Hands the kernel what is queued. A frame counts as sent only when the kernel is done with it.
    pub fn transmit(&mut self, counters: &Counters) {
        if !self.outgoing.is_empty() {
            self.socket.transmit.ring.push(&self.outgoing);
            self.outgoing.clear();
        }
        let (refused, mut completed) = (self.socket.kick(), 0);
        let send_buffers = u64::from(self.socket.buffers.receive) * CHUNK;
        self.socket.completion.ring.pop(usize::MAX, |address| {
            completed += u64::from(std::mem::take(&mut self.ends_frame[(address / CHUNK) as usize]));
            if address < send_buffers { &mut self.free } else { &mut self.spare }.push(buffer_of(address));
        });
        // A frame that the device refuses is completed too, at once.
        let refused = refused.min(completed);
        counters.add_sent(completed - refused);
        counters.add_drops(DropReason::TxFailed, refused);
        self.in_flight -= completed;
        self.refill();
    }

    fn refill(&mut self) {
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
            self.refill();
        }
        if self.lent == 0 {
            self.flush(counters)?;
            if self.socket.fill.needs_wakeup() || self.socket.drives_device {
                // This only nudges the driver.
                _ = rustix::net::recv(&self.socket, &mut [0; 0], RecvFlags::DONTWAIT);
            }
        }
        let is_virtual = self.member().interface.kind.is_some();
        // SAFETY: the kernel has handed over these buffers, with the headroom that it always leaves.
        let burst = unsafe { Burst::from_frames(&mut self.frames[..self.lent]) };
        if is_virtual {
            finish_checksums(burst);
        }
        Ok(Some(burst))
    }

    fn complete(&mut self, _: Tally, counters: &Counters) -> Result<(), PortError> {
        let (has_tags, keeps_tags) = (self.member().tags != Tags::Absent, self.takeover.keeps_tags);
        for index in 0..std::mem::take(&mut self.lent) {
            let mut frame = std::mem::replace(&mut self.frames[index], Frame::EMPTY);
            // SAFETY: the frame was lent, and its buffers are not given up before this ends.
            let (buffer, mut packet) = (frame.token, unsafe { Packet::from_frame(&mut frame) });
            if has_tags && (packet.action() == Action::Pass || packet.action() == Action::Tx && keeps_tags) {
                // SAFETY: `take_descriptors` has kept a tag beside each frame.
                unsafe { restore_tag(&mut packet) };
            }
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
        Some((self.member().interface.index, self.queue))
    }

    fn has_fragments(&self) -> bool {
        !self.fragments.is_empty()
    }

    fn numa_node(&self) -> Option<u32> {
        self.member().interface.numa_node()
    }

    fn send(&mut self, packet: &Packet<'_>, counters: &Counters) {
        let count = packet.size().div_ceil(CHUNK as usize);
        if !self.has_room(packet.size(), count, count, counters) {
            return;
        }
        // Each buffer is filled before the next is begun, however the frame is split now.
        let mut filled = CHUNK as usize;
        for mut bytes in packet.buffers() {
            while !bytes.is_empty() {
                if filled == CHUNK as usize {
                    self.outgoing.extend(self.spare.pop().map(|addr| XdpDesc {
                        addr,
                        len: 0,
                        options: CONTINUES,
                    }));
                    filled = 0;
                }
                let part = bytes.split_off(..bytes.len().min(CHUNK as usize - filled)).unwrap_or_default();
                let last = self.outgoing.last_mut().expect("there were enough spare buffers");
                let target = self.socket.memory.as_mut_ptr().wrapping_add(last.addr as usize + filled);
                // SAFETY: the buffer is idle, and has room for the part.
                unsafe { target.copy_from(part.as_ptr(), part.len()) };
                filled += part.len();
                last.len = filled as u32;
            }
        }
        self.end_frame();
    }

    fn room(&self) -> usize {
        self.spare.len().min(self.socket.transmit.ring.room().saturating_sub(self.outgoing.len()))
    }

    fn flush(&mut self, counters: &Counters) -> Result<(), PortError> {
        self.transmit(counters);
        Ok(())
    }

    fn pass(&mut self, packet: &Packet<'_>, counters: &Counters) {
        self.takeover.pass(self.member, packet, counters);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // Nothing wakes a worker when the kernel can take more, so it must not sleep long.
        (self.socket.transmit.ring.len() == 0).then(|| self.socket.as_fd())
    }

    fn tend(&mut self, counters: &Counters) -> Result<(), PortError> {
        self.losses.update(&self.socket, counters);
        self.takeover.tend(self.member, counters)
    }

    fn fail(&mut self) {
        self.takeover.fail();
    }

    fn leave(&mut self, how: OnExit) {
        self.takeover.leave(how);
    }

    fn close_intake(&mut self) -> usize {
        self.takeover.release();
        self.socket.buffers.receive as usize
    }

    fn wiring(&self) -> Option<Wiring> {
        let (takeover, member, needs) = (Arc::downgrade(&self.takeover), self.member, self.needs);
        let open = move || {
            takeover.upgrade().map_or_else(Vec::new, |takeover| open_new_queues(&takeover, member, needs))
        };
        let open_new_queues = (self.queue == 0).then(|| Arc::new(open) as _);
        Some(Wiring { can_send: self.can_send, open_new_queues, ..self.takeover.wiring(self.member) })
    }

    fn finish(&mut self, counters: &Counters) {
        let deadline = Instant::now() + FINISH_TIMEOUT;
        self.transmit(counters);
        while self.in_flight > 0 && Instant::now() < deadline {
            self.socket.wake_driver();
            std::thread::sleep(Duration::from_millis(1));
            self.transmit(counters);
        }
        counters.add_drops(DropReason::TxFailed, std::mem::take(&mut self.in_flight));
        self.ends_frame.fill(false);
        let count_unserved = |part: XdpDesc| {
            counters.add_drops(DropReason::Unserved, (!part.options.contains(CONTINUES)).into())
        };
        self.socket.receive.ring.pop(usize::MAX, count_unserved);
        self.losses.update(&self.socket, counters);
        self.takeover.finish(counters);
    }
}
