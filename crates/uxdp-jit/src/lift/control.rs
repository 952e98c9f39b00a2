//! Whatever ends a block: jumps, calls, callbacks and tail calls.

use std::mem::offset_of;

use inkwell::IntPredicate::*;
use uxdp_core::Action;
use uxdp_core::insn::{Condition, Op};
use uxdp_maps::Errno;
use uxdp_maps::layout::{DATA, SLOT_SIZE, SLOT_TARGET};
use uxdp_vm::edges::Edge;
use uxdp_vm::helpers::Helper;
use uxdp_vm::native::{Element, symbol};
use uxdp_vm::{Env, MAX_LOOPS, MAX_TAIL_CALLS};

use super::Lifter;
use crate::analysis::{Abstract, Activation, Detail, Instruction, Point, State};
use crate::ir::{Block, Built, Int, Load, Odds, Ptr, Value, result};

/// Packets are rarely too short. Without this LLVM would take each bounds check for a coin toss,
/// and give the code behind a few of them neither registers nor a straight path.
pub(super) fn odds(condition: Condition, left: Abstract, right: Abstract) -> Odds {
    let taken_if_left_is_greater = match condition {
        Condition::Greater | Condition::GreaterOrEqual => true,
        Condition::Less | Condition::LessOrEqual => false,
        _ => return Odds::Unknown,
    };
    match [left, right].map(|side| side.detail == Detail::PacketEnd) {
        [true, true] | [false, false] => Odds::Unknown,
        [left_is_end, _] if left_is_end == taken_if_left_is_greater => Odds::Usual,
        _ => Odds::Rare,
    }
}

/// An open loop around a callback.
pub(super) struct Iteration<'c> {
    outcome: Ptr<'c>,
    head: Block<'c>,
    done: Block<'c>,
}

