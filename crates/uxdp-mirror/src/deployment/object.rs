//! An object's maps and programs in the kernel: new ones, those of an earlier deployment, or those of another loader.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use parking_lot::Mutex;
use uxdp_core::kernel::{KernelBtf, KernelMap, KernelProgram, sys};
use uxdp_core::{Error, MapSpec, ObjectFile, Origins, Plain, Result, earlier_names};
use uxdp_dataplane::Switch;
use uxdp_io::Interface;
use uxdp_maps::{Errno, MapKind, MapStore, flags};
use uxdp_vm::Executable;

use super::occupant::Occupant;
use crate::fallback::Mirror;
use crate::kernel::{self, Description};
use crate::maps::ServedMap;
use crate::matching;
use crate::record::{KeptMap, Owner, Record};
use crate::registry::{Engine, Registry, ServedProgram};

/// Where an object is to find maps that are in the kernel already.
#[derive(Clone, Debug, Default)]
pub struct Wishes {
    pub interface: String,
    /// Whether the interface's program must be the object's, whoever has loaded it.
    pub adopts: bool,
    /// Whether the uxdp that serves the interface is about to give it up.
    pub may_be_served: bool,
    /// The objects of the programs that an adopted one may call.
    pub callees: Vec<ObjectFile>,
}

/// An entry that an earlier deployment had in a map of programs, devices or CPUs.
pub struct OldSlot {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub program: Option<String>,
}

/// A served map, with a descriptor that keeps the kernel's alive.
type Held = (Arc<ServedMap>, KernelMap);

pub struct KernelObject {
    pub mirror: Arc<Mirror>,
    btf: Option<KernelBtf>,
    /// One for each of the object's, or why there is none.
    maps: Vec<Result<Held, String>>,
    pub(super) kept: Vec<KeptMap>,
    pub(super) origins: Origins,
    /// The inner maps that no slot has had yet.
    loose: Mutex<Vec<Held>>,
    programs: Mutex<HashMap<String, Arc<KernelProgram>>>,
    /// The maps of the deployment that it follows, but for those that are to start afresh.
    earlier: Vec<(KeptMap, KernelMap)>,
    /// The id of the program whose place it is to take.
    pub(super) replaces: Option<u32>,
    /// Another loader's program, which it is to give back.
    pub(super) original: Option<KernelProgram>,
    /// The name of the interface's program, if the object was matched against that.
    pub matched: Option<String>,
}

fn variables(file: &ObjectFile, map: usize) -> Vec<(String, usize, usize)> {
    let own = file.globals.iter().filter(|global| global.map == map);
    Vec::from_iter(BTreeSet::from_iter(own.map(|global| (global.name.clone(), global.offset, global.size))))
}

/// An earlier deployment's maps and variables, as a new object calls them. One that has no successor loses its name.
fn renamed(kept: &[KeptMap], old: &Origins, new: &Origins) -> Vec<KeptMap> {
    let later: HashMap<_, _> =
        earlier_names(old, new).into_iter().map(|(name, earlier)| (earlier, name)).collect();
    let rename = |name: &String| {
        later.get(name).or((!old.contains_key(name)).then_some(name)).cloned().unwrap_or_default()
    };
    let rename_all = |KeptMap { name, id, variables }: &KeptMap| KeptMap {
        name: rename(name),
        id: *id,
        variables: Vec::from_iter(BTreeSet::from_iter(
            variables.iter().map(|(name, offset, size)| (rename(name), *offset, *size)),
        )),
    };
    kept.iter().map(rename_all).collect()
}

fn holds_programs(kind: MapKind) -> bool {
    kind == MapKind::ProgArray || kind.holds_destinations()
}

