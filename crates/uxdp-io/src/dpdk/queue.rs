//! One queue pair of a DPDK device.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use uxdp_core::{
    Action, BURST, Burst, Fragments, Frame, HEADROOM, MAX_LINEAR, MIN_FRAME, Packet, Tally, checksum,
};
use uxdp_dpdk_sys::{self as sys, Mbuf};

use super::device::Started;
use super::mbuf::{Batch, is_whole, read_hints, split, strip, update};
use super::monitor::Watched;
use super::ports::{Host, Ports};
use crate::kernel::{SocketLosses, Takeover, Tap, finish_checksums, passed};
use crate::link::{Link, fits};
use crate::vlan::{TAG_ROOM, Tags, keep_tag, restore_tags};
use crate::{Counters, DropReason, Needs, OnExit, Port, PortError, Wiring};

/// What a frame is padded to, if it is too short for the NIC. On the wire it would be anyway.
const PADDED: usize = 60;
/// How long the NIC gets to send the last frames.
const LAST_FRAMES: Duration = Duration::from_millis(5);
/// How many full rounds go by between looks at a silent TAP device, each of which is a system call.
const HOST_EVERY: u32 = 512;
/// The token of a frame whose buffer another queue has adopted.
const ADOPTED: u64 = 0;

pub struct Queue {
    ports: Arc<Ports>,
    /// The device's place in `ports`, and its number in DPDK.
    index: usize,
    id: u16,
    queue: u16,
    origin: (u32, u32),
    needs: Needs,
    frames: Box<[Frame; BURST]>,
    /// A list for each frame, if the program takes fragments.
    fragments: Vec<Fragments>,
    lent: usize,
    /// For the device. With an application, what the device refuses waits here, so that sockets feel a full ring.
    outgoing: Batch,
    /// Whether frames have waited there since the last housekeeping, while the device took none.
    is_stuck: bool,
    /// Room for a frame from the host, on the one queue that forwards those.
    from_host: Vec<u8>,
    rounds_until_host: u32,
    link: Arc<Link>,
    socket_losses: SocketLosses,
    /// How many frames it has counted as sent, and how many the device has since failed to send.
    /// A count must not fall, so that many of the next frames are counted as lost instead.
    sent: u64,
    failed_late: u64,
    /// Frames that wait in an AF_XDP socket's ring, because its interface was down.
    stranded: u64,
    shortest: usize,
    tags: Tags,
    /// Whether frames may have unfinished checksums.
    is_virtual: bool,
}

// SAFETY: the buffers in the batch are this queue's alone.
unsafe impl Send for Queue {}

impl Queue {
    pub(super) fn new(ports: Arc<Ports>, index: usize, queue: u16, origin: (u32, u32), needs: Needs) -> Self {
        let (device, host) = (&ports.devices[index], &ports.hosts[index]);
        let reads_host = queue == 0 && matches!(host, Host::Own(_, Some(_)));
        let lists = if needs.fragments && !device.is_af_xdp() { BURST } else { 0 };
        let (link, tags, is_virtual) = match host {
            Host::Interface(place) => {
                let member = &ports.takeovers[*place].members[0];
                (member.link.clone(), member.tags, member.interface.kind.is_some() && device.is_af_xdp())
            }
            Host::Own(watched, _) => (watched.link.clone(), Tags::Absent, device.is_af_packet()),
        };
        Self {
            link,
            tags,
            is_virtual,
            shortest: device.shortest_frame(),
            id: device.id,
            ports,
            index,
            queue,
            origin,
            needs,
            frames: Box::new([Frame::EMPTY; BURST]),
            fragments: (0..lists).map(|_| Fragments::EMPTY).collect(),
            lent: 0,
            outgoing: Batch::new(),
            is_stuck: false,
            from_host: vec![0; if reads_host { 1 << 16 } else { 0 }],
            rounds_until_host: 0,
            socket_losses: SocketLosses::default(),
            sent: 0,
            failed_late: 0,
            stranded: 0,
        }
    }

    fn device(&self) -> &Started {
        &self.ports.devices[self.index]
    }

    fn takeover(&self) -> Option<&Takeover> {
        if let Host::Interface(place) = self.ports.hosts[self.index] {
            self.ports.takeovers.get(place)
        } else {
            None
        }
    }

    fn watched(&self) -> Option<&Watched> {
        if let Host::Own(watched, _) = &self.ports.hosts[self.index] { Some(watched) } else { None }
    }

    fn tap(&self) -> Option<&Tap> {
        if let Host::Own(_, tap) = &self.ports.hosts[self.index] { tap.as_deref() } else { None }
    }

