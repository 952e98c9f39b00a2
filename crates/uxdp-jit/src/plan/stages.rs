//! Chooses the searches that early stages work ahead for, and the stage of each.
//!
//! A search goes in the first stage that can have its key. One whose key depends on a prefetched search's result
//! goes in the stage after that one's.

use std::collections::{HashMap, HashSet};

use uxdp_core::insn::Op;
use uxdp_maps::layout::Layout;
use uxdp_maps::{MapDef, Storage};
use uxdp_vm::helpers::Helper;
use uxdp_vm::{RouteCache, Search};

use super::dependences::{Definitions, GIVEN, Id, NEVER, NodePc, OPAQUE, Steps};
use super::replay::is_search;
use super::{Inner, Node, Plan, Site};
use crate::analysis::{Code, Instruction, Maps, Point, State, common_shape};

const MAX_STAGES: usize = 3;
const MAX_EARLY_SEARCHES: usize = 16;
/// Searches that touch less stay in the first-level cache.
const LEAST_FOOTPRINT: usize = 24 << 10;
const CACHE_LINE: usize = 64;
/// A stage costs every packet, so a search must be on the way of one in this many: in the first stage, and in later ones.
const RAREST: [usize; 2] = [32, 8];

/// What an early stage does for a search.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EarlyWork {
    /// It prefetches the element, or the bucket.
    Prefetch,
    /// It prefetches the bucket or the trie's cell, and then goes through the burst again to prefetch the entries.
    PrefetchEntry,
    /// It looks in a small table, because a later key depends on that.
    LookUp,
}

/// The early work for one call, on all the paths that have the call.
pub struct EarlySearch {
    pub pc: usize,
    pub helper: Helper,
    /// At the call.
    pub state: State,
    /// The shape of its maps.
    pub def: MapDef,
    pub stage: usize,
    pub work: EarlyWork,
    /// Which of a packet's hints gets the table's slot that probably has the key.
    pub hint: Option<usize>,
}

#[derive(Default)]
pub struct Stage {
    /// The instructions that it runs.
    pub places: HashSet<NodePc>,
    /// The nodes that have them, and those on the way.
    pub nodes: HashSet<usize>,
}

/// A search in the tree, before its early work is known.
struct Call {
    place: NodePc,
    point: Point,
    helper: Helper,
    state: State,
    def: MapDef,
}

/// An instruction, the maps that it searches, and whether it looks for IPv6 routes.
type CallSite = (Point, Maps, bool);
/// The searches of all paths together.
type Totals = HashMap<CallSite, Site>;

impl Call {
    fn maps(&self) -> Maps {
        if self.helper == Helper::FibLookup { Maps::default() } else { self.state.reg(1).maps }
    }

    fn call_site(&self) -> CallSite {
        (self.point, self.maps(), self.def == RouteCache::trie(true))
    }

    /// The early work that would pay, if its key can be had.
    fn work(&self, total: &Site) -> Option<EarlyWork> {
        let (keys, hits, count) = (estimate_keys(&total.searches), total.hits(), total.searches.len());
        let entries = total.searches.iter().map(|search| search.entries as usize).max().unwrap_or(0);
        // An inner map's capacity is not known.
        let lines =
            |bytes: u64| if self.maps().inner == 0 { keys.min(bytes as usize / CACHE_LINE) } else { keys };
        let (layout, capacity) = (Layout::of(&self.def), u64::from(self.def.max_entries));
        let is_update = self.helper == Helper::MapUpdate;
        let (footprint, follows) = match self.def.kind.storage() {
            Storage::Array => (lines(capacity * layout.stride), false),
            _ if entries == 0 && !is_update => (0, false),
            Storage::Table => {
                (lines(capacity * 8) + if hits > 0 { keys.min(entries) } else { 0 }, hits * 10 > count)
            }
            _ => (2 * keys.min(entries), true),
        };
        let pays = footprint * CACHE_LINE >= LEAST_FOOTPRINT && total.repeats * 2 < count;
        pays.then_some(if follows { EarlyWork::PrefetchEntry } else { EarlyWork::Prefetch })
    }
}

/// How many different keys the traffic has, from how many the sample has once and twice (the Chao1 estimator).
fn estimate_keys(searches: &[Search]) -> usize {
    let mut counts = HashMap::<_, usize>::new();
    searches.iter().for_each(|search| *counts.entry(search.key).or_default() += 1);
    let [once, twice] = [1, 2].map(|times| counts.values().filter(|count| **count == times).count());
    counts.len() + once * once.saturating_sub(1) / (2 * (twice + 1))
}

