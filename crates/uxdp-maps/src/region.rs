//! A file mapped as shared memory: reserved once, touched lazily.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, SeekFrom};
use rustix::mm::{MapFlags, ProtFlags};

const HUGE_PAGE: usize = 2 << 20;
const PAGE: usize = 4096;
/// How many of its 512 small pages must be in use.
const WORTH_A_HUGE_PAGE: usize = 32;

pub(crate) struct Region {
    file: OwnedFd,
    /// Owns the addresses. The file is mapped inside, where huge pages can line up with it.
    reservation: MmapRaw,
    start: usize,
    len: usize,
    /// Whether another file's memory lies over this one's, which then says nothing of holes.
    is_overlaid: bool,
}

impl Region {
    /// New zeroed memory, which no holder of its descriptor can shrink under a running program.
    pub fn create(name: &str, len: u64) -> io::Result<Self> {
        let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, len)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        Self::open(file)
    }

    pub fn open(file: OwnedFd) -> io::Result<Self> {
        let len = rustix::fs::fstat(&file)?.st_size as usize;
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE } else { PAGE };
        let reservation =
            MmapRaw::from(MmapOptions::new().len(len + alignment).no_reserve_swap().map_anon()?);
        let start = reservation.as_ptr().align_offset(alignment);
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the range lies inside the reservation, which nothing else refers to yet.
        unsafe {
            rustix::mm::mmap(reservation.as_mut_ptr().add(start).cast(), len, access, flags, &file, 0)
        }?;
        Ok(Self { file, reservation, start, len, is_overlaid: false })
    }

    /// Puts the start of `other` in the place of all from `offset` on.
    pub fn overlay(mut self, offset: usize, other: BorrowedFd<'_>, writable: bool) -> io::Result<Self> {
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let (at, len) = (self.base().as_ptr().wrapping_add(offset), self.len - offset);
        // SAFETY: the range is this region's, which nothing else refers to yet.
        unsafe { rustix::mm::mmap(at.cast(), len, access, MapFlags::SHARED | MapFlags::FIXED, other, 0) }?;
        self.is_overlaid = true;
        Ok(self)
    }

    #[inline]
    pub fn base(&self) -> NonNull<u8> {
        NonNull::new(self.reservation.as_mut_ptr().wrapping_add(self.start)).expect("a mapping is never null")
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The first offset from `from` on that was ever touched. Reading a hole would allocate it.
    pub fn next_data(&self, from: u64) -> Option<u64> {
        match rustix::fs::seek(&self.file, SeekFrom::Data(from)) {
            _ if self.is_overlaid => Some(from),
            Err(rustix::io::Errno::NXIO) => None,
            found => Some(found.unwrap_or(from)),
        }
    }

    /// The touched parts of `within`.
    pub fn extents(&self, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let mut from = within.start;
        std::iter::from_fn(move || {
            let start = self.next_data(from).filter(|start| *start < within.end)?;
            let hole = rustix::fs::seek(&self.file, SeekFrom::Hole(start)).ok();
            from = hole.filter(|_| !self.is_overlaid).unwrap_or(within.end);
            Some(start..from.min(within.end))
        })
    }

    pub fn resident(&self) -> u64 {
        rustix::fs::fstat(&self.file).map_or(0, |stat| stat.st_blocks as u64 * 512)
    }

    /// Asks for a huge page wherever many small ones are in use, each of which takes a TLB entry.
    /// The kernel may decline.
    pub fn use_huge_pages(&self) {
        let mut residency = [0u8; HUGE_PAGE / PAGE];
        let mut from = 0;
        while let Some(data) = self.next_data(from).filter(|_| !self.is_overlaid) {
            let start = data as usize / HUGE_PAGE * HUGE_PAGE;
            if start + HUGE_PAGE > self.len {
                break;
            }
            let address = self.base().as_ptr().wrapping_add(start).cast();
            // SAFETY: the range is mapped, `residency` has a byte for each of its pages, and
            // collapsing changes no contents.
            unsafe {
                let known = libc::mincore(address, HUGE_PAGE, residency.as_mut_ptr()) == 0;
                if known && residency.iter().filter(|page| *page & 1 != 0).count() >= WORTH_A_HUGE_PAGE {
                    libc::madvise(address, HUGE_PAGE, libc::MADV_COLLAPSE);
                }
            }
            from = (start + HUGE_PAGE) as u64;
        }
    }
}
