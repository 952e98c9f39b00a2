//! Runs a program in the kernel too, to compare results and times. It needs the kernel's privileges.

mod bench;
mod diff;
mod reference;
mod timer;

pub use bench::{Benchmark, Measurement};
pub use diff::{Difference, Verdict};
pub use timer::Timer;

use std::sync::Arc;

use crate::spec::Controls;
pub use crate::spec::Variation;
use crate::{Frames, HotPath, Loaded, Object, Program, Result};

type Setup<'a> = Box<dyn Fn(&Loaded) -> Result<()> + Sync + 'a>;

/// A program, its maps' starting state and its frames, to run on both sides.
pub struct Comparison<'a> {
    object: Object,
    program: String,
    frames: Arc<Frames>,
    setup: Setup<'a>,
    cpu: u32,
    training: Option<Arc<Frames>>,
}

impl<'a> Comparison<'a> {
    /// Compares the object's program `program` on `frames`.
    pub fn new(object: &Object, program: &str, frames: impl Into<Arc<Frames>>) -> Self {
        let mut object = object.clone();
        object.select([program]);
        Self {
            object,
            program: program.into(),
            frames: frames.into(),
            setup: Box::new(|_| Ok(())),
            cpu: uxdp_dataplane::cpus::first(),
            training: None,
        }
    }

    /// Fills the maps before each run. The kernel's get a copy.
    pub fn setup(self, setup: impl Fn(&Loaded) -> Result<()> + Sync + 'a) -> Self {
        Self { setup: Box::new(setup), ..self }
    }

    /// Runs both sides on this CPU, not on the first that the process has.
    pub fn cpu(self, cpu: u32) -> Self {
        Self { cpu, ..self }
    }

    /// Has uxdp's hot path [trained](Program::train) on these frames. Without them a benchmark trains on the
    /// compared frames, and so does a diff with [`HotPath::On`].
    pub fn train(self, frames: impl Into<Arc<Frames>>) -> Self {
        Self { training: Some(frames.into()), ..self }
    }

    /// A fresh instance in its starting state.
    fn instantiate(&self, object: &Object, controls: Controls) -> Result<Program> {
        let loaded = Object { controls: Some(controls), ..object.clone() }.load()?;
        (self.setup)(&loaded)?;
        loaded.program(&self.program)
    }

    /// The same with a hot path, if it can have one and that is asked for or `is_timed`.
    fn instantiate_trained(&self, object: &Object, controls: Controls, is_timed: bool) -> Result<Program> {
        let program = self.instantiate(object, controls)?;
        let own = (is_timed || object.hot_path == HotPath::On).then_some(&self.frames);
        if let Some(frames) = self.training.as_ref().or(own).filter(|_| program.can_train()) {
            program.train(frames, Some(self.cpu))?;
        }
        Ok(program)
    }

    fn warn_of_unused_training(&self, program: &Program) {
        if self.training.is_some() && !program.can_train() {
            log::warn!(
                "the frames to train on are not used, because the hot path is off, the engine is the checked one, or the program is from a compiled file"
            );
        }
    }
}

uxdp_core::opaque_debug!(Comparison<'_>);
