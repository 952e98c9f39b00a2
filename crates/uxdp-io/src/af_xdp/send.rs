//! The sending half of a socket: frames in their own buffers, copies, and the buffers' way back.

use rustix::net::xdp::{XdpDesc, XdpDescOptions};
use uxdp_core::{Action, Frame, Packet, checksum};

use super::chains::{CONTINUES, buffer_of};
use super::socket::Socket;
use super::umem::TX_METADATA;
use crate::kernel::CHUNK;
use crate::link::fits;
use crate::{Counters, DropReason};

/// What is noted of a buffer while it is being sent: that it is its frame's last, and that it is then to be a spare one.
const ENDS_FRAME: u8 = 1;
const IS_SPARE: u8 = 2;
/// Where a copy starts in a buffer that must have room for metadata. It keeps the frame on a cache line.
const BEHIND_METADATA: usize = 64;

pub struct Sender {
    /// The largest frame that the link takes. It is read once for each burst.
    pub limit: u32,
    /// Where copies start in their buffers.
    start: usize,
    /// For each buffer of the UMEM.
    notes: Vec<u8>,
    /// The frames that have been queued, and are not yet counted.
    pub in_flight: u64,
}

impl Sender {
    pub fn new(socket: &Socket) -> Self {
        let start = if socket.umem.has_tx_metadata { BEHIND_METADATA } else { 0 };
        Self { limit: 0, start, notes: vec![0; socket.umem.count() as usize], in_flight: 0 }
    }

    /// How many buffers a copy of this frame takes.
    pub fn buffers_for(&self, packet: &Packet<'_>) -> usize {
        packet.size().div_ceil(CHUNK as usize - self.start)
    }

    /// Whether a frame of `size` bytes in `parts` descriptors can be sent, with `spare` buffers. If not, it is counted as lost.
    #[inline(always)]
    fn admits(&self, socket: &mut Socket, [size, parts, spare]: [usize; 3], counters: &Counters) -> bool {
        let reason = match fits(size, self.limit) {
            Err(reason) => reason,
            _ if parts > 1 && parts > socket.mode.parts => DropReason::TxTooLarge,
            _ if !socket.transmit.ring.has_room(parts) => DropReason::TxRingFull,
            _ if spare > socket.spare.len() => DropReason::TxNoBuffer,
            _ => return true,
        };
        counters.add_drops(reason, 1);
        false
    }

    #[inline(always)]
    fn queue(&mut self, socket: &mut Socket, addr: u64, len: usize, note: u8, mut options: XdpDescOptions) {
        options.set(CONTINUES, note & ENDS_FRAME == 0);
        self.notes[(addr / CHUNK) as usize] = note;
        self.in_flight += u64::from(note & ENDS_FRAME);
        socket.transmit.ring.push(XdpDesc { addr, len: len as u32, options });
    }

    /// Queues a frame of one buffer where it lies, and tells if it could. The buffer then goes back to the fill ring.
    #[inline(always)]
    pub fn send_back(&mut self, socket: &mut Socket, frame: &Frame, counters: &Counters) -> bool {
        let (addr, len) = (frame.token + frame.data as u64 % CHUNK, frame.linear_len());
        let is_admitted = self.admits(socket, [len, 1, 0], counters);
        if is_admitted {
            self.queue(socket, addr, len, ENDS_FRAME, XdpDescOptions::empty());
        }
        is_admitted
    }

    /// Does what [`Self::send_back`] would for the first frames, as long as each has `XDP_TX` and can be sent.
    /// Returns their number. Without the other cases, the loop stays in registers.
    #[inline(never)]
    pub fn send_run_back(&mut self, socket: &mut Socket, frames: &[Frame]) -> usize {
        if !socket.transmit.ring.has_room(frames.len()) {
            return 0;
        }
        let (limit, notes, mut count) = (self.limit as usize, &mut self.notes[..], 0);
        socket.transmit.ring.extend(frames.iter().map_while(|frame| {
            let (addr, len) = (frame.token + frame.data as u64 % CHUNK, frame.linear_len());
            (frame.code == Action::Tx as u32 && frame.fragments.is_null() && len <= limit).then(|| {
                notes[(addr / CHUNK) as usize] = ENDS_FRAME;
                count += 1;
                XdpDesc { addr, len: len as u32, options: XdpDescOptions::empty() }
            })
        }));
        self.in_flight += count as u64;
        count
    }

    /// Like [`Self::send_back`], for a frame with fragments, whose buffers are taken out of `held`.
    #[cold]
    pub fn send_chain_back(
        &mut self,
        socket: &mut Socket,
        packet: &Packet<'_>,
        held: &mut Vec<u64>,
        counters: &Counters,
    ) -> bool {
        let parts = packet.buffers().count();
        let is_admitted = self.admits(socket, [packet.size(), parts, 0], counters);
        for (number, bytes) in (1..).zip(packet.buffers()).filter(|_| is_admitted) {
            let addr = bytes.as_ptr() as u64 - socket.umem.memory.as_ptr() as u64;
            held.retain(|buffer| *buffer != buffer_of(addr));
            self.queue(
                socket,
                addr,
                bytes.len(),
                if number == parts { ENDS_FRAME } else { 0 },
                XdpDescOptions::empty(),
            );
        }
        is_admitted
    }

