//! The ring behind ring buffers and perf event arrays: many producers, one consumer, no lock.
//!
//! Positions and sizes are the kernel's. A record is an 8-byte header, then its bytes. The header
//! stays zero until the record is committed, because the consumer zeroes what it has read.

use std::sync::atomic::{AtomicU64, Ordering::*};

use crate::RawMap;
use crate::layout::DATA;

const HEADER: u64 = 8;
const LEN_MASK: u64 = (1 << 30) - 1;
const DISCARDED: u64 = 1 << 30;
const COMMITTED: u64 = 1 << 31;

/// The ring of a map.
#[derive(Clone, Copy)]
pub struct Ring<'a>(pub(crate) RawMap<'a>);

/// An event that a program sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The CPU on which the program ran.
    pub cpu: u32,
    /// Its bytes.
    pub data: Vec<u8>,
}

impl Ring<'_> {
    /// The ring's size in bytes.
    pub fn capacity(self) -> u64 {
        self.0.layout().span
    }

    /// Bytes ever consumed, and ever reserved.
    pub fn positions(self) -> (u64, u64) {
        (self.0.state().consumed.load(Acquire), self.0.state().produced.load(Acquire))
    }

    /// Records for which there was no room.
    pub fn lost(self) -> u64 {
        self.0.state().lost.load(Relaxed)
    }

    /// Whether a consumer is attached.
    pub fn has_consumer(self) -> bool {
        self.0.state().consumers.load(Relaxed) != 0
    }

    fn header(self, position: u64) -> *mut u64 {
        self.0.at(DATA + (position & (self.capacity() - 1))).cast()
    }

    /// Where a record of `len` bytes that starts at `produced` would end, if it fits.
    #[inline]
    fn end_of_record(self, produced: u64, len: u64) -> Option<u64> {
        let end = produced + HEADER + len.min(LEN_MASK + 1).next_multiple_of(8);
        let consumed = self.0.state().consumed.load(Acquire);
        (len <= LEN_MASK && end.saturating_sub(consumed) < self.capacity()).then_some(end)
    }

    /// Whether a record of `len` bytes would fit now.
    pub fn has_room(self, len: u64) -> bool {
        self.end_of_record(self.positions().1, len).is_some()
    }

    /// Room for `len` bytes, which [`Self::commit`] must release. A failure counts as a loss.
    pub fn reserve(self, len: u64, cpu: u32) -> Option<*mut u8> {
        let state = self.0.state();
        let advance = |produced| self.end_of_record(produced, len);
        let Ok(position) = state.produced.fetch_update(AcqRel, Acquire, advance) else {
            state.lost.fetch_add(1, Relaxed);
            return None;
        };
        let header = self.header(position);
        // SAFETY: the header is aligned and inside the ring, and this producer owns it.
        unsafe { AtomicU64::from_ptr(header) }.store(u64::from(cpu) << 32 | len, Relaxed);
        Some(header.wrapping_add(1).cast())
    }

    /// Hands a record to the consumer, or tells it to skip the record.
    ///
    /// # Safety
    /// `record` must come from [`Self::reserve`] on a map that is still mapped, and be committed once.
    pub unsafe fn commit(record: *mut u8, discard: bool) {
        // SAFETY: the caller's promise; the header precedes the record.
        let header = unsafe { AtomicU64::from_ptr(record.cast::<u64>().sub(1)) };
        header.store(header.load(Relaxed) | COMMITTED | if discard { DISCARDED } else { 0 }, Release);
    }

    /// The next record. The caller must be the only consumer.
    pub(crate) fn consume(self) -> Option<Record> {
        loop {
            let (position, produced) = self.positions();
            let header = (position != produced).then(|| self.header(position))?;
            // SAFETY: the header is aligned and inside the ring.
            let word = unsafe { AtomicU64::from_ptr(header) }.load(Acquire);
            if word & COMMITTED == 0 {
                return None;
            }
            let len = (word & LEN_MASK).min(self.capacity() - HEADER);
            let size = HEADER + len.next_multiple_of(8);
            // SAFETY: the producer has let go of the record, and the memory runs on for a whole
            // ring past any header.
            let data = unsafe {
                let data = std::slice::from_raw_parts(header.add(1).cast::<u8>(), len as usize).to_vec();
                header.cast::<u8>().write_bytes(0, size as usize);
                data
            };
            self.0.state().consumed.store(position + size, Release);
            if word & DISCARDED == 0 {
                return Some(Record { cpu: (word >> 32) as u32, data });
            }
        }
    }
}
