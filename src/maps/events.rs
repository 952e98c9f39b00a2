use std::time::{Duration, Instant};

use super::Map;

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
#[derive(Debug)]
pub struct Events(Map);

impl Events {
    pub(super) fn new(map: Map) -> Self {
        map.raw.count_consumer(true);
        Self(map)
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
        self.0.raw.raw().ring().map_or(0, |ring| ring.lost())
    }
}

impl Iterator for Events {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        self.0.raw.next_record().map(|record| Event { cpu: record.cpu, data: record.data })
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.0.raw.count_consumer(false);
    }
}
