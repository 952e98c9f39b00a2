//! The small programs that uxdp keeps in the kernel.

use std::io;

use uxdp_core::asm::{Assembler, Label, memory};
use uxdp_core::insn::Alu;
use uxdp_core::insn::Condition::{Equal, Greater, Less, LessOrEqual, NotEqual};
use uxdp_core::insn::Operand::{self, Imm, Reg};
use uxdp_core::insn::helper::{
    CHECK_MTU, REDIRECT, REDIRECT_MAP, SKB_LOAD_BYTES, SKB_PULL_DATA, SKB_VLAN_PUSH,
};
use uxdp_core::kernel::{KernelMap, KernelProgram};
use uxdp_core::{Action, Flavour, Hook, LoadError, MapSpec, Relocated};
use uxdp_maps::{MapDef, MapKind};

use super::Policy;
use crate::{OnExit, Steer};

/// How a steering program is known again after its process has died.
pub const STEERING: &str = "uxdp_steer";

/// The kernel's name for the MIT licence, under which these programs come with the rest of uxdp.
const LICENSE: &str = "Dual MIT/GPL";

/// The two VLAN tags, of the reserved id, that [`divert`] puts on IPv4 fragments. DPDK has its
/// packet sockets reassemble those, unless they are hidden.
pub const DISGUISE: [u8; 8] = [0x81, 0x00, 0x0f, 0xff, 0x81, 0x00, 0x0f, 0xff];

/// A classifier's verdict on a frame that is not its business.
const CONTINUE: i32 = -1;
/// Fields of `struct __sk_buff`.
const MARK: i16 = 8;
const PROTOCOL: i16 = 16;
const INGRESS_IFINDEX: i16 = 36;
const DATA: i16 = 76;
/// Tells a frame that was passed from one that is new to [`divert`].
const PASSED: i32 = 0x7578_6470;

fn network_order(word: u16) -> Operand {
    Imm(word.to_be().into())
}

fn io_error(error: LoadError) -> io::Error {
    match error {
        LoadError::Privileges => io::Error::from_raw_os_error(libc::EPERM),
        other => io::Error::other(other),
    }
}

fn classifier(code: Assembler) -> io::Result<KernelProgram> {
    let flavour = Flavour { hook: Hook::Classifier, fragments: false };
    let program = Relocated {
        name: "uxdp_relay".into(),
        license: LICENSE.into(),
        insns: code.finish(),
        flavour,
        ..Relocated::default()
    };
    KernelProgram::load(&program, &[] as &[KernelMap], None).map_err(io_error)
}

/// Jumps to `theirs` unless the frame matches. The context is in r6, with the frame's bounds at `data`.
fn select(code: &mut Assembler, steer: &Steer, data: i16, theirs: Label) {
    const AT: usize = 2;
    const END: usize = 3;
    const WORD: usize = 4;
    const NUMBER: usize = 5;
    const FRAGMENT: usize = 7;
    let [ours, ipv6, transport] = [(); 3].map(|()| code.label());
    let need =
        |code: &mut Assembler, bytes| _ = code.address(0, AT, bytes).branch(0, Greater, Reg(END), theirs);

    code.load(AT, memory(6, data, 4)).load(END, memory(6, data + 4, 4));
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
    code.jump(theirs).place(ours);
}

