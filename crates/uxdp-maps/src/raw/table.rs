//! The hash table. Nobody takes a lock, so a writer that dies or stops holds nobody up.
//!
//! Replacing and deleting are one compare-and-swap on a slot. Inserting takes two: a writer claims
//! an empty slot, which readers ignore, then looks along the key's buckets for a rival, and only
//! then adds the tag. It cancels any other claim that it meets, so of two writers of one key at
//! most one gets through, and a dead writer's claim does not last.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*, fence};

use crate::hash::words;
use crate::layout::{Bucket, DATA, ENTRY_KEY, EntryMeta, Fill, ON_PROBATION, REFERENCED};
use crate::lock::Caller;
use crate::raw::value::Value;
use crate::{Collector, Errno, MapDef, RawMap, Result, flags};

#[derive(Clone, Copy)]
pub(crate) struct Table<'a>(pub RawMap<'a>);

/// Where a key's search starts, and what it looks for.
#[derive(Clone, Copy)]
pub(crate) struct Probe {
    pub home: u32,
    tag: u32,
}

/// A live entry, as it was seen in its slot.
#[derive(Clone, Copy)]
pub(crate) struct Found {
    pub bucket: u32,
    pub lane: usize,
    pub word: u32,
    pub index: u32,
}

impl<'a> Table<'a> {
    #[inline]
    pub fn bucket(self, number: u32) -> &'a Bucket {
        let number = u64::from(number & self.0.layout().bucket_mask);
        // SAFETY: the mask keeps it among the buckets, and any bytes are a valid bucket.
        unsafe { &*self.0.at(DATA + number * size_of::<Bucket>() as u64).cast() }
    }

    #[inline]
    pub fn entry(self, index: u32) -> *mut u8 {
        let layout = self.0.layout();
        assert!(index < layout.capacity, "the map's memory is damaged");
        self.0.at(layout.entries + u64::from(index) * layout.stride)
    }

    #[inline]
    pub fn meta(self, index: u32) -> &'a EntryMeta {
        // SAFETY: an entry starts with these atomics, aligned.
        unsafe { &*self.entry(index).cast() }
    }

    #[inline]
    pub fn key(self, index: u32) -> *const u8 {
        self.entry(index).wrapping_add(ENTRY_KEY as usize)
    }

    #[inline]
    fn key_words(self, index: u32) -> &'a [AtomicU64] {
        // SAFETY: the key is aligned and padded to whole words.
        unsafe {
            std::slice::from_raw_parts(self.key(index).cast(), self.0.def().key_size.div_ceil(8) as usize)
        }
    }

    #[inline]
    pub fn value(self, index: u32) -> Value<'a> {
        let (layout, entry) = (self.0.layout(), self.entry(index));
        let first = match self.0.def().kind.is_per_cpu() {
            true => self.0.at(layout.cpu_areas + u64::from(index) * layout.cpu_value_stride),
            false => entry.wrapping_add(layout.value as usize),
        };
        // SAFETY: `entry` checked the index.
        unsafe { Value::new(self.0, first) }
    }

    #[inline(always)]
    pub fn probe(self, key: &[u8]) -> Probe {
        let (hash, layout) = (self.0.header().seeds.hash(key), self.0.layout());
        Probe {
            home: (hash >> 32) as u32 & layout.bucket_mask,
            tag: hash as u32 & !layout.index_mask | (layout.index_mask + 1),
        }
    }

    #[inline(always)]
    fn has_key(self, index: u32, key: &[u8]) -> bool {
        self.key_words(index).iter().zip(words(key)).all(|(stored, word)| stored.load(Relaxed) == word)
    }

    /// The first answer of `visit` along the buckets that may hold entries of `home`.
    #[inline(always)]
    pub fn search<T>(self, home: u32, mut visit: impl FnMut(u32, &'a Bucket) -> Option<T>) -> Option<T> {
        let mask = self.0.layout().bucket_mask;
        for distance in 0..=mask {
            let number = home.wrapping_add(distance) & mask;
            let bucket = self.bucket(number);
            let answer = visit(number, bucket);
            if answer.is_some() || bucket.overflow.load(SeqCst) == 0 {
                return answer;
            }
        }
        None
    }

    /// The slot's word, if it is live with this key.
    #[inline(always)]
    fn holds(self, slot: &AtomicU32, key: &[u8], probe: Probe) -> Option<u32> {
        let index_mask = self.0.layout().index_mask;
        loop {
            let word = slot.load(SeqCst);
            if word & !index_mask != probe.tag {
                return None;
            }
            if self.has_key(word & index_mask, key) {
                return Some(word);
            }
            // The entry may have been replaced, and reused, while it was compared.
            fence(Acquire);
            if slot.load(SeqCst) == word {
                return None;
            }
        }
    }

    #[inline(always)]
    pub fn find(self, key: &[u8], probe: Probe) -> Option<Found> {
        let index_mask = self.0.layout().index_mask;
        self.search(probe.home, |number, bucket| {
            bucket.snapshot().lanes(!index_mask, probe.tag).find_map(|lane| {
                let word = self.holds(&bucket.slots[lane], key, probe)?;
                Some(Found { bucket: number, lane, word, index: word & index_mask })
            })
        })
    }

    fn slot(self, found: Found) -> &'a AtomicU32 {
        &self.bucket(found.bucket).slots[found.lane]
    }

    /// A program's lookup, which counts as a use of an LRU entry.
    #[inline]
    pub fn lookup(self, key: &[u8]) -> Option<Value<'a>> {
        let index = self.find(key, self.probe(key))?.index;
        self.touch(index);
        Some(self.value(index))
    }

    #[inline]
    fn touch(self, index: u32) {
        let used = &self.meta(index).used;
        if self.0.def().kind.is_lru() && used.load(Relaxed) != REFERENCED {
            used.store(REFERENCED, Relaxed);
        }
    }

    /// Runs `read` on the key's entry, again if the entry was reused meanwhile.
    pub fn read<T>(self, key: &[u8], mut read: impl FnMut(u32) -> T) -> Option<(Found, T)> {
        let probe = self.probe(key);
        loop {
            let found = self.find(key, probe)?;
            let checked = self.read_slot(self.slot(found), found.word, |index| {
                self.has_key(index, key).then(|| read(index))
            });
            if let Some(result) = checked.flatten() {
                return Some((found, result));
            }
        }
    }

    /// Runs `read` on the entry that `word` names, under a version check.
    pub fn read_slot<T>(self, slot: &AtomicU32, word: u32, read: impl FnOnce(u32) -> T) -> Option<T> {
        let index = word & self.0.layout().index_mask;
        let version = self.meta(index).version.load(Acquire);
        if slot.load(SeqCst) != word {
            return None;
        }
        let result = read(index);
        fence(Acquire);
        (self.meta(index).version.load(Relaxed) == version).then_some(result)
    }

    #[inline]
    pub fn update(
        self,
        key: &[u8],
        value: &[u8],
        update_flags: u64,
        caller: Caller,
        collector: &Collector,
    ) -> Result<()> {
        let def = self.0.def();
        let locked = update_flags & flags::LOCK != 0;
        if update_flags & !flags::LOCK > flags::EXIST || (locked && def.lock_offset == MapDef::ABSENT) {
            return Err(Errno::INVAL);
        }
        let (probe, mut second_looks) = (self.probe(key), 4);
        loop {
            let found = self.find(key, probe);
            check_existence(found.is_some(), update_flags)?;
            if let Some(found) = found.filter(|_| locked || def.kind.is_per_cpu()) {
                self.value(found.index).write(value, update_flags, caller);
                self.touch(found.index);
                return Ok(());
            }
            match self.put(key, probe, found, caller, collector, |index| {
                self.value(index).initialise(value, caller)
            }) {
                Ok(true) => {
                    if let Some(old) = found {
                        self.retire(old.index);
                    }
                    return Ok(());
                }
                // The last place may have gone to another writer of this very key.
                Err(Errno::TOOBIG) if second_looks > 0 => second_looks -= 1,
                other => other.map(drop)?,
            }
        }
    }

    /// Makes a new entry visible, in place of `old` if there is one, which the caller then
    /// retires. Returns false, with nothing changed, if another writer got there first.
    #[inline]
    pub fn put(
        self,
        key: &[u8],
        probe: Probe,
        old: Option<Found>,
        caller: Caller,
        collector: &Collector,
        fill: impl FnOnce(u32),
    ) -> Result<bool> {
        let partition = match old {
            Some(old) => self.partition_of(old.index),
            None => self.partition_for(caller, probe.home),
        };
        if old.is_none() {
            partition.take_place()?;
            self.note_fill();
        }
        let outcome = partition.take_entry(collector).ok_or(Errno::NOMEM).map(|index| {
            let meta = self.meta(index);
            meta.version.store(meta.version.load(Relaxed).wrapping_add(1), Relaxed);
            fence(Release);
            meta.link.store(probe.home, Relaxed);
            meta.used.store(if old.is_some() { REFERENCED } else { partition.tick() }, Relaxed);
            meta.standing.store(ON_PROBATION, Relaxed);
            self.key_words(index)
                .iter()
                .zip(words(key))
                .for_each(|(stored, word)| stored.store(word, Relaxed));
            fill(index);
            let published = match old {
                Some(old) => {
                    self.slot(old).compare_exchange(old.word, probe.tag | index, SeqCst, SeqCst).is_ok()
                }
                None => self.insert(key, probe, index),
            };
            if !published {
                self.retire(index);
            }
            published
        });
        if old.is_none() && outcome != Ok(true) {
            partition.give_place_back();
        }
        outcome
    }

    /// How many entries are live.
    pub fn count(self) -> u32 {
        self.partitions().map(|partition| partition.count()).sum()
    }

    /// Tells lookups how full the table has become.
    #[inline]
    pub fn note_fill(self) {
        let noted = &self.0.header().fill;
        if noted.load(Relaxed) < Fill::Dense as u32 {
            let places = self.places_taken();
            let fill = match places {
                0 => Fill::Empty,
                _ if places > self.0.layout().bucket_mask / 3 => Fill::Dense,
                _ => Fill::Sparse,
            };
            if noted.load(Relaxed) < fill as u32 {
                noted.fetch_max(fill as u32, SeqCst);
            }
        }
    }

    #[inline(always)]
    fn insert(self, key: &[u8], probe: Probe, index: u32) -> bool {
        let (number, slot) = self.claim(probe.home, index);
        let word = if self.has_rival(key, probe, index) { 0 } else { probe.tag | index };
        let published = slot.compare_exchange(index, word, SeqCst, SeqCst).is_ok() && word != 0;
        if !published {
            self.forget_overflow(probe.home, number);
        }
        published
    }

    #[inline(always)]
    fn claim(self, home: u32, index: u32) -> (u32, &'a AtomicU32) {
        let mut number = home;
        loop {
            let bucket = self.bucket(number);
            let mut empty = bucket.snapshot().holding(0).map(|lane| &bucket.slots[lane]);
            if let Some(slot) = empty.find(|slot| slot.compare_exchange(0, index, SeqCst, SeqCst).is_ok()) {
                return (number, slot);
            }
            bucket.overflow.fetch_add(1, SeqCst);
            number = (number + 1) & self.0.layout().bucket_mask;
        }
    }

    /// Cancels other writers' claims along the key's buckets, and tells if the key is live there.
    #[inline(always)]
    fn has_rival(self, key: &[u8], probe: Probe, own: u32) -> bool {
        let index_mask = self.0.layout().index_mask;
        let is_claim = |word: u32| (word.wrapping_sub(1) < index_mask) & (word != own);
        let rival = self.search(probe.home, |_, bucket| {
            let slots = bucket.snapshot();
            let claims = slots.lanes(!index_mask, 0).without(slots.holding(0)).without(slots.holding(own));
            claims.with(slots.lanes(!index_mask, probe.tag)).find_map(|lane| {
                let slot = &bucket.slots[lane];
                // A slot that names a live entry is left alone.
                _ = slot.fetch_update(SeqCst, SeqCst, |word| is_claim(word).then_some(0));
                self.holds(slot, key, probe)
            })
        });
        rival.is_some()
    }

    #[inline]
    fn forget_overflow(self, home: u32, settled: u32) {
        for distance in 0..settled.wrapping_sub(home) & self.0.layout().bucket_mask {
            self.bucket(home + distance).overflow.fetch_sub(1, SeqCst);
        }
    }

    /// Empties the entry's slot, unless another writer changed it. The entry is still counted.
    #[inline]
    pub fn unlink(self, found: Found) -> bool {
        let unlinked = self.slot(found).compare_exchange(found.word, 0, SeqCst, SeqCst).is_ok();
        if unlinked {
            self.forget_overflow(self.meta(found.index).link.load(Relaxed), found.bucket);
        }
        unlinked
    }

    #[inline(always)]
    pub fn retire(self, index: u32) {
        let partition = self.partition_of(index);
        partition.release(index);
        partition.pool().retire(index);
    }

    /// Removes the entry, unless another writer changed its slot.
    #[inline]
    pub fn remove(self, found: Found) -> bool {
        let removed = self.unlink(found);
        if removed {
            self.partition_of(found.index).give_place_back();
            self.retire(found.index);
        }
        removed
    }

    pub fn delete(self, key: &[u8]) -> Result<()> {
        let probe = self.probe(key);
        while !self.remove(self.find(key, probe).ok_or(Errno::NOENT)?) {}
        Ok(())
    }

    /// The first live slot at or after `position`, which counts eight to a bucket, and its entry.
    /// `skip_holes` moves a page's offset on to the next that may hold anything.
    pub fn next_live(self, mut position: u64, skip_holes: impl Fn(u64) -> Option<u64>) -> Option<(u64, u32)> {
        let layout = self.0.layout();
        loop {
            if (4 * position).is_multiple_of(DATA) {
                position = (skip_holes(DATA + 4 * position)? - DATA) / 4;
            }
            if position / 8 > u64::from(layout.bucket_mask) {
                return None;
            }
            let word = self.slot_at(position).map_or(0, |slot| slot.load(SeqCst));
            if word > layout.index_mask {
                return Some((position, word & layout.index_mask));
            }
            position += 1;
        }
    }

    pub fn prefetch_entry_at(self, position: u64) {
        let layout = self.0.layout();
        let index = self.slot_at(position).map_or(0, |slot| slot.load(Relaxed)) & layout.index_mask;
        crate::prefetch(self.entry(index.min(layout.capacity - 1)));
    }

    pub fn slot_at(self, position: u64) -> Option<&'a AtomicU32> {
        self.bucket((position / 8) as u32).slots.get(position as usize % 8)
    }
}

pub(crate) fn check_existence(exists: bool, update_flags: u64) -> Result<()> {
    match update_flags & !flags::LOCK {
        flags::NOEXIST if exists => Err(Errno::EXIST),
        flags::EXIST if !exists => Err(Errno::NOENT),
        _ => Ok(()),
    }
}
