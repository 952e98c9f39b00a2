//! Keeps a map from being used on both sides, where it would split in two.

use std::collections::HashMap;
use std::sync::Arc;

use uxdp_core::kernel::sys;
use uxdp_maps::MapKind;

use super::{Changes, Registry};
use crate::maps::{Holding, ServedMap};
use crate::record::Record;
use crate::{dispatch, kernel};

/// These maps, and all that they hold.
fn with_inner_maps(maps: &[u32]) -> impl Iterator<Item = u32> {
    maps.iter().flat_map(|id| kernel::inner_maps(*id).into_iter().flatten().chain([*id]))
}

fn split(map: &str, other: &str) -> String {
    format!(
        "map `{map}` would be split in two, between an XDP program in uxdp and program `{other}` in the kernel; \
         only global data, arrays with BPF_F_MMAPABLE, ring buffers and perf event arrays can be shared"
    )
}

/// The maps that programs use in the kernel, each with one such program's name.
pub struct KernelUsers(HashMap<u32, String>);

impl KernelUsers {
    /// An error if a program uses this map in the kernel.
    pub fn check(&self, map: u32, name: &str) -> Result<(), String> {
        self.0.get(&map).map_or(Ok(()), |other| Err(split(name, other)))
    }
}

impl Registry {
    /// The name and the maps of each program that runs in the kernel, but for one that is `loading`.
    pub(super) fn kernel_programs(&self, loading: Option<u32>) -> Vec<(String, Vec<u32>)> {
        let [private, _] = self.private_ids();
        let runs_in_kernel = |id: u32| {
            (!private.contains(&id) && Some(id) != loading && self.program(id).is_none()).then_some(())?;
            let (name, maps) = kernel::program_maps(id).ok()?;
            let is_steering = || maps.iter().any(|id| kernel::map_name(*id) == dispatch::SOCKETS);
            // With the kernel as the fallback, any other XDP program matters only while it is on a hook, where its namespace finds it.
            let matters = || match self.switch {
                Some(_) => !kernel::is_xdp(id) || self.tables.read().kernel_backed.contains_key(&id),
                None => !is_steering(),
            };
            (name != "uxdp_copy" && Record::says_in_kernel(&maps).unwrap_or_else(matters))
                .then_some((name, maps))
        };
        sys::ids(sys::PROG_GET_NEXT_ID).filter_map(runs_in_kernel).collect()
    }

    /// An error if this program, which runs in the kernel, uses one of the served maps.
    pub fn check_foreign(&self, program: u32) -> Result<(), String> {
        let Ok((name, maps)) = kernel::program_maps(program) else { return Ok(()) };
        let shared =
            with_inner_maps(&maps).filter_map(|id| self.map(id)).find(|map| !map.holding.can_be_shared());
        shared.map_or(Ok(()), |map| Err(split(map.name(), &name)))
    }
}

impl Changes<'_> {
    /// `loading` is the id of a program that is about to be served.
    pub fn kernel_users(&self, loading: Option<u32>) -> KernelUsers {
        let mut users = HashMap::new();
        for (name, maps) in self.registry.kernel_programs(loading) {
            users.extend(with_inner_maps(&maps).map(|map| (map, name.clone())));
        }
        KernelUsers(users)
    }

    /// An error if a program of another type has come to use one of the served maps in the kernel.
    pub fn check_kernel_users(&self) -> Result<(), String> {
        let (users, maps) = (self.kernel_users(None), self.registry.maps());
        maps.iter()
            .filter(|map| !map.holding.can_be_shared())
            .try_for_each(|map| users.check(map.description.id, map.name()))
    }

    /// Gives a map back to the kernel, if no program, slot or call has it. Tells if it did.
    fn release(&self, id: u32) -> bool {
        let mut tables = self.registry.tables.write();
        let is_free =
            |map: &Arc<ServedMap>| Arc::strong_count(map) == 1 && map.def().kind != MapKind::BloomFilter;
        let is_back = tables
            .maps
            .get(&id)
            .is_some_and(|map| is_free(map) && map.holding == Holding::Own && map.write_back().is_ok());
        is_back && tables.maps.remove(&id).is_some()
    }

    /// An error if `program` cannot use these maps in the kernel.
    pub fn check_kernel_use(&mut self, program: &str, maps: &[u32]) -> Result<(), String> {
        let registry = self.registry;
        let conflict = |id: u32| {
            registry.map(id).filter(|map| !map.holding.can_be_shared()).map(|map| (id, map.name().to_owned()))
        };
        if with_inner_maps(maps).any(|id| conflict(id).is_some()) {
            // Its programs may just have gone.
            self.collect(false);
        }
        let held = with_inner_maps(maps).filter_map(conflict).find(|(id, _)| !self.release(*id));
        held.map_or(Ok(()), |(_, name)| Err(split(&name, program)))
    }
}
