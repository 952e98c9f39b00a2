//! Frames, as ports lend them and programs change them.

use std::fmt;

use crate::Misfit;

/// The most frames in a burst.
pub const BURST: usize = 64;
/// How far a program can move a frame's head back: the kernel's 256 bytes, less its own record.
pub const HEADROOM: usize = 216;
/// How large a frame can be or grow without fragments: what fits a page in the kernel.
pub const MAX_LINEAR: usize = 3520;
/// The smallest frame: an Ethernet header.
pub const MIN_FRAME: usize = 14;
/// The most fragments after a frame's first buffer.
pub const MAX_FRAGMENTS: usize = 17;
/// The room in a fragment of a capture's frame.
pub const FRAGMENT_SIZE: usize = 4096;

/// A program's verdict: `enum xdp_action`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Action {
    /// Drop, as an error. Any return value that is no action counts as this.
    #[doc(alias = "XDP_ABORTED")]
    Aborted,
    /// Drop.
    #[doc(alias = "XDP_DROP")]
    Drop,
    /// Hand to the host's network stack.
    #[doc(alias = "XDP_PASS")]
    Pass,
    /// Send back through the port that received it.
    #[doc(alias = "XDP_TX")]
    Tx,
    /// Send to the target of the last redirect helper.
    #[doc(alias = "XDP_REDIRECT")]
    Redirect,
}

impl Action {
    /// Every action, in the order of its return value.
    pub const ALL: &[Self] = &[Self::Aborted, Self::Drop, Self::Pass, Self::Tx, Self::Redirect];

    /// The action for a program's return value.
    #[inline]
    pub fn from_code(code: u32) -> Self {
        Self::ALL.get(code as usize).copied().unwrap_or(Self::Aborted)
    }

    /// The name in lower case, such as `tx`.
    pub fn name(self) -> &'static str {
        ["aborted", "drop", "pass", "tx", "redirect"][self as usize]
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How many frames of a burst had each return value: one byte for each action, then one for all
/// other values. Compiled code adds it up as it goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Tally(u64);

impl Tally {
    #[doc(hidden)]
    pub const INVALID: u32 = 5;

    #[doc(hidden)]
    pub fn add(&mut self, code: u32) {
        self.0 += 1 << (8 * code.min(Self::INVALID));
    }

    #[doc(hidden)]
    #[inline]
    pub fn merge(&mut self, other: Self) {
        self.0 += other.0;
    }

    /// How many frames had this action.
    #[inline]
    pub fn count(self, action: Action) -> usize {
        let counts = self.0.to_le_bytes();
        usize::from(
            counts[action as usize]
                + if action == Action::Aborted { counts[Self::INVALID as usize] } else { 0 },
        )
    }
}

/// One buffer after a frame's first.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Fragment {
    pub data: *mut u8,
    pub len: u32,
    /// The greatest `len` that the buffer allows.
    pub room: u32,
}

/// The rest of a multi-buffer frame.
#[allow(missing_docs)]
pub struct Fragments {
    pub count: usize,
    pub list: [Fragment; MAX_FRAGMENTS],
}

impl Fragments {
    /// A list of none.
    pub const EMPTY: Self =
        Self { count: 0, list: [Fragment { data: std::ptr::null_mut(), len: 0, room: 0 }; MAX_FRAGMENTS] };
}

// SAFETY: a list is part of its frame.
unsafe impl Send for Fragments {}

/// Where a redirect helper last pointed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Redirect {
    /// The address of the map, [`Self::DEVICE`], or zero for no target.
    pub map: u64,
    /// The key in the map, or the device's index.
    pub key: u32,
    /// The helper's broadcast flags.
    pub flags: u32,
}

impl Redirect {
    /// In place of a map: the key is an interface index.
    pub const DEVICE: u64 = 1;
    /// `BPF_F_BROADCAST`.
    pub const BROADCAST: u32 = 1 << 3;
    /// `BPF_F_EXCLUDE_INGRESS`.
    pub const EXCLUDE_INGRESS: u32 = 1 << 4;
}

