//! What a profiler needs to know of native code.

use serde::{Deserialize, Serialize};
use uxdp_core::Relocated;

/// The source of the instructions from `start` on.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Line {
    pub start: usize,
    pub file: String,
    pub line: u32,
    pub text: String,
}

/// A program, to read.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Listing {
    pub name: String,
    pub insns: Vec<u64>,
    pub maps: Vec<String>,
    pub kfuncs: Vec<String>,
    /// Where each starts and its name, as far as BTF tells.
    pub functions: Vec<(usize, String)>,
    /// In the instructions' order. There are none without BTF.
    pub lines: Vec<Line>,
}

impl Listing {
    /// The listing of a program.
    pub fn of(program: &Relocated) -> Self {
        let line = |info| {
            let source = program.source_of(info)?;
            let (file, text) = (source.file.into(), source.text.trim().into());
            Some(Line { start: info.start as usize, file, line: source.line, text })
        };
        let starts = program.functions.iter().map(|info| info.start as usize);
        Self {
            name: program.name.clone(),
            insns: bytemuck::pod_collect_to_vec(&program.insns),
            maps: program.maps.iter().map(|spec| spec.name.clone()).collect(),
            kfuncs: program.kfuncs.clone(),
            functions: starts.map(|start| (start, program.function_name(start))).collect(),
            lines: program.lines.iter().filter_map(line).collect(),
        }
    }
}

/// One piece of native code.
#[derive(Clone, Serialize, Deserialize)]
pub struct Image {
    /// It rises with each that the process loads, from 1.
    pub serial: u64,
    /// Its outermost function's name and address.
    pub entry: (String, u64),
    /// The program.
    pub listing: Listing,
    /// The compiler's object file, with its debug information.
    #[serde(skip)]
    pub object: Vec<u8>,
}
