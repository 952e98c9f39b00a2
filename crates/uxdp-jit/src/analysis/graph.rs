//! The control flow of one native function, with the state at each block.
//!
//! Subprograms and callbacks are expanded at each call, so that what the caller knows of its
//! pointers carries through. Past a budget, a function is compiled once on its own instead.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use uxdp_core::insn::{MAX_CALL_DEPTH, Op};
use uxdp_vm::helpers::Helper;

use super::{Abstract, Code, Detail, Instruction, State};

/// An instruction in one expansion of its function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Point {
    pub activation: usize,
    pub pc: usize,
}

impl Point {
    pub fn at(self, pc: usize) -> Self {
        Self { pc, ..self }
    }
}

/// One expansion of a function.
pub struct Activation {
    /// The call that it replaces, unless it is the outermost.
    pub caller: Option<Point>,
    pub start: usize,
    pub depth: usize,
    /// Whether it is another program, which returns in its caller's place.
    is_tail_call: bool,
}

pub struct Graph {
    pub activations: Vec<Activation>,
    /// The state at the start of each block.
    pub blocks: BTreeMap<Point, State>,
    pub edges: HashSet<(Point, Point)>,
    /// The activation for each call and callee, or none where it stays a call.
    expansions: HashMap<(Point, usize), Option<usize>>,
    /// The instructions of all activations.
    size: usize,
}

impl Graph {
    pub fn build(code: &Code<'_>, start: usize, state: State) -> Self {
        let entry = Point { activation: 0, pc: start };
        let activations = vec![Activation { caller: None, start, depth: 0, is_tail_call: false }];
        let mut graph = Self {
            activations,
            blocks: BTreeMap::from([(entry, state)]),
            edges: HashSet::new(),
            expansions: HashMap::new(),
            size: code.function(start).len(),
        };
        let mut pending = BTreeSet::from([entry]);
        while let Some(block) = pending.pop_first() {
            let (here, state, last) = graph.walk(code, block, &graph.blocks[&block], |_, _| {});
            let callees = match (last, state.reg(2).detail) {
                (Some((Op::Call { start }, _)), _)
                | (Some((_, Some(Helper::Loop | Helper::ForEach))), Detail::Function { start }) => {
                    vec![start]
                }
                _ => code.callees(here.pc).filter(|_| last.is_some()).collect(),
            };
            callees.into_iter().for_each(|start| graph.expand(code, here, start));
            for (next, state) in graph.successors(code, here, state, last) {
                graph.edges.insert((block, next));
                if graph.blocks.get_mut(&next).is_none_or(|known| known.absorb(&state)) {
                    graph.blocks.entry(next).or_insert(state);
                    pending.insert(next);
                }
            }
        }
        graph
    }

    /// Where the expansion of `start` for the call at `call` begins, if there is one.
    pub fn expansion(&self, call: Point, start: usize) -> Option<Point> {
        Some(Point { activation: (*self.expansions.get(&(call, start))?)?, pc: start })
    }

    fn expand(&mut self, code: &Code<'_>, call: Point, start: usize) {
        let (depth, is_tail_call) =
            (self.activations[call.activation].depth + 1, code.at(call.pc).1 == Some(Helper::TailCall));
        self.expansions.entry((call, start)).or_insert_with(|| {
            (depth < MAX_CALL_DEPTH && code.may_expand(start, self.size)).then(|| {
                self.size += code.function(start).len();
                self.activations.push(Activation { caller: Some(call), start, depth, is_tail_call });
                self.activations.len() - 1
            })
        });
    }

    /// The call that an activation returns to, and the activation that this call made. They differ after a tail call.
    pub fn caller(&self, activation: usize) -> Option<(Point, usize)> {
        let Activation { caller, is_tail_call, .. } = self.activations[activation];
        if is_tail_call { self.caller(caller?.activation) } else { Some((caller?, activation)) }
    }

    /// The blocks that `block` leads to, or that lead to it, by way of blocks that pass `test`.
    pub fn reachable(&self, block: Point, forwards: bool, test: impl Fn(Point) -> bool) -> BTreeSet<Point> {
        let mut neighbours = HashMap::<_, Vec<_>>::new();
        for (from, to) in self.edges.iter().map(|&(from, to)| if forwards { (from, to) } else { (to, from) })
        {
            neighbours.entry(from).or_default().extend(test(to).then_some(to));
        }
        let (mut found, mut pending) = (BTreeSet::new(), vec![block]);
        while let Some(block) = pending.pop() {
            pending
                .extend(neighbours.remove(&block).into_iter().flatten().filter(|next| found.insert(*next)));
        }
        found
    }

