//! Where a program's native code comes from: the compiler, or a compiled file.

use std::collections::BTreeMap;

use uxdp_core::Result;

/// A form of the compiled program to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Emit {
    /// The optimised LLVM IR.
    LlvmIr,
    /// The assembly.
    Assembly,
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
    #[default]
    LookAhead,
}

/// A variant of a program's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A loop over the frames of a burst.
    Burst,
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

/// Makes the variants of one program's code, as they are needed.
pub trait CodeSource: Send + Sync {
    /// What the code is made from.
    fn origin(&self) -> CompiledFrom;
    /// An object file, or text. `cpu` is LLVM's name of another processor than the one it was set up for.
    fn make(&self, form: Form, cpu: Option<&str>) -> Result<Vec<u8>>;
    /// The same with probes, which are numbered from `first_probe`.
    fn instrument(&self, form: Form, first_probe: usize) -> Result<Probed>;
}
