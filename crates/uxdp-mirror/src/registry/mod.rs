//! The programs and maps that an instance serves, by their ids in the kernel.
//!
//! It holds no descriptor that would keep a control plane's object alive, so each lives exactly as
//! long as it would without uxdp. What the kernel has freed is noticed afterwards.

mod adoption;
mod compilation;
mod extensions;
mod groups;
mod programs;
mod sharing;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};
use uxdp_core::kernel::sys;
use uxdp_core::{MapSpec, ObjectFile};
use uxdp_dataplane::Switch;
use uxdp_maps::{Collector, Map, MapDef, MapKind};
use uxdp_vm::Services;

pub use compilation::{Compilation, Engine};
pub use extensions::Extended;
pub use groups::{Group, KernelBacked, Node};
pub use programs::ServedProgram;

use crate::dispatch::DispatchTable;
use crate::kernel;
use crate::maps::{Holding, ServedMap};
use crate::replica::Replica;

/// How long a call that was left to the kernel may keep a map from being taken over.
const CALL_TIMEOUT: Duration = Duration::from_millis(250);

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
    kernel_backed: BTreeMap<u32, KernelBacked>,
    /// The ids of the copies that uxdp has had the kernel verify. They may outlive their programs for a moment.
    copies: HashSet<u32>,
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
    /// The maps that are being copied from or to the kernel, for which calls must wait.
    moving: (Mutex<Vec<u32>>, Condvar),
    /// The programs that must move to the kernel, with the reasons.
    unfit: Mutex<BTreeMap<u32, String>>,
    pub engine: Engine,
    /// If the kernel is the fallback.
    pub switch: Option<Arc<Switch>>,
    /// Whether uxdp's copies of the maps are then the ones in use. It changes only under `changes`.
    is_owner: AtomicBool,
    /// The objects that programs in slots may have been loaded from.
    pub objects: Mutex<Vec<ObjectFile>>,
    /// The tables of programs that are about to be taken up, by the ids of their maps.
    pub reopened: Mutex<HashMap<[u32; 3], Arc<DispatchTable>>>,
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
    pub fn new(engine: Engine, switch: Option<Arc<Switch>>) -> Self {
        Self { engine, switch, ..Self::default() }
    }

    /// Whether uxdp's copies of the maps are the ones in use, as they always are unless the kernel is the fallback.
    pub fn is_owner(&self) -> bool {
        self.switch.is_none() || self.is_owner.load(SeqCst)
    }

    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        self.tables.read().maps.values().filter_map(|map| map.replica.clone()).collect()
    }

    /// The map whose contents uxdp has in this one.
    pub fn map_of(&self, raw: &Map) -> Option<Arc<ServedMap>> {
        self.tables.read().maps.values().find(|map| map.raw.id() == raw.id()).cloned()
    }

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
        let Tables { programs, maps, origins, kernel_backed, .. } = &*self.tables.read();
        programs.is_empty() && maps.is_empty() && origins.is_empty() && kernel_backed.is_empty()
    }

    pub fn map(&self, id: u32) -> Option<Arc<ServedMap>> {
        self.tables.read().maps.get(&id).cloned()
    }

    /// Finds a map for a thread's call. If that may go on to change it in the kernel, the map is
    /// not taken over until the call has ended.
    pub fn map_for_call(&self, id: u32, writer: Option<u32>) -> Known {
        let mut moving = self.moving.0.lock();
        self.moving.1.wait_while(&mut moving, |moving| moving.contains(&id));
        let tables = self.tables.read();
        let served = tables.maps.get(&id);
        if let Some(thread) =
            writer.filter(|_| served.is_none_or(|map| map.replica.is_some() && !self.is_owner()))
        {
            self.note_call(thread, vec![id], Use::Write);
        }
        if let Some(map) = served {
            return Known::Served(map.clone());
        }
        tables.origins.get(&id).cloned().map_or(Known::Nothing, Known::Origin)
    }

    /// Runs `task` while new calls on these maps wait.
    fn holding_calls<T>(&self, maps: Vec<u32>, task: impl FnOnce() -> T) -> T {
        *self.moving.0.lock() = maps;
        let result = task();
        self.moving.0.lock().clear();
        self.moving.1.notify_all();
        result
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
        let mut ids = [self.tables.read().copies.clone(), HashSet::new()];
        let records =
            self.programs().into_iter().filter_map(|program| kernel::id(program.record.as_deref()?).ok());
        ids[1].extend(records.chain(self.switch.iter().flat_map(|switch| kernel::id(switch.array()))));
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
        let tables = &mut *self.registry.tables.write();
        tables.copies.extend(
            program.kernel_copy().and_then(|copy| kernel::id(copy).ok()).filter(|id| *id != program.id),
        );
        tables.programs.insert(program.id, program);
    }

    /// Says that uxdp's copies of the maps are about to be the ones in use, or are no longer.
    pub fn set_owner(&self, is_owner: bool) {
        let registry = self.registry;
        registry.is_owner.store(is_owner, SeqCst);
        if is_owner {
            registry.maps().iter().for_each(|map| registry.wait_for_calls(map.description.id, Use::Write));
        }
    }

    pub fn add_origin(&self, map: u32, origin: Origin) {
        self.registry.tables.write().origins.insert(map, origin);
    }

    /// Notes the inner shape that an object declares for a map of maps, if the inner maps that it holds fit that. Another
    /// loader may have chosen another shape, which only those maps show. Their capacity says nothing, for it may vary.
    pub fn suggest_template(&self, map: u32, spec: &MapSpec) {
        let fits = |inner: &uxdp_core::Shape| {
            let is_admitted =
                |id: &u32| kernel::Description::of(*id).is_ok_and(|held| inner.def.admits(&held.shape.def));
            kernel::inner_maps(map).is_some_and(|all| all.first().is_none_or(is_admitted))
        };
        if let Some(inner) = spec.inner.filter(fits) {
            self.registry.tables.write().origins.entry(map).or_insert(Origin::Template(inner.def));
        }
    }

    fn collect(&mut self, thoroughly: bool) -> bool {
        let registry = self.registry;
        let is_freed = |id: &u32| !kernel::exists(sys::MAP_GET_NEXT_ID, *id);
        let mut dead = registry.programs();
        dead.retain(|program| !kernel::exists(sys::PROG_GET_NEXT_ID, program.id));
        for program in &dead {
            registry.tables.write().programs.remove(&program.id);
        }
        let mut has_lost_programs = !std::mem::take(&mut dead).is_empty();
        {
            let (tables, lives) =
                (&mut *registry.tables.write(), |id: &u32| kernel::exists(sys::PROG_GET_NEXT_ID, *id));
            has_lost_programs |= tables.kernel_backed.extract_if(.., |id, _| !lives(id)).count() > 0;
            tables.copies.retain(lives);
            registry.unfit.lock().retain(|id, _| tables.programs.contains_key(id));
        }

        for map in registry.maps() {
            // Of any other map the kernel has all, so it is let go once no program or slot holds it.
            let (id, is_held) = (map.description.id, Arc::strong_count(&map) > 2);
            let lingers = map.relay.as_ref().is_some_and(|relay| relay.lock().lingers(is_held));
            if if map.holding == Holding::Own && map.replica.is_none() {
                is_freed(&id)
            } else {
                !is_held && !lingers
            } {
                if let Some(Err(error)) = map.replica.as_ref().map(|replica| replica.write_back(true)) {
                    log::warn!("{error}");
                }
                registry.tables.write().maps.remove(&id);
            } else if thoroughly
                && registry.switch.is_none()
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
