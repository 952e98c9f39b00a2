//! One runner's part in the tiers: it takes samples, and chooses among the variants by timing them on its traffic.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use uxdp_core::{Burst, BurstBuffer, Tally};

use super::passes::PassTuner;
use super::{Tier, Tiers, Variant, background};
use crate::checked::Scratch;
use crate::clock::cycles;
use crate::{Env, HotPath};

/// After this many packets a program is worth a profile. The share of hot packets is judged as often.
const WINDOW: usize = 16_384;
/// After a sample, a worker takes no other for this many times as long as that took.
const SAMPLING_PAUSE: u64 = 5;
/// In a trial each variant has this many turns, of this many bursts. A turn's first burst only warms the caches.
const TURNS: usize = 3;
const TURN: usize = 6;
const TIMED: usize = TURNS * (TURN - 1);
/// The general code, and a hot path without its stages, with them, and with them overlapped.
const MAX_VARIANTS: usize = 4;
/// The shortest and longest pause between two trials, in bursts. It grows while the choice stands.
const PAUSES: (usize, usize) = (256, 65_536);

/// Chooses the fastest of some alternatives, by trying each now and then.
struct Trials {
    choice: usize,
    count: usize,
    /// For each alternative, the costs of its bursts in this trial.
    costs: [[u64; TIMED]; MAX_VARIANTS],
    /// The bursts of this trial so far.
    step: usize,
    pause: usize,
    pause_left: usize,
}

impl Trials {
    /// It starts with the last alternative, and keeps to that unless it `measures`.
    fn new(count: usize, measures: bool) -> Self {
        let pause_left = if count > 1 && measures { 0 } else { usize::MAX };
        Self { choice: count - 1, count, costs: Default::default(), step: 0, pause: PAUSES.0, pause_left }
    }

    /// The alternative to time next, unless the choice is simply to run.
    #[inline]
    fn next(&mut self) -> Option<usize> {
        match self.pause_left.checked_sub(1) {
            Some(left) => self.pause_left = left,
            None => return Some(self.count - 1 - self.step / TURN % self.count),
        }
        None
    }

    fn record(&mut self, alternative: usize, cost: u64) {
        if let Some(burst) = (self.step % TURN).checked_sub(1) {
            self.costs[alternative][self.step / TURN / self.count * (TURN - 1) + burst] = cost;
        }
        self.step = (self.step + 1) % (TURNS * TURN * self.count);
        if self.step > 0 {
            return;
        }
        // An interrupt can only add time, so the slowest fifth of the bursts is left out.
        let mut costs = self.costs.map(|mut costs| {
            costs.sort_unstable();
            costs.into_iter().take(TIMED * 4 / 5).fold(0, u64::saturating_add)
        });
        // Another must be clearly faster, or noise would decide.
        costs[self.choice] -= costs[self.choice] / 32;
        let fastest = (0..self.count).min_by_key(|index| costs[*index]).unwrap_or(self.choice);
        self.pause = if fastest == self.choice { (4 * self.pause).min(PAUSES.1) } else { PAUSES.0 };
        (self.choice, self.pause_left) = (fastest, self.pause);
    }
}

pub struct Tuner {
    tiers: Arc<Tiers>,
    revision: u64,
    tier: Arc<Tier>,
    variants: Vec<Variant>,
    trials: Trials,
    passes: PassTuner,
    /// For the copies that it traces, if the tiers can use any.
    sample: Option<BurstBuffer>,
    /// The cycle counter from which it takes the next sample, while there is a profile to fill.
    next_sample: Option<u64>,
    /// The packets until the window ends, those in it that were offered to a hot path, and those that finished there.
    window_left: usize,
    offered: usize,
    finished: usize,
    /// How many packets of the last burst finished on a hot path.
    pub hot_packets: usize,
}

impl Tuner {
    pub(in crate::executable) fn new(tiers: Arc<Tiers>) -> Self {
        let (tier, sample) = (tiers.state().tier.clone(), tiers.can_specialise().then(BurstBuffer::new));
        if sample.is_some() {
            background::prepare();
        }
        Self {
            revision: u64::MAX,
            tier,
            variants: Vec::new(),
            trials: Trials::new(1, false),
            passes: PassTuner::default(),
            sample,
            next_sample: None,
            window_left: if tiers.mode == HotPath::On { 0 } else { WINDOW },
            offered: 0,
            finished: 0,
            hot_packets: 0,
            tiers,
        }
    }

