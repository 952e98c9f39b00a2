//! Epoch-based reclamation, like the kernel's RCU: what was removed from a map is reused only after
//! every thread that could have found it has unpinned. A worker pins once for each burst.

use std::cell::Cell;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::region::Region;

const MAX_PARTICIPANTS: usize = 4096;
const IDLE: u64 = 0;
const PAUSE: Duration = Duration::from_micros(20);
/// The longest that a writer waits for a reader. One that takes longer is stopped, as under a debugger.
const TIMEOUT: Duration = Duration::from_secs(2);

thread_local! {
    /// How many guards this thread has.
    static PINS: Cell<u32> = const { Cell::new(0) };
    /// Whether this thread has drawn on a map's reserve since it last waited.
    static IS_AHEAD: Cell<bool> = const { Cell::new(false) };
    /// The mark of the grace period that it last gave up on.
    static GIVEN_UP: Cell<Option<u64>> = const { Cell::new(None) };
}

#[repr(C, align(128))]
struct Slot {
    /// The epoch in which the participant was pinned, or [`IDLE`].
    since: AtomicU64,
    taken: AtomicU32,
}

#[repr(C)]
struct Shared {
    epoch: AtomicU64,
    slots_used: AtomicU32,
    slots: [Slot; MAX_PARTICIPANTS],
}

/// The workers of one process, in memory that other writers of its maps can see.
pub struct Collector {
    region: Region,
    /// What was unlinked, with the epoch after which it can be dropped.
    deferred: Mutex<Vec<(u64, Box<dyn Send>)>>,
}

static LOCAL: OnceLock<Collector> = OnceLock::new();

impl Collector {
    /// This process's collector.
    pub fn local() -> io::Result<&'static Self> {
        if let Some(collector) = LOCAL.get() {
            return Ok(collector);
        }
        let region = Region::create("uxdp-epochs", size_of::<Shared>() as u64)?;
        Ok(LOCAL.get_or_init(|| Self { region, deferred: Mutex::default() }))
    }

    pub(crate) fn open(file: OwnedFd) -> io::Result<Self> {
        let region = Region::open(file)?;
        if region.len() != size_of::<Shared>() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "not a table of uxdp's workers"));
        }
        Ok(Self { region, deferred: Mutex::default() })
    }

    /// The descriptor that another process needs to write this process's maps.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.region.fd()
    }

    #[inline]
    fn shared(&self) -> &Shared {
        // SAFETY: the region has this size, and any bytes are valid for a struct of atomics.
        unsafe { self.region.base().cast().as_ref() }
    }

    /// Registers a worker.
    pub fn register(&'static self) -> io::Result<Participant> {
        let shared = self.shared();
        let index = shared.slots.iter().position(|slot| slot.taken.swap(1, Acquire) == 0);
        let index =
            index.ok_or_else(|| io::Error::other(format!("more than {MAX_PARTICIPANTS} runners at once")))?;
        shared.slots_used.fetch_max(index as u32 + 1, SeqCst);
        Ok(Participant { collector: self, slot: &shared.slots[index] })
    }

    /// Starts a grace period, and returns its mark, which is never zero.
    pub(crate) fn mark(&self) -> u64 {
        self.shared().epoch.fetch_add(1, SeqCst) + 1
    }

    /// Whether every burst that began before `mark` has ended.
    pub(crate) fn has_passed(&self, mark: u64) -> bool {
        let shared = self.shared();
        shared.slots.iter().take(shared.slots_used.load(SeqCst) as usize).all(|slot| {
            let since = slot.since.load(SeqCst);
            since == IDLE || since > mark
        })
    }

    /// Waits until every burst that has begun has ended.
    pub fn synchronise(&self) {
        let mark = self.mark();
        while !self.has_passed(mark) {
            std::thread::sleep(PAUSE);
        }
    }

    /// Has the calling writer wait for the readers at its next [`Self::let_readers_catch_up`].
    pub(crate) fn hold_back() {
        IS_AHEAD.set(true);
    }

    /// Waits for a grace period, if this thread is running out of entries to write to. It does nothing
    /// while the thread is pinned, and the caller must hold no lock, so two writers never wait for each other.
    #[inline]
    pub(crate) fn let_readers_catch_up(&self) {
        if IS_AHEAD.get() && PINS.get() == 0 {
            self.wait_for_readers();
        }
    }

    #[cold]
    fn wait_for_readers(&self) {
        IS_AHEAD.set(false);
        if GIVEN_UP.get().is_some_and(|mark| !self.has_passed(mark)) {
            return;
        }
        let (mark, began) = (self.mark(), Instant::now());
        while !self.has_passed(mark) && began.elapsed() < TIMEOUT {
            std::thread::sleep(PAUSE);
        }
        GIVEN_UP.set(Some(mark).filter(|mark| !self.has_passed(*mark)));
    }

    /// Drops `garbage` once no burst can refer to it.
    pub fn defer_drop(&self, garbage: impl Send + 'static) {
        crate::lock(&self.deferred).push((self.mark(), Box::new(garbage)));
        self.collect();
    }

    /// Drops whatever has waited long enough.
    pub fn collect(&self) {
        let mut deferred = crate::lock(&self.deferred);
        let ripe: Vec<_> = deferred.extract_if(.., |(mark, _)| self.has_passed(*mark)).collect();
        // Dropping may defer more.
        drop(deferred);
        drop(ripe);
    }
}

/// A thread's place in its [`Collector`].
pub struct Participant {
    collector: &'static Collector,
    slot: &'static Slot,
}

/// While this lives, nothing that its thread finds in a map is reused or unmapped.
pub struct Guard<'a>(&'a Participant, PhantomData<*const ()>);

impl Participant {
    /// Keep the guard briefly: it holds back reclamation in the whole process.
    #[inline]
    pub fn pin(&mut self) -> Guard<'_> {
        // A swap, because the announcement must be visible before the burst's first load.
        self.slot.since.swap(self.collector.shared().epoch.load(Acquire) + 1, SeqCst);
        PINS.set(PINS.get() + 1);
        Guard(self, PhantomData)
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.slot.since.store(IDLE, Release);
        PINS.set(PINS.get() - 1);
        self.0.collector.let_readers_catch_up();
    }
}

impl Drop for Participant {
    fn drop(&mut self) {
        self.slot.taken.store(0, Release);
    }
}
