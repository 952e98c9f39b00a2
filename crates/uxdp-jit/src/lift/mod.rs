//! From instructions to LLVM IR.
//!
//! Whatever may be a pointer is kept as one and moved by `getelementptr`, and known stack slots
//! are addressed directly, so that LLVM sees what it would see in source.

mod alu;
mod calls;
mod control;
mod helpers;
mod hot;
mod lookup;
mod memory;
mod packet;
pub mod prefetch;
mod probes;
mod regions;
mod source;
pub mod stages;
mod table;
mod trie;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use inkwell::attributes::AttributeLoc;
use inkwell::module::Linkage;
use inkwell::values::{BasicValue, FunctionValue};
use uxdp_core::insn::{FRAME_POINTER, Op, Operand, Reg};
use uxdp_core::{Relocated, Verified};
use uxdp_vm::clock::LoopBudget;
use uxdp_vm::edges::Edge;
use uxdp_vm::helpers::{Arg, Helper};
use uxdp_vm::native::symbol;

use crate::CompileError;
use crate::alias::Aliases;
use crate::analysis::{Code, Effort, Graph, Point, State};
use crate::debug::{Debug, Place, Scope};
use crate::ir::{Block, Int, Ir, Load, Ptr, Value};
use crate::plan::Plan;
use hot::Version;
pub use hot::{HotPath, Stage};
use prefetch::BucketPass;
pub use probes::Probes;
use regions::Region;
use uxdp_vm::{Env, Optimisation};

/// What all the functions of a module share.
pub struct Shared<'a, 'c> {
    pub ir: &'a Ir<'c>,
    pub aliases: Aliases<'a, 'c>,
    pub code: Code<'a>,
    pub debug: Debug<'a, 'c>,
    /// If the code is instrumented.
    pub probes: Option<&'a Probes>,
    pub level: Optimisation,
    stack_size: u64,
    /// The subprograms that are called, not expanded.
    called: RefCell<BTreeSet<usize>>,
}

impl<'a, 'c> Shared<'a, 'c> {
    /// For the general code of a program.
    pub fn new(ir: &'a Ir<'c>, program: &'a Verified, level: Optimisation, effort: Effort) -> Self {
        Self::of_code(ir, Code::new(program, effort), program.stack_size(), level)
    }

    pub fn of_code(ir: &'a Ir<'c>, code: Code<'a>, stack_size: usize, level: Optimisation) -> Self {
        Self {
            ir,
            aliases: Aliases::new(ir),
            debug: Debug::new(ir, code.program),
            code,
            probes: None,
            level,
            stack_size: stack_size as u64,
            called: RefCell::default(),
        }
    }

    pub fn with_probes(self, probes: &'a Probes) -> Self {
        Self { probes: Some(probes), ..self }
    }

    /// The subprogram at `start`, which takes five registers, the frame and the environment.
    fn function(&self, start: usize) -> FunctionValue<'c> {
        let (word, pointer) = (self.ir.int_type(64).into(), self.ir.ptr_type().into());
        self.called.borrow_mut().insert(start);
        self.ir.declare(
            &format!("{}{start}", symbol::FUNCTION),
            self.ir.signature(Some(word), [word, word, word, word, word, pointer, pointer]),
        )
    }

    pub fn lift_called_functions(&self) -> Result<(), CompileError> {
        let mut done = BTreeSet::new();
        while let Some(start) = { self.called.borrow().difference(&done).next().copied() } {
            done.insert(start);
            let params = self.ir.define(self.function(start), Linkage::Internal);
            let graph = Graph::build(&self.code, start, State::of_function());
            let scope = self.debug.begin(self.function(start), &self.code.program.function_name(start));
            Lifter::new(self, &graph, scope, self.ir.ptr(params[5]), self.ir.ptr(params[6]))
                .lift(&params[..5])?;
        }
        Ok(())
    }

    /// A global that the loader binds to the map, or that holds the bytes of constant data.
    fn global(&self, name: &str, constant: Option<&[u8]>) -> Ptr<'c> {
        let ir = self.ir;
        let declare = || {
            // `const_string` would need LLVM 19.
            let byte = ir.context.i8_type();
            let values =
                constant.unwrap_or_default().iter().map(|value| byte.const_int((*value).into(), false));
            let bytes = byte.const_array(&Vec::from_iter(values));
            let global = ir.module.add_global(bytes.get_type(), None, name);
            global.set_alignment(if constant.is_some() { 8 } else { 4096 });
            if constant.is_some() {
                global.set_initializer(&bytes);
                global.set_constant(true);
                global.set_linkage(Linkage::Private);
            }
            global
        };
        ir.module.get_global(name).unwrap_or_else(declare).as_pointer_value()
    }

    /// Another address that the loader provides.
    pub fn import(&self, name: &str) -> Ptr<'c> {
        let declare = || self.ir.module.add_global(self.ir.int_type(8).array_type(0), None, name);
        self.ir.module.get_global(name).unwrap_or_else(declare).as_pointer_value()
    }

    fn map(&self, index: usize) -> Ptr<'c> {
        self.global(&format!("{}{index}", symbol::MAP), None)
    }

    /// The first value of an array. Frozen data is part of the code, so that LLVM folds it.
    fn first_value(&self, index: usize) -> Ptr<'c> {
        match self.code.program.maps[index].constant() {
            Some(bytes) => self.global(&format!("constants_{index}"), Some(bytes)),
            None => self.ir.inside(self.map(index), uxdp_maps::layout::DATA),
        }
    }
}

