//! One worker's loop.

mod resting;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use super::application::{Application, Handler};
use super::router::{Lender, Others, Router, Routing};
use super::team::Team;
use super::timekeeper::Timekeeper;
use crate::inspect::{Marker, Phase};
use crate::loaded::lock;
use crate::wiretap::{Point, Spot};
use crate::{Action, Burst, Error, Port, PortError, Runner};

/// Parcels in a round, so that a worker with queues of its own keeps up with both.
const PARCELS: usize = 8;

/// What the worker needs to know of a port in each round.
struct Intake {
    origin: Option<(u32, u32)>,
    lender: Option<Lender>,
    /// Which of the worker's runners has its program.
    runner: usize,
    /// How many more frames to take from it.
    budget: usize,
}

pub(crate) struct Worker {
    pub(super) team: Arc<Team>,
    pub(super) index: usize,
    /// One for each of the team's `XSKMAP`s, unless a socket drives this worker.
    pub(super) handlers: Vec<Handler>,
    /// Whether it ends without waiting for the others, because its thread may be theirs too.
    pub(super) is_alone: bool,
    ports: Vec<Box<dyn Port>>,
    intakes: Vec<Intake>,
    router: Router,
    /// Whether it counts among the team's unfinished.
    is_receiving: bool,
    pub(super) time: Timekeeper,
}

impl Worker {
    pub fn new(team: Arc<Team>, index: usize, ports: Vec<Box<dyn Port>>) -> Self {
        team.unfinished.fetch_add(1, SeqCst);
        lock(&team.progress).running += 1;
        let intake = |port: &dyn Port| Intake {
            origin: port.origin(),
            lender: Lender::of(port),
            runner: Lender::of(port)
                .and_then(|lender| team.plane.as_ref()?.binary_search(&lender.attached()).ok())
                .unwrap_or(0),
            budget: usize::MAX,
        };
        Self {
            time: Timekeeper::new(team.seats[index].counters.clone()),
            router: Router::new(&team, index, &ports),
            intakes: ports.iter().map(|port| intake(&**port)).collect(),
            team,
            index,
            ports,
            handlers: Vec::new(),
            is_alone: false,
            is_receiving: true,
        }
    }

    /// The body of a worker's thread. An error stops the whole team.
    pub fn work(&mut self, cpu: u32) {
        let work = AssertUnwindSafe(|| {
            super::pin(cpu)?;
            lock(&self.team.progress).began.get_or_insert_with(Instant::now);
            Ok(self.serve()?)
        });
        if let Err(error) = catch_unwind(work).unwrap_or_else(|_| Err(Error::invalid("a worker panicked"))) {
            lock(&self.team.progress).error.get_or_insert(error);
            self.team.fail();
        }
    }

    pub(super) fn into_ports(mut self) -> Vec<Box<dyn Port>> {
        std::mem::take(&mut self.ports)
    }

    /// Runs until every worker's ports have ended, or the team is stopped and has drained.
    pub fn serve(&mut self) -> Result<(), PortError> {
        let (team, mut handlers) = (self.team.clone(), std::mem::take(&mut self.handlers));
        let application = &mut |place: usize, burst: &mut Burst| handlers[place](burst);
        self.time.start();
        let marker = Marker::default();
        while !team.is_stopping() && !self.is_done() {
            let mut runners = team.runners(self.index);
            while !team.has_orders() {
                if self.timed_round(&mut runners, application)? {
                    marker.set(Phase::Loop);
                    continue;
                }
                marker.set(Phase::Idle);
                if self.is_done() {
                    break;
                }
                self.idle(&mut runners)?;
            }
        }
        self.wind_up(&mut team.runners(self.index), application)
    }

    /// The last of its work.
    pub(super) fn wind_up(
        &mut self,
        runners: &mut [Runner],
        application: &mut Application<'_>,
    ) -> Result<(), PortError> {
        if self.team.is_stopping() {
            self.drain(runners, application)?;
        }
        self.keep_time(runners)?;
        self.tend(runners)
    }

    /// A round, with the clock read now and then.
    #[inline]
    pub(super) fn timed_round(
        &mut self,
        runners: &mut [Runner],
        application: &mut Application<'_>,
    ) -> Result<bool, PortError> {
        let busy = self.round(runners, application)?;
        if self.time.is_behind() {
            self.keep_time(runners)?;
        }
        Ok(busy)
    }

