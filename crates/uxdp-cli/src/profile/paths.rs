//! Paths, lookups, branches, and the lines that nothing reached.

use std::cmp::Reverse;
use std::io::{self, Write};

use indicatif::HumanCount;
use serde_json::{Value, json};
use uxdp::Action;
use uxdp_profile::{Branch, Coverage, Covered, Line, Lookup, Path, Step};
use uxdp_vm::edges::{Edge, MAX_PATHS};

use super::{located, note_rest};
use crate::report::{percent, table};

/// The most turns that are shown of a path.
const TURNS: usize = 12;

fn each<'a, T: 'a, I: IntoIterator<Item = T>>(
    coverage: &'a Coverage,
    items: impl Fn(&'a Covered) -> I,
) -> Vec<(&'a Covered, T)> {
    coverage
        .programs
        .iter()
        .flat_map(|program| items(program).into_iter().map(move |item| (program, item)))
        .collect()
}

fn unreached(coverage: &Coverage) -> Vec<(&Covered, &Line)> {
    let mut lines =
        each(coverage, |program| program.lines().filter(|(_, count)| *count == 0).map(|(line, _)| line));
    for own in lines.chunk_by_mut(|one, next| std::ptr::eq(one.0, next.0)) {
        own.sort_by_key(|(_, line)| (&line.file, line.number));
    }
    lines
}

/// The label and text of an instruction's line.
fn place(program: &Covered, pc: usize) -> [String; 2] {
    program
        .source
        .line(pc)
        .map_or([format!("insn {pc}"), String::new()], |line| [line.label(), line.text.clone()])
}

/// The next other line after a branch. Whether it jumps says little, since compilers turn conditions round.
fn destination(program: &Covered, pc: usize, turn: Edge) -> Option<String> {
    let own = program.source.line(pc);
    let next = program.lines_after(pc, turn).find(|line| own.is_none_or(|own| !std::ptr::eq(own, *line)));
    let is_near = |next: &Line| own.is_some_and(|own| own.file == next.file);
    next.map(|next| format!("to {}", if is_near(next) { next.number.to_string() } else { next.label() }))
}

/// What happened, in a few words.
fn outcome(program: &Covered, Step { pc, turn, .. }: Step) -> String {
    match (turn, program.lookup(pc)) {
        (Edge::Entered, _) if pc == 0 => format!("enters {}", program.source.name),
        (Edge::Entered, _) => "is called".into(),
        (_, Some(lookup)) => {
            format!("{} {}", if turn == Edge::Yes { "hit in" } else { "miss in" }, lookup.map)
        }
        _ if program.is_tail_call(pc) => "fails".into(),
        _ => destination(program, pc, turn)
            .unwrap_or(if turn == Edge::Yes { "taken" } else { "not taken" }.into()),
    }
}

fn verdict(path: &Path) -> &'static str {
    Action::from_code(path.code).name()
}

/// Shows the tail calls, and the turns that some other path lacks. If there are none, it shows the lookups.
fn show_path(coverage: &Coverage, path: &Path, out: &mut dyn Write) -> io::Result<()> {
    let (share, first) =
        (percent(path.packets as f64 / coverage.packets() as f64), &coverage.programs[path.steps[0].program]);
    writeln!(
        out,
        "\n{share} of packets ({}): {} from `{}`",
        HumanCount(path.packets),
        verdict(path),
        first.source.name
    )?;
    let has_telling = path.steps.iter().any(|step| step.is_telling);
    let is_shown = |step: &&Step| match step.turn {
        Edge::Entered => step.pc == 0,
        _ if has_telling => step.is_telling,
        _ => coverage.programs[step.program].lookup(step.pc).is_some(),
    };
    let row = |step: &Step| {
        (place(&coverage.programs[step.program], step.pc), outcome(&coverage.programs[step.program], *step))
    };
    let rows: Vec<_> = path.steps[1..].iter().filter(is_shown).map(row).collect();
    // The last turns are those that decide the verdict.
    let (earlier, rows) = rows.split_at(rows.len().saturating_sub(TURNS));
    if !earlier.is_empty() {
        writeln!(out, "    after {} turns that --json has", earlier.len())?;
    }
    let [left, middle] = rows.iter().fold([0; 2], |widths, ([label, _], outcome)| {
        [widths[0].max(label.len()), widths[1].max(outcome.len())]
    });
    rows.iter().try_for_each(|([label, text], outcome)| {
        writeln!(out, "    {}", format!("{label:left$}  {outcome:middle$}  {text}").trim_end())
    })
}

fn show_some<const N: usize>(
    titles: [&str; N],
    rows: Vec<[String; N]>,
    limit: usize,
    out: &mut dyn Write,
) -> io::Result<()> {
    let total = rows.len();
    if total > 0 {
        writeln!(out)?;
        table(titles, rows.into_iter().take(limit), out)?;
    }
    note_rest(total, limit, out)
}

