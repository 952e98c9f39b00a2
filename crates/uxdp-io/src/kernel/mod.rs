//! The kernel's side of a live port: its interface, the programs that steer it, and the way back.

mod buffers;
mod checksum;
mod driver;
mod ethtool;
mod forecast;
mod gro;
pub(crate) mod hints;
mod hook;
mod host;
mod interface;
mod losses;
mod metadata;
mod monitor;
mod netlink;
mod overruns;
mod proxy;
mod select;
mod steering;
mod survey;
mod takeover;
mod tap;
mod tc;
mod writes;

use std::io;

pub(crate) use buffers::{Buffers, CHUNK};
pub(crate) use checksum::finish_checksums;
pub use forecast::{Forecast, Occupant, Stripping};
pub use interface::{Attached, Interface, Queues};
pub(crate) use losses::SocketLosses;
#[cfg(feature = "dpdk")]
pub(crate) use losses::take_packet_drops;
pub use netlink::Netlink;
pub(crate) use proxy::PROXY_QUEUE;
pub use proxy::{PROXY_FRAME, disguise_for_proxy};
pub use select::select;
pub use survey::has_multi_buffer;
pub use takeover::Route;
pub(crate) use takeover::{Member, Takeover};
pub(crate) use tap::{Tap, passed};
use uxdp_core::LoadError;
use uxdp_core::insn::Operand;

/// The kernel's name for the MIT licence, under which uxdp's own programs come with the rest of it.
pub(crate) const LICENSE: &str = "Dual MIT/GPL";

fn network_order(word: u16) -> Operand {
    Operand::Imm(word.to_be().into())
}

pub(crate) fn load_error(error: LoadError) -> io::Error {
    match error {
        LoadError::Privileges => io::Error::from_raw_os_error(libc::EPERM),
        other => io::Error::other(other),
    }
}
