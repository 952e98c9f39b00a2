//! Eviction: the kernel's policy, carried out by a clock hand that sweeps the entries in memory order.
//!
//! A new entry is on probation. If it has been used again when the hand comes by, it becomes
//! protected, and otherwise it is evicted. Protected entries go back on probation only while they
//! fill more than half the map. So a flood of keys that come once displaces only its own kind.
//!
//! A hit writes one byte, and only if the hand has cleared it since. Time is counted in ticks of
//! about an eighth of the map's size in insertions.

use std::ops::Range;
use std::sync::atomic::Ordering::*;

use crate::layout::{FREE, ON_PROBATION, PROTECTED, REFERENCED};
use crate::prefetch;
use crate::raw::partition::Partition;
use crate::raw::table::Found;

const TICK_MASK: u8 = 0x7f;
/// An entry is spared for this many ticks after its insertion or its last known use.
const YOUNG: u8 = 3;
/// The most entries that a writer takes from the hand at once. It evicts all of them that are due.
const SEGMENT: u32 = 64;
/// After this many entries without a victim, a writer looks at random places instead of following the
/// hand, and after twice as many it takes any entry. That bounds a packet's latency.
const LONG_SEARCH: u32 = 2048;

/// One writer's search for entries to evict.
struct Sweep {
    now: u8,
    visited: u32,
    /// The entries on probation that were too young.
    spared: u32,
    /// How many more entries are protected than before.
    promoted: i32,
    victims: [u32; SEGMENT as usize],
    found: usize,
}

impl Partition<'_> {
    /// The present tick.
    #[inline]
    pub fn tick(&self) -> u8 {
        (self.state.clock.insertions.load(Relaxed) >> self.quota.ilog2().saturating_sub(3)) as u8 & TICK_MASK
    }

    /// Racing writers may lose a count, which only slows the clock.
    #[inline]
    pub fn count_insertions(&self, count: u32) {
        if self.table.0.def().kind.is_lru() {
            let insertions = &self.state.clock.insertions;
            insertions.store(insertions.load(Relaxed).wrapping_add(count), Relaxed);
        }
    }

    /// Removes some entries. It leaves one of their places to the caller, and the rest in the caller's cache.
    pub fn evict(&self) -> bool {
        let mut sweep = self.choose_victims();
        let (table, mut evicted) = (self.table, 0);
        for at in 0..sweep.found {
            let index = sweep.victims[at];
            if self.locate(index).is_some_and(|victim| table.unlink(victim)) {
                self.release(index);
                sweep.victims[evicted] = index;
                evicted += 1;
            }
        }
        let freed = self.cache.map_or(&self.state.pool.freed, |cache| &cache.freed);
        self.pool().retire_all(freed, &sweep.victims[..evicted]);
        self.count_insertions(evicted as u32);
        let Some(more) = (evicted as u32).checked_sub(1) else { return false };
        match self.cache {
            Some(cache) if self.state.places_taken.load(Relaxed) <= self.quota => {
                cache.places.fetch_add(more, Relaxed)
            }
            // A pinned file can leave a partition above its quota, if the map was split differently then.
            _ => self.state.places_taken.fetch_sub(more, Relaxed),
        };
        true
    }

    fn choose_victims(&self) -> Sweep {
        let victims = [0; SEGMENT as usize];
        let mut sweep = Sweep { now: self.tick(), visited: 0, spared: 0, promoted: 0, victims, found: 0 };
        // Cached places stand empty, so a small map evicts fewer entries at once.
        let len = if self.cache.is_some() { (self.quota / 256).clamp(1, SEGMENT) } else { 1 };
        let protected = &self.state.clock.protected;
        let excess = protected.load(Relaxed) as i32 - (self.quota / 2) as i32;
        while sweep.found == 0 && sweep.visited < 4 * LONG_SEARCH {
            for index in self.next_segment(len, sweep.visited) {
                self.visit(index, excess, &mut sweep);
            }
            sweep.visited += len;
        }
        if sweep.promoted != 0 {
            protected.fetch_add(sweep.promoted as u32, Relaxed);
        }
        sweep
    }

    fn next_segment(&self, len: u32, visited: u32) -> Range<u32> {
        let (hand, used) = (&self.state.clock.hand, self.state.pool.used.load(Relaxed));
        let start = if visited < LONG_SEARCH {
            let step = |at: u32| Some(if at.saturating_add(len) < used { at + len } else { 0 });
            hand.fetch_update(Relaxed, Relaxed, step).unwrap_or_else(|at| at)
        } else {
            // The hand is in a long run of entries that are in use. The golden ratio spreads the guesses evenly.
            let fraction = hand.load(Relaxed).wrapping_add(visited).wrapping_mul(0x9e37_79b9);
            ((u64::from(fraction) * u64::from(used)) >> 32) as u32
        };
        self.indices.start + start.min(used)..self.indices.start + start.saturating_add(len).min(used)
    }

    /// Moves an entry on by one step. `excess` is how many too many were protected before the sweep.
    #[inline]
    fn visit(&self, index: u32, excess: i32, sweep: &mut Sweep) {
        let meta = self.table.meta(index);
        prefetch(
            self.table.entry(index).wrapping_add(SEGMENT as usize * self.table.0.layout().stride as usize),
        );
        let change = |from, to| i32::from(meta.standing.compare_exchange(from, to, Relaxed, Relaxed).is_ok());
        let is_victim = match (meta.standing.load(Relaxed), meta.used.load(Relaxed)) {
            (FREE, _) => false,
            _ if sweep.visited >= 2 * LONG_SEARCH && sweep.found == 0 => true,
            (standing, REFERENCED) => {
                meta.used.store(sweep.now, Relaxed);
                if standing == ON_PROBATION {
                    sweep.promoted += change(ON_PROBATION, PROTECTED);
                }
                false
            }
            (PROTECTED, _) => {
                if excess + sweep.promoted > 0 {
                    sweep.promoted -= change(PROTECTED, ON_PROBATION);
                }
                false
            }
            (_, tick) => {
                // Where only young entries are on probation, the older of them must do.
                let least_age = u32::from(YOUNG).saturating_sub(sweep.spared / self.quota.min(SEGMENT));
                let is_old = u32::from(sweep.now.wrapping_sub(tick) & TICK_MASK) >= least_age;
                sweep.spared += u32::from(!is_old);
                is_old
            }
        };
        if is_victim {
            prefetch(self.table.bucket(meta.link.load(Relaxed)));
            sweep.victims[sweep.found] = index;
            sweep.found += 1;
        }
    }

    #[inline]
    fn locate(&self, index: u32) -> Option<Found> {
        let (table, index_mask) = (self.table, self.table.0.layout().index_mask);
        let is_victim = |word| (word & index_mask == index) & (word != index);
        table.search(table.meta(index).link.load(Relaxed), |number, bucket| {
            let slots = bucket.snapshot();
            let lane = slots.lanes(index_mask, index).without(slots.holding(index)).next()?;
            let word = bucket.slots[lane].load(SeqCst);
            is_victim(word).then_some(Found { bucket: number, lane, word, index })
        })
    }
}
