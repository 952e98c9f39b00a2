//! From LLVM's calls to steps: helpers, subprograms, and what BPF's code generator would expand.

use inkwell::IntPredicate::{self, *};
use inkwell::llvm_sys::LLVMOpcode::LLVMIntToPtr;
use uxdp_core::insn::Alu;
use uxdp_vm::helpers::Helper;

use super::llvm::Node;
use super::read::{Read, Reader, number, unknown};
use super::{Operand, Step};

/// BPF has no call to copy with, so the code generator unrolls far less than this.
const MAX_COPY: u64 = 1 << 16;
/// Those that are defined for all operands.
const PLAIN: [&str; 9] =
    ["bswap", "ctpop", "bitreverse", "fshl", "fshr", "uadd.sat", "usub.sat", "sadd.sat", "ssub.sat"];
/// Those whose second operand lets some first be undefined.
const WITH_LEEWAY: [&str; 3] = ["abs", "ctlz", "cttz"];
const HINTS: [&str; 6] = ["lifetime", "dbg", "assume", "experimental.noalias", "donothing", "sideeffect"];
/// In the order of LLVM's numbers for them, from 32 on.
const PREDICATES: [IntPredicate; 10] = [EQ, NE, UGT, UGE, ULT, ULE, SGT, SGE, SLT, SLE];

/// The offsets and bits of the words that cover `len` bytes.
fn words(len: u64) -> impl DoubleEndedIterator<Item = (u64, u32)> {
    let tail = [4, 2, 1].into_iter().filter(move |size| len & size != 0);
    let whole = (0..len / 8).map(|index| (8 * index, 64));
    whole.chain(tail.map(move |size| (len & !(2 * size - 1), 8 * size as u32)))
}

