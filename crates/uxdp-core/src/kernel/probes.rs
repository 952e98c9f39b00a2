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

/// Has the kernel verify a simple program, to learn if it would any. It names a map as uxdp
/// does, by an index, which Linux takes since 5.14.
pub fn try_verifier() -> crate::Result<()> {
    let mut code = Assembler::default();
    code.map(1, 0).set(0, crate::Action::Pass as i32).exit();
    let maps =
        vec![crate::MapSpec::new("uxdp_probe", uxdp_maps::MapDef::new(uxdp_maps::MapKind::Array, 4, 4, 1))];
    Ok(super::verify(Relocated {
        name: "uxdp_probe".into(),
        insns: code.finish(),
        maps,
        ..Relocated::default()
    })
    .map(drop)?)
}
