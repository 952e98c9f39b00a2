//! Makes maps hold a state and nothing else, while they are in use.
//!
//! A dry run checks the whole state and finds its keys. Then the entries are loaded, and only then are the others
//! removed, so that an entry which stays is never missing.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use indexmap::IndexMap;
use uxdp_core::{Error, Result};
use uxdp_maps::{Errno, MapDef, MapStore, Storage, Visit, flags, lock};

use super::load::Parsed;
use super::{Catalogue, Held, MapOwner, TypedMap};

/// Stands for a map in the dry run, and keeps only the keys that it is given.
struct Keys(MapDef, Mutex<HashSet<Vec<u8>>>);

impl Keys {
    fn normal(&self, key: &[u8]) -> Vec<u8> {
        let mut key = key.to_vec();
        self.0.normalise_key(&mut key);
        key
    }

    fn add(&self, key: &[u8]) -> Result<()> {
        self.update(key, &[], 0)
            .map_err(|_| Error::invalid(format!("the map has room for only {} entries", self.0.max_entries)))
    }
}

impl MapStore for Keys {
    fn def(&self) -> &MapDef {
        &self.0
    }

    fn update(&self, key: &[u8], _: &[u8], _: u64) -> Result<(), Errno> {
        let (mut keys, most) = (lock(&self.1), self.0.max_entries);
        keys.insert(self.normal(key));
        let is_beyond =
            self.0.kind.storage() == Storage::Array && bytemuck::pod_read_unaligned::<u32>(key) >= most;
        if is_beyond || keys.len() > most as usize { Err(Errno::TOOBIG) } else { Ok(()) }
    }

    fn lookup(&self, _: &[u8], _: &mut [u8], _: u64) -> Result<(), Errno> {
        Err(Errno::OPNOTSUPP)
    }

    fn delete(&self, _: &[u8]) -> Result<(), Errno> {
        Err(Errno::OPNOTSUPP)
    }

    fn take(&self, _: &[u8], _: &mut [u8], _: u64) -> Result<(), Errno> {
        Err(Errno::OPNOTSUPP)
    }

    fn freeze(&self) -> Result<(), Errno> {
        Err(Errno::OPNOTSUPP)
    }

    fn write_part(&self, _: usize, _: &[u8]) -> Result<(), Errno> {
        Err(Errno::OPNOTSUPP)
    }

    fn entries(&self, _: Visit<'_>) -> Result<(), Errno> {
        Err(Errno::OPNOTSUPP)
    }
}

impl MapOwner for Keys {
    fn set_program(&self, index: u32, _: &str) -> Result<()> {
        self.add(&index.to_ne_bytes())
    }

    fn set_destination(&self, key: &[u8], _: u32, _: Option<&str>) -> Result<()> {
        self.add(key)
    }

    fn set_inner(
        &self,
        key: &[u8],
        _: Option<&str>,
        _: Option<u32>,
        _: &dyn Fn(&TypedMap) -> Result<()>,
    ) -> Result<()> {
        self.add(key)
    }

    fn held(&self, _: &[u8], _: &[u8]) -> Option<Held> {
        None
    }
}

/// The keys of a map's entries that are not among `wanted`.
fn others(map: &TypedMap, wanted: &Keys) -> Result<Vec<Vec<u8>>> {
    let (keys, mut others) = (lock(&wanted.1), Vec::new());
    let visit = &mut |key: &[u8], _: &[u8]| {
        others.extend((key.is_empty() || !keys.contains(&wanted.normal(key))).then(|| key.to_vec()))
    };
    map.store.entries(visit).map_err(|errno| map.failed(errno)).map(|()| others)
}

/// Deletes entries, clears an array's elements, or empties a queue.
fn remove(map: &TypedMap, keys: Vec<Vec<u8>>) -> Result<()> {
    let (kind, zeros) = (map.def().kind, vec![0; map.def().value_len()]);
    keys.iter().try_for_each(|key| {
        let outcome = match kind.storage() {
            Storage::Array if !kind.is_fd_map() => map.write(key, Some(&zeros), flags::ANY),
            Storage::Queue => map.store.take(key, &mut zeros.clone(), 0).map_err(|errno| map.failed(errno)),
            _ => map.write(key, None, 0),
        };
        // A program may have removed it meanwhile.
        outcome.or_else(|error| if map.get(key) == Err(Errno::NOENT) { Ok(()) } else { Err(error) })
    })
}

/// Loads a JSON state, and removes every other entry from the maps that it names.
pub fn replace(catalogue: &dyn Catalogue, json: &[u8]) -> Result<()> {
    let (state, mut wanted) =
        (Parsed::new(catalogue, json)?, IndexMap::<String, (TypedMap, Arc<Keys>)>::new());
    let mut for_dry_run = |map: &TypedMap| {
        if matches!(map.def().kind.storage(), Storage::Bloom | Storage::Ring) || map.spec.frozen {
            return Err(Error::invalid(format!(
                "map `{}`: nothing can be removed from it; leave it out of the file",
                map.spec.name
            )));
        }
        let (_, keys) = wanted
            .entry(map.spec.name.clone())
            .or_insert_with(|| (map.clone(), Arc::new(Keys(*map.def(), Mutex::default()))));
        Ok(TypedMap {
            store: keys.clone(),
            owner: map.owner.as_ref().map(|_| keys.clone() as _),
            ..map.clone()
        })
    };
    state.load_into(&state.maps.iter().map(&mut for_dry_run).collect::<Result<Vec<_>>>()?, false)?;

    let mut afterwards = Vec::new();
    for (map, keys) in wanted.values() {
        let others = others(map, keys)?;
        let has_room = others.len() + lock(&keys.1).len() <= map.def().max_entries as usize;
        if has_room && map.def().kind.storage() != Storage::Queue {
            afterwards.push((map, others))
        } else {
            remove(map, others)?
        }
    }
    state.load_into(&state.maps, true)?;
    afterwards.into_iter().try_for_each(|(map, others)| remove(map, others))
}
