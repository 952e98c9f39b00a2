//! Taking maps over from the kernel, and mirroring their slots. An error is the reason, for people.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::sync::Arc;

use uxdp_maps::{Errno, MapDef, MapKind, MapStore, flags};

use super::sharing::KernelUsers;
use super::{Changes, Origin, ServedProgram, Use};
use crate::kernel::{self, Description};
use crate::maps::{Holding, Mirrored, ServedMap};
use crate::replica;

/// Takes over any number of maps, and asks the kernel only once who else uses them.
pub struct Adoption<'a> {
    changes: &'a Changes<'a>,
    loading: Option<u32>,
    users: OnceCell<KernelUsers>,
}

impl Changes<'_> {
    /// `loading` is the id of the program that wants the maps, if it is not served yet.
    pub fn adoption(&self, loading: Option<u32>) -> Adoption<'_> {
        Adoption { changes: self, loading, users: OnceCell::new() }
    }

    /// Makes a slot hold what the kernel's does.
    pub fn mirror(&self, map: &ServedMap, key: &[u8]) -> Result<(), String> {
        self.adoption(None).mirror(map, key)
    }

    /// A program that is to go in a map, which must be served.
    pub fn program_for(&self, map: &ServedMap, id: u32) -> Result<Arc<ServedProgram>, String> {
        let program = match self.registry.program(id) {
            Some(program) => program,
            None if self.registry.switch.is_some() || !self.registry.reopened.lock().is_empty() => self
                .take_up(id)
                .map_err(|why| format!("{map} holds a program that uxdp cannot run: {why}"))?,
            None => {
                return Err(format!(
                    "{map} is served by uxdp, but program {id} was not loaded under this `uxdp exec`"
                ));
            }
        };
        program
            .record
            .iter()
            .filter(|_| map.def().kind == MapKind::ProgArray)
            .for_each(|record| record.mark_as_callee());
        Ok(program)
    }

    /// Makes all slots hold what the kernel's do, whoever has changed them.
    pub fn mirror_all(&self) -> Result<(), String> {
        let (adoption, mut done) = (self.adoption(None), HashSet::new());
        // Each may bring more.
        while let Some(map) = self
            .registry
            .maps()
            .into_iter()
            .find(|map| map.holding == Holding::Slots && done.insert(map.description.id))
        {
            adoption.mirror_map(&map)?;
        }
        Ok(())
    }
}

