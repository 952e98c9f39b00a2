//! Decides whether an object's IR may stand in for the instructions that the kernel verified.

use std::sync::Arc;

use uxdp_core::{ObjectFile, Plain, Relocated, Verified};
use uxdp_jit::Source;

use super::{Form, Recipe, trial};
use crate::{CompileFrom, Error, Object, Result};

/// The recipe and its code for bursts, unless the program is to be compiled from bytecode.
pub(super) fn prepare(object: &Object, program: &Verified) -> Result<Option<(Recipe, Vec<u8>)>> {
    let name = Plain(&program.name);
    match (
        object.compile_from,
        (object.compile_from != CompileFrom::Bytecode).then(|| attempt(object, program)),
    ) {
        (CompileFrom::Ir, Some(Err(why))) => Err(Error::Unsupported(format!(
            "program `{name}` cannot be compiled from IR: {}; use `--from bytecode`",
            Plain(why)
        ))),
        (_, Some(Err(why))) => {
            log::warn!("program `{name}` is compiled from bytecode, because {}", Plain(why));
            Ok(None)
        }
        (_, outcome) => Ok(outcome.and_then(std::result::Result::ok)),
    }
}

fn is_same(one: &Relocated, other: &Relocated) -> bool {
    let names = |program: &Relocated| program.maps.iter().map(|spec| spec.name.clone()).collect::<Vec<_>>();
    (&one.insns, &one.kfuncs, one.flavour, names(one))
        == (&other.insns, &other.kfuncs, other.flavour, names(other))
}

/// The error is the reason, for people.
fn attempt(object: &Object, program: &Verified) -> Result<(Recipe, Vec<u8>), String> {
    let bitcode = object.file.embedded_ir().ok_or("the object carries no IR, which `uxdp build` adds")?;
    let regenerate = || ObjectFile::parse(&uxdp_jit::regenerate(bitcode)?).map_err(|error| error.to_string());
    let regenerated = object.regenerated.get_or_init(regenerate).as_ref()?;
    let differs = "its IR is refused, for it does not compile to the instructions that the kernel verified \
        (it is another program's, or was not built by clang 19 with -O2)";
    let (mut twin, symbols) =
        regenerated.relocate_with_symbols(&program.name).and_then(Result::ok).ok_or(differs)?;
    object.controls.inspect(|controls| controls.adjust_program(&mut twin));
    if !is_same(&twin.unbound(), program) {
        return Err(differs.into());
    }
    let fixed = object.controls.map(|controls| controls.fixed_helpers()).unwrap_or_default();
    let recipe = Recipe::Ir(program.clone(), Arc::new(Source::read(bitcode, program, &symbols, &fixed)?));
    let make = |recipe: &Recipe| recipe.make(object, Form::Burst).map_err(|error| error.to_string());
    let code = make(&recipe)?;
    trial::compare(program, [&make(&Recipe::Bytecode(program.clone()))?, &code]).map_err(|why| {
        format!("its IR did not behave as its instructions do, so its source most likely has undefined behaviour: {why}")
    })?;
    Ok((recipe, code))
}