/// An XDP program that sends each queue's frames to its socket.
pub fn steer(policy: &Policy, sockets: &[impl std::os::fd::AsFd]) -> io::Result<KernelProgram> {
    const QUEUE_INDEX: i16 = 16;
    let spec = MapSpec::new("uxdp_sockets", MapDef::new(MapKind::XskMap, 4, 4, sockets.len() as u32));
    let maps = [KernelMap::create(&spec, None).map_err(io_error)?];
    (0u32..).zip(sockets).try_for_each(|(queue, socket)| maps[0].store_fd(&queue.to_ne_bytes(), socket))?;

    // A socket leaves the map when it closes, however that comes about.
    let without_socket = if policy.on_exit == OnExit::Closed { Action::Drop } else { Action::Pass };
    let mut code = Assembler::default();
    let theirs = code.copy(6, 1).label();
    policy.steer.iter().for_each(|steer| select(&mut code, steer, 0, theirs));
    code.load(2, memory(6, QUEUE_INDEX, 4))
        .map(1, 0)
        .set(3, without_socket as i32)
        .helper(REDIRECT_MAP)
        .exit();
    if policy.steer.is_some() {
        code.place(theirs).set(0, Action::Pass as i32).exit();
    }
    let mut program =
        Relocated { name: STEERING.into(), insns: code.finish(), maps: vec![spec], ..Relocated::default() };
    let mut load = |fragments| {
        program.flavour.fragments = fragments;
        KernelProgram::load(&program, &maps, None)
    };
    load(true).or_else(|_| load(false)).map_err(io_error)
}

/// A classifier that sends frames out through `tap`, for as long as that exists.
pub fn divert(policy: &Policy, tap: u32) -> io::Result<KernelProgram> {
    let mut code = Assembler::default();
    let [new, theirs, whole] = [(); 3].map(|()| code.label());
    code.copy(6, 1).load(0, memory(6, MARK, 4)).branch(0, NotEqual, Imm(PASSED), new);
    code.set(0, 0).store(memory(6, MARK, 4), Reg(0)).jump(theirs).place(new);
    if let Some(steer) = &policy.steer {
        // It fails for a frame that is shorter, which the kernel keeps in one piece anyway.
        code.set(2, 96).helper(SKB_PULL_DATA);
        select(&mut code, steer, DATA, theirs);
    }
    if policy.on_exit == OnExit::Open {
        // The only helper that tells whether a device exists.
        code.store(memory(10, -4, 4), Imm(0))
            .copy(1, 6)
            .set(2, tap as i32)
            .address(3, 10, -4)
            .set(4, 0)
            .set(5, 0);
        code.helper(CHECK_MTU).branch_sized(0, Equal, false, Imm(-libc::ENODEV), theirs);
    }
    code.load(0, memory(6, PROTOCOL, 4)).branch(0, NotEqual, network_order(0x0800), whole);
    code.copy(1, 6).set(2, 20).address(3, 10, -4).set(4, 2).helper(SKB_LOAD_BYTES).load(0, memory(10, -4, 2));
    code.alu(Alu::And, 0, network_order(0x3fff)).branch(0, Equal, Imm(0), whole);
    for _ in 0..2 {
        code.copy(1, 6).alu(Alu::Move, 2, network_order(0x8100)).set(3, 0x0fff).helper(SKB_VLAN_PUSH);
    }
    code.place(whole)
        .set(1, tap as i32)
        .set(2, 0)
        .helper(REDIRECT)
        .exit()
        .place(theirs)
        .set(0, CONTINUE)
        .exit();
    classifier(code)
}

/// Where a [`relay`] sends frames.
#[derive(Clone, Copy, PartialEq)]
pub enum Towards {
    Wire,
    Host,
    /// To the host, past a [`divert`] on the target.
    HostPastFilter,
}

/// A classifier that moves the frames which came in through `source` to `target`. Zero is the source of local sockets.
pub fn relay(source: u32, target: u32, towards: Towards) -> io::Result<KernelProgram> {
    let mut code = Assembler::default();
    let other = code.label();
    code.load(0, memory(1, INGRESS_IFINDEX, 4)).branch(0, NotEqual, Imm(source as i32), other);
    if towards == Towards::HostPastFilter {
        code.set(0, PASSED).store(memory(1, MARK, 4), Reg(0));
    }
    code.set(1, target as i32).set(2, (towards != Towards::Wire).into()).helper(REDIRECT).exit();
    code.place(other).set(0, CONTINUE).exit();
    classifier(code)
}
