//! The early stages of a hot path, each one or two *passes* over some frames.
//!
//! The first pass runs the instructions that the plan chose, on a copy of each frame's descriptor. At a search it
//! prefetches a bucket or a trie's cell, and puts the search on a list. The second pass reads those lines,
//! prefetches the entries, and leaves the hints. Nothing else is written but the stage's own stack.

use std::collections::BTreeMap;
use std::mem::offset_of;

use inkwell::IntPredicate::*;
use inkwell::attributes::AttributeLoc;
use inkwell::values::FunctionValue;
use uxdp_core::Frame;
use uxdp_maps::Storage;
use uxdp_maps::layout::{CELL_INDEX, CELL_NODE, NODE_BITS};
use uxdp_vm::RouteCache;
use uxdp_vm::helpers::Helper;

use super::hot::{HotPath, Stage, Version};
use super::lookup::KnownMap;
use super::table::Probe;
use super::{Lifter, Shared};
use crate::CompileError;
use crate::analysis::State;
use crate::debug::{Place, Scope};
use crate::ir::{Block, Int, Ir, Load, Odds, Ptr};
use crate::plan::{self, EarlySearch, EarlyWork, Plan};

/// A search whose first line is on its way.
#[repr(C)]
struct Waiting {
    line: usize,
    /// A table's tag, or the bits of an address that a trie has not yet used.
    key: u64,
    hint: usize,
    /// The map, unless it is a named one.
    map: usize,
}

/// The bytes that a list needs for each frame: a [`Waiting`], and room for its length.
const LIST_STRIDE: usize = size_of::<Waiting>() + size_of::<usize>();

/// The searches that one pass leaves for the next. They follow a word that holds their end between the passes.
#[derive(Clone, Copy)]
struct List<'c> {
    head: Ptr<'c>,
    start: Ptr<'c>,
    /// A variable that points behind the last.
    end: Ptr<'c>,
}

/// The indices of the early searches that have a list.
fn listed(plan: &Plan) -> impl Iterator<Item = usize> {
    (0..plan.early_searches.len())
        .filter(|index| plan.early_searches[*index].work == EarlyWork::PrefetchEntry)
}

/// The bytes that all of a plan's lists need for each frame.
pub fn list_bytes(plan: &Plan) -> usize {
    listed(plan).count() * LIST_STRIDE
}

/// Whether a stage has a second pass.
pub fn has_lists(plan: &Plan, stage: usize) -> bool {
    listed(plan).any(|index| plan.early_searches[index].stage == stage)
}

impl<'c> List<'c> {
    /// The empty lists of a stage, by the index of their early search. `room` is for all of the plan's, for `count` frames.
    fn all(ir: &Ir<'c>, plan: &Plan, stage: usize, room: Ptr<'c>, count: Int<'c>) -> BTreeMap<usize, Self> {
        let own = listed(plan).enumerate().filter(|(_, index)| plan.early_searches[*index].stage == stage);
        BTreeMap::from_iter(own.map(|(place, index)| {
            let head = ir.inside(room, ir.mul(count, (place * LIST_STRIDE) as u64));
            let (start, end) = (ir.field(head, size_of::<usize>()), ir.variable(ir.ptr_type()));
            ir.store(end, start, None);
            (index, Self { head, start, end })
        }))
    }

    fn end(self, ir: &Ir<'c>) -> Ptr<'c> {
        ir.load_ptr(self.end, Load::Private, None)
    }
}

pub struct EarlyStage<'a, 'c> {
    number: usize,
    pub stage: &'a plan::Stage,
    /// It runs once, before the first packet.
    pub start: Block<'c>,
    /// Where the work on one packet ends.
    pub end: Block<'c>,
    /// By the index of the early search.
    lists: &'a BTreeMap<usize, List<'c>>,
}

/// What a pass is called with.
struct Pass<'c> {
    frames: Ptr<'c>,
    count: Int<'c>,
    env: Ptr<'c>,
    hints: Ptr<'c>,
    lists: BTreeMap<usize, List<'c>>,
    scope: Scope<'c>,
}

impl<'c> Pass<'c> {
    /// Starts a function that takes frames, their number, the environment, their hints and the room for their lists.
    fn begin(shared: &Shared<'_, 'c>, plan: &Plan, stage: usize, function: FunctionValue<'c>) -> Self {
        let (ir, (frames, count, env, scope)) = (shared.ir, super::over_frames(shared, function));
        ir.attribute(function, AttributeLoc::Function, "noinline", 0);
        let [hints, room] = [3, 4].map(|index| ir.ptr(function.get_params()[index]));
        Self { frames, count, env, hints, lists: List::all(ir, plan, stage, room, count), scope }
    }

    fn lifter<'a>(&self, shared: &'a Shared<'a, 'c>, plan: &'a Plan, frame: Ptr<'c>) -> Lifter<'a, 'c> {
        let program =
            shared.debug.inline(&shared.code.program.function_name(0), self.scope, Place::default());
        Lifter::new(shared, &plan.graph, program, frame, self.env)
    }
}

