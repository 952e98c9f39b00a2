//! A network namespace in which programs may be attached, and its workers.
//!
//! Attaching by netlink is no `bpf(2)` call, and a link ends without one. So a namespace compares what
//! the kernel's interfaces have with what it serves, whenever either may have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uxdp_control::InterfaceStatus;
use uxdp_core::kernel::{sys, wait_for_programs};
use uxdp_core::netlink::Notifications;
use uxdp_core::{Plain, Relocated};
use uxdp_dataplane::switch::QueueStates;
use uxdp_dataplane::{Config, DataPlane, KernelCopy, Pipeline, Scope, Switch, Telemetry};
use uxdp_io::{
    Attached, Interface, Needs, Netlink, OnExit, Policy, Polling, PortError, PortList, Queues, Reach, Route,
};
use uxdp_vm::Services;

use crate::dispatch::{Connection, DispatchTable};
use crate::fallback::{Mirror, Obstacle};
use crate::kernel;
use crate::netns::in_namespace;
use crate::registry::{Registry, ServedProgram};

/// How often all interfaces are read without cause, and one that could not be served is tried again.
const TIMEOUT: Duration = Duration::from_secs(2);

/// How a namespace's interfaces are served.
#[derive(Clone, Default)]
pub struct Settings {
    pub dpdk: bool,
    pub policy: Policy,
    pub polling: Polling,
    /// For the interfaces that are known from the start.
    pub umems: uxdp_io::Umems,
    /// Those of the workers, unless there is one for each queue.
    pub cpus: Vec<u32>,
    pub telemetry: Arc<Telemetry>,
    /// Workers that are the caller's, and go on with no interface.
    pub dataplane: Option<Arc<DataPlane>>,
    /// Logged when an interface is first served.
    pub warning: Option<&'static str>,
    /// Whether a program whose interface cannot be served is to move to the kernel.
    pub yields_to_kernel: bool,
}

/// What the ports were opened for. After any change they are opened again.
#[derive(PartialEq)]
struct Form {
    is_generic: bool,
    /// The interfaces that have the queues.
    members: Vec<(u32, Queues)>,
    has_fragments: bool,
    /// Whether frames come in one piece however large, as behind generic XDP.
    is_linear_jumbo: bool,
    /// Whether VLAN tags may come from the other end of a veth.
    peer_tags: bool,
}

impl Form {
    /// Finding out about a veth's peer reads its whole namespace, so that is left out if it is `known`.
    fn new(
        netlink: &Netlink,
        interface: &Interface,
        is_generic: bool,
        program: &ServedProgram,
        known: Option<&Self>,
    ) -> Self {
        let members = if is_generic { vec![interface.clone()] } else { netlink.members(interface.clone()) };
        Self {
            is_generic,
            members: members.iter().map(|member| (member.index, member.queues)).collect(),
            has_fragments: interface.is_jumbo() && program.compilation.program().attach_type.fragments,
            is_linear_jumbo: interface.is_jumbo() && is_generic,
            peer_tags: known.map_or_else(
                || members.iter().any(|member| netlink.peer_tags(member)),
                |known| known.peer_tags,
            ),
        }
    }
}

struct Attachment {
    name: String,
    form: Form,
    program: Arc<ServedProgram>,
    /// Or why the interface is not served, and since when.
    ports: Result<Ports, (String, Instant)>,
    /// While it is not served, the kernel must run all programs.
    _obstacle: Option<Obstacle>,
}

struct Ports {
    route: Route,
    connections: Vec<Connection>,
    /// If the kernel is the fallback, the states of each member's queues.
    states: Vec<(u32, QueueStates)>,
}

struct Attachments {
    mirror: Arc<Mirror>,
    settings: Settings,
    services: Arc<Services>,
    netlink: Netlink,
    /// There is one while any interface is served.
    dataplane: Option<Arc<DataPlane>>,
    by_index: BTreeMap<u32, Attachment>,
    /// The interfaces whose programs must run in the kernel for now, and use maps that are served.
    in_kernel: BTreeMap<u32, Obstacle>,
    status: Arc<Mutex<Vec<InterfaceStatus>>>,
    /// The interfaces that the caller has named, and that are gone. A control plane's may come and go.
    removed: Vec<InterfaceStatus>,
    has_started: bool,
    is_closed: bool,
}

pub struct Namespace {
    file: File,
    /// The namespace's inode.
    pub identity: u64,
    pub services: Arc<Services>,
    pub dispatch: Arc<DispatchTable>,
    mirror: Arc<Mirror>,
    attachments: Mutex<Attachments>,
    /// A copy of their state, which can be read while they change.
    status: Arc<Mutex<Vec<InterfaceStatus>>>,
}

