//! `uxdp check`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use indicatif::HumanCount;
use serde_json::{Value, json};
use uxdp::{CompiledFrom, Loaded, Object, Program};
use uxdp_core::{Plain, placement};

use crate::args::{Check, Emit};

type Checked = (String, uxdp::Result<Program>);
/// Why programs would run in the kernel under `uxdp exec`, by their names.
type Reasons = std::collections::BTreeMap<String, String>;

pub fn check(args: &Check) -> Result<ExitCode> {
    let mut object = args.source.open()?;
    // Each on its own, so that one failure does not hide the rest.
    let loaded = object.select(None::<String>).load()?;
    let names = args
        .source
        .program
        .clone()
        .filter(|_| args.source.then.is_empty())
        .map_or_else(|| object.programs().map(String::from).collect(), |name| vec![name]);
    let programs: Vec<Checked> =
        names.into_iter().map(|name| (name.clone(), loaded.program(&name))).collect();
    if args.training.train.is_some() {
        args.source.state()?.apply(&loaded)?;
        args.training.apply(programs.iter().flat_map(|(_, program)| program), None)?;
    }
    let is_unsupported = |name: &str| {
        programs
            .iter()
            .any(|(own, program)| own == name && matches!(program, Err(uxdp::Error::Unsupported(_))))
    };
    let in_kernel = placement::in_kernel(object.file(), is_unsupported);
    let mut out = io::stdout().lock();
    match args.emit {
        _ if programs.iter().any(|(_, program)| {
            matches!(program, Err(uxdp::Error::Privileges | uxdp::Error::NotFound(_)))
        }) => {}
        Some(form) => {
            for program in programs.iter().flat_map(|(_, program)| program) {
                let (comment, form) = match form {
                    Emit::Asm => ('#', uxdp::Emit::Assembly),
                    Emit::LlvmIr => (';', uxdp::Emit::LlvmIr),
                    Emit::Plan => ('#', uxdp::Emit::Plan),
                };
                write!(out, "{comment} program {}\n{}", Plain(program.name()), program.emit(form)?)?;
            }
        }
        None if args.source.json => writeln!(out, "{}", to_json(&object, &loaded, &programs, &in_kernel))?,
        None => describe(&object, &loaded, &programs, &in_kernel, &mut out)?,
    }
    let mut errors: Vec<_> = programs.into_iter().filter_map(|(_, program)| program.err()).collect();
    errors.dedup_by_key(|error| error.to_string());
    let last = errors.pop();
    errors.iter().for_each(|error| log::error!("{error}"));
    last.map_or(Ok(()), Err)?;
    if args.training.train.is_none() {
        args.source.state()?.apply(&loaded)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(
    object: &Object,
    loaded: &Loaded,
    programs: &[Checked],
    in_kernel: &Reasons,
    out: &mut impl Write,
) -> io::Result<()> {
    let list =
        |names: Vec<&str>| if names.is_empty() { Plain("none".into()) } else { Plain(names.join(", ")) };
    for (name, program) in programs {
        let place = in_kernel
            .get(name)
            .map(|why| format!("  exec     runs it in the kernel, because {}\n", Plain(why)));
        let Ok(program) = program else {
            write!(out, "program {}: cannot run\n{}", Plain(name), place.unwrap_or_default())?;
            continue;
        };
        let compiled = program.code_size().map_or("not verified (checked engine)".into(), |size| {
            let size = HumanCount(size as u64);
            match program.compiled_from() {
                Some(CompiledFrom::File) => format!("trusted, {size} bytes of stored native code"),
                Some(CompiledFrom::Ir) => format!("verified, {size} bytes of native code from its IR"),
                _ => format!("verified, {size} bytes of native code"),
            }
        });
        writeln!(
            out,
            "program {}: {} instructions, {compiled}",
            Plain(name),
            HumanCount(program.instructions() as u64)
        )?;
        writeln!(
            out,
            "  helpers  {}\n  maps     {}",
            list(program.helpers()),
            list(program.maps().collect())
        )?;
        write!(out, "{}", place.as_deref().unwrap_or("  exec     runs it in uxdp\n"))?;
    }
    if let Some(width) =
        loaded.maps().map(|map| Plain(map.name()).to_string().chars().count().clamp(3, 40)).max()
    {
        writeln!(out, "\n{:width$}  {:16}  {:>5}  {:>7}  {:>11}", "map", "type", "key", "value", "entries")?;
        for map in loaded.maps() {
            let entries = HumanCount(map.max_entries().into()).to_string();
            writeln!(
                out,
                "{:width$}  {:16}  {:>5}  {:>7}  {entries:>11}",
                Plain(map.name()),
                map.kind(),
                map.key_size(),
                map.value_size()
            )?;
        }
    }
    object
        .skipped()
        .try_for_each(|(name, reason)| writeln!(out, "skipped {}: {}", Plain(name), Plain(reason)))
}

fn to_json(object: &Object, loaded: &Loaded, programs: &[Checked], in_kernel: &Reasons) -> Value {
    let program = |(name, program): &Checked| match program {
        Ok(program) => {
            let from = program.compiled_from().map(|from| format!("{from:?}").to_lowercase());
            json!({"name": name, "from": from, "instructions": program.instructions(), "helpers": program.helpers(), "maps": program.maps().collect::<Value>()})
        }
        Err(error) => json!({"name": name, "error": error.to_string()}),
    };
    let placed = |checked @ (name, outcome): &Checked| {
        let (mut json, reason) = (program(checked), in_kernel.get(name));
        json["runs_in"] = json!(reason.map(|_| "kernel").or(outcome.is_ok().then_some("uxdp")));
        json["reason"] = json!(reason);
        json
    };
    let map = |map: uxdp::maps::Map| json!({"name": map.name(), "type": map.kind().name(), "key_size": map.key_size(), "value_size": map.value_size(), "max_entries": map.max_entries()});
    json!({
        "programs": programs.iter().map(placed).collect::<Value>(),
        "maps": loaded.maps().map(map).collect::<Value>(),
        "skipped": object.skipped().map(|(name, reason)| json!({"name": name, "reason": reason})).collect::<Value>(),
    })
}
