//! Where an object's maps are kept: in shared memory, in pinned files, or in the kernel.

mod backend;
mod kernel;
pub(crate) mod pins;

pub(crate) use backend::{Backend, Referent};

use uxdp_core::MapSpec;
use uxdp_maps::{Map, MapDef, MapKind};

use crate::{Engine, Object};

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

/// A definition in words, for errors.
pub(crate) fn describe(def: &MapDef) -> String {
    let MapDef { kind, key_size, value_size, max_entries, flags, .. } = def;
    let special = if def.has_special_fields() { ", a lock or timer" } else { "" };
    let article = if kind.name().to_uppercase().starts_with(['A', 'L', 'X']) { "an" } else { "a" };
    format!(
        "{article} {kind} with {key_size}-byte keys, {value_size}-byte values, capacity {max_entries}{special} and flags {flags:#x}"
    )
}

impl Object {
    pub(crate) fn backend(&self) -> Box<dyn Backend> {
        match self.engine {
            Engine::Kernel => Box::new(kernel::Kernel::new(self.file.btf.as_deref())),
            _ => Box::new(backend::Userspace),
        }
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
