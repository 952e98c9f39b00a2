//! Decides how an interface's frames can reach uxdp as they would reach a program in the kernel.

use super::driver::{Driver, Offload};
use super::interface::BondSettings;
use super::{Interface, Netlink};
use crate::PortError;
use crate::bond::Spread;
use crate::vlan::Tags;

/// An interface and its driver.
#[derive(Clone, Debug)]
pub struct Nic {
    pub interface: Interface,
    pub driver: Driver,
    /// See [`Netlink::peer_tags`].
    pub peer_tags: bool,
}

/// What the frames are wanted for.
#[derive(Clone, Copy, Debug)]
pub struct Purpose {
    /// Whether the user's program takes multi-buffer frames.
    pub fragments: bool,
    /// Whether uxdp loads the steering program for this interface, and so can bind it to the device.
    pub owns_steering: bool,
    /// Whether DPDK's AF_XDP driver would open the sockets.
    pub is_dpdk: bool,
}

/// An interface, as it is before it is taken over.
#[derive(Clone, Debug)]
pub struct Survey {
    pub own: Nic,
    /// A bond's slaves.
    pub slaves: Vec<Nic>,
    /// Whether this kernel's AF_XDP takes frames of several buffers.
    pub has_multi_buffer: bool,
}

impl BondSettings {
    /// None for the modes that uxdp does not mirror. The kernel has no native XDP for most of them either.
    pub fn spread(&self) -> Option<Spread> {
        const XOR: u8 = 2;
        const LACP: u8 = 4;
        match (self.mode, self.hash_policy) {
            (0, _) => Some(Spread::RoundRobin(self.frames_per_slave)),
            (1, _) => Some(Spread::ActiveBackup),
            (XOR | LACP, 0) => Some(Spread::Layer2),
            (XOR | LACP, 1) => Some(Spread::Layer34),
            (XOR | LACP, 2) => Some(Spread::Layer23),
            _ => None,
        }
    }
}

/// Whether this kernel's AF_XDP takes frames of several buffers, as Linux does since 6.6.
pub fn has_multi_buffer() -> bool {
    use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags};
    use rustix::net::{AddressFamily, SocketFlags, SocketType};
    // The flags are checked first, and only then is it found that there is no such interface.
    let nowhere = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_USE_SG, 0, 0);
    let socket = rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None);
    socket.is_ok_and(|socket| rustix::net::bind(&socket, &nowhere) == Err(rustix::io::Errno::NODEV))
}

/// Refuses the kinds of device whose frames uxdp could not give back to the host as they came.
fn check_kind(interface: &Interface) -> Result<(), PortError> {
    let why = match (interface.link_type, &interface.kind) {
        (libc::ARPHRD_ETHER, Some(kind)) if interface.is_external => {
            format!(
                "it is a {kind} device in external mode, whose passed frames would lose their tunnel header"
            )
        }
        (libc::ARPHRD_ETHER, _) => return Ok(()),
        (libc::ARPHRD_LOOPBACK, _) => {
            "it is the loopback device and not an Ethernet one, so passed frames would lose their route"
                .into()
        }
        (_, Some(kind)) => format!("it is a {kind} device, whose frames have no Ethernet header"),
        (number, None) => format!("it is of link type {number}, whose frames have no Ethernet header"),
    };
    let remedy =
        "attach the program in the kernel there, or take over the Ethernet device that carries its traffic";
    Err(PortError::because(format!("take over {interface}"), format!("{why}; {remedy}")))
}

impl Nic {
    fn new(netlink: &Netlink, interface: Interface) -> Self {
        Self { driver: netlink.driver(&interface), peer_tags: netlink.peer_tags(&interface), interface }
    }

    fn is_hardware(&self) -> bool {
        self.interface.kind.is_none()
    }

    /// Whether its driver has an XDP hook of its own. Before Linux 6.3 only an attempt tells for
    /// certain, so this then looks for such a function in the driver's module.
    fn has_native_hook(&self) -> bool {
        let in_module = |name: String| {
            let symbols = std::fs::read_to_string("/proc/kallsyms").unwrap_or_default();
            let mut own = symbols.lines().filter(|line| line.ends_with(&format!("[{name}]"))).peekable();
            own.peek().is_none() || own.any(|line| line.contains("xdp"))
        };
        let has_hook =
            if self.interface.is_jumbo() { self.driver.has_jumbo_hook } else { self.driver.has_hook };
        has_hook.unwrap_or_else(|| match &self.interface.kind {
            Some(kind) => matches!(&**kind, "veth" | "tun"),
            None => self.interface.driver_name().is_none_or(in_module),
        })
    }

    /// Whether the tags that the host gets were already beside their frames at this device's XDP hook.
    pub fn strips_tags(&self) -> bool {
        if self.is_hardware() { self.driver.stripping != [Offload::Off; 2] } else { self.peer_tags }
    }
}

