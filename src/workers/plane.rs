//! Workers whose interfaces come and go, each with a program of its own.
//!
//! A change ends the team and starts another on the same open ports, whose rings hold the frames
//! that arrive in between.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use uxdp_io::PortList;
use uxdp_vm::Services;

use super::attachment::share;
use super::router::Lender;
use super::team::Seat;
use super::{Team, Worker, cpus};
use crate::loaded::lock;
use crate::wiretap::Wiretap;
use crate::{Counters, Error, Polling, Port, Program, Result, Runner, Stats};

/// How long the frames of a leaving interface get to be served.
const LAST_FRAMES: Duration = Duration::from_millis(5);

/// The counters of all the workers that there have been, by CPU, and their wiretap.
#[derive(Default)]
pub struct Ledger(Mutex<Vec<(u32, Arc<Counters>)>>, pub(crate) Arc<Wiretap>);

impl Ledger {
    /// Counters that nobody else adds to while the caller has them.
    pub fn lend(&self, cpu: u32) -> Arc<Counters> {
        let mut all = lock(&self.0);
        let free = all.iter().position(|(own, counters)| *own == cpu && Arc::strong_count(counters) == 1);
        let place = free.unwrap_or_else(|| {
            all.push((cpu, Arc::default()));
            all.len() - 1
        });
        all[place].1.clone()
    }

    /// The sum, and each CPU's part.
    pub fn stats(&self, elapsed: Duration) -> (Stats, Vec<(u32, Stats)>) {
        let mut all = lock(&self.0);
        all.sort_by_key(|(cpu, _)| *cpu);
        let sum = |some: &[(u32, Arc<Counters>)]| Stats::sum(some.iter().map(|(_, own)| &**own), elapsed);
        (sum(&all), all.chunk_by(|one, next| one.0 == next.0).map(|same| (same[0].0, sum(same))).collect())
    }
}

/// The interfaces of one network namespace. Programs can redirect between all of them.
pub struct Plane {
    services: Arc<Services>,
    ledger: Arc<Ledger>,
    /// If none, one for each queue.
    cpus: Vec<u32>,
    polling: Polling,
    programs: BTreeMap<u32, Program>,
    crew: Option<(Arc<Team>, Vec<JoinHandle<PortList>>)>,
}

/// The interface that a port's program is attached to.
fn ifindex(port: &dyn Port) -> u32 {
    Lender::of(port).map_or(0, Lender::attached)
}

impl Plane {
    #[allow(missing_docs)]
    pub fn new(services: Arc<Services>, ledger: Arc<Ledger>, cpus: Vec<u32>, polling: Polling) -> Self {
        Self { services, ledger, cpus, polling, programs: BTreeMap::new(), crew: None }
    }

    /// Starts on an interface. If its ports have fragments, its programs must take them.
    pub fn add(&mut self, interface: u32, program: Program, new: PortList) -> Result<()> {
        assert!(program.takes_fragments() || !new.iter().any(|port| port.has_fragments()));
        let mut ports = self.disband();
        ports.extend(new);
        self.programs.insert(interface, program);
        self.assemble(ports)
    }

    /// Gives an interface another program from the next burst on.
    ///
    /// # Safety
    /// If the interface's ports have fragments, the program must take them.
    pub unsafe fn replace(&mut self, interface: u32, program: Program) -> Result<()> {
        if let Some((team, _)) = &self.crew
            && let Some(place) = self.programs.keys().position(|known| *known == interface)
        {
            let runners = team.seats.iter().map(|seat| self.runner(&program, seat.cpu));
            let mut runners = runners.collect::<Result<Vec<_>>>()?;
            team.paused(|seated| {
                seated
                    .iter_mut()
                    .zip(&mut runners)
                    .for_each(|(own, new)| std::mem::swap(&mut own[place], new))
            });
            self.programs.insert(interface, program);
        }
        Ok(())
    }

