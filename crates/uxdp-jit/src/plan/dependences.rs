//! The dependences between a path's instructions, from which each key's backward slice is taken.
//!
//! An early stage leaves out all that its lookups do not need, and that includes most guards. It is as safe as the
//! program, because an access needs the guards that the verifier can have relied on:
//!
//! - a load from the packet needs the comparisons of packet pointers before it, or just one that shows it to be inside;
//! - the use of a lookup's result needs the tests of that result;
//! - a pointer that moves by a variable needs every guard before it;
//! - so does a load in the arms of a branch, because any guard may have shown that it never runs.
//!
//! A stage also leaves out the loops and calls that a plan does not see into, and with them their guards. So behind
//! such code it makes no access that may have needed one of those.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use uxdp_core::insn::{Alu, Atomic, Condition, FRAME_POINTER, Op, Operand, Reg};
use uxdp_core::{MAX_LINEAR, Relocated};
use uxdp_vm::helpers::{Arg, Helper};

use crate::analysis::{Abstract, Detail, Instruction, Kinds, State};

/// An index into [`Steps`].
pub type Id = usize;
/// What needs nothing to have run.
pub const GIVEN: Id = 0;
/// What no early stage can compute.
pub const OPAQUE: Id = 1;
/// The stage of what is [`OPAQUE`].
pub const NEVER: usize = usize::MAX;

/// A node, and the position of one of its instructions.
pub type NodePc = (usize, usize);

#[derive(Default)]
struct Step {
    /// None for one that only stands for what it needs.
    place: Option<NodePc>,
    needs: Vec<Id>,
    /// The first stage that can have its result.
    stage: usize,
    /// If its result is a pointer, the lookup that it comes from, or [`GIVEN`].
    origin: Option<Id>,
}

/// The dependence graph of the whole tree.
pub struct Steps(Vec<Step>);

impl Steps {
    pub fn new() -> Self {
        Self(vec![Step::default(), Step { stage: NEVER, ..Step::default() }])
    }

    pub fn add(&mut self, place: Option<NodePc>, needs: Vec<Id>) -> Id {
        let stage = needs.iter().map(|need| self.stage(*need)).max().unwrap_or(0);
        self.0.push(Step { place, needs, stage, origin: None });
        self.0.len() - 1
    }

    /// The pointer that a lookup returns, which stages have from `stage` on.
    pub fn add_result(&mut self, lookup: Id, stage: usize) -> Id {
        self.0.push(Step { place: None, needs: vec![lookup], stage, origin: Some(self.0.len()) });
        self.0.len() - 1
    }

    pub fn stage(&self, step: Id) -> usize {
        self.0[step].stage
    }

    /// The instructions that these steps are or need.
    pub fn closure(&self, mut pending: Vec<Id>) -> HashSet<NodePc> {
        let mut seen = HashSet::new();
        while let Some(step) = pending.pop() {
            if seen.insert(step) {
                pending.extend(&self.0[step].needs);
            }
        }
        seen.into_iter().filter_map(|step| self.0[step].place).collect()
    }
}

/// The bytes of one function's stack.
type Bytes = Range<(usize, i64)>;

fn stack_bytes(pointer: Abstract, offset: u32, len: u32) -> Option<Bytes> {
    let Detail::Stack { depth, offset: start } = pointer.detail else { return None };
    let start = start.checked_add(offset.into())?;
    (pointer.pointees() == Kinds::STACK).then_some((depth, start)..(depth, start.checked_add(len.into())?))
}

/// At one point of a path: the reaching definition of each register and stack byte, and the guards so far.
#[derive(Clone)]
pub struct Definitions {
    /// For each function on the call stack.
    regs: Vec<[Id; FRAME_POINTER + 1]>,
    stack: BTreeMap<(usize, i64), Id>,
    /// For the other bytes of the stack.
    rest_of_stack: Id,
    /// The frame's ends.
    frame: Id,
    /// All comparisons of packet pointers so far.
    bounds: Id,
    /// How many bytes the frame is known to have, and the guard that shows it.
    length: (i64, Id),
    /// All tests so far of each lookup's result.
    tests: HashMap<Id, Id>,
    /// All guards so far.
    guards: Id,
    /// The results of lookups before this step may have been tested in code that stages leave out.
    first_usable: Id,
}

