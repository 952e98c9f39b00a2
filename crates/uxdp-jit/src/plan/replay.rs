//! From a packet's events to the blocks that it ran.

use std::collections::BTreeSet;

use uxdp_core::insn::Op;
use uxdp_vm::helpers::Helper;
use uxdp_vm::{Event, Search};

use crate::analysis::{Code, Graph, Point};

/// One run of a block.
pub struct Visit {
    pub block: Point,
    /// What its searches found, with their positions.
    pub searches: Vec<(usize, Search)>,
}

/// One packet's blocks, without those of callbacks and of subprograms that stay calls.
pub struct BlockTrace {
    pub visits: Vec<Visit>,
    /// Whether it reaches the program's end.
    pub is_whole: bool,
}

/// Whether a trace has a [`Search`] for each call of this helper.
pub fn is_search(helper: Helper) -> bool {
    matches!(helper, Helper::MapLookup | Helper::MapUpdate | Helper::MapDelete | Helper::FibLookup)
}

/// Follows a trace through the graph. Each tail call that it meets is added to `tail_calls`, with its target.
pub fn replay(
    code: &Code<'_>,
    graph: &Graph,
    trace: &[Event<usize>],
    tail_calls: &mut BTreeSet<(usize, usize)>,
) -> BlockTrace {
    let (mut events, mut visits) = (trace.iter(), Vec::new());
    let mut follow = || {
        let mut block = Point { activation: 0, pc: 0 };
        loop {
            let (end, last) = code.end_of_block(block.pc);
            let (here, next) = (block.at(end), block.at(end + 1));
            let searches = (block.pc..end).filter(|pc| code.at(*pc).1.is_some_and(is_search));
            let found =
                |pc| if let Event::Search(search) = events.next()? { Some((pc, *search)) } else { None };
            visits.push(Visit { block, searches: searches.map(found).collect::<Option<_>>()? });
            block = match last {
                None => here,
                Some((Op::Jump { target }, _)) => here.at(target),
                Some((_, Some(Helper::Loop | Helper::ForEach))) => next,
                Some((Op::Exit, _)) => match graph.caller(here.activation) {
                    Some((call, _)) => {
                        matches!(events.next()?, Event::Return).then(|| call.at(call.pc + 1))?
                    }
                    None => return Some(()),
                },
                Some((op, _)) => match (op, events.next()?) {
                    (Op::Branch { target, .. } | Op::MayGoto { target }, Event::Branch(true)) => {
                        here.at(target)
                    }
                    (_, Event::Branch(false) | Event::TailCall(None)) => next,
                    (_, Event::TailCall(Some(start))) => {
                        tail_calls.insert((here.pc, *start));
                        graph.expansion(here, *start)?
                    }
                    (Op::Call { start }, Event::Call) => match graph.expansion(here, start) {
                        Some(entry) => entry,
                        None => skip_call(&mut events).map(|()| next)?,
                    },
                    _ => return None,
                },
            };
        }
    };
    BlockTrace { is_whole: follow().is_some(), visits }
}

/// Takes the events up to the return of the call that has just begun.
fn skip_call<'a>(events: &mut impl Iterator<Item = &'a Event<usize>>) -> Option<()> {
    let mut depth = 1;
    while depth > 0 {
        match events.next()? {
            Event::Call => depth += 1,
            Event::Return => depth -= 1,
            _ => {}
        }
    }
    Some(())
}
