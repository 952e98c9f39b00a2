//! A loaded object: its maps, and its programs as they are prepared.

mod chain;
#[cfg(feature = "jit")]
mod from_ir;
pub(crate) mod maps;
mod program;
mod reload;
mod runner;
mod state;
pub(crate) mod upgrade;

pub use chain::ProgramStats;
pub use program::Program;
pub use runner::{Runner, Target};

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use maps::Map;
use reload::Inheritance;
use upgrade::Predecessor;
use uxdp_core::{MapSpec, Plain};
use uxdp_maps::lock;
use uxdp_vm::{Executable, Services, arch};

use crate::spec::check_size;
use crate::store::Backend;
use crate::store::pins::{Pins, Staged};
use crate::{Error, Object, Pod, Result};

/// A loaded object. It clones cheaply, and lives while any of its programs, maps or runners does.
#[derive(Clone)]
pub struct Loaded(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub object: Object,
    pub backend: Box<dyn Backend>,
    /// One for each of the object's, or why it could not be made. That matters only once it is used.
    maps: Vec<Result<uxdp_maps::Map, String>>,
    /// The programs that have been prepared so far.
    programs: Mutex<HashMap<String, Arc<Executable>>>,
    pub services: Arc<Services>,
    pins: Option<Arc<Pins>>,
    /// The files that take their maps' names once this object is sure to run.
    staged: Mutex<Vec<Staged>>,
    /// What the control plane has put in bloom filters, by map, kept only for comparisons.
    pub bloom_members: Mutex<Vec<(u32, Vec<u8>)>>,
    /// The instance that it upgrades, until its workers start.
    predecessor: Mutex<Option<Predecessor>>,
}

impl Object {
    /// Makes the maps, has the kernel verify the programs, and compiles them. Each call makes an
    /// instance of its own.
    ///
    /// # Errors
    /// [`Error::Rejected`] if the verifier rejects a program, [`Error::Unsupported`] if one needs what uxdp cannot
    /// mirror, and [`Error::Privileges`] if the process may not use the verifier. It also fails if a map cannot be
    /// made, or a pinned one does not fit.
    pub fn load(&self) -> Result<Loaded> {
        let predecessor = Predecessor::for_load(self)?;
        let loaded = Loaded::new(self.clone(), None)?;
        *lock(&loaded.0.predecessor) = predecessor;
        loaded.commit_pins()?;
        loaded.write_assigned();
        Ok(loaded)
    }

    /// Verifies and compiles the programs, and returns a file that [`Self::from_compiled`] opens.
    /// It holds the variables and capacities as they are set now.
    ///
    /// The code is for x86-64 level 1 to 4, or for the highest that this processor has.
    ///
    /// # Errors
    /// As [`Self::load`], and if the level is not 1 to 4.
    pub fn compile(&self, cpu_level: Option<u8>) -> Result<Vec<u8>> {
        Self { stored: None, ..self.by_itself() }.load()?.compile(cpu_level)
    }

    /// The same object, set to load without touching any file, interface or instance.
    pub(crate) fn by_itself(&self) -> Self {
        Self {
            pin_folder: None,
            #[cfg(feature = "af-xdp")]
            kept: None,
            upgrades: None,
            ..self.clone()
        }
    }
}

impl Loaded {
    fn new(mut object: Object, predecessor: Option<&Loaded>) -> Result<Self> {
        if object.programs().next().is_none() {
            let others = object
                .file
                .skipped_programs
                .iter()
                .map(|other| format!("; `{}` is {}", other.name, other.reason));
            return Err(Error::NotFound(
                Plain(format!("the object has no XDP program{}", others.collect::<String>())).to_string(),
            ));
        }
        object.reset = object.fresh_maps();
        object.announce_engine();
        let backend = object.backend(predecessor.map(|old| &*old.0.backend))?;
        if object.pin_folder.is_some() {
            backend.require_userspace("have its maps pinned")?;
        }
        let own = backend.own_maps(&object)?;
        if predecessor.is_some() && own.is_none() {
            backend.require_userspace("take part in a replacement")?;
        }
        let (services, pins) = match (&own, predecessor) {
            (Some((_, services)), _) => (services.clone(), None),
            (_, Some(old)) => (old.0.services.clone(), old.0.pins.clone()),
            _ => (
                Arc::<Services>::default(),
                object.pin_folder.as_deref().map(Pins::open).transpose()?.map(Arc::new),
            ),
        };
        let mut staged = Vec::new();
        let opened = match own {
            Some((maps, _)) => maps,
            None => Inheritance::open_all(&object, &*backend, predecessor, pins.as_deref(), &mut staged)?,
        };
        let (maps, slots): (Vec<_>, Vec<_>) = opened.into_iter().unzip();
        services.admit(maps.iter().flatten().cloned());
        let (staged, (programs, bloom_members, predecessor)) = (staged.into(), Default::default());
        let loaded = Self(Arc::new(Inner {
            object,
            backend,
            maps,
            programs,
            services,
            pins,
            staged,
            bloom_members,
            predecessor,
        }));
        let object = &loaded.0.object;
        let all = || object.programs().map(String::from).collect();
        object
            .selected
            .clone()
            .unwrap_or_else(all)
            .iter()
            .try_for_each(|name| loaded.program(name).map(drop))?;
        for (spec, slots) in
            loaded.specs().iter().zip(slots).filter(|(spec, slots)| spec.slots.len() + slots.len() > 0)
        {
            loaded.map(&spec.name)?.fill_slots(slots)?;
        }
        Ok(loaded)
    }

