//! From a program's name to an executable.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use uxdp_core::{LoadError, Relocated, kernel};
use uxdp_dataplane::{Pipeline, cpus};
use uxdp_maps::lock;
use uxdp_vm::{CodeSource, Env, Executable};

use crate::{CompiledFrom, Emit, Engine, Error, Frames, Loaded, Object, Result, Runner};

/// How many runs of frames a training takes, and their length. Flows show only in frames that are near each other.
const TRAINING_RUNS: usize = 20;
const TRAINING_RUN: usize = 1000;

/// A program that is ready to run. It clones cheaply; each thread takes a [`Runner`] from it.
#[derive(Clone)]
pub struct Program {
    pub(crate) loaded: Loaded,
    pub(crate) executable: Arc<Executable>,
}

impl Program {
    /// The name of its function.
    pub fn name(&self) -> &str {
        &self.executable.program().name
    }

    /// The loaded object that it is of.
    pub fn loaded(&self) -> &Loaded {
        &self.loaded
    }

    /// Whether it takes multi-buffer frames, being in an `xdp.frags` section.
    pub fn takes_fragments(&self) -> bool {
        self.executable.program().attach_type.fragments
    }

    /// The number of BPF instructions, with those of its subprograms.
    pub fn instructions(&self) -> usize {
        self.executable.program().insns.len()
    }

    /// The size of its native code in bytes, if it has any.
    pub fn code_size(&self) -> Option<usize> {
        self.executable.code().map(|code| code.range().len())
    }

    /// Where its native code came from, if it has any.
    pub fn compiled_from(&self) -> Option<CompiledFrom> {
        self.executable.source().ok().map(CodeSource::origin)
    }

    /// The names of the helpers and kfuncs that it calls, sorted.
    pub fn helpers(&self) -> Vec<&'static str> {
        uxdp_vm::helpers::used(self.executable.program())
            .flatten()
            .map(|helper| helper.name())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// The names of the maps that it uses.
    pub fn maps(&self) -> impl Iterator<Item = &str> {
        self.executable.program().maps.iter().map(|spec| spec.name.as_str())
    }

    /// Compiles it again to text, or gives its plan. After a [training](Self::train), the code is the hot path's.
    ///
    /// # Errors
    /// If the program was not compiled here, or a plan is asked for and there is none.
    pub fn emit(&self, what: Emit) -> Result<String> {
        self.executable.emit(what)
    }

    /// Compiles the [hot path](crate::HotPath) for frames like these now, instead of waiting for traffic.
    ///
    /// The frames run as on CPU `cpu`, or on the first that this thread has. They see the maps as they are, and one
    /// another's changes, which stay in a scratch copy. Of more than 20,000, twenty evenly spaced runs are used.
    ///
    /// # Errors
    /// If the program cannot have a hot path, as under the checked engine, or the process may not use that CPU.
    pub fn train(&self, frames: &Frames, cpu: Option<u32>) -> Result<()> {
        self.loaded.0.backend.refresh()?;
        let services = self.loaded.0.services.clone();
        let mut env = Env::new(cpu.unwrap_or_else(cpus::first), services)
            .map_err(Error::system("train the program"))?;
        let period = frames.len().div_ceil(TRAINING_RUNS).max(TRAINING_RUN);
        let chosen = frames.iter().enumerate().filter(|(index, _)| index % period < TRAINING_RUN);
        self.executable.train(chosen.map(|(_, frame)| frame), &mut env)
    }

    /// Whether it can compile a hot path: it is not interpreted or from a compiled file, and that is not turned off.
    pub fn can_train(&self) -> bool {
        self.executable.can_specialise()
    }

    /// A runner for the calling thread. If the thread is pinned to a CPU, the runner counts as
    /// that one. Otherwise it takes the lowest that the fewest of this object's runners have.
    ///
    /// # Errors
    /// If the program stays in the kernel, or has the kernel as its fallback.
    pub fn runner(&self) -> Result<Runner> {
        let allowed = cpus::allowed();
        self.own_runner(if let [only] = allowed[..] { Some(only) } else { None })
    }

    /// A runner that counts as `cpu`, for `bpf_get_smp_processor_id` and per-CPU maps.
    ///
    /// # Errors
    /// As [`Self::runner`], and if `cpu` is not a possible CPU of this machine.
    pub fn runner_on(&self, cpu: u32) -> Result<Runner> {
        self.own_runner(Some(cpu))
    }