impl<'m> Reader<'_, 'm> {
    pub fn call(&mut self, node: Node<'m>) -> Read<[Operand; 2]> {
        let operands = node.operands();
        let (callee, args) = operands.split_last().ok_or_else(|| unknown(node))?;
        let name = callee.name();
        if let Some(intrinsic) = name.strip_prefix("llvm.") {
            return self.intrinsic(node, intrinsic);
        }
        let bits = node.bits().ok_or_else(|| unknown(node))?;
        let value = match (callee.assembly(), args) {
            (Some(text), _) if !text.trim().is_empty() => {
                return Err("its source has inline BPF assembly".into());
            }
            // A barrier for the BPF compiler, whose work is done.
            (Some(_), _) if bits == 0 => number(64, 0),
            (Some(_), [tied]) => self.operand(*tied).map(|value| self.resize(value, bits, false))?,
            (Some(_), _) => return Err(unknown(node)),
            _ if callee.entry().is_some() => {
                let fits = callee
                    .parameters()
                    .iter()
                    .map(|parameter| parameter.bits())
                    .eq(args.iter().map(|arg| arg.bits()));
                if !fits || (0..args.len()).any(|index| node.has_attribute(index, "byval")) {
                    return Err(unknown(node));
                }
                let args = args.iter().map(|arg| self.operand(*arg)).collect::<Read<_>>()?;
                let function = self.function_index(*callee);
                self.add(bits, Step::Call { function, args })
            }
            _ if matches!(&*name, "memcmp" | "bcmp") => self.compare_memory(node, bits)?,
            _ => self.helper(node, *callee, args, bits)?,
        };
        Ok([value; 2])
    }

    fn helper(&mut self, node: Node<'m>, callee: Node<'m>, args: &[Node<'m>], bits: u32) -> Read<Operand> {
        let helper = match callee.opcode() {
            Some(LLVMIntToPtr) => {
                let called = callee.operands()[0].number();
                Helper::ALL
                    .iter()
                    .copied()
                    .find(|helper| helper.number() != 0 && Some(helper.number() as u64) == called)
            }
            _ if callee.name().is_empty() || args.len() > 5 => return Err(unknown(node)),
            _ => Helper::by_name(uxdp_core::kfunc_name(&callee.name())).filter(|helper| helper.number() == 0),
        };
        // The instructions call nothing else that can run.
        let Some(helper) = helper else {
            self.add(0, Step::Trap);
            return Ok(number(bits, 0));
        };
        if let Some((_, result)) = self.fixed.iter().find(|(fixed, _)| *fixed == helper) {
            return Ok(number(bits, i64::from(*result) as u64));
        }
        let widen = |(index, arg): (usize, &Node<'m>)| {
            self.operand(*arg).map(|value| self.resize(value, 64, node.has_attribute(index, "signext")))
        };
        let mut args = args.iter().enumerate().map(widen).collect::<Read<Vec<_>>>()?;
        args.resize(5, number(64, 0));
        Ok(self.add(bits, Step::Helper { helper, args }))
    }

    /// Two addresses, or an address and a byte, and then a constant length.
    fn ranges(&mut self, node: Node<'m>) -> Read<(Operand, Operand, u64)> {
        match self.operands(node)? {
            [first, second, Operand::Number { value: len @ ..=MAX_COPY, .. }] => Ok((first, second, len)),
            _ => Err(unknown(node)),
        }
    }

    fn load_word(&mut self, base: Operand, (offset, bits): (u64, u32)) -> Operand {
        let from = self.offset(base, number(64, offset), false);
        self.add(bits, Step::Load { from })
    }

    fn store_word(&mut self, base: Operand, offset: u64, value: Operand) {
        let to = self.offset(base, number(64, offset), false);
        self.add(0, Step::Store { to, value });
    }

    fn compare_memory(&mut self, node: Node<'m>, bits: u32) -> Read<Operand> {
        let (first, second, len) = self.ranges(node)?;
        Ok(words(len).rev().fold(number(bits, 0), |rest, word| {
            let [left, right] = [first, second].map(|base| match self.load_word(base, word) {
                byte if word.1 == 8 => byte,
                wider => self.add(word.1, Step::Intrinsic { name: "bswap", args: vec![wider] }),
            });
            let [is_same, is_less] = [EQ, ULT].map(|predicate| self.compare(left, predicate, right));
            let order = self.select(is_less, number(bits, u64::MAX), number(bits, 1));
            self.select(is_same, rest, order)
        }))
    }

    /// The result of an operation, and whether it did not fit.
    fn with_overflow(&mut self, node: Node<'m>, name: &str) -> Read<[Operand; 2]> {
        let ([left, right], is_signed) = (self.operands(node)?, name.starts_with('s'));
        let op = [("add", Alu::Add), ("sub", Alu::Sub), ("mul", Alu::Mul)]
            .into_iter()
            .find(|(op, _)| name[1..].starts_with(op));
        let (bits, (_, op)) = (self.function.bits(left), op.ok_or_else(|| unknown(node))?);
        let [left, right] = [left, right].map(|value| self.resize(value, 2 * bits, is_signed));
        let whole = self.alu(op, left, right);
        let result = self.resize(whole, bits, false);
        let again = self.resize(result, 2 * bits, is_signed);
        Ok([result, self.compare(again, NE, whole)])
    }

    fn intrinsic(&mut self, node: Node<'m>, name: &str) -> Read<[Operand; 2]> {
        let is = |family: &&str| {
            name.strip_prefix(family).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let (nothing, bits) = (number(64, 0), node.bits().ok_or_else(|| unknown(node)));
        let extremes = [("umin", ULT), ("umax", UGT), ("smin", SLT), ("smax", SGT)];
        let value = if HINTS.iter().any(is) {
            nothing
        } else if name.contains(".with.overflow.") {
            return self.with_overflow(node, name);
        } else if let Some(name) = PLAIN.into_iter().find(is) {
            let args = node
                .operands()
                .into_iter()
                .rev()
                .skip(1)
                .rev()
                .map(|arg| self.operand(arg))
                .collect::<Read<_>>()?;
            self.add(bits?, Step::Intrinsic { name, args })
        } else if let Some(name) = WITH_LEEWAY.into_iter().find(is) {
            let [value] = self.operands(node)?;
            self.add(bits?, Step::Intrinsic { name, args: vec![value, number(1, 0)] })
        } else if let Some((_, predicate)) = extremes.into_iter().find(|(family, _)| is(family)) {
            // Spelled out, because its operands may be pointers.
            let [left, right] = self.operands(node)?;
            let takes_left = self.compare(left, predicate, right);
            self.select(takes_left, left, right)
        } else if ["memcpy", "memmove"].iter().any(is) {
            let (to, from, len) = self.ranges(node)?;
            let loaded: Vec<_> = words(len).map(|word| (word.0, self.load_word(from, word))).collect();
            loaded.into_iter().for_each(|(offset, value)| self.store_word(to, offset, value));
            nothing
        } else if is(&"memset") {
            let (to, byte, len) = self.ranges(node)?;
            let byte = self.resize(byte, 64, false);
            let pattern = self.alu(Alu::Mul, byte, number(64, u64::MAX / 0xff));
            for (offset, bits) in words(len) {
                let value = self.resize(pattern, bits, false);
                self.store_word(to, offset, value);
            }
            nothing
        } else if is(&"bpf.passthrough") {
            self.operands(node).map(|[_, value]| value)?
        } else if is(&"bpf.compare") {
            let [Operand::Number { value: code @ 32..42, .. }, left, right] = self.operands(node)? else {
                return Err(unknown(node));
            };
            self.compare(left, PREDICATES[code as usize - 32], right)
        } else if is(&"trap") {
            self.add(0, Step::Trap)
        } else {
            return Err(unknown(node));
        };
        Ok([value; 2])
    }
}
