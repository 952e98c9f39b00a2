//! Maps and types in the kernel.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use uxdp_maps::{Errno, MapDef, MapKind, MapStore, Storage, Visit, flags};

use super::Batches;
use super::sys::{self, address};
use crate::btf::Btf;
use crate::{LoadError, MapSpec, Shape};

/// An object's types, loaded.
pub struct KernelBtf(pub(super) OwnedFd);

impl KernelBtf {
    /// None if the kernel refuses the types. As with libbpf, a program that needs none still loads.
    pub fn load(btf: Option<&Btf>) -> Option<Self> {
        let bytes = btf?.to_kernel_bytes();
        // SAFETY: the attribute is the types' address, no log, and their size.
        unsafe { sys::bpf_open(sys::BTF_LOAD, &mut [address(&*bytes), 0, bytes.len() as u64]) }.ok().map(Self)
    }

    /// Types that another process has loaded.
    pub fn by_id(id: u32) -> io::Result<Self> {
        sys::open_by_id(sys::BTF_GET_FD_BY_ID, id).map(Self)
    }
}

impl AsFd for KernelBtf {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A map in the kernel.
pub struct KernelMap {
    fd: OwnedFd,
    def: MapDef,
}

impl AsFd for KernelMap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl KernelMap {
    /// Creates a map, with its global data, frozen if that is constant.
    pub fn create(spec: &MapSpec, btf: Option<&KernelBtf>) -> Result<Self, LoadError> {
        let create = || {
            let template =
                spec.inner.map(|inner| Self::with_shape(&spec.name, &inner, None, btf)).transpose()?;
            let map = Self::with_shape(&spec.name, &spec.shape, template.as_ref(), btf)?;
            spec.initialise(&map)?;
            Ok(map)
        };
        create().map_err(|error: io::Error| match error.raw_os_error() {
            Some(libc::EPERM) => LoadError::Privileges,
            _ => LoadError::Map {
                map: spec.name.clone(),
                reason: format!("the kernel refuses to create it: {error}"),
            },
        })
    }

    fn with_shape(
        name: &str,
        shape: &Shape,
        template: Option<&Self>,
        btf: Option<&KernelBtf>,
    ) -> io::Result<Self> {
        let def = shape.def;
        let mut attr = sys::MapCreate {
            kind: def.kind as u32,
            key_size: def.key_size,
            value_size: def.value_size,
            max_entries: def.max_entries,
            flags: def.flags,
            inner_fd: template.map_or(0, |map| map.fd.as_raw_fd() as u32),
            name: sys::object_name(name),
            extra: def.extra.into(),
            ..Default::default()
        };
        // SAFETY: the attribute holds no address.
        let create = |mut attr: sys::MapCreate| unsafe { sys::bpf_open(sys::MAP_CREATE, &mut attr) };
        let untyped = attr;
        if let Some(btf) = btf.filter(|_| shape.value_type != 0) {
            (attr.btf_fd, attr.key_type, attr.value_type) =
                (btf.0.as_raw_fd() as u32, shape.key_type, shape.value_type);
        }
        // Some kinds of map refuse types. The verifier needs them only to know of locks and timers.
        let fd = create(attr).or_else(|error| match error.raw_os_error() {
            Some(libc::ENOMEM) => Err(error),
            _ if def.has_special_fields() => Err(error),
            _ => create(untyped),
        });
        let fd = fd?;
        // These two restrict only the descriptor that creates a map, and uxdp needs one that can read and write.
        // The first map has shown that the kernel takes the flags.
        let unrestricted = MapDef { flags: def.flags & !(flags::RDONLY | flags::WRONLY), ..def };
        if unrestricted.flags != def.flags {
            drop(fd);
            return Ok(Self {
                def,
                ..Self::with_shape(name, &Shape { def: unrestricted, ..*shape }, template, btf)?
            });
        }
        Ok(Self { fd, def })
    }

