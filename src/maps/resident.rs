//! The maps of programs that stay in the kernel.
//!
//! Each still has a map here, which stays empty unless it has slots. Those are kept on both sides,
//! because the kernel's hold only ids, and the names are known here.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use uxdp_core::kernel::{KernelBtf, KernelMap, KernelProgram};
use uxdp_core::{MapSpec, Relocated, Shape};
use uxdp_maps::{Errno, MapDef, flags};

use super::Map;
use crate::{Error, Loaded, Object, Program, Result};

/// An object's types and maps in the kernel.
pub(crate) struct Resident {
    btf: Option<KernelBtf>,
    maps: Vec<Option<Arc<KernelMap>>>,
}

impl Resident {
    /// Makes a map for each of `own` that could be made.
    pub fn new(object: &Object, own: &[Result<uxdp_maps::Map, String>]) -> Result<Self> {
        let btf = KernelBtf::load(object.file.btf.as_deref());
        let create = |spec: &MapSpec| {
            let mut spec = spec.clone();
            // So that one variable can be changed alone.
            if spec.data.is_some() && !spec.frozen && !spec.def().has_special_fields() {
                spec.shape.def.flags |= flags::MMAPABLE;
            }
            KernelMap::create(&spec, btf.as_ref()).map(Arc::new).map_err(Error::from_load)
        };
        let maps =
            object.file.maps.iter().zip(own).map(|(spec, own)| own.is_ok().then(|| create(spec)).transpose());
        Ok(Self { maps: maps.collect::<Result<_>>()?, btf })
    }

    pub(super) fn map(&self, spec: usize) -> Option<Arc<KernelMap>> {
        self.maps[spec].clone()
    }

    pub fn load(&self, loaded: &Loaded, program: &Relocated) -> Result<KernelProgram> {
        let maps = program.maps.iter().filter_map(|spec| loaded.map(&spec.name).ok()?.kernel);
        KernelProgram::load(&program.clone().unbound(), &Vec::from_iter(maps), self.btf.as_ref())
            .map_err(Error::from_load)
    }
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}

/// Whichever side has a map's contents.
#[derive(Clone, Copy)]
pub(crate) enum Store<'a> {
    Own(&'a uxdp_maps::Map),
    Kernel(&'a KernelMap),
    Both(&'a uxdp_maps::Map, &'a KernelMap),
}

impl Store<'_> {
    fn write(
        self,
        own: impl FnOnce(&uxdp_maps::Map) -> uxdp_maps::Result<()>,
        kernel: impl FnOnce(&KernelMap) -> io::Result<()>,
    ) -> uxdp_maps::Result<()> {
        match self {
            Self::Own(map) => own(map),
            Self::Kernel(map) => kernel(map).map_err(errno),
            Self::Both(map, other) => own(map).and_then(|()| kernel(other).map_err(errno)),
        }
    }

    pub fn lookup(self, key: &[u8], value: &mut [u8], flags: u64) -> uxdp_maps::Result<()> {
        match self {
            Self::Own(map) | Self::Both(map, _) => map.lookup(key, value, flags),
            Self::Kernel(map) => map.lookup(key, value, flags).map_err(errno),
        }
    }

    pub fn take(self, key: &[u8], value: &mut [u8], flags: u64) -> uxdp_maps::Result<()> {
        match self {
            Self::Own(map) | Self::Both(map, _) => map.take(key, value, flags),
            Self::Kernel(map) => map.take(key, value, flags).map_err(errno),
        }
    }

    pub fn for_each(self, visit: impl FnMut(&[u8], &[u8])) {
        match self {
            Self::Own(map) | Self::Both(map, _) => map.for_each(visit),
            // The kernel cannot list a queue without emptying it.
            Self::Kernel(map) if map.def().key_size == 0 => {}
            Self::Kernel(map) => {
                let (is_array, mut visit) = (map.def().kind.storage() == uxdp_maps::Storage::Array, visit);
                let listed = map.for_each(|key, value| {
                    if !is_array || value.iter().any(|byte| *byte != 0) {
                        visit(key, value);
                    }
                });
                listed.unwrap_or_else(|error| log::warn!("cannot list a map of the kernel's: {error}"));
            }
        }
    }

    pub fn update(self, key: &[u8], value: &[u8], flags: u64) -> uxdp_maps::Result<()> {
        self.write(|map| map.update(key, value, flags), |map| map.update(key, value, flags))
    }

    pub fn delete(self, key: &[u8]) -> uxdp_maps::Result<()> {
        self.write(|map| map.delete(key), |map| map.delete(key))
    }

    pub fn freeze(self) -> uxdp_maps::Result<()> {
        self.write(uxdp_maps::Map::freeze, KernelMap::freeze)
    }

    pub fn write_part(self, offset: usize, bytes: &[u8]) -> uxdp_maps::Result<()> {
        self.write(|map| map.write_part(offset, bytes), |map| map.write_part(offset, bytes))
    }
}

impl Map {
    pub(crate) fn store(&self) -> Store<'_> {
        match &self.kernel {
            None => Store::Own(&self.raw),
            Some(kernel) if self.kind().has_slots() => Store::Both(&self.raw, kernel),
            Some(kernel) => Store::Kernel(kernel),
        }
    }

    /// Makes the kernel's side of a new inner map, if there is one.
    pub(super) fn new_kernel_inner(&self, def: MapDef) -> Result<Option<Arc<KernelMap>>> {
        let spec = MapSpec::new(self.name(), Shape { def, ..self.spec().inner.unwrap_or(self.spec().shape) });
        let create = |resident: &Resident| KernelMap::create(&spec, resident.btf.as_ref()).map(Arc::new);
        self.loaded.0.resident.get().map(create).transpose().map_err(Error::from_load)
    }

    /// The kernel's side of the inner map at `key`.
    pub(super) fn kernel_inner(&self, key: &[u8], def: MapDef) -> io::Result<Option<Arc<KernelMap>>> {
        let (Some(outer), mut id) = (&self.kernel, [0; 4]) else { return Ok(None) };
        outer.lookup(key, &mut id, 0)?;
        KernelMap::by_id(u32::from_ne_bytes(id), def).map(|inner| Some(Arc::new(inner)))
    }

    /// Fills a slot on the kernel's side, if there is one, with a number and then a descriptor.
    pub(super) fn fill_kernel_slot(
        &self,
        key: &[u8],
        number: Option<u32>,
        target: Option<impl AsFd>,
    ) -> Result<()> {
        let Some(kernel) = &self.kernel else { return Ok(()) };
        let descriptor = target.as_ref().map_or(0, |target| target.as_fd().as_raw_fd() as u32);
        let value: Vec<_> = number
            .into_iter()
            .chain([descriptor])
            .flat_map(u32::to_ne_bytes)
            .take(self.value_size())
            .collect();
        kernel.update(key, &value, flags::ANY).map_err(errno).map_err(self.failed())
    }
}

impl Program {
    pub(crate) fn in_kernel(&self) -> Option<&KernelProgram> {
        self.prepared.executable.in_kernel()
    }
}