impl Definitions {
    pub fn at_entry() -> Self {
        let (stack, tests) = Default::default();
        Self {
            regs: vec![[GIVEN; _]],
            stack,
            rest_of_stack: GIVEN,
            frame: GIVEN,
            bounds: GIVEN,
            length: (0, GIVEN),
            tests,
            guards: GIVEN,
            first_usable: GIVEN,
        }
    }

    fn own_regs(&mut self) -> &mut [Id; FRAME_POINTER + 1] {
        let depth = self.regs.len() - 1;
        &mut self.regs[depth]
    }

    pub fn reg(&self, reg: Reg) -> Id {
        self.regs[self.regs.len() - 1][reg]
    }

    fn operand(&self, operand: Operand) -> Id {
        if let Operand::Reg(reg) = operand { self.reg(reg) } else { GIVEN }
    }

    pub fn set_result(&mut self, result: Id) {
        self.own_regs()[..=5].copy_from_slice(&[result, GIVEN, GIVEN, GIVEN, GIVEN, GIVEN]);
    }

    /// Follows a call or a return to the function at `depth`.
    pub fn move_to(&mut self, depth: usize) {
        let own = *self.own_regs();
        if depth >= self.regs.len() {
            self.regs.push(std::array::from_fn(|reg| if (1..=5).contains(&reg) { own[reg] } else { GIVEN }));
        } else if depth + 1 < self.regs.len() {
            self.regs.truncate(depth + 1);
            self.stack.split_off(&(depth + 1, i64::MIN));
            self.set_result(own[0]);
            self.own_regs()[2] = own[2];
        }
    }

    /// What makes it safe to use the pointer in a register.
    pub fn pointer(&self, steps: &Steps, reg: Reg) -> [Id; 2] {
        let tests = match steps.0[self.reg(reg)].origin {
            None | Some(GIVEN) => GIVEN,
            Some(origin) if origin < self.first_usable => OPAQUE,
            Some(origin) => self.tests.get(&origin).copied().unwrap_or(GIVEN),
        };
        [self.reg(reg), tests]
    }

    fn on_stack(&self, Range { start: (depth, start), end: (_, end) }: Bytes) -> Vec<Id> {
        (start..end).map(|at| self.stack.get(&(depth, at)).copied().unwrap_or(self.rest_of_stack)).collect()
    }

    /// What it takes to read `len` bytes, `offset` bytes behind `pointer`. That is a register plus a constant.
    pub fn memory(&self, steps: &Steps, base: Reg, pointer: Abstract, offset: u32, len: u32) -> Vec<Id> {
        match pointer.pointees() {
            Kinds::STACK => {
                stack_bytes(pointer, offset, len).map_or(vec![OPAQUE], |bytes| self.on_stack(bytes))
            }
            Kinds::CONTEXT => vec![self.frame],
            Kinds::PACKET => {
                let inside = 0..=self.length.0 - i64::from(offset + len);
                let is_inside =
                    matches!(pointer.detail, Detail::Packet { offset } if inside.contains(&offset));
                vec![self.reg(base), if is_inside { self.length.1 } else { self.bounds }]
            }
            Kinds::VALUE => self.pointer(steps, base).into(),
            _ => vec![OPAQUE],
        }
    }

    fn write(&mut self, pointer: Abstract, len: Option<u32>, step: Id) {
        match len.and_then(|len| stack_bytes(pointer, 0, len)) {
            Some(Range { start: (depth, start), end: (_, end) }) => {
                self.stack.extend((start..end).map(|at| ((depth, at), step)))
            }
            // A slice of a dynptr may be a buffer on the stack.
            None if pointer.pointees().has(Kinds::STACK.with(Kinds::MEMORY)) => {
                (self.stack, self.rest_of_stack) = (BTreeMap::new(), OPAQUE)
            }
            None => {}
        }
    }