impl Adoption<'_> {
    fn template(&self, map: &Description, origin: Option<&Origin>) -> Result<Option<MapDef>, String> {
        match (origin, kernel::inner_maps(map.id).as_deref()) {
            (Some(Origin::Template(def)), _) => Ok(Some(*def)),
            (_, None) => Ok(None),
            (_, Some([inner, ..])) => Ok(Some(Description::of(*inner)?.shape.def)),
            (_, Some([])) => Err(format!(
                "map `{}`: uxdp cannot have its inner maps, or cannot tell their shape; make it under `uxdp exec`",
                map.name
            )),
        }
    }

    /// An error if the map cannot be taken over.
    pub fn check(&self, map: &Description) -> Result<(), String> {
        let (registry, holding) = (self.changes.registry, Holding::of(map));
        let why = match map.shape.def.kind {
            _ if registry.map(map.id).is_some() => return Ok(()),
            MapKind::XskMap => "frames in uxdp cannot reach a control plane's own AF_XDP sockets",
            _ if let Some(why) = replica::obstacle(&map.shape.def).filter(|_| registry.switch.is_some()) => {
                return Err(format!(
                    "map `{}`: {why}, so the kernel cannot be the fallback; use `--on-exit closed`",
                    map.name
                ));
            }
            MapKind::BloomFilter if !registry.tables.read().origins.contains_key(&map.id) => {
                "the kernel does not reveal a bloom filter's contents; make it under `uxdp exec`"
            }
            _ if holding == Holding::Mapped && map.is_frozen => {
                "it is frozen, so uxdp's programs could not write its memory; freeze it only if it has BPF_F_RDONLY_PROG"
            }
            _ if holding.can_be_shared() => return Ok(()),
            _ => {
                registry.wait_for_calls(map.id, Use::Load);
                return self
                    .users
                    .get_or_init(|| self.changes.kernel_users(self.loading))
                    .check(map.id, &map.name);
            }
        };
        Err(format!("map `{}`: {why}", map.name))
    }

    /// The served map, which is taken over now if need be.
    pub fn adopt(&self, description: Description) -> Result<Arc<ServedMap>, String> {
        let (registry, id, name) = (self.changes.registry, description.id, description.name.clone());
        // One that has been frozen since is read again, for the verifier has trusted the kernel's bytes.
        let is_current = |map: &Arc<ServedMap>| {
            map.holding == Holding::Constant || Holding::of(&description) != Holding::Constant
        };
        if let Some(map) = registry.map(id).filter(is_current) {
            return Ok(map);
        }
        self.check(&description)?;
        let origin = registry.tables.read().origins.get(&id).cloned();
        let template = self.template(&description, origin.as_ref())?;
        let filled = if let Some(Origin::Members(copy)) = origin { Some(copy) } else { None };
        let copy = || {
            registry.wait_for_calls(id, Use::Write);
            let map = Arc::new(ServedMap::adopt(
                description,
                template,
                filled,
                registry.services.clone(),
                registry.switch.is_some(),
            )?);
            map.replica.iter().filter(|_| registry.is_owner()).try_for_each(|replica| replica.take_over())?;
            registry.tables.write().maps.insert(id, map.clone());
            std::io::Result::Ok(map)
        };
        let map = registry.holding_calls(vec![id], copy);
        let map = map.map_err(|error| format!("map `{name}` cannot be taken over: {error}"))?;
        // While the kernel is the owner, its slots can wait.
        if map.holding == Holding::Slots && registry.is_owner() {
            self.mirror_map(&map).inspect_err(|_| _ = registry.tables.write().maps.remove(&id))?;
        }
        Ok(map)
    }

    /// The served maps with these ids. None is taken over unless all can be.
    pub fn adopt_all(&self, ids: &[u32]) -> Result<Vec<Arc<ServedMap>>, String> {
        let check = |id: &u32| Description::of(*id).and_then(|map| self.check(&map).map(|()| map));
        ids.iter().map(check).collect::<Result<Vec<_>, _>>()?.into_iter().map(|map| self.adopt(map)).collect()
    }

    fn mirror_map(&self, map: &ServedMap) -> Result<(), String> {
        let slots = match map.description.slots() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
            other => other.map_err(|error| format!("{map} cannot be mirrored: {error}"))?,
        };
        let mut stale: HashSet<_> = map.slots.lock().keys().cloned().collect();
        for (key, value) in slots {
            stale.remove(&key);
            if map.slots.lock().get(&key).is_none_or(|known| known.value != value) {
                self.mirror(map, &key)?;
            }
        }
        stale.iter().try_for_each(|key| self.mirror(map, key))
    }

    fn mirror(&self, map: &ServedMap, key: &[u8]) -> Result<(), String> {
        let (raw, mut value) = (&map.raw, vec![0; map.raw.value_len()]);
        let failed = |error: &dyn std::fmt::Display| format!("{map} cannot be mirrored: {error}");
        match map.description.open().and_then(|theirs| Ok(theirs.lookup(key, &mut value, 0)?)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                if map.slots.lock().remove(key).is_some() {
                    _ = raw.delete(key);
                }
                return Ok(());
            }
            other => other.map_err(|error| failed(&error))?,
        }
        if map.slots.lock().get(key).is_some_and(|known| known.value == value) {
            return Ok(());
        }
        let word = |index: usize| value.as_chunks().0.get(index).copied().map_or(0, u32::from_ne_bytes);
        let mut inner = None;
        let stored: Result<(), Errno> = if map.def().kind.holds_maps() {
            raw.set_inner(key, &inner.insert(self.adopt(Description::of(word(0))?)?).raw, flags::ANY)
        } else if map.def().kind == MapKind::ProgArray {
            let program = self.changes.program_for(map, word(0))?;
            let (address, target) = program.compilation.wait()?.callee().map_err(|error| failed(&error))?;
            // SAFETY: it is a compiled program's entry, and the kernel has found it fit for this array's callers.
            unsafe { raw.set_slot(key, &value, address, target, flags::ANY) }
        } else {
            let program = (word(1) != 0).then(|| self.changes.program_for(map, word(1))).transpose()?;
            let program = program
                .map(|program| program.compilation.wait().map(|executable| (program.id, executable as _)))
                .transpose()?;
            raw.set_destination(key, &value, program, flags::ANY)
        };
        stored.map_err(|error| failed(&error))?;
        map.slots.lock().insert(key.into(), Mirrored { value, _inner: inner });
        Ok(())
    }
}
