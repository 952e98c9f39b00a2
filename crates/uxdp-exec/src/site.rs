//! A network namespace in which programs may be attached, and its workers.
//!
//! Attaching by netlink is no `bpf(2)` call, and a link ends without one. So a site compares what
//! the kernel's interfaces have with what it serves, whenever either may have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use uxdp::hosting::Plane;
use uxdp::{Needs, PortError};
use uxdp_core::kernel::sys;
use uxdp_core::netlink::Socket;
use uxdp_io::{Interface, Netlink, PortList};
use uxdp_vm::Services;

use crate::instance::Instance;
use crate::kernel;
use crate::namespaces::in_namespace;
use crate::registry::ServedProgram;
use crate::switchboard::{Connection, Switchboard};

/// How often all interfaces are read without cause, and one that could not be served is tried again.
const PATIENCE: Duration = Duration::from_secs(2);

/// What the ports were opened for: the generic hook, the queues, and whether frames have fragments.
type Form = (bool, u32, bool);

struct Attachment {
    name: String,
    form: Form,
    program: Arc<ServedProgram>,
    /// Or why the interface is not served, and since when.
    ports: Result<Ports, (String, Instant)>,
}

struct Ports {
    sockets: Vec<OwnedFd>,
    connections: Vec<Connection>,
}

struct Attachments {
    netlink: Netlink,
    plane: Plane,
    by_index: BTreeMap<u32, Attachment>,
    is_closed: bool,
}

pub struct Site {
    namespace: File,
    /// The namespace's inode.
    pub identity: u64,
    pub services: Arc<Services>,
    pub switchboard: Arc<Switchboard>,
    attachments: Mutex<Attachments>,
}

fn open_ports(instance: &Instance, interface: Interface, fragments: bool) -> Result<PortList, PortError> {
    let needs = Needs::new(1, fragments, instance.options.polling.unwrap_or_default());
    #[cfg(feature = "dpdk")]
    if instance.options.dpdk {
        return uxdp_io::open_diverted(interface, needs);
    }
    uxdp_io::open_sockets(interface, needs)
}

impl Ports {
    fn connect(&mut self, ifindex: u32, program: &ServedProgram) -> io::Result<()> {
        let switchboard = &program.site.switchboard;
        if !self.connections.iter().any(|known| Arc::ptr_eq(&known.switchboard, switchboard)) {
            self.connections.push(switchboard.connect(ifindex, &self.sockets)?);
        }
        Ok(())
    }
}

type Failure = Box<dyn std::error::Error>;

impl Attachments {
    fn open(
        &mut self,
        instance: &Instance,
        interface: Interface,
        form: Form,
        program: &ServedProgram,
    ) -> Result<Ports, Failure> {
        let index = interface.index;
        let opened = open_ports(instance, interface, form.2)?;
        let sockets = opened.iter().filter(|_| !instance.options.dpdk).filter_map(|port| port.descriptor());
        let sockets = sockets.map(|socket| socket.try_clone_to_owned()).collect::<io::Result<_>>()?;
        let mut ports = Ports { sockets, connections: Vec::new() };
        ports.connect(index, program)?;
        self.plane.add(index, program.compiled.clone(), opened)?;
        Ok(ports)
    }

    fn close(&mut self, index: u32) -> Result<(), Failure> {
        let was_served = self.by_index.remove(&index).is_some_and(|attachment| attachment.ports.is_ok());
        Ok(if was_served { self.plane.remove(index) } else { Ok(()) }?)
    }

    /// Makes the workers do for one interface what its XDP program stands for.
    fn follow(&mut self, instance: &Instance, index: u32) -> Result<(), Failure> {
        let interface = match self.netlink.interface(index) {
            Err(PortError::NoInterface(_)) => return self.close(index),
            other => other?,
        };
        let served =
            interface.program.and_then(|(id, generic)| Some((instance.registry.program(id)?, generic)));
        let Some((program, generic)) = served else { return self.close(index) };
        let form = (generic, interface.queues, interface.is_jumbo() && program.compiled.takes_fragments());
        let mut known_failure = None;
        match self.by_index.get_mut(&index).filter(|present| present.form == form) {
            Some(Attachment { program: present, ports: Ok(_), .. }) if present.id == program.id => {
                return Ok(());
            }
            Some(Attachment { program: present, ports: Ok(ports), .. }) => {
                // If the new program cannot reach these sockets, opening others will say why.
                if let Ok(()) = ports.connect(index, &program) {
                    // SAFETY: the form is the same, so if the ports have fragments the program takes them.
                    unsafe { self.plane.replace(index, program.compiled.clone()) }?;
                    *present = program;
                    return Ok(());
                }
            }
            Some(Attachment { program: present, ports: Err((why, since)), .. })
                if present.id == program.id =>
            {
                if since.elapsed() < PATIENCE {
                    return Ok(());
                }
                known_failure = Some(why.clone());
            }
            _ => {}
        }
        self.close(index)?;
        let name = interface.name.clone();
        let ports =
            self.open(instance, interface, form, &program).map_err(|why| (why.to_string(), Instant::now()));
        if let Some((why, _)) = ports.as_ref().err().filter(|(why, _)| Some(why) != known_failure.as_ref()) {
            log::error!(
                "{}: its XDP program cannot run, so its frames are dropped: {why}",
                uxdp::Plain(&name)
            );
        }
        self.by_index.insert(index, Attachment { name, form, program, ports });
        Ok(())
    }

