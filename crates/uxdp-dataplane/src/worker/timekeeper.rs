//! Records a worker's time. The cycle counter is read once for each burst, and the clock only in
//! rounds without frames and about once a millisecond under load.

use std::sync::Arc;
use std::time::{Duration, Instant};

use uxdp_io::{Activity, Counters};
use uxdp_vm::clock::{cycles, nanoseconds};

/// The nanoseconds of bursts after which they are recorded.
const RECORD_EVERY: u64 = 1_000_000;
const HOUSEKEEPING_EVERY: Duration = Duration::from_millis(100);

pub struct Timekeeper {
    counters: Arc<Counters>,
    /// The cycle counter when the worker last ended a burst or found none.
    lap: u64,
    /// The nanoseconds of the bursts since `recorded`, which are not zero if there was any.
    unrecorded: u64,
    recorded: Instant,
    last_busy: Instant,
    last_housekeeping: Instant,
    host_frames: u64,
    is_polling: bool,
}

impl Timekeeper {
    pub fn new(counters: Arc<Counters>) -> Self {
        // The first conversion is slow.
        let (unrecorded, now) = (nanoseconds(0), Instant::now());
        let (lap, host_frames) = (cycles(), counters.host_frames());
        Self {
            counters,
            lap,
            unrecorded,
            recorded: now,
            last_busy: now,
            last_housekeeping: now,
            host_frames,
            is_polling: false,
        }
    }

    /// Leaves the time so far out of all counts.
    pub fn start(&mut self) {
        self.recorded = Instant::now();
        self.begin_lap();
    }

    /// Leaves the time so far out of the next burst's.
    pub fn begin_lap(&mut self) {
        self.lap = cycles();
    }

    #[inline]
    pub fn end_burst(&mut self) {
        let now = cycles();
        let time = nanoseconds(now.saturating_sub(std::mem::replace(&mut self.lap, now))).max(1);
        self.counters.add_burst(time);
        (self.unrecorded, self.is_polling) = (self.unrecorded + time, false);
    }

    /// Whether the last round had no frames.
    #[inline]
    pub fn is_polling(&self) -> bool {
        self.is_polling
    }

    #[inline]
    pub fn is_behind(&self) -> bool {
        self.unrecorded >= RECORD_EVERY
    }

    fn record(&mut self, activity: Activity) {
        let now = Instant::now();
        self.counters.add_time(activity, now - std::mem::replace(&mut self.recorded, now));
        if activity == Activity::Busy {
            self.last_busy = now;
        }
    }

    /// Records the time awake since it was last recorded, and tells if housekeeping is due.
    pub fn catch_up(&mut self) -> bool {
        let host_frames = self.counters.host_frames();
        let was_busy = (std::mem::take(&mut self.unrecorded) > 0)
            | (std::mem::replace(&mut self.host_frames, host_frames) != host_frames);
        self.record(if was_busy { Activity::Busy } else { Activity::Polling });
        let is_due = self.recorded - self.last_housekeeping >= HOUSEKEEPING_EVERY;
        if is_due {
            self.last_housekeeping = self.recorded;
        }
        is_due
    }

    /// After a round without frames.
    pub fn begin_polling(&mut self) {
        self.is_polling = true;
        self.begin_lap();
    }

    pub fn end_sleep(&mut self) {
        self.record(Activity::Asleep);
        self.begin_lap();
    }

    /// For how long there had been no frames when the time was last recorded.
    pub fn quiet(&self) -> Duration {
        self.recorded - self.last_busy
    }
}
