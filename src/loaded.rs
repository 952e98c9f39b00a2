//! An instance of an object: its maps, and its programs as they are prepared.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use uxdp_core::{MapSpec, Plain, Relocated};
use uxdp_maps::{MapDef, Target};
use uxdp_vm::Services;

use crate::engine::Executable;
use crate::maps::{Map, Resident};
use crate::object::check_size;
use crate::pins::{Pins, Staged};
use crate::succession::Source;
use crate::{Engine, Error, Object, Pod, Program, Result};

/// A loaded object. It clones cheaply, and lives while any of its programs, maps or runners does.
#[derive(Clone)]
pub struct Loaded(pub(crate) Arc<Instance>);

pub(crate) struct Instance {
    pub object: Object,
    /// One for each of the object's, or why it could not be made. That matters only once it is used.
    maps: Vec<Result<uxdp_maps::Map, String>>,
    programs: Mutex<HashMap<String, Arc<Prepared>>>,
    /// The kernel's maps, if the programs stay there.
    pub resident: OnceLock<Resident>,
    pub services: Arc<Services>,
    pub pins: Option<Arc<Pins>>,
    /// The files that take their maps' names once this instance is sure to run.
    pub staged: Mutex<Vec<Staged>>,
    /// How many runners count as each CPU.
    pub runners: Mutex<Vec<usize>>,
    /// What the control plane has put in bloom filters, by map, kept only for comparisons.
    pub bloom_members: Mutex<Vec<(u32, Vec<u8>)>>,
}

pub(crate) struct Prepared {
    pub source: Relocated,
    pub maps: Vec<uxdp_maps::Map>,
    pub executable: Executable,
    pub callee: OnceLock<(usize, Target)>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives a new map its global data.
pub(crate) fn initialise(map: uxdp_maps::Map, spec: &MapSpec) -> Result<uxdp_maps::Map, String> {
    if let Some(mut data) =
        spec.data.as_deref().filter(|data| data.iter().any(|byte| *byte != 0)).map(<[u8]>::to_vec)
    {
        data.resize(map.value_len(), 0);
        map.update(&[0; 4], &data, 0).map_err(|error| error.to_string())?;
    }
    if spec.frozen {
        map.freeze().map_err(|error| error.to_string())?;
    }
    Ok(map)
}

impl Object {
    pub(crate) fn adjusted(&self, def: MapDef) -> MapDef {
        self.controls.map_or(def, |controls| controls.adjust_map(def))
    }

    /// A new map in memory.
    pub(crate) fn create_map(&self, spec: &MapSpec) -> Result<uxdp_maps::Map, String> {
        if spec.def().max_entries == 0 {
            return Err(format!(
                "its max_entries is 0, for the loader to set; give one, as with `--max-entries {}={}`",
                spec.name,
                if spec.def().kind == uxdp_maps::MapKind::CpuMap { uxdp_maps::possible_cpus() } else { 1024 }
            ));
        }
        let map = uxdp_maps::Map::create(
            self.adjusted(*spec.def()),
            spec.inner.map(|inner| self.adjusted(inner.def)),
        );
        initialise(map.map_err(|error| error.to_string())?, spec)
    }
}

impl Loaded {
    /// An instance of these maps, with no program prepared.
    pub(crate) fn assemble(
        object: Object,
        maps: Vec<Result<uxdp_maps::Map, String>>,
        services: Arc<Services>,
        pins: Option<Arc<Pins>>,
        staged: Vec<Staged>,
    ) -> Self {
        services.admit(maps.iter().flatten().cloned());
        Self(Arc::new(Instance {
            object,
            maps,
            programs: Mutex::default(),
            resident: OnceLock::new(),
            services,
            pins,
            staged: staged.into(),
            runners: Mutex::new(vec![0; uxdp_maps::possible_cpus() as usize]),
            bloom_members: Mutex::default(),
        }))
    }

    pub(crate) fn new(object: Object, predecessor: Option<&Loaded>) -> Result<Self> {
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
        if object.pin_folder.is_some() {
            object.outside_kernel("have its maps pinned")?;
        }
        let (services, pins) = match predecessor {
            Some(old) => (old.0.services.clone(), old.0.pins.clone()),
            None => (Arc::default(), object.pin_folder.as_deref().map(Pins::open).transpose()?.map(Arc::new)),
        };
        // Nothing is changed until every map has been found fit.
        let sources = (0..object.file.maps.len())
            .map(|index| Source::find(&object, index, predecessor, pins.as_deref()));
        let (mut maps, mut slots, mut staged) = (Vec::new(), Vec::new(), Vec::new());
        for (index, source) in sources.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
            let (map, own_slots) = source.open(&object, index, pins.as_deref(), &mut staged)?;
            maps.push(map);
            slots.push(own_slots);
        }
        let loaded = Self::assemble(object, maps, services, pins, staged);
        let object = &loaded.0.object;
        if object.engine == Engine::Kernel {
            let _new = loaded.0.resident.set(Resident::new(object, &loaded.0.maps)?);
        }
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