impl KernelObject {
    /// Finds or makes the object's maps, and gives `file` the capacities and constants of those that it adopts.
    pub fn new(
        file: &mut ObjectFile,
        origins: Origins,
        engine: Engine,
        wishes: &Wishes,
        reset: &BTreeSet<String>,
    ) -> Result<Self> {
        let interface = Interface::find(&wishes.interface)?;
        let occupant = Occupant::of(&interface)?.filter(|occupant| !occupant.is_plain_steering());
        occupant.iter().try_for_each(|occupant| occupant.check(&interface, wishes.may_be_served))?;
        let failed = Error::system("make the kernel the fallback, which needs root");
        let mirror = Mirror::start(Registry::new(engine, Some(Arc::new(Switch::new().map_err(&failed)?))))
            .map_err(&failed)?;
        let earlier = occupant.as_ref().and_then(Occupant::deployment).cloned();
        let kept = earlier.as_ref().map(|owner| renamed(&owner.object, &owner.origins, &origins));
        let mut this = Self::empty(mirror, file, origins, &kept.unwrap_or_default(), reset);
        this.replaces = occupant.as_ref().map(|occupant| occupant.id);
        match (occupant, earlier.as_ref().map(|owner| owner.original)) {
            (None, _) if wishes.adopts => Err(Error::NotFound(format!(
                "{interface} has no XDP program to adopt; to attach this one, use `--on-exit kernel`"
            ))),
            (Some(occupant), _) if occupant.name == uxdp_core::DISPATCHER => {
                Err(Error::Unsupported(format!(
                    "{interface} has libxdp's dispatcher, which libxdp would lose track of if it were adopted; \
                 load its programs under `uxdp exec --on-exit kernel` instead"
                )))
            }
            (Some(occupant), None) if !wishes.adopts => Err(Error::invalid(format!(
                "{interface} already has XDP program `{}` (id {}); if it is this object's, add --adopt, and otherwise detach it",
                Plain(&occupant.name),
                occupant.id
            ))),
            (Some(occupant), original) if wishes.adopts || original.flatten().is_some() => {
                let refused = |why| {
                    Error::invalid(format!(
                        "cannot adopt `{}` (id {}) on {interface}: {why}",
                        Plain(&occupant.name),
                        occupant.id
                    ))
                };
                *this.mirror.registry.objects.lock() =
                    [file.clone()].into_iter().chain(wishes.callees.clone()).collect();
                this.adopt_maps(file, occupant.id, reset).map_err(refused)?;
                // After a crash the original lives on only if it could be pinned. A copy does as well.
                let find = |id| {
                    KernelProgram::by_id(id)
                        .map(|(program, _)| program)
                        .or_else(|_| Ok(matching::plain_program(occupant.id)?.0))
                };
                this.original =
                    original.unwrap_or(Some(occupant.id)).map(find).transpose().map_err(&failed)?;
                Ok(this)
            }
            _ => this.inherit_maps(file).map(|()| this),
        }
    }

    /// Makes the maps of an object that is to take this one's place.
    pub fn successor(&self, file: &ObjectFile, origins: Origins, reset: &BTreeSet<String>) -> Result<Self> {
        if self.is_adopted() {
            return Err(Error::Unsupported(
                "an adopted program is its own loader's; replace it with that, and adopt again".into(),
            ));
        }
        let kept = renamed(&self.kept, &self.origins, &origins);
        let mut next = Self::empty(self.mirror.clone(), file, origins, &kept, reset);
        next.inherit_maps(file).map(|()| next)
    }

    fn empty(
        mirror: Arc<Mirror>,
        file: &ObjectFile,
        origins: Origins,
        earlier: &[KeptMap],
        reset: &BTreeSet<String>,
    ) -> Self {
        let open = |kept: &KeptMap| Some((kept.clone(), Description::of(kept.id).ok()?.open().ok()?));
        let earlier = earlier.iter().filter(|kept| !reset.contains(&kept.name)).filter_map(open).collect();
        let (btf, (maps, kept, loose, programs)) = (KernelBtf::load(file.btf.as_deref()), Default::default());
        Self {
            mirror,
            btf,
            maps,
            kept,
            origins,
            loose,
            programs,
            earlier,
            replaces: None,
            original: None,
            matched: None,
        }
    }

    pub fn is_adopted(&self) -> bool {
        self.original.is_some()
    }

    fn earlier(&self, spec: &MapSpec) -> Option<&(KeptMap, KernelMap)> {
        self.earlier.iter().find(|(kept, _)| kept.name == spec.name)
    }

    fn serve(&self, spec: &MapSpec, id: u32) -> Result<Held, String> {
        let (description, changes) = (Description::of(id)?, self.mirror.registry.changes());
        let descriptor = description.open().map_err(|error| error.to_string())?;
        if spec.inner.is_some_and(|inner| inner.def.kind == MapKind::ProgArray) {
            return Err(
                "the kernel would empty its program arrays after a crash, so it cannot be the fallback"
                    .into(),
            );
        }
        changes.suggest_template(id, spec);
        let served = changes
            .adoption(None)
            .adopt(description)
            .map_err(|why| why.split_once("`: ").map_or(&*why, |(_, why)| why).to_owned())?;
        Ok((served, descriptor))
    }

    fn create(&self, spec: &MapSpec) -> Result<Held, String> {
        let mut spec = spec.clone();
        if spec.def().max_entries == 0 {
            return Err(format!(
                "its max_entries is 0, for the loader to set; give one, as with `--max-entries {}=1024`",
                spec.name
            ));
        }
        // Then both sides use the same memory.
        if spec.data.is_some() && !spec.frozen && !spec.def().has_special_fields() {
            spec.shape.def.flags |= flags::MMAPABLE;
        }
        let map = KernelMap::create(&spec, self.btf.as_ref()).map_err(|error| error.to_string())?;
        self.serve(&spec, kernel::id(&map).map_err(|error| error.to_string())?)
    }

