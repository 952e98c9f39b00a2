//! A program in the form in which its engine runs it.

use std::sync::Arc;

use uxdp_core::Relocated;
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

pub(crate) enum Executable {
    Native(Box<uxdp_core::Verified>, Native),
    Checked(Arc<Interpreter>),
}

impl Executable {
    pub fn new(object: &Object, program: Relocated, maps: Vec<Map>) -> Result<Self> {
        uxdp_vm::helpers::check_support(&program).map_err(Error::from_load)?;
        if object.engine == Engine::Checked {
            return Ok(Self::Checked(Arc::new(
                Interpreter::new(program, maps, INSTRUCTION_BUDGET).map_err(Error::from_load)?,
            )));
        }
        Self::native(object, uxdp_core::kernel::verify(program).map_err(Error::from_load)?, maps)
    }

    pub fn native(object: &Object, verified: uxdp_core::Verified, maps: Vec<Map>) -> Result<Self> {
        let code = link(&compile(object, &verified, false, None)?, maps)?;
        // SAFETY: the code is the compiler's.
        let (run, look_ahead) =
            unsafe { code.passes() }.ok_or_else(|| Error::Unsupported("the compiler made no loop".into()))?;
        Ok(Self::Native(Box::new(verified), Native { run, look_ahead, code }))
    }

    /// What a program array holds for this program: an address for tail calls, and its owner.
    pub fn callee(&self, object: &Object, maps: Vec<Map>) -> Result<(usize, Target)> {
        match self {
            Self::Checked(interpreter) => Ok((Arc::as_ptr(interpreter) as usize, interpreter.clone())),
            Self::Native(verified, _) => {
                let code = link(&compile(object, verified, true, None)?, maps)?;
                Ok((
                    code.export(symbol::ENTRY)
                        .ok_or_else(|| Error::Unsupported("the compiler made no entry".into()))?,
                    Arc::new(code),
                ))
            }
        }
    }

    pub fn emit(&self, object: &Object, what: Emit) -> Result<String> {
        match self {
            Self::Checked(_) => Err(Error::invalid("the checked engine compiles nothing")),
            Self::Native(verified, _) => {
                Ok(String::from_utf8_lossy(&compile(object, verified, false, Some(what))?).into_owned())
            }
        }
    }
}

fn link(object: &[u8], maps: Vec<Map>) -> Result<Code> {
    Code::link(object, maps).map_err(|error| Error::Unsupported(error.to_string()))
}

#[cfg(feature = "jit")]
fn compile(
    object: &Object,
    program: &uxdp_core::Verified,
    tail_callee: bool,
    text: Option<Emit>,
) -> Result<Vec<u8>> {
    use uxdp_jit::{Level, Options, Output};
    let level = [Level::Plain, Level::Helpers, Level::Maps, Level::LookAhead][object.optimisation as usize];
    let output =
        text.map_or(Output::Object, |text| if text == Emit::LlvmIr { Output::Ir } else { Output::Assembly });
    uxdp_jit::compile(program, &Options { level, cpu: object.target_cpu.clone(), tail_callee }, output)
        .map_err(|error| {
            Error::Unsupported(format!(
                "cannot compile program `{}`: {error}",
                uxdp_core::Plain(&program.name)
            ))
        })
}

#[cfg(not(feature = "jit"))]
fn compile(_: &Object, _: &uxdp_core::Verified, _: bool, _: Option<Emit>) -> Result<Vec<u8>> {
    Err(Error::Unsupported(
        "this build has no JIT; enable the `jit` feature, or use the checked engine".into(),
    ))
}

/// The highest x86-64 microarchitecture level that this processor has.
pub(crate) fn host_cpu_level() -> u8 {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! has {
            ($($feature:tt),*) => { $(std::arch::is_x86_feature_detected!($feature))&&* };
        }
        let levels = [
            has!("sse4.2", "popcnt", "cmpxchg16b", "ssse3"),
            has!("avx2", "bmi1", "bmi2", "fma", "lzcnt", "movbe", "f16c"),
            has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
        ];
        1 + levels.iter().take_while(|has| **has).count() as u8
    }
    #[cfg(not(target_arch = "x86_64"))]
    0
}
