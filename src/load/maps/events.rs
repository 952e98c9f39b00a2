//! Reading ring buffers and perf event arrays.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use uxdp_core::kernel::KernelEvents;

use super::Map;
use crate::Result;

/// What a program sent to a ring buffer or a perf event array.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The CPU on which the program ran.
    pub cpu: u32,
    /// Exactly the bytes that it sent, with any of the packet after its own.
    pub data: Vec<u8>,
}

/// An iterator over the events that are waiting. After `None` it yields those that come later.
///
/// As in the kernel, a ring buffer fills up whether or not anyone reads it, while a perf event
/// array refuses output unless one of these exists.
pub struct Events {
    map: Map,
    /// If the programs stay in the kernel: its buffers by CPU, and what was last taken from them.
    kernel: Vec<(u32, KernelEvents)>,
    taken: VecDeque<Event>,
}

impl Events {
    pub(super) fn new(map: Map) -> Result<Self> {
        let kernel = map.loaded.0.backend.event_buffers(&map.raw)?;
        map.raw.count_consumer(true);
        Ok(Self { map, kernel, taken: VecDeque::new() })
    }

    /// The next event, if one comes within `timeout`. It polls, so that workers never make a
    /// system call to wake a reader.
    pub fn next_within(&mut self, timeout: Duration) -> Option<Event> {
        let began = Instant::now();
        loop {
            match (self.next(), timeout.checked_sub(began.elapsed())) {
                (None, Some(left)) => std::thread::sleep(left.min(Duration::from_micros(500))),
                (event, _) => return event,
            }
        }
    }

    /// How many events found the buffer full, since the map was made.
    pub fn lost(&self) -> u64 {
        let in_kernel: u64 = self.kernel.iter().map(|(_, buffer)| buffer.lost).sum();
        in_kernel + self.map.raw.raw().ring().map_or(0, |ring| ring.lost())
    }
}

impl Iterator for Events {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        if self.taken.is_empty() {
            for (cpu, buffer) in &mut self.kernel {
                self.taken.extend(buffer.drain().into_iter().map(|data| Event { cpu: *cpu, data }));
            }
        }
        let own = || self.map.raw.next_record().map(|record| Event { cpu: record.cpu, data: record.data });
        self.taken.pop_front().or_else(own)
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.map.raw.count_consumer(false);
    }
}

impl std::fmt::Debug for Events {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Events").field(&self.map).finish()
    }
}