/// One activation's variables.
#[derive(Clone, Copy)]
struct Locals<'c> {
    /// Each register as a number and as a pointer. Only the one that its next reader wants survives.
    regs: [(Ptr<'c>, Ptr<'c>); FRAME_POINTER],
    stack: Ptr<'c>,
    loop_budget: Ptr<'c>,
}

/// Lifts one native function.
pub struct Lifter<'a, 'c> {
    shared: &'a Shared<'a, 'c>,
    ir: &'a Ir<'c>,
    graph: &'a Graph,
    frame: Ptr<'c>,
    env: Ptr<'c>,
    bucket_pass: Option<&'a BucketPass<'c>>,
    hot: Option<&'a HotPath<'a, 'c>>,
    /// If this is one part of a long function.
    region: Option<Region<'c>>,
    locals: Vec<Locals<'c>>,
    /// Each activation's.
    scopes: Vec<Scope<'c>>,
    blocks: HashMap<(Version, Point), Block<'c>>,
    pending: Vec<(Version, Point)>,
    /// Where a callback goes when it returns, by the node that called it and its activation.
    after_callback: HashMap<(Option<usize>, usize), Block<'c>>,
    /// The instruction that is being lifted.
    version: Version,
    activation: usize,
    pc: usize,
    /// The registers that the present block has written.
    written: [Option<Value<'c>>; FRAME_POINTER],
}

impl<'a, 'c> Lifter<'a, 'c> {
    pub fn new(
        shared: &'a Shared<'a, 'c>,
        graph: &'a Graph,
        scope: Scope<'c>,
        frame: Ptr<'c>,
        env: Ptr<'c>,
    ) -> Self {
        let ir = shared.ir;
        let locals = graph.activations.iter().map(|_| Locals {
            regs: std::array::from_fn(|_| (ir.variable(ir.int_type(64)), ir.variable(ir.ptr_type()))),
            stack: ir.buffer(shared.stack_size as usize),
            loop_budget: ir.buffer(size_of::<LoopBudget>()),
        });
        let (program, mut scopes) = (shared.code.program, Vec::new());
        for activation in &graph.activations {
            scopes.push(activation.caller.map_or(scope, |call| {
                let name = program.function_name(activation.start);
                shared.debug.inline(&name, scopes[call.activation], Place::of(program, call.pc))
            }));
        }
        let (blocks, pending, after_callback) = Default::default();
        Self {
            shared,
            ir,
            graph,
            frame,
            env,
            bucket_pass: None,
            hot: None,
            region: None,
            locals: locals.collect(),
            scopes,
            blocks,
            pending,
            after_callback,
            version: Version::General,
            activation: 0,
            pc: 0,
            written: Default::default(),
        }
    }

    /// Has it start on a hot path.
    pub fn on(self, hot: &'a HotPath<'a, 'c>) -> Self {
        Self { hot: Some(hot), ..self }
    }

