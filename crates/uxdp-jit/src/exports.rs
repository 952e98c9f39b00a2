//! The functions that compiled code exports: the burst loop, what runs ahead of it, and the tail-call entry.

use std::cell::RefCell;
use std::mem::offset_of;

use inkwell::IntPredicate::{NE, UGE};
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

/// Declares a function that takes frames, their number, the environment and, `with_hints`, their hints.
fn declare_loop<'c>(ir: &Ir<'c>, name: &str, returns: bool, with_hints: bool) -> FunctionValue<'c> {
    let (word, pointer) = (ir.int_type(64).into(), ir.ptr_type().into());
    ir.declare(
        name,
        ir.signature(
            returns.then_some(word),
            [pointer, word, pointer].into_iter().chain(with_hints.then_some(pointer)),
        ),
    )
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
        burst(&shared, declare_loop(shared.ir, symbol::BURST, true, false), |_, _| Vec::new());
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
    let last = declare_loop(ir, if is_staged { symbol::LAST_STAGE } else { symbol::BURST }, true, is_staged);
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

/// The early stages, and the two loops that end with the last stage. One runs the early ones first.
fn staged_bursts(shared: &Shared<'_, '_>, plan: &Plan) -> Result<(), CompileError> {
    let (ir, hint_bytes) = (shared.ir, BURST * plan.hints * size_of::<u32>());
    let names: Vec<_> = (1..=plan.stages.len()).map(|number| format!("{}{number}", symbol::STAGE)).collect();
    for (number, name) in names.iter().enumerate() {
        stages::build(shared, plan, number, declare_loop(ir, name, false, true))?;
    }
    for (name, early) in [(symbol::BURST, &[][..]), (symbol::STAGED, &names)] {
        let (frames, count, env, _) = over_frames(shared, declare_loop(ir, name, true, false));
        let hints = ir.buffer(hint_bytes);
        ir.fill(hints, u8::MAX, hint_bytes as u64);
        let args = [frames.into(), count.into(), env.into(), hints.into()];
        ir.when(ir.compare(count, UGE, LEAST_STAGED), Odds::Usual, || {
            early.iter().for_each(|stage| _ = ir.call(stage, 0, &args))
        });
        ir.ret(Some(result(ir.call(symbol::LAST_STAGE, 64, &args))));
    }
    Ok(())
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
