//! Moves the programs and their maps between the kernel and uxdp, all together.
//!
//! uxdp is the owner whenever it serves an interface and nothing is in the way. Three threads see to that. One only shows
//! the kernel that the process runs, one keeps the maps' replicas alike, and one decides on the moves.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uxdp_control::FallbackStatus;
use uxdp_core::kernel::wait_for_programs;
use uxdp_dataplane::Switch;
use uxdp_dataplane::switch::Gate;

use crate::registry::{Changes, Registry};

const HEARTBEAT: Duration = Duration::from_millis(4);
/// How often the slots are compared with the kernel's, and how often all its programs are looked at.
const SLOTS_EVERY: Duration = Duration::from_millis(200);
const USERS_EVERY: Duration = Duration::from_secs(2);
/// How long a move waits for a burst: in general, and once a worker is known to have stalled.
const BURST_TIMEOUTS: [Duration; 2] = [Duration::from_secs(2), Duration::from_millis(5)];
/// For how long the frames that have waited during a move run before newer ones may overtake them.
const BACKLOG_TIMEOUT: Duration = Duration::from_millis(20);
/// The shortest and longest wait after the kernel has found no socket for a frame.
const RETRIES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(5));

/// What decides the next move. Its lock is held for as long as one lasts.
struct Moves {
    /// After a stall, each queue's progress. All must have changed before uxdp takes over again.
    stalled: Vec<(u32, u32)>,
    not_before: Instant,
    retry: Duration,
    slots_checked: Instant,
    users_checked: Instant,
    has_been_owner: bool,
}

/// All that an instance has of the kernel's programs and maps.
pub struct Mirror {
    pub registry: Registry,
    /// DPDK's devices are added and removed by one thread at a time.
    pub(crate) devices: Mutex<()>,
    /// Set when a program's frames may be arriving somewhere that is not watched.
    pub(crate) has_lost_track: AtomicBool,
    moves: Mutex<Moves>,
    /// Each reason for the kernel to stay the owner, by a serial number.
    obstacles: Mutex<BTreeMap<u64, String>>,
    /// Why the kernel is the owner, when there is no obstacle.
    reason: Mutex<Option<String>>,
    /// What is added to the switch's count of the kernel's packets, with wrapping.
    counted_before: AtomicU64,
}

/// Keeps the kernel the owner, until dropped.
pub struct Obstacle(Weak<Mirror>, u64);

impl Drop for Obstacle {
    fn drop(&mut self) {
        if let Some(mirror) = self.0.upgrade() {
            mirror.obstacles.lock().remove(&self.1);
        }
    }
}

/// Runs `work` on a thread of its own for as long as the mirror lives, each time after the pause that it returns.
fn repeat(
    mirror: &Arc<Mirror>,
    name: &str,
    mut work: impl FnMut(&Mirror) -> Duration + Send + 'static,
) -> io::Result<std::thread::Thread> {
    let mirror = Arc::downgrade(mirror);
    let run = move || {
        while let Some(pause) = mirror.upgrade().map(|mirror| work(&mirror)) {
            std::thread::park_timeout(pause);
        }
    };
    Ok(std::thread::Builder::new().name(name.into()).spawn(run)?.thread().clone())
}

/// Has the calling thread run before all ordinary ones, if the process may ask for that.
fn run_first() {
    // SAFETY: the parameters are a live structure. A refusal changes nothing.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 }) };
}

impl Mirror {
    pub fn start(registry: Registry) -> io::Result<Arc<Self>> {
        let (now, (devices, has_lost_track, obstacles, reason, counted_before)) =
            (Instant::now(), Default::default());
        let moves = Moves {
            stalled: Vec::new(),
            not_before: now,
            retry: RETRIES.0,
            slots_checked: now,
            users_checked: now,
            has_been_owner: false,
        };
        let mirror = Arc::new(Self {
            registry,
            devices,
            has_lost_track,
            moves: moves.into(),
            obstacles,
            reason,
            counted_before,
        });
        repeat(&mirror, "uxdp-events", Self::relay_events)?;
        let Some(switch) = mirror.registry.switch.clone() else { return Ok(mirror) };
        switch.set_owner(false);
        mirror.count_kernel_packets(switch.earlier_kernel_packets().wrapping_neg());

        repeat(&mirror, "uxdp-copy", Self::copy)?;
        let mover = repeat(&mirror, "uxdp-move", |mirror| {
            mirror.catch_up();
            SLOTS_EVERY / 8
        })?;
        let priority = std::sync::Once::new();
        repeat(&mirror, "uxdp-heartbeat", move |mirror| {
            priority.call_once(run_first);
            switch.beat();
            if mirror.registry.is_owner() && (switch.has_alarm() || !switch.is_uxdp()) {
                mover.unpark();
            }
            HEARTBEAT
        })?;
        Ok(mirror)
    }

