//! One queue pair of a DPDK device.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use uxdp_core::{Action, BURST, Burst, Fragments, Frame, HEADROOM, MAX_LINEAR, MIN_FRAME, Packet, Tally};
use uxdp_dpdk_sys::{self as sys, Mbuf};

use super::device::Started;
use super::mbuf::{Batch, is_whole, remove_disguise, split, update};
use super::{Host, Ports};
use crate::kernel::{SocketLosses, Takeover, Tap, finish_checksums};
use crate::{Counters, DropReason, Port, PortError};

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
    frames: Box<[Frame; BURST]>,
    /// A list for each frame, if the program takes fragments.
    fragments: Vec<Fragments>,
    lent: usize,
    outgoing: Batch,
    /// Room for a frame from the host, on the one queue that forwards those.
    from_host: Vec<u8>,
    rounds_until_host: u32,
    /// The device's counts of drops, as far as they are accounted for.
    losses: [u64; 3],
    socket_losses: SocketLosses,
    was_up: bool,
    /// Whether frames may have unfinished checksums.
    is_virtual: bool,
    /// Whether they come by way of a kernel interface's stand-in.
    is_diverted: bool,
}

// SAFETY: the buffers in the batch are this queue's alone.
unsafe impl Send for Queue {}

impl Queue {
    pub(super) fn new(
        ports: Arc<Ports>,
        index: usize,
        queue: u16,
        origin: (u32, u32),
        fragments: bool,
    ) -> Self {
        let (device, host) = &ports.devices[index];
        let reads_host = queue == 0 && matches!(host, Host::Tap(Some(_)));
        let lists = if fragments && !device.is_af_xdp() { BURST } else { 0 };
        Self {
            is_virtual: match host {
                Host::Interface(place) => ports.takeovers[*place].interface.is_virtual,
                Host::Tap(_) => device.driver == "net_af_packet",
            },
            is_diverted: matches!(host, Host::Interface(_)) && !device.is_af_xdp(),
            id: device.id,
            ports,
            index,
            queue,
            origin,
            frames: Box::new([Frame::EMPTY; BURST]),
            fragments: (0..lists).map(|_| Fragments::EMPTY).collect(),
            lent: 0,
            outgoing: Batch::new(),
            from_host: vec![0; if reads_host { 1 << 16 } else { 0 }],
            rounds_until_host: 0,
            losses: [0; 3],
            socket_losses: SocketLosses::default(),
            was_up: true,
        }
    }

    fn device(&self) -> &Started {
        &self.ports.devices[self.index].0
    }

    fn takeover(&self) -> Option<&Takeover> {
        if let Host::Interface(place) = self.ports.devices[self.index].1 {
            self.ports.takeovers.get(place)
        } else {
            None
        }
    }

    fn tap(&self) -> Option<&Tap> {
        if let Host::Tap(tap) = &self.ports.devices[self.index].1 { tap.as_ref() } else { None }
    }

    /// Whether the link can carry a frame of this size. If not, it is counted as lost.
    #[inline]
    fn admits(&self, size: usize, counters: &Counters) -> bool {
        let verdict = self.takeover().map_or(Ok(()), |takeover| takeover.admits(size));
        verdict.inspect_err(|reason| counters.add_drops(*reason, 1)).is_ok()
    }

