//! Decides which prefetch passes pay, by trying them on the traffic.
//!
//! Whether a lookup misses the cache depends on the flows, not on the program. So a runner now and
//! then alternates bursts between its present passes and those with one added or removed, and keeps
//! the faster. Trials grow rarer while the choice stands.

use uxdp_core::{BURST, Frame, Tally};

use crate::Env;
use crate::clock::cycles;
use crate::native::{GUESS, PrefetchPasses, PrefetchState, RunBurst};

/// A smaller burst has too few misses to overlap.
const MIN_BURST: usize = 8;
/// Frames that move through the passes together.
const GROUP: usize = 8;
/// Bursts for each side of a trial.
const SAMPLES: usize = 7;
/// The shortest and longest pause between rounds of trials, in bursts.
const PAUSES: (u32, u32) = (32, 8192);

#[derive(Default)]
pub struct PassTuner {
    /// Bit `2n` runs the bucket prefetch that skips `n` large lookups and prefetches for the next. Bit
    /// `2n + 1` runs it with guesses instead.
    enabled: u32,
    /// The bit on trial.
    trial: u32,
    /// Cycles a packet, for the enabled passes and for their rival.
    samples: [[u64; SAMPLES]; 2],
    taken: usize,
    pause: u32,
    pause_left: u32,
    states: Option<Box<[PrefetchState; BURST]>>,
}

impl PassTuner {
    /// Runs the program on `count` frames, behind the enabled bucket prefetches.
    ///
    /// # Safety
    /// As for calling `program` itself.
    #[inline]
    pub unsafe fn run(
        &mut self,
        program: RunBurst,
        passes: PrefetchPasses,
        frames: *mut Frame,
        count: usize,
        env: *mut Env,
    ) -> Tally {
        let on_trial = self.pause_left == 0 && count >= MIN_BURST;
        let (enabled, start) = if on_trial { (self.enabled_on_trial(), cycles()) } else { (self.enabled, 0) };
        // SAFETY: the caller vouches for the frames and `env`, and the passes only read what the program may.
        let tally = unsafe {
            if enabled == 0 || count < MIN_BURST {
                program(frames, count, env)
            } else {
                self.pipeline(enabled, program, passes, frames, count, env)
            }
        };
        match on_trial {
            true => self.record(cycles().wrapping_sub(start).saturating_mul(64) / count as u64, passes.depth),
            false => self.pause_left = self.pause_left.saturating_sub(1),
        }
        tally
    }

    /// Each pass works one group of frames ahead of the next. So the misses are spread under the
    /// program's own work, and there are never more of them at once than the processor tracks.
    unsafe fn pipeline(
        &mut self,
        enabled: u32,
        program: RunBurst,
        passes: PrefetchPasses,
        frames: *mut Frame,
        count: usize,
        env: *mut Env,
    ) -> Tally {
        let (states, mut tally) = (
            self.states.get_or_insert_with(|| Box::new([PrefetchState::default(); BURST])).as_mut_ptr(),
            Tally::default(),
        );
        for step in 0..count.div_ceil(GROUP) + 2 * enabled.count_ones() as usize {
            let mut behind = 0;
            let mut next_group = || {
                behind += 1;
                (step + 1)
                    .checked_sub(behind)
                    .map(|group| group * GROUP)
                    .filter(|start| *start < count)
                    .map(|start| (start, GROUP.min(count - start)))
            };
            // SAFETY: the groups lie in the burst, and each is given to the entry prefetch after the bucket prefetch.
            unsafe {
                for bit in (0..=enabled.ilog2()).filter(|bit| enabled >> bit & 1 != 0) {
                    if let Some((start, len)) = next_group() {
                        (passes.bucket)(
                            frames.add(start),
                            len,
                            env,
                            bit / 2 + bit % 2 * GUESS,
                            states.add(start),
                        );
                    }
                    if let Some((start, len)) = next_group() {
                        (passes.entry)(states.add(start), len, env);
                    }
                }
                if let Some((start, len)) = next_group() {
                    tally.merge(program(frames.add(start), len, env));
                }
            }
        }
        tally
    }

    fn enabled_on_trial(&self) -> u32 {
        if self.taken.is_multiple_of(2) { self.enabled } else { self.rival() }
    }

    /// The enabled passes with the bit on trial flipped, and without the other form of that bucket prefetch.
    fn rival(&self) -> u32 {
        (self.enabled ^ 1 << self.trial) & !(1 << (self.trial ^ 1))
    }

    fn record(&mut self, cost: u64, depth: u32) {
        self.samples[self.taken % 2][self.taken / 2] = cost;
        self.taken += 1;
        if self.taken < 2 * SAMPLES {
            return;
        }
        let [kept, rival] = self.samples.map(|mut costs| *costs.select_nth_unstable(SAMPLES / 2).1);
        // A pass must clearly earn its place, and keeps it while it helps at all.
        let margin = if self.rival().count_ones() >= self.enabled.count_ones() { kept / 24 } else { 0 };
        if rival.saturating_add(margin) < kept {
            self.enabled = self.rival();
            self.pause = 0;
        }
        (self.taken, self.trial) = (0, (self.trial + 1) % (2 * depth));
        if self.trial == 0 {
            self.pause = (4 * self.pause).clamp(PAUSES.0, PAUSES.1);
            self.pause_left = self.pause;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settle(tuner: &mut PassTuner, cost: impl Fn(u32) -> u64) -> u32 {
        (0..3 * 8 * 2 * SAMPLES).for_each(|_| tuner.record(cost(tuner.enabled_on_trial()), 4));
        tuner.enabled
    }

    #[test]
    fn keeps_the_passes_that_pay_and_drops_them_when_they_stop() {
        let overhead = |enabled: u32| 1000 + 100 * u64::from(enabled.count_ones());
        let mut tuner = PassTuner::default();
        assert_eq!(settle(&mut tuner, overhead), 0);
        // The miss of lookup 1 can be hidden only once that of lookup 2 is.
        let misses = |enabled: u32| {
            overhead(enabled) + [[900, 900], [500, 0]][enabled as usize >> 4 & 1][enabled as usize >> 2 & 1]
        };
        assert_eq!(settle(&mut tuner, misses), 0b1_0100);
        assert_eq!(settle(&mut tuner, overhead), 0);
    }
}
