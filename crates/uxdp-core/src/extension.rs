//! Puts whole programs in the place of another program's functions, as the kernel's `freplace` does.
//!
//! The result is one program, so the verifier, the compiler and the hot path need to know nothing of its parts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::asm::Assembler;
use crate::btf::{Btf, Shift};
use crate::insn::Op;
use crate::program::position_or_push;
use crate::{FunctionInfo, LineInfo, LoadError, MAX_INSNS, MAX_MAPS, Relocated};

/// The name of the program that libxdp puts on a hook, and whose functions it replaces with its callers' programs.
pub const DISPATCHER: &str = "xdp_dispatcher";

/// A program, and what identifies each of its maps among those of other programs.
pub struct Part<'a, K> {
    /// The program.
    pub program: &'a Relocated,
    /// One for each of its maps.
    pub maps: Vec<K>,
}

fn callee(op: Op) -> Option<usize> {
    if let Op::Call { start } | Op::Function { start, .. } = op { Some(start) } else { None }
}

impl Relocated {
    /// Whether it is libxdp's dispatcher, whose main function is replaced if it is to run only one program.
    pub fn is_dispatcher(&self) -> bool {
        self.name == DISPATCHER && self.btf.is_some()
    }

    /// The program behind a prologue that falls into it, with the context in r1. A dispatcher is called instead, so
    /// that an extension of its main function leaves the prologue in place.
    pub fn behind(&self, mut prologue: Assembler) -> Self {
        let is_called = self.is_dispatcher();
        if is_called {
            let start = prologue.label();
            prologue.call(start).exit().place(start);
        }
        let mut whole = Self { insns: prologue.finish(), ..self.clone() };
        let (shift, kept) = (whole.insns.len() as u32, usize::from(!is_called));
        whole.insns.extend(&self.insns);
        whole.functions.iter_mut().skip(kept).for_each(|function| function.start += shift);
        whole.lines.iter_mut().skip(kept).for_each(|line| line.start += shift);
        if let Some(mut btf) = self.btf.as_deref().filter(|_| is_called).cloned() {
            whole.describe_functions(&mut btf, false);
            whole.btf = Some(btf.into());
        }
        whole
    }

    fn function_starts(&self) -> BTreeSet<usize> {
        self.ops()
            .into_iter()
            .filter_map(callee)
            .filter(|start| *start < self.insns.len())
            .chain([0])
            .collect()
    }

    /// Makes the references to types and strings fit a BTF that has this program's after others.
    pub(crate) fn shift_types(&mut self, shift: Shift) {
        self.functions.iter_mut().for_each(|info| info.type_id = shift.id(info.type_id));
        for info in &mut self.lines {
            (info.file, info.text) = (shift.string(info.file), shift.string(info.text));
        }
    }

    /// Gives each function a type and a first line, for the kernel wants those of all or none.
    fn describe_functions(&mut self, btf: &mut Btf, is_extension: bool) {
        let starts = self.function_starts().into_iter().map(|start| start as u32);
        for start in starts {
            let known = self.functions.binary_search_by_key(&start, |info| info.start);
            let mut add =
                |is_global| FunctionInfo { start, type_id: btf.add_function(&self.name, is_global) };
            match known {
                Ok(place) if start == 0 && is_extension => self.functions[place] = add(true),
                Ok(_) => {}
                Err(place) => self.functions.insert(place, add(start == 0)),
            }
            if let Err(place) = self.lines.binary_search_by_key(&start, |info| info.start) {
                let file = btf.add_string(&self.name);
                self.lines.insert(place, LineInfo { start, file, text: file, line_and_column: 1 << 10 });
            }
        }
    }

    /// Appends some instructions of another program, with their records.
    fn append(&mut self, from: &Self, range: std::ops::Range<usize>) {
        let base = self.insns.len();
        let moved = |pc: usize| range.contains(&pc).then(|| base + pc - range.start);
        let start = |start: u32| moved(start as usize).map(|pc| pc as u32);
        self.functions.extend(
            from.functions
                .iter()
                .filter_map(|info| Some(FunctionInfo { start: start(info.start)?, ..*info })),
        );
        self.lines.extend(
            from.lines.iter().filter_map(|info| Some(LineInfo { start: start(info.start)?, ..*info })),
        );
        self.poisoned.extend(from.poisoned.iter().filter_map(|(pc, what)| Some((moved(*pc)?, what.clone()))));
        self.insns.extend(&from.insns[range]);
    }
}

