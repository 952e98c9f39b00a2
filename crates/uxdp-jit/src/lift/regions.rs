//! A long function, as a loop that calls one native function for each of its regions.
//!
//! A region takes the position at which to enter it, and returns the position to go on from. The registers
//! and the stack are handed over in the loop's memory. Such a function has no expansions, so it is one activation.

use std::collections::BTreeSet;
use std::ops::Range;

use inkwell::IntPredicate::{EQ, ULT};
use inkwell::module::Linkage;
use inkwell::values::FunctionValue;
use uxdp_core::insn::FRAME_POINTER;

use super::Lifter;
use crate::CompileError;
use crate::analysis::Point;
use crate::debug::Place;
use crate::ir::{Block, Int, Ir, Load, Odds, Ptr, Value, result};

/// The position after the function has returned. Its result is in r0.
const RETURNED: u64 = u64::MAX;

pub struct Region<'c> {
    instructions: Range<usize>,
    registers: Ptr<'c>,
    /// It hands over the registers, and returns `next`.
    exit: Block<'c>,
    next: Ptr<'c>,
}

impl<'c> Region<'c> {
    /// A block that leaves for `pc`, unless that is in this region.
    pub fn exit_to(&self, ir: &Ir<'c>, pc: usize) -> Option<Block<'c>> {
        (!self.instructions.contains(&pc)).then(|| {
            ir.aside(|| {
                ir.store(self.next, ir.word(pc as u64), None);
                ir.jump(self.exit);
            })
        })
    }

    pub fn finish(&self, ir: &Ir<'c>, value: Int<'c>) {
        ir.store(self.registers, value, None);
        ir.ret(Some(ir.word(RETURNED)));
    }
}

impl<'c> Lifter<'_, 'c> {
    pub(super) fn lift_in_regions(
        self,
        regions: &[Range<usize>],
        args: &[Value<'c>],
    ) -> Result<(), CompileError> {
        let (ir, start, own) = (self.ir, regions[0].start, self.locals[0]);
        let (registers, next) = (ir.buffer(8 * FRAME_POINTER), ir.variable(ir.int_type(64)));
        self.initialise(Point { activation: 0, pc: start }, args);
        self.hand_over(registers);
        ir.store(next, ir.word(start as u64), None);
        let [dispatch, returned] = ["dispatch", "returned"].map(|name| ir.block(name));
        ir.jump(dispatch);

        ir.enter(dispatch);
        let pc = ir.load(64, next, Load::Private, None);
        ir.leave_if(ir.compare(pc, EQ, RETURNED), returned, Odds::Unknown);
        let shared = [registers, own.stack, own.loop_budget, self.frame, self.env];
        let args: Vec<_> = shared.into_iter().map(Value::from).chain([pc.into()]).collect();
        self.dispatch(regions, pc, &|region| {
            ir.store(next, result(ir.call(&name(region), 64, &args)), None);
            ir.jump(dispatch);
        });
        ir.enter(returned);
        ir.ret(Some(ir.load(64, registers, Load::Private, None)));

        let region_of = |point: Point| regions.partition_point(|region| region.start <= point.pc);
        let crossing = self.graph.edges.iter().filter(|(from, to)| region_of(*from) != region_of(*to));
        let entries: BTreeSet<_> = crossing.map(|(_, to)| to.pc).chain([start]).collect();
        let signature = ir.signature(Some(ir.int_type(64).into()), args.iter().map(Value::get_type));
        regions.iter().try_for_each(|region| {
            self.lift_region(
                ir.declare(&name(region), signature),
                region,
                entries.range(region.clone()).copied(),
            )
        })
    }

    /// A binary search for the region that has `pc`.
    fn dispatch(&self, regions: &[Range<usize>], pc: Int<'c>, call: &dyn Fn(&Range<usize>)) {
        let (before, after) = regions.split_at(regions.len() / 2);
        if before.is_empty() {
            return call(&after[0]);
        }
        let earlier = self.ir.aside(|| self.dispatch(before, pc, call));
        self.ir.leave_if(self.ir.compare(pc, ULT, after[0].start as u64), earlier, Odds::Unknown);
        self.dispatch(after, pc, call);
    }

    fn hand_over(&self, registers: Ptr<'c>) {
        for (reg, (number, _)) in self.locals[0].regs.into_iter().enumerate() {
            self.ir.store(
                self.ir.field(registers, 8 * reg),
                self.ir.load(64, number, Load::Private, None),
                None,
            );
        }
    }

    fn lift_region(
        &self,
        function: FunctionValue<'c>,
        instructions: &Range<usize>,
        entries: impl Iterator<Item = usize>,
    ) -> Result<(), CompileError> {
        let (ir, program) = (self.ir, self.program());
        let params = ir.define(function, Linkage::Internal);
        let [registers, stack, loop_budget, frame, env] = std::array::from_fn(|index| ir.ptr(params[index]));
        let scope =
            self.shared.debug.begin(function, &program.function_name(self.graph.activations[0].start));
        self.shared.debug.set(scope, Place::of(program, instructions.start));
        let mut part = Lifter::new(self.shared, self.graph, scope, frame, env);
        (part.locals[0].stack, part.locals[0].loop_budget) = (stack, loop_budget);
        for reg in 0..FRAME_POINTER {
            part.save(0, reg, ir.load(64, ir.field(registers, 8 * reg), Load::Private, None).into());
        }
        let next = ir.variable(ir.int_type(64));
        let exit = ir.aside(|| {
            part.hand_over(registers);
            ir.ret(Some(ir.load(64, next, Load::Private, None)));
        });
        part.region = Some(Region { instructions: instructions.clone(), registers, exit, next });
        let cases: Vec<_> = entries.map(|pc| (pc as u64, part.block(Point { activation: 0, pc }))).collect();
        // The verifier has shown that no other position is reached.
        ir.switch(ir.int(params[5]), &cases, ir.aside(|| ir.unreachable()));
        part.lift_pending()
    }
}

fn name(region: &Range<usize>) -> String {
    format!("region_{}", region.start)
}
