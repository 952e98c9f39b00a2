use std::collections::BTreeSet;
use std::sync::Arc;

use uxdp_maps::Target;

use crate::engine::Executable;
use crate::loaded::Prepared;
use crate::{Attachment, Device, Loaded, Result, Runner};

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

/// A program that is ready to run. It clones cheaply; each thread takes a [`Runner`] from it.
#[derive(Clone)]
pub struct Program {
    pub(crate) loaded: Loaded,
    pub(crate) prepared: Arc<Prepared>,
}

impl Program {
    /// The name of its function.
    pub fn name(&self) -> &str {
        &self.prepared.source.name
    }

    /// The loaded object that it is of.
    pub fn loaded(&self) -> &Loaded {
        &self.loaded
    }

    /// Whether it takes multi-buffer frames, being in an `xdp.frags` section.
    pub fn takes_fragments(&self) -> bool {
        self.prepared.source.flavour.fragments
    }

    /// False if it never passes a frame to the host, so that a port needs no way there.
    #[doc(hidden)]
    pub fn may_pass(&self) -> bool {
        self.prepared.source.may_pass()
    }

    /// The number of BPF instructions, with those of its subprograms.
    pub fn instructions(&self) -> usize {
        self.prepared.source.insns.len()
    }

    /// The size of its native code in bytes, if it has any.
    pub fn code_size(&self) -> Option<usize> {
        if let Executable::Native(_, native) = &self.prepared.executable {
            Some(native.linked.code.range().len())
        } else {
            None
        }
    }

    /// Where its native code came from, if it has any.
    pub fn compiled_from(&self) -> Option<CompiledFrom> {
        self.prepared.executable.recipe().ok().map(|recipe| recipe.origin())
    }

    /// The names of the helpers and kfuncs that it calls, sorted.
    pub fn helpers(&self) -> Vec<&'static str> {
        uxdp_vm::helpers::used(&self.prepared.source)
            .flatten()
            .map(|helper| helper.name())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// The names of the maps that it uses.
    pub fn maps(&self) -> impl Iterator<Item = &str> {
        self.prepared.source.maps.iter().map(|spec| spec.name.as_str())
    }

    /// Compiles it again, to text.
    pub fn emit(&self, what: Emit) -> Result<String> {
        self.prepared.executable.emit(&self.loaded.0.object, what)
    }

    /// What a program array holds for it: an address for tail calls, and that address's owner.
    pub(crate) fn callee(&self) -> Result<(usize, Target)> {
        let Prepared { source, executable, maps, callee } = &*self.prepared;
        if let Some(known) = callee.get() {
            return Ok(known.clone());
        }
        let new = executable.callee(&self.loaded.0.object, source, maps.clone())?;
        Ok(callee.get_or_init(|| new).clone())
    }

    /// A runner for the calling thread. If the thread is pinned to a CPU, the runner counts as
    /// that one. Otherwise it takes the lowest that the fewest of this object's runners have.
    pub fn runner(&self) -> Result<Runner> {
        let allowed = crate::workers::allowed_cpus();
        self.own_runner(if let [only] = allowed[..] { Some(only) } else { None })
    }

    /// A runner that counts as `cpu`, for `bpf_get_smp_processor_id` and per-CPU maps.
    pub fn runner_on(&self, cpu: u32) -> Result<Runner> {
        self.own_runner(Some(cpu))
    }

    fn own_runner(&self, cpu: Option<u32>) -> Result<Runner> {
        self.loaded.0.object.outside_kernel("have a runner")?;
        Runner::new(self.clone(), cpu, self.loaded.0.services.clone())
    }

    /// Prepares to run on a device, in workers of its own.
    pub fn attach(&self, device: impl Device + 'static) -> Attachment {
        Attachment::new(self.clone()).and(device)
    }
}

impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Program").field(&self.name()).finish()
    }
}
