//! The functions that compiled code exports: the burst loop, what runs ahead of it, and the tail-call entry.

use std::cell::RefCell;
use std::mem::offset_of;

use inkwell::IntPredicate::{NE, ULT};
use inkwell::attributes::AttributeLoc;
use inkwell::module::Linkage;
use inkwell::values::FunctionValue;
use uxdp_core::{BURST, Frame, Tally};
use uxdp_vm::helpers::Helper;
use uxdp_vm::native::{MAX_SIDE_EXITS, symbol};
use uxdp_vm::{Env, Form, Optimisation};

use crate::analysis::{Graph, State};
use crate::ir::{Int, Ir, Load, Odds, Ptr, Value, result};
use crate::lift::{HotPath, Lifter, Shared, Stage, hints_of, over_frames, prefetch, stages};
use crate::plan::Plan;
use crate::{CompileError, Source};

const PROGRAM: &str = "program";
/// A smaller burst has too little to overlap, and runs without its early stages.
const LEAST_STAGED: u64 = 4;
/// The frames that go through the stages together in [`symbol::PIPELINED`]. Some processors lose prefetches that come
/// a whole burst at a time.
const GROUP: usize = 8;

/// Declares a function that takes frames, their number, the environment and `more` pointers.
fn declare_loop<'c>(ir: &Ir<'c>, name: &str, returns: bool, more: usize) -> FunctionValue<'c> {
    let (word, pointer) = (ir.int_type(64).into(), ir.ptr_type().into());
    let args = [pointer, word, pointer].into_iter().chain(std::iter::repeat_n(pointer, more));
    ir.declare(name, ir.signature(returns.then_some(word), args))
}

/// Starts the function that runs the program on one frame. It takes that many pointers, the frame and the environment first.
fn begin_program<'a, 'c>(
    shared: &'a Shared<'a, 'c>,
    graph: &'a Graph,
    name: &str,
    pointers: usize,
) -> (Lifter<'a, 'c>, Vec<Value<'c>>) {
    let ir = shared.ir;
    let function =
        ir.declare(name, ir.signature(Some(ir.int_type(64).into()), vec![ir.ptr_type().into(); pointers]));
    let params = ir.define(function, if name == PROGRAM { Linkage::Internal } else { Linkage::External });
    if name == PROGRAM {
        ir.attribute(function, AttributeLoc::Function, "alwaysinline", 0);
    }
    let scope = shared.debug.begin(function, &shared.code.program.function_name(0));
    (Lifter::new(shared, graph, scope, ir.ptr(params[0]), ir.ptr(params[1])), params)
}

/// A program's general code.
pub fn general(shared: Shared<'_, '_>, form: Form, source: Option<&Source>) -> Result<(), CompileError> {
    let graph = Graph::build(&shared.code, 0, State::of_program());
    let (lifter, params) =
        begin_program(&shared, &graph, if form == Form::Callee { symbol::ENTRY } else { PROGRAM }, 2);
    match source {
        Some(source) => lifter.lift_source(source),
        None => lifter.lift(&params[..1])?,
    }
    if form != Form::Callee {
        burst(&shared, declare_loop(shared.ir, symbol::BURST, true, 0), |_, _| Vec::new());
        let is_whole = shared.code.inlines_lookups && shared.code.regions(0).is_empty();
        if shared.level >= Optimisation::LookAhead && form != Form::Quick && is_whole {
            prefetch::build(&shared, &graph)?;
        }
    }
    shared.lift_called_functions()
}

/// A plan's code. Returns the position of each side exit.
pub fn hot_path(shared: Shared<'_, '_>, plan: &Plan) -> Result<Vec<usize>, CompileError> {
    let (ir, exits) = (shared.ir, RefCell::default());
    let (lifter, params) = begin_program(&shared, &plan.graph, PROGRAM, 4);
    let hot = HotPath {
        plan,
        hints: ir.ptr(params[3]),
        stage: Stage::Last { taken: ir.ptr(params[2]), exits: &exits },
    };
    lifter.on(&hot).lift(&params[..1])?;

    let is_staged = !plan.stages.is_empty();
    let last =
        declare_loop(ir, if is_staged { symbol::LAST_STAGE } else { symbol::BURST }, true, is_staged.into());
    ir.attribute(last, AttributeLoc::Function, "noinline", 0);
    burst(&shared, last, |index, side_exit| {
        let hints = last.get_nth_param(3).map_or(ir.null(), |all| hints_of(ir, plan, ir.ptr(all), index));
        vec![side_exit.into(), hints.into()]
    });
    if is_staged {
        staged_bursts(&shared, plan)?;
    }
    shared.lift_called_functions()?;
    Ok(exits.take())
}

/// The passes of the early stages, and the loops that end with the last stage.
fn staged_bursts(shared: &Shared<'_, '_>, plan: &Plan) -> Result<(), CompileError> {
    let (ir, mut passes) = (shared.ir, Vec::new());
    for number in 0..plan.stages.len() {
        let first = passes.push_mut(format!("{}{}", symbol::STAGE, number + 1));
        stages::first_pass(shared, plan, number, declare_loop(ir, first, false, 2))?;
        if stages::has_lists(plan, number) {
            let second = passes.push_mut(format!("{}{}_entries", symbol::STAGE, number + 1));
            stages::second_pass(shared, plan, number, declare_loop(ir, second, false, 2));
        }
    }
    pipeline(shared, plan, symbol::BURST, &[], BURST);
    pipeline(shared, plan, symbol::STAGED, &passes, BURST);
    pipeline(shared, plan, symbol::PIPELINED, &passes, GROUP);
    Ok(())
}