fn open_ports(
    settings: &Settings,
    mirror: &Mirror,
    interface: &Interface,
    needs: Needs,
) -> Result<(PortList, Route), PortError> {
    let on_exit = if mirror.registry.switch.is_some() { OnExit::Kernel } else { settings.policy.on_exit };
    let policy = Policy { on_exit, ..settings.policy.clone() };
    #[cfg(feature = "dpdk")]
    if settings.dpdk {
        return uxdp_io::open_diverted(interface, &policy, needs);
    }
    uxdp_io::open_sockets(interface, &policy, needs, &settings.umems)
}

impl Ports {
    fn first_states(&self) -> Vec<(u32, u32)> {
        self.states.iter().map(|(member, states)| (*member, states.range.start)).collect()
    }

    fn add_states(&mut self, ifindex: u32, switch: &Arc<Switch>) -> io::Result<()> {
        for (member, count, _) in self.route.queues(ifindex) {
            self.states.push((member, switch.add_queues(count)?));
        }
        Ok(())
    }

    fn connect(&mut self, ifindex: u32, program: &ServedProgram) -> io::Result<()> {
        let dispatch = program.dispatch.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        if !self.connections.iter().any(|known| Arc::ptr_eq(&known.dispatch, dispatch)) {
            self.connections.extend(dispatch.connect(ifindex, &self.route, &self.first_states())?);
        }
        Ok(())
    }

    fn pipeline(
        &self,
        program: &ServedProgram,
        services: &Arc<Services>,
        switch: Option<&Arc<Switch>>,
    ) -> Result<Pipeline, String> {
        let mut pipeline = Pipeline::new(program.compilation.wait()?, services.clone());
        let sides = switch.cloned().zip(program.kernel_copy().cloned());
        pipeline.kernel_copy =
            sides.map(|(switch, program)| KernelCopy { switch, program, queues: self.first_states() });
        Ok(pipeline)
    }
}

pub type Failure = Box<dyn std::error::Error>;

impl Attachments {
    fn open(&mut self, interface: Interface, form: &Form, program: &ServedProgram) -> Result<Ports, Failure> {
        let (index, registry, polling) = (interface.index, &self.mirror.registry, self.settings.polling);
        if is_also_callee(registry, program) {
            return Err(
                "it is in a program array too, and its prologue cannot tell a tail call from a new frame"
                    .into(),
            );
        }
        let needs = Needs::new(1, form.has_fragments, polling, program.compilation.program().may_pass());
        let (opened, route) = open_ports(&self.settings, &self.mirror, &interface, needs)?;
        let mut ports = Ports { route, connections: Vec::new(), states: Vec::new() };
        registry.switch.iter().try_for_each(|switch| ports.add_states(index, switch))?;
        ports.connect(index, program)?;
        let (scope, pipeline) =
            (Scope::Interface(index), ports.pipeline(program, &self.services, registry.switch.as_ref())?);
        let dataplane = match &self.dataplane {
            Some(dataplane) => dataplane.install(scope, pipeline).map(|()| dataplane.clone()),
            None => {
                let Settings { cpus, telemetry, .. } = self.settings.clone();
                let config = Config {
                    may_grow: cpus.is_empty(),
                    cpus,
                    polling,
                    is_persistent: true,
                    reach: Reach::Namespace,
                    telemetry,
                };
                DataPlane::new(config, scope, pipeline).map(Arc::new)
            }
        }?;
        dataplane.add_ports(opened)?;
        self.dataplane.insert(dataplane).start(|_| Vec::new())?;
        self.settings.warning.take().into_iter().for_each(|warning| log::warn!("{warning}"));
        Ok(ports)
    }

    /// Has the kernel run the programs while an interface's ports change, if it is their fallback.
    fn make_way(&self) -> Obstacle {
        let was_owner = self.mirror.registry.switch.as_ref().is_some_and(|switch| switch.is_uxdp());
        let obstacle = self.mirror.obstruct("an interface is changing");
        // Until then frames may still be on their way to the sockets.
        if was_owner && let Err(error) = wait_for_programs() {
            log::warn!("frames may be lost, because the kernel's programs cannot be waited for: {error}");
        }
        obstacle
    }

    fn close(&mut self, index: u32) -> Result<(), Failure> {
        let _changing = self.by_index.contains_key(&index).then(|| self.make_way());
        let was_served = self.by_index.remove(&index).is_some_and(|attachment| attachment.ports.is_ok());
        if self.settings.dataplane.is_none()
            && !self.by_index.values().any(|attachment| attachment.ports.is_ok())
        {
            return Ok(self.dataplane.take().map_or(Ok(()), |dataplane| dataplane.join())?);
        }
        self.dataplane.iter().filter(|_| was_served).for_each(|dataplane| dataplane.remove_interface(index));
        Ok(())
    }

