//! The shadow of a hash map or trie.
//!
//! Each position in uxdp's table has a hint to the record that was last seen there. So a pass reads both in order, and
//! looks a key up only where they differ.

use std::hash::BuildHasher;
use std::io;
use std::ops::Range;

use hashbrown::HashTable;
use uxdp_core::Plain;
use uxdp_core::kernel::Batches;
use uxdp_maps::{Errno, MapDef, MapStore, Storage, flags, possible_cpus};

use super::words::Writer;
use super::{Outward, Shadow, Sides, next_range};

const NO_RECORD: u32 = u32::MAX;
/// The positions that one step compares.
const STEP: u32 = 2048;
/// The kernel's LRU evicts before it is full: each CPU takes up to this many free entries at once.
const LRU_BATCH: usize = 128;

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Free,
    /// The present pass over the kernel's copy has yet to find it.
    Unseen,
    Seen,
}

/// Keys and their values, numbered.
struct Records {
    key_len: usize,
    len: usize,
    bytes: Vec<u8>,
    marks: Vec<Mark>,
    free: Vec<u32>,
    by_key: HashTable<u32>,
    hasher: foldhash::fast::RandomState,
}

impl Records {
    #[inline]
    fn get(&self, record: u32) -> Option<(&[u8], &[u8])> {
        self.marks.get(record as usize).filter(|mark| **mark != Mark::Free)?;
        Some(self.bytes[record as usize * self.len..][..self.len].split_at(self.key_len))
    }

    fn find(&self, key: &[u8]) -> Option<u32> {
        self.by_key
            .find(self.hasher.hash_one(key), |record| {
                self.bytes[*record as usize * self.len..].starts_with(key)
            })
            .copied()
    }

    fn value(&self, key: &[u8]) -> Option<&[u8]> {
        Some(self.get(self.find(key)?)?.1)
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> u32 {
        let known = self.find(key);
        let record = known.or_else(|| self.free.pop()).unwrap_or_else(|| {
            self.marks.push(Mark::Free);
            self.bytes.resize(self.marks.len() * self.len, 0);
            self.marks.len() as u32 - 1
        });
        let (own_key, own_value) =
            self.bytes[record as usize * self.len..][..self.len].split_at_mut(self.key_len);
        own_key.copy_from_slice(key);
        own_value.copy_from_slice(value);
        if known.is_none() {
            self.marks[record as usize] = Mark::Seen;
            let hash = |record: &u32| {
                self.hasher.hash_one(&self.bytes[*record as usize * self.len..][..self.key_len])
            };
            self.by_key.insert_unique(hash(&record), record, hash);
        }
        record
    }

    fn remove(&mut self, key: &[u8]) {
        let Some(record) = self.find(key) else { return };
        if let Ok(entry) = self.by_key.find_entry(self.hasher.hash_one(key), |own| *own == record) {
            entry.remove();
        }
        self.marks[record as usize] = Mark::Free;
        self.free.push(record);
    }
}

pub struct TableShadow {
    def: MapDef,
    records: Records,
    /// By position.
    hints: Vec<u32>,
    /// The records whose hints were overwritten, so that no position leads to them.
    displaced: Vec<u32>,
    /// What is left of the pass over uxdp's copy, from the end.
    outward: Vec<Range<u32>>,
    is_going_out: bool,
    /// The pass over the kernel's copy, while there is one.
    inward: Option<Batches>,
    /// The entries of that pass that found no room, which its deletions may yet make.
    waiting: Vec<[Vec<u8>; 2]>,
    /// Whether the kernel's LRU may have evicted: during this pass over it, and during the last.
    may_have_evicted: [bool; 2],
    has_warned: bool,
    /// The first entry that one side has not taken, since the last step.
    failure: Option<io::Error>,
}

impl TableShadow {
    pub fn new(def: &MapDef) -> Self {
        let (key_len, (bytes, marks, free, by_key, hasher)) = (def.key_size as usize, Default::default());
        Self {
            def: *def,
            records: Records { key_len, len: key_len + def.value_len(), bytes, marks, free, by_key, hasher },
            hints: Vec::new(),
            displaced: Vec::new(),
            outward: Vec::new(),
            is_going_out: false,
            inward: None,
            waiting: Vec::new(),
            may_have_evicted: [false; 2],
            has_warned: false,
            failure: None,
        }
    }