    /// The map with this id, whose shape must be `template`'s but for its capacity.
    pub fn by_id(id: u32, template: MapDef) -> io::Result<Self> {
        let fd = sys::open_by_id(sys::MAP_GET_FD_BY_ID, id)?;
        let [kind, _, key_size, value_size, max_entries]: [u32; 5] = sys::info(&fd)?;
        let matches =
            (kind, key_size, value_size) == (template.kind as u32, template.key_size, template.value_size);
        matches
            .then_some(Self { fd, def: MapDef { max_entries, ..template } })
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Runs a command that takes a key, or none, and a second buffer of `expected` bytes.
    fn element(&self, command: u32, key: &[u8], second: *const [u8], expected: usize, flags: u64) -> Outcome {
        if second.len() != expected || !(key.is_empty() || key.len() == self.def.key_size as usize) {
            return Err(Errno::INVAL);
        }
        let fd = self.fd.as_raw_fd() as u32;
        let mut attr = sys::Element { fd, padding: 0, key: address(key), value: address(second), flags };
        // SAFETY: both buffers have the sizes that this map's commands use.
        unsafe { sys::bpf(command, &mut attr) }.map(drop).map_err(errno)
    }

    /// Stores a map, program, socket or event.
    pub fn store_fd(&self, key: &[u8], fd: impl AsFd) -> io::Result<()> {
        Ok(self.update(key, &fd.as_fd().as_raw_fd().to_ne_bytes(), 0)?)
    }

    /// `BPF_MAP_GET_NEXT_KEY`. An empty key asks for the first.
    pub fn next_key(&self, key: &[u8], next: &mut [u8]) -> Outcome {
        self.element(sys::MAP_GET_NEXT_KEY, key, std::ptr::from_mut(next), self.def.key_size as usize, 0)
    }
}

impl MapStore for KernelMap {
    fn def(&self) -> &MapDef {
        &self.def
    }

    fn lookup(&self, key: &[u8], value: &mut [u8], flags: u64) -> Outcome {
        self.element(sys::MAP_LOOKUP_ELEM, key, std::ptr::from_mut(value), self.def.value_len(), flags)
    }

    fn update(&self, key: &[u8], value: &[u8], flags: u64) -> Outcome {
        self.element(sys::MAP_UPDATE_ELEM, key, value, self.def.value_len(), flags)
    }

    fn delete(&self, key: &[u8]) -> Outcome {
        self.element(sys::MAP_DELETE_ELEM, key, &[], 0, 0)
    }

    fn take(&self, key: &[u8], value: &mut [u8], flags: u64) -> Outcome {
        self.element(
            sys::MAP_LOOKUP_AND_DELETE_ELEM,
            key,
            std::ptr::from_mut(value),
            self.def.value_len(),
            flags,
        )
    }

    fn freeze(&self) -> Outcome {
        self.element(sys::MAP_FREEZE, &[], &[], 0, 0)
    }

    /// The array must have `BPF_F_MMAPABLE`.
    fn write_part(&self, offset: usize, bytes: &[u8]) -> Outcome {
        assert!(offset + bytes.len() <= self.def.value_len());
        let memory =
            memmap2::MmapOptions::new().len(self.def.value_len()).map_raw(&self.fd).map_err(errno)?;
        // SAFETY: the range lies in the mapping.
        unsafe { memory.as_mut_ptr().add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn entries(&self, visit: Visit<'_>) -> Outcome {
        match self.def.kind.storage() {
            Storage::Ring | Storage::Bloom | Storage::Queue => Ok(()),
            _ if self.def.kind == MapKind::XskMap => Ok(()),
            Storage::Array if !self.def.kind.is_fd_map() => self.elements(visit),
            Storage::Table if !self.def.kind.is_fd_map() => {
                let mut batches = Batches::default();
                while batches.next(self, visit)? {}
                Ok(())
            }
            _ => {
                let (mut key, mut value) = (Vec::new(), vec![0; self.def.value_len()]);
                let mut next = vec![0; self.def.key_size as usize];
                while present(self.next_key(&key, &mut next))? {
                    key.clone_from(&next);
                    if present(self.lookup(&key, &mut value, 0))? {
                        visit(&key, &value);
                    }
                }
                Ok(())
            }
        }
    }

    fn export(&self, visit: Visit<'_>) -> Outcome {
        let (mut popped, mut value) = (Vec::new(), vec![0; self.def.value_len()]);
        while self.def.kind.storage() == Storage::Queue && present(self.take(&[], &mut value, 0))? {
            popped.push(value.clone());
        }
        if self.def.kind == MapKind::Stack {
            popped.reverse();
        }
        popped.iter().for_each(|value| visit(&[], value));
        self.entries(visit)
    }
}

type Outcome = uxdp_maps::Result<()>;

pub(super) fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}

pub(super) fn present<T>(result: uxdp_maps::Result<T>) -> uxdp_maps::Result<bool> {
    if matches!(result, Err(Errno::NOENT)) { Ok(false) } else { result.map(|_| true) }
}
