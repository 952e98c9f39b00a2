//! An instance of an object: its maps, and its programs as they are prepared.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use uxdp_core::{MapSpec, Plain, Relocated};
use uxdp_maps::{MapDef, MapKind, Target};
use uxdp_vm::Services;

use crate::engine::Executable;
use crate::maps::Map;
use crate::object::check_size;
use crate::{Error, Object, Pod, Program, Result};

/// A loaded object. It clones cheaply, and lives while any of its programs, maps or runners does.
#[derive(Clone)]
pub struct Loaded(pub(crate) Arc<Instance>);

pub(crate) struct Instance {
    pub object: Object,
    /// One for each of the object's, or why it could not be made. That matters only once it is used.
    maps: Vec<Result<uxdp_maps::Map, String>>,
    programs: Mutex<HashMap<String, Arc<Prepared>>>,
    pub services: Arc<Services>,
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

fn create(object: &Object, spec: &MapSpec) -> Result<uxdp_maps::Map, String> {
    if spec.def().max_entries == 0 {
        return Err(format!(
            "its max_entries is 0, for the loader to set; give one, as with `--max-entries {}=1024`",
            spec.name
        ));
    }
    let map = uxdp_maps::Map::create(
        object.adjusted(*spec.def()),
        spec.inner.map(|inner| object.adjusted(inner.def)),
    )
    .map_err(|error| error.to_string())?;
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
    fn adjusted(&self, def: MapDef) -> MapDef {
        self.controls.map_or(def, |controls| controls.adjust_map(def))
    }
}

impl Loaded {
    pub(crate) fn new(object: Object) -> Result<Self> {
        let maps: Vec<_> = object.file.maps.iter().map(|spec| create(&object, spec)).collect();
        let services = Arc::new(Services::new(maps.iter().flatten().cloned().collect()));
        let runners = Mutex::new(vec![0; uxdp_maps::possible_cpus() as usize]);
        let loaded = Self(Arc::new(Instance {
            object,
            maps,
            programs: Mutex::default(),
            services,
            runners,
            bloom_members: Mutex::default(),
        }));
        let object = &loaded.0.object;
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
        let all = || object.programs().map(String::from).collect();
        object
            .selected
            .clone()
            .unwrap_or_else(all)
            .iter()
            .try_for_each(|name| loaded.program(name).map(drop))?;
        loaded.fill_initial_slots()?;
        Ok(loaded)
    }

    fn fill_initial_slots(&self) -> Result<()> {
        for spec in self.0.object.file.maps.iter().filter(|spec| !spec.slots.is_empty()) {
            let map = self.map(&spec.name)?;
            for (index, name) in &spec.slots {
                match map.kind() {
                    MapKind::ProgArray => map.set_program(*index, &self.program(name)?),
                    _ => map.set_inner(&index.to_ne_bytes(), &self.map(name)?),
                }?;
            }
        }
        Ok(())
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
        let mut source = object
            .file
            .relocate(name)
            .ok_or_else(|| Error::not_found("XDP program", name, object.programs()))?
            .map_err(Error::from_load)?;
        let maps =
            source.maps.iter().map(|spec| Ok(self.map(&spec.name)?.raw)).collect::<Result<Vec<_>>>()?;
        object.controls.inspect(|controls| controls.adjust_program(&mut source));
        // Compiled code takes a map's layout from its definition, so the two must be one.
        let is_same = |(spec, map): (&MapSpec, &uxdp_maps::Map)| {
            spec.def() == map.def() && spec.inner.map(|inner| inner.def).as_ref() == map.template()
        };
        let names: std::collections::HashSet<_> = object.file.maps.iter().map(|spec| &spec.name).collect();
        if names.len() != object.file.maps.len() || !source.maps.iter().zip(&maps).all(is_same) {
            return Err(Error::Damaged("not a valid BPF object: two of its maps have one name".into()));
        }
        let executable = Executable::new(object, source.clone(), maps.clone())?;
        self.0.services.prepare(&source).map_err(Error::system("read this namespace's routes"))?;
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
        Ok(Map { loaded: self.clone(), raw, spec: index, is_inner: false })
    }

    /// Every map.
    pub fn maps(&self) -> impl Iterator<Item = Map> {
        let made = self.0.maps.iter().enumerate().filter_map(|(spec, raw)| Some((spec, raw.clone().ok()?)));
        made.map(|(spec, raw)| Map { loaded: self.clone(), raw, spec, is_inner: false })
    }

    /// The present value of a global variable.
    pub fn global<T: Pod>(&self, name: &str) -> Result<T> {
        let (map, range) = self.locate::<T>(name)?;
        Ok(bytemuck::pod_read_unaligned(&map.get(&[0; 4])?.unwrap_or_default()[range]))
    }

    /// Changes a variable in `.data` or `.bss`, and nothing around it, while programs run.
    pub fn set_global<T: Pod>(&self, name: &str, value: T) -> Result<()> {
        let (map, range) = self.locate::<T>(name)?;
        map.raw.write_part(range.start, bytemuck::bytes_of(&value)).map_err(map.failed())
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
        self.services.shut_down();
        self.maps.iter().flatten().for_each(uxdp_maps::Map::clear_slots);
    }
}
