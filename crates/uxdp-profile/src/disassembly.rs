//! BPF instructions as text, much as the verifier writes them.

use uxdp_core::insn::{Access, Alu, Atomic, Condition, Op, Operand, Reg, helper_name};
use uxdp_vm::Listing;

fn register(reg: Reg, wide: bool) -> String {
    format!("{}{reg}", if wide { 'r' } else { 'w' })
}

fn operand(operand: Operand, wide: bool) -> String {
    match operand {
        Operand::Reg(reg) => register(reg, wide),
        Operand::Imm(number @ -1024..=1024) => number.to_string(),
        Operand::Imm(number) if number < 0 => format!("-{:#x}", number.unsigned_abs()),
        Operand::Imm(number) => format!("{number:#x}"),
    }
}

fn pointer(Access { base, offset, bytes }: Access, signed: bool) -> String {
    format!("({}{} *)(r{base} {offset:+})", if signed { 's' } else { 'u' }, 8 * bytes)
}

fn arithmetic(op: Alu, dst: String, src: String) -> String {
    let sign = match op {
        Alu::Neg => return format!("{dst} = -{dst}"),
        Alu::SignExtend(bits) => return format!("{dst} = (s{bits}){src}"),
        Alu::Move => "",
        Alu::Add => "+",
        Alu::Sub => "-",
        Alu::Mul => "*",
        Alu::Div => "/",
        Alu::SignedDiv => "s/",
        Alu::Mod => "%",
        Alu::SignedMod => "s%",
        Alu::Or => "|",
        Alu::And => "&",
        Alu::Xor => "^",
        Alu::ShiftLeft => "<<",
        Alu::ShiftRight => ">>",
        Alu::SignedShiftRight => "s>>",
    };
    format!("{dst} {sign}= {src}")
}

fn comparison(condition: Condition) -> &'static str {
    match condition {
        Condition::Equal => "==",
        Condition::NotEqual => "!=",
        Condition::AnyBit => "&",
        Condition::Greater => ">",
        Condition::GreaterOrEqual => ">=",
        Condition::Less => "<",
        Condition::LessOrEqual => "<=",
        Condition::SignedGreater => "s>",
        Condition::SignedGreaterOrEqual => "s>=",
        Condition::SignedLess => "s<",
        Condition::SignedLessOrEqual => "s<=",
    }
}

/// Jumps name their target's number, not a distance.
pub fn text(op: Op, listing: &Listing) -> String {
    let function = |start| {
        let named = listing.functions.iter().find(|(own, _)| *own == start);
        named.map_or_else(|| format!("function_{start}"), |(_, name)| name.clone())
    };
    match op {
        Op::Alu { op, wide, dst, src } => arithmetic(op, register(dst, wide), operand(src, wide)),
        Op::Endian { dst, bits, swap } => {
            format!("r{dst} = {}{bits} r{dst}", if swap { "bswap" } else { "le" })
        }
        Op::Constant { dst, value } => format!("r{dst} = {value:#x}"),
        Op::Map { dst, map } => format!("r{dst} = map {}", listing.maps[map]),
        Op::MapValue { dst, map, offset } => format!("r{dst} = {} +{offset}", listing.maps[map]),
        Op::Function { dst, start } => format!("r{dst} = &{}", function(start)),
        Op::Load { dst, from, acquire: true, .. } => {
            format!("r{dst} = load_acquire({})", pointer(from, false))
        }
        Op::Load { dst, from, signed, .. } => format!("r{dst} = *{}", pointer(from, signed)),
        Op::Store { to, src, release: true } => {
            format!("store_release({}, {})", pointer(to, false), operand(src, true))
        }
        Op::Store { to, src, .. } => format!("*{} = {}", pointer(to, false), operand(src, true)),
        Op::Atomic { op: Atomic::CompareExchange, at, src, .. } => {
            format!("r0 = atomic_cmpxchg({}, r0, r{src})", pointer(at, false))
        }
        Op::Atomic { op, fetch, at, src } => {
            let call = format!("atomic_{}({}, r{src})", format!("{op:?}").to_lowercase(), pointer(at, false));
            if fetch { format!("r{src} = {call}") } else { call }
        }
        Op::Jump { target } => format!("goto {target}"),
        Op::Branch { condition, wide, left, right, target } => {
            format!(
                "if {} {} {} goto {target}",
                register(left, wide),
                comparison(condition),
                operand(right, wide)
            )
        }
        Op::MayGoto { target } => format!("may_goto {target}"),
        Op::Helper { number } => format!("call {}", helper_name(number)),
        Op::Kfunc { index } => format!("call {}", listing.kfuncs[index]),
        Op::Call { start } => format!("call {}", function(start)),
        Op::Exit => "exit".into(),
        Op::Continuation | Op::Invalid => "invalid".into(),
    }
}
