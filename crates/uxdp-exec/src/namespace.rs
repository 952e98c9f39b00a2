//! A network namespace in which programs may be attached, and its workers.
//!
//! Attaching by netlink is no `bpf(2)` call, and a link ends without one. So a namespace compares what
//! the kernel's interfaces have with what it serves, whenever either may have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uxdp_control::InterfaceStatus;
use uxdp_core::kernel::sys;
use uxdp_core::netlink::Notifications;
use uxdp_dataplane::{Config, DataPlane, Pipeline, Scope, Telemetry};
use uxdp_io::{Attached, Interface, Needs, Netlink, PortError, PortList, Queues, Route};
use uxdp_vm::Services;

use crate::dispatch::{Connection, DispatchTable};
use crate::netns::in_namespace;
use crate::registry::{Registry, ServedProgram};
use crate::{Options, kernel};

/// How often all interfaces are read without cause, and one that could not be served is tried again.
const TIMEOUT: Duration = Duration::from_secs(2);

/// What all the namespaces of an instance have in common.
#[derive(Default)]
pub struct Shared {
    pub options: Options,
    pub registry: Registry,
    pub telemetry: Arc<Telemetry>,
    /// DPDK's devices are added and removed by one thread at a time.
    devices: Mutex<()>,
}

impl Shared {
    pub fn new(options: Options) -> Self {
        Self { options, ..Self::default() }
    }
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
            has_fragments: interface.is_jumbo() && program.executable.program().attach_type.fragments,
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
}

struct Ports {
    route: Route,
    connections: Vec<Connection>,
}

struct Attachments {
    shared: Arc<Shared>,
    services: Arc<Services>,
    netlink: Netlink,
    /// There is one while any interface is served.
    dataplane: Option<Arc<DataPlane>>,
    by_index: BTreeMap<u32, Attachment>,
    is_closed: bool,
}

pub struct Namespace {
    file: File,
    /// The namespace's inode.
    pub identity: u64,
    pub services: Arc<Services>,
    pub dispatch: Arc<DispatchTable>,
    attachments: Mutex<Attachments>,
}

fn open_ports(
    options: &Options,
    interface: &Interface,
    needs: Needs,
) -> Result<(PortList, Route), PortError> {
    #[cfg(feature = "dpdk")]
    if options.dpdk {
        return uxdp_io::open_diverted(interface, &options.policy(), needs);
    }
    uxdp_io::open_sockets(interface, &options.policy(), needs)
}

impl Ports {
    fn connect(&mut self, ifindex: u32, program: &ServedProgram) -> io::Result<()> {
        let dispatch = &program.dispatch;
        if !self.connections.iter().any(|known| Arc::ptr_eq(&known.dispatch, dispatch)) {
            self.connections.extend(dispatch.connect(ifindex, &self.route)?);
        }
        Ok(())
    }
}

type Failure = Box<dyn std::error::Error>;

impl Attachments {
    fn open(&mut self, interface: Interface, form: &Form, program: &ServedProgram) -> Result<Ports, Failure> {
        let index = interface.index;
        let polling = self.shared.options.polling.unwrap_or_default();
        let needs = Needs::new(1, form.has_fragments, polling, program.executable.program().may_pass());
        let (opened, route) = open_ports(&self.shared.options, &interface, needs)?;
        let mut ports = Ports { route, connections: Vec::new() };
        ports.connect(index, program)?;
        let (scope, pipeline) =
            (Scope::Interface(index), Pipeline::new(program.executable.clone(), self.services.clone()));
        let dataplane = match &self.dataplane {
            Some(dataplane) => dataplane.install(scope, pipeline).map(|()| dataplane.clone()),
            None => {
                let (cpus, telemetry) =
                    (self.shared.options.cpus.clone().unwrap_or_default(), self.shared.telemetry.clone());
                let config =
                    Config { may_grow: cpus.is_empty(), cpus, polling, is_persistent: true, telemetry };
                DataPlane::new(config, scope, pipeline).map(Arc::new)
            }
        }?;
        dataplane.add_ports(opened)?;
        self.dataplane.insert(dataplane).start(|_| Vec::new())?;
        Ok(ports)
    }

    fn close(&mut self, index: u32) -> Result<(), Failure> {
        let was_served = self.by_index.remove(&index).is_some_and(|attachment| attachment.ports.is_ok());
        if !self.by_index.values().any(|attachment| attachment.ports.is_ok()) {
            return Ok(self.dataplane.take().map_or(Ok(()), |dataplane| dataplane.join())?);
        }
        self.dataplane.iter().filter(|_| was_served).for_each(|dataplane| dataplane.remove_interface(index));
        Ok(())
    }

