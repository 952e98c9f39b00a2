//! A pool of workers, with the ports that they serve and the pipelines that they run.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use uxdp_core::{Error, Hook, Plain, Result};
use uxdp_io::{EgressSocket, OnExit, Polling, PortList, Reach, Stats};
use uxdp_maps::lock;
use uxdp_vm::Runner;

use crate::pool::{Peer, Pool};
use crate::ring::Ring;
use crate::router::connect_application;
use crate::topology::{PortInfo, Topology};
use crate::worker::{self, Worker};
use crate::{Handler, Pipeline, Scope, Socket, Telemetry, WorkerHandle, cpus};

/// How long a frame may be on its way to a port that has just closed its intake.
const LAST_FRAMES: Duration = Duration::from_millis(5);
/// How long the workers get to empty the ports of an interface that is removed.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a replaced pipeline is kept for the frames that are queued for its `CPUMAP` programs.
const HANDOVER: Duration = Duration::from_millis(20);

/// How a data plane runs.
#[derive(Default)]
pub struct Config {
    /// The CPUs of the first workers.
    pub cpus: Vec<u32>,
    /// Whether there are more workers when an interface has more queues, as far as the process has CPUs.
    pub may_grow: bool,
    /// How workers wait for frames.
    pub polling: Polling,
    /// Whether the workers go on until they are stopped, whatever ports end or fail.
    pub is_persistent: bool,
    /// Where redirects may lead, besides the ports.
    pub reach: Reach,
    /// Where they count.
    pub telemetry: Arc<Telemetry>,
}

/// What changes only while the workers are paused. Its lock makes one change wait for another.
#[derive(Default)]
struct Control {
    workers: Vec<Arc<Mutex<Worker>>>,
    /// One for each of the first workers. The rest have not been started.
    threads: Vec<JoinHandle<()>>,
    topology: Topology,
    pipelines: BTreeMap<Scope, Pipeline>,
}

/// Workers, their ports and their pipelines. Dropping it stops the workers, and waits for them.
pub struct DataPlane {
    pool: Arc<Pool>,
    may_grow: bool,
    control: Mutex<Control>,
}

/// A pipeline that has been checked and has its runners, so that installing it cannot fail.
#[must_use]
pub struct Staged<'a> {
    pool: &'a Pool,
    control: MutexGuard<'a, Control>,
    scope: Scope,
    pipeline: Pipeline,
    /// One for each worker.
    runners: Vec<Runner>,
}

impl Control {
    /// Pauses the workers, has `change` visit each, and tells them all of the new state. Then it runs `at_rest`.
    fn apply(&self, pool: &Pool, mut change: impl FnMut(&mut Worker), at_rest: impl FnOnce()) {
        pool.paused(&self.workers, |workers| {
            for worker in workers {
                change(worker);
                worker.rewire(&self.topology, &self.pipelines);
            }
            at_rest();
        });
    }

    fn add_worker(&mut self, pool: &Arc<Pool>, cpu: u32) -> Result<()> {
        let runners = self.pipelines.values().map(|pipeline| pipeline.runner(cpu)).collect::<Result<_>>()?;
        let ring = Ring::new().map_err(Error::system("make a worker's queue"))?;
        let egress =
            EgressSocket::open(&pool.reach).map_err(Error::system("open a packet socket for redirects"))?;
        let peer =
            Arc::new(Peer { index: self.workers.len(), cpu, counters: pool.telemetry.lend(cpu), ring });
        lock(&pool.peers).push(peer.clone());
        self.topology.peers.push(peer.clone());
        self.workers.push(Arc::new(Worker::new(pool.clone(), peer, runners, egress).into()));
        Ok(())
    }

    fn handle(&self, pool: &Arc<Pool>, worker: usize) -> WorkerHandle {
        let (peer, interfaces) = (self.topology.peers[worker].clone(), self.topology.interfaces());
        WorkerHandle { pool: Arc::downgrade(pool), peer, interfaces }
    }
}

/// Refuses a program that the kernel would not attach to an interface either.
fn check_hook<'a>(pipeline: &Pipeline, mut ports: impl Iterator<Item = &'a PortInfo>) -> Result<()> {
    let program = pipeline.executable.program();
    let section = match program.attach_type.hook {
        Hook::DevMap => "devmap",
        Hook::CpuMap => "cpumap",
        _ => return Ok(()),
    };
    let why = format!(
        "program `{}` is in an `xdp/{section}` section, so it runs only from such a map; choose another for the interface",
        Plain(&program.name)
    );
    if ports.any(|port| port.origin.is_some()) { Err(Error::Invalid(why)) } else { Ok(()) }
}

