//! Runs a program on one thread.

use std::sync::Arc;

use uxdp_core::{Burst, Error, Packet, Result, Tally};
use uxdp_maps::{Collector, Guard, Participant, lock};

use crate::clock::now;
use crate::executable::Tuner;
use crate::{Env, Executable, Fault, Services};

/// An executable, with the state that one thread needs to run it.
pub struct Runner {
    state: State,
    participant: Participant,
}

struct State {
    executable: Arc<Executable>,
    env: Box<Env>,
    tuner: Option<Tuner>,
    fault: Option<Box<Fault>>,
}

impl State {
    #[inline]
    fn hot_packets(&self) -> usize {
        self.tuner.as_ref().map_or(0, |tuner| tuner.hot_packets)
    }
}

/// A runner inside a burst. Nothing that its programs find in a map is freed while this exists.
pub struct PinnedRunner<'a> {
    state: &'a mut State,
    guard: Guard<'a>,
}

impl Runner {
    /// A runner that counts as `cpu`, or else as the lowest CPU that the fewest runners of `services` have.
    pub fn new(executable: Arc<Executable>, services: &Arc<Services>, cpu: Option<u32>) -> Result<Self> {
        let (failed, mut taken) = (Error::system("make a runner"), lock(&services.runner_cpus));
        let least_used = || {
            (0..uxdp_maps::possible_cpus()).min_by_key(|cpu| taken.iter().filter(|own| *own == cpu).count())
        };
        let env =
            Box::new(Env::new(cpu.or_else(least_used).unwrap_or(0), services.clone()).map_err(&failed)?);
        let participant = Collector::local().and_then(Collector::register).map_err(&failed)?;
        taken.push(env.cpu);
        Ok(Self { state: State { tuner: executable.tuner(), executable, env, fault: None }, participant })
    }

    /// The CPU that its programs see.
    pub fn cpu(&self) -> u32 {
        self.state.env.cpu
    }

    /// What its programs see besides their frames and maps.
    #[inline]
    pub fn env(&mut self) -> &mut Env {
        &mut self.state.env
    }

    /// Begins a burst. Keep the result briefly, because it holds back the reuse of removed map entries.
    #[inline]
    pub fn pin(&mut self) -> PinnedRunner<'_> {
        PinnedRunner { guard: self.participant.pin(), state: &mut self.state }
    }

    /// How many packets of the last burst finished on a hot path.
    pub fn hot_packets(&self) -> usize {
        self.state.hot_packets()
    }

    /// Fires the timers that are due, for a runner that has no packets to run.
    pub fn run_timers(&mut self) {
        let time = now(libc::CLOCK_MONOTONIC);
        while self.state.env.run_timers(&self.participant.pin(), time) {}
    }

    /// The first fault of the checked engine since this was last called.
    pub fn take_fault(&mut self) -> Option<Fault> {
        self.state.fault.take().map(|fault| *fault)
    }
}

impl PinnedRunner<'_> {
    /// See [`Runner::env`].
    #[inline]
    pub fn env(&mut self) -> &mut Env {
        &mut self.state.env
    }

    /// Fires the timers that are due, or as many as take half a millisecond.
    #[inline]
    pub fn run_timers(&mut self) {
        if self.state.env.has_due_timers() {
            self.state.env.run_timers(&self.guard, now(libc::CLOCK_MONOTONIC));
        }
    }

    /// Fires timers, and then sets each frame's verdict.
    #[inline]
    pub fn run(&mut self, burst: &mut Burst) -> Tally {
        self.run_timers();
        let State { executable, env, tuner, fault } = &mut *self.state;
        // SAFETY: `self` holds the guard.
        env.marking_stack(|env| unsafe { executable.run(burst, env, tuner.as_mut(), fault) })
    }

    /// See [`Runner::hot_packets`].
    #[inline]
    pub fn hot_packets(&self) -> usize {
        self.state.hot_packets()
    }

    /// Runs the program on a frame, and changes no map. The frame's verdict is not set, but its redirect target is.
    pub fn dry_run(&mut self, packet: &mut Packet<'_>) {
        // SAFETY: `self` holds the guard.
        unsafe { self.state.executable.dry_run(packet, &mut self.state.env) }
    }

    /// Runs the program of a `DEVMAP` or `CPUMAP` entry.
    pub fn run_other(&mut self, executable: &Executable, burst: &mut Burst) -> Tally {
        let State { env, fault, .. } = &mut *self.state;
        // SAFETY: `self` holds the guard.
        env.marking_stack(|env| unsafe { executable.run(burst, env, None, fault) })
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        let mut taken = lock(&self.state.env.services.runner_cpus);
        if let Some(place) = taken.iter().position(|cpu| *cpu == self.cpu()) {
            taken.swap_remove(place);
        }
    }
}
