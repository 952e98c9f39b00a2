//! The prefetch passes, which run over a burst ahead of the program.
//!
//! The bucket prefetch is a clone of the program. It performs the first `skip` lookups in large maps,
//! prefetches the bucket of the next, saves the bucket's address and ends. The entry prefetch reads
//! the saved buckets and prefetches the entries that they name. So each pair of passes overlaps one
//! level of a burst's cache misses, and the autotuner picks the levels that pay.
//!
//! The clone writes only its own stack and a copy of the frame's descriptor, so it cannot change a result.
//! It is as safe as the program: all that it changes of what the program would see is the contents
//! of packets and maps and the numbers that helpers return, none of which the verifier trusted.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::mem::offset_of;

use inkwell::IntPredicate::*;
use uxdp_core::{Frame, Relocated};
use uxdp_maps::layout::{CELL_INDEX, CELL_NODE, Layout};
use uxdp_maps::{MapDef, Storage};
use uxdp_vm::clock::Clock;
use uxdp_vm::helpers::Helper;
use uxdp_vm::native::{GUESS, PrefetchState, symbol};
use uxdp_vm::{Env, RouteCache};

use super::lookup::KnownMap;
use super::table::Probe;
use super::{Lifter, Shared};
use crate::CompileError;
use crate::analysis::{Graph, Kinds, Point, State, common_shape};
use crate::debug::Place;
use crate::ir::{Block, Int, Load, Odds, Ptr, Value};

/// A smaller map stays in the second-level cache.
const LARGE: u64 = 256 << 10;
/// The most large lookups along one path that a bucket prefetch can be sent to.
const MAX_DEPTH: usize = 8;
/// How many times a bucket prefetch may go round the program's loops.
const FUEL: u64 = 64;

/// A kind of map that a saved state may be about.
struct Shape {
    def: MapDef,
    index: Option<usize>,
    /// The first call that uses it, to which the second pass's time is put down.
    call: (usize, Helper, State),
}

pub struct BucketPass<'c> {
    /// Where the bucket prefetch of one frame ends.
    pub end: Block<'c>,
    useful: HashSet<Point>,
    skip: Ptr<'c>,
    /// Whether a small table's first hit stands for the whole burst's lookups at that call.
    guesses: Int<'c>,
    /// Where each such call's variable is cleared, once for the burst.
    start: Block<'c>,
    fuel: Ptr<'c>,
    saved: Ptr<'c>,
    shapes: RefCell<Vec<Shape>>,
}

impl BucketPass<'_> {
    pub fn leads_to_target(&self, block: Point) -> bool {
        self.useful.contains(&block)
    }
}

/// Whether a call is worth prefetching for.
fn is_target(state: &State, helper: Option<Helper>, program: &Relocated) -> bool {
    let maps = state.reg(1).maps;
    let is_large = |def: MapDef| {
        let (layout, may_grow) = (Layout::of(&def), maps.inner != 0 && !def.fixes_inner_size());
        may_grow
            || u64::from(def.max_entries)
                * (layout.stride + if def.kind.storage() == Storage::Array { 0 } else { 16 })
                >= LARGE
    };
    helper == Some(Helper::FibLookup)
        || matches!(helper, Some(Helper::MapLookup | Helper::MapUpdate | Helper::MapDelete))
            && common_shape(maps, program).is_some()
            && maps.definitions(program).any(is_large)
}

/// The number of targets, and the blocks from which one can be reached.
fn survey(shared: &Shared<'_, '_>, graph: &Graph) -> (usize, HashSet<Point>) {
    let mut pending = Vec::new();
    for block in graph.blocks.keys() {
        graph.walk(&shared.code, *block, &graph.blocks[block], |here, state| {
            pending.extend(is_target(state, shared.code.at(here.pc).1, shared.code.program).then_some(*block))
        });
    }
    let mut predecessors: HashMap<_, Vec<_>> = HashMap::new();
    graph.edges.iter().for_each(|(from, to)| predecessors.entry(*to).or_default().push(*from));
    let (targets, mut useful) = (pending.len(), HashSet::new());
    while let Some(block) = pending.pop() {
        useful.insert(block);
        pending.extend(predecessors.remove(&block).unwrap_or_default());
    }
    (targets, useful)
}

