//! Finds what each of the source's values may point to, as `analysis` does for registers.
//!
//! That tells which loads are of the context, whose 32-bit fields are whole pointers, and which
//! map each helper gets. A program is refused if any access remains unclear.

use std::collections::HashMap;

use uxdp_core::Relocated;
use uxdp_core::insn::{Alu, MAX_CALL_DEPTH};
use uxdp_vm::helpers::Helper;

use super::{Exit, Operand, Source, Step, ValueId};
use crate::analysis::{Abstract, Detail, Kinds, Maps, State};

/// The most steps that a program may have once its calls are expanded. It bounds the time to compile.
const MAX_STEPS: usize = 100_000;

/// One expansion of a function.
#[derive(Debug)]
pub struct Activation {
    pub function: usize,
    values: Vec<Option<Abstract>>,
    pub result: Abstract,
    /// The activation for each call or callback.
    pub callees: HashMap<ValueId, usize>,
}

impl Activation {
    fn get(&self, operand: Operand) -> Option<Abstract> {
        let named = |map: usize| Maps { named: 1 << map, inner: 0 };
        Some(match operand {
            Operand::Value(id) => self.values[id]?,
            Operand::Number { value, .. } => Abstract::exact(Detail::Constant(value as i64)),
            Operand::Map(map) => Abstract::of_maps(Kinds::MAP, named(map)),
            Operand::Variable { map, .. } => Abstract::of_maps(Kinds::VALUE, named(map)),
            Operand::Constant { .. } => Abstract::pointer(Kinds::CONSTANT),
            Operand::Function { start, .. } => Abstract::exact(Detail::Function { start }),
        })
    }

    /// What is known of an operand. A stack's `depth` stands for one allocation.
    pub fn known(&self, operand: Operand) -> Abstract {
        self.get(operand).unwrap_or(Abstract::NUMBER)
    }
}

struct Analysis<'a> {
    source: &'a Source,
    program: &'a Relocated,
    activations: Vec<Activation>,
    steps: usize,
    allocations: HashMap<(usize, ValueId), usize>,
    /// The pointers that are ever stored in each place on the stack, or in one that is not known.
    spills: HashMap<Option<(usize, i64)>, Abstract>,
    has_changed: bool,
}

pub(super) fn analyse(source: &Source, program: &Relocated) -> Result<Vec<Activation>, String> {
    let (activations, allocations, spills) = Default::default();
    let mut analysis =
        Analysis { source, program, activations, steps: 0, allocations, spills, has_changed: true };
    analysis.activate(0)?;
    while std::mem::take(&mut analysis.has_changed) {
        analysis.visit(0, &[Abstract::exact(Detail::Context { offset: 0 })], 0)?;
    }
    analysis.activations.iter().try_for_each(|activation| check_accesses(source, activation))?;
    Ok(analysis.activations)
}

fn check_accesses(source: &Source, activation: &Activation) -> Result<(), String> {
    let is_clear = |(step, bits): &(Step, u32)| {
        let (Step::Load { from: address }
        | Step::Store { to: address, .. }
        | Step::Atomic { at: address, .. }
        | Step::CompareExchange { at: address, .. }) = step
        else {
            return true;
        };
        let known = activation.known(*address);
        match known.detail {
            Detail::Context { offset } => matches!((step, bits, offset % 4), (Step::Load { .. }, 32, 0)),
            // Null, in code that never runs.
            Detail::Constant(_) => true,
            _ => known.is_address() && !known.pointees().has(Kinds::CONTEXT.with(Kinds::MAP)),
        }
    };
    let steps = &source.functions[activation.function].steps;
    steps
        .iter()
        .all(is_clear)
        .then_some(())
        .ok_or("uxdp cannot tell what one of its IR's pointers points to".into())
}

fn stack_place(address: Abstract) -> Option<(usize, i64)> {
    if let Detail::Stack { depth, offset } = address.detail { Some((depth, offset)) } else { None }
}

