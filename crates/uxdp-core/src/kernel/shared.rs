//! Memory that this process shares with its own programs in the kernel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};
use uxdp_maps::{MapDef, MapKind, MapStore, flags};

use super::{KernelMap, sys};
use crate::MapSpec;

/// The one value of an array in the kernel, mapped.
pub struct SharedArray {
    map: KernelMap,
    memory: MmapRaw,
}

impl AsFd for SharedArray {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}

fn definition(size: u32) -> MapDef {
    MapDef::new(MapKind::Array, 4, size, 1).with_flags(flags::MMAPABLE)
}

impl SharedArray {
    /// A new one of zeros.
    pub fn new(name: &str, size: usize) -> io::Result<Self> {
        let spec = MapSpec::new(name, definition(size.try_into().map_err(io::Error::other)?));
        Self::of(KernelMap::create(&spec, None).map_err(io::Error::other)?)
    }

    /// One that another process has made.
    pub fn by_id(id: u32) -> io::Result<Self> {
        let [.., size]: [u32; 4] = sys::info(sys::open_by_id(sys::MAP_GET_FD_BY_ID, id)?)?;
        Self::of(KernelMap::by_id(id, definition(size))?)
    }

    fn of(map: KernelMap) -> io::Result<Self> {
        Ok(Self { memory: MmapOptions::new().len(map.def().value_len()).map_raw(&map.as_fd())?, map })
    }

    /// Its bytes.
    pub fn size(&self) -> usize {
        self.memory.len()
    }

    fn at<T>(&self, offset: usize) -> *mut T {
        assert!(offset.is_multiple_of(size_of::<T>()) && offset + size_of::<T>() <= self.size());
        self.memory.as_mut_ptr().wrapping_add(offset).cast()
    }

    /// The 32 bits at an offset.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: it is aligned and inside the mapping, and only `&mut self` gives plain access.
        unsafe { AtomicU32::from_ptr(self.at(offset)) }
    }

    /// The 64 bits at an offset.
    pub fn counter(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: it is aligned and inside the mapping, and only `&mut self` gives plain access.
        unsafe { AtomicU64::from_ptr(self.at(offset)) }
    }

    /// The bytes from an offset on, which no program may be writing.
    pub fn bytes(&mut self, from: usize) -> &mut [u8] {
        assert!(from <= self.size());
        // SAFETY: they lie inside the mapping, and the borrow is this process's only way to them.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().add(from), self.size() - from) }
    }
}

/// Returns once every program that the kernel is running has ended, and its redirects are carried out.
pub fn wait_for_programs() -> io::Result<()> {
    // The kernel waits for that after each change to a map of maps, and offers no other way that always works.
    let inner = MapSpec::new("uxdp_barrier", MapDef::new(MapKind::Array, 4, 4, 1));
    let outer = MapSpec {
        inner: Some(inner.shape),
        ..MapSpec::new("uxdp_barrier", MapDef::new(MapKind::ArrayOfMaps, 4, 4, 1))
    };
    let [inner, outer] = [inner, outer].map(|spec| KernelMap::create(&spec, None).map_err(io::Error::other));
    outer?.store_fd(&[0; 4], inner?)
}
