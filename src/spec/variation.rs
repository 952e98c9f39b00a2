//! What makes two runs differ even in the kernel, and how to take it away from both sides.

use std::fmt;

use uxdp_core::Relocated;
use uxdp_maps::{MapDef, MapKind, Storage, flags, possible_cpus};
use uxdp_vm::helpers::{self, Helper};

/// A reason why two runs of a program may differ, with neither at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Variation {
    /// It reads a clock or starts a timer.
    Time,
    /// It draws random numbers, or makes SYN cookies from a secret.
    Randomness,
    /// An LRU map fills up. Which entries it evicts, and when, is not defined.
    Eviction,
    /// A bloom filter's false positives depend on its random seed.
    FalsePositives,
    /// It walks a hash map, whose order depends on a random seed.
    HashOrder,
}

impl fmt::Display for Variation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            ["time", "randomness", "LRU eviction", "bloom filter false positives", "hash order"]
                [*self as usize],
        )
    }
}

impl Variation {
    /// The variation that a helper brings, and what it returns when that is taken away.
    fn of_helper(helper: Helper) -> Option<(Self, i32)> {
        use Helper::*;
        match helper {
            Time | BootTime | TaiTime | CoarseTime | Jiffies => Some((Self::Time, 2_000_000_011)),
            TimerStart | TimerCancel => Some((Self::Time, 0)),
            Random | MakeCookie4 | MakeCookie6 => Some((Self::Randomness, 0x2545_f491)),
            CheckCookie4 | CheckCookie6 => Some((Self::Randomness, 0)),
            _ => None,
        }
    }

    /// Those that these programs may be subject to.
    pub(crate) fn possible(programs: &[std::sync::Arc<uxdp_vm::Executable>]) -> Vec<Self> {
        let mut found = std::collections::BTreeSet::new();
        for source in programs.iter().map(|executable| executable.program()) {
            let kinds = || {
                source
                    .maps
                    .iter()
                    .flat_map(|spec| [Some(spec.shape), spec.inner])
                    .flatten()
                    .map(|shape| shape.def.kind)
            };
            found.extend(helpers::used(source).flatten().filter_map(|helper| match helper {
                Helper::ForEach => {
                    kinds().any(|kind| kind.storage() == Storage::Table).then_some(Self::HashOrder)
                }
                _ => Self::of_helper(helper).map(|(variation, _)| variation),
            }));
            found.extend(kinds().any(MapKind::is_lru).then_some(Self::Eviction));
            found.extend(kinds().any(|kind| kind == MapKind::BloomFilter).then_some(Self::FalsePositives));
        }
        found.into_iter().collect()
    }
}

/// The variations that an instance is loaded without.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Controls {
    removed: u8,
    /// How many entries the run might add to an LRU map.
    insertions: u32,
}

impl Controls {
    pub fn without(variations: &[Variation], packets: usize) -> Self {
        let removed = variations.iter().fold(0, |bits, variation| bits | 1 << *variation as u8);
        Self { removed, insertions: packets.saturating_mul(4).min(1 << 24) as u32 }
    }

    fn removes(self, variation: Variation) -> bool {
        self.removed >> variation as u8 & 1 != 0
    }

    pub fn adjust_map(self, mut def: MapDef) -> MapDef {
        if def.kind.is_lru() && self.removes(Variation::Eviction) {
            // The kernel starts evicting early, because each CPU holds free entries back.
            let shares = if def.flags & flags::NO_COMMON_LRU == 0 { 1 } else { possible_cpus() };
            let roomy = def
                .max_entries
                .saturating_add(self.insertions + 256 * possible_cpus())
                .saturating_mul(shares);
            def.max_entries = roomy.min(MapDef::MAX_TABLE_ENTRIES);
        }
        if def.kind == MapKind::BloomFilter && self.removes(Variation::FalsePositives) {
            def.flags |= flags::ZERO_SEED;
        }
        def
    }

    /// The helpers whose calls [`Self::adjust_program`] replaces, and their results.
    #[cfg(feature = "jit")]
    pub fn fixed_helpers(self) -> Vec<(Helper, i32)> {
        let result = |helper| Variation::of_helper(helper).filter(|(variation, _)| self.removes(*variation));
        Helper::ALL.iter().filter_map(|helper| Some((*helper, result(*helper)?.1))).collect()
    }

    pub fn adjust_program(self, program: &mut Relocated) {
        for (pc, op) in program.ops().into_iter().enumerate() {
            let variation = Helper::of(op, program).and_then(Result::ok).and_then(Variation::of_helper);
            if let Some((_, constant)) = variation.filter(|(variation, _)| self.removes(*variation)) {
                program.replace_call(pc, constant);
            }
        }
        for shape in
            program.maps.iter_mut().flat_map(|spec| std::iter::once(&mut spec.shape).chain(&mut spec.inner))
        {
            shape.def = self.adjust_map(shape.def);
        }
    }
}
