//! The functions that compiled code exports: the burst loop, the bucket prefetch and the tail-call entry.

use std::mem::offset_of;

use inkwell::attributes::AttributeLoc;
use inkwell::module::Linkage;
use inkwell::values::FunctionValue;
use uxdp_core::{Frame, Tally};
use uxdp_vm::helpers::Helper;
use uxdp_vm::native::symbol;
use uxdp_vm::{Env, Form, Optimisation};

use crate::analysis::{Graph, State};
use crate::ir::{Load, result};
use crate::lift::{Lifter, Shared, over_frames, prefetch};
use crate::{CompileError, Source};

const PROGRAM: &str = "program";

pub fn build(shared: Shared<'_, '_>, form: Form, source: Option<&Source>) -> Result<(), CompileError> {
    let (ir, is_callee) = (shared.ir, form == Form::Callee);
    let graph = Graph::build(&shared.code, 0, State::of_program());
    let (word, pointer) = (ir.int_type(64).into(), ir.ptr_type().into());

    let function =
        ir.declare(if is_callee { symbol::ENTRY } else { PROGRAM }, ir.signature(Some(word), [pointer; 2]));
    let params = ir.define(function, if is_callee { Linkage::External } else { Linkage::Internal });
    let scope = shared.debug.begin(function, &shared.code.program.function_name(0));
    let lifter = Lifter::new(&shared, &graph, scope, ir.ptr(params[0]), ir.ptr(params[1]), None);
    match source {
        Some(source) => lifter.lift_source(source),
        None => lifter.lift(&params[..1])?,
    }
    if !is_callee {
        ir.attribute(function, AttributeLoc::Function, "alwaysinline", 0);
        burst(&shared, ir.declare(symbol::BURST, ir.signature(Some(word), [pointer, word, pointer])));
        if shared.level >= Optimisation::LookAhead
            && shared.code.inlines_lookups
            && shared.code.regions(0).is_empty()
        {
            prefetch::build(&shared, &graph)?;
        }
    }
    shared.lift_called_functions()
}

fn burst<'c>(shared: &Shared<'_, 'c>, function: FunctionValue<'c>) {
    let ir = shared.ir;
    let (frames, count, env, _) = over_frames(shared, function);
    let tally = ir.variable(ir.int_type(64));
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
        let code = ir.low_half(result(ir.call(PROGRAM, 64, &[frame.into(), env.into()])));
        if shared.probes.is_some() {
            ir.call(symbol::END_PATH, 0, &[env.into(), code.into()]);
        }
        ir.store(ir.field(frame, offset_of!(Frame, code)), ir.resize(code, 32), shared.aliases.frame());
        let byte = ir.intrinsic("umin", &[code, ir.word(Tally::INVALID.into())]);
        ir.store(
            tally,
            ir.add(ir.load(64, tally, Load::Private, None), ir.shl(ir.word(1), ir.mul(byte, 8))),
            None,
        );
    });
    ir.ret(Some(ir.load(64, tally, Load::Private, None)));
}
