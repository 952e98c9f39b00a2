//! From a program and its devices to running workers.

#[cfg(feature = "af-xdp")]
mod deployed;
mod instance;
mod workers;

pub use workers::Workers;

use std::sync::Arc;

use uxdp_core::kernel::XdpLink;
use uxdp_dataplane::{Config, DataPlane, Handler, Pipeline, Scope, Telemetry, cpus};
use uxdp_io::Reach;
use uxdp_maps::MapKind;

use crate::{Burst, Device, Error, Needs, Polling, Program, Result, Socket, WorkerHandle};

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
    egress: Vec<String>,
}

impl Program {
    /// Prepares to run on a device, in workers of its own.
    pub fn attach(&self, device: impl Device + 'static) -> Attachment {
        let (cpus, polling, applications, egress) = Default::default();
        Attachment {
            program: self.clone(),
            devices: vec![Box::new(device)],
            cpus,
            polling,
            applications,
            egress,
        }
    }

    /// What workers need to run it, with these `XSKMAP`s for the application.
    fn pipeline(&self, socket_maps: &[String]) -> Result<Pipeline> {
        let mut pipeline = Pipeline::from(self);
        for name in socket_maps {
            let map = self.loaded.map(name)?;
            if map.kind() != MapKind::XskMap {
                return Err(Error::invalid(format!(
                    "map `{name}` is of type {}, but an application needs an XSKMAP",
                    map.kind()
                )));
            } else if pipeline.socket_maps.iter().any(|(known, _)| known == name) {
                return Err(Error::invalid(format!("map `{name}` is given two handlers")));
            }
            pipeline.socket_maps.push((name.clone(), map.raw));
        }
        Ok(pipeline)
    }
}

impl Attachment {
    /// Adds another device. Programs can redirect frames between all of them.
    pub fn and(mut self, device: impl Device + 'static) -> Self {
        self.devices.push(Box::new(device));
        self
    }

    /// Lets programs redirect frames to a kernel interface whose own traffic stays the kernel's. With the kernel
    /// as the fallback, they reach every interface anyway.
    pub fn egress(mut self, interface: impl Into<String>) -> Self {
        self.egress.push(interface.into());
        self
    }

    fn reach(&self) -> Result<Reach> {
        let indices = self
            .egress
            .iter()
            .map(|name| uxdp_control::state::interface_index(name).map_err(Error::NotFound));
        Ok(if self.egress.is_empty() {
            Reach::PortsOnly
        } else {
            Reach::Listed(indices.collect::<Result<_>>()?)
        })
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
    ///
    /// # Errors
    /// [`Error::Port`](crate::Error::Port) if a device cannot be opened, or cannot be served as the kernel would. It
    /// also fails for a CPU that the process may not use.
    pub fn start(mut self) -> Result<Workers> {
        #[cfg(feature = "af-xdp")]
        if let Some(object) = self.program.loaded.0.backend.kernel_object().cloned() {
            return self.deploy(&object);
        }
        let (maps, mut factories): (_, Vec<_>) = std::mem::take(&mut self.applications).into_iter().unzip();
        let mut workers = self.open(maps)?;
        workers
            .dataplane()
            .start(|worker| factories.iter_mut().map(|new_handler| new_handler(worker.clone())).collect())?;
        workers.start_housekeeping().map(|()| workers)
    }

    /// Like [`Self::start`], but the workers have no threads. Each is a [`Socket`] for a thread of
    /// yours, and gives it the packets that the program redirects to this `XSKMAP`.
    ///
    /// Keep the [`Workers`], since dropping them stops the sockets. They end only in their own calls, so
    /// their thread must not [`join`](Workers::join) the workers first.
    ///
    /// # Errors
    /// As [`Self::start`], and if `map` is not an `XSKMAP` of the object.
    pub fn start_sockets(self, map: &str) -> Result<(Workers, Vec<Socket>)> {
        if !self.applications.is_empty() {
            return Err(Error::invalid(
                "sockets take the place of handlers; leave out `on_xsk`, or use `start`",
            ));
        }
        let mut workers = self.open(vec![map.into()])?;
        let sockets = workers.dataplane().sockets()?;
        workers.start_housekeeping().map(|()| (workers, sockets))
    }

    /// The links that hold programs on the interfaces. While they are open, the end of their process leaves no gap.
    fn links(&self) -> Vec<XdpLink> {
        #[cfg(not(feature = "af-xdp"))]
        return Vec::new();
        #[cfg(feature = "af-xdp")]
        Vec::from_iter(self.devices.iter().filter_map(|device| {
            let interface = uxdp_io::Interface::find(&device.kernel_interface()?.0).ok()?;
            XdpLink::find(interface.program?.id, interface.index)
        }))
    }

    /// Lets the devices' AF_XDP sockets share buffers, so that a redirect among them copies nothing.
    #[cfg(feature = "af-xdp")]
    fn share_buffers(&mut self) -> uxdp_io::Umems {
        let names: Vec<_> =
            self.devices.iter().filter_map(|device| Some(device.kernel_interface()?.0)).collect();
        let umems = uxdp_io::Umems::among(names.iter().map(String::as_str));
        self.devices.iter_mut().for_each(|device| device.share_buffers(&umems));
        umems
    }

    #[cfg_attr(not(feature = "af-xdp"), allow(unused_mut))]
    fn open(mut self, socket_maps: Vec<String>) -> Result<Workers> {
        #[cfg(feature = "af-xdp")]
        self.share_buffers();
        let (cpus, mut pipeline) = (self.checked_cpus()?, self.program.pipeline(&socket_maps)?);
        let program = self.program.executable.program();
        let needs = Needs::new(cpus.len(), program.attach_type.fragments, self.polling, program.may_pass());
        let needs = needs
            .with_application(!socket_maps.is_empty())
            .with_hints(self.program.loaded.executables().iter().any(|each| each.program().asks_for_hints()));
        let (reach, telemetry) = (self.reach()?, Arc::<Telemetry>::default());
        let _links = self.program.loaded.0.object.upgrades.as_ref().map(|_| self.links());
        self.program.loaded.succeed(&telemetry)?;
        let ports = self.program.loaded.0.backend.open(&mut pipeline, self.devices, needs)?;
        let description = format!("{} port{}", ports.len(), if ports.len() == 1 { "" } else { "s" });
        // Only the first workers get handlers or sockets.
        let may_grow = self.cpus.is_empty()
            && socket_maps.is_empty()
            && ports.iter().any(|port| port.wiring().is_some());
        let dataplane = DataPlane::new(
            Config { cpus, may_grow, polling: self.polling, reach, telemetry, ..Config::default() },
            Scope::All,
            pipeline,
        )?;
        dataplane.add_ports(ports)?;
        Ok(Workers::new(Arc::new(dataplane), self.program, socket_maps, description, None))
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
