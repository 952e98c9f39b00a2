//! A program that is ready to run.

mod source;
mod tiers;

pub use source::{
    CodeSource, CompiledFrom, Emit, Form, HotPath, Optimisation, Outline, Probed, Profile, Specialised,
};
pub(crate) use tiers::Tuner;
pub use tiers::is_compiling;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use tiers::Tiers;
use uxdp_core::{
    Action, Burst, BurstBuffer, Error, Frame, MAX_LINEAR, Packet, Plain, Redirect, Relocated, Result, Tally,
};
use uxdp_maps::{Collector, Map, Target};

use crate::checked::{Callee, Scratch};
use crate::edges::Instrumented;
use crate::native::{self, RunBurst, symbol};
use crate::{Code, Env, Fault, INSTRUCTION_BUDGET, Interpreter};

const NOT_WORTH_A_HOT_PATH: &str =
    "too few of the frames take the same paths to its end, or its main function has over 6,000 instructions";

struct Native {
    tiers: Arc<Tiers>,
    /// Compiled when the program first goes into a program array.
    callee: OnceLock<Arc<Callee>>,
}

enum Engine {
    Native(Native),
    Checked(Arc<Interpreter>),
    /// The program has run before the port got the frame, and redirected it to this map, if any.
    Upstream(Option<Map>),
    /// There is no program, and every frame is dropped.
    Dropping,
}

/// A program that is bound to its maps. It owns them and its code, so its `Arc` keeps all that a run needs.
pub struct Executable {
    program: Relocated,
    maps: Vec<Map>,
    engine: Engine,
}

impl Executable {
    fn new(program: Relocated, maps: Vec<Map>, engine: Engine) -> Result<Arc<Self>> {
        if let Some((spec, _)) = program.maps.iter().zip(&maps).find(|(spec, map)| !spec.describes(map)) {
            return Err(Error::invalid(format!(
                "map `{0}`, or the maps that it holds, are not of the shape that the program was verified with; to start it empty, use `--reset {0}`",
                Plain(&spec.name)
            )));
        } else if program.maps.len() != maps.len() {
            return Err(Error::invalid("the program was verified with another number of maps"));
        }
        Ok(Arc::new(Self { program, maps, engine }))
    }

    /// Native code, with one of `maps` for each of the program's.
    ///
    /// # Safety
    /// `source` must give the compiler's code for `program`, which the kernel must have verified.
    pub unsafe fn native(
        program: Relocated,
        maps: Vec<Map>,
        source: Box<dyn CodeSource>,
        hot_path: HotPath,
        level: Optimisation,
    ) -> Result<Arc<Self>> {
        let interpreter = Arc::new(Interpreter::new(program.clone(), maps.clone(), INSTRUCTION_BUDGET)?);
        // SAFETY: the caller's promise is the one that this needs.
        let tiers = unsafe { Tiers::new(interpreter, source.into(), hot_path, level) }?;
        Self::new(program, maps, Engine::Native(Native { tiers, callee: OnceLock::new() }))
    }

    /// Any program, in the interpreter that checks every access.
    pub fn checked(program: Relocated, maps: Vec<Map>) -> Result<Arc<Self>> {
        let interpreter = Interpreter::new(program.clone(), maps.clone(), INSTRUCTION_BUDGET)?;
        Self::new(program, maps, Engine::Checked(Arc::new(interpreter)))
    }

    /// A program that runs in the kernel. The frames that reach a worker are those that it sent to `sockets`.
    pub fn upstream(program: Relocated, maps: Vec<Map>, sockets: Option<Map>) -> Result<Arc<Self>> {
        Self::new(program, maps, Engine::Upstream(sockets))
    }

    /// What an empty program does, for a benchmark to subtract.
    pub fn dropping() -> Arc<Self> {
        Arc::new(Self { program: Relocated::default(), maps: Vec::new(), engine: Engine::Dropping })
    }

    /// Its instructions and the maps' declarations.
    pub fn program(&self) -> &Relocated {
        &self.program
    }

    /// Its maps, in the program's order.
    pub fn maps(&self) -> &[Map] {
        &self.maps
    }

    fn tiers(&self) -> Option<&Arc<Tiers>> {
        if let Engine::Native(native) = &self.engine { Some(&native.tiers) } else { None }
    }

    /// The burst loop that it starts with, if that is native code.
    pub fn code(&self) -> Option<&Code> {
        self.tiers().map(|tiers| &*tiers.first)
    }