impl Plan {
    /// The searches of each node that compiled code can make by itself.
    fn calls(&self, code: &Code<'_>) -> HashMap<NodePc, Call> {
        let mut calls = HashMap::new();
        for (index, node) in self.nodes.iter().enumerate() {
            self.graph.walk(code, node.block, &node.state, |point, state| {
                let (Some(site), Some(helper)) = (node.sites.get(&point.pc), code.at(point.pc).1) else {
                    return;
                };
                let def = match helper {
                    Helper::FibLookup => Some(RouteCache::trie(
                        2 * site.searches.iter().filter(|search| search.is_v6).count() > site.searches.len(),
                    )),
                    _ => common_shape(state.reg(1).maps, code.program),
                };
                let place = (index, point.pc);
                calls
                    .extend(def.map(|def| (place, Call { place, point, helper, state: state.clone(), def })));
            });
        }
        calls
    }

    fn site(&self, (node, pc): NodePc) -> &Site {
        &self.nodes[node].sites[&pc]
    }

    pub(super) fn add_stages(&mut self, code: &Code<'_>) {
        let (calls, mut totals) = (self.calls(code), Totals::new());
        for call in calls.values() {
            let (total, site) = (totals.entry(call.call_site()).or_default(), self.site(call.place));
            total.searches.extend(&site.searches);
            total.repeats += site.repeats;
        }
        let mut scheduler = Scheduler {
            plan: self,
            code,
            calls: &calls,
            totals: &totals,
            steps: Steps::new(),
            chosen: Vec::new(),
        };
        let mut pending = vec![(0, Definitions::at_entry(), GIVEN)];
        while let Some((node, definitions, forks)) = pending.pop() {
            pending.extend(scheduler.visit(node, definitions, forks).into_iter().rev());
        }
        let Scheduler { steps, chosen, .. } = scheduler;

        let mut shared = HashMap::new();
        for stage in 0..MAX_STAGES {
            let mut roots = Vec::new();
            for (place, _, work, root) in chosen.iter().filter(|(_, own, ..)| *own == stage) {
                roots.extend(self.assign(&calls[place], stage, *work, &mut shared).then_some(*root));
            }
            if roots.is_empty() {
                break;
            }
            let places = steps.closure(roots);
            let mut lookups: Vec<_> = places.iter().filter_map(|place| calls.get(place)).collect();
            lookups.sort_by_key(|call| call.place);
            for call in lookups.into_iter().filter(|call| call.def.kind.storage() == Storage::Table) {
                let site = self.site(call.place);
                if site.early_search.is_none() && 2 * site.hits() >= site.searches.len() {
                    self.assign(call, stage, EarlyWork::LookUp, &mut shared);
                }
            }
            let nodes = places.iter().flat_map(|(node, _)| self.way_up(*node)).collect();
            self.stages.push(Stage { nodes, places });
        }
    }

    /// Gives a search its early work, unless there are too many. Paths share one, but the rounds of a loop do not.
    fn assign(
        &mut self,
        call: &Call,
        stage: usize,
        work: EarlyWork,
        shared: &mut HashMap<(CallSite, usize, usize), usize>,
    ) -> bool {
        let Call { place: (node, pc), helper, def, .. } = *call;
        let round = self.path(node).filter(|other| other.block == self.nodes[node].block).count();
        let key = (call.call_site(), round, stage);
        if !shared.contains_key(&key) && self.early_searches.len() < MAX_EARLY_SEARCHES {
            let has_hint = helper == Helper::MapLookup
                && def.kind.storage() == Storage::Table
                && work != EarlyWork::Prefetch;
            shared.insert(key, self.early_searches.len());
            self.early_searches.push(EarlySearch {
                pc,
                helper,
                state: call.state.clone(),
                def,
                stage,
                work,
                hint: has_hint.then_some(self.hints),
            });
            self.hints += usize::from(has_hint);
        }
        self.nodes[node].sites.entry(pc).or_default().early_search = shared.get(&key).copied();
        shared.contains_key(&key)
    }
}

/// A walk down the tree that finds each search's stage.
struct Scheduler<'a> {
    plan: &'a Plan,
    code: &'a Code<'a>,
    calls: &'a HashMap<NodePc, Call>,
    totals: &'a Totals,
    steps: Steps,
    /// Each search that gets early work, with its stage, the work, and the step that stands for all that it needs.
    chosen: Vec<(NodePc, usize, EarlyWork, Id)>,
}

