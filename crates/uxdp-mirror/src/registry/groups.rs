//! Which programs must run in the kernel: those that uxdp cannot run, and all that share state with one there.

use std::collections::HashSet;
use std::sync::Arc;

use uxdp_core::Plain;
use uxdp_core::kernel::KernelProgram;

use super::{Changes, Registry, ServedProgram};
use crate::kernel;
use crate::maps::{Holding, ServedMap};

/// An XDP program or extension that the kernel runs.
#[derive(Clone)]
pub struct KernelBacked {
    pub name: String,
    pub reason: String,
    /// The program alone, if the kernel has it behind steering code or a prologue.
    pub real: Option<Arc<KernelProgram>>,
}

/// A map or program of the kernel, by its id.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Node {
    Map(u32),
    Program(u32),
}

/// Served programs and maps that are tied together, and so can only move to the kernel together.
#[derive(Default)]
pub struct Group {
    pub programs: Vec<Arc<ServedProgram>>,
    pub maps: Vec<Arc<ServedMap>>,
}

impl Group {
    pub fn is_empty(&self) -> bool {
        self.programs.is_empty() && self.maps.is_empty()
    }
}

/// What a map's slots hold.
fn held_by(map: u32) -> impl Iterator<Item = Node> {
    let maps = kernel::inner_maps(map).into_iter().flatten().map(Node::Map);
    maps.chain(kernel::programs_in(map).into_iter().map(Node::Program))
}

impl Registry {
    /// Notes that a served program turns out to need the kernel. Its instance then moves it there.
    pub fn mark_unfit(&self, program: u32, why: &str) {
        self.unfit.lock().entry(program).or_insert_with(|| why.into());
    }

    pub fn is_unfit(&self, program: u32) -> bool {
        self.unfit.lock().contains_key(&program)
    }

    /// The served programs that are unfit, with the reasons.
    pub fn unfit(&self) -> Vec<(u32, String)> {
        let mut unfit = self.unfit.lock().clone();
        unfit.retain(|id, _| self.program(*id).is_some());
        unfit.into_iter().collect()
    }

    pub fn kernel_backed(&self) -> Vec<(u32, KernelBacked)> {
        self.tables.read().kernel_backed.clone().into_iter().collect()
    }

    pub fn add_kernel_backed(&self, id: u32, program: KernelBacked) {
        self.tables.write().kernel_backed.insert(id, program);
    }

    /// The program alone, if the one with this id has it behind steering code or a prologue.
    pub fn real(&self, id: u32) -> Option<Arc<KernelProgram>> {
        let tables = self.tables.read();
        tables
            .programs
            .get(&id)
            .map_or_else(|| tables.kernel_backed.get(&id)?.real.clone(), |program| program.real.clone())
    }

    /// Each pair of a served program or map and what it cannot be apart from.
    fn ties(&self) -> Vec<[Node; 2]> {
        let (mut ties, links) = (Vec::new(), kernel::tracing_links());
        for program in self.programs() {
            let maps = program
                .maps
                .iter()
                .filter(|map| !map.holding.can_be_shared())
                .map(|map| Node::Map(map.description.id));
            let attached = program.attached(&links).into_values().map(Node::Program);
            ties.extend(maps.chain(attached).map(|other| [Node::Program(program.id), other]));
        }
        for map in self.maps().iter().filter(|map| map.holding == Holding::Slots) {
            ties.extend(held_by(map.description.id).map(|held| [Node::Map(map.description.id), held]));
        }
        ties
    }

    /// All that is served and cannot be, if the kernel is to use these maps and to run these programs.
    pub fn group(&self, seeds: impl IntoIterator<Item = Node>) -> Group {
        let (mut pending, mut seen) = (Vec::from_iter(seeds), HashSet::new());
        let (mut group, ties) = (Group::default(), std::cell::LazyCell::new(|| self.ties()));
        while let Some(node) = pending.pop() {
            match node {
                _ if !seen.insert(node) => continue,
                Node::Program(id) if let Some(program) = self.program(id) => group.programs.push(program),
                Node::Program(_) => continue,
                Node::Map(id) => match self.map(id) {
                    Some(map) if map.holding.can_be_shared() => continue,
                    Some(map) => group.maps.push(map),
                    None => {
                        pending.extend(held_by(id));
                        continue;
                    }
                },
            }
            pending.extend(ties.iter().filter(|tie| tie.contains(&node)).flatten());
        }
        group
    }

    /// What the kernel's own programs use, replace or trace of all that is served, each with the reason to give it up.
    /// There is no telling while a change is under way, because a copy that uxdp is loading looks like a foreign program.
    pub fn conflicts(&self) -> Option<Vec<(Vec<Node>, String)>> {
        let _no_changes = self.changes.try_lock()?;
        let mut conflicts = Vec::new();
        for (name, maps) in self.kernel_programs(None) {
            let seeds = Vec::from_iter(maps.into_iter().map(Node::Map));
            conflicts.push((seeds, Self::shares_with(&name)));
        }
        let links = kernel::tracing_links();
        for program in self.programs() {
            let is_foreign = |id: &u32| {
                self.program(*id).is_none()
                    || program.record.as_ref().is_some_and(|record| record.is_callee())
            };
            let extends_foreign =
                links.iter().any(|link| link.program == program.id && self.program(link.target).is_none());
            let bypasses_prologue =
                |start: &usize| *start == 0 && !program.compilation.program().is_dispatcher();
            if extends_foreign
                || program
                    .attached(&links)
                    .iter()
                    .any(|(start, id)| bypasses_prologue(start) || is_foreign(id))
            {
                conflicts.push((vec![Node::Program(program.id)], Self::EXTENDED.into()));
            }
        }
        conflicts.retain(|(seeds, _)| !self.group(seeds.clone()).is_empty());
        Some(conflicts)
    }

    /// Why a program is in the kernel that is tied to another by a link.
    pub const EXTENDED: &str = "a link ties it to a program in the kernel, which extends, traces or calls it";

    /// Why a program is in the kernel that shares state with this one.
    pub fn shares_with(program: &str) -> String {
        format!("it shares state with `{}`, which runs in the kernel", Plain(program))
    }
}

impl Changes<'_> {
    /// Stops serving a group. With `merges`, a program has been writing the kernel's maps, so nothing is deleted there.
    pub fn give_up(&self, group: &Group, reason: &str, merges: bool) {
        let registry = self.registry;
        registry.holding_calls(Vec::from_iter(group.maps.iter().map(|map| map.description.id)), || {
            for map in group.maps.iter().filter(|map| map.holding == Holding::Own) {
                if let Err(error) =
                    if merges && map.replica.is_none() { map.write_over() } else { map.write_back() }
                {
                    log::warn!("the kernel's {map} lacks what programs have written: {error}");
                }
            }
            let tables = &mut *registry.tables.write();
            group.maps.iter().for_each(|map| _ = tables.maps.remove(&map.description.id));
            for program in &group.programs {
                program.record.iter().for_each(|record| record.move_to_kernel());
                tables.programs.remove(&program.id);
                let (name, reason, real) = (program.name().into(), reason.into(), program.real.clone());
                tables.kernel_backed.insert(program.id, KernelBacked { name, reason, real });
            }
        });
    }
}
