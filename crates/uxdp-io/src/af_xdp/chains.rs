//! Frames that arrive in several descriptors.

use rustix::net::xdp::{XdpDesc, XdpDescOptions};
use uxdp_core::{BURST, Fragment, Fragments, MAX_FRAGMENTS};

use crate::kernel::CHUNK;
use crate::{Counters, DropReason};

pub const CONTINUES: XdpDescOptions = XdpDescOptions::XDP_PKT_CONTD;

/// The address of the buffer that an address in a UMEM lies in.
pub fn buffer_of(address: u64) -> u64 {
    address & !(CHUNK - 1)
}

/// Where a received descriptor's bytes are.
#[inline]
pub fn locate(memory: *mut u8, XdpDesc { addr, len, .. }: XdpDesc) -> Fragment {
    Fragment { data: memory.wrapping_add(addr as usize), len, room: (CHUNK - addr % CHUNK) as u32 }
}

pub struct Chains {
    /// One for each frame of a burst, if the program takes fragments and the link has any.
    pub lists: Vec<Fragments>,
    /// The descriptors of a frame whose last has not been read yet.
    partial: Vec<XdpDesc>,
    /// The buffers that go back to the kernel after the burst: of lent fragments, which the program may cut off, and of refused frames.
    pub held: Vec<u64>,
}

impl Chains {
    pub fn new(has_fragments: bool) -> Self {
        let lists = (0..if has_fragments { BURST } else { 0 }).map(|_| Fragments::EMPTY).collect();
        Self { lists, partial: Vec::new(), held: Vec::new() }
    }

    /// Whether the next descriptor starts a frame.
    #[inline]
    pub fn is_between_frames(&self) -> bool {
        self.partial.is_empty()
    }

    /// Whether a descriptor is not a whole frame.
    #[inline]
    pub fn wants(&self, descriptor: XdpDesc) -> bool {
        descriptor.options.contains(CONTINUES) || !self.is_between_frames()
    }

    /// Takes such a descriptor. After a frame's last it returns the first, and the list of the others for the frame with this `index`.
    #[cold]
    pub fn add(
        &mut self,
        descriptor: XdpDesc,
        index: usize,
        memory: *mut u8,
        counters: &Counters,
    ) -> Option<(XdpDesc, *mut Fragments)> {
        self.partial.push(descriptor);
        if descriptor.options.contains(CONTINUES) {
            return None;
        }
        let Some(list) = self.lists.get_mut(index).filter(|_| self.partial.len() <= 1 + MAX_FRAGMENTS) else {
            counters.add_drops(DropReason::TooLarge, 1);
            self.held.extend(self.partial.drain(..).map(|part| buffer_of(part.addr)));
            return None;
        };
        let first = self.partial.remove(0);
        self.held.extend(self.partial.iter().map(|part| buffer_of(part.addr)));
        list.count = self.partial.len();
        list.list
            .iter_mut()
            .zip(self.partial.drain(..))
            .for_each(|(slot, part)| *slot = locate(memory, part));
        Some((first, list))
    }
}