    /// Like [`Object::compile`], with the hot path of each program that has been [trained](Program::train).
    /// The file holds no map state.
    ///
    /// # Errors
    /// As [`Object::compile`].
    pub fn compile(&self, cpu_level: Option<u8>) -> Result<Vec<u8>> {
        self.0.object.pack(self.executables(), cpu_level.unwrap_or_else(arch::host_cpu_level))
    }

    /// Puts new pinned files in place.
    pub(crate) fn commit_pins(&self) -> Result<()> {
        let staged = std::mem::take(&mut *lock(&self.0.staged));
        self.0.pins.as_ref().map_or(Ok(()), |pins| pins.commit(&self.0.object, staged))
    }

    /// The programs that have been prepared so far.
    #[doc(hidden)]
    pub fn executables(&self) -> Vec<Arc<Executable>> {
        lock(&self.0.programs).values().cloned().collect()
    }

    pub(crate) fn specs(&self) -> &[MapSpec] {
        &self.0.object.file.maps
    }

    /// The map with this name, as bytes. Global data goes by its section, such as `.bss`.
    ///
    /// # Errors
    /// [`Error::NotFound`], which lists the maps, or [`Error::Unsupported`] for a map that uxdp cannot have.
    pub fn map(&self, name: &str) -> Result<Map> {
        let index = self.0.object.file.map_index(name)?;
        let raw = self.0.maps[index].clone().map_err(|why| Error::invalid(format!("map `{name}`: {why}")))?;
        Ok(Map::new(self.clone(), raw, index, false))
    }

    /// Every map.
    pub fn maps(&self) -> impl Iterator<Item = Map> {
        let made = self.0.maps.iter().enumerate().filter_map(|(spec, raw)| Some((spec, raw.clone().ok()?)));
        made.map(|(spec, raw)| Map::new(self.clone(), raw, spec, false))
    }

    /// The present value of a global variable.
    ///
    /// # Errors
    /// If there is no such variable, or `T` has another size.
    pub fn global<T: Pod>(&self, name: &str) -> Result<T> {
        let (map, range) = self.locate::<T>(name)?;
        Ok(bytemuck::pod_read_unaligned(&map.get(&[0; 4])?.unwrap_or_default()[range]))
    }

    /// Changes a variable in `.data` or `.bss`, and nothing around it, while programs run.
    ///
    /// # Errors
    /// If there is no such variable, `T` has another size, or the variable is a constant.
    pub fn set_global<T: Pod>(&self, name: &str, value: T) -> Result<()> {
        let (map, range) = self.locate::<T>(name)?;
        map.store.write_part(range.start, bytemuck::bytes_of(&value)).map_err(map.failed())
    }

    fn locate<T>(&self, name: &str) -> Result<(Map, std::ops::Range<usize>)> {
        let global = self.0.object.global(name)?;
        check_size(&format!("`{name}`"), global.size, size_of::<T>())?;
        Ok((self.map(&self.specs()[global.map].name)?, global.offset..global.offset + global.size))
    }

    /// Moves the well-filled parts of large maps to huge pages, where the kernel has them, and
    /// frees what was removed from maps of maps. Loading a state and running workers do this already.
    #[doc(alias = "housekeeping")]
    pub fn tidy(&self) {
        self.0.maps.iter().flatten().for_each(uxdp_maps::Map::use_huge_pages);
        uxdp_maps::Collector::local().iter().for_each(|collector| collector.collect());
        self.0.pins.iter().for_each(|pins| pins.sweep(&self.0.object));
    }
}

impl std::fmt::Debug for Loaded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Loaded")
            .field("programs", &self.0.object.programs().collect::<Vec<_>>())
            .finish_non_exhaustive()
    }
}

impl Drop for Inner {
    /// Programs hold their maps, and program arrays and timers hold programs. This breaks those cycles.
    fn drop(&mut self) {
        self.services.withdraw(self.maps.iter().flatten().cloned());
        self.maps.iter().flatten().for_each(uxdp_maps::Map::clear_slots);
    }
}