impl Analysis<'_> {
    fn activate(&mut self, function: usize) -> Result<usize, String> {
        let count = self.source.functions[function].steps.len();
        self.steps += count + 1;
        if self.steps > MAX_STEPS {
            return Err("its IR is too large once its calls are expanded".into());
        }
        self.activations.push(Activation {
            function,
            values: vec![None; count],
            result: Abstract::NUMBER,
            callees: HashMap::new(),
        });
        Ok(self.activations.len() - 1)
    }

    fn widen(&mut self, activation: usize, id: ValueId, value: Abstract) {
        let known = &mut self.activations[activation].values[id];
        let wider = Some(known.map_or(value, |known| known.join(value)));
        self.has_changed |= std::mem::replace(known, wider) != wider;
    }

    fn call(
        &mut self,
        (caller, id): (usize, ValueId),
        function: usize,
        args: &[Abstract],
        depth: usize,
    ) -> Result<Abstract, String> {
        if depth == MAX_CALL_DEPTH {
            return Err("its IR's calls nest too deeply".into());
        }
        let callee = match self.activations[caller].callees.get(&id) {
            Some(callee) => *callee,
            None => self.activate(function)?,
        };
        self.activations[caller].callees.insert(id, callee);
        self.visit(callee, args, depth + 1).map(|()| self.activations[callee].result)
    }

    fn loaded(&self, address: Abstract, bits: u32) -> Abstract {
        let spilled = |place| self.spills.get(&place).copied().unwrap_or(Abstract::NUMBER);
        match (address.detail, stack_place(address)) {
            (Detail::Context { offset: 4 }, _) => Abstract::exact(Detail::PacketEnd),
            (Detail::Context { offset: 0 | 8 }, _) => Abstract::pointer(Kinds::PACKET),
            _ if bits != 64 || !address.pointees().has(Kinds::STACK) => Abstract::NUMBER,
            (_, Some(place)) => spilled(Some(place)).join(spilled(None)),
            (_, None) => self.spills.values().fold(Abstract::NUMBER, |all, spill| all.join(*spill)),
        }
    }

    fn store(&mut self, address: Abstract, value: Abstract) {
        if address.pointees().has(Kinds::STACK) && !value.is_number() {
            let before = self.spills.get(&stack_place(address)).copied();
            let after = before.map_or(value, |before| before.join(value));
            self.spills.insert(stack_place(address), after);
            self.has_changed |= before != Some(after);
        }
    }

    fn helper(
        &mut self,
        here: (usize, ValueId),
        helper: Helper,
        operands: &[Operand],
        depth: usize,
    ) -> Result<Abstract, String> {
        let args: Vec<_> = operands.iter().map(|arg| self.activations[here.0].known(*arg)).collect();
        let state = State::of_call(&args);
        match (helper, operands[1]) {
            (Helper::Loop | Helper::ForEach, Operand::Function { index, .. }) => {
                self.call(here, index, &state.callback_args(helper), depth).map(|_| Abstract::NUMBER)
            }
            (Helper::Loop | Helper::ForEach, _) => Err("its IR chooses a callback while it runs".into()),
            _ => Ok(state.helper_result(helper, self.program)),
        }
    }

    fn visit(&mut self, activation: usize, args: &[Abstract], depth: usize) -> Result<(), String> {
        let function = &self.source.functions[self.activations[activation].function];
        for (id, (step, bits)) in function.steps.iter().enumerate() {
            let own = &self.activations[activation];
            let known = |operand: &Operand| own.known(*operand);
            let value = match step {
                Step::Parameter => args.get(id).copied().unwrap_or(Abstract::NUMBER),
                Step::Phi(incoming) => incoming
                    .iter()
                    .filter_map(|(_, value)| own.get(*value))
                    .reduce(Abstract::join)
                    .unwrap_or(Abstract::NUMBER),
                Step::Select { then, otherwise, .. } => known(then).join(known(otherwise)),
                Step::Allocate { .. } => {
                    let next = self.allocations.len();
                    Abstract::exact(Detail::Stack {
                        depth: *self.allocations.entry((activation, id)).or_insert(next),
                        offset: 0,
                    })
                }
                Step::Load { from } => self.loaded(known(from), *bits),
                Step::Store { to, value, .. } if function.bits(*value) == 64 => {
                    self.store(known(to), known(value));
                    Abstract::NUMBER
                }
                Step::Offset { base: left, bytes: right, .. } | Step::Alu { op: Alu::Add, left, right }
                    if *bits == 64 =>
                {
                    known(left).plus(known(right))
                }
                Step::Alu { op: Alu::Sub, left, right } if *bits == 64 && known(right).is_number() => {
                    known(left).moved(known(right).constant().map(i64::wrapping_neg))
                }
                // Only a field of the context is a pointer in fewer bits.
                Step::Resize { value, .. } if *bits == 64 && !known(value).is_number() => known(value),
                Step::Call { function, args } => {
                    let args: Vec<_> = args.iter().map(known).collect();
                    self.call((activation, id), *function, &args, depth)?
                }
                Step::Helper { helper, args } => self.helper((activation, id), *helper, args, depth)?,
                _ => Abstract::NUMBER,
            };
            self.widen(activation, id, value);
        }
        let own = &mut self.activations[activation];
        let returned = |(_, exit): &(_, Exit)| {
            if let Exit::Return(value) = exit { Some(own.known(*value)) } else { None }
        };
        own.result = function.blocks.iter().filter_map(returned).fold(own.result, Abstract::join);
        Ok(())
    }
}
