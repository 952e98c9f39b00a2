//! The tree of the frequent paths. A block appears once for each path to it, so each copy knows what came before.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};

use uxdp_core::insn::{Alu, Op};
use uxdp_vm::Search;
use uxdp_vm::helpers::Helper;

use super::replay::BlockTrace;
use crate::analysis::{Code, Detail, Graph, Kinds, Point, State};

/// A path is hot if at least one in this many packets takes it.
const RAREST: usize = 128;
/// The most instructions in the tree.
const BUDGET: usize = 3000;
/// A loop stays a loop if it has more rounds than this.
const MAX_UNROLLED: usize = 32;
/// A loop without a search also stays a loop if it has more different numbers of rounds than this.
const MAX_ROUND_COUNTS: usize = 3;
/// The most instructions in the arms of a branch that joins again.
const MAX_ARMS: usize = 24;

/// Blocks that lie between a node and its children, and are compiled as general code is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Inner {
    /// The short arms of a branch that goes both ways. To fork there would double all that follows.
    Arms,
    /// A loop. The node's own block is one of its blocks.
    Loop,
    /// The callback of `bpf_loop` or `bpf_for_each_map_elem`.
    Callback,
}

/// A search on a hot path.
#[derive(Default)]
pub struct Site {
    pub searches: Vec<Search>,
    /// How many of them were for a key that the same packet had searched for before.
    pub repeats: usize,
    /// What an early stage does for it, as an index into the plan's early searches.
    pub early_search: Option<usize>,
}

impl Site {
    pub fn hits(&self) -> usize {
        self.searches.iter().filter(|search| search.is_hit).count()
    }

    pub fn is_always_empty(&self) -> bool {
        self.searches.iter().all(|search| search.entries == 0)
    }
}

/// A block on a hot path.
pub struct Node {
    pub block: Point,
    /// At the start of the block.
    pub state: State,
    pub parent: Option<usize>,
    /// From the most frequent.
    pub children: Vec<usize>,
    /// How many of the profile's packets got here.
    pub packets: usize,
    /// Whether the program ends here.
    pub finishes: bool,
    /// Whether code runs here that the plan does not see into.
    pub is_opaque: bool,
    pub inner: Option<(Inner, BTreeSet<Point>)>,
    /// By position.
    pub sites: BTreeMap<usize, Site>,
}

/// A trace, and the index of one of its visits.
type Member<'a> = (&'a BlockTrace, usize);

/// Grows the tree from the root, always by the block that the most packets ran.
pub fn grow(code: &Code<'_>, graph: &Graph, traces: &[BlockTrace]) -> Vec<Node> {
    let (loops, least) = (kept_loops(graph, traces), traces.len().div_ceil(RAREST).max(1));
    let root = Point { activation: 0, pc: 0 };
    let members: Vec<Member<'_>> =
        traces.iter().filter(|trace| !trace.visits.is_empty()).map(|trace| (trace, 0)).collect();
    // Of equally frequent candidates the newest comes first, so that one path is completed before the next.
    let mut queue = BinaryHeap::from([(members.len(), 0)]);
    let mut candidates = vec![Some((None, root, graph.blocks[&root].clone(), members))];
    let (mut nodes, mut size) = (Vec::<Node>::new(), 0);
    while let Some((parent, block, state, members)) =
        queue.pop().and_then(|(_, index)| candidates[index].take())
    {
        let kept_loop = loops.iter().find(|blocks| blocks.contains(&block));
        let (node, successors) = make_node(code, graph, (parent, block, state), &members, kept_loop);
        let inner = node.inner.iter().flat_map(|(_, blocks)| blocks);
        let len: usize =
            inner.chain([&block]).map(|block| code.end_of_block(block.pc).0 + 1 - block.pc).sum();
        if size + len > BUDGET && parent.is_some() {
            continue;
        }
        for (next, members) in
            onwards(&node, &members).into_iter().filter(|(_, members)| members.len() >= least)
        {
            let state = successors.get(&next).unwrap_or(&graph.blocks[&next]).clone();
            queue.push((members.len(), candidates.len()));
            candidates.push(Some((Some(nodes.len()), next, state, members)));
        }
        size += len;
        nodes.push(node);
    }
    link(nodes)
}

