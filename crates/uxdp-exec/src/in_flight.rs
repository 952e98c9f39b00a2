//! Memory in which an instance tells a command's keeper of the calls that it has taken and not yet answered.
//!
//! The kernel offers each call once. If the instance dies with one, only its id can still end the caller's wait.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

/// The last id, and then the ids of the calls that may be half done, or zeros.
const WORDS: usize = 4096;

pub struct InFlight {
    file: OwnedFd,
    memory: MmapRaw,
}

/// Says that a call must not be made again, until dropped.
pub struct Begun<'a>(&'a AtomicU64);

impl Drop for Begun<'_> {
    fn drop(&mut self) {
        self.0.store(0, SeqCst);
    }
}

impl AsFd for InFlight {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl InFlight {
    pub fn new() -> io::Result<Self> {
        Self::open(memfd_create("uxdp-calls", MemfdFlags::CLOEXEC)?)
    }

    pub fn open(file: OwnedFd) -> io::Result<Self> {
        ftruncate(&file, 8 * WORDS as u64)?;
        Ok(Self { memory: MmapOptions::new().len(8 * WORDS).map_raw(&file)?, file })
    }

    fn words(&self) -> &[AtomicU64; WORDS] {
        // SAFETY: the mapping has this size, starts on a page, and is only ever used through these atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    pub fn note_taken(&self, id: u64) {
        self.words()[0].store(id, SeqCst);
    }

    /// Notes a call that would go wrong if the kernel started it afresh.
    pub fn begin(&self, id: u64) -> Option<Begun<'_>> {
        self.words()[1..].iter().find(|word| word.compare_exchange(0, id, SeqCst, SeqCst).is_ok()).map(Begun)
    }

    /// After the instance's end: the ids of the calls that may be half done, and those that any other may have.
    pub fn take(&self) -> (Vec<u64>, impl Iterator<Item = u64>) {
        let begun = self.words()[1..].iter().map(|word| word.swap(0, SeqCst)).filter(|id| *id != 0).collect();
        // Ids count up, and the instance may have died before it noted the last.
        let last = self.words()[0].load(SeqCst);
        (begun, (0..2 * WORDS as u64).map(move |at| last.wrapping_sub(WORDS as u64).wrapping_add(at)))
    }
}