/// Defines the first pass of an early stage.
pub fn first_pass<'c>(
    shared: &Shared<'_, 'c>,
    plan: &Plan,
    number: usize,
    function: FunctionValue<'c>,
) -> Result<(), CompileError> {
    let (ir, pass) = (shared.ir, Pass::begin(shared, plan, number, function));
    let (frame, start, mut outcome) = (ir.buffer(size_of::<Frame>()), ir.block("start"), Ok(()));
    ir.jump(start);
    ir.enter(start);
    ir.repeat(pass.count, |index| {
        let size = size_of::<Frame>() as u64;
        ir.copy(frame, ir.inside(pass.frames, ir.mul(index, size)), size);
        let (end, hints) = (ir.block("next_packet"), super::hints_of(ir, plan, pass.hints, index));
        let early = EarlyStage { number, stage: &plan.stages[number], start, end, lists: &pass.lists };
        let hot = HotPath { plan, hints, stage: Stage::Early(early) };
        outcome = pass.lifter(shared, plan, frame).on(&hot).lift(&[frame.into()]);
        shared.debug.set(pass.scope, Place::default());
        ir.enter(end);
    });
    pass.lists.values().for_each(|list| _ = ir.store(list.head, list.end(ir), shared.aliases.hints()));
    ir.ret(None);
    outcome
}

/// Defines the second pass of an early stage that [has lists](has_lists).
pub fn second_pass<'c>(shared: &Shared<'_, 'c>, plan: &Plan, number: usize, function: FunctionValue<'c>) {
    let (ir, pass) = (shared.ir, Pass::begin(shared, plan, number, function));
    for (index, list) in &pass.lists {
        ir.store(list.end, ir.load_ptr(list.head, Load::Private, shared.aliases.hints()), None);
        pass.lifter(shared, plan, ir.null()).prefetch_entries(&plan.early_searches[*index], *list);
    }
    ir.ret(None);
}