    /// Makes the workers do for one interface what its XDP program stands for.
    fn follow(&mut self, index: u32, thoroughly: bool) -> Result<(), Failure> {
        let interface = match self.netlink.interface(index) {
            Err(PortError::NoInterface(_)) => {
                // It may have moved to another namespace.
                self.mirror.has_lost_track.fetch_or(self.by_index.contains_key(&index), SeqCst);
                self.in_kernel.remove(&index);
                if let Some(Attachment { name, program, .. }) =
                    self.by_index.get(&index).filter(|_| self.settings.dataplane.is_some())
                {
                    log::warn!("interface `{}` was removed", Plain(name));
                    let error = Some("it was removed; restart uxdp".into());
                    self.removed.push(InterfaceStatus {
                        name: name.clone(),
                        program: program.name().into(),
                        error,
                    });
                }
                return self.close(index);
            }
            other => other?,
        };
        let mirror = self.mirror.clone();
        let served = |Attached { id, is_generic }| {
            Some((mirror.registry.program(id).filter(|program| program.dispatch.is_some())?, is_generic))
        };
        let Some((program, is_generic)) = interface.program.and_then(served) else {
            let closed = self.close(index);
            self.watch_foreign(&interface);
            return closed;
        };
        if program.compilation.is_slow() {
            self.in_kernel
                .entry(index)
                .or_insert_with(|| mirror.obstruct(format!("`{}` is being compiled", Plain(program.name()))));
            return Ok(());
        }
        // An unfit program is about to move to the kernel. One that has been replaced meanwhile may have lost its extensions.
        let Some(program) = mirror.registry.with_extensions(program) else { return Ok(()) };
        if program.extended.is_some()
            && self.netlink.interface(index)?.program.is_none_or(|now| now.id != program.id)
        {
            return Ok(());
        }
        let _until_it_is_served = self.in_kernel.remove(&index);
        let known = self.by_index.get(&index).filter(|_| !thoroughly).map(|present| &present.form);
        let form = Form::new(&self.netlink, &interface, is_generic, &program, known);
        let mut known_failure = None;
        match self.by_index.get_mut(&index).filter(|present| present.form == form) {
            Some(Attachment { ports: Ok(_), .. }) if is_also_callee(&mirror.registry, &program) => {}
            Some(Attachment { program: present, ports: Ok(_), .. }) if Arc::ptr_eq(present, &program) => {
                return Ok(());
            }
            Some(Attachment { program: present, ports: Ok(ports), .. }) => {
                // If the new program cannot reach these sockets, opening others will say why.
                if ports.connect(index, &program).is_ok()
                    && let Ok(pipeline) =
                        ports.pipeline(&program, &self.services, mirror.registry.switch.as_ref())
                {
                    self.dataplane
                        .as_ref()
                        .map_or(Ok(()), |dataplane| dataplane.install(Scope::Interface(index), pipeline))?;
                    *present = program;
                    return Ok(());
                }
            }
            Some(Attachment { program: present, ports: Err((why, since)), .. })
                if present.id == program.id =>
            {
                if since.elapsed() < TIMEOUT {
                    return Ok(());
                }
                known_failure = Some(why.clone());
            }
            _ => {}
        }
        let _changing = self.make_way();
        self.close(index)?;
        let name = interface.name.clone();
        let ports = self.open(interface, &form, &program).map_err(|why| (why.to_string(), Instant::now()));
        if let Some((why, _)) = ports.as_ref().err().filter(|_| self.settings.yields_to_kernel) {
            mirror.registry.mark_unfit(program.id, why);
        } else if let Some((why, _)) =
            ports.as_ref().err().filter(|(why, _)| Some(why) != known_failure.as_ref())
        {
            let outcome = if mirror.registry.switch.is_some() {
                "stays in the kernel"
            } else {
                "cannot run, so its frames are dropped"
            };
            // A caller that has given its own workers reports a failed start itself.
            if self.settings.dataplane.is_none() || self.has_started {
                log::error!("{}: its XDP program {outcome}: {why}", Plain(&name));
            }
        }
        let _obstacle = ports.as_ref().err().map(|(why, _)| mirror.obstruct(why));
        self.by_index.insert(index, Attachment { name, form, program, ports, _obstacle });
        Ok(())
    }