    /// Queues another port's frame where it lies, and gives that port a spare buffer instead. Returns false, and does
    /// nothing, unless the frame is in one buffer of this socket's UMEM.
    #[inline]
    pub fn trade(&mut self, socket: &mut Socket, frame: &mut Frame, counters: &Counters) -> bool {
        let (addr, len) =
            (frame.data.addr().wrapping_sub(socket.umem.memory.as_ptr().addr()), frame.linear_len());
        let can_trade = addr < socket.umem.memory.len() && frame.fragments.is_null();
        if can_trade
            && self.admits(socket, [len, 1, 1], counters)
            && let Some(spare) = socket.spare.pop()
        {
            frame.token = spare;
            self.queue(socket, addr as u64, len, ENDS_FRAME | IS_SPARE, XdpDescOptions::empty());
        }
        can_trade
    }

    /// Queues a copy of a frame. With `offloads_checksum` it is a UDP datagram, whose checksum the kernel or the NIC is to finish.
    pub fn copy(
        &mut self,
        socket: &mut Socket,
        packet: &Packet<'_>,
        offloads_checksum: bool,
        counters: &Counters,
    ) {
        const HAS_METADATA: XdpDescOptions = XdpDescOptions::from_bits_retain(1 << 1);
        const ASKS_FOR_CHECKSUM: u64 = 1 << 1;
        let (mut left, count) = (packet.size(), self.buffers_for(packet));
        if !self.admits(socket, [left, count, count], counters) {
            return;
        }
        let (mut sources, mut source) = (packet.buffers(), &[][..]);
        // Each buffer is filled before the next is begun, however the frame is split now.
        while left > 0
            && let Some(buffer) = socket.spare.pop()
        {
            let (addr, len) = (buffer as usize + self.start, left.min(CHUNK as usize - self.start));
            // SAFETY: the buffer is idle, and has room for this much behind `start`.
            let mut target =
                unsafe { std::slice::from_raw_parts_mut(socket.umem.memory.as_mut_ptr().add(addr), len) };
            let mut options = XdpDescOptions::empty();
            if offloads_checksum && self.start >= TX_METADATA {
                let place = checksum::udp_start(packet.data()) as u64 | (checksum::UDP_FIELD as u64) << 16;
                // SAFETY: `start` leaves room for the metadata in the buffer, and keeps it aligned.
                unsafe { target.as_mut_ptr().cast::<[u64; 3]>().sub(1).write([ASKS_FOR_CHECKSUM, place, 0]) };
                options = HAS_METADATA;
            }
            while !target.is_empty() {
                if source.is_empty() {
                    source = sources.next().expect("the buffers hold the frame's size");
                }
                let step = source.len().min(target.len());
                let (from, to) = (source.split_off(..step), target.split_off_mut(..step));
                to.unwrap_or_default().copy_from_slice(from.unwrap_or_default());
            }
            left -= len;
            self.queue(socket, addr as u64, len, IS_SPARE | if left == 0 { ENDS_FRAME } else { 0 }, options);
        }
    }

    /// Hands the kernel what is queued. A frame counts as sent only when the kernel is done with it.
    #[inline]
    pub fn transmit(&mut self, socket: &mut Socket, counters: &Counters) {
        if self.in_flight == 0 {
            return;
        }
        socket.transmit.ring.submit();
        let (refused, notes) = (socket.kick(), &self.notes[..]);
        // Frames that left in the buffer that they came in are the usual case.
        let (mut run, done) = (0, socket.completion.ring.peek(usize::MAX));
        let is_received = |address: &&u64| notes[(**address / CHUNK) as usize] == ENDS_FRAME;
        socket.fill.ring.extend(done.iter().take_while(is_received).map(|address| {
            run += 1;
            buffer_of(*address)
        }));
        socket.completion.ring.release(run);
        let mut completed = run as u64;
        socket.completion.ring.pop(usize::MAX, |address| {
            let note = notes[(address / CHUNK) as usize];
            completed += u64::from(note & ENDS_FRAME);
            if note & IS_SPARE == 0 {
                socket.fill.ring.push(buffer_of(address));
            } else {
                socket.spare.push(buffer_of(address));
            }
        });
        // A frame that the device refuses is completed too, at once.
        let refused = refused.min(completed);
        counters.add_sent(completed - refused);
        counters.add_drops(DropReason::TxFailed, refused);
        self.in_flight -= completed;
    }

    /// Counts the frames that are still on their way as lost.
    pub fn give_up(&mut self, counters: &Counters) {
        counters.add_drops(DropReason::TxFailed, std::mem::take(&mut self.in_flight));
        self.notes.iter_mut().for_each(|note| *note &= !ENDS_FRAME);
    }
}
