//! Books a worker's time. The cycle counter is read once for each burst, and the clock only in
//! rounds without frames and about once a millisecond under load.

use std::sync::Arc;
use std::time::{Duration, Instant};

use uxdp_vm::clock::{cycles, nanoseconds};

use crate::{Activity, Counters};

/// The nanoseconds of bursts after which they are booked.
const BOOK_EVERY: u64 = 1_000_000;
const TEND_EVERY: Duration = Duration::from_millis(100);

pub(super) struct Timekeeper {
    counters: Arc<Counters>,
    /// The cycle counter when the worker last ended a burst or found none.
    lap: u64,
    /// The nanoseconds of the bursts since `booked`, which are not zero if there was any.
    unbooked: u64,
    booked: Instant,
    last_busy: Instant,
    last_tended: Instant,
    host_frames: u64,
    is_polling: bool,
}

impl Timekeeper {
    pub fn new(counters: Arc<Counters>) -> Self {
        // The first conversion is slow.
        let (unbooked, now) = (nanoseconds(0), Instant::now());
        let (lap, host_frames) = (cycles(), counters.host_frames());
        Self {
            counters,
            lap,
            unbooked,
            booked: now,
            last_busy: now,
            last_tended: now,
            host_frames,
            is_polling: false,
        }
    }

    /// Leaves the time so far out of all counts.
    pub fn start(&mut self) {
        self.booked = Instant::now();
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
        (self.unbooked, self.is_polling) = (self.unbooked + time, false);
    }

    /// Whether the last round had no frames.
    #[inline]
    pub fn is_polling(&self) -> bool {
        self.is_polling
    }

    #[inline]
    pub fn is_behind(&self) -> bool {
        self.unbooked >= BOOK_EVERY
    }

    fn book(&mut self, activity: Activity) {
        let now = Instant::now();
        self.counters.add_time(activity, now - std::mem::replace(&mut self.booked, now));
        if activity == Activity::Busy {
            self.last_busy = now;
        }
    }

    /// Books the time awake since it was last booked, and tells if the ports are due to be tended.
    pub fn catch_up(&mut self) -> bool {
        let host_frames = self.counters.host_frames();
        let was_busy = (std::mem::take(&mut self.unbooked) > 0)
            | (std::mem::replace(&mut self.host_frames, host_frames) != host_frames);
        self.book(if was_busy { Activity::Busy } else { Activity::Polling });
        let is_due = self.booked - self.last_tended >= TEND_EVERY;
        if is_due {
            self.last_tended = self.booked;
        }
        is_due
    }

    /// After a round without frames.
    pub fn begin_polling(&mut self) {
        self.is_polling = true;
        self.begin_lap();
    }

    pub fn end_sleep(&mut self) {
        self.book(Activity::Asleep);
        self.begin_lap();
    }

    /// For how long there had been no frames when the time was last booked.
    pub fn quiet(&self) -> Duration {
        self.booked - self.last_busy
    }
}