    fn relay_events(&self) -> Duration {
        let relayed = self.registry.relayed_maps();
        let relays = relayed.iter().filter_map(|map| map.relay.as_ref());
        match relays.fold(false, |is_busy, relay| relay.lock().pump() | is_busy) {
            true => Duration::ZERO,
            false => Duration::from_millis(if relayed.is_empty() { 50 } else { 1 }),
        }
    }

    fn copy(&self) -> Duration {
        let is_owner = || self.registry.switch.as_ref().is_some_and(|switch| switch.is_uxdp());
        let mut has_worked = false;
        for replica in self.registry.replicas() {
            has_worked |= is_owner() && replica.work();
        }
        if has_worked {
            return Duration::ZERO;
        }
        self.registry.services.avoid_runners();
        Duration::from_millis(10)
    }

    /// Whether a program's frames may have come in somewhere that is not watched, since this was last asked.
    pub fn take_lost_track(&self) -> bool {
        self.has_lost_track.swap(false, SeqCst)
    }

    /// Adds to the count of the kernel's packets.
    pub fn count_kernel_packets(&self, packets: u64) {
        self.counted_before.fetch_add(packets, SeqCst);
    }

    /// Has the next process go on from this one's count of the kernel's packets.
    pub fn bequeath_kernel_packets(&self) {
        self.registry.switch.iter().for_each(|switch| {
            switch.set_earlier_kernel_packets(self.counted_before.load(SeqCst).wrapping_neg())
        });
    }

    pub fn kernel_packets(&self) -> u64 {
        self.registry
            .switch
            .as_ref()
            .map_or(0, |switch| switch.kernel_packets().wrapping_add(self.counted_before.load(SeqCst)))
    }

    /// Who runs the programs, and how far the two copies of the maps lag, if the kernel is the fallback.
    pub fn status(&self) -> Option<FallbackStatus> {
        let reason = self.obstacles.lock().values().next().cloned().or_else(|| self.reason.lock().clone());
        let is_owner =
            self.registry.switch.as_ref()?.is_uxdp() && self.registry.is_owner() && reason.is_none();
        let lags: Vec<_> =
            self.registry.replicas().iter().filter(|_| is_owner).map(|replica| replica.lags()).collect();
        let [lag_seconds, outside_lag_seconds] =
            [0, 1].map(|way| lags.iter().map(|lag| lag[way]).max().unwrap_or_default().as_secs_f64());
        let waiting = if self.registry.switch.as_ref()?.progress().is_empty() {
            "no interface is served"
        } else {
            "uxdp is about to take over"
        };
        let (owner, reason) =
            if is_owner { ("uxdp", None) } else { ("kernel", reason.or(Some(waiting.into()))) };
        Some(FallbackStatus { owner: owner.into(), reason, lag_seconds, outside_lag_seconds })
    }

    /// Makes the kernel the owner, with exact state and no frame lost, and keeps it so while the result lives.
    pub fn obstruct(self: &Arc<Self>, why: impl Into<String>) -> Obstacle {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let obstacle = Obstacle(Arc::downgrade(self), SERIAL.fetch_add(1, SeqCst));
        self.obstacles.lock().insert(obstacle.1, why.into());
        self.catch_up();
        obstacle
    }

    /// Fills uxdp's copies of the maps from the kernel's, unless they are in use.
    pub fn refresh(&self) -> Result<(), String> {
        let _no_move = self.moves.lock();
        let changes = self.registry.changes();
        if self.registry.is_owner() { Ok(()) } else { self.refresh_with(&changes) }
    }

    fn refresh_with(&self, changes: &Changes<'_>) -> Result<(), String> {
        changes.mirror_all()?;
        self.registry
            .replicas()
            .iter()
            .try_for_each(|replica| replica.refresh())
            .map_err(|error| error.to_string())
    }

    /// Makes the move that is due, if any.
    pub fn catch_up(&self) {
        let Some(switch) = &self.registry.switch else { return };
        let moves = &mut *self.moves.lock();
        let is_wanted = self.obstacles.lock().is_empty() && !switch.progress().is_empty();
        if !self.registry.is_owner() {
            let is_stalled = switch.has_revoked_burst()
                || switch.progress().iter().any(|queue| moves.stalled.contains(queue));
            let is_compiling =
                || self.registry.programs().iter().any(|program| program.compilation.is_slow());
            if is_wanted && !is_stalled && Instant::now() >= moves.not_before && !is_compiling() {
                self.take_over(switch, moves);
            }
        } else if !switch.is_uxdp() {
            self.follow_kernel(switch, moves);
        } else if switch.has_alarm() {
            self.give_way(switch, BURST_TIMEOUTS[1], Some("a worker has stalled".into()));
            moves.stalled = switch.progress();
        } else if !is_wanted {
            self.give_way(switch, BURST_TIMEOUTS[0], None);
        } else if let Err(why) = self.look_for_conflicts(moves) {
            self.give_way(switch, BURST_TIMEOUTS[0], Some(why));
        }
    }

