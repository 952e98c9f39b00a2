//! Reads what a program in the kernel sends to a ring buffer or a perf event array.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::*};

use memmap2::{MmapOptions, MmapRaw};
use uxdp_maps::MapKind;
use uxdp_maps::MapStore;
use uxdp_maps::layout::PERF_RING_SIZE;

use super::KernelMap;

const PAGE: usize = 4096;
const PERF_HEAD: usize = 1024;
const PERF_TAIL: usize = 1032;
const PERF_RECORD_LOST: u32 = 2;
const PERF_RECORD_SAMPLE: u32 = 9;
/// A ring buffer's record is still being written.
const BUSY: u32 = 1 << 31;

/// The consumer of one kernel map's events.
pub struct KernelEvents {
    /// The page with the consumer's position. A perf ring has everything else in it too.
    writable: MmapRaw,
    /// A ring buffer's page with the producer's position, then its data.
    readable: Option<MmapRaw>,
    size: usize,
    /// How many perf events the kernel has said that it lost.
    pub lost: u64,
    _event: Option<OwnedFd>,
}

fn counter(memory: &MmapRaw, offset: usize) -> &AtomicU64 {
    // SAFETY: callers pass aligned offsets in the first page.
    unsafe { AtomicU64::from_ptr(memory.as_mut_ptr().add(offset).cast()) }
}

impl KernelEvents {
    /// Attaches to `map`. Of a perf event array, it serves the slot of `cpu`.
    pub fn open(map: &KernelMap, cpu: u32) -> io::Result<Self> {
        if map.def().kind == MapKind::RingBuf {
            let (fd, size) = (map.as_fd().as_raw_fd(), map.def().max_entries as usize);
            let readable =
                Some(MmapOptions::new().offset(PAGE as u64).len(PAGE + size).map_raw_read_only(fd)?);
            return Ok(Self {
                writable: MmapOptions::new().len(PAGE).map_raw(fd)?,
                readable,
                size,
                lost: 0,
                _event: None,
            });
        }
        // A software event for BPF output, which samples the raw bytes of every one.
        let attr: [u64; 8] = [64 << 32 | 1, 10, 1, 1 << 10, 0, 0, 0, 0];
        // SAFETY: the attribute has the size that it states, and the result is a new descriptor.
        let event = match unsafe { libc::syscall(libc::SYS_perf_event_open, &attr, -1, cpu, -1, 8) } {
            ..0 => return Err(io::Error::last_os_error()),
            // SAFETY: the call has just returned this descriptor, and nothing else owns it.
            fd => unsafe { OwnedFd::from_raw_fd(fd as i32) },
        };
        let size = PERF_RING_SIZE as usize;
        let writable = MmapOptions::new().len(PAGE + size).map_raw(&event)?;
        if cpu < map.def().max_entries {
            map.store_fd(&cpu.to_ne_bytes(), &event)?;
        }
        Ok(Self { writable, readable: None, size, lost: 0, _event: Some(event) })
    }

    fn bytes(&self, position: u64, len: usize) -> Vec<u8> {
        let data = self.readable.as_ref().unwrap_or(&self.writable).as_ptr();
        // SAFETY: the position is reduced to the ring, which follows the first page.
        (0..len)
            .map(|at| unsafe { data.add(PAGE + (position as usize + at) % self.size).read_volatile() })
            .collect()
    }

    fn word(&self, position: u64) -> u32 {
        let data = self.readable.as_ref().unwrap_or(&self.writable).as_ptr();
        // SAFETY: records and their words are aligned, and the position is reduced to the ring.
        let word = unsafe { data.add(PAGE + position as usize % self.size).cast::<u32>().read_volatile() };
        std::sync::atomic::fence(Acquire);
        word
    }

    /// Takes every finished event. The kernel pads perf events with stale bytes.
    pub fn drain(&mut self) -> Vec<Vec<u8>> {
        let (consumer, producer) = match &self.readable {
            Some(readable) => (counter(&self.writable, 0), counter(readable, 0)),
            None => (counter(&self.writable, PERF_TAIL), counter(&self.writable, PERF_HEAD)),
        };
        let (mut position, mut events) = (consumer.load(Relaxed), Vec::new());
        let end = producer.load(Acquire);
        while position < end {
            let first = self.word(position);
            if self.readable.is_some() {
                if first & BUSY != 0 {
                    break;
                }
                let (len, discarded) = (first & ((1 << 30) - 1), first >> 30 != 0);
                events.extend((!discarded).then(|| self.bytes(position + 8, len as usize)));
                position += 8 + u64::from(len).next_multiple_of(8);
            } else {
                events.extend(
                    (first == PERF_RECORD_SAMPLE)
                        .then(|| self.bytes(position + 12, self.word(position + 8) as usize)),
                );
                if first == PERF_RECORD_LOST {
                    self.lost += u64::from(self.word(position + 16));
                }
                position += u64::from(self.word(position + 4) >> 16).max(8);
            }
        }
        consumer.store(position, Release);
        events
    }
}
