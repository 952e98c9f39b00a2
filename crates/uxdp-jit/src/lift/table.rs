//! The fast path of a hash lookup: one bucket, compared as a vector, and its first candidate.
//!
//! It mirrors `uxdp_maps`' table, and leaves to it a second candidate or an overflowed bucket.

use std::mem::offset_of;

use inkwell::IntPredicate::*;
use uxdp_maps::layout::{Bucket, DATA, ENTRY_KEY, EntryMeta, Fill, Header, LANES, REFERENCED};

use super::Lifter;
use super::lookup::{Site, geometry};
use crate::analysis::State;
use crate::ir::{Built, Int, Odds, Ptr};

/// Where a key's search starts.
pub struct Probe<'c> {
    pub bucket: Ptr<'c>,
    /// 32 bits.
    pub tag: Int<'c>,
}

impl<'c> Lifter<'_, 'c> {
    pub(super) fn key_words(&self, site: &Site<'c>, state: &State) -> Vec<Int<'c>> {
        let size = site.def.key_size;
        (0..size)
            .step_by(8)
            .map(|offset| self.ir.resize(self.key_bytes(state, offset, (size - offset).min(8)), 64))
            .collect()
    }

    pub(super) fn probe(&self, site: &Site<'c>, key: &[Int<'c>]) -> Probe<'c> {
        let ir = self.ir;
        let seed = |start: usize, index: usize| self.header(site.base, start + 8 * index, 8);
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
            (ir.and(ir.shr(hash, 32), geometry!(self, site, bucket_mask)), self.index_mask(site));
        Probe {
            bucket: ir.inside(site.base, ir.add(ir.mul(home, size_of::<Bucket>() as u64), DATA)),
            tag: ir.or(ir.and(ir.resize(hash, 32), ir.not(index_mask)), ir.add(index_mask, 1)),
        }
    }

    fn index_mask(&self, site: &Site<'c>) -> Int<'c> {
        self.ir.resize(geometry!(self, site, index_mask), 32)
    }

    /// One bit for each slot with the probe's tag. The overflow count never looks like one.
    pub(super) fn matching_lanes(&self, site: &Site<'c>, probe: &Probe<'c>) -> Int<'c> {
        let (ir, builder) = (self.ir, &self.ir.builder);
        let vector = ir.int_type(32).vec_type(LANES as u32 + 1);
        let splat = |value: Int<'c>| {
            let first = builder.build_insert_element(vector.get_poison(), value, ir.word(0), "").built();
            builder.build_shuffle_vector(first, vector.get_poison(), vector.const_zero(), "").built()
        };
        let slots =
            ir.load_as(vector, probe.bucket, self.racy(), self.shared.aliases.index()).into_vector_value();
        let tags = builder.build_and(slots, splat(ir.not(self.index_mask(site))), "").built();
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

    pub(super) fn entry_offset(&self, site: &Site<'c>, index: Int<'c>) -> Int<'c> {
        self.ir
            .add(geometry!(self, site, entries), self.ir.mul(self.ir.resize(index, 64), site.layout.stride))
    }

    pub(super) fn table_lookup(&self, site: &Site<'c>, state: &State) -> Ptr<'c> {
        let (ir, tag) = (self.ir, self.shared.aliases.index());
        let (absent, slow) = (ir.block("absent"), ir.block("slow_lookup"));
        ir.ptr(ir.merge(|merge| {
            let fill = ir.load(32, ir.field(site.base, offset_of!(Header, fill)), self.racy(), tag);
            if !site.def.kind.is_lru() {
                merge.give_if(ir.compare(fill, EQ, Fill::Empty as u64), ir.null(), Odds::Unknown);
            }
            let key = self.key_words(site, state);
            let probe = self.probe(site, &key);
            let index = ir.int(ir.merge(|found| {
                // A branch that predicts well skips the vector's latency, which is half a lookup's.
                ir.when(ir.compare(fill, EQ, Fill::Sparse as u64), Odds::Unknown, || {
                    let first = ir.xor(ir.load(32, probe.bucket, self.racy(), tag), probe.tag);
                    found.give_if(ir.compare(first, ULE, self.index_mask(site)), first, Odds::Unknown);
                });
                let lanes = self.matching_lanes(site, &probe);
                ir.leave_if(ir.is_zero(lanes), absent, Odds::Unknown);
                let index = self.candidate(&probe, lanes);
                ir.leave_if(ir.compare(index, UGT, self.index_mask(site)), slow, Odds::Rare);
                index
            }));
            let entry = ir.inside(site.base, self.entry_offset(site, index));
            let differs = |(at, word): (usize, &Int<'c>)| {
                ir.xor(ir.load(64, ir.inside(entry, ENTRY_KEY + 8 * at as u64), self.racy(), tag), *word)
            };
            let difference = key.iter().enumerate().map(differs).fold(ir.word(0), |all, one| ir.or(all, one));
            ir.leave_if(ir.compare(difference, NE, 0), slow, Odds::Rare);
            if site.def.kind.is_lru() && self.scouting.is_none() {
                // Writing only when it changes keeps the line clean, and shared between cores.
                let used = ir.field(entry, offset_of!(EntryMeta, used));
                let referenced = ir.int_type(8).const_int(REFERENCED.into(), false);
                ir.when(ir.compare(ir.load(8, used, self.racy(), tag), NE, referenced), Odds::Rare, || {
                    _ = ir.store(used, referenced, tag)
                });
            }
            merge.give(match site.def.kind.is_per_cpu() {
                true => ir.inside(site.base, self.plane_offset(site, ir.resize(index, 64))),
                false => self.through_slot(site, ir.inside(entry, site.layout.value)),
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
