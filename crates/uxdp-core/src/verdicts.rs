//! Whether a program can return `XDP_PASS`, as far as its constants show.

use uxdp_maps::MapKind;

use crate::insn::helper::{REDIRECT, REDIRECT_MAP, TAIL_CALL};
use crate::insn::{Alu, Op, Operand};
use crate::{Action, Relocated};

/// A bit for each register whose low two bits may be those of `XDP_PASS`.
type Suspects = u16;

fn is_pass(value: u64) -> bool {
    value & 3 == Action::Pass as u64
}

/// The suspects after an instruction.
fn step(op: Op, before: Suspects) -> Suspects {
    let has = |register: usize| before >> register & 1 != 0;
    let (register, is_suspect) = match op {
        Op::Alu { op: Alu::Move, dst, src: Operand::Imm(value), .. } => (dst, is_pass(value as u64)),
        Op::Alu { op: Alu::Move, dst, src: Operand::Reg(src), .. } => (dst, has(src)),
        Op::Constant { dst, value } => (dst, is_pass(value)),
        Op::Helper { number: REDIRECT } => (0, false),
        // Its flags hold the verdict for a missing target.
        Op::Helper { number: REDIRECT_MAP } => (0, has(3)),
        Op::Helper { .. } | Op::Kfunc { .. } | Op::Call { .. } => (0, true),
        Op::Atomic { src, .. } => return before | 1 << src | 1,
        Op::Alu { dst, .. } | Op::Endian { dst, .. } | Op::Load { dst, .. } => (dst, true),
        _ => return before,
    };
    before & !(1 << register) | Suspects::from(is_suspect) << register
}

impl Relocated {
    /// False only if no frame can reach the host through this program.
    pub fn may_pass(&self) -> bool {
        let ops = self.ops();
        let hands_on =
            self.maps.iter().any(|map| matches!(map.def().kind, MapKind::CpuMap | MapKind::XskMap));
        if hands_on || ops.iter().any(|op| matches!(op, Op::Helper { number: TAIL_CALL })) {
            return true;
        }
        let (mut known, mut pending) = (vec![None::<Suspects>; ops.len()], vec![(0, Suspects::MAX)]);
        while let Some((pc, arriving)) = pending.pop() {
            let Some(slot) = known.get_mut(pc) else { return true };
            let suspects = arriving | slot.unwrap_or(0);
            if slot.replace(suspects) == Some(suspects) {
                continue;
            }
            match ops[pc] {
                Op::Exit if suspects & 1 != 0 => return true,
                Op::Exit => {}
                Op::Jump { target } => pending.push((target, suspects)),
                Op::Branch { target, .. } | Op::MayGoto { target } => {
                    pending.extend([(target, suspects), (pc + 1, suspects)]);
                }
                op => pending.push((pc + 1, step(op, suspects))),
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::asm::{Assembler, memory};
    use crate::insn::Condition;

    fn may_pass(write: impl FnOnce(&mut Assembler) -> &mut Assembler) -> bool {
        let mut code = Assembler::default();
        write(&mut code).exit();
        Relocated { insns: code.finish(), ..Relocated::default() }.may_pass()
    }

    #[test]
    fn only_constants_rule_a_pass_out() {
        let either = |other: Action| {
            may_pass(|code| {
                let end = code.label();
                code.set(6, Action::Drop as i32).branch(1, Condition::Equal, Operand::Imm(0), end);
                code.set(6, other as i32).place(end).copy(0, 6)
            })
        };
        assert!(either(Action::Pass) && !either(Action::Tx));
        assert!(may_pass(|code| code.load(0, memory(1, 12, 4))));
        assert!(may_pass(|code| code.set(0, 1).alu(Alu::Add, 0, Operand::Imm(1))));
        assert!(may_pass(|code| code.set(3, Action::Pass as i32).helper(REDIRECT_MAP)));
        assert!(!may_pass(|code| code.set(3, 0).helper(REDIRECT_MAP)));
        assert!(may_pass(|code| code.helper(TAIL_CALL).set(0, Action::Drop as i32)));
    }
}
