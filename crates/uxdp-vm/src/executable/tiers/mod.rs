//! The native variants of one program, and the making of better ones from its traffic.
//!
//! A program starts with general code. Once it has run for a while, its runners trace some packets in
//! dry runs, and a `background` thread compiles the paths that they took. The result is published as a
//! new [`Tier`]. Each runner's `tuner` picks that up between two bursts, and runs whichever of its
//! variants measures fastest. The tiers live here rather than in the data plane, so that they also serve an
//! application that calls a runner itself.

mod background;
mod linking;
mod passes;
mod tuner;

pub use background::is_compiling;
pub(crate) use tuner::Tuner;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use linking::Imports;
use uxdp_core::{Error, Plain, Relocated, Result};
use uxdp_maps::lock;

use super::{CodeSource, Form, HotPath, Optimisation, Outline, Profile, Specialised};
use crate::checked::{Interpreter, Trace};
use crate::native::{self, MAX_SIDE_EXITS, PrefetchPasses, RunBurst, symbol};
use crate::{Code, Services};

/// How many packets a profile of live traffic has.
const SAMPLES: usize = 512;
/// The shortest and longest time between two profiles. It doubles with each.
const INTERVALS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(32));
/// Another profile is taken early once the share of hot packets has fallen by this much.
const DECLINE: f64 = 0.15;
/// A new plan is compiled only if it covers this much more, or has other stages.
const GAIN: f64 = 0.05;
/// If a smaller share finishes on paths without an opaque loop or call, the general code is compiled again, with prefetch passes.
const LEAST_FULLY_PLANNED: f64 = 0.75;

/// One way to run a burst.
#[derive(Clone)]
struct Variant {
    run: RunBurst,
    passes: Option<PrefetchPasses>,
    is_hot: bool,
    code: Arc<Code>,
}

impl Variant {
    /// # Safety
    /// The code must be the compiler's.
    unsafe fn new(code: Arc<Code>, is_hot: bool) -> Result<Self> {
        // SAFETY: the caller vouches for the code, which is stored beside the addresses.
        let (run, passes) = unsafe { native::passes(&code) }?;
        Ok(Self { run, passes, is_hot, code })
    }
}

/// A hot path that is ready to run.
struct Linked {
    outline: Outline,
    side_exits: Vec<String>,
    imports: Arc<Imports>,
    /// Without stages, and then with them if it has any.
    variants: Vec<Variant>,
}

/// The variants that runners choose from.
#[derive(Clone)]
struct Tier {
    general: Variant,
    hot: Option<Arc<Linked>>,
}

impl Tier {
    /// The general code, the hot path without stages, and then with them. Tuners start on the last.
    fn variants(&self) -> impl Iterator<Item = &Variant> {
        [&self.general].into_iter().chain(self.hot.iter().flat_map(|hot| &hot.variants))
    }
}

struct State {
    tier: Arc<Tier>,
    /// The tiers that runners may still have. They are unmapped here, not by the worker that lets go last.
    retired: Vec<Arc<Tier>>,
    is_thorough: bool,
    /// The samples so far, while runners are taking them.
    traces: Option<Vec<Trace>>,
    /// What the hot path that is being compiled will refer to.
    pending: Option<Arc<Imports>>,
    is_compiling: bool,
    /// The share of packets that finished on the hot path when the last profile began.
    hot_share: f64,
    last_profile: Option<Instant>,
    interval: Duration,
    /// The traces of the last training.
    training: Vec<Trace>,
}

pub(super) struct Tiers {
    pub source: Arc<dyn CodeSource>,
    pub interpreter: Arc<Interpreter>,
    /// The code that the program started with.
    pub first: Arc<Code>,
    pub first_run: RunBurst,
    mode: HotPath,
    level: Optimisation,
    /// It changes whenever runners must look at the state again.
    revision: AtomicU64,
    state: Mutex<State>,
}

