//! From the steps of a program's source to IR for this machine, with the same helpers as instructions get.
//!
//! Whatever may be a pointer is kept as one, even if the source has it in 32 bits.

use inkwell::IntPredicate::{self, *};
use inkwell::values::BasicValue;
use inkwell::{AtomicOrdering, types::BasicTypeEnum};
use uxdp_core::Action;
use uxdp_core::insn::{Alu, Condition};
use uxdp_vm::helpers::Helper;

use super::Lifter;
use super::control::odds;
use crate::analysis::{Abstract, Detail, Kinds, State};
use crate::debug::{Place, Scope};
use crate::ir::{Block, Built, Int, Ir, Load, Odds, Ptr, Value};
use crate::source::{Activation, BlockId, Exit, Function, Operand, Source, Step, ValueId};

/// One activation, while it is being expanded.
struct Expansion<'a, 'c> {
    ir: &'a Ir<'c>,
    source: &'a Source,
    activation: &'a Activation,
    function: &'a Function,
    scope: Scope<'c>,
    values: Vec<Option<Value<'c>>>,
    /// Where each phi's operand is left by the block that comes before it.
    phis: Vec<Option<Ptr<'c>>>,
    blocks: Vec<Block<'c>>,
    result: Ptr<'c>,
    returned: Block<'c>,
}

impl<'a, 'c> Expansion<'a, 'c> {
    fn place(&self, id: ValueId) -> Place<'a> {
        let (file, line) = self.function.lines[id];
        Place { file: &self.source.files[file], line, column: 0 }
    }

    fn known(&self, operand: Operand) -> Abstract {
        self.activation.known(operand)
    }

    fn type_of(&self, known: Abstract, bits: u32) -> BasicTypeEnum<'c> {
        if known.is_address() { self.ir.ptr_type().into() } else { self.ir.int_type(bits.max(1)).into() }
    }

    fn value_type(&self, id: ValueId) -> BasicTypeEnum<'c> {
        self.type_of(self.known(Operand::Value(id)), self.function.steps[id].1)
    }

    /// A result has up to 128 bits.
    fn result_type(&self) -> BasicTypeEnum<'c> {
        self.type_of(self.activation.result, 128)
    }

    fn convert(&self, value: impl BasicValue<'c>, to: BasicTypeEnum<'c>) -> Value<'c> {
        match (value.as_basic_value_enum(), to) {
            (value, BasicTypeEnum::IntType(to)) => {
                self.ir.resize(self.ir.int(value), to.get_bit_width()).into()
            }
            (Value::IntValue(number), _) => self.ir.ptr(self.ir.resize(number, 64)).into(),
            (pointer, _) => pointer,
        }
    }

    fn give(&self, value: impl BasicValue<'c>) {
        self.ir.store(self.result, self.convert(value, self.result_type()), None);
        self.ir.jump(self.returned);
    }
}

fn packet_odds(predicate: IntPredicate, left: Abstract, right: Abstract) -> Odds {
    match predicate {
        UGT | UGE => odds(Condition::Greater, left, right),
        ULT | ULE => odds(Condition::Less, left, right),
        _ => Odds::Unknown,
    }
}