    /// Gives each port and the mailbox a turn, and tells if there was any frame.
    #[inline]
    fn round(
        &mut self,
        runners: &mut [Runner],
        application: &mut Application<'_>,
    ) -> Result<bool, PortError> {
        let Self { team, index: worker, ports, intakes, router, time, .. } = self;
        let (seat, marker, mut busy) = (&team.seats[*worker], Marker::default(), false);
        for (index, intake) in intakes.iter_mut().enumerate().filter(|(_, intake)| intake.budget > 0) {
            let (before, rest) = ports.split_at_mut(index);
            let Some((port, after)) = rest.split_first_mut() else { break };
            marker.set(if time.is_polling() { Phase::Idle } else { Phase::Receive });
            let Some(burst) = port.receive(&seat.counters)? else {
                intake.budget = 0;
                continue;
            };
            if burst.is_empty() {
                continue;
            }
            (busy, intake.budget) = (true, intake.budget.saturating_sub(burst.len()));
            let (ifindex, queue) = intake.origin.unwrap_or((1, 0));
            let runner = &mut runners[intake.runner];
            runner.set_origin(ifindex, queue);
            let is_routed = intake.origin.is_some() || team.has_application();
            if is_routed {
                // A port of the user's may lend frames that still name another run's map.
                burst.forget_redirects();
            }
            let spot = Spot { point: Point::Before, worker: *worker, cpu: seat.cpu, ifindex };
            let arrivals = team.wiretap.is_on().then(|| {
                marker.set(Phase::Dump);
                team.wiretap.before(spot, burst)
            });
            marker.set(Phase::Program);
            let tally = runner.run_burst_then(burst, |machine, burst, tally| {
                seat.counters.add_verdicts(tally);
                if let Some(arrivals) = arrivals {
                    marker.set(Phase::Dump);
                    arrivals.after(burst);
                }
                let (lender, has) = (intake.lender, |action| tally.count(action) > 0);
                let routes_tx = lender.is_some_and(Lender::needs_router_for_tx);
                if !(has(Action::Redirect) && is_routed || routes_tx && has(Action::Tx)) {
                    return Ok(tally);
                }
                marker.set(Phase::Redirect);
                let ports = Others(before, after);
                Routing { router, team, worker: *worker, machine, ports, lender }.route(burst, application)
            })?;
            marker.set(Phase::Send);
            port.complete(tally, &seat.counters)?;
            marker.set(Phase::Loop);
            time.end_burst();
        }
        Ok(if seat.mailbox.is_empty() { busy } else { self.open_mail(runners).map(|()| true)? })
    }

    /// Lends the router, for frames that come from no port.
    pub(super) fn with_router<T>(
        &mut self,
        runners: &mut [Runner],
        task: impl FnOnce(Routing<'_, '_>) -> T,
    ) -> T {
        let Self { team, index: worker, ports, router, .. } = self;
        runners[0].with_machine(|machine| {
            let ports = Others(ports, &mut []);
            task(Routing { router, team, worker: *worker, machine, ports, lender: None })
        })
    }

    #[inline(never)]
    fn open_mail(&mut self, runners: &mut [Runner]) -> Result<(), PortError> {
        for _ in 0..PARCELS {
            let Some(parcel) = self.team.seats[self.index].mailbox.take() else { break };
            let delivered = self
                .with_router(runners, |routing| Marker::during(Phase::Redirect, || routing.deliver(&parcel)));
            self.team.seats[self.index].mailbox.recycle(parcel);
            finish_one(&self.team);
            delivered?;
        }
        self.time.end_burst();
        Ok(())
    }

    fn tell_of_failure(&mut self) {
        self.ports.iter_mut().filter(|_| self.team.has_failed()).for_each(|port| port.fail());
    }

    fn stop_receiving(&mut self) {
        if std::mem::take(&mut self.is_receiving) {
            finish_one(&self.team);
        }
    }

    /// Whether no frame can come any more, from a port or from another worker.
    pub(super) fn is_done(&mut self) -> bool {
        if self.intakes.iter().all(|intake| intake.budget == 0) {
            self.stop_receiving();
        }
        !self.is_receiving && self.team.unfinished.load(SeqCst) == 0
    }

    fn keep_time(&mut self, runners: &mut [Runner]) -> Result<(), PortError> {
        if self.time.catch_up() { self.tend(runners) } else { Ok(()) }
    }

    fn tend(&mut self, runners: &mut [Runner]) -> Result<(), PortError> {
        runners[0].take_fault().inspect(|fault| log::warn!("aborted a packet: {fault}"));
        self.ports.iter_mut().try_for_each(|port| port.tend(&self.team.seats[self.index].counters))
    }
}

fn finish_one(team: &Team) {
    if team.unfinished.fetch_sub(1, SeqCst) == 1 {
        team.wake_all();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.tell_of_failure();
        self.ports.iter_mut().for_each(|port| port.finish(&self.team.seats[self.index].counters));
        self.stop_receiving();
        let mut progress = lock(&self.team.progress);
        (progress.running, progress.ended) = (progress.running - 1, Some(Instant::now()));
        if progress.running == 0 {
            self.team.close_slots();
        }
        self.team.changed.notify_all();
    }
}