    /// What an instruction needs, unless it is a call.
    fn needs(&self, steps: &Steps, op: Op, state: &State) -> Vec<Id> {
        match op {
            Op::Alu { op: Alu::Move | Alu::SignExtend(_), src, .. } => vec![self.operand(src)],
            Op::Alu { dst, src, .. } => {
                let (left, right) = (state.reg(dst), state.operand(src));
                let is_variable = (left.is_address() || right.is_address())
                    && left.constant().or(right.constant()).is_none();
                vec![self.reg(dst), self.operand(src), if is_variable { self.guards } else { GIVEN }]
            }
            Op::Endian { dst, .. } => vec![self.reg(dst)],
            Op::Load { from, .. } => self.memory(steps, from.base, state.address(from), 0, from.bytes),
            Op::Store { to, src, .. } if state.address(to).pointees().has(Kinds::STACK) => {
                vec![stack_bytes(state.address(to), 0, to.bytes).map_or(OPAQUE, |_| self.operand(src))]
            }
            Op::Branch { left, right, .. } => vec![self.reg(left), self.operand(right)],
            Op::Atomic { .. } | Op::MayGoto { .. } => vec![OPAQUE],
            _ => Vec::new(),
        }
    }

    fn record(&mut self, op: Op, state: &State, step: Id) {
        match op {
            Op::Store { to, .. } => self.write(state.address(to), Some(to.bytes), step),
            Op::Atomic { op, fetch, at, src } => {
                self.write(state.address(at), Some(at.bytes), OPAQUE);
                if fetch {
                    self.own_regs()[if op == Atomic::CompareExchange { 0 } else { src }] = OPAQUE;
                }
            }
            _ => destination(op).into_iter().for_each(|reg| self.own_regs()[reg] = step),
        }
    }

    /// Steps over an instruction that is no call and does not transfer control.
    pub fn instruction(
        &mut self,
        steps: &mut Steps,
        place: NodePc,
        op: Op,
        state: &State,
        program: &Relocated,
    ) {
        let needs = self.needs(steps, op, state);
        let mut after = state.clone();
        after.step(op, None, program);
        let (value, source) = match op {
            Op::Store { src, .. } => (state.operand(src), &needs[..]),
            // The last of these is the guards.
            _ => {
                (destination(op).map_or(Abstract::NUMBER, |reg| after.reg(reg)), &needs[..needs.len().min(2)])
            }
        };
        let origin = value
            .is_address()
            .then(|| source.iter().filter_map(|need| steps.0[*need].origin).max().unwrap_or(GIVEN));
        let step = steps.add(Some(place), needs);
        steps.0[step].origin = origin;
        self.record(op, state, step);
    }

    /// Steps over a helper that is no search.
    pub fn helper(
        &mut self,
        steps: &mut Steps,
        place: NodePc,
        helper: Helper,
        state: &State,
        program: &Relocated,
    ) {
        let has_one_buffer = !program.attach_type.fragments;
        let step = match helper {
            Helper::Cpu | Helper::NumaNode => steps.add(Some(place), Vec::new()),
            Helper::BufferLen if has_one_buffer => steps.add(Some(place), vec![self.frame]),
            Helper::AdjustHead | Helper::AdjustTail if has_one_buffer || helper == Helper::AdjustHead => {
                self.frame = steps.add(Some(place), vec![self.frame, self.reg(2)]);
                self.length = (0, GIVEN);
                self.frame
            }
            Helper::LoadBytes
                if state.reg(4).constant().is_some() && stack_bytes(state.reg(3), 0, 0).is_some() =>
            {
                steps.add(Some(place), vec![self.frame, self.reg(2), self.reg(4)])
            }
            _ => OPAQUE,
        };
        self.write_buffers(helper, state, program, step);
        self.set_result(step);
    }

    pub fn write_buffers(&mut self, helper: Helper, state: &State, program: &Relocated, step: Id) {
        for (index, arg) in helper.args().iter().enumerate() {
            match (*arg, arg.borrows()) {
                (Arg::Kept(len), _) | (_, Some((len, true))) => {
                    self.write(state.reg(index + 1), state.known_len(len, program), step)
                }
                _ => {}
            }
        }
    }

    /// Gives up all that may rest on a guard in code that stages leave out.
    pub fn lose_guards(&mut self, steps: &Steps) {
        (self.guards, self.bounds, self.first_usable) = (OPAQUE, OPAQUE, steps.0.len());
    }

    /// Gives up what an instruction writes, because stages leave it out. `is_own` says that it is in the
    /// present function, and `calls_unknown` that it calls one whose instructions are not known.
    pub fn leave_out(
        &mut self,
        (op, helper): Instruction,
        state: &State,
        program: &Relocated,
        (is_own, calls_unknown): (bool, bool),
    ) {
        let regs = *self.own_regs();
        self.record(op, state, OPAQUE);
        if let Some(helper) = helper {
            self.write_buffers(helper, state, program, OPAQUE);
        }
        if matches!(helper, Some(Helper::AdjustHead | Helper::AdjustTail)) {
            self.frame = OPAQUE;
        }
        if calls_unknown {
            state.args().into_iter().for_each(|arg| self.write(arg, None, OPAQUE));
        }
        if !is_own {
            *self.own_regs() = regs;
        } else if helper.is_some() || matches!(op, Op::Call { .. }) {
            self.own_regs()[..=5].fill(OPAQUE);
        }
    }

