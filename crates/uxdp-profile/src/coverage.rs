//! From probes' counts to branches, lookups, lines and paths.

use std::cmp::Reverse;
use std::collections::HashMap;

use uxdp_core::Plain;
use uxdp_core::insn::{Op, helper};
use uxdp_dataplane::{Counted, PathCounts};
use uxdp_vm::edges::Edge;

use crate::{Line, Source};

const TAIL_CALL: Op = Op::Helper { number: helper::TAIL_CALL };

/// A conditional jump.
pub struct Branch {
    /// Its instruction.
    pub pc: usize,
    /// How often it jumped.
    pub taken: u64,
    /// How often it did not.
    pub not_taken: u64,
}

/// A call that looks a key up.
pub struct Lookup {
    /// Its instruction.
    pub pc: usize,
    /// Its map's name.
    pub map: String,
    /// How often it found a value.
    pub hits: u64,
    /// How often it did not.
    pub misses: u64,
}

/// One program's counts.
pub struct Covered {
    /// The program.
    pub source: Source,
    /// In the instructions' order.
    pub branches: Vec<Branch>,
    /// Likewise.
    pub lookups: Vec<Lookup>,
    /// How often each instruction ran.
    executed: Vec<u64>,
    /// How often the function that starts at each was called.
    pub(crate) calls: Vec<u64>,
    first_probe: usize,
}

/// One turn of a path.
#[derive(Clone, Copy)]
pub struct Step {
    /// A place in [`Coverage::programs`].
    pub program: usize,
    /// The instruction.
    pub pc: usize,
    /// What happened there.
    pub turn: Edge,
    /// Whether some other path does not have it.
    pub is_telling: bool,
}

/// The turns that some packets took, each the first time.
pub struct Path {
    /// Their number.
    pub packets: u64,
    /// What the program returned.
    pub code: u32,
    /// The first enters the program.
    pub steps: Vec<Step>,
}

/// What instrumented programs did.
pub struct Coverage {
    /// Those that the workers run come first.
    pub programs: Vec<Covered>,
    /// The commonest first.
    pub paths: Vec<Path>,
    /// The packets on paths beyond [`MAX_PATHS`](uxdp_vm::edges::MAX_PATHS).
    pub unlisted: u64,
    /// Whether some packets ran in a newer program, and are not counted.
    pub is_partial: bool,
}

impl Covered {
    fn new(Counted { listing, first_probe, lookups }: Counted, probes: &[u64]) -> Self {
        let (source, own) = (Source::new(listing), probes.get(first_probe..).unwrap_or_default());
        let count =
            |pc: usize, turn: Edge| own.get(Edge::ALL.len() * pc + turn as usize).copied().unwrap_or(0);
        let len = source.ops.len();
        let branches =
            (0..len).filter(|pc| matches!(source.ops[*pc], Op::Branch { .. } | Op::MayGoto { .. }));
        let branches = branches
            .map(|pc| Branch { pc, taken: count(pc, Edge::Yes), not_taken: count(pc, Edge::No) })
            .collect();
        let lookup = |(pc, map)| Lookup {
            pc,
            map: Plain(map).to_string(),
            hits: count(pc, Edge::Yes),
            misses: count(pc, Edge::No),
        };
        let (lookups, calls) = (
            lookups.into_iter().map(lookup).collect(),
            (0..len).map(|pc| count(pc, Edge::Entered)).collect(),
        );
        let (mut covered, mut executed) =
            (Self { source, branches, lookups, executed: Vec::new(), calls, first_probe }, vec![0; len]);
        for (pc, turn) in (0..len)
            .flat_map(|pc| Edge::ALL.map(|turn| (pc, turn)))
            .filter(|(pc, turn)| count(*pc, *turn) > 0)
        {
            covered.run(pc, turn).for_each(|passed| executed[passed] += count(pc, turn));
        }
        covered.executed = executed;
        covered
    }

    /// The instructions that must follow a turn, up to the next that has a choice. A lookup has none.
    fn run(&self, pc: usize, turn: Edge) -> impl Iterator<Item = usize> {
        let ops = &self.source.ops;
        let first = match (ops[pc], turn) {
            (_, Edge::Entered) => Some(pc),
            (Op::Branch { target, .. } | Op::MayGoto { target }, Edge::Yes) => Some(target),
            (Op::Branch { .. } | Op::MayGoto { .. } | TAIL_CALL, _) => Some(pc + 1),
            _ => None,
        };
        let next = |pc: &usize| match *ops.get(*pc)? {
            Op::Jump { target } => Some(target),
            Op::Branch { .. } | Op::MayGoto { .. } | TAIL_CALL | Op::Exit | Op::Invalid => None,
            op => Some(pc + op.slots()),
        };
        std::iter::successors(first, next).take_while(|pc| *pc < ops.len()).take(ops.len())
    }

    /// The lines that a turn leads through. One may repeat.
    pub fn lines_after(&self, pc: usize, turn: Edge) -> impl Iterator<Item = &Line> {
        self.run(pc, turn).filter_map(|pc| self.source.line(pc).filter(|line| line.starts.contains(&pc)))
    }

    /// Each line that has instructions, and how often the busiest part of it ran.
    pub fn lines(&self) -> impl Iterator<Item = (&Line, u64)> {
        self.source
            .lines
            .iter()
            .filter_map(|line| Some((line, line.starts.iter().map(|pc| self.executed[*pc]).max()?)))
    }

    /// The lookup at an instruction.
    pub fn lookup(&self, pc: usize) -> Option<&Lookup> {
        self.lookups.iter().find(|lookup| lookup.pc == pc)
    }

    /// Whether an instruction is a tail call, whose only turn is to fail.
    pub fn is_tail_call(&self, pc: usize) -> bool {
        self.source.ops[pc] == TAIL_CALL
    }
}

impl Coverage {
    /// Works out all that the counts imply.
    pub fn new(PathCounts { programs, probes, mut paths, unlisted, is_partial }: PathCounts) -> Self {
        let programs: Vec<_> = programs.into_iter().map(|program| Covered::new(program, &probes)).collect();
        paths.sort_by(|one, other| (Reverse(one.1), &one.0).cmp(&(Reverse(other.1), &other.0)));
        let mut uses = HashMap::<u32, usize>::new();
        for (_, probes) in paths.iter().filter_map(|(numbers, _)| numbers.split_last()) {
            probes.iter().for_each(|probe| *uses.entry(*probe).or_default() += 1);
        }
        let step = |probe: &u32, entry: &u32| {
            let program = programs.iter().rposition(|program| program.first_probe <= *probe as usize)?;
            let own = *probe as usize - programs[program].first_probe;
            let (pc, turn) = (own / Edge::ALL.len(), Edge::ALL[own % Edge::ALL.len()]);
            (pc < programs[program].source.ops.len()).then(|| Step {
                program,
                pc,
                turn,
                is_telling: uses[probe] < uses[entry],
            })
        };
        let path = |(numbers, packets): &(Box<[u32]>, u64)| {
            let (code, probes) = numbers.split_last()?;
            let entry = probes.first()?;
            Some(Path {
                packets: *packets,
                code: *code,
                steps: probes.iter().map(|probe| step(probe, entry)).collect::<Option<_>>()?,
            })
        };
        Self { paths: paths.iter().filter_map(path).collect(), programs, unlisted, is_partial }
    }

    /// The packets of all paths. One that a redirect's program saw too counts twice.
    pub fn packets(&self) -> u64 {
        self.paths.iter().map(|path| path.packets).sum::<u64>() + self.unlisted
    }
}
