//! The `ktime` clocks, read from the cycle counter between readings of the kernel's.
//!
//! The vDSO fences the pipeline, which would stop a burst's cache misses from overlapping. A clock
//! here asks it at most every 100 µs and extrapolates in between. It never runs backwards.

use std::sync::LazyLock;

/// How long a reading is extrapolated, in nanoseconds.
const LEASE: u64 = 100_000;
/// The rate is measured over at least this, and at most a thousand times this.
const CALIBRATION: u64 = 2_000_000;

/// One clock. Compiled code computes
/// `max(last, nanoseconds + ((cycles() - cycles) * rate >> 32))` while the difference is below `lease`.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Clock {
    pub cycles: u64,
    pub nanoseconds: u64,
    pub rate: u64,
    pub lease: u64,
    pub last: u64,
    id: libc::clockid_t,
    /// The cycles and the monotonic time from which the rate is measured.
    origin: (u64, u64),
}

/// A clock's reading in nanoseconds, from the kernel.
pub fn now(id: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(id, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub use crate::arch::cycles;

/// The nanoseconds in a number of [`cycles`]. The first call takes half a millisecond, to measure their rate.
#[inline]
pub fn nanoseconds(count: u64) -> u64 {
    static RATE: LazyLock<u128> = LazyLock::new(|| {
        let read = |_| (cycles(), now(libc::CLOCK_MONOTONIC), cycles());
        // The tightest of a few readings was not interrupted.
        let pair = || {
            (0..5).map(read).min_by_key(|(before, _, after)| after.wrapping_sub(*before)).unwrap_or_default()
        };
        let (first, start, _) = pair();
        std::thread::sleep(std::time::Duration::from_micros(500));
        let (last, end, _) = pair();
        (u128::from(end - start) << 32) / u128::from(last.wrapping_sub(first).max(1))
    });
    ((u128::from(count) * *RATE) >> 32) as u64
}

/// Whether the kernel itself found the counter steady, and the same on every CPU.
fn cycles_are_steady() -> bool {
    static STEADY: LazyLock<bool> = LazyLock::new(|| {
        let sources =
            std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/available_clocksource");
        sources.is_ok_and(|sources| sources.split_whitespace().any(|source| source == "tsc"))
    });
    *STEADY
}

impl Clock {
    pub(crate) fn all() -> [Self; 3] {
        let origin = (cycles(), now(libc::CLOCK_MONOTONIC));
        [libc::CLOCK_MONOTONIC, libc::CLOCK_BOOTTIME, libc::CLOCK_TAI].map(|id| Self {
            cycles: 0,
            nanoseconds: 0,
            rate: 0,
            lease: 0,
            last: 0,
            id,
            origin,
        })
    }

    /// Reads the kernel's clock, and renews the lease.
    pub(crate) fn read(&mut self) -> u64 {
        let before = cycles();
        self.nanoseconds = now(self.id);
        // Taken afterwards, so that extrapolation lags the kernel's clock and never leads it.
        self.cycles = cycles();
        let monotonic =
            if self.id == libc::CLOCK_MONOTONIC { self.nanoseconds } else { now(libc::CLOCK_MONOTONIC) };
        let (span, elapsed) = (self.cycles.wrapping_sub(self.origin.0), monotonic - self.origin.1);
        let undisturbed = cycles().wrapping_sub(before) < 2000;
        if elapsed >= CALIBRATION && undisturbed && cycles_are_steady() {
            self.rate = ((u128::from(elapsed) << 32) / u128::from(span.max(1))) as u64;
            if elapsed > 1000 * CALIBRATION {
                self.origin = (self.cycles, monotonic);
            }
        }
        self.lease = (LEASE << 32).checked_div(self.rate).filter(|_| undisturbed).unwrap_or(0);
        // A larger step back is the administrator setting the TAI clock.
        self.last = if self.nanoseconds + LEASE < self.last {
            self.nanoseconds
        } else {
            self.last.max(self.nanoseconds)
        };
        self.last
    }
}

/// The budget of a function's `may_goto` loops: a quarter of a second, as in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LoopBudget {
    /// Steps until the time is checked again. Zero means that it ran out.
    pub steps: u64,
    started: u64,
}

impl LoopBudget {
    /// The budget at a function's entry.
    pub const NEW: Self = Self { steps: 0xffff, started: 0 };

    /// Takes one step, if any is left.
    pub(crate) fn step(&mut self) -> bool {
        if self.steps == 1 {
            self.renew();
        }
        self.steps.checked_sub(1).inspect(|steps| self.steps = *steps).is_some()
    }

    pub(crate) extern "C" fn renew(&mut self) {
        let time = now(libc::CLOCK_MONOTONIC);
        if self.started == 0 {
            self.started = time;
        }
        self.steps = if time - self.started < 250_000_000 { Self::NEW.steps } else { 0 };
    }
}