pub fn build<'c>(shared: &Shared<'_, 'c>, graph: &Graph) -> Result<(), CompileError> {
    let (ir, (targets, useful)) = (shared.ir, survey(shared, graph));
    if targets == 0 {
        return Ok(());
    }
    let depth = ir.module.add_global(ir.int_type(32), None, symbol::PREFETCH_DEPTH);
    depth.set_initializer(&ir.int_type(32).const_int(targets.min(MAX_DEPTH) as u64, false));
    depth.set_constant(true);

    let pointer = ir.ptr_type().into();
    let function = ir.declare(
        symbol::BUCKET_PREFETCH,
        ir.signature(None, [pointer, ir.int_type(64).into(), pointer, ir.int_type(32).into(), pointer]),
    );
    let (frames, count, env, scope) = super::over_frames(shared, function);
    let program = |scope| shared.debug.inline(&shared.code.program.function_name(0), scope, Place::default());
    let (states, frame) = (ir.ptr(function.get_params()[4]), ir.buffer(size_of::<Frame>()));
    ir.attribute(function, inkwell::attributes::AttributeLoc::Param(4), "noalias", 0);
    let saved = |states, index| ir.inside(states, ir.mul(index, size_of::<PrefetchState>() as u64));
    let (mut outcome, mut shapes) = (Ok(()), Vec::new());
    let (order, start) = (ir.resize(ir.int(function.get_params()[3]), 64), ir.block("start"));
    let guesses = ir.compare(ir.and(order, u64::from(GUESS)), NE, 0);
    ir.jump(start);
    ir.enter(start);
    ir.repeat(count, |index| {
        let [skip, fuel] = [ir.and(order, u64::from(!GUESS)), ir.word(FUEL)].map(|start| {
            let counter = ir.variable(ir.int_type(64));
            ir.store(counter, start, None);
            counter
        });
        let bucket_pass = BucketPass {
            end: ir.block("prefetched"),
            useful,
            skip,
            guesses,
            start,
            fuel,
            saved: saved(states, index),
            shapes: RefCell::default(),
        };
        ir.store(
            ir.field(bucket_pass.saved, offset_of!(PrefetchState, shape)),
            ir.int_type(32).const_zero(),
            None,
        );
        ir.copy(
            frame,
            ir.inside(frames, ir.mul(index, size_of::<Frame>() as u64)),
            size_of::<Frame>() as u64,
        );
        outcome = Lifter {
            bucket_pass: Some(&bucket_pass),
            ..Lifter::new(shared, graph, program(scope), frame, env)
        }
        .lift(&[frame.into()]);
        shared.debug.set(scope, Place::default());
        ir.enter(bucket_pass.end);
        shapes = bucket_pass.shapes.take();
    });
    ir.ret(None);

    let entry =
        ir.declare(symbol::ENTRY_PREFETCH, ir.signature(None, [pointer, ir.int_type(64).into(), pointer]));
    let (states, count, env, scope) = super::over_frames(shared, entry);
    ir.repeat(count, |index| {
        Lifter::new(shared, graph, program(scope), ir.null(), env)
            .prefetch_entry(saved(states, index), &shapes);
        shared.debug.set(scope, Place::default());
    });
    ir.ret(None);
    outcome
}

