//! The counts of each program in a chain.

use uxdp_core::chain::{COUNTS, VERDICTS};

use crate::{Action, Loaded};

/// What one program of a [`Chain`](crate::Chain) has done since it was loaded.
#[derive(Clone, Debug)]
pub struct ProgramStats {
    name: String,
    verdicts: [u64; VERDICTS],
}

impl ProgramStats {
    /// The program's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The packets that it has run on.
    pub fn packets(&self) -> u64 {
        self.verdicts.iter().sum()
    }

    /// The packets that it has given this verdict.
    pub fn count(&self, action: Action) -> u64 {
        self.verdicts[action as usize]
    }
}

impl Loaded {
    /// The counts of each program of its chain, in order. They include what the kernel has run as the fallback.
    pub fn chain_stats(&self) -> Vec<ProgramStats> {
        let Ok(map) = self.map(COUNTS) else { return Vec::new() };
        let ended_at = |index: usize| {
            let value = map.get(&(index as u32).to_ne_bytes()).ok().flatten().unwrap_or_default();
            value.as_chunks().0.iter().copied().map(u64::from_ne_bytes).fold(0, u64::wrapping_add)
        };
        let (mut all, mut went_on) = (Vec::new(), 0);
        for (place, name) in self.0.object.file.chain().into_iter().enumerate().rev() {
            let mut verdicts = std::array::from_fn(|verdict| ended_at(place * VERDICTS + verdict));
            verdicts[Action::Pass as usize] += went_on;
            went_on = all.insert_mut(0, ProgramStats { name, verdicts }).packets();
        }
        all
    }
}
