//! A kernel's map that XDP programs use in uxdp.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use parking_lot::Mutex;
use uxdp_control::state::{Held, MapOwner, TypedMap};
use uxdp_core::btf::Kind;
use uxdp_core::{MapSpec, Plain};
use uxdp_maps::{Map, MapDef, MapKind, MapStore, Storage, flags};
use uxdp_vm::Services;

use crate::kernel::Description;
use crate::relay::Relay;
use crate::replica::Replica;

/// Where the truth about a map's contents is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holding {
    /// In uxdp's map. The kernel's keeps what it had, unless the map has a replica.
    Own,
    /// In the kernel's memory, which uxdp's map has mapped.
    Mapped,
    /// In both, for it never changes.
    Constant,
    /// In the kernel's map, whose entries name other objects. uxdp's mirrors it.
    Slots,
    /// In the kernel's buffers, to which uxdp's events are relayed.
    Events,
}

impl Holding {
    pub fn of(map: &Description) -> Self {
        let def = &map.shape.def;
        match def.kind.storage() {
            Storage::Ring => Self::Events,
            _ if def.kind.is_fd_map() => Self::Slots,
            Storage::Array | Storage::Table | Storage::Trie if map.is_constant() => Self::Constant,
            // The kernel lets nobody map a lock or a timer.
            _ if def.flags & flags::MMAPABLE != 0 && !def.has_special_fields() => Self::Mapped,
            _ => Self::Own,
        }
    }

    /// Whether a program in the kernel can use the map too.
    pub fn can_be_shared(self) -> bool {
        !matches!(self, Self::Own | Self::Slots)
    }
}

/// What a slot of a mirrored map holds.
pub struct Mirrored {
    /// As the kernel gives it, with ids.
    pub value: Vec<u8>,
    pub _inner: Option<Arc<ServedMap>>,
}

pub struct ServedMap {
    pub description: Description,
    pub holding: Holding,
    pub raw: Map,
    pub slots: Mutex<HashMap<Vec<u8>, Mirrored>>,
    pub relay: Option<Mutex<Relay>>,
    /// If the kernel is the fallback, and the contents are not the same memory on both sides.
    pub replica: Option<Arc<Replica>>,
    services: Arc<Services>,
}

impl ServedMap {
    /// Takes a map over. `template` is for a map of maps, whose slots start empty. `filled` is a
    /// map that has the contents already. With a replica, the contents are copied only when uxdp becomes the owner.
    pub fn adopt(
        description: Description,
        template: Option<MapDef>,
        filled: Option<Map>,
        services: Arc<Services>,
        has_replica: bool,
    ) -> io::Result<Self> {
        let (def, holding, theirs) = (description.shape.def, Holding::of(&description), description.open()?);
        let raw = match (filled, holding) {
            (Some(filled), _) => Ok(filled),
            // SAFETY: the definition is the kernel's own, and its verifier keeps programs from writing where they may not.
            (None, Holding::Mapped) => unsafe { Map::over(def, theirs.as_fd()) },
            (None, _) => Map::create(def, template),
        }
        .map_err(io::Error::other)?;
        let has_replica = has_replica && holding == Holding::Own;
        if matches!(holding, Holding::Own | Holding::Constant) {
            if !has_replica {
                theirs.copy_to(&raw)?;
            }
            if description.is_frozen {
                raw.freeze()?;
            }
        }
        let replica = has_replica
            .then(|| Replica::new(&description.name, raw.clone(), description.open()?).map(Arc::new))
            .transpose()?;
        let relay = (holding == Holding::Events).then(|| Relay::new(theirs, raw.clone())).transpose()?;
        services.admit([raw.clone()].into_iter());
        Ok(Self {
            description,
            holding,
            raw,
            slots: Mutex::default(),
            relay: relay.map(Mutex::new),
            replica,
            services,
        })
    }

    pub fn def(&self) -> &MapDef {
        self.raw.def()
    }

