//! A lock-free allocator of indices, which holds freed ones back for a grace period.
//!
//! Three stacks take turns: one receives what is freed, one waits, and one is drawn from. Every
//! step is a single compare-and-swap, so a writer that dies loses at most the index in its hands.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use crate::Collector;

/// Turns wrap at a multiple of three, below the bits of the mark.
const TURNS: u64 = 3 << 10;
const MARK_SHIFT: u32 = 12;
const TURN_MASK: u64 = (1 << MARK_SHIFT) - 1;

#[repr(C)]
pub(crate) struct PoolState {
    /// The top index, under a count of changes that defeats ABA.
    stacks: [AtomicU64; 3],
    /// The turn, under the mark of a grace period begun during it, if any.
    turn: AtomicU64,
    /// The highest index ever handed out.
    pub high_water: AtomicU32,
}

pub(crate) struct Pool<'a, L> {
    pub state: &'a PoolState,
    /// Indices run from 1 to below this.
    pub capacity: u32,
    /// Finds the word in which a free index names the next.
    pub link: L,
}

impl<'a, L: Fn(u32) -> &'a AtomicU32> Pool<'a, L> {
    #[inline]
    pub fn take(&self, collector: &Collector) -> Option<u32> {
        // Two turns bring the newest freed index round, unless a worker holds it up.
        for _ in 0..3 {
            let turn = self.state.turn.load(SeqCst);
            match self.pop((turn & TURN_MASK) + 1) {
                Some(index) if (self.state.turn.load(SeqCst) ^ turn) & TURN_MASK == 0 => return Some(index),
                Some(too_recent) => self.retire(too_recent),
                None if self.advance(turn, collector) => {}
                None => break,
            }
        }
        let unused = |high| (high + 1 < self.capacity).then_some(high + 1);
        let fresh = self.state.high_water.fetch_update(Relaxed, Relaxed, unused).map(|high| high + 1);
        // With no spare left, reuse at once, as the kernel always does: an error would be worse.
        fresh
            .ok()
            .or_else(|| (1..=3).find_map(|age| self.pop((self.state.turn.load(SeqCst) & TURN_MASK) + age)))
    }

    /// Frees an index that readers can no longer find, but may still hold.
    #[inline]
    pub fn retire(&self, index: u32) {
        let stack = self.stack(self.state.turn.load(SeqCst) & TURN_MASK);
        // The closure always gives a value, so this cannot fail.
        _ = stack.fetch_update(SeqCst, SeqCst, |top| {
            (self.link)(index).store(top as u32, Relaxed);
            Some(Self::next_top(top, index))
        });
    }

    /// Makes exactly the indices that are not `in_use` free. Nobody else may be using the pool.
    pub fn rebuild(&self, in_use: impl Fn(u32) -> bool) {
        self.state.stacks.iter().chain([&self.state.turn]).for_each(|word| word.store(0, SeqCst));
        (1..=self.state.high_water.load(Relaxed))
            .filter(|index| !in_use(*index))
            .for_each(|index| self.retire(index));
    }

    fn stack(&self, turn: u64) -> &AtomicU64 {
        &self.state.stacks[(turn % 3) as usize]
    }

    fn next_top(top: u64, index: u32) -> u64 {
        (top | u64::from(u32::MAX)).wrapping_add(1) | u64::from(index)
    }

    fn pop(&self, turn: u64) -> Option<u32> {
        let next =
            |top| (top as u32 != 0).then(|| Self::next_top(top, (self.link)(top as u32).load(Relaxed)));
        self.stack(turn).fetch_update(SeqCst, SeqCst, next).ok().map(|top| top as u32)
    }

    /// Moves to the next turn, if there is anything to gain and the grace period is over.
    fn advance(&self, seen: u64, collector: &Collector) -> bool {
        if self.state.stacks.iter().all(|stack| stack.load(Relaxed) as u32 == 0) {
            return false;
        }
        let (turn, mark) = (seen & TURN_MASK, seen >> MARK_SHIFT);
        let next = match mark {
            0 => turn,
            _ if collector.has_passed(mark) => (turn + 1) % TURNS,
            _ => return false,
        };
        // The mark must be taken after the turn has begun, to cover all that the last one freed.
        if self.state.turn.compare_exchange(seen, next, SeqCst, SeqCst).is_ok() {
            // This fails only if another thread has set the mark.
            _ = self.state.turn.compare_exchange(next, next | collector.mark() << MARK_SHIFT, SeqCst, SeqCst);
        }
        true
    }
}