    /// Runs the program on a burst.
    ///
    /// # Safety
    /// The thread must be pinned.
    #[inline]
    pub unsafe fn run(&mut self, burst: &mut Burst, env: &mut Env) -> Tally {
        let count = burst.len();
        if self.tiers.revision.load(Acquire) != self.revision {
            self.catch_up();
        }
        if self.next_sample.is_some_and(|due| count > 0 && cycles() >= due) {
            // SAFETY: the caller is pinned.
            unsafe { self.take_sample(burst, env) };
        }
        let on_trial = if count > 0 { self.trials.next().map(|variant| (variant, cycles())) } else { None };
        let variant = &self.variants[on_trial.map_or(self.trials.choice, |(variant, _)| variant)];
        // SAFETY: each variant is the verified program, bound to maps that its code keeps. It leaves each frame valid.
        let mut tally = unsafe {
            let frames = burst.frames_mut().as_mut_ptr();
            match variant.passes {
                Some(passes) => self.passes.run(variant.run, passes, frames, count, env),
                None => (variant.run)(frames, count, env),
            }
        };
        let offered = if variant.is_hot { count } else { 0 };
        if let Some((variant, began)) = on_trial {
            self.trials.record(variant, cycles().wrapping_sub(began).saturating_mul(64) / count as u64);
        }
        self.hot_packets = offered - tally.take_side_exits();
        (self.offered, self.finished) = (self.offered + offered, self.finished + self.hot_packets);
        match self.window_left.checked_sub(count) {
            Some(left) => self.window_left = left,
            None => self.end_window(),
        }
        tally
    }

    #[cold]
    fn catch_up(&mut self) {
        let state = self.tiers.state();
        (self.revision, self.next_sample) =
            (self.tiers.revision.load(Acquire), state.traces.as_ref().map(|_| 0));
        if self.variants.is_empty() || !Arc::ptr_eq(&self.tier, &state.tier) {
            (self.variants, self.tier) = (state.tier.variants().cloned().collect(), state.tier.clone());
            self.trials = Trials::new(self.variants.len(), self.tiers.mode != HotPath::On);
            (self.passes, self.offered, self.finished) = Default::default();
        }
    }

    #[cold]
    fn end_window(&mut self) {
        self.window_left = WINDOW;
        let is_known = self.offered >= WINDOW / 32;
        if self.sample.is_some() {
            self.tiers.consider_profile(is_known.then(|| self.finished as f64 / self.offered as f64));
        }
        if is_known {
            (self.offered, self.finished) = (0, 0);
        }
    }

    /// Traces a copy of one packet, before the packet itself has changed any map.
    #[cold]
    unsafe fn take_sample(&mut self, burst: &mut Burst, env: &mut Env) {
        let (began, count) = (cycles(), burst.len());
        // The counter's middle bits are as good as random here.
        let chosen = burst.packets().nth((began >> 7) as usize % count);
        let Some((buffer, packet)) = self.sample.as_mut().zip(chosen) else { return };
        buffer.clear();
        // A frame that does not fit is not sampled.
        _ = buffer.push_with_metadata(packet.metadata(), packet.data());
        if let Some(mut copy) = buffer.burst().packets().next() {
            // SAFETY: the caller is pinned.
            let trace = unsafe { self.tiers.interpreter.dry_run(&mut copy, env, &mut Scratch::default()) };
            self.tiers.add_sample(trace, &env.services);
        }
        let ended = cycles();
        self.next_sample =
            Some(ended.saturating_add(SAMPLING_PAUSE * ended.saturating_sub(began).min(1 << 20)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs some bursts, and returns how many each alternative had.
    fn run(trials: &mut Trials, bursts: usize, costs: [u64; 3]) -> [usize; 3] {
        let mut used = [0; 3];
        for burst in 0..bursts {
            let on_trial = trials.next();
            used[on_trial.unwrap_or(trials.choice)] += 1;
            let interrupt = if burst % 17 == 0 { 100_000 } else { 0 };
            on_trial.into_iter().for_each(|variant| trials.record(variant, costs[variant] + interrupt));
        }
        used
    }

    #[test]
    fn the_fastest_runs_nearly_always_and_is_withdrawn_when_it_is_no_longer() {
        let mut trials = Trials::new(3, true);
        assert!(run(&mut trials, 100_000, [300, 100, 200])[1] > 99_500);
        run(&mut trials, PAUSES.1 + 100, [100, 110, 120]);
        assert_eq!(trials.choice, 0);
        run(&mut trials, 100_000, [100, 99, 99]);
        assert_eq!(trials.choice, 0, "a difference of one percent is noise");
    }

    #[test]
    fn without_measuring_only_the_last_runs() {
        assert_eq!(run(&mut Trials::new(3, false), 1000, [1, 1, 100]), [0, 0, 1000]);
    }
}
