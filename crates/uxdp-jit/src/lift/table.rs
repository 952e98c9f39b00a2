//! The fast path of a hash lookup: one bucket, compared as a vector, and its first candidate.
//!
//! It mirrors `uxdp_maps`' table, and leaves to it a second candidate or an overflowed bucket.

use std::mem::offset_of;

use inkwell::IntPredicate::*;
use uxdp_maps::layout::{Bucket, DATA, ENTRY_KEY, EntryMeta, Fill, Header, LANES, REFERENCED};

use super::Lifter;
use super::lookup::{KnownMap, geometry};
use crate::analysis::State;
use crate::ir::{Built, Int, Load, Odds, Ptr};
use crate::plan::Site;

/// Where a key's search starts.
pub struct Probe<'c> {
    pub bucket: Ptr<'c>,
    /// 32 bits.
    pub tag: Int<'c>,
}

impl<'c> Lifter<'_, 'c> {
    pub(super) fn key_words(&self, map: &KnownMap<'c>, state: &State) -> Vec<Int<'c>> {
        let size = map.def.key_size;
        (0..size)
            .step_by(8)
            .map(|offset| self.ir.resize(self.key_bytes(state, offset, (size - offset).min(8)), 64))
            .collect()
    }

    pub(super) fn probe(&self, map: &KnownMap<'c>, key: &[Int<'c>]) -> Probe<'c> {
        let ir = self.ir;
        let seed = |start: usize, index: usize| self.header(map.base, start + 8 * index, 8);
        let mixed = |index: usize| {
            ir.xor(
                seed(offset_of!(Header, seeds.words), index),
                key.get(index).copied().unwrap_or(ir.word(0)),
            )
        };
        let finish = |index| seed(offset_of!(Header, seeds.finish), index);
        let sum = (0..key.len())
            .step_by(2)
            .fold(finish(0), |sum, index| ir.xor(sum, self.fold(mixed(index), mixed(index + 1))));
        let hash = self.fold(sum, finish(1));
        let (home, index_mask) =
            (ir.and(ir.shr(hash, 32), geometry!(self, map, bucket_mask)), self.index_mask(map));
        Probe {
            bucket: ir.inside(map.base, ir.add(ir.mul(home, size_of::<Bucket>() as u64), DATA)),
            tag: ir.or(ir.and(ir.resize(hash, 32), ir.not(index_mask)), ir.add(index_mask, 1)),
        }
    }

    pub(super) fn index_mask(&self, map: &KnownMap<'c>) -> Int<'c> {
        self.ir.resize(geometry!(self, map, index_mask), 32)
    }

    /// One bit for each slot with the probe's tag. The overflow count never looks like one.
    fn matching_lanes(&self, map: &KnownMap<'c>, probe: &Probe<'c>) -> Int<'c> {
        let (ir, builder) = (self.ir, &self.ir.builder);
        let vector = ir.int_type(32).vec_type(LANES as u32 + 1);
        let splat = |value: Int<'c>| {
            let first = builder.build_insert_element(vector.get_poison(), value, ir.word(0), "").built();
            builder.build_shuffle_vector(first, vector.get_poison(), vector.const_zero(), "").built()
        };
        let slots =
            ir.load_as(vector, probe.bucket, self.racy(), self.shared.aliases.index()).into_vector_value();
        let tags = builder.build_and(slots, splat(ir.not(self.index_mask(map))), "").built();
        let equal = builder.build_int_compare(EQ, tags, splat(probe.tag), "").built();
        ir.resize(
            builder.build_bit_cast(equal, ir.int_type(LANES as u32 + 1), "").built().into_int_value(),
            64,
        )
    }

    /// The slot of the lowest of `lanes`, less the tag: an index, unless the slot has just changed.
    fn candidate(&self, probe: &Probe<'c>, lanes: Int<'c>) -> Int<'c> {
        let ir = self.ir;
        let slot = ir.inside(probe.bucket, ir.mul(ir.count_zeros("cttz", lanes), 4));
        ir.xor(ir.load(32, slot, self.racy(), self.shared.aliases.index()), probe.tag)
    }

    pub(super) fn entry_offset(&self, map: &KnownMap<'c>, index: Int<'c>) -> Int<'c> {
        self.ir.add(geometry!(self, map, entries), self.ir.mul(self.ir.resize(index, 64), map.layout.stride))
    }

    fn overflow_count(&self, bucket: Ptr<'c>) -> Int<'c> {
        let count = self.ir.field(bucket, offset_of!(Bucket, overflow));
        self.ir.load(32, count, self.racy(), self.shared.aliases.index())
    }

    /// The first slot with the probe's tag, or else the bucket's overflow count, and whether it is that count.
    fn first_match(&self, map: &KnownMap<'c>, probe: &Probe<'c>) -> (Ptr<'c>, Int<'c>) {
        let (ir, lanes) = (self.ir, self.matching_lanes(map, probe));
        let lane = ir.count_zeros("cttz", ir.or(lanes, 1 << LANES));
        (ir.inside(probe.bucket, ir.mul(lane, 4)), ir.is_zero(lanes))
    }

    /// The word of the first slot with the probe's tag, or else an overflow count. Its number goes in `hint`.
    pub(super) fn likely_slot(
        &self,
        map: &KnownMap<'c>,
        probe: &Probe<'c>,
        hint: Option<Ptr<'c>>,
    ) -> Int<'c> {
        let (ir, buckets) = (self.ir, self.ir.inside(map.base, DATA));
        let distance = |pointer| ir.sub(ir.int(pointer), ir.int(buckets));
        let slot = ir.ptr(ir.merge(|merge| {
            let (slot, is_absent) = self.first_match(map, probe);
            // In a full table a few keys in a hundred are in the next bucket, and each would stall the last stage.
            let overflow =
                ir.select(is_absent, self.overflow_count(probe.bucket), ir.int_type(32).const_zero());
            merge.give_if(ir.is_zero(overflow), slot, Odds::Usual);
            let size = size_of::<Bucket>() as u64;
            let last = ir.mul(geometry!(self, map, bucket_mask), size);
            let bucket = ir.inside(buckets, ir.and(ir.add(distance(probe.bucket), size), last));
            self.first_match(map, &Probe { bucket, ..*probe }).0
        }));
        if let Some(hint) = hint {
            let number = ir.shr(distance(slot), 2);
            ir.store(hint, ir.resize(number, 32), self.shared.aliases.hints());
        }
        ir.load(32, slot, self.racy(), self.shared.aliases.index())
    }

    /// The word of the slot that a hint names. Any hint names some slot of the map, and all ones an overflow count.
    pub(super) fn hinted_slot(&self, map: &KnownMap<'c>, hint: Ptr<'c>) -> Int<'c> {
        let ir = self.ir;
        let last = ir.add(ir.mul(geometry!(self, map, bucket_mask), LANES as u64 + 1), LANES as u64);
        let number =
            ir.and(ir.resize(ir.load(32, hint, Load::Private, self.shared.aliases.hints()), 64), last);
        ir.load(
            32,
            ir.inside(map.base, ir.add(ir.mul(number, 4), DATA)),
            self.racy(),
            self.shared.aliases.index(),
        )
    }

    fn table_value(&self, map: &KnownMap<'c>, index: Int<'c>) -> Ptr<'c> {
        let ir = self.ir;
        match map.def.kind.is_per_cpu() {
            true => ir.inside(map.base, self.cpu_value_offset(map, ir.resize(index, 64))),
            false => self.through_slot(
                map,
                ir.inside(map.base, ir.add(self.entry_offset(map, index), map.layout.value)),
            ),
        }
    }

    /// The value of the entry that a slot's word names, whatever its key, or null.
    pub(super) fn value_in_slot(&self, map: &KnownMap<'c>, word: Int<'c>) -> Ptr<'c> {
        let (ir, mask) = (self.ir, self.index_mask(map));
        ir.ptr(ir.merge(|merge| {
            merge.give_if(ir.compare(word, ULE, mask), ir.null(), self.hit_odds().inverse());
            self.table_value(map, ir.and(word, mask))
        }))
    }

    pub(super) fn prefetch_table_entry(&self, map: &KnownMap<'c>, index: Int<'c>) {
        if map.def.kind.is_per_cpu() {
            self.ir.prefetch(self.ir.offset(map.base, self.cpu_value_offset(map, self.ir.resize(index, 64))));
        }
        self.prefetch_entry_lines(map, self.entry_offset(map, index));
    }

    fn has_key(&self, map: &KnownMap<'c>, index: Int<'c>, key: &[Int<'c>]) -> Int<'c> {
        let (ir, entry) = (self.ir, self.ir.inside(map.base, self.entry_offset(map, index)));
        let differs = |(at, word): (usize, &Int<'c>)| {
            ir.xor(
                ir.load(
                    64,
                    ir.inside(entry, ENTRY_KEY + 8 * at as u64),
                    self.racy(),
                    self.shared.aliases.index(),
                ),
                *word,
            )
        };
        ir.is_zero(key.iter().enumerate().map(differs).fold(ir.word(0), |all, one| ir.or(all, one)))
    }

    pub(super) fn table_lookup(&self, map: &KnownMap<'c>, state: &State) -> Ptr<'c> {
        let (ir, tag, hits) = (self.ir, self.shared.aliases.index(), self.hit_odds());
        let (absent, slow) = (ir.block("absent"), ir.block("slow_lookup"));
        let fill = || ir.load(32, ir.field(map.base, offset_of!(Header, fill)), self.racy(), tag);
        ir.ptr(ir.merge(|merge| {
            if !map.def.kind.is_lru() && self.site().is_none_or(Site::is_always_empty) {
                let odds = self.site().map_or(Odds::Unknown, |_| Odds::Usual);
                merge.give_if(ir.compare(fill(), EQ, Fill::Empty as u64), ir.null(), odds);
            }
            let (key, mask) = (self.key_words(map, state), self.index_mask(map));
            let index = ir.int(ir.merge(|found| {
                // A slot that is live and has the key is the answer, however it was found.
                if let Some(word) = self.hint().map(|hint| self.hinted_slot(map, hint)) {
                    ir.when(ir.compare(word, UGT, mask), hits, || {
                        found.give_if(
                            self.has_key(map, ir.and(word, mask), &key),
                            ir.and(word, mask),
                            Odds::Usual,
                        );
                    });
                }
                let probe = self.probe(map, &key);
                let index = ir.int(ir.merge(|candidate| {
                    // A branch that predicts well skips the vector's latency, which is half a lookup's.
                    if self.site().is_none_or(|site| site.hits() > 0) {
                        ir.when(ir.compare(fill(), EQ, Fill::Sparse as u64), Odds::Unknown, || {
                            let first = ir.xor(ir.load(32, probe.bucket, self.racy(), tag), probe.tag);
                            candidate.give_if(ir.compare(first, ULE, mask), first, hits);
                        });
                    }
                    let lanes = self.matching_lanes(map, &probe);
                    ir.when(ir.is_zero(lanes), hits.inverse(), || {
                        ir.branch(ir.is_zero(self.overflow_count(probe.bucket)), absent, slow, Odds::Usual);
                        ir.enter(ir.block("unreached"));
                    });
                    let index = self.candidate(&probe, lanes);
                    ir.leave_if(ir.compare(index, UGT, mask), slow, Odds::Rare);
                    index
                }));
                ir.leave_if(ir.not(self.has_key(map, index, &key)), slow, Odds::Rare);
                index
            }));
            if map.def.kind.is_lru() && !self.runs_ahead() {
                // Writing only when it changes keeps the line clean, and shared between cores.
                let used = ir.inside(
                    map.base,
                    ir.add(self.entry_offset(map, index), offset_of!(EntryMeta, used) as u64),
                );
                let referenced = ir.int_type(8).const_int(REFERENCED.into(), false);
                ir.when(ir.compare(ir.load(8, used, self.racy(), tag), NE, referenced), Odds::Rare, || {
                    _ = ir.store(used, referenced, tag)
                });
            }
            merge.give(self.table_value(map, index));

            ir.enter(absent);
            merge.give(ir.null());
            ir.enter(slow);
            self.slow_lookup(state)
        }))
    }
}