/// Whether the kernel lets a program with this licence call its GPL-only helpers.
fn is_gpl(license: &str) -> bool {
    ["GPL", "GPL v2", "GPL and additional rights", "Dual BSD/GPL", "Dual MIT/GPL", "Dual MPL/GPL"]
        .contains(&license)
}

impl<K: Clone + PartialEq> Part<'_, K> {
    /// A copy of the program whose instructions name the maps and kfuncs of `whole`, which gains those that it lacks.
    fn renumbered(&self, whole: &mut Relocated, maps: &mut Vec<K>) -> Relocated {
        let mut copy = self.program.clone();
        for (insn, op) in copy.insns.iter_mut().zip(self.program.ops()) {
            match op {
                Op::Map { map, .. } | Op::MapValue { map, .. } => {
                    insn.imm = position_or_push(maps, self.maps[map].clone()) as i32;
                    whole
                        .maps
                        .extend((whole.maps.len() < maps.len()).then(|| self.program.maps[map].clone()));
                }
                Op::Kfunc { index } => {
                    insn.imm = position_or_push(&mut whole.kfuncs, self.program.kfuncs[index].clone()) as i32
                }
                _ => {}
            }
        }
        copy
    }

    /// The program with `extensions` in place of the functions that start at their keys, and that program's maps.
    /// It has a GPL licence if any part has, so a part that has none must be verified alone as well.
    pub fn extend(&self, extensions: &BTreeMap<usize, Self>) -> Result<(Relocated, Vec<K>), LoadError> {
        let Relocated { ref name, ref license, attach_type, omits_attach_type, .. } = *self.program;
        let licenses = extensions.values().map(|part| &part.program.license);
        let license = licenses.chain([license]).find(|license| is_gpl(license)).unwrap_or(license).clone();
        let mut whole =
            Relocated { name: name.clone(), license, attach_type, omits_attach_type, ..Relocated::default() };
        let (mut btf, mut maps) = (self.program.btf.as_deref().cloned().unwrap_or_default(), Vec::new());
        let mut base = self.renumbered(&mut whole, &mut maps);
        base.describe_functions(&mut btf, false);

        // Each function of the base, with where it starts now.
        let (mut starts, mut moved) = (Vec::from_iter(base.function_starts()), BTreeMap::new());
        if extensions.contains_key(&0) {
            // Nothing calls the others any more, and the verifier refuses code that is never reached.
            starts.truncate(1);
        }
        for (start, end) in starts.iter().zip(starts[1..].iter().chain([&base.insns.len()])) {
            moved.insert(*start, whole.insns.len());
            let Some(extension) = extensions.get(start) else {
                whole.append(&base, *start..*end);
                continue;
            };
            let mut code = extension.renumbered(&mut whole, &mut maps);
            let is_known = |own: &Arc<Btf>| base.btf.as_ref().is_some_and(|known| Arc::ptr_eq(known, own));
            if let Some(own) = code.btf.clone().filter(|own| !is_known(own)) {
                code.shift_types(btf.append(&own));
            }
            code.describe_functions(&mut btf, true);
            whole.append(&code, 0..code.insns.len());
        }
        for (pc, op) in base.ops().into_iter().enumerate() {
            let caller = moved.range(..=pc).next_back().filter(|(start, _)| !extensions.contains_key(start));
            if let Some(((old, new), target)) = caller.zip(callee(op).and_then(|start| moved.get(&start))) {
                let pc = new + pc - old;
                whole.insns[pc].imm = *target as i32 - pc as i32 - 1;
            }
        }
        if maps.len() > MAX_MAPS || whole.insns.len() > MAX_INSNS {
            return Err(
                whole.unsupported("more than 64 maps or 1,000,000 instructions, in all its parts together")
            );
        }
        Ok((Relocated { btf: Some(btf.into()), ..whole }, maps))
    }
}