    /// Whether a frame can leave in its own buffer, as it is.
    #[inline]
    fn takes_as_it_is(&self, mbuf: &Mbuf, frame: &Frame, limit: u32) -> bool {
        is_whole(mbuf, frame) && (self.shortest..=limit as usize).contains(&frame.linear_len())
    }

    /// A frame of `size` bytes in new buffers, if the link can carry it and there are enough.
    fn copy<'a>(&self, size: usize, parts: impl Iterator<Item = &'a [u8]>) -> Result<*mut Mbuf, DropReason> {
        fits(size, self.link.wire_limit())?;
        let padding = (size < self.shortest).then(|| &[0; PADDED][size..]);
        parts.chain(padding).try_fold(std::ptr::null_mut(), |head, bytes| {
            // SAFETY: the pool is live, and `head` is null or this function's own.
            let head = unsafe {
                sys::uxdp_dpdk_append(
                    self.ports.pools[self.index].as_ptr(),
                    head,
                    bytes.as_ptr(),
                    bytes.len(),
                )
            };
            if head.is_null() { Err(DropReason::TxNoBuffer) } else { Ok(head) }
        })
    }

    /// Offers the device a batch, which keeps what is refused. Returns how many it took.
    #[inline]
    fn transmit((id, queue): (u16, u16), batch: &mut Batch, stranded: &mut u64) -> u64 {
        // SAFETY: only this thread uses the queue, and the driver takes over what it accepts.
        let sent = unsafe {
            *libc::__errno_location() = 0;
            sys::uxdp_dpdk_send(id, queue, batch.as_mut_ptr(), batch.len as u16)
        };
        // DPDK's AF_XDP driver does not pass on the error of its system call.
        let is_down = std::io::Error::last_os_error().raw_os_error() == Some(libc::ENETDOWN);
        *stranded = if is_down { *stranded + u64::from(sent) } else { 0 };
        batch.skip(sent.into());
        sent.into()
    }

    #[inline]
    fn send_outgoing(&mut self, counters: &Counters) {
        if self.outgoing.len > 0 {
            let sent = Self::transmit((self.id, self.queue), &mut self.outgoing, &mut self.stranded);
            let failed = self.failed_late.min(sent);
            (self.sent, self.failed_late) = (self.sent + sent - failed, self.failed_late - failed);
            counters.add_sent(sent - failed);
            counters.add_drops(DropReason::TxFailed, failed);
            self.is_stuck &= sent == 0;
            if !self.needs.has_application {
                self.drop_outgoing(counters);
            }
        }
    }

    fn drop_outgoing(&mut self, counters: &Counters) {
        counters.add_drops(DropReason::TxRingFull, self.outgoing.free());
    }

    #[inline]
    fn enqueue(&mut self, mbuf: *mut Mbuf, counters: &Counters) {
        if self.outgoing.len == BURST {
            self.send_outgoing(counters);
        }
        if self.outgoing.len == BURST {
            self.drop_outgoing(counters);
        }
        self.outgoing.push(mbuf);
    }

    /// Sends on what the host has written to the port's TAP device.
    #[inline(never)]
    fn forward_from_host(&mut self, counters: &Counters) {
        let (mut buffer, mut batch, mut read) = (std::mem::take(&mut self.from_host), Batch::new(), 0);
        while read < BURST as u64
            && let Some(frame) = self.tap().and_then(|tap| tap.read(&mut buffer))
        {
            if let Ok(mbuf) = self.copy(frame.len(), [frame].into_iter()) {
                batch.push(mbuf);
            }
            read += 1;
        }
        let sent =
            if read == 0 { 0 } else { Self::transmit((self.id, self.queue), &mut batch, &mut self.stranded) };
        batch.free();
        counters.add_from_host(sent);
        counters.add_drops(DropReason::HostUnsent, read - sent);
        (self.from_host, self.rounds_until_host) = (buffer, if read == 0 { HOST_EVERY } else { 0 });
    }

    /// Sends a copy of a frame that cannot simply go back in its own buffer.
    #[inline(never)]
    fn send_back_by_copy(&mut self, index: usize, counters: &Counters) {
        let mut frame = std::mem::replace(&mut self.frames[index], Frame::EMPTY);
        // SAFETY: the frame was lent, and its buffers are not freed yet.
        self.send(&unsafe { Packet::from_frame(&mut frame) }, counters);
    }

    fn count_losses(&mut self, counters: &Counters) {
        if let Some(socket) = self.ports.devices[self.index].sockets.get(usize::from(self.queue)) {
            self.socket_losses.update(socket, counters);
        }
        self.failed_late += self.link.take_lost(DropReason::TxFailed);
        self.link.count_lost(counters);
    }
}

