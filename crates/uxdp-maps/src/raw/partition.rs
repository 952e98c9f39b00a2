//! Which entries of a table are free, and how many more it may hold.
//!
//! A table is one partition. Only an LRU with `BPF_F_NO_COMMON_LRU` has one for each CPU, as in the kernel.
//! An LRU also has a cache for each CPU, which holds the places and entries that this CPU's last
//! eviction freed. So workers that insert into a full LRU seldom write a cache line that they share.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::*};

use crate::layout::{CPU_STATES, CpuState, FREE, PROTECTED, PartitionState};
use crate::lock::Caller;
use crate::pool::Pool;
use crate::raw::table::Table;
use crate::{Collector, Errno, Result, flags, possible_cpus};

/// A range of a table's entries, as one writer sees it.
#[derive(Clone)]
pub(crate) struct Partition<'a> {
    pub table: Table<'a>,
    pub state: &'a PartitionState,
    pub indices: Range<u32>,
    /// The most live entries.
    pub quota: u32,
    /// The writer's own cache, if it is a program and the table an LRU.
    pub cache: Option<&'a CpuState>,
    /// All the caches that draw on this partition.
    pub caches: &'a [CpuState],
}

impl<'a> Table<'a> {
    /// How many partitions the table has on this machine.
    pub fn partitions_wanted(self) -> u32 {
        let def = self.0.def();
        let is_split = def.kind.is_lru() && def.flags & flags::NO_COMMON_LRU != 0;
        if is_split { possible_cpus().min(CPU_STATES).min(def.max_entries) } else { 1 }
    }

    #[inline]
    fn partition_count(self) -> u32 {
        self.0.header().partitions.load(Relaxed)
    }

    #[inline]
    fn cpu_states(self) -> &'a [CpuState] {
        let count = if self.0.def().kind.is_lru() { CPU_STATES } else { return &[] };
        // SAFETY: an LRU ends with this many of them, aligned, and any bytes are valid for their atomics.
        unsafe { std::slice::from_raw_parts(self.0.at(self.0.layout().cpu_states()).cast(), count as usize) }
    }

    #[inline(always)]
    fn partition(self, number: u32) -> Partition<'a> {
        let (count, end, quota) =
            (self.partition_count(), self.0.layout().capacity, self.0.def().max_entries);
        let (table, cache, caches) = (self, None, self.cpu_states());
        if count == 1 {
            return Partition {
                table,
                state: &self.0.state().partition,
                indices: 1..end,
                quota,
                cache,
                caches,
            };
        }
        let (span, own) = ((end - 1) / count, &caches[number as usize]);
        let start = 1 + number * span;
        Partition {
            table,
            state: &own.partition,
            indices: start..if number + 1 == count { end } else { start + span },
            quota: quota / count + u32::from(number < quota % count),
            cache,
            caches: std::slice::from_ref(own),
        }
    }

    pub fn partitions(self) -> impl Iterator<Item = Partition<'a>> {
        (0..self.partition_count()).map(move |number| self.partition(number))
    }

    /// At least as many as there are live entries.
    #[inline(always)]
    pub fn places_taken(self) -> u32 {
        match self.partition_count() {
            1 => self.0.state().partition.places_taken.load(Relaxed),
            _ => self.partitions().map(|partition| partition.state.places_taken.load(Relaxed)).sum(),
        }
    }

    /// The partition that an entry lies in.
    #[inline(always)]
    pub fn partition_of(self, index: u32) -> Partition<'a> {
        self.partition(match self.partition_count() {
            1 => 0,
            count => ((index - 1) / ((self.0.layout().capacity - 1) / count)).min(count - 1),
        })
    }

    /// The partition that takes a caller's new key. The control plane fills them all, so that it loses nothing that fits.
    #[inline(always)]
    pub fn partition_for(self, caller: Caller, hash: u32) -> Partition<'a> {
        match (caller, self.partition_count()) {
            (Caller::Program { cpu }, 1) => {
                Partition { cache: self.cpu_states().get((cpu % CPU_STATES) as usize), ..self.partition(0) }
            }
            (Caller::Program { cpu }, count) => {
                let own = self.partition(cpu % count);
                Partition { cache: own.caches.first(), ..own }
            }
            (Caller::ControlPlane, 1) => self.partition(0),
            (Caller::ControlPlane, count) => {
                let with_room = self.partitions().find(|partition| partition.count() < partition.quota);
                with_room.unwrap_or_else(|| self.partition(hash % count))
            }
        }
    }
}

