//! What the workers share with each other, and with those who control them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::*};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use uxdp_core::{Hook, Plain};
use uxdp_io::{Bond, Link, PortList};

use super::mailbox::{Errand, Mailbox, Parcel};
use super::router::Lender;
use crate::loaded::lock;
use crate::wiretap::Wiretap;
use crate::{Counters, DropReason, Error, Loaded, Object, Polling, Program, Result, Runner, Stats};

/// Orders that workers look for between bursts.
const STOP: u8 = 1;
const PAUSE: u8 = 2;
/// Comes with a stop that nobody has asked for.
const FAIL: u8 = 4;
/// How long a replaced object is kept for the frames that are queued for its programs.
const HANDOVER: Duration = Duration::from_millis(20);

/// One worker's place.
pub(super) struct Seat {
    pub cpu: u32,
    /// One for each of the team's programs. The worker holds them, except when it is told to pause.
    runners: Mutex<Vec<Runner>>,
    pub counters: Arc<Counters>,
    pub mailbox: Mailbox,
}

impl Seat {
    pub fn new(runners: Vec<Runner>, counters: Arc<Counters>) -> Result<Self> {
        let mailbox = Mailbox::new().map_err(Error::system("make a worker's queue"))?;
        Ok(Self { cpu: runners[0].cpu(), runners: runners.into(), counters, mailbox })
    }

