//! A link that holds a program on an XDP hook, whoever has made it.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use super::sys;

/// A descriptor of a link, which keeps the link alive.
pub struct XdpLink(pub OwnedFd);

impl XdpLink {
    /// The link that holds the program with this id on an interface, if there is one. It needs `CAP_SYS_ADMIN`.
    pub fn find(program: u32, ifindex: u32) -> Option<Self> {
        let mut links =
            sys::ids(sys::LINK_GET_NEXT_ID).flat_map(|id| sys::open_by_id(sys::LINK_GET_FD_BY_ID, id));
        // `struct bpf_link_info` has the type, the link's id, the program's, padding, and then the interface.
        links
            .find(|link| {
                sys::info::<[u32; 5]>(link)
                    .is_ok_and(|[_, _, own, _, index]| (own, index) == (program, ifindex))
            })
            .map(Self)
    }

    /// Has it hold `new` in place of `old` with no gap, or without `new` takes it off its hook.
    pub fn swap(&self, old: BorrowedFd<'_>, new: Option<BorrowedFd<'_>>) -> io::Result<()> {
        const REPLACE: i32 = 1 << 2;
        let link = self.0.as_raw_fd();
        // SAFETY: each attribute holds only descriptors and flags.
        unsafe {
            match new {
                Some(new) => {
                    sys::bpf(sys::LINK_UPDATE, &mut [link, new.as_raw_fd(), REPLACE, old.as_raw_fd()])
                }
                None => sys::bpf(sys::LINK_DETACH, &mut { link }),
            }
        }
        .map(drop)
    }
}
