//! Maps whose entries name other maps, programs, devices or CPUs.

use std::sync::Arc;

use uxdp_core::{Hook, MapSpec, Relocated, Shape};
use uxdp_maps::{Destination, MapDef, Pinned, flags, lock};
use uxdp_vm::Executable;

use super::{Map, MapKind};
use crate::store::{Content, Referent, Slot};
use crate::{Error, Program, Result};

impl Map {
    /// A new, empty map that this map of maps can hold, with the declared capacity or another.
    ///
    /// # Errors
    /// If this map holds no maps, or a map of that capacity cannot be made.
    #[doc(alias = "BPF_MAP_TYPE_ARRAY_OF_MAPS", alias = "BPF_MAP_TYPE_HASH_OF_MAPS")]
    pub fn new_inner(&self, max_entries: Option<u32>) -> Result<Map> {
        self.require(self.kind().holds_maps(), "a map of maps")?;
        let declared = self.spec().inner.map_or(*self.raw.def(), |inner| inner.def);
        let def = MapDef { max_entries: max_entries.unwrap_or(declared.max_entries), ..declared };
        let refused = |why: String| Error::invalid(format!("an inner map of `{}`: {why}", self.name()));
        if !declared.admits(&def) {
            return Err(refused(format!(
                "it must have {} entries, as declared, unless it has BPF_F_INNER_MAP",
                declared.max_entries
            )));
        }
        let def = self.loaded.0.object.adjusted(def);
        let is_kept = def.validate().is_ok() && (def.kind.is_fd_map() || Pinned::can_hold(def.kind));
        let spec = MapSpec::new(self.name(), Shape { def, ..self.spec().inner.unwrap_or(self.spec().shape) });
        let raw = match (
            self.loaded.0.backend.own_inner_map(&spec),
            self.loaded.0.pins.as_ref().filter(|_| is_kept),
        ) {
            (Some(own), _) => own.map_err(refused)?,
            (None, Some(pins)) => {
                pins.sweep(&self.loaded.0.object);
                pins.create_inner(self.name(), def)?
            }
            (None, None) => uxdp_maps::Map::create(def, None).map_err(|error| refused(error.to_string()))?,
        };
        self.loaded.0.backend.add_map(&spec, &raw)?;
        Ok(self.as_inner(raw))
    }

    fn as_inner(&self, raw: uxdp_maps::Map) -> Map {
        Map::new(self.loaded.clone(), raw, self.spec, true)
    }

    fn announce_slot(&self, key: &[u8], number: Option<u32>, referent: Option<Referent<'_>>) -> Result<()> {
        self.loaded.0.backend.fill_slot(&self.raw, key, number, referent).map_err(self.failed())
    }

    /// Stores a map in this map of maps.
    ///
    /// # Errors
    /// If this map holds no maps or has no room, or `inner` does not have the declared shape.
    pub fn set_inner(&self, key: &[u8], inner: &Map) -> Result<()> {
        self.require(self.kind().holds_maps(), "a map of maps")?;
        if !self.raw.template().is_some_and(|template| template.admits(inner.raw.def())) {
            return Err(Error::invalid(format!(
                "map `{}` does not match the inner maps that `{}` declares",
                inner.name(),
                self.name()
            )));
        }
        if self.loaded.0.backend.is_userspace() != inner.loaded.0.backend.is_userspace() {
            return Err(Error::invalid(format!(
                "only one of `{}` and `{}` is in the kernel",
                self.name(),
                inner.name()
            )));
        }
        self.announce_slot(key, None, Some(Referent::Map(&inner.raw)))?;
        self.raw.set_inner(key, &inner.raw, flags::ANY).map_err(self.failed())?;
        self.record(key)
    }

    /// The map that this map of maps holds at `key`.
    pub fn inner(&self, key: &[u8]) -> Option<Map> {
        let raw = self.raw.inner(key)?;
        Some(
            self.loaded.maps().find(|named| named.raw.id() == raw.id()).unwrap_or_else(|| self.as_inner(raw)),
        )
    }

