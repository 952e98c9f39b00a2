//! Between DPDK's buffers and frames.

use uxdp_core::{BURST, Fragment, Fragments, Frame, Hints, MAX_FRAGMENTS};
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

    /// Forgets the first `count`, which another has taken over.
    pub fn skip(&mut self, count: usize) {
        self.mbufs.copy_within(count..self.len, 0);
        self.len -= count;
    }

    /// Frees them all, and returns their number.
    pub fn free(&mut self) -> u64 {
        if self.len > 0 {
            // SAFETY: these buffers were pushed, and are this queue's to free.
            unsafe { sys::rte_pktmbuf_free_bulk(self.as_mut_ptr(), self.len as u32) };
        }
        std::mem::take(&mut self.len) as u64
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

/// A buffer's `RTE_PTYPE_*` as an `enum xdp_rss_hash_type`.
fn hash_type(packet_type: u32) -> u32 {
    const IPV4: u32 = 1;
    const IPV6: u32 = 2;
    const L4: u32 = 8;
    const TCP: u32 = 16;
    const UDP: u32 = 32;
    let network = if packet_type & 0x10 != 0 {
        IPV4
    } else if packet_type & 0x40 != 0 {
        IPV6
    } else {
        0
    };
    match packet_type & 0xf00 {
        0x100 => network | L4 | TCP,
        0x200 => network | L4 | UDP,
        _ => network,
    }
}

/// What DPDK knows of a frame. Its timestamps are in each NIC's own units, so none is given.
///
/// # Safety
/// A DPDK port must have just lent the frame.
pub unsafe fn read_hints(frame: &Frame) -> Hints {
    const RSS_HASH: u64 = 1 << 1;
    const VLAN_STRIPPED: u64 = 1 << 6;
    // SAFETY: the token of such a frame is its buffer.
    let mbuf = unsafe { &*(frame.token as *const Mbuf) };
    let result = |flag| if mbuf.ol_flags & flag != 0 { 0 } else { -libc::ENODATA as i16 };
    Hints {
        hash: mbuf.rss_hash,
        hash_type: hash_type(mbuf.packet_type),
        vlan_protocol: 0x8100u16.to_be(),
        vlan_tci: mbuf.vlan_tci,
        results: [Hints::NONE.results[0], result(RSS_HASH), result(VLAN_STRIPPED)],
        ..Hints::NONE
    }
}
