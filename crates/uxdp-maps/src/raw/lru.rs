//! Eviction by a clock hand that sweeps the entries in memory order.
//!
//! A hit writes one byte, and only if the hand has cleared it since. Time is counted in ticks of
//! about an eighth of the map's size in insertions.

use std::sync::atomic::Ordering::*;

use crate::layout::REFERENCED;
use crate::prefetch;
use crate::raw::table::{Found, Table};

const TICK_MASK: u8 = 0x7f;
/// An entry is spared for this many ticks after its insertion or its last known use.
const YOUNG: u8 = 3;
/// The most live entries that one eviction passes over, which bounds a packet's latency.
const TIMEOUT: u32 = 128;
/// How far ahead of the hand victims' buckets are fetched.
const LEAD: u32 = 12;

impl Table<'_> {
    #[inline]
    fn tick(self, insertions: u32) -> u8 {
        (insertions >> self.0.def().max_entries.ilog2().saturating_sub(3)) as u8 & TICK_MASK
    }

    /// Counts an insertion. Racing writers may lose a count, which only slows the clock.
    #[inline]
    pub fn next_tick(self) -> u8 {
        let insertions = &self.0.state().insertions;
        let count = insertions.load(Relaxed).wrapping_add(1);
        insertions.store(count, Relaxed);
        self.tick(count)
    }

    /// Removes one entry, and leaves its place in the count to the caller.
    #[inline]
    pub fn evict(self) -> bool {
        self.choose_victim().and_then(|index| self.locate(index)).is_some_and(|victim| {
            let evicted = self.unlink(victim);
            if evicted {
                self.retire(victim.index);
            }
            evicted
        })
    }

    #[inline]
    fn choose_victim(self) -> Option<u32> {
        let state = self.0.state();
        let (last, now) = (state.entries.high_water.load(Relaxed), self.tick(state.insertions.load(Relaxed)));
        let mut hand = state.clock_hand.load(Relaxed);
        let (mut oldest, mut passed) = (None, 0);
        for _ in 0..last {
            hand = if hand >= last { 1 } else { hand + 1 };
            self.fetch_ahead(hand, last);
            let meta = self.meta(hand);
            if meta.live.load(Relaxed) == 0 {
                continue;
            }
            let age = match meta.used.load(Relaxed) {
                REFERENCED => {
                    meta.used.store(now, Relaxed);
                    None
                }
                tick => Some(now.wrapping_sub(tick) & TICK_MASK),
            };
            oldest = oldest.max(Some((age, hand)));
            passed += 1;
            if age >= Some(YOUNG) || passed == TIMEOUT {
                break;
            }
        }
        state.clock_hand.store(hand, Relaxed);
        oldest.map(|(_, index)| index)
    }

    #[inline]
    fn fetch_ahead(self, hand: u32, last: u32) {
        if hand + 2 * LEAD <= last {
            prefetch(self.entry(hand + 2 * LEAD));
            prefetch(self.bucket(self.meta(hand + LEAD).link.load(Relaxed)));
        }
    }

    #[inline]
    fn locate(self, index: u32) -> Option<Found> {
        let index_mask = self.0.layout().index_mask;
        let is_victim = |word| (word & index_mask == index) & (word != index);
        self.search(self.meta(index).link.load(Relaxed), |number, bucket| {
            let lane = bucket.lanes(is_victim).next()?;
            let word = bucket.slots[lane].load(SeqCst);
            is_victim(word).then_some(Found { bucket: number, lane, word, index })
        })
    }
}