    /// Stores a program of the same object in this program array. The next tail call goes to it.
    ///
    /// # Errors
    /// If this is no program array, the index is beyond its end, or the program is another object's or does not suit
    /// it.
    #[doc(alias = "BPF_MAP_TYPE_PROG_ARRAY")]
    pub fn set_program(&self, index: u32, program: &Program) -> Result<()> {
        self.require(self.kind() == MapKind::ProgArray, "a program array")?;
        let (id, (address, target)) = (self.id_of(program)?, program.executable.callee()?);
        // No caller is prepared until the slot is filled, and then it is checked itself.
        let programs = lock(&self.loaded.0.programs);
        let mut callers =
            programs.values().filter(|other| other.maps().iter().any(|map| map.id() == self.raw.id()));
        if callers.any(|caller| caller.program().attach_type != program.executable.program().attach_type) {
            return Err(self.refuse(program, "its section is not of the same kind as its callers'"));
        }
        self.announce_slot(&index.to_ne_bytes(), None, Some(Referent::Program(program.name())))?;
        // SAFETY: all of an object's programs have one engine, which made this address for its tail calls.
        unsafe { self.raw.set_slot(&index.to_ne_bytes(), &id.to_ne_bytes(), address, target, flags::ANY) }
            .map_err(self.failed())?;
        self.record(&index.to_ne_bytes())
    }

    /// Refuses a program that would tail-call one of another kind through this map.
    pub(in crate::load) fn check_caller(&self, caller: &Relocated) -> Result<()> {
        let slots = if self.kind() == MapKind::ProgArray { self.entries() } else { Vec::new() };
        let is_unlike = |name: &String| {
            self.loaded.0.object.file.attach_type(name).is_some_and(|own| own != caller.attach_type)
        };
        slots.iter().map(|(key, value)| self.program_name(key, value)).find(is_unlike).map_or(Ok(()), |callee| {
            let (caller, map) = (&caller.name, self.name());
            Err(Error::invalid(format!("program `{caller}` cannot use `{map}`: that holds `{callee}`, whose section is of another kind")))
        })
    }

    /// The name of the program in an entry of a program array.
    pub(crate) fn program_name(&self, key: &[u8], value: &[u8]) -> String {
        if let Some(program) = self.raw.target(key).as_ref().and_then(Executable::program_of) {
            return program.name.clone();
        }
        let id = value.first_chunk().map_or(0, |id| u32::from_ne_bytes(*id));
        self.loaded.0.object.programs().nth((id as usize).wrapping_sub(1)).unwrap_or_default().into()
    }

    /// Stores an interface's index in this `DEVMAP`, with a program of the same object to run on
    /// the frames that leave through it.
    ///
    /// # Errors
    /// If this is no map of devices, it has no room for the key, or the program does not suit it.
    #[doc(alias = "BPF_MAP_TYPE_DEVMAP", alias = "BPF_MAP_TYPE_DEVMAP_HASH")]
    pub fn set_device(&self, key: u32, ifindex: u32, program: Option<&Program>) -> Result<()> {
        self.require(matches!(self.kind(), MapKind::DevMap | MapKind::DevMapHash), "a map of devices")?;
        self.set_destination(&key.to_ne_bytes(), ifindex, program)
    }

    /// Opens a CPU's entry in this `CPUMAP`, with a program of the same object to run there.
    /// Without one, frames go to the host from that CPU.
    ///
    /// # Errors
    /// If this is no `CPUMAP`, it has no entry for that CPU, or the program does not suit it.
    #[doc(alias = "BPF_MAP_TYPE_CPUMAP")]
    pub fn set_cpu(&self, cpu: u32, program: Option<&Program>) -> Result<()> {
        const QUEUE_SIZE: u32 = 8192;
        self.require(self.kind() == MapKind::CpuMap, "a map of CPUs")?;
        self.set_destination(&cpu.to_ne_bytes(), QUEUE_SIZE, program)
    }

    pub(crate) fn set_destination(&self, key: &[u8], number: u32, program: Option<&Program>) -> Result<()> {
        let (hook, section) = if self.kind() == MapKind::CpuMap {
            (Hook::CpuMap, "xdp/cpumap")
        } else {
            (Hook::DevMap, "xdp/devmap")
        };
        let check = |program: &Program| match self.id_of(program)? {
            _ if self.value_size() < 8 => {
                Err(self.refuse(program, "its 4-byte values have no room for a program"))
            }
            _ if program.executable.program().attach_type.hook != hook => {
                Err(self.refuse(program, &format!("it is not in an `{section}` section")))
            }
            id => Ok((id, program.executable.clone() as _)),
        };
        let (value, target) = (u64::from(number).to_le_bytes(), program.map(check).transpose()?);
        self.announce_slot(key, Some(number), program.map(|program| Referent::Program(program.name())))?;
        self.raw
            .set_destination(key, &value[..self.value_size()], target, flags::ANY)
            .map_err(self.failed())?;
        self.record(key)
    }

    /// The name of the program of a `DEVMAP` or `CPUMAP` entry.
    pub(crate) fn destination_program(&self, key: &[u8]) -> Option<String> {
        let program = self.raw.target(key)?.downcast_ref::<Destination>()?.program.clone()?;
        Some(program.downcast_ref::<Executable>()?.program().name.clone())
    }

