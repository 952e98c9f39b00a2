//! Frames, as ports lend them and programs change them.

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
    /// The target, when the action is [`Action::Redirect`](crate::Action::Redirect).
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
        // SAFETY: the caller vouches that the new buffer has room for the metadata and the bytes carried.
        unsafe { meta.copy_from(self.meta, self.data as usize - self.meta as usize + carried) };
        (self.meta, self.data, self.lowest) = (meta, self.data.wrapping_offset(by), self.lowest.min(meta));
    }

    /// The bytes in the first buffer.
    #[inline]
    pub fn linear_len(&self) -> usize {
        self.end as usize - self.data as usize
    }
}

/// Why a frame cannot be given to a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Misfit {
    /// It is shorter than an Ethernet header.
    #[error("the frame is shorter than an Ethernet header")]
    TooShort,
    /// It has more than 3,520 bytes, or 73,152 with fragments.
    #[error("the frame is too large")]
    TooLarge,
    /// The burst already has 64 frames.
    #[error("the burst is full")]
    Full,
}

impl Misfit {
    #[doc(hidden)]
    pub fn check(len: usize, fragments: bool) -> Result<(), Self> {
        match len {
            ..MIN_FRAME => Err(Self::TooShort),
            _ if len > MAX_LINEAR + if fragments { MAX_FRAGMENTS * FRAGMENT_SIZE } else { 0 } => {
                Err(Self::TooLarge)
            }
            _ => Ok(()),
        }
    }
}