    /// Calls `visit` for each instruction of a block that starts with `state`, up to the one that ends it.
    /// Returns what [`Code::end_of_block`] does, and the state there.
    pub fn walk(
        &self,
        code: &Code<'_>,
        block: Point,
        state: &State,
        mut visit: impl FnMut(Point, &State),
    ) -> (Point, State, Option<Instruction>) {
        let (mut here, mut state, (end, last)) = (block, state.clone(), code.end_of_block(block.pc));
        while here.pc < end {
            let (op, helper) = code.at(here.pc);
            visit(here, &state);
            state.step(op, helper, code.program);
            here.pc += op.slots();
        }
        (here, state, last)
    }

    /// Each instruction of these blocks, with the general state before it.
    pub fn instructions(
        &self,
        code: &Code<'_>,
        blocks: &BTreeSet<Point>,
    ) -> Vec<(Point, Instruction, State)> {
        let mut all = Vec::new();
        for block in blocks {
            let visit = |here: Point, state: &State| all.push((here, code.at(here.pc), state.clone()));
            let (here, state, last) = self.walk(code, *block, &self.blocks[block], visit);
            all.extend(last.map(|last| (here, last, state)));
        }
        all
    }

    /// Whether an instruction runs a subprogram or a callback that is not expanded.
    pub fn calls_unknown(&self, here: Point, instruction: Instruction, state: &State) -> bool {
        match (instruction, state.reg(2).detail) {
            ((Op::Call { start }, _), _)
            | ((_, Some(Helper::Loop | Helper::ForEach)), Detail::Function { start }) => {
                self.expansion(here, start).is_none()
            }
            ((_, helper), _) => matches!(helper, Some(Helper::Loop | Helper::ForEach)),
        }
    }

    /// The blocks that may follow the end of one, with their states.
    pub fn successors(
        &self,
        code: &Code<'_>,
        here: Point,
        state: State,
        last: Option<Instruction>,
    ) -> Vec<(Point, State)> {
        let next = here.at(here.pc + 1);
        match last {
            None => vec![(here, state)],
            Some((Op::Jump { target }, _)) => vec![(here.at(target), state)],
            Some((Op::Branch { target, .. } | Op::MayGoto { target }, _)) => {
                vec![(here.at(target), state.clone()), (next, state)]
            }
            Some((Op::Call { start }, _)) => match self.expansion(here, start) {
                Some(entry) => vec![(entry, state.clone().entering(&state.args()))],
                None => vec![(
                    next,
                    state.after_unknown_call(Abstract::ANYTHING).with_high_half(Abstract::ANYTHING),
                )],
            },
            Some((Op::Exit, _)) => self.returns(code, here, state),
            Some((_, Some(Helper::TailCall))) => {
                let entries = code.callees(here.pc).filter_map(|start| self.expansion(here, start));
                let callees = entries.map(|entry| (entry, state.clone().entering(&[state.reg(1)]))).collect();
                let state = state.returning(Abstract::NUMBER);
                [callees, vec![(next, state.clone())], self.returns(code, here, state)].concat()
            }
            Some((_, Some(helper))) => match state.reg(2).detail {
                Detail::Function { start } if self.expansion(here, start).is_some() => {
                    self.iterations(here, start, helper, state)
                }
                _ => vec![(next, state.after_unknown_call(Abstract::NUMBER))],
            },
            Some(_) => Vec::new(),
        }
    }

    fn returns(&self, code: &Code<'_>, here: Point, state: State) -> Vec<(Point, State)> {
        let Activation { caller: Some(call), start, .. } = self.activations[here.activation] else {
            return Vec::new();
        };
        let (result, high_half) = (state.reg(0), state.reg(2));
        match code.at(call.pc) {
            (_, Some(Helper::TailCall)) => {
                self.returns(code, call, state.leaving().returning(Abstract::NUMBER))
            }
            (_, Some(helper)) => self.iterations(call, start, helper, state.leaving()),
            _ => vec![(call.at(call.pc + 1), state.leaving().returning(result).with_high_half(high_half))],
        }
    }

    /// A callback runs once more, or its loop ends.
    fn iterations(&self, call: Point, start: usize, helper: Helper, state: State) -> Vec<(Point, State)> {
        let again = self
            .expansion(call, start)
            .map(|entry| (entry, state.clone().entering(&state.callback_args(helper))));
        again.into_iter().chain([(call.at(call.pc + 1), state.returning(Abstract::NUMBER))]).collect()
    }
}