/// A frame's descriptor. Its address is also the program's `struct xdp_md *`.
///
/// `floor <= lowest <= meta <= data <= end <= ceiling` always holds.
#[derive(Clone)]
#[repr(C)]
pub struct Frame {
    /// The first byte.
    pub data: *mut u8,
    /// Just past the last byte of the first buffer.
    pub end: *mut u8,
    /// The start of the metadata, which ends at `data`.
    pub meta: *mut u8,
    /// The lowest that `meta` has been, so that a port can wipe what the program could write.
    pub lowest: *mut u8,
    /// The limit of `meta`.
    pub floor: *mut u8,
    /// The limit of `end`.
    pub ceiling: *mut u8,
    /// The other buffers, or null.
    pub fragments: *mut Fragments,
    /// The program's return value.
    pub code: u32,
    /// The interface that it came in through. It is set only for applications.
    pub ifindex: u32,
    /// The port's name for the buffer. Whoever holds it may keep or send the buffer without a copy.
    pub token: u64,
    /// The target, when the action is [`Action::Redirect`].
    pub redirect: Redirect,
}

// SAFETY: a frame is the only way to its bytes, like a `Box`.
unsafe impl Send for Frame {}

impl Frame {
    /// A descriptor of nothing.
    pub const EMPTY: Self = {
        let null = std::ptr::null_mut();
        let redirect = Redirect { map: 0, key: 0, flags: 0 };
        Self {
            data: null,
            end: null,
            meta: null,
            lowest: null,
            floor: null,
            ceiling: null,
            fragments: null.cast(),
            code: 0,
            ifindex: 0,
            token: 0,
            redirect,
        }
    };

    /// Describes `len` bytes at `data`, with [`HEADROOM`] before them and `room` from `data` on.
    #[inline]
    pub fn describe(&mut self, data: *mut u8, len: usize, room: usize) {
        (self.data, self.meta, self.lowest, self.end) = (data, data, data, data.wrapping_add(len));
        (self.floor, self.ceiling) = (data.wrapping_sub(HEADROOM), data.wrapping_add(room));
        (self.fragments, self.redirect.map) = (std::ptr::null_mut(), 0);
    }

    /// Starts fetching the headers.
    #[inline]
    pub fn prefetch(&self) {
        uxdp_maps::prefetch(self.data);
    }

    /// Moves the metadata and the first `carried` bytes of the frame, and with them its start.
    ///
    /// # Safety
    /// The frame must be valid, and what moves must stay between its floor and its end.
    pub unsafe fn move_head(&mut self, by: isize, carried: usize) {
        let meta = self.meta.wrapping_offset(by);
        // SAFETY: the caller's promise.
        unsafe { meta.copy_from(self.meta, self.data as usize - self.meta as usize + carried) };
        (self.meta, self.data, self.lowest) = (meta, self.data.wrapping_offset(by), self.lowest.min(meta));
    }

    /// The bytes in the first buffer.
    #[inline]
    pub fn linear_len(&self) -> usize {
        self.end as usize - self.data as usize
    }
}

/// Up to 64 packets, lent by a port or a [`BurstBuffer`](crate::BurstBuffer).
#[repr(transparent)]
pub struct Burst([Frame]);

impl fmt::Debug for Burst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Burst").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Packet<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packet")
            .field("size", &self.size())
            .field("action", &self.action())
            .finish_non_exhaustive()
    }
}

impl Burst {
    /// The most packets in a burst.
    pub const CAPACITY: usize = BURST;

    #[doc(hidden)]
    #[inline]
    pub fn forget_redirects(&mut self) {
        self.0.iter_mut().for_each(|frame| frame.redirect.map = 0);
    }

    /// The packets after the first `count`.
    #[doc(hidden)]
    pub fn after(&mut self, count: usize) -> &mut Self {
        // SAFETY: they are some of this burst's frames.
        unsafe { Self::from_frames(&mut self.0[count..]) }
    }

    /// # Safety
    /// There may be at most [`BURST`] frames. Each must describe memory that is valid, and that
    /// nothing else uses, for as long as the borrow lasts.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn from_frames(frames: &mut [Frame]) -> &mut Self {
        // SAFETY: the type is transparent.
        unsafe { &mut *(std::ptr::from_mut(frames) as *mut Self) }
    }

    /// # Safety
    /// The frames must be left valid, and stay in this burst.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn frames_mut(&mut self) -> &mut [Frame] {
        &mut self.0
    }

    /// The number of packets.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no packets.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The packets, in order of arrival.
    #[inline]
    pub fn packets(&mut self) -> impl ExactSizeIterator<Item = Packet<'_>> {
        self.0.iter_mut().map(Packet)
    }
}

/// One packet of a [`Burst`].
pub struct Packet<'a>(&'a mut Frame);

