//! The safe views of frames that applications and ports get.

use std::fmt;

use crate::{Action, BURST, Frame, MIN_FRAME, Misfit, Redirect};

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

    /// The first `count` packets.
    #[doc(hidden)]
    pub fn first(&mut self, count: usize) -> &mut Self {
        // SAFETY: they are some of this burst's frames.
        unsafe { Self::from_frames(&mut self.0[..count]) }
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
        if self.0.fragments.is_null() { self.0.linear_len() } else { self.buffers().map(<[u8]>::len).sum() }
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

    /// Makes these the packet's bytes. A change of length moves its end, or else its start.
    #[doc(hidden)]
    pub fn overwrite(&mut self, mut bytes: &[u8]) -> Result<(), Misfit> {
        let shrinks_by = self.size() as isize - bytes.len() as isize;
        self.resize(bytes.len()).or_else(|_| self.adjust_head(shrinks_by))?;
        // SAFETY: the burst vouches for the list.
        let rest = unsafe { self.0.fragments.as_ref() }.map_or(&[][..], |rest| &rest.list[..rest.count]);
        let rest = rest.iter().map(|part| (part.data, part.len as usize));
        for (start, len) in [(self.0.data, self.0.linear_len())].into_iter().chain(rest) {
            let part = bytes.split_off(..len).ok_or(Misfit::TooLarge)?;
            // SAFETY: the buffer has this many bytes, and this is the only borrow of them.
            unsafe { start.copy_from_nonoverlapping(part.as_ptr(), len) };
        }
        Ok(())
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
    ///
    /// # Errors
    /// If there is no room, or less than an Ethernet header would be left.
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
    ///
    /// # Errors
    /// If the buffer has no room, or `len` is less than an Ethernet header.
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
