//! The fast path of a hash lookup: one bucket, compared as a vector, and its first candidate.
//!
//! It mirrors `uxdp_maps`' table, and leaves to it a second candidate or an overflowed bucket.

use std::mem::offset_of;

use inkwell::IntPredicate::*;
use uxdp_maps::layout::{Bucket, DATA, ENTRY_KEY, EntryMeta, Fill, Header, LANES, REFERENCED};

use super::Lifter;
use super::lookup::{KnownMap, geometry};
use crate::analysis::State;
use crate::ir::{Built, Int, Odds, Ptr};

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

    fn index_mask(&self, map: &KnownMap<'c>) -> Int<'c> {
        self.ir.resize(geometry!(self, map, index_mask), 32)
    }

    /// One bit for each slot with the probe's tag. The overflow count never looks like one.
    pub(super) fn matching_lanes(&self, map: &KnownMap<'c>, probe: &Probe<'c>) -> Int<'c> {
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
    pub(super) fn candidate(&self, probe: &Probe<'c>, lanes: Int<'c>) -> Int<'c> {
        let ir = self.ir;
        let slot = ir.inside(probe.bucket, ir.mul(ir.count_zeros("cttz", lanes), 4));
        ir.xor(ir.load(32, slot, self.racy(), self.shared.aliases.index()), probe.tag)
    }

    pub(super) fn entry_offset(&self, map: &KnownMap<'c>, index: Int<'c>) -> Int<'c> {
        self.ir.add(geometry!(self, map, entries), self.ir.mul(self.ir.resize(index, 64), map.layout.stride))
    }

    pub(super) fn table_lookup(&self, map: &KnownMap<'c>, state: &State) -> Ptr<'c> {
        let (ir, tag) = (self.ir, self.shared.aliases.index());
        let (absent, slow) = (ir.block("absent"), ir.block("slow_lookup"));
        ir.ptr(ir.merge(|merge| {
            let fill = ir.load(32, ir.field(map.base, offset_of!(Header, fill)), self.racy(), tag);
            if !map.def.kind.is_lru() {
                merge.give_if(ir.compare(fill, EQ, Fill::Empty as u64), ir.null(), Odds::Unknown);
            }
            let key = self.key_words(map, state);
            let probe = self.probe(map, &key);
            let index = ir.int(ir.merge(|found| {
                // A branch that predicts well skips the vector's latency, which is half a lookup's.
                ir.when(ir.compare(fill, EQ, Fill::Sparse as u64), Odds::Unknown, || {
                    let first = ir.xor(ir.load(32, probe.bucket, self.racy(), tag), probe.tag);
                    found.give_if(ir.compare(first, ULE, self.index_mask(map)), first, Odds::Unknown);
                });
                let lanes = self.matching_lanes(map, &probe);
                ir.leave_if(ir.is_zero(lanes), absent, Odds::Unknown);
                let index = self.candidate(&probe, lanes);
                ir.leave_if(ir.compare(index, UGT, self.index_mask(map)), slow, Odds::Rare);
                index
            }));
            let entry = ir.inside(map.base, self.entry_offset(map, index));
            let differs = |(at, word): (usize, &Int<'c>)| {
                ir.xor(ir.load(64, ir.inside(entry, ENTRY_KEY + 8 * at as u64), self.racy(), tag), *word)
            };
            let difference = key.iter().enumerate().map(differs).fold(ir.word(0), |all, one| ir.or(all, one));
            ir.leave_if(ir.compare(difference, NE, 0), slow, Odds::Rare);
            if map.def.kind.is_lru() && self.bucket_pass.is_none() {
                // Writing only when it changes keeps the line clean, and shared between cores.
                let used = ir.field(entry, offset_of!(EntryMeta, used));
                let referenced = ir.int_type(8).const_int(REFERENCED.into(), false);
                ir.when(ir.compare(ir.load(8, used, self.racy(), tag), NE, referenced), Odds::Rare, || {
                    _ = ir.store(used, referenced, tag)
                });
            }
            merge.give(match map.def.kind.is_per_cpu() {
                true => ir.inside(map.base, self.cpu_value_offset(map, ir.resize(index, 64))),
                false => self.through_slot(map, ir.inside(entry, map.layout.value)),
            });

            ir.enter(absent);
            let overflow =
                ir.load(32, ir.field(probe.bucket, offset_of!(Bucket, overflow)), self.racy(), tag);
            merge.give_if(ir.is_zero(overflow), ir.null(), Odds::Usual);
            ir.jump(slow);
            ir.enter(slow);
            self.slow_lookup(state)
        }))
    }
}
