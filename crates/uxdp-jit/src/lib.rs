//! Compiles verified XDP programs with LLVM. This is the only crate that links it.
//!
//! [`analysis`] finds what each register points to, [`lift`] turns the program and its helpers
//! into IR with that knowledge, and [`backend`] optimises the IR and emits an object file.
//! [`plan`] finds the hot paths in a profile, which are lifted beside the general code.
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
mod plan;
mod source;
pub mod trial;

use std::sync::Arc;

use analysis::Effort;
use inkwell::context::Context;
pub use source::{Source, regenerate};

/// The major version of the LLVM that is linked.
pub const LLVM_RELEASE: &str = env!("UXDP_LLVM_RELEASE");
use uxdp_core::{Error, Plain, Result, Verified};
use uxdp_vm::{CodeSource, CompiledFrom, Form, Optimisation, Outline, Probed, Profile, Specialised};

/// LLVM recurses along chains of dependent instructions, so it gets a thread of its own with this much stack.
const STACK_SIZE: usize = 256 << 20;

/// Compiles a program that has passed [`uxdp_vm::helpers::check_support`].
#[derive(Clone)]
pub struct Compiler {
    /// The program.
    pub program: Verified,
    /// What to inline.
    pub level: Optimisation,
    /// LLVM's name of the processor, if not this machine's.
    pub cpu: Option<String>,
    /// The IR to compile in place of the instructions. Prefetch passes and timers' callbacks still come from those.
    pub source: Option<Arc<Source>>,
}

/// Why a verified program did not compile.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct CompileError(String);

impl Compiler {
    /// For this machine, from the instructions, with every optimisation.
    pub fn new(program: Verified) -> Self {
        Self { program, level: Optimisation::default(), cpu: None, source: None }
    }

    /// Runs `lift` on a new module, and compiles that.
    fn build<T: Send>(
        &self,
        form: Form,
        effort: Effort,
        cpu: Option<&str>,
        lift: impl FnOnce(&ir::Ir<'_>) -> Result<T, CompileError> + Send,
    ) -> Result<(Vec<u8>, T)> {
        let build = || {
            isolation::IS_IN_LLVM.set(true);
            let _no_fork = isolation::use_llvm();
            let (machine, context) = (backend::target_machine(cpu)?, Context::create());
            let ir = ir::Ir::new(&context, &machine);
            let lifted = lift(&ir)?;
            Ok((backend::emit(&ir, &machine, form, effort)?, lifted))
        };
        let thread = std::thread::Builder::new().name("uxdp-compile".into()).stack_size(STACK_SIZE);
        let outcome =
            std::thread::scope(|scope| match thread.spawn_scoped(scope, build).map(|thread| thread.join()) {
                Ok(Ok(outcome)) => outcome,
                Ok(Err(_)) => Err(CompileError("the compiler failed, which is a bug of uxdp's".into())),
                Err(error) => Err(CompileError(format!("no thread could be started: {error}"))),
            });
        isolation::wait_for_llvm_at_exit();
        outcome.map_err(|error| {
            Error::Unsupported(format!("cannot compile program `{}`: {error}", Plain(&self.program.name)))
        })
    }
}

impl CodeSource for Compiler {
    fn origin(&self) -> CompiledFrom {
        if self.source.is_some() { CompiledFrom::Ir } else { CompiledFrom::Bytecode }
    }

    fn make(&self, form: Form, cpu: Option<&str>) -> Result<Vec<u8>> {
        // A hot path takes in the programs that it tail-calls often.
        let is_replaced =
            form == Form::Quick || (form == Form::Callee && self.level >= Optimisation::HotPath);
        let effort = if is_replaced && self.source.is_none() { Effort::Quick } else { Effort::Thorough };
        let lift = |ir: &ir::Ir<'_>| {
            exports::general(
                lift::Shared::new(ir, &self.program, self.level, effort),
                form,
                self.source.as_deref(),
            )
        };
        Ok(self.build(form, effort, cpu.or(self.cpu.as_deref()), lift)?.0)
    }

    fn instrument(&self, form: Form, first_probe: usize) -> Result<Probed> {
        let (object, lookups) = self.build(form, Effort::Thorough, None, |ir| {
            let probes = lift::Probes { first: first_probe, lookups: Default::default() };
            let shared = lift::Shared::new(ir, &self.program, Optimisation::Maps, Effort::Thorough);
            exports::general(shared.with_probes(&probes), form, None)?;
            Ok(probes.lookups.take())
        })?;
        let lookups = lookups.into_iter().map(|(pc, maps)| (pc, maps.names(&self.program)));
        Ok(Probed { object, lookups: lookups.collect() })
    }

    fn stack_size(&self) -> Option<usize> {
        Some(self.program.stack_size())
    }

    fn specialise(
        &self,
        profile: &Profile,
        form: Form,
        cpu: Option<&str>,
        is_wanted: &(dyn Fn(&Outline) -> bool + Sync),
    ) -> Result<Option<Specialised>> {
        let Some((plan, code)) = plan::Plan::new(profile) else { return Ok(None) };
        let outline = plan.outline(&code);
        if !is_wanted(&outline) {
            return Ok(None);
        }
        let (object, exits) = self.build(form, Effort::Thorough, cpu.or(self.cpu.as_deref()), |ir| {
            exports::hot_path(lift::Shared::of_code(ir, code, profile.stack_size, self.level), &plan)
        })?;
        let side_exits = exits.into_iter().map(|pc| plan::location(&profile.program, pc)).collect();
        Ok(Some(Specialised { outline, side_exits, object }))
    }
}
