//! Map reuse: what a loaded object takes over from the one that it replaces, or from pinned files.

use std::collections::{BTreeMap, HashMap};

use uxdp_core::{Shape, earlier_names};
use uxdp_maps::{MapDef, Pinned};

use crate::load::maps::Map;
use crate::store::pins::{self, Pins, Staged};
use crate::store::{Backend, Opened, Slot};
use crate::{Error, Loaded, Object, Result};

/// Where a map's contents come from.
pub(crate) enum Inheritance {
    Nothing,
    /// The predecessor's map, which both then use.
    Shared(uxdp_maps::Map),
    /// The predecessor's entries, for a map that cannot be shared because it names programs or maps.
    Slots(Vec<Slot>),
    File(Pinned),
}

impl Inheritance {
    /// All of an object's maps. Nothing is changed until every map has been found fit.
    pub fn open_all(
        object: &Object,
        backend: &dyn Backend,
        predecessor: Option<&Loaded>,
        pins: Option<&Pins>,
        staged: &mut Vec<Staged>,
    ) -> Result<Vec<Opened>> {
        pins.iter().try_for_each(|pins| pins.check_origins(object, predecessor.map(|old| &old.0.object)))?;
        let earlier = predecessor.map(|old| old.earlier_names(object)).unwrap_or_default();
        let old = |index: usize| predecessor?.map(earlier.get(&object.file.maps[index].name)?).ok();
        let sources = (0..object.file.maps.len()).map(|index| Self::find(object, index, old(index), pins));
        let open = |(index, source): (usize, Self)| {
            let (map, slots) = source.open(object, index, pins, staged)?;
            map.iter()
                .try_for_each(|map| backend.add_map(&object.file.maps[index], map))
                .map(|()| (map, slots))
        };
        sources.collect::<Result<Vec<_>>>()?.into_iter().enumerate().map(open).collect()
    }

    fn find(object: &Object, index: usize, old: Option<Map>, pins: Option<&Pins>) -> Result<Self> {
        let spec = &object.file.maps[index];
        if spec.frozen || object.reset.contains(&spec.name) {
            return Ok(Self::Nothing);
        }
        let Some(old) = old else {
            let file = pins
                .filter(|_| pins::keeps(spec))
                .map(|pins| pins.inspect_named(object, index))
                .transpose()?;
            return Ok(file.flatten().map_or(Self::Nothing, Self::File));
        };
        let defs = |shape: Shape, inner: Option<Shape>| {
            [Some(shape), inner].map(|shape| shape.map(|shape| shape.def))
        };
        let (before, after) = (defs(old.spec().shape, old.spec().inner), defs(spec.shape, spec.inner));
        if spec.data.is_some() {
            let is_same =
                before == after && old.loaded.0.object.variables(old.spec) == object.variables(index);
            return Ok(if is_same { Self::Shared(old.raw) } else { Self::Nothing });
        }
        if before != after {
            let [before, after] = [before, after]
                .map(|defs| defs.iter().flatten().map(MapDef::describe).collect::<Vec<_>>().join(", of "));
            return Err(Error::invalid(format!(
                "map `{0}` does not match: it is {before}, and would be {after}; to start it empty, use `--reset {0}`",
                spec.name
            )));
        }
        Ok(if old.kind().is_fd_map() { Self::Slots(old.slots()) } else { Self::Shared(old.raw) })
    }

    fn open(
        self,
        object: &Object,
        index: usize,
        pins: Option<&Pins>,
        staged: &mut Vec<Staged>,
    ) -> Result<Opened> {
        let spec = &object.file.maps[index];
        let (pins, slots) = match (self, pins.filter(|_| pins::keeps(spec))) {
            (Self::Shared(map), _) => return Ok((Ok(map), Vec::new())),
            (Self::File(file), Some(pins)) => {
                return pins.adopt_named(file, spec).map(|(map, slots)| (Ok(map), slots));
            }
            (Self::Slots(slots), pins) => (pins, slots),
            (_, pins) => (pins, Vec::new()),
        };
        let map = match pins {
            Some(pins) => Ok(pins.create_named(object, index, staged)?),
            None => object.create_map(spec),
        };
        Ok((
            map.and_then(|map| spec.initialise(&map).map(|()| map).map_err(|errno| errno.to_string())),
            slots,
        ))
    }
}

impl Loaded {
    /// What it calls the maps and variables of an object that is to take its place.
    fn earlier_names(&self, successor: &Object) -> BTreeMap<String, String> {
        earlier_names(&self.0.object.origins(), &successor.origins())
    }

    /// Loads an object to take this one's place.
    pub(crate) fn reload(&self, object: &Object) -> Result<Loaded> {
        let (old, mut new) = (&self.0.object, object.clone());
        for (name, earlier) in &self.earlier_names(object) {
            if old.resized.contains(earlier)
                && !object.resized.contains(name)
                && let Ok(index) = old.file.map_index(earlier)
            {
                // The name may be a variable's now.
                _ = new.set_max_entries(name, old.file.maps[index].def().max_entries);
            }
            if !old.assigned.contains(earlier) || object.assigned.contains(name) {
                continue;
            }
            let (Ok(before), Ok(after)) = (old.global(earlier), new.global(name)) else { continue };
            if before.size == after.size && new.file.maps[after.map].frozen {
                new.assign(after, &old.initial(&before));
            }
        }
        Loaded::new(new, Some(self))
    }

    /// Gives variables whose section is new their values in `old`, which must be at rest.
    pub(crate) fn take_variables(&self, old: &Loaded) {
        let (mut by_name, mut contents) = (HashMap::new(), HashMap::new());
        for known in &old.0.object.file.globals {
            by_name.entry((&known.name, known.size)).or_insert(known);
        }
        let earlier = old.earlier_names(&self.0.object);
        for global in &self.0.object.file.globals {
            let Some(known) = earlier.get(&global.name).and_then(|name| by_name.get(&(name, global.size)))
            else {
                continue;
            };
            let specs = [&old.specs()[known.map], &self.specs()[global.map]];
            let (Ok(before), Ok(after)) = (old.map(&specs[0].name), self.map(&specs[1].name)) else {
                continue;
            };
            if before.raw.id() == after.raw.id()
                || specs.iter().any(|spec| spec.frozen || self.0.object.reset.contains(&spec.name))
            {
                continue;
            }
            let bytes = contents
                .entry(known.map)
                .or_insert_with(|| before.get(&[0; 4]).ok().flatten().unwrap_or_default());
            let mut value = bytes.get(known.offset..known.offset + known.size).unwrap_or_default().to_vec();
            // A lock or timer belongs to the map that it lies in.
            for (start, size) in specs[1].def().special_fields() {
                let [from, to] =
                    [start, start + size].map(|edge| edge.saturating_sub(global.offset).min(value.len()));
                value[from..to].fill(0);
            }
            _ = after.raw.write_part(global.offset, &value);
        }
        self.write_assigned();
    }

    /// Writes the variables that were set before the load over what was taken over.
    pub(crate) fn write_assigned(&self) {
        let object = &self.0.object;
        for global in object.file.globals.iter().filter(|global| object.assigned.contains(&global.name)) {
            let map = self.map(&self.specs()[global.map].name);
            // A constant has had its value from the start, and refuses this.
            _ = map.map(|map| map.store.write_part(global.offset, &object.initial(global)));
        }
    }
}
