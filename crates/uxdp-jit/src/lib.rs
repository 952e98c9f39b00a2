//! Compiles verified XDP programs with LLVM. This is the only crate that links it.
//!
//! [`analysis`] finds what each register points to, [`lift`] turns the program and its helpers
//! into IR with that knowledge, and [`backend`] optimises the IR and emits an object file.
//! [`source`] reads the IR that a program was built from, which is then lifted in its place.
//!
//! This crate is an implementation detail of `uxdp`.

mod alias;
mod analysis;
mod backend;
mod debug;
mod exports;
mod forwarding;
mod ir;
mod isolation;
mod lift;
mod source;

use std::collections::BTreeMap;
use std::sync::Arc;

use inkwell::context::Context;
pub use isolation::isolated;
pub use source::{Source, regenerate};
use uxdp_core::Verified;

/// How much is compiled together with the program. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Level {
    /// Every helper is a call.
    Plain,
    /// Helpers are inlined, but map lookups are calls.
    Helpers,
    /// Map lookups are inlined too.
    Maps,
    /// A look-ahead pass prefetches what large lookups will need.
    #[default]
    LookAhead,
}

/// How to compile.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What to inline.
    pub level: Level,
    /// LLVM's name of the processor, if not this machine's.
    pub cpu: Option<String>,
    /// Whether to make a target of tail calls, rather than a burst loop.
    pub tail_callee: bool,
    /// What to compile in place of the instructions. Look-ahead and timers' callbacks still come from those.
    pub source: Option<Arc<Source>>,
}

/// What to produce.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// An object file for [`uxdp_vm::native::Code`].
    Object,
    /// The optimised IR, as text.
    Ir,
    /// Assembly, as text.
    Assembly,
}

/// Why a verified program did not compile.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CompileError(String);

/// Compiles a program that has passed [`uxdp_vm::helpers::check_support`].
pub fn compile(program: &Verified, options: &Options, output: Output) -> Result<Vec<u8>, CompileError> {
    build(program, options, None, output)
}

/// Code that counts in a [`Trail`](uxdp_vm::trail::Trail), and must not run without one.
pub struct Probed {
    /// The object file.
    pub object: Vec<u8>,
    /// The names of each lookup's maps, by its position.
    pub lookups: BTreeMap<usize, String>,
}

/// Compiles a program's instructions with probes, which are numbered from `first_probe`.
pub fn instrument(program: &Verified, tail_callee: bool, first_probe: usize) -> Result<Probed, CompileError> {
    let options = Options { level: Level::Maps, tail_callee, ..Options::default() };
    let probes = lift::Probes { first: first_probe, lookups: Default::default() };
    let object = build(program, &options, Some(&probes), Output::Object)?;
    let lookups = probes.lookups.take().into_iter().map(|(pc, maps)| (pc, maps.names(program)));
    Ok(Probed { object, lookups: lookups.collect() })
}

fn build(
    program: &Verified,
    options: &Options,
    probes: Option<&lift::Probes>,
    output: Output,
) -> Result<Vec<u8>, CompileError> {
    let _no_fork = isolation::use_llvm();
    let machine = backend::target_machine(options.cpu.as_deref())?;
    let context = Context::create();
    let ir = ir::Ir::new(&context, &machine);
    exports::build(&ir, program, options, probes)?;
    backend::emit(&ir, &machine, output)
}
