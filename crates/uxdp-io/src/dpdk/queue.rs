//! One queue pair of a DPDK device.

use std::sync::Arc;

use uxdp_core::{Action, BURST, Burst, Frame, HEADROOM, MAX_LINEAR, MIN_FRAME, Tally};
use uxdp_dpdk_sys::{self as sys, Mbuf};

use super::Started;
use crate::{Counters, DropReason, Port, PortError};

pub struct Queue {
    device: Arc<Started>,
    queue: u16,
    origin: (u32, u32),
    frames: Box<[Frame; BURST]>,
    lent: usize,
    registered: bool,
    /// The device's counts of drops, as far as they are accounted for.
    losses: [u64; 3],
}

/// Buffers on their way to the device or back to the pool.
struct Batch {
    mbufs: [std::mem::MaybeUninit<*mut Mbuf>; BURST],
    len: usize,
}

impl Batch {
    fn new() -> Self {
        Self { mbufs: [const { std::mem::MaybeUninit::uninit() }; BURST], len: 0 }
    }

    fn push(&mut self, mbuf: *mut Mbuf) {
        self.mbufs[self.len].write(mbuf);
        self.len += 1;
    }

    fn as_mut_ptr(&mut self) -> *mut *mut Mbuf {
        self.mbufs.as_mut_ptr().cast()
    }

    /// Frees all but the first `kept`.
    fn free_after(&mut self, kept: usize) {
        if kept < self.len {
            // SAFETY: these buffers were pushed, and are this queue's to free.
            unsafe { sys::rte_pktmbuf_free_bulk(self.as_mut_ptr().add(kept), (self.len - kept) as u32) };
        }
    }
}

impl Queue {
    /// `earlier` counts the interface's queues that other devices serve.
    pub fn new(device: Arc<Started>, queue: u16, earlier: u32) -> Self {
        Self {
            origin: (device.ifindex, earlier + u32::from(queue)),
            device,
            queue,
            frames: Box::new([Frame::EMPTY; BURST]),
            lent: 0,
            registered: false,
            losses: [0; 3],
        }
    }
}

/// Makes the buffer describe the frame as the program left it.
///
/// # Safety
/// The frame must have been lent from this buffer.
#[inline]
unsafe fn update(mbuf: &mut Mbuf, frame: &Frame) {
    let len = frame.linear_len();
    if frame.data < mbuf.buf_addr {
        // SAFETY: the buffer is large enough for the headroom and the largest frame together.
        unsafe { mbuf.buf_addr.copy_from(frame.data, len) };
    }
    mbuf.data_off = (frame.data as usize).saturating_sub(mbuf.buf_addr as usize) as u16;
    (mbuf.data_len, mbuf.pkt_len) = (len as u16, len as u32);
}

impl Port for Queue {
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError> {
        if !self.registered {
            // Gives this thread a cache in the pool.
            sys::rte_thread_register();
            self.registered = true;
        }
        let (mut received, mut unusable, mut lent) = (Batch::new(), Batch::new(), 0);
        // SAFETY: only this thread uses the queue, and the batch has room for a burst.
        let mbufs = unsafe {
            let count =
                sys::uxdp_dpdk_receive(self.device.id, self.queue, received.as_mut_ptr(), BURST as u16);
            std::slice::from_raw_parts(received.as_mut_ptr(), count.into())
        };
        let (least_offset, extra) = (
            HEADROOM.saturating_sub(self.device.extra_headroom.into()),
            usize::from(self.device.extra_headroom),
        );
        for &address in mbufs {
            // SAFETY: the driver has handed the buffer over.
            let mbuf = unsafe { &*address };
            let (offset, len) = (usize::from(mbuf.data_off), usize::from(mbuf.data_len));
            // Less what the head may borrow from the private area, so that sliding back always fits.
            let room = usize::from(mbuf.buf_len).saturating_sub(offset.max(HEADROOM)).min(MAX_LINEAR);
            let is_direct = extra == 0 || mbuf.buf_addr as usize == address as usize + sys::MBUF_SIZE + extra;
            if !(MIN_FRAME..=room).contains(&len) || mbuf.nb_segs != 1 || offset < least_offset || !is_direct
            {
                counters
                    .add_drops(if len < MIN_FRAME { DropReason::TooShort } else { DropReason::TooLarge }, 1);
                unusable.push(address);
                continue;
            }
            let frame = &mut self.frames[lent];
            frame.describe(mbuf.buf_addr.wrapping_add(offset), len, room);
            frame.prefetch();
            frame.token = address as u64;
            lent += 1;
        }
        unusable.free_after(0);
        self.lent = lent;
        // SAFETY: each frame's headroom and room were checked to lie in its buffer.
        Ok(Some(unsafe { Burst::from_frames(&mut self.frames[..lent]) }))
    }

    fn complete(&mut self, tally: Tally, counters: &Counters) -> Result<(), PortError> {
        let (mut outgoing, mut done) = (Batch::new(), Batch::new());
        for frame in &self.frames[..std::mem::take(&mut self.lent)] {
            let mbuf = frame.token as *mut Mbuf;
            if frame.code == Action::Tx as u32 {
                // SAFETY: the token is the buffer that the frame was lent from.
                unsafe { update(&mut *mbuf, frame) };
                outgoing.push(mbuf);
            } else {
                done.push(mbuf);
            }
        }
        // SAFETY: only this thread uses the queue, and the driver takes over what it accepts.
        let sent = usize::from(unsafe {
            sys::uxdp_dpdk_send(self.device.id, self.queue, outgoing.as_mut_ptr(), outgoing.len as u16)
        });
        outgoing.free_after(sent);
        done.free_after(0);
        counters.add_sent(sent as u64);
        counters.add_drops(DropReason::TxRingFull, (outgoing.len - sent) as u64);
        counters.add_unsupported(tally);
        Ok(())
    }

    fn origin(&self) -> (u32, u32) {
        self.origin
    }

    fn tend(&mut self, counters: &Counters) -> Result<(), PortError> {
        // The counts are the whole device's.
        if self.queue == 0 {
            let mut totals = [0; 3];
            // SAFETY: the port is started.
            unsafe { sys::uxdp_dpdk_losses(self.device.id, &mut totals) };
            for ((reason, total), known) in [DropReason::RxRingFull, DropReason::NoBuffer, DropReason::Device]
                .into_iter()
                .zip(totals)
                .zip(&mut self.losses)
            {
                counters.add_drops(reason, total.saturating_sub(std::mem::replace(known, total)));
            }
        }
        Ok(())
    }
}
