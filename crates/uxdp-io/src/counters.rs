//! What became of every frame.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use uxdp_core::{Action, Misfit, Tally};

use crate::histogram::{self, Histogram};

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a frame was lost, other than by the program's verdict.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DropReason {
            $($(#[$doc])* $variant,)*
        }

        impl DropReason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in reports, such as `too_large`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

reasons! {
    /// The capture holds only the start of the frame, so the program did not see it.
    Truncated = "truncated",
    /// It is shorter than an Ethernet header, so the program did not see it.
    TooShort = "too_short",
    /// It does not fit a buffer.
    TooLarge = "too_large",
    /// The receive ring was full, so the program did not see it.
    RxRingFull = "rx_ring_full",
    /// There was no buffer to receive it into.
    NoBuffer = "no_buffer",
    /// The kernel or the device dropped it before the program, for another reason.
    Device = "device",
    /// The transmit ring was full.
    TxRingFull = "tx_ring_full",
    /// There was no buffer to copy it into for sending.
    TxNoBuffer = "tx_no_buffer",
    /// It is larger than the outgoing link can send, or was redirected to one whose MTU is too small.
    TxTooLarge = "tx_too_large",
    /// The link was down or refused it.
    TxFailed = "tx_failed",
    /// It was redirected to nothing, or to something that these workers do not serve.
    NoTarget = "no_target",
    /// The program of a `DEVMAP` or `CPUMAP` entry did not let it through.
    TargetProgram = "target_program",
    /// The queue to another worker was full.
    QueueFull = "queue_full",
    /// It was passed, and the way to the host is missing or down.
    NoHost = "no_host",
    /// It came from the host through a DPDK port's TAP device, and could not be sent.
    HostUnsent = "host_unsent",
    /// It came in on a queue that no worker served, or its worker stalled and the kernel took over.
    Unserved = "unserved",
    /// It is in a capture, and no Ethernet frame could carry it, so the program did not see it.
    NotEthernet = "not_ethernet",
}

/// What a worker spends its time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// Receiving, running and sending frames.
    Busy,
    /// Asking ports that have nothing.
    Polling,
    /// Waiting in the kernel.
    Asleep,
}

impl Activity {
    /// Every activity.
    pub const ALL: &[Self] = &[Self::Busy, Self::Polling, Self::Asleep];

    /// The name in reports, such as `busy`.
    pub fn name(self) -> &'static str {
        ["busy", "polling", "asleep"][self as usize]
    }
}

impl From<Misfit> for DropReason {
    fn from(misfit: Misfit) -> Self {
        if misfit == Misfit::TooShort { Self::TooShort } else { Self::TooLarge }
    }
}

const REASONS: usize = DropReason::ALL.len();

/// A count that one thread adds to and any may read.
#[derive(Debug, Default)]
struct Count(AtomicU64);

impl Count {
    #[inline]
    fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

struct Buckets([Count; histogram::BUCKETS]);

impl Default for Buckets {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Count::default()))
    }
}

uxdp_core::opaque_debug!(Buckets);

/// One worker's counts. Only that worker and its ports may add to them.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Counters {
    actions: [Count; 5],
    hot: Count,
    sent: Count,
    passed: Count,
    copies: Count,
    from_host: Count,
    delivered: Count,
    from_application: Count,
    drops: [Count; REASONS],
    nanoseconds: [Count; Activity::ALL.len()],
    burst_nanoseconds: Count,
    bursts: Buckets,
}

impl Counters {
    #[doc(hidden)]
    #[inline]
    pub fn add_verdicts(&self, tally: Tally) {
        self.actions
            .iter()
            .zip(Action::ALL)
            .for_each(|(count, action)| count.add(tally.count(*action) as u64));
    }

    #[doc(hidden)]
    pub fn add_action(&self, action: Action, packets: u64) {
        self.actions[action as usize].add(packets);
    }

    #[doc(hidden)]
    #[inline]
    pub fn add_hot(&self, packets: usize) {
        self.hot.add(packets as u64);
    }

    /// Counts frames that left through a port.
    #[inline]
    pub fn add_sent(&self, frames: u64) {
        self.sent.add(frames);
    }

    /// Counts frames that were handed to the host.
    #[inline]
    pub fn add_passed(&self, frames: u64) {
        self.passed.add(frames);
    }

    /// Counts frames that were lost.
    #[inline]
    pub fn add_drops(&self, reason: DropReason, frames: u64) {
        self.drops[reason as usize].add(frames);
    }

    /// Counts frames as lost that had been counted as sent.
    pub(crate) fn take_back_sent(&self, frames: u64) {
        let frames = frames.min(self.sent.get());
        self.sent.add(frames.wrapping_neg());
        self.add_drops(DropReason::TxFailed, frames);
    }

