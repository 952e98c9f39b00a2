//! From a program and its devices to running workers.

use std::sync::Arc;
use std::time::Duration;

use uxdp_io::PortList;

use super::{Team, Worker, Workers, cpus};
use crate::{Device, DropReason, Error, Needs, Polling, Port, Program, Result};

/// A program and its devices, before the workers start.
#[must_use = "nothing runs until `start` is called"]
pub struct Attachment {
    program: Program,
    devices: Vec<Box<dyn Device>>,
    cpus: Vec<u32>,
    polling: Polling,
}

impl Attachment {
    pub(crate) fn new(program: Program) -> Self {
        Self { program, devices: Vec::new(), cpus: Vec::new(), polling: Polling::default() }
    }

    /// Adds another device. Programs can redirect frames between all of them.
    pub fn and(mut self, device: impl Device + 'static) -> Self {
        self.devices.push(Box::new(device));
        self
    }

    /// Runs one worker on each of these CPUs. The default is a worker for each queue of an
    /// interface, as far as the process has CPUs, and otherwise one.
    pub fn cpus(self, cpus: impl IntoIterator<Item = u32>) -> Self {
        Self { cpus: cpus.into_iter().collect(), ..self }
    }

    /// Says how the workers wait for frames.
    pub fn polling(self, polling: Polling) -> Self {
        Self { polling, ..self }
    }

    fn checked_cpus(&self) -> Result<Vec<u32>> {
        if self.cpus.is_empty() {
            let queues = self.devices.iter().map(|device| device.queues()).max().unwrap_or(1);
            let nodes: Vec<_> = self.devices.iter().flat_map(|device| device.numa_nodes()).collect();
            return Ok(cpus::choose(queues, &nodes));
        }
        cpus::check(&self.cpus)?;
        Ok(self.cpus.clone())
    }

    /// Opens the devices, shares all their ports out among the workers, and starts those.
    pub fn start(self) -> Result<Workers> {
        let cpus = self.checked_cpus()?;
        let runners = cpus.iter().map(|cpu| self.program.runner_on(*cpu)).collect::<Result<Vec<_>>>()?;
        let needs = Needs::new(cpus.len(), self.program.takes_fragments(), self.polling);
        let ports =
            self.devices.into_iter().map(|device| device.open(needs)).collect::<Result<Vec<_>, _>>()?;
        let shares = share(ports.into_iter().flatten(), cpus.len());
        for (cpu, ports) in cpus.iter().zip(&shares) {
            let own = uxdp_maps::numa_node(*cpu);
            if let Some(node) = ports.iter().filter_map(|port| port.numa_node()).find(|node| *node != own) {
                log::warn!(
                    "CPU {cpu} is on NUMA node {own}, but its port is on node {node}; a CPU of that node is faster"
                );
            } else if ports.is_empty() {
                log::warn!("CPU {cpu} has no queue, and gets only the frames that a CPUMAP sends it");
            }
        }

        let team = Arc::new(Team::new(self.program, runners, &shares, self.polling)?);
        let crew: Vec<_> =
            (0..).zip(shares).map(|(index, ports)| Worker::new(team.clone(), index, ports)).collect();
        let mut workers = Workers { team: team.clone(), threads: Vec::new() };
        for (mut worker, cpu) in crew.into_iter().zip(cpus) {
            workers.spawn(format!("uxdp-worker-{cpu}"), move || worker.work(cpu))?;
        }
        workers.spawn("uxdp-tidy".into(), move || {
            let (mut pause, mut unseen) = (Duration::from_millis(20), DropReason::ALL.to_vec());
            while !team.wait(pause) {
                team.program().loaded.tidy();
                let stats = team.stats();
                for reason in
                    unseen.extract_if(.., |reason| !team.interfaces.is_empty() && stats.drops(*reason) > 0)
                {
                    log::warn!(
                        "frames are being lost as `{}`; the counters have their number",
                        reason.name()
                    );
                }
                pause = (2 * pause).min(Duration::from_secs(2));
            }
        })?;
        Ok(workers)
    }
}

/// Deals ports out to this many workers.
pub(super) fn share(ports: impl IntoIterator<Item = Box<dyn Port>>, workers: usize) -> Vec<PortList> {
    let mut shares: Vec<_> = (0..workers).map(|_| PortList::new()).collect();
    ports.into_iter().enumerate().for_each(|(index, port)| shares[index % workers].push(port));
    shares
}

impl Workers {
    fn spawn(&mut self, name: String, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = std::thread::Builder::new().name(name).spawn(task);
        self.threads.push(thread.map_err(Error::system("start a thread"))?);
        Ok(())
    }
}