    pub(crate) fn tuner(&self) -> Option<Tuner> {
        self.tiers().cloned().map(Tuner::new)
    }

    /// Whether it can compile a hot path.
    pub fn can_specialise(&self) -> bool {
        self.tiers().is_some_and(|tiers| tiers.can_specialise())
    }

    /// Traces dry runs of some frames, one after another, and compiles the hot path for them. No map changes.
    pub fn train<'a>(&self, frames: impl Iterator<Item = &'a [u8]>, env: &mut Env) -> Result<()> {
        let tiers = match self.tiers() {
            Some(tiers) if tiers.can_specialise() => Ok(tiers),
            Some(tiers) if tiers.source.stack_size().is_some() => {
                Err("its hot path is off; leave out `--hot-path off`")
            }
            Some(_) => Err("it comes from a compiled file; give --train to `uxdp compile`"),
            None => Err("only the JIT has a hot path; use `--engine jit`, in a build that has it"),
        };
        let tiers = tiers.map_err(|why| Error::invalid(format!("cannot train the program: {why}")))?;
        let mut participant =
            Collector::local().and_then(Collector::register).map_err(Error::system("train the program"))?;
        let (mut buffer, mut scratch, mut traces) = (BurstBuffer::new(), Scratch::default(), Vec::new());
        for frame in frames {
            buffer.clear();
            buffer.push(&frame[..frame.len().min(MAX_LINEAR)]).map_err(Error::invalid)?;
            let _pinned = participant.pin();
            for mut copy in buffer.burst().packets() {
                // SAFETY: the thread has just been pinned.
                traces.push(unsafe { tiers.interpreter.dry_run(&mut copy, env, &mut scratch) });
            }
        }
        tiers.train(traces)
    }

    /// # Safety
    /// The calling thread must be pinned.
    pub(crate) unsafe fn dry_run(&self, packet: &mut Packet<'_>, env: &mut Env) {
        let interpreter = match &self.engine {
            Engine::Native(native) => &native.tiers.interpreter,
            Engine::Checked(interpreter) => interpreter,
            Engine::Upstream(_) | Engine::Dropping => return,
        };
        // SAFETY: the caller is pinned.
        unsafe { interpreter.dry_run(packet, env, &mut Scratch::default()) };
    }

    /// The hot path of its last training, compiled again as `form`.
    pub fn trained(&self, form: Form, cpu: Option<&str>) -> Result<Option<Specialised>> {
        let Some(tiers) = self.tiers().filter(|tiers| tiers.is_trained()) else { return Ok(None) };
        let hot = tiers.trained(form, cpu)?;
        if hot.is_none() {
            log::warn!("program `{}` gets no hot path: {NOT_WORTH_A_HOT_PATH}", Plain(&self.program().name));
        }
        Ok(hot)
    }

    /// Its code or its plan as text. After a training, the code is the hot path's.
    pub fn emit(&self, what: Emit) -> Result<String> {
        let (source, form) = (self.source()?, Form::Text(what));
        if what == Emit::Plan {
            let why = match self.tiers() {
                Some(tiers) if tiers.is_trained() => NOT_WORTH_A_HOT_PATH,
                Some(tiers) if tiers.source.stack_size().is_none() => {
                    "its compiled file was made without one"
                }
                _ => "give it frames to plan for, with --train",
            };
            let plan = self.tiers().and_then(|tiers| tiers.plan());
            return plan.ok_or_else(|| Error::invalid(format!("the program has no hot path: {why}")));
        }
        let text = self.trained(form, None)?.map_or_else(|| source.make(form, None), |hot| Ok(hot.object))?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    /// Each side exit of its present hot path that packets have taken, and how many.
    pub fn side_exits(&self) -> Vec<(String, u64)> {
        self.tiers().map(|tiers| tiers.side_exits()).unwrap_or_default()
    }

    /// What makes its native code.
    pub fn source(&self) -> Result<&dyn CodeSource> {
        match &self.engine {
            Engine::Native(native) => Ok(&*native.tiers.source),
            Engine::Checked(_) => Err(Error::invalid("the checked engine compiles nothing")),
            Engine::Upstream(_) | Engine::Dropping => {
                Err(Error::invalid("a program that stays in the kernel is not compiled here"))
            }
        }
    }

    /// What a program array holds for it: the address that tail calls go to, and that address's owner.
    pub fn callee(&self) -> Result<(usize, Target)> {
        let native = match &self.engine {
            Engine::Native(native) => native,
            Engine::Checked(interpreter) => {
                return Ok((Arc::as_ptr(interpreter) as usize, interpreter.clone()));
            }
            // Nothing here calls it.
            Engine::Upstream(_) | Engine::Dropping => return Ok((usize::MAX, Arc::new(()))),
        };
        if let Some(callee) = native.callee.get() {
            return Ok((callee.address, callee.clone()));
        }
        let Tiers { source, interpreter, .. } = &*native.tiers;
        let code = native::link(source.make(Form::Callee, None)?, &self.maps, Some(&self.program))?;
        let address = code
            .symbol(symbol::ENTRY)
            .ok_or_else(|| Error::Unsupported("the compiler made no entry".into()))?;
        let new = Callee { address, interpreter: interpreter.clone(), stack_size: source.stack_size(), code };
        let callee = native.callee.get_or_init(|| new.into());
        Ok((callee.address, callee.clone()))
    }

    /// The program for which [`Self::callee`] has given this owner, if it runs in uxdp.
    pub fn program_of(callee: &Target) -> Option<&Relocated> {
        let interpreter = callee.downcast_ref::<Callee>().map(|native| &*native.interpreter);
        Some(&interpreter.or(callee.downcast_ref::<Interpreter>())?.program)
    }

    /// Adds instrumented variants of its tail-call target and, `with_burst`, of its burst loop. Returns the
    /// number of their first probe and the names of each lookup's maps, unless it has neither.
    pub fn instrument(
        &self,
        with_burst: bool,
        all: &mut Instrumented,
    ) -> Result<Option<(usize, BTreeMap<usize, String>)>> {
        let Engine::Native(native) = &self.engine else {
            return Err(Error::invalid(
                "only a program that the JIT compiles can count its paths; use `--engine jit`",
            ));
        };
        let (mut first_probe, mut lookups) = (None, None);
        for (form, original) in [
            (Form::Burst, with_burst.then_some(&native.tiers.first)),
            (Form::Callee, native.callee.get().map(|callee| &callee.code)),
        ] {
            let Some(original) = original else { continue };
            let first = *first_probe.get_or_insert_with(|| all.reserve(self.program.insns.len()));
            let probed = native.tiers.source.instrument(form, first)?;
            // SAFETY: the source has compiled the same program in the same form, for these probes.
            unsafe { all.add(original.clone(), native::link(probed.object, &self.maps, None)?) };
            lookups = Some(probed.lookups);
        }
        Ok(first_probe.zip(lookups))
    }

    /// Sets each frame's verdict. The checked engine's first fault goes in `fault`.
    ///
    /// # Safety
    /// The calling thread must be pinned, and a tuner must be this executable's.
    #[inline]
    pub(crate) unsafe fn run(
        &self,
        burst: &mut Burst,
        env: &mut Env,
        tuner: Option<&mut Tuner>,
        fault: &mut Option<Box<Fault>>,
    ) -> Tally {
        if let Some(tuner) = tuner.filter(|_| env.edges.is_none()) {
            // SAFETY: the caller is pinned.
            return unsafe { tuner.run(burst, env) };
        }
        // SAFETY: programs and helpers keep each frame valid and in its place.
        let frames = unsafe { burst.frames_mut() };
        match &self.engine {
            Engine::Native(native) => {
                let first = native.tiers.first_run as usize;
                let run = env.edges.as_ref().map_or(first, |edges| edges.variant(first));
                // SAFETY: the code is verified and bound to maps that `self` keeps, and a variant is the same program.
                unsafe { std::mem::transmute::<usize, RunBurst>(run)(frames.as_mut_ptr(), frames.len(), env) }
            }
            Engine::Checked(interpreter) => decide_each(frames, |frame| {
                // SAFETY: the burst vouches for the frame, and the caller is pinned.
                unsafe { interpreter.run(frame, env) }.unwrap_or_else(|new| {
                    fault.get_or_insert(new);
                    Action::Aborted as u32
                })
            }),
            Engine::Dropping => decide_each(frames, |_| Action::Drop as u32),
            Engine::Upstream(sockets) => decide_each(frames, |frame| {
                let map = sockets.as_ref().map_or(0, |map| map.raw().address() as u64);
                frame.redirect = Redirect { map, ..Redirect::default() };
                Action::Redirect as u32
            }),
        }
    }
}

fn decide_each(frames: &mut [Frame], mut verdict: impl FnMut(&mut Frame) -> u32) -> Tally {
    let mut tally = Tally::default();
    for frame in frames {
        frame.code = verdict(frame);
        tally.add(frame.code);
    }
    tally
}