impl Tiers {
    /// # Safety
    /// `source` must give the compiler's code for the interpreter's program, which the kernel must have verified.
    pub unsafe fn new(
        interpreter: Arc<Interpreter>,
        source: Arc<dyn CodeSource>,
        mode: HotPath,
        level: Optimisation,
    ) -> Result<Arc<Self>> {
        let mode = if level < Optimisation::HotPath { HotPath::Off } else { mode };
        let (Interpreter { program, maps, .. }, is_thorough) = (&*interpreter, mode == HotPath::Off);
        let first = native::link(
            source.make(if is_thorough { Form::Burst } else { Form::Quick }, None)?,
            maps,
            Some(program),
        )?;
        // SAFETY: the caller vouches for the source.
        let general = unsafe { Variant::new(first.clone(), false) }?;
        let stored = source.stored_hot_path().filter(|_| mode != HotPath::Off);
        let hot = stored.map(|hot| link(hot, Imports::of(&interpreter).into(), program)).transpose()?;
        let (first_run, tier) = (general.run, Arc::new(Tier { general, hot }));
        let state = Mutex::new(State {
            tier,
            retired: Vec::new(),
            is_thorough,
            traces: None,
            pending: None,
            is_compiling: false,
            hot_share: 0.0,
            last_profile: None,
            interval: INTERVALS.0,
            training: Vec::new(),
        });
        Ok(Arc::new(Self {
            source,
            interpreter,
            first,
            first_run,
            mode,
            level,
            revision: AtomicU64::new(0),
            state,
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Whether it compiles hot paths.
    pub fn can_specialise(&self) -> bool {
        self.mode != HotPath::Off && self.source.stack_size().is_some()
    }

    fn publish(&self, change: impl FnOnce(&mut Tier)) {
        let mut state = self.state();
        let mut tier = Tier::clone(&state.tier);
        change(&mut tier);
        let old = std::mem::replace(&mut state.tier, tier.into());
        let unused: Vec<_> = state.retired.extract_if(.., |tier| Arc::strong_count(tier) == 1).collect();
        state.retired.push(old);
        self.revision.fetch_add(1, Release);
        drop((state, unused));
    }

    /// Has the runners take a profile, if one is due. `hot_share` is what a runner has just measured.
    fn consider_profile(&self, hot_share: Option<f64>) {
        let Ok(mut state) = self.state.try_lock() else { return };
        let planned = state.tier.hot.as_ref().map_or(0.0, |hot| hot.outline.coverage);
        let has_declined = hot_share.is_some_and(|share| share < planned - DECLINE);
        let wait = if has_declined { state.interval.min(4 * INTERVALS.0) } else { 4 * state.interval };
        if state.traces.is_none()
            && !state.is_compiling
            && state.last_profile.is_none_or(|last| last.elapsed() >= wait)
        {
            (state.traces, state.hot_share) =
                (Some(Vec::with_capacity(SAMPLES)), hot_share.unwrap_or(planned));
            self.revision.fetch_add(1, Release);
        }
    }

    /// Takes a runner's sample. The last one starts the compiler.
    fn add_sample(self: &Arc<Self>, trace: Trace, services: &Arc<Services>) {
        let mut state = self.state();
        state.traces.iter_mut().zip([trace]).for_each(|(traces, trace)| traces.push(trace));
        let Some(traces) = state.traces.take_if(|traces| traces.len() >= SAMPLES) else { return };
        state.is_compiling = true;
        self.revision.fetch_add(1, Release);
        drop(state);
        let tiers = Arc::downgrade(self);
        background::run(services.clone(), move || {
            let outcome = improve(&tiers, traces, false);
            let Some(tiers) = tiers.upgrade() else { return };
            if let Err(error) = outcome {
                log::warn!(
                    "program `{}` keeps its present code: {error}",
                    Plain(&tiers.interpreter.program.name)
                );
            }
            let state = &mut *tiers.state();
            (state.is_compiling, state.last_profile) = (false, Some(Instant::now()));
            state.interval = (2 * state.interval).min(INTERVALS.1);
        });
    }

    /// Compiles the hot path of these traces now.
    pub fn train(self: &Arc<Self>, traces: Vec<Trace>) -> Result<()> {
        let mut state = self.state();
        (state.last_profile, state.training) = (Some(Instant::now()), traces.clone());
        drop(state);
        improve(&Arc::downgrade(self), traces, true)
    }

    fn profile(&self, traces: &[Trace], joins_callees: bool) -> (Imports, Profile) {
        let stack_size = self.source.stack_size().unwrap_or_default();
        let (imports, profile) = Imports::profile(&self.interpreter, stack_size, traces, joins_callees);
        (imports, Profile { allows_stages: self.level >= Optimisation::Stages, ..profile })
    }

    /// Compiles the hot path of the last training again, for this program alone if it is to be stored.
    pub fn trained(&self, form: Form, cpu: Option<&str>) -> Result<Option<Specialised>> {
        let traces = self.state().training.clone();
        let (_, profile) = self.profile(&traces, matches!(form, Form::Text(_)));
        self.source.specialise(&profile, form, cpu, &|_| true)
    }

    pub fn is_trained(&self) -> bool {
        !self.state().training.is_empty()
    }

    /// The present plan, for people.
    pub fn plan(&self) -> Option<String> {
        self.state().tier.hot.as_ref().map(|hot| hot.outline.text.clone())
    }

    /// Each side exit of the present hot path that packets have taken, and how many.
    pub fn side_exits(&self) -> Vec<(String, u64)> {
        let Some(hot) = self.state().tier.hot.clone() else { return Vec::new() };
        let count = |exit| {
            hot.imports
                .side_exits
                .iter()
                .skip(exit)
                .step_by(MAX_SIDE_EXITS)
                .map(|count| count.load(Relaxed))
                .sum()
        };
        let all = hot.side_exits.iter().enumerate().map(|(exit, place)| (place.clone(), count(exit)));
        all.filter(|(_, packets)| *packets > 0).collect()
    }
}

fn link(hot: Specialised, imports: Arc<Imports>, program: &Relocated) -> Result<Arc<Linked>> {
    // SAFETY: it comes from the source that `Tiers::new` was vouched for.
    let plain = unsafe { Variant::new(imports.link(hot.object, program)?, true) }?;
    let staged = [symbol::STAGED, symbol::PIPELINED].into_iter().filter_map(|name| plain.code.symbol(name));
    // SAFETY: the compiler gives these symbols this type.
    let staged = staged.map(|run| unsafe { std::mem::transmute::<usize, RunBurst>(run) });
    let variants =
        [plain.run].into_iter().chain(staged).map(|run| Variant { run, ..plain.clone() }).collect();
    Ok(Arc::new(Linked { outline: hot.outline, side_exits: hot.side_exits, imports, variants }))
}

/// Compiles and publishes what the traces call for. While LLVM runs this holds no map, so that a
/// program that is dropped meanwhile lets go of its maps at once.
fn improve(tiers: &Weak<Tiers>, traces: Vec<Trace>, is_training: bool) -> Result<()> {
    let planned = catch_unwind(AssertUnwindSafe(|| specialise(tiers, traces, is_training)));
    let planned = planned.unwrap_or_else(|_| {
        Err(Error::Unsupported("planning its hot path failed, which is a bug of uxdp's".into()))
    });
    if let Some(held) = tiers.upgrade().filter(|_| !is_training) {
        held.state().pending = None;
    }
    planned.and(recompile_general_code(tiers))
}

fn specialise(tiers: &Weak<Tiers>, traces: Vec<Trace>, is_training: bool) -> Result<()> {
    let Some(held) = tiers.upgrade() else { return Ok(()) };
    let ((imports, profile), source) = (held.profile(&traces, true), held.source.clone());
    let (imports, mut state) = (Arc::new(imports), held.state());
    let present = state
        .tier
        .hot
        .as_ref()
        .filter(|_| !is_training)
        .map(|hot| (state.hot_share, hot.outline.staged.clone()));
    let (weak_imports, _kept_by_the_trainer) =
        (Arc::downgrade(&imports), is_training.then(|| imports.clone()));
    if !is_training {
        state.pending = Some(imports.clone());
    }
    drop(state);
    drop((held, traces, imports));

    let is_wanted = |new: &Outline| {
        present.as_ref().is_none_or(|(share, staged)| new.coverage > share + GAIN || new.staged != *staged)
    };
    let hot = source.specialise(&profile, Form::Burst, None, &is_wanted)?;
    let Some((held, imports)) = tiers.upgrade().zip(weak_imports.upgrade()) else { return Ok(()) };
    if let Some(hot) = hot {
        let linked = link(hot, imports, &profile.program)?;
        log::debug!("a new plan for program `{}`:\n{}", Plain(&profile.program.name), linked.outline.text);
        held.publish(|tier| tier.hot = Some(linked));
    }
    Ok(())
}

/// Replaces the quick code with thorough code, unless the hot path leaves it little to do.
fn recompile_general_code(tiers: &Weak<Tiers>) -> Result<()> {
    let Some(held) = tiers.upgrade() else { return Ok(()) };
    let mut state = held.state();
    let suffices = state
        .tier
        .hot
        .as_ref()
        .is_some_and(|hot| hot.outline.fully_planned >= LEAST_FULLY_PLANNED || held.mode == HotPath::On);
    if suffices || std::mem::replace(&mut state.is_thorough, true) {
        return Ok(());
    }
    drop(state);
    let source = held.source.clone();
    drop(held);
    let object = source.make(Form::Burst, None)?;
    let Some(held) = tiers.upgrade() else { return Ok(()) };
    let code = native::link(object, &held.interpreter.maps, Some(&held.interpreter.program))?;
    // SAFETY: it comes from the source that `Tiers::new` was vouched for.
    let general = unsafe { Variant::new(code, false) }?;
    held.publish(|tier| tier.general = general);
    Ok(())
}
