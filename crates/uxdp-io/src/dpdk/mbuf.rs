//! Between DPDK's buffers and frames.

use uxdp_core::{BURST, Fragment, Fragments, Frame, MAX_FRAGMENTS};
use uxdp_dpdk_sys::{self as sys, Mbuf};

use crate::vlan::{Tag, Tags};

/// Buffers on their way to the device or back to the pool.
pub struct Batch {
    mbufs: [std::mem::MaybeUninit<*mut Mbuf>; BURST],
    pub len: usize,
}

impl Batch {
    pub fn new() -> Self {
        Self { mbufs: [const { std::mem::MaybeUninit::uninit() }; BURST], len: 0 }
    }

    pub fn push(&mut self, mbuf: *mut Mbuf) {
        self.mbufs[self.len].write(mbuf);
        self.len += 1;
    }

    pub fn as_mut_ptr(&mut self) -> *mut *mut Mbuf {
        self.mbufs.as_mut_ptr().cast()
    }

    /// Frees all but the first `kept`.
    pub fn free_after(&mut self, kept: usize) {
        if kept < self.len {
            // SAFETY: these buffers were pushed, and are this queue's to free.
            unsafe { sys::rte_pktmbuf_free_bulk(self.as_mut_ptr().add(kept), (self.len - kept) as u32) };
        }
    }
}

/// Makes the buffer describe the frame as the program left it.
///
/// # Safety
/// The frame must have been lent from this buffer.
#[inline]
pub unsafe fn update(mbuf: &mut Mbuf, frame: &Frame) {
    let len = frame.linear_len();
    if frame.data < mbuf.buf_addr {
        // SAFETY: the buffer is large enough for the headroom and the largest frame together.
        unsafe { mbuf.buf_addr.copy_from(frame.data, len) };
    }
    mbuf.data_off = (frame.data as usize).saturating_sub(mbuf.buf_addr as usize) as u16;
    (mbuf.data_len, mbuf.pkt_len) = (len as u16, len as u32);
}

/// Gives a frame the rest of a chain, or of one large buffer, as fragments. Tells if they fit the list.
#[cold]
pub fn split(mbuf: &Mbuf, frame: &mut Frame, list: &mut Fragments) -> bool {
    list.count = usize::from(mbuf.nb_segs).saturating_sub(1);
    match list.count {
        0 if frame.end > frame.ceiling => {
            let (len, end) = (
                (frame.end as usize - frame.ceiling as usize) as u32,
                mbuf.buf_addr as usize + usize::from(mbuf.buf_len),
            );
            (list.count, list.list[0]) =
                (1, Fragment { data: frame.ceiling, len, room: (end - frame.ceiling as usize) as u32 });
            frame.end = frame.ceiling;
        }
        // SAFETY: the list has room for the segments, in the layout that the shim writes.
        1..=MAX_FRAGMENTS => unsafe { sys::uxdp_dpdk_fragments(mbuf, list.list.as_mut_ptr().cast()) },
        _ => return false,
    }
    (frame.fragments, frame.ceiling) = (list, frame.ceiling.max(frame.end));
    true
}

/// Takes a new frame's stripped VLAN tag out of it.
///
/// # Safety
/// The buffer must be the caller's.
pub unsafe fn strip(mbuf: &mut Mbuf, tags: Tags) -> Tag {
    // SAFETY: a buffer holds the bytes that it says.
    let bytes = unsafe {
        std::slice::from_raw_parts_mut(mbuf.buf_addr.add(mbuf.data_off.into()), mbuf.data_len.into())
    };
    let (removed, tag) = tags.strip(bytes);
    mbuf.data_off += removed as u16;
    mbuf.data_len -= removed as u16;
    mbuf.pkt_len -= removed as u32;
    tag
}

/// Whether the frame's own buffer can carry it as it is now.
#[inline]
pub fn is_whole(mbuf: &Mbuf, frame: &Frame) -> bool {
    mbuf.nb_segs == 1 && frame.fragments.is_null()
}
