//! Arithmetic. What BPF defines and LLVM does not is spelled out: division by zero, the most
//! negative number over minus one, and shifts by the width or more.

use inkwell::IntPredicate::{self, *};
use uxdp_core::insn::{Alu, Condition, Operand, Reg};

use super::Lifter;
use crate::analysis::State;
use crate::ir::{Built, Int, Value};

impl<'c> Lifter<'_, 'c> {
    pub(super) fn alu(&self, state: &State, op: Alu, wide: bool, dst: Reg, src: Operand) -> Value<'c> {
        let ir = self.ir;
        let (left, right) = (self.reg(state, dst), self.operand(state, src));
        match (op, wide, state.reg(dst).is_address(), state.operand(src).is_address()) {
            (Alu::Move, true, ..) => right,
            (Alu::Add, true, true, false) => ir.offset(ir.ptr(left), ir.int(right)).into(),
            (Alu::Add, true, false, true) => ir.offset(ir.ptr(right), ir.int(left)).into(),
            (Alu::Sub, true, true, false) => {
                ir.offset(ir.ptr(left), ir.sub(ir.word(0), ir.int(right))).into()
            }
            _ => {
                let bits = if wide { 64 } else { 32 };
                ir.resize(
                    self.arithmetic(op, ir.resize(ir.int(left), bits), ir.resize(ir.int(right), bits), bits),
                    64,
                )
                .into()
            }
        }
    }

    pub(super) fn arithmetic(&self, op: Alu, left: Int<'c>, right: Int<'c>, bits: u32) -> Int<'c> {
        let ir = self.ir;
        let shift = || ir.and(right, u64::from(bits - 1));
        match op {
            Alu::Add => ir.add(left, right),
            Alu::Sub => ir.sub(left, right),
            Alu::Mul => ir.mul(left, right),
            Alu::Or => ir.or(left, right),
            Alu::And => ir.and(left, right),
            Alu::Xor => ir.xor(left, right),
            Alu::ShiftLeft => ir.shl(left, shift()),
            Alu::ShiftRight => ir.shr(left, shift()),
            Alu::SignedShiftRight => ir.sar(left, shift()),
            Alu::Neg => ir.sub(left.get_type().const_zero(), left),
            Alu::Move => right,
            Alu::SignExtend(from) => ir.sign_extend(right, from, bits),
            Alu::Div | Alu::Mod | Alu::SignedDiv | Alu::SignedMod => self.divide(op, left, right),
        }
    }

    fn divide(&self, op: Alu, left: Int<'c>, right: Int<'c>) -> Int<'c> {
        let (ir, zero) = (self.ir, left.get_type().const_zero());
        let (by_zero, by_minus_one) = (ir.is_zero(right), ir.compare(right, EQ, u64::MAX));
        let undefined =
            if matches!(op, Alu::Div | Alu::Mod) { by_zero } else { ir.or(by_zero, by_minus_one) };
        let divisor = ir.select(ir.not(undefined), right, 1);
        match op {
            Alu::Div => {
                ir.select(by_zero, zero, ir.builder.build_int_unsigned_div(left, divisor, "").built())
            }
            Alu::Mod => {
                ir.select(by_zero, left, ir.builder.build_int_unsigned_rem(left, divisor, "").built())
            }
            Alu::SignedMod => {
                ir.select(by_zero, left, ir.builder.build_int_signed_rem(left, divisor, "").built())
            }
            // Times zero, or times minus one, is the quotient that BPF wants.
            _ => ir.select(
                undefined,
                ir.mul(left, right),
                ir.builder.build_int_signed_div(left, divisor, "").built(),
            ),
        }
    }

    pub(super) fn endian(&self, value: Int<'c>, bits: u32, swap: bool) -> Int<'c> {
        let narrow = self.ir.resize(value, bits);
        self.ir.resize(if swap { self.ir.intrinsic("bswap", &[narrow]) } else { narrow }, 64)
    }

    pub(super) fn condition(
        &self,
        condition: Condition,
        wide: bool,
        left: Value<'c>,
        right: Value<'c>,
    ) -> Int<'c> {
        let ir = self.ir;
        let narrow = |value| ir.resize(ir.int(value), if wide { 64 } else { 32 });
        let predicate: IntPredicate = match condition {
            Condition::AnyBit => return ir.compare(ir.and(narrow(left), narrow(right)), NE, 0),
            Condition::Equal => EQ,
            Condition::NotEqual => NE,
            Condition::Greater => UGT,
            Condition::GreaterOrEqual => UGE,
            Condition::Less => ULT,
            Condition::LessOrEqual => ULE,
            Condition::SignedGreater => SGT,
            Condition::SignedGreaterOrEqual => SGE,
            Condition::SignedLess => SLT,
            Condition::SignedLessOrEqual => SLE,
        };
        ir.compare(narrow(left), predicate, narrow(right))
    }
}