    fn add_map(&mut self, file: &ObjectFile, map: Result<Held, String>) {
        let index = self.maps.len();
        let keep = |(map, _): &Held| KeptMap {
            name: file.maps[index].name.clone(),
            id: map.description.id,
            variables: variables(file, index),
        };
        self.kept.extend(map.iter().map(keep));
        self.maps.push(map);
    }

    /// Shares the earlier maps that have the same names, and makes the others.
    fn inherit_maps(&mut self, file: &ObjectFile) -> Result<()> {
        for (index, spec) in file.maps.iter().enumerate() {
            let map = match self.earlier(spec).filter(|_| !spec.frozen) {
                Some((kept, old)) => match (old.def().essence() == spec.def().essence(), &spec.data) {
                    (false, None) => {
                        return Err(Error::invalid(format!(
                            "map `{0}` does not match: in the kernel it is {1}, and would be {2}; to start it empty, use `--reset {0}`",
                            Plain(&spec.name),
                            old.def().describe(),
                            spec.def().describe()
                        )));
                    }
                    (true, _)
                        if !holds_programs(spec.def().kind) && kept.variables == variables(file, index) =>
                    {
                        self.serve(spec, kept.id)
                    }
                    _ => self.create(spec),
                },
                None => self.create(spec),
            };
            self.add_map(file, map);
        }
        self.mirror.registry.changes().mirror_all().map_err(Error::invalid)
    }

    /// Takes the maps of the kernel's program, which must be one of the object's.
    fn adopt_maps(
        &mut self,
        file: &mut ObjectFile,
        program: u32,
        reset: &BTreeSet<String>,
    ) -> Result<(), String> {
        if let Some(name) = reset.first() {
            return Err(format!("map `{}` is its own, and cannot be reset", Plain(name)));
        }
        let found =
            matching::find(file, program).map_err(|why| format!("it is not from this object: {why}"))?;
        let mut used = HashMap::new();
        for (spec, id) in found.program.maps.iter().zip(&found.maps) {
            let map = id.map_or_else(|| self.create(spec), |id| self.serve(spec, id));
            used.insert(&spec.name, map.map_err(|why| format!("map `{}`: {why}", Plain(&spec.name)))?);
        }
        // This takes up the programs that it calls, and so their maps.
        self.mirror.registry.changes().mirror_all()?;
        for index in 0..file.maps.len() {
            let (spec, served) = (&file.maps[index], self.mirror.registry.maps());
            let short = kernel::name(&sys::object_name(&spec.name));
            let is_namesake = |map: &&Arc<ServedMap>| {
                [&short, &spec.name].iter().any(|name| *name == map.name())
                    && map.def().value_size == spec.def().value_size
            };
            let id = self
                .earlier(spec)
                .map(|(kept, _)| kept.id)
                .or_else(|| Some(served.iter().find(is_namesake)?.description.id));
            let map = used.remove(&spec.name).map(Ok).or_else(|| Some(self.serve(spec, id?)));
            let map = map.unwrap_or_else(|| Err("the adopted program does not use it".into()));
            if let Ok((map, _)) = &map {
                let (spec, theirs) = (&mut file.maps[index], map.spec());
                (spec.shape.def, spec.inner, spec.frozen) = (
                    map.def().essence(),
                    spec.inner
                        .zip(theirs.inner)
                        .map(|(own, theirs)| uxdp_core::Shape { def: theirs.def, ..own }),
                    theirs.frozen,
                );
                spec.data = theirs.data.or(spec.data.take());
                spec.slots.clear();
            }
            self.add_map(file, map);
        }
        (self.matched, self.earlier) = (Some(found.program.name.clone()), Vec::new());
        Ok(())
    }