    /// Its contents, for a control plane.
    pub fn store(&self) -> Arc<dyn MapStore> {
        self.replica.clone().map_or_else(|| Arc::new(self.raw.clone()) as _, |replica| replica as _)
    }

    /// The section that it holds, if it is global data with types.
    fn section(&self) -> Option<&str> {
        let ty = self.description.btf.as_ref()?.get(self.description.shape.value_type);
        (ty.kind() == Kind::Section).then(|| ty.name())
    }

    /// Its name for `uxdp map`, unless another map has that too.
    pub fn name(&self) -> &str {
        self.section().unwrap_or(&self.description.name)
    }

    /// What the compiler must know of it.
    pub fn spec(&self) -> MapSpec {
        let mut spec = MapSpec::new(self.name(), *self.def());
        spec.inner = self.raw.template().map(|def| (*def).into());
        let mut value = vec![0; self.raw.value_len()];
        // Only of such an array does the verifier read the bytes.
        if self.holding == Holding::Constant
            && (self.def().kind, self.def().max_entries) == (MapKind::Array, 1)
            && self.raw.lookup(&[0; 4], &mut value, 0).is_ok()
        {
            (spec.data, spec.frozen) = (Some(value.into()), true);
        }
        spec
    }

    /// A handle for `uxdp map`.
    pub fn typed(&self, name: &str) -> TypedMap {
        let mut spec = MapSpec::new(name, self.description.shape);
        (spec.data, spec.frozen) = (self.section().map(|_| Arc::default()), self.raw.is_frozen());
        let owner = (self.holding == Holding::Own && self.replica.is_none())
            .then(|| Arc::new(self.description.clone()) as _);
        TypedMap { owner, ..TypedMap::new(spec, self.description.btf.clone(), self.store()) }
    }

    /// Writes its entries over those of the kernel's map, which keeps any others.
    pub fn write_over(&self) -> io::Result<()> {
        Ok(self.raw.copy_to(&self.description.open()?)?)
    }

    /// Gives the kernel's map the present contents.
    pub fn write_back(&self) -> io::Result<()> {
        if let Some(replica) = &self.replica {
            return replica.write_back(false);
        }
        let (theirs, mut stale) = (self.description.open()?, Vec::new());
        let (zeros, mut value) = (vec![0; self.raw.value_len()], vec![0; self.raw.value_len()]);
        let is_array = self.def().kind.storage() == Storage::Array;
        // This also empties a queue. An array's elements that are about to be written need no clearing.
        theirs.export(&mut |key, _| {
            let is_written = is_array && self.raw.read_exact(key, &mut value).is_some() && value != zeros;
            stale.extend((!key.is_empty() && !is_written).then(|| key.to_vec()));
        })?;
        let clear = |key: &Vec<u8>| if is_array { theirs.update(key, &zeros, 0) } else { theirs.delete(key) };
        stale.iter().try_for_each(clear)?;
        Ok(self.raw.copy_to(&theirs)?)
    }
}

impl MapOwner for Description {
    fn held(&self, _: &[u8], _: &[u8]) -> Option<Held> {
        None
    }

    /// Repeats a write in the kernel's map, where the next instance finds it after a crash.
    fn note_write(&self, key: &[u8], value: Option<&[u8]>) -> uxdp_core::Result<()> {
        if let Some(theirs) = self.open().ok().filter(|_| !key.is_empty()) {
            // That map may be full, of what programs have deleted since.
            _ = value.map_or_else(|| theirs.delete(key), |value| theirs.update(key, value, flags::ANY));
        }
        Ok(())
    }
}

impl std::fmt::Display for ServedMap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "map `{}`", Plain(self.name()))
    }
}

impl Drop for ServedMap {
    /// Programs hold their maps, and program arrays and timers hold programs.
    fn drop(&mut self) {
        self.services.withdraw([self.raw.clone()].into_iter());
        self.raw.clear_slots();
    }
}