    fn hint(&mut self, position: u32, record: u32) {
        self.hints.resize(self.hints.len().max(position as usize + 1), NO_RECORD);
        let old = std::mem::replace(&mut self.hints[position as usize], record);
        self.displaced.extend((old != record && self.records.get(old).is_some()).then_some(old));
    }

    fn set(&mut self, key: &[u8], value: &[u8], position: u32) -> u32 {
        let record = self.records.set(key, value);
        self.hint(position, record);
        record
    }

    /// Notes that the kernel's copy has had to find room for an entry.
    fn note_insertion(&mut self) {
        let reserve = 2 * LRU_BATCH * possible_cpus() as usize;
        self.may_have_evicted[0] |=
            self.def.kind.is_lru() && self.records.by_key.len() + reserve >= self.def.max_entries as usize;
    }

    fn fail(&mut self, side: &str, errno: Errno) {
        self.failure
            .get_or_insert_with(|| io::Error::other(format!("{side} copy refuses an entry: {errno}")));
    }

    /// Deletes a key from the kernel's copy, unless someone has given it another value there.
    fn delete_theirs(&mut self, sides: &Sides, key: &[u8], known: &[u8]) {
        let (theirs, mut value) = (&sides.theirs, vec![0; known.len()]);
        let outcome = match self.def.kind.storage() {
            Storage::Trie => theirs
                .lookup(key, &mut value, 0)
                .and_then(|()| if value == known { theirs.delete(key) } else { Ok(()) }),
            _ => theirs.take(key, &mut value, self.def.lock_flag()).and_then(|()| {
                match sides.words.differ(known, &value) {
                    true => theirs.update(key, &value, flags::NOEXIST),
                    false => Ok(()),
                }
            }),
        };
        match outcome {
            Ok(()) | Err(Errno::NOENT | Errno::EXIST) => {}
            Err(errno) => self.fail("the kernel's", errno),
        }
        self.records.remove(key);
    }

    /// Deals with whatever uxdp's copy has for one key.
    fn settle(&mut self, sides: &Sides, writer: &mut Writer, key: &[u8], what: Outward) -> io::Result<()> {
        let (mut own, known) = (vec![0; self.def.value_len()], self.records.value(key).map(<[u8]>::to_vec));
        match (sides.own.read_exact(key, &mut own), known) {
            (None, None) => {}
            (Some(position), Some(known)) if known == own => _ = self.set(key, &own, position),
            (_, known) if what == Outward::Revert => {
                // If that fails, the next pass over the kernel's copy finds the key new, and tries again.
                let position = sides
                    .own
                    .restore(key, known.as_deref())
                    .ok()
                    .and_then(|()| sides.own.read_exact(key, &mut own));
                self.agree(key, position.map(|position| (&own[..], position)));
            }
            (Some(position), Some(known)) => {
                writer.push(&sides.theirs, &sides.words, key, [&known, &own])?;
                self.set(key, &own, position);
            }
            (Some(position), None) => match sides.theirs.update(key, &own, flags::NOEXIST) {
                // What someone else has put there first is read in later.
                Ok(()) | Err(Errno::EXIST) => self.agree(key, Some((&own, position))),
                // A later step of this pass may make room.
                Err(Errno::TOOBIG | Errno::NOSPC) => {}
                Err(errno) => self.fail("the kernel's", errno),
            },
            (None, Some(known)) => {
                writer.flush(&sides.theirs)?;
                self.delete_theirs(sides, key, &known);
            }
        }
        Ok(())
    }

    fn settle_displaced(&mut self, sides: &Sides, writer: &mut Writer, what: Outward) -> io::Result<()> {
        for record in self.displaced.split_off(self.displaced.len().saturating_sub(STEP as usize)) {
            if let Some(key) = self.records.get(record).map(|(key, _)| key.to_vec()) {
                self.settle(sides, writer, &key, what)?;
            }
        }
        Ok(())
    }

    /// Reads in an entry of the kernel's copy.
    fn absorb(&mut self, sides: &Sides, key: &[u8], value: &[u8]) -> Result<(), Errno> {
        let record = self.records.find(key);
        record.into_iter().for_each(|record| self.records.marks[record as usize] = Mark::Seen);
        let known = record.and_then(|record| self.records.get(record)).map(|(_, known)| known);
        if known.is_some_and(|known| !sides.words.differ(known, value)) {
            return Ok(());
        }
        let mut own = value.to_vec();
        if let Some(known) = known.filter(|_| sides.own.read_exact(key, &mut own).is_some()) {
            sides.words.merge(&mut own, known, value);
        }
        sides.own.restore(key, Some(&own))?;
        let position = sides.own.read_exact(key, &mut own);
        self.agree(key, position.map(|position| (value, position)));
        Ok(())
    }

