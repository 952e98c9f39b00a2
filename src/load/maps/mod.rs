//! A loaded object's maps, with keys and values as bytes.

pub(crate) mod events;
mod slots;
pub(crate) mod typed;

use std::sync::Arc;

use events::Events;
use uxdp_core::{MapSpec, Shape};
use uxdp_maps::{Errno, MapKind, MapStore, Storage, flags, lock, possible_cpus};

use crate::{Error, Loaded, Result};

/// When an update applies, and how.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UpdateFlags(u64);

impl UpdateFlags {
    /// Create or replace.
    #[doc(alias = "BPF_ANY")]
    pub const ANY: Self = Self(flags::ANY);
    /// Only create.
    #[doc(alias = "BPF_NOEXIST")]
    pub const NO_EXIST: Self = Self(flags::NOEXIST);
    /// Only replace. On a full queue or stack, push out the oldest.
    #[doc(alias = "BPF_EXIST")]
    pub const EXIST: Self = Self(flags::EXIST);

    /// Also hold the value's spin lock, and change it in place.
    #[doc(alias = "BPF_F_LOCK")]
    pub const fn locked(self) -> Self {
        Self(self.0 | flags::LOCK)
    }
}

/// A map of any type, with keys and values as bytes.
///
/// A per-CPU map's value is that of each possible CPU in turn, each padded to 8 bytes, as with
/// `bpf(2)`. Queues, stacks and bloom filters take an empty key.
#[derive(Clone)]
pub struct Map {
    pub(crate) loaded: Loaded,
    pub(crate) raw: uxdp_maps::Map,
    /// Its contents, which are those of `raw` unless the programs stay in the kernel.
    pub(crate) store: Arc<dyn MapStore>,
    /// Which of the object's maps it is, or is an inner map of.
    pub(crate) spec: usize,
    pub(crate) is_inner: bool,
}

/// `ENOENT` as `None`.
fn optional<T>(result: uxdp_maps::Result<T>) -> uxdp_maps::Result<Option<T>> {
    result.map(Some).or_else(|errno| if errno == Errno::NOENT { Ok(None) } else { Err(errno) })
}

impl Map {
    pub(crate) fn new(loaded: Loaded, raw: uxdp_maps::Map, spec: usize, is_inner: bool) -> Self {
        Self { store: loaded.0.backend.store(&raw), loaded, raw, spec, is_inner }
    }

    pub(crate) fn spec(&self) -> &MapSpec {
        &self.loaded.specs()[self.spec]
    }

    pub(crate) fn shape(&self) -> Shape {
        Shape {
            def: *self.raw.def(),
            ..self.spec().inner.filter(|_| self.is_inner).unwrap_or(self.spec().shape)
        }
    }

    pub(crate) fn failed(&self) -> impl Fn(Errno) -> Error {
        Error::in_map(self.name())
    }

    /// Its name. An inner map without one has its outer map's.
    pub fn name(&self) -> &str {
        &self.spec().name
    }

    /// Its type.
    pub fn kind(&self) -> MapKind {
        self.raw.def().kind
    }

    /// The bytes in a key.
    pub fn key_size(&self) -> usize {
        self.raw.def().key_size as usize
    }

    /// The bytes in one CPU's value.
    pub fn value_size(&self) -> usize {
        self.raw.def().value_size as usize
    }

    /// Its capacity.
    pub fn max_entries(&self) -> u32 {
        self.raw.def().max_entries
    }

    /// How many entries it holds, unless it is the kernel's, or of a type that does not count them, such as an array.
    pub fn count(&self) -> Option<u32> {
        self.store.count()
    }

    /// The bytes of memory that it has touched so far.
    pub fn memory(&self) -> u64 {
        self.raw.resident()
    }

    fn read(&self, read: impl FnOnce(&mut [u8]) -> uxdp_maps::Result<()>) -> Result<Option<Vec<u8>>> {
        let mut value = vec![0; self.raw.value_len()];
        Ok(optional(read(&mut value)).map_err(self.failed())?.map(|()| value))
    }