impl Port for Queue {
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError> {
        super::eal::register_thread();
        let (mut received, mut unusable, mut lent) = (Batch::new(), Batch::new(), 0);
        // SAFETY: only this thread uses the queue, and the batch has room for a burst.
        let mbufs = unsafe {
            let count = sys::uxdp_dpdk_receive(self.id, self.queue, received.as_mut_ptr(), BURST as u16);
            std::slice::from_raw_parts(received.as_mut_ptr(), count.into())
        };
        let (extra, has_tags) = (usize::from(self.device().extra_headroom), self.tags != Tags::Absent);
        let least_offset = (HEADROOM + TAG_ROOM).saturating_sub(extra);
        for &address in mbufs {
            // SAFETY: the driver has handed the buffer over.
            let mbuf = unsafe { &mut *address };
            // SAFETY: the driver has handed the buffer over.
            let tag = has_tags.then(|| unsafe { strip(mbuf, self.tags) });
            if mbuf.nb_segs > 1 && mbuf.pkt_len as usize <= MAX_LINEAR {
                // Some NICs use only a part of each buffer. If this fails, the frame stays a chain.
                // SAFETY: the whole chain is this queue's.
                unsafe { sys::uxdp_dpdk_linearize(mbuf) };
            }
            let (offset, len) = (usize::from(mbuf.data_off), usize::from(mbuf.data_len));
            // Less what the head may borrow from the private area, so that sliding back always fits.
            let room = usize::from(mbuf.buf_len).saturating_sub(offset.max(HEADROOM)).min(MAX_LINEAR);
            let is_direct = extra == 0 || mbuf.buf_addr as usize == address as usize + sys::MBUF_SIZE + extra;
            let frame = &mut self.frames[lent];
            frame.describe(mbuf.buf_addr.wrapping_add(offset), len, room);
            frame.prefetch();
            frame.token = address as u64;
            let fits = (mbuf.nb_segs == 1 && len <= room)
                || self.fragments.get_mut(lent).is_some_and(|list| split(mbuf, frame, list));
            if len >= MIN_FRAME && fits && offset >= least_offset && is_direct {
                if let Some(tag) = tag {
                    // SAFETY: the least offset leaves the room for it.
                    unsafe { keep_tag(frame, tag) };
                }
                lent += 1;
            } else {
                counters
                    .add_drops(if len < MIN_FRAME { DropReason::TooShort } else { DropReason::TooLarge }, 1);
                unusable.push(address);
            }
        }
        unusable.free();
        if lent == 0 {
            self.send_outgoing(counters);
        }
        self.lent = lent;
        self.rounds_until_host =
            self.rounds_until_host.saturating_sub(if lent == 0 { HOST_EVERY / 8 } else { 1 });
        if self.rounds_until_host == 0 && !self.from_host.is_empty() {
            self.forward_from_host(counters);
        }
        // SAFETY: each frame's headroom and room were checked to lie in its buffer.
        let burst = unsafe { Burst::from_frames(&mut self.frames[..lent]) };
        if self.is_virtual {
            finish_checksums(burst);
        }
        Ok(Some(burst))
    }

    fn complete(&mut self, tally: Tally, counters: &Counters) -> Result<(), PortError> {
        let (mut done, limit) = (Batch::new(), self.link.wire_limit());
        let keeps_tags = self.takeover().is_some_and(|takeover| takeover.keeps_tags);
        // SAFETY: these frames were lent. Those whose buffers were adopted are marked as dropped, and are not looked into.
        let burst = unsafe { Burst::from_frames(&mut self.frames[..self.lent]) };
        if self.tags != Tags::Absent {
            // SAFETY: `receive` has kept a tag beside each frame.
            unsafe { restore_tags(burst, keeps_tags) };
        }
        if tally.count(Action::Pass) > 0 {
            self.ports.pass(self.index, &passed(burst), counters);
        }
        for index in 0..std::mem::take(&mut self.lent) {
            let frame = &self.frames[index];
            // SAFETY: any other token is the buffer that the frame was lent from.
            let Some(mbuf) = (unsafe { (frame.token as *mut Mbuf).as_mut() }) else { continue };
            if frame.code == Action::Tx as u32 && self.takes_as_it_is(mbuf, frame, limit) {
                // SAFETY: the frame was lent from this buffer.
                unsafe { update(mbuf, frame) };
                self.enqueue(mbuf, counters);
                continue;
            } else if frame.code == Action::Tx as u32 {
                self.send_back_by_copy(index, counters);
            }
            done.push(mbuf);
        }
        self.send_outgoing(counters);
        done.free();
        Ok(())
    }

    fn origin(&self) -> Option<(u32, u32)> {
        Some(self.origin)
    }