    fn refuse(&self, program: &Program, why: &str) -> Error {
        Error::invalid(format!("program `{}` cannot go in `{}`: {why}", program.name(), self.name()))
    }

    /// The number that stands for a program in values.
    fn id_of(&self, program: &Program) -> Result<u32> {
        let position = self.loaded.0.object.programs().position(|name| name == program.name());
        let own = position.filter(|_| Arc::ptr_eq(&self.loaded.0, &program.loaded.0));
        own.map(|position| position as u32 + 1)
            .ok_or_else(|| self.refuse(program, "it is of another loaded object"))
    }

    /// What the slot holds, unless it is empty or as the object declares it.
    fn slot(&self, key: &[u8], value: Vec<u8>) -> Option<Slot> {
        let content = match self.inner(key) {
            Some(inner) if inner.is_inner => Content::Inner(inner.raw, Vec::new()),
            Some(named) => Content::Named(named.name().into()),
            None if self.kind() == MapKind::ProgArray => Content::Program(self.program_name(key, &value)),
            None => self.destination_program(key).map_or(Content::Nothing, Content::Program),
        };
        let is_declared = |name: &String| {
            !self.is_inner
                && self
                    .spec()
                    .slots
                    .iter()
                    .any(|(index, declared)| index.to_ne_bytes() == key && declared == name)
        };
        match &content {
            Content::Program(name) | Content::Named(name) if is_declared(name) => None,
            _ => Some(Slot { key: key.into(), value, content }),
        }
    }

    /// The slots that the control plane has filled.
    pub(crate) fn slots(&self) -> Vec<Slot> {
        self.entries().into_iter().filter_map(|(key, value)| self.slot(&key, value)).collect()
    }

    /// Notes a change in the pinned file, if the map has slots.
    pub(super) fn record(&self, key: &[u8]) -> Result<()> {
        let Some(pins) = self.loaded.0.pins.as_ref().filter(|_| self.kind().is_fd_map()) else {
            return Ok(());
        };
        let slot = self.get(key).ok().flatten().and_then(|value| self.slot(key, value));
        pins.record(&self.raw, key, slot)
            .map_err(|why| Error::invalid(format!("map `{}`: {why}", self.name())))
    }

    /// Fills the slots that were taken over, then those that the object declares and are still empty.
    pub(crate) fn fill_slots(&self, slots: Vec<Slot>) -> Result<()> {
        slots.into_iter().try_for_each(|slot| self.restore(slot)).map_err(|error| match error {
            Error::NotFound(why) | Error::Invalid(why) => Error::invalid(format!(
                "map `{0}` does not match: an entry cannot be kept, because {why}; to start it empty, use `--reset {0}`",
                self.name()
            )),
            other => other,
        })?;
        // An array of tc programs, say, is no business of the XDP programs.
        let is_of_other_kind = |name: &String| self.loaded.0.object.skipped().any(|(other, _)| other == name);
        let is_unused = || {
            self.loaded.executables().iter().all(|own| own.maps().iter().all(|map| map.id() != self.raw.id()))
        };
        if self.spec().slots.iter().any(|(_, name)| is_of_other_kind(name)) && is_unused() {
            return Ok(());
        }
        for (index, name) in
            self.spec().slots.iter().filter(|(index, _)| self.raw.target(&index.to_ne_bytes()).is_none())
        {
            let content = if self.kind() == MapKind::ProgArray { Content::Program } else { Content::Named }(
                name.clone(),
            );
            self.restore(Slot { key: index.to_ne_bytes().into(), value: Vec::new(), content })?;
        }
        Ok(())
    }

    fn restore(&self, Slot { key, value, content }: Slot) -> Result<()> {
        let number = |bytes: &[u8]| bytes.first_chunk().map_or(0, |bytes| u32::from_ne_bytes(*bytes));
        match content {
            Content::Nothing => self.set_destination(&key, number(&value), None),
            Content::Program(name) if self.kind() == MapKind::ProgArray => {
                self.set_program(number(&key), &self.loaded.program(&name)?)
            }
            Content::Program(name) => {
                self.set_destination(&key, number(&value), Some(&self.loaded.program(&name)?))
            }
            Content::Named(name) => self.set_inner(&key, &self.loaded.map(&name)?),
            Content::Inner(raw, slots) => {
                let inner = self.as_inner(raw);
                slots.into_iter().try_for_each(|slot| inner.restore(slot))?;
                self.set_inner(&key, &inner)
            }
        }
    }
}