    /// Follows the interfaces that it has, and with `thoroughly` all others too.
    fn reconcile(&mut self, instance: &Instance, thoroughly: bool) {
        let found = thoroughly.then(|| self.netlink.with_programs()).into_iter().flatten().flatten();
        let indices: BTreeSet<_> =
            self.by_index.keys().copied().chain(found).filter(|_| !self.is_closed).collect();
        // DPDK's devices are added and removed by one thread at a time.
        let _alone = instance.devices.lock();
        let outcomes: Vec<_> = indices.into_iter().map(|index| self.follow(instance, index)).collect();
        let revived = self.plane.revive().map_err(Failure::from);
        outcomes
            .into_iter()
            .chain([revived])
            .filter_map(Result::err)
            .for_each(|error| log::error!("{error}"));
    }

    /// Takes a stand-in off its interface, unless a link holds it there.
    fn detach(&self, index: u32, attachment: &Attachment) -> io::Result<()> {
        let stand_in = sys::open_by_id(sys::PROG_GET_FD_BY_ID, attachment.program.id)?;
        let by_netlink = self.netlink.swap_program(index, attachment.form.0, [Some(stand_in.as_fd()), None]);
        by_netlink.or_else(|_| kernel::detach_links(attachment.program.id))
    }
}

impl Site {
    pub fn start(instance: &Arc<Instance>, namespace: File, identity: u64) -> io::Result<Arc<Self>> {
        let start = || {
            let (options, services) =
                (&instance.options, Arc::new(instance.registry.services.for_another_network()));
            let (cpus, polling) =
                (options.cpus.clone().unwrap_or_default(), options.polling.unwrap_or_default());
            let attachments = Attachments {
                netlink: Netlink::new().map_err(io::Error::other)?,
                plane: Plane::new(services.clone(), instance.ledger.clone(), cpus, polling),
                by_index: BTreeMap::new(),
                is_closed: false,
            };
            let site = Arc::new(Self {
                namespace: namespace.try_clone()?,
                identity,
                services,
                switchboard: Arc::new(Switchboard::new(options.fails_closed.unwrap_or(false))?),
                attachments: attachments.into(),
            });
            let (events, instance, weak) =
                (Socket::subscribed(&[libc::RTNLGRP_LINK])?, instance.clone(), Arc::downgrade(&site));
            std::thread::Builder::new()
                .name("uxdp-site".into())
                .spawn(move || watch(&instance, &events, &weak))?;
            Ok(site)
        };
        in_namespace(&namespace, start)?
    }

    /// Starts what these programs need of the namespace, such as its routes.
    pub fn prepare(&self, programs: &[Arc<ServedProgram>]) -> io::Result<()> {
        let prepare =
            |program: &Arc<ServedProgram>| uxdp::hosting::prepare(&program.compiled, &self.services);
        in_namespace(&self.namespace, || programs.iter().try_for_each(prepare))?
    }

    /// Catches up with the kernel. When it returns, the workers serve what is attached.
    pub fn settle(&self, instance: &Instance) {
        let settled = in_namespace(&self.namespace, || self.attachments.lock().reconcile(instance, true));
        let _only_logged =
            settled.inspect_err(|error| log::error!("cannot enter a network namespace: {error}"));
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
    pub fn is_needed(instance: &Instance, namespace: &File) -> bool {
        let look = || {
            let netlink = Netlink::new().ok()?;
            let mut programs = netlink
                .with_programs()
                .ok()?
                .into_iter()
                .filter_map(|index| netlink.interface(index).ok()?.program);
            programs.find_map(|(id, _)| instance.registry.program(id))
        };
        in_namespace(namespace, look).is_ok_and(|found| found.is_some())
    }

    pub fn has_failed(&self, ifindex: u32) -> bool {
        self.attachments.lock().by_index.get(&ifindex).is_some_and(|attachment| attachment.ports.is_err())
    }

    /// Keeps the workers as they are while the result lives.
    pub fn plane(&self) -> impl std::ops::Deref<Target = Plane> {
        MutexGuard::map(self.attachments.lock(), |attachments| &mut attachments.plane)
    }

    pub fn report(&self) -> Vec<Value> {
        let describe = |Attachment { name, program, ports, .. }: &Attachment| json!({ "name": name, "program": program.compiled.name(), "error": ports.as_ref().err().map(|(why, _)| why) });
        self.attachments.lock().by_index.values().map(describe).collect()
    }

    /// Returns every interface to the kernel, for good.
    pub fn close(&self, instance: &Instance) {
        let _or_left_attached = in_namespace(&self.namespace, || {
            let mut attachments = self.attachments.lock();
            for (index, attachment) in &attachments.by_index {
                let warn =
                    |error: &_| log::warn!("cannot detach from {}: {error}", uxdp::Plain(&attachment.name));
                let _only_logged = attachments.detach(*index, attachment).inspect_err(warn);
            }
            attachments.reconcile(instance, false);
            attachments.is_closed = true;
        });
    }
}

fn watch(instance: &Instance, events: &Socket, site: &Weak<Site>) {
    let mut read_all = Instant::now();
    loop {
        let mut has_changed = read_all.elapsed() > PATIENCE;
        events.wait(|_, _| has_changed = true);
        let Some(site) = site.upgrade() else { return };
        site.attachments.lock().reconcile(instance, has_changed);
        if has_changed {
            read_all = Instant::now();
        }
    }
}
