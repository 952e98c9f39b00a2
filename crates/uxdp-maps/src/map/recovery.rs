//! Checks a map that others have had, and puts its books in order.
//!
//! The live slots of a table are always right. A writer that dies can only leave the count, the
//! free lists and the overflow marks too cautious, and all of those follow from the slots.

use std::collections::HashMap;
use std::sync::atomic::Ordering::*;

use crate::layout::{Bucket, DATA, Fill};
use crate::raw::table::Table;
use crate::raw::trie::Trie;
use crate::raw::{array, queue};
use crate::region::Region;
use crate::{Map, RawMap, Storage, flags};

/// The numbers of the buckets that lie in touched memory.
fn buckets(map: RawMap<'_>, region: &Region) -> impl Iterator<Item = u32> {
    let size = size_of::<Bucket>() as u64;
    let extents = region.extents(DATA..DATA + (u64::from(map.layout().bucket_mask) + 1) * size);
    extents
        .flat_map(move |bytes| ((bytes.start - DATA) / size) as u32..(bytes.end - DATA).div_ceil(size) as u32)
}

/// Each live entry's bucket and index.
fn entries(map: RawMap<'_>, region: &Region) -> Vec<(u32, u32)> {
    let mask = map.layout().index_mask;
    let live = |number| {
        let words = Table(map).bucket(number).slots.iter().map(|slot| slot.load(Relaxed));
        words.filter(move |word| *word > mask).map(move |word| (number, word & mask))
    };
    buckets(map, region).flat_map(live).collect()
}

fn key(map: RawMap<'_>, index: u32) -> &[u8] {
    // SAFETY: an entry has a whole key, and this module runs only while nobody writes the map.
    unsafe { std::slice::from_raw_parts(Table(map).key(index), map.def().key_size as usize) }
}

/// Whether compiled code can rely on the map once it is [repaired](Map::repair). It changes nothing.
pub(crate) fn is_sound(map: RawMap<'_>, region: &Region) -> bool {
    match map.def().kind.storage() {
        Storage::Array | Storage::Bloom => true,
        Storage::Queue => queue::is_sound(map),
        Storage::Ring => false,
        storage @ (Storage::Table | Storage::Trie) => {
            let (table, entries, capacity) = (Table(map), entries(map, region), map.layout().capacity);
            let mut indices: Vec<_> = entries.iter().map(|(_, index)| *index).collect();
            indices.sort_unstable();
            let is_found = |&(bucket, index): &(u32, u32)| {
                let key = key(map, index);
                table
                    .find(key, table.probe(key))
                    .is_some_and(|found| (found.bucket, found.index) == (bucket, index))
                    && (storage == Storage::Table || Trie(map).is_masked(key))
            };
            // An LRU that was split differently before can hold a few more for a while.
            let is_split = map.def().flags & flags::NO_COMMON_LRU != 0;
            (is_split || entries.len() <= map.def().max_entries as usize)
                && [&[0][..], &indices, &[capacity]].concat().is_sorted_by(|before, after| before < after)
                && entries.iter().all(is_found)
        }
    }
}

impl Map {
    /// Whether another process is, or died, in the middle of a change.
    pub fn has_unfinished_writes(&self) -> bool {
        self.raw().state().remote_writes.load(SeqCst) != 0
    }

    /// Gives a hash map or trie back the room that dead writers had taken. It takes time in
    /// proportion to the map's size.
    ///
    /// # Safety
    /// No program or other thread or process may use the map meanwhile.
    pub unsafe fn repair(&self) -> crate::Result<()> {
        let (map, table) = (self.raw(), Table(self.raw()));
        map.state().remote_writes.store(0, SeqCst);
        match self.def().kind.storage() {
            Storage::Trie => Trie(map).settle(self.collector())?,
            Storage::Table => {}
            _ => return Ok(()),
        }
        let (entries, layout) = (entries(map, self.region()), map.layout());
        let last = entries.iter().map(|(_, index)| *index).max().unwrap_or(0);
        let (mut in_use, mut overflows) = (vec![false; last as usize + 1], HashMap::new());
        for (bucket, index) in &entries {
            let home = table.probe(key(map, *index)).home;
            table.meta(*index).link.store(home, Relaxed);
            in_use[*index as usize] = true;
            for distance in 0..bucket.wrapping_sub(home) & layout.bucket_mask {
                *overflows.entry((home + distance) & layout.bucket_mask).or_insert(0) += 1;
            }
        }
        for number in buckets(map, self.region()) {
            let bucket = table.bucket(number);
            let slots = bucket.snapshot();
            let claims = slots.lanes(!layout.index_mask, 0).without(slots.holding(0));
            claims.for_each(|claim| bucket.slots[claim].store(0, Relaxed));
            if bucket.overflow.load(Relaxed) != 0 {
                bucket.overflow.store(overflows.get(&number).copied().unwrap_or(0), Relaxed);
            }
        }
        table.partitions().for_each(|partition| partition.rebuild(&in_use));
        Ok(())
    }

    /// Makes a [sound](is_sound) map that a dead process left fit for this one.
    ///
    /// # Safety
    /// As for [`Self::repair`].
    pub(crate) unsafe fn revive(&self) -> crate::Result<()> {
        let (map, storage) = (self.raw(), self.def().kind.storage());
        map.state().lock.store(0, SeqCst);
        map.header().partitions.store(Table(map).partitions_wanted(), SeqCst);
        // SAFETY: the caller vouches that nothing else uses the map.
        unsafe { self.repair() }?;
        if matches!(storage, Storage::Table | Storage::Trie) {
            let entries = entries(map, self.region());
            entries.iter().for_each(|(_, index)| Table(map).value(*index).clear_special_fields());
            map.header().fill.store(Fill::Empty as u32, SeqCst);
            Table(map).note_fill();
            if storage == Storage::Trie {
                Trie(map).rebuild(entries.iter().map(|(_, index)| key(map, *index)), self.collector())?;
            }
        } else if self.def().has_special_fields() {
            self.touched_indices()
                .filter_map(|index| array::value(map, index))
                .for_each(|value| value.clear_special_fields());
        }
        Ok(())
    }
}