    /// A key's value, or the next of a queue or stack. It does not count as a use of an LRU entry.
    ///
    /// # Errors
    /// If the key has the wrong size, or the map's type has no lookup. A missing key is no error.
    #[doc(alias = "BPF_MAP_LOOKUP_ELEM")]
    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.read(|value| self.store.lookup(key, value, 0))
    }

    /// Like [`Self::get`], under the value's spin lock.
    ///
    /// # Errors
    /// As [`Self::get`], and if the value has no spin lock.
    pub fn get_locked(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.read(|value| self.store.lookup(key, value, flags::LOCK))
    }

    /// Removes a key of a hash map, or the next of a queue or stack, and returns its value.
    ///
    /// # Errors
    /// If the key has the wrong size, the map is frozen, or its type has no such operation.
    #[doc(alias = "BPF_MAP_LOOKUP_AND_DELETE_ELEM")]
    pub fn take(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.read(|value| self.store.take(key, value, 0))
    }

    /// Sets a key's value, or pushes a value.
    ///
    /// # Errors
    /// If a size is wrong. [`Error::Map`](crate::Error::Map) has the kernel's error number if the map is full or
    /// frozen, or `flags` rule the update out.
    #[doc(alias = "BPF_MAP_UPDATE_ELEM")]
    pub fn update(&self, key: &[u8], value: &[u8], flags: UpdateFlags) -> Result<()> {
        self.store.update(key, value, flags.0).map_err(self.failed())?;
        self.note_write(key, Some(value))
    }

    /// Keeps what the map itself cannot give back: a bloom filter's members for a comparison, and a slot for its pinned file.
    pub(super) fn note_write(&self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        if self.kind() == MapKind::BloomFilter && self.loaded.0.object.controls.is_some() {
            lock(&self.loaded.0.bloom_members).extend(value.map(|value| (self.raw.id(), value.into())));
        }
        self.record(key)
    }

    /// Removes a key, and tells if it was there.
    ///
    /// # Errors
    /// If the key has the wrong size, the map is frozen, or its type has no such operation.
    #[doc(alias = "BPF_MAP_DELETE_ELEM")]
    pub fn remove(&self, key: &[u8]) -> Result<bool> {
        let was_there = optional(self.store.delete(key)).map_err(self.failed())?.is_some();
        self.record(key).map(|()| was_there)
    }

    /// Updates each pair in turn. It stops at an error, and leaves the earlier ones in place.
    ///
    /// # Errors
    /// As [`Self::update`].
    #[doc(alias = "BPF_MAP_UPDATE_BATCH")]
    pub fn update_batch<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        &self,
        entries: impl IntoIterator<Item = (K, V)>,
        flags: UpdateFlags,
    ) -> Result<()> {
        entries.into_iter().try_for_each(|(key, value)| self.update(key.as_ref(), value.as_ref(), flags))
    }

    /// Removes each key in turn, and returns how many were there.
    ///
    /// # Errors
    /// As [`Self::remove`].
    #[doc(alias = "BPF_MAP_DELETE_BATCH")]
    pub fn remove_batch(&self, keys: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<usize> {
        keys.into_iter().map(|key| self.remove(key.as_ref()).map(usize::from)).sum()
    }

    /// Removes and returns every entry of a hash map.
    ///
    /// # Errors
    /// If the map is frozen, or is no hash map.
    #[doc(alias = "BPF_MAP_LOOKUP_AND_DELETE_BATCH")]
    pub fn drain(&self) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        self.entries()
            .into_iter()
            .filter_map(|(key, _)| self.take(&key).transpose().map(|value| Ok((key, value?))))
            .collect()
    }

    /// Every key and value, in no set order, without array elements that are all zero. Entries
    /// that come or go meanwhile may be missed.
    #[doc(alias = "BPF_MAP_LOOKUP_BATCH", alias = "BPF_MAP_GET_NEXT_KEY")]
    pub fn entries(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let mut entries = Vec::new();
        if let Err(errno) = self.store.entries(&mut |key, value| entries.push((key.to_vec(), value.to_vec())))
        {
            log::warn!("{}", self.failed()(errno));
        }
        entries
    }

    /// Refuses the control plane's changes from now on.
    ///
    /// # Errors
    /// If the map is frozen already, or its values have a spin lock or a timer.
    #[doc(alias = "BPF_MAP_FREEZE")]
    pub fn freeze(&self) -> Result<()> {
        self.store.freeze().map_err(self.failed())
    }

    pub(super) fn require(&self, holds: bool, what: &str) -> Result<()> {
        if holds {
            Ok(())
        } else {
            Err(Error::invalid(format!(
                "map `{}` is of type {}, which is not {what}",
                self.name(),
                self.kind()
            )))
        }
    }

    /// Starts reading this ring buffer or perf event array.
    ///
    /// # Errors
    /// If the map is of another type.
    #[doc(alias = "BPF_MAP_TYPE_RINGBUF", alias = "BPF_MAP_TYPE_PERF_EVENT_ARRAY")]
    pub fn events(&self) -> Result<Events> {
        self.require(self.kind().storage() == Storage::Ring, "a ring buffer or a perf event array")?;
        Events::new(self.clone())
    }
}

impl std::fmt::Debug for Map {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Map").field("name", &self.name()).field("kind", &self.kind()).finish_non_exhaustive()
    }
}