impl<'c> Lifter<'_, 'c> {
    pub fn lift_source(mut self, source: &Source) {
        let result = self.expand(source, 0, self.scopes[0], &[self.frame.into()]);
        self.ir.ret(Some(self.ir.resize(self.ir.int(result), 64)));
    }

    /// Expands the function that a step calls, or passes as a callback.
    fn expand_callee(&mut self, own: &Expansion<'_, 'c>, id: ValueId, args: &[Value<'c>]) -> Value<'c> {
        let (debug, callee) = (&self.shared.debug, own.activation.callees[&id]);
        let name = &own.source.functions[own.source.activations[callee].function].name;
        let result = self.expand(own.source, callee, debug.inline(name, own.scope, own.place(id)), args);
        debug.set(own.scope, own.place(id));
        result
    }

    fn expand(
        &mut self,
        source: &Source,
        activation: usize,
        scope: Scope<'c>,
        args: &[Value<'c>],
    ) -> Value<'c> {
        let (ir, activation) = (self.ir, &source.activations[activation]);
        let function = &source.functions[activation.function];
        let mut own = Expansion {
            ir,
            source,
            activation,
            function,
            scope,
            values: vec![None; function.steps.len()],
            phis: vec![None; function.steps.len()],
            blocks: function.blocks.iter().map(|_| ir.block("")).collect(),
            result: ir.null(),
            returned: ir.block("returned"),
        };
        own.result = ir.variable(own.result_type());
        for (id, (step, _)) in function.steps.iter().enumerate() {
            match step {
                Step::Parameter => {
                    own.values[id] = Some(
                        own.convert(args.get(id).copied().unwrap_or(ir.word(0).into()), own.value_type(id)),
                    )
                }
                Step::Phi(_) => own.phis[id] = Some(ir.variable(own.value_type(id))),
                _ => {}
            }
        }
        ir.jump(own.blocks[0]);
        for (block, (steps, exit)) in function.blocks.iter().enumerate() {
            ir.enter(own.blocks[block]);
            for id in steps.clone() {
                self.shared.debug.set(scope, own.place(id));
                own.values[id] = Some(own.convert(self.step(&own, id), own.value_type(id)));
            }
            self.feed_phis(&own, block, exit);
            self.leave_block(&own, exit);
        }
        ir.enter(own.returned);
        ir.load_as(own.result_type(), own.result, Load::Private, None)
    }

    fn value(&self, own: &Expansion<'_, 'c>, operand: Operand) -> Value<'c> {
        let (ir, shared) = (self.ir, self.shared);
        match operand {
            Operand::Value(id) => own.values[id].expect("a value's block comes before those that use it"),
            Operand::Number { bits, value } => ir.resize(ir.word(value), bits.max(1)).into(),
            Operand::Map(map) => shared.map(map).into(),
            Operand::Variable { map, offset } => ir.offset(shared.first_value(map), offset as u64).into(),
            Operand::Constant { section, offset } => {
                let start =
                    shared.global(&format!("literals_{section}"), Some(&own.source.constants[section]));
                ir.offset(start, offset as u64).into()
            }
            Operand::Function { start, .. } => ir.word(start as u64).into(),
        }
    }

    fn number(&self, own: &Expansion<'_, 'c>, operand: Operand) -> Int<'c> {
        self.ir.resize(self.ir.int(self.value(own, operand)), own.function.bits(operand).max(1))
    }

    fn address(&self, own: &Expansion<'_, 'c>, operand: Operand) -> Ptr<'c> {
        self.ir.ptr(own.convert(self.value(own, operand), self.ir.ptr_type().into()))
    }

    fn trap(&self) {
        self.ir.ret(Some(self.ir.word(Action::Aborted as u64)));
    }

    fn step(&mut self, own: &Expansion<'_, 'c>, id: ValueId) -> Value<'c> {
        let (ir, (step, bits)) = (self.ir, &own.function.steps[id]);
        let (number, address) =
            (|operand: &Operand| self.number(own, *operand), |operand: &Operand| self.address(own, *operand));
        match step {
            Step::Parameter | Step::Phi(_) => {
                ir.load_as(own.value_type(id), own.phis[id].unwrap_or(ir.null()), Load::Private, None)
            }
            Step::Allocate { size } => {
                let buffer = ir.buffer(*size);
                ir.zero(buffer, *size as u64);
                buffer.into()
            }
            Step::Load { from } => match own.known(*from) {
                Abstract { detail: Detail::Context { offset }, .. } => {
                    self.context_field(offset as usize / 4, false)
                }
                known => {
                    ir.load_as(own.value_type(id), address(from), self.load_mode(known), self.tag(known))
                }
            },
            Step::Store { to, value } => {
                let (known, is_whole) = (own.known(*to), own.function.bits(*value) == 64);
                let value = if is_whole { self.value(own, *value) } else { number(value).into() };
                let is_shared = known.pointees().has(Kinds::VALUE.with(Kinds::MEMORY));
                ir.store(address(to), value, self.tag(known)).set_volatile(is_shared).built();
                value
            }
            // The verifier keeps a packet's pointers from wrapping, and loops over it need that known.
            Step::Offset { base, bytes, is_inside: true } if own.known(*base).pointees() == Kinds::PACKET => {
                ir.inside(address(base), number(bytes)).into()
            }
            Step::Offset { base, bytes, .. } => self.operate(own, Alu::Add, *base, *bytes),
            Step::Alu { op, left, right } => self.operate(own, *op, *left, *right),
            Step::Compare { predicate, left, right } => {
                if [left, right].iter().any(|side| own.known(**side).is_address()) {
                    ir.builder.build_int_compare(*predicate, address(left), address(right), "").built().into()
                } else {
                    ir.compare(number(left), *predicate, number(right)).into()
                }
            }
            Step::Select { condition, then, otherwise } => {
                let [then, otherwise] =
                    [then, otherwise].map(|side| own.convert(self.value(own, *side), own.value_type(id)));
                ir.builder.build_select(number(condition), then, otherwise, "").built()
            }
            Step::Resize { value, .. } if own.known(Operand::Value(id)).is_address() => {
                self.value(own, *value)
            }
            Step::Resize { value, is_signed: true } => {
                ir.sign_extend(number(value), own.function.bits(*value), *bits).into()
            }
            Step::Resize { value, .. } => number(value).into(),
            Step::Intrinsic { name, args } => {
                ir.intrinsic(name, &args.iter().map(number).collect::<Vec<_>>()).into()
            }
            Step::Atomic { op, at, value } => ir
                .builder
                .build_atomicrmw(*op, address(at), number(value), AtomicOrdering::SequentiallyConsistent)
                .built()
                .into(),
            Step::CompareExchange { at, expected, new } => {
                self.compare_exchange(address(at), number(expected), number(new)).into()
            }
            Step::Fence => {
                ir.fence();
                ir.word(0).into()
            }
            Step::Trap => {
                self.trap();
                ir.enter(ir.block("unreached"));
                ir.word(0).into()
            }
            Step::Call { args, .. } => {
                let args: Vec<_> = args.iter().map(|arg| self.value(own, *arg)).collect();
                self.expand_callee(own, id, &args)
            }
            Step::Helper { helper, args } => self.call_helper(own, id, *helper, args),
        }
    }

    fn operate(&self, own: &Expansion<'_, 'c>, op: Alu, left: Operand, right: Operand) -> Value<'c> {
        let (ir, bits) = (self.ir, own.function.bits(left));
        let [first, second] = [left, right].map(|side| self.number(own, side));
        match (op, bits, own.known(left).is_address(), own.known(right).is_address()) {
            (Alu::Add, 64, true, false) => ir.offset(self.address(own, left), second).into(),
            (Alu::Add, 64, false, true) => ir.offset(self.address(own, right), first).into(),
            (Alu::Sub, 64, true, false) => {
                ir.offset(self.address(own, left), ir.sub(ir.word(0), second)).into()
            }
            // BPF shifts in a whole register, and takes the amount modulo its width.
            (Alu::ShiftLeft | Alu::ShiftRight | Alu::SignedShiftRight, ..) => {
                let width = bits.next_power_of_two().max(if own.source.has_half_registers { 32 } else { 64 });
                let first = if op == Alu::SignedShiftRight {
                    ir.sign_extend(first, bits, width)
                } else {
                    ir.resize(first, width)
                };
                self.arithmetic(op, first, ir.resize(second, width), width).into()
            }
            _ => self.arithmetic(op, first, second, bits).into(),
        }
    }

    fn call_helper(
        &mut self,
        own: &Expansion<'_, 'c>,
        id: ValueId,
        helper: Helper,
        operands: &[Operand],
    ) -> Value<'c> {
        let (ir, args) = (self.ir, std::array::from_fn(|index| self.value(own, operands[index])));
        // To the helpers a place on the stack would mean the instructions' stack.
        let known = |operand: &Operand| match own.known(*operand) {
            known @ Abstract { detail: Detail::Stack { .. }, .. } => known.moved(None),
            known => known,
        };
        let state = State::of_call(&operands.iter().map(known).collect::<Vec<_>>());
        self.attribute_to_helper(own.scope, own.place(id), helper, &state);
        match helper {
            Helper::TailCall => {
                let failed = ir.block("");
                own.give(self.call_program(self.slot_target(state.reg(2), args[1], args[2], failed)));
                ir.enter(failed);
                ir.word(0).into()
            }
            Helper::Loop | Helper::ForEach => {
                let (iteration, args) = self.begin_iteration(helper, args);
                let verdict = self.expand_callee(own, id, &args);
                self.end_iteration(iteration, ir.int(verdict)).into()
            }
            _ => {
                (1..).zip(args).for_each(|(reg, arg)| self.set(reg, arg));
                self.helper(&state, helper)
            }
        }
    }

    fn feed_phis(&self, own: &Expansion<'_, 'c>, block: BlockId, exit: &Exit) {
        for id in exit.successors().into_iter().flat_map(|next| own.function.blocks[next].0.clone()) {
            if let ((Step::Phi(incoming), _), Some(variable)) = (&own.function.steps[id], own.phis[id])
                && let Some((_, value)) = incoming.iter().find(|(from, _)| *from == block)
            {
                self.ir.store(variable, own.convert(self.value(own, *value), own.value_type(id)), None);
            }
        }
    }

    fn leave_block(&self, own: &Expansion<'_, 'c>, exit: &Exit) {
        match exit {
            Exit::Jump(to) => self.ir.jump(own.blocks[*to]),
            Exit::Branch { condition, then, otherwise } => {
                self.branch_on(own, *condition, own.blocks[*then], own.blocks[*otherwise], 4)
            }
            Exit::Switch { value, default, cases } => {
                let cases: Vec<_> =
                    cases.iter().map(|(case, to)| (self.number(own, *case), own.blocks[*to])).collect();
                self.ir.builder.build_switch(self.number(own, *value), own.blocks[*default], &cases).built();
            }
            Exit::Return(value) => own.give(self.value(own, *value)),
            Exit::Trap => self.trap(),
        }
    }

    /// Takes a combined condition apart, up to `depth` levels, so that each bounds check in it gets its odds.
    fn branch_on(
        &self,
        own: &Expansion<'_, 'c>,
        condition: Operand,
        then: Block<'c>,
        otherwise: Block<'c>,
        depth: u32,
    ) {
        const FALSE: Operand = Operand::Number { bits: 1, value: 0 };
        const TRUE: Operand = Operand::Number { bits: 1, value: 1 };
        let step = if let Operand::Value(id) = condition { &own.function.steps[id].0 } else { &Step::Trap };
        let (first, second, needs_both) = match *step {
            Step::Alu { op: op @ (Alu::And | Alu::Or), left, right } if depth > 0 => {
                (left, right, op == Alu::And)
            }
            Step::Select { condition, then, otherwise: FALSE } if depth > 0 => (condition, then, true),
            Step::Select { condition, then: TRUE, otherwise } if depth > 0 => (condition, otherwise, false),
            Step::Compare { predicate, left, right } => {
                let odds = packet_odds(predicate, own.known(left), own.known(right));
                return self.ir.branch(self.number(own, condition), then, otherwise, odds);
            }
            _ => return self.ir.branch(self.number(own, condition), then, otherwise, Odds::Unknown),
        };
        let undecided = self.ir.block("");
        let (if_true, if_false) = if needs_both { (undecided, otherwise) } else { (then, undecided) };
        self.branch_on(own, first, if_true, if_false, depth - 1);
        self.ir.enter(undecided);
        self.branch_on(own, second, then, otherwise, depth - 1);
    }
}
