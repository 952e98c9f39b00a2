//! One worker's state and loop.
//!
//! The worker's thread holds the lock on its state, and lets go only between bursts, when the pool
//! has orders. So whoever else gets the lock can change ports and programs freely.

mod idle;
mod kernel_copy;
mod timekeeper;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use timekeeper::Timekeeper;
use uxdp_core::{Action, Burst, Error, PortError};
use uxdp_io::{EgressSocket, HintReader, OnExit, Port, PortList};
use uxdp_maps::lock;
use uxdp_vm::Runner;

use crate::capture::Point;
use crate::phase::{Marker, Phase, touch_stack};
use crate::pool::{Peer, Pool};
use crate::router::{Application, OtherPorts, Router, Routing};
use crate::telemetry::Traffic;
use crate::topology::{Ingress, Topology};
use crate::{KernelCopy, Pipeline, Scope};

/// The most batches in a round, so that a worker with ports of its own keeps up with both.
const BATCHES: usize = 8;

/// Takes the packets that a program redirects to one `XSKMAP`.
pub type Handler = Box<dyn FnMut(&mut Burst) + Send>;

/// What the worker needs to know of a port in each round.
#[derive(Clone, Default)]
struct RxQueue {
    origin: Option<(u32, u32)>,
    ingress: Option<Ingress>,
    /// Which of the worker's runners has its program.
    runner: usize,
    /// How many more frames to take from it. It is zero once the port has ended.
    budget: usize,
    /// Whether it had no frame when it was last asked.
    was_empty: bool,
    traffic: Option<Arc<Traffic>>,
    read_hints: Option<HintReader>,
    /// Its program in the kernel, and the number of its state in the switch.
    kernel_copy: Option<(KernelCopy, u32)>,
}

pub(crate) struct Worker {
    pub pool: Arc<Pool>,
    pub peer: Arc<Peer>,
    /// One for each installed pipeline, in the order of their scopes. There is always one.
    pub runners: Vec<Runner>,
    /// Whether it ends without waiting for the others, because its thread may be theirs too.
    pub is_alone: bool,
    /// Set when it gets a port, for a socket that must watch that too.
    pub has_new_ports: bool,
    pub time: Timekeeper,
    ports: PortList,
    /// One for each port.
    queues: Vec<RxQueue>,
    router: Router,
    /// Whether it counts among the pool's running workers, and among its unfinished ones.
    is_running: bool,
    is_receiving: bool,
}

/// The body of a worker's thread. An error or a panic stops the whole pool.
pub(crate) fn work(worker: &Mutex<Worker>, handlers: Vec<Handler>) {
    let (pool, cpu) = {
        let state = lock(worker);
        (state.pool.clone(), state.peer.cpu)
    };
    let work = AssertUnwindSafe(|| {
        crate::cpus::pin(cpu)?;
        Ok(serve(&pool, worker, handlers)?)
    });
    if let Err(error) = catch_unwind(work).unwrap_or_else(|_| Err(Error::invalid("a worker panicked"))) {
        lock(&pool.progress).error.get_or_insert(error);
        pool.fail();
    }
    lock(worker).end();
}

/// Runs until every worker's ports have ended, or the pool is stopped and has drained.
pub(crate) fn serve(
    pool: &Pool,
    worker: &Mutex<Worker>,
    mut handlers: Vec<Handler>,
) -> Result<(), PortError> {
    let application = &mut |handler: usize, burst: &mut Burst| handlers[handler](burst);
    lock(&pool.progress).began.get_or_insert_with(Instant::now);
    lock(worker).time.start();
    touch_stack();
    let marker = Marker::default();
    loop {
        let mut state = pool.enter(worker);
        while !pool.has_orders() {
            if state.timed_round(application)? {
                marker.set(Phase::Loop);
            } else if state.is_done() {
                break;
            } else {
                marker.set(Phase::Idle);
                state.idle()?;
            }
        }
        if pool.is_stopping() || state.is_done() {
            return state.wind_up(application);
        }
    }
}

impl Worker {
    pub fn new(pool: Arc<Pool>, peer: Arc<Peer>, runners: Vec<Runner>, egress: Option<EgressSocket>) -> Self {
        Self {
            time: Timekeeper::new(peer.counters.clone()),
            router: Router::new(pool.clone(), peer.clone(), &Topology::default(), egress),
            pool,
            peer,
            runners,
            is_alone: false,
            has_new_ports: false,
            ports: Vec::new(),
            queues: Vec::new(),
            is_running: false,
            is_receiving: false,
        }
    }

