//! What the workers of a data plane share with each other, and with the threads that control them.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use uxdp_core::{Burst, Error, PortError, Result};
use uxdp_io::{Counters, DropReason, Polling, Reach};
use uxdp_maps::{Map, lock};

use crate::Telemetry;
use crate::ring::{Batch, Command, Ring};

/// Orders that workers look for between bursts.
const STOP: u8 = 1;
const PAUSE: u8 = 2;
/// Comes with a stop that nobody has asked for.
const FAIL: u8 = 4;

/// What other threads can reach of a worker.
pub(crate) struct Peer {
    pub index: usize,
    pub cpu: u32,
    pub counters: Arc<Counters>,
    pub ring: Ring,
}

#[derive(Default)]
pub(crate) struct Progress {
    pub running: usize,
    pub began: Option<Instant>,
    pub ended: Option<Instant>,
    pub error: Option<Error>,
    /// The last error that was only logged.
    tolerated: String,
}

#[derive(Default)]
pub(crate) struct Pool {
    pub polling: Polling,
    /// See [`Config::is_persistent`](crate::Config::is_persistent).
    pub is_persistent: bool,
    pub reach: Reach,
    pub telemetry: Arc<Telemetry>,
    pub peers: Mutex<Vec<Arc<Peer>>>,
    /// The `XSKMAP`s whose slots lead to the application now.
    pub socket_maps: Mutex<Vec<Map>>,
    pub progress: Mutex<Progress>,
    changed: Condvar,
    /// Workers that still receive, and batches between workers. When it reaches zero the run is over.
    unfinished: AtomicUsize,
    orders: AtomicU8,
    /// Held for as long as a pause lasts.
    pause: Mutex<()>,
}

impl Pool {
    pub fn new(polling: Polling, is_persistent: bool, reach: Reach, telemetry: Arc<Telemetry>) -> Self {
        // A persistent pool counts as unfinished itself, until it is stopped.
        Self {
            polling,
            is_persistent,
            reach,
            telemetry,
            unfinished: usize::from(is_persistent).into(),
            ..Self::default()
        }
    }

    /// Waits until every worker has ended or `is_enough`, and tells if that came before `timeout`.
    pub fn wait(&self, timeout: Duration, is_enough: impl Fn() -> bool) -> bool {
        let goes_on = |progress: &mut Progress| progress.running > 0 && !is_enough();
        let waited = self.changed.wait_timeout_while(lock(&self.progress), timeout, goes_on);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub fn begin_work(&self) {
        self.unfinished.fetch_add(1, SeqCst);
    }

    pub fn finish_work(&self) {
        if self.unfinished.fetch_sub(1, SeqCst) == 1 {
            self.wake_all();
        }
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished.load(SeqCst) == 0
    }

    /// Queues a batch for a worker, and tells if there was room and the run is not over.
    pub fn post(&self, peer: &Peer, batch: Batch) -> bool {
        if self.unfinished.fetch_update(SeqCst, SeqCst, |count| (count > 0).then_some(count + 1)).is_err() {
            return false;
        }
        let is_posted = peer.ring.push(batch);
        if !is_posted {
            self.finish_work();
        }
        is_posted
    }

    /// Notes that a worker has ended. The last empties the `XSKMAP`s, as closing its sockets does in the kernel.
    pub fn end_worker(&self) {
        let mut progress = lock(&self.progress);
        (progress.running, progress.ended) = (progress.running - 1, Some(Instant::now()));
        if progress.running == 0 {
            lock(&self.socket_maps).iter().for_each(Map::clear_slots);
            lock(&self.peers).iter().for_each(|peer| peer.count_stranded());
        }
        self.changed.notify_all();
    }

    fn wake_all(&self) {
        lock(&self.peers).iter().for_each(|peer| peer.ring.wake());
    }

    pub fn stop(&self) {
        if self.orders.fetch_or(STOP, SeqCst) & STOP == 0 && self.is_persistent {
            self.finish_work();
        }
        self.wake_all();
        // Taking the lock keeps a waiter from missing the order between its test and its sleep.
        drop(lock(&self.progress));
        self.changed.notify_all();
    }

    pub fn fail(&self) {
        self.orders.fetch_or(FAIL, SeqCst);
        self.stop();
    }

    /// Passes a port's error on. A persistent pool only logs it, for its owner closes ports that are gone.
    #[cold]
    pub fn tolerate(&self, error: PortError) -> Result<(), PortError> {
        if !self.is_persistent {
            return Err(error);
        }
        if std::mem::replace(&mut lock(&self.progress).tolerated, error.to_string()) != error.to_string() {
            log::info!("{error}");
        }
        Ok(())
    }

    #[inline]
    pub fn has_orders(&self) -> bool {
        self.orders.load(SeqCst) != 0
    }

    pub fn is_stopping(&self) -> bool {
        self.orders.load(SeqCst) & STOP != 0
    }

    pub fn has_failed(&self) -> bool {
        self.orders.load(SeqCst) & FAIL != 0
    }

    /// How a worker takes its own state, once any pause is over. It holds that until there are orders.
    pub fn enter<'a, W>(&self, worker: &'a Mutex<W>) -> MutexGuard<'a, W> {
        let _after_pause = self.has_orders().then(|| lock(&self.pause));
        lock(worker)
    }

    /// Runs `task` with the state of every worker, between two bursts. Frames queue up meanwhile.
    pub fn paused<W, T>(
        &self,
        workers: &[Arc<Mutex<W>>],
        task: impl FnOnce(&mut [MutexGuard<'_, W>]) -> T,
    ) -> T {
        let mut timeout = Duration::from_millis(20);
        loop {
            let pause = lock(&self.pause);
            self.orders.fetch_or(PAUSE, SeqCst);
            self.wake_all();
            let deadline = Instant::now() + timeout;
            let states: Option<Vec<_>> = workers.iter().map(|worker| lock_by(worker, deadline)).collect();
            self.orders.fetch_and(!PAUSE, SeqCst);
            if let Some(mut states) = states {
                return task(&mut states);
            }
            // One socket's handler may be waiting to send through another, so all are let go for a moment.
            drop(pause);
            std::thread::sleep(Duration::from_millis(1));
            timeout = (2 * timeout).min(Duration::from_secs(1));
        }
    }
}

fn lock_by<W>(mutex: &Mutex<W>, deadline: Instant) -> Option<MutexGuard<'_, W>> {
    use std::sync::TryLockError::{Poisoned, WouldBlock};
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(WouldBlock) if Instant::now() >= deadline => return None,
            Err(WouldBlock) => std::thread::sleep(Duration::from_micros(10)),
        }
    }
}