    fn own_runner(&self, cpu: Option<u32>) -> Result<Runner> {
        self.loaded.0.backend.require_userspace("have a runner")?;
        Runner::new(self.clone(), cpu)
    }
}

impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Program").field(&self.name()).finish()
    }
}

#[doc(hidden)]
impl From<&Program> for Pipeline {
    fn from(program: &Program) -> Self {
        let mut pipeline = Self::new(program.executable.clone(), program.loaded.0.services.clone());
        pipeline.owner = Some(program.loaded.0.clone());
        pipeline
    }
}

impl Loaded {
    /// The XDP program with this function name.
    pub fn program(&self, name: &str) -> Result<Program> {
        let mut programs = lock(&self.0.programs);
        if !programs.contains_key(name) {
            programs.insert(name.into(), self.prepare(name)?);
        }
        Ok(Program { loaded: self.clone(), executable: programs[name].clone() })
    }

    /// The program that the interface has, if the object has [adopted](Object::adopt) that.
    #[cfg(feature = "af-xdp")]
    pub fn adopted(&self) -> Option<Program> {
        self.program(self.0.backend.kernel_object()?.matched.as_ref()?).ok()
    }

    fn prepare(&self, name: &str) -> Result<Arc<Executable>> {
        let object = &self.0.object;
        let stored = object.stored.as_ref().and_then(|file| file.program(object, name));
        let is_stored = stored.is_some();
        let program = stored.map(Ok).or_else(|| object.file.relocate(name));
        let mut program =
            program.ok_or_else(|| Error::not_found("XDP program", name, object.programs()))??;
        if HashSet::<_>::from_iter(self.specs().iter().map(|spec| &spec.name)).len() != self.specs().len() {
            return Err(Error::Damaged("not a valid BPF object: two of its maps have one name".into()));
        }
        let maps = program.maps.iter().map(|spec| self.map(&spec.name)).collect::<Result<Vec<_>>>()?;
        maps.iter().try_for_each(|map| map.check_caller(&program))?;
        let maps: Vec<_> = maps.into_iter().map(|map| map.raw).collect();
        if let Some(controls) = object.controls {
            controls.adjust_program(&mut program);
        }
        if let Some(executable) = self.0.backend.load(&program, &maps)? {
            return Ok(executable);
        }
        if !is_stored {
            program = uxdp_vm::helpers::without_refused(program, |program| {
                match kernel::verify(program.clone()) {
                    // The interpreter takes programs that the verifier does not, so a rejection says nothing of them.
                    Err(LoadError::Rejected(_)) if object.engine == Engine::Checked => {
                        Err(LoadError::Privileges)
                    }
                    outcome => outcome.map(drop),
                }
            })?;
        }
        if !is_stored && object.engine == Engine::Jit && name == crate::Chain::PROGRAM {
            // In the chain a program has another's licence, and so its helpers.
            let parts = object.file.chain().into_iter().filter_map(|name| object.file.relocate(&name)?.ok());
            parts
                .filter(|part| part.license != program.license)
                .try_for_each(|part| kernel::verify(part).map(drop))?;
        }
        let executable = if object.engine == Engine::Checked {
            Executable::checked(program, maps)
        } else {
            let source = code_source(object, &program, &maps)?;
            // SAFETY: the source is the compiler with the verified program, or a file that the user has vouched for.
            unsafe { Executable::native(program, maps, source, object.hot_path, object.optimisation) }
        }?;
        self.0
            .services
            .prepare(executable.program())
            .map_err(Error::system("read this namespace's routes"))?;
        self.0.backend.add_program(&executable).map(|()| executable)
    }
}

/// The code in the object's compiled file, if that still fits. Otherwise the compiler, once the kernel has verified the program.
fn code_source(object: &Object, program: &Relocated, maps: &[uxdp_maps::Map]) -> Result<Box<dyn CodeSource>> {
    if let Some(stored) =
        object.stored.as_ref().map(|file| file.code_for(object, program)).transpose()?.flatten()
    {
        stored.prepare(maps)?;
        return Ok(Box::new(stored));
    }
    #[cfg(feature = "jit")]
    return Ok(Box::new(super::from_ir::compiler(object, kernel::verify(program.clone())?)?));
    #[cfg(not(feature = "jit"))]
    Err(Error::Unsupported(
        "this build has no JIT; enable the `jit` feature, run a compiled file, or use the checked engine"
            .into(),
    ))
}
