//! Starts the devices of one [`Dpdk`], and joins each to the host.

use std::sync::Arc;

use uxdp_core::Packet;

use super::device::{SOCKET_RING_SIZE, Started};
use super::monitor::{Monitor, Watched};
use super::queue::Queue;
use super::registry::{self, Pool};
use super::{Dpdk, eal};
use crate::kernel::{Interface, Netlink, Takeover, Tap};
use crate::{Counters, Needs, PortError, PortList, ZeroCopy};

/// The largest MTU of a kernel interface. Each frame takes a buffer of this size.
const MAX_MTU: u32 = 16000;

/// How a port is joined to the host.
pub enum Host {
    /// Through the kernel interface that it serves, by its place in [`Ports::takeovers`].
    Interface(usize),
    /// It is DPDK's own, with a TAP device if one could be made.
    Own(Arc<Watched>, Option<Box<Tap>>),
}

/// All the running devices. Frames move between them, so they end together, in the order of these fields.
#[derive(Default)]
pub struct Ports {
    monitor: Option<Monitor>,
    /// One for each device, and so are the pools.
    pub hosts: Vec<Host>,
    pub devices: Vec<Started>,
    pub pools: Vec<Pool>,
    pub takeovers: Vec<Takeover>,
}

impl Drop for Ports {
    fn drop(&mut self) {
        self.takeovers.iter().for_each(Takeover::abandon);
        self.monitor = None;
        let _alone = registry::configuration_lock();
        self.hosts.clear();
        self.devices.clear();
    }
}

/// The room that a packet socket's ring needs for a frame.
fn slot_size(interface: &Interface) -> u32 {
    (interface.mtu + 128).next_multiple_of(4096)
}

/// The interface that a device must be on to serve one that was taken over.
fn front(takeover: &Takeover) -> &Interface {
    takeover.proxy.as_ref().map_or(&takeover.interface, |(proxy, _)| &proxy.tap.interface)
}

/// Adds the virtual devices that serve an interface.
fn plug(takeover: &Takeover) -> Result<(), PortError> {
    let (interface, name) = (&takeover.members[0].interface, &front(takeover).name);
    if takeover.proxy.is_some() {
        if interface.mtu > MAX_MTU {
            let why = format!("its MTU is above {MAX_MTU}; lower it, or use AF_XDP");
            return Err(PortError::because(format!("run DPDK on {interface}"), why));
        }
        let (number, size) = (registry::unique_number(), slot_size(interface));
        return eal::plug(&format!(
            "net_af_packet_uxdp{number},iface={name},blocksz={size},framesz={size},framecnt={SOCKET_RING_SIZE},qdisc_bypass=0"
        ));
    }
    if interface.queues.receive > interface.queues.transmit {
        let why = "with a program attached it has queues that cannot send; leave out --dpdk, or add `--xdp-mode generic`";
        return Err(PortError::because(format!("run DPDK on {interface}"), why));
    }
    // Behind generic XDP some drivers accept zero-copy, and then never transmit.
    let copy =
        if takeover.is_generic || takeover.policy.zero_copy == ZeroCopy::Off { ",force_copy=1" } else { "" };
    // The driver counts only paired queues, so any others need a device each.
    let count = if interface.queues.are_paired { interface.queues.receive } else { 1 };
    (0..interface.queues.receive).step_by(count as usize).try_for_each(|first| {
        let number = registry::unique_number();
        eal::plug(&format!(
            "net_af_xdp_uxdp{number},iface={name},start_queue={first},queue_count={count},busy_budget=0{copy}"
        ))
    })
}

/// The first `uxdpN` that no other port has, with the port's address.
fn host_tap(device: &Started, mtu: Option<u32>) -> std::io::Result<Tap> {
    let is_taken = |error: &std::io::Error| matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EINVAL));
    let mut attempts = (0..1024).map(|number| Tap::open(&format!("uxdp{number}")));
    let tap = attempts
        .find(|attempt| !attempt.as_ref().is_err_and(is_taken))
        .ok_or(std::io::ErrorKind::ResourceBusy)??;
    let (netlink, index) = (Netlink::new().map_err(std::io::Error::other)?, tap.interface.index);
    // A virtual device may have no valid address.
    _ = netlink.set(index, |link| _ = link.push_address(&device.mac));
    if let Some(mtu) = mtu {
        netlink.set(index, |link| _ = link.push_mtu(mtu))?;
    }
    netlink.raise_quietly(index)?;
    Ok(tap)
}

