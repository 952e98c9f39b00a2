//! Going through a map's entries, for the control plane.

use std::sync::atomic::Ordering::SeqCst;

use crate::layout::DATA;
use crate::raw::table::Table;
use crate::raw::trie::Trie;
use crate::raw::value::copy_words;
use crate::raw::{array, queue};
use crate::{ENOTSUPP, Errno, Map, MapKind, Result, Storage};

/// How many slots ahead of a scan their entries are fetched.
const SCAN_AHEAD: u64 = 48;

impl Map {
    /// `BPF_MAP_GET_NEXT_KEY`. After a key that is not in the map comes the first.
    pub fn next_key(&self, key: Option<&[u8]>, next: &mut [u8]) -> Result<()> {
        self.check_read(next, self.value_len(), 0)?;
        key.map_or(Ok(()), |key| self.check_key(key))?;
        let table = Table(self.raw());
        let found = match self.def().kind.storage() {
            Storage::Array => {
                let last = self.def().max_entries - 1;
                let index = key.map(array::index).filter(|index| *index <= last).map_or(0, |index| index + 1);
                next.copy_from_slice(&index.to_ne_bytes());
                return if index <= last { Ok(()) } else { Err(Errno::NOENT) };
            }
            Storage::Table => key.and_then(|key| table.find(key, table.probe(key))),
            Storage::Trie => key.and_then(|key| Trie(self.raw()).position(key)),
            Storage::Queue => return Err(Errno::INVAL),
            Storage::Bloom => return Err(Errno::OPNOTSUPP),
            Storage::Ring => return Err(ENOTSUPP),
        };
        let from = found.map_or(0, |found| u64::from(found.bucket) * 8 + found.lane as u64 + 1);
        self.read_from(from, next, None, 0).map(drop).ok_or(Errno::NOENT)
    }

    /// Copies out the first entry of a table from `position` on, and returns where it was.
    fn read_from(
        &self,
        mut position: u64,
        key: &mut [u8],
        mut value: Option<&mut [u8]>,
        lookup_flags: u64,
    ) -> Option<u64> {
        let table = Table(self.raw());
        loop {
            position = table.next_live(position, |offset| self.region().next_data(offset))?.0;
            let slot = table.slot_at(position)?;
            let word = slot.load(SeqCst);
            let copy = |index| {
                // SAFETY: the entry and the slice both have a whole key, and a trie's entry has
                // the key's bytes a second time.
                unsafe {
                    copy_words(table.key(index), key.as_mut_ptr(), key.len());
                    if self.def().kind == MapKind::LpmTrie {
                        copy_words(Trie(self.raw()).given_bytes(index), key[4..].as_mut_ptr(), key.len() - 4);
                    }
                }
                value.as_deref_mut().map(|value| self.read(table.value(index), value, lookup_flags))
            };
            if word > self.raw().layout().index_mask && table.read_slot(slot, word, copy).is_some() {
                return Some(position);
            }
        }
    }

    /// Calls `visit` with up to `limit` entries of a hash map or trie, from a position on. Returns
    /// the position to go on from, unless there are no more. A walk starts at zero.
    pub fn scan(
        &self,
        mut from: u64,
        mut limit: usize,
        lookup_flags: u64,
        mut visit: impl FnMut(&[u8], &[u8]),
    ) -> Option<u64> {
        matches!(self.def().kind.storage(), Storage::Table | Storage::Trie).then_some(())?;
        let (mut key, mut value) = (vec![0; self.def().key_size as usize], vec![0; self.value_len()]);
        let (table, mut fetched) = (Table(self.raw()), from);
        loop {
            let position = self.read_from(from, &mut key, Some(&mut value), lookup_flags)?;
            let Some(left) = limit.checked_sub(1) else { return Some(position) };
            // Only within this page of buckets, for the next may be a hole.
            let horizon = (position + SCAN_AHEAD).min((position + 1).next_multiple_of(DATA / 4));
            (fetched.max(position)..horizon).for_each(|ahead| table.prefetch_entry_at(ahead));
            visit(&key, &value);
            (from, limit, fetched) = (position + 1, left, horizon);
        }
    }

    /// Calls `visit` with each key and value, whatever the handle's access flags. It leaves out
    /// empty slots and array elements that are all zero. A queue's elements come oldest first.
    pub fn for_each(&self, mut visit: impl FnMut(&[u8], &[u8])) {
        match self.def().kind.storage() {
            Storage::Array => {
                let mut value = vec![0; self.value_len()];
                for index in self.touched_indices() {
                    let present =
                        array::value(self.raw(), index).is_some_and(|found| self.read(found, &mut value, 0));
                    if present && (self.def().kind.is_fd_map() || value.iter().any(|byte| *byte != 0)) {
                        visit(&index.to_ne_bytes(), &value);
                    }
                }
            }
            Storage::Table | Storage::Trie => _ = self.scan(0, usize::MAX, 0, visit),
            Storage::Queue => {
                queue::elements(self.raw()).iter().flatten().for_each(|value| visit(&[], value))
            }
            Storage::Ring | Storage::Bloom => {}
        }
    }

    /// The indices of an array that lie in touched memory on any CPU, in order.
    pub(crate) fn touched_indices(&self) -> impl Iterator<Item = u32> {
        self.touched().into_iter().flatten()
    }
}