    #[doc(hidden)]
    pub fn add_copies(&self, frames: u64) {
        self.copies.add(frames);
    }

    #[doc(hidden)]
    pub fn add_application(&self, delivered: u64, sent: u64) {
        self.delivered.add(delivered);
        self.from_application.add(sent);
    }

    #[doc(hidden)]
    pub fn add_from_host(&self, frames: u64) {
        self.from_host.add(frames);
    }

    #[doc(hidden)]
    pub fn host_frames(&self) -> u64 {
        self.from_host.get()
    }

    #[doc(hidden)]
    pub fn add_time(&self, activity: Activity, time: Duration) {
        self.nanoseconds[activity as usize].add(time.as_nanos() as u64);
    }

    #[doc(hidden)]
    #[inline]
    pub fn add_burst(&self, nanoseconds: u64) {
        self.burst_nanoseconds.add(nanoseconds);
        self.bursts.0[histogram::bucket(nanoseconds)].add(1);
    }

    /// Counts a burst whose frames all go where the program says.
    #[inline]
    pub(crate) fn add_outcomes(&self, tally: Tally) {
        self.add_sent((tally.count(Action::Tx) + tally.count(Action::Redirect)) as u64);
        self.add_passed(tally.count(Action::Pass) as u64);
    }
}

/// The sum of some workers' counts at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Packets that the program ran on.
    pub packets: u64,
    /// Those of them that finished on a hot path.
    pub hot_packets: u64,
    /// Packets that the kernel's copy of the program ran on instead. They are in no other count.
    pub kernel_packets: u64,
    /// Packets that left through a port.
    pub sent: u64,
    /// Packets that were handed to the host.
    pub passed: u64,
    /// Frames that broadcasts made, beyond the one that each began with.
    pub copies: u64,
    /// Frames that the host sent through a DPDK port. They are not in [`Self::sent`].
    pub from_host: u64,
    /// Frames that were redirected to an `XSKMAP`, and reached the application.
    pub delivered: u64,
    /// Frames that the application answered, passed, forwarded or made.
    pub from_application: u64,
    /// For how long packets were processed.
    pub elapsed: Duration,
    actions: [u64; 5],
    drops: [u64; REASONS],
    nanoseconds: [u64; Activity::ALL.len()],
    burst_nanoseconds: u64,
    bursts: Histogram,
}

impl Stats {
    #[doc(hidden)]
    pub fn sum<'a>(workers: impl Iterator<Item = &'a Counters> + Clone, elapsed: Duration) -> Self {
        let total =
            |count: &dyn Fn(&Counters) -> &Count| workers.clone().map(|worker| count(worker).get()).sum();
        // It is added to after the verdicts, so reading it first keeps it within them.
        let hot_packets = total(&|worker| &worker.hot);
        let actions: [u64; 5] = std::array::from_fn(|index| total(&|worker| &worker.actions[index]));
        let drops = std::array::from_fn(|index| total(&|worker| &worker.drops[index]));
        Self {
            packets: actions.iter().sum(),
            hot_packets,
            kernel_packets: 0,
            sent: total(&|worker| &worker.sent),
            passed: total(&|worker| &worker.passed),
            copies: total(&|worker| &worker.copies),
            from_host: total(&|worker| &worker.from_host),
            delivered: total(&|worker| &worker.delivered),
            from_application: total(&|worker| &worker.from_application),
            nanoseconds: std::array::from_fn(|index| total(&|worker| &worker.nanoseconds[index])),
            burst_nanoseconds: total(&|worker| &worker.burst_nanoseconds),
            bursts: (0..histogram::BUCKETS)
                .map(|index| (histogram::limit(index), total(&|worker| &worker.bursts.0[index])))
                .collect(),
            elapsed,
            actions,
            drops,
        }
    }

    /// How many packets had this verdict.
    pub fn count(&self, action: Action) -> u64 {
        self.actions[action as usize]
    }

    /// How long the workers have spent on this, added up.
    pub fn time(&self, activity: Activity) -> Duration {
        Duration::from_nanos(self.nanoseconds[activity as usize])
    }

    /// The time within which this share of the bursts were received, run and sent: 0.99 gives the
    /// 99th percentile. It is up to a sixteenth too high, and `None` before the first burst.
    pub fn burst_time(&self, share: f64) -> Option<Duration> {
        self.bursts.quantile(share).map(Duration::from_nanos)
    }

    /// The bursts' times, and their sum.
    #[doc(hidden)]
    pub fn bursts(&self) -> (&Histogram, Duration) {
        (&self.bursts, Duration::from_nanos(self.burst_nanoseconds))
    }

    /// How many frames were lost for this reason.
    pub fn drops(&self, reason: DropReason) -> u64 {
        self.drops[reason as usize]
    }
}