    /// Takes on more ports, which may be none, and counts as running from now on. [`Self::rewire`] must follow.
    pub fn add_ports(&mut self, ports: PortList) {
        self.has_new_ports |= !ports.is_empty();
        self.ports.extend(ports);
        self.queues.resize(self.ports.len(), RxQueue { budget: usize::MAX, ..RxQueue::default() });
        if !std::mem::replace(&mut self.is_running, true) {
            lock(&self.pool.progress).running += 1;
        }
        if !std::mem::replace(&mut self.is_receiving, true) {
            self.pool.begin_work();
        }
    }

    fn positions_of(&self, interface: u32) -> Vec<usize> {
        let is_its =
            |index: &usize| self.queues[*index].ingress.is_some_and(|port| port.attached == interface);
        (0..self.queues.len()).rev().filter(is_its).collect()
    }

    /// Has an interface's ports turn new frames away.
    pub fn close_intake(&mut self, interface: u32) {
        self.positions_of(interface).into_iter().for_each(|index| _ = self.ports[index].close_intake());
    }

    /// Whether it has found an interface's ports empty since they last changed.
    pub fn has_drained(&self, interface: u32) -> bool {
        let mut queues = self.positions_of(interface).into_iter().map(|index| &self.queues[index]);
        queues.all(|queue| queue.was_empty || queue.budget == 0)
    }

    /// Tells the ports what the stop that follows is to leave.
    pub fn leave(&mut self, how: OnExit) {
        self.ports.iter_mut().for_each(|port| port.leave(how));
    }

    /// Gives up an interface's ports. [`Self::rewire`] must follow.
    pub fn remove_ports(&mut self, interface: u32) -> PortList {
        let positions = self.positions_of(interface);
        let take = |index| {
            self.queues.remove(index);
            self.ports.remove(index)
        };
        positions.into_iter().map(take).collect()
    }

    /// Catches up with a change of ports, workers or pipelines.
    pub fn rewire(&mut self, topology: &Topology, pipelines: &BTreeMap<Scope, Pipeline>) {
        for (queue, port) in self.queues.iter_mut().zip(topology.ports_of(self.peer.index)) {
            let kernel_copy = pipelines.get(&port.scope()).and_then(|pipeline| pipeline.kernel_copy.as_ref());
            *queue = RxQueue {
                origin: port.origin,
                ingress: port.ingress(),
                runner: pipelines.keys().position(|scope| *scope == port.scope()).unwrap_or(0),
                budget: queue.budget,
                was_empty: false,
                traffic: port.traffic.clone(),
                read_hints: port.wiring.as_ref().and_then(|wiring| wiring.read_hints),
                kernel_copy: kernel_copy.and_then(|copy| Some((copy.clone(), copy.state_of(port.origin?)?))),
            };
        }
        self.router = Router::new(self.pool.clone(), self.peer.clone(), topology, self.router.socket.take());
    }

    /// Drains the ports if the pool is stopping, then records this worker's time and does its housekeeping.
    pub fn wind_up(&mut self, application: &mut Application<'_>) -> Result<(), PortError> {
        if self.pool.is_stopping() {
            self.drain(application)?;
        }
        self.time.catch_up();
        self.keep_house()
    }

    /// Closes the ports, and stops counting as running.
    pub fn end(&mut self) {
        self.tell_of_failure();
        self.ports.iter_mut().for_each(|port| port.finish(&self.peer.counters));
        self.queues.clear();
        self.stop_receiving();
        if std::mem::take(&mut self.is_running) {
            self.pool.end_worker();
        }
        self.ports.clear();
    }

    /// A round, with the clock read now and then.
    #[inline]
    pub fn timed_round(&mut self, application: &mut Application<'_>) -> Result<bool, PortError> {
        let is_busy = self.round(application)?;
        if self.time.is_behind() {
            self.keep_time()?;
        }
        Ok(is_busy)
    }

    /// Gives each port and the ring a turn, and tells if there was any frame.
    #[inline]
    fn round(&mut self, application: &mut Application<'_>) -> Result<bool, PortError> {
        let mut is_busy = false;
        for index in 0..self.queues.len() {
            if self.queues[index].budget > 0 {
                match self.serve_port(index, application) {
                    Ok(had_frames) => is_busy |= had_frames,
                    Err(error) => self.pool.tolerate(error)?,
                }
            }
        }
        if !self.peer.ring.is_empty() {
            self.serve_ring().or_else(|error| self.pool.tolerate(error))?;
            is_busy = true;
        }
        Ok(is_busy)
    }