    /// Serves what an interface has received so far, and closes its ports.
    pub fn remove(&mut self, interface: u32) -> Result<()> {
        let mut ports = self.disband();
        ports
            .iter_mut()
            .filter(|port| ifindex(&***port) == interface)
            .for_each(|port| _ = port.close_intake());
        self.assemble(ports)?;
        std::thread::sleep(LAST_FRAMES);
        // Closing takes long, so it waits until the others run again.
        let (mut leaving, staying): (PortList, _) =
            self.disband().into_iter().partition(|port| ifindex(&**port) == interface);
        self.programs.remove(&interface);
        let (assembled, counters) = (
            self.assemble(staying),
            self.ledger.lend(self.cpus.first().copied().unwrap_or_else(cpus::default_cpu)),
        );
        leaving.iter_mut().for_each(|port| port.finish(&counters));
        assembled
    }

    /// Starts the workers again if a port's error has ended them.
    pub fn revive(&mut self) -> Result<()> {
        if self.crew.as_ref().is_some_and(|(team, _)| team.is_stopping()) {
            let ports = self.disband();
            self.assemble(ports)?;
        }
        Ok(())
    }

    /// Runs `task` while every worker is between two bursts.
    pub fn paused<T>(&self, task: impl FnOnce() -> T) -> T {
        match &self.crew {
            Some((team, _)) => team.paused(|_| task()),
            None => task(),
        }
    }

    /// Visits each runner between two bursts.
    pub fn each_runner(&self, visit: &mut dyn FnMut(&mut Runner)) {
        self.crew.iter().for_each(|(team, _)| crate::inspect::Host::each_runner(&**team, visit));
    }

    fn runner(&self, program: &Program, cpu: u32) -> Result<Runner> {
        Runner::new(program.clone(), Some(cpu), self.services.clone())
    }

    fn disband(&mut self) -> PortList {
        let Some((team, threads)) = self.crew.take() else { return PortList::new() };
        team.stop();
        let ports = threads.into_iter().flat_map(JoinHandle::join).flatten().collect();
        let _only_logged = team.conclude().inspect_err(|error| log::info!("{error}"));
        ports
    }

    fn assemble(&mut self, mut ports: PortList) -> Result<()> {
        let Some(first) = self.programs.values().next().cloned() else { return Ok(()) };
        ports.sort_by_key(|port| port.origin());
        let queues = ports.iter().filter_map(|port| port.origin()).map(|origin| origin.1 as usize + 1).max();
        let cpus = match &self.cpus[..] {
            [] => cpus::choose(
                queues.unwrap_or(1),
                &Vec::from_iter(ports.iter().filter_map(|port| port.numa_node())),
            ),
            given => given.to_vec(),
        };
        let seat = |cpu: &u32| {
            let runners = self.programs.values().map(|program| self.runner(program, *cpu));
            Seat::new(runners.collect::<Result<_>>()?, self.ledger.lend(*cpu))
        };
        let (seats, shares) = (cpus.iter().map(seat).collect::<Result<_>>()?, share(ports, cpus.len()));
        let mut team = Team::seated(first, seats, &shares, self.polling);
        team.wiretap = self.ledger.1.clone();
        team.plane = Some(self.programs.keys().copied().collect());
        let (team, threads) = self.crew.insert((Arc::new(team), Vec::new()));
        let crew: Vec<_> =
            (0..).zip(shares).map(|(index, ports)| Worker::new(team.clone(), index, ports)).collect();
        for (mut worker, cpu) in crew.into_iter().zip(cpus) {
            let thread = std::thread::Builder::new().name(format!("uxdp-worker-{cpu}")).spawn(move || {
                worker.work(cpu);
                worker.into_ports()
            });
            threads.push(thread.map_err(Error::system("start a thread"))?);
        }
        Ok(())
    }
}

impl Drop for Plane {
    fn drop(&mut self) {
        self.disband();
    }
}
