//! Lifts a plan's tree. Each node is a copy of its block, and a way that the tree lacks is a side exit.
//!
//! A side exit notes its number and jumps to the general code of the same function. That finds the registers and the
//! stack as the hot path left them, so nothing is undone or run twice.

use std::cell::RefCell;

use inkwell::IntPredicate::EQ;
use uxdp_core::insn::Op;
use uxdp_vm::helpers::Helper;
use uxdp_vm::native::{MAX_SIDE_EXITS, symbol};

use super::Lifter;
use super::stages::EarlyStage;
use crate::analysis::{Instruction, Point, State};
use crate::ir::{Block, Odds, Ptr, Value};
use crate::plan::{EarlySearch, Inner, Node, Plan, Site};

/// Which copy of a block is meant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Version {
    General,
    /// The block of this node.
    Hot(usize),
    /// One of its inner blocks.
    Inner(usize),
}

impl Version {
    pub fn node(self) -> Option<usize> {
        if let Self::Hot(node) | Self::Inner(node) = self { Some(node) } else { None }
    }
}

/// One stage of a plan, for one packet.
pub struct HotPath<'a, 'c> {
    pub plan: &'a Plan,
    /// The packet's hints.
    pub hints: Ptr<'c>,
    pub stage: Stage<'a, 'c>,
}

pub enum Stage<'a, 'c> {
    Early(EarlyStage<'a, 'c>),
    Last {
        /// A variable for the side exit that the packet takes, numbered from 1.
        taken: Ptr<'c>,
        /// The position of each side exit so far.
        exits: &'a RefCell<Vec<usize>>,
    },
}