/// Returns the node, and the states of its successors where they are known better than in general.
fn make_node(
    code: &Code<'_>,
    graph: &Graph,
    (parent, block, state): (Option<usize>, Point, State),
    members: &[Member<'_>],
    kept_loop: Option<&BTreeSet<Point>>,
) -> (Node, BTreeMap<Point, State>) {
    let (here, after, last) = graph.walk(code, block, &state, |_, _| {});
    let mut node = Node {
        block,
        state,
        parent,
        children: Vec::new(),
        packets: members.len(),
        finishes: matches!(last, Some((Op::Exit, _))) && graph.caller(here.activation).is_none(),
        is_opaque: matches!(last, Some((Op::Call { start }, _)) if graph.expansion(here, start).is_none()),
        inner: None,
        sites: BTreeMap::new(),
    };
    if let Some(blocks) = kept_loop {
        (node.inner, node.is_opaque) = (Some((Inner::Loop, blocks.clone())), true);
        return (node, BTreeMap::new());
    }
    for (trace, index) in members {
        for (order, (pc, search)) in trace.visits[*index].searches.iter().enumerate() {
            let earlier = trace.visits[..*index].iter().flat_map(|visit| &visit.searches);
            let mut earlier = earlier.chain(&trace.visits[*index].searches[..order]);
            let site = node.sites.entry(*pc).or_default();
            site.repeats += usize::from(earlier.any(|(_, other)| other.key == search.key));
            site.searches.push(*search);
        }
    }
    if let Some((_, Some(Helper::Loop | Helper::ForEach))) = last {
        // The callback's blocks were analysed for the general state of this one.
        let callback = graph.reachable(block, true, |point| point.activation != block.activation);
        (node.inner, node.is_opaque, node.state) =
            (Some((Inner::Callback, callback)), true, graph.blocks[&block].clone());
        return (node, BTreeMap::new());
    }
    let is_mixed =
        last.is_some_and(|(op, _)| is_about_numbers(op, &after)) && onwards(&node, members).len() > 1;
    let mut successors = BTreeMap::new();
    join_into(&mut successors, graph.successors(code, here, after, last));
    match is_mixed.then(|| join_arms(code, graph, here, successors.clone())).flatten() {
        Some((arms, joined)) => (Node { inner: Some((Inner::Arms, arms)), ..node }, joined),
        None => (node, successors),
    }
}

fn join_into(states: &mut BTreeMap<Point, State>, more: Vec<(Point, State)>) {
    for (point, state) in more {
        states.entry(point).and_modify(|known| _ = known.absorb(&state)).or_insert(state);
    }
}

/// The members by the block that they run after a node and its inner blocks.
fn onwards<'a>(node: &Node, members: &[Member<'a>]) -> BTreeMap<Point, Vec<Member<'a>>> {
    let is_inner = |block| node.inner.as_ref().is_some_and(|(_, blocks)| blocks.contains(&block));
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &(trace, index) in members {
        if let Some(next) = (index + 1..trace.visits.len()).find(|next| !is_inner(trace.visits[*next].block))
        {
            groups.entry(trace.visits[next].block).or_default().push((trace, next));
        }
    }
    groups
}

/// The arms of the branch at `branch` and the one block at which they meet, if they are short and only compute numbers.
fn join_arms(
    code: &Code<'_>,
    graph: &Graph,
    branch: Point,
    mut ahead: BTreeMap<Point, State>,
) -> Option<(BTreeSet<Point>, BTreeMap<Point, State>)> {
    let (mut arms, mut size, mut position, mut is_plain) = (BTreeSet::new(), 0, branch.pc, true);
    while ahead.len() > 1 {
        let (block, state) = ahead.pop_first().filter(|(block, _)| block.pc > position)?;
        let (here, state, last) = graph
            .walk(code, block, &state, |here, state| is_plain &= is_about_numbers(code.at(here.pc).0, state));
        (size, position) = (size + here.pc + 1 - block.pc, block.pc);
        (is_plain && size <= MAX_ARMS && last.is_none_or(|(op, _)| is_about_numbers(op, &state)))
            .then_some(())?;
        join_into(&mut ahead, graph.successors(code, here, state, last));
        arms.insert(block);
    }
    Some((arms, ahead))
}

