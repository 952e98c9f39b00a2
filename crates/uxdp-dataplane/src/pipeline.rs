//! What workers run.

use std::sync::Arc;

use uxdp_core::Result;
use uxdp_core::kernel::KernelProgram;
use uxdp_maps::{Map, Target};
use uxdp_vm::edges::{EdgeProfile, Instrumented};
use uxdp_vm::{Executable, Runner, Services};

use crate::Switch;

/// The ports that a pipeline is installed for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Those whose interface has no pipeline of its own.
    All,
    /// Those of the interface with this index, or of its slaves if it is a bond.
    Interface(u32),
}

/// The same program in the kernel, which runs whenever uxdp does not.
#[derive(Clone)]
pub struct KernelCopy {
    /// Which side is the owner.
    pub switch: Arc<Switch>,
    /// The program, without a prologue.
    pub program: Arc<KernelProgram>,
    /// Each interface that has ports, with the number of its first queue's state in the switch.
    pub queues: Vec<(u32, u32)>,
}

impl KernelCopy {
    /// The number of the state of an interface's queue.
    pub(crate) fn state_of(&self, (ifindex, queue): (u32, u32)) -> Option<u32> {
        self.queues.iter().find(|(own, _)| *own == ifindex).map(|(_, first)| first + queue)
    }
}

/// A program for the workers, with all that it needs. While it is installed, it keeps that alive.
#[derive(Clone)]
pub struct Pipeline {
    /// The program.
    pub executable: Arc<Executable>,
    /// Its timers and routes.
    pub services: Arc<Services>,
    /// The `XSKMAP`s whose frames go to the application, by name, in the order of its handlers.
    pub socket_maps: Vec<(String, Map)>,
    /// What fills the program's maps of programs and maps, which are emptied when that is dropped.
    pub owner: Option<Target>,
    /// The program in the kernel, if that is the fallback.
    pub kernel_copy: Option<KernelCopy>,
    /// Variants that run in place of the programs, to count their paths.
    pub(crate) instrumented: Option<Arc<Instrumented>>,
}

impl Pipeline {
    /// A program with no application behind it.
    pub fn new(executable: Arc<Executable>, services: Arc<Services>) -> Self {
        Self {
            executable,
            services,
            socket_maps: Vec::new(),
            owner: None,
            kernel_copy: None,
            instrumented: None,
        }
    }

    pub(crate) fn runner(&self, cpu: u32) -> Result<Runner> {
        let mut runner = Runner::new(self.executable.clone(), &self.services, Some(cpu))?;
        runner.env().edges = self.instrumented.clone().map(|all| Box::new(EdgeProfile::new(all)));
        Ok(runner)
    }
}