impl<'a, 'c> Lifter<'a, 'c> {
    /// The node whose own block is being lifted.
    pub(super) fn node(&self) -> Option<&'a Node> {
        if let Version::Hot(node) = self.version { Some(&self.hot?.plan.nodes[node]) } else { None }
    }

    /// What the profile says of the search that is being lifted.
    pub(super) fn site(&self) -> Option<&'a Site> {
        self.node()?.sites.get(&self.pc)
    }

    pub(super) fn early_search(&self) -> Option<&'a EarlySearch> {
        Some(&self.hot?.plan.early_searches[self.site()?.early_search?])
    }

    /// Where the packet's hint for this search is, if it has one.
    pub(super) fn hint(&self) -> Option<Ptr<'c>> {
        Some(self.ir.field(self.hot?.hints, size_of::<u32>() * self.early_search()?.hint?))
    }

    /// How often this search finds its key.
    pub(super) fn hit_odds(&self) -> Odds {
        self.site()
            .map_or(Odds::Unknown, |site| Odds::measured(site.hits(), site.searches.len() - site.hits()))
    }

    fn child(&self, point: Point) -> Option<usize> {
        let nodes = &self.hot?.plan.nodes;
        nodes[self.version.node()?].children.iter().copied().find(|child| nodes[*child].block == point)
    }

    /// Where the present block goes for `point`, if it is on a hot path.
    pub(super) fn hot_successor(&mut self, point: Point) -> Option<Block<'c>> {
        let (hot, node) = self.hot.zip(self.version.node())?;
        if hot.plan.nodes[node].inner.as_ref().is_some_and(|(_, blocks)| blocks.contains(&point)) {
            return Some(self.block_of(Version::Inner(node), point));
        }
        Some(match (self.child(point), &hot.stage) {
            (Some(child), Stage::Early(early)) if !early.stage.nodes.contains(&child) => early.end,
            (Some(child), _) => self.block_of(Version::Hot(child), point),
            (None, Stage::Early(early)) => early.end,
            (None, Stage::Last { .. }) => {
                let general = self.block_of(Version::General, point);
                self.ir.aside(|| {
                    self.note_side_exit();
                    self.ir.jump(general);
                })
            }
        })
    }

    fn note_side_exit(&self) {
        let (ir, Some(HotPath { stage: Stage::Last { taken, exits }, .. })) = (self.ir, self.hot) else {
            return;
        };
        let mut exits = exits.borrow_mut();
        if !exits.contains(&self.pc) && exits.len() < MAX_SIDE_EXITS {
            exits.push(self.pc);
        }
        let exit = exits.iter().position(|pc| *pc == self.pc).unwrap_or(MAX_SIDE_EXITS - 1);
        ir.store(*taken, ir.word(exit as u64 + 1), None);
    }

    /// How often a branch on a hot path goes to `then` and not to `otherwise`.
    pub(super) fn measured_odds(&self, then: Point, otherwise: Point) -> Option<Odds> {
        let (node, nodes) = (self.node().filter(|node| node.inner.is_none())?, &self.hot?.plan.nodes);
        let packets = |point| self.child(point).map_or(0, |child| nodes[child].packets);
        (!node.children.is_empty()).then(|| Odds::measured(packets(then), packets(otherwise)))
    }

    /// Starts a node that is a loop, whose blocks are all inner ones. Tells if it was one. An early stage leaves it out.
    pub(super) fn enter_kept_loop(&mut self) -> bool {
        let Some(Node { block, inner: Some((Inner::Loop, _)), .. }) = self.node() else { return false };
        match self.early_stage().map(|early| (early.end, self.next_in_stage(early))) {
            None => self.go(*block),
            Some((_, Some(next))) => self.go(next),
            Some((end, None)) => self.ir.jump(end),
        }
        true
    }

    /// The most frequent of the present node's children that an early stage has.
    fn next_in_stage(&self, early: &EarlyStage<'_, '_>) -> Option<Point> {
        let child = self.node()?.children.iter().find(|child| early.stage.nodes.contains(child))?;
        Some(self.hot?.plan.nodes[*child].block)
    }

    /// The programs that the hot path goes on in after the tail call at `here`.
    fn hot_callees(&self, here: Point) -> Vec<Point> {
        let nodes = self.hot.map_or(&[][..], |hot| &hot.plan.nodes);
        let entries =
            self.node().into_iter().flat_map(|node| &node.children).map(|child| nodes[*child].block);
        entries.filter(|entry| entry.activation != here.activation).collect()
    }

    /// Goes on in a copy of the program at `target` if the hot path has one. Otherwise the packet leaves the hot path.
    pub(super) fn follow_tail_call(&mut self, here: Point, context: Value<'c>, target: Ptr<'c>) {
        let ir = self.ir;
        for entry in self.hot_callees(here) {
            let (callee, [same, other]) = (
                self.shared.import(&format!("{}{}", symbol::CALLEE, entry.pc)),
                [ir.block("callee"), ir.block("")],
            );
            ir.branch(ir.compare(ir.int(target), EQ, ir.int(callee)), same, other, Odds::Usual);
            ir.enter(same);
            self.start_activation(entry, &[context]);
            ir.enter(other);
        }
        if self.node().is_some() {
            self.note_side_exit();
            self.version = Version::General;
        }
    }

    /// In an early stage, goes on without a decision that the stage does not need. Tells if it did.
    pub(super) fn skip_decision(&mut self, here: Point, state: &State, last: Option<Instruction>) -> bool {
        let (Some(early), Version::Hot(index), Some(node)) = (self.early_stage(), self.version, self.node())
        else {
            return false;
        };
        let is_decision = node.is_opaque
            || matches!(
                last,
                Some((Op::Branch { .. } | Op::MayGoto { .. }, _) | (_, Some(Helper::TailCall)))
            );
        match self.next_in_stage(early) {
            None => {
                self.written = Default::default();
                self.ir.jump(early.end);
            }
            Some(_) if !is_decision || early.stage.places.contains(&(index, here.pc)) => return false,
            Some(next) if last.is_some_and(|(_, helper)| helper.is_some()) => {
                let context = self.reg(state, 1);
                self.set_result(self.ir.word(0));
                self.flush();
                if next.activation == here.activation {
                    self.go(next)
                } else {
                    self.start_activation(next, &[context])
                }
            }
            Some(next) => self.go(next),
        }
        true
    }
}