    /// The XDP program with this function name.
    pub fn program(&self, name: &str) -> Result<Program> {
        let mut programs = lock(&self.0.programs);
        if !programs.contains_key(name) {
            programs.insert(name.into(), Arc::new(self.prepare(name)?));
        }
        Ok(Program { loaded: self.clone(), prepared: programs[name].clone() })
    }

    fn prepare(&self, name: &str) -> Result<Prepared> {
        let object = &self.0.object;
        let stored = object.stored.as_ref().and_then(|file| file.program(object, name));
        let source = stored.map(Ok).or_else(|| object.file.relocate(name));
        let mut source = source
            .ok_or_else(|| Error::not_found("XDP program", name, object.programs()))?
            .map_err(Error::from_load)?;
        let maps =
            source.maps.iter().map(|spec| Ok(self.map(&spec.name)?.raw)).collect::<Result<Vec<_>>>()?;
        object.controls.inspect(|controls| controls.adjust_program(&mut source));
        let names: std::collections::HashSet<_> = object.file.maps.iter().map(|spec| &spec.name).collect();
        if names.len() != object.file.maps.len()
            || !source.maps.iter().zip(&maps).all(|(spec, map)| spec.describes(map))
        {
            return Err(Error::Damaged("not a valid BPF object: two of its maps have one name".into()));
        }
        let executable = match self.0.resident.get() {
            Some(resident) => Executable::Kernel(resident.load(self, &source)?),
            None => {
                let executable = Executable::new(object, &source, maps.clone())?;
                self.0.services.prepare(&source).map_err(Error::system("read this namespace's routes"))?;
                executable
            }
        };
        Ok(Prepared { source, maps, executable, callee: OnceLock::new() })
    }

    /// The programs that are prepared so far.
    pub(crate) fn prepared(&self) -> Vec<Arc<Prepared>> {
        lock(&self.0.programs).values().cloned().collect()
    }

    pub(crate) fn specs(&self) -> &[MapSpec] {
        &self.0.object.file.maps
    }

    /// The map with this name, as bytes. Global data goes by its section, such as `.bss`.
    pub fn map(&self, name: &str) -> Result<Map> {
        let Some(index) = self.specs().iter().position(|spec| spec.name == name) else {
            return Err(match self.0.object.file.skipped_maps.iter().find(|skipped| skipped.name == name) {
                Some(skipped) => {
                    Error::Unsupported(Plain(format!("map `{name}`: {}", skipped.reason)).to_string())
                }
                None => Error::not_found("map", name, self.specs().iter().map(|spec| &spec.name)),
            });
        };
        let raw = self.0.maps[index].clone().map_err(|why| Error::invalid(format!("map `{name}`: {why}")))?;
        Ok(Map::named(self.clone(), raw, index))
    }

    /// Every map.
    pub fn maps(&self) -> impl Iterator<Item = Map> {
        let made = self.0.maps.iter().enumerate().filter_map(|(spec, raw)| Some((spec, raw.clone().ok()?)));
        made.map(|(spec, raw)| Map::named(self.clone(), raw, spec))
    }

    /// The present value of a global variable.
    pub fn global<T: Pod>(&self, name: &str) -> Result<T> {
        let (map, range) = self.locate::<T>(name)?;
        Ok(bytemuck::pod_read_unaligned(&map.get(&[0; 4])?.unwrap_or_default()[range]))
    }

    /// Changes a variable in `.data` or `.bss`, and nothing around it, while programs run.
    pub fn set_global<T: Pod>(&self, name: &str, value: T) -> Result<()> {
        let (map, range) = self.locate::<T>(name)?;
        map.store().write_part(range.start, bytemuck::bytes_of(&value)).map_err(map.failed())
    }

    fn locate<T>(&self, name: &str) -> Result<(Map, std::ops::Range<usize>)> {
        let global = self.0.object.global(name)?;
        check_size(&format!("`{name}`"), global.size, size_of::<T>())?;
        Ok((self.map(&self.specs()[global.map].name)?, global.offset..global.offset + global.size))
    }

    /// Moves the well-filled parts of large maps to huge pages, where the kernel has them, and
    /// frees what was removed from maps of maps. Loading a state and running workers do this already.
    pub fn tidy(&self) {
        self.0.maps.iter().flatten().for_each(uxdp_maps::Map::use_huge_pages);
        uxdp_maps::Domain::local().iter().for_each(|domain| domain.collect());
        self.0.pins.iter().for_each(|pins| pins.sweep(self));
    }
}

impl std::fmt::Debug for Loaded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Loaded")
            .field("programs", &self.0.object.programs().collect::<Vec<_>>())
            .finish_non_exhaustive()
    }
}

impl Drop for Instance {
    /// Programs hold their maps, and program arrays and timers hold programs.
    fn drop(&mut self) {
        self.services.withdraw(self.maps.iter().flatten().cloned());
        self.maps.iter().flatten().for_each(uxdp_maps::Map::clear_slots);
    }
}
