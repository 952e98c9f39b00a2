//! Copies of the workers' packets, for `uxdp dump`.
//!
//! While there is no subscriber, a worker reads one flag a burst. Otherwise it filters and copies, and queues
//! the copies up to a limit. It never waits for a subscriber.

mod filter;
mod pcapng;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::SystemTime;

use crossbeam_queue::SegQueue;
pub use filter::Filter;
pub use pcapng::{Block, Captured, DumpWriter, read_block};
use serde::{Deserialize, Serialize};

use uxdp_core::{Burst, Packet};

/// How many bytes may wait for one subscriber.
const BACKLOG: usize = 64 << 20;

/// Where a packet is captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Point {
    Before,
    After,
    Application,
}

impl Point {
    const NAMES: [&str; 3] = ["before", "after", "application"];
}

/// What a subscriber wants.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Wanted {
    pub points: Vec<Point>,
    pub snap_length: u32,
    pub filter: Option<Filter>,
    /// Whether a frame that passes the filter before the program is wanted after it too, whatever it has become.
    #[serde(default)]
    pub follows: bool,
}

impl Wanted {
    fn passes(&self, packet: &Packet<'_>) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.accepts(packet.data(), packet.size()))
    }
}

/// Which worker has captured a burst, and where.
#[derive(Clone, Copy)]
pub(crate) struct CapturePoint {
    pub point: Point,
    pub worker: usize,
    pub cpu: u32,
    pub ifindex: u32,
}

pub(crate) struct Record {
    /// Its place among the packets that were offered.
    index: usize,
    code: u32,
    size: usize,
    bytes: std::ops::Range<usize>,
}

/// What was captured of one burst at one point.
pub(crate) struct Batch {
    place: CapturePoint,
    time: SystemTime,
    pub records: Vec<Record>,
    bytes: Vec<u8>,
}

impl Batch {
    fn weight(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity() + self.records.capacity() * size_of::<Record>()
    }
}

/// The captures that wait for one client.
pub struct Subscriber {
    wanted: Wanted,
    batches: SegQueue<Batch>,
    backlog: AtomicUsize,
    /// For each point.
    lost: [AtomicU64; 3],
}

impl Subscriber {
    /// Copies the packets that pass the filter, and those whose bits are set in `followed`.
    fn capture<'a>(
        &self,
        place: CapturePoint,
        time: SystemTime,
        packets: impl Iterator<Item = Packet<'a>>,
        followed: u64,
    ) -> Option<Batch> {
        let Wanted { points, snap_length, .. } = &self.wanted;
        let (is_wanted, is_full) = (points.contains(&place.point), self.backlog.load(Relaxed) >= BACKLOG);
        let matches =
            |(index, packet): &(usize, Packet<'_>)| followed >> index & 1 != 0 || self.wanted.passes(packet);
        let matching = packets.enumerate().take_while(|_| is_wanted).filter(matches);
        if is_full {
            self.lost[place.point as usize].fetch_add(matching.count() as u64, Relaxed);
            return None;
        }
        let mut batch = Batch { place, time, records: Vec::new(), bytes: Vec::new() };
        for (index, packet) in matching {
            let (start, size) = (batch.bytes.len(), packet.size());
            let end = start + size.min(*snap_length as usize);
            packet.buffers().for_each(|bytes| {
                batch.bytes.extend_from_slice(&bytes[..bytes.len().min(end - batch.bytes.len())])
            });
            batch.records.push(Record { index, code: packet.code(), size, bytes: start..end });
        }
        Some(batch).filter(|batch| !batch.records.is_empty())
    }

    fn queue(&self, batch: Option<Batch>) {
        if let Some(batch) = batch {
            self.backlog.fetch_add(batch.weight(), Relaxed);
            self.batches.push(batch);
        }
    }

    pub(crate) fn take(&self) -> Option<Batch> {
        self.batches.pop().inspect(|batch| _ = self.backlog.fetch_sub(batch.weight(), Relaxed))
    }

    pub(crate) fn lost(&self) -> [u64; 3] {
        self.lost.each_ref().map(|lost| lost.load(Relaxed))
    }
}

/// The subscribers to some workers' packets.
#[derive(Default)]
pub struct Capture {
    is_on: AtomicBool,
    subscribers: RwLock<Vec<Arc<Subscriber>>>,
}

/// A burst as it came, waiting for its verdicts.
pub(crate) struct Arrivals {
    place: CapturePoint,
    time: SystemTime,
    /// Each subscriber, its copies, and a bit for each frame that it follows.
    copies: Vec<(Arc<Subscriber>, Option<Batch>, u64)>,
}

impl Capture {
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    fn change(&self, change: impl FnOnce(&mut Vec<Arc<Subscriber>>)) {
        let mut subscribers = self.subscribers.write().unwrap_or_else(PoisonError::into_inner);
        change(&mut subscribers);
        self.is_on.store(!subscribers.is_empty(), Relaxed);
    }

    /// Starts to capture for a client.
    pub fn add(&self, wanted: Wanted) -> Arc<Subscriber> {
        let subscriber = Arc::new(Subscriber {
            wanted,
            batches: SegQueue::new(),
            backlog: 0.into(),
            lost: Default::default(),
        });
        self.change(|subscribers| subscribers.push(subscriber.clone()));
        subscriber
    }

    /// Stops capturing for a client.
    pub fn remove(&self, subscriber: &Arc<Subscriber>) {
        self.change(|subscribers| subscribers.retain(|other| !Arc::ptr_eq(other, subscriber)));
    }

    fn subscribers(&self) -> Vec<Arc<Subscriber>> {
        self.subscribers.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    #[cold]
    pub(crate) fn before(&self, place: CapturePoint, burst: &mut Burst) -> Arrivals {
        let time = SystemTime::now();
        let copy = |subscriber: Arc<Subscriber>| {
            let (wanted, packets) = (&subscriber.wanted, burst.packets().enumerate());
            let followed = packets
                .filter(|(_, packet)| wanted.follows && wanted.passes(packet))
                .map(|(index, _)| 1 << index)
                .sum();
            let batch = subscriber.capture(place, time, burst.packets(), followed);
            (subscriber, batch, followed)
        };
        Arrivals { place, time, copies: self.subscribers().into_iter().map(copy).collect() }
    }

    /// Captures the packets that `is_chosen`, which gets their places too.
    #[cold]
    pub(crate) fn record(
        &self,
        place: CapturePoint,
        burst: &mut Burst,
        is_chosen: impl Fn(usize, &Packet<'_>) -> bool,
    ) {
        for subscriber in self.subscribers() {
            let chosen = burst.packets().enumerate().filter(|(index, packet)| is_chosen(*index, packet));
            subscriber.queue(subscriber.capture(
                place,
                SystemTime::now(),
                chosen.map(|(_, packet)| packet),
                0,
            ));
        }
    }
}

impl Arrivals {
    #[cold]
    pub fn after(self, burst: &mut Burst) {
        let codes: Vec<_> = burst.packets().map(|packet| packet.code()).collect();
        for (subscriber, mut before, followed) in self.copies {
            before
                .iter_mut()
                .flat_map(|batch| &mut batch.records)
                .for_each(|record| record.code = codes[record.index]);
            subscriber.queue(before);
            subscriber.queue(subscriber.capture(
                CapturePoint { point: Point::After, ..self.place },
                self.time,
                burst.packets(),
                followed,
            ));
        }
    }
}