impl<'a> Packet<'a> {
    /// # Safety
    /// As for [`Burst::from_frames`].
    #[doc(hidden)]
    #[inline]
    pub unsafe fn from_frame(frame: &'a mut Frame) -> Self {
        Self(frame)
    }

    /// # Safety
    /// As for [`Burst::frames_mut`].
    #[doc(hidden)]
    #[inline]
    pub unsafe fn frame_mut(&mut self) -> &mut Frame {
        self.0
    }

    /// The bytes in all of its buffers.
    #[inline]
    pub fn size(&self) -> usize {
        self.buffers().map(<[u8]>::len).sum()
    }

    /// The bytes, from the Ethernet header on. Of a multi-buffer frame, the first buffer's.
    #[inline]
    pub fn data(&self) -> &[u8] {
        // SAFETY: the burst vouches for its frames.
        unsafe { std::slice::from_raw_parts(self.0.data, self.0.linear_len()) }
    }

    /// [`Self::data`], to change.
    pub fn data_mut(&mut self) -> &mut [u8] {
        // SAFETY: the burst vouches for its frames, and this is the only borrow.
        unsafe { std::slice::from_raw_parts_mut(self.0.data, self.0.linear_len()) }
    }

    /// What the program put before the frame with `bpf_xdp_adjust_meta`.
    pub fn metadata(&self) -> &[u8] {
        // SAFETY: the metadata lies in the frame's buffer.
        unsafe { std::slice::from_raw_parts(self.0.meta, self.0.data as usize - self.0.meta as usize) }
    }

    /// The bytes of every buffer, in order.
    #[inline]
    pub fn buffers(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the burst vouches for the list.
        let rest = unsafe { self.0.fragments.as_ref() }.map_or(&[][..], |rest| &rest.list[..rest.count]);
        // SAFETY: and for each fragment in it.
        std::iter::once(self.data()).chain(
            rest.iter().map(|part| unsafe { std::slice::from_raw_parts(part.data, part.len as usize) }),
        )
    }

    /// A copy of the whole frame.
    pub fn to_vec(&self) -> Vec<u8> {
        self.buffers().collect::<Vec<_>>().concat()
    }

    /// What the program returned.
    pub fn code(&self) -> u32 {
        self.0.code
    }

    /// What is to become of the packet.
    #[inline]
    pub fn action(&self) -> Action {
        Action::from_code(self.0.code)
    }

    /// Overrules the program. To redirect, use [`Self::forward`], which names the target.
    #[inline]
    pub fn set_action(&mut self, action: Action) {
        self.0.code = action as u32;
    }

    /// The index of the interface that a packet came in through. It has a meaning only in an application's handler.
    pub fn interface(&self) -> u32 {
        self.0.ifindex
    }

    /// Has an application's packet leave through the interface with this index.
    #[doc(alias = "bpf_redirect")]
    pub fn forward(&mut self, interface: u32) {
        self.0.redirect = Redirect { map: Redirect::DEVICE, key: interface, flags: 0 };
        self.set_action(Action::Redirect);
    }

    /// Removes `by` bytes from the front, or adds that many zeros if it is negative. There is room for 216.
    #[doc(alias = "bpf_xdp_adjust_head")]
    pub fn adjust_head(&mut self, by: isize) -> Result<(), Misfit> {
        if by < self.0.floor as isize - self.0.meta as isize {
            return Err(Misfit::TooLarge);
        } else if by > self.0.linear_len() as isize - MIN_FRAME as isize {
            return Err(Misfit::TooShort);
        }
        // SAFETY: the burst vouches for the frame, and both limits were checked.
        unsafe { self.0.move_head(by, 0) };
        self.data_mut()[..by.min(0).unsigned_abs()].fill(0);
        Ok(())
    }

    /// Makes the packet one buffer of `len` bytes, by cutting its end off or adding zeros. A multi-buffer
    /// packet can only be cut to within its first buffer.
    #[doc(alias = "bpf_xdp_adjust_tail")]
    pub fn resize(&mut self, len: usize) -> Result<(), Misfit> {
        let (old, room) = (self.0.linear_len(), self.0.ceiling as usize - self.0.data as usize);
        if len < MIN_FRAME {
            return Err(Misfit::TooShort);
        } else if len > if self.0.fragments.is_null() { room } else { old } {
            return Err(Misfit::TooLarge);
        }
        (self.0.end, self.0.fragments) = (self.0.data.wrapping_add(len), std::ptr::null_mut());
        self.data_mut()[old.min(len)..].fill(0);
        Ok(())
    }
}