    pub fn lift(mut self, args: &[Value<'c>]) -> Result<(), CompileError> {
        let entry = Point { activation: 0, pc: self.graph.activations[0].start };
        self.shared.debug.set(self.scopes[0], Place::of(self.program(), entry.pc));
        let regions = self.shared.code.regions(entry.pc);
        if !regions.is_empty() {
            return self.lift_in_regions(&regions, args);
        }
        self.initialise(entry, args);
        self.ir.jump(self.block_of(self.hot.map_or(Version::General, |_| Version::Hot(0)), entry));
        self.lift_pending()
    }

    /// Lifts the blocks that have been jumped to, and those that they lead to.
    fn lift_pending(&mut self) -> Result<(), CompileError> {
        while let Some((version, block)) = self.pending.pop() {
            self.ir.enter(self.blocks[&(version, block)]);
            (self.version, self.activation, self.pc) = (version, block.activation, block.pc);
            if self.enter_kept_loop() {
                continue;
            }
            let (graph, mut outcome) = (self.graph, Ok(()));
            let start = self.node().map_or(&graph.blocks[&block], |node| &node.state);
            let (here, state, end) = graph.walk(&self.shared.code, block, start, |here, state| {
                if outcome.is_ok() && !self.skips(here.pc) {
                    self.attribute(here, state);
                    outcome = self.instruction(here.pc, state);
                }
            });
            outcome?;
            if end.is_some() {
                self.attribute(here, &state);
            }
            if !self.skip_decision(here, &state, end) {
                self.end_block(here, &state, end);
            }
        }
        Ok(())
    }

    fn program(&self) -> &'a Relocated {
        self.shared.code.program
    }

    /// Has what is lifted next count as this instruction's.
    fn attribute(&mut self, here: Point, state: &State) {
        self.pc = here.pc;
        let (scope, place) = (self.scopes[here.activation], Place::of(self.program(), here.pc));
        match self.shared.code.at(here.pc) {
            (_, Some(helper)) => self.attribute_to_helper(scope, place, helper, state),
            _ => self.shared.debug.set(scope, place),
        }
    }

    fn attribute_to_helper(&self, caller: Scope<'c>, place: Place<'_>, helper: Helper, state: &State) {
        let map = helper.args().iter().position(|arg| *arg == Arg::Map);
        let maps = map.map(|index| state.reg(index + 1).maps.names(self.program())).unwrap_or_default();
        let debug = &self.shared.debug;
        debug.set(debug.inline(&format!("{}({maps})", helper.name()), caller, place), place);
    }

    /// The block for `point`, which will be lifted if it is new.
    fn block(&mut self, point: Point) -> Block<'c> {
        if let Some(bucket_pass) = self.bucket_pass.filter(|bucket_pass| !bucket_pass.leads_to_target(point))
        {
            return bucket_pass.end;
        }
        if let Some(exit) = self.region.as_ref().and_then(|region| region.exit_to(self.ir, point.pc)) {
            return exit;
        }
        self.hot_successor(point).unwrap_or_else(|| self.block_of(Version::General, point))
    }