/// Defines a loop that takes a burst through the early `passes` and the last stage, in groups of frames. Each pass
/// works one group ahead of the next.
fn pipeline(shared: &Shared<'_, '_>, plan: &Plan, name: &str, passes: &[String], group: usize) {
    let (ir, group) = (shared.ir, group as u64);
    let (frames, count, env, _) = over_frames(shared, declare_loop(ir, name, true, 0));
    let (hint_bytes, list_bytes) = (BURST * plan.hints * size_of::<u32>(), stages::list_bytes(plan));
    let (hints, lists, tally) =
        (ir.buffer(hint_bytes), ir.buffer(BURST * list_bytes), ir.variable(ir.int_type(64)));
    ir.fill(hints, u8::MAX, hint_bytes as u64);
    let from = |first| -> [Value<'_>; 5] {
        [
            ir.inside(frames, ir.mul(first, size_of::<Frame>() as u64)).into(),
            ir.intrinsic("umin", &[ir.sub(count, first), ir.word(group)]).into(),
            env.into(),
            hints_of(ir, plan, hints, first).into(),
            ir.inside(lists, ir.mul(first, list_bytes as u64)).into(),
        ]
    };
    let last_stage = |first| result(ir.call(symbol::LAST_STAGE, 64, &from(first)[..4]));
    let unstaged = ir.aside(|| ir.ret(Some(last_stage(ir.word(0)))));
    if passes.is_empty() {
        return ir.jump(unstaged);
    }
    ir.leave_if(ir.compare(count, ULT, LEAST_STAGED), unstaged, Odds::Rare);
    ir.store(tally, ir.word(0), None);
    let read_tally = || ir.load(64, tally, Load::Private, None);
    let groups = ir.shr(ir.add(count, group - 1), u64::from(group.ilog2()));
    ir.repeat(ir.add(groups, passes.len() as u64), |step| {
        for (behind, pass) in (0..).zip(passes.iter().map(Some).chain([None])) {
            // Before a pass has its first group, this wraps round.
            let first = ir.mul(ir.sub(step, behind), group);
            ir.when(ir.compare(first, ULT, count), Odds::Unknown, || match pass {
                Some(pass) => _ = ir.call(pass, 0, &from(first)),
                None => _ = ir.store(tally, ir.add(last_stage(first), read_tally()), None),
            });
        }
    });
    ir.ret(Some(read_tally()));
}

/// Defines the loop over a burst. `more_args` gives the program's further arguments, from a frame's index and from
/// a variable that it may set to the number of a side exit.
fn burst<'c>(
    shared: &Shared<'_, 'c>,
    function: FunctionValue<'c>,
    more_args: impl Fn(Int<'c>, Ptr<'c>) -> Vec<Value<'c>>,
) {
    let ir = shared.ir;
    let (frames, count, env, _) = over_frames(shared, function);
    let [tally, side_exit] = [(); 2].map(|()| ir.variable(ir.int_type(64)));
    let read = |variable| ir.load(64, variable, Load::Private, None);
    ir.store(tally, ir.word(0), None);
    ir.repeat(count, |index| {
        let frame = ir.inside(frames, ir.mul(index, size_of::<Frame>() as u64));
        if shared.code.ops.iter().any(|(_, helper)| *helper == Some(Helper::TailCall)) {
            ir.store(
                ir.field(env, offset_of!(Env, tail_calls)),
                ir.int_type(32).const_zero(),
                shared.aliases.env(),
            );
        }
        ir.store(side_exit, ir.word(0), None);
        let args = [vec![frame.into(), env.into()], more_args(index, side_exit)].concat();
        let code = ir.low_half(result(ir.call(PROGRAM, 64, &args)));
        if shared.probes.is_some() {
            ir.call(symbol::END_PATH, 0, &[env.into(), code.into()]);
        }
        ir.store(ir.field(frame, offset_of!(Frame, code)), ir.resize(code, 32), shared.aliases.frame());
        let byte = ir.intrinsic("umin", &[code, ir.word(Tally::INVALID.into())]);
        ir.store(tally, ir.add(read(tally), ir.shl(ir.word(1), ir.mul(byte, 8))), None);
        ir.when(ir.compare(read(side_exit), NE, 0), Odds::Rare, || {
            let cpu = ir.load(32, ir.field(env, offset_of!(Env, cpu)), Load::Private, shared.aliases.env());
            let index = ir.add(ir.mul(ir.resize(cpu, 64), MAX_SIDE_EXITS as u64), ir.sub(read(side_exit), 1));
            let (count, tag) = (
                ir.inside(shared.import(symbol::SIDE_EXITS), ir.mul(index, 8)),
                shared.aliases.profile("exits"),
            );
            ir.store(count, ir.add(ir.load(64, count, Load::Private, tag), 1), tag);
            ir.store(tally, ir.add(read(tally), Tally::SIDE_EXIT), None);
        });
    });
    ir.ret(Some(read(tally)));
}