    /// Has the kernel run all programs while it runs one on this interface that shares their maps.
    fn watch_foreign(&mut self, interface: &Interface) {
        let registry = &self.mirror.registry;
        let conflict = interface
            .program
            .filter(|_| registry.switch.is_some())
            .and_then(|attached| registry.check_foreign(attached.id).err());
        match conflict {
            None => _ = self.in_kernel.remove(&interface.index),
            Some(_) if self.in_kernel.contains_key(&interface.index) => {}
            Some(why) => {
                if self.settings.dataplane.is_none() {
                    log::warn!("the kernel runs the programs for as long as {interface} has its own: {why}");
                }
                self.in_kernel
                    .insert(interface.index, self.mirror.obstruct(format!("on {interface}, {why}")));
            }
        }
    }

    /// Follows the interfaces that it has, and with `thoroughly` all others too.
    fn reconcile(&mut self, thoroughly: bool) {
        let found = thoroughly.then(|| self.netlink.with_programs()).into_iter().flatten().flatten();
        let indices: BTreeSet<_> = self
            .by_index
            .keys()
            .chain(self.in_kernel.keys())
            .copied()
            .chain(found)
            .filter(|_| !self.is_closed)
            .collect();
        let mirror = self.mirror.clone();
        let _alone = mirror.devices.lock();
        if self.settings.dataplane.as_ref().is_some_and(|dataplane| dataplane.is_stopping()) {
            return;
        } else if let Some(dataplane) = self.dataplane.take_if(|dataplane| dataplane.is_stopping()) {
            // A worker has panicked. Every interface is opened again, by new workers.
            dataplane.join().unwrap_or_else(|error| log::error!("{error}"));
            self.by_index.clear();
        }
        for index in indices {
            self.follow(index, thoroughly).unwrap_or_else(|error| log::error!("{error}"));
        }
        let describe = |Attachment { name, program, ports, .. }: &Attachment| InterfaceStatus {
            name: name.clone(),
            program: program.name().into(),
            error: ports.as_ref().err().map(|(why, _)| why.clone()),
        };
        *self.status.lock() =
            self.by_index.values().map(describe).chain(self.removed.iter().cloned()).collect();
        self.has_started |= !self.by_index.is_empty();
    }

    /// Takes a program off its interface.
    fn detach(&self, index: u32, attachment: &Attachment) -> io::Result<()> {
        let program = sys::open_by_id(sys::PROG_GET_FD_BY_ID, attachment.program.id)?;
        kernel::swap_program(&self.netlink, index, attachment.form.is_generic, program.as_fd(), None)
    }
}

fn is_also_callee(registry: &Registry, program: &ServedProgram) -> bool {
    registry.switch.is_some() && program.record.as_ref().is_some_and(|record| record.is_callee())
}

impl Namespace {
    /// Serves the namespace that `file` is, whose inode is `identity`. `services` are for its workers.
    pub fn start(
        mirror: &Arc<Mirror>,
        settings: Settings,
        services: Arc<Services>,
        file: File,
        identity: u64,
    ) -> io::Result<Arc<Self>> {
        let start = || {
            let status = Arc::<Mutex<_>>::default();
            let attachments = Attachments {
                mirror: mirror.clone(),
                dataplane: settings.dataplane.clone(),
                settings,
                services: services.clone(),
                netlink: Netlink::new().map_err(io::Error::other)?,
                by_index: BTreeMap::new(),
                in_kernel: BTreeMap::new(),
                status: status.clone(),
                removed: Vec::new(),
                has_started: false,
                is_closed: false,
            };
            let namespace = Arc::new(Self {
                file: file.try_clone()?,
                identity,
                services,
                dispatch: Arc::new(DispatchTable::new()?),
                mirror: mirror.clone(),
                attachments: attachments.into(),
                status,
            });
            let (events, weak) =
                (Notifications::subscribe(&[libc::RTNLGRP_LINK])?, Arc::downgrade(&namespace));
            std::thread::Builder::new().name("uxdp-netns".into()).spawn(move || watch(&events, &weak))?;
            Ok(namespace)
        };
        in_namespace(&file, start)?
    }

