//! The programs and maps that an instance serves, by their ids in the kernel.
//!
//! It holds no descriptor that would keep a control plane's object alive, so each lives exactly as
//! long as it would without uxdp. What the kernel has freed is noticed afterwards.

mod adoption;
mod sharing;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard, RwLock};
use uxdp_core::kernel::sys;
use uxdp_maps::{Collector, Map, MapDef, MapKind};
use uxdp_vm::{Executable, Services};

use crate::dispatch::DispatchTable;
use crate::kernel;
use crate::maps::{Holding, ServedMap};

/// How long a call that was left to the kernel may keep a map from being taken over.
const CALL_TIMEOUT: Duration = Duration::from_millis(250);

pub struct ServedProgram {
    /// The steering program's, which is the only one that control planes see.
    pub id: u32,
    /// What the kernel verified. It never runs, but answers questions about itself.
    pub real: OwnedFd,
    pub real_id: u32,
    pub executable: Arc<Executable>,
    pub maps: Vec<Arc<ServedMap>>,
    /// That of the network namespace in which it was loaded, which is served for as long as this lives.
    pub dispatch: Arc<DispatchTable>,
}

impl ServedProgram {
    pub fn name(&self) -> &str {
        &self.executable.program().name
    }
}

/// What must be known from a map's making, because the kernel will not tell it later.
#[derive(Clone)]
pub enum Origin {
    /// The shape of its inner maps.
    Template(MapDef),
    /// uxdp's copy of a bloom filter, which gets every value too.
    Members(Map),
}

#[derive(Default)]
struct Tables {
    programs: BTreeMap<u32, Arc<ServedProgram>>,
    maps: BTreeMap<u32, Arc<ServedMap>>,
    origins: HashMap<u32, Origin>,
}

/// The maps that a call uses, how, and when it began.
type PassedCall = (Vec<u32>, Use, Instant);

#[derive(Default)]
pub struct Registry {
    tables: RwLock<Tables>,
    /// Each thread's last call that was left to the kernel.
    passed: Mutex<HashMap<u32, PassedCall>>,
    /// Held by whoever adds or removes anything.
    changes: Mutex<()>,
    /// The timers of all maps.
    pub services: Arc<Services>,
}

/// The sole right to change a registry.
pub struct Changes<'a> {
    registry: &'a Registry,
    _alone: MutexGuard<'a, ()>,
}

/// What a call that is left to the kernel does with a map.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Write,
    /// It loads a program that uses it.
    Load,
}

/// What uxdp has of a map.
pub enum Known {
    Served(Arc<ServedMap>),
    Origin(Origin),
    Nothing,
}

