//! What a program's native code is made from.

use std::collections::BTreeMap;
use std::sync::Arc;

use uxdp_core::Verified;

use crate::compiled::StoredCode;
use crate::{CompiledFrom, Emit, Error, Object, Result};

pub(crate) enum Recipe {
    Bytecode(Verified),
    #[cfg(feature = "jit")]
    Ir(Verified, Arc<uxdp_jit::Source>),
    Stored(Arc<StoredCode>),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Burst,
    /// A target of tail calls.
    Callee,
    /// The burst loop, to read.
    Text(Emit),
}

impl Recipe {
    pub fn origin(&self) -> CompiledFrom {
        match self {
            Self::Bytecode(_) => CompiledFrom::Bytecode,
            #[cfg(feature = "jit")]
            Self::Ir(..) => CompiledFrom::Ir,
            Self::Stored(_) => CompiledFrom::File,
        }
    }

    pub fn make(&self, object: &Object, form: Form) -> Result<Vec<u8>> {
        self.make_for(object, object.target_cpu.clone(), form)
    }

    /// `cpu` is LLVM's name of the processor, if it is not this machine's.
    #[cfg_attr(not(feature = "jit"), allow(unused_variables))]
    pub fn make_for(&self, object: &Object, cpu: Option<String>, form: Form) -> Result<Vec<u8>> {
        match (self, form) {
            (Self::Stored(code), Form::Burst) => Ok(code.burst.clone()),
            (Self::Stored(code), Form::Callee) => Ok(code.callee.clone()),
            (Self::Stored(_), Form::Text(_)) => Err(Error::invalid("a compiled file has only machine code; give its object instead")),
            #[cfg(feature = "jit")]
            (Self::Bytecode(program), _) => compile(object, program, None, cpu, form),
            #[cfg(feature = "jit")]
            (Self::Ir(program, source), _) => compile(object, program, Some(source.clone()), cpu, form),
            #[cfg(not(feature = "jit"))]
            (Self::Bytecode(program), _) => Err(Error::Unsupported(
                "this build has no JIT; enable the `jit` feature, run a compiled file, or use the checked engine".into(),
            )),
        }
    }

    /// The code with probes, and the names of each lookup's maps.
    #[cfg_attr(not(feature = "jit"), allow(unused_variables))]
    pub fn instrument(
        &self,
        is_callee: bool,
        first_probe: usize,
    ) -> Result<(Vec<u8>, BTreeMap<usize, String>)> {
        match self {
            #[cfg(feature = "jit")]
            Self::Bytecode(program) | Self::Ir(program, _) => {
                uxdp_jit::instrument(program, is_callee, first_probe)
                    .map(|probed| (probed.object, probed.lookups))
                    .map_err(|error| failed(program, error))
            }
            _ => Err(Error::invalid("a compiled file cannot be instrumented; run its object instead")),
        }
    }
}

#[cfg(feature = "jit")]
fn failed(program: &Verified, error: uxdp_jit::CompileError) -> Error {
    Error::Unsupported(format!("cannot compile program `{}`: {error}", uxdp_core::Plain(&program.name)))
}

#[cfg(feature = "jit")]
fn compile(
    object: &Object,
    program: &Verified,
    source: Option<Arc<uxdp_jit::Source>>,
    cpu: Option<String>,
    form: Form,
) -> Result<Vec<u8>> {
    use uxdp_jit::{Level, Options, Output};
    let level = [Level::Plain, Level::Helpers, Level::Maps, Level::LookAhead][object.optimisation as usize];
    let output = match form {
        Form::Text(Emit::LlvmIr) => Output::Ir,
        Form::Text(_) => Output::Assembly,
        _ => Output::Object,
    };
    uxdp_jit::compile(program, &Options { level, cpu, tail_callee: form == Form::Callee, source }, output)
        .map_err(|error| failed(program, error))
}
