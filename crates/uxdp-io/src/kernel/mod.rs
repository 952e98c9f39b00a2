//! The kernel's side of a live port: its interface, the programs that steer it, and the way back.

mod checksum;
mod interface;
mod losses;
mod programs;
mod takeover;
mod tap;
mod watch;

pub(crate) use checksum::finish_checksums;
pub use interface::{Interface, Netlink};
pub(crate) use losses::SocketLosses;
pub(crate) use programs::DISGUISE;
pub(crate) use takeover::{Policy, Takeover};
pub(crate) use tap::Tap;
