//! Compares times. The sides take turns, on one CPU and the same packets, so that noise hits both.

use std::sync::Arc;
use std::time::Duration;

use uxdp_core::kernel::Stopwatch;

use super::reference::KernelReference;
use super::{Comparison, Controls, Variation};
use crate::{
    Action, CompileFrom, CompiledFrom, Device, Error, Frames, Needs, Object, Optimisation, Polling, Program,
    Replay, Result, Stats,
};
use uxdp_dataplane::{Config, DataPlane, Pipeline, Scope};
use uxdp_vm::Executable;

const LEVELS: [Optimisation; 6] = {
    use Optimisation::*;
    [NoInlining, Helpers, Maps, LookAhead, HotPath, Stages]
};
const ROUNDS: usize = 9;
/// How long uxdp's turn should last, in whole passes over the frames.
const TURN: Duration = Duration::from_millis(25);
const MAX_TURN_PACKETS: u64 = 2_000_000;
/// A greater spread, relative to the median, is too noisy to quote.
const NOISY: f64 = 0.15;
/// A smaller difference from the empty program cannot be measured.
const LEAST_NS: f64 = 0.1;
/// No real program takes less, with the copy of its frame.
const IMPLAUSIBLE_NS: f64 = 0.5;

/// Nanoseconds a packet, over several rounds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Measurement {
    /// The median.
    pub nanoseconds: f64,
    /// The distance between the quartiles.
    pub spread: f64,
}

impl Measurement {
    #[doc(hidden)]
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let quartile = |which: usize| samples[which * (samples.len() - 1) / 4];
        Self { nanoseconds: quartile(2), spread: quartile(3) - quartile(1) }
    }
}

/// The outcome of [`Comparison::bench`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Benchmark {
    /// The kernel's JIT, for the program alone.
    pub kernel: Measurement,
    /// uxdp's whole worker loop, with the copy of each frame.
    pub uxdp: Measurement,
    /// That less the time of an empty program, which is how the kernel's is taken.
    pub program: Measurement,
    /// uxdp at each level of optimisation, from bytecode, if that was asked for.
    pub ablation: Vec<(Optimisation, Measurement)>,
    /// The same from IR, if the object is [set](Object::compile_from) to use it and can. The last
    /// level here, or else above, is [`Self::uxdp`].
    pub ir_ablation: Vec<(Optimisation, Measurement)>,
    /// uxdp's counts, over all rounds.
    pub stats: Stats,
    /// Reasons to distrust the figures.
    pub warnings: Vec<String>,
}

impl Benchmark {
    /// The kernel's time over uxdp's.
    pub fn speedup(&self) -> f64 {
        self.kernel.nanoseconds / self.uxdp.nanoseconds
    }

    /// The kernel's time over uxdp's, for the program alone on both sides.
    pub fn program_speedup(&self) -> f64 {
        self.kernel.nanoseconds / self.program.nanoseconds
    }
}

/// One instance of a program in uxdp.
pub(super) struct Side {
    dataplane: DataPlane,
    samples: Vec<f64>,
}

impl Side {
    pub fn new(pipeline: Pipeline, cpu: u32) -> Result<Self> {
        let config = Config { cpus: vec![cpu], polling: Polling::Busy, ..Config::default() };
        Ok(Self { dataplane: DataPlane::new(config, Scope::All, pipeline)?, samples: Vec::new() })
    }

    /// A program that only drops, so that its time is that of the worker's loop and the frames' copies.
    fn empty(cpu: u32) -> Result<Self> {
        Self::new(Pipeline::new(Executable::dropping(), Arc::default()), cpu)
    }

    /// Runs some passes through the worker's own loop, and returns the time for each packet.
    pub fn turn(&self, frames: &Arc<Frames>, passes: u64) -> Result<f64> {
        let ports =
            Box::new(Replay::new(frames.clone(), passes)).open(Needs::new(1, false, Polling::Busy, true))?;
        Ok(self.dataplane.serve_here(ports)?.as_nanos() as f64 / (passes * frames.len() as u64) as f64)
    }
}

