//! What workers run.

use std::sync::Arc;

use uxdp_core::Result;
use uxdp_maps::{Map, Target};
use uxdp_vm::edges::{EdgeProfile, Instrumented};
use uxdp_vm::{Executable, Runner, Services};

/// The ports that a pipeline is installed for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Those whose interface has no pipeline of its own.
    All,
    /// Those of the interface with this index, or of its slaves if it is a bond.
    Interface(u32),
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
    /// Variants that run in place of the programs, to count their paths.
    pub(crate) instrumented: Option<Arc<Instrumented>>,
}

impl Pipeline {
    /// A program with no application behind it.
    pub fn new(executable: Arc<Executable>, services: Arc<Services>) -> Self {
        Self { executable, services, socket_maps: Vec::new(), owner: None, instrumented: None }
    }

    pub(crate) fn runner(&self, cpu: u32) -> Result<Runner> {
        let mut runner = Runner::new(self.executable.clone(), &self.services, Some(cpu))?;
        runner.env().edges = self.instrumented.clone().map(|all| Box::new(EdgeProfile::new(all)));
        Ok(runner)
    }
}
