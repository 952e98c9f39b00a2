//! Coverage as an lcov tracefile.

use std::collections::BTreeMap;
use std::io::{self, Write};

use uxdp_core::Plain;

use crate::{Coverage, Covered, Line};

/// The counts of one source file, over all programs.
#[derive(Default)]
struct File {
    /// Each one's line and calls.
    functions: BTreeMap<String, (u32, u64)>,
    lines: BTreeMap<u32, u64>,
    branches: BTreeMap<u32, Vec<[u64; 2]>>,
}

/// Without BTF the program stands for a file, and its instructions for lines, from 1.
fn locate<'a>(files: &'a mut BTreeMap<String, File>, program: &Covered, line: &Line) -> (&'a mut File, u32) {
    let file = files.entry(line.file.clone().unwrap_or(program.source.name.clone())).or_default();
    (file, line.number + u32::from(line.file.is_none()))
}

impl File {
    fn write(&self, name: &str, out: &mut dyn Write) -> io::Result<()> {
        let summary = |out: &mut dyn Write, kind: &str, counts: Vec<u64>| {
            writeln!(
                out,
                "{kind}F:{}\n{kind}H:{}",
                counts.len(),
                counts.iter().filter(|count| **count > 0).count()
            )
        };
        writeln!(out, "TN:\nSF:{name}")?;
        self.functions.iter().try_for_each(|(name, (line, _))| writeln!(out, "FN:{line},{name}"))?;
        self.functions.iter().try_for_each(|(name, (_, calls))| writeln!(out, "FNDA:{calls},{name}"))?;
        summary(out, "FN", self.functions.values().map(|(_, calls)| *calls).collect())?;
        for (line, branches) in &self.branches {
            for ((block, ways), way) in
                branches.iter().enumerate().flat_map(|branch| [(branch, 0), (branch, 1)])
            {
                let count = if *ways == [0; 2] { "-".into() } else { ways[way].to_string() };
                writeln!(out, "BRDA:{line},{block},{way},{count}")?;
            }
        }
        summary(out, "BR", self.branches.values().flatten().flatten().copied().collect())?;
        self.lines.iter().try_for_each(|(line, count)| writeln!(out, "DA:{line},{count}"))?;
        summary(out, "L", self.lines.values().copied().collect())?;
        writeln!(out, "end_of_record")
    }
}

impl Coverage {
    /// A branch's way 0 is the jump.
    pub fn write_lcov(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut files = BTreeMap::new();
        for program in &self.programs {
            for (line, count) in program.lines() {
                let (file, number) = locate(&mut files, program, line);
                *file.lines.entry(number).or_default() += count;
            }
            for (branch, line) in
                program.branches.iter().filter_map(|branch| Some((branch, program.source.line(branch.pc)?)))
            {
                let (file, number) = locate(&mut files, program, line);
                file.branches.entry(number).or_default().push([branch.taken, branch.not_taken]);
            }
            for (start, name) in &program.source.listing.functions {
                let Some(line) = program.source.line(*start) else { continue };
                let (file, number) = locate(&mut files, program, line);
                file.functions.entry(Plain(name).to_string()).or_insert((number, 0)).1 +=
                    program.calls[*start];
            }
        }
        files.iter().try_for_each(|(name, file)| file.write(name, out))
    }
}
