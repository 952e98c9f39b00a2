//! A decoded program, and the limits that keep the time to compile it in step with its size.
//!
//! LLVM's time grows faster than a function's length. So subprograms are expanded only while their caller
//! stays short, and a function that is long by itself is cut into regions, which are compiled one by one.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use uxdp_core::Relocated;
use uxdp_core::insn::Op;
use uxdp_vm::helpers::Helper;

/// How much time the compiler spends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// For code that is needed at once, and is replaced if it is used much.
    Quick,
    Thorough,
}

impl Effort {
    /// The most instructions in one native function.
    fn max_function(self) -> usize {
        if self == Self::Quick { 4000 } else { 6000 }
    }

    /// A program with more calls of `bpf_map_lookup_elem` has them stay calls.
    fn max_inlined_lookups(self) -> usize {
        if self == Self::Quick { 96 } else { 192 }
    }
}

/// The instructions in each region of a longer function.
const REGION: usize = 400;
/// How many instructions repeated expansions may add to the whole program.
const EXPANSION_BUDGET: usize = 6000;

/// An operation, and the helper that it calls.
pub type Instruction = (Op, Option<Helper>);

pub struct Code<'a> {
    pub program: &'a Relocated,
    pub ops: Vec<Instruction>,
    /// Whether there are few enough lookups to inline them.
    pub inlines_lookups: bool,
    max_function: usize,
    /// The tail calls that are expanded for a target: their positions, each with the target's.
    tail_calls: BTreeSet<(usize, usize)>,
    /// Where each function starts, and the program's end.
    starts: BTreeSet<usize>,
    leaders: HashSet<usize>,
    expanded: RefCell<HashSet<usize>>,
    budget: Cell<usize>,
}

impl<'a> Code<'a> {
    pub fn new(program: &'a Relocated, effort: Effort) -> Self {
        Self::with_callees(program, effort, &BTreeSet::new(), BTreeSet::new())
    }

    /// For a program that is followed by others, which start at `callees`.
    pub fn with_callees(
        program: &'a Relocated,
        effort: Effort,
        callees: &BTreeSet<usize>,
        tail_calls: BTreeSet<(usize, usize)>,
    ) -> Self {
        let ops: Vec<_> =
            program.ops().into_iter().map(|op| (op, Helper::of(op, program).and_then(Result::ok))).collect();
        let (mut starts, mut leaders) = (callees | &BTreeSet::from([0, ops.len()]), HashSet::new());
        for (op, _) in &ops {
            match *op {
                Op::Call { start } | Op::Function { start, .. } => _ = starts.insert(start),
                Op::Jump { target } | Op::Branch { target, .. } | Op::MayGoto { target } => {
                    _ = leaders.insert(target)
                }
                _ => {}
            }
        }
        let lookups = ops.iter().filter(|(_, helper)| *helper == Some(Helper::MapLookup)).count();
        let (inlines_lookups, expanded) = (lookups <= effort.max_inlined_lookups(), RefCell::default());
        let mut code = Self {
            program,
            ops,
            inlines_lookups,
            max_function: effort.max_function(),
            tail_calls,
            starts,
            leaders,
            expanded,
            budget: EXPANSION_BUDGET.into(),
        };
        let regions: Vec<_> = code.starts.iter().flat_map(|start| code.regions(*start)).collect();
        code.leaders.extend(regions.into_iter().map(|region| region.start));
        code
    }

    /// The instruction at `pc`. Dead code may run past the end.
    pub fn at(&self, pc: usize) -> Instruction {
        self.ops.get(pc).copied().unwrap_or((Op::Invalid, None))
    }

    /// The position of the instruction that ends the block at `pc`, and that instruction. Without one the block
    /// runs into the next, which starts at that position.
    pub fn end_of_block(&self, mut pc: usize) -> (usize, Option<Instruction>) {
        loop {
            let (op, helper) = self.at(pc);
            let transfers = match op {
                Op::Helper { .. } | Op::Kfunc { .. } => {
                    matches!(helper, None | Some(Helper::TailCall | Helper::Loop | Helper::ForEach))
                }
                Op::Jump { .. } | Op::Branch { .. } | Op::MayGoto { .. } | Op::Call { .. } => true,
                _ => matches!(op, Op::Exit | Op::Continuation | Op::Invalid),
            };
            if transfers {
                return (pc, Some((op, helper)));
            }
            pc += op.slots();
            if self.leaders.contains(&pc) {
                return (pc, None);
            }
        }
    }

    /// Where the programs start that the tail call at `pc` is expanded for.
    pub fn callees(&self, pc: usize) -> impl Iterator<Item = usize> {
        self.tail_calls.range((pc, 0)..(pc + 1, 0)).map(|(_, start)| *start)
    }

    /// The functions whose address is taken.
    pub fn callbacks(&self) -> BTreeSet<usize> {
        self.ops
            .iter()
            .filter_map(|(op, _)| if let Op::Function { start, .. } = op { Some(*start) } else { None })
            .collect()
    }

    /// The instructions of the function at `start`.
    pub fn function(&self, start: usize) -> Range<usize> {
        start..self.starts.range(start + 1..).next().copied().unwrap_or(start)
    }

    /// The parts of the function at `start`, or none if it is compiled whole.
    pub fn regions(&self, start: usize) -> Vec<Range<usize>> {
        let whole = self.function(start);
        let is_instruction =
            |pc: &usize| whole.len() > self.max_function && self.at(*pc).0 != Op::Continuation;
        let first_of = |pc: usize| (pc..whole.end).take(2).find(is_instruction);
        let bounds: Vec<_> = whole.clone().step_by(REGION).filter_map(first_of).chain([whole.end]).collect();
        bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    /// Whether to expand the function at `start` into one that has `size` instructions so far.
    pub(super) fn may_expand(&self, start: usize, size: usize) -> bool {
        let len = self.function(start).len();
        let is_affordable = || self.budget.get().checked_sub(len).map(|left| self.budget.set(left)).is_some();
        size + len <= self.max_function && (self.expanded.borrow_mut().insert(start) || is_affordable())
    }
}