#[inline]
fn take_one(counter: &AtomicU32) -> bool {
    counter.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
}

impl<'a> Partition<'a> {
    /// How many entries are live.
    pub fn count(&self) -> u32 {
        let cached = self.caches.iter().map(|cache| cache.places.load(Relaxed)).fold(0, u32::saturating_add);
        self.state.places_taken.load(Relaxed).saturating_sub(cached)
    }

    #[inline(always)]
    pub fn pool(&self) -> Pool<'a, impl Fn(u32) -> &'a AtomicU32 + use<'a>> {
        let table = self.table;
        Pool {
            state: &self.state.pool,
            indices: self.indices.clone(),
            reserve: (self.indices.len() as u32 - self.quota) / 2,
            link: move |index| &table.meta(index).link,
        }
    }

    /// Takes one of the quota's places, for a new key.
    #[inline(always)]
    pub fn take_place(&self) -> Result<()> {
        let one_more = |taken| (taken < self.quota).then_some(taken + 1);
        for attempt in 0..self.indices.len() {
            if self.cache.is_some_and(|cache| take_one(&cache.places)) {
                return Ok(());
            }
            if self.state.places_taken.fetch_update(Relaxed, Relaxed, one_more).is_ok() {
                self.count_insertions(1);
                return Ok(());
            }
            if !self.table.0.def().kind.is_lru() {
                return Err(Errno::TOOBIG);
            }
            let uses_others = self.cache.is_none() || attempt > 0;
            if uses_others && self.caches.iter().any(|cache| take_one(&cache.places)) || self.evict() {
                return Ok(());
            }
            // Other writers hold every place of a small map, and one may be waiting for this CPU.
            std::thread::yield_now();
        }
        Err(Errno::NOMEM)
    }

    #[inline]
    pub fn give_place_back(&self) {
        self.state.places_taken.fetch_sub(1, Relaxed);
    }

    #[inline(always)]
    pub fn take_entry(&self, collector: &Collector) -> Option<u32> {
        let others = self.caches.iter().map(|cache| &cache.freed);
        self.pool().take(self.cache.map(|cache| &cache.freed), others, collector)
    }

    /// Marks an entry that no slot names any more as free.
    #[inline(always)]
    pub fn release(&self, index: u32) {
        let standing = &self.table.meta(index).standing;
        if !self.table.0.def().kind.is_lru() {
            standing.store(FREE, Relaxed);
        } else if standing.swap(FREE, Relaxed) == PROTECTED {
            self.state.clock.protected.fetch_sub(1, Relaxed);
        }
        self.table.value(index).cancel_timer();
    }

    /// Sets the counts and free lists from which entries are `in_use`. Nobody else may be using the table.
    pub fn rebuild(&self, in_use: &[bool]) {
        let own = || self.indices.clone().take_while(|index| (*index as usize) < in_use.len());
        let end = own().filter(|index| in_use[*index as usize]).last().map_or(0, |last| last + 1);
        let (mut live, mut protected) = (0, 0);
        for index in own() {
            let standing = &self.table.meta(index).standing;
            let now = match (in_use[index as usize], standing.load(Relaxed)) {
                (false, _) => FREE,
                (true, PROTECTED) => PROTECTED,
                (true, _) => crate::layout::ON_PROBATION,
            };
            standing.store(now, Relaxed);
            (live, protected) = (live + u32::from(now != FREE), protected + u32::from(now == PROTECTED));
        }
        for cache in self.caches {
            cache.places.store(0, Relaxed);
            cache.freed.clear();
        }
        self.pool().rebuild(end, |index| in_use[index as usize]);
        self.state.clock.protected.store(protected, Relaxed);
        self.state.places_taken.store(live, SeqCst);
    }
}
