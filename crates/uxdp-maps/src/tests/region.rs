//! What stands in for `region` under Miri, which cannot map files. Such a map cannot be shared or pinned.

use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;

/// The address and length of memory that is never freed.
pub(crate) struct Region(usize, usize);

impl Region {
    pub fn create(_: &str, len: u64) -> io::Result<Self> {
        let layout = std::alloc::Layout::from_size_align(len as usize, 4096).map_err(io::Error::other)?;
        // SAFETY: no region is empty.
        Ok(Self(unsafe { std::alloc::alloc_zeroed(layout) }.expose_provenance(), layout.size()))
    }

    pub fn open(_: OwnedFd) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn overlay(self, _: usize, _: BorrowedFd<'_>, _: bool) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn base(&self) -> NonNull<u8> {
        NonNull::new(std::ptr::with_exposed_provenance_mut(self.0)).expect("memory for the map")
    }

    pub fn len(&self) -> usize {
        self.1
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        unreachable!("no test under Miri shares a map")
    }

    pub fn next_data(&self, from: u64) -> Option<u64> {
        Some(from)
    }

    pub fn extents(&self, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        std::iter::once(within)
    }

    pub fn resident(&self) -> u64 {
        self.1 as u64
    }

    pub fn use_huge_pages(&self) {}
}
