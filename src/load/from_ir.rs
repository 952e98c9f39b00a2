//! Decides whether an object's IR may replace the instructions that the kernel verified.

use std::sync::Arc;

use uxdp_core::{ObjectFile, Plain, Relocated, Verified};
use uxdp_jit::{Compiler, Source, trial};
use uxdp_vm::{CodeSource, Form};

use crate::{CompileFrom, Error, HotPath, Object, Optimisation, Result};

/// The compiler for a program, as the object is set.
pub(super) fn compiler(object: &Object, program: Verified) -> Result<Compiler> {
    let most = if object.hot_path == HotPath::Off { Optimisation::LookAhead } else { Optimisation::Stages };
    let plain = Compiler {
        level: object.optimisation.min(most),
        cpu: object.target_cpu.clone(),
        ..Compiler::new(program)
    };
    let name = Plain(&plain.program.name);
    match (object.compile_from != CompileFrom::Bytecode).then(|| attempt(object, &plain)) {
        None => Ok(plain),
        Some(Ok(from_ir)) => Ok(from_ir),
        Some(Err(why)) if object.compile_from == CompileFrom::Ir => Err(Error::Unsupported(format!(
            "program `{name}` cannot be compiled from IR: {}; use `--from bytecode`",
            Plain(why)
        ))),
        Some(Err(why)) => {
            log::warn!("program `{name}` is compiled from bytecode, because {}", Plain(why));
            Ok(plain)
        }
    }
}

fn is_same(one: &Relocated, other: &Relocated) -> bool {
    let names = |program: &Relocated| program.maps.iter().map(|spec| spec.name.clone()).collect::<Vec<_>>();
    (&one.insns, &one.kfuncs, one.attach_type, names(one))
        == (&other.insns, &other.kfuncs, other.attach_type, names(other))
}

/// The error is the reason, for people.
fn attempt(object: &Object, plain: &Compiler) -> Result<Compiler, String> {
    let program = &plain.program;
    if object.file.entry().is_some() {
        return Err("objects that are linked together are compiled from their bytecode".into());
    }
    let bitcode = object.file.embedded_ir().ok_or("the object carries no IR, which `uxdp build` adds")?;
    let regenerate = || ObjectFile::parse(&uxdp_jit::regenerate(bitcode)?).map_err(|error| error.to_string());
    let regenerated = object.regenerated.get_or_init(regenerate).as_ref()?;
    let differs = &*format!(
        "its IR is refused, for it does not compile to the instructions that the kernel verified \
        (it is another program's, or was not built by clang {} with -O2)",
        uxdp_jit::LLVM_RELEASE
    );
    let (mut rebuilt, symbols) =
        regenerated.relocate_with_symbols(&program.name).and_then(Result::ok).ok_or(differs)?;
    if let Some(controls) = object.controls {
        controls.adjust_program(&mut rebuilt);
    }
    if program.poisoned.keys().all(|pc| *pc < rebuilt.insns.len()) {
        program.poisoned.iter().for_each(|(pc, what)| rebuilt.poison(*pc, what.clone()));
    }
    if !is_same(&rebuilt.unbound(), program) {
        return Err(differs.into());
    }
    let fixed = object.controls.map(|controls| controls.fixed_helpers()).unwrap_or_default();
    let from_ir = Compiler {
        source: Some(Arc::new(Source::read(bitcode, program, &symbols, &fixed)?)),
        ..plain.clone()
    };
    let make = |compiler: &Compiler| compiler.make(Form::Burst, None).map_err(|error| error.to_string());
    trial::compare(program, [&make(plain)?, &make(&from_ir)?]).map_err(|why| {
        format!("its IR did not behave as its instructions do, so its source most likely has undefined behaviour: {why}")
    })?;
    Ok(from_ir)
}
