//! Runs instrumented builds in place of the programs for a while, and gathers their counts.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, TryLockError};

use serde::{Deserialize, Serialize};
use uxdp_core::Hook;
use uxdp_vm::native::Code;
use uxdp_vm::trail::{Instrumented, Trail};

use super::images::link;
use super::{Linked, Listing};
use crate::compare::Side;
use crate::engine::Executable;
use crate::loaded::Prepared;
use crate::workers::Team;
use crate::{Error, Frames, Program, Result, Runner};

/// Workers, and all the programs that they may run.
pub trait Host {
    /// Also those in program arrays and in redirects' maps.
    fn programs(&self) -> Vec<Program>;
    /// Visits each runner between two bursts.
    fn each_runner(&self, visit: &mut dyn FnMut(&mut Runner));
}

impl Host for Team {
    fn programs(&self) -> Vec<Program> {
        let loaded = self.program().loaded;
        loaded.prepared().into_iter().map(|prepared| Program { loaded: loaded.clone(), prepared }).collect()
    }

    fn each_runner(&self, visit: &mut dyn FnMut(&mut Runner)) {
        self.paused(|seats| seats.iter_mut().flat_map(|runners| runners.iter_mut()).for_each(visit));
    }
}

/// One instrumented program.
#[derive(Serialize, Deserialize)]
pub struct Counted {
    /// The program.
    pub listing: Listing,
    /// The number of its first probe. Each instruction has one for each [`Turn`](super::Turn).
    pub first_probe: usize,
    /// The names of each lookup's maps, by its position.
    pub lookups: BTreeMap<usize, String>,
}

/// What instrumented programs have counted.
#[derive(Serialize, Deserialize)]
pub struct Trails {
    /// In the order of their probes.
    pub programs: Vec<Counted>,
    /// How often each probe was passed.
    pub probes: Vec<u64>,
    /// Each path's probes and then its result, and its packets.
    pub paths: Vec<(Box<[u32]>, u64)>,
    /// The packets on further paths.
    pub unlisted: u64,
    /// Whether a program was replaced or attached, after which its packets were not counted.
    pub is_partial: bool,
}

/// The code of a program that can run: as a burst loop, and as a target of tail calls.
fn originals(program: &Prepared, has_runner: bool) -> [Option<&Code>; 2] {
    let is_run = has_runner || program.source.flavour.hook != Hook::Interface;
    let burst =
        if let Executable::Native(_, native) = &program.executable { Some(&native.linked) } else { None };
    let callee = program.callee.get().and_then(|(_, target)| target.downcast_ref::<Linked>());
    [burst.filter(|_| is_run), callee].map(|linked| linked.map(|linked| &linked.code))
}

/// # Safety
/// `program` must outlive the trails of `all`.
unsafe fn instrument(
    program: &Prepared,
    has_runner: bool,
    all: &mut Instrumented,
) -> Result<Option<Counted>> {
    let Executable::Native(recipe, _) = &program.executable else {
        return Err(Error::invalid(
            "only a program that the JIT compiles can count its paths; use `--engine jit`",
        ));
    };
    let forms = originals(program, has_runner);
    if forms.iter().all(Option::is_none) {
        return Ok(None);
    }
    let (listing, first_probe) = (Listing::of(&program.source), all.reserve(program.source.insns.len()));
    let mut counted = Counted { listing, first_probe, lookups: BTreeMap::new() };
    for (original, is_callee) in
        forms.into_iter().zip([false, true]).filter_map(|(code, form)| Some((code?, form)))
    {
        let (object, lookups) = recipe.instrument(is_callee, first_probe)?;
        let code = link(&object, program.maps.clone())?;
        // SAFETY: it was compiled for this, and the rest is the caller's promise.
        unsafe { all.add(original, code) };
        counted.lookups = lookups;
    }
    Ok(Some(counted))
}

/// Takes the trails off the runners, however the count ends.
struct Laid<'a>(&'a dyn Host);

impl Laid<'_> {
    /// Tells if every runner had one.
    fn take_up(&self) -> bool {
        // Adding them up takes too long for the pause.
        let mut trails = Vec::new();
        self.0.each_runner(&mut |runner| trails.push(runner.swap_trail(None)));
        trails.iter().all(Option::is_some)
    }
}

impl Drop for Laid<'_> {
    fn drop(&mut self) {
        self.take_up();
    }
}

/// Counts while `wait` runs. A program that is replaced meanwhile is counted until then.
pub fn count_paths(host: &dyn Host, wait: impl FnOnce() -> Result<()>) -> Result<Trails> {
    static COUNTING: Mutex<()> = Mutex::new(());
    let _alone = match COUNTING.try_lock() {
        Err(TryLockError::WouldBlock) => {
            return Err(Error::invalid("another command is counting its paths; wait for that"));
        }
        other => other,
    };
    let (mut running, mut all, mut counted) = (Vec::new(), Instrumented::default(), Vec::new());
    host.each_runner(&mut |runner| running.push(runner.program().prepared.clone()));
    let has_runner = |program: &Program| running.iter().any(|own| Arc::ptr_eq(own, &program.prepared));
    let mut programs = host.programs();
    programs.sort_by_key(|program| (!has_runner(program), program.name().to_owned()));
    for program in &programs {
        // SAFETY: `programs` lives until the trails are gone from every runner that can still run.
        counted.extend(unsafe { instrument(&program.prepared, has_runner(program), &mut all) }?);
    }
    let (all, laid) = (Arc::new(all), Laid(host));
    host.each_runner(&mut |runner| _ = runner.swap_trail(Some(Box::new(Trail::new(all.clone())))));
    wait()?;
    let (is_partial, totals) = (!laid.take_up(), all.take_totals());
    Ok(Trails {
        programs: counted,
        probes: totals.probes,
        paths: totals.paths.into_iter().collect(),
        unlisted: totals.unlisted,
        is_partial,
    })
}

/// Counts the paths of some passes over frames on a CPU, or of fewer once `goes_on` says no.
pub fn count_paths_of_frames(
    program: &Program,
    frames: &Arc<Frames>,
    passes: u64,
    cpu: u32,
    goes_on: impl Fn() -> bool + Sync,
) -> Result<Trails> {
    const SLICE: u64 = 10_000;
    crate::workers::on_cpu(cpu, || {
        let (side, step) = (Side::new(program.clone(), cpu)?, SLICE.div_ceil(frames.len().max(1) as u64));
        let mut slices = (0..passes).step_by(step as usize).take_while(|done| *done == 0 || goes_on());
        count_paths(&*side.team, || {
            slices.try_for_each(|done| side.turn(frames, step.min(passes - done)).map(drop))
        })
    })
}
