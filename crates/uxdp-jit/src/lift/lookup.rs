//! `bpf_map_lookup_elem`, inlined and specialised on the map's definition.

use std::mem::offset_of;

use inkwell::IntPredicate::UGE;
use uxdp_maps::layout::{DATA, ENTRY_KEY, Header, Layout, SLOT_TARGET};
use uxdp_maps::{MapDef, Storage};
use uxdp_vm::helpers::Helper;
use uxdp_vm::{Env, Optimisation, RouteCache};

use super::Lifter;
use crate::analysis::{Abstract, State, common_shape};
use crate::ir::{Int, Load, Odds, Ptr, Value};

/// The map of one call.
pub struct KnownMap<'c> {
    pub base: Ptr<'c>,
    pub def: MapDef,
    pub layout: Layout,
    /// The program's index of the map. Without one it is any map of this shape, whose capacity,
    /// and all that follows from it, must be read from its header.
    pub index: Option<usize>,
}

/// A number of the map's layout: a constant, or a load from the header.
macro_rules! geometry {
    ($lifter:expr, $map:expr, $field:ident) => {
        $lifter.geometry(
            $map,
            $map.layout.$field.into(),
            std::mem::offset_of!(uxdp_maps::layout::Header, layout.$field),
            size_of_val(&$map.layout.$field),
        )
    };
}
pub(super) use geometry;

impl<'c> KnownMap<'c> {
    /// Any map that is shaped like `def`.
    pub fn like(def: MapDef, base: Ptr<'c>) -> Self {
        Self { base, def, layout: Layout::of(&def), index: None }
    }
}

impl<'c> Lifter<'_, 'c> {
    pub(super) fn known_map(&self, known: Abstract, value: Value<'c>) -> Option<KnownMap<'c>> {
        let (def, index) = (common_shape(known.maps, self.program())?, known.maps.only_named());
        Some(KnownMap {
            index,
            ..KnownMap::like(def, index.map_or_else(|| self.ir.ptr(value), |index| self.shared.map(index)))
        })
    }

    pub(super) fn header(&self, map: Ptr<'c>, offset: usize, bytes: usize) -> Int<'c> {
        self.ir.resize(
            self.ir.load(
                8 * bytes as u32,
                self.ir.field(map, offset),
                Load::Invariant,
                self.shared.aliases.index(),
            ),
            64,
        )
    }

    pub(super) fn geometry(&self, map: &KnownMap<'c>, named: u64, offset: usize, bytes: usize) -> Int<'c> {
        if map.index.is_some() { self.ir.word(named) } else { self.header(map.base, offset, bytes) }
    }

    pub(super) fn header_entries(&self, map: Ptr<'c>) -> Int<'c> {
        self.header(map, offset_of!(Header, def.max_entries), 4)
    }

    pub(super) fn max_entries(&self, map: &KnownMap<'c>) -> Int<'c> {
        map.index.map_or_else(|| self.header_entries(map.base), |_| self.ir.word(map.def.max_entries.into()))
    }

    /// `len` bytes of the key in r2, from `offset` on, as one little-endian integer.
    pub(super) fn key_bytes(&self, state: &State, offset: u32, len: u32) -> Int<'c> {
        let (known, ir) = (state.reg(2), self.ir);
        ir.load(
            8 * len,
            ir.offset(self.pointer(known, self.reg(state, 2)), u64::from(offset)),
            self.load_mode(known),
            self.tag(known),
        )
    }

    pub(super) fn array_index(&self, state: &State) -> Int<'c> {
        self.ir.resize(self.key_bytes(state, 0, 4), 64)
    }

    pub(super) fn lookup(&self, state: &State) -> Option<Ptr<'c>> {
        let map = self.known_map(state.reg(1), self.reg(state, 1)).filter(|_| {
            self.shared.level >= Optimisation::Maps
                && (self.shared.code.inlines_lookups || self.node().is_some())
        })?;
        Some(match map.def.kind.storage() {
            Storage::Array => self.array_lookup(&map, self.array_index(state)),
            Storage::Table => self.table_lookup(&map, state),
            _ => self.trie_lookup(&map, state),
        })
    }

    /// The helper itself, for what the inlined code leaves to it.
    pub(super) fn slow_lookup(&self, state: &State) -> Ptr<'c> {
        self.end_look_ahead();
        self.ir.ptr(self.call_out(state, Helper::MapLookup))
    }

    /// The trie that the runner's last `bpf_fib_lookup` of a family ended with. Without one, running ahead ends.
    pub(super) fn route_trie(&self, v6: bool) -> KnownMap<'c> {
        let (ir, known) =
            (self.ir, offset_of!(Env, routes) + RouteCache::TRIES + size_of::<usize>() * usize::from(v6));
        let trie = ir.load_ptr(ir.field(self.env, known), Load::Private, self.shared.aliases.env());
        ir.when(ir.is_null(trie), Odds::Rare, || self.end_look_ahead());
        KnownMap::like(RouteCache::trie(v6), trie)
    }

    /// Prefetches the key and the start of the value of the entry at this offset.
    pub(super) fn prefetch_entry_lines(&self, map: &KnownMap<'c>, entry: Int<'c>) {
        let (ir, Layout { stride, value, .. }) = (self.ir, map.layout);
        let last = (64 % stride != 0).then(|| (stride - 1).min(value + 64 - ENTRY_KEY));
        for offset in [Some(0), last, (stride > 72).then_some(64)].into_iter().flatten() {
            ir.prefetch(ir.offset(map.base, ir.add(entry, offset)));
        }
    }

    /// This CPU's value of element `index`, in a map that has areas.
    pub(super) fn cpu_value_offset(&self, map: &KnownMap<'c>, index: Int<'c>) -> Int<'c> {
        let ir = self.ir;
        let cpu_areas = if map.def.kind.storage() == Storage::Array {
            ir.word(DATA)
        } else {
            geometry!(self, map, cpu_areas)
        };
        let cpu = if map.def.kind.is_per_cpu() { self.setting(offset_of!(Env, cpu)) } else { ir.word(0) };
        ir.add(
            ir.add(cpu_areas, ir.mul(cpu, geometry!(self, map, cpu_area_size))),
            ir.mul(index, map.layout.cpu_value_stride),
        )
    }

    pub(super) fn array_lookup(&self, map: &KnownMap<'c>, index: Int<'c>) -> Ptr<'c> {
        let ir = self.ir;
        ir.ptr(ir.merge(|merge| {
            merge.give_if(ir.compare(index, UGE, self.max_entries(map)), ir.null(), Odds::Rare);
            match map.index.filter(|map| self.program().maps[*map].frozen) {
                Some(map) => self.shared.first_value(map),
                None => self.through_slot(map, ir.inside(map.base, self.cpu_value_offset(map, index))),
            }
        }))
    }

    /// What a program gets for a stored value: the value, a slot's inner map, or null for an empty slot.
    pub(super) fn through_slot(&self, map: &KnownMap<'c>, value: Ptr<'c>) -> Ptr<'c> {
        let ir = self.ir;
        if !map.def.kind.is_fd_map() {
            return value;
        }
        let target = ir.load_ptr(ir.inside(value, SLOT_TARGET), self.racy(), self.shared.aliases.index());
        if map.def.kind.holds_maps() {
            return target;
        }
        ir.ptr(ir.merge(|merge| {
            merge.give_if(ir.is_null(target), ir.null(), Odds::Unknown);
            value
        }))
    }
}
