//! A proxy device: a TAP through which the kernel sends an interface's frames to uxdp.
//!
//! Behind generic XDP a frame may be a whole burst that GRO or a local sender has merged, with its
//! checksum unfinished and its VLAN tag beside it. AF_XDP delivers only the bytes. But on the way out
//! through a device the kernel cuts such a frame up, finishes it and writes the tag, as for a wire.

use std::io;

use uxdp_core::asm::{Assembler, memory};
use uxdp_core::insn::Alu;
use uxdp_core::insn::Condition::{Equal, Greater};
use uxdp_core::insn::Operand::{Imm, Reg};

use super::tc::{self, Direction};
use super::{Interface, Netlink, Tap, network_order};
use crate::link::FRAMING;

/// The largest that a TAP device takes. Generic XDP redirects no frame beyond the target's MTU.
const MTU: u32 = 65_521;
/// The largest merged frame that can be redirected to a proxy device.
pub const PROXY_FRAME: u32 = MTU + FRAMING;
/// How many frames may wait to be read.
pub const PROXY_QUEUE: u32 = 16_384;

/// Where a frame's IP header has the byte that a TCP header has its length in.
const MISTAKEN_LENGTH: i16 = 14 + 12;

/// Has an XDP program, whose context is in r6, make its frame fit to be redirected to a proxy. It changes r0 to r4.
///
/// A frame from a tunnel has no transport header marked, so recent kernels take its IP header for TCP's, and drop a
/// merged frame if that seems shorter than 20 bytes. So the byte that they read trades places with the IP version,
/// raised from 4 or 6 to 5 or 7. The proxy's classifier undoes that, after the check.
pub fn disguise_for_proxy(code: &mut Assembler) {
    trade_bytes(code.load(1, memory(6, 0, 4)).load(2, memory(6, 4, 4)), [0x10, 0]);
}

/// Undoes [`disguise_for_proxy`], in a classifier whose context is in r6.
fn undo_disguise(code: &mut Assembler) {
    const DATA: i16 = 76;
    trade_bytes(code.load(1, memory(6, DATA, 4)).load(2, memory(6, DATA + 4, 4)), [0, -0x10]);
}

/// For the frame from r1 to r2. `added` goes to the byte that leaves the version's place, and to the one that comes there.
fn trade_bytes(code: &mut Assembler, added: [i32; 2]) {
    let [found, done] = [(); 2].map(|()| code.label());
    code.address(0, 1, i32::from(MISTAKEN_LENGTH) + 1).branch(0, Greater, Reg(2), done).copy(2, 1);
    for _ in 0..2 {
        let tagged = code.label();
        code.load(0, memory(2, 12, 2));
        code.branch(0, Equal, network_order(0x8100), tagged).branch(0, Equal, network_order(0x88a8), tagged);
        code.jump(found).place(tagged).alu(Alu::Add, 2, Imm(4));
    }
    let places = [memory(2, 14, 1), memory(1, MISTAKEN_LENGTH, 1)];
    code.place(found).load(3, places[0]).alu(Alu::Add, 3, Imm(added[0])).load(4, places[1]).alu(
        Alu::Add,
        4,
        Imm(added[1]),
    );
    code.store(places[1], Reg(3)).store(places[0], Reg(4)).place(done);
}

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
        netlink.set_filter(
            index,
            Direction::Egress,
            tc::envelope((!is_read).then_some(interface.index), has_entry.then_some(undo_disguise)),
        )?;
        netlink.raise_quietly(index)?;
        let add_entry = || {
            let name = format!("uxdpm{}", interface.index);
            netlink.add_link(&name, c"macvlan", Some(index))?;
            let entry = netlink.find(&name).map_err(io::Error::other)?.index;
            netlink.raise_quietly(entry)?;
            io::Result::Ok(entry)
        };
        Ok(Self { entry: has_entry.then(add_entry).transpose()?, tap, reader })
    }
}
