//! Pinned threads that feed a program from ports.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::loaded::lock;
use crate::{Counters, Device, Error, Needs, Port, PortError, Program, Result, Runner, Stats};

/// How long a worker polls empty ports before it sleeps.
const SPIN: Duration = Duration::from_millis(2);
/// The longest sleep, which is also how late a timer or a stop can be noticed.
const NAP: Duration = Duration::from_millis(10);
/// Rounds of the loop between calls of [`Port::tend`].
const TEND_EVERY: u32 = 1 << 14;

pub(crate) fn allowed_cpus() -> Vec<u32> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).map(|cpu| cpu as u32).collect()
}

pub(crate) fn default_cpu() -> u32 {
    allowed_cpus().first().copied().unwrap_or(0)
}

/// Pins the calling thread.
pub(crate) fn pin(cpu: u32) -> Result<()> {
    let mut set = CpuSet::new();
    if (cpu as usize) < CpuSet::MAX_CPU {
        set.set(cpu as usize);
    }
    sched_setaffinity(None, &set).map_err(|_| {
        Error::invalid(format!("cannot run on CPU {cpu}; this process has {:?}", allowed_cpus()))
    })
}

/// Runs `task` on a thread that is pinned to `cpu`.
pub(crate) fn on_cpu<T: Send>(cpu: u32, task: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(|| pin(cpu).and_then(|()| task())).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The worker's loop. It ends when `stop` is set, or when every port has ended.
pub(crate) fn serve(
    runner: &mut Runner,
    ports: &mut [Box<dyn Port>],
    counters: &Counters,
    stop: &AtomicBool,
) -> Result<(), PortError> {
    let tend = |ports: &mut [Box<dyn Port>]| ports.iter_mut().try_for_each(|port| port.tend(counters));
    let (mut idle_since, mut rounds, mut open) = (None, 0u32, true);
    while open && !stop.load(Relaxed) {
        let mut busy = false;
        open = false;
        for port in ports.iter_mut() {
            let (ifindex, queue) = port.origin();
            let Some(burst) = port.receive(counters)? else { continue };
            open = true;
            if !burst.is_empty() {
                runner.set_origin(ifindex, queue);
                let tally = runner.run_burst(burst);
                counters.add_verdicts(tally);
                port.complete(tally, counters)?;
                busy = true;
            }
        }
        rounds = rounds.wrapping_add(1);
        if busy {
            idle_since = None;
        } else {
            runner.run_timers();
            if open && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN {
                let nap = if ports.len() == 1 { NAP } else { NAP / 10 / ports.len() as u32 };
                ports.iter_mut().for_each(|port| port.wait(nap));
                rounds = 0;
            }
        }
        if rounds.is_multiple_of(TEND_EVERY) {
            runner.take_fault().inspect(|fault| log::warn!("aborted a packet: {fault}"));
            tend(ports)?;
        }
    }
    runner.take_fault().inspect(|fault| log::warn!("aborted a packet: {fault}"));
    tend(ports)
}

/// A program and its devices, before the workers start.
#[must_use = "nothing runs until `start` is called"]
pub struct Attachment {
    program: Program,
    devices: Vec<Box<dyn Device>>,
    cpus: Vec<u32>,
}

impl Attachment {
    pub(crate) fn new(program: Program) -> Self {
        Self { program, devices: Vec::new(), cpus: Vec::new() }
    }

    /// Adds another device.
    pub fn and(mut self, device: impl Device + 'static) -> Self {
        self.devices.push(Box::new(device));
        self
    }

    /// Runs one worker on each of these CPUs. The default is one, on the first that the process has.
    pub fn cpus(self, cpus: impl IntoIterator<Item = u32>) -> Self {
        Self { cpus: cpus.into_iter().collect(), ..self }
    }

    /// Opens the devices, shares all their ports out among the workers, and starts those.
    pub fn start(mut self) -> Result<Workers> {
        if self.cpus.is_empty() {
            self.cpus.push(default_cpu());
        }
        for (index, cpu) in self.cpus.iter().enumerate() {
            if self.cpus[..index].contains(cpu) {
                return Err(Error::invalid(format!(
                    "CPU {cpu} is given twice; its workers would share their per-CPU values"
                )));
            }
            on_cpu(*cpu, || Ok(()))?;
        }
        let needs = Needs::new(self.cpus.len(), self.program.takes_fragments());
        let mut shares: Vec<Vec<Box<dyn Port>>> = self.cpus.iter().map(|_| Vec::new()).collect();
        let ports =
            self.devices.into_iter().map(|device| device.open(needs)).collect::<Result<Vec<_>, _>>()?;
        ports
            .into_iter()
            .flatten()
            .enumerate()
            .for_each(|(index, port)| shares[index % needs.workers].push(port));

        let shared = Arc::new(Shared {
            counters: self.cpus.iter().map(|_| Counters::default()).collect(),
            stop: AtomicBool::new(false),
            progress: Mutex::new(Progress { running: needs.workers, began: None, ended: None, error: None }),
            changed: Condvar::new(),
        });
        let runners = self.cpus.iter().map(|cpu| self.program.runner_on(*cpu)).collect::<Result<Vec<_>>>()?;
        let mut workers = Workers { shared: shared.clone(), threads: Vec::new() };
        for (index, (runner, ports)) in runners.into_iter().zip(shares).enumerate() {
            if ports.is_empty() {
                log::warn!("CPU {} stays idle: there are more workers than queues", runner.cpu());
            }
            workers.spawn(format!("uxdp-worker-{}", runner.cpu()), move |shared| {
                shared.work(index, runner, ports)
            })?;
        }
        workers.spawn("uxdp-tidy".into(), move |shared| {
            let mut pause = Duration::from_millis(20);
            while !shared.wait(pause) && !shared.stop.load(Relaxed) {
                self.program.loaded.tidy();
                pause = (2 * pause).min(Duration::from_secs(5));
            }
        })?;
        Ok(workers)
    }
}

struct Progress {
    running: usize,
    began: Option<Instant>,
    ended: Option<Instant>,
    error: Option<Error>,
}

struct Shared {
    counters: Vec<Counters>,
    stop: AtomicBool,
    progress: Mutex<Progress>,
    changed: Condvar,
}

impl Shared {
    fn work(&self, index: usize, mut runner: Runner, mut ports: Vec<Box<dyn Port>>) {
        let work = std::panic::AssertUnwindSafe(|| {
            pin(runner.cpu())?;
            lock(&self.progress).began.get_or_insert_with(Instant::now);
            Ok(serve(&mut runner, &mut ports, &self.counters[index], &self.stop)?)
        });
        let outcome =
            std::panic::catch_unwind(work).unwrap_or_else(|_| Err(Error::invalid("a worker panicked")));
        let mut progress = lock(&self.progress);
        (progress.running, progress.ended) = (progress.running - 1, Some(Instant::now()));
        if let Err(error) = outcome {
            progress.error.get_or_insert(error);
            self.stop.store(true, Relaxed);
        }
        self.changed.notify_all();
    }

    fn wait(&self, timeout: Duration) -> bool {
        let waited =
            self.changed.wait_timeout_while(lock(&self.progress), timeout, |progress| progress.running > 0);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}

/// Running workers. Dropping this stops them, joins them and closes their ports.
pub struct Workers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    fn spawn(&mut self, name: String, task: impl FnOnce(&Shared) + Send + 'static) -> Result<()> {
        let shared = self.shared.clone();
        self.threads.push(
            std::thread::Builder::new()
                .name(name)
                .spawn(move || task(&shared))
                .map_err(Error::system("start a thread"))?,
        );
        Ok(())
    }

    /// The counts so far, over all workers.
    pub fn stats(&self) -> Stats {
        let progress = lock(&self.shared.progress);
        let until = progress.ended.filter(|_| progress.running == 0).unwrap_or_else(Instant::now);
        Stats::sum(self.shared.counters.iter(), progress.began.map_or(Duration::ZERO, |began| until - began))
    }

    /// Waits until every port has ended or one has failed, and tells if that came before `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.shared.wait(timeout)
    }

    /// Stops the workers after their present bursts, and closes their ports. Returns the first
    /// error that any of them met. [`Self::stats`] is final after this.
    pub fn stop(&mut self) -> Result<()> {
        self.shared.stop.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
        lock(&self.shared.progress).error.take().map_or(Ok(()), Err)
    }

    /// Waits until every port has ended, as captures do, and returns the final counts.
    pub fn join(mut self) -> Result<Stats> {
        while !self.wait(Duration::from_secs(3600)) {}
        self.stop().map(|()| self.stats())
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            log::error!("{error}");
        }
    }
}
