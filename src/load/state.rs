//! A loaded object's maps as JSON. `uxdp-control` does the reading and writing.

use std::io::Write;
use std::sync::Arc;

use uxdp_control::state::{self, Catalogue, EventSource, Held, MapOwner, TypedMap};
use uxdp_core::MapSpec;
use uxdp_maps::MapKind;

use super::maps::Map;
use super::maps::events::Events;
use crate::{Error, Loaded, Result};

impl Loaded {
    /// Adds the entries of a JSON state to the maps. After an error, those before it are in place.
    ///
    /// # Errors
    /// If the JSON is malformed, names a map that the object lacks, or has an entry that does not fit. The message
    /// names the map and the entry.
    pub fn load_state(&self, json: impl AsRef<[u8]>) -> Result<()> {
        state::load(self, json.as_ref()).map(|()| self.tidy())
    }

    /// Like [`Self::load_state`], and then removes every other entry from the maps that the state names. An entry that
    /// stays is never missing meanwhile, and a malformed state changes nothing.
    ///
    /// # Errors
    /// As [`Self::load_state`], and if the state names a map from which nothing can be removed.
    pub fn replace_state(&self, json: impl AsRef<[u8]>) -> Result<()> {
        state::replace(self, json.as_ref()).map(|()| self.tidy())
    }

    /// Writes every map's entries as JSON that [`Self::load_state`] reads. It leaves out constants,
    /// events, bloom filters, and array elements that are all zero.
    ///
    /// # Errors
    /// If `writer` fails, or a map cannot be read.
    pub fn dump_state(&self, writer: impl Write) -> Result<()> {
        state::dump(&self.stateful(), writer).map_err(Error::system("write the map state"))
    }

    /// `bytes` as one line of JSON, read as the object's struct, union, enum or typedef `name`.
    /// Bytes beyond the type's size, such as a perf event's packet, go under `_rest`.
    ///
    /// # Errors
    /// If the object has no type of that name.
    pub fn decode(&self, name: &str, bytes: &[u8]) -> Result<String> {
        Ok(state::decode_as(state::named_type(self.0.object.file.btf.as_deref(), name)?, bytes).to_string())
    }
}

#[doc(hidden)]
impl Catalogue for Loaded {
    fn find(&self, name: &str) -> Result<TypedMap> {
        self.map(name).map(typed)
    }

    fn all(&self) -> Vec<TypedMap> {
        self.maps().filter(|map| map.name() != uxdp_core::chain::COUNTS).map(typed).collect()
    }
}

fn typed(map: Map) -> TypedMap {
    let spec = MapSpec { shape: map.shape(), ..map.spec().clone() };
    let (btf, store) = (map.loaded.0.object.file.btf.clone(), map.store.clone());
    TypedMap { spec, btf, store, owner: Some(Arc::new(Owner(map))) }
}

struct Owner(Map);

impl MapOwner for Owner {
    fn held(&self, key: &[u8], value: &[u8]) -> Option<Held> {
        match self.0.inner(key) {
            Some(inner) if inner.is_inner => Some(Held::Inner(typed(inner))),
            Some(named) => Some(Held::Named(typed(named))),
            None if self.0.kind() == MapKind::ProgArray => {
                Some(Held::Program(self.0.program_name(key, value)))
            }
            None => self.0.destination_program(key).map(Held::Program),
        }
    }

    fn set_program(&self, index: u32, program: &str) -> Result<()> {
        self.0.set_program(index, &self.0.loaded.program(program)?)
    }

    fn set_destination(&self, key: &[u8], number: u32, program: Option<&str>) -> Result<()> {
        self.0.set_destination(
            key,
            number,
            program.map(|name| self.0.loaded.program(name)).transpose()?.as_ref(),
        )
    }

    fn set_inner(
        &self,
        key: &[u8],
        name: Option<&str>,
        max_entries: Option<u32>,
        fill: &dyn Fn(&TypedMap) -> Result<()>,
    ) -> Result<()> {
        let inner = name.map_or_else(|| self.0.new_inner(max_entries), |name| self.0.loaded.map(name))?;
        fill(&typed(inner.clone()))?;
        self.0.set_inner(key, &inner)
    }

    fn note_write(&self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.0.note_write(key, value)
    }

    fn events(&self) -> Result<Box<dyn EventSource>> {
        Ok(Box::new(self.0.events()?))
    }
}

#[doc(hidden)]
impl EventSource for Events {
    fn next_event(&mut self) -> Option<(u32, Vec<u8>)> {
        self.next().map(|event| (event.cpu, event.data))
    }

    fn lost_events(&self) -> u64 {
        self.lost()
    }
}
