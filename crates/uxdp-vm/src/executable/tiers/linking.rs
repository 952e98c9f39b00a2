//! Joins a program and those that it often tail-calls, so that one hot path can run through them all.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use uxdp_core::insn::Op;
use uxdp_core::{MAX_MAPS, Relocated, Result};
use uxdp_maps::{Map, possible_cpus};

use crate::Code;
use crate::checked::{Callee, Event, Interpreter, Trace};
use crate::executable::Profile;
use crate::native::{self, MAX_SIDE_EXITS, symbol};

/// The most programs that are joined to the first.
const MAX_CALLEES: usize = 8;
/// A program is joined if at least one in this many packets goes to it.
const RAREST: usize = 50;

/// What a hot path refers to.
pub struct Imports {
    maps: Vec<Map>,
    /// With where each starts. Holding them keeps other code from taking their addresses.
    callees: Vec<(usize, Arc<Callee>)>,
    /// For each CPU, how many packets have taken each side exit.
    pub side_exits: Box<[AtomicU64]>,
}

/// The callees that are worth joining, from the shortest to the longest.
fn frequent_callees(traces: &[Trace]) -> Vec<Arc<Callee>> {
    let mut counts = Vec::<(&Arc<Callee>, usize)>::new();
    for event in traces.iter().flatten() {
        let Event::TailCall(Some(callee)) = event else { continue };
        match counts.iter_mut().find(|(known, _)| Arc::ptr_eq(known, callee)) {
            Some((_, count)) => *count += 1,
            None => counts.push((callee, 1)),
        }
    }
    counts.retain(|(callee, count)| callee.stack_size.is_some() && count * RAREST >= traces.len());
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let mut callees: Vec<_> =
        counts.into_iter().take(MAX_CALLEES).map(|(callee, _)| callee.clone()).collect();
    callees.sort_by_key(|callee| callee.interpreter.program.insns.len());
    callees
}

impl Imports {
    /// Those of one program alone.
    pub fn of(program: &Interpreter) -> Self {
        let side_exits = (0..possible_cpus() as usize * MAX_SIDE_EXITS).map(|_| AtomicU64::new(0)).collect();
        Self { maps: program.maps.clone(), callees: Vec::new(), side_exits }
    }

    /// The profile of some traces of `first`. Callees are joined to it only if `joins`.
    pub fn profile(first: &Interpreter, stack_size: usize, traces: &[Trace], joins: bool) -> (Self, Profile) {
        let (mut imports, mut program, mut stack_size) = (Self::of(first), first.program.clone(), stack_size);
        for callee in frequent_callees(traces).into_iter().filter(|_| joins) {
            if let Some(start) = imports.append(&mut program, &callee.interpreter) {
                stack_size = stack_size.max(callee.stack_size.unwrap_or(0));
                imports.callees.push((start, callee));
            }
        }
        let start_of = |callee: &Arc<Callee>| {
            imports.callees.iter().find(|(_, known)| Arc::ptr_eq(known, callee)).map(|(start, _)| *start)
        };
        let resolve = |event: &Event<_>| match *event {
            Event::TailCall(Some(ref callee)) => start_of(callee).map(|start| Event::TailCall(Some(start))),
            Event::TailCall(None) => Some(Event::TailCall(None)),
            Event::Branch(is_taken) => Some(Event::Branch(is_taken)),
            Event::Search(search) => Some(Event::Search(search)),
            Event::Call => Some(Event::Call),
            Event::Return => Some(Event::Return),
        };
        let traces = traces.iter().map(|trace| trace.iter().map_while(resolve).collect()).collect();
        (imports, Profile { program, stack_size, traces, allows_stages: true })
    }

    /// Adds a program to the end of `all`, and returns where it starts, unless they have too many maps together.
    fn append(&mut self, all: &mut Relocated, callee: &Interpreter) -> Option<usize> {
        let (own, start) = (&callee.program, all.insns.len());
        let place = |maps: &[Map], map: &Map| maps.iter().position(|known| known.id() == map.id());
        let new: Vec<_> =
            own.maps.iter().zip(&callee.maps).filter(|(_, map)| place(&self.maps, map).is_none()).collect();
        (self.maps.len() + new.len() <= MAX_MAPS).then_some(())?;
        for (spec, map) in new {
            all.maps.push(spec.clone());
            self.maps.push(map.clone());
        }
        for (mut insn, op) in own.insns.iter().copied().zip(own.ops()) {
            match op {
                Op::Map { map, .. } | Op::MapValue { map, .. } => {
                    insn.imm = place(&self.maps, &callee.maps[map])? as i32
                }
                Op::Kfunc { index } => insn.imm = (all.kfuncs.len() + index) as i32,
                _ => {}
            }
            all.insns.push(insn);
        }
        all.kfuncs.extend_from_slice(&own.kfuncs);
        // Only one object's source lines can be kept, and the longest program comes last.
        if all.btf != own.btf {
            (all.btf, all.functions, all.lines) = (own.btf.clone(), Vec::new(), Vec::new());
        }
        for mut function in own.functions.iter().copied() {
            function.start += start as u32;
            all.functions.push(function);
        }
        for mut line in own.lines.iter().copied() {
            line.start += start as u32;
            all.lines.push(line);
        }
        Some(start)
    }

    /// Binds the object file of a hot path through `program`.
    pub fn link(self: &Arc<Self>, object: Vec<u8>, program: &Relocated) -> Result<Arc<Code>> {
        let import = |name: &str| match name.strip_prefix(symbol::CALLEE) {
            Some(start) => {
                Some(self.callees.iter().find(|(known, _)| start.parse() == Ok(*known))?.1.address)
            }
            None if name == symbol::SIDE_EXITS => Some(self.side_exits.as_ptr() as usize),
            None => native::import(name, &self.maps),
        };
        Code::load(object, &self.maps, Some(program), import, Some(self.clone()))
    }
}
