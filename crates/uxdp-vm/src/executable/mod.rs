//! A program that is ready to run.

mod autotuner;
mod source;

pub(crate) use autotuner::Autotuner;
pub use source::{CodeSource, CompiledFrom, Emit, Form, Optimisation, Probed};

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use uxdp_core::{Action, Burst, Error, Frame, Redirect, Relocated, Result, Tally};
use uxdp_maps::{Map, Target};

use crate::edges::Instrumented;
use crate::native::{self, PrefetchPasses, RunBurst, symbol};
use crate::{Code, Env, Fault, INSTRUCTION_BUDGET, Interpreter};

struct Native {
    source: Box<dyn CodeSource>,
    code: Arc<Code>,
    run: RunBurst,
    look_ahead: Option<PrefetchPasses>,
    /// Compiled when the program first goes into a program array.
    callee: OnceLock<Arc<Code>>,
}

enum Engine {
    Native(Native),
    Checked(Arc<Interpreter>),
    /// The program has run before the port got the frame, and redirected it to this map, if any.
    Upstream(Option<Map>),
}

/// A program that is bound to its maps. It owns them and its code, so its `Arc` keeps all that a run needs.
pub struct Executable {
    program: Relocated,
    maps: Vec<Map>,
    engine: Engine,
}

impl Executable {
    fn new(program: Relocated, maps: Vec<Map>, engine: Engine) -> Result<Arc<Self>> {
        let fits = program.maps.len() == maps.len()
            && program.maps.iter().zip(&maps).all(|(spec, map)| spec.describes(map));
        if !fits {
            return Err(Error::invalid("a map is not of the shape that the program was verified with"));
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
    ) -> Result<Arc<Self>> {
        let code = native::link(source.make(Form::Burst, None)?, &maps, Some(&program))?;
        // SAFETY: the caller vouches for the code, which is stored beside the addresses.
        let (run, look_ahead) = unsafe { native::passes(&code) }?;
        Self::new(
            program,
            maps,
            Engine::Native(Native { source, code, run, look_ahead, callee: OnceLock::new() }),
        )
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

    /// Its instructions and the maps' declarations.
    pub fn program(&self) -> &Relocated {
        &self.program
    }

    /// Its maps, in the program's order.
    pub fn maps(&self) -> &[Map] {
        &self.maps
    }

    /// Its burst loop, if that is native code.
    pub fn code(&self) -> Option<&Code> {
        if let Engine::Native(native) = &self.engine { Some(&native.code) } else { None }
    }

    /// What makes its native code.
    pub fn source(&self) -> Result<&dyn CodeSource> {
        match &self.engine {
            Engine::Native(native) => Ok(&*native.source),
            Engine::Checked(_) => Err(Error::invalid("the checked engine compiles nothing")),
            Engine::Upstream(_) => {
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
            Engine::Upstream(_) => return Ok((usize::MAX, Arc::new(()))),
        };
        let code = match native.callee.get() {
            Some(code) => code,
            None => {
                let new =
                    native::link(native.source.make(Form::Callee, None)?, &self.maps, Some(&self.program))?;
                native.callee.get_or_init(|| new)
            }
        };
        let entry = code
            .symbol(symbol::ENTRY)
            .ok_or_else(|| Error::Unsupported("the compiler made no entry".into()))?;
        Ok((entry, code.clone()))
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
        for (form, original) in
            [(Form::Burst, with_burst.then_some(&native.code)), (Form::Callee, native.callee.get())]
        {
            let Some(original) = original else { continue };
            let first = *first_probe.get_or_insert_with(|| all.reserve(self.program.insns.len()));
            let probed = native.source.instrument(form, first)?;
            // SAFETY: the source has compiled the same program in the same form, for these probes.
            unsafe { all.add(original.clone(), native::link(probed.object, &self.maps, None)?) };
            lookups = Some(probed.lookups);
        }
        Ok(first_probe.zip(lookups))
    }

    /// Sets each frame's verdict. The checked engine's first fault goes in `fault`.
    ///
    /// # Safety
    /// The calling thread must be pinned.
    #[inline]
    pub(crate) unsafe fn run(
        &self,
        burst: &mut Burst,
        env: &mut Env,
        autotuner: Option<&mut Autotuner>,
        fault: &mut Option<Box<Fault>>,
    ) -> Tally {
        // SAFETY: programs and helpers keep each frame valid and in its place.
        let frames = unsafe { burst.frames_mut() };
        match &self.engine {
            Engine::Native(native) => {
                let (start, count) = (frames.as_mut_ptr(), frames.len());
                // SAFETY: the code is verified and bound to maps that `self` keeps, and a variant is the same program.
                unsafe {
                    let variant = env.edges.as_ref().map(|edges| edges.variant(native.run as usize));
                    let run =
                        variant.map_or(native.run, |address| std::mem::transmute::<usize, RunBurst>(address));
                    match native.look_ahead.zip(autotuner) {
                        Some((passes, autotuner)) => autotuner.run(run, passes, start, count, env),
                        None => run(start, count, env),
                    }
                }
            }
            Engine::Checked(interpreter) => decide_each(frames, |frame| {
                // SAFETY: the burst vouches for the frame, and the caller is pinned.
                unsafe { interpreter.run(frame, env) }.unwrap_or_else(|new| {
                    fault.get_or_insert(new);
                    Action::Aborted as u32
                })
            }),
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