    fn runners_by(&self, deadline: Instant) -> Option<MutexGuard<'_, Vec<Runner>>> {
        loop {
            match self.runners.try_lock() {
                Ok(runners) => return Some(runners),
                Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return None,
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_micros(10)),
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Progress {
    pub running: usize,
    pub began: Option<Instant>,
    pub ended: Option<Instant>,
    pub error: Option<Error>,
}

pub(crate) struct Team {
    pub(super) seats: Vec<Seat>,
    /// The interface and worker of each port that can send, sorted.
    pub(super) interfaces: Vec<(u32, usize)>,
    /// The links of the live ports' interfaces, and the bonds that they are slaves of, by index.
    pub(super) links: BTreeMap<u32, Arc<Link>>,
    pub(super) bonds: BTreeMap<u32, Bond>,
    /// Each slave's bond.
    pub(super) masters: BTreeMap<u32, u32>,
    pub(super) polling: Polling,
    /// In a [`Plane`](super::Plane), the interface of each runner. Its ports outlast the team.
    pub(super) plane: Option<Vec<u32>>,
    /// Workers that still receive, and parcels between workers. The last of them ends the run.
    pub(super) unfinished: AtomicUsize,
    pub(super) progress: Mutex<Progress>,
    pub(super) changed: Condvar,
    /// The `XSKMAP`s whose frames go to the application.
    pub(super) socket_maps: Arc<[String]>,
    /// Whether the program has run before the ports get its frames.
    pub(super) is_in_kernel: bool,
    pub(crate) wiretap: Arc<Wiretap>,
    orders: AtomicU8,
    /// Held for as long as a pause lasts.
    pause: Mutex<()>,
    program: Mutex<Program>,
    replacing: Mutex<()>,
    has_fragments: bool,
}

impl Team {
    /// Workers that all run one program.
    pub fn new(
        program: Program,
        runners: Vec<Runner>,
        shares: &[PortList],
        polling: Polling,
    ) -> Result<Self> {
        let seats = runners.into_iter().map(|runner| Seat::new(vec![runner], Arc::default()));
        Ok(Self::seated(program, seats.collect::<Result<_>>()?, shares, polling))
    }

    pub(super) fn seated(program: Program, seats: Vec<Seat>, shares: &[PortList], polling: Polling) -> Self {
        let ports = || {
            shares.iter().enumerate().flat_map(|(worker, ports)| ports.iter().map(move |port| (worker, port)))
        };
        let senders = ports().filter_map(|(worker, port)| Some((Lender::of(&**port)?, worker)));
        let mut interfaces: Vec<_> =
            senders.filter(|(port, _)| port.can_send).map(|(port, worker)| (port.ifindex, worker)).collect();
        interfaces.sort_unstable();
        let wirings = || ports().filter_map(|(_, port)| Some((port.origin()?.0, port.wiring()?)));
        Self {
            seats,
            plane: None,
            interfaces,
            links: wirings().map(|(ifindex, wiring)| (ifindex, wiring.link)).collect(),
            bonds: wirings().filter_map(|(_, wiring)| wiring.bond).map(|bond| (bond.index, bond)).collect(),
            masters: wirings().filter_map(|(slave, wiring)| Some((slave, wiring.bond?.index))).collect(),
            polling,
            unfinished: 0.into(),
            progress: Mutex::default(),
            changed: Condvar::new(),
            socket_maps: Arc::new([]),
            is_in_kernel: program.in_kernel().is_some(),
            wiretap: Arc::default(),
            orders: 0.into(),
            pause: Mutex::default(),
            program: program.into(),
            replacing: Mutex::default(),
            has_fragments: ports().any(|(_, port)| port.has_fragments()),
        }
    }

    pub fn program(&self) -> Program {
        lock(&self.program).clone()
    }

    fn elapsed(&self) -> Duration {
        let progress = lock(&self.progress);
        let until = progress.ended.filter(|_| progress.running == 0).unwrap_or_else(Instant::now);
        progress.began.map_or(Duration::ZERO, |began| until - began)
    }

    pub fn stats(&self) -> Stats {
        Stats::sum(self.seats.iter().map(|seat| &*seat.counters), self.elapsed())
    }

    pub fn stats_by_cpu(&self) -> Vec<(u32, Stats)> {
        let elapsed = self.elapsed();
        self.seats.iter().map(|seat| (seat.cpu, Stats::sum([&*seat.counters].into_iter(), elapsed))).collect()
    }

    pub fn wait(&self, timeout: Duration) -> bool {
        self.wait_while(timeout, || true)
    }

    /// Like [`Self::wait`], but an order to stop is enough.
    pub(super) fn wait_for_stop(&self, timeout: Duration) -> bool {
        self.wait_while(timeout, || !self.is_stopping())
    }

    fn wait_while(&self, timeout: Duration, holds: impl Fn() -> bool) -> bool {
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.progress), timeout, |progress| progress.running > 0 && holds());
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// Queues a parcel for a worker, and tells if there was room.
    pub(super) fn post(&self, worker: usize, parcel: Parcel) -> bool {
        // Once it is zero, workers are ending.
        if self.unfinished.fetch_update(SeqCst, SeqCst, |count| (count > 0).then_some(count + 1)).is_err() {
            return false;
        }
        let is_posted = self.seats[worker].mailbox.post(parcel);
        if !is_posted {
            self.unfinished.fetch_sub(1, SeqCst);
        }
        is_posted
    }

    pub(super) fn wake_all(&self) {
        self.seats.iter().for_each(|seat| seat.mailbox.wake());
    }

    pub fn stop(&self) {
        self.orders.fetch_or(STOP, SeqCst);
        self.wake_all();
        drop(lock(&self.progress));
        self.changed.notify_all();
    }

    pub(super) fn fail(&self) {
        self.orders.fetch_or(FAIL | STOP, SeqCst);
        self.stop();
    }

    pub(super) fn has_failed(&self) -> bool {
        self.orders.load(SeqCst) & FAIL != 0
    }

    /// Refuses a program that the kernel would not attach to an interface either.
    pub(super) fn check_hook(&self, program: &Program) -> Result<()> {
        let section = match program.prepared.source.flavour.hook {
            Hook::DevMap => "devmap",
            Hook::CpuMap => "cpumap",
            _ => return Ok(()),
        };
        let why = format!(
            "program `{}` is in an `xdp/{section}` section, so it runs only from such a map; choose another for the interface",
            Plain(program.name())
        );
        if self.interfaces.is_empty() { Ok(()) } else { Err(Error::Invalid(why)) }
    }

    /// After the workers have ended: counts what a failed one left in its queue, and gives up its error.
    pub(super) fn conclude(&self) -> Result<()> {
        let mut progress = lock(&self.progress);
        for Seat { mailbox, counters, .. } in self.seats.iter().filter(|_| progress.running == 0) {
            for parcel in std::iter::from_fn(|| mailbox.take()) {
                let (frames, is_new) =
                    (parcel.len() as u64, matches!(parcel.errand, Errand::Originate { .. }));
                counters.add_application(0, if is_new { frames } else { 0 });
                counters.add_drops(DropReason::QueueFull, frames);
            }
        }
        progress.error.take().map_or(Ok(()), Err)
    }

    #[inline]
    pub(super) fn has_orders(&self) -> bool {
        self.orders.load(SeqCst) != 0
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.orders.load(SeqCst) & STOP != 0
    }

    /// A worker's runners, once any pause is over.
    pub(super) fn runners(&self, worker: usize) -> MutexGuard<'_, Vec<Runner>> {
        let _after_pause = self.has_orders().then(|| lock(&self.pause));
        lock(&self.seats[worker].runners)
    }

