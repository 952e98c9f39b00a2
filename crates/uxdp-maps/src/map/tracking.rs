//! A map in the order of its memory, for a caller that keeps a copy and must find what has changed.
//!
//! Programs leave no trace of their writes, so that caller compares everything. In this order it costs a few nanoseconds an entry.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use crate::layout::FREE;
use crate::lock::Caller;
use crate::raw::array;
use crate::raw::table::Table;
use crate::raw::trie;
use crate::raw::value::{copy_words, equal_words};
use crate::{Map, MapDef, Result, Storage, flags};

impl MapDef {
    /// `BPF_F_LOCK` if the values have a spin lock, so that one is read or written whole.
    pub fn lock_flag(&self) -> u64 {
        if self.lock_offset == Self::ABSENT { 0 } else { flags::LOCK }
    }

    /// Clears the bits beyond a trie key's prefix, so that one entry has one key. Other keys stay as they are.
    pub fn normalise_key(&self, key: &mut [u8]) {
        if self.kind.storage() == Storage::Trie {
            trie::mask(key);
        }
    }
}

impl Map {
    /// The positions that lie in touched memory, in order: an array's indices, or a table's entries. All others are zero or free.
    pub fn touched(&self) -> Vec<Range<u32>> {
        let layout = self.raw().layout();
        let (starts, count): (Vec<_>, _) = match self.def().kind.storage() {
            Storage::Array => {
                let areas =
                    (0..u64::from(layout.cpus)).map(|cpu| layout.cpu_areas + cpu * layout.cpu_area_size);
                (areas.collect(), self.def().max_entries)
            }
            _ => (vec![layout.entries], layout.capacity),
        };
        let mut spans = Vec::new();
        for start in starts {
            let extents = self.region().extents(start..start + u64::from(count) * layout.stride);
            spans.extend(extents.map(|bytes| {
                (
                    ((bytes.start - start) / layout.stride) as u32,
                    (bytes.end - start).div_ceil(layout.stride) as u32,
                )
            }));
        }
        spans.sort_unstable();
        let mut merged = Vec::<Range<u32>>::new();
        for (start, end) in spans {
            match merged.last_mut() {
                Some(last) if start <= last.end => last.end = last.end.max(end),
                _ => merged.push(start..end),
            }
        }
        merged
    }

    /// Copies out an array's elements from `first` on, as many as fill `values`.
    pub fn read_elements(&self, first: u32, values: &mut [u8]) {
        let (raw, len) = (self.raw(), self.value_len());
        let is_packed =
            raw.layout().cpus == 1 && raw.layout().stride == len as u64 && !self.def().has_special_fields();
        assert!(first as usize + values.len() / len <= self.def().max_entries as usize);
        match array::value(raw, first).filter(|_| is_packed) {
            // SAFETY: the elements lie one after another, and the assertion keeps them inside the array.
            Some(value) => unsafe { copy_words(value.on(0), values.as_mut_ptr(), values.len() / len * len) },
            None => (first..).zip(values.chunks_exact_mut(len)).for_each(|(index, into)| {
                array::value(raw, index)
                    .into_iter()
                    .for_each(|value| value.read(into, self.def().lock_flag()));
            }),
        }
    }

    /// Whether the table's entry at `position` has this key and value or, without any, is free.
    #[inline]
    pub fn entry_equals(&self, position: u32, expected: Option<(&[u8], &[u8])>) -> bool {
        let table = Table(self.raw());
        match (table.meta(position).standing.load(Relaxed) != FREE, expected) {
            (true, Some((key, value))) => {
                let key = &key[..self.def().key_size as usize];
                // SAFETY: an entry has a whole key.
                (unsafe { equal_words(table.key(position), key) }) && table.value(position).equals(value)
            }
            (is_live, expected) => !is_live && expected.is_none(),
        }
    }

    /// The [normalised](MapDef::normalise_key) key of the entry at `position`, unless that is free. A writer may have left it half changed.
    pub fn key_at(&self, position: u32) -> Option<Vec<u8>> {
        let (table, mut key) = (Table(self.raw()), vec![0; self.def().key_size as usize]);
        (table.meta(position).standing.load(Relaxed) != FREE).then_some(())?;
        // SAFETY: the entry and the vector both have a whole key.
        unsafe { copy_words(table.key(position), key.as_mut_ptr(), key.len()) };
        Some(key)
    }

    /// Copies out the value of exactly this normalised key, and returns its position.
    pub fn read_exact(&self, key: &[u8], value: &mut [u8]) -> Option<u32> {
        let (table, lock) = (Table(self.raw()), self.def().lock_flag());
        if self.def().kind.storage() == Storage::Array {
            return array::value(self.raw(), array::index(key))
                .map(|found| found.read(value, lock))
                .map(|()| array::index(key));
        }
        table.read(key, |index| table.value(index).read(value, lock)).map(|(found, ())| found.index)
    }

    /// Sets a key's value or deletes the key, also in a map that is frozen.
    pub fn restore(&self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.check_key(key)?;
        let (raw, _write) = (self.raw(), self.begin_write());
        match value {
            Some(value) => {
                assert!(value.len() == self.value_len() && !self.def().kind.is_fd_map());
                raw.store(key, value, self.def().lock_flag(), Caller::ControlPlane, self.collector())
            }
            None => raw.remove(key, Caller::ControlPlane, self.collector()),
        }
    }
}
