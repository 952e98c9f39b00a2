//! Receive hints: what a driver tells of a frame through the `bpf_xdp_metadata_rx_*` kfuncs.

use bytemuck::{Pod, Zeroable};

use crate::insn::Op;
use crate::{Burst, Frame, Relocated};

/// The kfuncs' answers for one frame.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Hints {
    /// In two halves, because frames' prefixes are only aligned to 4 bytes.
    pub timestamp: [u32; 2],
    pub hash: u32,
    /// An `enum xdp_rss_hash_type`.
    pub hash_type: u32,
    /// In network order.
    pub vlan_protocol: u16,
    pub vlan_tci: u16,
    /// What each of [`Self::KFUNCS`] returns: zero, or a negative error number.
    pub results: [i16; 3],
    pub padding: u16,
}

impl Hints {
    /// The names of the kfuncs.
    pub const KFUNCS: [&str; 3] =
        ["bpf_xdp_metadata_rx_timestamp", "bpf_xdp_metadata_rx_hash", "bpf_xdp_metadata_rx_vlan_tag"];
    /// Those of a driver that has none of the kfuncs.
    pub const NONE: Self = Self {
        timestamp: [0; 2],
        hash: 0,
        hash_type: 0,
        vlan_protocol: 0,
        vlan_tci: 0,
        results: [-libc::EOPNOTSUPP as i16; 3],
        padding: 0,
    };
}

/// Reads the hints of a frame that its port has just lent. It is unsafe on any other frame.
pub type HintReader = unsafe fn(&Frame) -> Hints;

/// The hints of the burst that is running, by the addresses of its frames. A copy of a frame has none.
#[derive(Default)]
pub struct BurstHints {
    first: usize,
    all: Vec<Hints>,
}

impl BurstHints {
    /// Takes the hints of a new burst.
    ///
    /// # Safety
    /// `read` must be that of the port which has just lent the burst.
    #[inline]
    pub unsafe fn fill(&mut self, burst: &mut Burst, read: Option<HintReader>) {
        self.all.clear();
        if let Some(read) = read {
            // SAFETY: the frames are only read, by the reader that the caller vouches for.
            unsafe {
                self.first = burst.frames_mut().as_ptr().addr();
                self.all.extend(burst.frames_mut().iter().map(|frame| read(frame)));
            }
        }
    }

    /// Those of one frame.
    pub fn of(&self, frame: *const Frame) -> Hints {
        self.all
            .get(frame.addr().wrapping_sub(self.first) / size_of::<Frame>())
            .copied()
            .unwrap_or(Hints::NONE)
    }
}

impl Relocated {
    fn hint_calls(&self) -> impl Iterator<Item = usize> {
        let asks =
            |op: &Op| matches!(op, Op::Kfunc { index } if Hints::KFUNCS.contains(&&*self.kfuncs[*index]));
        self.ops().into_iter().enumerate().filter(move |(_, op)| asks(op)).map(|(pc, _)| pc)
    }

    /// Whether it calls any of the kfuncs for receive hints.
    pub fn asks_for_hints(&self) -> bool {
        self.hint_calls().next().is_some()
    }

    /// The program as it runs on a device that has no hints. The kernel takes calls that ask for any only from a
    /// program that is bound to a device.
    pub fn unbound(mut self) -> Self {
        Vec::from_iter(self.hint_calls()).into_iter().for_each(|pc| self.replace_call(pc, -libc::EOPNOTSUPP));
        self
    }
}
