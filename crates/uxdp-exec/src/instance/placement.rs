//! Moves programs to the kernel for good, with all that share state with them, when uxdp cannot run them faithfully.

use std::sync::Arc;
use std::time::Duration;

use uxdp_core::Plain;
use uxdp_core::kernel::{sys, wait_for_programs};
use uxdp_dataplane::Switch;
use uxdp_dataplane::switch::Gate;
use uxdp_maps::{MapDef, MapKind};
use uxdp_mirror::{DispatchTable, Group, Node};

use super::Instance;

/// How long a move waits for a burst.
const BURST_TIMEOUT: Duration = Duration::from_secs(2);

/// The newest ids of the kernel's programs and links. While they stay the same, no conflict can have come from outside.
#[derive(Default, PartialEq)]
pub struct Newest([u32; 2]);

impl Newest {
    fn after(&self) -> Self {
        let last = |command, id| {
            std::iter::successors(Some(id), |id| sys::next_id(command, *id).ok()).last().unwrap_or(id)
        };
        Self([last(sys::PROG_GET_NEXT_ID, self.0[0]), last(sys::LINK_GET_NEXT_ID, self.0[1])])
    }
}

impl Instance {
    /// Moves to the kernel all that is tied to these maps and programs. It is an error if any of that cannot run there.
    /// With `is_late`, a program there may have been using the maps already.
    pub fn move_to_kernel(&self, seeds: Vec<Node>, why: &str, is_late: bool) -> Result<(), String> {
        let registry = &self.mirror.registry;
        if registry.group(seeds.clone()).is_empty() {
            return Ok(());
        }
        let _no_loads = self.placement.write();
        self.collect(false);
        let group = registry.group(seeds);
        let is_stuck = |program: &&Arc<uxdp_mirror::ServedProgram>| {
            program.dispatch.is_some()
                && program.extended.is_none()
                && !DispatchTable::can_combine(program.compilation.program())
        };
        if let Some(program) = group.programs.iter().find(is_stuck) {
            return Err(format!(
                "`{}` has more than 60 maps, so it cannot move to the kernel, although {why}",
                Plain(program.name())
            ));
        }
        group.programs.iter().for_each(|program| {
            log::warn!("program `{}` moves to the kernel, because {why}", Plain(program.name()))
        });
        let _kernel_owns_all = self.mirror.obstruct("programs are moving to the kernel");
        if registry.switch.is_some() {
            registry.changes().give_up(&group, why, is_late);
        } else {
            self.hand_over(&group, why, is_late)
                .map_err(|error| format!("programs cannot move to the kernel: {error}"))?;
        }
        self.namespaces().iter().for_each(|namespace| namespace.settle());
        Ok(())
    }

    /// Without the fallback: has the group's frames wait while its maps are copied, and the kernel then run those too.
    fn hand_over(&self, group: &Group, why: &str, is_late: bool) -> Result<(), Box<dyn std::error::Error>> {
        let switch = Arc::new(Switch::new()?);
        switch.set_owner(true);
        switch.open_gate(Gate::Uxdp);
        self.namespaces().iter().try_for_each(|namespace| namespace.put_behind(&switch, &group.programs))?;
        let has_run = !switch.progress().is_empty();
        for map in group.maps.iter().filter(|map| {
            has_run && (map.def().kind == MapKind::BloomFilter || map.def().timer_offset != MapDef::ABSENT)
        }) {
            log::warn!(
                "the kernel's {map} lacks the timers that programs have started, or the members that they have added"
            );
        }
        // First, because whoever holds that right may be waiting for the workers.
        let changes = self.mirror.registry.changes();
        switch.close_gate(BURST_TIMEOUT);
        changes.give_up(group, why, is_late);
        switch.open_gate(Gate::Kernel);
        // Until then frames may still be on their way to the sockets.
        if has_run {
            wait_for_programs()?;
        }
        Ok(())
    }

    /// Moves to the kernel what has turned out unfit, and what programs from outside have come to share state with.
    pub fn resolve_conflicts(&self) {
        let (registry, mut seen) = (&self.mirror.registry, self.newest.lock());
        let mut due = Vec::from_iter(
            registry.unfit().into_iter().map(|(id, why)| (vec![Node::Program(id)], why, false)),
        );
        // A program that is being loaded would look like one from outside.
        if let Some(_no_loads) = self.placement.try_write()
            && let newest = seen.after()
            && newest != *seen
            && let Some(conflicts) = registry.conflicts()
        {
            due.extend(conflicts.into_iter().map(|(seeds, why)| (seeds, why, true)));
            *seen = newest;
        }
        for (seeds, why, is_late) in due {
            self.move_to_kernel(seeds, &why, is_late).unwrap_or_else(|why| log::error!("{why}"));
        }
    }
}