    /// An error if a slot has got what uxdp cannot run, or a program in the kernel uses one of the maps.
    fn look_for_conflicts(&self, moves: &mut Moves) -> Result<(), String> {
        if moves.slots_checked.elapsed() >= SLOTS_EVERY {
            moves.slots_checked = Instant::now();
            self.registry.changes().mirror_all()?;
        }
        if moves.users_checked.elapsed() >= USERS_EVERY {
            moves.users_checked = Instant::now();
            self.registry.changes().check_kernel_users()?;
        }
        Ok(())
    }

    /// Logs why the kernel is the owner, unless that is known.
    fn explain(&self, why: String) {
        if self.reason.lock().replace(why.clone()).as_ref() != Some(&why) {
            log::warn!("the kernel runs the programs for now, because {why}");
        }
    }

    fn take_over(&self, switch: &Switch, moves: &mut Moves) {
        let changes = self.registry.changes();
        let attempt = || {
            changes.check_kernel_users()?;
            self.refresh_with(&changes)?;
            // From here on frames wait in the rings, and only what has changed meanwhile is left to copy.
            switch.close_gate(BURST_TIMEOUTS[0]);
            switch.set_owner(true);
            wait_for_programs().map_err(|error| format!("its programs cannot be waited for: {error}"))?;
            changes.set_owner(true);
            self.registry
                .replicas()
                .iter()
                .try_for_each(|replica| replica.take_over())
                .map_err(|error| error.to_string())
        };
        if let Err(why) = attempt() {
            self.abandon(switch, &changes);
            moves.not_before = Instant::now() + RETRIES.1 / 5;
            return self.explain(why);
        }
        switch.clear_alarm();
        switch.open_gate(Gate::Uxdp);
        let had_reason = self.reason.lock().take().is_some();
        if std::mem::replace(&mut moves.has_been_owner, true) && had_reason {
            log::warn!("uxdp runs the programs again");
        }
        moves.stalled.clear();
    }

    /// The planned move to the kernel.
    fn give_way(&self, switch: &Switch, timeout: Duration, why: Option<String>) {
        let (changes, replicas) = (self.registry.changes(), self.registry.replicas());
        let write_back = |is_last| {
            replicas.iter().filter_map(|replica| replica.write_back(is_last).err()).collect::<Vec<_>>()
        };
        why.into_iter().for_each(|why| self.explain(why));
        if !switch.has_alarm() {
            // The second pass reports what this one cannot copy.
            write_back(false);
        }
        switch.close_gate(timeout);
        if !switch.has_stalled() {
            write_back(true).iter().for_each(|error| log::error!("{error}"));
        }
        switch.open_gate(Gate::Kernel);
        let began = Instant::now();
        while began.elapsed() < BACKLOG_TIMEOUT
            && (began.elapsed() < BACKLOG_TIMEOUT / 10 || switch.take_backlog())
        {
            std::thread::sleep(BACKLOG_TIMEOUT / 10);
        }
        self.abandon(switch, &changes);
    }

    /// After the kernel has made itself the owner.
    fn follow_kernel(&self, switch: &Switch, moves: &mut Moves) {
        if switch.has_stalled() {
            // It has gone on for a while without uxdp's last changes, which could now undo its own.
            self.abandon(switch, &self.registry.changes());
            moves.stalled = switch.progress();
            return self.explain("this process stood still".into());
        }
        self.give_way(
            switch,
            BURST_TIMEOUTS[0],
            Some("a frame came in on a queue that had no socket".into()),
        );
        self.has_lost_track.store(true, SeqCst);
        let is_again = moves.not_before.elapsed() < RETRIES.1;
        moves.retry = if is_again { (2 * moves.retry).min(RETRIES.1) } else { RETRIES.0 };
        moves.not_before = Instant::now() + moves.retry;
    }

    /// Makes the kernel the owner, with its maps as they are.
    fn abandon(&self, switch: &Switch, changes: &Changes<'_>) {
        switch.open_gate(Gate::Kernel);
        switch.set_owner(false);
        self.registry.replicas().iter().for_each(|replica| replica.abandon());
        changes.set_owner(false);
    }
}