    /// Runs `task` while every worker is between two bursts. It must be quick, for frames queue up meanwhile.
    pub fn paused<T>(&self, task: impl FnOnce(&mut [MutexGuard<'_, Vec<Runner>>]) -> T) -> T {
        let mut patience = HANDOVER;
        loop {
            let pause = lock(&self.pause);
            self.orders.fetch_or(PAUSE, SeqCst);
            self.wake_all();
            let deadline = Instant::now() + patience;
            let runners: Option<Vec<_>> = self.seats.iter().map(|seat| seat.runners_by(deadline)).collect();
            self.orders.fetch_and(!PAUSE, SeqCst);
            if let Some(mut runners) = runners {
                return task(&mut runners);
            }
            // One socket's handler may be waiting to send through another.
            drop(pause);
            std::thread::sleep(HANDOVER / 20);
            patience = (2 * patience).min(Duration::from_secs(1));
        }
    }

    /// Runs `task` on the present instance, which is not replaced meanwhile.
    pub fn without_replacement<T>(&self, task: impl FnOnce(&Loaded) -> T) -> T {
        let _steady = lock(&self.replacing);
        task(&self.program().loaded)
    }

    pub fn replace(
        &self,
        object: &Object,
        name: &str,
        prepare: impl FnOnce(&Loaded) -> Result<()>,
    ) -> Result<Loaded> {
        let _one_at_a_time = lock(&self.replacing);
        let old = self.program().loaded;
        [&old.0.object, object]
            .iter()
            .try_for_each(|object| object.outside_kernel("take part in a replacement"))?;
        let loaded = old.successor(object)?;
        self.open_slots(&loaded)?;
        let program = loaded.program(name)?;
        self.check_hook(&program)?;
        if self.has_fragments && !program.takes_fragments() {
            return Err(Error::invalid(format!(
                "the ports carry multi-buffer frames, so `{name}` must be in an `xdp.frags` section"
            )));
        }
        prepare(&loaded)?;
        let mut runners =
            self.seats.iter().map(|seat| program.runner_on(seat.cpu)).collect::<Result<Vec<_>>>()?;
        loaded.commit_pins()?;
        self.paused(|seated| {
            loaded.take_variables(&old);
            seated
                .iter_mut()
                .zip(&mut runners)
                .for_each(|(seated, runner)| std::mem::swap(&mut seated[0], runner));
            *lock(&self.program) = program;
        });
        let (began, has_mail) = (Instant::now(), || self.seats.iter().any(|seat| !seat.mailbox.is_empty()));
        while has_mail() && began.elapsed() < HANDOVER {
            std::thread::sleep(HANDOVER / 20);
        }
        Ok(loaded)
    }
}
