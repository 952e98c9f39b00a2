//! A map with its name and types, wherever its contents are.

use std::sync::Arc;

use uxdp_core::btf::{Btf, Type, TypeId};
use uxdp_core::{Error, MapSpec, Result};
use uxdp_maps::{Errno, MapDef, MapKind, MapStore, Storage};

use super::EventSource;

/// Maps by name, which need not be one object's.
pub trait Catalogue {
    /// The error lists the names that there are.
    fn find(&self, name: &str) -> Result<TypedMap>;
    /// Every map whose contents can be reached.
    fn all(&self) -> Vec<TypedMap>;

    /// Those that a state holds: not constants, events or bloom filters.
    fn stateful(&self) -> Vec<TypedMap> {
        let has_state = |map: &TypedMap| {
            !map.spec.frozen && !matches!(map.def().kind.storage(), Storage::Ring | Storage::Bloom)
        };
        self.all().into_iter().filter(has_state).collect()
    }
}

/// What a slot refers to.
pub enum Held {
    /// One of the object's own maps.
    Named(TypedMap),
    /// A map that was made for this slot.
    Inner(TypedMap),
    /// A program of this name.
    Program(String),
}

fn out_of_reach<T>() -> Result<T> {
    Err(Error::invalid("the kernel has its contents; reach them with bpftool, under `uxdp exec`"))
}

/// What only the loaded object that has a map can do with it. An instance of `uxdp exec` can only tell what is held.
pub trait MapOwner: Send + Sync {
    /// What the slot at `key` refers to, if that is a map or a program.
    fn held(&self, key: &[u8], value: &[u8]) -> Option<Held>;

    /// Stores a program in a program array.
    fn set_program(&self, _index: u32, _program: &str) -> Result<()> {
        out_of_reach()
    }

    /// Stores a device or a CPU's queue size, with a program to run there.
    fn set_destination(&self, _key: &[u8], _number: u32, _program: Option<&str>) -> Result<()> {
        out_of_reach()
    }

    /// Stores the map of this name, or else a new one, once `fill` has filled it.
    fn set_inner(
        &self,
        _key: &[u8],
        _name: Option<&str>,
        _max_entries: Option<u32>,
        _fill: &dyn Fn(&TypedMap) -> Result<()>,
    ) -> Result<()> {
        out_of_reach()
    }

    /// Is told of each update, with its value, and of each deletion.
    fn note_write(&self, _key: &[u8], _value: Option<&[u8]>) -> Result<()> {
        Ok(())
    }

    /// Starts to read its events.
    fn events(&self) -> Result<Box<dyn EventSource>> {
        out_of_reach()
    }
}

/// A map whose keys and values can be read and written as JSON.
#[derive(Clone)]
pub struct TypedMap {
    /// Its name and types. Its definition is the store's.
    pub spec: MapSpec,
    /// The types that `spec` refers to.
    pub btf: Option<Arc<Btf>>,
    /// Its contents.
    pub store: Arc<dyn MapStore>,
    /// Only with one can its slots and events be reached.
    pub owner: Option<Arc<dyn MapOwner>>,
}

impl TypedMap {
    /// A map with no owner.
    pub fn new(spec: MapSpec, btf: Option<Arc<Btf>>, store: Arc<dyn MapStore>) -> Self {
        Self { spec, btf, store, owner: None }
    }

    pub(super) fn def(&self) -> &MapDef {
        self.store.def()
    }

    pub(super) fn btf_type(&self, id: TypeId) -> Option<Type<'_>> {
        self.btf.as_ref().filter(|_| id != 0).map(|btf| btf.get(id))
    }

    pub(super) fn failed(&self, errno: Errno) -> Error {
        Error::in_map(&self.spec.name)(errno)
    }

    pub(super) fn owner(&self) -> Result<&dyn MapOwner> {
        self.owner.as_deref().ok_or_else(|| self.failed(Errno::OPNOTSUPP))
    }

    pub(super) fn held(&self, key: &[u8], value: &[u8]) -> Option<Held> {
        self.owner.as_ref().filter(|_| self.def().kind.is_fd_map())?.held(key, value)
    }

    pub(super) fn get(&self, key: &[u8]) -> Result<Vec<u8>, Errno> {
        let mut value = vec![0; self.def().value_len()];
        self.store.lookup(key, &mut value, 0).map(|()| value)
    }

    /// Sets a key's value, or without one deletes the key.
    pub(super) fn write(&self, key: &[u8], value: Option<&[u8]>, flags: u64) -> Result<()> {
        if let (MapKind::LpmTrie, Some((length, address))) = (self.def().kind, key.split_first_chunk())
            && let (length, bits) = (u32::from_ne_bytes(*length), 8 * address.len())
            && length as usize > bits
        {
            return Err(Error::invalid(format!(
                "the prefix length is {length}, but this trie's addresses have only {bits} bits"
            )));
        }
        let written =
            value.map_or_else(|| self.store.delete(key), |value| self.store.update(key, value, flags));
        written.map_err(|errno| self.failed(errno))?;
        self.owner.as_ref().map_or(Ok(()), |owner| owner.note_write(key, value))
    }
}