    fn has_fragments(&self) -> bool {
        !self.fragments.is_empty()
    }

    fn numa_node(&self) -> Option<u32> {
        match self.takeover() {
            Some(takeover) => takeover.interface.numa_node(),
            // A virtual device says 0 or nothing, and has no hardware to be far from.
            None => {
                sys::rte_eth_dev_socket_id(self.id).try_into().ok().filter(|_| self.device().is_hardware())
            }
        }
    }

    fn send(&mut self, packet: &Packet<'_>, counters: &Counters) {
        match self.copy(packet.size(), packet.buffers()) {
            Ok(mbuf) => self.enqueue(mbuf, counters),
            Err(reason) => counters.add_drops(reason, 1),
        }
    }

    fn send_datagram(&mut self, packet: &mut Packet<'_>, counters: &Counters) {
        let offloads = self.device().offloads_checksums;
        if !offloads {
            checksum::finish_udp(packet.data_mut());
        }
        match self.copy(packet.size(), packet.buffers()) {
            Ok(mbuf) if offloads => {
                // SAFETY: the buffer is new, and this queue's.
                unsafe { sys::uxdp_dpdk_offload_checksum(mbuf, checksum::udp_start(packet.data())) };
                self.enqueue(mbuf, counters);
            }
            Ok(mbuf) => self.enqueue(mbuf, counters),
            Err(reason) => counters.add_drops(reason, 1),
        }
    }

    fn room(&self) -> usize {
        BURST - self.outgoing.len
    }

    fn flush(&mut self, counters: &Counters) -> Result<(), PortError> {
        self.send_outgoing(counters);
        Ok(())
    }

    fn pass(&mut self, packet: &Packet<'_>, counters: &Counters) {
        self.ports.pass(self.index, std::slice::from_ref(packet), counters);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // Nothing wakes a worker when the device can take more.
        self.device().sockets.get(usize::from(self.queue)).filter(|_| self.outgoing.len == 0).map(AsFd::as_fd)
    }

    fn tend(&mut self, counters: &Counters) -> Result<(), PortError> {
        if self.is_stuck {
            self.drop_outgoing(counters);
        }
        self.is_stuck = self.outgoing.len > 0;
        self.count_losses(counters);
        self.watched().map_or(Ok(()), Watched::check)?;
        self.takeover().map_or(Ok(()), |takeover| takeover.tend(0, counters))
    }

    fn wiring(&self) -> Option<Wiring> {
        let wiring =
            self.takeover().map_or_else(|| Wiring::new(self.link.clone()), |takeover| takeover.wiring(0));
        let read_hints = (self.needs.hints && self.takeover().is_none()).then_some(read_hints as _);
        Some(Wiring { lends_mbufs: true, read_hints, ..wiring })
    }

    fn finish(&mut self, counters: &Counters) {
        self.send_outgoing(counters);
        if self.device().is_hardware() {
            std::thread::sleep(LAST_FRAMES);
        }
        self.drop_outgoing(counters);
        match &self.ports.hosts[self.index] {
            Host::Interface(place) => self.ports.takeovers[*place].finish(counters),
            Host::Own(watched, _) => _ = watched.refresh(),
        }
        self.count_losses(counters);
        self.failed_late += std::mem::take(&mut self.stranded);
        // No later frames will make up for these. What this queue cannot have sent is left to another.
        let own = self.failed_late.min(self.sent);
        counters.take_back_sent(own);
        self.link.note_lost(DropReason::TxFailed, std::mem::take(&mut self.failed_late) - own);
    }

    fn fail(&mut self) {
        if let Some(takeover) = self.takeover() {
            takeover.fail();
        }
    }

    fn leave(&mut self, how: OnExit) {
        if let Some(takeover) = self.takeover() {
            takeover.leave(how);
        }
    }

    fn close_intake(&mut self) -> usize {
        if let Some(takeover) = self.takeover() {
            takeover.release();
        }
        self.device().ring_size.into()
    }

    unsafe fn adopt(&mut self, packet: &mut Packet<'_>, is_mbuf: bool, counters: &Counters) {
        // SAFETY: by the caller's promise an mbuf's token is that buffer, which the lender leaves alone once it is cleared.
        unsafe {
            let (frame, mbuf) = (packet.frame_mut() as *mut Frame, packet.frame_mut().token as *mut Mbuf);
            if !is_mbuf || !self.takes_as_it_is(&*mbuf, &*frame, self.link.wire_limit()) {
                self.send(packet, counters);
            } else {
                update(&mut *mbuf, &*frame);
                (*frame).token = ADOPTED;
                self.enqueue(mbuf, counters);
            }
        }
    }
}
