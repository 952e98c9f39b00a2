//! Plans a hot path from the traces of some packets.
//!
//! [`replay`] turns each trace into the blocks that it ran, and [`tree`] merges those into a tree of the
//! frequent paths. [`stages`] then picks the lookups that are worth starting early for the whole burst, and
//! [`dependences`] finds the few instructions that each of them needs.
//!
//! An early stage only prefetches and leaves hints. The last stage runs the whole program in packet order, and
//! checks a hint before it uses it. So no mistake of an early stage can change a result.

mod dependences;
mod replay;
mod stages;
mod text;
mod tree;

use std::collections::BTreeSet;

pub use stages::{EarlySearch, EarlyWork, Stage};
pub use text::location;
pub use tree::{Inner, Node, Site};
use uxdp_vm::{Event, Outline, Profile};

use crate::analysis::{Code, Effort, Graph, State};

/// A plan without stages is compiled only if this share of the packets would finish on it.
const LEAST_COVERAGE: f64 = 0.25;

pub struct Plan {
    /// The general code, in which a packet goes on after a side exit.
    pub graph: Graph,
    /// The root is the first, and each comes after its parent.
    pub nodes: Vec<Node>,
    pub early_searches: Vec<EarlySearch>,
    /// The early stages.
    pub stages: Vec<Stage>,
    /// How many hints each packet has.
    pub hints: usize,
}

impl Plan {
    /// The plan for a profile and the code that it refers to, unless there is nothing to gain.
    pub fn new(profile: &Profile) -> Option<(Self, Code<'_>)> {
        let start = |event: &Event<usize>| if let Event::TailCall(start) = event { *start } else { None };
        let callees: BTreeSet<_> = profile.traces.iter().flatten().filter_map(start).collect();
        let mut tail_calls = BTreeSet::new();
        // A replay stops at a tail call that the graph does not follow yet, so each round sees further.
        let (code, graph, traces) = loop {
            let code = Code::with_callees(&profile.program, Effort::Thorough, &callees, tail_calls.clone());
            code.regions(0).is_empty().then_some(())?;
            let (graph, known) = (Graph::build(&code, 0, State::of_program()), tail_calls.len());
            let replay = |trace| replay::replay(&code, &graph, trace, &mut tail_calls);
            let traces: Vec<_> = profile.traces.iter().map(Vec::as_slice).map(replay).collect();
            if tail_calls.len() == known {
                break (code, graph, traces);
            }
        };
        let nodes = tree::grow(&code, &graph, &traces);
        let mut plan = Self { graph, nodes, early_searches: Vec::new(), stages: Vec::new(), hints: 0 };
        if profile.allows_stages {
            plan.add_stages(&code);
        }
        (plan.share(|_| true) >= LEAST_COVERAGE || !plan.stages.is_empty()).then_some((plan, code))
    }

    /// The indices of the nodes from `node` up to the root.
    fn way_up(&self, node: usize) -> impl Iterator<Item = usize> + Clone {
        std::iter::successors(Some(node), |node| self.nodes[*node].parent)
    }

    /// Those nodes themselves.
    fn path(&self, node: usize) -> impl Iterator<Item = &Node> + Clone {
        self.way_up(node).map(|node| &self.nodes[node])
    }

    /// The share of the packets that finish on a path whose nodes all pass `test`.
    fn share(&self, test: impl Fn(&Node) -> bool) -> f64 {
        let ends =
            (0..self.nodes.len()).filter(|end| self.nodes[*end].finishes && self.path(*end).all(&test));
        ends.map(|end| self.nodes[end].packets).sum::<usize>() as f64 / self.nodes[0].packets.max(1) as f64
    }

    pub fn outline(&self, code: &Code<'_>) -> Outline {
        Outline {
            text: self.text(code),
            coverage: self.share(|_| true),
            fully_planned: self.share(|node| !node.is_opaque),
            staged: self.early_searches.iter().map(|early_search| early_search.pc).collect(),
        }
    }
}
