//! DPDK: its environment, its devices and their queues.

mod device;
mod eal;
mod mbuf;
mod queue;

use std::sync::Arc;

use uxdp_dpdk_sys as sys;

use crate::kernel::{Interface, Netlink, Policy, Takeover, Tap};
use crate::{Device, Needs, OnExit, Port, PortError, PortList, Steer};
use device::{Pool, Started};
use queue::Queue;

/// What a program that takes fragments is given on a device of DPDK's own.
const JUMBO_MTU: u32 = 9000;
/// The largest MTU of a kernel interface. Each frame takes a buffer of this size.
const MAX_MTU: u32 = 16000;

/// Every port that DPDK finds, with a queue for each worker where the device has them. The host
/// gets a TAP device for each, `uxdp0` and so on, whose index is the port's in programs.
///
/// DPDK starts once in a process, so the first arguments are the ones that count.
#[derive(Clone, Debug, Default)]
pub struct Dpdk {
    args: Vec<String>,
    interfaces: Vec<String>,
    policy: Policy,
}

impl Dpdk {
    /// DPDK with default arguments. Without huge pages it serves only virtual devices.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds arguments for DPDK's EAL, such as `-a 0000:3b:00.0` or `--vdev net_null0`.
    pub fn eal_args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Adds a kernel interface, through DPDK's `net_af_xdp` driver, or, if it has jumbo frames, through one queue of
    /// `net_af_packet`. The host keeps the interface, and needs no TAP device for it.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.interfaces.push(name.into());
        self
    }

    /// Takes only this traffic from the kernel's interfaces. The rest never leaves the kernel.
    pub fn steer(mut self, steer: Steer) -> Self {
        self.policy.steer = Some(steer);
        self
    }

    /// Says what becomes of the traffic of the kernel's interfaces if the process dies.
    pub fn on_exit(mut self, on_exit: OnExit) -> Self {
        self.policy.on_exit = on_exit;
        self
    }

    fn named(&self) -> impl Iterator<Item = Interface> {
        self.interfaces.iter().filter_map(|name| Interface::find(name).ok())
    }
}

/// The room that a packet socket's ring needs for a frame.
fn slot_size(interface: &Interface) -> u32 {
    (interface.mtu + 128).next_multiple_of(4096)
}

/// The arguments of a `net_af_packet` device for an interface.
fn packet_device(takeover: &mut Takeover) -> Result<String, PortError> {
    let (interface, size) = (&takeover.interface, slot_size(&takeover.interface));
    if interface.mtu > MAX_MTU {
        return Err(PortError::because(
            format!("run DPDK on {interface}"),
            format!("its MTU is above {MAX_MTU}; lower it, or use AF_XDP"),
        ));
    }
    let (name, count) = (&takeover.make_stand_in()?.name, device::SOCKET_RING_SIZE);
    Ok(format!("iface={name},blocksz={size},framesz={size},framecnt={count},qdisc_bypass=0"))
}

/// The virtual devices that serve an interface.
fn virtual_devices(takeover: &mut Takeover) -> Result<Vec<String>, PortError> {
    let interface = &takeover.interface.clone();
    let Interface { name, index, queues, .. } = interface;
    // DPDK's AF_XDP driver takes only frames of one buffer.
    if interface.is_jumbo() {
        return Ok(vec![format!("--vdev=net_af_packet_uxdp{index},{}", packet_device(takeover)?)]);
    }
    // The driver counts only paired queues, so any others need a device each.
    let count = if interface.paired { *queues } else { 1 };
    let device = |first| {
        format!(
            "--vdev=net_af_xdp_uxdp{index}_{first},iface={name},start_queue={first},queue_count={count},busy_budget=0"
        )
    };
    Ok((0..*queues).step_by(count as usize).map(device).collect())
}

/// How a port's frames reach the host.
enum Host {
    /// Through the kernel interface that it serves, by its place in [`Ports::takeovers`].
    Interface(usize),
    Tap(Option<Tap>),
}

/// All the running devices. Frames move between them, so they end together, in the order of these fields.
struct Ports {
    devices: Vec<(Started, Host)>,
    pools: Vec<Pool>,
    _plugged: Option<eal::Plugged>,
    takeovers: Vec<Takeover>,
}

impl Drop for Ports {
    fn drop(&mut self) {
        self.takeovers.iter().for_each(Takeover::abandon);
    }
}

impl Ports {
    fn add(&mut self, id: u16, needs: Needs, policy: &Policy) -> Result<(), PortError> {
        let mut device = Started::new(id)?;
        let mut place = self.takeovers.iter().position(|takeover| takeover.front().index == device.if_index);
        if place.is_none() && device.is_af_xdp() {
            place = Some(self.takeovers.len());
            self.takeovers.push(Takeover::begin(Netlink::new()?.interface(device.if_index)?, policy)?);
        }
        let is_first = !self.devices.iter().any(|(other, _)| other.if_index == device.if_index);
        match place.map(|place| &self.takeovers[place]) {
            // DPDK attaches a program of its own for a moment, and only where there is none.
            Some(takeover) if device.is_af_xdp() && is_first => takeover.clear_program()?,
            Some(_) if device.is_af_xdp() => {}
            Some(takeover) => device.use_packet_socket(slot_size(&takeover.interface) as u16),
            None if policy.steer.is_some() => {
                let why = "the kernel never sees its frames; steering needs a kernel interface";
                return Err(PortError::because(format!("steer {device}"), why));
            }
            None => {}
        }
        device.start(
            needs.workers,
            if needs.fragments && place.is_none() { JUMBO_MTU } else { 0 },
            &mut self.pools,
        )?;
        let host = place.map_or_else(|| Host::Tap(host_tap(&device)), Host::Interface);
        self.devices.push((device, host));
        Ok(())
    }