pub fn show(coverage: &Coverage, limit: usize, out: &mut dyn Write) -> io::Result<()> {
    let (count, paths) = (|count: u64| HumanCount(count).to_string(), coverage.paths.len());
    if coverage.packets() == 0 {
        return writeln!(out, "no packet came");
    }
    writeln!(
        out,
        "{} packets took {} path{}",
        count(coverage.packets()),
        count(paths as u64),
        if paths == 1 { "" } else { "s" }
    )?;
    if coverage.unlisted > 0 {
        writeln!(
            out,
            "{} of them took others, beyond the {MAX_PATHS} that a worker tells apart",
            count(coverage.unlisted)
        )?;
    }
    coverage.paths.iter().take(limit).try_for_each(|path| show_path(coverage, path, out))?;
    note_rest(paths, limit, out)?;

    let mut lookups =
        each(coverage, |program| program.lookups.iter().filter(|lookup| lookup.hits + lookup.misses > 0));
    lookups.sort_by_key(|(_, lookup)| Reverse(lookup.hits + lookup.misses));
    let row = |(program, lookup): (&Covered, &Lookup)| {
        let ([label, _], share) =
            (place(program, lookup.pc), lookup.hits as f64 / (lookup.hits + lookup.misses) as f64);
        [label, lookup.map.clone(), count(lookup.hits), count(lookup.misses), percent(share)]
    };
    show_some(
        ["LOOKUP", "MAP", ">HITS", ">MISSES", ">HIT RATE"],
        lookups.into_iter().map(row).collect(),
        limit,
        out,
    )?;

    let mut branches = each(coverage, |program| {
        program.branches.iter().filter(|branch| branch.taken + branch.not_taken > 0)
    });
    branches.sort_by_key(|(_, branch)| {
        Reverse((branch.taken.min(branch.not_taken), branch.taken + branch.not_taken))
    });
    let row = |(program, branch): (&Covered, &Branch)| {
        let ([label, text], [jumps, stays]) = (
            place(program, branch.pc),
            [Edge::Yes, Edge::No].map(|turn| destination(program, branch.pc, turn).unwrap_or_default()),
        );
        [label, count(branch.taken), jumps, count(branch.not_taken), stays, text]
    };
    show_some(
        ["BRANCH", ">TAKEN", "", ">NOT TAKEN", "", ""],
        branches.into_iter().map(row).collect(),
        limit,
        out,
    )?;

    let lines = unreached(coverage).into_iter().map(|(_, line)| [line.label(), line.text.clone()]);
    show_some(["NEVER REACHED", ""], lines.collect(), limit, out)
}

pub fn to_json(coverage: &Coverage) -> Value {
    let at = |program: &Covered, pc: usize, mut more: Value| {
        more["instruction"] = pc.into();
        located(&program.source, program.source.line(pc), more)
    };
    let step = |step: &Step| {
        let program = &coverage.programs[step.program];
        let turn = match (step.turn, program.lookup(step.pc)) {
            (Edge::Entered, _) => "entered",
            (Edge::Yes, Some(_)) => "hit",
            (Edge::No, Some(_)) => "miss",
            (Edge::Yes, None) => "taken",
            (Edge::No, None) => "not_taken",
        };
        let line = program.source.line(step.pc).filter(|line| line.file.is_some()).map(|line| line.number);
        json!({ "program": program.source.name, "instruction": step.pc, "line": line, "turn": turn })
    };
    let path = |path: &Path| json!({ "packets": path.packets, "code": path.code, "action": verdict(path), "turns": path.steps.iter().map(step).collect::<Value>() });
    let branch = |(program, branch): (_, &Branch)| {
        at(program, branch.pc, json!({ "taken": branch.taken, "not_taken": branch.not_taken }))
    };
    let lookup = |(program, lookup): (_, &Lookup)| {
        at(program, lookup.pc, json!({ "map": lookup.map, "hits": lookup.hits, "misses": lookup.misses }))
    };
    let line = |(program, line): (&Covered, &Line)| {
        located(&program.source, Some(line), json!({ "instruction": line.instructions.first() }))
    };
    json!({
        "packets": coverage.packets(),
        "unlisted": coverage.unlisted,
        "partial": coverage.is_partial,
        "paths": coverage.paths.iter().map(path).collect::<Value>(),
        "branches": each(coverage, |program| &program.branches).into_iter().map(branch).collect::<Value>(),
        "lookups": each(coverage, |program| &program.lookups).into_iter().map(lookup).collect::<Value>(),
        "unreached": unreached(coverage).into_iter().map(line).collect::<Value>(),
    })
}