    fn block_of(&mut self, version: Version, point: Point) -> Block<'c> {
        *self.blocks.entry((version, point)).or_insert_with(|| {
            self.pending.push((version, point));
            self.ir.block(&format!(
                "{}_{}",
                if version == Version::General { "insn" } else { "hot" },
                point.pc
            ))
        })
    }

    /// Where the work on a packet ends, if this code runs ahead of the program and so must change nothing.
    fn end_of_look_ahead(&self) -> Option<Block<'c>> {
        self.bucket_pass.map(|pass| pass.end).or(self.early_stage().map(|early| early.end))
    }

    fn runs_ahead(&self) -> bool {
        self.end_of_look_ahead().is_some()
    }

    /// Ends the work on this packet, if the code runs ahead. What is lifted after this then never runs.
    fn end_look_ahead(&self) {
        if let Some(end) = self.end_of_look_ahead() {
            self.ir.jump(end);
            self.ir.enter(self.ir.block("unreached"));
        }
    }

    fn start_activation(&mut self, entry: Point, args: &[Value<'c>]) {
        self.initialise(entry, args);
        self.ir.jump(self.block(entry));
    }

    /// Sets up a function's registers and stack. Nothing is left undefined,
    /// because a program may read stack that it never wrote and then test what it read.
    fn initialise(&self, entry: Point, args: &[Value<'c>]) {
        let (ir, locals) = (self.ir, self.locals[entry.activation]);
        for reg in 0..FRAME_POINTER {
            self.save(
                entry.activation,
                reg,
                args.get(reg.wrapping_sub(1)).copied().unwrap_or(ir.word(0).into()),
            );
        }
        ir.zero(locals.stack, self.shared.stack_size);
        ir.zero(locals.loop_budget, size_of::<LoopBudget>() as u64);
        ir.store(locals.loop_budget, ir.word(LoopBudget::NEW.steps), None);
        self.count_fixed_turn(entry.pc, Edge::Entered);
    }

    fn save(&self, activation: usize, reg: Reg, value: Value<'c>) {
        let (number, pointer) = self.locals[activation].regs[reg];
        self.ir.store(number, self.ir.int(value), None);
        self.ir.store(pointer, self.ir.ptr(value), None);
    }

    /// Hands the registers on to the next block.
    fn flush(&mut self) {
        for (reg, value) in std::mem::take(&mut self.written).into_iter().enumerate() {
            if let Some(value) = value {
                self.save(self.activation, reg, value);
            }
        }
    }

    fn reg(&self, state: &State, reg: Reg) -> Value<'c> {
        let (ir, locals) = (self.ir, &self.locals[self.activation]);
        match locals.regs.get(reg).map(|variables| (self.written[reg], variables)) {
            None => ir.offset(locals.stack, self.shared.stack_size).into(),
            Some((Some(value), _)) => value,
            Some((None, (_, pointer))) if state.reg(reg).is_address() => {
                ir.load_ptr(*pointer, Load::Private, None).into()
            }
            Some((None, (number, _))) => ir.load(64, *number, Load::Private, None).into(),
        }
    }

    fn operand(&self, state: &State, operand: Operand) -> Value<'c> {
        match operand {
            Operand::Reg(reg) => self.reg(state, reg),
            Operand::Imm(imm) => self.ir.word(i64::from(imm) as u64).into(),
        }
    }

    fn args(&self, state: &State) -> [Value<'c>; 5] {
        std::array::from_fn(|index| self.reg(state, index + 1))
    }

    fn set(&mut self, reg: Reg, value: impl BasicValue<'c>) {
        self.written[reg] = Some(value.as_basic_value_enum());
    }

    /// Sets r0, and clears the arguments so that no stale pointer stays alive.
    fn set_result(&mut self, value: impl BasicValue<'c>) {
        self.set(0, value);
        (1..=5).for_each(|reg| self.set(reg, self.ir.word(0)));
    }

    fn instruction(&mut self, pc: usize, state: &State) -> Result<(), CompileError> {
        let ir = self.ir;
        match self.shared.code.at(pc) {
            (Op::Alu { op, wide, dst, src }, _) => self.set(dst, self.alu(state, op, wide, dst, src)),
            (Op::Endian { dst, bits, swap }, _) => {
                self.set(dst, self.endian(ir.int(self.reg(state, dst)), bits, swap))
            }
            (Op::Constant { dst, value }, _) => self.set(dst, ir.word(value)),
            (Op::Function { dst, start }, _) => self.set(dst, ir.word(start as u64)),
            (Op::Map { dst, map }, _) => self.set(dst, self.shared.map(map)),
            (Op::MapValue { dst, map, offset }, _) => {
                self.set(dst, ir.offset(self.shared.first_value(map), u64::from(offset)))
            }
            (Op::Load { dst, from, signed, acquire }, _) => {
                self.set(dst, self.load(state, from, signed, acquire)?)
            }
            (Op::Store { to, src, release }, _) => self.store(state, to, self.operand(state, src), release),
            (Op::Atomic { op, fetch, at, src }, _) => self.atomic(state, op, fetch, at, src),
            (_, Some(helper)) => {
                let result = self.helper(state, helper);
                if matches!(helper, Helper::MapLookup | Helper::MapLookupPerCpu) {
                    self.count_lookup(pc, state, result);
                }
                self.set_result(result);
            }
            (_, None) => {}
        }
        Ok(())
    }
}

/// Starts a function that takes frames, their number and the environment.
pub fn over_frames<'c>(
    shared: &Shared<'_, 'c>,
    function: FunctionValue<'c>,
) -> (Ptr<'c>, Int<'c>, Ptr<'c>, Scope<'c>) {
    let (ir, scope) = (shared.ir, shared.debug.begin(function, &function.get_name().to_string_lossy()));
    ir.attribute(function, AttributeLoc::Param(2), "dereferenceable", size_of::<Env>() as u64);
    ir.attribute(function, AttributeLoc::Param(2), "align", 8);
    let params = ir.define(function, Linkage::External);
    (ir.ptr(params[0]), ir.int(params[1]), ir.ptr(params[2]), scope)
}

/// The hints of a burst's packet with this index.
pub fn hints_of<'c>(ir: &Ir<'c>, plan: &Plan, all: Ptr<'c>, index: Int<'c>) -> Ptr<'c> {
    ir.inside(all, ir.mul(index, (plan.hints * size_of::<u32>()) as u64))
}