impl Scheduler<'_> {
    /// Steps through a node. `forks` stands for the branches that tell its path from the others. Returns the same for its children.
    fn visit(
        &mut self,
        index: usize,
        mut definitions: Definitions,
        forks: Id,
    ) -> Vec<(usize, Definitions, Id)> {
        let (Plan { graph, nodes, .. }, code) = (self.plan, self.code);
        let node = &nodes[index];
        if matches!(node.inner, Some((Inner::Loop, _))) {
            return self.pass_over(node, None, definitions, forks);
        }
        let (here, state, last) = graph.walk(code, node.block, &node.state, |here, state| {
            let place = (index, here.pc);
            match code.at(here.pc) {
                (_, Some(helper)) if is_search(helper) => {
                    let result =
                        self.calls.get(&place).map_or(OPAQUE, |call| self.search(call, &definitions, forks));
                    definitions.write_buffers(helper, state, code.program, OPAQUE);
                    definitions.set_result(result);
                }
                (_, Some(helper)) => definitions.helper(&mut self.steps, place, helper, state, code.program),
                (op, None) => definitions.instruction(&mut self.steps, place, op, state, code.program),
            }
        });
        let (place, steps) = ((index, here.pc), &mut self.steps);
        let decision = match (last, &node.inner) {
            (Some(call), _) if node.is_opaque => {
                return self.pass_over(node, Some((here, call, state)), definitions, forks);
            }
            (Some((op, _)), Some((_, arms))) => {
                let arms = graph.instructions(code, arms).into_iter().map(|(_, (op, _), state)| (op, state));
                let instructions: Vec<_> = [(op, state.clone())].into_iter().chain(arms).collect();
                definitions.arms(steps, place, &instructions);
                GIVEN
            }
            (Some((op @ (Op::Branch { .. } | Op::MayGoto { .. }), _)), _) => {
                definitions.guard(steps, place, op, &state)
            }
            (Some((_, Some(Helper::TailCall))), _) => definitions.add_guard(
                steps,
                place,
                [&definitions.pointer(steps, 2)[..], &[definitions.reg(3)]].concat(),
            ),
            _ => GIVEN,
        };
        let children = node.children.iter().enumerate().map(|(rank, child)| {
            // A stage assumes the most frequent successor, without the test, if 7/8 of the packets go there.
            // Half is enough if the first stage cannot have the condition.
            let eighths = if steps.stage(decision) == 0 { 7 } else { 4 };
            let is_assumed = rank == 0 && 8 * nodes[*child].packets >= eighths * node.packets;
            let (mut definitions, entry) = (definitions.clone(), nodes[*child].block);
            if last.is_some_and(|(_, helper)| helper.is_some()) && entry.activation == here.activation {
                definitions.set_result(GIVEN);
            }
            if let (Some((op @ Op::Branch { target, .. }, _)), None) = (last, &node.inner)
                && target != here.pc + 1
            {
                definitions.learn_length(decision, op, &state, entry.pc == target);
            }
            definitions.move_to(graph.activations[entry.activation].depth);
            (*child, definitions, if is_assumed { forks } else { steps.add(None, vec![forks, decision]) })
        });
        children.collect()
    }

    /// Steps over a node's loop, or its `call`, which the plan does not see into. A stage leaves that code out, and
    /// goes on where most packets do.
    fn pass_over(
        &mut self,
        node: &Node,
        call: Option<(Point, Instruction, State)>,
        mut definitions: Definitions,
        forks: Id,
    ) -> Vec<(usize, Definitions, Id)> {
        let (Plan { graph, nodes, .. }, code) = (self.plan, self.code);
        let inner = node.inner.iter().flat_map(|(_, blocks)| graph.instructions(code, blocks));
        for (here, instruction, state) in inner.chain(call) {
            let is_own = here.activation == node.block.activation;
            let calls_unknown = graph.calls_unknown(here, instruction, &state);
            definitions.leave_out(instruction, &state, code.program, (is_own, calls_unknown));
        }
        definitions.lose_guards(&self.steps);
        let is_usual = |child: &&usize| {
            let Node { packets, block, .. } = nodes[**child];
            2 * packets >= node.packets && block.activation == node.block.activation
        };
        Vec::from_iter(node.children.first().filter(is_usual).map(|child| (*child, definitions, forks)))
    }

    /// Decides on a search's early work, and returns the step of its result.
    fn search(&mut self, call: &Call, definitions: &Definitions, forks: Id) -> Id {
        let (key, size, total) = (call.state.reg(2), call.def.key_size, &self.totals[&call.call_site()]);
        let work = call.work(total);
        let needs = match call.helper {
            // It never hit and gets no prefetch, so a stage assumes a miss and needs no key.
            _ if work.is_none() && self.plan.site(call.place).hits() == 0 => Vec::new(),
            Helper::FibLookup => definitions.memory(&self.steps, 2, key, RouteCache::DESTINATION, size - 4),
            _ => {
                [definitions.memory(&self.steps, 2, key, 0, size), definitions.pointer(&self.steps, 1).into()]
                    .concat()
            }
        };
        let step = self.steps.add(Some(call.place), needs);
        let root = self.steps.add(None, vec![step, forks]);
        let stage = self.steps.stage(root);
        let is_frequent = total.searches.len() * RAREST[stage.min(1)] >= self.plan.nodes[0].packets;
        let available = match work {
            Some(work) if stage < MAX_STAGES && is_frequent => {
                self.chosen.push((call.place, stage, work, root));
                stage + 1
            }
            // To wait for a large map in an early stage would gain nothing.
            Some(_) => NEVER,
            None => self.steps.stage(step),
        };
        if call.helper == Helper::MapLookup { self.steps.add_result(step, available) } else { OPAQUE }
    }
}
