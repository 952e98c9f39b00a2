//! The control flow of one native function, with the state at each block.
//!
//! Subprograms and callbacks are expanded at each call, so that what the caller knows of its
//! pointers carries through. Past a budget, a function is compiled once on its own instead.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use uxdp_core::insn::{MAX_CALL_DEPTH, Op};
use uxdp_vm::helpers::Helper;

use super::{Abstract, Code, Detail, State};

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
        let activations = vec![Activation { caller: None, start, depth: 0 }];
        let mut graph = Self {
            activations,
            blocks: BTreeMap::from([(entry, state)]),
            edges: HashSet::new(),
            expansions: HashMap::new(),
            size: code.function(start).len(),
        };
        let mut pending = BTreeSet::from([entry]);
        while let Some(block) = pending.pop_first() {
            for (next, state) in graph.successors(code, block) {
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

    fn expand(&mut self, code: &Code<'_>, call: Point, start: usize) -> Option<Point> {
        let depth = self.activations[call.activation].depth + 1;
        self.expansions.entry((call, start)).or_insert_with(|| {
            (depth < MAX_CALL_DEPTH && code.may_expand(start, self.size)).then(|| {
                self.size += code.function(start).len();
                self.activations.push(Activation { caller: Some(call), start, depth });
                self.activations.len() - 1
            })
        });
        self.expansion(call, start)
    }

    /// Calls `visit` for each instruction of a block up to the one that ends it, and returns that
    /// one, or none where the block runs into the next, with its state.
    pub fn walk(
        &self,
        code: &Code<'_>,
        block: Point,
        mut visit: impl FnMut(Point, &State),
    ) -> (Point, State, Option<(Op, Option<Helper>)>) {
        let (mut here, mut state) = (block, self.blocks[&block].clone());
        loop {
            let (op, helper) = code.at(here.pc);
            let transfers = match op {
                Op::Helper { .. } | Op::Kfunc { .. } => {
                    matches!(helper, None | Some(Helper::TailCall | Helper::Loop | Helper::ForEach))
                }
                Op::Jump { .. }
                | Op::Branch { .. }
                | Op::MayGoto { .. }
                | Op::Call { .. }
                | Op::Exit
                | Op::Continuation
                | Op::Invalid => true,
                _ => false,
            };
            if transfers {
                return (here, state, Some((op, helper)));
            }
            visit(here, &state);
            state.step(op, helper, code.program);
            here.pc += op.slots();
            if code.is_leader(here.pc) {
                return (here, state, None);
            }
        }
    }

    fn successors(&mut self, code: &Code<'_>, block: Point) -> Vec<(Point, State)> {
        let (here, state, end) = self.walk(code, block, |_, _| {});
        let next = here.at(here.pc + 1);
        match end {
            None => vec![(here, state)],
            Some((Op::Jump { target }, _)) => vec![(here.at(target), state)],
            Some((Op::Branch { target, .. } | Op::MayGoto { target }, _)) => {
                vec![(here.at(target), state.clone()), (next, state)]
            }
            Some((Op::Call { start }, _)) => match self.expand(code, here, start) {
                Some(entry) => vec![(entry, state.clone().entering(&state.args()))],
                None => vec![(
                    next,
                    state.after_unknown_call(Abstract::ANYTHING).with_high_half(Abstract::ANYTHING),
                )],
            },
            Some((Op::Exit, _)) => self.returns(code, here, state),
            Some((_, Some(Helper::TailCall))) => {
                let state = state.returning(Abstract::NUMBER);
                [vec![(next, state.clone())], self.returns(code, here, state)].concat()
            }
            Some((_, Some(helper))) => match state.reg(2).detail {
                Detail::Function { start } if self.expand(code, here, start).is_some() => {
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