impl<'c> Lifter<'_, 'c> {
    /// Counts one down, and tells if it was already zero.
    fn count_down(&self, counter: Ptr<'c>) -> Int<'c> {
        let left = self.ir.load(64, counter, Load::Private, None);
        self.ir.store(counter, self.ir.sub(left, 1), None);
        self.ir.is_zero(left)
    }

    /// Spends a bucket prefetch's fuel on a jump backwards.
    pub(super) fn count_loop(&self, here: Point, target: usize) {
        if let Some(bucket_pass) = self.bucket_pass.filter(|_| target <= here.pc) {
            self.ir.leave_if(self.count_down(bucket_pass.fuel), bucket_pass.end, Odds::Rare);
        }
    }

    /// A bucket prefetch's version of a helper, or none if the usual one is free of effects.
    pub(super) fn prefetch_helper(&self, state: &State, helper: Helper) -> Option<Value<'c>> {
        use Helper::*;
        let (ir, bucket_pass) = (self.ir, self.bucket_pass?);
        let map = self.known_map(state.reg(1), self.reg(state, 1));
        if is_target(state, Some(helper), self.program()) {
            ir.when(self.count_down(bucket_pass.skip), Odds::Unknown, || {
                match map.as_ref().filter(|_| helper != FibLookup) {
                    Some(map) => self.prefetch_first_line(map, helper, state, bucket_pass),
                    None => self.prefetch_route(state, bucket_pass),
                }
                self.end_look_ahead();
            });
        }
        match helper {
            MapLookup if let Some(map) = map => {
                let is_small_table = map.index.is_some()
                    && map.def.kind.storage() != Storage::Array
                    && !is_target(state, Some(helper), self.program());
                return is_small_table.then(|| self.guess_or_look_up(state, bucket_pass));
            }
            AdjustTail if !self.program().attach_type.fragments => return None,
            LoadBytes if state.reg(3).pointees() == Kinds::STACK => return None,
            Cpu | NumaNode | BufferLen | AdjustHead | AdjustMeta | CsumDiff | IterNew | IterNext
            | IterDestroy | Strncmp => return None,
            CoarseTime | RcuReadLock | RcuReadUnlock => return None,
            Jiffies => {
                return Some(
                    ir.load(64, ir.field(self.env, offset_of!(Env, jiffies)), Load::Private, None).into(),
                );
            }
            Time | BootTime | TaiTime => {
                let clock = [Time, BootTime].iter().position(|known| *known == helper).unwrap_or(2);
                return Some(
                    ir.load(64, self.clock_field(clock, offset_of!(Clock, last)), Load::Private, None).into(),
                );
            }
            MapUpdate | MapDelete | MapPush | StoreBytes | Random | TracePrintk | TraceVprintk
            | PerfEventOutput | RingOutput => {}
            _ => self.end_look_ahead(),
        }
        Some(ir.word(0).into())
    }

    /// Most small tables hold configuration that steers packets alike, and finding it again for
    /// each would cost more than the rest of the bucket prefetch. Any value of the map is safe to use.
    fn guess_or_look_up(&self, state: &State, bucket_pass: &BucketPass<'c>) -> Value<'c> {
        let (ir, last) = (self.ir, self.ir.variable(self.ir.ptr_type()));
        ir.at_start_of(bucket_pass.start, || _ = ir.store(last, ir.null(), None));
        ir.merge(|merge| {
            let guess = ir.load_ptr(last, Load::Private, None);
            merge.give_if(ir.and(bucket_pass.guesses, ir.not(ir.is_null(guess))), guess, Odds::Unknown);
            let found = self.lookup(state).unwrap_or(ir.null());
            ir.store(last, found, None);
            found
        })
    }

    /// For `bpf_fib_lookup`, in the trie that the runner's last lookup of that family ended with.
    fn prefetch_route(&self, state: &State, bucket_pass: &BucketPass<'c>) {
        let (ir, family) = (self.ir, self.key_bytes(state, 0, 1));
        for (v6, number) in [(false, libc::AF_INET), (true, libc::AF_INET6)] {
            ir.when(ir.compare(family, EQ, number as u64), Odds::Unknown, || {
                self.prefetch_first_line(&self.route_trie(v6), Helper::FibLookup, state, bucket_pass);
            });
        }
    }

    fn prefetch_first_line(
        &self,
        map: &KnownMap<'c>,
        helper: Helper,
        state: &State,
        bucket_pass: &BucketPass<'c>,
    ) {
        let ir = self.ir;
        let Probe { bucket: line, tag } = match map.def.kind.storage() {
            Storage::Array => {
                return ir.prefetch(ir.offset(map.base, self.cpu_value_offset(map, self.array_index(state))));
            }
            Storage::Table => self.probe(map, &self.key_words(map, state)),
            _ => {
                let offset = if helper == Helper::FibLookup { RouteCache::DESTINATION } else { 4 };
                let (bucket, _) = self.root_cell(map, self.trie_address(map, state, offset));
                Probe { bucket, tag: ir.int_type(32).const_zero() }
            }
        };
        ir.prefetch(line);
        let mut shapes = bucket_pass.shapes.borrow_mut();
        let position = shapes
            .iter()
            .position(|shape| (shape.def, shape.index) == (map.def, map.index))
            .unwrap_or_else(|| {
                shapes.push(Shape { def: map.def, index: map.index, call: (self.pc, helper, state.clone()) });
                shapes.len() - 1
            });
        let field = |offset| ir.field(bucket_pass.saved, offset);
        ir.store(field(offset_of!(PrefetchState, line)), line, None);
        ir.store(field(offset_of!(PrefetchState, tag)), tag, None);
        ir.store(
            field(offset_of!(PrefetchState, shape)),
            ir.int_type(32).const_int(position as u64 + 1, false),
            None,
        );
        if map.index.is_none() {
            ir.store(field(offset_of!(PrefetchState, map)), map.base, None);
        }
    }

    /// Prefetches the entry that a saved state's line leads to, with no branch on what the line holds.
    fn prefetch_entry(&self, saved: Ptr<'c>, shapes: &[Shape]) {
        let ir = self.ir;
        let (done, field) = (ir.block("followed"), |offset| ir.field(saved, offset));
        let cases: Vec<_> = (1..=shapes.len() as u64).map(|shape| (shape, ir.block("entry"))).collect();
        ir.switch(ir.load(32, field(offset_of!(PrefetchState, shape)), Load::Private, None), &cases, done);
        for ((_, block), Shape { def, index, call: (pc, helper, state) }) in cases.iter().zip(shapes) {
            self.attribute_to_helper(self.scopes[0], Place::of(self.program(), *pc), *helper, state);
            ir.enter(*block);
            let base = index.map_or_else(
                || ir.load_ptr(field(offset_of!(PrefetchState, map)), Load::Private, None),
                |index| self.shared.map(index),
            );
            let (map, line) = (
                KnownMap { index: *index, ..KnownMap::like(*def, base) },
                ir.load_ptr(field(offset_of!(PrefetchState, line)), Load::Private, None),
            );
            if def.kind.storage() == Storage::Trie {
                let cell = ir.load(32, line, Load::Hint, None);
                let entry = self.entry_offset(&map, ir.and(cell, u64::from(CELL_INDEX)));
                let is_node = ir.compare(cell, UGE, u64::from(CELL_NODE));
                self.prefetch_entry_lines(&map, ir.select(is_node, self.node_offset(&map, cell), entry));
            } else {
                let tag = ir.load(32, field(offset_of!(PrefetchState, tag)), Load::Private, None);
                let word = self.likely_slot(&map, &Probe { bucket: line, tag }, None);
                self.prefetch_table_entry(&map, ir.and(word, self.index_mask(&map)));
            }
            ir.jump(done);
        }
        ir.enter(done);
    }
}