    /// Makes the workers do for one interface what its XDP program stands for.
    fn follow(&mut self, index: u32, thoroughly: bool) -> Result<(), Failure> {
        let interface = match self.netlink.interface(index) {
            Err(PortError::NoInterface(_)) => return self.close(index),
            other => other?,
        };
        let served = |Attached { id, is_generic }| Some((self.shared.registry.program(id)?, is_generic));
        let Some((program, is_generic)) = interface.program.and_then(served) else {
            return self.close(index);
        };
        let known = self.by_index.get(&index).filter(|_| !thoroughly).map(|present| &present.form);
        let form = Form::new(&self.netlink, &interface, is_generic, &program, known);
        let mut known_failure = None;
        match self.by_index.get_mut(&index).filter(|present| present.form == form) {
            Some(Attachment { program: present, ports: Ok(_), .. }) if present.id == program.id => {
                return Ok(());
            }
            Some(Attachment { program: present, ports: Ok(ports), .. }) => {
                // If the new program cannot reach these sockets, opening others will say why.
                if let Ok(()) = ports.connect(index, &program) {
                    let pipeline = Pipeline::new(program.executable.clone(), self.services.clone());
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
        self.close(index)?;
        let name = interface.name.clone();
        let ports = self.open(interface, &form, &program).map_err(|why| (why.to_string(), Instant::now()));
        if let Some((why, _)) = ports.as_ref().err().filter(|(why, _)| Some(why) != known_failure.as_ref()) {
            log::error!(
                "{}: its XDP program cannot run, so its frames are dropped: {why}",
                uxdp_core::Plain(&name)
            );
        }
        self.by_index.insert(index, Attachment { name, form, program, ports });
        Ok(())
    }

    /// Follows the interfaces that it has, and with `thoroughly` all others too.
    fn reconcile(&mut self, thoroughly: bool) {
        let found = thoroughly.then(|| self.netlink.with_programs()).into_iter().flatten().flatten();
        let indices: BTreeSet<_> =
            self.by_index.keys().copied().chain(found).filter(|_| !self.is_closed).collect();
        let shared = self.shared.clone();
        let _alone = shared.devices.lock();
        if let Some(dataplane) = self.dataplane.take_if(|dataplane| dataplane.wait_for_stop(Duration::ZERO)) {
            // A worker has panicked. Every interface is opened again, by new workers.
            dataplane.join().unwrap_or_else(|error| log::error!("{error}"));
            self.by_index.clear();
        }
        for index in indices {
            self.follow(index, thoroughly).unwrap_or_else(|error| log::error!("{error}"));
        }
    }

    /// Takes a steering program off its interface, unless a link holds it there.
    fn detach(&self, index: u32, attachment: &Attachment) -> io::Result<()> {
        let steering = sys::open_by_id(sys::PROG_GET_FD_BY_ID, attachment.program.id)?;
        let by_netlink =
            self.netlink.swap_program(index, attachment.form.is_generic, [Some(steering.as_fd()), None]);
        by_netlink.or_else(|_| kernel::detach_links(attachment.program.id))
    }
}

impl Namespace {
    pub fn start(shared: &Arc<Shared>, file: File, identity: u64) -> io::Result<Arc<Self>> {
        let start = || {
            let (options, services) =
                (&shared.options, Arc::new(shared.registry.services.for_another_network()));
            let attachments = Attachments {
                shared: shared.clone(),
                services: services.clone(),
                netlink: Netlink::new().map_err(io::Error::other)?,
                dataplane: None,
                by_index: BTreeMap::new(),
                is_closed: false,
            };
            let namespace = Arc::new(Self {
                file: file.try_clone()?,
                identity,
                services,
                dispatch: Arc::new(DispatchTable::new(options.fails_closed.unwrap_or(false))?),
                attachments: attachments.into(),
            });
            let (events, weak) =
                (Notifications::subscribe(&[libc::RTNLGRP_LINK])?, Arc::downgrade(&namespace));
            std::thread::Builder::new().name("uxdp-netns".into()).spawn(move || watch(&events, &weak))?;
            Ok(namespace)
        };
        in_namespace(&file, start)?
    }

    /// Starts what these programs need of the namespace, such as its routes.
    pub fn prepare(&self, programs: &[Arc<ServedProgram>]) -> io::Result<()> {
        let prepare = |program: &Arc<ServedProgram>| self.services.prepare(program.executable.program());
        in_namespace(&self.file, || programs.iter().try_for_each(prepare))?
    }

    /// Catches up with the kernel. When it returns, the workers serve what is attached.
    pub fn settle(&self) {
        let settled = in_namespace(&self.file, || self.attachments.lock().reconcile(true));
        // A failure is logged, and the work goes on.
        _ = settled.inspect_err(|error| log::error!("cannot enter a network namespace: {error}"));
    }

    pub fn is_in_use(&self) -> bool {
        self.attachments.try_lock().is_none_or(|attachments| !attachments.by_index.is_empty())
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
        let describe = |Attachment { name, program, ports, .. }: &Attachment| InterfaceStatus {
            name: name.clone(),
            program: program.name().into(),
            error: ports.as_ref().err().map(|(why, _)| why.clone()),
        };
        self.attachments.lock().by_index.values().map(describe).collect()
    }

    /// Returns every interface to the kernel, for good.
    pub fn close(&self) {
        // If the namespace cannot be entered, its programs stay attached.
        _ = in_namespace(&self.file, || {
            let mut attachments = self.attachments.lock();
            for (index, attachment) in &attachments.by_index {
                let warn = |error: &_| {
                    log::warn!("cannot detach from {}: {error}", uxdp_core::Plain(&attachment.name))
                };
                // A failure is logged, and the work goes on.
                _ = attachments.detach(*index, attachment).inspect_err(warn);
            }
            attachments.reconcile(false);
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
