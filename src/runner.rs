//! Runs a program on one thread.

use std::sync::Arc;

use uxdp_core::Frame;
use uxdp_maps::{Domain, Reader};
use uxdp_vm::native::RunBurst;
use uxdp_vm::trail::Trail;
use uxdp_vm::{Env, Services};

use crate::engine::Executable;
use crate::loaded::{Prepared, lock};
use crate::look_ahead::Planner;
use crate::{Action, Burst, BurstBuffer, Error, Fault, Misfit, Program, Result, Tally};

/// A program with the state that one thread needs to run it.
pub struct Runner {
    program: Program,
    env: Box<Env>,
    reader: Reader,
    planner: Planner,
    /// For single packets.
    buffer: Option<BurstBuffer>,
    fault: Option<Box<Fault>>,
}

/// A runner inside a burst. Nothing that its programs find in a map is freed while this exists.
pub(crate) struct Machine<'a> {
    pub env: &'a mut Env,
    fault: &'a mut Option<Box<Fault>>,
}

impl Machine<'_> {
    #[inline]
    pub fn run(&mut self, program: &Prepared, burst: &mut Burst, planner: Option<&mut Planner>) -> Tally {
        // SAFETY: programs and helpers keep each frame valid and in its place.
        let frames = unsafe { burst.frames_mut() };
        let (start, count, env) = (frames.as_mut_ptr(), frames.len(), &raw mut *self.env);
        match &program.executable {
            // SAFETY: the code was verified and is bound to live maps, and the burst vouches for its frames.
            // A stand-in is the same program.
            Executable::Native(_, native) => unsafe {
                let stand_in = (*env).trail.as_ref().map(|trail| trail.stand_in(native.run as usize));
                let run =
                    stand_in.map_or(native.run, |address| std::mem::transmute::<usize, RunBurst>(address));
                match native.look_ahead.zip(planner) {
                    Some((passes, planner)) => planner.run(run, passes, start, count, env),
                    None => run(start, count, env),
                }
            },
            // It has run already, and these are the frames that it redirected.
            Executable::Kernel(_) => frames.iter_mut().fold(Tally::default(), |mut tally, frame| {
                frame.code = Action::Redirect as u32;
                tally.add(frame.code);
                tally
            }),
            Executable::Checked(interpreter) => {
                frames.iter_mut().fold(Tally::default(), |mut tally, frame: &mut Frame| {
                    // SAFETY: the frame is valid, and this is inside the reader's burst.
                    let outcome = unsafe { interpreter.run(frame, self.env) };
                    frame.code = outcome.unwrap_or_else(|new| {
                        self.fault.get_or_insert(new);
                        Action::Aborted as u32
                    });
                    tally.add(frame.code);
                    tally
                })
            }
        }
    }
}

impl Runner {
    pub(crate) fn new(program: Program, cpu: Option<u32>, services: Arc<Services>) -> Result<Self> {
        let instance = program.loaded.0.clone();
        let mut runners = lock(&instance.runners);
        let cpu =
            cpu.unwrap_or_else(|| (0..runners.len()).min_by_key(|cpu| runners[*cpu]).unwrap_or(0) as u32);
        let env = Box::new(Env::new(cpu, services).map_err(Error::system("make a runner"))?);
        let reader = Domain::local().and_then(Domain::reader).map_err(Error::system("make a runner"))?;
        runners[cpu as usize] += 1;
        Ok(Self { program, env, reader, planner: Planner::default(), buffer: None, fault: None })
    }

    pub(crate) fn program(&self) -> &Program {
        &self.program
    }

    /// With a trail it runs the instrumented programs that count there.
    pub(crate) fn swap_trail(&mut self, trail: Option<Box<Trail>>) -> Option<Box<Trail>> {
        std::mem::replace(&mut self.env.trail, trail)
    }

    /// The CPU that the program sees.
    pub fn cpu(&self) -> u32 {
        self.env.cpu
    }

    /// Sets what the program sees as `ingress_ifindex` and `rx_queue_index`. They start as 1 and 0.
    #[inline]
    pub fn set_origin(&mut self, ifindex: u32, queue: u32) {
        (self.env.ingress_ifindex, self.env.rx_queue) = (ifindex, queue);
    }

    /// Runs the program on one packet, which it may change, grow or shrink. A packet that it cannot
    /// be given counts as aborted; [`Self::try_run`] says why.
    pub fn run(&mut self, packet: &mut Vec<u8>) -> Action {
        self.try_run(packet).map_or(Action::Aborted, Action::from_code)
    }

    /// Like [`Self::run`], but returns the program's raw return value.
    pub fn try_run(&mut self, packet: &mut Vec<u8>) -> Result<u32, Misfit> {
        let new = if self.program.takes_fragments() { BurstBuffer::with_fragments } else { BurstBuffer::new };
        let mut buffer = self.buffer.take().unwrap_or_else(new);
        buffer.clear();
        let code = buffer.push(packet).map(|()| {
            self.run_burst(buffer.burst());
            packet.clear();
            buffer.burst().packets().fold(0, |_, result| {
                result.buffers().for_each(|bytes| packet.extend_from_slice(bytes));
                result.code()
            })
        });
        self.buffer = Some(buffer);
        code
    }

    /// Runs the program on each packet in turn, and sets each one's action. Timers that are due
    /// fire first, also for an empty burst.
    #[inline]
    pub fn run_burst(&mut self, burst: &mut Burst) -> Tally {
        self.run_burst_then(burst, |_, _, tally| tally)
    }

    /// Like [`Self::run_burst`], with more to do while what the program found in its maps is still there.
    #[inline]
    pub(crate) fn run_burst_then<T>(
        &mut self,
        burst: &mut Burst,
        then: impl FnOnce(&mut Machine<'_>, &mut Burst, Tally) -> T,
    ) -> T {
        let Self { program, env, reader, planner, fault, .. } = self;
        reader.protect(|| {
            if env.has_timers() {
                env.run_timers();
            }
            let mut machine = Machine { env, fault };
            let tally = machine.run(&program.prepared, burst, Some(planner));
            then(&mut machine, burst, tally)
        })
    }

    /// Lends the means to run other programs of the same object.
    pub(crate) fn with_machine<T>(&mut self, task: impl FnOnce(&mut Machine<'_>) -> T) -> T {
        self.reader.protect(|| task(&mut Machine { env: &mut self.env, fault: &mut self.fault }))
    }

    /// Fires the timers that are due, for a runner that has no packets to run.
    pub fn run_timers(&mut self) {
        if self.env.has_timers() {
            self.reader.protect(|| self.env.run_timers());
        }
    }

    /// The first fault of the checked engine since this was last called.
    pub fn take_fault(&mut self) -> Option<Fault> {
        self.fault.take().map(|fault| *fault)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        lock(&self.program.loaded.0.runners)[self.env.cpu as usize] -= 1;
    }
}

impl std::fmt::Debug for Runner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runner").field("program", &self.program.name()).field("cpu", &self.cpu()).finish()
    }
}