    /// The way of one burst: receive, run, route, and give back to the port. Tells if there was one.
    #[inline]
    fn serve_port(&mut self, index: usize, application: &mut Application<'_>) -> Result<bool, PortError> {
        let (counters, capture, marker) =
            (&*self.peer.counters, &self.pool.telemetry.capture, Marker::default());
        let (queue, router, (before, rest)) =
            (&mut self.queues[index], &mut self.router, self.ports.split_at_mut(index));
        let Some((port, after)) = rest.split_first_mut() else { return Ok(false) };

        marker.set(if self.time.is_polling() { Phase::Idle } else { Phase::Receive });
        let Some(burst) = port.receive(counters)? else {
            queue.budget = 0;
            return Ok(false);
        };
        queue.was_empty = burst.is_empty();
        if queue.was_empty {
            return Ok(false);
        }
        queue.budget = queue.budget.saturating_sub(burst.len());
        let ((ifindex, rx_queue), ingress) = (queue.origin.unwrap_or((1, 0)), queue.ingress);
        let is_routed = ingress.is_some() || router.has_application();
        if is_routed {
            // A custom port may reuse frames whose redirect target is a map that has since been freed.
            burst.forget_redirects();
        }
        if let Some(traffic) = &queue.traffic {
            traffic.add_burst(burst);
        }
        let turn = queue.kernel_copy.as_ref().map(|(copy, state)| (copy, copy.switch.begin_turn(*state)));
        let arrivals = capture.is_on().then(|| {
            marker.set(Phase::Dump);
            capture.before(router.capture_point(Point::Before, ifindex), burst)
        });

        marker.set(Phase::Program);
        let runner = &mut self.runners[queue.runner];
        (runner.env().ingress_ifindex, runner.env().rx_queue) = (ifindex, rx_queue);
        // SAFETY: the reader is that of the port which has just lent the burst.
        unsafe { runner.env().hints.fill(burst, queue.read_hints) };
        let mut pinned = runner.pin();
        let mut tally = if let Some((copy, turn)) = turn {
            copy.run(turn, &mut pinned, burst, self.peer.cpu, counters)
        } else {
            let tally = pinned.run(burst);
            counters.add_verdicts(tally);
            counters.add_hot(pinned.hot_packets());
            tally
        };
        if let Some(arrivals) = arrivals {
            marker.set(Phase::Dump);
            arrivals.after(burst);
        }

        let has = |action| tally.count(action) > 0;
        if has(Action::Redirect) && is_routed
            || has(Action::Tx) && ingress.is_some_and(Ingress::needs_router_for_tx)
        {
            marker.set(Phase::Redirect);
            let ports = &mut OtherPorts(before, after);
            let mut routing = Routing { router, runner: pinned, ports, ingress };
            let for_application = routing.set_aside(burst);
            routing.route(burst, !for_application)?;
            if for_application != 0 {
                let _named_maps = router.lend(burst, ifindex, application);
                Routing { router, runner: runner.pin(), ports, ingress }.route(burst, for_application)?;
            }
            tally = kernel_copy::tally_of(burst);
        } else {
            drop(pinned);
        }

        marker.set(Phase::Send);
        port.complete(tally, counters)?;
        marker.set(Phase::Loop);
        self.time.end_burst();
        Ok(true)
    }

    /// Lends the router, for frames that come from no port.
    pub fn with_router<T>(&mut self, task: impl FnOnce(Routing<'_, '_>) -> T) -> T {
        let ports = &mut OtherPorts(&mut self.ports, &mut []);
        task(Routing { router: &mut self.router, runner: self.runners[0].pin(), ports, ingress: None })
    }

    #[inline(never)]
    fn serve_ring(&mut self) -> Result<(), PortError> {
        for _ in 0..BATCHES {
            let Some(batch) = self.peer.ring.pop() else { break };
            let delivered =
                self.with_router(|routing| Marker::during(Phase::Redirect, || routing.deliver(&batch)));
            self.peer.ring.recycle(batch);
            self.pool.finish_work();
            delivered?;
        }
        self.time.end_burst();
        Ok(())
    }

    fn tell_of_failure(&mut self) {
        if self.pool.has_failed() {
            self.ports.iter_mut().for_each(|port| port.fail());
        }
    }

    fn stop_receiving(&mut self) {
        if std::mem::take(&mut self.is_receiving) {
            self.pool.finish_work();
        }
    }

    /// Whether no frame can come any more, from a port or from another worker.
    pub fn is_done(&mut self) -> bool {
        if self.queues.iter().all(|queue| queue.budget == 0) {
            self.stop_receiving();
        }
        !self.is_receiving && self.pool.is_finished()
    }

    fn keep_time(&mut self) -> Result<(), PortError> {
        if self.time.catch_up() { self.keep_house() } else { Ok(()) }
    }

    fn keep_house(&mut self) -> Result<(), PortError> {
        for fault in self.runners.iter_mut().filter_map(Runner::take_fault) {
            log::warn!("aborted a packet: {fault}");
        }
        for (copy, state) in self.queues.iter().filter_map(|queue| queue.kernel_copy.as_ref()) {
            copy.switch.note_progress(*state);
        }
        let tend = |port: &mut Box<dyn Port>| {
            port.tend(&self.peer.counters).or_else(|error| self.pool.tolerate(error))
        };
        self.ports.iter_mut().try_for_each(tend)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.end();
    }
}