impl Survey {
    pub fn new(netlink: &Netlink, index: u32) -> Result<Self, PortError> {
        let interface = netlink.interface(index)?;
        check_kind(&interface)?;
        let slaves = if interface.bond.is_some() { netlink.slaves(&interface) } else { Vec::new() };
        Ok(Self {
            own: Nic::new(netlink, interface),
            slaves: slaves.into_iter().map(|slave| Nic::new(netlink, slave)).collect(),
            has_multi_buffer: has_multi_buffer(),
        })
    }

    /// Whether a program in the kernel would go on the native hook, as far as that is known without trying.
    pub fn has_native_hook(&self) -> bool {
        self.own.driver.fixed_merging.is_none()
            && self.own.interface.bond.is_none_or(|bond| bond.spread().is_some())
            && self.members(false).iter().all(Nic::has_native_hook)
    }

    /// Whether the program runs on the slaves of a bond, as it does on the native hook.
    pub fn is_on_slaves(&self, is_generic: bool) -> bool {
        !is_generic && self.own.interface.bond.is_some()
    }

    /// The interfaces whose queues the frames arrive on.
    pub fn members(&self, is_generic: bool) -> &[Nic] {
        if self.is_on_slaves(is_generic) { &self.slaves } else { std::slice::from_ref(&self.own) }
    }

    /// Whether a steering program on this hook can ask a member's driver about each frame, and put the answer before it.
    pub fn can_prefix(&self, member: &Nic, is_generic: bool, purpose: Purpose) -> bool {
        // With jumbo frames mlx5 leaves the first buffer empty, and nothing can be put before it.
        let has_linear_header = !(member.is_hardware() && member.interface.is_jumbo());
        has_linear_header && purpose.owns_steering && !is_generic && !self.is_on_slaves(is_generic)
    }

    /// How AF_XDP sockets on this hook get a member's stripped tags.
    pub fn tags(&self, member: &Nic, is_generic: bool, purpose: Purpose) -> Tags {
        let can_ask = member.driver.tells_tags && self.can_prefix(member, is_generic, purpose);
        let [customer, service] = member.driver.stripping.map(|state| state != Offload::Off);
        match member.is_hardware() {
            true if !member.strips_tags() => Tags::Absent,
            _ if can_ask => Tags::Prefixed,
            true => Tags::Unstripped { customer, service },
            false => Tags::Absent,
        }
    }

    /// Why AF_XDP sockets on this hook would not get the frames that a program there sees. It ends a
    /// sentence about the interface.
    pub fn obstacle(&self, is_generic: bool, purpose: Purpose) -> Option<String> {
        let own = &self.own.interface;
        if is_generic && (!self.own.is_hardware() || own.is_paravirtual()) || own.is_kind("tun") {
            return Some("its frames may be merged by GRO or GSO".into());
        } else if let Some(offload) = self.own.driver.fixed_merging {
            return Some(format!(
                "its frames may be merged, because {} cannot be turned off",
                offload.to_string_lossy()
            ));
        } else if own.bond.is_some_and(|bond| bond.spread().is_none()) {
            return Some("uxdp cannot choose slaves for its bonding mode or hash policy".into());
        } else if own.bond.is_some() && self.slaves.is_empty() {
            return Some("it is a bond with no slave yet".into());
        } else if own.is_jumbo() && purpose.fragments && !self.has_multi_buffer {
            return Some("it has jumbo frames, which this kernel's AF_XDP does not take".into());
        } else if own.is_jumbo() && is_generic && !purpose.fragments {
            return Some("it has jumbo frames, which the program takes only in one piece".into());
        } else if purpose.is_dpdk && own.is_jumbo() {
            return Some("it has jumbo frames, which DPDK's AF_XDP driver does not take".into());
        } else if purpose.is_dpdk && own.bond.is_some() {
            return Some("it is a bond, which DPDK's AF_XDP driver cannot serve".into());
        } else if purpose.is_dpdk && own.queues.receive > own.queues.transmit {
            return Some("it has queues that cannot send, which DPDK's AF_XDP driver cannot serve".into());
        }
        self.members(is_generic).iter().find_map(|member| {
            let (name, is_fixed) = (&member.interface, member.driver.stripping.contains(&Offload::Fixed));
            match self.tags(member, is_generic, purpose) {
                _ if !name.queues.are_known => {
                    Some(format!("the driver of {name} does not tell how many queues it has"))
                }
                Tags::Unstripped { .. } if is_fixed => {
                    Some(format!("{name} strips VLAN tags, and rxvlan cannot be turned off"))
                }
                Tags::Absent if member.peer_tags => Some(format!(
                    "the device on the peer of {name} may hand over VLAN tags that AF_XDP would lose"
                )),
                _ => None,
            }
        })
    }
}