    /// The bytes in new buffers, if there are enough.
    fn copy<'a>(&self, mut parts: impl Iterator<Item = &'a [u8]>) -> Option<*mut Mbuf> {
        parts.try_fold(std::ptr::null_mut(), |head, bytes| {
            // SAFETY: the pool is live, and `head` is null or this function's own.
            let head = unsafe {
                sys::uxdp_dpdk_append(
                    self.ports.pools[self.index].as_ptr(),
                    head,
                    bytes.as_ptr(),
                    bytes.len(),
                )
            };
            (!head.is_null()).then_some(head)
        })
    }

    /// Hands the outgoing buffers to the device. Returns how many it took, and how many it did not.
    #[inline]
    fn transmit(&mut self) -> (u64, u64) {
        let batch = &mut self.outgoing;
        // SAFETY: only this thread uses the queue, and the driver takes over what it accepts.
        let sent = usize::from(unsafe {
            sys::uxdp_dpdk_send(self.id, self.queue, batch.as_mut_ptr(), batch.len as u16)
        });
        batch.free_after(sent);
        (sent as u64, (std::mem::take(&mut batch.len) - sent) as u64)
    }

    #[inline]
    fn send_outgoing(&mut self, counters: &Counters) {
        if self.outgoing.len > 0 {
            let (sent, refused) = self.transmit();
            counters.add_sent(sent);
            counters.add_drops(DropReason::TxRingFull, refused);
        }
    }

    #[inline]
    fn enqueue(&mut self, mbuf: *mut Mbuf, counters: &Counters) {
        if self.outgoing.len == BURST {
            self.send_outgoing(counters);
        }
        self.outgoing.push(mbuf);
    }

    /// Sends on what the host has written to the port's TAP device.
    #[inline(never)]
    fn forward_from_host(&mut self, counters: &Counters) {
        self.send_outgoing(counters);
        let (mut buffer, mut read) = (std::mem::take(&mut self.from_host), 0);
        while read < BURST as u64
            && let Some(frame) = self.tap().and_then(|tap| tap.read(&mut buffer))
        {
            self.copy([frame].into_iter()).inspect(|mbuf| self.outgoing.push(*mbuf));
            read += 1;
        }
        let sent = if read == 0 { 0 } else { self.transmit().0 };
        counters.add_from_host(sent);
        counters.add_drops(DropReason::HostUnsent, read - sent);
        (self.from_host, self.rounds_until_host) = (buffer, if read == 0 { HOST_EVERY } else { 0 });
    }

    /// Carries out the verdict on a frame that cannot simply go back in its own buffer.
    #[inline(never)]
    fn complete_by_copy(&mut self, index: usize, counters: &Counters) {
        let mut frame = std::mem::replace(&mut self.frames[index], Frame::EMPTY);
        // SAFETY: the frame was lent, and its buffers are not freed yet.
        let packet = unsafe { Packet::from_frame(&mut frame) };
        if packet.action() == Action::Pass {
            self.pass(&packet, counters)
        } else {
            self.send(&packet, counters)
        }
    }

    fn watch_link(&mut self) {
        // SAFETY: the port is started.
        let is_up = unsafe { sys::uxdp_dpdk_link(self.id) } != 0;
        match (std::mem::replace(&mut self.was_up, is_up), is_up) {
            (true, false) => log::warn!("{}: the link is down", self.device()),
            (false, true) => log::info!("{}: the link is up", self.device()),
            _ => {}
        }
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
        if self.is_diverted {
            // SAFETY: the driver has handed the buffers over.
            mbufs.iter().for_each(|mbuf| unsafe { remove_disguise(&mut **mbuf) });
        }
        let extra = usize::from(self.device().extra_headroom);
        let least_offset = HEADROOM.saturating_sub(extra);
        for &address in mbufs {
            // SAFETY: the driver has handed the buffer over.
            let mbuf = unsafe { &*address };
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
                lent += 1;
            } else {
                counters
                    .add_drops(if len < MIN_FRAME { DropReason::TooShort } else { DropReason::TooLarge }, 1);
                unusable.push(address);
            }
        }
        unusable.free_after(0);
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

    fn complete(&mut self, _: Tally, counters: &Counters) -> Result<(), PortError> {
        let (mut done, is_watched) = (Batch::new(), self.takeover().is_some());
        for index in 0..std::mem::take(&mut self.lent) {
            let frame = &self.frames[index];
            // SAFETY: any other token is the buffer that the frame was lent from.
            let Some(mbuf) = (unsafe { (frame.token as *mut Mbuf).as_mut() }) else { continue };
            if frame.code == Action::Tx as u32 && is_whole(mbuf, frame) {
                if !is_watched || self.admits(frame.linear_len(), counters) {
                    // SAFETY: as above.
                    unsafe { update(mbuf, frame) };
                    self.enqueue(mbuf, counters);
                    continue;
                }
            } else if frame.code == Action::Tx as u32 || frame.code == Action::Pass as u32 {
                self.complete_by_copy(index, counters);
            }
            done.push(mbuf);
        }
        self.send_outgoing(counters);
        done.free_after(0);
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
            None => sys::rte_eth_dev_socket_id(self.id)
                .try_into()
                .ok()
                .filter(|_| !self.device().name.starts_with("net_")),
        }
    }

    fn send(&mut self, packet: &Packet<'_>, counters: &Counters) {
        if self.admits(packet.size(), counters) {
            match self.copy(packet.buffers()) {
                Some(mbuf) => self.enqueue(mbuf, counters),
                None => counters.add_drops(DropReason::TxNoBuffer, 1),
            }
        }
    }

    fn flush(&mut self, counters: &Counters) -> Result<(), PortError> {
        self.send_outgoing(counters);
        Ok(())
    }

    fn pass(&mut self, packet: &Packet<'_>, counters: &Counters) {
        match self.takeover() {
            Some(takeover) => takeover.pass(packet, counters),
            None => Tap::pass(self.tap(), packet, counters),
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.device().sockets.get(usize::from(self.queue)).map(AsFd::as_fd)
    }

    fn tend(&mut self, counters: &Counters) -> Result<(), PortError> {
        if let Some(socket) = self.ports.devices[self.index].0.sockets.get(usize::from(self.queue)) {
            self.socket_losses.update(socket, counters);
        } else if self.queue == 0 {
            // The counts are the whole device's.
            let mut totals = [0; 3];
            // SAFETY: the port is started.
            unsafe { sys::uxdp_dpdk_losses(self.id, &mut totals) };
            self.watch_link();
            let reasons = [DropReason::RxRingFull, DropReason::NoBuffer, DropReason::Device];
            for ((reason, total), known) in reasons.into_iter().zip(totals).zip(&mut self.losses) {
                counters.add_drops(reason, total.saturating_sub(std::mem::replace(known, total)));
            }
        }
        self.takeover().map_or(Ok(()), Takeover::check)
    }

    fn fail(&mut self) {
        self.takeover().inspect(|takeover| takeover.fail());
    }

    fn close_intake(&mut self) -> usize {
        self.takeover().inspect(|takeover| takeover.release());
        self.device().ring_size.into()
    }

    fn lends_mbufs(&self) -> bool {
        true
    }

    unsafe fn adopt(&mut self, packet: &mut Packet<'_>, counters: &Counters) {
        // SAFETY: by the caller's promise the token is a buffer, which the lender leaves alone once it is cleared.
        unsafe {
            let (frame, mbuf) = (packet.frame_mut() as *mut Frame, packet.frame_mut().token as *mut Mbuf);
            if !is_whole(&*mbuf, &*frame) {
                self.send(packet, counters);
            } else if self.admits((*frame).linear_len(), counters) {
                update(&mut *mbuf, &*frame);
                (*frame).token = ADOPTED;
                self.enqueue(mbuf, counters);
            }
        }
    }
}
