//! `uxdp build` and `uxdp compile`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use serde_json::json;
use uxdp::{Error, Object};
use uxdp_core::Plain;

use crate::args::{Build, Compile, Cpu};
use crate::files::{self, Replacement};

/// The release of LLVM that uxdp links. Only its IR compiles to the same instructions again.
#[cfg(feature = "jit")]
const LLVM: &str = uxdp_jit::LLVM_RELEASE;
#[cfg(not(feature = "jit"))]
const LLVM: &str = "19";
pub const FOR_BPF: [&str; 6] = ["-O2", "-g", "-target", "bpf", "-c", "-Wno-unused-command-line-argument"];

/// The first clang that runs, and its major version.
pub fn find_clang() -> Result<(OsString, Option<u32>)> {
    let others = (11..=30).rev().map(|version| format!("clang-{version}"));
    let usual = [format!("clang-{LLVM}"), "clang".into()].into_iter().chain(others).map(OsString::from);
    let named = std::env::var_os("CLANG");
    let version = |clang: OsString| {
        let output = Command::new(&clang).arg("-dumpversion").stdin(Stdio::null()).output().ok()?;
        Some((clang, String::from_utf8_lossy(&output.stdout).split('.').next()?.parse().ok()))
    };
    match named {
        Some(clang) => version(clang.clone())
            .with_context(|| format!("cannot run `{}`, which $CLANG names", clang.display())),
        None => { usual }
            .find_map(version)
            .with_context(|| format!("there is no clang; install clang-{LLVM}, or name one in $CLANG")),
    }
}

fn write_whole(path: &Path, input: &Path, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<usize> {
    files::check_distinct(&[path], &[input])?;
    let (file, bytes) = (Replacement::prepare(path)?, make()?);
    let failed = |error: io::Error| Error::Invalid(format!("cannot write it: {error}"));
    file.write(|out| out.write_all(&bytes).map_err(failed)).map(|()| bytes.len())
}

/// If a list of dependencies is asked for, has it name the object rather than a temporary file.
fn dependency_flags(given: &[String], output: &Path) -> Vec<String> {
    let has = |flags: &[&str]| given.iter().any(|arg| flags.iter().any(|flag| arg.starts_with(flag)));
    let target = (!has(&["-MT", "-MQ"])).then(|| format!("-MQ{}", output.display()));
    let file = (!has(&["-MF"])).then(|| format!("-MF{}", output.with_extension("d").display()));
    target.into_iter().chain(file).filter(|_| has(&["-MD", "-MMD"])).collect()
}

pub fn build(args: &Build) -> Result<ExitCode> {
    let (clang, version) = find_clang()?;
    let run = |stage: &[&str], input: &Path, output: &Path| {
        let mut command = Command::new(&clang);
        command.args(FOR_BPF).args(&args.clang);
        command.arg(format!("-I/usr/include/{}-linux-gnu", std::env::consts::ARCH));
        let status = command.args(stage).arg(Path::new(".").join(input)).arg("-o").arg(output).status()?;
        ensure!(status.success(), "{} could not compile {}", clang.display(), args.source.display());
        Ok(())
    };
    let output = args.output.clone().unwrap_or_else(|| args.source.with_extension("o"));
    let make = || {
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let (bitcode, object) = (folder.path().join("program.bc"), folder.path().join("program.o"));
        // In one step clang would embed the IR from before its optimiser, or forget -mcpu.
        let dependencies = dependency_flags(&args.clang, &output);
        let first: Vec<_> = dependencies.iter().map(String::as_str).chain(["-emit-llvm"]).collect();
        run(&first, &args.source, &bitcode)?;
        run(
            &["-Xclang", "-disable-llvm-passes", "-Xclang", "-fembed-bitcode=bitcode", "-x", "ir"],
            &bitcode,
            &object,
        )?;
        Ok(std::fs::read(object)?)
    };
    write_whole(&output, &args.source, make)?;
    if version != LLVM.parse().ok() {
        log::warn!(
            "{} is not clang {LLVM}, so uxdp will most likely use only the bytecode",
            Plain(clang.display())
        );
    }
    Ok(ExitCode::SUCCESS)
}

pub fn compile(args: &Compile) -> Result<ExitCode> {
    if !args.source.maps.is_empty() && args.training.train.is_none() {
        bail!(
            "a compiled file holds no map state, so here --maps only serves --train; give it to `uxdp run`"
        );
    }
    let mut object: Object = args.source.open()?;
    args.source.program.iter().for_each(|name| _ = object.select([name]));
    let level = (!matches!(args.cpu, Cpu::Native)).then_some(args.cpu as u8);
    let make = || {
        if args.training.train.is_none() {
            return Ok(object.compile(level)?);
        }
        let loaded = object.load()?;
        args.source.state()?.apply(&loaded)?;
        let is_chosen = |name: &&str| args.source.program.as_deref().is_none_or(|chosen| chosen == *name);
        let programs = object.interface_programs().filter(is_chosen).map(|name| loaded.program(name));
        args.training.apply(&programs.collect::<uxdp::Result<Vec<_>>>()?, None)?;
        Ok(loaded.compile(level)?)
    };
    files::check_distinct(&[&args.output], &Vec::from_iter(args.training.train.as_deref()))?;
    let size = write_whole(&args.output, &args.source.object, make)?;
    if args.source.json && !files::is_stream(&args.output) {
        writeln!(io::stdout(), "{}", json!({ "output": args.output, "bytes": size }))?;
    } else {
        log::info!(
            "wrote {} to {}; run it with --trust",
            HumanBytes(size as u64),
            Plain(args.output.display())
        );
    }
    Ok(ExitCode::SUCCESS)
}