    /// Deals with a key that the kernel's copy has lost.
    fn lose(&mut self, sides: &Sides, key: &[u8], is_theirs: bool) {
        if is_theirs || self.may_have_evicted == [false; 2] {
            // A program may have deleted it too.
            _ = sides.own.restore(key, None);
        } else if !std::mem::replace(&mut self.has_warned, true) {
            log::warn!(
                "the kernel's copy of map `{}` is so full that it evicts, and a deletion from outside looks the same; \
                 while that lasts, delete its keys under `uxdp exec` or with `uxdp map delete`",
                Plain(&sides.name)
            );
        }
        // Without a record, an entry that uxdp keeps is written back as a new one.
        self.records.remove(key);
    }
}

impl Shadow for TableShadow {
    fn step_out(&mut self, sides: &Sides, writer: &mut Writer, what: Outward) -> io::Result<bool> {
        if !std::mem::replace(&mut self.is_going_out, true) {
            self.outward.extend(sides.own.touched().into_iter().rev());
        }
        for position in next_range(&mut self.outward, STEP).unwrap_or_default() {
            let hinted = self.hints.get(position as usize).and_then(|record| self.records.get(*record));
            if sides.own.entry_equals(position, hinted) {
                continue;
            }
            // The old key comes first, so that the kernel's copy has room for the new.
            let (old, new) = (hinted.map(|(key, _)| key.to_vec()), sides.own.key_at(position));
            self.hints.get_mut(position as usize).into_iter().for_each(|hint| *hint = NO_RECORD);
            for key in old.iter().filter(|old| Some(*old) != new.as_ref()).chain(&new) {
                self.settle(sides, writer, key, what)?;
            }
        }
        if self.outward.is_empty() {
            self.settle_displaced(sides, writer, what)?;
        }
        writer.flush(&sides.theirs)?;
        self.is_going_out = !self.outward.is_empty() || !self.displaced.is_empty();
        self.failure.take_if(|_| !self.is_going_out).map_or(Ok(self.is_going_out), Err)
    }

    fn step_in(&mut self, sides: &Sides, is_theirs: bool) -> io::Result<bool> {
        let mut batches = self.inward.take().unwrap_or_else(|| {
            self.records
                .marks
                .iter_mut()
                .filter(|mark| **mark == Mark::Seen)
                .for_each(|mark| *mark = Mark::Unseen);
            self.may_have_evicted = [false, self.may_have_evicted[0]];
            self.waiting.clear();
            Batches::default()
        });
        let mut normal = vec![0; self.records.key_len];
        let goes_on = batches.next(&sides.theirs, &mut |key, value| {
            normal.copy_from_slice(key);
            self.def.normalise_key(&mut normal);
            if self.absorb(sides, &normal, value).is_err() {
                self.waiting.push([normal.clone(), value.into()]);
            }
        })?;
        if goes_on {
            self.inward = Some(batches);
            return Ok(true);
        }
        for record in 0..self.records.marks.len() {
            if self.records.marks[record] == Mark::Unseen {
                normal.copy_from_slice(
                    &self.records.bytes[record * self.records.len..][..self.records.key_len],
                );
                self.lose(sides, &normal, is_theirs);
            }
        }
        for [key, value] in std::mem::take(&mut self.waiting) {
            self.absorb(sides, &key, &value).unwrap_or_else(|errno| self.fail("uxdp's", errno));
        }
        self.failure.take().map_or(Ok(false), Err)
    }

    fn rewind(&mut self) {
        (self.inward, self.is_going_out) = (None, false);
        self.outward.clear();
    }

    fn read_in(&mut self, sides: &Sides, key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        match value {
            Some(value) => self.absorb(sides, key, value).unwrap_or_else(|errno| self.fail("uxdp's", errno)),
            None if self.records.find(key).is_some() => self.lose(sides, key, false),
            None => {}
        }
        self.failure.take().map_or(Ok(()), Err)
    }

    fn agree(&mut self, key: &[u8], entry: Option<(&[u8], u32)>) {
        let Some((value, position)) = entry else { return self.records.remove(key) };
        let record = self.set(key, value, position);
        self.records.marks[record as usize] = Mark::Seen;
        self.note_insertion();
    }
}