impl Peer {
    /// Counts the frames that are left in the ring of a worker that ended early.
    fn count_stranded(&self) {
        while let Some(batch) = self.ring.pop() {
            let frames = batch.len() as u64;
            self.counters.add_application(0, if batch.command == Command::Originate { frames } else { 0 });
            self.counters.add_drops(DropReason::QueueFull, frames);
        }
    }
}

/// One worker, as its handler knows it. Any thread can send through a clone.
#[derive(Clone)]
pub struct WorkerHandle {
    pub(crate) pool: Weak<Pool>,
    pub(crate) peer: Arc<Peer>,
    pub(crate) interfaces: Vec<u32>,
}

uxdp_core::opaque_debug!(WorkerHandle);

impl WorkerHandle {
    /// Its number, from 0.
    pub fn index(&self) -> usize {
        self.peer.index
    }

    /// The CPU that it counts as.
    pub fn cpu(&self) -> u32 {
        self.peer.cpu
    }

    /// The indices of the interfaces that frames can be sent through, in rising order.
    pub fn interfaces(&self) -> &[u32] {
        &self.interfaces
    }

    pub(crate) fn check_interface(&self, interface: u32) -> Result<()> {
        match self.interfaces.contains(&interface) {
            true => Ok(()),
            false => Err(Error::NotFound(format!(
                "the workers have no port on interface {interface}, only on {:?}; a port of your own needs an `origin`",
                self.interfaces
            ))),
        }
    }

    /// Has the worker send copies of these frames through an interface, after its present burst.
    /// Returns how many it took, which is none while 8,192 are waiting.
    ///
    /// # Errors
    /// If the workers do not serve that interface, and [`Error::Stopped`] once they have stopped.
    pub fn send(&self, interface: u32, frames: &mut Burst) -> Result<usize> {
        self.check_interface(interface)?;
        let pool = self.pool.upgrade().filter(|pool| !pool.is_stopping() && !pool.is_finished());
        let (pool, mut batch) =
            (pool.ok_or(Error::Stopped)?, self.peer.ring.new_batch(Command::Originate, interface, None));
        frames.packets().for_each(|packet| batch.push(&packet, uxdp_io::vlan::NONE));
        Ok(if !frames.is_empty() && pool.post(&self.peer, batch) { frames.len() } else { 0 })
    }
}
