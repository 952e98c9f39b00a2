//! A program in the form in which its engine runs it.

mod cpu;
#[cfg(feature = "jit")]
mod from_ir;
mod recipe;
#[cfg(feature = "jit")]
mod trial;

use std::sync::Arc;

pub(crate) use cpu::{check_cpu_level, cpu_name, host_cpu_level};
pub(crate) use recipe::{Form, Recipe};
use uxdp_core::Relocated;
use uxdp_core::kernel::KernelProgram;
use uxdp_maps::{Map, Target};
use uxdp_vm::native::{LookAhead, RunBurst};
use uxdp_vm::{INSTRUCTION_BUDGET, Interpreter};

use crate::inspect::Linked;
use crate::{Emit, Engine, Error, Object, Result};

/// Native code for bursts.
pub(crate) struct Native {
    pub run: RunBurst,
    pub look_ahead: Option<LookAhead>,
    pub linked: Linked,
}

impl Native {
    /// `code` must be the compiler's.
    fn link(program: &Relocated, code: Vec<u8>, maps: Vec<Map>) -> Result<Self> {
        let linked = Linked::new(program, code, maps)?;
        // SAFETY: the code is the compiler's, or from a file that the caller has vouched for.
        let passes = unsafe { linked.code.passes() };
        let (run, look_ahead) =
            passes.ok_or_else(|| Error::Unsupported("the compiler made no loop".into()))?;
        Ok(Self { run, look_ahead, linked })
    }
}

pub(crate) enum Executable {
    Native(Box<Recipe>, Native),
    Checked(Arc<Interpreter>),
    Kernel(KernelProgram),
}

impl Executable {
    pub fn new(object: &Object, program: &Relocated, maps: Vec<Map>) -> Result<Self> {
        uxdp_vm::helpers::check_support(program).map_err(Error::from_load)?;
        if object.engine == Engine::Checked {
            return Ok(Self::Checked(Arc::new(
                Interpreter::new(program.clone(), maps, INSTRUCTION_BUDGET).map_err(Error::from_load)?,
            )));
        }
        if let Some(stored) =
            object.stored.as_ref().map(|file| file.code_for(object, program)).transpose()?.flatten()
        {
            return Self::native(object, program, Recipe::Stored(stored), maps);
        }
        let verified = uxdp_core::kernel::verify(program.clone()).map_err(Error::from_load)?;
        #[cfg(feature = "jit")]
        if let Some((recipe, code)) = from_ir::prepare(object, &verified)? {
            return Ok(Self::Native(Box::new(recipe), Native::link(program, code, maps)?));
        }
        Self::native(object, program, Recipe::Bytecode(verified), maps)
    }

    pub fn native(object: &Object, program: &Relocated, recipe: Recipe, maps: Vec<Map>) -> Result<Self> {
        let native = Native::link(program, recipe.make(object, Form::Burst)?, maps)?;
        Ok(Self::Native(Box::new(recipe), native))
    }

    /// What a program array holds for this program: an address for tail calls, and its owner.
    pub fn callee(&self, object: &Object, program: &Relocated, maps: Vec<Map>) -> Result<(usize, Target)> {
        match self {
            Self::Checked(interpreter) => Ok((Arc::as_ptr(interpreter) as usize, interpreter.clone())),
            // Nothing here calls it.
            Self::Kernel(_) => Ok((usize::MAX, Arc::new(()))),
            Self::Native(recipe, _) => {
                let linked = Linked::new(program, recipe.make(object, Form::Callee)?, maps)?;
                Ok((linked.entry, Arc::new(linked)))
            }
        }
    }

    pub fn in_kernel(&self) -> Option<&KernelProgram> {
        if let Self::Kernel(program) = self { Some(program) } else { None }
    }

    pub fn recipe(&self) -> Result<&Recipe> {
        match self {
            Self::Checked(_) => Err(Error::invalid("the checked engine compiles nothing")),
            Self::Kernel(_) => Err(Error::invalid("a program that stays in the kernel is not compiled here")),
            Self::Native(recipe, _) => Ok(recipe),
        }
    }

    pub fn emit(&self, object: &Object, what: Emit) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.recipe()?.make(object, Form::Text(what))?).into_owned())
    }
}