impl DataPlane {
    /// A data plane with its first pipeline and no ports. Nothing runs until it is [started](Self::start).
    pub fn new(config: Config, scope: Scope, pipeline: Pipeline) -> Result<Self> {
        let pool = Arc::new(Pool::new(config.polling, config.is_persistent, config.reach, config.telemetry));
        let dataplane = Self { pool, may_grow: config.may_grow, control: Mutex::default() };
        dataplane.install(scope, pipeline)?;
        config.cpus.iter().try_for_each(|cpu| lock(&dataplane.control).add_worker(&dataplane.pool, *cpu))?;
        Ok(dataplane)
    }

    /// Has the ports of `scope` run `pipeline` from their next burst on.
    pub fn install(&self, scope: Scope, pipeline: Pipeline) -> Result<()> {
        self.stage(scope, pipeline).map(|staged| staged.install(|| {}))
    }

    /// The first half of [`Self::install`], which is all that can fail. Other changes wait while the result lives.
    pub fn stage(&self, scope: Scope, pipeline: Pipeline) -> Result<Staged<'_>> {
        self.stage_with(lock(&self.control), scope, pipeline)
    }

    fn stage_with<'a>(
        &'a self,
        control: MutexGuard<'a, Control>,
        scope: Scope,
        pipeline: Pipeline,
    ) -> Result<Staged<'a>> {
        let (all, program) =
            (control.topology.ports.iter().map(|(_, port)| port), pipeline.executable.program());
        let mut ports = all.filter(|port| scope == Scope::All || port.scope() == scope);
        check_hook(&pipeline, ports.clone())?;
        let is_same = control
            .pipelines
            .get(&scope)
            .is_some_and(|old| Arc::ptr_eq(&old.executable, &pipeline.executable));
        if !is_same && !program.attach_type.fragments && ports.any(|port| port.has_fragments) {
            return Err(Error::invalid(format!(
                "the ports carry multi-buffer frames, so `{}` must be in an `xdp.frags` section",
                program.name
            )));
        }
        let runners =
            control.topology.peers.iter().map(|peer| pipeline.runner(peer.cpu)).collect::<Result<_>>()?;
        if !is_same {
            connect_application(&self.pool, &pipeline.socket_maps)?;
        }
        Ok(Staged { pool: &self.pool, control, scope, pipeline, runners })
    }

    /// Installs each pipeline again, with a change.
    pub(crate) fn reinstall(&self, mut change: impl FnMut(&mut Pipeline)) -> Result<()> {
        let scopes: Vec<_> = lock(&self.control).pipelines.keys().copied().collect();
        for scope in scopes {
            let control = lock(&self.control);
            let Some(mut pipeline) = control.pipelines.get(&scope).cloned() else { continue };
            change(&mut pipeline);
            self.stage_with(control, scope, pipeline)?.install(|| {});
        }
        Ok(())
    }

    pub(crate) fn pipelines(&self) -> Vec<Pipeline> {
        lock(&self.control).pipelines.values().cloned().collect()
    }

    /// Gives each port to the worker that has the fewest. Any new workers must then be [started](Self::start).
    pub fn add_ports(&self, ports: PortList) -> Result<()> {
        let (control, infos) = (
            &mut *lock(&self.control),
            Vec::from_iter(ports.iter().map(|port| PortInfo::of(&**port, &self.pool.telemetry))),
        );
        control.pipelines.get(&Scope::All).map_or(Ok(()), |pipeline| check_hook(pipeline, infos.iter()))?;
        if self.may_grow {
            let queues =
                infos.iter().filter_map(|port| port.origin).map(|(_, queue)| queue as usize + 1).max();
            let mut free =
                cpus::choose(usize::MAX, &Vec::from_iter(ports.iter().filter_map(|port| port.numa_node())));
            free.retain(|cpu| control.topology.peers.iter().all(|peer| peer.cpu != *cpu));
            let missing = queues.unwrap_or(1).saturating_sub(control.workers.len());
            free.into_iter().take(missing).try_for_each(|cpu| control.add_worker(&self.pool, cpu))?;
        }
        let mut shares: Vec<_> = control.workers.iter().map(|_| PortList::new()).collect();
        for (port, info) in ports.into_iter().zip(infos) {
            let worker = (0..shares.len())
                .min_by_key(|worker| control.topology.ports_of(*worker).count())
                .unwrap_or(0);
            let cpu = control.topology.peers[worker].cpu;
            if let Some((node, own)) = port.numa_node().map(|node| (node, uxdp_maps::numa_node(cpu)))
                && node != own
            {
                log::warn!(
                    "CPU {cpu} is on NUMA node {own}, but its port is on node {node}; a CPU of that node is faster"
                );
            }
            control.topology.ports.push((worker, info));
            shares[worker].push(port);
        }
        // A worker that has ended cannot take its share, and one that is stopping would not serve it.
        let add = |worker: &mut Worker| {
            if !self.pool.is_stopping() {
                worker.add_ports(std::mem::take(&mut shares[worker.peer.index]));
            }
        };
        control.apply(&self.pool, add, || {});
        for (ports, peer) in shares.iter_mut().zip(&control.topology.peers) {
            ports.iter_mut().for_each(|port| port.finish(&self.pool.telemetry.lend(peer.cpu)));
        }
        Ok(())
    }

    /// Serves what an interface has received so far, closes its ports, and removes its pipeline unless that is the last.
    pub fn remove_interface(&self, interface: u32) {
        let (control, scope, mut leaving) =
            (&mut *lock(&self.control), Scope::Interface(interface), Vec::new());
        control.apply(&self.pool, |worker| worker.close_intake(interface), || {});
        let (began, mut is_drained) = (Instant::now(), false);
        while !is_drained && began.elapsed() < DRAIN_TIMEOUT {
            std::thread::sleep(LAST_FRAMES);
            is_drained = self.pool.paused(&control.workers, |workers| {
                workers.iter().all(|worker| worker.has_drained(interface))
            });
        }
        control.topology.ports.retain(|(_, port)| port.scope() != scope);
        let place =
            control.pipelines.keys().position(|own| *own == scope).filter(|_| control.pipelines.len() > 1);
        let _pipeline = place.and_then(|_| control.pipelines.remove(&scope));
        let take = |worker: &mut Worker| {
            let runner = place.map(|place| worker.runners.remove(place));
            leaving.push((worker.peer.cpu, worker.remove_ports(interface), runner));
        };
        control.apply(&self.pool, take, || {});
        // Closing takes long, so it is done while the workers run again.
        for (cpu, ports, _) in &mut leaving {
            let counters = self.pool.telemetry.lend(*cpu);
            ports.iter_mut().for_each(|port| port.finish(&counters));
        }
    }

    /// Opens and serves the queues that the interfaces have gained, as by `ethtool -L`.
    pub fn serve_new_queues(&self) -> Result<()> {
        let ports = lock(&self.control).topology.ports.clone();
        let new: PortList = ports
            .iter()
            .filter_map(|(_, port)| port.wiring.as_ref())
            .flat_map(|wiring| wiring.new_queues())
            .collect();
        if new.is_empty() {
            return Ok(());
        }
        self.add_ports(new)?;
        if self.may_grow { self.start(|_| Vec::new()) } else { Ok(()) }
    }

    /// Starts a thread for each worker that has none. `handlers` gives it one for each of the pipeline's `XSKMAP`s.
    pub fn start(&self, mut handlers: impl FnMut(WorkerHandle) -> Vec<Handler>) -> Result<()> {
        let control = &mut *lock(&self.control);
        for index in control.threads.len()..control.workers.len() {
            let (handle, worker) = (control.handle(&self.pool, index), control.workers[index].clone());
            if control.topology.ports_of(index).next().is_none() && !self.pool.is_persistent {
                log::warn!(
                    "CPU {} has no queue, and gets only the frames that a CPUMAP sends it",
                    handle.cpu()
                );
            }
            let (thread, handlers) =
                (std::thread::Builder::new().name(format!("uxdp-worker-{}", handle.cpu())), handlers(handle));
            let thread = thread.spawn(move || worker::work(&worker, handlers));
            control
                .threads
                .push(thread.map_err(Error::system("start a thread")).inspect_err(|_| self.pool.fail())?);
        }
        Ok(())
    }

    /// In place of [`Self::start`]: each worker as a socket, for a thread of the application to drive.
    pub fn sockets(self: &Arc<Self>) -> Result<Vec<Socket>> {
        lock(&self.pool.progress).began = Some(Instant::now());
        let control = lock(&self.control);
        let workers = control.workers.iter().enumerate();
        workers
            .map(|(index, worker)| {
                Socket::new(worker.clone(), control.handle(&self.pool, index), self.clone())
            })
            .collect()
    }

    /// In place of [`Self::start`]: serves ports on the calling thread until they end, and returns how long that took.
    pub fn serve_here(&self, ports: PortList) -> Result<Duration> {
        self.add_ports(ports)?;
        let (worker, began) = (lock(&self.control).workers[0].clone(), Instant::now());
        let outcome = worker::serve(&self.pool, &worker, Vec::new()).map(|()| began.elapsed());
        lock(&worker).end();
        lock(&self.control).topology.ports.clear();
        Ok(outcome?)
    }

    /// Runs `task` while every worker is between two bursts. It must be quick, for frames queue up meanwhile.
    pub fn paused<T>(&self, task: impl FnOnce() -> T) -> T {
        self.pool.paused(&lock(&self.control).workers, |_| task())
    }

    /// Whether any of its ports is on an interface, unlike a capture.
    pub fn has_interfaces(&self) -> bool {
        lock(&self.control).topology.senders().next().is_some()
    }

    /// Where the workers count.
    pub fn telemetry(&self) -> &Telemetry {
        &self.pool.telemetry
    }

    /// For how long the workers have run.
    pub fn elapsed(&self) -> Duration {
        let progress = lock(&self.pool.progress);
        let until = progress.ended.filter(|_| progress.running == 0).unwrap_or_else(Instant::now);
        progress.began.map_or(Duration::ZERO, |began| until - began)
    }

    /// The counts so far, over all workers.
    pub fn stats(&self) -> Stats {
        self.telemetry().stats(self.elapsed())
    }

    /// Waits until every worker has ended, and tells if that came before `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.pool.wait(timeout, || false)
    }

    /// Like [`Self::wait`], but an order to stop is enough.
    pub fn wait_for_stop(&self, timeout: Duration) -> bool {
        self.pool.wait(timeout, || self.pool.is_stopping())
    }

    /// Whether the workers have been told to stop, or have failed.
    pub fn is_stopping(&self) -> bool {
        self.pool.is_stopping()
    }

    /// Says what becomes of the interfaces after the next stop.
    pub fn leave(&self, how: OnExit) {
        self.pool.paused(&lock(&self.control).workers, |workers| {
            workers.iter_mut().for_each(|worker| worker.leave(how))
        });
    }

    /// Stops the workers as after an error of theirs, which [`Self::join`] then returns.
    pub fn fail(&self, error: Error) {
        lock(&self.pool.progress).error.get_or_insert(error);
        self.pool.fail();
    }

    /// Tells the workers to serve what has arrived, and to end. It does not wait.
    pub fn stop(&self) {
        self.pool.stop();
    }

    /// Stops the workers, waits for their threads, and returns the first error that any has met.
    pub fn join(&self) -> Result<()> {
        self.stop();
        let threads = std::mem::take(&mut lock(&self.control).threads);
        // A thread has reported its own panic.
        threads.into_iter().for_each(|thread| _ = thread.join());
        lock(&self.pool.progress).error.take().map_or(Ok(()), Err)
    }
}

impl Staged<'_> {
    /// Has the workers run the pipeline. `at_rest` runs after the old one's last burst, and before the new one's first.
    pub fn install(self, at_rest: impl FnOnce()) {
        let Self { pool, mut control, scope, pipeline, runners } = self;
        *lock(&pool.socket_maps) = pipeline.socket_maps.iter().map(|(_, map)| map.clone()).collect();
        let old = control.pipelines.insert(scope, pipeline);
        let (place, mut runners, mut retired) =
            (control.pipelines.range(..scope).count(), runners.into_iter(), Vec::new());
        let swap = |worker: &mut Worker| {
            let replaced = place..place + usize::from(old.is_some());
            retired.extend(worker.runners.splice(replaced, runners.next()));
        };
        control.apply(pool, swap, at_rest);
        let (began, peers) = (Instant::now(), &control.topology.peers);
        while old.is_some() && peers.iter().any(|peer| !peer.ring.is_empty()) && began.elapsed() < HANDOVER {
            std::thread::sleep(HANDOVER / 20);
        }
    }
}

impl Drop for DataPlane {
    fn drop(&mut self) {
        if let Err(error) = self.join() {
            log::error!("{error}");
        }
    }
}
