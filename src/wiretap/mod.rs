//! Copies of the workers' packets, for `uxdp dump`.
//!
//! While nobody listens, a worker reads one flag a burst. Otherwise it filters and copies, and queues
//! the copies up to a limit. It never waits for a listener.

mod filter;
mod pcapng;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::SystemTime;

use crossbeam_queue::SegQueue;
pub use filter::Filter;
pub use pcapng::{Block, read_block};
pub(crate) use pcapng::{write_header, write_losses, write_packet};
use serde::{Deserialize, Serialize};

use crate::{Burst, Packet};

/// How many bytes may wait for one listener.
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

/// What a listener wants.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Wanted {
    pub points: Vec<Point>,
    pub snap_length: u32,
    pub filter: Option<Filter>,
}

#[derive(Clone, Copy)]
pub(crate) struct Spot {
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
    spot: Spot,
    time: SystemTime,
    pub records: Vec<Record>,
    bytes: Vec<u8>,
}

impl Batch {
    fn weight(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity() + self.records.capacity() * size_of::<Record>()
    }
}

pub(crate) struct Listener {
    wanted: Wanted,
    batches: SegQueue<Batch>,
    backlog: AtomicUsize,
    /// For each point.
    lost: [AtomicU64; 3],
}

impl Listener {
    fn capture<'a>(
        &self,
        spot: Spot,
        time: SystemTime,
        packets: impl Iterator<Item = Packet<'a>>,
    ) -> Option<Batch> {
        let Wanted { points, snap_length, filter } = &self.wanted;
        let (is_wanted, is_full) = (points.contains(&spot.point), self.backlog.load(Relaxed) >= BACKLOG);
        let passes = |packet: &Packet<'_>| {
            filter.as_ref().is_none_or(|filter| filter.accepts(packet.data(), packet.size()))
        };
        let matching = packets.enumerate().take_while(|_| is_wanted).filter(|(_, packet)| passes(packet));
        if is_full {
            self.lost[spot.point as usize].fetch_add(matching.count() as u64, Relaxed);
            return None;
        }
        let mut batch = Batch { spot, time, records: Vec::new(), bytes: Vec::new() };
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

    pub fn take(&self) -> Option<Batch> {
        self.batches.pop().inspect(|batch| _ = self.backlog.fetch_sub(batch.weight(), Relaxed))
    }

    pub fn lost(&self) -> [u64; 3] {
        self.lost.each_ref().map(|lost| lost.load(Relaxed))
    }
}

#[derive(Default)]
pub(crate) struct Wiretap {
    is_on: AtomicBool,
    listeners: RwLock<Vec<Arc<Listener>>>,
}

/// A burst as it came, waiting for its verdicts.
pub(crate) struct Arrivals {
    spot: Spot,
    time: SystemTime,
    copies: Vec<(Arc<Listener>, Option<Batch>)>,
}

impl Wiretap {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    fn change(&self, change: impl FnOnce(&mut Vec<Arc<Listener>>)) {
        let mut listeners = self.listeners.write().unwrap_or_else(PoisonError::into_inner);
        change(&mut listeners);
        self.is_on.store(!listeners.is_empty(), Relaxed);
    }

    pub fn add(&self, wanted: Wanted) -> Arc<Listener> {
        let listener = Arc::new(Listener {
            wanted,
            batches: SegQueue::new(),
            backlog: 0.into(),
            lost: Default::default(),
        });
        self.change(|listeners| listeners.push(listener.clone()));
        listener
    }

    pub fn remove(&self, listener: &Arc<Listener>) {
        self.change(|listeners| listeners.retain(|other| !Arc::ptr_eq(other, listener)));
    }

    fn listeners(&self) -> Vec<Arc<Listener>> {
        self.listeners.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    #[cold]
    pub fn before(&self, spot: Spot, burst: &mut Burst) -> Arrivals {
        let time = SystemTime::now();
        let copy = |listener: Arc<Listener>| {
            let batch = listener.capture(spot, time, burst.packets());
            (listener, batch)
        };
        Arrivals { spot, time, copies: self.listeners().into_iter().map(copy).collect() }
    }

    /// Captures the packets that `is_chosen`, which gets their places too.
    #[cold]
    pub fn record(&self, spot: Spot, burst: &mut Burst, is_chosen: impl Fn(usize, &Packet<'_>) -> bool) {
        for listener in self.listeners() {
            let chosen = burst.packets().enumerate().filter(|(index, packet)| is_chosen(*index, packet));
            listener.queue(listener.capture(spot, SystemTime::now(), chosen.map(|(_, packet)| packet)));
        }
    }
}

impl Arrivals {
    #[cold]
    pub fn after(self, burst: &mut Burst) {
        let codes: Vec<_> = burst.packets().map(|packet| packet.code()).collect();
        for (listener, mut before) in self.copies {
            before
                .iter_mut()
                .flat_map(|batch| &mut batch.records)
                .for_each(|record| record.code = codes[record.index]);
            listener.queue(before);
            listener.queue(listener.capture(
                Spot { point: Point::After, ..self.spot },
                self.time,
                burst.packets(),
            ));
        }
    }
}
