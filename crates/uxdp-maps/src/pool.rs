//! A lock-free allocator of indices, which holds freed ones back for a grace period.
//!
//! Every step is a single compare-and-swap, so a writer that dies loses at most the indices in its hands.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use crate::Collector;

/// Turns wrap at a multiple of three, below the bits of the mark.
const TURNS: u64 = 3 << 10;
const MARK_SHIFT: u32 = 12;
const TURN_MASK: u64 = (1 << MARK_SHIFT) - 1;
/// How often a writer looks through all the free lists before it concludes that dead writers have emptied them.
const LAST_LOOKS: u32 = 1000;

/// The top index, under a count of changes that defeats ABA.
#[repr(transparent)]
struct Stack(AtomicU64);

impl Stack {
    fn with_top(old: u64, index: u32) -> u64 {
        (old | u64::from(u32::MAX)).wrapping_add(1) | u64::from(index)
    }

    fn is_empty(&self) -> bool {
        self.0.load(Relaxed) as u32 == 0
    }
}

/// Freed indices. Three stacks take turns: one receives what is freed, one waits, and one is drawn from.
#[repr(C)]
pub(crate) struct FreeList {
    stacks: [Stack; 3],
    /// The turn, under the mark of a grace period begun during it, if any.
    turn: AtomicU64,
}

impl FreeList {
    fn stack(&self, turn: u64) -> &Stack {
        &self.stacks[((turn & TURN_MASK) % 3) as usize]
    }

    /// Forgets all that it holds. Nobody else may be using it.
    pub fn clear(&self) {
        self.stacks.iter().map(|stack| &stack.0).chain([&self.turn]).for_each(|word| word.store(0, SeqCst));
    }

    /// Moves to the next turn, if there is anything to gain and the grace period is over.
    #[inline(never)]
    fn advance(&self, seen: u64, collector: &Collector) -> bool {
        if self.stacks.iter().all(Stack::is_empty) {
            return false;
        }
        let (turn, mark) = (seen & TURN_MASK, seen >> MARK_SHIFT);
        let next = match mark {
            0 => turn,
            _ if collector.has_passed(mark) => (turn + 1) % TURNS,
            _ => return false,
        };
        // The mark must be taken after the turn has begun, to cover all that the last one freed.
        if self.turn.compare_exchange(seen, next, SeqCst, SeqCst).is_ok() {
            // This fails only if another thread has set the mark.
            _ = self.turn.compare_exchange(next, next | collector.mark() << MARK_SHIFT, SeqCst, SeqCst);
        }
        true
    }
}

#[repr(C)]
pub(crate) struct PoolState {
    pub freed: FreeList,
    /// The indices that were paid back to the reserve.
    reserve: Stack,
    /// How many more it is owed.
    debt: AtomicU32,
    /// How many of the pool's indices were ever handed out. They go in order.
    pub used: AtomicU32,
}

pub(crate) struct Pool<'a, L> {
    pub state: &'a PoolState,
    /// Its indices, which never include zero.
    pub indices: Range<u32>,
    /// How many of them are kept for when a stalled reader holds up all the others.
    pub reserve: u32,
    /// Finds the word in which a free index names the next.
    pub link: L,
}

