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

/// The most instructions in one native function.
const MAX_FUNCTION: usize = 4000;
/// The instructions in each region of a longer function.
const REGION: usize = 400;
/// How many instructions repeated expansions may add to the whole program.
const EXPANSION_BUDGET: usize = 6000;
/// A program with more calls of `bpf_map_lookup_elem` has them stay calls.
const MAX_INLINED_LOOKUPS: usize = 96;

pub struct Code<'a> {
    pub program: &'a Relocated,
    pub ops: Vec<(Op, Option<Helper>)>,
    /// Whether there are few enough lookups to inline them.
    pub inlines_lookups: bool,
    /// Where each function starts, and the program's end.
    starts: BTreeSet<usize>,
    leaders: HashSet<usize>,
    expanded: RefCell<HashSet<usize>>,
    budget: Cell<usize>,
}

impl<'a> Code<'a> {
    pub fn new(program: &'a Relocated) -> Self {
        let ops: Vec<_> =
            program.ops().into_iter().map(|op| (op, Helper::of(op, program).and_then(Result::ok))).collect();
        let (mut starts, mut leaders) = (BTreeSet::from([0, ops.len()]), HashSet::new());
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
        let (inlines_lookups, expanded) = (lookups <= MAX_INLINED_LOOKUPS, RefCell::default());
        let mut code = Self {
            program,
            ops,
            inlines_lookups,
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
    pub fn at(&self, pc: usize) -> (Op, Option<Helper>) {
        self.ops.get(pc).copied().unwrap_or((Op::Invalid, None))
    }

    pub fn is_leader(&self, pc: usize) -> bool {
        self.leaders.contains(&pc)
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
        let is_instruction = |pc: &usize| whole.len() > MAX_FUNCTION && self.at(*pc).0 != Op::Continuation;
        let first_of = |pc: usize| (pc..whole.end).take(2).find(is_instruction);
        let bounds: Vec<_> = whole.clone().step_by(REGION).filter_map(first_of).chain([whole.end]).collect();
        bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    /// Whether to expand the function at `start` into one that has `size` instructions so far.
    pub(super) fn may_expand(&self, start: usize, size: usize) -> bool {
        let len = self.function(start).len();
        let is_affordable = || self.budget.get().checked_sub(len).map(|left| self.budget.set(left)).is_some();
        size + len <= MAX_FUNCTION && (self.expanded.borrow_mut().insert(start) || is_affordable())
    }
}