impl<'c> Lifter<'_, 'c> {
    pub(super) fn end_block(&mut self, here: Point, state: &State, end: Option<Instruction>) {
        let (ir, next) = (self.ir, here.at(here.pc + 1));
        match end {
            None => self.go(here),
            Some((Op::Jump { target }, _)) => {
                self.count_loop(here, target);
                self.go(here.at(target));
            }
            Some((Op::Branch { condition, wide, left, right, target }, _)) => {
                self.count_loop(here, target);
                let taken =
                    self.condition(condition, wide, self.reg(state, left), self.operand(state, right));
                self.count_turn(here.pc, taken);
                self.flush();
                let odds = self.measured_odds(here.at(target), next).unwrap_or(odds(
                    condition,
                    state.reg(left),
                    state.operand(right),
                ));
                ir.branch(taken, self.block(here.at(target)), self.block(next), odds);
            }
            Some((Op::MayGoto { target }, _)) => {
                self.count_loop(here, target);
                self.flush();
                self.may_goto(here, target);
            }
            Some((Op::Call { start }, _)) => self.call(here, state, start),
            Some((Op::Exit, _)) => {
                let value = self.reg(state, 0);
                self.return_high_half(self.reg(state, 2));
                self.written = Default::default();
                self.leave(value);
            }
            Some((_, Some(Helper::TailCall))) => self.tail_call(here, state),
            Some((_, Some(helper))) => self.iterate(here, state, helper),
            // The verifier has shown that this never runs.
            Some(_) => {
                self.written = Default::default();
                self.finish(ir.word(Action::Aborted as u64));
            }
        }
    }

    pub(super) fn go(&mut self, to: Point) {
        self.flush();
        self.ir.jump(self.block(to));
    }

    fn finish(&self, value: Int<'c>) {
        match (self.end_of_look_ahead(), &self.region) {
            (Some(end), _) => self.ir.jump(end),
            (_, Some(region)) => region.finish(self.ir, value),
            _ => self.ir.ret(Some(value)),
        }
    }

    /// A 128-bit result has its high half in r2, which a function of its own leaves in the environment.
    fn return_high_half(&self, value: Value<'c>) {
        match self.graph.activations[self.activation] {
            Activation { caller: Some(call), .. } => self.save(call.activation, 2, value),
            Activation { start: 0, .. } => {}
            _ => _ = self.ir.store(self.high_half(), value, self.shared.aliases.env()),
        }
    }

    fn high_half(&self) -> Ptr<'c> {
        self.ir.field(self.env, offset_of!(Env, high_half))
    }

    /// Returns from the present activation.
    fn leave(&mut self, value: Value<'c>) {
        let Some((call, callee)) = self.graph.caller(self.activation) else {
            return self.finish(self.ir.int(value));
        };
        self.save(call.activation, 0, value);
        let after = self.after_callback.get(&(self.version.node(), callee)).copied();
        self.ir.jump(after.unwrap_or_else(|| self.block(call.at(call.pc + 1))));
    }

    fn may_goto(&mut self, here: Point, exhausted: usize) {
        let (ir, budget) = (self.ir, self.locals[self.activation].loop_budget);
        let steps = || ir.load(64, budget, Load::Private, None);
        ir.when(ir.compare(steps(), EQ, 1), Odds::Rare, || {
            // On a copy, so that the count itself can stay in a register.
            let (copy, size) = (ir.buffer(16), size_of::<uxdp_vm::clock::LoopBudget>() as u64);
            ir.copy(copy, budget, size);
            ir.call(symbol::RENEW_BUDGET, 0, &[copy.into()]);
            ir.copy(budget, copy, size);
        });
        let is_exhausted = ir.is_zero(steps());
        self.count_turn(here.pc, is_exhausted);
        ir.leave_if(is_exhausted, self.block(here.at(exhausted)), Odds::Rare);
        ir.store(budget, ir.sub(steps(), 1), None);
        ir.jump(self.block(here.at(here.pc + 1)));
    }

    fn call(&mut self, here: Point, state: &State, start: usize) {
        let args = self.args(state);
        self.set_result(self.ir.word(0));
        if let Some(entry) = self.graph.expansion(here, start) {
            self.flush();
            return self.start_activation(entry, &args);
        }
        self.set(
            0,
            self.call_function(self.shared.function(start).as_global_value().as_pointer_value(), &args),
        );
        self.set(2, self.ir.load_ptr(self.high_half(), Load::Private, self.shared.aliases.env()));
        self.go(here.at(here.pc + 1));
    }

    /// Calls a subprogram that was compiled on its own.
    fn call_function(&self, function: Ptr<'c>, args: &[Value<'c>]) -> Int<'c> {
        let ir = self.ir;
        self.end_look_ahead();
        let regs = (0..5).map(|index| args.get(index).map_or(ir.word(0), |arg| ir.int(*arg)).into());
        self.call_address(function, &regs.chain([self.frame.into(), self.env.into()]).collect::<Vec<_>>())
    }

    fn call_address(&self, function: Ptr<'c>, args: &[Value<'c>]) -> Int<'c> {
        let ir = self.ir;
        let signature = ir.signature(Some(ir.int_type(64).into()), args.iter().map(Value::get_type));
        result(
            ir.builder
                .build_indirect_call(
                    signature,
                    function,
                    &args.iter().map(|arg| (*arg).into()).collect::<Vec<_>>(),
                    "",
                )
                .built(),
        )
    }

    /// The native function for a callback, which a register holds as its position.
    pub(super) fn callback_address(&self, state: &State, reg: usize) -> Ptr<'c> {
        let (ir, position) = (self.ir, self.ir.int(self.reg(state, reg)));
        let candidates = if let Detail::Function { start } = state.reg(reg).detail {
            [start].into()
        } else {
            self.shared.code.callbacks()
        };
        let address = |start| ir.int(self.shared.function(start).as_global_value().as_pointer_value());
        ir.ptr(candidates.into_iter().fold(ir.word(0), |other, start| {
            ir.select(ir.compare(position, EQ, start as u64), address(start), other)
        }))
    }

    fn tail_call(&mut self, here: Point, state: &State) {
        let ([context, array, index, ..], version) = (self.args(state), self.version);
        self.set_result(self.ir.word(0));
        self.flush();
        if self.bucket_pass.is_some() {
            self.end_look_ahead();
        }
        let failed = self.ir.block("");
        let target = self.slot_target(state.reg(2), array, index, failed);
        self.follow_tail_call(here, context, target);
        match self.end_of_look_ahead() {
            Some(end) => self.ir.jump(end),
            None => self.leave(self.call_program(target).into()),
        }
        self.version = version;
        self.ir.enter(failed);
        self.count_fixed_turn(here.pc, Edge::No);
        self.go(here.at(here.pc + 1));
    }

    pub(super) fn call_program(&self, target: Ptr<'c>) -> Int<'c> {
        self.call_address(self.variant(target), &[self.frame.into(), self.env.into()])
    }

    /// Counts a tail call and returns the program in its slot, or goes to `failed`.
    pub(super) fn slot_target(
        &self,
        known: Abstract,
        array: Value<'c>,
        index: Value<'c>,
        failed: Block<'c>,
    ) -> Ptr<'c> {
        let (ir, aliases, index) = (self.ir, &self.shared.aliases, self.ir.low_half(index));
        let (entries, array) = match self.known_map(known, array) {
            Some(map) => (self.max_entries(&map), map.base),
            None => (self.header_entries(ir.ptr(array)), ir.ptr(array)),
        };
        let calls = ir.field(self.env, offset_of!(Env, tail_calls));
        let made = if self.runs_ahead() {
            ir.int_type(32).const_zero()
        } else {
            ir.load(32, calls, Load::Private, aliases.env())
        };
        ir.leave_if(
            ir.or(ir.compare(index, UGE, entries), ir.compare(made, UGE, u64::from(MAX_TAIL_CALLS))),
            failed,
            Odds::Rare,
        );
        let target = ir.load_ptr(
            ir.inside(array, ir.add(ir.mul(index, SLOT_SIZE), DATA + SLOT_TARGET)),
            Load::Shared,
            aliases.index(),
        );
        ir.leave_if(ir.is_null(target), failed, Odds::Unknown);
        if !self.runs_ahead() {
            ir.store(calls, ir.add(made, 1), aliases.env());
        }
        target
    }

    /// `bpf_loop` and `bpf_for_each_map_elem`, as a native loop around the callback.
    fn iterate(&mut self, here: Point, state: &State, helper: Helper) {
        let ir = self.ir;
        let registers = self.args(state);
        let expansion = if let Detail::Function { start } = state.reg(2).detail {
            self.graph.expansion(here, start)
        } else {
            None
        };
        let function = expansion.is_none().then(|| self.callback_address(state, 2));
        self.set_result(ir.word(0));
        self.flush();

        let (iteration, args) = self.begin_iteration(helper, registers);
        let returned = ir.block("returned");
        self.count_loop(here, here.pc);
        match expansion {
            Some(entry) => {
                self.after_callback.insert((self.version.node(), entry.activation), returned);
                self.start_activation(entry, &args);
            }
            None => {
                function.inspect(|function| {
                    self.save(self.activation, 0, self.call_function(*function, &args).into())
                });
                ir.jump(returned);
            }
        }

        ir.enter(returned);
        let verdict = ir.load(64, self.locals[self.activation].regs[0].0, Load::Private, None);
        self.set(0, self.end_iteration(iteration, verdict));
        self.go(here.at(here.pc + 1));
    }

    /// Opens the loop of a helper with these arguments, and returns those of its callback.
    pub(super) fn begin_iteration(
        &self,
        helper: Helper,
        args: [Value<'c>; 5],
    ) -> (Iteration<'c>, Vec<Value<'c>>) {
        let (ir, [first, _, context, flags, _]) = (self.ir, args);
        let (outcome, element) = (ir.variable(ir.int_type(64)), ir.buffer(size_of::<Element>()));
        let [head, done] = ["iterate", "iterated"].map(|name| ir.block(name));
        let refuse = |condition, errno| {
            ir.store(outcome, ir.errno(errno), None);
            ir.leave_if(condition, done, Odds::Rare);
        };
        refuse(ir.compare(ir.int(flags), NE, 0), Errno::INVAL);
        if helper == Helper::Loop {
            refuse(ir.compare(ir.low_half(first), UGT, u64::from(MAX_LOOPS)), Errno::TOOBIG);
        }
        ir.store(outcome, ir.word(0), None);
        ir.zero(element, size_of::<Element>() as u64);
        ir.jump(head);

        ir.enter(head);
        let step = ir.load(64, outcome, Load::Private, None);
        let args = if helper == Helper::Loop {
            ir.leave_if(ir.compare(step, UGE, ir.low_half(first)), done, Odds::Unknown);
            vec![step.into(), context]
        } else {
            let found = ir.call(
                symbol::NEXT_ELEMENT,
                64,
                &[ir.ptr(first).into(), element.into(), self.setting(offset_of!(Env, cpu)).into()],
            );
            ir.leave_if(ir.is_zero(result(found)), done, Odds::Unknown);
            let field = |offset| ir.load_ptr(ir.field(element, offset), Load::Private, None).into();
            vec![first, field(offset_of!(Element, key)), field(offset_of!(Element, value)), context]
        };
        ir.store(outcome, ir.add(step, 1), None);
        (Iteration { outcome, head, done }, args)
    }

    /// Goes round again unless the callback has said to stop. Returns the helper's result.
    pub(super) fn end_iteration(
        &self,
        Iteration { outcome, head, done }: Iteration<'c>,
        verdict: Int<'c>,
    ) -> Int<'c> {
        self.ir.branch(self.ir.is_zero(verdict), head, done, Odds::Unknown);
        self.ir.enter(done);
        self.ir.load(64, outcome, Load::Private, None)
    }
}
