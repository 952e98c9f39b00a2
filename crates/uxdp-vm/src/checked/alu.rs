//! BPF's arithmetic, in which everything is defined.

use uxdp_core::insn::{Alu, Atomic, Condition};

pub fn sign_extend(value: u64, bits: u32) -> i64 {
    (value as i64) << (64 - bits) >> (64 - bits)
}

fn truncate(value: u64, bits: u32) -> u64 {
    value << (64 - bits) >> (64 - bits)
}

pub fn apply(op: Alu, wide: bool, left: u64, right: u64) -> u64 {
    let bits = if wide { 64 } else { 32 };
    let (signed_left, signed_right) = (sign_extend(left, bits), sign_extend(right, bits));
    let (left, right, shift) = (truncate(left, bits), truncate(right, bits), right as u32 % bits);
    let result = match op {
        Alu::Add => left.wrapping_add(right),
        Alu::Sub => left.wrapping_sub(right),
        Alu::Mul => left.wrapping_mul(right),
        Alu::Div | Alu::SignedDiv if right == 0 => 0,
        Alu::Mod | Alu::SignedMod if right == 0 => left,
        Alu::Div => left / right,
        Alu::Mod => left % right,
        Alu::SignedDiv => signed_left.wrapping_div(signed_right) as u64,
        Alu::SignedMod => signed_left.wrapping_rem(signed_right) as u64,
        Alu::Or => left | right,
        Alu::And => left & right,
        Alu::Xor => left ^ right,
        Alu::ShiftLeft => left << shift,
        Alu::ShiftRight => left >> shift,
        Alu::SignedShiftRight => (signed_left >> shift) as u64,
        Alu::Neg => left.wrapping_neg(),
        Alu::Move => right,
        Alu::SignExtend(from) => sign_extend(right, from) as u64,
    };
    truncate(result, bits)
}

pub fn endian(value: u64, bits: u32, swap: bool) -> u64 {
    if swap { value.swap_bytes() >> (64 - bits) } else { truncate(value, bits) }
}

pub fn holds(condition: Condition, wide: bool, left: u64, right: u64) -> bool {
    let bits = if wide { 64 } else { 32 };
    let (unsigned, signed) = (
        truncate(left, bits).cmp(&truncate(right, bits)),
        sign_extend(left, bits).cmp(&sign_extend(right, bits)),
    );
    match condition {
        Condition::Equal => unsigned.is_eq(),
        Condition::NotEqual => unsigned.is_ne(),
        Condition::AnyBit => truncate(left & right, bits) != 0,
        Condition::Greater => unsigned.is_gt(),
        Condition::GreaterOrEqual => unsigned.is_ge(),
        Condition::Less => unsigned.is_lt(),
        Condition::LessOrEqual => unsigned.is_le(),
        Condition::SignedGreater => signed.is_gt(),
        Condition::SignedGreaterOrEqual => signed.is_ge(),
        Condition::SignedLess => signed.is_lt(),
        Condition::SignedLessOrEqual => signed.is_le(),
    }
}

/// What an atomic operation leaves in memory.
pub fn atomic(op: Atomic, old: u64, operand: u64, expected: u64) -> u64 {
    match op {
        Atomic::Add => old.wrapping_add(operand),
        Atomic::Or => old | operand,
        Atomic::And => old & operand,
        Atomic::Xor => old ^ operand,
        Atomic::CompareExchange if old != expected => old,
        Atomic::Exchange | Atomic::CompareExchange => operand,
    }
}