impl Registry {
    pub fn changes(&self) -> Changes<'_> {
        Changes { registry: self, _alone: self.changes.lock() }
    }

    pub fn program(&self, id: u32) -> Option<Arc<ServedProgram>> {
        self.tables.read().programs.get(&id).cloned()
    }

    pub fn programs(&self) -> Vec<Arc<ServedProgram>> {
        self.tables.read().programs.values().cloned().collect()
    }

    pub fn maps(&self) -> Vec<Arc<ServedMap>> {
        self.tables.read().maps.values().cloned().collect()
    }

    /// Those whose events go to the kernel.
    pub fn relayed_maps(&self) -> Vec<Arc<ServedMap>> {
        self.tables.read().maps.values().filter(|map| map.relay.is_some()).cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        let Tables { programs, maps, origins } = &*self.tables.read();
        programs.is_empty() && maps.is_empty() && origins.is_empty()
    }

    pub fn map(&self, id: u32) -> Option<Arc<ServedMap>> {
        self.tables.read().maps.get(&id).cloned()
    }

    /// Finds a map for a thread's call. If that may go on to change it in the kernel, the map is
    /// not taken over until the call has ended.
    pub fn map_for_call(&self, id: u32, writer: Option<u32>) -> Known {
        let tables = self.tables.read();
        if let Some(map) = tables.maps.get(&id) {
            return Known::Served(map.clone());
        }
        if let Some(thread) = writer {
            self.note_call(thread, vec![id], Use::Write);
        }
        tables.origins.get(&id).cloned().map_or(Known::Nothing, Known::Origin)
    }

    pub fn note_call(&self, thread: u32, maps: Vec<u32>, how: Use) {
        self.passed.lock().insert(thread, (maps, how, Instant::now()));
    }

    /// Notes that a thread has come back from its last call.
    pub fn end_call(&self, thread: u32) {
        self.passed.lock().remove(&thread);
    }

    /// Waits until no other thread can be in a call that uses this map so in the kernel.
    fn wait_for_calls(&self, map: u32, how: Use) {
        let may_be_inside = |thread: &u32| {
            let call = std::fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
            call.starts_with("running") || call.starts_with(&format!("{} ", libc::SYS_bpf))
        };
        let is_open = |(thread, (maps, own, began)): (&u32, &(Vec<u32>, Use, Instant))| {
            *own == how && maps.contains(&map) && began.elapsed() < CALL_TIMEOUT && may_be_inside(thread)
        };
        while self.passed.lock().iter().any(is_open) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// The ids of the programs and of the maps that uxdp has in the kernel for its own use.
    pub fn private_ids(&self) -> [HashSet<u32>; 2] {
        let mut ids = [self.programs().iter().map(|program| program.real_id).collect(), HashSet::new()];
        for relay in self.maps().iter().filter_map(|map| map.relay.as_ref()) {
            ids.iter_mut().zip(relay.lock().ids).for_each(|(ids, id)| _ = ids.insert(id));
        }
        ids
    }

    /// Forgets what the kernel has freed, unless a change is under way. Tells if a program was among it.
    pub fn collect(&self, thoroughly: bool) -> bool {
        let alone = if thoroughly { Some(self.changes.lock()) } else { self.changes.try_lock() };
        alone.is_some_and(|_alone| Changes { registry: self, _alone }.collect(thoroughly))
    }
}

impl Changes<'_> {
    pub fn add_program(&self, program: Arc<ServedProgram>) {
        self.registry.tables.write().programs.insert(program.id, program);
    }

    pub fn add_origin(&self, map: u32, origin: Origin) {
        self.registry.tables.write().origins.insert(map, origin);
    }

    fn collect(&mut self, thoroughly: bool) -> bool {
        let registry = self.registry;
        let is_freed = |id: &u32| !kernel::exists(sys::MAP_GET_NEXT_ID, *id);
        let mut dead = registry.programs();
        dead.retain(|program| !kernel::exists(sys::PROG_GET_NEXT_ID, program.id));
        for program in &dead {
            registry.tables.write().programs.remove(&program.id);
        }
        let has_lost_programs = !std::mem::take(&mut dead).is_empty();

        for map in registry.maps() {
            // Of any other map the kernel has all, so it is let go once no program or slot holds it.
            let (id, is_held) = (map.description.id, Arc::strong_count(&map) > 2);
            let lingers = map.relay.as_ref().is_some_and(|relay| relay.lock().lingers(is_held));
            if if map.holding == Holding::Own { is_freed(&id) } else { !is_held && !lingers } {
                registry.tables.write().maps.remove(&id);
            } else if thoroughly
                && matches!(map.def().kind, MapKind::ProgArray | MapKind::DevMap | MapKind::DevMapHash)
            {
                // The kernel empties these by itself: when the last descriptor or pin goes, or a device.
                let keys: Vec<_> = map.slots.lock().keys().cloned().collect();
                keys.iter().for_each(|key| _ = self.mirror(&map, key));
            }
        }
        let origins: Vec<_> = registry.tables.read().origins.keys().copied().collect();
        origins.into_iter().filter(is_freed).for_each(|id| _ = registry.tables.write().origins.remove(&id));
        registry.passed.lock().retain(|_, (.., began)| began.elapsed() < CALL_TIMEOUT);

        if let Ok(collector) = Collector::local() {
            collector.collect();
        }
        has_lost_programs
    }
}
