//! What is known at one instruction, and how each instruction changes it.

use std::collections::BTreeMap;

use uxdp_core::Relocated;
use uxdp_core::insn::{Access, Alu, Atomic, FRAME_POINTER, Op, Operand, Reg};
use uxdp_vm::helpers::{Helper, Len, Returns};

use super::{Abstract, Detail, Kinds, Maps};

#[derive(Clone, PartialEq)]
pub struct State {
    /// The registers of each function on the call stack, the present one last.
    frames: Vec<[Abstract; 11]>,
    /// The stack slots that may hold pointers, by depth and offset.
    spills: BTreeMap<(usize, i64), Abstract>,
    /// What may have been spilled to a slot that is not known.
    anywhere: Abstract,
    /// What the stacks of callers outside the analysis may hold.
    outside: Abstract,
}

impl State {
    /// At the program's entry.
    pub fn of_program() -> Self {
        Self::new(Abstract::NUMBER).entering(&[Abstract::pointer(Kinds::CONTEXT)])
    }

    /// At the entry of a function whose callers are unknown.
    pub fn of_function() -> Self {
        Self::new(Abstract::ANYTHING).entering(&[Abstract::ANYTHING; 5])
    }

    /// At a call with these arguments, and nothing else known.
    pub fn of_call(args: &[Abstract]) -> Self {
        Self::new(Abstract::ANYTHING).entering(args)
    }

    fn new(outside: Abstract) -> Self {
        Self { frames: Vec::new(), spills: BTreeMap::new(), anywhere: Abstract::NUMBER, outside }
    }

    pub fn reg(&self, reg: Reg) -> Abstract {
        self.frames[self.frames.len() - 1][reg]
    }

    pub fn operand(&self, operand: Operand) -> Abstract {
        match operand {
            Operand::Reg(reg) => self.reg(reg),
            Operand::Imm(imm) => Abstract::exact(Detail::Constant(imm.into())),
        }
    }

    pub fn args(&self) -> [Abstract; 5] {
        std::array::from_fn(|index| self.reg(index + 1))
    }

    pub fn address(&self, access: Access) -> Abstract {
        self.reg(access.base).moved(Some(access.offset.into()))
    }

    /// How many bytes a buffer of the helper that is being called has, if that is known.
    pub fn known_len(&self, len: Len, program: &Relocated) -> Option<u32> {
        let of_maps = |size: fn(uxdp_maps::MapDef) -> u32| {
            let mut sizes = self.reg(1).maps.definitions(program).map(size);
            sizes.next().filter(|first| sizes.all(|size| size == *first))
        };
        match len {
            Len::Key => of_maps(|def| def.key_size),
            Len::Value => of_maps(|def| def.value_size),
            Len::Fixed(len) => Some(len),
            Len::Arg(index) => self.reg(index + 1).constant().map(|len| len as u32),
        }
    }

    fn set(&mut self, reg: Reg, value: Abstract) {
        let depth = self.frames.len() - 1;
        self.frames[depth][reg] = value;
    }

    pub fn entering(mut self, args: &[Abstract]) -> Self {
        let mut regs = [Abstract::NUMBER; 11];
        regs[1..=args.len()].copy_from_slice(args);
        regs[FRAME_POINTER] = Abstract::exact(Detail::Stack { depth: self.frames.len(), offset: 0 });
        self.frames.push(regs);
        self
    }

    /// The caller's state, still with the arguments of its call.
    pub fn leaving(mut self) -> Self {
        self.frames.pop();
        self.spills.split_off(&(self.frames.len(), i64::MIN));
        self
    }

    /// After a call that returned `result`.
    pub fn returning(mut self, result: Abstract) -> Self {
        self.finish_call(result);
        self
    }

    /// With the second half of a subprogram's result, which is in r2 if it has 128 bits.
    pub fn with_high_half(mut self, value: Abstract) -> Self {
        self.set(2, value);
        self
    }

    fn finish_call(&mut self, result: Abstract) {
        (1..=5).for_each(|reg| self.set(reg, Abstract::NUMBER));
        self.set(0, result);
    }

    /// After a call of a function outside the analysis, which may have spilled into these stacks.
    pub fn after_unknown_call(mut self, result: Abstract) -> Self {
        if self.args().iter().any(|arg| arg.pointees().has(Kinds::STACK)) {
            self.anywhere = Abstract::ANYTHING;
        }
        self.returning(result)
    }

    /// The arguments that `bpf_loop` or `bpf_for_each_map_elem` passes to its callback.
    pub fn callback_args(&self, helper: Helper) -> Vec<Abstract> {
        let (map, context) = (self.reg(1), self.reg(3));
        match helper {
            Helper::Loop => vec![Abstract::NUMBER, context],
            _ => vec![
                map,
                Abstract::pointer(Kinds::MEMORY),
                Abstract::of_maps(Kinds::VALUE, map.maps),
                context,
            ],
        }
    }

