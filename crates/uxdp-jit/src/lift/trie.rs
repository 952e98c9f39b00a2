//! The walk of a longest-prefix lookup. It mirrors `uxdp_maps`' trie, and leaves to it a key whose
//! own length is shorter than the prefix that the walk finds.

use std::mem::offset_of;

use inkwell::IntPredicate::*;
use uxdp_maps::layout::{
    CELL_INDEX, CELL_NODE, CELL_TAIL, ENTRY_KEY, Header, NODE_BITS, NODE_CELLS, ROOT_SHIFT,
};

use super::Lifter;
use super::lookup::{KnownMap, geometry};
use crate::analysis::State;
use crate::ir::{Int, Load, Odds, Ptr};

impl<'c> Lifter<'_, 'c> {
    /// Address bytes as a number whose first bit is its highest.
    fn left_aligned(&self, bytes: Int<'c>) -> Int<'c> {
        let bits = bytes.get_type().get_bit_width().next_power_of_two().max(32);
        self.ir.intrinsic("bswap", &[self.ir.resize(bytes, bits)])
    }

    /// The address in a key or other argument in r2, which starts `offset` bytes in.
    pub(super) fn trie_address(&self, map: &KnownMap<'c>, state: &State, offset: u32) -> Int<'c> {
        self.left_aligned(self.key_bytes(state, offset, map.def.key_size - 4))
    }

    /// The address's cell in the root that the trie has now, and the number of bits that this root decides.
    pub(super) fn root_cell(&self, map: &KnownMap<'c>, address: Int<'c>) -> (Ptr<'c>, Int<'c>) {
        let ir = self.ir;
        let load = || {
            ir.load(
                64,
                ir.field(map.base, offset_of!(Header, root)),
                self.racy(),
                self.shared.aliases.index(),
            )
        };
        let root = match (map.index, self.early_stage()) {
            (Some(_), _) if map.layout.has_one_root() => {
                ir.word(map.layout.root << ROOT_SHIFT | u64::from(map.layout.root_bits))
            }
            // A root that is replaced during the burst still serves for prefetching.
            (Some(_), Some(early)) => ir.at_start_of(early.start, load),
            _ => load(),
        };
        let bits = ir.and(root, 63);
        let first_word = ir.resize(ir.shr(address, u64::from(address.get_type().get_bit_width() - 32)), 64);
        let position = ir.shr(ir.shl(first_word, bits), 32);
        (ir.inside(map.base, ir.add(ir.shr(root, u64::from(ROOT_SHIFT)), ir.mul(position, 4))), bits)
    }

    pub(super) fn node_offset(&self, map: &KnownMap<'c>, cell: Int<'c>) -> Int<'c> {
        let index = self.ir.resize(self.ir.and(cell, u64::from(CELL_INDEX)), 64);
        self.ir.add(geometry!(self, map, nodes), self.ir.mul(index, 4 * NODE_CELLS as u64))
    }

    pub(super) fn trie_lookup(&self, map: &KnownMap<'c>, state: &State) -> Ptr<'c> {
        let (ir, tag) = (self.ir, self.shared.aliases.index());
        let (wanted_len, address) = (self.key_bytes(state, 0, 4), self.trie_address(map, state, 4));
        let (width, max_len) = (address.get_type().get_bit_width(), 8 * (map.def.key_size - 4));
        let read = |bits, at| ir.load(bits, at, self.racy(), tag);
        let (cell, rest) = (ir.variable(ir.int_type(32)), ir.variable(address.get_type()));
        let current = || ir.load(32, cell, Load::Private, None);
        let entry = || ir.inside(map.base, self.entry_offset(map, ir.and(current(), u64::from(CELL_INDEX))));
        let is = |kind: u32| ir.compare(ir.and(current(), u64::from(kind)), NE, 0);

        let (first, root_bits) = self.root_cell(map, address);
        ir.store(cell, read(32, first), None);
        ir.store(rest, ir.shl(address, ir.resize(root_bits, width)), None);
        // One test for the usual case, in which the root has the answer.
        ir.when(is(CELL_NODE | CELL_TAIL), Odds::Unknown, || {
            let (walk, walked) = (ir.block("walk"), ir.block("walked"));
            ir.jump(walk);
            ir.enter(walk);
            ir.leave_if(ir.not(is(CELL_NODE)), walked, Odds::Unknown);
            let bits = ir.load(width, rest, Load::Private, None);
            let position = ir.resize(ir.shr(bits, u64::from(width - NODE_BITS)), 64);
            ir.store(
                cell,
                read(32, ir.inside(map.base, ir.add(self.node_offset(map, current()), ir.mul(position, 4)))),
                None,
            );
            ir.store(rest, ir.shl(bits, u64::from(NODE_BITS)), None);
            ir.jump(walk);

            ir.enter(walked);
            ir.when(is(CELL_TAIL), Odds::Unknown, || {
                let prefix = self.left_aligned(read(max_len, ir.inside(entry(), ENTRY_KEY + 4)));
                let shared = ir.resize(ir.count_zeros("ctlz", ir.xor(prefix, address)), 32);
                let covers = ir.compare(shared, UGE, read(32, ir.inside(entry(), ENTRY_KEY)));
                ir.store(
                    cell,
                    ir.select(covers, current(), read(32, ir.inside(entry(), map.layout.fallback))),
                    None,
                );
            });
        });
        let slow = ir.block("slow_lookup");
        ir.ptr(ir.merge(|merge| {
            merge.give_if(
                ir.or(ir.is_zero(current()), ir.compare(wanted_len, UGT, u64::from(max_len))),
                ir.null(),
                self.hit_odds().inverse(),
            );
            ir.when(ir.compare(wanted_len, NE, u64::from(max_len)), Odds::Unknown, || {
                ir.leave_if(
                    ir.compare(read(32, ir.inside(entry(), ENTRY_KEY)), UGT, wanted_len),
                    slow,
                    Odds::Rare,
                );
            });
            merge.give(ir.inside(entry(), map.layout.value));
            ir.enter(slow);
            self.slow_lookup(state)
        }))
    }
}