impl<'a, 'c> Lifter<'a, 'c> {
    pub(super) fn early_stage(&self) -> Option<&'a EarlyStage<'a, 'c>> {
        if let Stage::Early(early) = &self.hot?.stage { Some(early) } else { None }
    }

    /// Whether the instruction at `pc` is left out, because this is an early stage that does not need it.
    pub(super) fn skips(&self, pc: usize) -> bool {
        let Version::Hot(node) = self.version else { return false };
        self.early_stage().is_some_and(|early| !early.stage.places.contains(&(node, pc)))
    }

    /// An early stage's version of a search. Its result is only likely, but it is null or a value of the map.
    pub(super) fn search_ahead(&self, state: &State, helper: Helper) -> Option<Ptr<'c>> {
        let (ir, early, site) = (self.ir, self.early_stage()?, self.site()?);
        let early_search = self.early_search();
        if let Some(early_search) = early_search.filter(|early_search| {
            early_search.stage == early.number && early_search.work != EarlyWork::LookUp
        }) {
            self.begin_search(
                state,
                helper,
                early_search,
                site.early_search.and_then(|early_search| early.lists.get(&early_search)),
            );
            return Some(ir.null());
        }
        let map = self
            .known_map(state.reg(1), self.reg(state, 1))
            .filter(|_| helper == Helper::MapLookup && site.hits() > 0);
        let Some(map) = map else { return Some(ir.null()) };
        Some(match map.def.kind.storage() {
            Storage::Array => {
                let value = self.array_lookup(&map, self.array_index(state));
                // A program need not test the result for a key that its guards keep in range.
                if !map.def.kind.is_fd_map() {
                    ir.leave_if(ir.is_null(value), early.end, Odds::Rare);
                }
                value
            }
            Storage::Table => {
                match self
                    .hint()
                    .filter(|_| early_search.is_some_and(|early_search| early_search.stage < early.number))
                {
                    Some(hint) => self.value_in_slot(&map, self.hinted_slot(&map, hint)),
                    None => self.value_in_slot(
                        &map,
                        self.likely_slot(&map, &self.probe(&map, &self.key_words(&map, state)), self.hint()),
                    ),
                }
            }
            _ => self.trie_lookup(&map, state),
        })
    }

    /// Prefetches a search's first line, and puts the search on its list.
    fn begin_search(
        &self,
        state: &State,
        helper: Helper,
        early_search: &EarlySearch,
        list: Option<&List<'c>>,
    ) {
        let ir = self.ir;
        let (map, offset) = match helper {
            Helper::FibLookup => {
                (Some(self.route_trie(early_search.def == RouteCache::trie(true))), RouteCache::DESTINATION)
            }
            _ => (self.known_map(state.reg(1), self.reg(state, 1)), 4),
        };
        let Some(map) = map else { return };
        let (line, key) = match map.def.kind.storage() {
            Storage::Array => {
                (ir.offset(map.base, self.cpu_value_offset(&map, self.array_index(state))), ir.word(0))
            }
            Storage::Table => {
                let Probe { bucket, tag } = self.probe(&map, &self.key_words(&map, state));
                (bucket, ir.resize(tag, 64))
            }
            _ => {
                let address = self.trie_address(&map, state, offset);
                let ((cell, bits), width) =
                    (self.root_cell(&map, address), address.get_type().get_bit_width().max(64));
                let rest = ir.shl(
                    ir.resize(address, width),
                    ir.resize(ir.add(bits, u64::from(width - address.get_type().get_bit_width())), width),
                );
                (cell, ir.resize(ir.shr(rest, u64::from(width - 64)), 64))
            }
        };
        ir.prefetch(line);
        if let Some(list) = list {
            self.push_waiting(*list, &map, line, key, self.hint());
        }
    }

    fn push_waiting(
        &self,
        list: List<'c>,
        map: &KnownMap<'c>,
        line: Ptr<'c>,
        key: Int<'c>,
        hint: Option<Ptr<'c>>,
    ) {
        let (ir, waiting) = (self.ir, list.end(self.ir));
        let fields = [
            (offset_of!(Waiting, line), Some(line)),
            (offset_of!(Waiting, hint), hint),
            (offset_of!(Waiting, map), map.index.is_none().then_some(map.base)),
        ];
        for (offset, pointer) in fields.into_iter().filter_map(|(offset, pointer)| Some((offset, pointer?))) {
            ir.store(ir.field(waiting, offset), pointer, self.shared.aliases.hints());
        }
        ir.store(ir.field(waiting, offset_of!(Waiting, key)), key, self.shared.aliases.hints());
        ir.store(list.end, ir.field(waiting, size_of::<Waiting>()), None);
    }

    /// Prefetches the entries of a list's searches.
    fn prefetch_entries(&self, early_search: &EarlySearch, list: List<'c>) {
        let (ir, tag) = (self.ir, self.shared.aliases.hints());
        self.attribute_to_helper(
            self.scopes[0],
            Place::of(self.program(), early_search.pc),
            early_search.helper,
            &early_search.state,
        );
        let index =
            early_search.state.reg(1).maps.only_named().filter(|_| early_search.helper != Helper::FibLookup);
        let ([round, search, done], next) =
            (["round", "search", "prefetched"].map(|name| ir.block(name)), ir.variable(ir.ptr_type()));
        ir.jump(round);

        // A trie's searches that reach a node make up the list of the next round.
        ir.enter(round);
        let end = ir.int(list.end(ir));
        [list.end, next].into_iter().for_each(|variable| _ = ir.store(variable, list.start, None));
        ir.branch(ir.compare(end, EQ, ir.int(list.start)), done, search, Odds::Unknown);

        ir.enter(search);
        let waiting = ir.load_ptr(next, Load::Private, None);
        let pointer = |offset| ir.load_ptr(ir.field(waiting, offset), Load::Private, tag);
        let base = index.map_or_else(|| pointer(offset_of!(Waiting, map)), |index| self.shared.map(index));
        let (map, line) = (
            KnownMap { index, ..KnownMap::like(early_search.def, base) },
            pointer(offset_of!(Waiting, line)),
        );
        let key = ir.load(64, ir.field(waiting, offset_of!(Waiting, key)), Load::Private, tag);
        if early_search.def.kind.storage() == Storage::Table {
            let hint = early_search.hint.map(|_| pointer(offset_of!(Waiting, hint)));
            let word = self.likely_slot(&map, &Probe { bucket: line, tag: ir.resize(key, 32) }, hint);
            self.prefetch_table_entry(&map, ir.and(word, self.index_mask(&map)));
        } else {
            self.descend(&map, line, key, list);
        }
        let behind = ir.field(waiting, size_of::<Waiting>());
        ir.store(next, behind, None);
        ir.branch(ir.compare(ir.int(behind), EQ, end), round, search, Odds::Unknown);
        ir.enter(done);
    }

    /// Prefetches what a trie's cell leads to. If that is a node, the search stays on the list.
    fn descend(&self, map: &KnownMap<'c>, line: Ptr<'c>, rest: Int<'c>, list: List<'c>) {
        let (ir, cell) = (self.ir, self.ir.load(32, line, Load::Hint, self.shared.aliases.index()));
        let [node, leaf, next] = ["node", "leaf", ""].map(|name| ir.block(name));
        ir.branch(ir.compare(cell, UGE, u64::from(CELL_NODE)), node, leaf, Odds::Unknown);
        ir.enter(leaf);
        self.prefetch_entry_lines(map, self.entry_offset(map, ir.and(cell, u64::from(CELL_INDEX))));
        ir.jump(next);

        ir.enter(node);
        let line = ir.inside(
            map.base,
            ir.add(self.node_offset(map, cell), ir.mul(ir.shr(rest, u64::from(64 - NODE_BITS)), 4)),
        );
        ir.prefetch(line);
        self.push_waiting(list, map, line, ir.shl(rest, u64::from(NODE_BITS)), None);
        ir.jump(next);
        ir.enter(next);
    }
}
