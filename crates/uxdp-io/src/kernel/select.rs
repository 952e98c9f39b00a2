//! The part of a steering program that picks out the traffic of a [`Steer`].

use uxdp_core::asm::{Assembler, Label, memory};
use uxdp_core::insn::Alu;
use uxdp_core::insn::Condition::{Equal, Greater, Less, LessOrEqual, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::helper::GET_BUFF_LEN;

use super::network_order;
use crate::Steer;

/// Jumps to `theirs` unless the frame matches. The `struct xdp_md` is in r6.
pub fn select(code: &mut Assembler, steer: &Steer, fragments: bool, theirs: Label) {
    const AT: usize = 2;
    const END: usize = 3;
    const WORD: usize = 4;
    const NUMBER: usize = 5;
    const FRAGMENT: usize = 7;
    let [ours, ipv6, transport, short] = [(); 4].map(|()| code.label());
    let need =
        |code: &mut Assembler, bytes| _ = code.address(0, AT, bytes).branch(0, Greater, Reg(END), short);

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
    if steer.arp {
        code.branch(WORD, Equal, network_order(0x0806), ours);
    }
    code.branch(WORD, Equal, network_order(0x86dd), ipv6).branch(
        WORD,
        NotEqual,
        network_order(0x0800),
        theirs,
    );
    need(code, 20);
    code.load(NUMBER, memory(AT, 9, 1)).load(FRAGMENT, memory(AT, 6, 2)).alu(
        Alu::And,
        FRAGMENT,
        network_order(0x1fff),
    );
    code.load(WORD, memory(AT, 0, 1)).alu(Alu::And, WORD, Imm(15)).alu(Alu::ShiftLeft, WORD, Imm(2));
    code.alu(Alu::Add, AT, Reg(WORD)).jump(transport).place(ipv6);
    need(code, 40);
    code.load(NUMBER, memory(AT, 6, 1)).set(FRAGMENT, 0).address(AT, AT, 40).place(transport);
    for protocol in &steer.protocols {
        code.branch(NUMBER, Equal, Imm((*protocol).into()), ours);
    }
    code.branch(FRAGMENT, NotEqual, Imm(0), theirs);
    need(code, 4);
    // One number, so that the verifier has few paths to walk: the protocol, then the port.
    for byte in [2, 3] {
        code.alu(Alu::ShiftLeft, NUMBER, Imm(8)).load(WORD, memory(AT, byte, 1)).alu(
            Alu::Or,
            NUMBER,
            Reg(WORD),
        );
    }
    for (protocol, ports) in &steer.ports {
        let (next, edge) = (code.label(), |port: &u16| Imm(i32::from(*protocol) << 16 | i32::from(*port)));
        code.branch(NUMBER, Less, edge(ports.start()), next)
            .branch(NUMBER, LessOrEqual, edge(ports.end()), ours)
            .place(next);
    }
    code.jump(theirs).place(short);
    if fragments {
        // Headers that lie in a later buffer cannot be read here, and the frame must not get by for that.
        code.load(FRAGMENT, memory(6, 4, 4)).load(0, memory(6, 0, 4)).alu(Alu::Sub, FRAGMENT, Reg(0));
        code.copy(1, 6).helper(GET_BUFF_LEN).branch(0, Greater, Reg(FRAGMENT), ours);
    }
    code.jump(theirs).place(ours);
}