    /// Steps over a branch that a path takes one way.
    pub fn guard(&mut self, steps: &mut Steps, place: NodePc, op: Op, state: &State) -> Id {
        let Op::Branch { left, right, .. } = op else { return self.add_guard(steps, place, vec![OPAQUE]) };
        let regs = [left].into_iter().chain(if let Operand::Reg(reg) = right { Some(reg) } else { None });
        let step =
            self.add_guard(steps, place, regs.clone().flat_map(|reg| self.pointer(steps, reg)).collect());
        for origin in regs
            .filter_map(|reg| steps.0[self.reg(reg)].origin)
            .filter(|origin| *origin != GIVEN)
            .collect::<Vec<_>>()
        {
            self.tests.insert(origin, step);
        }
        if [state.reg(left), state.operand(right)].iter().all(|side| side.pointees().has(Kinds::PACKET)) {
            self.bounds = steps.add(None, vec![self.bounds, step]);
        }
        step
    }

    /// Notes what it says of the frame's length that `guard` has gone one way.
    pub fn learn_length(&mut self, guard: Id, op: Op, state: &State, is_taken: bool) {
        let Op::Branch { condition, wide: true, left, right, .. } = op else { return };
        let is_left_greater = match condition {
            Condition::Greater | Condition::GreaterOrEqual => is_taken,
            Condition::Less | Condition::LessOrEqual => !is_taken,
            _ => return,
        };
        let (left, right) = (state.reg(left).detail, state.operand(right).detail);
        if let (Detail::Packet { offset }, Detail::PacketEnd) =
            if is_left_greater { (right, left) } else { (left, right) }
            && (self.length.0 + 1..=MAX_LINEAR as i64).contains(&offset)
        {
            self.length = (offset, guard);
        }
    }

    pub fn add_guard(&mut self, steps: &mut Steps, place: NodePc, needs: Vec<Id>) -> Id {
        let step = steps.add(Some(place), needs);
        self.guards = steps.add(None, vec![self.guards, step]);
        step
    }

    /// Steps over a branch and its arms, which run as a whole or not at all, and make no pointer.
    pub fn arms(&mut self, steps: &mut Steps, place: NodePc, instructions: &[(Op, State)]) {
        let overwritten = |(op, state): &(Op, State)| match *op {
            Op::Store { to, .. } => stack_bytes(state.address(to), 0, to.bytes)
                .map(|bytes| self.on_stack(bytes))
                .unwrap_or_default(),
            _ => Vec::from_iter(destination(*op).map(|reg| self.reg(reg))),
        };
        let old: Vec<_> = instructions.iter().map(overwritten).collect();
        let is_pointer = |steps: &Steps, step: &Id| steps.0[*step].origin.is_some();
        let needs = instructions.iter().flat_map(|(op, state)| self.needs(steps, *op, state));
        let may_fault = |(op, state): &(Op, State)| matches!(op, Op::Load { from, .. } if state.address(*from).pointees() != Kinds::STACK);
        let guards = instructions.iter().any(may_fault).then_some(self.guards);
        let step = steps.add(Some(place), needs.chain(guards).collect());
        for ((op, state), old) in instructions.iter().zip(old) {
            // Afterwards it has the old value or the new. What may be a pointer or a number is left alone.
            let is_unclear = old.iter().any(|step| is_pointer(steps, step));
            let either = if is_unclear { OPAQUE } else { steps.add(None, [old, vec![step]].concat()) };
            self.record(*op, state, either);
        }
    }
}

fn destination(op: Op) -> Option<Reg> {
    match op {
        Op::Alu { dst, .. }
        | Op::Endian { dst, .. }
        | Op::Constant { dst, .. }
        | Op::Map { dst, .. }
        | Op::MapValue { dst, .. }
        | Op::Function { dst, .. }
        | Op::Load { dst, .. } => Some(dst),
        _ => None,
    }
}
