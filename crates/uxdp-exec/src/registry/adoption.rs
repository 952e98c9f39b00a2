//! Taking maps over from the kernel, and mirroring their slots. An error is the reason, for people.

use std::cell::OnceCell;
use std::sync::Arc;

use uxdp_maps::{Errno, MapDef, MapKind, MapStore, flags};

use super::sharing::KernelUsers;
use super::{Changes, Origin, ServedProgram, Use};
use crate::kernel::{self, Description};
use crate::maps::{Holding, Mirrored, ServedMap};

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
        let unserved =
            || format!("{map} is served by uxdp, but program {id} was not loaded under this `uxdp exec`");
        self.registry.program(id).ok_or_else(unserved)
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
        let mut tables = registry.tables.write();
        registry.wait_for_calls(id, Use::Write);
        let origin = tables.origins.get(&id);
        let template = self.template(&description, origin)?;
        let filled = if let Some(Origin::Members(copy)) = origin { Some(copy.clone()) } else { None };
        let failed = |error| format!("map `{name}` cannot be taken over: {error}");
        let map = Arc::new(
            ServedMap::adopt(description, template, filled, registry.services.clone()).map_err(failed)?,
        );
        tables.maps.insert(id, map.clone());
        drop(tables);

        if map.holding == Holding::Slots {
            let mut keys = Vec::new();
            let listed = map
                .description
                .open()
                .and_then(|theirs| Ok(theirs.entries(&mut |key, _| keys.push(key.to_vec()))?));
            let mirrored =
                listed.map_err(failed).and_then(|()| keys.iter().try_for_each(|key| self.mirror(&map, key)));
            mirrored.inspect_err(|_| _ = registry.tables.write().maps.remove(&id))?;
        }
        Ok(map)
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
            let (address, target) = program.executable.callee().map_err(|error| failed(&error))?;
            // SAFETY: it is a compiled program's entry, and the kernel has found it fit for this array's callers.
            unsafe { raw.set_slot(key, &value, address, target, flags::ANY) }
        } else {
            let program = (word(1) != 0).then(|| self.changes.program_for(map, word(1))).transpose()?;
            let program = program.map(|program| (program.id, program.executable.clone() as _));
            raw.set_destination(key, &value, program, flags::ANY)
        };
        stored.map_err(|error| failed(&error))?;
        map.slots.lock().insert(key.into(), Mirrored { value, _inner: inner });
        Ok(())
    }
}