/// Whether an instruction neither makes nor tests a pointer, and calls nothing.
fn is_about_numbers(op: Op, state: &State) -> bool {
    match op {
        Op::Alu { op, dst, src, .. } => {
            state.operand(src).is_number() && (op == Alu::Move || state.reg(dst).is_number())
        }
        Op::Branch { left, right, .. } => state.reg(left).is_number() && state.operand(right).is_number(),
        Op::Load { from, .. } => state.loaded(from).is_number(),
        Op::Store { to, src, .. } => {
            let address = state.address(to);
            let is_placed = address.pointees() == Kinds::STACK && address.detail != Detail::Unknown;
            state.operand(src).is_number()
                && (is_placed || address.pointees().is_within(Kinds::PACKET.with(Kinds::VALUE)))
        }
        Op::Endian { .. } | Op::Constant { .. } | Op::Jump { .. } => true,
        _ => false,
    }
}

/// The blocks of each loop that is not worth unrolling.
fn kept_loops(graph: &Graph, traces: &[BlockTrace]) -> Vec<BTreeSet<Point>> {
    // For each block, how many traces ran it how often.
    let (mut rounds, mut searching) = (BTreeMap::<Point, HashMap<usize, usize>>::new(), BTreeSet::new());
    let sample = traces.iter().step_by(traces.len().div_ceil(8 * RAREST).max(1));
    for trace in sample.clone() {
        let mut visits = HashMap::<_, usize>::new();
        for visit in &trace.visits {
            *visits.entry(visit.block).or_default() += 1;
            searching.extend((!visit.searches.is_empty()).then_some(visit.block));
        }
        // A trace that was cut short may have had any number.
        let count = |count| if count > 1 && !trace.is_whole { usize::MAX } else { count };
        visits.into_iter().for_each(|(block, visits)| {
            *rounds.entry(block).or_default().entry(count(visits)).or_default() += 1
        });
    }
    let (least, mut loops) = (sample.count().div_ceil(RAREST), Vec::<BTreeSet<_>>::new());
    for (block, counts) in rounds {
        let is_long = counts
            .iter()
            .filter(|(count, _)| **count > MAX_UNROLLED)
            .map(|(_, traces)| traces)
            .sum::<usize>()
            >= least;
        let is_varied = counts.values().filter(|traces| **traces >= least).count() > MAX_ROUND_COUNTS;
        if (is_long || is_varied) && !loops.iter().any(|blocks| blocks.contains(&block)) {
            let blocks = &graph.reachable(block, true, |_| true) & &graph.reachable(block, false, |_| true);
            loops.extend((is_long || blocks.is_disjoint(&searching)).then_some(blocks));
        }
    }
    loops
}

/// Drops the branches that lead to neither an end nor a search, and gives each node its children.
fn link(nodes: Vec<Node>) -> Vec<Node> {
    let mut is_useful = vec![false; nodes.len()];
    for (index, node) in nodes.iter().enumerate().rev() {
        is_useful[index] |= node.finishes || !node.sites.is_empty() || node.parent.is_none();
        if let Some(parent) = node.parent {
            is_useful[parent] |= is_useful[index];
        }
    }
    let (mut kept, mut new_index) = (Vec::<Node>::new(), HashMap::new());
    for (index, node) in nodes.into_iter().enumerate().filter(|(index, _)| is_useful[*index]) {
        let (parent, own) = (node.parent.map(|parent| new_index[&parent]), kept.len());
        parent.into_iter().for_each(|parent: usize| kept[parent].children.push(own));
        new_index.insert(index, own);
        kept.push(Node { parent, ..node });
    }
    let packets: Vec<_> = kept.iter().map(|node| node.packets).collect();
    kept.iter_mut().for_each(|node| node.children.sort_by_key(|child| Reverse(packets[*child])));
    kept
}