    /// Has the kernel send each interface's frames to its devices.
    fn steer(&mut self, needs: Needs) -> Result<(), PortError> {
        for (place, takeover) in self.takeovers.iter_mut().enumerate() {
            let own =
                self.devices.iter().filter(|(_, host)| matches!(host, Host::Interface(at) if *at == place));
            let sockets: Vec<_> = own.clone().flat_map(|(device, _)| &device.sockets).collect();
            match own.clone().next() {
                Some((device, _)) if !device.is_af_xdp() => {
                    takeover.divert().and_then(|()| takeover.clear_program())?
                }
                Some(_) if sockets.len() == takeover.interface.queues as usize => {
                    _ = takeover.steer(&sockets)?
                }
                _ => {
                    let Interface { queues, .. } = takeover.interface;
                    let why =
                        format!("DPDK serves {} of its {queues} queues; name it with --iface", sockets.len());
                    return Err(PortError::because(format!("take over {}", takeover.interface), why));
                }
            }
            takeover.warn_of_jumbo_frames(needs.fragments);
        }
        Ok(())
    }

    fn into_queues(self, needs: Needs) -> PortList {
        let (ports, mut queues) = (Arc::new(self), PortList::new());
        for (index, (device, host)) in ports.devices.iter().enumerate() {
            let (ifindex, host) = match host {
                Host::Interface(place) => (
                    ports.takeovers[*place].interface.index,
                    format!(", for {}", ports.takeovers[*place].interface),
                ),
                // The kernel's routes name the interface that this driver listens on.
                Host::Tap(_) if device.driver == "net_af_packet" => (device.if_index, String::new()),
                Host::Tap(Some(Tap { interface, .. })) => (
                    interface.index,
                    format!("; the host has it as {interface}, ifindex {}", interface.index),
                ),
                Host::Tap(None) => (u32::from(device.id) + 1, String::new()),
            };
            let plural = if device.queues == 1 { "" } else { "s" };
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
                    needs.fragments,
                )));
            }
        }
        queues
    }
}

/// A port for an interface whose XDP program is the caller's, and must pass the frames. DPDK's
/// AF_XDP driver would want a program of its own there, so this is a packet socket behind a filter.
pub fn open_diverted(interface: Interface, needs: Needs) -> Result<PortList, PortError> {
    let policy = Policy::default();
    let mut takeover = Takeover::claim(interface, &policy)?;
    eal::start(&["--no-pci".into()])?;
    let (plugged, id) = eal::Plugged::new("net_af_packet", &packet_device(&mut takeover)?)?;
    let mut ports =
        Ports { takeovers: vec![takeover], devices: Vec::new(), pools: Vec::new(), _plugged: Some(plugged) };
    ports.add(id, needs, &policy)?;
    ports.takeovers[0].divert()?;
    ports.takeovers[0].warn_of_jumbo_frames(needs.fragments);
    Ok(ports.into_queues(needs))
}

/// The first `uxdpN` that no other port has, with the port's address.
fn host_tap(device: &Started) -> Option<Tap> {
    let open = || {
        let is_taken =
            |error: &std::io::Error| matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EINVAL));
        let mut attempts = (0..1024).map(|number| Tap::open(&format!("uxdp{number}")));
        let tap = attempts
            .find(|attempt| !attempt.as_ref().is_err_and(is_taken))
            .ok_or(std::io::ErrorKind::ResourceBusy)??;
        let netlink = Netlink::new().map_err(std::io::Error::other)?;
        let _unless_invalid = netlink.set_attribute(tap.interface.index, libc::IFLA_ADDRESS, &device.mac);
        netlink.raise_quietly(tap.interface.index).map(|()| tap)
    };
    let lost = |error: &_| {
        log::warn!("{device}: passed frames will be lost, because there is no TAP device: {error}")
    };
    open().inspect_err(lost).ok()
}

impl Device for Dpdk {
    fn open(mut self: Box<Self>, needs: Needs) -> Result<Vec<Box<dyn Port>>, PortError> {
        let begin = |name: &String| Takeover::begin(Interface::find(name)?, &self.policy);
        let mut takeovers = self.interfaces.iter().map(begin).collect::<Result<Vec<_>, _>>()?;
        for takeover in &mut takeovers {
            self.args.extend(virtual_devices(takeover)?);
        }
        eal::start(&self.args)?;
        let mut ports = Ports { takeovers, devices: Vec::new(), pools: Vec::new(), _plugged: None };
        let next = |from| u16::try_from(sys::uxdp_dpdk_next_port(from)).ok();
        std::iter::successors(next(0), |id| next(id + 1))
            .try_for_each(|id| ports.add(id, needs, &self.policy))?;
        if ports.devices.is_empty() {
            return Err(eal::no_ports());
        }
        ports.steer(needs)?;
        Ok(ports.into_queues(needs))
    }

    fn queues(&self) -> usize {
        self.named()
            .filter(|interface| !interface.is_jumbo())
            .map(|interface| interface.queues as usize)
            .max()
            .unwrap_or(1)
    }

    fn numa_nodes(&self) -> Vec<u32> {
        self.named().filter_map(|interface| interface.numa_node()).collect()
    }
}
