//! From a program and its devices to running workers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use uxdp_io::PortList;

use super::application::{Handler, socket_map};
use super::{Socket, Team, Worker, WorkerHandle, Workers, cpus};
use crate::loaded::lock;
use crate::{Burst, Device, DropReason, Error, Needs, Polling, Port, Program, Result, Runner};

/// Makes a worker's handler.
type Factory = Box<dyn FnMut(WorkerHandle) -> Handler>;

/// A program and its devices, before the workers start.
#[must_use = "nothing runs until `start` is called"]
pub struct Attachment {
    program: Program,
    devices: Vec<Box<dyn Device>>,
    cpus: Vec<u32>,
    polling: Polling,
    applications: Vec<(String, Factory)>,
}

impl Attachment {
    pub(crate) fn new(program: Program) -> Self {
        Self {
            program,
            devices: Vec::new(),
            cpus: Vec::new(),
            polling: Polling::default(),
            applications: Vec::new(),
        }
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

    /// Gives the application the packets that the program redirects to this `XSKMAP`, at whatever key.
    ///
    /// `new_handler` is called once for each worker. The handler is lent that worker's packets, a
    /// burst at a time, where the port received them. Each is dropped afterwards, unless the handler
    /// [sets another action](crate::Packet::set_action) or [forwards](crate::Packet::forward) it.
    /// New frames go through the [`WorkerHandle`].
    ///
    /// ```
    /// use uxdp::{Action, Burst, Engine, Frames, Object, Replay};
    /// # let (bytes, mut frames) = (uxdp_testkit::clang::example("gateway"), Frames::new());
    /// # frames.push(&uxdp_testkit::packets::ipv4([1; 4], [2; 4], 17, &[0, 9, 1, 187, 0, 8, 0, 0])).unwrap();
    ///
    /// let program = Object::from_bytes(&bytes)?.set_engine(Engine::Checked).load()?.program("gateway")?;
    /// let workers = program
    ///     .attach(Replay::new(frames, 3))
    ///     .on_xsk("xsks", |_worker| {
    ///         |burst: &mut Burst| burst.packets().for_each(|mut packet| packet.set_action(Action::Tx))
    ///     })
    ///     .start()?;
    /// let stats = workers.join()?;
    /// assert_eq!((stats.delivered, stats.sent), (3, 3));
    /// # Ok::<(), uxdp::Error>(())
    /// ```
    #[doc(alias = "BPF_MAP_TYPE_XSKMAP")]
    pub fn on_xsk<H>(mut self, map: &str, mut new_handler: impl FnMut(WorkerHandle) -> H + 'static) -> Self
    where
        H: FnMut(&mut Burst) + Send + 'static,
    {
        self.applications.push((map.into(), Box::new(move |worker| Box::new(new_handler(worker)))));
        self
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
    pub fn start(mut self) -> Result<Workers> {
        let (maps, mut factories): (_, Vec<_>) = std::mem::take(&mut self.applications).into_iter().unzip();
        let (mut workers, crew) = self.assemble(maps)?;
        for mut worker in crew {
            let handle = WorkerHandle::new(&workers.team, worker.index);
            worker.handlers = factories.iter_mut().map(|new_handler| new_handler(handle.clone())).collect();
            workers.spawn(format!("uxdp-worker-{}", handle.cpu()), move || worker.work(handle.cpu()))?;
        }
        workers.keep_tidy().map(|()| workers)
    }

    /// Like [`Self::start`], but the workers have no threads. Each is a [`Socket`] for a thread of
    /// yours, and gives it the packets that the program redirects to this `XSKMAP`.
    ///
    /// Keep the [`Workers`], since dropping them stops the sockets. They end only in their own calls, so
    /// their thread must not [`join`](Workers::join) the workers first.
    pub fn start_sockets(self, map: &str) -> Result<(Workers, Vec<Socket>)> {
        if !self.applications.is_empty() {
            return Err(Error::invalid(
                "sockets take the place of handlers; leave out `on_xsk`, or use `start`",
            ));
        }
        let (mut workers, crew) = self.assemble(vec![map.into()])?;
        lock(&workers.team.progress).began = Some(Instant::now());
        let sockets = crew.into_iter().map(Socket::new).collect::<Result<_>>()?;
        workers.keep_tidy().map(|()| (workers, sockets))
    }

    fn open(
        program: &Program,
        devices: Vec<Box<dyn Device>>,
        needs: Needs,
        maps: &[String],
    ) -> Result<PortList> {
        let Some(kernel) = program.in_kernel() else {
            let ports = devices.into_iter().map(|device| device.open(needs));
            return Ok(ports.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect());
        };
        match (<[_; 1]>::try_from(devices), maps) {
            (Ok([device]), [map]) if let Some(sockets) = socket_map(&program.loaded, map)?.kernel => {
                Ok(device.open_behind(needs, kernel, &sockets)?)
            }
            _ => Err(Error::invalid(
                "a program that stays in the kernel needs exactly one device, and one XSKMAP for the application",
            )),
        }
    }

    fn assemble(self, maps: Vec<String>) -> Result<(Workers, Vec<Worker>)> {
        let (cpus, loaded) = (self.checked_cpus()?, self.program.loaded.clone());
        for (place, name) in maps.iter().enumerate() {
            if maps[..place].contains(&socket_map(&loaded, name)?.name().into()) {
                return Err(Error::invalid(format!("map `{name}` is given two handlers")));
            }
        }
        let runner = |cpu: &u32| Runner::new(self.program.clone(), Some(*cpu), loaded.0.services.clone());
        let runners = cpus.iter().map(runner).collect::<Result<Vec<_>>>()?;
        let needs =
            Needs::new(cpus.len(), self.program.takes_fragments(), self.polling, self.program.may_pass());
        let shares = share(Self::open(&self.program, self.devices, needs, &maps)?, cpus.len());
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

        let mut team = Team::new(self.program, runners, &shares, self.polling)?;
        team.check_hook(&team.program())?;
        team.socket_maps = maps.into();
        team.open_slots(&loaded)?;
        let (team, count) = (Arc::new(team), shares.iter().map(Vec::len).sum::<usize>());
        let crew = (0..).zip(shares).map(|(index, ports)| Worker::new(team.clone(), index, ports)).collect();
        let ports = format!("{count} port{}", if count == 1 { "" } else { "s" });
        Ok((Workers { team, threads: Vec::new(), ports, server: None }, crew))
    }
}

impl std::fmt::Debug for Attachment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Attachment")
            .field("program", &self.program)
            .field("cpus", &self.cpus)
            .finish_non_exhaustive()
    }
}

/// Deals ports out to this many workers.
pub(super) fn share(ports: impl IntoIterator<Item = Box<dyn Port>>, workers: usize) -> Vec<PortList> {
    let mut shares: Vec<_> = (0..workers).map(|_| PortList::new()).collect();
    ports.into_iter().enumerate().for_each(|(index, port)| shares[index % workers].push(port));
    shares
}

impl Workers {
    /// Starts the thread that tidies maps and warns of losses.
    fn keep_tidy(&mut self) -> Result<()> {
        let team = self.team.clone();
        self.spawn("uxdp-tidy".into(), move || {
            let (mut pause, mut unseen) = (Duration::from_millis(20), DropReason::ALL.to_vec());
            while !team.wait_for_stop(pause) {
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
        })
    }

    fn spawn(&mut self, name: String, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = std::thread::Builder::new().name(name).spawn(task);
        self.threads.push(thread.map_err(Error::system("start a thread"))?);
        Ok(())
    }
}
