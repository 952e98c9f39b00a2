//! A socket as a port.
//!
//! Each of its buffers is in exactly one place: one of the four rings, the lent burst, or a list of spare or held ones.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::RecvFlags;
use rustix::net::xdp::XdpDesc;
use uxdp_core::{Action, BURST, Burst, Fragment, Frame, MAX_LINEAR, MIN_FRAME, Packet, Tally, checksum};

use super::chains::{CONTINUES, Chains, buffer_of, locate};
use super::open::open_new_queues;
use super::send::Sender;
use super::socket::Socket;
use crate::kernel::{Member, SocketLosses, Takeover, finish_checksums, hints, passed};
use crate::link::Link;
use crate::vlan::{Tags, keep_tag, restore_tags};
use crate::{Counters, DropReason, Needs, OnExit, Port, PortError, Wiring};

/// How long the last frames may take to leave.
const FINISH_TIMEOUT: Duration = Duration::from_millis(250);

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
    link: Arc<Link>,
    /// Each frame's token is the address of its buffer.
    frames: Box<[Frame; BURST]>,
    lent: usize,
    chains: Chains,
    sender: Sender,
    losses: SocketLosses,
}

impl Queue {
    pub fn new(takeover: Arc<Takeover>, member: usize, queue: u32, socket: Socket, needs: Needs) -> Self {
        Self {
            can_send: queue < takeover.members[member].interface.queues.transmit,
            link: takeover.members[member].link.clone(),
            chains: Chains::new(needs.fragments && socket.mode.parts > 1),
            sender: Sender::new(&socket),
            needs,
            takeover,
            socket,
            member,
            queue,
            frames: Box::new([Frame::EMPTY; BURST]),
            lent: 0,
            losses: SocketLosses::default(),
        }
    }

    fn member(&self) -> &Member {
        &self.takeover.members[self.member]
    }

    /// Turns the next descriptors into the frames of a new burst, for as long as each is a whole frame and no more.
    /// That is the usual case, so it has a loop of its own.
    #[inline(never)]
    fn take_plain_frames(&mut self) {
        let (memory, mut lent) = (self.socket.umem.memory.as_mut_ptr(), 0);
        for (frame, descriptor) in self.frames.iter_mut().zip(self.socket.receive.ring.peek(BURST)) {
            let (Fragment { data, len, room }, token) =
                (locate(memory, *descriptor), buffer_of(descriptor.addr));
            if descriptor.options.contains(CONTINUES) || !(MIN_FRAME..=MAX_LINEAR).contains(&(len as usize)) {
                break;
            }
            uxdp_maps::prefetch(data);
            frame.describe(data, len as usize, MAX_LINEAR.min(room as usize));
            frame.token = token;
            lent += 1;
        }
        self.socket.receive.ring.release(lent);
        self.lent = lent;
    }

    /// Turns any descriptors into the frames of a new burst, and returns whether there were any. Frames bring their
    /// stripped tags as `tags` says, and `prefix` bytes of hints.
    #[inline(never)]
    fn take_descriptors(&mut self, tags: Tags, prefix: usize, counters: &Counters) -> bool {
        let (memory, chains, frames, mut lent) =
            (self.socket.umem.memory.as_mut_ptr(), &mut self.chains, &mut *self.frames, 0);
        let count = self.socket.receive.ring.pop(BURST, |mut first| {
            let mut list = std::ptr::null_mut();
            if chains.wants(first) {
                let Some(whole) = chains.add(first, lent, memory, counters) else { return };
                (first, list) = whole;
            }
            let Fragment { data, len, room } = locate(memory, first);
            // SAFETY: the kernel has handed over this buffer, with a frame of this length.
            let bytes = unsafe { std::slice::from_raw_parts_mut(data, len as usize) };
            let (removed, tag) = tags.strip(bytes.get_mut(prefix..).unwrap_or_default());
            let removed = (prefix + removed).min(len as usize);
            let (len, room) = (len as usize - removed, room as usize - removed);
            if len < MIN_FRAME {
                counters.add_drops(DropReason::TooShort, 1);
                return chains.held.push(buffer_of(first.addr));
            }
            let frame = &mut frames[lent % BURST];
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
            lent += 1;
        });
        self.lent = lent;
        count > 0
    }

    fn take_burst(&mut self, counters: &Counters) -> bool {
        let (tags, has_hints) = (self.member().tags, self.takeover.has_hints);
        if tags == Tags::Absent
            && !has_hints
            && self.chains.lists.is_empty()
            && self.chains.is_between_frames()
        {
            self.take_plain_frames();
            if self.lent > 0 || self.socket.receive.ring.len() == 0 {
                return self.lent > 0;
            }
        }
        self.take_descriptors(tags, if has_hints { hints::PREFIX } else { 0 }, counters)
    }

    /// Whether a copy of this frame would fit the descriptors that the socket allows a frame.
    pub fn takes(&self, packet: &Packet<'_>) -> bool {
        self.sender.buffers_for(packet) <= self.socket.mode.parts
    }