    /// Widens this state to cover `other`, and tells if that changed it.
    pub fn absorb(&mut self, other: &Self) -> bool {
        let before = self.clone();
        self.frames
            .iter_mut()
            .flatten()
            .zip(other.frames.iter().flatten())
            .for_each(|(own, other)| *own = own.join(*other));
        for (slot, value) in &other.spills {
            self.spills.entry(*slot).and_modify(|own| *own = own.join(*value)).or_insert(*value);
        }
        self.anywhere = self.anywhere.join(other.anywhere);
        *self != before
    }

    /// What a load yields.
    pub fn loaded(&self, from: Access) -> Abstract {
        let address = self.address(from);
        match (from.bytes, address.detail) {
            (4, _) if address.pointees() == Kinds::CONTEXT && from.offset >= 12 => Abstract::NUMBER,
            (4, _) if address.pointees() == Kinds::CONTEXT && from.offset == 4 => {
                Abstract::exact(Detail::PacketEnd)
            }
            (4, _) if address.pointees() == Kinds::CONTEXT && from.offset == 0 => {
                Abstract::exact(Detail::Packet { offset: 0 })
            }
            (4, _) if address.pointees().has(Kinds::CONTEXT) => Abstract::pointer(Kinds::PACKET),
            (8, Detail::Stack { depth, offset }) => {
                self.spills.get(&(depth, offset)).map_or(self.anywhere, |spill| spill.join(self.anywhere))
            }
            (8, _) if address.pointees().has(Kinds::STACK) => {
                self.spills.values().fold(self.anywhere.join(self.outside), |all, spill| all.join(*spill))
            }
            _ => Abstract::NUMBER,
        }
    }

    fn store(&mut self, to: Access, value: Abstract) {
        let (address, is_spill) = (self.address(to), to.bytes == 8 && !value.is_number());
        match address.detail {
            Detail::Stack { depth, offset } if is_spill => _ = self.spills.insert((depth, offset), value),
            Detail::Stack { depth, offset } => _ = self.spills.remove(&(depth, offset & !7)),
            _ if is_spill && address.pointees().has(Kinds::STACK) => {
                self.anywhere = self.anywhere.join(value)
            }
            _ => {}
        }
    }

    /// Steps over an instruction that does not transfer control.
    pub fn step(&mut self, op: Op, helper: Option<Helper>, program: &Relocated) {
        let named = |map: usize| Maps { named: 1 << map, inner: 0 };
        match op {
            Op::Alu { op, wide, dst, src } => {
                let (left, right) = (self.reg(dst), self.operand(src));
                let result = match (op, wide) {
                    (Alu::Move, true) => right,
                    (Alu::Move, false) => Abstract::exact(
                        right
                            .constant()
                            .map_or(Detail::Unknown, |value| Detail::Constant((value as u32).into())),
                    ),
                    (Alu::Add, true) => left.plus(right),
                    // The difference of two pointers is a number, but either may be one already.
                    (Alu::Sub, true) => left.moved(right.constant().map(i64::wrapping_neg)),
                    _ => Abstract::NUMBER,
                };
                self.set(dst, result);
            }
            Op::Endian { dst, .. } => self.set(dst, Abstract::NUMBER),
            Op::Constant { dst, value } => self.set(dst, Abstract::exact(Detail::Constant(value as i64))),
            Op::Map { dst, map } => self.set(dst, Abstract::of_maps(Kinds::MAP, named(map))),
            Op::MapValue { dst, map, .. } => self.set(dst, Abstract::of_maps(Kinds::VALUE, named(map))),
            Op::Function { dst, start } => self.set(dst, Abstract::exact(Detail::Function { start })),
            Op::Load { dst, from, .. } => self.set(dst, self.loaded(from)),
            Op::Store { to, src, .. } => self.store(to, self.operand(src)),
            Op::Atomic { op, fetch: true, at, src } => {
                self.set(if op == Atomic::CompareExchange { 0 } else { src }, self.loaded(at))
            }
            _ => helper.into_iter().for_each(|helper| self.finish_call(self.helper_result(helper, program))),
        }
    }

    pub fn helper_result(&self, helper: Helper, program: &Relocated) -> Abstract {
        let maps = self.reg(1).maps;
        match helper.returns() {
            Returns::Scalar => Abstract::NUMBER,
            Returns::FirstArgument => self.reg(1),
            Returns::Record => Abstract::pointer(Kinds::MEMORY),
            // It may be the buffer on the stack, but the verifier reads no pointer through it.
            Returns::Slice => Abstract::pointer(Kinds::MEMORY),
            Returns::Element => {
                let outer = (0..program.maps.len())
                    .filter(|index| program.maps[*index].inner.is_some())
                    .fold(0, |bits, index| bits | 1 << index)
                    & maps.named;
                let values = Maps { named: maps.named & !outer, ..maps };
                let kinds = match (outer != 0, values != Maps::default()) {
                    (true, true) => Kinds::MAP.with(Kinds::VALUE),
                    (true, false) => Kinds::MAP,
                    (false, _) => Kinds::VALUE,
                };
                Abstract::of_maps(kinds, Maps { inner: values.inner | outer, ..values })
            }
        }
    }
}
