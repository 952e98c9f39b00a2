//! A program's instructions, by source line. All text from here on is safe to print.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use uxdp_core::Plain;
use uxdp_core::insn::{Op, decode};
use uxdp_vm::Listing;

use crate::disassembly;

/// A line of the source or, without BTF, one instruction.
pub struct Line {
    /// Its file, unless it is an instruction.
    pub file: Option<String>,
    /// The line's number, or the instruction's.
    pub number: u32,
    /// It is empty if BTF lacks it.
    pub text: String,
    /// The instructions that its records cover.
    pub instructions: Vec<usize>,
    /// The first of each record. The others may have had no line of their own.
    pub(crate) starts: Vec<usize>,
}

impl Line {
    /// Such as `nat.c:42`, or `insn 17`.
    pub fn label(&self) -> String {
        match &self.file {
            Some(file) => format!("{}:{}", file.rsplit('/').next().unwrap_or_default(), self.number),
            None => format!("insn {}", self.number),
        }
    }
}

/// A program.
pub struct Source {
    /// Its name.
    pub name: String,
    /// In the order of their first instructions.
    pub lines: Vec<Line>,
    pub(crate) ops: Vec<Op>,
    pub(crate) listing: Listing,
    /// Each instruction's place in `lines`.
    line_of: Vec<Option<usize>>,
    /// By the file and line that debug information gives.
    places: HashMap<(PathBuf, u32), usize>,
}

impl Source {
    pub(crate) fn new(listing: Listing) -> Self {
        let ops = decode(bytemuck::cast_slice(&listing.insns), listing.maps.len(), listing.kfuncs.len());
        let (name, line_of) = (Plain(&listing.name).to_string(), vec![None; ops.len()]);
        let mut source = Self { name, lines: Vec::new(), ops, listing, line_of, places: HashMap::new() };
        let (records, mut present) = (std::mem::take(&mut source.listing.lines), None);
        let mut upcoming = records.iter().peekable();
        for pc in 0..source.ops.len() {
            if source.ops[pc] == Op::Continuation {
                continue;
            }
            while let Some(record) = upcoming.next_if(|record| record.start <= pc) {
                let line = *present.insert(source.place(&Plain(&record.file).to_string(), record.line));
                source.lines[line].text = Plain(record.text.replace('\t', " ")).to_string();
                source.lines[line].starts.push(pc);
            }
            if records.is_empty() {
                let (line, text) =
                    (source.place(&source.name.clone(), pc as u32 + 1), source.instruction(pc));
                source.lines[line] =
                    Line { file: None, number: pc as u32, text, instructions: Vec::new(), starts: vec![pc] };
                present = Some(line);
            }
            source.line_of[pc] = present;
            if let Some(line) = present {
                source.lines[line].instructions.push(pc);
            }
        }
        source
    }

    /// The place in [`Self::lines`] for a debug location, which from IR may be a line without instructions.
    pub(crate) fn place(&mut self, file: &str, number: u32) -> usize {
        *self.places.entry((Path::new(file).into(), number)).or_insert_with(|| {
            let (text, instructions, starts) = Default::default();
            self.lines.push(Line { file: Some(file.into()), number, text, instructions, starts });
            self.lines.len() - 1
        })
    }

    /// The line that an instruction is of.
    pub fn line(&self, pc: usize) -> Option<&Line> {
        self.lines.get((*self.line_of.get(pc)?)?)
    }

    /// An instruction's text.
    pub fn instruction(&self, pc: usize) -> String {
        Plain(disassembly::text(self.ops[pc], &self.listing)).to_string()
    }
}