    /// Sends what is queued, and gives the kernel the buffers that are free again.
    pub fn transmit(&mut self, counters: &Counters) {
        self.sender.transmit(&mut self.socket, counters);
        self.socket.fill.ring.submit();
    }

    /// Has the buffers that no frame needs any more go back to the kernel.
    fn release_held(&mut self) {
        self.chains.held.drain(..).for_each(|buffer| self.socket.fill.ring.push(buffer));
    }

    fn copy(&mut self, packet: &Packet<'_>, offloads_checksum: bool, counters: &Counters) {
        self.sender.limit = self.link.wire_limit();
        self.sender.copy(&mut self.socket, packet, offloads_checksum, counters);
    }
}

impl Port for Queue {
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError> {
        while self.take_burst(counters) && self.lent == 0 {
            self.release_held();
            self.socket.fill.ring.submit();
        }
        if self.lent == 0 {
            self.transmit(counters);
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

    fn complete(&mut self, tally: Tally, counters: &Counters) -> Result<(), PortError> {
        let has_tags = self.member().tags != Tags::Absent;
        // SAFETY: these frames were lent, and the kernel gets none of their buffers before the rings are submitted.
        let burst = unsafe { Burst::from_frames(&mut self.frames[..std::mem::take(&mut self.lent)]) };
        if has_tags {
            // SAFETY: `take_descriptors` has kept a tag beside each frame.
            unsafe { restore_tags(burst, self.takeover.keeps_tags) };
        }
        if tally.count(Action::Pass) > 0 {
            self.takeover.pass(self.member, &passed(burst), counters);
        }
        let (socket, sender) = (&mut self.socket, &mut self.sender);
        sender.limit = self.link.wire_limit();
        // SAFETY: the frames are only read.
        let frames = &*unsafe { burst.frames_mut() };
        let done = if tally.count(Action::Tx) == 0 {
            socket.fill.ring.extend(frames.iter().map(|frame| frame.token));
            frames.len()
        } else {
            sender.send_run_back(socket, frames)
        };
        for mut packet in burst.after(done).packets() {
            // SAFETY: the frame is only read.
            let frame = &*unsafe { packet.frame_mut() };
            let buffer = frame.token;
            let is_sent = match frame.code == Action::Tx as u32 {
                true if frame.fragments.is_null() => sender.send_back(socket, frame, counters),
                true => sender.send_chain_back(socket, &packet, &mut self.chains.held, counters),
                false => false,
            };
            if !is_sent {
                socket.fill.ring.push(buffer);
            }
        }
        self.release_held();
        self.flush(counters)
    }

    fn origin(&self) -> Option<(u32, u32)> {
        Some((self.member().interface.index, self.queue))
    }

    fn has_fragments(&self) -> bool {
        !self.chains.lists.is_empty()
    }

    fn numa_node(&self) -> Option<u32> {
        self.member().interface.numa_node()
    }

    fn send(&mut self, packet: &Packet<'_>, counters: &Counters) {
        self.copy(packet, false, counters);
    }

    fn send_datagram(&mut self, packet: &mut Packet<'_>, counters: &Counters) {
        // In copy mode the kernel finishes a checksum that the device cannot.
        let offloads = self.socket.umem.has_tx_metadata
            && (!self.socket.mode.is_zero_copy || self.member().driver.offloads_checksums);
        if !offloads {
            checksum::finish_udp(packet.data_mut());
        }
        self.copy(packet, offloads, counters);
    }

    unsafe fn adopt(&mut self, packet: &mut Packet<'_>, _: bool, counters: &Counters) {
        self.sender.limit = self.link.wire_limit();
        // SAFETY: only the token changes, and only for a frame in this UMEM, whose lender takes any buffer of it back.
        if !self.sender.trade(&mut self.socket, unsafe { packet.frame_mut() }, counters) {
            self.send(packet, counters);
        }
    }

    fn room(&self) -> usize {
        self.socket.spare.len().min(self.socket.transmit.ring.room())
    }

    fn flush(&mut self, counters: &Counters) -> Result<(), PortError> {
        self.transmit(counters);
        Ok(())
    }

    fn pass(&mut self, packet: &Packet<'_>, counters: &Counters) {
        self.takeover.pass(self.member, std::slice::from_ref(packet), counters);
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
        while self.sender.in_flight > 0 && Instant::now() < deadline {
            self.socket.wake_driver();
            std::thread::sleep(Duration::from_millis(1));
            self.transmit(counters);
        }
        self.sender.give_up(counters);
        let count_unserved = |part: XdpDesc| {
            counters.add_drops(DropReason::Unserved, (!part.options.contains(CONTINUES)).into())
        };
        self.socket.receive.ring.pop(usize::MAX, count_unserved);
        self.losses.update(&self.socket, counters);
        self.takeover.finish(counters);
    }
}