    /// Starts what these programs need of the namespace, such as its routes.
    pub fn prepare<'a>(&self, programs: impl IntoIterator<Item = &'a Relocated> + Send) -> io::Result<()> {
        in_namespace(&self.file, || {
            programs.into_iter().try_for_each(|program| self.services.prepare(program))
        })?
    }

    /// Catches up with the kernel. When it returns, the workers serve what is attached.
    pub fn settle(&self) {
        let settled = in_namespace(&self.file, || self.attachments.lock().reconcile(true));
        // A failure is logged, and the work goes on.
        _ = settled.inspect_err(|error| log::error!("cannot enter a network namespace: {error}"));
        self.mirror.catch_up();
    }

    /// Puts the workers of these programs' interfaces behind the gate of a switch, which is for one move to the kernel.
    pub fn put_behind(&self, switch: &Arc<Switch>, programs: &[Arc<ServedProgram>]) -> Result<(), Failure> {
        let Attachments { by_index, dataplane: Some(dataplane), .. } = &mut *self.attachments.lock() else {
            return Ok(());
        };
        for (index, Attachment { program, ports, .. }) in by_index {
            if let Some(ports) =
                ports.as_mut().ok().filter(|_| programs.iter().any(|each| each.id == program.id))
            {
                ports.states.clear();
                ports.add_states(*index, switch)?;
                dataplane.install(
                    Scope::Interface(*index),
                    ports.pipeline(program, &self.services, Some(switch))?,
                )?;
            }
        }
        Ok(())
    }

    pub fn is_in_use(&self) -> bool {
        self.attachments.try_lock().is_none_or(|attachments| {
            !attachments.by_index.is_empty()
                || attachments.settings.dataplane.is_none() && !attachments.in_kernel.is_empty()
        })
    }

    pub fn has_workers(&self) -> bool {
        self.attachments
            .try_lock()
            .is_none_or(|attachments| attachments.by_index.values().any(|each| each.ports.is_ok()))
    }

    /// Whether any interface of a namespace has a program of this instance.
    pub fn is_needed(registry: &Registry, file: &File) -> bool {
        let look = || {
            let netlink = Netlink::new().ok()?;
            let mut programs = netlink
                .with_programs()
                .ok()?
                .into_iter()
                .filter_map(|index| netlink.interface(index).ok()?.program);
            programs.find_map(|attached| registry.program(attached.id))
        };
        in_namespace(file, look).is_ok_and(|found| found.is_some())
    }

    /// Logs why a driver has refused a link to its native hook.
    pub fn explain_refusal(&self, ifindex: u32, program: BorrowedFd<'_>) {
        let netlink = &self.attachments.lock().netlink;
        if let (Ok(interface), Err(error)) =
            (netlink.interface(ifindex), netlink.try_program(ifindex, false, program))
        {
            log::error!("cannot attach to {interface} in native mode: the driver answers {error}");
        }
    }

    pub fn has_failed(&self, ifindex: u32) -> bool {
        self.attachments.lock().by_index.get(&ifindex).is_some_and(|attachment| attachment.ports.is_err())
    }

    pub fn dataplane(&self) -> Option<Arc<DataPlane>> {
        self.attachments.lock().dataplane.clone()
    }

    /// Runs `task` while no worker is in a burst, and none is started.
    pub fn paused<T>(&self, task: impl FnOnce() -> T) -> T {
        match &self.attachments.lock().dataplane {
            Some(dataplane) => dataplane.paused(task),
            None => task(),
        }
    }

    pub fn status(&self) -> Vec<InterfaceStatus> {
        self.status.lock().clone()
    }

    /// Runs `task` in the namespace, while nothing else changes what is served there.
    pub(crate) fn exclusively<T: Send>(&self, task: impl FnOnce(&Netlink) -> T + Send) -> io::Result<T> {
        Ok(in_namespace(&self.file, || task(&self.attachments.lock().netlink))?)
    }

    /// Stops serving, for good. The programs are taken off their interfaces if it `detaches`.
    pub fn close(&self, detaches: bool) {
        // If the namespace cannot be entered, its programs stay attached.
        _ = in_namespace(&self.file, || {
            let attachments = &mut *self.attachments.lock();
            let (_for_good, _alone) = (attachments.make_way(), self.mirror.devices.lock());
            for (index, attachment) in attachments.by_index.iter().filter(|_| detaches) {
                if let Err(error) = attachments.detach(*index, attachment) {
                    log::warn!("cannot detach from {}: {error}", Plain(&attachment.name));
                }
            }
            for index in Vec::from_iter(attachments.by_index.keys().copied()) {
                attachments.close(index).unwrap_or_else(|error| log::error!("{error}"));
            }
            attachments.is_closed = true;
        });
    }
}

fn watch(events: &Notifications, namespace: &Weak<Namespace>) {
    let mut read_all = Instant::now();
    loop {
        let has_changed = events.wait() || read_all.elapsed() > TIMEOUT;
        let Some(namespace) = namespace.upgrade() else { return };
        namespace.attachments.lock().reconcile(has_changed);
        if has_changed {
            read_all = Instant::now();
        }
    }
}
