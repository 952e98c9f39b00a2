//! Behaviour that differs between kernels, found by running a small program in this one.

use std::sync::LazyLock;

use super::{KernelMap, KernelProgram};
use crate::Relocated;
use crate::asm::Assembler;
use crate::insn::helper::ADJUST_META;

/// The most metadata that a frame can have before Linux 6.8.
pub const SHORT_METADATA: usize = 32;

/// Whether this kernel refuses more than [`SHORT_METADATA`]. One that cannot be asked counts as recent.
pub fn has_only_short_metadata() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let mut code = Assembler::default();
        code.set(2, -(SHORT_METADATA as i32 + 4)).helper(ADJUST_META).exit();
        let probe = Relocated { name: "uxdp_probe".into(), insns: code.finish(), ..Relocated::default() };
        let program = KernelProgram::load(&probe, &[] as &[KernelMap], None);
        program.is_ok_and(|program| program.run(&[0; 64], &mut Vec::new()).is_ok_and(|result| result != 0))
    });
    *ANSWER
}
