//! Decides which look-ahead passes pay, by trying them on the traffic.
//!
//! Whether a lookup misses the cache depends on the flows, not on the program. So a runner now and
//! then alternates bursts between its plan and the plan with one pass added or removed, and keeps
//! the faster. Trials grow rarer while the plan stands.

use uxdp_vm::clock::cycles;

/// A smaller burst has too few misses to overlap.
const MIN_BURST: usize = 8;
/// Bursts for each side of a trial.
const SAMPLES: usize = 7;
/// The shortest and longest pause between rounds of trials, in bursts.
const PAUSES: (u32, u32) = (32, 8192);

#[derive(Default)]
pub(crate) struct Planner {
    /// Bit `n` runs the scout that passes `n` large lookups and prefetches for the next.
    plan: u32,
    /// The bit on trial.
    trial: u32,
    /// Cycles a packet, for the plan and for its rival.
    samples: [[u64; SAMPLES]; 2],
    taken: usize,
    pause: u32,
    pause_left: u32,
}

impl Planner {
    /// Runs the planned scouts, of `depth` possible ones, and then the program.
    #[inline]
    pub fn run<T>(
        &mut self,
        depth: u32,
        packets: usize,
        mut scout: impl FnMut(u32),
        program: impl FnOnce() -> T,
    ) -> T {
        if packets < MIN_BURST {
            return program();
        }
        let on_trial = self.pause_left == 0;
        let (mut passes, start) = if on_trial { (self.trial_plan(), cycles()) } else { (self.plan, 0) };
        while passes != 0 {
            scout(passes.trailing_zeros());
            passes &= passes - 1;
        }
        let result = program();
        match on_trial {
            true => self.record(cycles().wrapping_sub(start).saturating_mul(64) / packets as u64, depth),
            false => self.pause_left -= 1,
        }
        result
    }

    fn trial_plan(&self) -> u32 {
        self.plan ^ (self.taken as u32 % 2) << self.trial
    }

    fn record(&mut self, cost: u64, depth: u32) {
        self.samples[self.taken % 2][self.taken / 2] = cost;
        self.taken += 1;
        if self.taken < 2 * SAMPLES {
            return;
        }
        let [kept, rival] = self.samples.map(|mut costs| *costs.select_nth_unstable(SAMPLES / 2).1);
        // A pass must clearly earn its place, and keeps it while it helps at all.
        let margin = if self.plan >> self.trial & 1 == 0 { kept / 16 } else { 0 };
        if rival.saturating_add(margin) < kept {
            self.plan ^= 1 << self.trial;
            self.pause = 0;
        }
        (self.taken, self.trial) = (0, (self.trial + 1) % depth);
        if self.trial == 0 {
            self.pause = (4 * self.pause).clamp(PAUSES.0, PAUSES.1);
            self.pause_left = self.pause;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settle(planner: &mut Planner, cost: impl Fn(u32) -> u64) -> u32 {
        (0..3 * 4 * 2 * SAMPLES).for_each(|_| planner.record(cost(planner.trial_plan()), 4));
        planner.plan
    }

    #[test]
    fn keeps_the_passes_that_pay_and_drops_them_when_they_stop() {
        let overhead = |plan: u32| 1000 + 100 * u64::from(plan.count_ones());
        let mut planner = Planner::default();
        assert_eq!(settle(&mut planner, overhead), 0);
        // The miss of lookup 1 can be hidden only once that of lookup 2 is.
        let misses = |plan: u32| {
            overhead(plan) + [[900, 900], [500, 0]][plan as usize >> 2 & 1][plan as usize >> 1 & 1]
        };
        assert_eq!(settle(&mut planner, misses), 0b110);
        assert_eq!(settle(&mut planner, overhead), 0);
    }
}
