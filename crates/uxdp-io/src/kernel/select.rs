//! The part of a steering program that picks out the traffic of a [`Steer`].
//!
//! It first copies the fields that items are about to the stack, so that the verifier walks the list only once.

use ipnet::IpNet;
use uxdp_core::asm::{Assembler, Label, memory};
use uxdp_core::insn::Alu;
use uxdp_core::insn::Condition::{Equal, Greater, Less, LessOrEqual, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::helper::GET_BUFF_LEN;

use super::network_order;
use crate::Steer;
use crate::steer::{End, Item};

const ARP: u16 = 0x0806;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
/// The fields' places on the stack. One that a frame lacks is [`ABSENT`]. The two ends' addresses take 16 bytes each.
const ETHER_TYPE: i16 = -4;
const PROTOCOL: i16 = -8;
const PORTS: i16 = -16;
const ADDRESSES: i16 = -48;
const ABSENT: i32 = -1;

/// Copies a frame's fields to the stack, and jumps to `short` if its first buffer ends within its headers.
fn parse(code: &mut Assembler, short: Label) {
    const AT: usize = 2;
    const END: usize = 3;
    const WORD: usize = 4;
    const FRAGMENT: usize = 7;
    let [ipv6, transport, done] = [(); 3].map(|()| code.label());
    let need =
        |code: &mut Assembler, bytes| _ = code.address(0, AT, bytes).branch(0, Greater, Reg(END), short);
    let copy = |code: &mut Assembler, from, bytes, to| {
        _ = code.load(0, memory(AT, from, bytes)).store(memory(10, to, 4), Reg(0))
    };

    (ADDRESSES..0).step_by(4).for_each(|at| _ = code.store(memory(10, at, 4), Imm(ABSENT)));
    code.load(AT, memory(6, 0, 4)).load(END, memory(6, 4, 4));
    need(code, 14);
    code.load(WORD, memory(AT, 12, 2)).address(AT, AT, 14);
    for _ in 0..2 {
        let [tagged, untagged] = [(); 2].map(|()| code.label());
        code.branch(WORD, Equal, network_order(0x8100), tagged);
        code.branch(WORD, NotEqual, network_order(0x88a8), untagged).place(tagged);
        need(code, 4);
        code.load(WORD, memory(AT, 2, 2)).address(AT, AT, 4).place(untagged);
    }
    code.store(memory(10, ETHER_TYPE, 4), Reg(WORD));
    code.branch(WORD, Equal, network_order(IPV6), ipv6).branch(WORD, NotEqual, network_order(IPV4), done);
    need(code, 20);
    for (from, bytes, to) in [(9, 1, PROTOCOL), (12, 4, ADDRESSES), (16, 4, ADDRESSES + 16)] {
        copy(code, from, bytes, to);
    }
    code.load(FRAGMENT, memory(AT, 6, 2)).alu(Alu::And, FRAGMENT, network_order(0x1fff));
    code.branch(FRAGMENT, NotEqual, Imm(0), done);
    code.load(WORD, memory(AT, 0, 1)).alu(Alu::And, WORD, Imm(15)).alu(Alu::ShiftLeft, WORD, Imm(2));
    code.alu(Alu::Add, AT, Reg(WORD)).jump(transport).place(ipv6);
    need(code, 40);
    copy(code, 6, 1, PROTOCOL);
    (0..32).step_by(4).for_each(|at| copy(code, 8 + at, 4, ADDRESSES + at));
    code.address(AT, AT, 40).place(transport);
    need(code, 4);
    for end in [0, 1] {
        code.load(0, memory(AT, 2 * end, 1))
            .alu(Alu::ShiftLeft, 0, Imm(8))
            .load(WORD, memory(AT, 2 * end + 1, 1));
        code.alu(Alu::Or, 0, Reg(WORD)).store(memory(10, PORTS + 4 * end, 4), Reg(0));
    }
    code.place(done);
}

/// Jumps to `found` if the fields on the stack match.
fn test(code: &mut Assembler, item: &Item, found: Label) {
    let next = code.label();
    let require = |code: &mut Assembler, field, mask: u32, wanted: u32| {
        code.load(0, memory(10, field, 4)).alu_sized(Alu::And, false, 0, Imm(mask as i32));
        code.branch_sized(0, NotEqual, false, Imm(wanted as i32), next);
    };
    let place = |end: &End, size: i16| if *end == End::Source { 0 } else { size };
    match item {
        Item::Arp => require(code, ETHER_TYPE, u32::MAX, ARP.to_be().into()),
        Item::Protocol(protocol) => require(code, PROTOCOL, u32::MAX, (*protocol).into()),
        Item::Ports(end, protocol, ports) => {
            require(code, PROTOCOL, u32::MAX, (*protocol).into());
            code.load(0, memory(10, PORTS + place(end, 4), 4)).branch(
                0,
                Less,
                Imm((*ports.start()).into()),
                next,
            );
            code.branch(0, LessOrEqual, Imm((*ports.end()).into()), found).place(next);
            return;
        }
        Item::Prefix(end, prefix) => {
            let (ether_type, [address, mask]) = match prefix {
                IpNet::V4(own) => (IPV4, [own.addr(), own.netmask()].map(|each| each.octets().to_vec())),
                IpNet::V6(own) => (IPV6, [own.addr(), own.netmask()].map(|each| each.octets().to_vec())),
            };
            require(code, ETHER_TYPE, u32::MAX, ether_type.to_be().into());
            let words = address.as_chunks().0.iter().zip(mask.as_chunks().0);
            for (at, (address, mask)) in (0..).step_by(4).zip(words).filter(|(_, (_, mask))| **mask != [0; 4])
            {
                require(
                    code,
                    ADDRESSES + place(end, 16) + at,
                    u32::from_ne_bytes(*mask),
                    u32::from_ne_bytes(*address),
                );
            }
        }
    }
    code.jump(found).place(next);
}

/// Jumps to `theirs` unless the frame matches. The `struct xdp_md` is in r6, and r0 to r7 and 48 bytes of stack are free.
pub fn select(code: &mut Assembler, steer: &Steer, fragments: bool, theirs: Label) {
    let [ours, short, parsed] = [(); 3].map(|()| code.label());
    parse(code, short);
    code.jump(parsed).place(short);
    if fragments {
        // Headers that lie in a later buffer cannot be read here, and the frame must not get by for that.
        code.load(7, memory(6, 4, 4)).load(0, memory(6, 0, 4)).alu(Alu::Sub, 7, Reg(0));
        code.copy(1, 6).helper(GET_BUFF_LEN).branch(0, Greater, Reg(7), ours);
    }
    code.place(parsed);
    steer.unwanted.iter().for_each(|item| test(code, item, theirs));
    steer.wanted.iter().for_each(|item| test(code, item, ours));
    if !steer.wanted.is_empty() {
        code.jump(theirs);
    }
    code.place(ours);
}
