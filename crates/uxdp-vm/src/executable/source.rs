//! Where a program's native code comes from: the compiler, or a compiled file.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uxdp_core::{Relocated, Result};

use crate::checked::Trace;

/// A form of the compiled program to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Emit {
    /// The optimised LLVM IR.
    LlvmIr,
    /// The assembly.
    Assembly,
    /// The hot paths and their stages, once the program has been trained or has run for a while.
    Plan,
}

/// Where a program's native code came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompiledFrom {
    /// The instructions that the kernel verified.
    Bytecode,
    /// The LLVM IR that its object carries.
    Ir,
    /// A compiled file.
    File,
}

/// How much the JIT compiles together with a program. Each level includes those before it, and
/// none changes a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Optimisation {
    /// Every helper is a call.
    NoInlining,
    /// Helpers are inlined.
    Helpers,
    /// Map lookups are inlined.
    Maps,
    /// Lookups in large maps are prefetched for the whole burst, where that pays.
    LookAhead,
    /// The paths that the traffic takes are compiled again, in the background. See [`HotPath`].
    HotPath,
    /// Those paths are cut into stages, each of which runs over the whole burst.
    #[default]
    Stages,
}

/// Whether a program's code is specialised on the paths that its traffic takes. It never changes a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HotPath {
    /// The specialised code runs while it measures faster.
    #[default]
    Auto,
    /// It always runs, once there is any.
    On,
    /// There is none. The general code then takes longer to compile, and has [`Optimisation::LookAhead`].
    Off,
}

/// A variant of a program's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A loop over the frames of a burst.
    Burst,
    /// The same, compiled in a hurry because a better one will follow if it is used much.
    Quick,
    /// A plain function, as the target of tail calls.
    Callee,
    /// The burst loop, to read.
    Text(Emit),
}

/// Code that counts in an [`EdgeProfile`](crate::edges::EdgeProfile), and must not run without one.
pub struct Probed {
    /// The object file.
    pub object: Vec<u8>,
    /// The names of each lookup's maps, by its position.
    pub lookups: BTreeMap<usize, String>,
}

/// The ways of some packets through a program.
pub struct Profile {
    /// The program, and after it those that it often tail-calls.
    pub program: Relocated,
    /// The stack that is enough for any of their functions.
    pub stack_size: usize,
    /// A tail call's target is given by its position. One that is not in `program` ends the trace.
    pub traces: Vec<Trace<usize>>,
    /// Whether the plan may have stages.
    pub allows_stages: bool,
}

/// What a plan for a hot path comes to.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Outline {
    /// The plan, for people.
    pub text: String,
    /// The share of the profile's packets that would finish on it.
    pub coverage: f64,
    /// The share that would finish on paths with no loop or call that it does not see into.
    #[serde(rename = "transparency")]
    pub fully_planned: f64,
    /// The positions of the calls that it prefetches for.
    pub staged: BTreeSet<usize>,
}

/// A compiled hot path.
#[derive(Clone)]
pub struct Specialised {
    /// Its plan.
    pub outline: Outline,
    /// Where each of its side exits is, for people.
    pub side_exits: Vec<String>,
    /// The object file, or text.
    pub object: Vec<u8>,
}

/// Makes the variants of one program's code, as they are needed.
pub trait CodeSource: Send + Sync {
    /// What the code is made from.
    fn origin(&self) -> CompiledFrom;
    /// An object file, or text. `cpu` is LLVM's name of another processor than the one it was set up for.
    fn make(&self, form: Form, cpu: Option<&str>) -> Result<Vec<u8>>;
    /// The same with probes, which are numbered from `first_probe`.
    fn instrument(&self, form: Form, first_probe: usize) -> Result<Probed>;

    /// The stack that the program needs, if this source can compile a hot path.
    fn stack_size(&self) -> Option<usize> {
        None
    }

    /// Plans a hot path for a profile of this program, and compiles it if it `is_wanted`.
    fn specialise(
        &self,
        _profile: &Profile,
        _form: Form,
        _cpu: Option<&str>,
        _is_wanted: &(dyn Fn(&Outline) -> bool + Sync),
    ) -> Result<Option<Specialised>> {
        Ok(None)
    }

    /// A hot path that was compiled earlier.
    fn stored_hot_path(&self) -> Option<Specialised> {
        None
    }
}