    /// One for each of the object's maps, or why there is none.
    pub fn maps(&self) -> impl Iterator<Item = Result<&Arc<ServedMap>, &String>> {
        self.maps.iter().map(|map| map.as_ref().map(|(map, _)| map))
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = &Held> {
        self.maps.iter().flatten()
    }

    /// What the earlier deployment had in a map that is made anew, because its entries may name programs.
    pub fn old_slots(&self, spec: &MapSpec) -> Result<Vec<OldSlot>> {
        let Some((_, old)) = self.earlier(spec).filter(|_| holds_programs(spec.def().kind)) else {
            return Ok(Vec::new());
        };
        let name = |id| {
            std::io::Result::Ok(match Record::of(id)? {
                Some(record) => record.name().into(),
                None => KernelProgram::by_id(id)?.1,
            })
        };
        let slot = |(key, value): (_, Vec<u8>)| {
            Ok(OldSlot {
                program: kernel::program_in(spec.def().kind, &value).map(name).transpose()?,
                key,
                value,
            })
        };
        let slots: std::io::Result<_> = uxdp_control::state::sorted_entries(old, false)
            .and_then(|entries| entries.into_iter().map(slot).collect());
        slots.map_err(Error::system(format!("read the kernel's map `{}`", Plain(&spec.name))))
    }

    /// Gives variables whose section is new the values that their namesakes have now, unless they were `assigned`.
    pub fn take_variables(&self, assigned: &BTreeSet<String>) {
        let is_new = |kept: &&KeptMap| self.earlier.iter().all(|(old, _)| old.id != kept.id);
        for (old, theirs) in self
            .earlier
            .iter()
            .filter(|(old, map)| !old.variables.is_empty() && map.def().flags & flags::RDONLY_PROG == 0)
        {
            let (mut bytes, served) = (vec![0; theirs.def().value_len()], self.mirror.registry.map(old.id));
            let read = match served {
                Some(served) => served.store().lookup(&[0; 4], &mut bytes, 0),
                None => theirs.lookup(&[0; 4], &mut bytes, 0),
            };
            for (name, from, size) in
                old.variables.iter().filter(|(name, ..)| read.is_ok() && !assigned.contains(name))
            {
                let place = |kept: &KeptMap| {
                    Some((
                        self.mirror.registry.map(kept.id)?,
                        kept.variables.iter().find(|own| (&own.0, own.2) == (name, *size))?.1,
                    ))
                };
                if let Some(((map, to), value)) =
                    self.kept.iter().filter(is_new).find_map(place).zip(bytes.get(*from..from + size))
                {
                    // A constant refuses this.
                    _ = map.store().write_part(to, value);
                }
            }
        }
    }

    /// A new map for a map of maps.
    pub fn new_inner(&self, spec: &MapSpec) -> Result<Arc<ServedMap>, String> {
        Ok(self.loose.lock().push_mut(self.create(spec)?).0.clone())
    }

    /// Changes a slot in the kernel, and then in uxdp.
    pub fn change_slot(
        &self,
        map: &ServedMap,
        key: &[u8],
        change: impl FnOnce(&KernelMap) -> uxdp_maps::Result<()>,
    ) -> uxdp_maps::Result<()> {
        let changes = self.mirror.registry.changes();
        change(&map.description.open().map_err(crate::errno)?)?;
        changes.mirror(map, key).map_err(|why| {
            log::error!("{why}");
            Errno::OPNOTSUPP
        })?;
        let inner = map.raw.inner(key);
        self.loose
            .lock()
            .retain(|(loose, _)| inner.as_ref().is_none_or(|inner| inner.id() != loose.raw.id()));
        Ok(())
    }

    /// The descriptor of a program that has been [added](Self::add_program), for as long as this lives.
    pub fn program_number(&self, name: &str) -> Option<i32> {
        self.programs.lock().get(name).map(|program| program.as_fd().as_raw_fd())
    }

    /// The served maps of one of the object's programs, the kernel's, and a record of it.
    pub(super) fn parts(
        &self,
        executable: &Executable,
        owner: Owner,
    ) -> std::io::Result<(Vec<Arc<ServedMap>>, Vec<KernelMap>, Record)> {
        let maps: Option<Vec<_>> =
            executable.maps().iter().map(|raw| self.mirror.registry.map_of(raw)).collect();
        let maps = maps.ok_or(std::io::ErrorKind::NotFound)?;
        let theirs = maps.iter().map(|map| map.description.open()).collect::<Result<_, _>>()?;
        let record =
            Record::new(executable.program(), maps.iter().map(|map| map.description.id).collect(), owner)?;
        Ok((maps, theirs, record))
    }

    pub(super) fn plain_program(&self, name: &str) -> Option<Arc<KernelProgram>> {
        self.programs.lock().get(name).cloned()
    }

    /// Gives the kernel a copy of one of the object's programs.
    pub fn add_program(&self, executable: &Arc<Executable>) -> Result<()> {
        let failed = Error::system("give the kernel a copy of the program");
        let (maps, theirs, record) = self.parts(executable, Owner::default()).map_err(&failed)?;
        let plain = kernel::load(executable.program(), &theirs)?;
        let id = kernel::bind_map(&plain, &record).and_then(|()| kernel::id(&plain)).map_err(&failed)?;
        let served = ServedProgram {
            id,
            real: None,
            compilation: executable.clone().into(),
            maps,
            dispatch: None,
            record: Some(record.into()),
            extended: None,
        };
        self.mirror.registry.changes().add_program(Arc::new(served));
        self.programs.lock().insert(executable.program().name.clone(), Arc::new(plain));
        Ok(())
    }
}
