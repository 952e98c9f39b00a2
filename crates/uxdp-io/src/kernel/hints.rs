//! Receive hints on their way through AF_XDP, which carries only bytes.
//!
//! The steering program asks the driver, and puts the answers before the frame. The port moves them to below the
//! headroom, out of the program's reach.

use std::mem::offset_of;

use uxdp_core::asm::{Assembler, Label, memory};
use uxdp_core::btf::{Btf, Kind};
use uxdp_core::insn::Condition::{Greater, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::helper::ADJUST_HEAD;
use uxdp_core::{Frame, Hints};

use crate::vlan::TAG_ROOM;

/// The bytes before each frame.
pub const PREFIX: usize = size_of::<Hints>();
/// Where the steering program collects them on its stack.
const START: i16 = -48;

/// Asks the driver about the frame in r6. The program's kfuncs must be [`Hints::KFUNCS`].
pub fn ask(code: &mut Assembler) {
    let at = |offset: usize| START + offset as i16;
    let arguments: [&[usize]; 3] = [
        &[offset_of!(Hints, timestamp)],
        &[offset_of!(Hints, hash), offset_of!(Hints, hash_type)],
        &[offset_of!(Hints, vlan_protocol), offset_of!(Hints, vlan_tci)],
    ];
    (0..PREFIX).step_by(8).for_each(|offset| _ = code.store(memory(10, at(offset), 8), Imm(0)));
    for (kfunc, (name, arguments)) in Hints::KFUNCS.into_iter().zip(arguments).enumerate() {
        if Btf::kernel().is_some_and(|btf| btf.find(Kind::Function, name).is_some()) {
            (2..).zip(arguments).for_each(|(reg, offset)| _ = code.address(reg, 10, at(*offset).into()));
            code.copy(1, 6).kfunc(kfunc as i32);
        } else {
            code.set(0, -libc::EOPNOTSUPP);
        }
        code.store(memory(10, at(offset_of!(Hints, results) + 2 * kfunc), 2), Reg(0));
    }
}

/// Puts what [`ask`] has collected before the frame in r6, or jumps to `failed`.
pub fn prepend(code: &mut Assembler, failed: Label) {
    code.copy(1, 6).set(2, -(PREFIX as i32)).helper(ADJUST_HEAD).branch(0, NotEqual, Imm(0), failed);
    code.load(1, memory(6, 0, 4)).load(2, memory(6, 4, 4)).address(0, 1, PREFIX as i32).branch(
        0,
        Greater,
        Reg(2),
        failed,
    );
    for offset in (0..PREFIX as i16).step_by(4) {
        code.load(0, memory(10, START + offset, 4)).store(memory(1, offset, 4), Reg(0));
    }
}

fn place(frame: &Frame) -> *mut Hints {
    frame.floor.wrapping_sub(TAG_ROOM + PREFIX).cast()
}

/// Keeps a frame's hints beside it.
///
/// # Safety
/// `prefix` must be the frame's, and its buffer must have room for a tag and that below its floor.
#[inline]
pub unsafe fn keep(frame: &mut Frame, prefix: *const u8) {
    // SAFETY: the caller says that both places are the buffer's.
    unsafe { place(frame).cast::<u8>().copy_from(prefix, PREFIX) };
}

/// # Safety
/// [`keep`] must have been called for the frame.
pub unsafe fn read(frame: &Frame) -> Hints {
    // SAFETY: the caller says that they are there.
    unsafe { place(frame).read_unaligned() }
}
