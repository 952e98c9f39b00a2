//! Where an object's maps are kept: in shared memory, in pinned files, or in the kernel.

mod backend;
#[cfg(feature = "af-xdp")]
mod fallback;
mod kernel;
pub(crate) mod pins;

pub(crate) use backend::{Backend, Opened, Referent};

use uxdp_core::MapSpec;
use uxdp_maps::{Map, MapDef, MapKind};

use crate::{Engine, Object, Result};

/// What a slot holds, in terms that mean the same to another instance.
pub(crate) enum Content {
    Nothing,
    Program(String),
    /// One of the object's maps.
    Named(String),
    /// A map without a name, and the slots to fill in it.
    Inner(uxdp_maps::Map, Vec<Slot>),
}

pub(crate) struct Slot {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub content: Content,
}

impl Object {
    /// The backend for a load, which may change the maps to fit those that it finds in the kernel.
    pub(crate) fn backend(&mut self, predecessor: Option<&dyn Backend>) -> Result<Box<dyn Backend>> {
        if let Some(successor) = predecessor.map(|backend| backend.successor(self)).transpose()?.flatten() {
            return Ok(successor);
        }
        Ok(match self.engine {
            #[cfg(feature = "af-xdp")]
            _ if let Some(wishes) = self.kept.clone().filter(|_| predecessor.is_none()) => {
                Box::new(fallback::Fallback::new(self, wishes)?)
            }
            Engine::Kernel => Box::new(kernel::Kernel::new(self.file.btf.as_deref())),
            _ => Box::new(backend::Userspace),
        })
    }

    pub(crate) fn adjusted(&self, def: MapDef) -> MapDef {
        self.controls.map_or(def, |controls| controls.adjust_map(def))
    }

    /// A new, empty map in memory.
    pub(crate) fn create_map(&self, spec: &MapSpec) -> Result<Map, String> {
        if spec.def().max_entries == 0 {
            return Err(format!(
                "its max_entries is 0, for the loader to set; give one, as with `--max-entries {}={}`",
                spec.name,
                if spec.def().kind == MapKind::CpuMap { uxdp_maps::possible_cpus() } else { 1024 }
            ));
        }
        let template = spec.inner.map(|inner| self.adjusted(inner.def));
        Map::create(self.adjusted(*spec.def()), template).map_err(|error| error.to_string())
    }
}
