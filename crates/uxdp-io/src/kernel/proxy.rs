//! A proxy device: a TAP through which the kernel sends an interface's frames to uxdp.
//!
//! Behind generic XDP a frame may be a whole burst that GRO or a local sender has merged, with its
//! checksum unfinished and its VLAN tag beside it. AF_XDP delivers only the bytes. But on the way out
//! through a device the kernel cuts such a frame up, finishes it and writes the tag, as for a wire.

use std::io;

use super::tc::{self, Direction};
use super::{Interface, Netlink, Tap};
use crate::link::FRAMING;

/// The largest that a TAP device takes. Generic XDP redirects no frame beyond the target's MTU.
const MTU: u32 = 65_521;
/// The largest merged frame that can be redirected to a proxy device.
pub const PROXY_FRAME: u32 = MTU + FRAMING;
/// How many frames may wait to be read.
pub const PROXY_QUEUE: u32 = 16_384;

/// Who takes the frames from a proxy device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// A port that reads the TAP's descriptor.
    Descriptor,
    /// DPDK's packet socket, which also sends through the device.
    PacketSocket,
}

/// Its devices go with the process.
pub struct Proxy {
    pub tap: Tap,
    pub reader: Reader,
    /// The device that an XDP program must redirect to. A redirect hands frames straight to a
    /// driver, so this is a macvlan, whose driver sends them out through the TAP in the ordinary way.
    pub entry: Option<u32>,
}

impl Proxy {
    pub fn new(
        netlink: &Netlink,
        interface: &Interface,
        reader: Reader,
        has_entry: bool,
    ) -> io::Result<Self> {
        let tap = Tap::open(&format!("uxdpd{}", interface.index))?;
        let (index, is_read) = (tap.interface.index, reader == Reader::Descriptor);
        netlink
            .set(index, |link| _ = link.push_mtu(MTU).push_txqlen(if is_read { PROXY_QUEUE } else { 1 }))?;
        netlink.remove_qdisc(index)?;
        netlink.set_filter(index, Direction::Egress, tc::envelope((!is_read).then_some(interface.index)))?;
        netlink.raise_quietly(index)?;
        let add_entry = || {
            let name = format!("uxdpm{}", interface.index);
            netlink.add_macvlan(&name, index)?;
            let entry = netlink.find(&name).map_err(io::Error::other)?.index;
            netlink.raise_quietly(entry)?;
            io::Result::Ok(entry)
        };
        Ok(Self { entry: has_entry.then(add_entry).transpose()?, tap, reader })
    }
}
