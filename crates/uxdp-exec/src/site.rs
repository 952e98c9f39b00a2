//! A network namespace in which programs may be attached, and its workers.
//!
//! Attaching by netlink is no `bpf(2)` call, and a link ends without one. So a site compares what
//! the kernel's interfaces have with what it serves, whenever either may have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use uxdp::hosting::Plane;
use uxdp::{Needs, PortError};
use uxdp_core::kernel::sys;
use uxdp_core::netlink::Notifications;
use uxdp_io::{Attached, Interface, Netlink, PortList, Queues, Route};
use uxdp_vm::Services;

use crate::instance::Instance;
use crate::kernel;
use crate::namespaces::in_namespace;
use crate::registry::ServedProgram;
use crate::switchboard::{Connection, Switchboard};

/// How often all interfaces are read without cause, and one that could not be served is tried again.
const PATIENCE: Duration = Duration::from_secs(2);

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
            has_fragments: interface.is_jumbo() && program.compiled.takes_fragments(),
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

fn open_ports(
    instance: &Instance,
    interface: &Interface,
    needs: Needs,
) -> Result<(PortList, Route), PortError> {
    #[cfg(feature = "dpdk")]
    if instance.options.dpdk {
        return uxdp_io::open_diverted(interface, &instance.options.policy(), needs);
    }
    uxdp_io::open_sockets(interface, &instance.options.policy(), needs)
}

impl Ports {
    fn connect(&mut self, ifindex: u32, program: &ServedProgram) -> io::Result<()> {
        let switchboard = &program.site.switchboard;
        if !self.connections.iter().any(|known| Arc::ptr_eq(&known.switchboard, switchboard)) {
            self.connections.extend(switchboard.connect(ifindex, &self.route)?);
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
        form: &Form,
        program: &ServedProgram,
    ) -> Result<Ports, Failure> {
        let index = interface.index;
        let polling = instance.options.polling.unwrap_or_default();
        let needs = Needs::new(1, form.has_fragments, polling, program.compiled.may_pass());
        let (opened, route) = open_ports(instance, &interface, needs)?;
        let mut ports = Ports { route, connections: Vec::new() };
        ports.connect(index, program)?;
        self.plane.add(index, program.compiled.clone(), opened)?;
        Ok(ports)
    }

    fn close(&mut self, index: u32) -> Result<(), Failure> {
        let was_served = self.by_index.remove(&index).is_some_and(|attachment| attachment.ports.is_ok());
        Ok(if was_served { self.plane.remove(index) } else { Ok(()) }?)
    }

    /// Makes the workers do for one interface what its XDP program stands for.
    fn follow(&mut self, instance: &Instance, index: u32, thoroughly: bool) -> Result<(), Failure> {
        let interface = match self.netlink.interface(index) {
            Err(PortError::NoInterface(_)) => return self.close(index),
            other => other?,
        };
        let served = |Attached { id, is_generic }| Some((instance.registry.program(id)?, is_generic));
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
            self.open(instance, interface, &form, &program).map_err(|why| (why.to_string(), Instant::now()));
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
        let outcomes: Vec<_> =
            indices.into_iter().map(|index| self.follow(instance, index, thoroughly)).collect();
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
        let by_netlink =
            self.netlink.swap_program(index, attachment.form.is_generic, [Some(stand_in.as_fd()), None]);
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
                (Notifications::subscribe(&[libc::RTNLGRP_LINK])?, instance.clone(), Arc::downgrade(&site));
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
            programs.find_map(|attached| instance.registry.program(attached.id))
        };
        in_namespace(namespace, look).is_ok_and(|found| found.is_some())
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

fn watch(instance: &Instance, events: &Notifications, site: &Weak<Site>) {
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
