//! The steering code, which sends every frame to the workers when the kernel is not the fallback.
//!
//! The program's own instructions follow it. They run only once the program has moved to the kernel.

use uxdp_core::asm::{Assembler, memory};
use uxdp_core::insn::Condition::{Equal, Greater, GreaterOrEqual, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::helper::{GET_BUFF_LEN, LOOKUP, REDIRECT, REDIRECT_MAP};
use uxdp_core::insn::{Alu, Atomic};
use uxdp_core::{Action, Relocated};
use uxdp_io::{OnExit, PROXY_FRAME, Policy, disguise_for_proxy, select};

use super::{ALIVE, INGRESS_IFINDEX, LOOPBACK, LOSSES, QUEUE_INDEX, target};
use crate::record::{FLAGS, IS_IN_KERNEL};

/// The maps that it adds after the program's own, in this order.
const SOCKETS: usize = 0;
const TARGETS: usize = 1;
const STRAYS: usize = 2;
const RECORD: usize = 3;

/// Steers the frame in r6. It drops an interface's frames until that is connected.
fn steer(code: &mut Assembler, first_map: usize, fragments: bool, policy: &Policy) {
    let without_socket = if policy.on_exit == OnExit::Closed { Action::Drop } else { Action::Pass };
    let [has_sockets, passed, end] = [(); 3].map(|()| code.label());
    let losses @ [unknown, unserved, too_large] = LOSSES.map(|_| code.label());
    if let Some(steer) = &policy.steer {
        select(code, steer, fragments, passed);
    }
    code.load(0, memory(6, INGRESS_IFINDEX, 4)).store(memory(10, -4, 4), Reg(0));
    code.map(1, first_map + TARGETS).address(2, 10, -4).helper(LOOKUP).branch(0, Equal, Imm(0), unknown);
    code.load(7, memory(0, target::FIRST, 4)).load(8, memory(0, target::SOCKETS, 4)).branch(
        8,
        NotEqual,
        Imm(0),
        has_sockets,
    );
    code.branch(7, Equal, Imm(0), passed);
    code.copy(1, 6).helper(GET_BUFF_LEN).branch(0, Greater, Imm(PROXY_FRAME as i32), too_large);
    // The device goes with the instance, whose end only its own socket shows.
    code.map(1, first_map + SOCKETS).set(2, ALIVE as i32).set(3, without_socket as i32).helper(REDIRECT_MAP);
    code.branch(0, NotEqual, Imm(Action::Redirect as i32), end);
    disguise_for_proxy(code);
    code.copy(1, 7).set(2, 0).helper(REDIRECT).exit();
    code.place(passed).set(0, Action::Pass as i32).exit();
    code.place(has_sockets).load(2, memory(6, QUEUE_INDEX, 4)).branch(2, GreaterOrEqual, Reg(8), unserved);
    // A socket leaves the map when it closes, however that comes about.
    code.alu(Alu::Add, 2, Reg(7))
        .map(1, first_map + SOCKETS)
        .set(3, without_socket as i32)
        .helper(REDIRECT_MAP);
    code.place(end).exit();
    for (place, loss) in (0..).zip(losses) {
        let counted = code.label();
        // A dry run of a test run is no frame.
        code.place(loss).load(0, memory(6, INGRESS_IFINDEX, 4)).branch(0, Equal, Imm(LOOPBACK), counted);
        code.map_value(1, first_map + STRAYS).set(0, 1).atomic(
            Atomic::Add,
            false,
            memory(1, 8 * place, 8),
            0,
        );
        code.place(counted).set(0, Action::Drop as i32).exit();
    }
}

/// A program of the same name and kind that only steers. It needs the first three maps.
pub fn alone(program: &Relocated, policy: &Policy) -> Relocated {
    let Relocated { ref name, attach_type, omits_attach_type, .. } = *program;
    let mut code = Assembler::default();
    steer(code.copy(6, 1), 0, attach_type.fragments, policy);
    let (name, license, insns) = (name.clone(), crate::LICENSE.into(), code.finish());
    Relocated { name, license, insns, attach_type, omits_attach_type, ..Relocated::default() }
}

/// The program behind the steering code.
pub fn before(program: &Relocated, policy: &Policy) -> Relocated {
    let (mut code, first_map) = (Assembler::default(), program.maps.len());
    let original = code.label();
    code.copy(6, 1).map_value(1, first_map + RECORD).load(0, memory(1, FLAGS as i16, 4));
    code.alu(Alu::And, 0, Imm(IS_IN_KERNEL as i32)).branch(0, NotEqual, Imm(0), original);
    steer(&mut code, first_map, program.attach_type.fragments, policy);
    code.place(original).copy(1, 6);
    program.behind(code)
}
