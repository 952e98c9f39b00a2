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
use uxdp_vm::native::{Code, LookAhead, RunBurst, symbol};
use uxdp_vm::{INSTRUCTION_BUDGET, Interpreter};

use crate::{Emit, Engine, Error, Object, Result};

/// Native code for bursts.
pub(crate) struct Native {
    pub run: RunBurst,
    pub look_ahead: Option<LookAhead>,
    pub code: Code,
}

impl Native {
    /// `code` must be the compiler's.
    fn link(code: &[u8], maps: Vec<Map>) -> Result<Self> {
        let code = link(code, maps)?;
        // SAFETY: the code is the compiler's, or from a file that the caller has vouched for.
        let passes = unsafe { code.passes() };
        let (run, look_ahead) =
            passes.ok_or_else(|| Error::Unsupported("the compiler made no loop".into()))?;
        Ok(Self { run, look_ahead, code })
    }
}

pub(crate) enum Executable {
    Native(Box<Recipe>, Native),
    Checked(Arc<Interpreter>),
    Kernel(KernelProgram),
}

impl Executable {
    pub fn new(object: &Object, program: Relocated, maps: Vec<Map>) -> Result<Self> {
        uxdp_vm::helpers::check_support(&program).map_err(Error::from_load)?;
        if object.engine == Engine::Checked {
            return Ok(Self::Checked(Arc::new(
                Interpreter::new(program, maps, INSTRUCTION_BUDGET).map_err(Error::from_load)?,
            )));
        }
        if let Some(stored) =
            object.stored.as_ref().map(|file| file.code_for(object, &program)).transpose()?.flatten()
        {
            return Self::native(object, Recipe::Stored(stored), maps);
        }
        let verified = uxdp_core::kernel::verify(program).map_err(Error::from_load)?;
        #[cfg(feature = "jit")]
        if let Some((recipe, code)) = from_ir::prepare(object, &verified)? {
            return Ok(Self::Native(Box::new(recipe), Native::link(&code, maps)?));
        }
        Self::native(object, Recipe::Bytecode(verified), maps)
    }

    pub fn native(object: &Object, recipe: Recipe, maps: Vec<Map>) -> Result<Self> {
        let native = Native::link(&recipe.make(object, Form::Burst)?, maps)?;
        Ok(Self::Native(Box::new(recipe), native))
    }

    /// What a program array holds for this program: an address for tail calls, and its owner.
    pub fn callee(&self, object: &Object, maps: Vec<Map>) -> Result<(usize, Target)> {
        match self {
            Self::Checked(interpreter) => Ok((Arc::as_ptr(interpreter) as usize, interpreter.clone())),
            // Nothing here calls it.
            Self::Kernel(_) => Ok((usize::MAX, Arc::new(()))),
            Self::Native(recipe, _) => {
                let code = link(&recipe.make(object, Form::Callee)?, maps)?;
                let entry = code.export(symbol::ENTRY);
                Ok((
                    entry.ok_or_else(|| Error::Unsupported("the compiler made no entry".into()))?,
                    Arc::new(code),
                ))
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

fn link(code: &[u8], maps: Vec<Map>) -> Result<Code> {
    Code::link(code, maps).map_err(|error| Error::Unsupported(error.to_string()))
}