impl Comparison<'_> {
    /// Times both sides. With `ablate`, also uxdp at every lower level of optimisation.
    ///
    /// # Errors
    /// If the object does not load on either side, or the set-up fails. The kernel's side needs privileges.
    pub fn bench(&self, ablate: bool) -> Result<Benchmark> {
        if self.frames.is_empty() || self.frames.has_fragments() {
            return Err(Error::invalid(
                "a benchmark needs at least one frame, and none of more than 3,520 bytes",
            ));
        }
        uxdp_dataplane::cpus::on_cpu(self.cpu, || self.measure(ablate))
    }

    /// The instances to time, of which the last is the object as it is set.
    fn instances(&self, ablate: bool) -> Result<Vec<Program>> {
        let side = |object: &Object| self.instantiate_trained(object, Controls::default(), true);
        let whole = side(&self.object)?;
        self.warn_of_unused_training(&whole);
        let is_from_ir = whole.compiled_from() == Some(CompiledFrom::Ir);
        let origins = [CompileFrom::Bytecode].into_iter().chain(is_from_ir.then_some(CompileFrom::Ir));
        let mut variants: Vec<_> =
            origins.flat_map(|from| LEVELS.map(|level| (from, level))).filter(|_| ablate).collect();
        variants.pop_if(|_| self.object.optimisation == Optimisation::default());
        let variant = |(compile_from, optimisation)| {
            side(&Object { compile_from, optimisation, ..self.object.clone() })
        };
        variants.into_iter().map(variant).chain([Ok(whole)]).collect()
    }

    pub(super) fn stopwatch(&self, program: &Program) -> Result<Stopwatch> {
        let attach_type =
            uxdp_core::AttachType { fragments: program.takes_fragments(), ..Default::default() };
        Stopwatch::new(self.frames.iter(), attach_type).map_err(Error::from)
    }

    fn measure(&self, ablate: bool) -> Result<Benchmark> {
        let (programs, mut empty) = (self.instances(ablate)?, Side::empty(self.cpu)?);
        let mut sides =
            programs.iter().map(|program| Side::new(program.into(), self.cpu)).collect::<Result<Vec<_>>>()?;
        let (last, frames) = (sides.len() - 1, self.frames.len() as u64);
        let reference = KernelReference::of(&programs[last])?;
        let mut stopwatch = self.stopwatch(&programs[last])?;

        let (mut kernel, mut kernel_actions, mut passes) = (Vec::new(), [0; 5], 1);
        // The first rounds warm up, and find how many passes fill a turn.
        while kernel.len() < ROUNDS {
            let timing = stopwatch.time(&reference.program, passes * frames)?;
            kernel_actions.iter_mut().zip(timing.actions).for_each(|(total, count)| *total += count);
            let times =
                sides.iter().map(|side| side.turn(&self.frames, passes)).collect::<Result<Vec<_>>>()?;
            let overhead = empty.turn(&self.frames, passes)?;
            let wanted = ((TURN.as_nanos() as f64 / times[last]) as u64).min(MAX_TURN_PACKETS) / frames;
            if kernel.is_empty() && (wanted > 2 * passes || kernel_actions == timing.actions) {
                passes = wanted.clamp(1, 64 * passes);
                programs.iter().for_each(|program| program.loaded.tidy());
                continue;
            }
            kernel.push(timing.nanoseconds.max(LEAST_NS));
            empty.samples.push((times[last] - overhead).max(LEAST_NS));
            sides.iter_mut().zip(times).for_each(|(side, time)| side.samples.push(time));
        }

        let stats: Vec<_> = sides.iter().map(|side| side.dataplane.stats()).collect();
        let times: Vec<_> = sides.iter().map(|side| Measurement::of(side.samples.clone())).collect();
        let mut ablations = times
            .chunks_exact(LEVELS.len())
            .map(|times| LEVELS.into_iter().zip(times.iter().copied()).collect());
        let (kernel, uxdp) = (Measurement::of(kernel), times[last]);
        let mut warnings = Vec::new();
        if let Some(own) = stats
            .iter()
            .map(|stats| Action::ALL.iter().map(|action| stats.count(*action)).collect::<Vec<_>>())
            .find(|own| *own != kernel_actions)
        {
            warnings.push(format!("the verdicts differ, so the sides did different work: (aborted, drop, pass, tx, redirect) were {kernel_actions:?} in the kernel and {own:?} in uxdp"));
        } else if Variation::possible(&programs[last].loaded.executables()).is_empty()
            && let Some(difference) = reference.compare_maps()?
        {
            warnings.push(format!(
                "the maps differ, so the sides did different work: see {}",
                uxdp_core::Plain(difference.what)
            ));
        }
        for (name, time) in [("the kernel's", kernel), ("uxdp's", uxdp)] {
            if time.nanoseconds < IMPLAUSIBLE_NS {
                warnings.push(format!("{name} time of {:.2} ns is implausibly low: the program does almost nothing with these frames", time.nanoseconds));
            } else if time.spread > NOISY * time.nanoseconds {
                warnings.push(format!(
                    "the machine is too noisy: {name} time varies by {:.0}% between rounds",
                    100.0 * time.spread / time.nanoseconds
                ));
            }
        }
        Ok(Benchmark {
            kernel,
            uxdp,
            program: Measurement::of(empty.samples),
            ablation: ablations.next().unwrap_or_default(),
            ir_ablation: ablations.next().unwrap_or_default(),
            stats: stats[last].clone(),
            warnings,
        })
    }
}
