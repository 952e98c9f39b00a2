//! A plan, for people.

use std::cmp::Reverse;

use uxdp_core::insn::Op;
use uxdp_core::{Plain, Relocated};
use uxdp_maps::Storage;
use uxdp_vm::helpers::Helper;

use super::{EarlySearch, EarlyWork, Inner, Node, Plan};
use crate::analysis::{Code, State};

/// The most paths that are listed.
const MAX_PATHS: usize = 12;

/// An instruction's file and line, and its position.
pub fn location(program: &Relocated, pc: usize) -> String {
    match program.source(pc) {
        Some(source) => format!(
            "{}:{} (instruction {pc})",
            Plain(source.file.rsplit('/').next().unwrap_or_default()),
            source.line
        ),
        None => format!("instruction {pc}"),
    }
}

fn call(program: &Relocated, pc: usize, helper: Helper, state: &State) -> String {
    let maps = if helper == Helper::FibLookup { String::new() } else { state.reg(1).maps.names(program) };
    format!("{}({}) at {}", helper.name(), Plain(&maps), location(program, pc))
}

fn percent(part: usize, whole: usize) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

impl EarlySearch {
    fn describe(&self, program: &Relocated) -> String {
        let work = match (self.work, self.def.kind.storage()) {
            (EarlyWork::LookUp, _) => "find the slot",
            (_, Storage::Array) => "prefetch the element",
            (EarlyWork::Prefetch, _) => "prefetch the bucket",
            (EarlyWork::PrefetchEntry, Storage::Table) => "prefetch the bucket, then the entry,",
            (EarlyWork::PrefetchEntry, _) => "prefetch the nodes, then the entry,",
        };
        format!("{work} of {}", call(program, self.pc, self.helper, &self.state))
    }
}

impl Plan {
    pub(super) fn text(&self, code: &Code<'_>) -> String {
        let packets = self.nodes[0].packets;
        let mut ends: Vec<_> =
            (0..self.nodes.len()).filter(|node| self.nodes[*node].children.is_empty()).collect();
        ends.sort_by_key(|end| Reverse(self.nodes[*end].packets));
        let mut lines =
            vec![format!("{:.1}% of {packets} packets finish on the hot path", 100.0 * self.share(|_| true))];
        for (number, end) in (1..).zip(ends.iter().take(MAX_PATHS)) {
            lines.extend(self.describe_path(code, number, *end));
        }
        lines.extend(
            ends.len()
                .checked_sub(MAX_PATHS)
                .filter(|more| *more > 0)
                .map(|more| format!("and {more} rarer paths")),
        );
        for (index, stage) in self.stages.iter().enumerate() {
            lines.push(format!("stage {}: {} instructions", index + 1, stage.places.len()));
            let early_searches =
                self.early_searches.iter().filter(|early_search| early_search.stage == index);
            lines.extend(
                early_searches.map(|early_search| format!("  {}", early_search.describe(code.program))),
            );
        }
        lines.push(format!("stage {}: the paths, in packet order\n", self.stages.len() + 1));
        lines.join("\n")
    }

    fn describe_path(&self, code: &Code<'_>, number: usize, end: usize) -> Vec<String> {
        let (program, mut path) = (code.program, Vec::from_iter(self.path(end)));
        path.reverse();
        let (mut lines, mut instructions, mut guards) = (Vec::new(), 0, 0);
        for (step, Node { block, state, sites, inner, .. }) in path.iter().enumerate() {
            let (here, _, last) = self.graph.walk(code, *block, state, |here, state| {
                instructions += 1;
                let (Some(site), Some(helper)) = (sites.get(&here.pc), code.at(here.pc).1) else { return };
                let stage = site.early_search.map(|early_search| {
                    format!(", begun in stage {}", self.early_searches[early_search].stage + 1)
                });
                let hits = percent(site.hits(), site.searches.len());
                lines.push(format!(
                    "  {}: {hits} of the keys were there{}",
                    call(program, here.pc, helper, state),
                    stage.unwrap_or_default()
                ));
            });
            instructions += usize::from(last.is_some());
            match (last, inner) {
                (_, Some((Inner::Loop | Inner::Callback, _))) => {
                    lines.push(format!("  a loop at {}", location(program, here.pc)))
                }
                (Some((Op::Branch { .. }, _)), None) => guards += 1,
                (Some((_, Some(Helper::TailCall))), _) => {
                    let next = path.get(step + 1).map(|node| node.block);
                    lines.extend(next.filter(|entry| entry.activation != here.activation).map(|entry| {
                        format!(
                            "  a tail call of {} at {}",
                            Plain(&program.function_name(entry.pc)),
                            location(program, here.pc)
                        )
                    }));
                }
                _ => {}
            }
        }
        let (share, rest) = (
            percent(self.nodes[end].packets, self.nodes[0].packets),
            if self.nodes[end].finishes { "" } else { ", then the general code" },
        );
        [
            vec![format!(
                "path {number}: {share} of the packets, {instructions} instructions, {guards} guard{}{rest}",
                if guards == 1 { "" } else { "s" }
            )],
            lines,
        ]
        .concat()
    }
}