impl Ports {
    /// Gives the host frames that came in through a device, and counts them.
    pub fn pass(&self, device: usize, packets: &[Packet<'_>], counters: &Counters) {
        match &self.hosts[device] {
            Host::Interface(place) => self.takeovers[*place].pass(0, packets, counters),
            Host::Own(_, tap) => Tap::pass(tap.as_deref(), packets, true, counters),
        }
    }

    /// The place of the takeover that a device serves. An AF_XDP device of the user's own gets one now.
    fn place_of(&mut self, device: usize, dpdk: &Dpdk, needs: Needs) -> Result<Option<usize>, PortError> {
        let device = &self.devices[device];
        let place = self.takeovers.iter().position(|takeover| front(takeover).index == device.if_index);
        if place.is_none() && device.is_af_xdp() {
            let takeover = Takeover::with_steering(
                &Netlink::new()?.interface(device.if_index)?,
                &dpdk.policy,
                needs,
                true,
            )?;
            if let Some((_, why)) = &takeover.proxy {
                return Err(PortError::because(
                    format!("take over {}", takeover.interface),
                    format!("{why}; name it with --iface"),
                ));
            }
            self.takeovers.push(takeover);
            return Ok(Some(self.takeovers.len() - 1));
        } else if place.is_none() && dpdk.policy.steer.is_some() {
            let why = "the kernel never sees its frames; steering needs a kernel interface";
            return Err(PortError::because(format!("steer {device}"), why));
        }
        Ok(place)
    }

    fn start(&mut self, dpdk: &Dpdk, needs: Needs) -> Result<(), PortError> {
        let places = (0..self.devices.len())
            .map(|device| self.place_of(device, dpdk, needs))
            .collect::<Result<Vec<_>, _>>()?;
        for (device, place) in self.devices.iter_mut().zip(&places) {
            match place.map(|place| &self.takeovers[place]) {
                Some(takeover) if takeover.proxy.is_some() => {
                    device.use_packet_socket(slot_size(&takeover.interface) as u16)
                }
                Some(_) => {}
                None => device.choose_mtu(dpdk.mtu, needs.fragments)?,
            }
            if needs.has_application {
                device.offload_checksums();
            }
            self.pools.push(device.make_pool(needs.workers)?);
        }
        for (place, takeover) in self.takeovers.iter_mut().enumerate() {
            let own =
                self.devices.iter_mut().zip(&self.pools).zip(&places).filter(|(_, at)| **at == Some(place));
            let start = || own.into_iter().try_for_each(|((device, pool), _)| device.start(pool));
            // DPDK's AF_XDP driver attaches a program of its own, and only where there is none.
            if takeover.proxy.is_none() { takeover.aside(start) } else { start() }?;
        }
        for ((device, pool), place) in self.devices.iter_mut().zip(&self.pools).zip(places) {
            self.hosts.push(match place {
                Some(place) => Host::Interface(place),
                None => {
                    device.start(pool)?;
                    let tap = host_tap(device, dpdk.mtu).inspect_err(|error| {
                        log::warn!(
                            "{device}: passed frames will be lost, because there is no TAP device: {error}"
                        );
                    });
                    Host::Own(
                        Watched::new(device.id, device.limits(dpdk.mtu.is_some())).into(),
                        tap.ok().map(Box::new),
                    )
                }
            });
        }
        let watched = self
            .hosts
            .iter()
            .filter_map(|host| if let Host::Own(port, _) = host { Some(port.clone()) } else { None });
        self.monitor = Some(Monitor::start(watched.collect())?);
        (0..self.takeovers.len()).try_for_each(|place| self.serve(place))
    }

    /// Has the kernel send an interface's frames to its devices.
    fn serve(&self, place: usize) -> Result<(), PortError> {
        let takeover = &self.takeovers[place];
        let own = self
            .devices
            .iter()
            .zip(&self.hosts)
            .filter(|(_, host)| matches!(host, Host::Interface(at) if *at == place));
        let devices: Vec<_> = own.map(|(device, _)| device).filter(|device| device.is_af_xdp()).collect();
        let (interface, sockets) =
            (&takeover.members[0].interface, devices.iter().flat_map(|device| &device.sockets));
        let (served, queues) = (sockets.clone().count(), interface.queues.receive as usize);
        if takeover.proxy.is_none() && served != queues {
            let why = format!("DPDK serves {served} of its {queues} queues; name it with --iface");
            return Err(PortError::because(format!("take over {interface}"), why));
        }
        if takeover.policy.zero_copy == ZeroCopy::On
            && (devices.is_empty() || !devices.iter().all(|device| device.is_zero_copy()))
        {
            let why = "DPDK got copy mode; without --dpdk, uxdp gives the driver's reason";
            return Err(PortError::because(format!("get zero-copy on {interface}"), why));
        }
        takeover.serve((0..).zip(sockets).map(|(queue, socket)| (0, queue, socket)), true)
    }

    /// A port's index in programs, and what the log says of its way to the host.
    fn identity(&self, device: &Started, host: &Host) -> (u32, String) {
        match host {
            Host::Interface(place) => {
                let takeover = &self.takeovers[*place];
                let mode = match &takeover.proxy {
                    Some((_, why)) => format!(", because {why}"),
                    None => format!(", in {} mode", if device.is_zero_copy() { "zero-copy" } else { "copy" }),
                };
                (takeover.interface.index, format!(", for {}{mode}", takeover.interface))
            }
            // The kernel's routes name the interface that this driver listens on.
            Host::Own(..) if device.is_af_packet() => (device.if_index, String::new()),
            Host::Own(_, Some(tap)) => {
                let interface = &tap.interface;
                (interface.index, format!("; the host has it as {interface}, ifindex {}", interface.index))
            }
            Host::Own(_, None) => (u32::from(device.id) + 1, String::new()),
        }
    }

    fn into_queues(self, needs: Needs) -> PortList {
        let (ports, mut queues) = (Arc::new(self), PortList::new());
        for (index, (device, host)) in ports.devices.iter().zip(&ports.hosts).enumerate() {
            let ((ifindex, host), plural) =
                (ports.identity(device, host), if device.queues == 1 { "" } else { "s" });
            log::info!("{device}: {} with {} queue{plural}{host}", device.driver, device.queues);
            for queue in 0..device.queues {
                let earlier = queues
                    .iter()
                    .filter(|port| port.origin().is_some_and(|origin| origin.0 == ifindex))
                    .count();
                queues.push(Box::new(Queue::new(
                    ports.clone(),
                    index,
                    queue,
                    (ifindex, earlier as u32),
                    needs,
                )));
            }
        }
        queues
    }
}

/// Opens the devices that `dpdk` has arguments for, and those that serve these interfaces.
pub fn open(dpdk: &Dpdk, takeovers: Vec<Takeover>, needs: Needs) -> Result<PortList, PortError> {
    // Before the lock, which dropping it takes.
    let mut ports = Ports::default();
    ports.takeovers = takeovers;
    let alone = registry::configuration_lock();
    registry::forget_closed_devices();
    let added = eal::start(eal::Arguments { given: &dpdk.args, has_interfaces: !ports.takeovers.is_empty() })
        .and_then(|()| ports.takeovers.iter().try_for_each(plug));
    // Also after an error, so that what was added is closed again.
    let devices: Vec<_> = registry::claim_free_ports().into_iter().map(Started::new).collect();
    added?;
    ports.devices = devices.into_iter().collect::<Result<_, _>>()?;
    if ports.devices.is_empty() {
        return Err(eal::no_ports());
    }
    ports.start(dpdk, needs)?;
    drop(alone);
    Ok(ports.into_queues(needs))
}