impl<'a, L: Fn(u32) -> &'a AtomicU32> Pool<'a, L> {
    /// An index that no reader can still hold. `own` is a free list to try first, and `others` are to try last.
    #[inline(always)]
    pub fn take<'f>(
        &self,
        own: Option<&FreeList>,
        others: impl Iterator<Item = &'f FreeList> + Clone,
        collector: &Collector,
    ) -> Option<u32> {
        own.and_then(|own| self.reuse(own, collector))
            .or_else(|| self.reuse(&self.state.freed, collector))
            .or_else(|| self.unused(self.indices.len() as u32 - self.reserve))
            .or_else(|| self.take_scarce(others, collector))
    }

    /// Draws on the reserve, which lets the writer finish its burst. It then waits for the stalled reader.
    #[cold]
    fn take_scarce<'f>(
        &self,
        others: impl Iterator<Item = &'f FreeList> + Clone,
        collector: &Collector,
    ) -> Option<u32> {
        if let Some(index) = others.clone().find_map(|list| self.reuse(list, collector)) {
            return Some(index);
        }
        Collector::hold_back();
        if let Some(index) = self.pop(&self.state.reserve).or_else(|| self.unused(self.indices.len() as u32))
        {
            self.state.debt.fetch_add(1, Relaxed);
            return Some(index);
        }
        // One burst has used the whole reserve. Reuse at once, as the kernel's hash maps always do.
        let oldest = |list: &FreeList| {
            let turn = list.turn.load(SeqCst) & TURN_MASK;
            (1..=3).find_map(|age| self.pop(list.stack((turn + age) % 3)))
        };
        (0..LAST_LOOKS).find_map(|_| oldest(&self.state.freed).or_else(|| others.clone().find_map(oldest)))
    }

    /// An index whose grace period is over, once the reserve has had what it is owed.
    #[inline(always)]
    fn reuse(&self, list: &FreeList, collector: &Collector) -> Option<u32> {
        loop {
            let index = self.pop_ripe(list, collector)?;
            if self.state.debt.fetch_update(Relaxed, Relaxed, |debt| debt.checked_sub(1)).is_err() {
                return Some(index);
            }
            self.push(&self.state.reserve, index, index);
        }
    }

    #[inline(always)]
    fn pop_ripe(&self, list: &FreeList, collector: &Collector) -> Option<u32> {
        // Two turns bring the newest freed index round, unless a worker holds it up.
        for _ in 0..4 {
            let turn = list.turn.load(SeqCst);
            match self.pop(list.stack(((turn & TURN_MASK) + 1) % 3)) {
                Some(index) if (list.turn.load(SeqCst) ^ turn) & TURN_MASK == 0 => return Some(index),
                Some(too_recent) => self.retire_all(list, &[too_recent]),
                None if list.advance(turn, collector) => {}
                None => break,
            }
        }
        None
    }

    #[inline]
    fn unused(&self, limit: u32) -> Option<u32> {
        let before =
            self.state.used.fetch_update(Relaxed, Relaxed, |used| (used < limit).then_some(used + 1));
        before.ok().map(|used| self.indices.start + used)
    }

    /// Frees an index that readers can no longer find, but may still hold.
    #[inline(always)]
    pub fn retire(&self, index: u32) {
        self.retire_all(&self.state.freed, &[index]);
    }

    /// Frees several in one step. They will be reused in this order.
    #[inline(always)]
    pub fn retire_all(&self, list: &FreeList, indices: &[u32]) {
        if let (Some(first), Some(last)) = (indices.first(), indices.last()) {
            indices.windows(2).for_each(|pair| (self.link)(pair[0]).store(pair[1], Relaxed));
            self.push(list.stack(list.turn.load(SeqCst)), *first, *last);
        }
    }

    /// Makes exactly the indices that are not `in_use` free. None is in use from `end` on.
    /// Nobody else may be using the pool.
    pub fn rebuild(&self, end: u32, in_use: impl Fn(u32) -> bool) {
        let (state, handed_out) = (self.state, self.indices.start..end.min(self.indices.end));
        state.freed.clear();
        state.reserve.0.store(0, SeqCst);
        state.used.store(handed_out.len() as u32, SeqCst);
        let untouched = self.indices.len() - handed_out.len();
        state.debt.store(self.reserve.saturating_sub(untouched as u32), SeqCst);
        handed_out.filter(|index| !in_use(*index)).for_each(|index| self.retire(index));
    }

    #[inline(always)]
    fn push(&self, stack: &Stack, first: u32, last: u32) {
        // The closure always gives a value, so this cannot fail.
        _ = stack.0.fetch_update(SeqCst, SeqCst, |top| {
            (self.link)(last).store(top as u32, Relaxed);
            Some(Stack::with_top(top, first))
        });
    }

    #[inline(always)]
    fn pop(&self, stack: &Stack) -> Option<u32> {
        let next =
            |top| (top as u32 != 0).then(|| Stack::with_top(top, (self.link)(top as u32).load(Relaxed)));
        stack.0.fetch_update(SeqCst, SeqCst, next).ok().map(|top| top as u32)
    }
}
